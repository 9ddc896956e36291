"""Calibrating a conditional model: a monotone map of log-probability, renormalised at each position."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self, cast, overload, runtime_checkable

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Logits, Seed, as_array, is_tensor, log, own_stream
from calibrant._base.errors import CalibrantError, check_fraction
from calibrant._base.options import PathLike
from calibrant._logits import plain
from calibrant._logits.rows import refuse_bad_rows
from calibrant._logits.scoring import positions

if TYPE_CHECKING:
    from torch import Tensor

KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.5, 7.0, 8.5, 10.0, 12.0, 14.0, 16.0, 20.0, 24.0, 32.0)
KEPT_POSITIONS = 1 << 15
LEAST_POSITIONS = 50
# A position is kept as the number and the mean surprisal of its outcomes in each of these bins. Knots are bin edges.
_EDGES = np.concatenate((np.arange(0, 16, 1 / 8), np.arange(16, 32, 1 / 4), 32 * 1.03 ** np.arange(64)))
_ROUGHNESS = 10.0  # the penalty on each change of log slope, in nats over the whole sample


@dataclass(frozen=True)
class LogitMap:
    """Replaces each surprisal s by a rising, piecewise linear function of s, and renormalises each position.

    It has the slope `slopes[i]` from `knots[i]` on. Equal slopes are temperature scaling, and no map changes the order
    of a position's outcomes. It carries no certificate.

    >>> LogitMap((0.0,), (2.0,))(np.log([0.25, 0.75])).round(4).tolist()
    [-2.3026, -0.1054]
    """

    knots: tuple[float, ...]
    """The surprisals at which the slope may change, rising from 0."""
    slopes: tuple[float, ...]
    """The slope from each knot on. 1 is no change, and less flattens."""
    loss_before: float | None = None
    """If it was fitted: the log loss without it, on a fifth of the positions."""
    loss_after: float | None = None
    """The log loss there under a fit to the other positions."""

    def __post_init__(self) -> None:
        rising = len(self.knots) == len(self.slopes) > 0 and self.knots[0] == 0 and (np.diff(self.knots) > 0).all()
        if not (rising and np.isfinite(self.knots).all() and all(0 < slope < np.inf for slope in self.slopes)):
            raise CalibrantError("a map needs knots that rise from 0, and a positive slope for each")

    @overload
    def __call__(self, logits: Array | Sequence[object]) -> Array: ...
    @overload
    def __call__(self, logits: Tensor) -> Tensor: ...
    def __call__(self, logits: Column) -> Logits:
        """The calibrated log-probabilities of NumPy or torch logits, with outcomes on the last axis."""
        if is_tensor(logits):
            import torch

            surprisal = -torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
            knots, slopes, offsets = (surprisal.new_tensor(values) for values in _pieces(self.knots, self.slopes))
            piece = torch.bucketize(surprisal.contiguous(), knots[1:])
            return torch.log_softmax(-torch.addcmul(offsets[piece], slopes[piece], surprisal), -1)
        from scipy.special import log_softmax

        starts, rates, heights = _pieces(self.knots, self.slopes)
        nats = -log_softmax(as_array(logits).astype(np.float64), axis=-1)
        index = np.searchsorted(starts[1:], nats)
        return np.asarray(log_softmax(-(heights[index] + rates[index] * nats), axis=-1))

    @classmethod
    def fit(
        cls,
        logits: Column,
        targets: Column | None = None,
        *,
        ignore_index: int | None = -100,
        temperature_only: bool = False,
        below: float | None = None,
        rng: Seed = 0,
    ) -> LogitMap:
        """Fit by log loss, to logits and targets as `from_logits` takes them, or to an iterable of such pairs.

        With `below`, the slope stays 1 for probabilities above about that, so only the tail is mended. Memory is
        bounded: beyond 32,768 positions, a random sample of that many is used.
        """
        generator = own_stream(rng)
        if below is not None:
            check_fraction("below", below)
        batches = cast(Iterable[object], logits) if targets is None else [(logits, targets)]
        rows = _Rows.of(batches, ignore_index, generator)
        knots = np.array(KNOTS[:1] if temperature_only else KNOTS)
        if below is not None:
            first = _EDGES[max(np.abs(_EDGES + np.log(below)).argmin(), 1)]
            knots = np.concatenate(([0, first], knots[knots > first]))
        fixed, held_out = 0 if below is None else 1, len(rows.chosen) // 5
        trial = rows[held_out:].best(knots, fixed, np.ones(len(knots)))
        before, after = (rows[:held_out].loss(knots, slopes)[0] for slopes in (np.ones(len(knots)), trial))
        if after > before + 1e-3:
            warnings.warn(
                f"the map raised the held-out log loss from {before:.4f} to {after:.4f}; use more data", stacklevel=2
            )
        return cls(tuple(knots.tolist()), tuple(rows.best(knots, fixed, trial).tolist()), before, after)

    def save(self, path: PathLike) -> None:
        """Write the map to a file that `load` and the command line read."""
        storage.save(path, storage.State(map_header(self), {}))


@runtime_checkable
class TakesMap(Protocol):
    """The record behind a conditional model that a map can repair."""

    def logits_and_targets(self, texts: Array) -> Iterator[tuple[Logits, Array]]: ...

    def with_map(self, mapping: LogitMap) -> Self: ...


def map_header(mapping: LogitMap) -> storage.Header:
    return {"kind": "logit-map", **vars(mapping)}


def restore_map(header: storage.Header) -> LogitMap:
    return LogitMap(tuple(header["knots"]), tuple(header["slopes"]), header["loss_before"], header["loss_after"])


def _pieces(knots: Column, slopes: Column) -> tuple[Array, Array, Array]:
    """Where each linear piece starts, its slope, and its offset."""
    starts, rates = np.array(knots), np.array(slopes)
    return starts, rates, np.append(0, np.cumsum(np.diff(starts) * rates[:-1])) - starts * rates


@dataclass(frozen=True, eq=False)
class _Rows:
    """Positions in a random order: the target's surprisal, and each bin's log count and mean surprisal."""

    chosen: Array
    log_count: Array
    mean: Array

    def __getitem__(self, rows: slice | Array) -> _Rows:
        return _Rows(self.chosen[rows], self.log_count[rows], self.mean[rows])

    @classmethod
    def of(cls, batches: Iterable[object], ignore_index: int | None, rng: np.random.Generator) -> _Rows:
        """A reservoir sample of the positions."""
        kept = cls(np.empty(KEPT_POSITIONS), *np.empty((2, KEPT_POSITIONS, len(_EDGES)), np.float32))
        seen = 0
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise CalibrantError("give logits and targets, or an iterable of (logits, targets) pairs")
            logits, rows, targets = positions(batch[0], batch[1], ignore_index)
            place = seen + np.arange(len(rows))
            place = np.where(place < KEPT_POSITIONS, place, rng.integers(place + 1))
            seen, wanted = seen + len(rows), place < KEPT_POSITIONS
            rows, targets, place = rows[wanted], targets[wanted], place[wanted]
            for part, surprisal in plain.surprisals(logits, rows):
                surprisal = as_array(surprisal)
                chosen = surprisal[np.arange(len(surprisal)), targets[part]]
                refuse_bad_rows(np.isnan(chosen), rows[part], logits)
                if np.isinf(chosen).any():
                    raise CalibrantError(
                        "a target has probability 0, which no map can change; mask fewer outcomes, or ignore it"
                    )
                kept.chosen[place[part]] = chosen
                kept.log_count[place[part]], kept.mean[place[part]] = _binned(surprisal)
        if seen < LEAST_POSITIONS:
            raise CalibrantError(f"{seen} positions are too few to fit a map; give at least {LEAST_POSITIONS}")
        if seen > KEPT_POSITIONS:
            warnings.warn(f"the map is fitted to a random {KEPT_POSITIONS:,} of the {seen:,} positions", stacklevel=3)
        return kept[rng.permutation(min(seen, KEPT_POSITIONS))]

    def loss(self, knots: Array, slopes: Array) -> tuple[float, Array]:
        """The mean log loss under these slopes, and its gradient. It is convex in them."""
        widths, piece = np.append(np.diff(knots), np.inf), np.searchsorted(knots, _EDGES, side="right") - 1
        offsets = _pieces(knots, slopes)[2]
        total, mass, moment = 0.0, np.zeros(len(_EDGES)), np.zeros(len(_EDGES))
        for at in range(0, len(self.chosen), 256):
            mean = self.mean[at : at + 256]
            terms = self.log_count[at : at + 256] - (offsets[piece] + slopes[piece] * mean)
            top = terms.max(axis=1, keepdims=True)
            shares = np.exp(np.maximum(terms - top, -200))
            sums = shares.sum(axis=1, keepdims=True)
            total += float((top + np.log(sums)).sum())
            shares /= sums
            mass += shares.sum(axis=0)
            moment += np.einsum("ij,ij->j", shares, mean)
        observed = np.clip(self.chosen[:, None] - knots, 0, widths).sum(axis=0)
        expected = mass @ np.clip((moment / mass)[:, None] - knots, 0, widths)
        return float(total + observed @ slopes) / len(self.chosen), (observed - expected) / len(self.chosen)

    def best(self, knots: Array, fixed: int, start: Array) -> Array:
        """The slopes of least penalised loss, the first `fixed` of them staying 1."""
        from scipy.optimize import minimize

        def objective(free: Array) -> tuple[float, Array]:
            slopes = np.exp(np.append(np.zeros(fixed), free))
            value, gradient = self.loss(knots, slopes)
            change, weight = np.diff(free), _ROUGHNESS / len(self.chosen)
            return value + weight * float(change @ change), (gradient * slopes)[fixed:] - 2 * weight * np.diff(
                change, prepend=0, append=0
            )

        found = minimize(
            objective, np.log(start[fixed:]), jac=True, method="L-BFGS-B", bounds=[(-6, 6)] * (len(knots) - fixed)
        )
        return np.asarray(np.exp(np.append(np.zeros(fixed), found.x)))


# The bin of each eighth of a nat, and then one for probability 0.
_BIN = np.append(np.searchsorted(_EDGES, np.arange(0, _EDGES[-1] + 1, 1 / 8), side="right") - 1, len(_EDGES))


def _binned(surprisal: Array) -> tuple[Array, Array]:
    rows, size = len(surprisal), len(_EDGES) + 1
    eighth = np.minimum(surprisal * 8, len(_BIN) - 2).astype(np.intp)
    eighth[np.isinf(surprisal)] = len(_BIN) - 1
    slot = (_BIN[eighth] + size * np.arange(rows)[:, None]).ravel()
    count, total = (
        np.bincount(slot, values, rows * size).reshape(rows, size)[:, :-1] for values in (None, surprisal.ravel())
    )
    return log(count), np.where(count > 0, np.minimum(total / np.maximum(count, 1), 1e30), _EDGES)
