"""Fitting a map's slopes alone, for which a position needs only a histogram of its surprisals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._calibration.positions import Sample, lengths_in, loss_with_floor, pieces, roughness

KEPT_POSITIONS = 1 << 15
# A position is kept as the number and the mean surprisal of its outcomes in each of these bins. Knots are bin edges.
EDGES = np.concatenate((np.arange(0, 16, 1 / 8), np.arange(16, 32, 1 / 4), 32 * 1.03 ** np.arange(64)))


class Fitted(NamedTuple):
    """The losses are on a fifth of the positions: without the map, and under a fit to the others."""

    slopes: Array
    biases: Array | None
    before: float
    after: float


def fit_slopes(sample: Sample, knots: Array, fixed: int, floor: float) -> Fitted:
    """The first `fixed` slopes stay 1."""
    rows = _Rows.of(sample)
    held_out = len(rows.chosen) // 5
    trial = rows[held_out:].best(knots, fixed, np.ones(len(knots)))
    before, after = (rows[:held_out].judged(knots, slopes, floor) for slopes in (np.ones(len(knots)), trial))
    return Fitted(rows.best(knots, fixed, trial), None, before, after)


@dataclass(frozen=True, eq=False)
class _Rows:
    """Positions in a random order: the target's surprisal, and each bin's log count and mean surprisal."""

    chosen: Array
    log_count: Array
    mean: Array

    def __getitem__(self, rows: slice | Array) -> _Rows:
        return _Rows(self.chosen[rows], self.log_count[rows], self.mean[rows])

    @classmethod
    def of(cls, sample: Sample) -> _Rows:
        kept = cls(np.empty(KEPT_POSITIONS), *np.empty((2, KEPT_POSITIONS, len(EDGES)), np.float32))
        for place, _, surprisal, targets in sample.chunks(lambda _: KEPT_POSITIONS):
            kept.chosen[place] = surprisal[np.arange(len(surprisal)), targets]
            kept.log_count[place], kept.mean[place] = _binned(surprisal)
        return kept[sample.rng.permutation(sample.size)]

    def judged(self, knots: Array, slopes: Array, floor: float) -> float:
        """The mean log loss, with any floor under what the map gives."""
        own = lengths_in(self.chosen, knots) @ slopes + self._sums(knots, slopes)[0]
        return loss_with_floor(own, floor, float(np.exp(self.log_count[0].astype(float)).sum()))

    def _sums(self, knots: Array, slopes: Array) -> tuple[Array, Array, Array]:
        """Each position's log normaliser, and over all of them each bin's mass and its mass times surprisal."""
        piece, offsets = np.searchsorted(knots, EDGES, side="right") - 1, pieces(knots, slopes)[2]
        normalisers, mass, moment = np.empty(len(self.chosen)), np.zeros(len(EDGES)), np.zeros(len(EDGES))
        for at in range(0, len(self.chosen), 256):
            mean = self.mean[at : at + 256]
            terms = self.log_count[at : at + 256] - (offsets[piece] + slopes[piece] * mean)
            top = terms.max(axis=1, keepdims=True)
            shares = np.exp(np.maximum(terms - top, -200))
            sums = shares.sum(axis=1, keepdims=True)
            normalisers[at : at + 256] = (top + np.log(sums))[:, 0]
            shares /= sums
            mass += shares.sum(axis=0)
            moment += np.einsum("ij,ij->j", shares, mean)
        return normalisers, mass, moment

    def loss(self, knots: Array, slopes: Array) -> tuple[float, Array]:
        """The total log loss under these slopes, and its gradient. It is convex in them."""
        normalisers, mass, moment = self._sums(knots, slopes)
        observed = lengths_in(self.chosen, knots).sum(axis=0)
        return float(normalisers.sum() + observed @ slopes), observed - mass @ lengths_in(moment / mass, knots)

    def best(self, knots: Array, fixed: int, start: Array) -> Array:
        """The slopes of least penalised loss, the first `fixed` of them staying 1."""
        from scipy.optimize import minimize

        def objective(free: Array) -> tuple[float, Array]:
            slopes = np.exp(np.append(np.zeros(fixed), free))
            (value, gradient), (penalty, pull) = self.loss(knots, slopes), roughness(free)
            return (value + penalty) / len(self.chosen), ((gradient * slopes)[fixed:] + pull) / len(self.chosen)

        found = minimize(
            objective, np.log(start[fixed:]), jac=True, method="L-BFGS-B", bounds=[(-6, 6)] * (len(knots) - fixed)
        )
        return np.asarray(np.exp(np.append(np.zeros(fixed), found.x)))


# The bin of each eighth of a nat, and then one for probability 0.
_BIN = np.append(np.searchsorted(EDGES, np.arange(0, EDGES[-1] + 1, 1 / 8), side="right") - 1, len(EDGES))


def _binned(surprisal: Array) -> tuple[Array, Array]:
    rows, size = len(surprisal), len(EDGES) + 1
    eighth = np.minimum(surprisal * 8, len(_BIN) - 2).astype(np.intp)
    eighth[np.isinf(surprisal)] = len(_BIN) - 1
    slot = (_BIN[eighth] + size * np.arange(rows)[:, None]).ravel()
    count, total = (
        np.bincount(slot, values, rows * size).reshape(rows, size)[:, :-1] for values in (None, surprisal.ravel())
    )
    return log(count), np.where(count > 0, np.minimum(total / np.maximum(count, 1), 1e30), EDGES)
