"""From sums to standard errors, and from standard errors to intervals (docs/methods.md#raw-loss)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._core.reasons import UNITS_FOR_WINNER
from calibrant._core.results import Estimate

# The precision of the prior on effect size in the confidence sequence. It is tightest near 250 documents.
_PRIOR_PRECISION = 25.0
_EVEN = 0.95
TIE = 1e-10  # differences below this share of the loss itself are rounding error


@dataclass(frozen=True)
class Mean:
    """An estimate, its variance, and the degrees of freedom behind that variance."""

    value: float
    variance: float = 0.0
    df: float = math.inf

    def widened(self, variance: float, df: float) -> Mean:
        """With an independent source of error added (Welch and Satterthwaite)."""
        if not variance:
            return self
        total = self.variance + variance
        return Mean(self.value, total, 1 / ((self.variance / total) ** 2 / self.df + (variance / total) ** 2 / df))


@dataclass(frozen=True)
class Level:
    """An error rate. If `anytime`, it holds over all sample sizes at once, so that one may stop at will."""

    alpha: float
    anytime: bool = False

    def shared(self, claims: float) -> Level:
        """The level for each of several simultaneous claims (Bonferroni)."""
        return replace(self, alpha=self.alpha / max(claims, 1))

    def critical(self, df: float) -> float:
        """The half-width of an interval, in standard errors."""
        if not self.anytime or math.isinf(df):
            return float(-special.stdtrit(min(df, 1e15), self.alpha / 2))
        # The t statistic at which the scale-free normal-mixture martingale reaches 1 / alpha
        # (docs/methods.md#stopping-early).
        n = df + 1
        spread = 1 + n / _PRIOR_PRECISION
        share = -math.expm1(math.log(self.alpha**2 / spread) / n) * (n + _PRIOR_PRECISION) / n
        return math.sqrt(df * share / (1 - share)) if share < 1 else math.inf

    def interval(self, mean: Mean) -> Estimate:
        if not math.isfinite(mean.value) or mean.variance == 0:
            return Estimate(mean.value, mean.value, mean.value)
        if not math.isfinite(mean.variance):
            return Estimate(mean.value)
        half = self.critical(mean.df) * math.sqrt(mean.variance)
        return Estimate(mean.value, mean.value - half, mean.value + half)

    def skewed(self, mean: Mean, skew: float, least: float = -math.inf) -> Estimate:
        """The interval, lengthened on the side of the estimate's skewness (docs/methods.md#kl)."""
        mean = replace(mean, value=least) if mean.value < least else mean
        plain = self.interval(mean)
        ends = [plain.low, plain.high]
        if 0 < plain.high - plain.low < math.inf and 1e-6 < abs(skew) <= 1:
            # Hall's cubic makes the t statistic symmetric, and is inverted here.
            critical = self.critical(mean.df)
            statistics = (3 / skew * (math.cbrt(1 + skew * (end - skew / 6)) - 1) for end in (critical, -critical))
            ends += [mean.value - statistic * math.sqrt(mean.variance) for statistic in statistics]
        return Estimate(*np.maximum((mean.value, min(ends), max(ends)), least).tolist())


def units_needed(found: Estimate, have: int, size: float, level: Level, power: float = 0.8) -> int:
    """How many units show a difference of this `size`, if so many gave this interval.

    See docs/methods.md#planning-from-a-pilot.
    """
    ratio = (found.high - found.low) / 2 / level.critical(have - 1) * math.sqrt(have) / size
    z = level.critical(math.inf)
    for _ in range(8 if level.anytime else 0):  # its critical value depends on the number that is sought
        z = level.critical(max((ratio * (z + special.ndtri(power))) ** 2, 30))
    return math.ceil(max((ratio * (z + special.ndtri(power))) ** 2, UNITS_FOR_WINNER) + z**2 / 2)


def effective_number(weights: Array) -> float:
    """How many equal documents these are worth (Kish)."""
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def clustered(value: float, residuals: Array, weights: Array) -> Mean:
    """A ratio of sums with its variance, from each document's residual and weight.

    Documents of about equal weight get the usual cluster-robust t interval. That covers too little when a few long
    ones dominate, so those get the delete-one jackknife and the degrees of freedom of their effective number. The two
    agree when weights are equal.
    """
    used = (weights > 0) | (residuals != 0)
    residuals, weights = residuals[used], weights[used]
    if np.count_nonzero(weights) < 2:
        return Mean(value, math.nan)
    count, effective = len(weights), effective_number(weights)
    even = effective >= _EVEN * count
    with np.errstate(all="ignore"):
        moves = residuals / (weights.sum() - (weights.mean() if even else weights))
        variance = float(moves @ moves) * (count - 1) / count
    return Mean(value, variance, count - 1 if even else max(effective - 1, 1))
