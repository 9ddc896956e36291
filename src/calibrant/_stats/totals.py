"""Mergeable sums from which any ratio of column totals follows, with its standard error.

See docs/methods.md#raw-loss.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from calibrant._base.arrays import Array, find_runs
from calibrant._base.merging import Mergeable
from calibrant._core.grid import Grid, hash_documents, union
from calibrant._stats.intervals import Mean, clustered_mean
from calibrant._stats.skew import Skew

# Sums are kept for each document up to this many. Beyond it whole documents are hashed into this many groups.
EXACT_DOCUMENTS = 1 << 18
# Documents are counted exactly up to this many. Beyond it the count comes from the smallest keys, to about 0.1%.
COUNTED_DOCUMENTS = 1 << 20
K = TypeVar("K", bound=Hashable)  # what names a column


@dataclass(frozen=True, eq=False)
class Moments(Mergeable, Generic[K]):
    """Means and centred cross-products of columns, over independent draws."""

    names: tuple[K, ...]
    draws: float
    means: Array
    products: Array  # [column, column]: the sums of products of deviations from the means

    @classmethod
    def of(cls, columns: Mapping[K, Array | float], weights: Array | None, rows: int) -> Moments[K]:
        """Return the moments of columns with `rows` entries each. A constant column may be given as one number."""
        draws = float(rows if weights is None else weights.sum())
        means = np.zeros(len(columns))
        products = np.zeros((len(columns), len(columns)))
        centred: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for i, column in enumerate(columns.values()):
                if not isinstance(column, np.ndarray):
                    means[i] = column
                elif draws:
                    means[i] = (column.sum() if weights is None else np.einsum("i,i", column, weights)) / draws
                    centred[i] = column - means[i]
                    weighted = centred[i] if weights is None else centred[i] * weights
                    # Every entry is summed in the same order, so that a model minus its copy has exactly no variance.
                    for j, other in centred.items():
                        products[i, j] = products[j, i] = np.einsum("i,i", weighted, other)
        return cls(tuple(columns), draws, means, products)

    def merge(self, other: Moments[K], offset: int = 0) -> Moments[K]:
        """Return the moments of both samples, by Chan's formula."""
        draws = self.draws + other.draws
        delta = other.means - self.means
        share = other.draws / draws if draws else 0.0
        with np.errstate(all="ignore"):
            products = self.products + other.products + np.outer(delta, delta) * self.draws * share
        return Moments(self.names, draws, self.means + delta * share, products)

    def ratio(self, coefficients: Mapping[K, float], denominator: K) -> Mean:
        """Return the total of a linear combination of columns over the total of another, by the delta method."""
        indices = [self._index[name] for name in (*coefficients, denominator)]
        scale = self.means[indices[-1]]
        if not scale:
            return Mean(math.nan)
        factors = np.array(list(coefficients.values()))
        value = float(factors @ self.means[indices[:-1]] / scale)
        if self.draws < 2:
            return Mean(value, math.nan)
        gradient = np.append(factors, -value) / scale
        with np.errstate(all="ignore"):
            sum_of_squares = float(np.maximum(gradient @ self.products.take(indices, 0).take(indices, 1) @ gradient, 0))
        return Mean(value, sum_of_squares / self.draws / (self.draws - 1), self.draws - 1)

    def total(self, name: K) -> float:
        """Return the sum of a column."""
        return float(self.means[self._index[name]] * self.draws)

    @cached_property
    def _index(self) -> dict[K, int]:
        return {name: index for index, name in enumerate(self.names)}


@dataclass(frozen=True, eq=False)
class DocumentSums(Mergeable, Generic[K]):
    """One model's column totals for each document. Indexing by a column's name gives its totals."""

    names: tuple[K, ...]
    grid: Grid  # [column, document, 0]
    smallest_keys: Array  # the documents' smallest hashes, from which their number is estimated past the limit
    labels: Array | None  # the label of each of the grid's documents, or None once they are hashed into groups

    @classmethod
    def of(cls, columns: Mapping[K, Array | float], weights: Array | None, documents: Array) -> DocumentSums[K]:
        """Return the sums of some columns by document. A column that is constant may be given as a number."""
        starts, lengths = find_runs(documents)
        keys, first_run, document_of_run = np.unique(
            hash_documents(documents[starts]), return_index=True, return_inverse=True
        )
        sums = []
        for column in columns.values():
            terms = column if weights is None else column * weights
            run_totals = np.add.reduceat(terms, starts) if np.ndim(terms) else terms * lengths
            sums.append(np.bincount(document_of_run, run_totals))
        grid = Grid(keys, np.zeros(1, int), np.array(sums)[..., None], limit=EXACT_DOCUMENTS)
        return cls(tuple(columns), grid, smallest_keys=keys, labels=documents[starts[first_run]])

    def merge(self, other: DocumentSums[K], offset: int = 0) -> DocumentSums[K]:
        """Return the sums over both batches. A document that is in both gets one sum."""
        smallest_keys = union(self.smallest_keys, other.smallest_keys)[:COUNTED_DOCUMENTS]
        grid = self.grid.merge(other.grid)
        labels = None
        if not grid.folded and self.labels is not None and other.labels is not None:
            labels = np.empty(len(grid.keys), np.result_type(self.labels, other.labels))
            labels[np.searchsorted(grid.keys, other.grid.keys)] = other.labels
            labels[np.searchsorted(grid.keys, self.grid.keys)] = self.labels
        return replace(self, grid=grid, smallest_keys=smallest_keys, labels=labels)

    def find_label(self, key: np.uint64) -> object:
        """Return the label of the document with this key, or None if it is not known."""
        matches = np.flatnonzero(self.grid.keys == key)
        return self.labels[matches[0]] if self.labels is not None and len(matches) else None

    def with_column(self, name: K, totals: Array) -> DocumentSums[K]:
        """Return a copy in which one column has other totals."""
        values = self.grid.values.copy()
        values[self.names.index(name), :, 0] = totals
        return replace(self, grid=replace(self.grid, values=values))

    def __getitem__(self, name: K) -> Array:
        return self.grid.values[self.names.index(name), :, 0]

    @property
    def count(self) -> int:
        """The number of documents. From `COUNTED_DOCUMENTS` on it is the k-minimum-values estimate."""
        if len(self.smallest_keys) < COUNTED_DOCUMENTS:
            return len(self.smallest_keys)
        return round((COUNTED_DOCUMENTS - 1) * 2**64 / int(self.smallest_keys[-1]))


def document_ratio(totals: Array, weights: Array) -> Mean:
    """Return the sum of `totals` over the sum of `weights`, with its variance. Each entry is one document's."""
    if not weights.sum():
        return Mean(math.nan)
    with np.errstate(all="ignore"):
        value = float(totals.sum() / weights.sum())
        return clustered_mean(value, totals - value * weights, weights)


def document_skew(totals: Array, weights: Array) -> Skew:
    """Return the observed skew of the estimate that `document_ratio` gives."""
    with np.errstate(all="ignore"):
        return Skew.of_residuals(totals - totals.sum() / weights.sum() * weights, weights)
