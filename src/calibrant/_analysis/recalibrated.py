"""A model's loss after its buckets are flattened, or rescaled, to the mass that was observed in them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant._analysis.intervals import Mean, clustered
from calibrant._analysis.summary import ModelSummary, Observed
from calibrant._arrays import Array, log
from calibrant._lattice import ZERO, cell_of
from calibrant._losses import Loss
from calibrant._spectrum import COUNT, MASS

# Logits are often masked with -1e4 or -1e9. Unless the data reaches them, such outcomes swell no bucket.
_MASKED = int(cell_of(np.array(-1000.0)))


@dataclass(frozen=True, eq=False)
class Recalibrated:
    """A loss after recalibration, with each block's influence on it, so that two can be paired."""

    value: float
    residuals: Array | None = None  # None for a target known exactly
    weights: Array | None = None
    sampling: float = 0.0  # variance from a sampled spectrum
    estimates: int = 2  # the independent estimates behind that variance
    of_draws: Mean | None = None  # for independent draws, the estimate with its variance taken draw by draw

    def __sub__(self, other: Recalibrated) -> Recalibrated:
        residuals = None if self.residuals is None or other.residuals is None else self.residuals - other.residuals
        estimates = max(self.estimates, other.estimates)
        return Recalibrated(
            self.value - other.value, residuals, self.weights, self.sampling + other.sampling, estimates
        )

    @property
    def mean(self) -> Mean:
        """The estimate with its variance."""
        found = self.of_draws or Mean(self.value)
        if not self.of_draws and self.residuals is not None and self.weights is not None:
            found = clustered(self.value, self.residuals, self.weights)
        return found.widened(self.sampling, self.estimates - 1)


def equal_mass_cuts(mass: Array, buckets: int) -> Array:
    """After which entries to cut so that the pieces have about equal mass. A heavy entry leaves fewer pieces."""
    running = np.cumsum(mass)[:-1] / mass.sum()
    if not len(running):
        return np.empty(0, int)
    wanted = np.arange(1, buckets) / buckets
    return np.unique(np.searchsorted((running[1:] + running[:-1]) / 2, wanted))


