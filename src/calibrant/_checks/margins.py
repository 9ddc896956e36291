"""What a gate's margin comes to in a metric's own units (docs/gates.md#margins)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BYTES, LOG_LOSS, WEIGHT
from calibrant._analysis.tasks import is_classifier, predicts_tokens
from calibrant._base.options import Margin
from calibrant._core.results import Estimate


class Allowance(NamedTuple):
    """A margin in a metric's units, and how to show a change beside it."""

    # A margin that depends on the baseline's data has an interval. A pass takes its lower end, and a failure its upper.
    amount: Estimate
    measure: str  # what a change is a change in
    format_number: Callable[[float], str]

    def describe(self, change: Estimate, *, with_interval: bool = True) -> str:
        """Return a clause such as "the change in perplexity is +0.4% (+0.1% to +0.7%)"."""
        text = f"the change in {self.measure} is {self.format_number(change.mean)}"
        low, high = self.format_number(change.low), self.format_number(change.high)
        return f"{text} ({low} to {high})" if with_interval and low != high else text


def allow_absolute(amount: float, measure: str) -> Allowance:
    """Return the allowance for a margin that is a plain number."""
    return Allowance(Estimate(amount, amount, amount), measure, "{:+.4g}".format)


def allow_of_perplexity(margin: Margin) -> Allowance:
    """Return the allowance for a percentage of the perplexity of one observation."""
    nats = math.log1p(margin.value)
    return Allowance(Estimate(nats, nats, nats), "perplexity", _format_growth)


def allow_relative(margin: Margin, estimator: Estimator, baseline: str) -> Allowance:
    """Return the nats that a percentage comes to: of perplexity per token or word, or of the baseline's loss."""
    whole = estimator.whole_summary.models[baseline]
    nats = math.log1p(margin.value)
    if whole.origin.words:  # Each observation is a sentence. Its mean length in words is as unsure as that in bytes.
        words = whole.origin.words / (whole.tallies.target_mass or whole.tallies.observations)
        length = estimator.level.interval(estimator.summary.ratio(BYTES, WEIGHT, baseline))
        amount = _scale(length, nats * words / (length.mean or 1))
        return Allowance(amount, "perplexity per word", lambda change: _format_growth(change / words))
    loss = estimator.interval(estimator.level, LOG_LOSS, baseline)
    # Where it is not known what the model is, the stricter of the two readings is taken.
    if is_classifier(whole) or (not predicts_tokens(whole) and margin.value * loss.mean < nats):
        return Allowance(_scale(loss, margin.value), "log loss", lambda change: _format_share(change, loss.mean))
    return allow_of_perplexity(margin)


def _scale(estimate: Estimate, factor: float) -> Estimate:
    return Estimate(estimate.mean * factor, max(estimate.low, 0.0) * factor, estimate.high * factor)


def _format_growth(nats: float) -> str:
    """Return a change in log loss as a percentage change in perplexity."""
    with np.errstate(over="ignore"):
        return _format_percent(float(np.expm1(nats)))


def _format_share(change: float, whole: float) -> str:
    return _format_percent(max(change / whole, -1)) if whole else f"{change:+.4g}"


def _format_percent(share: float) -> str:
    return f"{share:+,.0%}" if 1 <= abs(share) < 1e4 else f"{100 * share:+.3g}%"
