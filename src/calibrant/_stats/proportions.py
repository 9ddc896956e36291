"""Confidence limits on proportions, counts and masses (docs/methods.md#audit and docs/methods.md#certificate).

A block is a group of whole documents, so blocks are independent.
"""

import math

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._stats.intervals import Level, clustered_mean, kish_sample_size
from calibrant._stats.skew import Skew

DENSE_BLOCKS = 10  # a bucket that is observed in fewer blocks is sparse: its design effect cannot be estimated


def clopper_pearson(hits: Array, trials: Array | float, tail: float) -> tuple[Array, Array]:
    """Return exact lower and upper limits on a binomial proportion. Each misses with probability at most `tail`."""
    misses = np.maximum(trials - hits, 0)
    low = special.betaincinv(np.where(hits > 0, hits, 1), misses + 1, tail)
    high = special.betainccinv(hits + 1, np.where(misses > 0, misses, 1), tail)
    underflow = low < 1e-300  # SciPy then returns about the least normal float, which is above the true limit
    return np.where((hits > 0) & ~underflow, low, 0.0), np.where(misses > 0, high, 1.0)


def design_effect(
    observed: Array, expected: Array, trials: Array, level: Level, *, block_sizes: Array, burst: float = 1.0
) -> Array:
    """Return each bucket's design effect: the number of observations that are worth one independent draw.

    `observed` and `expected` are [block, bucket], and `trials` is [bucket]. The effect is at least 1, or NaN with
    fewer than two blocks. As in Korn and Graubard's interval, it also allows for the degrees of freedom. `burst`
    is the number of rare events that come together, and so the least effect.
    """
    counts = observed.sum(axis=0)
    if np.count_nonzero(block_sizes) < 2:
        return np.full(len(counts), np.nan)
    with np.errstate(all="ignore"):
        residuals = observed - np.nan_to_num(expected / expected.sum(axis=0)) * counts
        means = [clustered_mean(0.0, column, block_sizes) for column in residuals.T]
        variances = np.array([mean.variance for mean in means])
        effect = variances * block_sizes.sum() ** 2 / (counts * (1 - counts / trials))
    effect = _floor_design_effect(effect, observed, block_sizes, dense_blocks=DENSE_BLOCKS, burst=burst)
    return np.asarray(effect * _df_correction(level, means[0].df))


def _floor_design_effect(
    effect: Array, observed: Array, block_sizes: Array, *, dense_blocks: int, burst: float
) -> Array:
    """Return design effects of at least `burst`, and for a sparse column at least the median of the dense ones.

    A column is dense if it is observed in `dense_blocks` blocks, or in all. If none is, a whole block counts as one
    draw.
    """
    known = np.isfinite(effect)
    dense = known & (np.count_nonzero(observed, axis=0) >= min(dense_blocks, len(block_sizes)))
    typical = np.median(effect[dense]) if dense.any() else block_sizes.mean()
    return np.asarray(np.maximum(np.where(known, effect, 1), np.where(dense, burst, max(typical, burst))))


def _df_correction(level: Level, df: float) -> float:
    """Return the factor on a variance that turns a normal interval into this level's interval at `df`."""
    return float(min((level.critical_value(df) / special.ndtri(level.alpha / 2)) ** 2, 1e12))


