"""Exact tools for a known target p and candidate q."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from calibrant._base.arrays import Array, Column, as_floats, as_weights, log
from calibrant._base.errors import CalibrantError
from calibrant._core.losses import Loss, LossLike, loss as find_loss

_MAX_ENUMERATED = 10
_ROUNDING = 1e-12


def validate_distribution(values: Column, name: str) -> Array:
    """Return probabilities as an array, and refuse them unless they add up to 1."""
    array = as_floats(values, name)
    if abs(as_weights(array, name, len(array)).sum() - 1) > 1e-9:
        raise CalibrantError(f"{name} adds up to {array.sum():.12g}; normalise it")
    return array


def validate_pair(p: Column, q: Column) -> tuple[Array, Array]:
    """Return two distributions as arrays, and refuse them unless they are on one domain."""
    p = validate_distribution(p, "p")
    q = validate_distribution(q, "q")
    if len(p) != len(q):
        raise CalibrantError(f"p has {len(p)} outcomes and q has {len(q)}; give both on the same domain")
    return p, q


def expected_loss(loss: LossLike | Callable[[Array], Array], p: Column, q: Column) -> float:
    """Return the expected loss of q when outcomes are drawn from p. Outcomes that p never gives count as 0.

    Args:
        loss: A loss or its name, or a function that `proper_loss` returned.
        p: The target distribution.
        q: The candidate distribution.

    >>> expected_loss("linear", [0.25, 0.75], [0, 1])
    -0.75
    """
    p, q = validate_pair(p, q)
    if isinstance(loss, str | Loss):
        definition = find_loss(loss)
        values = definition.value(0.0 - np.minimum(log(q), 0.0))
        if definition.power_sum_term:
            values = values + definition.power_sum_term.factor * (q**definition.power_sum_term.exponent).sum()
    else:
        values = np.asarray(loss(q))
    with np.errstate(invalid="ignore"):
        return float(p[p > 0] @ values[p > 0])


def gap(loss: LossLike | Callable[[Array], Array], p: Column, q: Column) -> float:
    """Return q's expected loss under p, minus p's own. A negative gap means that q beats the truth.

    Args:
        loss: A loss or its name, or a function that `proper_loss` returned.
        p: The target distribution.
        q: The candidate distribution.
    """
    return expected_loss(loss, p, q) - expected_loss(loss, p, p)


def l1_distance(p: Column, q: Column) -> float:
    """Return the sum of |p - q|, which is twice the total variation.

    Args:
        p: A distribution.
        q: Another distribution on the same domain.
    """
    return float(np.abs(np.subtract(*validate_pair(p, q))).sum())


def kl_divergence(p: Column, q: Column) -> float:
    """Return KL(p || q) in nats, which is the gap of log loss.

    Args:
        p: The target distribution.
        q: The candidate distribution.
    """
    p, q = validate_pair(p, q)
    return float(p[p > 0] @ (np.log(p[p > 0]) - log(q[p > 0])))


def level_sets(q: Column) -> list[Array]:
    """Return the indices that share each value of q, from the highest value down.

    Args:
        q: A distribution. Values that differ only by rounding error count as equal.
    """
    q = validate_distribution(q, "q")
    order = np.argsort(-q, kind="stable")
    return np.split(order, 1 + np.flatnonzero(q[order][1:] < q[order][:-1] * (1 - _ROUNDING)))


def _sum_by_level(p: Column, q: Column) -> tuple[Array, Array]:
    """Return the mass that p gives to each level set of q, and the mass that q gives to it."""
    p, q = validate_pair(p, q)
    levels = level_sets(q)
    return np.array([p[level].sum() for level in levels]), np.array([q[level].sum() for level in levels])


def is_calibrated(p: Column, q: Column, alpha1: float = 0.0, alpha2: float = 0.0) -> bool:
    """Return whether q is (alpha1, alpha2)-calibrated for p. By default it must be exactly calibrated, up to rounding.

    Args:
        p: The target distribution.
        q: The candidate distribution.
        alpha1: The relative error that is allowed in the mass of each of q's level sets.
        alpha2: The most mass that q may put on level sets that it overpredicts by more than `alpha1`.

    >>> is_calibrated([0.5, 0.3, 0.2], [0.5, 0.25, 0.25])
    True
    """
    if not (alpha1 >= 0 and alpha2 >= 0):
        raise CalibrantError(f"the alphas are {alpha1} and {alpha2}; neither can be negative")
    p_mass, q_mass = _sum_by_level(p, q)
    overpredicted = q_mass > (1 + alpha1 + _ROUNDING) * p_mass
    none_underpredicted = (q_mass >= (1 - alpha1 - _ROUNDING) * p_mass).all()
    return bool(none_underpredicted and q_mass[overpredicted].sum() <= alpha2 * (1 + _ROUNDING))


def smallest_alphas(p: Column, q: Column) -> list[tuple[float, float]]:
    """Return the pairs (alpha1, alpha2) for which q is calibrated and neither can be lowered, by rising alpha1.

    The first has the least alpha1 of all. Each alpha1 is rounded up, since bounds can be very sensitive to it.

    Args:
        p: The target distribution.
        q: The candidate distribution.
    """
    p_mass, q_mass = _sum_by_level(p, q)
    ratio = np.divide(q_mass, p_mass, out=np.where(q_mass > 0, np.inf, 1.0), where=p_mass > 0)
    min_alpha1 = max(1 - ratio.min(), 0.0)
    alpha1_values = [min_alpha1, *np.unique(ratio[np.isfinite(ratio) & (ratio - 1 > min_alpha1 + _ROUNDING)]) - 1]
    return [
        (float(alpha1 + 2e-16 if alpha1 else 0), float(q_mass[ratio - 1 > alpha1 + _ROUNDING].sum()))
        for alpha1 in alpha1_values
    ]


def coarsen(p: Column, partition: Iterable[Iterable[int]]) -> Array:
    """Return p averaged within each group of indices. The result is calibrated for p.

    Args:
        p: The target distribution.
        partition: Groups of indices, which together hold each index exactly once.

    >>> coarsen([0.5, 0.3, 0.2], [[0], [1, 2]]).tolist()
    [0.5, 0.25, 0.25]
    """
    p = validate_distribution(p, "p")
    groups = [list(group) for group in partition]
    if sorted(index for group in groups for index in group) != list(range(len(p))):
        raise CalibrantError(f"the partition must hold each index from 0 to {len(p) - 1} exactly once")
    q = p.copy()
    for group in filter(None, groups):
        q[group] = math.fsum(p[group]) / len(group)
    return np.asarray(q)


def _enumerate_partitions(size: int) -> Iterator[list[list[int]]]:
    """Yield every partition of range(size) into groups."""
    if not size:
        yield []
        return
    for groups in _enumerate_partitions(size - 1):
        for index, group in enumerate(groups):
            yield [*groups[:index], [*group, size - 1], *groups[index + 1 :]]
        yield [*groups, [size - 1]]


def calibrated_distributions(p: Column) -> list[Array]:
    """Return every distribution that is exactly calibrated for p, which is the paper's C(p).

    Args:
        p: The target distribution, on at most 10 outcomes.
    """
    p = validate_distribution(p, "p")
    if len(p) > _MAX_ENUMERATED:
        raise CalibrantError(
            f"p has {len(p)} outcomes, whose partitions are too many to list; give at most {_MAX_ENUMERATED}"
        )
    coarsenings = (coarsen(p, groups) for groups in _enumerate_partitions(len(p)))
    distinct = {tuple(f"{value:.11e}" for value in q): q for q in coarsenings}  # equal to 12 digits is equal
    return list(distinct.values())
