"""Mergeable sums from which any ratio of column totals follows, with its standard error.

See docs/methods.md#raw-loss.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from calibrant._base.arrays import Array, keys_of, runs
from calibrant._base.merging import Mergeable
from calibrant._core.grid import Grid, union
from calibrant._stats.intervals import Mean, clustered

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
    products: Array

    @classmethod
    def of(cls, columns: Mapping[K, Array | float], weights: Array | None, rows: int) -> Moments[K]:
        """From columns, of which those that are constant may be given as a number."""
        draws = float(rows if weights is None else weights.sum())
        means, products = np.zeros(len(columns)), np.zeros((len(columns), len(columns)))
        centred: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for i, column in enumerate(columns.values()):
                if not isinstance(column, np.ndarray):
                    means[i] = column
                elif draws:
                    means[i] = (column.sum() if weights is None else np.einsum("i,i", column, weights)) / draws
                    centred[i] = column - means[i]
                    weighted = centred[i] if weights is None else centred[i] * weights
                    for j, other in centred.items():
                        products[i, j] = products[j, i] = np.einsum("i,i", weighted, other)
        return cls(tuple(columns), draws, means, products)

    def merge(self, other: Moments[K], offset: int = 0) -> Moments[K]:
        """Return the moments of both samples, by Chan's formula."""
        draws, gap = self.draws + other.draws, other.means - self.means
        share = other.draws / draws if draws else 0.0
        with np.errstate(all="ignore"):
            products = self.products + other.products + np.outer(gap, gap) * self.draws * share
        return Moments(self.names, draws, self.means + gap * share, products)

    def ratio(self, terms: Mapping[K, float], per: K) -> Mean:
        """The total of a combination of columns, over the total of another."""
        used = [self.names.index(name) for name in (*terms, per)]
        scale = self.means[used[-1]]
        if not scale:
            return Mean(math.nan)
        factors = np.array(list(terms.values()))
        value = float(factors @ self.means[used[:-1]] / scale)
        if self.draws < 2:
            return Mean(value, math.nan)
        residual = np.append(factors, -value) / scale
        with np.errstate(all="ignore"):
            squares = float(np.maximum(residual @ self.products[np.ix_(used, used)] @ residual, 0))
        return Mean(value, squares / self.draws / (self.draws - 1), self.draws - 1)

    def skew(self, terms: Mapping[K, float], squares: Mapping[K, K]) -> float:
        """The skewness of the mean of a combination of one or two columns, given the columns of their squares."""
        used, factors = [self.names.index(name) for name in terms], np.array(list(terms.values()))
        pairs = self.products[np.ix_(used, used)]
        with np.errstate(all="ignore"):
            # [i, j] is the sum of column i squared times column j, both centred.
            triples = self.products[np.ix_([self.names.index(squares[name]) for name in terms], used)]
            triples = (triples - 2 * self.means[used, None] * pairs) * (3 - 2 * np.eye(len(used)))
            return float(factors**2 @ triples @ factors / (factors @ pairs @ factors) ** 1.5)


@dataclass(frozen=True, eq=False)
class DocumentSums(Mergeable, Generic[K]):
    """One model's column totals for each document."""

    names: tuple[K, ...]
    grid: Grid
    smallest: Array  # the smallest keys, which count the documents once the grid is folded
    labels: Array | None  # for each of the grid's keys, until it is folded

    @classmethod
    def of(cls, columns: Mapping[K, Array | float], weights: Array | None, documents: Array) -> DocumentSums[K]:
        """From columns, of which those that are constant may be given as a number."""
        starts, lengths = runs(documents)
        keys, first, index = np.unique(keys_of(documents[starts]), return_index=True, return_inverse=True)
        sums = []
        for column in columns.values():
            terms = column if weights is None else column * weights
            sums.append(np.bincount(index, np.add.reduceat(terms, starts) if np.ndim(terms) else terms * lengths))
        grid = Grid(keys, np.zeros(1, int), np.array(sums)[..., None], limit=EXACT_DOCUMENTS)
        return cls(tuple(columns), grid, keys, documents[starts[first]])

    def merge(self, other: DocumentSums[K], offset: int = 0) -> DocumentSums[K]:
        """Return the sums over both batches. A document that is in both gets one sum."""
        smallest = union(self.smallest, other.smallest)[:COUNTED_DOCUMENTS]
        grid, labels = self.grid.merge(other.grid), None
        if not grid.folded and self.labels is not None and other.labels is not None:
            labels = np.empty(len(grid.keys), np.result_type(self.labels, other.labels))
            labels[np.searchsorted(grid.keys, other.grid.keys)] = other.labels
            labels[np.searchsorted(grid.keys, self.grid.keys)] = self.labels
        return replace(self, grid=grid, smallest=smallest, labels=labels)

    def label(self, key: np.uint64) -> object:
        """That of the document with this key, or None if it is not known."""
        at = np.flatnonzero(self.grid.keys == key)
        return self.labels[at[0]] if self.labels is not None and len(at) else None

    def __getitem__(self, name: K) -> Array:
        return self.grid.values[self.names.index(name), :, 0]

    @property
    def count(self) -> int:
        if len(self.smallest) < COUNTED_DOCUMENTS:
            return len(self.smallest)
        return round((COUNTED_DOCUMENTS - 1) * 2**64 / int(self.smallest[-1]))


def document_ratio(totals: Array, weights: Array) -> Mean:
    """The sum of `totals` over the sum of `weights`, where each entry is one document's."""
    if not weights.sum():
        return Mean(math.nan)
    with np.errstate(all="ignore"):
        value = float(totals.sum() / weights.sum())
        return clustered(value, totals - value * weights, weights)


def document_skew(totals: Array, weights: Array) -> float:
    """The skewness of that ratio."""
    with np.errstate(all="ignore"):
        residuals = totals - totals.sum() / weights.sum() * weights
        return float((residuals**3).sum() / (residuals @ residuals) ** 1.5)
