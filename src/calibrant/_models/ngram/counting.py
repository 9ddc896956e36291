"""Counting n-grams a batch of text at a time, in memory that follows the distinct n-grams and not the text."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._models.ngram.alphabet import END, Characters, Words
from calibrant._models.ngram.trie import Events, Trie

BATCH_CHARACTERS = 1 << 21
_START = -1  # in place of the start symbol, whose number is not known until the alphabet is


class Counts(NamedTuple):
    """Each of the longest n-grams has a weight. `mass` is that of the strings, and `length` their weighted sum."""

    alphabet: Characters | Words
    trie: Trie
    weights: Array
    mass: float
    length: float


def _rows(trie: Trie) -> Array:
    """The longest n-grams as rows: the symbol, and then its history."""
    symbols = trie.grams[-1].values % trie.size
    return np.column_stack((symbols, trie.histories(len(trie.grams) - 1, END)[trie.owners[-1]]))


def _tallied(rows: Array, weights: Array, size: int) -> tuple[Trie, Array]:
    symbols, *history = np.where(rows == _START, size - 1, rows).astype(np.int64).T
    trie, gram = Trie.of(Events(symbols, history, np.empty(0, np.int64)), size)
    return trie, np.bincount(gram, weights)


class _Counter:
    """Symbols are numbered as they come, and put in order at the end."""

    def __init__(self, kind: type[Characters | Words], order: int) -> None:
        self._kind, self._order = kind, order
        self._numbers: dict[object, int] = {}
        self._parts: list[tuple[Array, Array]] = []

    def add(self, texts: list[str], weights: Array, context: int = 0, *, ends: bool = True) -> float:
        """Of a single text, the first symbols may be only `context`, and it may go on. Returns the weighted length."""
        alphabet = self._kind.of(texts)
        symbols, lengths, _ = alphabet.encode(texts)
        events, own = Events.of(symbols, lengths, self._order, len(alphabet) + 2), slice(context, None if ends else -1)
        trie, gram = Trie.of(
            Events(events.symbols[own], [column[own] for column in events.history], events.starts), len(alphabet) + 3
        )
        numbers = [
            END,
            *(self._numbers.setdefault(symbol, len(self._numbers) + 1) for symbol in alphabet.seen),
            END,
            _START,
        ]
        self._parts.append(
            (np.array(numbers, np.int32)[_rows(trie)], np.bincount(gram, np.repeat(weights, lengths + 1)[own]))
        )
        if sum(len(rows) for rows, _ in self._parts[1:]) > max(len(self._parts[0][0]), BATCH_CHARACTERS // 8):
            trie, total = _tallied(*self._joined(), len(self._numbers) + 3)
            self._parts = [(np.where((rows := _rows(trie)) == trie.size - 1, _START, rows).astype(np.int32), total)]
        return float(weights @ (lengths - context))

    def _joined(self) -> tuple[Array, Array]:
        return np.concatenate([rows for rows, _ in self._parts]), np.concatenate(
            [weights for _, weights in self._parts]
        )

    def result(self) -> tuple[Characters | Words, Trie, Array]:
        seen = sorted(self._numbers)  # type: ignore[type-var]
        numbers = np.full(len(seen) + 2, _START)
        numbers[[END, *map(self._numbers.__getitem__, seen)]] = np.arange(len(seen) + 1)
        alphabet = Characters(np.array(seen, np.int64)) if self._kind is Characters else Words(list(map(str, seen)))
        rows, weights = self._joined()
        return alphabet, *_tallied(numbers[rows], weights, len(seen) + 3)


def _batches(texts: list[str]) -> Iterator[slice]:
    """A text that is longer than a batch is alone in one."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    ends = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_CHARACTERS, prepend=0))
    cuts = np.unique(list(chain([0], ends[sizes[ends] > BATCH_CHARACTERS], ends + 1, [len(texts)])))
    return map(slice, cuts[:-1].tolist(), cuts[1:].tolist())


def count(batches: Iterable[tuple[list[str], Array]], kind: type[Characters | Words], order: int) -> Counts:
    """From strings with their weights."""
    counter, mass, length = _Counter(kind, order), 0.0, 0.0
    for texts, weights in batches:
        mass += float(weights.sum())
        for part in _batches(texts):
            if kind is Words or len(text := texts[part.start]) < BATCH_CHARACTERS:
                length += counter.add(texts[part], weights[part])
                continue
            for at in range(0, len(text), BATCH_CHARACTERS):
                context, stop = min(at, order - 1), at + BATCH_CHARACTERS
                length += counter.add([text[at - context : stop]], weights[part], context, ends=stop >= len(text))
    if not mass:
        raise CalibrantError("there is no data to fit; give at least one outcome")
    return Counts(*counter.result(), mass, length)
