"""Quantiles of a quantity that is never negative, from a histogram that can be merged."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.merging import Mergeable

_MIN_VALUE = 1e-15
_CELLS_PER_E = 256  # cells for each factor e
_CELLS = _CELLS_PER_E * 48  # which reach 7e5


@dataclass(frozen=True, eq=False)
class Histogram(Mergeable):
    """Counts in logarithmic cells, which give quantiles from 1e-15 to 7e5 to within 0.2%.

    A value below that range counts as 0, and one above it as the largest value.
    """

    counts: Array
    largest: float

    merge_rules = {"largest": max}

    @classmethod
    def of(cls, values: Array) -> Histogram:
        positions = (log(np.maximum(values, 0.0)) - math.log(_MIN_VALUE)) * _CELLS_PER_E
        cells = np.clip(positions, 0, _CELLS - 1).astype(np.int64)
        return cls(np.bincount(cells, minlength=_CELLS), float(values.max(initial=0.0)))

    def quantile(self, share: float) -> float:
        """Return a quantile, interpolated between the two nearest values as by `numpy.quantile`."""
        cumulative = np.cumsum(self.counts)

        def value_at(rank: float) -> float:
            """Return the value at this place in sorted order, counted from 0, as the midpoint of its cell."""
            cell = np.searchsorted(cumulative, rank, "right")
            if rank >= cumulative[-1] - 1 or cell == _CELLS - 1:
                return self.largest
            return min(_MIN_VALUE * math.exp((cell + 0.5) / _CELLS_PER_E), self.largest) if cell else 0.0

        rank, fraction = divmod(share * (cumulative[-1] - 1), 1)
        if not fraction:
            return value_at(rank)
        return float((1 - fraction) * value_at(rank) + fraction * value_at(rank + 1))
