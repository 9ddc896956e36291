"""Sufficient statistics of some scores, in bounded memory. The summaries of consecutive batches can be merged."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import ECE, WEIGHT, ZEROS, Metric, Quantity
from calibrant._analysis.summary.class_hits import ClassHits
from calibrant._analysis.summary.confidence import ConfidenceBins
from calibrant._analysis.summary.observed import ObservedMass
from calibrant._analysis.summary.passages import ModelChunk, Passages, find_passages
from calibrant._analysis.summary.rare_events import (
    Contrast,
    Risks,
    RowTails,
    burst_share,
    burst_size,
    expected_skew_of_documents,
    summarise_row_tails,
    with_infinities,
)
from calibrant._analysis.summary.terms import RowTerms, Tallies, checksum_terms, compute_terms, metric_values
from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import Mergeable, keep_first
from calibrant._core.columns import Columns
from calibrant._core.fields import check_slice_count
from calibrant._core.grid import Grid
from calibrant._core.lattice import ZERO_CELL
from calibrant._core.reference import ReferenceStats
from calibrant._core.scores import NUMBERED_ROWS, Scores
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin, Totals
from calibrant._stats.intervals import Level, Mean, kish_sample_size
from calibrant._stats.monotone import Sample
from calibrant._stats.quantiles import Histogram
from calibrant._stats.skew import Skew
from calibrant._stats.totals import EXACT_DOCUMENTS, DocumentSums, Moments, document_ratio, document_skew

REPEATED_IDS = (
    "repeats an id; if ids label groups of rows, give them as documents (--document-column), and otherwise leave them "
    "out (--document-column none)"
)
_MAX_EXAMPLES = 5


def _require_same_layout(first: frozenset[str], second: frozenset[str]) -> frozenset[str]:
    if unshared := " and ".join(sorted(first ^ second)):
        raise CalibrantError(f"only some of one model's batches or files have {unshared}; give it for all or for none")
    return first


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSummary(Mergeable):
    """What was summed over one model's rows, beside the totals that came with those rows."""

    layout: frozenset[str] = frozenset()  # which optional parts the scores have, which must agree between batches
    totals: Totals = field(default_factory=Totals)
    exact: bool  # whether the target is known exactly. With documents it is not, as those are a sample.
    metrics: frozenset[str]  # the names of the metrics, other than losses, that the rows have values of
    tallies: Tallies
    top_logprob: float  # the highest of any observation
    zeros: tuple[str, ...]  # some observations of probability 0, for a warning
    sums: DocumentSums[Quantity] | None  # None without documents
    observed: ObservedMass | None  # None without a spectrum
    kl_histogram: Histogram | None = None  # of the positions' KL from the reference
    class_hits: ClassHits | None = None
    confidence_bins: ConfidenceBins | None = None
    # These two are set once all the rows are in, where `sums` has had the copies of a text summed as one document.
    repeated_documents: int = 0
    repetition: float = 1.0  # the design effect of those copies, for what is summed by block

    merge_rules = {
        "layout": _require_same_layout,
        "exact": keep_first,
        "metrics": _require_same_layout,
        "top_logprob": max,
        "repetition": keep_first,
        "zeros": lambda first, second: (first + second)[:_MAX_EXAMPLES],
    }

    @property
    def has_documents(self) -> bool:
        return self.sums is not None

    @property
    def documents(self) -> int:
        """The number of documents, where without any each observation is one. One of no weight is none."""
        if self.sums is None or NUMBERED_ROWS in self.layout:
            return self.tallies.observations
        if self.tallies.is_weighted and self.sums.labels is not None:
            return int(np.count_nonzero(self.sums[WEIGHT]))
        return self.sums.count - self.repeated_documents

    def level_for_blocks(self, level: Level) -> Level:
        """Return the level for intervals from blocks, in which copies of a text still count as independent."""
        return replace(level, design_effect=self.repetition)

    @property
    def has_classes(self) -> bool:
        """Whether it holds what the audit by class needs."""
        return self.class_hits is not None and self.totals.breakdown.classes is not None

    @property
    def may_have_infinite_kl(self) -> bool:
        """Whether it rules out some outcome, which the sketch of its reference may have missed."""
        is_sketched = self.reference is not None and self.reference.reference_id.sketch is not None
        return is_sketched and self.spectrum is not None and bool(self.spectrum.grid.cells[-1] == ZERO_CELL)

    @cached_property
    def burst_share(self) -> float:
        """The share of rare events that are taken to fill a whole document."""
        if self.sums is None:
            return 0.0
        is_one_row_each = self.tallies.is_weighted and self.documents == self.tallies.observations
        return 1.0 if is_one_row_each else burst_share(self.sums)

    def burst_size(self, share: float | None = None) -> float:
        """Return how many rare events come together, if this share of them, or else its own, fill a whole document."""
        return 1.0 if self.sums is None else burst_size(self.sums[WEIGHT], self.burst_share if share is None else share)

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
class OutcomeRepeats(Mergeable):
    """Evidence on whether a field follows from the outcome, from the draws that repeat an earlier outcome."""

    crossings: float  # the repeats that are in another slice than the outcome's first draw
    expected_crossings: float  # how many would be, if the field were independent of the outcome
    is_one_to_one: bool  # whether each slice has had one outcome, and each outcome one slice

    merge_rules = {"is_one_to_one": operator.and_}


