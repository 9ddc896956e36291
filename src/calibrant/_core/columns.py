"""The rows of a model's scores, as typed columns that can be cut and joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._core.fields import filled
from calibrant._core.reference import PositionDivergences, ReferenceDistribution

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
    distribution: ReferenceDistribution | None = None  # for scores that are to be a reference
    divergences: PositionDivergences | None = None  # for those against one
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

    @property
    def required_names(self) -> set[str]:
        """The names of the columns that every batch of one model must have, if any batch has them."""
        return {name for name in self.named() if not name.startswith((KEPT, _GAP, FIELD))} - {_CLASSES}

    def named(self) -> dict[str, Array]:
        """The columns that are there, under the names that they have in saved files and in messages."""
        plain = {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        kept, gaps = (record._asdict() if record else {} for record in (self.distribution, self.divergences))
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
            distribution=ReferenceDistribution(**kept) if (kept := group(KEPT)) else None,
            divergences=PositionDivergences(**gaps) if (gaps := group(_GAP)) else None,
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
