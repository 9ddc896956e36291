"""Made-up targets whose truth is known, shared by the statistical tests."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, log_softmax, logit

import calibrant as cb
from calibrant._base.options import ModelOptions
from calibrant._text.backend import Backend, Tokens, Vocabulary, WeightsFingerprint
from calibrant._text.model import TokenModel

FIXTURES = Path(__file__).parent / "fixtures"


def zipf(size, exponent=1.0):
    weights = np.arange(1, size + 1.0) ** -exponent
    return weights / weights.sum()


def table(weights):
    return cb.Table(np.arange(len(weights)), weights)


def draw_rows(logprob, rng):
    """One outcome from each row of log-probabilities."""
    running = np.exp(logprob).cumsum(axis=1)
    return np.minimum((running < rng.random((len(logprob), 1))).sum(axis=1), logprob.shape[1] - 1)


def corpus(rng, documents=40, length=100, vocabulary=60, uneven=0.3, repeats=2):
    """True logits, targets and documents. Tokens of one document are correlated in two ways.

    Each document has its own difficulty, and its positions come in runs of `repeats` identical copies.
    """
    lengths = np.maximum((length / repeats * rng.lognormal(0, uneven, documents)).astype(int), 1)
    document = np.repeat(np.arange(documents), lengths)
    sharpness = rng.uniform(1.5, 3.0, documents)[document, None]
    logits = rng.standard_normal((len(document), vocabulary)) * sharpness
    targets = draw_rows(log_softmax(logits, axis=1), rng)
    return tuple(np.repeat(column, repeats, axis=0) for column in (logits, targets, document))


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def shorter_side(estimate):
    """Where no rare event is expected, this is the t interval's half-width, as skew lengthens only one side."""
    return min(estimate.mean - estimate.low, estimate.high - estimate.mean)


def clicks(rng, rows, rate):
    """Risks of an event that average about `rate`, and whether it came."""
    risks = expit(logit(rate) - 0.5 + rng.normal(size=rows))
    return risks, rng.random(rows) < risks


def binary_logprob(risks, events):
    return np.log(np.where(events, risks, 1 - risks))


def sentences(rng, count, words=12):
    """Lines of made-up words."""
    vocabulary = ["".join(rng.choice(list("aeioustnrl"), rng.integers(2, 7))) for _ in range(200)]
    return [" ".join(rng.choice(vocabulary, rng.integers(2, words), p=zipf(200))) for _ in range(count)]


def backend(language_model):
    return language_model.backend


def only(evaluation):
    """The result of an evaluation's one model."""
    (model,) = evaluation.models.values()
    return model


def flat(value, path=()):
    """The leaves of a JSON result by path, for comparison within a tolerance."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        skipped = ("settings", "source", "outcomes", "excerpts", "warnings", "caveats")
        kept = (
            (key, item)
            for key, item in items
            if key not in skipped and not (key == "documents" and isinstance(item, list))
        )
        return {leaf: found for key, item in kept for leaf, found in flat(item, (*path, key)).items()}
    return {path: value}


def assert_same(found, wanted, rel=1e-6):
    """Two JSON results have the same figures and verdicts."""
    near = {
        path: pytest.approx(value, rel=rel) if isinstance(value, float) else value
        for path, value in flat(wanted).items()
    }
    found = flat(found)
    assert found == near, [
        (path, found.get(path), near.get(path)) for path in found | near if found.get(path) != near.get(path)
    ][:5]


def columns(scores):
    return scores.columns


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


class Lookup(Backend):
    """A language model whose logits are a table's row for the last character, which is its own token."""

    name = source = "lookup"

    def __init__(self, logits):
        self.table = np.asarray(logits, np.float32)

    def vocabulary(self):
        return Vocabulary(self.table.shape[1], end=0)

    def encode(self, texts):
        return [Tokens(list(map(ord, text)), list(range(1, len(text) + 1))) for text in texts]

    def decode(self, sequences):
        return ["".join(map(chr, ids)) for ids in sequences]

    def logits(self, tokens, wanted):
        yield self.table[tokens[wanted] % len(self.table)]

    def weights(self):
        return WeightsFingerprint(str(zlib.crc32(self.table)), "float32")


def lookup(logits, **running):
    return TokenModel(Lookup(logits), ModelOptions(**running))


def long_tail(rng, rows, classes=300, share=1 / 3):
    """Log-probabilities that give the rarest third of the classes so much of their due, with targets and the truth."""
    truth = log_softmax(rng.normal(size=(rows, classes)) + np.log(zipf(classes)), axis=1)
    rare = np.arange(classes) >= 2 * classes // 3
    return log_softmax(truth + np.log(share) * rare, axis=1), draw_rows(truth, rng), truth
