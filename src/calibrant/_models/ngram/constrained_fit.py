"""Fitting under the calibration constraint: the n-gram only sorts strings into buckets, whose masses the data sets.

Let c(s) be the calibrated surprisal of the strings that the n-gram gives surprisal s, and r the calibrated model.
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
_RATE = 0.15
_SYMBOLS_PER_STEP = 150_000


class _Trainable(Protocol):
    """What this fit needs of an `NGram`, whose module imports this one."""

    @property
    def chain(self) -> Chain: ...

    @property
    def mean_length(self) -> float: ...

    def uses(self, texts: list[str]) -> csr_array: ...

    def log_prob(self, outcomes: Column) -> Array: ...

    def sample(self, n: int, rng: Seed) -> list[str]: ...

    def spectrum(self) -> Spectrum: ...


M = TypeVar("M", bound=_Trainable)


def fit_recalibrated(
    model_of: Callable[[Array], M], uses: csr_array, labels: Array, weights: Array, loss: Loss, steps: int
) -> tuple[M, FitReport]:
    """Descend from the plain fit. `model_of` takes the longest n-grams' counts; `uses` counts them in each string."""
    rng, counts, shares = np.random.default_rng(0), weights @ uses, weights / weights.sum()
    plain = model = model_of(counts)
    context = model.chain.trie.owners[-1]
    totals, draws = np.bincount(context, counts), max(int(_SYMBOLS_PER_STEP / (model.mean_length + 1)), 1000)
    usual = None
    for step in range(steps):
        samples = model.sample(draws, rng)
        of_data, of_samples = _pulls(-(uses @ log(model.chain.of_longest())), shares, -model.log_prob(samples), loss)
        up, down = of_data @ uses, of_samples @ model.uses(samples)
        usual = (up + down) / 2 if usual is None else 0.9 * usual + 0.05 * (up + down)
        change = np.clip((up - down) / np.where(usual > 0, usual, 1), -3, 3)
        counts = counts * np.exp(_RATE * (1 - step / steps) * change)
        # Each context keeps its total, and with it the strength of its smoothing.
        model = model_of(counts := counts * (totals / np.bincount(context, counts))[context])
    before, after = (_calibrated_loss(item, labels, shares, loss) for item in (plain, model))
    if after < before:
        return model, FitReport(f"recalibrated {loss.name}", (before, after), converged=True)
    warnings.warn(f"no step lowered the recalibrated {loss.name} loss, so this is the plain fit", stacklevel=3)
    return plain, FitReport(f"recalibrated {loss.name}", (before,), converged=False)


def _pulls(data: Array, shares: Array, samples: Array, loss: Loss) -> tuple[Array, Array]:
    """The weight of each string of the data and of each sample, from their surprisals."""
    values, index = np.unique(data, return_inverse=True)
    cuts = equal_mass_cuts(np.bincount(index, shares), _BUCKETS)
    edges = (values[cuts] + values[cuts + 1]) / 2
    own, drawn = np.searchsorted(edges, data), np.searchsorted(edges, samples)
    mass = np.bincount(own, shares)
    ratio = mass * len(samples) / (np.bincount(drawn, minlength=len(mass)) + 0.5)
    centre, place = np.bincount(own, shares * data) / mass, np.arange(len(mass))
    low, high = np.maximum(place - _SPAN, 0), np.minimum(place + _SPAN, len(mass) - 1)
    rise = np.maximum(1 - np.log(ratio[high] / ratio[low]) / np.maximum(centre[high] - centre[low], 1e-9), 0.05)

    def weight(surprisal: Array, bucket: Array) -> Array:
        c = np.maximum(surprisal - np.log(ratio)[bucket], 0.1)
        bend = (loss.slope(c + 1e-3) - loss.slope(c - 1e-3)) / 2e-3
        return np.asarray((loss.slope(c) - bend) * rise[bucket])

    return shares * weight(data, own), ratio[drawn] * weight(samples, drawn) / len(samples)


def _calibrated_loss(model: _Trainable, labels: Array, shares: Array, loss: Loss) -> float:
    """What `evaluate` gives, with the training data as the target."""
    criteria = Criteria.of(loss)
    scores = Scores.of(Columns(logprob=model.log_prob(labels), probs=shares), model.spectrum())
    found = (
        analyse(Estimator.of(summarise_all({"": scores}, criteria), criteria)).models[""].losses[loss.name].calibrated
    )
    return found.mean if found else np.inf