@dataclass(frozen=True, eq=False)
class SliceSummary(Mergeable):
    """The summary of the rows of one slice."""

    summary: Summary  # without totals: a slice's spectrum is in the pooled totals' `breakdown`
    bucket_counts: Mapping[str, Grid]  # for each model that can be audited, by block and by the audit's bucket


@dataclass(frozen=True, eq=False)
class FieldSummary(Mergeable):
    """The summaries of the slices of one field."""

    name: str
    parts: Mapping[str, SliceSummary]
    repeats: OutcomeRepeats

    merge_rules = {"name": keep_first}

    def __post_init__(self) -> None:
        check_slice_count(self.name, len(self.parts))


def _join_while_few(first: RowTerms | None, second: RowTerms | None) -> RowTerms | None:
    """Join two batches' rows, or give them up once they are too many to keep."""
    if first is None or second is None or len(first.counts) + len(second.counts) > EXACT_DOCUMENTS:
        return None
    return first.merge(second)


@dataclass(frozen=True, eq=False)
class Summary(Mergeable):
    """The statistics of all the models on some data.

    Models with documents are summed separately, in any order, and are paired by document. Without documents they are
    paired row by row, so their moments are kept jointly.
    """

    models: dict[str, ModelSummary] = field(default_factory=dict)
    joint: Moments[tuple[str, Quantity]] | None = None  # None with documents
    tails: Mapping[Contrast, RowTails] = field(default_factory=dict)  # empty with documents
    passages: Passages = field(default_factory=Passages)
    fields: Mapping[str, FieldSummary] = field(default_factory=dict)
    rows: RowTerms | None = None  # only for several models on few rows without documents

    merge_rules = {"rows": _join_while_few}

    def merge(self, other: Summary, offset: int = 0) -> Summary:
        """Return the summary of these rows and the other's, which follow them.

        Rows without documents are known by their numbers, so the other's are moved on by the count of these. That count
        is known here, so `offset` is not used.
        """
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
        if metric is ECE:
            errors = [bins.error for name in (a, b) if name is not None and (bins := self.models[name].confidence_bins)]
            return Mean(errors[0] - sum(errors[1:]), math.nan)
        ratio = self.ratio(metric.numerator, metric.denominator, a, b)
        return Mean(ratio.value / metric.unit, ratio.variance / metric.unit**2, ratio.df)

    def ratio(self, numerator: Quantity, denominator: Quantity, a: str, b: str | None = None) -> Mean:
        """Return the ratio of two totals with its variance, for model a or, paired, for a minus b."""
        signs = {a: 1.0} if b is None else {a: 1.0, b: -1.0}
        infinities = []
        for name, sign in signs.items():
            if self.models[name].tallies.plus_infinity[numerator]:
                infinities.append(sign * math.inf)
            if self.models[name].tallies.minus_infinity[numerator]:
                infinities.append(-sign * math.inf)
        if infinities:
            return Mean(sum(infinities))  # NaN if their signs differ
        return self.ratio_of_finite_terms(numerator, denominator, a, b)

    def ratio_of_finite_terms(self, numerator: Quantity, denominator: Quantity, a: str, b: str | None = None) -> Mean:
        """Return what `ratio` does, with infinite terms standing as 0."""
        key = numerator, denominator, a, b
        if key not in self._ratios:
            self._ratios[key] = self._estimate_ratio(*key)
        return self._ratios[key]

    @cached_property
    def _ratios(self) -> dict[tuple[Quantity, Quantity, str, str | None], Mean]:
        """The ratios that have been estimated, each of which the comparisons ask for several times."""
        return {}

    def _estimate_ratio(self, numerator: Quantity, denominator: Quantity, a: str, b: str | None) -> Mean:
        if self.joint is not None:
            signs = {a: 1.0} if b is None else {a: 1.0, b: -1.0}
            mean = self.joint.ratio({(name, numerator): sign for name, sign in signs.items()}, (a, denominator))
        else:
            mean = document_ratio(*self._paired_totals(numerator, denominator, a, b))
        return Mean(mean.value) if self.models[a].exact else mean

    def total(self, name: str, quantity: Quantity) -> float:
        """Return a model's total of a quantity, in which infinite terms stand as 0."""
        if self.joint is not None:
            return self.joint.total((name, quantity))
        return float(self.by_document(name, quantity).sum())

    def skew(self, metric: Metric, a: str, b: str | None, share_in_bursts: float) -> Skew:
        """Return the skew, seen and expected, of a metric's numerator for model a or, paired, for a minus b."""
        if self.joint is not None:
            if b is not None and (metric.numerator, a, b) not in self.tails:
                return self.skew(metric, b, a, share_in_bursts).negate()
            tails = self.tails[metric.numerator, a, b]
            return tails.expected.merge(Skew(tails.moments.count, tails.moments.squares, tails.moments.cubes))
        expected = Skew()
        if metric.summed_loss is not None and any(
            self.models[name].tallies.likely for name in (a, b) if name is not None
        ):
            first = self.models[a].sums
            assert first is not None
            second = None if b is None else self.models[b].sums
            expected = expected_skew_of_documents(metric.summed_loss, first, second, share_in_bursts)
        totals, sizes = self._paired_totals(metric.numerator, metric.denominator, a, b)
        return expected.merge(document_skew(totals, sizes))

    def sample(self, metric: Metric, a: str, b: str | None, shift: float) -> Sample:
        """Return each document's or row's total of a metric for model a, or for a minus b, as a gate judges them.

        `shift` is added to each, for every unit of the metric's denominator. With b given, a must be the baseline.
        """
        if self.joint is not None:
            sample = self.tails[metric.numerator, a, b].sample
            assert sample is not None
            return sample.shift(shift * self.total(a, metric.denominator) / self.joint.draws)
        totals, sizes = self.by_document(a, metric.numerator), self.by_document(a, metric.denominator)
        if b is not None:
            scale = sizes.sum() / self.total(b, metric.denominator)  # 1, unless their bytes differ
            totals = with_infinities(metric, totals, self.by_document(a, ZEROS))
            totals = totals - scale * self.by_document(b, metric.numerator)
        return Sample.of((totals + shift * sizes)[self.by_document(a, WEIGHT) > 0])

    def _paired_totals(self, numerator: Quantity, denominator: Quantity, a: str, b: str | None) -> tuple[Array, Array]:
        """Return each document's numerator for model a, less model b's if that is given, and a's denominator."""
        totals, sizes = self.by_document(a, numerator), self.by_document(a, denominator)
        if b is not None:
            totals_b, sizes_b = self.by_document(b, numerator), self.by_document(b, denominator)
            totals = totals - _rescale_totals(totals_b, sizes_b, new_sizes=sizes)
        return totals, sizes

    def by_document(self, name: str, quantity: Quantity) -> Array:
        """Return each document's total of a quantity, for a model that has documents."""
        sums = self.models[name].sums
        assert sums is not None
        return sums[quantity]

    def effective_sample_size(self, name: str) -> float:
        """Return the number of independent units of equal weight that a model's data is worth."""
        model = self.models[name]
        if model.exact:
            return math.inf
        if model.sums is not None:
            return kish_sample_size(model.sums[WEIGHT]) if model.sums[WEIGHT].any() else 0.0
        return model.tallies.observations - model.tallies.censored


