"""The models in order, and which of them could be the best (docs/methods.md#ranking)."""

import copy
import math
from collections.abc import Mapping, Sequence

from calibrant._analysis.compare.comparisons import compare, perplexity_change
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.limits import is_limited
from calibrant._analysis.metrics import BITS_PER_BYTE, BYTES, KL, LOG_LOSS, Metric
from calibrant._analysis.summary.pairing import Match
from calibrant._analysis.summary.summary import Summary
from calibrant._base.errors import CalibrantError
from calibrant._core.reasons import Reason
from calibrant._core.results import UNDEFINED, Comparison, Estimate, ModelResult, Rank, Slice

_ZERO = Estimate(0.0, 0.0, 0.0)
_CLEAR_GAIN = 0.01  # nats, or 1% of perplexity


def rank_models(
    estimator: Estimator, models: Mapping[str, ModelResult], comparisons: Sequence[Comparison], slices: Sequence[Slice]
) -> tuple[Rank, ...]:
    """Return the models from the best down.

    Each is tested against the leader, one-sided at alpha / (K - 1). Two models keep the level of their comparison. The
    leader was chosen by the data, so the intervals of the gaps are those that hold for all pairs.
    """
    is_tuned = estimator.criteria.gates.max_kl is None and any(
        _beats_reference(model) for part in (models, *(part.models for part in slices)) for model in part.values()
    )
    metric = _ranking_metric(estimator, models, are_copies=not is_tuned)
    values = {name: _ranked_value(estimator, metric, name, model) for name, model in models.items()}

    def sort_key(name: str) -> tuple[bool, float]:
        harm = metric.harm(values[name])
        badness = harm.low if math.isnan(harm.mean) else harm.mean
        return _is_flattered(estimator.summary, name, metric), math.inf if math.isnan(badness) else badness

    best, *others = sorted(models, key=sort_key)
    one_sided = copy.copy(estimator)
    # Levels are two-sided, so halving the number of tests puts alpha / (K - 1) on the one side that counts.
    one_sided.level = estimator.criteria.level.bonferroni(max(len(others), 2) / 2)
    ranks = [Rank(best, metric.name, values[best], _ZERO, could_be_best=True, perplexity_change=_ZERO, reason=None)]
    # The tests of all pairs are stricter, so a loss in one of those would be one in a one-sided test too.
    beaten = {
        pair.a if pair.winner == pair.b else pair.b for pair in comparisons if pair.winner and pair.loss == metric.name
    }
    for name in others:
        match = estimator.matches.get((name, best)) or estimator.matches[best, name]
        comparison = compare(one_sided, name, best, match, metric)
        gap = compare(estimator, name, best, match, metric).difference
        rank = Rank(
            name=name,
            loss=metric.name,
            value=values[name],
            behind_best=metric.harm(gap or UNDEFINED),
            could_be_best=comparison.winner != best and name not in beaten,
            perplexity_change=perplexity_change(estimator, name, best, match),
            reason=comparison.reason,
        )
        ranks.append(rank)
    return tuple(ranks)


def _beats_reference(model: ModelResult) -> bool:
    """Return whether a model predicts the data so much better than its reference that it is no copy of that."""
    if model.reference is None or model.reference.loss_change is None:
        return False
    return model.reference.loss_verdict == "better" and model.reference.loss_change.high < -_CLEAR_GAIN


def _ranking_metric(estimator: Estimator, models: Mapping[str, ModelResult], *, are_copies: bool) -> Metric:
    """Return the user's choice, or else KL for copies, or bits per byte if tokens differ, or the first sound loss.

    Where no loss can have a winner, as of censored or unscaled scores, it is the first metric of ranks that can.
    """
    summary, chosen = estimator.summary, estimator.criteria.rank_by
    tokens_differ = any(match is not Match.OUTCOMES for match in estimator.matches.values())
    needs_bytes = tokens_differ and all(summary.has(BITS_PER_BYTE, name) for name in models)
    unscaled = [name for name, model in summary.models.items() if model.origin.has_arbitrary_scale]
    for metric in estimator.criteria.metrics:
        if unscaled and metric.basis == "probabilities":
            raise CalibrantError(f"there is no {metric.label}, as {Reason.NO_SCALE.explain(unscaled[0])}")
    if chosen is not None:
        if unscaled and chosen.basis == "probabilities":
            raise CalibrantError(f"no ranking by {chosen.label} holds, as {Reason.NO_SCALE.explain(unscaled[0])}")
        if needs_bytes and chosen.denominator != BYTES:
            raise CalibrantError(
                f"these models cannot be ranked by {chosen.label}, as they cut the text into different tokens; "
                f"give --rank-by {BITS_PER_BYTE.name}, or leave it out"
            )
        if not _can_rank_by(summary, chosen, models):
            raise CalibrantError(
                f"these models cannot be ranked by {chosen.label}, which rewards overconfidence and cannot be judged "
                "after recalibration here; leave out --rank-by"
            )
        return chosen
    if are_copies and all(summary.has(KL, name) for name in models):
        return KL
    if needs_bytes:
        return BITS_PER_BYTE
    if unscaled or any(is_limited(summary, name, LOG_LOSS) for name in models):
        for metric in estimator.criteria.metrics:
            if metric.basis in ("order", "top") and not any(is_limited(summary, name, metric) for name in models):
                return metric
    return next((loss for loss in estimator.criteria.losses if _can_rank_by(summary, loss, models)), LOG_LOSS)


def _can_rank_by(summary: Summary, metric: Metric, models: Mapping[str, ModelResult]) -> bool:
    """Return whether an order by this metric is sound. One by a raw improper loss would reward overconfidence."""
    loss = metric.loss
    if loss is None or loss.proper:
        return True
    # Such a loss is unstable where q exceeds 1/e.
    unstable = loss.unbounded_below and any(model.top_logprob > -1 for model in summary.models.values())
    recalibrated = all(model.losses[loss.name].calibrated for model in models.values())
    return recalibrated and not unstable and loss.calibrated_proper()


def _ranked_value(estimator: Estimator, metric: Metric, name: str, model: ModelResult) -> Estimate:
    """Return the calibrated value of an improper loss if the model has one, and otherwise the raw value."""
    if metric.loss is not None and not metric.loss.proper and (calibrated := model.losses[metric.name].calibrated):
        return calibrated
    return estimator.interval(estimator.criteria.level, metric, name)


def _is_flattered(summary: Summary, name: str, metric: Metric) -> bool:
    """Return whether a model's figure may be better than the truth, so that it cannot lead."""
    model = summary.models[name]
    least_lost = min(other.origin.lost_bytes for other in summary.models.values())
    is_flattered = model.origin.generated or model.origin.excess_mass > 0 or model.origin.lost_bytes > least_lost
    return bool(is_limited(summary, name, metric) or is_flattered)
