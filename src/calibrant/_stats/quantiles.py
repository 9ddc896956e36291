"""Quantiles of a quantity that is never negative, from counts that add."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.merging import Mergeable

_LEAST, _RATE, _CELLS = 1e-15, 256, 256 * 48  # cells for each factor e, up to 7e5


@dataclass(frozen=True, eq=False)
class Histogram(Mergeable):
    """Good to 0.2% between its ends. Less counts as 0, and more as the largest value."""

    counts: Array
    largest: float

    merge_rules = {"largest": max}

    @classmethod
    def of(cls, values: Array) -> Histogram:
        cells = np.clip((log(np.maximum(values, 0.0)) - math.log(_LEAST)) * _RATE, 0, _CELLS - 1).astype(np.int64)
        return cls(np.bincount(cells, minlength=_CELLS), float(values.max(initial=0.0)))

    def quantile(self, share: float) -> float:
        """Between the two nearest values, as NumPy's."""
        running = np.cumsum(self.counts)
        rank, fraction = divmod(share * (running[-1] - 1), 1)

        def value(at: float) -> float:
            cell = np.searchsorted(running, at, "right")
            if at >= running[-1] - 1 or cell == _CELLS - 1:
                return self.largest
            return min(_LEAST * math.exp((cell + 0.5) / _RATE), self.largest) if cell else 0.0

        return float((1 - fraction) * value(rank) + fraction * value(rank + 1)) if fraction else value(rank)
