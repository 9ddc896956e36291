"""Which of two models is better under a loss or a metric (docs/methods.md#verdict)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant._analysis.compare.influence import documents_to_overturn, find_most_different
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.limits import is_limited
from calibrant._analysis.metrics import BITS_PER_BYTE, BYTES, KL, LOG_LOSS, Metric
from calibrant._analysis.summary.pairing import Match
from calibrant._base.migrations import predates_fingerprint
from calibrant._core.losses import Loss
from calibrant._core.reasons import Reason, is_enough_for_winner
from calibrant._core.results import Comparison, Estimate
from calibrant._stats.intervals import TIE_TOLERANCE, required_sample_size

# These withhold a winner, but leave a difference that means what it should.
_ONLY_UNSETTLED = (Reason.FEW_UNITS, Reason.NOT_ROBUST, Reason.WORSE_RAW)
_FIT_TOLERANCE = 1e-4  # Under --recalibrate, a difference below this share of a figure may come from the maps' fit.


def has_valid_difference(comparison: Comparison) -> bool:
    """Return whether a comparison's difference can be gated or planned from, even if it gives no winner."""
    return comparison.difference is not None and comparison.withheld in (None, *_ONLY_UNSETTLED)


def metrics_to_compare(estimator: Estimator, a: str, b: str, match: Match) -> list[Metric]:
    """Return what two models are compared by: KL if they have a reference, bits per byte if their tokens differ, and
    then the losses and the metrics that were asked for.
    """
    automatic = []
    if match is not Match.NOTHING and estimator.summary.has(KL, a) and estimator.summary.has(KL, b):
        automatic.append(KL)
    if match is Match.TEXT:
        automatic.append(BITS_PER_BYTE)
    # A slice has no figure for a metric that is known without any data.
    asked = [
        metric
        for metric in estimator.criteria.metrics
        if match is Match.NOTHING or (estimator.summary.has(metric, a) and estimator.summary.has(metric, b))
    ]
    return list(dict.fromkeys((*automatic, *estimator.criteria.losses, *asked)))


def compare_pair(estimator: Estimator, a: str, b: str, match: Match) -> list[Comparison]:
    """Return every comparison of two models. Outside a slice, each names the documents that it rests on."""
    change = perplexity_change(estimator, a, b, match)
    comparisons = []
    for metric in metrics_to_compare(estimator, a, b, match):
        comparison = replace(compare(estimator, a, b, match, metric), perplexity_change=change)
        comparisons.append(comparison if estimator.of_slice else _add_influence(estimator, comparison, metric))
    return comparisons


def compare(estimator: Estimator, a: str, b: str, match: Match, metric: Metric) -> Comparison:
    """Return the difference and the winner under one metric.

    An improper loss can be lowered by overconfidence, so it is judged after recalibration. All else is judged raw.
    """
    incomparable = Comparison(a, b, metric.name, "raw", None, None)
    if match is Match.NOTHING:
        return _withhold(incomparable, Reason.DIFFERENT_TEXT)
    if metric.denominator == BYTES:
        for name in (a, b):
            if estimator.summary.models[name].origin.lost_bytes:
                return _withhold(incomparable, Reason.LOSES_TEXT, name)
    elif match is Match.TEXT and not metric.needs_reference:
        return _withhold(incomparable, Reason.DIFFERENT_TOKENS)
    raw = _compare_raw(estimator, a, b, metric)
    if metric.loss is None or metric.loss.proper or raw.withheld:
        return raw
    return _compare_recalibrated(estimator, raw, metric, metric.loss)


def perplexity_change(estimator: Estimator, a: str, b: str, match: Match) -> Estimate | None:
    """Return the perplexity of a over that of b, minus 1, if the two have the same outcomes."""
    nats = _compare_raw(estimator, a, b, LOG_LOSS).raw_difference if match is Match.OUTCOMES else None
    if nats is None:
        return None
    with np.errstate(over="ignore"):
        return Estimate(*np.expm1([nats.mean, nats.low, nats.high]).tolist())


