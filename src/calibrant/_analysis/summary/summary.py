"""Everything that the statistics need of some scores, in bounded memory. Summaries of consecutive batches add."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from calibrant._analysis.summary.class_hits import ClassHits
from calibrant._analysis.summary.observed import Observed
from calibrant._analysis.summary.passages import Passages, Side, passages_of
from calibrant._analysis.summary.terms import (
    WEIGHT,
    ZEROS,
    Quantity,
    RowTerms,
    Tallies,
    checksums,
    quantity_of,
    squares_of,
    terms_of,
)
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.batch import Batch, Columns, Origin
from calibrant._core.breakdown import Breakdown
from calibrant._core.fields import check_values
from calibrant._core.formula import Formula
from calibrant._core.grid import Grid
from calibrant._core.reference import ReferenceStats
from calibrant._stats.intervals import Mean, effective_number
from calibrant._stats.quantiles import Histogram
from calibrant._stats.totals import DocumentSums, Moments, document_ratio, document_skew

REPEATED_IDS = (
    "repeats an id, so its rows cannot be paired; if ids label groups of rows, give them as documents "
    "(--document-column), and otherwise leave them out"
)
_EXAMPLES = 5


@dataclass(frozen=True, eq=False)
class ModelSummary:
    layout: frozenset[str]
    exact: bool  # whether the target is known exactly, not sampled
    has_bytes: bool
    tallies: Tallies
    top_logprob: float
    zeros: tuple[str, ...]  # some observations of probability 0, for a warning
    origin: Origin
    sums: DocumentSums[Quantity] | None  # None without documents
    observed: Observed | None  # None without a spectrum
    against: ReferenceStats | None = None
    divergences: Histogram | None = None  # of the positions' KL
    breakdown: Breakdown = field(default_factory=Breakdown)
    class_hits: ClassHits | None = None

    @property
    def documents(self) -> int:
        """The number of documents, where without any each observation is one."""
        return self.tallies.observations if self.sums is None else self.sums.count

    def __add__(self, other: ModelSummary) -> ModelSummary:
        if odd := " and ".join(sorted(self.layout ^ other.layout)):
            raise CalibrantError(f"only some of one model's batches or files have {odd}; give it for all or for none")
        sums = observed = class_hits = None
        turn = self.tallies.rows if self.sums is None else None
        breakdown = self.breakdown.followed_by(other.breakdown, turn)
        if breakdown.classes and self.class_hits and other.class_hits:
            class_hits = self.class_hits + other.class_hits
        if self.sums is not None and other.sums is not None:
            sums = self.sums + other.sums
        if self.observed is not None and other.observed is not None:
            observed = self.observed.followed_by(other.observed, turn)
        top, zeros = max(self.top_logprob, other.top_logprob), (self.zeros + other.zeros)[:_EXAMPLES]
        tallies, origin = self.tallies + other.tallies, self.origin + other.origin
        added = replace(
            self, tallies=tallies, top_logprob=top, zeros=zeros, origin=origin, sums=sums, observed=observed
        )
        added = replace(added, breakdown=breakdown, class_hits=class_hits)
        if self.against is None or other.against is None:
            return added
        against = self.against.followed_by(other.against, self.tallies.rows, documents=sums is not None)
        divergences = self.divergences and other.divergences and self.divergences + other.divergences
        return replace(added, against=against, divergences=divergences)


class Repeats(NamedTuple):
    """Whether a field follows from the outcome, going by the draws of an outcome that came before."""

    crossings: float  # those that are in another slice than its first
    by_chance: float  # how many would be, if the field had nothing to do with the outcome
    is_outcome: bool  # whether each slice has had one outcome, and each outcome one slice

    def merged(self, other: Repeats) -> Repeats:
        return Repeats(
            self.crossings + other.crossings, self.by_chance + other.by_chance, self.is_outcome and other.is_outcome
        )


@dataclass(frozen=True, eq=False)
class SliceSummary:
    """The rows of one slice."""

    summary: Summary  # without spectra, which come with a model's `breakdown`
    hits: Mapping[str, Grid]  # for each model that can be audited, by block and by the audit's bucket

    def __add__(self, other: SliceSummary) -> SliceSummary:
        return SliceSummary(self.summary + other.summary, _added(self.hits, other.hits))


@dataclass(frozen=True, eq=False)
class FieldSummary:
    """The slices of one field."""

    name: str
    parts: Mapping[str, SliceSummary]
    repeats: Repeats

    def __add__(self, other: FieldSummary) -> FieldSummary:
        check_values(self.name, len(parts := _added(self.parts, other.parts)))
        return FieldSummary(self.name, parts, self.repeats.merged(other.repeats))


_Summed = TypeVar("_Summed", ModelSummary, Grid, SliceSummary, FieldSummary)


def _added(first: Mapping[str, _Summed], second: Mapping[str, _Summed]) -> dict[str, _Summed]:
    return {**first, **{key: first[key] + item if key in first else item for key, item in second.items()}}


@dataclass(frozen=True, eq=False)
class Summary:
    """Models with documents are summed apart, in any order. Without documents, their rows go side by side."""

    models: dict[str, ModelSummary] = field(default_factory=dict)
    joint: Moments[tuple[str, Quantity]] | None = None
    passages: Passages = field(default_factory=Passages)
    fields: Mapping[str, FieldSummary] = field(default_factory=dict)
    rows: RowTerms | None = None

    def __add__(self, other: Summary) -> Summary:
        joint = self.joint + other.joint if self.joint and other.joint else self.joint or other.joint
        rows = next(iter(self.models.values())).tallies.rows if self.joint else 0
        passages = self.passages.followed_by(other.passages, rows)
        kept = self.rows or other.rows
        if self.joint and other.joint:
            kept = self.rows and self.rows.followed_by(other.rows)
        return Summary(_added(self.models, other.models), joint, passages, _added(self.fields, other.fields), kept)

    def mean(self, quantity: Quantity, per: Quantity, a: str, b: str | None = None) -> Mean:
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
            squares = {(name, quantity): (name, squares_of(quantity)) for name in signs}
            return self.joint.skew(dict(zip(squares, signs.values(), strict=True)), squares)
        sums = {name: model.sums for name in signs if (model := self.models[name]).sums}
        return document_skew(sums[a][quantity] - (0 if b is None else sums[b][quantity]), sums[a][WEIGHT])

    def units(self, name: str) -> float:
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
    chunk: Mapping[str, Batch],
    losses: Sequence[Formula],
    *,
    names: Sequence[str] = (),
    skewed: bool = False,
    of_slice: bool = False,
) -> Summary:
    """Summarise one chunk of each model. `names` are all the models, of which some may have ended before it.

    If they are to be compared, documents get checksums of their outcomes.
    """
    compared, sides = len(names or chunk) > 1, {}
    models: dict[str, ModelSummary] = {}
    joint: dict[tuple[str, Quantity], Array | float] = {}
    in_turn = any(batch.census is not None and batch.census.conditional for batch in chunk.values())
    for name, batch in chunk.items():
        columns, weights, gaps = batch.columns, batch.columns.weights, batch.columns.gaps
        tallies, terms = terms_of(name, batch, losses, skewed=skewed)
        if tallies.repeated_ids and compared:
            raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        if compared and not of_slice:
            terms[ZEROS] = np.isneginf(columns.logprob).astype(np.float64) if tallies.zero else 0.0
        sums = None
        if columns.documents is None:
            joint |= {(name, quantity): values for quantity, values in terms.items()}
        else:
            sums = DocumentSums.of(terms | checksums(columns) if compared else terms, weights, columns.documents)
        sides[name], classes = Side(columns, terms, sums), batch.breakdown.classes
        weighted = columns.logprob if weights is None else columns.logprob[weights > 0]
        models[name] = ModelSummary(
            layout=batch.layout,
            exact=columns.probs is not None,
            has_bytes=columns.nbytes is not None,
            tallies=tallies,
            top_logprob=float(np.fmax.reduce(weighted, initial=-np.inf)),
            zeros=_zeros(columns) if tallies.zero else (),
            origin=batch.origin,
            sums=sums,
            observed=None if batch.census is None else Observed.of(columns, batch.census, in_turn=in_turn),
            against=batch.against,
            divergences=gaps and Histogram.of(gaps.kl if gaps.steady_kl is None else gaps.steady_kl),
            breakdown=batch.breakdown,
            class_hits=None if classes is None else ClassHits.of(columns, len(classes)),
        )
    passages = Passages() if of_slice else passages_of(sides, names or list(chunk), list(map(quantity_of, losses)))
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
