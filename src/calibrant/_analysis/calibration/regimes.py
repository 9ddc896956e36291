"""The calibrated loss, with one type for each regime (docs/methods.md#calibrated-loss).

Recalibration gives an outcome of bucket j the surprisal base + shift_j, where the shift is the log of the bucket's size
over its observed mass. The regimes differ in what is random, and so in how they estimate that shift and its error.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from calibrant._analysis.calibration.buckets import LAST, Buckets
from calibrant._analysis.summary.observed import Observed
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array, log
from calibrant._core.losses import Loss
from calibrant._core.spectrum import Spectrum
from calibrant._stats.intervals import Mean, clustered

_PRIOR = 0.5  # observations added to each bucket, so that one that a fit found empty still has some mass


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
        sampling, estimates = self.sampling + other.sampling, max(self.estimates, other.estimates)
        return Recalibrated(self.value - other.value, residuals, self.weights, sampling, estimates)

    @property
    def mean(self) -> Mean:
        if self.of_draws is not None:
            found = self.of_draws
        elif self.residuals is not None and self.weights is not None:
            found = clustered(self.value, self.residuals, self.weights)
        else:
            found = Mean(self.value)
        return found.widened(self.sampling, self.estimates - 1)


@dataclass(frozen=True, eq=False)
class PlugIn:
    """The loss under the shifts that are fitted to all the data."""

    loss: Loss
    values: Array  # [cell]
    value: float  # their mean over the data
    slopes: Array  # [bucket]: the derivative of their total with respect to its shift
    rounding: float  # what replacing each surprisal by its cell's mean took away from the raw loss


class Recalibration(ABC):
    """What the regimes share."""

    def __init__(self, seen: Observed, spectrum: Spectrum, count: int, *, flatten: bool) -> None:
        self.spectrum, self.flatten = spectrum, flatten
        self.buckets = Buckets.of(seen, spectrum, count, flatten=flatten)
        self.mass, self.weights = self.buckets.hits.sum(axis=0), self.buckets.hits.sum(axis=1)  # by cell, by block
        self.observed, self.total = self.buckets.observed.sum(axis=0), self.weights.sum()  # by bucket, in all

    @abstractmethod
    def shift(self) -> Array:
        """Each bucket's shift, fitted to all the data."""

    @abstractmethod
    def estimate(self, fit: PlugIn) -> Recalibrated:
        """The loss, with the error that comes from the data."""

    @property
    def log_mean_size(self) -> Array:
        """For a model of whole outcomes, whose spectrum's blocks are estimates of one size."""
        return self.buckets.log_size - math.log(len(self.buckets.shares))

    @property
    def outside_guarantee(self) -> float:
        """The share of the data in an unbounded last bucket."""
        return 0.0 if self.spectrum.bounded else float(self.observed[LAST] / self.total)

    def surprisals(self) -> Array:
        """[cell], under the fit to all the data. Rescaling a conditional model's top bucket stops at q = 1."""
        return np.asarray(np.maximum(self.buckets.base + self.shift()[self.buckets.bucket], 0.0))

    def loss(self, loss: Loss, raw: float) -> Recalibrated:
        """The loss after recalibration. `raw` is the loss before."""
        buckets, surprisal = self.buckets, self.surprisals()
        values = loss.value(surprisal)
        with np.errstate(invalid="ignore"):
            value = float(values @ self.mass / self.total)
        if not math.isfinite(value):
            return Recalibrated(value)
        moving = (surprisal > 0) & (surprisal < np.inf)
        rates = self.mass[moving] * loss.slope(surprisal[moving])
        slopes = np.bincount(buckets.bucket[moving], rates, len(self.observed))
        rounding = 0.0 if self.flatten else raw - float(loss.value(buckets.surprisal) @ self.mass / self.total)
        found = self.estimate(PlugIn(loss, values, value, slopes, rounding if math.isfinite(rounding) else 0.0))
        # docs/methods.md#a-sampled-spectrum
        estimates = len(buckets.shares)
        sampling = (
            float(np.var(buckets.shares @ slopes / self.total, ddof=1) * estimates) if self.spectrum.draws else 0.0
        )
        return replace(found, sampling=sampling, estimates=estimates)

    def uplift(self, loss: Loss) -> float:
        """What the loss gains from scaling up an unbounded last bucket. Its shape is kept, so that may be a cheat."""
        last = self.buckets.bucket == len(self.observed) + LAST
        if self.spectrum.bounded or not last.any():
            return 0.0
        before = self.buckets.surprisal[last]
        after = np.maximum(before + min(self.shift()[LAST], 0.0), 0.0)
        return float((loss.value(before) - loss.value(after)) @ self.mass[last] / self.total)


