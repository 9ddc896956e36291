"""The documents that add most to a difference between two models."""

import math

import numpy as np

from calibrant._analysis.passages import SHOWN, extremes
from calibrant._analysis.quantities import BYTES, Quantity
from calibrant._analysis.summary import Summary
from calibrant._core.results import DocumentDifference


def most_different(
    summary: Summary, a: str, b: str, quantity: Quantity, per: Quantity
) -> tuple[DocumentDifference, ...]:
    """None are named once there are so many documents that they are summed in groups."""
    first, second, unit = summary.models[a], summary.models[b], math.log(2) if per == BYTES else 1.0
    passages = summary.passages.found.get((a, b, quantity), ())
    if summary.joint is not None:
        size = summary.joint.draws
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
