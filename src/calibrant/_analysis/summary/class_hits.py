"""How often each class was observed, and in how many documents."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, find_runs
from calibrant._base.merging import Mergeable, merge
from calibrant._core.breakdown import assign_pools
from calibrant._core.columns import Columns
from calibrant._core.grid import Grid, hash_documents

MIN_DOCUMENTS = 10  # a class that is in fewer gets no interval


@dataclass(frozen=True, eq=False)
class ClassHits(Mergeable):
    """The observed counts that the audit by class sets against `ClassMasses`."""

    grid: Grid  # [0, pool, class], where a pool is a group of whole documents, as in `ClassMasses`
    occurrences: Array  # [2, pair]: a class, and the key of a document that has it; up to `MIN_DOCUMENTS` for a class

    merge_rules = {"grid": merge, "occurrences": lambda first, second: _limit_per_class(np.hstack((first, second)))}

    @classmethod
    def of(cls, columns: Columns, classes: int) -> ClassHits:
        """Count how often each class is the outcome of these rows. `classes` is the number that the model has."""
        assert columns.class_ids is not None
        is_observed = np.bincount(columns.class_ids) > 0
        observed_classes = np.flatnonzero(is_observed)
        class_index = (np.cumsum(is_observed) - 1)[columns.class_ids]
        if columns.documents is None:
            keys, lengths = np.zeros(1, np.uint64), np.array([len(columns)])
            occurrences = np.empty((2, 0), np.uint64)
        else:
            starts, lengths = find_runs(columns.documents)
            keys = hash_documents(columns.documents[starts])
            occurrences = np.stack((columns.class_ids.astype(np.uint64), np.repeat(keys, lengths)))
            if columns.weights is not None:
                occurrences = occurrences[:, columns.weights > 0]
        pools, pool_of_run = np.unique(assign_pools(keys, classes, columns.documents), return_inverse=True)
        flat_index = np.repeat(pool_of_run, lengths) * len(observed_classes) + class_index
        counts = np.bincount(flat_index, columns.weights, minlength=len(pools) * len(observed_classes))
        grid = Grid(pools, observed_classes, counts.reshape(1, len(pools), -1).astype(np.float64), folded=True)
        return cls(grid, _limit_per_class(occurrences))

    def is_in_enough_documents(self, classes: int) -> Array:
        """Return a mask of the classes that are in at least `MIN_DOCUMENTS` documents."""
        return np.asarray(np.bincount(self.occurrences[0].astype(np.int64), minlength=classes) >= MIN_DOCUMENTS)


def _limit_per_class(pairs: Array) -> Array:
    """Return the distinct pairs of class and document, sorted, with at most `MIN_DOCUMENTS` for each class."""
    if not pairs.size:
        return pairs
    pairs = pairs[:, np.lexsort(pairs[::-1])]
    is_new = np.append(True, (pairs[:, 1:] != pairs[:, :-1]).any(axis=0))
    pairs = pairs[:, is_new]
    starts, lengths = find_runs(pairs[0])
    rank_in_class = np.arange(pairs.shape[1]) - np.repeat(starts, lengths)
    return pairs[:, rank_in_class < MIN_DOCUMENTS]
