"""What the models' own probabilities say of rare events that the data may lack (docs/methods.md#rare-events).

A row is likely if its outcome had a probability over 1/2. Its risk is then the probability of any other outcome, and
such an outcome is a rare event. So one log-probability tells how often that event comes, and what it would cost.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from calibrant._analysis.metrics import LIKELY, RISK, WEIGHT, ZEROS, Metric, Quantity
from calibrant._base.arrays import Array
from calibrant._base.merging import Mergeable
from calibrant._core.columns import Columns
from calibrant._core.losses import Loss
from calibrant._stats.monotone import Sample
from calibrant._stats.skew import CentralMoments, Skew
from calibrant._stats.totals import DocumentSums

LEAST_RISK = 1e-7  # A probability of 1 is taken to be this far from it, which is as near as float32 can tell.
_NO_RISK = 0.5  # stands for a row that is not likely, as its other outcome would then cost no more
_STACKED_VALUES = 1 << 15  # few enough to stay in the cache

# A quantity of one model, or of the first of two models minus the second.
Contrast: TypeAlias = tuple[Quantity, str, str | None]


class Risks(NamedTuple):
    """The likely rows of one chunk."""

    rows: Array  # their indices
    risks: Array

    @classmethod
    def of(cls, columns: Columns) -> Risks:
        """Find the likely rows. With `probs` there are none, as the data then holds every outcome."""
        if columns.probs is not None:
            return cls(np.empty(0, np.intp), np.empty(0))
        rows = np.flatnonzero(columns.logprob > math.log(0.5))
        risks = columns.logprob.take(rows)
        np.negative(np.expm1(risks, out=risks), out=risks)
        return cls(rows, np.maximum(risks, LEAST_RISK, out=risks))

    def terms(self, length: int) -> dict[Quantity, Array]:
        """Return each row's terms of the sums by document."""
        likely, risks = np.zeros((2, length))
        likely[self.rows] = 1.0
        risks[self.rows] = self.risks
        return {LIKELY: likely, RISK: risks}

    def on_rows(self, rows: Array, length: int) -> Array:
        """Return the risks of some rows, which include all the likely ones."""
        if len(rows) == len(self.rows):
            return self.risks
        risks = np.full(length, _NO_RISK)
        risks[self.rows] = self.risks
        return risks[rows]


def event_cost(loss: Loss, risks: Array) -> Array:
    """Return how much more loss a row with each of these risks would have had, if the rare event had come."""
    if loss.is_log:  # by far the commonest case, which takes only one logarithm
        return np.asarray(np.log((1 - risks) / risks))
    with np.errstate(invalid="ignore"):
        costs = loss.value_at_logprob(np.log(risks)) - loss.value_at_logprob(np.log1p(-risks))
    return np.where(np.isfinite(costs), costs, 0.0)


def _rarity_weighted(risks: Array) -> Array:
    """Return each risk, faded out towards 1/2. Common events are in the data, and need no allowance."""
    return np.asarray(risks * (1 - 2 * risks))


def burst_share(sums: DocumentSums[Quantity]) -> float:
    """Return the share of rare events that are taken to fill a whole document, as those of one user can.

    One part is the chance that the next event is unlike all those seen: 1 / (m + 1) after m documents with events, less
    what that is if every document has one. The other is what the data shows.
    """
    sizes = sums[WEIGHT]
    events = sizes - sums[LIKELY]
    unseen = 1 / (np.count_nonzero(events > 0) + 1) - 1 / (np.count_nonzero(sizes) + 1)
    pairs_with_event = events @ np.maximum(sizes - 1, 0)
    if pairs_with_event <= 0 or events.sum() >= sizes.sum() / 2:
        return float(unseen)
    rate = pairs_with_event / (sizes @ np.maximum(sizes - 1, 0))
    correlation = (events @ np.maximum(events - 1, 0) / pairs_with_event - rate) / (1 - rate) if rate < 1 else 1.0
    # The square leaves out the mild correlation of ordinary text, which the documents' own variance shows well.
    return float(min(unseen + max(correlation, 0) ** 2 * (1 - 2 * events.sum() / sizes.sum()), 1))


def burst_size(sizes: Array, share: float) -> float:
    """Return how many rare events come together, on average over the rows of documents of these sizes."""
    return float(1 + share * max(sizes @ sizes / sizes.sum() - 1, 0)) if sizes.any() else 1.0


