"""Fitting a map's slopes alone, for which a position needs only a histogram of its surprisals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._calibration.positions import (
    MapCoefficients,
    MapFit,
    piece_intercepts,
    piece_lengths,
    roughness_penalty,
    slopes_from_logs,
    surprisal_with_floor,
)
from calibrant._calibration.sample import COMMON_POSITIONS, PositionSample

_CHUNK_POSITIONS = 256
# The lower edges of the histogram's bins, in nats. Every knot is one of them.
BIN_EDGES = np.concatenate((np.arange(0, 16, 1 / 8), np.arange(16, 32, 1 / 4), 32 * 1.03 ** np.arange(64)))
# The bin of each eighth of a nat, and then one for probability 0.
_BIN_OF_EIGHTH = np.append(
    np.searchsorted(BIN_EDGES, np.arange(0, BIN_EDGES[-1] + 1, 1 / 8), side="right") - 1, len(BIN_EDGES)
)


def fit_slopes(sample: PositionSample, knots: Array, *, fixed: int, floor: float) -> MapFit:
    """Fit the slope from each knot on by penalised log loss. The first `fixed` slopes stay 1."""
    positions = _BinnedPositions.collect(sample)
    split = sample.split()
    identity = np.ones(len(knots))
    trial = positions[split.slots[split.held_out :]].fit(knots, fixed, start=identity)
    judged = positions[split.judged]
    return MapFit(
        final=MapCoefficients(positions[split.slots].fit(knots, fixed, start=trial)),
        trial=MapCoefficients(trial),
        gains=judged.losses(knots, identity, floor) - judged.losses(knots, trial, floor),
    )


@dataclass(frozen=True, eq=False)
class _BinnedPositions:
    """Positions, each as its target's surprisal and a histogram of all its outcomes' surprisals."""

    target_surprisal: Array
    log_count: Array  # shaped (positions, bins)
    mean_surprisal: Array  # likewise

    def __len__(self) -> int:
        return len(self.target_surprisal)

    def __getitem__(self, rows: slice | Array) -> _BinnedPositions:
        return _BinnedPositions(self.target_surprisal[rows], self.log_count[rows], self.mean_surprisal[rows])

    @classmethod
    def collect(cls, sample: PositionSample) -> _BinnedPositions:
        """Read the sample's positions, and return their histograms by slot."""
        positions = cls(np.empty(COMMON_POSITIONS), *np.empty((2, COMMON_POSITIONS, len(BIN_EDGES)), np.float32))
        for slots, _, surprisal, targets in sample.chunks(capacity_for=lambda _: COMMON_POSITIONS):
            positions.target_surprisal[slots] = surprisal[np.arange(len(surprisal)), targets]
            positions.log_count[slots], positions.mean_surprisal[slots] = _histograms(surprisal)
        return positions[: sample.size]

    def losses(self, knots: Array, slopes: Array, floor: float) -> Array:
        """Return each position's log loss under a map, after giving every outcome at least `floor`, which may be 0."""
        log_normalisers, _, _ = self._mapped_sums(knots, slopes)
        surprisal = piece_lengths(self.target_surprisal, knots) @ slopes + log_normalisers
        outcomes = float(np.exp(self.log_count[0].astype(float)).sum())
        return surprisal_with_floor(surprisal, floor, outcomes)

    def fit(self, knots: Array, fixed: int, *, start: Array) -> Array:
        """Return the slopes of least penalised loss, which is convex in them."""
        from scipy.optimize import minimize

        observed_lengths = piece_lengths(self.target_surprisal, knots).sum(axis=0)

        def objective(log_slopes: Array) -> tuple[float, Array]:
            slopes = slopes_from_logs(log_slopes, fixed)
            log_normalisers, mass, moment = self._mapped_sums(knots, slopes)
            loss = float(log_normalisers.sum() + observed_lengths @ slopes)
            gradient = observed_lengths - mass @ piece_lengths(moment / mass, knots)
            penalty, penalty_gradient = roughness_penalty(log_slopes)
            return (loss + penalty) / len(self), ((gradient * slopes)[fixed:] + penalty_gradient) / len(self)

        bounds = [(-6, 6)] * (len(knots) - fixed)
        result = minimize(objective, np.log(start[fixed:]), jac=True, method="L-BFGS-B", bounds=bounds)
        return slopes_from_logs(result.x, fixed)

    def _mapped_sums(self, knots: Array, slopes: Array) -> tuple[Array, Array, Array]:
        """Return each position's log normaliser under a map, and each bin's total mass and mass times surprisal."""
        piece = np.searchsorted(knots, BIN_EDGES, side="right") - 1
        intercepts = piece_intercepts(knots, slopes)
        log_normalisers = np.empty(len(self))
        mass = np.zeros(len(BIN_EDGES))
        moment = np.zeros(len(BIN_EDGES))
        for first in range(0, len(self), _CHUNK_POSITIONS):
            rows = slice(first, first + _CHUNK_POSITIONS)
            surprisal = self.mean_surprisal[rows]
            terms = self.log_count[rows] - (intercepts[piece] + slopes[piece] * surprisal)
            top = terms.max(axis=1, keepdims=True)
            shares = np.exp(np.maximum(terms - top, -200))
            sums = shares.sum(axis=1, keepdims=True)
            log_normalisers[rows] = (top + np.log(sums))[:, 0]
            shares /= sums
            mass += shares.sum(axis=0)
            moment += np.einsum("ij,ij->j", shares, surprisal)
        return log_normalisers, mass, moment


def _histograms(surprisal: Array) -> tuple[Array, Array]:
    """Return the log count and the mean surprisal in each position's bins, without the outcomes of probability 0."""
    rows = len(surprisal)
    bins = len(BIN_EDGES) + 1
    eighth = np.minimum(surprisal * 8, len(_BIN_OF_EIGHTH) - 2).astype(np.intp)
    eighth[np.isinf(surprisal)] = len(_BIN_OF_EIGHTH) - 1
    cell = (_BIN_OF_EIGHTH[eighth] + bins * np.arange(rows)[:, None]).ravel()
    count = np.bincount(cell, minlength=rows * bins).reshape(rows, bins)[:, :-1]
    total = np.bincount(cell, surprisal.ravel(), rows * bins).reshape(rows, bins)[:, :-1]
    return log(count), np.where(count > 0, np.minimum(total / np.maximum(count, 1), 1e30), BIN_EDGES)
