"""The positions that a map is fitted to and judged on, chosen by hashes so that their order plays no part.

Every kind of map is judged on the same held-out positions (docs/methods.md#judging-a-repair).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import (
    Array,
    Column,
    Logits,
    Seed,
    as_array,
    find_runs,
    hash_labels,
    independent_rng,
    splitmix64,
)
from calibrant._base.errors import CalibrantError
from calibrant._calibration.fitting.positions import check_floor, rescale_surprisals, surprisal_with_floor
from calibrant._logits import numpy_twin
from calibrant._logits.rows import gather_logits, refuse_bad_rows
from calibrant._logits.scoring import (
    expand_documents,
    expand_weights,
    refuse_probabilities,
    validate_logits_and_targets,
)
from calibrant._logits.soft_labels import draw_from_labels

MIN_POSITIONS = 50
COMMON_POSITIONS = 1 << 15  # the fewest that any fit has room for. The held-out positions are among these.
_HELD_OUT_PARTS = 3  # One in this many documents is held out.
_MIN_DOCUMENTS = 6  # With fewer, positions are held out in place of documents.
_HASHED_OUTCOMES = 64  # the most logits of a position that go into its key, besides the target's
_MAX_SHARES = 16  # of a soft label. One that has more is stood for by so many draws.
_HASHED_ROWS = 1 << 13  # at a time
_MAX_DISTINCT_ROWS = 1 << 19  # that are remembered, to tell identical ones apart


class KeyedPositions(NamedTuple):
    """The positions of one batch that are not ignored."""

    logits: Logits
    rows: Array  # their flat indices in `logits`
    targets: Array
    keys: Array  # a hash for each position
    document_keys: Array  # the same hashes, where there are no documents
    weights: Array
    soft_labels: Array | None = None

    def take(self, chosen: Array) -> "KeyedPositions":
        columns = (self.rows, self.targets, self.keys, self.document_keys, self.weights)
        rows, targets, keys, document_keys, weights = (column[chosen] for column in columns)
        return KeyedPositions(self.logits, rows, targets, keys, document_keys, weights)

    def as_entries(self) -> "KeyedPositions":
        """Return what a fit sees: a position for each share of a soft label, and none that has no weight."""
        entries = self
        if self.soft_labels is not None:
            positions, outcomes, shares = draw_from_labels(self.soft_labels, _to_uniform(self.keys), _MAX_SHARES)
            entries = self.take(positions)
            keys = splitmix64(entries.keys + outcomes.astype(np.uint64))
            entries = entries._replace(targets=outcomes, keys=keys, weights=entries.weights * shares)
        return entries if entries.weights.all() else entries.take(entries.weights > 0)


def _to_uniform(keys: Array) -> Array:
    return np.asarray((splitmix64(keys) >> np.uint64(11)) / 2**53)


class PositionKeys:
    """Gives each position of a stream a hash, which follows from what it holds and not from where it stands."""

    def __init__(self, rng: Seed, ignore_index: int | None = -100) -> None:
        self._salt = independent_rng(rng).integers(2**63, dtype=np.uint64)
        self._ignore_index = ignore_index
        self._occurrences: dict[int, int] = {}
        self._positions = 0

    def iterate_entries(self, batches: Iterable[object]) -> Iterator[KeyedPositions]:
        """Yield what a fit sees of each batch, which holds the arguments of `assign`."""
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3, 4):
                raise CalibrantError(
                    "give logits and targets, or an iterable of (logits, targets), of (logits, targets, documents) or "
                    "of (logits, targets, documents, sample_weight)"
                )
            yield self.assign(*batch).as_entries()

    def assign(
        self, values: Column, labels: Column, documents: Column | None = None, weights: Column | None = None
    ) -> KeyedPositions:
        """Return the next batch with its keys. Without `documents`, each sequence of the logits is a document."""
        logits, rows, targets, soft_labels = validate_logits_and_targets(values, labels, self._ignore_index)
        shape = tuple(logits.shape[:-1])
        contents = self._salt ^ self._hash_contents(logits, rows, targets)
        document_keys = None
        if documents is not None:
            document_keys = self.hash_documents(expand_documents(documents, shape, rows))
        elif len(shape) > 1 and len(rows):
            starts, lengths = find_runs(rows // math.prod(shape[1:]))
            sequence_keys = self._tell_apart(np.add.reduceat(contents, starts))
            document_keys = np.repeat(splitmix64(sequence_keys ^ self._salt), lengths)
        keys = self._tell_apart(contents if document_keys is None else contents + document_keys)
        row_weights = np.ones(len(rows)) if weights is None else expand_weights(weights, shape, rows)
        document_keys = keys if document_keys is None else document_keys
        return KeyedPositions(logits, rows, targets, keys, document_keys, row_weights, soft_labels)

    def hash_documents(self, documents: Array) -> Array:
        return splitmix64(hash_labels(documents) ^ self._salt)

    def _hash_contents(self, logits: Logits, rows: Array, targets: Array) -> Array:
        contents = np.empty(len(rows), np.uint64)
        for start in range(0, len(rows), _HASHED_ROWS):
            part = slice(start, start + _HASHED_ROWS)
            contents[part] = _hash_positions(logits, rows[part], targets[part])
        return contents

    def _tell_apart(self, contents: Array) -> Array:
        """Return a different key for each repeat of a position, as identical draws are still independent."""
        distinct, index, counts = np.unique(contents, return_inverse=True, return_counts=True)
        earlier = np.array([self._occurrences.get(key, 0) for key in distinct.tolist()], np.int64)
        if len(self._occurrences) + len(distinct) <= _MAX_DISTINCT_ROWS:
            self._occurrences.update(zip(distinct.tolist(), (earlier + counts).tolist(), strict=True))
        else:
            earlier += self._positions
        self._positions += len(contents)
        numbers = np.empty(len(contents), np.int64)
        numbers[np.argsort(index, kind="stable")] = np.arange(len(contents))
        numbers += (earlier - np.cumsum(counts) + counts)[index]
        return splitmix64(splitmix64(contents) + numbers.astype(np.uint64))


class DataKeys(PositionKeys):
    """Keys that follow from the documents and the targets alone, and so are the same for every model."""

    def _hash_contents(self, logits: Logits, rows: Array, targets: Array) -> Array:
        return splitmix64(targets)


def _hash_positions(logits: Logits, rows: Array, targets: Array) -> Array:
    """Return a hash of each position's logits and target. For few classes it is the same in any order of them."""
    columns = np.unique(np.linspace(0, logits.shape[-1] - 1, _HASHED_OUTCOMES).astype(np.int64))
    ids = np.column_stack((targets, np.broadcast_to(columns, (len(rows), len(columns)))))
    values = gather_logits(logits, rows, ids) + 0.0  # Adding 0 turns -0 into 0.
    hashes = splitmix64(values.view(np.uint64))
    # The target's logit says which class it is, unless another has the same.
    is_tied = (values[:, 1:] == values[:, :1]).sum(axis=1) > 1
    target_hashes = splitmix64(hashes[:, 0] + np.where(is_tied, targets + 1, 0).astype(np.uint64))
    return splitmix64(hashes[:, 1:].sum(axis=1, dtype=np.uint64) + target_hashes)


