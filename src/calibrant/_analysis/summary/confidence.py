"""The top probability against the accuracy, in equal bins, for the expected calibration error (docs/methods.md#ece)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._base.merging import Mergeable
from calibrant._core.columns import CONFIDENCE, Columns

_BINS = 15
# These are TorchMetrics' edges, to the last bit of float32, as rounded probabilities such as 0.4 lie on them. As there,
# a probability of 1 has a bin of its own.
_STEP = float(np.float32(1 / _BINS))
_EDGES = np.array([k * _STEP if 2 * k < _BINS else 1 - (_BINS - k) * _STEP for k in range(_BINS + 1)], np.float32)


@dataclass(frozen=True, eq=False)
class ConfidenceBins(Mergeable):
    """Weighted sums over the rows. A gap is whether a row's likeliest outcome came, less its probability."""

    gaps: Array  # for each bin, as the next three are
    weights: Array
    squared_weights: Array
    variances: Array  # of `gaps`, if the model were calibrated and the rows independent
    gap_moments: Array  # over all the bins: the sums of the squared weight times the gap, and times its square

    @classmethod
    def of(cls, columns: Columns, gaps: Array) -> ConfidenceBins:
        confidence = columns.statistics[CONFIDENCE]
        bins = np.searchsorted(_EDGES, confidence.astype(np.float32), side="right") - 1
        weights = np.ones(len(gaps)) if columns.weights is None else columns.weights
        squares = weights if columns.counts is not None else weights * weights
        layers = (weights * gaps, weights, squares, squares * confidence * (1 - confidence))
        gap_sums, weight_sums, square_sums, variances = (np.bincount(bins, layer, len(_EDGES)) for layer in layers)
        moments = np.array([np.einsum("i,i", squares, gaps), np.einsum("i,i,i", squares, gaps, gaps)])
        return cls(gap_sums, weight_sums, square_sums, variances, moments)

    @property
    def error(self) -> float:
        """The expected calibration error, or NaN if the rows have no weight."""
        with np.errstate(invalid="ignore"):
            return float(np.abs(self.gaps).sum() / self.weights.sum())

    def variance_if_independent(self) -> float:
        """Return the variance of the mean gap that the rows show, taken as independent."""
        total = self.weights.sum()
        mean = self.gaps.sum() / total
        return float((self.gap_moments @ (-2 * mean, 1) + mean * mean * self.squared_weights.sum()) / total / total)

    def error_if_calibrated(self, design_effect: float) -> float:
        """Return the mean error of a calibrated model, from de Moivre's mean absolute deviation of a binomial count."""
        used = self.variances > 0
        trials = np.maximum(self.weights[used] ** 2 / self.squared_weights[used] / design_effect, 1)
        variance = self.variances[used] / self.squared_weights[used]
        p = 2 * variance / (1 + np.sqrt(np.maximum(1 - 4 * variance, 0)))  # the root of p (1 - p) that is under 1/2
        m = np.floor(trials * p) + 1
        log_term = m * np.log(p) + (trials - m + 1) * np.log1p(-p) - special.betaln(m, trials - m + 1)
        return float(self.weights[used] @ (2 * np.exp(log_term) / trials) / self.weights.sum())
