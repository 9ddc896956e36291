"""The calibrated loss, with one type for each regime (docs/methods.md#calibrated-loss).

Recalibration gives an outcome of bucket j the surprisal base + shift_j, where the shift is the log of the bucket's size
over its observed mass. A flattened bucket's outcomes become equally likely: the base is 0, and the size is their
number. A rescaled bucket's keep their ratios: the base is the old surprisal, and the size is their expected mass.

The regimes differ in what is random, and so in how they estimate the shift and its error. A block is a group of whole
documents, or of rows if there are none.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from calibrant._analysis.calibration.buckets import TAIL_BUCKET, Buckets
from calibrant._analysis.summary.observed import ObservedMass
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array, log
from calibrant._core.losses import Loss
from calibrant._core.spectrum import Spectrum
from calibrant._stats.intervals import Mean, clustered_mean

# By chance, a variance is over this many times its estimate from 127 blocks only once in 500 times.
MAX_CHANCE_RATIO = 1.5
_PSEUDOCOUNT = 0.5  # observations added to each bucket, so that one that a fit found empty still has some mass


@dataclass(frozen=True, eq=False)
class RecalibratedLoss:
    """A loss after recalibration, with each block's influence on it, so that the difference of two is paired."""

    value: float
    residuals: Array | None = None  # [block], or None for a target known exactly
    weights: Array | None = None  # [block]
    raw_residuals: Array | None = None  # [block]: those of the loss before recalibration
    variance_ratio: float = 1.0  # of an observation's influence after recalibration to that before, and at least 1
    spectrum_variance: float = 0.0  # what a sampled spectrum adds to the variance
    spectrum_batches: int = 2  # the independent batches of samples behind that
    mean_over_draws: Mean | None = None  # for independent draws, the estimate with its variance taken draw by draw

    def __sub__(self, other: RecalibratedLoss) -> RecalibratedLoss:
        return RecalibratedLoss(
            value=self.value - other.value,
            residuals=_subtract(self.residuals, other.residuals),
            weights=self.weights,
            raw_residuals=_subtract(self.raw_residuals, other.raw_residuals),
            variance_ratio=max(self.variance_ratio, other.variance_ratio),
            spectrum_variance=self.spectrum_variance + other.spectrum_variance,
            spectrum_batches=max(self.spectrum_batches, other.spectrum_batches),
        )

    @property
    def mean(self) -> Mean:
        """The value, with the variance that comes from the data and from the spectrum."""
        if self.mean_over_draws is not None:
            mean = self.mean_over_draws
        elif self.residuals is not None and self.weights is not None:
            mean = clustered_mean(self.value, self.residuals, self.weights)
        else:
            mean = Mean(self.value)
        return mean.add_variance(self.spectrum_variance, self.spectrum_batches - 1)

    def variance_hidden_by_order(self, raw_variance: float) -> float:
        """Return the variance that the blocks miss, given that of the raw loss taken row by row.

        Rows without documents are dealt into blocks in turn. If they came sorted, as by class, every block gets the
        same mix of them, and the raw loss then varies too little between blocks.
        """
        if self.raw_residuals is None or self.weights is None or self.mean_over_draws is not None:
            return 0.0
        between_blocks = clustered_mean(0.0, self.raw_residuals, self.weights).variance
        is_sorted = raw_variance > MAX_CHANCE_RATIO * between_blocks
        return self.variance_ratio * (raw_variance - between_blocks) if is_sorted else 0.0


def _subtract(first: Array | None, second: Array | None) -> Array | None:
    return None if first is None or second is None else first - second


@dataclass(frozen=True, eq=False)
class PlugIn:
    """The plug-in estimate: the loss under the shifts that are fitted to all the data."""

    loss: Loss
    cell_losses: Array  # [cell]
    value: float  # their mean over the data
    slopes: Array  # [bucket]: the derivative of their total with respect to the bucket's shift
    binning_error: float  # what replacing each surprisal by its cell's mean took away from the raw loss


