"""The record behind `Scores`: typed columns, with the spectrum and the origin that go with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._core.breakdown import Breakdown
from calibrant._core.fields import filled
from calibrant._core.provenance import Provenance, merged
from calibrant._core.reference import PositionDivergences, ReferenceDistribution, ReferenceStats
from calibrant._core.spectrum import Census

# Rows analysed at a time. A multiple of the number of blocks, so that whole chunks never turn them.
CHUNK_ROWS = 127 * 1024
# What servers write in place of a log-probability that they do not have.
SENTINELS = (-9999.0, float(np.finfo(np.float32).min))
_DIGEST, _POWER, _GAP, KEPT, FIELD = "digest:", "power:", "reference:", "kept:", "field:"
_CLASSES = "class_ids"


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrays of one length. The first seven are the arguments of `Scores`; a censored log-probability is NaN."""

    logprob: Array
    counts: Array | None = None
    probs: Array | None = None
    documents: Array | None = None
    ids: Array | None = None
    nbytes: Array | None = None
    text: Array | None = None
    digests: Mapping[str, Array] = field(default_factory=dict)  # checksums, by kind, that must agree between models
    powers: Mapping[float, Array] = field(default_factory=dict)  # for each k, the sum of q ** k at each position
    kept: ReferenceDistribution | None = None  # for scores that are to be a reference
    gaps: PositionDivergences | None = None  # for those against one
    fields: Mapping[str, Array] = field(default_factory=dict)  # what the rows can be sliced by
    class_ids: Array | None = None  # each outcome's place among the classes, if their masses were summed

    def __post_init__(self) -> None:
        self.logprob.flags.writeable = False

    def __len__(self) -> int:
        return len(self.logprob)

    def __getitem__(self, rows: Array | slice) -> Columns:
        return self.from_named({name: column[rows] for name, column in self.named().items()})

    @property
    def weights(self) -> Array | None:
        return self.probs if self.counts is None else self.counts

    def named(self) -> dict[str, Array]:
        """The columns that are there, under the names that they have in saved files and in messages."""
        plain = {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        kept, gaps = (record._asdict() if record else {} for record in (self.kept, self.gaps))
        groups: dict[str, Mapping[Any, Array | None]] = {
            _DIGEST: self.digests,
            _POWER: self.powers,
            KEPT: kept,
            _GAP: gaps,
            FIELD: self.fields,
        }
        for prefix, group in groups.items():
            plain |= {f"{prefix}{key}": column for key, column in group.items() if column is not None}
        return plain

    @classmethod
    def from_named(cls, named: Mapping[str, Array]) -> Columns:
        def group(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): column for name, column in named.items() if name.startswith(prefix)}

        plain: dict[str, Any] = {name: column for name, column in named.items() if name in cls.__dataclass_fields__}
        return cls(
            **plain,
            digests=group(_DIGEST),
            powers={float(k): column for k, column in group(_POWER).items()},
            kept=ReferenceDistribution(**kept) if (kept := group(KEPT)) else None,
            gaps=PositionDivergences(**gaps) if (gaps := group(_GAP)) else None,
            fields=group(FIELD),
        )

    @classmethod
    def concat(cls, parts: Sequence[Columns]) -> Columns:
        if len(parts) == 1:
            return parts[0]
        fields = dict.fromkeys(name for part in parts for name in part.fields)
        parts = [replace(part, fields=filled(part.fields, fields, len(part))) for part in parts]
        if any(part.class_ids is None for part in parts):
            parts = [replace(part, class_ids=None) for part in parts]
        named = [part.named() for part in parts]
        return cls.from_named({name: np.concatenate([part[name] for part in named]) for name in named[0]})


@dataclass(frozen=True)
class Certificate:
    """With probability 1 - `delta` over independent draws, the model is (`alpha1`, `alpha2`)-calibrated."""

    alpha1: float
    """Every level of probability has at least 1 - alpha1 times its true mass."""
    alpha2: float
    """The levels with more than 1 + alpha1 times their true mass hold at most this much of the model's."""
    delta: float
    """The chance that the certificate is false."""
    shortfall: float
    """The least alpha1 for the lower limit alone, which is all that the bounds on losses need."""
    log_domain_size: float
    """The natural log of the number of outcomes that it covers, or inf if the domain has no bound."""
    uncovered: float = 0.0
    """If not 0, nothing is claimed of a last group that has up to this much of the true mass."""
    padding: float = 0.0
    """If not 0, the claim is about the domain enlarged by dummy outcomes, which take about this much of the mass."""


