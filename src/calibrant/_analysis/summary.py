"""Everything that the statistics need of some scores, in bounded memory. Summaries of consecutive batches add."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant._analysis.observed import Observed
from calibrant._analysis.quantities import WEIGHT, Quantity, Tallies, checksums, squares_of, terms_of
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.batch import Batch, Columns, Origin
from calibrant._core.formula import Formula
from calibrant._core.reference import Against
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
    against: Against | None = None
    divergences: Histogram | None = None  # of the positions' KL

    @property
    def documents(self) -> int:
        """The number of documents, where without any each observation is one."""
        return self.tallies.observations if self.sums is None else self.sums.count

    def __add__(self, other: ModelSummary) -> ModelSummary:
        if odd := " and ".join(sorted(self.layout ^ other.layout)):
            raise CalibrantError(f"only some of one model's batches or files have {odd}; give it for all or for none")
        sums = observed = None
        if self.sums is not None and other.sums is not None:
            sums = self.sums + other.sums
        if self.observed is not None and other.observed is not None:
            observed = self.observed.followed_by(other.observed, self.tallies.rows if sums is None else None)
        top, zeros = max(self.top_logprob, other.top_logprob), (self.zeros + other.zeros)[:_EXAMPLES]
        tallies, origin = self.tallies + other.tallies, self.origin + other.origin
        added = replace(
            self, tallies=tallies, top_logprob=top, zeros=zeros, origin=origin, sums=sums, observed=observed
        )
        if self.against is None or other.against is None:
            return added
        against = self.against.followed_by(other.against, self.tallies.rows, documents=sums is not None)
        divergences = self.divergences and other.divergences and self.divergences + other.divergences
        return replace(added, against=against, divergences=divergences)


@dataclass(frozen=True, eq=False)
class Summary:
    """Models with documents are summed apart, in any order. Without documents, their rows go side by side."""

    models: dict[str, ModelSummary] = field(default_factory=dict)
    joint: Moments[tuple[str, Quantity]] | None = None

    def __add__(self, other: Summary) -> Summary:
        models = dict(self.models)
        for name, model in other.models.items():
            models[name] = models[name] + model if name in models else model
        if self.joint is None or other.joint is None:
            return Summary(models, self.joint or other.joint)
        return Summary(models, self.joint + other.joint)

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
        """That of the `mean` of KL or of total variation."""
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


def summarise(chunk: Mapping[str, Batch], losses: Sequence[Formula], *, compared: bool = False) -> Summary:
    """Summarise one chunk of each model. If they will be `compared`, documents get checksums of their outcomes."""
    models: dict[str, ModelSummary] = {}
    joint: dict[tuple[str, Quantity], Array | float] = {}
    in_turn = any(batch.census is not None and batch.census.conditional for batch in chunk.values())
    for name, batch in chunk.items():
        columns, weights, gaps = batch.columns, batch.columns.weights, batch.columns.gaps
        tallies, terms = terms_of(name, batch, losses)
        if tallies.repeated_ids and compared:
            raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        sums = None
        if columns.documents is None:
            joint |= {(name, quantity): values for quantity, values in terms.items()}
        else:
            sums = DocumentSums.of(terms | checksums(columns) if compared else terms, weights, columns.documents)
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
        )
    return Summary(models, Moments.of(joint, weights, len(batch)) if joint else None)


def _zeros(columns: Columns) -> tuple[str, ...]:
    hit = np.isneginf(columns.logprob)
    if columns.weights is not None:
        hit &= columns.weights > 0
    labelled = (("", columns.text), ("id ", columns.ids), ("in document ", columns.documents))

    def described(row: int) -> str:
        parts = [word + quote(labels[row], 30) for word, labels in labelled if labels is not None]
        return " ".join(parts) or f"row {row}"

    return tuple(map(described, np.flatnonzero(hit)[:_EXAMPLES]))