class Recalibration(ABC):
    """One model's recalibration on the data. Each regime is a subclass."""

    def __init__(self, observed: ObservedMass, spectrum: Spectrum, buckets: int, *, flatten: bool) -> None:
        self.spectrum = spectrum
        self.flatten = flatten
        self.buckets = Buckets.of(observed, spectrum, buckets, flatten=flatten)
        # The observed weight, by cell, by block, by bucket and in all.
        self.cell_totals = self.buckets.cell_counts.sum(axis=0)
        self.block_totals = self.buckets.cell_counts.sum(axis=1)
        self.bucket_totals = self.buckets.counts.sum(axis=0)
        self.total = self.block_totals.sum()

    @abstractmethod
    def shifts(self) -> Array:
        """Return each bucket's shift, fitted to all the data."""

    @abstractmethod
    def estimate(self, plug_in: PlugIn) -> RecalibratedLoss:
        """Return the loss, with the error that comes from the data."""

    @property
    def log_mean_size(self) -> Array:
        """The log of each bucket's mean size over the spectrum's blocks, for a model that is not conditional."""
        return self.buckets.log_size - math.log(len(self.buckets.size_shares))

    @property
    def unbounded_share(self) -> float:
        """The share of the data in a last bucket of unboundedly many outcomes, which cannot be flattened."""
        return 0.0 if self.spectrum.bounded else float(self.bucket_totals[TAIL_BUCKET] / self.total)

    def surprisals(self) -> Array:
        """Return each cell's recalibrated surprisal. Rescaling a conditional model's top bucket stops at q = 1."""
        return np.asarray(np.maximum(self.buckets.base_surprisal + self.shifts()[self.buckets.cell_bucket], 0.0))

    def loss(self, loss: Loss, raw: float) -> RecalibratedLoss:
        """Return the loss after recalibration. `raw` is its value before."""
        buckets = self.buckets
        surprisal = self.surprisals()
        cell_losses = loss.value(surprisal)
        with np.errstate(invalid="ignore"):
            value = float(cell_losses @ self.cell_totals / self.total)
        if not math.isfinite(value):
            return RecalibratedLoss(value)
        unclipped = (surprisal > 0) & (surprisal < np.inf)
        cell_slopes = self.cell_totals[unclipped] * loss.slope(surprisal[unclipped])
        slopes = np.bincount(buckets.cell_bucket[unclipped], cell_slopes, len(self.bucket_totals))
        binning_error = 0.0
        if not self.flatten:
            binning_error = raw - float(loss.value(buckets.cell_surprisal) @ self.cell_totals / self.total)
        plug_in = PlugIn(loss, cell_losses, value, slopes, binning_error if math.isfinite(binning_error) else 0.0)

        batches = len(buckets.size_shares)
        spectrum_variance = 0.0
        if self.spectrum.draws:  # docs/methods.md#a-sampled-spectrum
            spectrum_variance = float(np.var(buckets.size_shares @ slopes / self.total, ddof=1) * batches)
        return replace(self.estimate(plug_in), spectrum_variance=spectrum_variance, spectrum_batches=batches)

    def tail_gain(self, loss: Loss) -> float:
        """Return how much the loss falls when an unbounded last bucket is scaled up, or 0 if it is not.

        That bucket is not flattened, so it keeps any overconfidence. Comparisons add this gain back to the leader's
        loss.
        """
        in_tail = self.buckets.cell_bucket == len(self.bucket_totals) + TAIL_BUCKET
        if self.spectrum.bounded or not in_tail.any():
            return 0.0
        before = self.buckets.cell_surprisal[in_tail]
        after = np.maximum(before + min(self.shifts()[TAIL_BUCKET], 0.0), 0.0)
        return float((loss.value(before) - loss.value(after)) @ self.cell_totals[in_tail] / self.total)


class KnownTarget(Recalibration):
    """The target is known exactly, so its masses have no error (docs/methods.md#a-known-target)."""

    def shifts(self) -> Array:
        """Return ln(size / true mass)."""
        return np.asarray(self.log_mean_size - log(self.bucket_totals / self.total))

    def estimate(self, plug_in: PlugIn) -> RecalibratedLoss:
        """Return the plug-in value, which is exact."""
        return RecalibratedLoss(plug_in.value + plug_in.binning_error)


