"""Limits on a share of the mass (docs/methods.md#audit and docs/methods.md#certificate)."""

import math

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._stats.intervals import Level, clustered, effective_number

DENSE_BLOCKS = 10  # a bucket hit by fewer documents cannot show its own clustering


def clopper_pearson(hits: Array, trials: Array | float, tail: float) -> tuple[Array, Array]:
    """Exact limits for a binomial share, each missing with probability at most `tail`."""
    misses = np.maximum(trials - hits, 0)
    low = special.betaincinv(np.where(hits > 0, hits, 1), misses + 1, tail)
    high = special.betainccinv(hits + 1, np.where(misses > 0, misses, 1), tail)
    underflow = low < 1e-300  # SciPy then returns about the least normal float, which is above the true limit
    return np.where((hits > 0) & ~underflow, low, 0.0), np.where(misses > 0, high, 1.0)


def design_effect(hits: Array, expected: Array, trials: Array, level: Level) -> Array:
    """How many observations are worth one independent draw, in each bucket (after Korn and Graubard).

    It is never below 1. A sparse bucket takes at least the dense ones' median, since its own spread says little.
    """
    weights, count = hits.sum(axis=1), hits.sum(axis=0)
    if np.count_nonzero(weights) < 2:
        return np.full(len(count), np.nan)
    with np.errstate(all="ignore"):
        residuals = hits - np.nan_to_num(expected / expected.sum(axis=0)) * count
        errors = [clustered(0.0, column, weights) for column in residuals.T]
        effect = np.array([error.variance for error in errors]) * weights.sum() ** 2 / (count * (1 - count / trials))
    known = np.isfinite(effect)
    dense = known & (np.count_nonzero(hits, axis=0) >= min(DENSE_BLOCKS, len(weights)))
    # With nothing to go by, a whole document is worth one draw.
    typical = np.median(effect[dense]) if dense.any() else weights.mean()
    effect = np.maximum(np.where(known, effect, 0), np.where(dense, 1, max(typical, 1)))
    return np.asarray(effect * _wider(level, errors[0].df))


def _wider(level: Level, df: float) -> float:
    """The factor on a variance that turns a normal interval into this level's interval at `df`."""
    return float(min((level.critical(df) / special.ndtri(level.alpha / 2)) ** 2, 1e12))


def bursty_limits(hits: Array, due: Array, sizes: Array, level: Level) -> tuple[Array, Array]:
    """Limits on each class's count, from its hits and the mass due to it by block (docs/methods.md#classes).

    A burst that came widens its own interval, but one that failed to come leaves no trace. So the upper limit takes
    the worst clustering among the classes that are expected about as often.
    """
    count, expected, total = hits.sum(axis=0), due.sum(axis=0), sizes.sum()
    if np.count_nonzero(sizes) < 2:
        return np.full(len(count), np.nan), np.full(len(count), np.nan)
    blocks, df = len(sizes), max(effective_number(sizes) - 1, 1)
    with np.errstate(all="ignore"):
        moves = (hits - np.nan_to_num(due / expected) * count) * (total / (total - sizes))[:, None]
        effect = (moves**2).sum(axis=0) * (blocks - 1) / blocks / (count * (1 - count / total))
    dense = np.isfinite(effect) & (np.count_nonzero(hits, axis=0) >= min(DENSE_BLOCKS // 2, blocks))
    # With nothing to go by, a whole block is worth one draw.
    typical = np.median(effect[dense]) if dense.any() else sizes.mean()
    effect = np.maximum(np.where(np.isfinite(effect), effect, 1), np.where(dense, 1, max(typical, 1)))
    octave = np.log2(np.maximum(expected, 1)).astype(np.int64) + 1
    worst = np.ones(octave.max(initial=0) + 2)
    np.maximum.at(worst, octave, effect)
    borrowed = np.maximum.reduce([worst[octave - 1], worst[octave], worst[octave + 1]])
    own = effect * _wider(level, df)
    wide = np.maximum(own, borrowed)
    low = clopper_pearson(count / own, total / own, level.alpha / 2)[0]
    return low * total, clopper_pearson(count / wide, total / wide, level.alpha / 2)[1] * total


def sampling_limits(estimates: Array, draws: int, level: Level) -> tuple[Array, Array]:
    """Limits on each bucket's expected mass from independent estimates: Poisson's, at the effective count."""
    mean, runs = estimates.mean(axis=0), len(estimates)
    reached = mean > 0
    spread = (estimates / np.where(reached, mean, 1)).var(axis=0, ddof=1) / runs
    count = 1 / np.maximum(spread * _wider(Level(level.alpha), runs - 1), 1 / draws**2)
    low = mean * special.gammaincinv(count, level.alpha / 2) / count
    high = mean * special.gammainccinv(count + 1, level.alpha / 2) / count
    missed = -math.expm1(math.log(level.alpha / 2) / draws)
    return low, np.where(reached, np.minimum(high, 1), missed)


def ratio_limits(observed: Array, expected: Array, level: Level) -> tuple[float, float]:
    """Limits on the ratio of two masses from each block's part of them: Poisson's, at the effective count."""
    ratio = float(observed.sum() / expected.sum())
    error = clustered(ratio, observed - ratio * expected, expected)
    if not ratio or not error.variance > 0:
        return (math.nan, math.nan) if math.isnan(error.variance) else (ratio, ratio)
    count = min(ratio / error.variance * ratio / _wider(level, error.df), 1e14)
    limits = special.gammaincinv(count, level.alpha / 2), special.gammainccinv(count + 1, level.alpha / 2)
    return ratio * float(limits[0]) / count, ratio * float(limits[1]) / count


def kl_limits(mean: Array, draws: int, tail: float) -> tuple[Array, Array]:
    """Hoeffding's limits for the mean of a variable in [0, 1]: the mu with draws * kl(mean, mu) <= ln(1 / tail)."""
    limits = []
    for far in (0.0, 1.0):
        inner, outer = mean.copy(), np.full(len(mean), far)
        for _ in range(80):
            middle = (inner + outer) / 2
            near = draws * (special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle)) <= -math.log(tail)
            inner, outer = np.where(near, middle, inner), np.where(near, outer, middle)
        limits.append(outer)
    return limits[0], limits[1]
