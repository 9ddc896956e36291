"""Fitting under the calibration constraint: the n-gram only sorts strings into buckets, whose masses the data sets.

Let c(s) be the calibrated surprisal of the strings that the n-gram gives surprisal s, and r the calibrated model.
Let p be the data's distribution, and g the loss as a function of surprisal.
Raising one string's s changes the mean of g(c) at the rate (p - r) (g' - g'')(c) c'(s). So each n-gram is moved by how
much more often it occurs in the data than in r, both counted with that weight. Samples stand in for r.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from calibrant._analysis.calibration.buckets import equal_mass_cuts
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.evaluate import analyse
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.arrays import Array, Column, Seed, log
from calibrant._core.columns import Columns
from calibrant._core.losses import Loss
from calibrant._core.scores import Scores
from calibrant._core.spectrum import Spectrum
from calibrant._models.fitting import FitReport
from calibrant._models.ngram.chain import Chain

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_BUCKETS = 64
_SPAN = 3  # c' is taken over this many buckets on each side
_LEARNING_RATE = 0.15
_SYMBOLS_PER_STEP = 150_000


class _Trainable(Protocol):
    """What this fit needs of an `NGram`, whose module imports this one."""

    @property
    def chain(self) -> Chain: ...

    @property
    def mean_length(self) -> float: ...

    def count_matrix(self, texts: list[str]) -> csr_array: ...

    def log_prob(self, outcomes: Column) -> Array: ...

    def sample(self, n: int, rng: Seed) -> list[str]: ...

    def spectrum(self) -> Spectrum: ...


M = TypeVar("M", bound=_Trainable)


def fit_recalibrated(
    model_from_counts: Callable[[Array], M],
    count_matrix: csr_array,
    labels: Array,
    weights: Array,
    *,
    loss: Loss,
    steps: int,
) -> tuple[M, FitReport]:
    """Lower the recalibrated loss by gradient steps from the plain fit, which is returned if they do not help.

    The parameters are the counts of the longest n-grams. `count_matrix` has those of each training string.
    """
    rng = np.random.default_rng(0)
    shares = weights / weights.sum()
    counts = weights @ count_matrix
    plain = model = model_from_counts(counts)
    context = model.chain.trie.context_of_gram[-1]
    context_totals = np.bincount(context, counts)
    draws = max(int(_SYMBOLS_PER_STEP / (model.mean_length + 1)), 1000)
    scale = None  # a moving average of each n-gram's weighted count, by which its gradient is divided
    for step in range(steps):
        samples = model.sample(draws, rng)
        data_surprisal = -(count_matrix @ log(model.chain.gram_probabilities()))
        data_weights, sample_weights = _gradient_weights(data_surprisal, shares, -model.log_prob(samples), loss)
        observed = data_weights @ count_matrix
        expected = sample_weights @ model.count_matrix(samples)
        scale = (observed + expected) / 2 if scale is None else 0.9 * scale + 0.05 * (observed + expected)
        change = np.clip((observed - expected) / np.where(scale > 0, scale, 1), -3, 3)
        counts = counts * np.exp(_LEARNING_RATE * (1 - step / steps) * change)
        # Each context keeps its total, and with it the strength of its smoothing.
        counts = counts * (context_totals / np.bincount(context, counts))[context]
        model = model_from_counts(counts)
    before = _calibrated_loss(plain, labels, shares, loss)
    after = _calibrated_loss(model, labels, shares, loss)
    if after < before:
        return model, FitReport(f"recalibrated {loss.name}", (before, after), converged=True)
    warnings.warn(f"no step lowered the recalibrated {loss.name} loss, so this is the plain fit", stacklevel=3)
    return plain, FitReport(f"recalibrated {loss.name}", (before,), converged=False)


def _gradient_weights(data: Array, shares: Array, samples: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the weight in the gradient of each string of the data and of each sample, given their surprisals."""
    values, index = np.unique(data, return_inverse=True)
    cuts = equal_mass_cuts(np.bincount(index, shares), _BUCKETS)
    edges = (values[cuts] + values[cuts + 1]) / 2
    data_bucket = np.searchsorted(edges, data)
    sample_bucket = np.searchsorted(edges, samples)
    mass = np.bincount(data_bucket, shares)
    # Half a sample is added to each bucket, so that an empty one has a finite ratio.
    ratio = mass * len(samples) / (np.bincount(sample_bucket, minlength=len(mass)) + 0.5)  # observed over expected
    centre = np.bincount(data_bucket, shares * data) / mass
    low = np.maximum(np.arange(len(mass)) - _SPAN, 0)
    high = np.minimum(np.arange(len(mass)) + _SPAN, len(mass) - 1)
    # As c = s - ln(ratio), c' is 1 less the slope of ln(ratio). It is kept positive.
    c_slope = np.maximum(1 - np.log(ratio[high] / ratio[low]) / np.maximum(centre[high] - centre[low], 1e-9), 0.05)

    def weight(surprisal: Array, bucket: Array) -> Array:
        """Return (g' - g'')(c) c'(s) at each surprisal s, with g'' by central differences."""
        c = np.maximum(surprisal - np.log(ratio)[bucket], 0.1)
        curvature = (loss.slope(c + 1e-3) - loss.slope(c - 1e-3)) / 2e-3
        return np.asarray((loss.slope(c) - curvature) * c_slope[bucket])

    return shares * weight(data, data_bucket), ratio[sample_bucket] * weight(samples, sample_bucket) / len(samples)


def _calibrated_loss(model: _Trainable, labels: Array, shares: Array, loss: Loss) -> float:
    """Return the calibrated loss that `evaluate` would give, with the training data as the target."""
    criteria = Criteria.of(loss)
    scores = Scores.of(Columns(logprob=model.log_prob(labels), probs=shares), model.spectrum())
    evaluation = analyse(Estimator.of(summarise_all({"": scores}, criteria), criteria))
    calibrated = evaluation.models[""].losses[loss.name].calibrated
    return calibrated.mean if calibrated else np.inf
