"""Everything that the statistics need of some scores, in bounded memory. Summaries of consecutive batches add."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import WEIGHT, ZEROS, Metric, Quantity
from calibrant._analysis.summary.class_hits import ClassHits
from calibrant._analysis.summary.observed import Observed
from calibrant._analysis.summary.passages import Passages, Side, passages_of
from calibrant._analysis.summary.terms import RowTerms, Tallies, checksums, metric_values, terms_of
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import Mergeable, keep_first
from calibrant._core.columns import Columns
from calibrant._core.fields import check_values
from calibrant._core.grid import Grid
from calibrant._core.reference import ReferenceStats
from calibrant._core.scores import Scores
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin, Totals
from calibrant._stats.intervals import Mean, effective_number
from calibrant._stats.quantiles import Histogram
from calibrant._stats.totals import EXACT_DOCUMENTS, DocumentSums, Moments, document_ratio, document_skew

REPEATED_IDS = (
    "repeats an id, so its rows cannot be paired; if ids label groups of rows, give them as documents "
    "(--document-column), and otherwise leave them out"
)
_EXAMPLES = 5


def _require_same_layout(first: frozenset[str], second: frozenset[str]) -> frozenset[str]:
    if odd := " and ".join(sorted(first ^ second)):
        raise CalibrantError(f"only some of one model's batches or files have {odd}; give it for all or for none")
    return first


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSummary(Mergeable):
    """What was summed over one model's rows, beside the totals that came with those rows."""

    layout: frozenset[str] = frozenset()
    totals: Totals = field(default_factory=Totals)
    exact: bool  # whether the target is known exactly, not sampled
    metrics: frozenset[str]  # the names of the metrics, other than losses, that the rows have values of
    tallies: Tallies
    top_logprob: float
    zeros: tuple[str, ...]  # some observations of probability 0, for a warning
    sums: DocumentSums[Quantity] | None  # None without documents
    observed: Observed | None  # None without a spectrum
    divergences: Histogram | None = None  # of the positions' KL
    class_hits: ClassHits | None = None

    merge_rules = {
        "layout": _require_same_layout,
        "exact": keep_first,
        "metrics": keep_first,
        "top_logprob": max,
        "zeros": lambda first, second: (first + second)[:_EXAMPLES],
    }

    @property
    def documents(self) -> int:
        """The number of documents, where without any each observation is one."""
        return self.tallies.observations if self.sums is None else self.sums.count

    @property
    def origin(self) -> Origin:
        """Where the scores came from."""
        return self.totals.origin

    @property
    def spectrum(self) -> Spectrum | None:
        """What the model expected of the rows."""
        return self.totals.spectrum

    @property
    def reference(self) -> ReferenceStats | None:
        """The totals against the reference, if the model was scored against one."""
        return self.totals.reference


@dataclass(frozen=True, eq=False)
class Repeats(Mergeable):
    """Evidence on whether a field follows from the outcome, from the draws that repeat an earlier outcome."""

    crossings: float  # the repeats that are in another slice than the outcome's first draw
    by_chance: float  # how many would be, if the field had nothing to do with the outcome
    is_outcome: bool  # whether each slice has had one outcome, and each outcome one slice

    merge_rules = {"is_outcome": operator.and_}


@dataclass(frozen=True, eq=False)
class SliceSummary(Mergeable):
    """The summary of the rows of one slice."""

    summary: Summary  # without totals: a slice's spectrum is in the pooled totals' `breakdown`
    hits: Mapping[str, Grid]  # for each model that can be audited, by block and by the audit's bucket


@dataclass(frozen=True, eq=False)
class FieldSummary(Mergeable):
    """The summaries of the slices of one field."""

    name: str
    parts: Mapping[str, SliceSummary]
    repeats: Repeats

    merge_rules = {"name": keep_first}

    def __post_init__(self) -> None:
        check_values(self.name, len(self.parts))


def _join_while_few(first: RowTerms | None, second: RowTerms | None) -> RowTerms | None:
    if first is None or second is None or len(first.counts) + len(second.counts) > EXACT_DOCUMENTS:
        return None
    return first.merge(second)


