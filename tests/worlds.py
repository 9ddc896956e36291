"""Made-up targets whose truth is known, shared by the statistical tests."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import calibrant as cb
from calibrant._base.public import record_of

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


def sentences(rng, count, words=12):
    """Lines of made-up words."""
    vocabulary = ["".join(rng.choice(list("aeioustnrl"), rng.integers(2, 7))) for _ in range(200)]
    return [" ".join(rng.choice(vocabulary, rng.integers(2, words), p=zipf(200))) for _ in range(count)]


def backend(language_model):
    return record_of(language_model).backend


def only(evaluation):
    """The result of an evaluation's one model."""
    (model,) = evaluation.models.values()
    return model


def flat(value, path=()):
    """The leaves of a JSON result by path, for comparison within a tolerance."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        skipped = ("settings", "source", "outcomes", "excerpts", "warnings")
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
    assert flat(found) == near


def columns(scores):
    return record_of(scores).columns


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name
