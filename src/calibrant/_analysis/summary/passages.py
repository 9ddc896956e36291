"""Where two models differ most within one chunk of rows. Which of these are shown is known only at the end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import KL, NATS, Quantity
from calibrant._analysis.summary.terms import Terms
from calibrant._base.arrays import Array, keys_of, runs
from calibrant._base.merging import Mergeable
from calibrant._core.columns import Columns
from calibrant._stats.totals import DocumentSums

SHOWN = 5  # on either side
_KEPT = 2 * SHOWN  # as a document may go on in the next chunk
_TOKENS = 60
_ALL_PAIRS = 3  # models, beyond which only the first one's pairs get text


class Passage(NamedTuple):
    """A stretch of one document or, without documents, one row."""

    place: int  # the document's key, or the row's number
    total: float  # a - b, over all of the document that was in the chunk
    tokens: tuple[str, ...]
    differences: tuple[float, ...]
    label: str | None = None  # of a row that has an id


@dataclass(frozen=True)
class Passages(Mergeable):
    found: Mapping[tuple[str, str, Quantity], tuple[Passage, ...]] = field(default_factory=dict)

    def merge(self, other: Passages, offset: int = 0) -> Passages:
        """Return, for each pair of models, the most different passages of both batches."""
        found = dict(self.found)
        for key, later in other.found.items():
            both = (*found.get(key, ()), *(item._replace(place=item.place + offset) for item in later))
            found[key] = tuple(both[at] for at in extremes(np.array([item.total for item in both]), _KEPT))
        return replace(self, found=found)


def extremes(values: Array, count: int) -> list[int]:
    """The places of so many of the highest and of the lowest values, leaving out 0, the largest in size first."""
    low = high = 0.0
    if len(values) > 2 * count:
        ranked = np.partition(values, count - 1)
        low, high = min(ranked[count - 1], 0.0), max(np.partition(ranked, -count)[-count], 0.0)
    sides = (
        np.flatnonzero(values <= low if low else values < 0),
        np.flatnonzero(values >= high if high else values > 0),
    )
    found = np.sort(np.concatenate([side[np.argsort(-np.abs(values[side]), kind="stable")[:count]] for side in sides]))
    return list(found[np.argsort(-np.abs(values[found]), kind="stable")].tolist())


@dataclass(frozen=True, eq=False)
class Side:
    """One model's part of a chunk."""

    columns: Columns
    terms: Terms
    sums: DocumentSums[Quantity] | None

    @cached_property
    def _keys(self) -> Array:
        assert self.columns.documents is not None
        starts, lengths = runs(self.columns.documents)
        return np.repeat(keys_of(self.columns.documents[starts]), lengths)

    @property
    def has_text(self) -> bool:
        return self.columns.text is not None and self.columns.text.dtype == object

    def document(self, key: np.uint64, quantity: Quantity) -> tuple[list[str], Array]:
        """Its tokens and their terms."""
        assert self.columns.text is not None
        rows = np.flatnonzero(self._keys == key)
        return list(map(str, self.columns.text[rows])), np.asarray(self.terms[quantity])[rows]


def passages_of(sides: Mapping[str, Side], names: Sequence[str], criteria: Criteria) -> Passages:
    """`names` are all the models, of which some may have ended before this chunk."""
    found: dict[tuple[str, str, Quantity], tuple[Passage, ...]] = {}
    for a, b in combinations(names if len(sides) > 1 else (), 2):
        if a not in sides or b not in sides:
            continue
        first, second = sides[a], sides[b]
        optional = (metric.numerator for metric in (KL, *criteria.metrics))
        shared = [quantity for quantity in optional if quantity in first.terms and quantity in second.terms]
        losses = [metric.numerator for metric in criteria.losses]
        if first.sums is None:
            found |= {(a, b, quantity): tuple(_rows(first, second, quantity)) for quantity in (*shared, *losses)}
        elif first.has_text and second.has_text and (a == names[0] or len(names) <= _ALL_PAIRS):
            wanted = dict.fromkeys((*shared, NATS, *losses[:1]))
            found |= {(a, b, quantity): tuple(_documents(first, second, quantity)) for quantity in wanted}
    return Passages(found)


def _rows(first: Side, second: Side, quantity: Quantity) -> Iterator[Passage]:
    columns, gaps = first.columns, np.subtract(first.terms[quantity], second.terms[quantity])
    totals = gaps if columns.weights is None else gaps * columns.weights
    for row in extremes(totals, SHOWN):
        tokens = () if columns.text is None else (str(columns.text[row])[:200],)
        label = None if columns.ids is None else str(columns.ids[row])
        yield Passage(row, float(totals[row]), tokens, (float(gaps[row]),) if tokens else (), label)


def _documents(first: Side, second: Side, quantity: Quantity) -> Iterator[Passage]:
    assert first.sums is not None and second.sums is not None
    keys, one, two = np.intersect1d(first.sums.grid.keys, second.sums.grid.keys, True, return_indices=True)
    totals = first.sums[quantity][one] - second.sums[quantity][two]
    for at in extremes(totals, _KEPT):
        if aligned := _aligned(*first.document(keys[at], quantity), *second.document(keys[at], quantity)):
            tokens, gaps = aligned
            running, size = np.cumsum(np.append(0, gaps * np.sign(totals[at]))), min(_TOKENS, len(gaps))
            start = int(np.argmax(running[size:] - running[:-size]))
            shown = tuple(token[:200] for token in tokens[start : start + size])
            yield Passage(int(keys[at]), float(totals[at]), shown, tuple(gaps[start : start + size].tolist()))


def _aligned(tokens: list[str], terms: Array, others: list[str], theirs: Array) -> tuple[list[str], Array] | None:
    """Pieces of the text with their differences. Different tokenizers' tokens are joined until they end together."""
    if tokens == others:
        return tokens, terms - theirs
    if (text := "".join(tokens)) != "".join(others):
        return None
    one, two = (np.cumsum(list(map(len, side))) for side in (tokens, others))
    cuts = np.intersect1d(one, two)
    running = (
        np.cumsum(terms)[np.searchsorted(one, cuts, "right") - 1]
        - np.cumsum(theirs)[np.searchsorted(two, cuts, "right") - 1]
    )
    return [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)], np.diff(running, prepend=0)
