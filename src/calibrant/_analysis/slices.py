"""The figures of each slice, and their unweighted means (docs/methods.md#slices)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from calibrant._analysis.calibration.audit import audit
from calibrant._analysis.compare.comparisons import Judge, Verdict, in_bits, ratios_of
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.figures import figures_of
from calibrant._analysis.summary.observed import Observed
from calibrant._analysis.summary.pairing import Match, match_of
from calibrant._analysis.summary.summary import FieldSummary, ModelSummary, SliceSummary, Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import BY_CLASS, FILE, POSITION, is_the_outcome, lookalikes
from calibrant._core.results import BITS_PER_BYTE, KL, Estimate, Frozen, ModelResult, SliceMean
from calibrant._stats.intervals import Level, Mean
from calibrant._stats.totals import COUNTED_DOCUMENTS

_FEW_UNITS = 20
_OF_THE_OUTCOME = ("correct", "is_correct", "incorrect", "wrong", "error", "hit")
_TELLING = 20  # crossings that chance would give, where there are none


class Concluded(NamedTuple):
    """One slice."""

    by: str
    value: str
    summary: Summary
    models: dict[str, ModelResult]
    verdicts: list[Verdict]


class Slices(NamedTuple):
    found: list[Concluded]
    means: list[SliceMean]
    warnings: list[str]


def conclude_slices(
    whole: Judge, criteria: Criteria, models: Mapping[str, ModelResult], verdicts: list[Verdict]
) -> Slices:
    """The slices of all fields share one error rate. `models` and `verdicts` are the pooled ones."""
    fields, found = whole.summary.fields, Slices([], [], [])
    claims = sum(len(field.parts) for field in fields.values())
    for field in fields.values():
        if field.repeats.is_outcome and field.repeats.by_chance >= _TELLING and field.name != FILE:
            raise is_the_outcome(field.name)
        apart = _holds_whole_documents(whole.summary, field)
        obstacle = _obstacle_to_audit(field, apart)
        own = [
            _slice(field.name, value, part, whole, criteria, claims, audited=obstacle is None)
            for value, part in field.parts.items()
            if any(model.tallies.observations for model in part.summary.models.values())
        ]
        own.sort(key=lambda item: (-_harm(item, models, verdicts), item.value))
        found.found.extend(own)
        found.means.extend(_means(own, whole, criteria, models, verdicts, apart=apart))
        found.warnings.extend(_cautions(field.name, own, whole.summary, obstacle))
    return found


def _holds_whole_documents(summary: Summary, field: FieldSummary) -> bool:
    for name, model in summary.models.items():
        count = sum(part.summary.models[name].documents for part in field.parts.values() if name in part.summary.models)
        if count > model.documents * (1 if model.documents < COUNTED_DOCUMENTS else 1.01):
            return False
    return True


def _obstacle_to_audit(field: FieldSummary, apart: bool) -> str | None:
    if not apart:
        return "they cut documents apart"
    if not field.repeats.crossings and field.repeats.by_chance >= _TELLING:
        return (
            f"each outcome lies in only one, and even the true model fails on rows chosen by their outcome; {BY_CLASS}"
        )
    return None


def _slice(
    by: str, value: str, part: SliceSummary, whole: Judge, criteria: Criteria, claims: int, *, audited: bool
) -> Concluded:
    pooled, level = whole.summary.models, criteria.level.shared(claims)
    # Counts that a model's origin has for all its rows, such as lost text, hold in every slice.
    own = {
        name: replace(part.summary.models[name], origin=pooled[name].origin)
        for name in pooled
        if name in part.summary.models
    }
    summary = replace(part.summary, models=own)
    judge, models = Judge(summary, whole.buckets, whole.wanted, whole.level.shared(claims), whole.summary), {}
    for name, model in own.items():
        seen = _seen(by, value, part, name, pooled[name]) if audited and name in part.hits else None
        found = None if seen is None else audit(model, seen, level, criteria.judging.tolerance, of_slice=True)
        figures = figures_of(name, judge, criteria, level)
        models[name] = replace(figures, failed=0, calibration=found, settings=Frozen({}), source=None)
    verdicts = []
    for a, b in combinations(pooled, 2):
        verdicts += judge.pair(a, b, _match(by, value, a, b, summary, pooled), criteria.losses)
    return Concluded(by, value, summary, models, verdicts)


def _seen(by: str, value: str, part: SliceSummary, name: str, pooled: ModelSummary) -> Observed | None:
    assert pooled.observed is not None
    census, hits = replace(pooled.observed.census, labels=None), part.hits[name]
    if census.conditional:
        if by not in pooled.breakdown.spectra:
            return None
        census = pooled.breakdown.census(by, value)
    if pooled.observed.grid.folded:
        census, hits = replace(census, grid=census.grid.fold()) if census.conditional else census, hits.fold()
    return Observed(census, hits, np.empty(0), {})


def _match(by: str, value: str, a: str, b: str, summary: Summary, pooled: Mapping[str, ModelSummary]) -> Match:
    """The same tokens may have contexts of different lengths, but a field of the data must agree."""
    overall = match_of(a, pooled[a], b, pooled[b])
    if overall is Match.NOTHING or (by == POSITION and overall is Match.TEXT):
        return Match.NOTHING
    try:
        if a not in summary.models or b not in summary.models:
            raise CalibrantError(f"only one of {quote(a)} and {quote(b)} has any rows; give both the same values")
        found = match_of(a, summary.models[a], b, summary.models[b])
    except CalibrantError as error:
        if by == POSITION or "text_checksum" in pooled[a].origin.settings:
            return Match.NOTHING
        raise CalibrantError(f"where {by} is {quote(value)}, {error}") from None
    if found is Match.TEXT and overall is Match.OUTCOMES:
        return Match.NOTHING
    return Match.TEXT if overall is Match.TEXT and found is Match.OUTCOMES else found


def _harm(item: Concluded, models: Mapping[str, ModelResult], verdicts: list[Verdict]) -> float:
    """The highest KL, or else the most that a model loses to the first one, or else the highest loss."""
    first = next(iter(models))
    lead = next((pair.loss for pair in verdicts if pair.a == first and pair.raw_difference and pair.loss != KL), None)
    harms = [model.reference.kl.mean for model in item.models.values() if model.reference]
    harms = harms or [
        -pair.raw_difference.mean
        for pair in item.verdicts
        if (pair.a, pair.loss) == (first, lead) and pair.raw_difference
    ]
    harms = harms or [next(iter(model.losses.values())).raw.mean for model in item.models.values()]
    return max((harm for harm in harms if not math.isnan(harm)), default=-math.inf)


def _means(
    own: list[Concluded],
    whole: Judge,
    criteria: Criteria,
    models: Mapping[str, ModelResult],
    verdicts: list[Verdict],
    *,
    apart: bool,
) -> Iterator[SliceMean]:
    ratios = ratios_of(criteria.losses)

    def row(loss: str, pooled: Estimate, level: Level, a: str, b: str | None = None) -> SliceMean:
        means = [item.summary.mean(*ratios[loss], a, b) for item in own if a in item.models]
        mean = _unweighted([in_bits(mean) for mean in means] if loss == BITS_PER_BYTE else means, apart=apart)
        found = level.skewed(mean, 0.0, 0.0 if loss == KL and b is None else -math.inf)
        return SliceMean(own[0].by, a, b, loss, pooled, found)

    for name, model in models.items():
        if model.reference and all(item.models[name].reference for item in own if name in item.models):
            yield row(KL, model.reference.kl, criteria.level, name)
        yield from (row(loss, item.raw, criteria.level, name) for loss, item in model.losses.items())
        if model.bits_per_byte:
            yield row(BITS_PER_BYTE, model.bits_per_byte, criteria.level, name)
    judged = [{(pair.a, pair.b, pair.loss) for pair in item.verdicts if pair.raw_difference} for item in own]
    for pair in verdicts:
        if pair.raw_difference and all((pair.a, pair.b, pair.loss) in pairs for pairs in judged):
            yield row(pair.loss, pair.raw_difference, whole.level, pair.a, pair.b)


def _unweighted(means: list[Mean], *, apart: bool) -> Mean:
    """Slices that share documents are not independent, but their standard errors add at the most."""
    value, count = sum(mean.value for mean in means) / len(means), len(means)
    if not all(math.isfinite(mean.variance) for mean in means):
        return Mean(value, math.nan)
    if not apart:
        error = sum(math.sqrt(mean.variance) for mean in means) / count
        return Mean(value, error**2, min(mean.df for mean in means))
    variances = np.array([mean.variance for mean in means]) / count**2
    if not (total := float(variances.sum())):
        return Mean(value)
    return Mean(value, total, 1 / sum((own / total) ** 2 / mean.df for own, mean in zip(variances, means, strict=True)))


def _cautions(by: str, own: list[Concluded], summary: Summary, obstacle: str | None) -> Iterator[str]:
    audited = {name: model.observed.census for name, model in summary.models.items() if model.observed}
    lacking = [
        name
        for name, census in audited.items()
        if census.conditional and by not in summary.models[name].breakdown.spectra
    ]
    if audited and obstacle and by != POSITION:
        yield f"The slices by {by} have no audit, as {obstacle}."
    elif lacking and not obstacle:
        yield (
            f"The slices by {by} have no audit for {', '.join(lacking)}, whose scores have no spectrum for each. "
            f"Score with --by {by}, or in Python with slices=."
        )
    elif not obstacle and any(not census.conditional for census in audited.values()):
        yield f"The model does not see {by}, so each slice is audited as if it were all the data."
    if by.lower() in _OF_THE_OUTCOME:
        yield f"If {by} says whether a prediction was right, its slices show nothing: even the true model fails there."
    if alike := lookalikes(item.value for item in own):
        yield f"By {by}, the slices {alike}"
    if few := sum(min(map(item.summary.units, item.models)) < _FEW_UNITS for item in own):
        unit = "observations" if summary.joint else "documents"
        yield (
            f"{few} of the {len(own)} slices by {by} are worth fewer than {_FEW_UNITS} independent {unit}. Their "
            f"intervals hold only if {unit}' mean losses are close to normal."
        )
