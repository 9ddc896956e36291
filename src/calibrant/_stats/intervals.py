"""Standard errors from sums, and confidence intervals from standard errors (docs/methods.md#raw-loss)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._core.reasons import MIN_SAMPLE_SIZE_FOR_WINNER
from calibrant._core.results import Estimate

# The precision of the prior on effect size in the confidence sequence. It is tightest near 250 documents.
_PRIOR_PRECISION = 25.0
_EVEN_RATIO = 0.95  # documents count as equal in weight if their effective sample size is this share of their number
TIE_TOLERANCE = 1e-10  # differences below this share of the loss itself are rounding error


@dataclass(frozen=True)
class Mean:
    """An estimate, its variance, and the degrees of freedom behind that variance."""

    value: float
    variance: float = 0.0
    df: float = math.inf

    def add_variance(self, variance: float, df: float) -> Mean:
        """Return the estimate with an independent error added, and Welch and Satterthwaite's degrees of freedom."""
        if not variance:
            return self
        total = self.variance + variance
        return Mean(self.value, total, 1 / ((self.variance / total) ** 2 / self.df + (variance / total) ** 2 / df))


@dataclass(frozen=True)
class Level:
    """The significance level of a confidence interval, which misses the truth with probability `alpha`.

    If `anytime`, the interval is a confidence sequence: it holds at all sample sizes at once, so one may stop at will.
    """

    alpha: float
    anytime: bool = False

    def bonferroni(self, claims: float) -> Level:
        """Return the level that each of `claims` intervals needs, for all of them to hold at once at this level."""
        return replace(self, alpha=self.alpha / max(claims, 1))

    def critical_value(self, df: float) -> float:
        """Return the half-width of a two-sided interval, in standard errors."""
        if not self.anytime or math.isinf(df):
            return float(-special.stdtrit(min(df, 1e15), self.alpha / 2))
        # The t statistic at which the scale-free normal-mixture martingale reaches 1 / alpha
        # (docs/methods.md#stopping-early).
        n = df + 1
        precision_ratio = 1 + n / _PRIOR_PRECISION
        r_squared = -math.expm1(math.log(self.alpha**2 / precision_ratio) / n) * (n + _PRIOR_PRECISION) / n
        return math.sqrt(df * r_squared / (1 - r_squared)) if r_squared < 1 else math.inf

    def interval(self, mean: Mean) -> Estimate:
        """Return the symmetric t interval. Its ends are NaN if the variance is not finite."""
        if not math.isfinite(mean.value) or mean.variance == 0:
            return Estimate(mean.value, mean.value, mean.value)
        if not math.isfinite(mean.variance):
            return Estimate(mean.value)
        half_width = self.critical_value(mean.df) * math.sqrt(mean.variance)
        return Estimate(mean.value, mean.value - half_width, mean.value + half_width)

    def skewed_interval(self, mean: Mean, skew: float, least: float = -math.inf) -> Estimate:
        """Return the t interval, lengthened on the side of the estimate's skewness (docs/methods.md#kl).

        A skewness that is negligible, or over 1 in size, is ignored. The estimate and both ends are at least `least`.
        """
        if mean.value < least:
            mean = replace(mean, value=least)
        symmetric = self.interval(mean)
        ends = [symmetric.low, symmetric.high]
        if 0 < symmetric.high - symmetric.low < math.inf and 1e-6 < abs(skew) <= 1:
            # Hall's cubic makes the t statistic symmetric, and is inverted here.
            critical = self.critical_value(mean.df)
            for quantile in (critical, -critical):
                statistic = 3 / skew * (math.cbrt(1 + skew * (quantile - skew / 6)) - 1)
                ends.append(mean.value - statistic * math.sqrt(mean.variance))
        return Estimate(*np.maximum((mean.value, min(ends), max(ends)), least).tolist())


def required_sample_size(pilot: Estimate, pilot_size: int, difference: float, level: Level, power: float = 0.8) -> int:
    """Return the sample size at which a true `difference` is detected with this power.

    `pilot` is the interval that `pilot_size` independent units gave (docs/methods.md#planning-from-a-pilot).
    """
    standard_deviation = (pilot.high - pilot.low) / 2 / level.critical_value(pilot_size - 1) * math.sqrt(pilot_size)
    noise_to_signal = standard_deviation / difference

    def sample_size(critical: float) -> float:
        return float((noise_to_signal * (critical + special.ndtri(power))) ** 2)

    critical = level.critical_value(math.inf)
    if level.anytime:  # the critical value then depends on the sample size that is sought
        for _ in range(8):
            critical = level.critical_value(max(sample_size(critical), 30))
    # The last term is the extra data that a t test needs over a z test.
    return math.ceil(max(sample_size(critical), MIN_SAMPLE_SIZE_FOR_WINNER) + critical**2 / 2)


def kish_sample_size(weights: Array) -> float:
    """Return Kish's effective sample size: the number of equal documents that are as informative as these."""
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def clustered_mean(value: float, residuals: Array, weights: Array) -> Mean:
    """Return a ratio of sums with its variance, from each document's residual and weight.

    Documents of about equal weight get the usual cluster-robust variance. That covers too little when a few long ones
    dominate, so those get the delete-one jackknife, with the degrees of freedom of their effective sample size. The
    two agree when weights are equal.
    """
    used = (weights > 0) | (residuals != 0)
    residuals, weights = residuals[used], weights[used]
    if np.count_nonzero(weights) < 2:
        return Mean(value, math.nan)
    count = len(weights)
    effective_size = kish_sample_size(weights)
    is_even = effective_size >= _EVEN_RATIO * count
    with np.errstate(all="ignore"):
        leave_one_out_changes = residuals / (weights.sum() - (weights.mean() if is_even else weights))
        variance = float(leave_one_out_changes @ leave_one_out_changes) * (count - 1) / count
    return Mean(value, variance, count - 1 if is_even else max(effective_size - 1, 1))
