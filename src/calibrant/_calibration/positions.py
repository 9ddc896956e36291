"""The positions that a map is fitted to, as a random sample that is taken in one pass."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from calibrant._base.arrays import Array, as_array, log
from calibrant._base.errors import CalibrantError
from calibrant._logits import numpy_twin
from calibrant._logits.rows import refuse_bad_rows
from calibrant._logits.scoring import positions, warn_of_probabilities

LEAST_POSITIONS = 50
_ROUGHNESS = 10.0  # the penalty on each change of log slope, in nats over the whole sample


class Sample:
    """A reservoir. It keeps nothing itself, but says where each position is to go."""

    def __init__(
        self, batches: Iterable[object], ignore_index: int | None, floor: float | None, rng: np.random.Generator
    ) -> None:
        self._batches, self._ignore_index, self._floor, self.rng = batches, ignore_index, floor, rng
        self.size = self.floored = 0

    def chunks(self, room: Callable[[int], int]) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Places, with the numbers, surprisals and targets of their positions. `room` takes the number of outcomes."""
        seen = 0
        for batch in self._batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise CalibrantError("give logits and targets, or an iterable of (logits, targets) pairs")
            logits, rows, targets = positions(batch[0], batch[1], self._ignore_index)
            check_floor(self._floor, logits.shape[-1])
            numbers, most = seen + np.arange(len(rows)), room(logits.shape[-1])
            place = np.where(numbers < most, numbers, self.rng.integers(numbers + 1))
            seen, wanted = seen + len(rows), place < most
            rows, targets, place, numbers = rows[wanted], targets[wanted], place[wanted], numbers[wanted]
            for part, surprisal in numpy_twin.surprisals(logits, rows):
                surprisal = as_array(surprisal)
                chosen = surprisal[np.arange(len(surprisal)), targets[part]]
                refuse_bad_rows(np.isnan(chosen), rows[part], logits)
                if not part.start:
                    warn_of_probabilities(logits, rows, -chosen)
                if self._floor is not None:
                    self.floored += int((chosen > -math.log(self._floor)).sum())
                    surprisal = np.minimum(surprisal, -math.log(self._floor))
                elif np.isinf(chosen).any():
                    raise CalibrantError(
                        "a target has probability 0, which no map can change; mask fewer outcomes, ignore it, or ask "
                        "for a floor such as 1e-6 (--floor, or floor=)"
                    )
                yield place[part], numbers[part], surprisal, targets[part]
            self.size = min(seen, most)
        if seen < LEAST_POSITIONS:
            raise CalibrantError(f"{seen} positions are too few to fit a map; give at least {LEAST_POSITIONS}")
        if seen > self.size:
            warnings.warn(f"the map is fitted to a random {self.size:,} of the {seen:,} positions", stacklevel=5)


def check_floor(floor: float | None, outcomes: int) -> None:
    if floor is not None and not floor * outcomes < 1:
        raise CalibrantError(
            f"a floor of {floor:g} for each of {outcomes:,} outcomes takes all the probability; give one far under "
            f"{1 / outcomes:.2g}"
        )


def loss_with_floor(surprisals: Array, floor: float, outcomes: float) -> float:
    """Their mean once every outcome has been given the floor, which may be 0."""
    return float(-np.logaddexp(math.log1p(-floor * outcomes) - surprisals, log(floor)).mean())


def pieces(knots: Iterable[float], slopes: Iterable[float]) -> tuple[Array, Array, Array]:
    """Where each linear piece starts, its slope, and its offset."""
    starts, rates = np.fromiter(knots, float), np.fromiter(slopes, float)
    return starts, rates, np.append(0, np.cumsum(np.diff(starts) * rates[:-1])) - starts * rates


def lengths_in(surprisal: Array, knots: Array) -> Array:
    """How much of each surprisal lies in each piece, which is the map's derivative by that piece's slope."""
    return np.asarray(np.clip(surprisal[:, None] - knots, 0, np.append(np.diff(knots), np.inf)))


def roughness(log_slopes: Array) -> tuple[float, Array]:
    """The penalty, and its gradient."""
    change = np.diff(log_slopes)
    return _ROUGHNESS * float(change @ change), -2 * _ROUGHNESS * np.diff(change, prepend=0, append=0)