class Split(NamedTuple):
    """A sample's slots, with each document's together, and the held-out documents first."""

    slots: Array
    held_out: int  # how many of the slots a trial fit may not see
    judged: Array  # those of them that it is judged on, which are the same for every kind of map
    last_document: np.uint64 | None  # the highest key of a held-out document, or None if they are too few to split


class PositionSample:
    """The positions with the lowest keys, taken in one pass. It gives each a slot in the caller's own arrays."""

    def __init__(self, batches: Iterable[KeyedPositions], floor: float | None, scale: float) -> None:
        """Take the batches, the least probability that the map gives, and the factor on the logits before it."""
        self._batches = batches
        self._floor = floor
        self._scale = scale
        self.size = 0  # the slots in use
        self.total = 0  # the positions that they were sampled from

    @cached_property
    def weights(self) -> Array:
        """Each slot's weight, once all the chunks have been read. They add up to the effective sample size."""
        weights = self._weights[: self.size] / self._weights[: self.size].max()
        return np.asarray(weights * weights.sum() / (weights @ weights))

    @property
    def floored(self) -> int:
        """The number of the sample's targets that are under the floor."""
        return int(np.count_nonzero(self._is_floored[: self.size]))

    def chunks(self, capacity_for: Callable[[int], int]) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield the sampled positions' slots, a uniform random number for each, their surprisals and their targets.

        The surprisals are shaped (positions, outcomes). `capacity_for(outcomes)` is the number of slots.
        """
        for positions in self._batches:
            logits = positions.logits
            check_floor(self._floor, logits.shape[-1])
            if not self.total:
                capacity = capacity_for(logits.shape[-1])
                self._keys, self.document_keys, self._numbers = np.empty((3, capacity), np.uint64)
                self._is_floored = np.zeros(capacity, bool)
                # The targets' surprisals under any floor: as they came, and once the logits are scaled.
                self.losses, self.scaled_losses, self._weights = np.empty((3, capacity))
            sampled, slots = self._admit(positions.keys)
            self._numbers[slots] = self.total + sampled
            self.total += len(positions.rows)
            _, rows, targets, keys, self.document_keys[slots], self._weights[slots], _ = positions.take(sampled)
            uniform = _to_uniform(keys)
            for part, surprisal in numpy_twin.iterate_surprisals(logits, rows):
                surprisal = as_array(surprisal)
                own = np.arange(len(surprisal)), targets[part]
                refuse_bad_rows(np.isnan(surprisal[own]), rows[part], logits)
                if not part.start:
                    refuse_probabilities(logits, -surprisal[own])
                capped, self.losses[slots[part]] = self._apply_floor(surprisal, surprisal[own])
                self.scaled_losses[slots[part]] = self.losses[slots[part]]
                if self._scale != 1:
                    surprisal = rescale_surprisals(surprisal, self._scale)
                    capped, self.scaled_losses[slots[part]] = self._apply_floor(surprisal, surprisal[own])
                if self._floor is not None:
                    self._is_floored[slots[part]] = surprisal[own] > -math.log(self._floor)
                yield slots[part], uniform[part], capped, targets[part]
        if self.total < MIN_POSITIONS:
            raise CalibrantError(f"{self.total} position(s) are too few to fit a map; give at least {MIN_POSITIONS}")

    def _admit(self, keys: Array) -> tuple[Array, Array]:
        """Return which of these positions join the sample, and the slots that they take."""
        capacity = len(self._keys)
        if self.size + len(keys) <= capacity:
            sampled = np.arange(len(keys))
            slots = self.size + sampled
        else:
            candidates = np.concatenate((self._keys[: self.size], keys))
            is_kept = candidates <= np.partition(candidates, capacity - 1)[capacity - 1]
            slots = np.append(np.flatnonzero(~is_kept[: self.size]), np.arange(self.size, capacity))
            sampled = np.flatnonzero(is_kept[self.size :])
        self._keys[slots] = keys[sampled]
        self.size = min(self.size + len(keys), capacity)
        return sampled, slots

    def _apply_floor(self, surprisal: Array, target_surprisal: Array) -> tuple[Array, Array]:
        """Return the surprisals capped at -log(floor), and the targets' losses under the floor alone.

        Without a floor, refuse a target of probability 0.
        """
        if self._floor is None:
            if np.isinf(target_surprisal).any():
                raise CalibrantError(
                    "a target has probability 0, which no map can change; mask fewer outcomes, ignore it, or ask "
                    "for a floor such as 1e-6 (--floor, or floor=)"
                )
            return surprisal, target_surprisal
        most = -math.log(self._floor)
        capped = np.minimum(surprisal, most)
        normalised = np.minimum(target_surprisal, most) + np.log(np.exp(-capped).sum(axis=1))
        return capped, surprisal_with_floor(normalised, self._floor, surprisal.shape[1])

    def split(self) -> Split:
        """Return the slots in order, once all the chunks have been read."""
        keys, documents = self._keys[: self.size], self.document_keys[: self.size]
        is_common = keys <= np.sort(keys)[:COMMON_POSITIONS][-1]
        distinct = np.unique(documents[is_common])
        if len(distinct) >= _MIN_DOCUMENTS:
            slots = np.lexsort((keys, documents))
            last_document = distinct[len(distinct) // _HELD_OUT_PARTS - 1]
            held_out = int(np.count_nonzero(documents <= last_document))
        else:  # Consecutive stretches then stand for documents.
            slots = np.lexsort((self._numbers[: self.size], documents))
            last_document = None
            common = np.flatnonzero(is_common[slots])
            held_out = int(common[len(common) // _HELD_OUT_PARTS])
        return Split(slots, held_out, slots[:held_out][is_common[slots[:held_out]]], last_document)