def _withhold(comparison: Comparison, reason: Reason, model: str = "") -> Comparison:
    """Return the comparison without a winner, for a reason that may be about one of the models."""
    return replace(comparison, winner=None, withheld=reason, reason=reason.explain(model, comparison.loss))


def _favoured(harm: Estimate, a: str, b: str, scale: float, tolerance: float = TIE_TOLERANCE) -> str | None:
    """Return the model that is clearly better, if either is, given an interval on how much worse a is than b.

    `scale` is the size of the values compared. A difference that is tiny beside it counts as rounding error.
    """
    tie = tolerance * abs(scale) if math.isfinite(scale) else 0.0
    if harm.high < -tie:
        return a
    return b if harm.low > tie else None


def _compare_raw(estimator: Estimator, a: str, b: str, metric: Metric) -> Comparison:
    """Compare two models by the paired difference in a metric, and name no winner where that would mislead."""
    summary = estimator.summary
    first, second = summary.models[a], summary.models[b]
    uses_data = not summary.is_known_exactly(metric, a)
    if uses_data and (is_limited(summary, a, metric) or is_limited(summary, b, metric)):
        return _withhold(Comparison(a, b, metric.name, "raw", None, None), Reason.CENSORED)

    for name in (a, b):
        if metric is KL and summary.models[name].may_have_infinite_kl and math.isfinite(summary.mean(KL, name).value):
            return _withhold(Comparison(a, b, metric.name, "raw", None, None), Reason.MAY_BE_INFINITE, name)

    difference = estimator.interval(estimator.level, metric, a, b)
    value = summary.mean(metric, a).value
    tolerance = _FIT_TOLERANCE if estimator.criteria.evaluation_options.recalibrate else TIE_TOLERANCE
    winner = _favoured(metric.harm(difference), a, b, value if uses_data else 1.0, tolerance)
    comparison = Comparison(a, b, metric.name, "raw", difference, difference, winner)
    for name in (a, b):
        if metric.basis == "probabilities" and summary.models[name].origin.has_arbitrary_scale:
            return _withhold(Comparison(a, b, metric.name, "raw", None, None), Reason.NO_SCALE, name)
    if metric.interval == "none" or not metric.has_direction:
        return _withhold(comparison, Reason.BIASED if metric.has_direction else Reason.NO_DIRECTION)
    if math.isnan(difference.mean):
        return _withhold(comparison, Reason.UNDEFINED if math.isfinite(metric.bounds[1]) else Reason.BOTH_INFINITE)
    if not uses_data:
        return comparison
    if first.origin.generated or second.origin.generated:
        return _withhold(comparison, Reason.OWN_OUTPUT, a if first.origin.generated else b)
    if first.origin.lost_bytes != second.origin.lost_bytes:  # as where the tokens are cut alike, but one lowercases
        return _withhold(comparison, Reason.LOSES_TEXT, a if first.origin.lost_bytes > second.origin.lost_bytes else b)
    for name in (a, b):
        # Too much mass flatters a model. Too little only hurts it, but a figure that is no loss wins nothing.
        excess_mass = summary.models[name].origin.excess_mass
        if excess_mass > 0 or (excess_mass and name == winner):
            return _withhold(comparison, Reason.NOT_NORMALISED, name)
    if _differ_in_old_start_token(first.origin.settings, second.origin.settings):
        return _withhold(Comparison(a, b, metric.name, "raw", None, None), Reason.OLD_START_TOKEN)
    if first.origin.spells_end_token != second.origin.spells_end_token:
        handicapped = a if first.origin.spells_end_token else b
        if winner != handicapped:
            return _withhold(comparison, Reason.SPELLS_END_TOKEN, handicapped)
    if not is_enough_for_winner(summary.effective_sample_size(a)):
        return _withhold(comparison, Reason.FEW_UNITS)
    return comparison


