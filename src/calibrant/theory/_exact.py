"""Exact tools for a known target p and candidate q."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from calibrant._base.arrays import Array, Column, as_floats, as_weights, log
from calibrant._base.errors import CalibrantError
from calibrant._core.losses import Loss, LossLike, loss as find_loss

MOST_ENUMERATED = 10
_ROUNDING = 1e-12


def distribution(values: Column, name: str) -> Array:
    array = as_floats(values, name)
    if abs(as_weights(array, name, len(array)).sum() - 1) > 1e-9:
        raise CalibrantError(f"{name} adds up to {array.sum():.12g}; normalise it")
    return array


def pair(p: Column, q: Column) -> tuple[Array, Array]:
    """Two checked distributions on one domain."""
    p, q = distribution(p, "p"), distribution(q, "q")
    if len(p) != len(q):
        raise CalibrantError(f"p has {len(p)} outcomes and q has {len(q)}; give both on the same domain")
    return p, q


def expected_loss(loss: LossLike | Callable[[Array], Array], p: Column, q: Column) -> float:
    """The loss of q under p. Outcomes that p never gives count as 0. `loss` may also come from `proper_loss`.

    >>> expected_loss("linear", [0.25, 0.75], [0, 1])
    -0.75
    """
    p, q = pair(p, q)
    if isinstance(loss, str | Loss):
        found = find_loss(loss)
        values = found.value(0.0 - np.minimum(log(q), 0.0))
        if found.pooled:
            values = values + found.pooled.factor * (q**found.pooled.exponent).sum()
    else:
        values = np.asarray(loss(q))
    with np.errstate(invalid="ignore"):
        return float(p[p > 0] @ values[p > 0])


def gap(loss: LossLike | Callable[[Array], Array], p: Column, q: Column) -> float:
    """How much more q loses under p than p itself does. A negative gap means that q beats the truth."""
    return expected_loss(loss, p, q) - expected_loss(loss, p, p)


def l1_distance(p: Column, q: Column) -> float:
    """The sum of |p - q|, which is twice the total variation."""
    return float(np.abs(np.subtract(*pair(p, q))).sum())


def kl_divergence(p: Column, q: Column) -> float:
    """KL(p || q) in nats, the gap of log loss."""
    p, q = pair(p, q)
    return float(p[p > 0] @ (np.log(p[p > 0]) - log(q[p > 0])))


def level_sets(q: Column) -> list[Array]:
    """The indices that share each value of q, from the highest value down. Values within rounding error are equal."""
    q = distribution(q, "q")
    order = np.argsort(-q, kind="stable")
    return np.split(order, 1 + np.flatnonzero(q[order][1:] < q[order][:-1] * (1 - _ROUNDING)))


def _level_masses(p: Column, q: Column) -> tuple[Array, Array]:
    p, q = pair(p, q)
    levels = level_sets(q)
    return np.array([p[level].sum() for level in levels]), np.array([q[level].sum() for level in levels])


def is_calibrated(p: Column, q: Column, alpha1: float = 0.0, alpha2: float = 0.0) -> bool:
    """Whether q is (alpha1, alpha2)-calibrated for p; by default, whether it is exactly so, up to rounding.

    >>> is_calibrated([0.5, 0.3, 0.2], [0.5, 0.25, 0.25])
    True
    """
    if not (alpha1 >= 0 and alpha2 >= 0):
        raise CalibrantError(f"the alphas are {alpha1} and {alpha2}; neither can be negative")
    true, given = _level_masses(p, q)
    high = given > (1 + alpha1 + _ROUNDING) * true
    return bool((given >= (1 - alpha1 - _ROUNDING) * true).all() and given[high].sum() <= alpha2 * (1 + _ROUNDING))


def smallest_alphas(p: Column, q: Column) -> list[tuple[float, float]]:
    """The pairs (alpha1, alpha2) for which q is calibrated and neither can be lowered, by rising alpha1.

    The first has the least alpha1 of all. Each alpha1 is rounded up, since bounds can be very sensitive to it.
    """
    true, given = _level_masses(p, q)
    ratio = np.divide(given, true, out=np.where(given > 0, np.inf, 1.0), where=true > 0)
    least = max(1 - ratio.min(), 0.0)
    steps = [least, *np.unique(ratio[np.isfinite(ratio) & (ratio - 1 > least + _ROUNDING)]) - 1]
    return [(float(step + 2e-16 if step else 0), float(given[ratio - 1 > step + _ROUNDING].sum())) for step in steps]


def coarsen(p: Column, partition: Iterable[Iterable[int]]) -> Array:
    """p averaged within each group of indices. The result is calibrated for p.

    >>> coarsen([0.5, 0.3, 0.2], [[0], [1, 2]]).tolist()
    [0.5, 0.25, 0.25]
    """
    p, groups = distribution(p, "p"), [list(group) for group in partition]
    if sorted(index for group in groups for index in group) != list(range(len(p))):
        raise CalibrantError(f"the partition must hold each index from 0 to {len(p) - 1} exactly once")
    q = p.copy()
    for group in filter(None, groups):
        q[group] = math.fsum(p[group]) / len(group)
    return np.asarray(q)


def _partitions(size: int) -> Iterator[list[list[int]]]:
    if not size:
        yield []
        return
    for groups in _partitions(size - 1):
        for at in range(len(groups) + 1):
            yield [*groups[:at], [*(groups[at] if at < len(groups) else ()), size - 1], *groups[at + 1 :]]


def calibrated_distributions(p: Column) -> list[Array]:
    """All of C(p), for at most 10 outcomes."""
    p = distribution(p, "p")
    if len(p) > MOST_ENUMERATED:
        raise CalibrantError(
            f"p has {len(p)} outcomes, whose partitions are too many to list; give at most {MOST_ENUMERATED}"
        )
    found = (coarsen(p, groups) for groups in _partitions(len(p)))
    return list({tuple(f"{value:.11e}" for value in q): q for q in found}.values())
