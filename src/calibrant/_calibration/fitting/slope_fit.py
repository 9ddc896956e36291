"""Fitting a map's slopes alone, for which a position needs only a histogram of its surprisals."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._calibration.fitting.positions import (
    MapCoefficients,
    MapFit,
    piece_intercepts,
    piece_lengths,
    roughness_penalty,
    slopes_from_logs,
    surprisal_with_floor,
)
from calibrant._calibration.fitting.sample import COMMON_POSITIONS, PositionSample

_CHUNK_POSITIONS = 4096
# The lower edges of the histogram's bins, in nats. Every knot is one of them.
BIN_EDGES = np.concatenate((np.arange(0, 16, 1 / 8), np.arange(16, 32, 1 / 4), 32 * 1.03 ** np.arange(64)))
# The bin of each eighth of a nat, and then one for probability 0.
_BIN_OF_EIGHTH = np.append(
    np.searchsorted(BIN_EDGES, np.arange(0, BIN_EDGES[-1] + 1, 1 / 8), side="right") - 1, len(BIN_EDGES)
)


def fit_slopes(sample: PositionSample, knots: Array, *, fixed: int, floor: float) -> MapFit:
    """Fit the slope from each knot on by penalised log loss. The first `fixed` slopes stay 1."""
    positions = BinnedPositions.collect(sample)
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
class BinnedPositions:
    """Positions, each as its target's surprisal and the occupied bins of a histogram of its outcomes' surprisals."""

    target_surprisal: Array
    weights: Array
    outcomes: Array  # how many each position has
    starts: Array  # shaped (positions, 2): where each position's entries start and end
    bins: Array  # for each entry, as the next two are
    log_count: Array
    mean_surprisal: Array

    def __len__(self) -> int:
        return len(self.target_surprisal)

    def __getitem__(self, rows: slice | Array) -> BinnedPositions:
        return replace(
            self,
            target_surprisal=self.target_surprisal[rows],
            weights=self.weights[rows],
            outcomes=self.outcomes[rows],
            starts=self.starts[rows],
        )

    @classmethod
    def collect(cls, sample: PositionSample) -> BinnedPositions:
        """Read the sample's positions, and return their histograms by slot."""
        target_surprisal, outcomes = np.empty((2, COMMON_POSITIONS))
        log_count, mean_surprisal = np.empty((2, COMMON_POSITIONS, len(BIN_EDGES)), np.float32)
        for slots, _, surprisal, targets in sample.chunks(capacity_for=lambda _: COMMON_POSITIONS):
            target_surprisal[slots] = surprisal[np.arange(len(surprisal)), targets]
            outcomes[slots] = surprisal.shape[1]
            for start in range(0, len(slots), _CHUNK_POSITIONS):
                part = slice(start, start + _CHUNK_POSITIONS)
                log_count[slots[part]], mean_surprisal[slots[part]] = _histograms(surprisal[part])
        used = slice(sample.size)
        is_occupied = log_count[used] > -np.inf
        sizes = is_occupied.sum(axis=1)
        return cls(
            target_surprisal[used],
            weights=sample.weights,
            outcomes=outcomes[used],
            starts=np.column_stack((np.cumsum(sizes) - sizes, np.cumsum(sizes))),
            bins=np.broadcast_to(np.arange(len(BIN_EDGES), dtype=np.uint16), is_occupied.shape)[is_occupied],
            log_count=log_count[used][is_occupied],
            mean_surprisal=mean_surprisal[used][is_occupied],
        )

    def losses(self, knots: Array, slopes: Array, floor: float) -> Array:
        """Return each position's log loss under a map, after giving every outcome at least `floor`, which may be 0."""
        log_normalisers, _, _ = self._mapped_sums(knots, slopes)
        surprisal = piece_lengths(self.target_surprisal, knots) @ slopes + log_normalisers
        return surprisal_with_floor(surprisal, floor, self.outcomes)

    def fit(self, knots: Array, fixed: int, *, start: Array) -> Array:
        """Return the slopes of least penalised loss, which is convex in them."""
        from scipy.optimize import minimize

        observed_lengths = self.weights @ piece_lengths(self.target_surprisal, knots)
        size = self.weights.sum()

        def objective(log_slopes: Array) -> tuple[float, Array]:
            slopes = slopes_from_logs(log_slopes, fixed)
            log_normalisers, mass, moment = self._mapped_sums(knots, slopes)
            loss = float(self.weights @ log_normalisers + observed_lengths @ slopes)
            gradient = observed_lengths - mass @ piece_lengths(moment / np.maximum(mass, 1e-300), knots)
            penalty, penalty_gradient = roughness_penalty(log_slopes)
            return (loss + penalty) / size, ((gradient * slopes)[fixed:] + penalty_gradient) / size

        bounds = [(-6, 6)] * (len(knots) - fixed)
        result = minimize(objective, np.log(start[fixed:]), jac=True, method="L-BFGS-B", bounds=bounds)
        return slopes_from_logs(result.x, fixed)

    def _mapped_sums(self, knots: Array, slopes: Array) -> tuple[Array, Array, Array]:
        """Return each position's log normaliser under a map, and each bin's total mass and mass times surprisal."""
        from calibrant._calibration.fitting.slope_kernel import add_mapped_bins  # Numba is slow to import.

        piece = np.searchsorted(knots, BIN_EDGES, side="right") - 1
        lines = np.column_stack((piece_intercepts(knots, slopes), slopes))[piece]
        log_normalisers = np.empty(len(self))
        by_bin = np.zeros((len(BIN_EDGES), 2))
        entries = self.bins, self.log_count, self.mean_surprisal
        add_mapped_bins(entries, self.starts, self.weights, lines, log_normalisers, by_bin)
        return log_normalisers, by_bin[:, 0], by_bin[:, 1]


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
