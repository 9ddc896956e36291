"""The rows of a model's scores, as typed columns that can be cut and joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._core.fields import fill_missing_fields
from calibrant._core.reference import PositionDivergences, ReferenceDistribution

# Rows analysed at a time. It is a multiple of `grid.BLOCKS`, so that every chunk starts at block 0.
CHUNK_ROWS = 127 * 1024
# What servers write in place of a log-probability that they do not have.
SENTINELS = (-9999.0, float(np.finfo(np.float32).min))
# In saved files, the columns of each group are named by one of these prefixes and their key.
_DIGEST_PREFIX = "digest:"
_POWER_PREFIX = "power:"
_STATISTIC_PREFIX = "statistic:"
_DIVERGENCE_PREFIX = "reference:"
DISTRIBUTION_PREFIX = "kept:"  # the distribution of a reference
FIELD_PREFIX = "field:"
_CLASSES = "class_ids"

# The keys of `Columns.statistics`. These four come from each row's whole distribution:
HIGHER = "higher"  # the number of outcomes that the model ranks above the one that came
TIED = "tied"  # the number that it ranks level with that one, which is itself among them
CONFIDENCE = "confidence"  # the probability of its likeliest outcome
BRIER = "brier"
RANK_STATISTICS = (HIGHER, TIED, CONFIDENCE, BRIER)
# These three are for a server that lists only its likeliest tokens:
OUTSIDE = "outside"  # the probability that is not shown to be on one of the choices
UNLISTED = "unlisted"  # the most that choices which are not listed can hold of the renormalised probability
SLACK = "slack"  # by how much the log-probability may be lower than the row says; inf if its outcome is not listed
CANDIDATES_DIGEST = "candidates"  # the checksum of a set's name and items, which is no checksum of a text
FILE_COLUMN = "column:"  # followed by the name of a column of numbers in the user's file


class RowNeeds(NamedTuple):
    """What the losses and the metrics need of each row, beside its log-probability."""

    powers: tuple[float, ...] = ()  # the k for which a non-local loss needs the sum of q ** k
    ranks: bool = False  # whether they need the `RANK_STATISTICS`
    columns: tuple[str, ...] = ()  # of numbers in the user's file


NO_NEEDS = RowNeeds()


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrays of one length. The first eight are the arguments of `Scores`; a censored log-probability is NaN.

    Rows with sample weights always have documents, if only their own numbers. An observation with a soft label takes
    one row for each outcome that has a share of that label.
    """

    logprob: Array
    counts: Array | None = None
    probs: Array | None = None
    documents: Array | None = None
    ids: Array | None = None
    nbytes: Array | None = None
    text: Array | None = None
    sample_weights: Array | None = None  # times any `label_shares`
    label_shares: Array | None = None
    statistics: Mapping[str, Array] = field(default_factory=dict)  # what metrics other than losses are found from
    digests: Mapping[str, Array] = field(default_factory=dict)  # checksums, by kind, that must agree between models
    powers: Mapping[float, Array] = field(default_factory=dict)  # for each k, the sum of q ** k at each position
    distribution: ReferenceDistribution | None = None  # for scores that are to be a reference
    divergences: PositionDivergences | None = None  # for scores that were compared with a reference
    fields: Mapping[str, Array] = field(default_factory=dict)  # what the rows can be sliced by
    class_ids: Array | None = None  # each outcome's index among the classes, if their masses were summed

    def __post_init__(self) -> None:
        self.logprob.flags.writeable = False

    def __len__(self) -> int:
        return len(self.logprob)

    def __getitem__(self, rows: Array | slice) -> Columns:
        return self.from_named({name: column[rows] for name, column in self.named().items()})

    @property
    def weights(self) -> Array | None:
        """The rows' sample weights, counts or target probabilities, or None if each row counts once."""
        if self.sample_weights is not None:
            return self.sample_weights
        return self.probs if self.counts is None else self.counts

    @property
    def required_names(self) -> set[str]:
        """The names of the columns that every batch of one model must have, if any batch has them."""
        return {
            name
            for name in self.named()
            if not name.startswith((DISTRIBUTION_PREFIX, _DIVERGENCE_PREFIX, FIELD_PREFIX))
        } - {_CLASSES, *(_STATISTIC_PREFIX + name for name in RANK_STATISTICS)}

    def named(self) -> dict[str, Array]:
        """Return the columns that are there, under the names that they have in saved files and in messages."""
        columns = {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        groups: dict[str, Mapping[Any, Array | None]] = {
            _DIGEST_PREFIX: self.digests,
            _POWER_PREFIX: self.powers,
            _STATISTIC_PREFIX: self.statistics,
            DISTRIBUTION_PREFIX: self.distribution._asdict() if self.distribution else {},
            _DIVERGENCE_PREFIX: self.divergences._asdict() if self.divergences else {},
            FIELD_PREFIX: self.fields,
        }
        for prefix, group in groups.items():
            columns |= {f"{prefix}{key}": column for key, column in group.items() if column is not None}
        return columns

    @classmethod
    def from_named(cls, columns: Mapping[str, Array]) -> Columns:
        """Return the columns that `named` gave."""

        def group(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): column for name, column in columns.items() if name.startswith(prefix)}

        ungrouped: dict[str, Any] = {
            name: column for name, column in columns.items() if name in cls.__dataclass_fields__
        }
        distribution = group(DISTRIBUTION_PREFIX)
        divergences = group(_DIVERGENCE_PREFIX)
        return cls(
            **ungrouped,
            digests=group(_DIGEST_PREFIX),
            powers={float(k): column for k, column in group(_POWER_PREFIX).items()},
            statistics=group(_STATISTIC_PREFIX),
            distribution=ReferenceDistribution(**distribution) if distribution else None,
            divergences=PositionDivergences(**divergences) if divergences else None,
            fields=group(FIELD_PREFIX),
        )

    @classmethod
    def concat(cls, parts: Sequence[Columns]) -> Columns:
        """Join several parts' rows. A field is empty where a part lacks it. Classes and ranks stay if all have them."""
        if len(parts) == 1:
            return parts[0]
        fields = dict.fromkeys(name for part in parts for name in part.fields)
        parts = [replace(part, fields=fill_missing_fields(part.fields, fields, len(part))) for part in parts]
        tables = [part.named() for part in parts]
        shared = [name for name in tables[0] if all(name in table for table in tables)]
        return cls.from_named({name: np.concatenate([table[name] for table in tables]) for name in shared})
