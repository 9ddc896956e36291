"""How few documents a difference rests on (docs/methods.md#overturning)."""

import numpy as np

from calibrant._analysis.metrics import WEIGHT, ZEROS, Metric, Quantity
from calibrant._analysis.summary.passages import SHOWN, extremes
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array
from calibrant._core.results import DocumentDifference
from calibrant._stats.intervals import TIE


def most_different(summary: Summary, a: str, b: str, metric: Metric) -> tuple[DocumentDifference, ...]:
    """None are named once there are so many documents that they are summed in groups."""
    first, second = summary.models[a], summary.models[b]
    quantity, per, unit = metric.numerator, metric.denominator, metric.unit
    passages = summary.passages.found.get((a, b, quantity), ())
    if summary.joint is not None:
        size = summary.joint.draws * summary.ratio(per, WEIGHT, a).value * unit
        rows = [passages[at] for at in extremes(np.array([item.total for item in passages]), SHOWN)]
        return tuple(
            DocumentDifference((row.label or str(row.place))[:200], row.total / size, row.tokens, row.differences)
            for row in rows
        )
    assert first.sums is not None and second.sums is not None
    if first.sums.labels is None:
        return ()
    one, two = first.sums[per].sum(), second.sums[per].sum()
    parts = (first.sums[quantity] - second.sums[quantity] * (one / two)) / one / unit
    found = []
    for at in extremes(parts, SHOWN):
        key = int(first.sums.grid.keys[at])
        text = next((item for item in passages if item.place == key and item.total * parts[at] > 0), None)
        shown = () if text is None else (text.tokens, tuple(gap / unit for gap in text.differences))
        found.append(DocumentDifference(str(first.sums.labels[at])[:200], float(parts[at]), *shown))
    return tuple(found)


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


def documents_to_overturn(summary: Summary, a: str, b: str, metric: Metric) -> int | None:
    """Those with an infinite loss go first, and then those that add most."""
    quantity, per = metric.numerator, metric.denominator
    difference = summary.mean(metric, a, b).value
    if summary.models[a].exact or not is_counted(summary) or not abs(difference) > 0:
        return None
    worse, better = (a, b) if difference > 0 else (b, a)
    columns = np.array([_column(summary, name, kind) for kind in (quantity, per) for name in (worse, better)])
    counts = np.ones(columns.shape[1]) if summary.rows is None else summary.rows.counts
    if np.isfinite(difference):
        return _fewest(columns, counts)
    tallies = summary.models[worse].tallies
    if metric.needs_reference or not tallies.plus_infinity[quantity] == tallies.zero > 0:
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