@dataclass(frozen=True, eq=False)
class Summary(Mergeable):
    """Models with documents are summed apart, in any order. Without documents, their rows go side by side."""

    models: dict[str, ModelSummary] = field(default_factory=dict)
    joint: Moments[tuple[str, Quantity]] | None = None
    passages: Passages = field(default_factory=Passages)
    fields: Mapping[str, FieldSummary] = field(default_factory=dict)
    rows: RowTerms | None = None

    merge_rules = {"rows": _join_while_few}

    def merge(self, other: Summary, offset: int = 0) -> Summary:
        """Return the summary of these rows and the other's. A summary counts its own rows, so it needs no offset."""
        if not self.models:
            return other
        if not other.models:
            return self
        rows_before = next(iter(self.models.values())).tallies.rows
        return super().merge(other, 0 if self.joint is None else rows_before)

    def has(self, metric: Metric, name: str) -> bool:
        """Return whether a model's scores allow this metric."""
        model = self.models[name]
        return metric.loss is not None or metric.name in model.metrics or self.is_known_exactly(metric, name)

    def is_known_exactly(self, metric: Metric, name: str) -> bool:
        """Return whether a model's value of the metric does not depend on the data."""
        return metric.exact_value(self.models[name].totals) is not None

    def mean(self, metric: Metric, a: str, b: str | None = None) -> Mean:
        """Return a metric with its variance, for model a or, paired, for a minus b."""
        if (exact := metric.exact_value(self.models[a].totals)) is not None:
            subtracted = None if b is None else metric.exact_value(self.models[b].totals)
            return Mean(exact if subtracted is None else exact - subtracted)
        ratio = self.ratio(metric.numerator, metric.denominator, a, b)
        return Mean(ratio.value / metric.unit, ratio.variance / metric.unit**2, ratio.df)

    def ratio(self, quantity: Quantity, per: Quantity, a: str, b: str | None = None) -> Mean:
        """The total of `quantity` over the total of `per`, for model a or, paired, for a minus b."""
        signs = {a: 1.0} if b is None else {a: 1.0, b: -1.0}
        infinite = []
        for name, sign in signs.items():
            if self.models[name].tallies.plus_infinity[quantity]:
                infinite.append(sign * math.inf)
            if self.models[name].tallies.minus_infinity[quantity]:
                infinite.append(-sign * math.inf)
        if infinite:
            return Mean(sum(infinite))  # NaN if their signs differ
        if self.joint is not None:
            found = self.joint.ratio({(name, quantity): sign for name, sign in signs.items()}, (a, per))
        else:
            sums = {name: model.sums for name in signs if (model := self.models[name]).sums}
            totals, sizes = sums[a][quantity], sums[a][per]
            if b is not None:
                totals = totals - _as_if_of(sizes, sums[b][quantity], sums[b][per])
            found = document_ratio(totals, sizes)
        return Mean(found.value) if self.models[a].exact else found

    def skew(self, quantity: Quantity, a: str, b: str | None = None) -> float:
        """That of a `mean` by weight: of KL, of total variation, or of a loss in a slice."""
        signs = {a: 1.0} if b is None else {a: 1.0, b: -1.0}
        if self.joint is not None:
            squares = {(name, quantity): (name, quantity._replace(squared=True)) for name in signs}
            return self.joint.skew(dict(zip(squares, signs.values(), strict=True)), squares)
        sums = {name: model.sums for name in signs if (model := self.models[name]).sums}
        return document_skew(sums[a][quantity] - (0 if b is None else sums[b][quantity]), sums[a][WEIGHT])

    def effective_sample_size(self, name: str) -> float:
        """How many independent units of equal weight the data is worth."""
        model = self.models[name]
        if model.exact:
            return math.inf
        if model.sums is not None:
            return effective_number(model.sums[WEIGHT]) if model.sums[WEIGHT].any() else 0.0
        return model.tallies.observations - model.tallies.censored


def _as_if_of(wanted: Array, totals: Array, sizes: Array) -> Array:
    """Totals for documents of the `wanted` sizes, with the ratio and the relative residuals that they have now."""
    if np.array_equal(wanted, sizes) or not sizes.sum():
        return totals
    ratio = totals.sum() / sizes.sum()
    return np.asarray(ratio * wanted + (totals - ratio * sizes) * wanted.sum() / sizes.sum())


def summarise(
    chunk: Mapping[str, Scores],
    criteria: Criteria,
    names: Sequence[str],
    *,
    of_slice: bool = False,
) -> Summary:
    """Summarise the rows of one chunk of each model. Totals are only looked at here, and are added by the caller.

    `names` are all the models, of which some may have ended before it.

    If they are to be compared, documents get checksums of their outcomes.
    """
    compared, sides = len(names) > 1, {}
    models: dict[str, ModelSummary] = {}
    joint: dict[tuple[str, Quantity], Array | float] = {}
    in_turn = any(batch.spectrum is not None and batch.spectrum.conditional for batch in chunk.values())
    for name, batch in chunk.items():
        columns, weights, gaps = batch.columns, batch.columns.weights, batch.columns.divergences
        values = metric_values(name, batch, criteria)
        tallies, terms = terms_of(batch, values, sliced=bool(criteria.slice_request.fields))
        if tallies.repeated_ids and compared:
            raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        if compared and not of_slice:
            terms[ZEROS] = np.isneginf(columns.logprob).astype(np.float64) if tallies.zero else 0.0
        sums = None
        if columns.documents is None:
            joint |= {(name, quantity): values for quantity, values in terms.items()}
        else:
            sums = DocumentSums.of(terms | checksums(columns) if compared else terms, weights, columns.documents)
        sides[name], classes = Side(columns, terms, sums), batch.totals.breakdown.classes
        weighted = columns.logprob if weights is None else columns.logprob[weights > 0]
        models[name] = ModelSummary(
            exact=columns.probs is not None,
            metrics=frozenset(metric.name for metric in values if metric.loss is None),
            tallies=tallies,
            top_logprob=float(np.fmax.reduce(weighted, initial=-np.inf)),
            zeros=_zeros(columns) if tallies.zero else (),
            sums=sums,
            observed=None if batch.spectrum is None else Observed.of(columns, batch.spectrum, in_turn=in_turn),
            divergences=gaps and Histogram.of(gaps.kl if gaps.steady_kl is None else gaps.steady_kl),
            class_hits=None if classes is None or columns.class_ids is None else ClassHits.of(columns, len(classes)),
        )
    passages = Passages() if of_slice else passages_of(sides, names, criteria)
    rows = RowTerms.of(joint, weights, len(batch)) if joint and compared and not of_slice else None
    return Summary(models, Moments.of(joint, weights, len(batch)) if joint else None, passages, rows=rows)


def _zeros(columns: Columns) -> tuple[str, ...]:
    hit = np.isneginf(columns.logprob)
    if columns.weights is not None:
        hit &= columns.weights > 0
    labelled = (("", columns.text), ("id ", columns.ids), ("in document ", columns.documents))

    def described(row: int) -> str:
        parts = [word + quote(labels[row], 30) for word, labels in labelled if labels is not None]
        return " ".join(parts) or f"row {row}"

    return tuple(map(described, np.flatnonzero(hit)[:_EXAMPLES]))
