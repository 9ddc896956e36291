"""The models in order, and which of them could be the best (docs/methods.md#ranking)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from calibrant._analysis.compare.comparisons import Judge
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.pairing import Match
from calibrant._analysis.summary.terms import NATS, WEIGHT
from calibrant._core.formula import Formula
from calibrant._core.losses import resolve
from calibrant._core.reasons import Reason
from calibrant._core.results import BITS_PER_BYTE, KL, UNDEFINED, Estimate, ModelResult, Rank

_LEVEL = Estimate(0.0, 0.0, 0.0)


class Place(NamedTuple):
    """A rank whose `reason` is yet to be worded."""

    rank: Rank
    withheld: Reason | None


def ranking(
    judge: Judge, criteria: Criteria, models: Mapping[str, ModelResult], matches: Mapping[tuple[str, str], Match]
) -> list[Place]:
    """Each is set against the leader, one-sided at alpha / (K - 1). Two models keep the level of their verdict."""
    loss = next((loss for loss in criteria.losses if _can_rank(judge, loss, models)), None) or resolve("log")[0]
    measure, values = _values(judge, criteria, loss, models, set(matches.values()))
    best, *others = sorted(models, key=lambda name: (_is_flattered(judge, name), _or_infinity(values[name].mean)))
    judge = replace(judge, level=criteria.level.shared(max(len(others), 2) / 2))
    places = [Place(Rank(best, measure, values[best], _LEVEL, True, _LEVEL, None), None)]
    for name in others:
        match = matches.get((name, best)) or matches[best, name]
        paired_by = Match.TEXT if measure == BITS_PER_BYTE and match is Match.OUTCOMES else match
        found = judge.verdicts(name, best, paired_by, [loss])
        verdict = next((item for item in found if item.loss == measure), found[0])
        behind, change = verdict.difference or UNDEFINED, judge.perplexity_change(name, best, match)
        rank = Rank(name, measure, values[name], behind, verdict.winner != best, change, None)
        places.append(Place(rank, verdict.withheld))
    return places


def _can_rank(judge: Judge, loss: Formula, models: Mapping[str, ModelResult]) -> bool:
    """An order by a raw improper loss would put the most overconfident model first."""
    if loss.proper:
        return True
    unstable = loss.unbounded_below and any(model.top_logprob > -1 for model in judge.summary.models.values())
    recalibrated = all(model.losses[loss.name].calibrated for model in models.values())
    return recalibrated and not unstable and loss.calibrated_proper()


def _values(
    judge: Judge, criteria: Criteria, loss: Formula, models: Mapping[str, ModelResult], matches: set[Match]
) -> tuple[str, dict[str, Estimate]]:
    divergences = {name: model.reference.kl for name, model in models.items() if model.reference}
    if len(divergences) == len(models):
        return KL, divergences
    by_byte = {name: model.bits_per_byte for name, model in models.items() if model.bits_per_byte}
    if matches - {Match.OUTCOMES} and len(by_byte) == len(models):
        return BITS_PER_BYTE, by_byte
    if loss not in criteria.losses:
        return loss.name, {name: judge.interval(criteria.level, NATS, WEIGHT, name) for name in models}
    results = {name: model.losses[loss.name] for name, model in models.items()}
    return loss.name, {name: own.raw if loss.proper else own.calibrated or own.raw for name, own in results.items()}


def _is_flattered(judge: Judge, name: str) -> bool:
    """Whether its losses are known to be too low, so that it cannot lead."""
    model, least = judge.summary.models[name], min(own.origin.lost_bytes for own in judge.summary.models.values())
    return bool(model.tallies.censored or model.origin.generated or model.origin.lost_bytes > least)


def _or_infinity(value: float) -> float:
    return math.inf if math.isnan(value) else value
