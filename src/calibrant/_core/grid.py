"""Sums by block and cell that merge in any order and in bounded memory."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, find_runs, hash_labels
from calibrant._base.merging import Mergeable

BLOCKS = 127  # a prime, so that no common batch or sequence length falls into step with it


@dataclass(frozen=True, eq=False)
class Grid(Mergeable):
    """A table `values[layer, block, cell]` of sums, for the blocks and cells that occur.

    Each document has its own block until there are more than `limit`. Then the grid is folded: a document's block
    is its key modulo `limit`. Whole documents stay together, so blocks are independent whenever documents are.
    A layer is one of the quantities that are summed, such as count or mass.
    """

    keys: Array  # sorted: each block's hash of its document or, once folded, its number
    cells: Array  # sorted
    values: Array
    folded: bool = False
    logs: bool = False  # whether the values are the logs of the sums
    limit: int = BLOCKS

    @property
    def _add(self) -> np.ufunc:
        return np.logaddexp if self.logs else np.add

    def fold(self, offset: int = 0) -> Self:
        """Return the grid with each key replaced by (key + `offset`) modulo `limit`, summing blocks that coincide."""
        if self.folded and not offset % self.limit:
            return self
        keys = (self.keys % np.uint64(self.limit) + np.uint64(offset % self.limit)) % np.uint64(self.limit)
        if not len(keys):
            return replace(self, folded=True)
        order = np.argsort(keys, kind="stable")
        starts, _ = find_runs(keys[order])
        values = self._add.reduceat(self.values[:, order], starts, axis=1)
        return replace(self, keys=keys[order][starts], values=values, folded=True)

    def scale(self, factor: float) -> Self:
        """Return the grid with every sum multiplied by a positive factor."""
        return replace(self, values=self.values + np.log(factor) if self.logs else self.values * factor)

    def expand(self, keys: Array, cells: Array) -> Array:
        """Return the values on a larger set of keys and cells, both sorted, with empty sums in the new places."""
        out = np.full((len(self.values), len(keys), len(cells)), -np.inf if self.logs else 0.0)
        rows = np.searchsorted(keys, self.keys)
        if len(cells) == len(self.cells):
            out[:, rows] = self.values
        else:
            out[:, rows[:, None], np.searchsorted(cells, self.cells)] = self.values
        return out

    def merge(self, other: Self, offset: int = 0) -> Self:
        """Return the sum of the two grids, folded if need be. The other's block b goes to b + `offset`."""
        if offset:
            other = other.fold(offset)
        if self.folded != other.folded:
            return self.fold().merge(other.fold())
        keys, cells = union(self.keys, other.keys), union(self.cells, other.cells)
        if len(keys) > self.limit:
            return self.fold().merge(other.fold())
        values = self.expand(keys, cells)
        rows = np.searchsorted(keys, other.keys)
        values[:, rows] = self._add(values[:, rows], other.expand(other.keys, cells))
        return replace(self, keys=keys, cells=cells, values=values)

    def by_bucket(self, starts: Array) -> Array:
        """Return the sums by [layer, block, bucket], where each bucket runs from its cell in `starts` to the next."""
        bucket = np.searchsorted(starts, self.cells, side="right") - 1
        out = np.full((*self.values.shape[:2], len(starts)), -np.inf if self.logs else 0.0)
        first, lengths = find_runs(bucket)
        if not self.logs:
            out[..., bucket[first]] = np.add.reduceat(self.values, first, axis=2)
            return out
        # Finite, as -inf less -inf is NaN.
        peak = np.maximum(np.maximum.reduceat(self.values, first, axis=2), np.finfo(float).min)
        shares = np.exp(self.values - np.repeat(peak, lengths, axis=2))
        with np.errstate(divide="ignore"):
            out[..., bucket[first]] = peak + np.log(np.add.reduceat(shares, first, axis=2))
        return out


def union(a: Array, b: Array) -> Array:
    """Return the union of two sorted arrays, without repeats. A stable sort merges them in linear time."""
    both = np.sort(np.concatenate((a, b)), kind="stable")
    return both[find_runs(both)[0]] if len(both) else both


def number_rows(count: int) -> Array:
    """Return documents for rows that are each their own. Their type tells them from labels, which are never uint64."""
    return np.arange(count, dtype=np.uint64)


def are_row_numbers(documents: Array | None) -> bool:
    """Return whether documents came from `number_rows`, and so are numbered on from one batch to the next."""
    return documents is not None and documents.dtype == np.uint64


def hash_documents(documents: Array) -> Array:
    """Return each document's key. That of a row's number lies in the block that the row would go to without one."""
    keys = hash_labels(documents)
    return keys - keys % np.uint64(BLOCKS) + documents % np.uint64(BLOCKS) if are_row_numbers(documents) else keys


def assign_blocks(documents: Array | None, length: int) -> tuple[Array, Array, bool]:
    """Assign rows to blocks, and return the blocks' keys, each row's index among them, and whether they are folded.

    Rows without documents go to the blocks in turn, so that appending a batch only rotates its blocks.
    """
    if documents is None:
        keys = np.arange(min(length, BLOCKS), dtype=np.uint64)
        return keys, np.tile(np.arange(BLOCKS), length // BLOCKS + 1)[:length], True
    if not length:
        return np.empty(0, np.uint64), np.empty(0, np.int64), False
    starts, lengths = find_runs(documents)
    keys, index = np.unique(hash_documents(documents[starts]), return_inverse=True)
    folded = len(keys) > BLOCKS or are_row_numbers(documents)
    if folded:
        keys, folded_index = np.unique(keys % np.uint64(BLOCKS), return_inverse=True)
        index = folded_index[index]
    return keys, np.repeat(index, lengths), folded
