"""The contexts and n-grams that were seen, as sorted integer keys, one level for each length of context.

A context's key is its shorter context's index times the number of symbols, plus the symbol that lengthens it into the
past. An n-gram's key is its context's index times the number of symbols, plus the symbol that follows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from calibrant._base.arrays import Array
from calibrant._models.ngram.alphabet import END

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_DENSE = 1 << 22  # keys in a range this small are looked up in a table rather than searched for


@dataclass(frozen=True, eq=False)
class Keys:
    """Sorted, distinct integers."""

    values: Array

    @classmethod
    def of(cls, keys: Array) -> tuple[Keys, Array]:
        """The distinct keys, and each entry's index among them."""
        if keys.max() >= _DENSE:
            values, index = np.unique(keys, return_inverse=True)
            return cls(values), index
        made = cls(np.flatnonzero(np.bincount(keys)))
        return made, made._table[keys]

    @cached_property
    def _table(self) -> Array:
        table = np.full(self.values[-1] + 2, -1)
        table[self.values] = np.arange(len(self.values))
        return table

    def find(self, keys: Array) -> Array:
        """Each key's index, or -1. Negative keys, which come from contexts that were not found, give -1."""
        if self.values[-1] < _DENSE:
            return np.asarray(self._table[np.clip(keys, -1, len(self._table) - 1)])
        order, index = np.argsort(keys), np.empty(len(keys), np.int64)  # in order, the searches stay in cache
        index[order] = np.minimum(np.searchsorted(self.values, keys[order]), len(self.values) - 1)
        return np.where(self.values[index] == keys, index, -1)


@dataclass(frozen=True, eq=False)
class Events:
    """Every symbol of some strings, and the end of each, with the symbols before it, nearest first."""

    symbols: Array
    history: list[Array]
    starts: Array

    @classmethod
    def of(cls, symbols: Array, lengths: Array, order: int, start: int) -> Events:
        """From the strings' symbols, laid end to end."""
        ends = np.cumsum(lengths + 1)
        inside = np.ones(ends[-1], bool)
        inside[ends - 1] = False
        stream = np.full(ends[-1], END)
        stream[inside] = symbols
        starts, history = ends - lengths - 1, [stream]
        for _ in range(order - 1):
            history.append(np.roll(history[-1], 1))
            history[-1][starts] = start
        return cls(stream, history[1:], starts)


@dataclass(frozen=True, eq=False)
class Trie:
    """`contexts[k]` and `grams[k]` have k symbols of context. `size` counts the symbols, special ones included."""

    size: int
    contexts: list[Keys]
    grams: list[Keys]

    @classmethod
    def of(cls, events: Events, size: int) -> tuple[Trie, Array]:
        """The trie of some events, and each event's longest n-gram."""
        contexts, context = [Keys(np.zeros(1, np.int64))], np.zeros(1, np.int64)
        for earlier in events.history:
            keys, context = Keys.of(context * size + earlier)
            contexts.append(keys)
        longest, index = Keys.of(context * size + events.symbols)
        grams = [longest]
        for keys in contexts[:0:-1]:
            grams.insert(0, Keys.of(_shortened(grams[0], keys, size))[0])
        return cls(size, contexts, grams), index

    @cached_property
    def owners(self) -> list[Array]:
        """Each n-gram's context."""
        return [grams.values // self.size for grams in self.grams]

    @cached_property
    def shorter(self) -> list[Array]:
        """From level 1 on, each n-gram's index in the level below once its oldest symbol is dropped."""
        return [
            self.grams[k - 1].find(_shortened(self.grams[k], self.contexts[k], self.size))
            for k in range(1, len(self.grams))
        ]

    def locate(self, history: list[Array], count: int) -> list[Array]:
        """For each level, the index of each history's context, or -1."""
        found = [np.zeros(count, np.int64)]
        for keys, earlier in zip(self.contexts[1:], history, strict=True):
            found.append(keys.find(found[-1] * self.size + earlier))
        return found

    def uses(self, gram: Array, starts: Array) -> csr_array:
        """A sparse matrix of strings by longest n-grams, from each event's n-gram, or -1, and where strings start."""
        from scipy.sparse import csr_array

        index = np.maximum(gram, 0).astype(np.int32 if len(gram) < 2**31 else np.int64)
        shape = (len(starts), len(self.grams[-1].values))
        return csr_array(((gram >= 0).astype(np.float64), index, np.append(starts, len(gram))), shape)

    def histories(self, level: int, filler: int) -> Array:
        """A level's contexts as rows of symbols, nearest first, filled up to the longest length."""
        rows = np.full((len(self.contexts[level].values), len(self.contexts) - 1), filler)
        index = np.arange(len(rows))
        for k in range(level, 0, -1):
            index, rows[:, k - 1] = np.divmod(self.contexts[k].values[index], self.size)
        return rows


def _shortened(grams: Keys, contexts: Keys, size: int) -> Array:
    context, symbol = np.divmod(grams.values, size)
    return np.asarray(contexts.values[context] // size * size + symbol)
