"""Intervals for any metric of a summary, and its losses after recalibration."""

import math
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

import numpy as np

from calibrant._analysis.calibration.regimes import RecalibratedLoss, Recalibration, select_regime
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import BYTES, STANDARD_METRICS, WEIGHT, Metric
from calibrant._analysis.summary.pairing import Match, check_same_reference, match_models
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import EvaluationOptions
from calibrant._core.results import Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.proportions import clopper_pearson, design_effect

DRAWS_PER_BUCKET = 20
_MAX_BLUR = 0.25  # the nats that flattening too few buckets may add to the log loss


@dataclass
class Estimator:
    """Estimates from one summary. Each model's recalibrations are fitted once, for all pairs and losses."""

    summary: Summary
    criteria: Criteria
    buckets: int  # as used, which on little data is fewer than the criteria ask for
    level: Level  # of a difference, corrected for the number of pairs
    matches: dict[tuple[str, str], Match]  # how each pair of models can be compared
    whole: Summary | None = None  # the summary of all the data, if `summary` is that of one slice
    _fits: dict[tuple[str, int, bool], Recalibration] = field(default_factory=dict, init=False)
    _losses: dict[tuple[str, int, bool, str], RecalibratedLoss] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, summary: Summary, criteria: Criteria) -> Self:
        """Return an estimator for all of the data. Models that are not over the same data are refused."""
        for name, model in summary.models.items():
            if not model.tallies.observations:
                raise CalibrantError(f"{quote(name)} has no observations; check its weights")
            _require_metrics(summary, name, criteria)
        matches = {}
        for (a, first), (b, second) in combinations(summary.models.items(), 2):
            matches[a, b] = match_models(a, first, b, second)
            check_same_reference(a, first.reference, b, second.reference)
        draws = [model.tallies.observations for model in summary.models.values() if not model.exact]
        buckets = min([criteria.evaluation_options.buckets, *(max(count // DRAWS_PER_BUCKET, 2) for count in draws)])
        return cls(summary, criteria, buckets, criteria.level.bonferroni(len(matches)), matches)

    @property
    def of_slice(self) -> bool:
        """Whether the summary is of one slice of the data."""
        return self.whole is not None

    def interval(self, level: Level, metric: Metric, a: str, b: str | None = None) -> Estimate:
        """Return a metric with its interval, for model a or, paired, for a minus b."""
        summary = self.summary
        mean = summary.mean(metric, a, b)
        if summary.is_known_exactly(metric, a):
            return level.interval(mean)
        if metric.interval == "proportion" and b is None and not summary.models[a].exact:
            return _proportion_interval(summary.models[a], metric, mean.value, level)

        least, most = metric.bounds if b is None else (-math.inf, math.inf)
        # Slices share one error rate, so their limits lie far out in the tails, where any skewness matters.
        if metric.denominator == WEIGHT and (metric.interval == "skewed" or self.of_slice):
            estimate = level.skewed_interval(mean, summary.skew(metric.numerator, a, b), least)
        else:
            estimate = level.interval(mean)
        is_plain_mean = metric.interval == "t" and metric.denominator == WEIGHT and b is None
        if self.whole is not None and is_plain_mean and estimate.low < estimate.high:
            # A slice that misses the long tail looks symmetric, so it also takes the skewness that the whole has.
            skew = self.whole.skew(metric.numerator, a) * math.sqrt(
                self.whole.effective_sample_size(a) / summary.effective_sample_size(a)
            )
            other = level.skewed_interval(mean, float(np.clip(skew, -1, 1)))
            estimate = Estimate(estimate.mean, min(estimate.low, other.low), max(estimate.high, other.high))
        return replace(estimate, low=max(estimate.low, least), high=min(estimate.high, most))

    def fit(self, name: str, buckets: int, *, flatten: bool = True) -> Recalibration | None:
        """Return a model's recalibration, or None if it has no spectrum or at most one document's worth of data.

        With `flatten` a bucket's outcomes are made equally likely. Without, they are rescaled, and keep their ratios.
        """
        model, key = self.summary.models[name], (name, buckets, flatten)
        if model.observed is None or model.spectrum is None or self.summary.effective_sample_size(name) <= 1:
            return None
        if key not in self._fits:
            regime = select_regime(model, model.spectrum)
            self._fits[key] = regime(model.observed, model.spectrum, buckets, flatten=flatten)
        return self._fits[key]

    @property
    def required_observations(self) -> int:
        """The observations that it takes to fill the buckets asked for, or the default number if that is more."""
        return DRAWS_PER_BUCKET * max(self.criteria.evaluation_options.buckets, EvaluationOptions.buckets)

    def has_too_few_buckets(self, name: str) -> bool:
        """Return whether the data fills too few buckets for a calibrated loss (docs/methods.md#too-little-data).

        The blur is the log loss that comes of making each bucket's outcomes equally likely, instead of keeping their
        ratios. It is weighted by the share of `required_observations` that is lacking.
        """
        model = self.summary.models[name]
        shortfall = 1 - model.tallies.observations / self.required_observations
        if model.exact or shortfall <= 0:
            return False
        flattened, rescaled = self.fit(name, self.buckets), self.fit(name, self.buckets, flatten=False)
        if flattened is None or rescaled is None or flattened.buckets.has_unsampled_bucket:
            return False
        possible = np.isfinite(flattened.buckets.cell_surprisal)
        blur = flattened.surprisals()[possible] - rescaled.surprisals()[possible]
        return bool(shortfall * (blur @ flattened.cell_totals[possible]) / flattened.total > _MAX_BLUR)

    def recalibrated(self, name: str, metric: Metric, buckets: int, *, flatten: bool = True) -> RecalibratedLoss | None:
        """Return a model's loss after the recalibration that `fit` gives.

        It is None for a metric that is not a local loss, and where the fit is missing, has too few buckets, or has a
        bucket that the model's samples miss.
        """
        fit, key = self.fit(name, buckets, flatten=flatten), (name, buckets, flatten, metric.name)
        if (
            fit is None
            or fit.buckets.has_unsampled_bucket
            or metric.loss is None
            or metric.loss.power_sum_term
            or self.has_too_few_buckets(name)
        ):
            return None
        if key not in self._losses:
            self._losses[key] = fit.loss(metric.loss, self.summary.mean(metric, name).value)
        return self._losses[key]


def _require_metrics(summary: Summary, name: str, criteria: Criteria) -> None:
    """Refuse a metric that a model's scores do not allow, and a loss that has the name of a metric in the result."""
    for metric in criteria.metrics:
        if not summary.has(metric, name):
            advice = "leave it out"
            if metric.needs_reference:
                advice = "score them against a --reference, or leave it out"
            elif metric.denominator == BYTES:
                advice = "give each outcome's length in bytes as `nbytes`, or leave it out"
            raise CalibrantError(f"the scores of {quote(name)} have no {metric.label}; {advice}")
    in_result = [metric for metric in (*STANDARD_METRICS, *criteria.metrics) if summary.has(metric, name)]
    for loss in criteria.losses:
        if any(metric.name == loss.name and metric.loss is None for metric in in_result):
            raise CalibrantError(
                f"the loss {quote(loss.name)} has the name of a metric in this result; rename the loss"
            )


def _proportion_interval(model: ModelSummary, metric: Metric, share: float, level: Level) -> Estimate:
    """Return Clopper-Pearson limits on the share of rows whose value is 1, at the effective sample size.

    Unlike a t interval, they have a width even where every row is 1.
    """
    total = float(model.tallies.observations - model.tallies.censored)
    effect = 1.0
    if model.sums is not None:
        ones, sizes = model.sums[metric.numerator], model.sums[WEIGHT]
        counts = np.column_stack((ones, sizes - ones))
        effect = design_effect(counts, np.outer(sizes, (1, 1)), np.full(2, total), level).min()
    if math.isnan(effect):
        return Estimate(share)
    low, high = clopper_pearson(np.array(share * total / effect), total / effect, level.alpha / 2)
    return Estimate(share, float(low), float(high))
