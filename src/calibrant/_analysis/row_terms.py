"""The terms of rows that have no documents, which are kept while they are few enough to be told apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calibrant._analysis.quantities import Quantity
from calibrant._base.arrays import Array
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
