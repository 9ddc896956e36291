"""Figures of which a part is not known, and which therefore have limits and no mean (docs/methods.md#bounds)."""

import math

from calibrant._analysis.metrics import (
    BRIER,
    BYTES,
    ECE,
    KL,
    OUTSIDE_CHOICES,
    SLACK,
    UNLISTED,
    UNRANKED,
    WEIGHT,
    Metric,
)
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._core.results import UNDEFINED, Estimate

_BRIER_SLOPE = 4  # Moving a share of the probability changes the Brier score by at most this many times that share.
_NEGLIGIBLE_FOR_ECE = 1e-3  # the mean probability of choices that are not listed


def is_limited(summary: Summary, name: str, metric: Metric) -> bool:
    """Return whether censored rows leave a model's value of this metric unknown."""
    model = summary.models[name]
    if model.tallies.censored or not model.tallies.limited:
        return bool(model.tallies.censored)
    if metric in (ECE, OUTSIDE_CHOICES):
        return summary.ratio(UNLISTED, WEIGHT, name).value > (_NEGLIGIBLE_FOR_ECE if metric is ECE else 0)
    return metric.basis == "probabilities" or (metric.basis == "order" and summary.total(name, UNRANKED) > 0)


def widen_to_limits(estimate: Estimate, summary: Summary, name: str, metric: Metric) -> Estimate:
    """Return a model's estimate as it is or, if a part of the figure is not known, as its limits."""
    model = summary.models[name]
    least, most = metric.bounds
    is_too_low = model.origin.lost_bytes if metric.denominator == BYTES else metric is KL and model.may_have_infinite_kl
    if (not is_too_low and not is_limited(summary, name, metric)) or estimate.mean == math.inf:
        return estimate
    if metric is ECE:
        return UNDEFINED
    low, high = (least, most) if math.isnan(estimate.low) else (estimate.low, estimate.high)
    if model.tallies.limited:
        down, up = _measure_unlisted(summary, name, metric)
        return Estimate(math.nan, max(low - down, least), min(high + up, most))
    return _allow_for_missing_scores(model, metric, low, high)


def _allow_for_missing_scores(model: ModelSummary, metric: Metric, low: float, high: float) -> Estimate:
    """Return the limits over all the rows, from those over the rows that have a score."""
    least, most = metric.bounds
    unknown = model.tallies.censored / model.tallies.observations
    if not unknown:
        return Estimate(math.nan, low, most)
    if metric.denominator == BYTES or unknown == 1:  # The censored tokens' share of the bytes is not known.
        return Estimate(math.nan, least, most)
    return Estimate(math.nan, (1 - unknown) * low + unknown * least, (1 - unknown) * high + unknown * most)


def _measure_unlisted(summary: Summary, name: str, metric: Metric) -> tuple[float, float]:
    """Return how much lower, and how much higher, a metric would be if every choice had been listed."""
    unlisted, unranked = (summary.ratio(quantity, WEIGHT, name).value for quantity in (UNLISTED, UNRANKED))
    loss = metric.loss
    if metric is OUTSIDE_CHOICES:
        return unlisted, 0.0
    if metric.basis == "order":
        return unranked, unranked
    if metric is BRIER or (loss and loss.power_sum_term and loss.power_sum_term.exponent == 2):
        return _BRIER_SLOPE * unlisted, _BRIER_SLOPE * unlisted
    if loss is None or loss.power_sum_term or loss.bounds == (-math.inf, math.inf):
        return math.inf, math.inf
    # Each row has the highest probability that it can have, and so the least loss.
    return 0.0, summary.ratio(SLACK, WEIGHT, name).value if loss.is_log else math.inf
