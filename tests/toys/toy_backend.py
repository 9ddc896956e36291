"""A whole back end: a bigram model of bytes, with the logits saved at `toy:FILE.npy`."""

import hashlib

import numpy as np

from calibrant._text.backend import Backend, Tokens, Vocabulary, WeightsFingerprint
from calibrant._text.model import TokenModel


class Bigram(Backend):
    context = 16

    def __init__(self, source, options):
        self.name = self.source = source
        self.table = np.load(source.removeprefix("toy:"))
        self.bias = np.eye(129)[128] * (options.end_bias or 0.0)  # the option in toy_option.txt

    def vocabulary(self):
        return Vocabulary(129, end=128)

    def encode(self, texts):
        return [Tokens(list(text.encode("ascii")), list(range(1, len(text) + 1))) for text in texts]

    def logits(self, tokens, wanted):
        yield self.table[tokens[wanted]] + self.bias

    def weights(self):
        return WeightsFingerprint(hashlib.sha256(self.table).hexdigest(), str(self.table.dtype))


def open_model(source, options):
    return TokenModel(Bigram(source, options), options)
