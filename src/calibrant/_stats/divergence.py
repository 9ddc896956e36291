"""The KL between observed and expected bucket masses, of which either may be sampled (docs/methods.md#cost)."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, log
from calibrant._core.results import Estimate
from calibrant._stats.intervals import Level, Mean


def kl_terms(observed: Array, log_expected: Array) -> Array:
    """Return each bucket's term of the KL, o ln(o / e) - o + e, which is never negative.

    The expected mass e is given as a log, as it may be too small for float64.
    """
    surprisal = np.where(observed > 0, -log_expected, 0.0)
    terms = special.xlogy(observed, observed) + observed * (surprisal - 1) + np.exp(log_expected)
    return np.asarray(np.maximum(terms, 0.0))


class SamplingError(NamedTuple):
    """The bias and variance that one source of sampling error adds to an estimate, and their degrees of freedom."""

    bias: float
    variance: float
    df: float

    @classmethod
    def from_jackknife(cls, estimate: float, leave_one_out: Array, copies: Array | None = None) -> Self:
        """Return the jackknife's error, from the estimate on all the data and the estimates without each unit.

        `copies` says how many identical units each entry of `leave_one_out` stands for.
        """
        count = len(leave_one_out) if copies is None else float(copies.sum())
        mean = float(np.average(leave_one_out, weights=copies))
        mean_square = float(np.average((leave_one_out - mean) ** 2, weights=copies))
        return cls(bias=max((count - 1) * (mean - estimate), 0.0), variance=(count - 1) * mean_square, df=count - 1)


def leave_one_out_log_sums(logs: Array) -> Array:
    """Return, for each row of logs, the log of the sum of all the other rows."""
    log_zeros = np.full((1, logs.shape[1]), -np.inf)
    before = np.logaddexp.accumulate(np.vstack((log_zeros, logs[:-1])))
    after = np.logaddexp.accumulate(np.vstack((log_zeros, logs[:0:-1])))[::-1]
    return np.asarray(np.logaddexp(before, after))


def jackknife_draws(counts: Array, log_expected: Array) -> SamplingError:
    """Return the error of the KL over independent draws, from each bucket's count and log expected share.

    Leaving out any draw of a bucket has the same effect, so one of them stands for all.
    """
    total = counts.sum()
    occupied = counts > 0
    shares_without = (counts - np.eye(len(counts))[occupied]) / max(total - 1, 1)
    estimate = float(kl_terms(counts / total, log_expected).sum())
    return SamplingError.from_jackknife(estimate, kl_terms(shares_without, log_expected).sum(axis=1), counts[occupied])


def jackknife_blocks(observed: Array, log_expected: Array) -> SamplingError:
    """Return the error of the KL over blocks, from the observed and the log expected weight, both [block, bucket]."""
    total = observed.sum()
    log_expected_shares = np.logaddexp.reduce(log_expected) - math.log(total)
    estimate = float(kl_terms(observed.sum(axis=0) / total, log_expected_shares).sum())
    remaining = np.maximum(observed.sum(axis=0) - observed, 0)
    remaining_total = remaining.sum(axis=1, keepdims=True)
    terms_without = kl_terms(remaining / remaining_total, leave_one_out_log_sums(log_expected) - log(remaining_total))
    return SamplingError.from_jackknife(estimate, terms_without.sum(axis=1))


def bias_corrected_interval(plug_in: float, errors: list[SamplingError], level: Level, *, min_slope: float) -> Estimate:
    """Return a plug-in KL less its bias, with its confidence interval.

    As for a non-central chi-square, the variance is taken to be linear in the true KL. The slope of that line is the
    estimated variance over `plug_in`, and at least `min_slope`.
    """
    bias = sum(error.bias for error in errors)
    mean = Mean(plug_in)
    for error in errors:
        mean = mean.add_variance(error.variance, error.df)
    value = max(plug_in - bias, 0.0)
    slope = max(mean.variance / plug_in if plug_in else 0.0, float(min_slope))
    if not slope:
        return Estimate(value, value, value)
    # The limits are the two roots x of (value - x) ** 2 = scale * (x + bias / 2).
    scale = level.critical_value(mean.df) ** 2 * slope
    if math.isinf(scale):
        return Estimate(value, 0.0, math.inf)
    centre = value + scale / 2
    half_width = math.sqrt(scale * (value + bias / 2) + scale**2 / 4)
    return Estimate(value, min(max(centre - half_width, 0.0), value), centre + half_width)
