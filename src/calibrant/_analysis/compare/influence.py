"""The documents that a difference rests on, and how few of them would reverse it (docs/methods.md#overturning)."""

import math
from collections.abc import Iterator

import numpy as np

from calibrant._analysis.metrics import WEIGHT, ZEROS, Metric, Quantity
from calibrant._analysis.summary.passages import PASSAGES_SHOWN, extreme_indices
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array
from calibrant._core.results import DocumentDifference
from calibrant._stats.intervals import TIE_TOLERANCE

_PROBED_VALUES = 1024
_FIRST_SHARE_SORTED = 1 / 64


def find_most_different(summary: Summary, a: str, b: str, metric: Metric) -> tuple[DocumentDifference, ...]:
    """Return the documents that add most to the difference a - b, on either side.

    There are none once the documents are so many that they are summed in groups.
    """
    numerator, denominator, unit = metric.numerator, metric.denominator, metric.unit
    passages = summary.passages.by_pair.get((a, b, numerator), ())
    if summary.joint is not None:  # each row is a document
        size = summary.joint.draws * summary.ratio(denominator, WEIGHT, a).value * unit
        totals = np.array([passage.total for passage in passages])
        rows = [passages[index] for index in extreme_indices(totals, PASSAGES_SHOWN)]
        return tuple(
            DocumentDifference((row.label or str(row.key))[:200], row.total / size, row.tokens, row.differences)
            for row in rows
        )
    first, second = summary.models[a].sums, summary.models[b].sums
    assert first is not None and second is not None
    if first.labels is None:
        return ()
    size_a, size_b = first[denominator].sum(), second[denominator].sum()
    contributions = (first[numerator] - second[numerator] * (size_a / size_b)) / size_a / unit
    documents = []
    for index in extreme_indices(contributions, PASSAGES_SHOWN):
        key = int(first.grid.keys[index])
        contribution = float(contributions[index])
        # A document that spans chunks may have a passage on each side.
        text = next((passage for passage in passages if passage.key == key and passage.total * contribution > 0), None)
        document = DocumentDifference(
            document=str(first.labels[index])[:200],
            difference=contribution,
            tokens=() if text is None else text.tokens,
            differences=() if text is None else tuple(difference / unit for difference in text.differences),
        )
        documents.append(document)
    return tuple(documents)


def has_sums_for_each_document(summary: Summary) -> bool:
    """Return whether the documents are few enough for each to have its own sums."""
    if summary.joint is not None:
        return summary.rows is not None
    return all(model.sums and model.sums.labels is not None for model in summary.models.values())


def _by_document_or_row(summary: Summary, name: str, quantity: Quantity) -> Array:
    """Return a model's total of a quantity in each document or, without documents, its value in each row."""
    return summary.by_document(name, quantity) if summary.rows is None else summary.rows.columns[name, quantity]


def documents_to_overturn(summary: Summary, a: str, b: str, metric: Metric) -> int | None:
    """Return the fewest documents whose removal reverses the sign of a - b, or None if that is not known to happen.

    Those with an infinite loss are removed first, and then those that add most.
    """
    difference = summary.mean(metric, a, b).value
    if summary.models[a].exact or not has_sums_for_each_document(summary) or not abs(difference) > 0:
        return None
    higher, lower = (a, b) if difference > 0 else (b, a)
    quantities = (metric.numerator, metric.denominator)
    sums = [_by_document_or_row(summary, name, quantity) for quantity in quantities for name in (higher, lower)]
    counts = np.ones(len(sums[0])) if summary.rows is None else summary.rows.counts
    if np.isfinite(difference):
        totals = [summary.total(name, quantity) for quantity in quantities for name in (higher, lower)]
        return _fewest_to_reverse(sums, counts, np.array(totals))
    # Infinite values can be traced to their documents only if they are the observations of probability 0.
    tallies = summary.models[higher].tallies
    if metric.needs_reference or not tallies.plus_infinity[metric.numerator] == tallies.zero_probability > 0:
        return None
    finite = _by_document_or_row(summary, higher, ZEROS) == 0
    sums = [column[finite] for column in sums]
    more = _fewest_to_reverse(sums, counts[finite], np.array(sums) @ counts[finite])
    return None if more is None else int(counts[~finite].sum()) + more


def _sort_more_and_more(values: Array) -> Iterator[Array]:
    """Yield the indices of the highest positive values in order: a few at first, which often suffice, and last all."""
    threshold, share = math.inf, _FIRST_SHARE_SORTED if len(values) > _PROBED_VALUES else 1.0
    probes = np.sort(values[:: max(len(values) // _PROBED_VALUES, 1)])[::-1]
    while threshold > 0:
        threshold = max(probes[int(share * len(probes))], 0.0) if share < 1 else 0.0
        indices = np.flatnonzero(values > threshold)
        yield indices[np.argsort(-values[indices])]
        share *= 8


def _fewest_to_reverse(sums: list[Array], counts: Array, totals: Array) -> int | None:
    """Return how many documents must be removed for the higher of two ratios to become the lower.

    `sums` has, by document, the higher model's numerators, the lower one's, and then the denominators of each. `counts`
    says how many identical draws each document stands for, and `totals` has the four totals over all the draws.
    """
    higher_total, lower_total, higher_size, lower_size = totals
    if not (higher_size and lower_size):
        return None
    contributions = sums[0] / higher_size - sums[1] / lower_size
    means = higher_total / higher_size, lower_total / lower_size
    tie = TIE_TOLERANCE * max(map(abs, means))

    def is_reversed(remaining: Array) -> Array:
        higher, lower, higher_left, lower_left = remaining
        lead = higher * lower_left - lower * higher_left  # cross-multiplied, so that nothing is divided by 0
        return np.asarray((lead < -tie * higher_left * lower_left) & (higher_left > 1e-9 * higher_size))

    if is_reversed(totals):
        return 0
    if abs(means[0] - means[1]) <= tie:
        return None
    for order in _sort_more_and_more(contributions):
        removed = np.array([column[order] for column in sums])
        remaining = totals[:, None] - np.cumsum(removed * counts[order], axis=1)
        reverses = is_reversed(remaining)
        if reverses.any():
            break
    else:
        return None
    last = int(np.argmax(reverses))
    # The last row may stand for more draws than need to go, so their number is found by bisection.
    low, high = 0, int(counts[order[last]])
    while high - low > 1:
        middle = (low + high) // 2
        if is_reversed(remaining[:, last] + removed[:, last] * (counts[order[last]] - middle)):
            high = middle
        else:
            low = middle
    return int(counts[order[:last]].sum()) + high