def expected_skew_of_documents(
    loss: Loss, first: DocumentSums[Quantity], second: DocumentSums[Quantity] | None, share_in_bursts: float
) -> Skew:
    """Return the skew that rare events would give to the first model's loss, less the second's if there is one.

    Models are paired by document and not by row, so each document's likely rows are taken at their mean risk.
    """
    models = [first] if second is None else [first, second]
    rows = np.maximum(first[LIKELY], models[-1][LIKELY])  # A model alone is both the first and the last.
    used = np.flatnonzero(rows)
    rows = rows[used]
    likely, summed_risks = (np.array([sums[quantity][used] for sums in models]) for quantity in (LIKELY, RISK))
    risks = (summed_risks + _NO_RISK * (rows - likely)) / rows
    costs = event_cost(loss, risks.ravel()).reshape(risks.shape)
    if second is not None:
        costs = costs[:1] - costs[1:]
    burst = 1 + share_in_bursts * (rows - 1)
    expected_counts = rows / burst * _rarity_weighted((risks[0] + risks[-1]) / 2)
    return Skew.of_expected_events(expected_counts, burst * costs)[0]


@dataclass(frozen=True, eq=False)
class RowTails(Mergeable):
    """What is kept of the tails of one contrast, over rows without documents."""

    moments: CentralMoments
    expected: Skew
    sample: Sample | None  # only where a gate may ask for it


def with_infinities(metric: Metric, totals: Array, zeros: Array | float) -> Array:
    """Return totals in which infinite terms stand as 0, with infinity restored wherever a probability of 0 gave it."""
    is_unbounded = metric.summed_loss is not None and metric.bounds[1] == math.inf
    return np.where(zeros > 0, np.inf, totals) if is_unbounded and np.any(zeros) else totals


def _find_any_likely(models: list[Risks], length: int) -> Array:
    """Return the rows that are likely under any of the models."""
    if len(models) == 1:
        return models[0].rows
    is_likely = np.zeros(length, bool)
    for model in models:
        is_likely[model.rows] = True
    return np.flatnonzero(is_likely)


def summarise_row_tails(
    terms: Mapping[str, Mapping[Quantity, Array | float]],
    risks: Mapping[str, Risks],
    metrics: Iterable[Metric],
    counts: Array | None,
    *,
    gated: bool,
) -> dict[Contrast, RowTails]:
    """Return the tails of each metric for every model and every pair, over one chunk of rows without documents.

    If `gated`, samples are kept too: of each model's distance from a reference, and of each pair with the baseline.
    """
    names = list(terms)
    length = max(np.size(column) for column in terms[names[0]].values())
    rows = _find_any_likely(list(risks.values()), length)
    row_risks = {name: model.on_rows(rows, length) for name, model in risks.items()}
    by_numerator = {metric.numerator: metric for metric in metrics}
    tails: dict[Contrast, RowTails] = {}
    for quantity, metric in by_numerator.items():
        values = {name: np.asarray(terms[name][quantity]) for name in names if quantity in terms[name]}
        costs = None
        if metric.summed_loss is not None:
            costs = {name: event_cost(metric.summed_loss, row_risks[name]) for name in values}
        for a, others in _group_contrasts(list(values), length):
            expected = [Skew()] * len(others)
            if costs is not None:
                mean_risks = (row_risks[a] + np.array([row_risks[a if b is None else b] for b in others])) / 2
                expected_counts = _rarity_weighted(mean_risks) * (1.0 if counts is None else counts[rows])
                expected = Skew.of_expected_events(expected_counts, _subtract_each(costs, a, others))
            moments = CentralMoments.of_each(_subtract_each(values, a, others), counts)
            for index, b in enumerate(others):
                sample = None
                if gated and (metric.needs_reference if b is None else a == names[0]):
                    totals = with_infinities(metric, values[a], terms[a].get(ZEROS, 0.0))
                    sample = Sample.of(totals if b is None else totals - values[b], counts)
                tails[quantity, a, b] = RowTails(moments[index], expected[index], sample)
    return tails


def _group_contrasts(names: list[str], length: int) -> Iterator[tuple[str, Sequence[str | None]]]:
    """Yield each model with groups of the later ones, and with None, which stands for the model alone.

    A group's rows are stacked, so that many models on few rows do not take a NumPy call for each pair.
    """
    size = max(_STACKED_VALUES // max(length, 1), 1)
    for index, a in enumerate(names):
        others = [None, *names[index + 1 :]]
        for start in range(0, len(others), size):
            yield a, others[start : start + size]


def _subtract_each(values: Mapping[str, Array], a: str, others: Sequence[str | None]) -> Array:
    """Return model a's values less those of each other model, by [other, row]. For None nothing is subtracted."""
    differences = np.empty((len(others), len(values[a])))
    for difference, b in zip(differences, others, strict=True):
        np.subtract(values[a], 0.0 if b is None else values[b], out=difference)
    return differences
