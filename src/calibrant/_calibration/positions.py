"""What both fits of a `LogitMap` share: a random sample of the positions, and the map's linear pieces."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, as_array, log
from calibrant._base.errors import CalibrantError
from calibrant._logits import numpy_twin
from calibrant._logits.rows import refuse_bad_rows
from calibrant._logits.scoring import validate_logits_and_targets, warn_if_probabilities

MIN_POSITIONS = 50
_ROUGHNESS = 10.0  # the penalty on each squared change of log slope, in nats over the whole sample


class MapFit(NamedTuple):
    """A fitted map. The losses are on a fifth of the positions: without the map, and under a fit to the others."""

    slopes: Array
    biases: Array | None
    loss_before: float
    loss_after: float


class ReservoirSampler:
    """A uniform sample of positions, taken in one pass. It stores none, but gives each its slot in the caller's arrays.

    After the pass, `size` is the number of slots in use, and `floored` that of the targets under the floor.
    """

    def __init__(
        self, batches: Iterable[object], *, ignore_index: int | None, floor: float | None, rng: np.random.Generator
    ) -> None:
        self._batches = batches
        self._ignore_index = ignore_index
        self._floor = floor
        self.rng = rng
        self.size = 0
        self.floored = 0

    def chunks(self, capacity_for: Callable[[int], int]) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield the sampled positions' slots, their numbers in the stream, their surprisals and their targets.

        The surprisals are shaped (positions, outcomes). `capacity_for(outcomes)` is the number of slots.
        """
        total = 0
        for batch in self._batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise CalibrantError("give logits and targets, or an iterable of (logits, targets) pairs")
            logits, rows, targets = validate_logits_and_targets(batch[0], batch[1], self._ignore_index)
            check_floor(self._floor, logits.shape[-1])
            capacity = capacity_for(logits.shape[-1])
            numbers = total + np.arange(len(rows))
            total += len(rows)
            slots = np.where(numbers < capacity, numbers, self.rng.integers(numbers + 1))
            sampled = slots < capacity
            rows, targets, slots, numbers = rows[sampled], targets[sampled], slots[sampled], numbers[sampled]
            for part, surprisal in numpy_twin.iterate_surprisals(logits, rows):
                surprisal = as_array(surprisal)
                target_surprisal = surprisal[np.arange(len(surprisal)), targets[part]]
                refuse_bad_rows(np.isnan(target_surprisal), rows[part], logits)
                if not part.start:
                    warn_if_probabilities(logits, rows, -target_surprisal)
                yield slots[part], numbers[part], self._apply_floor(surprisal, target_surprisal), targets[part]
            self.size = min(total, capacity)
        if total < MIN_POSITIONS:
            raise CalibrantError(f"{total} positions are too few to fit a map; give at least {MIN_POSITIONS}")
        if total > self.size:
            warnings.warn(f"the map is fitted to a random {self.size:,} of the {total:,} positions", stacklevel=5)

    def _apply_floor(self, surprisal: Array, target_surprisal: Array) -> Array:
        """Return the surprisals capped at -log(floor), and count the capped targets.

        Without a floor, refuse a target of probability 0.
        """
        if self._floor is not None:
            self.floored += int((target_surprisal > -math.log(self._floor)).sum())
            return np.asarray(np.minimum(surprisal, -math.log(self._floor)))
        if np.isinf(target_surprisal).any():
            raise CalibrantError(
                "a target has probability 0, which no map can change; mask fewer outcomes, ignore it, or ask "
                "for a floor such as 1e-6 (--floor, or floor=)"
            )
        return surprisal


def check_floor(floor: float | None, outcomes: int) -> None:
    """Refuse a floor that so many outcomes cannot all have."""
    if floor is not None and not floor * outcomes < 1:
        raise CalibrantError(
            f"a floor of {floor:g} for each of {outcomes:,} outcomes takes all the probability; give one far under "
            f"{1 / outcomes:.2g}"
        )


def log_loss_with_floor(surprisals: Array, floor: float, outcomes: float) -> float:
    """Return the mean of the targets' surprisals once every outcome has been given the floor, which may be 0."""
    return float(-np.logaddexp(math.log1p(-floor * outcomes) - surprisals, log(floor)).mean())


def piece_intercepts(knots: Array, slopes: Array) -> Array:
    """Return the intercept of each linear piece of the continuous map that starts at 0."""
    return np.asarray(np.append(0, np.cumsum(np.diff(knots) * slopes[:-1])) - knots * slopes)


def piece_lengths(surprisal: Array, knots: Array) -> Array:
    """Return how much of each surprisal lies in each piece, which is the map's derivative by that piece's slope."""
    return np.asarray(np.clip(surprisal[:, None] - knots, 0, np.append(np.diff(knots), np.inf)))


def slopes_from_logs(log_slopes: Array, fixed: int) -> Array:
    """Return all the slopes, given the logs of the free ones. The first `fixed` are 1."""
    return np.asarray(np.exp(np.append(np.zeros(fixed), log_slopes)))


def roughness_penalty(log_slopes: Array) -> tuple[float, Array]:
    """Return the penalty on changes between neighbouring log slopes, and its gradient."""
    change = np.diff(log_slopes)
    return _ROUGHNESS * float(change @ change), -2 * _ROUGHNESS * np.diff(change, prepend=0, append=0)