class Recalibration:
    """Buckets of equal observed mass in the model's own order, fitted for each block on all the others.

    Flattening gives each outcome of a bucket the probability observed mass / number of outcomes. Rescaling multiplies
    its probability by observed / expected mass. An unbounded last bucket is always rescaled, and q = 0 stays 0.
    """

    def __init__(self, model: ModelSummary, seen: Observed, buckets: int, *, flatten: bool) -> None:
        spectrum, grid = seen.spectrum, seen.grid
        self._spectrum, self._exact = spectrum, model.exact
        self._independent = model.sums is None and not spectrum._conditional
        occupied = grid.values[0].any(axis=0)
        cells, self._hits = grid.cells[occupied], grid.values[0][:, occupied]
        mass, positive = self._hits.sum(axis=0), cells != ZERO
        cuts = equal_mass_cuts(mass[positive], buckets) if positive.any() else np.empty(0, int)
        if not spectrum._bounded and not spectrum._draws:
            cuts = cuts[cells[cuts] < spectrum._grid.cells[-1]]
        masked = spectrum._conditional and (cells[positive] < _MASKED).all()
        starts = np.concatenate(([0], cells[cuts] + 1, [_MASKED, ZERO] if masked else [ZERO]))
        self._bucket = np.searchsorted(starts, cells, side="right") - 1
        self._observed = grid.by_bucket(starts)[0]
        self._surprisal = np.where(positive, seen.surprisal[cells] / mass, np.inf)

        flat = np.full(len(starts), flatten)
        flat[-2] &= spectrum._bounded
        flat[-1] = False
        self._base = np.where(flat[self._bucket], 0.0, self._surprisal)
        logs = spectrum._grid.by_bucket(starts)
        sizes = np.where(flat, logs[COUNT], logs[MASS])
        sizes[:, -1] = 0.0
        total = np.logaddexp.reduce(sizes, axis=0)
        self._shares = np.exp(sizes - np.maximum(total, np.finfo(float).min))
        self._log_size = total - (0.0 if spectrum._conditional else math.log(len(sizes)))
        self._smoothing = np.where(flat, 1.0, 0.5)
        self._any_flat = flatten

        reached = self._observed.any(axis=0)
        self.missed = bool(np.isneginf(total[reached]).any())
        self.outside_guarantee = 0.0 if spectrum._bounded else float(self._observed[:, -2].sum() / mass.sum())

    def _shift(self, observed: Array, total: Array | float, kept: Array | float) -> Array:
        """What a bucket adds to its base surprisal, given its observed weight and the kept share of its size."""
        if self._exact:
            return np.asarray(self._log_size - log(observed / total))
        if self._spectrum._conditional:
            size = np.exp(self._log_size) * kept
            return np.asarray(np.log((size + self._smoothing) / (observed + 0.5)))
        return np.asarray(self._log_size - np.log((observed + 0.5) / (total + 0.5 * (len(self._log_size) - 1))))

    def uplift(self, loss: Loss) -> float:
        """What the loss gains from scaling up an unbounded last bucket. Its shape is kept, so that may be a cheat."""
        observed, last = self._observed.sum(axis=0), self._bucket == len(self._log_size) - 2
        if self._spectrum._bounded or not last.any():
            return 0.0
        before, shift = self._surprisal[last], self._shift(observed, observed.sum(), 1.0)[-2]
        gains = loss._value(before) - loss._value(np.maximum(before + min(shift, 0.0), 0.0))
        return float(gains @ self._hits.sum(axis=0)[last] / observed.sum())

    def loss(self, loss: Loss, raw: float) -> Recalibrated:
        """The loss after recalibration. `raw`, the loss before, removes the rounding of rescaled values to cells."""
        hits, bucket = self._hits, self._bucket
        weights, mass, observed = hits.sum(axis=1), hits.sum(axis=0), self._observed.sum(axis=0)
        total = weights.sum()
        # Rescaling a conditional model's top bucket can pass q = 1, where it stops.
        surprisal = np.maximum(self._base + self._shift(observed, total, 1.0)[bucket], 0.0)
        values = loss._value(surprisal)
        with np.errstate(invalid="ignore"):
            value = float(values @ mass / total)
        if not math.isfinite(value):
            return Recalibrated(value)
        moving = (surprisal > 0) & (surprisal < np.inf)
        slopes = np.bincount(bucket[moving], mass[moving] * loss._slope(surprisal[moving]), len(observed))
        rounding = 0.0 if self._any_flat else raw - float(loss._value(self._surprisal) @ mass / total)
        rounding = rounding if math.isfinite(rounding) else 0.0
        sampling, estimates = 0.0, len(self._shares)
        if self._spectrum._draws:
            sampling = float(np.var(self._shares @ slopes / total, ddof=1) * estimates)
        if self._exact:
            return Recalibrated(value + rounding, None, None, sampling, estimates)

        # A block moves the loss directly, through the fitted masses, and through the sizes if those are random.
        sized = self._shares @ slopes if self._spectrum._conditional else weights / total * slopes.sum()
        influence = values - (slopes / np.where(observed > 0, observed, 1))[bucket] - value
        residuals = hits @ influence + sized
        kept = np.maximum(1 - self._shares, 0.0) if self._spectrum._conditional else 1.0
        shifts = self._shift(observed - self._observed, total - weights[:, None], kept)
        block, cell = np.nonzero(hits)
        held_out = loss._value(np.maximum(self._base[cell] + shifts[block, bucket[cell]], 0.0))
        value = float(held_out @ hits[block, cell] / total) + rounding
        variance = float(mass @ (influence + slopes.sum() / total) ** 2 / total / (total - 1))
        of_draws = Mean(value, variance, total - 1) if self._independent else None
        return Recalibrated(value, residuals, weights, sampling, estimates, of_draws)
