"""How few documents a difference rests on (docs/methods.md#overturning)."""

import numpy as np

from calibrant._analysis.quantities import DIVERGENCE, ZEROS, Quantity
from calibrant._analysis.summary import Summary
from calibrant._base.arrays import Array
from calibrant._stats.intervals import TIE


def is_counted(summary: Summary) -> bool:
    """Whether the documents are few enough to have been kept apart."""
    if summary.joint is not None:
        return summary.rows is not None
    return all(model.sums and model.sums.labels is not None for model in summary.models.values())


def _column(summary: Summary, name: str, quantity: Quantity) -> Array:
    if summary.rows is not None:
        return summary.rows.columns[name, quantity]
    sums = summary.models[name].sums
    assert sums is not None
    return sums[quantity]


def documents_to_overturn(summary: Summary, a: str, b: str, quantity: Quantity, per: Quantity) -> int | None:
    """Those with an infinite loss go first, and then those that add most."""
    difference = summary.mean(quantity, per, a, b).value
    if summary.models[a].exact or not is_counted(summary) or not abs(difference) > 0:
        return None
    worse, better = (a, b) if difference > 0 else (b, a)
    columns = np.array([_column(summary, name, kind) for kind in (quantity, per) for name in (worse, better)])
    counts = np.ones(columns.shape[1]) if summary.rows is None else summary.rows.counts
    if np.isfinite(difference):
        return _fewest(columns, counts)
    tallies = summary.models[worse].tallies
    if quantity == DIVERGENCE or not tallies.plus_infinity[quantity] == tallies.zero > 0:
        return None
    finite = _column(summary, worse, ZEROS) == 0
    more = _fewest(columns[:, finite], counts[finite]) if finite.any() else None
    return None if more is None else int(counts[~finite].sum()) + more


def _fewest(columns: Array, counts: Array) -> int | None:
    """The rows are the worse model's losses, the better one's, and then the weights of each."""
    totals = columns @ counts
    if not totals[2:].all():
        return None
    parts = columns[0] / totals[2] - columns[1] / totals[3]
    tie = TIE * abs(totals[0] / totals[2])

    def is_reversed(left: Array) -> Array:
        ahead = left[0] * left[3] - left[1] * left[2]
        return np.asarray((ahead < -tie * left[2] * left[3]) & (left[2] > 1e-9 * totals[2]))

    if is_reversed(totals):
        return 0
    order = np.flatnonzero(parts > 0)
    order = order[np.argsort(-parts[order])]
    left = totals[:, None] - np.cumsum(columns[:, order] * counts[order], axis=1)
    if abs(parts @ counts) <= tie or not (found := is_reversed(left)).any():
        return None
    at = int(np.argmax(found))
    # The last row may stand for more draws than it takes.
    low, high = 0, int(counts[order[at]])
    while high - low > 1:
        middle = (low + high) // 2
        kept = left[:, at] + columns[:, order[at]] * (counts[order[at]] - middle)
        low, high = (low, middle) if is_reversed(kept) else (middle, high)
    return int(counts[order[:at]].sum()) + high
