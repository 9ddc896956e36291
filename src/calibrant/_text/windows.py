"""Cutting sequences into windows, and windows into batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from calibrant._base.arrays import Array, mix
from calibrant._core.fields import POSITION, SliceRequest, ranges_of
from calibrant._core.totals import Origin


@dataclass(frozen=True, eq=False)
class Window:
    """A network's input. Its `wanted` positions predict the `targets`, which are the scores' rows from `first` on."""

    tokens: Array
    wanted: Array
    targets: Array
    first: int
    prompt: Array | None = None  # for an encoder

    @property
    def size(self) -> int:
        return len(self.tokens) + (0 if self.prompt is None else len(self.prompt))

    def contexts(self) -> Array:
        """For each target, a checksum of it and of all that the network has seen by then."""

        def running(tokens: Array) -> Array:
            return np.cumsum(mix(tokens + (np.arange(len(tokens)) << 32)), dtype=np.uint64)

        seen = running(self.tokens)[self.wanted]
        return mix((seen if self.prompt is None else seen + mix(running(self.prompt)[-1:])) + mix(~self.targets))


@dataclass(frozen=True, eq=False)
class TokenizedShard:
    """Work that is ready for a network: windows, and for each row of their scores all that the network does not say."""

    windows: list[Window]
    text: Array
    nbytes: Array
    documents: Array
    digests: dict[str, Array]
    origin: Origin
    numbers: Array  # each row's place among those of all the data
    fields: Mapping[str, Array]
    slice_request: SliceRequest

    def contexts(self) -> Array:
        return np.concatenate([np.empty(0, np.uint64), *(item.contexts() for item in self.windows)])

    def all_fields(self) -> dict[str, Array]:
        """With `position`, by the number of tokens that the network has seen for each row."""
        seen = (item.wanted + 1 + item.size - len(item.tokens) for item in self.windows)
        return {**self.fields, POSITION: ranges_of(np.concatenate([np.empty(0, np.int64), *seen]))}

    def take(self, chosen: Array, origin: Origin) -> Self:
        """Return a shard of some of the windows, by their numbers, with the origin that it is to carry."""
        items = [self.windows[at] for at in chosen]
        rows = np.concatenate([np.arange(item.first, item.first + len(item.targets)) for item in items])
        firsts = np.cumsum([0, *(len(item.targets) for item in items)]).tolist()
        return replace(
            self,
            windows=[replace(item, first=first) for item, first in zip(items, firsts, strict=False)],
            text=self.text[rows],
            nbytes=self.nbytes[rows],
            documents=self.documents[rows],
            digests={kind: column[rows] for kind, column in self.digests.items()},
            origin=origin,
            numbers=self.numbers[rows],
            fields={name: column[rows] for name, column in self.fields.items()},
        )

    def split(self, rows: int | None) -> list[Self]:
        """Return pieces of about so many rows, and of at least one window. The first carries the whole's origin."""
        if rows is None or len(self.numbers) <= rows:
            return [self]
        cuts = np.flatnonzero(np.diff([item.first // rows for item in self.windows])) + 1
        pieces = np.split(np.arange(len(self.windows)), cuts)
        return [self.take(chosen, Origin() if chosen[0] else self.origin) for chosen in pieces]


def windows(
    sequence: Array, scored: Array, first: int, size: int, stride: int, *, restart: bool, prompt: Array | None = None
) -> Iterator[Window]:
    """Windows that predict each of the tokens at the `scored` places exactly once.

    Every window is as long as the text and `size` allow. With `restart`, each begins with the sequence's first token.
    """
    done = 0
    while done < len(scored):
        reach = size if scored[done] <= size else scored[done] + stride - 1
        places = scored[done : np.searchsorted(scored, reach, "right")]
        begin = max(places[-1] - size, 0)
        tokens = sequence[begin : places[-1]].copy()
        if restart:
            tokens[0] = sequence[0]
        yield Window(tokens, places - 1 - begin, sequence[places], first + done, prompt)
        done += len(places)


class PaddedBatch(NamedTuple):
    """Windows side by side, with the targets of their `wanted` positions and the rows where those belong."""

    tokens: Array
    wanted: Array
    prompts: list[Array]
    targets: Array
    rows: Array


def batches(items: list[Window], size: int | None, budget: int) -> Iterator[PaddedBatch]:
    """Longest first, so that too large a batch fails early.

    Without a `size`, a batch holds at most `budget` tokens and little padding. Padding is on the right, where a causal
    model cannot see it.
    """
    items, at = sorted(items, key=lambda item: -item.size), 0
    while at < len(items):
        largest = items[at].size
        batch = items[at : at + (size or max(budget // largest, 1))]
        batch = [item for item in batch if size or item.size >= 0.9 * largest - 4]
        shape = len(batch), max(len(item.tokens) for item in batch)
        tokens, wanted = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for row, item in enumerate(batch):
            tokens[row] = item.tokens[-1]
            tokens[row, : len(item.tokens)] = item.tokens
            wanted[row, item.wanted] = True
        prompts = [item.prompt for item in batch if item.prompt is not None]
        rows = np.concatenate([np.arange(item.first, item.first + len(item.targets)) for item in batch])
        yield PaddedBatch(tokens, wanted, prompts, np.concatenate([item.targets for item in batch]), rows)
        at += len(batch)
