"""From a summary to figures and verdicts."""

from dataclasses import dataclass, replace
from itertools import combinations

from calibrant._analysis.calibration.classes import audit_classes, class_cautions
from calibrant._analysis.cautions import cautions, of_pairs
from calibrant._analysis.compare.comparisons import DRAWS_PER_BUCKET, Judge, Verdict
from calibrant._analysis.compare.ranking import Place, ranking
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.figures import figures_of
from calibrant._analysis.slices import Slices, conclude_slices
from calibrant._analysis.summary.pairing import Match, check_reference, match_of
from calibrant._analysis.summary.summary import Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.results import ModelResult
from calibrant._stats.intervals import Level


@dataclass(frozen=True)
class Conclusion:
    """All that was found, before a view words the reasons."""

    criteria: Criteria
    buckets: int  # as used, which is fewer than asked for on little data
    pair_level: Level
    models: dict[str, ModelResult]
    verdicts: list[Verdict]
    warnings: tuple[str, ...]
    slices: Slices
    ranking: list[Place]
    exact: bool  # whether the target is known, so that nothing was sampled


def judge_of(summary: Summary, criteria: Criteria) -> tuple[Judge, dict[tuple[str, str], Match]]:
    """A judge that is corrected for the number of pairs, and how each pair can be compared."""
    for name, model in summary.models.items():
        if not model.tallies.observations:
            raise CalibrantError(f"{quote(name)} has no observations; check its weights")
    pairs = list(combinations(summary.models, 2))
    draws = [model.tallies.observations for model in summary.models.values() if not model.exact]
    buckets = min([criteria.judging.buckets, *(max(count // DRAWS_PER_BUCKET, 2) for count in draws)])
    judge = Judge(summary, buckets, criteria.judging.buckets, criteria.level.shared(len(pairs)))
    matches = {}
    for a, b in pairs:
        matches[a, b] = match_of(a, summary.models[a], b, summary.models[b])
        check_reference(a, summary.models[a].against, b, summary.models[b].against)
    return judge, matches


def conclude(summary: Summary, criteria: Criteria) -> Conclusion:
    judge, matches = judge_of(summary, criteria)
    verdicts = [item for (a, b), match in matches.items() for item in judge.pair(a, b, match, criteria.losses)]
    models = {name: figures_of(name, judge, criteria, criteria.level) for name in summary.models}
    for name in summary.models if criteria.asked.classes else ():
        models[name] = replace(models[name], classes=audit_classes(name, summary.models[name], criteria))
    warned: dict[str, list[str]] = {}
    for name, model in models.items():
        for text in (
            *cautions(name, model, judge, criteria.losses),
            *class_cautions(name, summary.models[name], model, criteria),
        ):
            warned.setdefault(text, []).append(name)
    warnings = [text if len(names) == len(models) else f"{', '.join(names)}: {text}" for text, names in warned.items()]
    slices = conclude_slices(judge, criteria, models, verdicts)
    warnings += [*of_pairs(summary), *slices.warnings]
    exact = all(model.exact for model in summary.models.values())
    places = ranking(judge, criteria, models, matches)
    return Conclusion(criteria, judge.buckets, judge.level, models, verdicts, tuple(warnings), slices, places, exact)
