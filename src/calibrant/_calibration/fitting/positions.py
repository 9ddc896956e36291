"""What both fits of a `LogitMap` share: the floor, and the map's linear pieces."""

from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError

_ROUGHNESS = 10.0  # the penalty on each squared change of log slope, in nats over the whole sample


class MapCoefficients(NamedTuple):
    slopes: Array
    biases: Array | None = None


class MapFit(NamedTuple):
    """A map that was fitted to all the positions, and a trial one that did not see those that are held out."""

    final: MapCoefficients
    trial: MapCoefficients
    gains: Array  # how much the trial map lowers the log loss at each position that it is judged on


def check_floor(floor: float | None, outcomes: int) -> None:
    """Refuse a floor that so many outcomes cannot all have."""
    if floor is not None and not floor * outcomes < 1:
        raise CalibrantError(
            f"a floor of {floor:g} for each of {outcomes:,} outcomes takes all the probability; give one far under "
            f"{1 / outcomes:.2g}"
        )


def surprisal_with_floor(surprisals: Array, floor: float, outcomes: Array | float) -> Array:
    """Return the targets' surprisals once every outcome has been given the floor, which may be 0."""
    return np.asarray(-np.logaddexp(np.log1p(-floor * outcomes) - surprisals, log(floor)))


def rescale_surprisals(surprisal: Array, scale: float) -> Array:
    """Return the surprisals, shaped (positions, outcomes), that the logits would give if multiplied by `scale`."""
    gaps = (surprisal - surprisal.min(axis=1, keepdims=True)) * scale
    return np.asarray(gaps + np.log(np.exp(-gaps).sum(axis=1, keepdims=True)))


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
