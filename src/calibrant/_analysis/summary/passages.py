"""The passages in which two models differ most. Each chunk offers some, and those to show are chosen at the end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import DOCUMENTS, KL, NATS, Quantity
from calibrant._analysis.summary.terms import Terms
from calibrant._base.arrays import Array, find_runs
from calibrant._base.merging import Mergeable
from calibrant._core.columns import Columns
from calibrant._core.grid import hash_documents
from calibrant._stats.totals import DocumentSums

PASSAGES_SHOWN = 5  # in favour of each model
_PASSAGES_KEPT = 2 * PASSAGES_SHOWN  # more than are shown, as a document may go on in the next chunk
_PASSAGE_TOKENS = 60
_MAX_MODELS_FOR_ALL_PAIRS = 3  # with more, only the first model's pairs get text


class Passage(NamedTuple):
    """A stretch of one document or, without documents, one row."""

    key: int  # the document's key, or the row's number
    total: float  # a - b, over all of the document that was in the chunk
    tokens: tuple[str, ...]
    differences: tuple[float, ...]
    label: str | None = None  # of a row that has an id


@dataclass(frozen=True)
class Passages(Mergeable):
    """The most different passages so far, for each pair of models and each quantity."""

    by_pair: Mapping[tuple[str, str, Quantity], tuple[Passage, ...]] = field(default_factory=dict)

    def merge(self, other: Passages, offset: int = 0) -> Passages:
        """Return the most different passages of both batches. `offset` is added to the other's row numbers."""
        by_pair = dict(self.by_pair)
        for pair, later in other.by_pair.items():
            both = (*by_pair.get(pair, ()), *(passage._replace(key=passage.key + offset) for passage in later))
            totals = np.array([passage.total for passage in both])
            by_pair[pair] = tuple(both[index] for index in extreme_indices(totals, _PASSAGES_KEPT))
        return replace(self, by_pair=by_pair)


def extreme_indices(values: Array, count: int) -> list[int]:
    """Return the indices of up to `count` most negative and most positive values, the largest in size first."""

    def by_size(indices: Array) -> Array:
        return np.asarray(indices[np.argsort(-np.abs(values[indices]), kind="stable")])

    low = high = 0.0
    if len(values) > 2 * count:  # thresholds spare a sort of all the values
        partitioned = np.partition(values, count - 1)
        low = min(partitioned[count - 1], 0.0)
        high = max(np.partition(partitioned, -count)[-count], 0.0)
    negative = by_size(np.flatnonzero(values <= low if low else values < 0))[:count]
    positive = by_size(np.flatnonzero(values >= high if high else values > 0))[:count]
    return list(by_size(np.sort(np.concatenate((negative, positive)))).tolist())


@dataclass(frozen=True, eq=False)
class ModelChunk:
    """One model's rows in a chunk, with each row's value of what is summed (its terms), and the sums by document."""

    columns: Columns
    terms: Terms
    sums: DocumentSums[Quantity] | None

    @cached_property
    def _document_keys(self) -> Array:
        assert self.columns.documents is not None
        starts, lengths = find_runs(self.columns.documents)
        return np.repeat(hash_documents(self.columns.documents[starts]), lengths)

    @property
    def has_text(self) -> bool:
        """Whether the outcomes are given as strings, and not as numbers."""
        return self.columns.text is not None and self.columns.text.dtype == object

    def select_document(self, key: np.uint64, quantity: Quantity) -> tuple[list[str], Array]:
        """Return the tokens of the document with this key, and their terms of a quantity."""
        assert self.columns.text is not None
        rows = np.flatnonzero(self._document_keys == key)
        return list(map(str, self.columns.text[rows])), np.asarray(self.terms[quantity])[rows]


def find_passages(chunks: Mapping[str, ModelChunk], names: Sequence[str], criteria: Criteria) -> Passages:
    """Return the most different passages of one chunk. `names` are all the models, some of which may have ended."""
    by_pair = {}
    losses = [metric.numerator for metric in criteria.losses]
    optional = [
        metric.numerator
        for metric in (KL, *criteria.metrics)
        if metric.denominator != DOCUMENTS and metric.interval != "none"
    ]
    for a, b in combinations([name for name in names if name in chunks], 2):
        first, second = chunks[a], chunks[b]
        shared = [quantity for quantity in optional if quantity in first.terms and quantity in second.terms]
        if first.sums is None:
            for quantity in (*shared, *losses):
                by_pair[a, b, quantity] = tuple(_most_different_rows(first, second, quantity))
        elif first.has_text and second.has_text and (a == names[0] or len(names) <= _MAX_MODELS_FOR_ALL_PAIRS):
            for quantity in dict.fromkeys((*shared, NATS, *losses[:1])):
                by_pair[a, b, quantity] = tuple(_most_different_documents(first, second, quantity))
    return Passages(by_pair)


def _most_different_rows(first: ModelChunk, second: ModelChunk, quantity: Quantity) -> Iterator[Passage]:
    columns = first.columns
    differences = np.subtract(first.terms[quantity], second.terms[quantity])
    totals = differences if columns.weights is None else differences * columns.weights
    for row in extreme_indices(totals, PASSAGES_SHOWN):
        yield Passage(
            key=row,
            total=float(totals[row]),
            tokens=() if columns.text is None else (str(columns.text[row])[:200],),
            differences=() if columns.text is None else (float(differences[row]),),
            label=None if columns.ids is None else str(columns.ids[row]),
        )


def _most_different_documents(first: ModelChunk, second: ModelChunk, quantity: Quantity) -> Iterator[Passage]:
    """Yield, for each of the most different documents, the run of tokens that adds most to its difference."""
    assert first.sums is not None and second.sums is not None
    keys, in_first, in_second = np.intersect1d(
        first.sums.grid.keys, second.sums.grid.keys, assume_unique=True, return_indices=True
    )
    totals = first.sums[quantity][in_first] - second.sums[quantity][in_second]
    for index in extreme_indices(totals, _PASSAGES_KEPT):
        key = keys[index]
        aligned = _align_tokens(*first.select_document(key, quantity), *second.select_document(key, quantity))
        if aligned is None:
            continue
        tokens, differences = aligned
        cumulative = np.cumsum(np.append(0, differences * np.sign(totals[index])))
        size = min(_PASSAGE_TOKENS, len(differences))
        start = int(np.argmax(cumulative[size:] - cumulative[:-size]))
        yield Passage(
            key=int(key),
            total=float(totals[index]),
            tokens=tuple(token[:200] for token in tokens[start : start + size]),
            differences=tuple(differences[start : start + size].tolist()),
        )


def _align_tokens(
    tokens_a: list[str], terms_a: Array, tokens_b: list[str], terms_b: Array
) -> tuple[list[str], Array] | None:
    """Return the pieces of a text with the difference a - b in each, or None if the two texts differ.

    The tokens of different tokenizers are joined until they end at the same character.
    """
    if tokens_a == tokens_b:
        return tokens_a, terms_a - terms_b
    text = "".join(tokens_a)
    if text != "".join(tokens_b):
        return None
    ends_a, ends_b = np.cumsum(list(map(len, tokens_a))), np.cumsum(list(map(len, tokens_b)))
    cuts = np.intersect1d(ends_a, ends_b)
    cumulative_a = np.cumsum(terms_a)[np.searchsorted(ends_a, cuts, "right") - 1]
    cumulative_b = np.cumsum(terms_b)[np.searchsorted(ends_b, cuts, "right") - 1]
    pieces = [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
    return pieces, np.diff(cumulative_a - cumulative_b, prepend=0)