class KnownTarget(Recalibration):
    """The target is known exactly, so its masses have no error (docs/methods.md#a-known-target)."""

    def shift(self) -> Array:
        """ln(size / true mass)."""
        return np.asarray(self.log_mean_size - log(self.observed / self.total))

    def estimate(self, fit: PlugIn) -> Recalibrated:
        """The plug-in value is the loss."""
        return Recalibrated(fit.value + fit.rounding)


class CrossFitted(Recalibration):
    """Each block of the data is judged by a fit to all the others (docs/methods.md#cross-fitting)."""

    @abstractmethod
    def shifts_without_each_block(self) -> Array:
        """[block, bucket]."""

    @abstractmethod
    def through_sizes(self, slopes: Array) -> Array:
        """[block]: what it adds to the total loss by being part of the shifts' numerators."""

    def influence(self, fit: PlugIn) -> Array:
        """[cell]: what one observation there adds, itself and by raising its bucket's fitted mass."""
        through_mass = fit.slopes / np.where(self.observed > 0, self.observed, 1)
        return np.asarray(fit.values - through_mass[self.buckets.bucket] - fit.value)

    def estimate(self, fit: PlugIn) -> Recalibrated:
        """The held-out loss, with errors from the influence values of the plug-in one."""
        hits = self.buckets.hits
        block, cell = np.nonzero(hits)
        shifts = self.shifts_without_each_block()[block, self.buckets.bucket[cell]]
        held_out = fit.loss.value(np.maximum(self.buckets.base[cell] + shifts, 0.0))
        value = float(held_out @ hits[block, cell] / self.total) + fit.rounding
        return Recalibrated(value, hits @ self.influence(fit) + self.through_sizes(fit.slopes), self.weights)


class Draws(CrossFitted):
    """Draws from one distribution, in documents. Sizes are fixed (docs/methods.md#independent-draws)."""

    def _shift(self, observed: Array, total: Array) -> Array:
        buckets = len(self.observed) - 1  # q = 0 gets no mass
        return np.asarray(self.log_mean_size - np.log((observed + _PRIOR) / (total + _PRIOR * buckets)))

    def shift(self) -> Array:
        """ln(size / estimated mass)."""
        return self._shift(self.observed, self.total)

    def shifts_without_each_block(self) -> Array:
        """The block leaves the counts and their total."""
        return self._shift(self.observed - self.buckets.observed, self.total - self.weights[:, None])

    def through_sizes(self, slopes: Array) -> Array:
        """Every draw adds to the total, which is in every numerator."""
        return np.asarray(self.weights / self.total * slopes.sum())


class IndependentDraws(Draws):
    """Without documents, a model's own variance is taken draw by draw. Differences still go by block."""

    def estimate(self, fit: PlugIn) -> Recalibrated:
        """The same estimate, with the variance of the draws' influence values."""
        found = super().estimate(fit)
        influence = self.influence(fit) + fit.slopes.sum() / self.total
        variance = float(self.mass @ influence**2 / self.total / (self.total - 1))
        return replace(found, of_draws=Mean(found.value, variance, self.total - 1))


class Conditional(CrossFitted):
    """Each position has its own distribution, so sizes are random too (docs/methods.md#a-conditional-model)."""

    def _shift(self, observed: Array, size: Array) -> Array:
        added = np.where(self.buckets.flat, 2 * _PRIOR, _PRIOR)
        return np.asarray(np.log((size + added) / (observed + _PRIOR)))

    def shift(self) -> Array:
        """ln(size over all positions / observations)."""
        return self._shift(self.observed, np.exp(self.buckets.log_size))

    def shifts_without_each_block(self) -> Array:
        """The block leaves both the counts and the sizes."""
        size = np.exp(self.buckets.log_size) * np.maximum(1 - self.buckets.shares, 0.0)
        return self._shift(self.observed - self.buckets.observed, size)

    def through_sizes(self, slopes: Array) -> Array:
        """A block's positions bring their share of each size."""
        return np.asarray(self.buckets.shares @ slopes)


def regime_of(model: ModelSummary, spectrum: Spectrum) -> type[Recalibration]:
    if model.exact:
        return KnownTarget
    if spectrum.conditional:
        return Conditional
    return IndependentDraws if model.sums is None else Draws
