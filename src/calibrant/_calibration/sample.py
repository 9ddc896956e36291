"""The positions that a map is fitted to and judged on, chosen by hashes so that their order plays no part.

Every kind of map is judged on the same held-out positions (docs/methods.md#judging-a-repair).
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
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
from calibrant._calibration.positions import check_floor, surprisal_with_floor
from calibrant._logits import numpy_twin
from calibrant._logits.rows import gather_logits, refuse_bad_rows
from calibrant._logits.scoring import expand_documents, refuse_probabilities, validate_logits_and_targets

MIN_POSITIONS = 50
COMMON_POSITIONS = 1 << 15  # the fewest that any fit has room for. The held-out positions are among these.
_HELD_OUT_PARTS = 3  # One in this many documents is held out.
_MIN_DOCUMENTS = 6  # With fewer, positions are held out in place of documents.
_HASHED_OUTCOMES = 64  # the most logits of a position that go into its key, besides the target's
_HASHED_ROWS = 1 << 13  # at a time
_MAX_DISTINCT_ROWS = 1 << 19  # that are remembered, to tell identical ones apart


class KeyedPositions(NamedTuple):
    """The positions of one batch that are not ignored."""

    logits: Logits
    rows: Array  # their flat indices in `logits`
    targets: Array
    keys: Array  # a hash for each position
    document_keys: Array  # the same hashes, where there are no documents


class PositionKeys:
    """Gives each position of a stream a hash, which follows from what it holds and not from where it stands."""

    def __init__(self, rng: Seed, ignore_index: int | None = -100) -> None:
        self._salt = independent_rng(rng).integers(2**63, dtype=np.uint64)
        self._ignore_index = ignore_index
        self._occurrences: dict[int, int] = {}
        self._positions = 0

    def assign(self, values: Column, labels: Column, documents: Column | None = None) -> KeyedPositions:
        """Return the next batch with its keys. Without `documents`, each sequence of the logits is a document."""
        logits, rows, targets = validate_logits_and_targets(values, labels, self._ignore_index)
        shape = tuple(logits.shape[:-1])
        contents = np.full(len(rows), self._salt)
        for start in range(0, len(rows), _HASHED_ROWS):
            part = slice(start, start + _HASHED_ROWS)
            contents[part] ^= _hash_positions(logits, rows[part], targets[part])
        document_keys = None
        if documents is not None:
            document_keys = hash_labels(expand_documents(documents, shape, rows))
        elif len(shape) > 1 and len(rows):
            starts, lengths = find_runs(rows // math.prod(shape[1:]))
            document_keys = np.repeat(self._tell_apart(np.add.reduceat(contents, starts)), lengths)
        if document_keys is None:
            keys = self._tell_apart(contents)
            return KeyedPositions(logits, rows, targets, keys, keys)
        document_keys = splitmix64(document_keys ^ self._salt)
        return KeyedPositions(logits, rows, targets, self._tell_apart(contents + document_keys), document_keys)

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

    def __init__(self, batches: Iterable[object], keys: PositionKeys, floor: float | None) -> None:
        self._batches = batches
        self._position_keys = keys
        self._floor = floor
        self.size = 0  # the slots in use

    @property
    def floored(self) -> int:
        """The number of the sample's targets that are under the floor."""
        return int(np.count_nonzero(self._is_floored[: self.size]))

    def chunks(self, capacity_for: Callable[[int], int]) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield the sampled positions' slots, a uniform random number for each, their surprisals and their targets.

        The surprisals are shaped (positions, outcomes). `capacity_for(outcomes)` is the number of slots.
        """
        total = 0
        for batch in self._batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise CalibrantError(
                    "give logits and targets, or an iterable of (logits, targets) or of (logits, targets, documents)"
                )
            logits, rows, targets, keys, document_keys = self._position_keys.assign(*batch)
            check_floor(self._floor, logits.shape[-1])
            if not total:
                capacity = capacity_for(logits.shape[-1])
                self._keys, self.document_keys, self._numbers = np.empty((3, capacity), np.uint64)
                self._is_floored = np.zeros(capacity, bool)
                self.losses = np.empty(capacity)  # the targets' surprisals, under any floor
            sampled, slots = self._admit(keys)
            self.document_keys[slots] = document_keys[sampled]
            self._numbers[slots] = total + sampled
            total += len(rows)
            rows, targets = rows[sampled], targets[sampled]
            uniform = (splitmix64(keys[sampled]) >> np.uint64(11)) / 2**53
            for part, surprisal in numpy_twin.iterate_surprisals(logits, rows):
                surprisal = as_array(surprisal)
                target_surprisal = surprisal[np.arange(len(surprisal)), targets[part]]
                refuse_bad_rows(np.isnan(target_surprisal), rows[part], logits)
                if not part.start:
                    refuse_probabilities(logits, -target_surprisal)
                if self._floor is not None:
                    self._is_floored[slots[part]] = target_surprisal > -math.log(self._floor)
                surprisal, self.losses[slots[part]] = self._apply_floor(surprisal, target_surprisal)
                yield slots[part], uniform[part], surprisal, targets[part]
        if total < MIN_POSITIONS:
            raise CalibrantError(f"{total} position(s) are too few to fit a map; give at least {MIN_POSITIONS}")
        if total > self.size:
            warnings.warn(f"the map is fitted to a random {self.size:,} of the {total:,} positions", stacklevel=6)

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
