"""Made-up targets whose truth is known, shared by the statistical tests."""

import numpy as np
from scipy.special import log_softmax

import calibrant as cb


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
