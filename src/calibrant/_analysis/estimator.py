"""Intervals for any metric of a summary, and its losses after recalibration."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self, TypeAlias

import numpy as np

from calibrant._analysis.calibration.regimes import RecalibratedLoss, Recalibration, select_regime
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.limits import widen_to_limits
from calibrant._analysis.metrics import BYTES, STANDARD_METRICS, WEIGHT, Metric, Quantity
from calibrant._analysis.summary.completing import complete
from calibrant._analysis.summary.pairing import Match, check_same_reference, match_models
from calibrant._analysis.summary.repeats import cluster_related_documents
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import EvaluationOptions
from calibrant._core.columns import FILE_COLUMN
from calibrant._core.results import Estimate
from calibrant._core.scores import NUMBERED_ROWS
from calibrant._stats.intervals import Level, Mean
from calibrant._stats.proportions import clopper_pearson, design_effect
from calibrant._stats.skew import Skew

DRAWS_PER_BUCKET = 20
_USUAL_UNSEEN_EVENTS = 3.84  # z² at 95%, which is the number of jumps that an interval allows for
_MAX_BLUR = 0.25  # the nats that flattening too few buckets may add to the log loss


_Key: TypeAlias = tuple[Quantity, Quantity, str, str | None]  # a metric's numerator and denominator, and the models


@dataclass
class SlicePool:
    """All the slices of one field. A slice that happens to lack rare events learns their size from the others."""

    whole: Summary
    slices: list[Estimator] = field(default_factory=list)
    _skews: dict[_Key, Skew] = field(default_factory=dict, init=False)

    def skew(self, metric: Metric, a: str, b: str | None) -> Skew:
        """Return the sum of the slices' own skews, which leaves out the differences between their means."""
        key = (metric.numerator, metric.denominator, a, b)
        if key not in self._skews:
            skews = (part.skew(metric, a, b) for part in self.slices if part.can_estimate(a, b))
            self._skews[key] = Skew.add_up(skews)
        return self._skews[key]

    def jumps(self, part: Summary, metric: Metric, a: str, b: str | None) -> tuple[float, float]:
        """Return the jumps, down and up, that a slice takes from all of them.

        If rare events are about as common in each slice, then all that it lacks of them is limited by what the whole
        has: their number, which is the squares over a jump squared, and a few more.
        """
        skew = self.skew(metric, a, b)
        share = part.total(a, WEIGHT) / self.whole.total(a, WEIGHT)
        squares = skew.squares + skew.expected_squares
        relative_size = self.relative_size(part, a)
        down, up = (
            min(jump * relative_size, share * (squares / jump / _USUAL_UNSEEN_EVENTS + 2 * jump)) if jump else 0.0
            for jump in skew.jumps()
        )
        return down, up

    def relative_size(self, part: Summary, name: str) -> float:
        """Return the mean size of a slice's documents over that in all the data, and at most 1."""
        in_slice, in_whole = (
            summary.total(name, WEIGHT) / max(summary.models[name].documents, 1) for summary in (part, self.whole)
        )
        return min(in_slice / in_whole, 1.0)


