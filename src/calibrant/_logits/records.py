"""The records that all three implementations take and return."""

from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array


class GroupIndex(NamedTuple):
    """The group that each row is counted in. If there are no groups, nothing is counted."""

    codes: Array  # for each row, a number from 0 to below `n_groups`
    n_groups: int

    @classmethod
    def empty(cls, n_rows: int) -> "GroupIndex":
        """Return an index with no groups."""
        return cls(np.zeros(n_rows, np.int64), 0)


class RowGroups(NamedTuple):
    """Three nested groupings of the rows: each stratum lies in one block, and each block in one pool."""

    blocks: GroupIndex  # Each has a spectrum.
    strata: GroupIndex  # The rows of a stratum share their block and the value of every field that is sliced by.
    pools: GroupIndex  # Each has a sum of probabilities for every class.
    weights: Array | None = None  # what each row counts for in all those sums

    @property
    def indices(self) -> tuple[GroupIndex, GroupIndex, GroupIndex]:
        return self.blocks, self.strata, self.pools


class ScanResult(NamedTuple):
    """What one pass over the logits gives."""

    logprob: Array  # of each row's target, or NaN if the row's softmax is undefined
    spectra: Array  # (blocks, cells, 2): the count, and the mass in units of the cell's highest probability
    bucket_sums: Array  # (strata, 3, audit buckets): the count, the mass, and the mass times the surprisal
    class_sums: Array  # (pools, classes): the mass
    ranks: Array | None = None  # if they were asked for, (rows, 4): the statistics in `RANK_STATISTICS`


class MapParameters(NamedTuple):
    """A piecewise linear map of surprisal: from each knot on, s becomes intercept + slope * s."""

    knots: Array
    slopes: Array
    intercepts: Array
    biases: Array  # one for each class, or a single 0
    floor: float  # the least probability that it gives, or 0