@dataclass(frozen=True)
class Origin:
    """What a model or a reader says of its scores."""

    notes: tuple[str, ...] = ()  # shown as warnings with every result
    failed: int = 0  # lines of a file that held an error in place of scores
    generated: bool = False  # the model's own output, not held-out data
    settings: dict[str, Any] = field(default_factory=dict)
    certificate: Certificate | None = None
    source: Provenance | None = None
    lost_bytes: int = 0  # of the text, which its tokens do not decode to
    words: float = 0.0  # the weighted number in sentences that are each one observation, counting their ends

    def __add__(self, other: Origin) -> Origin:
        return replace(
            self,
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
            failed=self.failed + other.failed,
            generated=self.generated or other.generated,
            source=merged(self.source, other.source),
            lost_bytes=self.lost_bytes + other.lost_bytes,
            words=self.words + other.words,
        )

    def uncounted(self) -> Origin:
        """Without its counts, for rows that follow those that carry them."""
        source = None if self.source is None else replace(self.source, left_out={})
        return replace(self, failed=0, lost_bytes=0, words=0.0, source=source)


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of one model's scores, already checked."""

    columns: Columns
    census: Census | None = None
    origin: Origin = field(default_factory=Origin)
    against: ReferenceStats | None = None
    breakdown: Breakdown = field(default_factory=Breakdown)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def layout(self) -> frozenset[str]:
        """The names of what it holds, which must be the same in all of one model's batches."""
        names = {name for name in self.columns.named() if not name.startswith((KEPT, _GAP, FIELD))} - {_CLASSES}
        if self.columns.kept is not None:
            model = [self.origin.settings.get(key) for key in ("weights", "dtype", "temperature", "maps")]
            names.add(f"{self.columns.kept.values.shape[1]:,} entries of the distribution of {model}")
        if self.against is not None:
            names.add("a reference" if self.against.referent.sketch is None else "a sketched reference")
        return frozenset(names if self.census is None else names | {"a spectrum"})

    def rows(self, rows: Array | slice) -> Batch:
        """Some rows, or the rows in another order, with the whole spectrum."""
        return replace(self, columns=self.columns[rows])

    def noting(self, more: Origin) -> Batch:
        return replace(self, origin=self.origin + more)

    def continued(self, columns: Columns) -> Batch:
        """Later rows of the same scores, without what this batch already counts for all of them."""
        census = None if self.census is None else self.census.remainder()
        against = self.against and self.against.remainder()
        return Batch(columns, census, self.origin.uncounted(), against, self.breakdown.remainder())

    @classmethod
    def concat(cls, batches: Iterable[Batch]) -> Batch:
        joiner = Joiner()
        columns = Columns.concat(list(joiner.columns_of(batches)))
        return cls(columns, joiner.census, joiner.origin, joiner.against, joiner.breakdown)


class Joiner:
    """Adds up the spectra and origins of one model's batches as they pass."""

    def __init__(self) -> None:
        self.census: Census | None = None
        self.origin = Origin()
        self.against: ReferenceStats | None = None
        self.breakdown = Breakdown()

    def columns_of(self, batches: Iterable[Batch]) -> Iterator[Columns]:
        """Each batch's columns, once they are known to be like the first's."""
        rows, layout = 0, None
        for index, batch in enumerate(batches):
            if layout is None:
                layout, self.census, self.origin, self.against = batch.layout, batch.census, batch.origin, batch.against
                self.breakdown = batch.breakdown
            elif odd := " and ".join(sorted(layout ^ batch.layout)):
                raise CalibrantError(f"only one of batches 0 and {index} has {odd}; give it for all or for none")
            else:
                self.origin += batch.origin
                turn = rows if batch.columns.documents is None else None
                self.breakdown = self.breakdown.followed_by(batch.breakdown, turn)
                if self.census is not None and batch.census is not None:
                    self.census = self.census.followed_by(batch.census, turn)
                if self.against is not None and batch.against is not None:
                    self.against = self.against.followed_by(batch.against, rows, documents=turn is None)
            rows += len(batch)
            yield batch.columns
        if layout is None:
            raise CalibrantError("there are no batches to join; give at least one Scores")
