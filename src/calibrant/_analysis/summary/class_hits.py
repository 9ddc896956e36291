"""How often each class came, and in how many documents."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, keys_of, runs
from calibrant._base.merging import Mergeable, merge
from calibrant._core.breakdown import pools_of
from calibrant._core.columns import Columns
from calibrant._core.grid import Grid

ENOUGH_DOCUMENTS = 10


@dataclass(frozen=True, eq=False)
class ClassHits(Mergeable):
    grid: Grid  # [0, pool, class], in the pools of the classes' masses
    pairs: Array  # a row of classes over a row of documents' keys, with up to `ENOUGH_DOCUMENTS` for a class

    merge_rules = {"grid": merge, "pairs": lambda first, second: _few(np.hstack((first, second)))}

    @classmethod
    def of(cls, columns: Columns, classes: int) -> ClassHits:
        assert columns.class_ids is not None
        seen = np.bincount(columns.class_ids) > 0
        cells, slot = np.flatnonzero(seen), (np.cumsum(seen) - 1)[columns.class_ids]
        keys, lengths = np.zeros(1, np.uint64), np.array([len(columns)])
        if columns.documents is not None:
            starts, lengths = runs(columns.documents)
            keys = keys_of(columns.documents[starts])
        pools, pool = np.unique(pools_of(keys, classes), return_inverse=True)
        table = np.bincount(
            np.repeat(pool, lengths) * len(cells) + slot, columns.counts, minlength=len(pools) * len(cells)
        )
        pairs = np.empty((2, 0), np.uint64)
        if columns.documents is not None:
            pairs = _few(
                np.stack((columns.class_ids.astype(np.uint64), np.repeat(keys, lengths)))[
                    :, slice(None) if columns.counts is None else columns.counts > 0
                ]
            )
        return cls(Grid(pools, cells, table.reshape(1, len(pools), -1).astype(np.float64), folded=True), pairs)

    def widespread(self, classes: int) -> Array:
        """Whether each class is in enough documents."""
        return np.asarray(np.bincount(self.pairs[0].astype(np.int64), minlength=classes) >= ENOUGH_DOCUMENTS)


def _few(pairs: Array) -> Array:
    if not pairs.size:
        return pairs
    pairs = pairs[:, np.lexsort(pairs[::-1])]
    pairs = pairs[:, np.append(True, (pairs[:, 1:] != pairs[:, :-1]).any(axis=0))]
    starts, lengths = runs(pairs[0])
    return pairs[:, np.arange(pairs.shape[1]) - np.repeat(starts, lengths) < ENOUGH_DOCUMENTS]
