"""Each row's value of a metric of ranks, from how many outcomes the model put above the true one, and level with it.

Outcomes that tie share their places, so each value is the mean over all the ways to break the tie.
"""

import numpy as np
from scipy import special

from calibrant._base.arrays import Array


def is_in_top(higher: Array, tied: Array, k: int) -> Array:
    """Return the chance that the outcome is among the first `k`."""
    return np.asarray(np.clip((k - higher) / tied, 0, 1))


def reciprocal_rank(higher: Array, tied: Array) -> Array:
    """Return 1 / rank. Over a tie, its sum is a difference of harmonic numbers."""
    values = 1 / (higher + 1)
    ties = np.flatnonzero(tied > 1)
    values[ties] = (special.digamma(higher[ties] + tied[ties] + 1) - special.digamma(higher[ties] + 1)) / tied[ties]
    return np.asarray(values)


def discounted_gain(higher: Array, tied: Array, k: int) -> Array:
    """Return 1 / log2(1 + rank), or 0 past rank `k`. With one relevant outcome, that is NDCG."""
    first, last = (np.minimum(rank, k).astype(np.int64) for rank in (higher, higher + tied))
    deepest = last[first < k].max(initial=0)
    totals = np.append(0, np.cumsum(1 / np.log2(np.arange(deepest) + 2)))
    return np.asarray((totals[np.minimum(last, deepest)] - totals[np.minimum(first, deepest)]) / tied)