class CrossFitted(Recalibration):
    """Each block of the data is judged by a fit to all the others (docs/methods.md#cross-fitting)."""

    @abstractmethod
    def leave_one_out_shifts(self) -> Array:
        """Return the shifts that are fitted without each block, by [block, bucket]."""

    @abstractmethod
    def size_influence(self, slopes: Array) -> Array:
        """Return what each block adds to the total loss by being part of the shifts' numerators."""

    def cell_influence(self, plug_in: PlugIn) -> Array:
        """Return the influence of one observation in each cell, by its own loss and by its bucket's fitted mass."""
        through_mass = plug_in.slopes / np.where(self.bucket_totals > 0, self.bucket_totals, 1)
        return np.asarray(plug_in.cell_losses - through_mass[self.buckets.cell_bucket] - plug_in.value)

    def estimate(self, plug_in: PlugIn) -> RecalibratedLoss:
        """Return the held-out loss, with errors from the influence values of the plug-in estimate."""
        counts = self.buckets.cell_counts
        block, cell = np.nonzero(counts)
        shifts = self.leave_one_out_shifts()[block, self.buckets.cell_bucket[cell]]
        held_out = plug_in.loss.value(np.maximum(self.buckets.base_surprisal[cell] + shifts, 0.0))
        value = float(held_out @ counts[block, cell] / self.total) + plug_in.binning_error
        residuals = counts @ self.cell_influence(plug_in) + self.size_influence(plug_in.slopes)
        with np.errstate(all="ignore"):
            raw, recalibrated = (
                values - values @ self.cell_totals / self.total
                for values in (plug_in.loss.value(self.buckets.cell_surprisal), self.cell_influence(plug_in))
            )
            ratio = float(np.fmax(recalibrated**2 @ self.cell_totals / (raw**2 @ self.cell_totals), 1))
            return RecalibratedLoss(
                value, residuals, self.block_totals, counts @ raw, ratio if ratio < math.inf else 1.0
            )


class ClusteredDraws(CrossFitted):
    """The data is drawn from one distribution, in documents, so sizes are fixed (docs/methods.md#independent-draws)."""

    def _fit_shifts(self, counts: Array, total: Array) -> Array:
        """Return each bucket's ln(size / share of the total), with a pseudocount added to each count."""
        buckets = len(self.bucket_totals) - 1  # q = 0 gets no mass
        return np.asarray(self.log_mean_size - np.log((counts + _PSEUDOCOUNT) / (total + _PSEUDOCOUNT * buckets)))

    def shifts(self) -> Array:
        """Return ln(size / estimated mass)."""
        return self._fit_shifts(self.bucket_totals, self.total)

    def leave_one_out_shifts(self) -> Array:
        """Return the shifts with each block taken out of the counts and their total."""
        return self._fit_shifts(self.bucket_totals - self.buckets.counts, self.total - self.block_totals[:, None])

    def size_influence(self, slopes: Array) -> Array:
        """Return each block's influence through the total count, which is in every numerator."""
        return np.asarray(self.block_totals / self.total * slopes.sum())


class IndependentDraws(ClusteredDraws):
    """Without documents, a model's own variance is taken draw by draw. Differences still go by block."""

    def estimate(self, plug_in: PlugIn) -> RecalibratedLoss:
        """Return the held-out loss, with the variance of the draws' influence values."""
        by_block = super().estimate(plug_in)
        influence = self.cell_influence(plug_in) + plug_in.slopes.sum() / self.total
        variance = float(self.cell_totals @ influence**2 / self.total / (self.total - 1))
        return replace(by_block, mean_over_draws=Mean(by_block.value, variance, self.total - 1))


class ConditionalDraws(CrossFitted):
    """Each position has its own distribution, so sizes are random too (docs/methods.md#a-conditional-model)."""

    def _fit_shifts(self, counts: Array, size: Array) -> Array:
        """Return each bucket's ln(size / count), with pseudocounts added to both.

        With no size and no count, they give a flattened bucket q = 1/2, and leave a rescaled one as it is.
        """
        added_size = np.where(self.buckets.is_flattened, 2 * _PSEUDOCOUNT, _PSEUDOCOUNT)
        return np.asarray(np.log((size + added_size) / (counts + _PSEUDOCOUNT)))

    def shifts(self) -> Array:
        """Return ln(size over all positions / observations)."""
        return self._fit_shifts(self.bucket_totals, np.exp(self.buckets.log_size))

    def leave_one_out_shifts(self) -> Array:
        """Return the shifts with each block taken out of both the counts and the sizes."""
        size = np.exp(self.buckets.log_size) * np.maximum(1 - self.buckets.size_shares, 0.0)
        return self._fit_shifts(self.bucket_totals - self.buckets.counts, size)

    def size_influence(self, slopes: Array) -> Array:
        """Return each block's influence through its positions' share of each size."""
        return np.asarray(self.buckets.size_shares @ slopes)


def select_regime(model: ModelSummary, spectrum: Spectrum) -> type[Recalibration]:
    """Return the kind of recalibration that suits how the model's data was drawn."""
    if model.exact:
        return KnownTarget
    if spectrum.conditional:
        return ConditionalDraws
    return ClusteredDraws if model.has_documents else IndependentDraws
