"""Calibrating a conditional model: a monotone map of log-probability, renormalised at each position."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant import _storage
from calibrant._arrays import Array, Seed, as_array, is_tensor, log, own_stream
from calibrant._errors import CalibrantError, check_fraction
from calibrant._logits import plain, positions, refuse_bad_rows
from calibrant._models.table import Saved

KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.5, 7.0, 8.5, 10.0, 12.0, 14.0, 16.0, 20.0, 24.0, 32.0)
KEPT_POSITIONS = 1 << 15
LEAST_POSITIONS = 50
# A position is kept as the number and the mean surprisal of its outcomes in each of these bins. Knots are bin edges.
_EDGES = np.concatenate((np.arange(0, 16, 1 / 8), np.arange(16, 32, 1 / 4), 32 * 1.03 ** np.arange(64)))
_ROUGHNESS = 10.0  # the penalty on each change of log slope, in nats over the whole sample


@dataclass(frozen=True)
class LogitMap(Saved):
    """Replaces each surprisal s by a rising, piecewise linear function of s, and renormalises each position.

    It has the slope `slopes[i]` from `knots[i]` on. Equal slopes are temperature scaling, and no map changes the order
    of a position's outcomes. It carries no certificate. `loss_before` and `loss_after` are log losses on a fifth of
    the positions, under a fit to the rest.

    >>> LogitMap((0.0,), (2.0,))(np.log([0.25, 0.75])).round(4).tolist()
    [-2.3026, -0.1054]
    """

    knots: tuple[float, ...]
    slopes: tuple[float, ...]
    loss_before: float | None = None
    loss_after: float | None = None

    def __post_init__(self) -> None:
        rising = len(self.knots) == len(self.slopes) > 0 and self.knots[0] == 0 and (np.diff(self.knots) > 0).all()
        if not (rising and np.isfinite(self.knots).all() and all(0 < slope < np.inf for slope in self.slopes)):
            raise CalibrantError("a map needs knots that rise from 0, and a positive slope for each")

    def __call__(self, logits: Any) -> Any:
        """The calibrated log-probabilities of NumPy or torch logits, with outcomes on the last axis."""
        if is_tensor(logits):
            torch = sys.modules["torch"]
            surprisal = -torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
            knots, slopes, offsets = (surprisal.new_tensor(values) for values in self._pieces())
            piece = torch.bucketize(surprisal.contiguous(), knots[1:])
            return torch.log_softmax(-torch.addcmul(offsets[piece], slopes[piece], surprisal), -1)
        from scipy.special import log_softmax

        knots, slopes, offsets = self._pieces()
        surprisal = -log_softmax(as_array(logits).astype(np.float64), axis=-1)
        piece = np.searchsorted(knots[1:], surprisal)
        return log_softmax(-(offsets[piece] + slopes[piece] * surprisal), axis=-1)

    def _pieces(self) -> tuple[Array, Array, Array]:
        knots, slopes = np.array(self.knots), np.array(self.slopes)
        return knots, slopes, np.append(0, np.cumsum(np.diff(knots) * slopes[:-1])) - knots * slopes

    @classmethod
    def fit(
        cls,
        logits: Any,
        targets: Any = None,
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
        rows = _Rows.of([(logits, targets)] if targets is not None else logits, ignore_index, generator)
        knots = np.array(KNOTS[:1] if temperature_only else KNOTS)
        if below is not None:
            first = _EDGES[max(np.abs(_EDGES + np.log(below)).argmin(), 1)]
            knots = np.concatenate(([0, first], knots[knots > first]))
        fixed, held_out = int(below is not None), len(rows.chosen) // 5
        trial = rows[held_out:].best(knots, fixed, np.ones(len(knots)))
        before, after = (rows[:held_out].loss(knots, slopes)[0] for slopes in (np.ones(len(knots)), trial))
        if after > before + 1e-3:
            warnings.warn(
                f"the map raised the held-out log loss from {before:.4f} to {after:.4f}; use more data", stacklevel=2
            )
        return cls(tuple(knots.tolist()), tuple(rows.best(knots, fixed, trial).tolist()), before, after)

    def _state(self) -> _storage.State:
        return {"kind": "logit-map", **vars(self)}, {}

    @classmethod
    def _restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> LogitMap:
        return cls(tuple(header["knots"]), tuple(header["slopes"]), header["loss_before"], header["loss_after"])


@dataclass(frozen=True, eq=False)
class _Rows:
    """Positions in a random order: the target's surprisal, and each bin's log count and mean surprisal."""

    chosen: Array
    log_count: Array
    mean: Array

    def __getitem__(self, rows: slice | Array) -> _Rows:
        return _Rows(self.chosen[rows], self.log_count[rows], self.mean[rows])

    @classmethod
    def of(cls, batches: Iterable[tuple[Any, Any]], ignore_index: int | None, rng: np.random.Generator) -> _Rows:
        """A reservoir sample of the positions."""
        kept = cls(np.empty(KEPT_POSITIONS), *np.empty((2, KEPT_POSITIONS, len(_EDGES)), np.float32))
        seen = 0
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise CalibrantError("give logits and targets, or an iterable of (logits, targets) pairs")
            logits, rows, targets = positions(*batch, ignore_index)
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
        offsets = LogitMap(tuple(knots), tuple(slopes))._pieces()[2]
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
    eighth = np.minimum(surprisal * 8, len(_BIN) - 2).astype(np.intp) + np.isinf(surprisal)
    slot = (_BIN[eighth] + size * np.arange(rows)[:, None]).ravel()
    count, total = (
        np.bincount(slot, values, rows * size).reshape(rows, size)[:, :-1] for values in (None, surprisal.ravel())
    )
    return log(count), np.where(count > 0, np.minimum(total / np.maximum(count, 1), 1e30), _EDGES)