def clustered_count_limits(
    observed: Array, expected: Array, block_sizes: Array, level: Level, *, burst: float
) -> tuple[Array, Array]:
    """Return limits on each class's count, from its observed and expected counts by [block, class].

    Words come in bursts. A burst in the data widens its own interval, but one that the data lacks leaves no trace. So
    the upper limit takes the largest design effect among classes of like frequency (docs/methods.md#classes).
    """
    counts = observed.sum(axis=0)
    if np.count_nonzero(block_sizes) < 2:
        return np.full(len(counts), np.nan), np.full(len(counts), np.nan)
    expected_counts = expected.sum(axis=0)
    total = block_sizes.sum()
    blocks = len(block_sizes)
    with np.errstate(all="ignore"):
        residuals = observed - np.nan_to_num(expected / expected_counts) * counts
        leave_one_out_changes = residuals * (total / (total - block_sizes))[:, None]
        effect = (leave_one_out_changes**2).sum(axis=0) * (blocks - 1) / blocks / (counts * (1 - counts / total))
    effect = _floor_design_effect(effect, observed, block_sizes, dense_blocks=DENSE_BLOCKS // 2, burst=burst)
    lower_effect = effect * _df_correction(level, max(kish_sample_size(block_sizes) - 1, 1))
    upper_effect = np.maximum(lower_effect, _largest_effect_nearby(effect, expected_counts))
    low, _ = clopper_pearson(counts / lower_effect, total / lower_effect, level.alpha / 2)
    _, high = clopper_pearson(counts / upper_effect, total / upper_effect, level.alpha / 2)
    return low * total, high * total


def _largest_effect_nearby(effect: Array, expected_counts: Array) -> Array:
    """Return each class's largest effect among classes in the same or an adjacent octave of expected count."""
    octave = np.log2(np.maximum(expected_counts, 1)).astype(np.int64) + 1
    largest = np.ones(octave.max(initial=0) + 2)
    np.maximum.at(largest, octave, effect)
    return np.asarray(np.maximum.reduce([largest[octave - 1], largest[octave], largest[octave + 1]]))


def sampled_mass_limits(estimates: Array, draws: int, level: Level) -> tuple[Array, Array]:
    """Return limits on each bucket's expected mass, from independent estimates of it by [batch, bucket].

    They are Poisson limits, at the count that has the same relative variance. `draws` is the total over all batches.
    """
    mean = estimates.mean(axis=0)
    batches = len(estimates)
    reached = mean > 0
    relative_variance = (estimates / np.where(reached, mean, 1)).var(axis=0, ddof=1) / batches
    effective_count = 1 / np.maximum(relative_variance * _df_correction(Level(level.alpha), batches - 1), 1 / draws**2)
    low, high = _poisson_limits(effective_count, level)
    # This is the mass at which all the draws would miss a bucket with probability alpha / 2.
    high_if_unreached = -math.expm1(math.log(level.alpha / 2) / draws)
    high = np.where(reached, np.minimum(mean * high / effective_count, 1), high_if_unreached)
    return mean * low / effective_count, high


def ratio_limits(observed: Array, expected: Array, level: Level) -> tuple[float, float]:
    """Return limits on the ratio of two masses, from each block's part of them.

    They are Poisson limits, at the count that has the same relative variance, or those that allow for the blocks' skew
    where they are wider.
    """
    ratio = float(observed.sum() / expected.sum())
    mean = clustered_mean(ratio, observed - ratio * expected, expected)
    if math.isnan(mean.variance):
        return math.nan, math.nan
    if not ratio or not mean.variance:
        return ratio, ratio
    effective_count = min(ratio / mean.variance * ratio / _df_correction(level, mean.df), 1e14)
    low_count, high_count = _poisson_limits(effective_count, level)
    jumps = Skew.of_residuals(observed - ratio * expected, expected).jumps()
    skewed = level.interval(mean.allow_jumps(jumps, float(expected.sum())), (0.0, math.inf))
    low, high = ratio * float(low_count) / effective_count, ratio * float(high_count) / effective_count
    return min(low, skewed.low) if jumps[0] else low, max(high, skewed.high)


def _poisson_limits(count: Array | float, level: Level) -> tuple[Array, Array]:
    """Return exact limits on the mean of a Poisson variable that took this value."""
    return special.gammaincinv(count, level.alpha / 2), special.gammainccinv(count + 1, level.alpha / 2)


def hoeffding_kl_limits(mean: Array, draws: int, tail: float) -> tuple[Array, Array]:
    """Return Hoeffding's limits on the mean of a variable in [0, 1].

    They bound the mu with draws * kl(mean, mu) <= ln(1 / tail), and are found by bisection.
    """

    def limit_towards(end: float) -> Array:
        inside = mean.copy()
        outside: Array = np.full(len(mean), end)
        for _ in range(80):
            middle = (inside + outside) / 2
            kl = special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle)
            is_inside = draws * kl <= -math.log(tail)
            inside = np.where(is_inside, middle, inside)
            outside = np.where(is_inside, outside, middle)
        return outside

    return limit_towards(0.0), limit_towards(1.0)
