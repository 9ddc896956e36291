"""The evidence that a model's harm is within a margin, or beyond it (docs/methods.md#gates).

Harm is how much worse a model is than the baseline or, without a baseline, its distance from the reference. All that
the tests take from the models' probabilities is the baseline's, so that no change for the worse can help a candidate.
"""

import math
from dataclasses import dataclass

import numpy as np

from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import WEIGHT, Metric
from calibrant._analysis.summary.rare_events import LEAST_RISK, event_cost
from calibrant._analysis.summary.summary import Summary
from calibrant._core.losses import Loss
from calibrant._core.results import Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.monotone import MonotoneTest, Sample


@dataclass(frozen=True)
class Harm:
    """One model's harm under one metric, on all the data or on one slice."""

    estimator: Estimator
    metric: Metric
    model: str
    baseline: str | None
    estimate: Estimate  # as the result gives it

    @property
    def is_exact(self) -> bool:
        """Whether it is known without any sampling error."""
        summary = self.estimator.summary
        return summary.models[self.model].exact or summary.is_known_exactly(self.metric, self.model)

    def is_within(self, margin: float, level: Level) -> bool:
        """Return whether the harm is shown to be at most the margin."""
        if self.is_exact or self.estimate.mean == math.inf:
            return self.estimate.mean <= margin
        return self.test(margin, level, within=True).is_shown()

    def is_beyond(self, margin: float, level: Level) -> bool:
        """Return whether the harm is shown to be over the margin."""
        if self.is_exact or self.estimate.mean == math.inf:
            return self.estimate.mean > margin
        return self.estimate.mean > margin and self.test(margin, level, within=False).is_shown()

    def test(self, margin: float, level: Level, *, within: bool) -> MonotoneTest:
        """Return the test that the harm is within the margin, or else that it is beyond it."""
        summary, pool = self.estimator.summary, self.estimator.pool
        name = self.baseline or self.model
        unseen = self._cost_of_unseen_event(margin, level, within=within)
        if pool is not None:
            # What a document has shown in any slice may come in this one, about as often as it has in all of them.
            whole = self._excess(pool.whole, margin, within=within)
            share = summary.total(name, WEIGHT) / pool.whole.total(name, WEIGHT)
            most = 2 * share * (whole.tail_total() / level.jump_factor(whole.size) + whole.largest)
            unseen = max(unseen, min(whole.largest * pool.relative_size(summary, name), most))
        df = max(summary.effective_sample_size(name) - 1, 1)
        return MonotoneTest(self._excess(summary, margin, within=within), level, df, unseen)

    def _excess(self, summary: Summary, margin: float, *, within: bool) -> Sample:
        """Return how far each document's harm is over its part of the margin or, if not `within`, under it."""
        # A pair's sample is the baseline minus the model, which under a loss is the negative of the harm.
        rises_with_harm = (self.baseline is not None) == self.metric.higher_is_better
        shift = (-margin if rises_with_harm else margin) * self.metric.unit
        if self.baseline is None:
            sample = summary.sample(self.metric, self.model, None, shift)
        else:
            sample = summary.sample(self.metric, self.baseline, self.model, shift)
        return sample if rises_with_harm == within else sample.negate()

    def _cost_of_unseen_event(self, margin: float, level: Level, *, within: bool) -> float:
        """Return what one rare event that the data lacks could add to the evidence against the claim."""
        loss, summary = self.metric.summed_loss, self.estimator.summary
        if loss is None and self.metric.interval != "mean":
            least, most = self.metric.bounds
            return (most - least) * summary.models[self.model].tallies.unit_weight
        if loss is None or self.baseline is None or not (likely := summary.models[self.baseline].tallies.likely):
            return 0.0
        baseline = summary.models[self.baseline]
        observations = summary.total(self.baseline, WEIGHT)
        risk = baseline.tallies.risk / likely
        burst = baseline.burst_size(self.estimator.burst_share(self.baseline))
        margin *= self.metric.unit * summary.total(self.baseline, self.metric.denominator) / observations
        if within:
            cost = _largest_hidden_harm(loss, risk, margin)
        else:
            resolution = level.jump_factor(observations) * burst / observations
            cost = _largest_hidden_gain(loss, risk, margin, resolution)
        return max(likely / observations * burst * cost, 0.0)


def _cost(loss: Loss, risk: float) -> float:
    return float(event_cost(loss, np.array(risk)))


def _largest_hidden_harm(loss: Loss, risk: float, margin: float) -> float:
    """Return the most that a candidate just at the margin can lose on an event that comes with this risk.

    On the other rows it can gain no more than all the loss that the baseline has there.
    """
    gain = float(loss.value_at_logprob(math.log1p(-risk)) - loss.value_at_logprob(0.0))
    return min((margin + gain) / risk, _cost(loss, LEAST_RISK))


def _largest_hidden_gain(loss: Loss, risk: float, margin: float, resolution: float) -> float:
    """Return the most that a candidate can gain on such an event, if without any it is only just shown to be worse.

    Its loss on the other rows is then about its own risk. `resolution` is the rate of events that may go unseen.
    """
    highest_risk = min(risk + margin + resolution * _cost(loss, risk), 0.5)
    return _cost(loss, risk) - _cost(loss, highest_risk)
