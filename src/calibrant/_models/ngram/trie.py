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
    """Sorted, distinct integers, which can be searched for many keys at once."""

    values: Array

    @classmethod
    def of(cls, keys: Array) -> tuple[Keys, Array]:
        """Return the distinct keys, and each entry's index among them."""
        if keys.max() >= _DENSE:
            values, index = np.unique(keys, return_inverse=True)
            return cls(values), index
        distinct = cls(np.flatnonzero(np.bincount(keys)))
        return distinct, distinct._table[keys]

    @cached_property
    def _table(self) -> Array:
        """The index of each integer among the values, or -1. Its last entry is -1, for keys that are out of range."""
        table = np.full(self.values[-1] + 2, -1)
        table[self.values] = np.arange(len(self.values))
        return table

    def find(self, keys: Array) -> Array:
        """Return each key's index, or -1. Negative keys, which come from contexts that were not found, give -1."""
        if self.values[-1] < _DENSE:
            return np.asarray(self._table[np.clip(keys, -1, len(self._table) - 1)])
        order = np.argsort(keys)  # in order, the searches stay in cache
        index = np.empty(len(keys), np.int64)
        index[order] = np.minimum(np.searchsorted(self.values, keys[order]), len(self.values) - 1)
        return np.where(self.values[index] == keys, index, -1)


@dataclass(frozen=True, eq=False)
class Events:
    """The predictions that an n-gram makes in some strings: every symbol, and the end of each string."""

    symbols: Array
    history: list[Array]  # the symbol one step before each, two steps before, and so on
    starts: Array  # each string's first event

    @classmethod
    def of(cls, symbols: Array, lengths: Array, *, order: int, start: int) -> Events:
        """Return the events of strings whose symbols are concatenated. The symbol `start` pads their histories."""
        ends = np.cumsum(lengths + 1)
        starts = ends - lengths - 1
        is_symbol = np.ones(ends[-1], bool)
        is_symbol[ends - 1] = False
        predicted = np.full(ends[-1], END)
        predicted[is_symbol] = symbols
        shifted = [predicted]
        for _ in range(order - 1):
            shifted.append(np.roll(shifted[-1], 1))
            shifted[-1][starts] = start
        return cls(predicted, shifted[1:], starts)


@dataclass(frozen=True, eq=False)
class Trie:
    """The contexts and n-grams that were seen. `contexts[k]` and `grams[k]` have k symbols of context."""

    size: int  # the number of symbols, special ones included
    contexts: list[Keys]
    grams: list[Keys]

    @classmethod
    def of(cls, events: Events, size: int) -> tuple[Trie, Array]:
        """Return the trie of some events, and the index of each event's longest n-gram."""
        contexts = [Keys(np.zeros(1, np.int64))]
        context = np.zeros(1, np.int64)
        for earlier in events.history:
            keys, context = Keys.of(context * size + earlier)
            contexts.append(keys)
        longest, index = Keys.of(context * size + events.symbols)
        grams = [longest]
        for keys in contexts[:0:-1]:
            shorter, _ = Keys.of(_suffix_keys(grams[0], keys, size))
            grams.insert(0, shorter)
        return cls(size, contexts, grams), index

    @cached_property
    def context_of_gram(self) -> list[Array]:
        """For each level, the index of each n-gram's context."""
        return [grams.values // self.size for grams in self.grams]

    @cached_property
    def suffix_of_gram(self) -> list[Array]:
        """From level 1 on, each n-gram's index in the level below once its oldest symbol is dropped."""
        return [
            self.grams[k - 1].find(_suffix_keys(self.grams[k], self.contexts[k], self.size))
            for k in range(1, len(self.grams))
        ]

    def find_contexts(self, history: list[Array], count: int) -> list[Array]:
        """Return, for each level, the index of the context of each of `count` histories, or -1."""
        contexts = [np.zeros(count, np.int64)]
        for keys, earlier in zip(self.contexts[1:], history, strict=True):
            contexts.append(keys.find(contexts[-1] * self.size + earlier))
        return contexts

    def count_matrix(self, gram: Array, starts: Array) -> csr_array:
        """Return how often each string has each of the longest n-grams, shaped (strings, n-grams).

        `gram` is each event's n-gram or -1, and `starts` each string's first event.
        """
        from scipy.sparse import csr_array

        index = np.maximum(gram, 0).astype(np.int32 if len(gram) < 2**31 else np.int64)
        shape = (len(starts), len(self.grams[-1].values))
        return csr_array(((gram >= 0).astype(np.float64), index, np.append(starts, len(gram))), shape)

    def histories(self, level: int, filler: int) -> Array:
        """Return a level's contexts as rows of symbols, nearest first, padded with `filler` to the longest length."""
        rows = np.full((len(self.contexts[level].values), len(self.contexts) - 1), filler)
        index = np.arange(len(rows))
        for k in range(level, 0, -1):
            index, rows[:, k - 1] = np.divmod(self.contexts[k].values[index], self.size)
        return rows


def _suffix_keys(grams: Keys, contexts: Keys, size: int) -> Array:
    """Return the key of each n-gram once its oldest symbol is dropped."""
    context, symbol = np.divmod(grams.values, size)
    return np.asarray(contexts.values[context] // size * size + symbol)
