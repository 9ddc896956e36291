"""Counting n-grams a batch of text at a time, in memory that grows with the distinct n-grams and not with the text."""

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


class NGramCounts(NamedTuple):
    """All that a fit under log loss needs of the training data."""

    alphabet: Characters | Words
    trie: Trie
    weights: Array  # of each of the longest n-grams
    total_weight: float  # of the strings
    total_length: float  # the weighted sum of the strings' lengths


def count_ngrams(batches: Iterable[tuple[list[str], Array]], unit: type[Characters | Words], order: int) -> NGramCounts:
    """Count the n-grams in batches of strings with their weights."""
    counter = _NGramCounter(unit, order)
    total_weight = total_length = 0.0
    for texts, weights in batches:
        total_weight += float(weights.sum())
        for part in _split_batch(texts):
            text = texts[part.start]
            if unit is Words or len(text) < BATCH_CHARACTERS:
                total_length += counter.add(texts[part], weights[part])
                continue
            # A very long text is counted in pieces, each with the end of the one before as its context.
            for start in range(0, len(text), BATCH_CHARACTERS):
                overlap = min(start, order - 1)
                stop = start + BATCH_CHARACTERS
                piece = text[start - overlap : stop]
                total_length += counter.add([piece], weights[part], overlap=overlap, ends=stop >= len(text))
    if not total_weight:
        raise CalibrantError("there is no data to fit; give at least one outcome")
    return NGramCounts(*counter.finish(), total_weight, total_length)


def _split_batch(texts: list[str]) -> Iterator[slice]:
    """Return slices of about `BATCH_CHARACTERS` each. A text that is longer than that is alone in its slice."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    ends = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_CHARACTERS, prepend=0))
    cuts = np.unique(list(chain([0], ends[sizes[ends] > BATCH_CHARACTERS], ends + 1, [len(texts)])))
    return map(slice, cuts[:-1].tolist(), cuts[1:].tolist())


class _NGramCounter:
    """Running counts. Symbols are numbered as they come, and put in order at the end."""

    def __init__(self, unit: type[Characters | Words], order: int) -> None:
        self._unit = unit
        self._order = order
        self._ids: dict[object, int] = {}
        self._parts: list[tuple[Array, Array]] = []  # n-grams as rows of ids, with their weights

    def add(self, texts: list[str], weights: Array, *, overlap: int = 0, ends: bool = True) -> float:
        """Count the n-grams of some texts, and return the weighted sum of their lengths.

        A long text comes alone, in pieces. The first `overlap` symbols of a piece are only context, and only the last
        piece `ends` the text.
        """
        alphabet = self._unit.of(texts)
        symbols, lengths, _ = alphabet.encode(texts)
        events = Events.of(symbols, lengths, order=self._order, start=len(alphabet) + 2)
        counted = slice(overlap, None if ends else -1)
        events = Events(events.symbols[counted], [column[counted] for column in events.history], events.starts)
        trie, gram_of_event = Trie.of(events, len(alphabet) + 3)  # with the end, "unseen" and the start
        seen_ids = [self._ids.setdefault(symbol, len(self._ids) + 1) for symbol in alphabet.seen]
        id_of_symbol = np.array([END, *seen_ids, END, _START], np.int32)  # "unseen", the last but one, cannot occur
        gram_weights = np.bincount(gram_of_event, np.repeat(weights, lengths + 1)[counted])
        self._parts.append((id_of_symbol[_gram_rows(trie)], gram_weights))
        merged_size, *new_sizes = (len(rows) for rows, _ in self._parts)
        # Merging only once the new parts outgrow the merged one keeps the cost of all the merges low.
        if sum(new_sizes) > max(merged_size, BATCH_CHARACTERS // 8):
            self._merge_parts()
        return float(weights @ (lengths - overlap))

    def _concatenate_parts(self) -> tuple[Array, Array]:
        rows, weights = zip(*self._parts, strict=True)
        return np.concatenate(rows), np.concatenate(weights)

    def _merge_parts(self) -> None:
        """Replace the parts by one, in which each distinct n-gram comes once with its total weight."""
        trie, weights = _sum_duplicates(*self._concatenate_parts(), len(self._ids) + 3)
        rows = _gram_rows(trie)
        self._parts = [(np.where(rows == trie.size - 1, _START, rows).astype(np.int32), weights)]

    def finish(self) -> tuple[Characters | Words, Trie, Array]:
        """Return the sorted alphabet, the trie over it, and the weight of each of the longest n-grams."""
        seen = sorted(self._ids)  # type: ignore[type-var]
        symbol_of_id = np.full(len(seen) + 2, _START)
        symbol_of_id[[END, *map(self._ids.__getitem__, seen)]] = np.arange(len(seen) + 1)
        alphabet = Characters(np.array(seen, np.int64)) if self._unit is Characters else Words(list(map(str, seen)))
        rows, weights = self._concatenate_parts()
        return alphabet, *_sum_duplicates(symbol_of_id[rows], weights, len(seen) + 3)


def _gram_rows(trie: Trie) -> Array:
    """Return the longest n-grams as rows: the symbol, and then its history."""
    symbols = trie.grams[-1].values % trie.size
    return np.column_stack((symbols, trie.histories(len(trie.grams) - 1, END)[trie.context_of_gram[-1]]))


def _sum_duplicates(rows: Array, weights: Array, size: int) -> tuple[Trie, Array]:
    """Return the trie of n-grams that are given as rows, and the total weight of each distinct one."""
    symbols, *history = np.where(rows == _START, size - 1, rows).astype(np.int64).T
    trie, gram_of_row = Trie.of(Events(symbols, history, np.empty(0, np.int64)), size)
    return trie, np.bincount(gram_of_row, weights)