def _rescale_totals(totals: Array, sizes: Array, new_sizes: Array) -> Array:
    """Return the totals that documents of the new sizes would have, with the same ratio and relative residuals.

    Two models' ratios can then be subtracted document by document, even where their denominators differ.
    """
    if np.array_equal(new_sizes, sizes) or not sizes.sum():
        return totals
    ratio = totals.sum() / sizes.sum()
    return np.asarray(ratio * new_sizes + (totals - ratio * sizes) * new_sizes.sum() / sizes.sum())


def summarise(
    chunk: Mapping[str, Scores], criteria: Criteria, names: Sequence[str], *, of_slice: bool = False
) -> Summary:
    """Summarise the rows of one chunk of each model. The scores' totals are left for the caller to add.

    `names` are all the models, some of which may have ended before this chunk. If there are several, documents get
    checksums of their outcomes, which show whether they can be paired.
    """
    is_comparison = len(names) > 1
    round_robin = any(batch.spectrum is not None and batch.spectrum.conditional for batch in chunk.values())
    models: dict[str, ModelSummary] = {}
    model_chunks: dict[str, ModelChunk] = {}
    risks = {name: Risks.of(batch.columns) for name, batch in chunk.items()}
    metrics: dict[Metric, None] = {}  # those that any model has, in order
    joint_terms: dict[tuple[str, Quantity], Array | float] = {}
    for name, batch in chunk.items():
        columns, spectrum = batch.columns, batch.spectrum
        values = metric_values(name, batch, criteria)
        metrics |= dict.fromkeys(values)
        tallies, terms = compute_terms(batch, values, risks[name])
        if columns.documents is None and columns.ids is not None and len(factorise(columns.ids)[0]) < len(columns):
            raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        if is_comparison:
            terms[ZEROS] = np.isneginf(columns.logprob).astype(np.float64) if tallies.zero_probability else 0.0
        sums = None
        if columns.documents is None:
            joint_terms |= {(name, quantity): column for quantity, column in terms.items()}
        else:
            summed = terms | risks[name].terms(len(columns)) | checksum_terms(columns, of_outcomes=is_comparison)
            sums = DocumentSums.of(summed, columns.weights, columns.documents)
        model_chunks[name] = ModelChunk(columns, terms, sums)
        classes = batch.totals.breakdown.classes
        models[name] = ModelSummary(
            exact=columns.probs is not None and columns.documents is None,
            metrics=frozenset(metric.name for metric in values if metric.loss is None),
            tallies=tallies,
            top_logprob=_top_logprob(columns),
            zeros=_describe_zeros(columns) if tallies.zero_probability else (),
            sums=sums,
            observed=None if spectrum is None else ObservedMass.of(columns, spectrum, round_robin=round_robin),
            kl_histogram=_kl_histogram(columns),
            confidence_bins=ConfidenceBins.of(columns, values[ECE]) if ECE in values else None,
            class_hits=None if classes is None or columns.class_ids is None else ClassHits.of(columns, len(classes)),
        )
    passages = Passages() if of_slice else find_passages(model_chunks, names, criteria)
    if not joint_terms:
        return Summary(models, passages=passages)
    # Models without documents have the same rows and weights, so the last model's stand for all.
    joint = Moments.of(joint_terms, columns.weights, len(columns))
    rows = RowTerms.of(joint_terms, columns.weights, len(columns)) if is_comparison and not of_slice else None
    terms_by_model = {name: model_chunk.terms for name, model_chunk in model_chunks.items()}
    tails = summarise_row_tails(terms_by_model, risks, metrics, columns.weights, gated=bool(criteria.gates.given()))
    return Summary(models, joint=joint, tails=tails, passages=passages, rows=rows)


def _top_logprob(columns: Columns) -> float:
    logprob = columns.logprob if columns.weights is None else columns.logprob[columns.weights > 0]
    return float(np.fmax.reduce(logprob, initial=-np.inf))


def _kl_histogram(columns: Columns) -> Histogram | None:
    """Return the histogram of the positions' KL. From a sketch it takes the estimate that is never negative."""
    divergences = columns.divergences
    if divergences is None:
        return None
    return Histogram.of(divergences.kl if divergences.steady_kl is None else divergences.steady_kl)


def _describe_zeros(columns: Columns) -> tuple[str, ...]:
    """Return, in words, the first few observations of probability 0."""
    is_zero = np.isneginf(columns.logprob)
    if columns.weights is not None:
        is_zero &= columns.weights > 0
    label_columns = (("", columns.text), ("id ", columns.ids), ("in document ", columns.documents))

    def describe(row: int) -> str:
        parts = [prefix + quote(labels[row], 30) for prefix, labels in label_columns if labels is not None]
        return " ".join(parts) or f"row {row}"

    return tuple(map(describe, np.flatnonzero(is_zero)[:_MAX_EXAMPLES]))