def _differ_in_old_start_token(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether texts had different start tokens, of which only one was chosen by an earlier release's rule."""
    if any("start_token" not in settings or "chat_template" in settings for settings in (first, second)):
        return False
    return first["start_token"] != second["start_token"] and predates_fingerprint(first) != predates_fingerprint(second)


def _compare_recalibrated(estimator: Estimator, raw: Comparison, metric: Metric, loss: Loss) -> Comparison:
    """Compare two models by their calibrated losses, or return the raw comparison with the reason why not."""
    a, b, models = raw.a, raw.b, estimator.summary.models
    if estimator.of_slice:
        return _withhold(raw, Reason.SLICE_NOT_RECALIBRATED)
    for name in (a, b):
        if models[name].observed is None:
            return _withhold(raw, Reason.NO_SPECTRUM, name)
    if not loss.calibrated_proper():
        return _withhold(raw, Reason.IMPROPER)
    for name in (a, b):
        if estimator.has_too_few_buckets(name):
            return _withhold(raw, Reason.COARSE_BUCKETS, name)
    first = estimator.recalibrated(a, metric, estimator.buckets)
    second = estimator.recalibrated(b, metric, estimator.buckets)
    if first is None or second is None:
        return _withhold(raw, Reason.UNSAMPLED_BUCKET)

    difference = estimator.calibrated_interval(estimator.level, first - second, metric, a, b)
    comparison = replace(raw, basis="calibrated", difference=difference, winner=None)
    if loss.unbounded_below and max(models[a].top_logprob, models[b].top_logprob) > -1:  # q exceeds 1/e
        return _withhold(comparison, Reason.UNSTABLE)
    better = _favoured(difference, a, b, first.value)
    if better is None:
        return comparison
    other = b if better == a else a
    if not _wins_under_every_recalibration(estimator, better, other, metric, loss):
        return _withhold(comparison, Reason.NOT_ROBUST, better)
    comparison = replace(comparison, winner=better, better_after_recalibration=better)
    return _withhold(comparison, Reason.WORSE_RAW, better) if raw.winner == other else comparison


def _wins_under_every_recalibration(estimator: Estimator, name: str, rival: str, metric: Metric, loss: Loss) -> bool:
    """Return whether a model wins with half and with twice the buckets too, and whether or not its rival is flattened.

    Flattening makes a bucket's outcomes equally likely, which costs the truth more than it costs a coarse rival. So the
    rival must also be beaten when it is only rescaled, which keeps their ratios.
    """
    for buckets in (estimator.buckets, max(estimator.buckets // 2, 1), 2 * estimator.buckets):
        model_loss, fit = estimator.recalibrated(name, metric, buckets), estimator.fit(name, buckets)
        if model_loss is None or fit is None:
            return False
        model_loss = replace(model_loss, value=model_loss.value + fit.tail_gain(loss))
        for flatten in (True, False):
            rival_loss = estimator.recalibrated(rival, metric, buckets, flatten=flatten)
            if rival_loss is None:
                return False
            difference = estimator.calibrated_interval(estimator.level, model_loss - rival_loss, metric, name, rival)
            if _favoured(difference, name, rival, model_loss.value) != name:
                return False
    return True


def _add_influence(estimator: Estimator, comparison: Comparison, metric: Metric) -> Comparison:
    """Add the documents that differ most, how few would reverse the difference, and how many would establish it."""
    summary, a, b = estimator.summary, comparison.a, comparison.b
    difference, raw = comparison.difference, comparison.raw_difference
    if difference is None or raw is None or metric.interval == "none" or summary.is_known_exactly(metric, a):
        return comparison
    comparison = replace(comparison, documents_to_overturn=documents_to_overturn(summary, a, b, metric))
    if math.isfinite(raw.mean):
        comparison = replace(comparison, most_different=find_most_different(summary, a, b, metric))
    # No sample size follows from an interval of no width, or from a difference that is next to nothing beside it.
    is_tie = abs(difference.mean) <= TIE_TOLERANCE * abs(summary.mean(metric, a).value)
    if (
        has_valid_difference(comparison)
        and not is_tie
        and 0 < difference.high - difference.low < 1e9 * abs(difference.mean)
    ):
        needed = required_sample_size(difference, summary.models[a].documents, abs(difference.mean), estimator.level)
        comparison = replace(comparison, documents_to_separate=needed)
    return comparison
