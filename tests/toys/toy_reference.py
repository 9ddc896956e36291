"""A whole reference: an `.npz` with a model's logits at every position, and the checksums of their contexts."""

import hashlib

import numpy as np

from calibrant._core.reference import ReferenceDistribution, ReferenceId
from calibrant._text.fingerprints import InputFingerprint
from calibrant._text.reference import Reference


class LogitsFile(Reference):
    def __init__(self, path, name):
        self.name = name
        with np.load(path) as arrays:
            self.logits, self.contexts = arrays["logits"], arrays["contexts"]

    @property
    def id(self):
        return ReferenceId(self.name, hashlib.sha256(self.logits).hexdigest())

    def fingerprint(self, start):
        return InputFingerprint.of(self.name, {}, [self.contexts])

    def take(self, shard):
        logits = self.logits[shard.numbers]
        width = np.full(len(logits), logits.shape[1])
        return ReferenceDistribution(self.contexts[shard.numbers], width, logits.argmax(axis=1), logits)


def open_reference(path, name):
    return LogitsFile(path, name) if path.endswith(".reference.npz") else None
