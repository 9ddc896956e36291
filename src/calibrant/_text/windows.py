"""Cutting sequences into windows, and windows into batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from calibrant._base.arrays import Array, splitmix64
from calibrant._core.fields import POSITION, SliceRequest, position_ranges
from calibrant._core.totals import Origin

_SHARED_TOKENS_PER_TOKEN = 8  # that count as one towards the size of a batch


@dataclass(frozen=True, eq=False)
class Window:
    """One sequence of input for a network, with the tokens that it is to predict."""

    tokens: Array
    positions: Array  # those whose logits are scored
    targets: Array  # the token that follows each of those positions
    first: int  # the row of its first target in the shard's scores
    prompt: Array | None = None  # for an encoder

    @property
    def prompt_length(self) -> int:
        return 0 if self.prompt is None else len(self.prompt)

    @property
    def size(self) -> int:
        return len(self.tokens) + self.prompt_length

    def rows(self) -> Array:
        """Return the row of each target in the shard's scores."""
        return np.arange(self.first, self.first + len(self.targets))

    def contexts(self) -> Array:
        """Return, for each target, a checksum of it and of all that the network has seen by then."""
        checksums = _prefix_checksums(self.tokens)[self.positions]
        if self.prompt is not None:
            checksums = checksums + splitmix64(_prefix_checksums(self.prompt)[-1:])
        # `~` makes the targets negative, so that one does not hash as the same token does in a context.
        return splitmix64(checksums + splitmix64(~self.targets))


def _prefix_checksums(tokens: Array) -> Array:
    """Return a checksum of each prefix: a running sum of hashes of each token together with its position."""
    return np.cumsum(splitmix64(tokens + (np.arange(len(tokens)) << 32)), dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class TokenizedShard:
    """Windows that are ready for a network, with the columns of their scores that do not depend on it.

    Each column has a row for each scored token.
    """

    windows: list[Window]
    text: Array
    nbytes: Array
    documents: Array
    digests: dict[str, Array]  # checksums, which show that two models scored the same text
    origin: Origin
    numbers: Array  # each row's index among those of all the data
    fields: Mapping[str, Array]
    slice_request: SliceRequest
    weights: Array | None = None  # sample weights

    def contexts(self) -> Array:
        """Return, for each row, a checksum of its token and its context."""
        return np.concatenate([np.empty(0, np.uint64), *(window.contexts() for window in self.windows)])

    def all_fields(self) -> dict[str, Array]:
        """Return the fields with `position` added, which is the range that each row's context length lies in."""
        context_lengths = (window.positions + 1 + window.prompt_length for window in self.windows)
        return {**self.fields, POSITION: position_ranges(np.concatenate([np.empty(0, np.int64), *context_lengths]))}

    def take(self, chosen: Array, origin: Origin) -> Self:
        """Return a shard of some of the windows, by their numbers, with the origin that it is to carry."""
        windows = [self.windows[number] for number in chosen]
        rows = np.concatenate([window.rows() for window in windows])
        firsts = np.cumsum([0, *(len(window.targets) for window in windows)]).tolist()
        return replace(
            self,
            windows=[replace(window, first=first) for window, first in zip(windows, firsts, strict=False)],
            text=self.text[rows],
            nbytes=self.nbytes[rows],
            documents=self.documents[rows],
            digests={kind: column[rows] for kind, column in self.digests.items()},
            origin=origin,
            numbers=self.numbers[rows],
            weights=None if self.weights is None else self.weights[rows],
            fields={name: column[rows] for name, column in self.fields.items()},
        )

    def split(self, rows: int | None) -> list[Self]:
        """Return pieces of about `rows` rows, each of whole windows. Only the first carries the shard's origin."""
        if rows is None or len(self.numbers) <= rows:
            return [self]
        cuts = np.flatnonzero(np.diff([window.first // rows for window in self.windows])) + 1
        pieces = np.split(np.arange(len(self.windows)), cuts)
        return [self.take(chosen, Origin() if chosen[0] else self.origin) for chosen in pieces]


def cut_into_windows(
    ids: Array, scored: Array, *, first: int, size: int, stride: int, restart: bool, prompt: Array | None = None
) -> Iterator[Window]:
    """Yield windows that predict each of the tokens at the indices `scored` exactly once, as rows from `first` on.

    Every window is as long as the text and `size` allow. One that starts at the sequence's beginning predicts all that
    it reaches, and any other at most `stride` tokens. With `restart`, the sequence's first token takes the place of
    each window's first.
    """
    done = 0
    while done < len(scored):
        last_allowed = size if scored[done] <= size else scored[done] + stride - 1
        indices = scored[done : np.searchsorted(scored, last_allowed, "right")]
        begin = max(indices[-1] - size, 0)
        tokens = ids[begin : indices[-1]].copy()
        if restart:
            tokens[0] = ids[0]
        yield Window(tokens, positions=indices - 1 - begin, targets=ids[indices], first=first + done, prompt=prompt)
        done += len(indices)


class PaddedBatch(NamedTuple):
    """Windows that are run together. They are padded on the right, where a causal model cannot see it."""

    tokens: Array  # shaped (windows, longest window)
    mask: Array  # of the same shape, and true at the positions that are scored
    prompts: list[Array]  # for an encoder
    targets: Array  # for each scored position
    rows: Array  # where each belongs in the shard's scores

    @classmethod
    def of(cls, windows: list[Window]) -> Self:
        shape = len(windows), max(len(window.tokens) for window in windows)
        tokens = np.zeros(shape, np.int64)
        mask = np.zeros(shape, bool)
        for index, window in enumerate(windows):
            tokens[index] = window.tokens[-1]  # The padding repeats the last token.
            tokens[index, : len(window.tokens)] = window.tokens
            mask[index, window.positions] = True
        return cls(
            tokens=tokens,
            mask=mask,
            prompts=[window.prompt for window in windows if window.prompt is not None],
            targets=np.concatenate([window.targets for window in windows]),
            rows=np.concatenate([window.rows() for window in windows]),
        )


def batch_windows(
    windows: list[Window], batch_size: int | None, max_tokens: int, shared: int = 0
) -> Iterator[PaddedBatch]:
    """Yield batches with the longest windows first, so that too large a batch fails early.

    Without a `batch_size`, a batch holds at most `max_tokens` tokens, or one window. To keep padding small, none of its
    windows is shorter than the longest by more than a tenth and 4 tokens. The first `shared` tokens of each are not run
    again, and count only for the memory that their keys and values take.
    """
    windows = sorted(windows, key=lambda window: -window.size)
    done = 0
    while done < len(windows):
        if batch_size:
            batch = windows[done : done + batch_size]
        else:
            longest = windows[done].size - shared
            candidates = windows[done : done + max(max_tokens // (longest + shared // _SHARED_TOKENS_PER_TOKEN), 1)]
            batch = [window for window in candidates if window.size - shared >= 0.9 * longest - 4]
        yield PaddedBatch.of(batch)
        done += len(batch)
