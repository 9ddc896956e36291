"""What a summary sums and counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from calibrant._base.arrays import Array, factorise, keys_of
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.batch import Batch, Columns
from calibrant._core.formula import Formula
from calibrant._core.reference import PositionDivergences
from calibrant._stats.totals import EXACT_DOCUMENTS


@dataclass(frozen=True, eq=False)
class RowTerms:
    """`columns` are by model and quantity, and `counts` are the draws that each row stands for."""

    columns: Mapping[tuple[str, Quantity], Array]
    counts: Array

    @classmethod
    def of(cls, terms: Mapping[tuple[str, Quantity], Array | float], counts: Array | None, rows: int) -> RowTerms:
        columns = {key: np.broadcast_to(values, rows) for key, values in terms.items()}
        return cls(columns, np.broadcast_to(1.0, rows) if counts is None else counts)

    def followed_by(self, other: RowTerms | None) -> RowTerms | None:
        if other is None or len(self.counts) + len(other.counts) > EXACT_DOCUMENTS:
            return None
        columns = {key: np.concatenate((values, other.columns[key])) for key, values in self.columns.items()}
        return RowTerms(columns, np.concatenate((self.counts, other.counts)))


class QuantityKind(Enum):
    WEIGHT = auto()  # of the rows that are not censored
    NATS = auto()
    BYTES = auto()
    ZEROS = auto()  # the rows of probability 0
    LOSS = auto()
    GAP = auto()  # from a reference
    CONTENT = auto()  # a checksum of the documents, the same under any tokenizer
    OUTCOMES = auto()  # a checksum of the outcomes that they were cut into


class Quantity(NamedTuple):
    """One thing that is summed. The name tells those of one kind apart."""

    kind: QuantityKind
    name: str = ""


WEIGHT, NATS, BYTES, ZEROS = map(
    Quantity, (QuantityKind.WEIGHT, QuantityKind.NATS, QuantityKind.BYTES, QuantityKind.ZEROS)
)
DIVERGENCE, VARIATION, AGREEMENT, STEADY, NOISE = (
    Quantity(QuantityKind.GAP, name) for name in PositionDivergences._fields
)


Terms: TypeAlias = dict[Quantity, Array | float]  # for each row, or one number for all


def squares_of(quantity: Quantity) -> Quantity:
    """Where rows have no documents, these give the skewness."""
    return quantity._replace(name=f"{quantity.name} squared")


def quantity_of(loss: Formula) -> Quantity:
    """Where a loss is summed. Log loss is always there, for perplexity."""
    return NATS if loss.is_log else Quantity(QuantityKind.LOSS, loss.name)


@dataclass(frozen=True)
class Tallies:
    """What is counted. An observation is a draw, so a row may hold many, or none."""

    rows: int
    observations: int
    censored: int
    repeated_ids: int
    target_mass: float  # of a target that is known exactly
    plus_infinity: Counter[Quantity] = field(default_factory=Counter)
    minus_infinity: Counter[Quantity] = field(default_factory=Counter)

    @property
    def zero(self) -> int:
        """The observations of probability 0."""
        return self.plus_infinity[NATS]

    def __add__(self, other: Tallies) -> Tallies:
        return Tallies(*(getattr(self, item.name) + getattr(other, item.name) for item in fields(self)))


def terms_of(name: str, batch: Batch, losses: Sequence[Formula], *, skewed: bool) -> tuple[Tallies, Terms]:
    """The counts, and each row's terms of the sums. Infinite and censored terms are counted apart, and stand as 0.

    If `skewed`, the skewness of every loss is wanted, and not only that of KL.
    """
    columns, surprisal = batch.columns, 0.0 - batch.columns.logprob
    censored = np.isnan(surprisal) if np.isnan(surprisal.min()) else None
    draws = columns.counts if columns.probs is None else columns.probs > 0

    def count(where: Array) -> int:
        return int(where.sum() if draws is None else draws[where].sum())

    values = {NATS: surprisal}
    values |= {quantity_of(loss): _loss_values(name, batch, loss, surprisal) for loss in losses if not loss.is_log}
    if columns.nbytes is not None:
        values[BYTES] = columns.nbytes
    for kind, column in (columns.gaps._asdict() if columns.gaps else {}).items():
        if column is not None:
            values[Quantity(QuantityKind.GAP, kind)] = column.astype(np.float64, copy=False)
    lopsided = [DIVERGENCE, VARIATION] if columns.gaps else []
    lopsided += [NATS, *map(quantity_of, losses)] if skewed else []
    for quantity in lopsided if columns.documents is None else ():
        values[squares_of(quantity)] = np.clip(values[quantity], -1e150, 1e150) ** 2
    ids = columns.ids if columns.documents is None else None
    tallies = Tallies(
        rows=len(batch),
        observations=len(batch) if draws is None else int(draws.sum()),
        censored=0 if censored is None else count(censored),
        repeated_ids=0 if ids is None else len(ids) - len(factorise(ids)[0]),
        target_mass=0.0 if columns.probs is None else float(columns.probs.sum()),
    )
    found: Terms = {WEIGHT: 1.0 if censored is None else 1.0 - censored}
    for quantity, terms in values.items():
        terms = terms if censored is None else np.where(censored, 0.0, terms)
        if not np.isfinite(terms).all():
            if np.isnan(terms).any():
                raise CalibrantError(
                    f"loss {quote(quantity.name)} is NaN at log-probability "
                    f"{columns.logprob[np.argmax(np.isnan(terms))]}; define it for all values from -inf to 0"
                )
            tallies.plus_infinity[quantity] = count(terms == np.inf)
            tallies.minus_infinity[quantity] = count(terms == -np.inf)
            terms = np.where(np.isfinite(terms), terms, 0.0)
        found[quantity] = terms
    return tallies, found


def _loss_values(name: str, batch: Batch, loss: Formula, surprisal: Array) -> Array:
    values = np.asarray(loss.value(surprisal), np.float64)
    if values.shape != surprisal.shape:
        raise CalibrantError(f"loss {quote(loss.name)} must give one value for each log-probability")
    if loss.pooled is None:
        return values
    sums: Array | float | None = batch.columns.powers.get(loss.pooled.exponent)
    if sums is None and batch.census is not None:
        sums = batch.census.power_sum(loss.pooled.exponent)
    if sums is None:
        raise CalibrantError(
            f"{loss.name} needs the probability of every outcome, which the scores of {quote(name)} do not hold. "
            f"Use a table, or ask for it while scoring logits: losses=[{loss.name!r}], or --loss {loss.name}"
        )
    return np.asarray(values + loss.pooled.factor * sums)


def checksums(columns: Columns) -> dict[Quantity, Array]:
    """Terms whose sums by document agree between models that scored the same data."""

    def checksum(labels: Array) -> Array:
        return (keys_of(labels) >> np.uint64(44)).astype(np.float64)

    found = {Quantity(QuantityKind.CONTENT, kind): column for kind, column in columns.digests.items()}
    if columns.text is not None:
        found[Quantity(QuantityKind.OUTCOMES, "text" if columns.text.dtype == object else "numbers")] = checksum(
            columns.text
        )
    if columns.ids is not None:
        found[Quantity(QuantityKind.OUTCOMES, "ids")] = checksum(columns.ids)
    return found