@dataclass
class Estimator:
    """Estimates from one summary. Each model's recalibrations are fitted once, for all pairs and losses."""

    summary: Summary
    criteria: Criteria
    buckets: int  # as used, which on little data is fewer than the criteria ask for
    level: Level  # of a difference, corrected for the number of pairs
    matches: dict[tuple[str, str], Match]  # how each pair of models can be compared
    pool: SlicePool | None = None  # all the slices of the field, if `summary` is that of one of them
    _skews: dict[_Key, Skew] = field(default_factory=dict, init=False)
    _means: dict[_Key, Mean] = field(default_factory=dict, init=False)
    _fits: dict[tuple[str, int, bool], Recalibration] = field(default_factory=dict, init=False)
    _losses: dict[tuple[str, int, bool, str], RecalibratedLoss] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, summary: Summary, criteria: Criteria) -> Self:
        """Return an estimator for all of the data. Models that are not over the same data are refused."""
        criteria = criteria.with_default_metrics(model.origin for model in summary.models.values())
        for name, model in summary.models.items():
            if not model.tallies.observations:
                raise CalibrantError(f"{quote(name)} has no observations; check its weights")
            _require_metrics(summary, name, criteria)
        summary = replace(
            summary, models={name: _drop_invalid_spectrum(model) for name, model in summary.models.items()}
        )
        matches = {}
        for (a, first), (b, second) in combinations(summary.models.items(), 2):
            matches[a, b] = match_models(a, first, b, second)
            check_same_reference(a, first.reference, b, second.reference)
        summary = complete(summary, criteria.metrics)
        draws = [round(model.tallies.weight) for model in summary.models.values() if not model.exact]
        buckets = min([criteria.evaluation_options.buckets, *(max(count // DRAWS_PER_BUCKET, 2) for count in draws)])
        summary = cluster_related_documents(summary, in_random_order=criteria.anytime)
        return cls(summary, criteria, buckets, criteria.level.bonferroni(len(matches)), matches)

    @property
    def of_slice(self) -> bool:
        """Whether the summary is of one slice of the data."""
        return self.pool is not None

    @property
    def whole_summary(self) -> Summary:
        """The summary of all the data."""
        return self.summary if self.pool is None else self.pool.whole

    def can_estimate(self, a: str, b: str | None) -> bool:
        """Return whether model a has rows here and, if b is given, whether the two can be paired on them."""
        if b is not None and (self.matches.get((a, b)) or self.matches[b, a]) is Match.NOTHING:
            return False
        return a in self.summary.models and self.summary.total(a, WEIGHT) > 0

    def burst_share(self, name: str) -> float:
        """Return the share of rare events that are taken to fill a whole document, going by all the data."""
        return self.whole_summary.models[name].burst_share

    def skew(self, metric: Metric, a: str, b: str | None = None) -> Skew:
        """Return the skew, seen and expected, of a metric's total for model a or, paired, for a minus b."""
        key = (metric.numerator, metric.denominator, a, b)
        if key not in self._skews:
            share_in_bursts = max(self.burst_share(name) for name in (a, b) if name is not None)
            self._skews[key] = self.summary.skew(metric, a, b, share_in_bursts)
        return self._skews[key]

    def mean(self, metric: Metric, a: str, b: str | None = None) -> Mean:
        """Return a metric with its variance and its jumps, for model a or, paired, for a minus b."""
        key = (metric.numerator, metric.denominator, a, b)
        if key not in self._means:
            self._means[key] = self._estimate_mean(metric, a, b)
        return self._means[key]

    def _estimate_mean(self, metric: Metric, a: str, b: str | None) -> Mean:
        summary = self.summary
        mean = summary.mean(metric, a, b)
        is_exact = summary.is_known_exactly(metric, a) or summary.models[a].exact
        if is_exact or metric.interval == "none" or not math.isfinite(mean.value):
            return mean
        denominator = summary.total(a, metric.denominator) * metric.unit
        mean = mean.allow_jumps(self.skew(metric, a, b).jumps(), denominator)
        # A row can go to either bound, whether or not any was seen to. In a pair, a loss has a closer allowance, which
        # is too close if a rare event may fall on a heavy row.
        tallies = summary.models[a].tallies
        if metric.interval != "mean" and (b is None or metric.summed_loss is None or tallies.is_weighted):
            least, most = metric.bounds
            down, up = (mean.value - least, most - mean.value) if b is None else (most - least, most - least)
            mean = mean.allow_jumps((down * tallies.unit_weight, up * tallies.unit_weight), denominator)
        if self.pool is not None:
            mean = mean.allow_jumps(self.pool.jumps(summary, metric, a, b), denominator)
        return mean

    def interval(self, level: Level, metric: Metric, a: str, b: str | None = None) -> Estimate:
        """Return a metric with its interval, for model a or, paired, for a minus b."""
        model = self.summary.models[a]
        mean = self.mean(metric, a, b)
        is_exact = model.exact or self.summary.is_known_exactly(metric, a)
        if metric.interval == "proportion" and b is None and not is_exact:
            estimate = _proportion_interval(model, metric, mean.value, level)
        else:
            estimate = level.interval(mean, metric.bounds_of(difference=b is not None))
        return estimate if b is not None else widen_to_limits(estimate, self.summary, a, metric)

    def calibrated_interval(
        self, level: Level, recalibrated: RecalibratedLoss, metric: Metric, a: str, b: str | None = None
    ) -> Estimate:
        """Return the interval of model a's recalibrated loss or, if that is a difference, of a's minus b's.

        Rare events are taken to be as large as before recalibration, which may have reversed their direction in a pair.
        """
        mean = recalibrated.mean
        if not self.summary.models[a].has_documents or NUMBERED_ROWS in self.summary.models[a].layout:
            raw = self.summary.mean(metric, a, b)
            mean = mean.add_variance(recalibrated.variance_hidden_by_order(raw.variance), raw.df)
        if recalibrated.residuals is not None and recalibrated.weights is not None:
            expected = self.skew(metric, a) if b is None else self.skew(metric, a, b).symmetrise()
            skew = expected.expected_part().merge(Skew.of_residuals(recalibrated.residuals, recalibrated.weights))
            mean = mean.allow_jumps(skew.jumps(), float(recalibrated.weights.sum()))
        return self.summary.models[a].level_for_blocks(level).interval(mean, metric.bounds_of(difference=b is not None))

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
        shortfall = 1 - model.tallies.weight / self.required_observations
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


def _drop_invalid_spectrum(model: ModelSummary) -> ModelSummary:
    """Return a summary without what the audit needs, if its outcomes are no draws from a distribution that is known."""
    if not (model.origin.joined_sentences or model.origin.has_arbitrary_scale or model.tallies.limited):
        return model
    return replace(model, observed=None, class_hits=None, totals=replace(model.totals, spectrum=None))


def _require_metrics(summary: Summary, name: str, criteria: Criteria) -> None:
    """Refuse a metric that a model's scores do not allow, and a loss that has the name of a metric in the result."""
    for metric in criteria.metrics:
        if not summary.has(metric, name):
            advice = "leave it out"
            if metric.needs_reference:
                advice = "score them against a --reference, or leave it out"
            elif metric.needs_ranks:
                advice = (
                    f"that takes every outcome's probability, so score logits or a language model with --metric "
                    f"{metric.name} (in Python, metrics=), or leave it out"
                )
            elif metric.name.startswith(FILE_COLUMN):
                advice = "give a table of scores or predictions that has that column, or leave it out"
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
    share = float(np.clip(share, 0, 1))
    if model.sums is not None:
        ones, sizes = (model.sums[each] / model.tallies.unit_weight for each in (metric.numerator, metric.denominator))
        total = float(sizes.sum())
        counts = np.column_stack((ones, sizes - ones))
        effect = design_effect(counts, np.outer(sizes, (1, 1)), np.full(2, total), level, block_sizes=sizes).min()
    if math.isnan(effect):
        return Estimate(share)
    low, high = clopper_pearson(np.array(share * total / effect), total / effect, level.alpha / 2)
    return Estimate(share, float(low), float(high))
