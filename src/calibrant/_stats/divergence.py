"""The KL between two sets of bucket masses, of which either may be sampled (docs/methods.md#cost)."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, log
from calibrant._core.results import Estimate
from calibrant._stats.intervals import Level, Mean


def terms(observed: Array, log_expected: Array) -> Array:
    """Each bucket's part, which is never negative. The expected mass may be too small for float64."""
    surprise = np.where(observed > 0, -log_expected, 0.0)
    parts = special.xlogy(observed, observed) + observed * (surprise - 1) + np.exp(log_expected)
    return np.asarray(np.maximum(parts, 0.0))


class Noise(NamedTuple):
    """What one source of sampling error adds to an estimate."""

    bias: float
    variance: float
    df: float

    @classmethod
    def of(cls, whole: float, without: Array, copies: Array | None = None) -> "Noise":
        """The jackknife, from the estimates without each unit. A unit may stand for so many `copies` of itself."""
        count = len(without) if copies is None else float(copies.sum())
        mean = float(np.average(without, weights=copies))
        spread = float(np.average((without - mean) ** 2, weights=copies))
        return cls(max((count - 1) * (mean - whole), 0.0), (count - 1) * spread, count - 1)


def log_sums_without_each(logs: Array) -> Array:
    """For each row, the log of the sum of all the other rows."""
    nothing = np.full((1, logs.shape[1]), -np.inf)
    before = np.logaddexp.accumulate(np.vstack((nothing, logs[:-1])))
    after = np.logaddexp.accumulate(np.vstack((nothing, logs[:0:-1])))[::-1]
    return np.asarray(np.logaddexp(before, after))


def over_draws(counts: Array, log_expected: Array) -> Noise:
    """The draws of one bucket are alike, so one of them stands for all."""
    total, hit = counts.sum(), counts > 0
    without = (counts - np.eye(len(counts))[hit]) / max(total - 1, 1)
    whole = float(terms(counts / total, log_expected).sum())
    return Noise.of(whole, terms(without, log_expected).sum(axis=1), counts[hit])


def over_blocks(hits: Array, log_due: Array) -> Noise:
    """From each block's observed weight, and the log of the weight that it was due."""
    total, rest = hits.sum(), np.maximum(hits.sum(axis=0) - hits, 0)
    left = rest.sum(axis=1, keepdims=True)
    whole = float(terms(hits.sum(axis=0) / total, np.logaddexp.reduce(log_due) - math.log(total)).sum())
    return Noise.of(whole, terms(rest / left, log_sums_without_each(log_due) - log(left)).sum(axis=1))


def corrected(plain: float, noises: list[Noise], least_slope: float, level: Level) -> Estimate:
    """The estimate less its bias. As for a non-central chi-square, the variance is a line in the true value."""
    bias, error = sum(noise.bias for noise in noises), Mean(plain)
    for noise in noises:
        error = error.widened(noise.variance, noise.df)
    value, slope = max(plain - bias, 0.0), max(error.variance / plain if plain else 0.0, float(least_slope))
    if not slope:
        return Estimate(value, value, value)
    if math.isinf(reach := level.critical(error.df) ** 2 * slope):
        return Estimate(value, 0.0, math.inf)
    half = math.sqrt(reach * (value + bias / 2) + reach**2 / 4)
    return Estimate(value, min(max(value + reach / 2 - half, 0.0), value), value + reach / 2 + half)
