"""Standard errors from sums, and confidence intervals from standard errors (docs/methods.md#raw-loss)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._core.reasons import MIN_SAMPLE_SIZE_FOR_WINNER
from calibrant._core.results import Estimate

# The precision of the prior on effect size in the confidence sequence. It is tightest near 250 documents.
_PRIOR_PRECISION = 25.0
_EVEN_RATIO = 0.95  # documents count as equal in weight if their effective sample size is this share of their number
_MANY_DF = 250  # from here on a t is nearly a z, and a confidence sequence is past its wide start
TIE_TOLERANCE = 1e-6  # Differences below this share of the loss itself are rounding error, as from float32.


@dataclass(frozen=True)
class Mean:
    """An estimate, its variance, and the degrees of freedom behind that variance."""

    value: float
    variance: float = 0.0
    df: float = math.inf
    # How far one more rare event could lower the estimate, and how far it could raise it.
    jump_down: float = 0.0
    jump_up: float = 0.0

    def allow_jumps(self, jumps: tuple[float, float], denominator: float) -> Mean:
        """Return the estimate with its jumps at least these, down and up, in the total that `denominator` divides."""
        down, up = jumps
        jump_down, jump_up = max(down / denominator, self.jump_down), max(up / denominator, self.jump_up)
        return Mean(self.value, self.variance, self.df, jump_down, jump_up)

    def add_variance(self, variance: float, df: float) -> Mean:
        """Return the estimate with an independent error added, and Welch and Satterthwaite's degrees of freedom."""
        if not variance:
            return self
        total = self.variance + variance
        total_df = 1 / ((self.variance / total) ** 2 / self.df + (variance / total) ** 2 / df)
        return replace(self, variance=total, df=total_df)


@dataclass(frozen=True)
class Level:
    """The significance level of a confidence interval, which misses the truth with probability `alpha`.

    If `anytime`, the interval is a confidence sequence: it holds at all sample sizes at once, so one may stop at will.
    """

    alpha: float
    anytime: bool = False
    design_effect: float = 1.0  # by which variances are known to be too low, as some of their units are copies

    def bonferroni(self, claims: float) -> Level:
        """Return the level that each of `claims` intervals needs, for all of them to hold at once at this level."""
        return replace(self, alpha=self.alpha / max(claims, 1))

    def critical_value(self, df: float) -> float:
        """Return the half-width of a two-sided interval, in standard errors."""
        if self.design_effect != 1:
            plain = replace(self, design_effect=1.0)
            return plain.critical_value(max(df / self.design_effect, 1)) * math.sqrt(self.design_effect)
        if not self.anytime or math.isinf(df):
            return _t_critical_value(min(df, 1e15), self.alpha)
        # The t statistic at which the scale-free normal-mixture martingale reaches 1 / alpha
        # (docs/methods.md#stopping-early).
        n = df + 1
        precision_ratio = 1 + n / _PRIOR_PRECISION
        r_squared = -math.expm1(math.log(self.alpha**2 / precision_ratio) / n) * (n + _PRIOR_PRECISION) / n
        return math.sqrt(df * r_squared / (1 - r_squared)) if r_squared < 1 else math.inf

    def jump_factor(self, df: float) -> float:
        """Return how many rare events to allow for where none was seen: z², as in Wilson's interval."""
        return self.critical_value(max(df, _MANY_DF)) ** 2

    def interval(self, mean: Mean, bounds: tuple[float, float] = (-math.inf, math.inf)) -> Estimate:
        """Return the t interval, lengthened on each side by the jump there (docs/methods.md#intervals).

        The estimate and its ends stay within `bounds`. The ends are NaN if the variance is not finite.
        """
        value = float(min(max(mean.value, bounds[0]), bounds[1]))
        if not math.isfinite(value):
            return Estimate(value, value, value)
        if not math.isfinite(mean.variance + mean.jump_down + mean.jump_up):
            return Estimate(value)
        half_width = self.critical_value(mean.df) * math.sqrt(mean.variance) if mean.variance else 0.0
        events = self.jump_factor(mean.df)
        low = value - score_reach(half_width, events * mean.jump_down)
        high = value + score_reach(half_width, events * mean.jump_up)
        return Estimate(value, max(low, bounds[0]), min(high, bounds[1]))


@lru_cache(1024)  # Every pair of models asks for the same few.
def _t_critical_value(df: float, alpha: float) -> float:
    return float(-special.stdtrit(df, alpha / 2))


def score_reach(half_width: float, jump_term: float) -> float:
    """Return the distance to the end of a score interval, whose variance grows as the mean moves towards that end.

    It is the root of x² = half_width² + jump_term x, which is the t interval's half-width if `jump_term` is 0.
    """
    return jump_term / 2 + math.hypot(jump_term / 2, half_width)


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
