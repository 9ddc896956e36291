"""The figures of each slice, and their unweighted means (docs/methods.md#slices)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from calibrant._analysis.calibration.audit import audit
from calibrant._analysis.compare.comparisons import compare_pair
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BITS_PER_BYTE, KL, Metric
from calibrant._analysis.models import analyse_model, estimate_of
from calibrant._analysis.summary.observed import Observed
from calibrant._analysis.summary.pairing import Match, match_of
from calibrant._analysis.summary.summary import FieldSummary, ModelSummary, SliceSummary, Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import FILE, POSITION, is_the_outcome
from calibrant._core.grid import Grid
from calibrant._core.results import Comparison, Estimate, ModelResult, Slice, SliceMean
from calibrant._core.totals import Totals
from calibrant._stats.intervals import Level, Mean
from calibrant._stats.totals import COUNTED_DOCUMENTS

_TELLING = 20  # crossings that chance would give, where there are none


def analyse_slices(
    whole: Estimator, models: Mapping[str, ModelResult], comparisons: list[Comparison]
) -> tuple[list[Slice], list[SliceMean]]:
    """Return each field's slices from the worst down, and their means. `models` and `comparisons` are the pooled ones.

    The slices of all fields share one error rate.
    """
    claims = sum(len(field.parts) for field in whole.summary.fields.values())
    all_slices, means = list[Slice](), list[SliceMean]()
    for field in whole.summary.fields.values():
        if field.repeats.is_outcome and field.repeats.by_chance >= _TELLING and field.name != FILE:
            raise is_the_outcome(field.name)
        apart = holds_whole_documents(whole.summary, field)
        audited = apart and not follows_from_outcome(field)
        slices = [
            _analyse_slice(field.name, value, part, whole, claims, audited=audited)
            for value, part in field.parts.items()
            if any(model.tallies.observations for model in part.summary.models.values())
        ]
        slices.sort(key=lambda item: (-_harm(item, whole.criteria, models, comparisons), item.value or ""))
        all_slices += slices
        means += _means(field, slices, whole, models, comparisons, apart=apart)
    return all_slices, means


def holds_whole_documents(summary: Summary, field: FieldSummary) -> bool:
    for name, model in summary.models.items():
        count = sum(part.summary.models[name].documents for part in field.parts.values() if name in part.summary.models)
        if count > model.documents * (1 if model.documents < COUNTED_DOCUMENTS else 1.01):
            return False
    return True


def follows_from_outcome(field: FieldSummary) -> bool:
    """Return whether each outcome lies in only one slice, though by chance many would lie in several."""
    return not field.repeats.crossings and field.repeats.by_chance >= _TELLING


def _analyse_slice(by: str, value: str, part: SliceSummary, whole: Estimator, claims: int, *, audited: bool) -> Slice:
    """Return one slice's results, at a level that is shared among so many `claims`."""
    pooled, criteria = whole.summary.models, whole.criteria
    level = criteria.level.shared(claims)
    summaries = {
        name: replace(part.summary.models[name], totals=_totals_of_slice(pooled[name].totals))
        for name in pooled
        if name in part.summary.models
    }
    summary = replace(part.summary, models=summaries)
    matches = {(a, b): _match(by, value, a, b, summary, pooled) for a, b in whole.matches}
    estimator = Estimator(summary, criteria, whole.buckets, whole.level.shared(claims), matches, whole.summary)

    models = {}
    for name, model in summaries.items():
        calibration = None
        if audited and name in part.hits:
            auditable = _with_spectrum(model, by, value, part.hits[name], pooled[name])
            calibration = audit(auditable, level, criteria.evaluation_options.tolerance, of_slice=True)
        result = analyse_model(estimator, name, level)
        models[name] = replace(result, failed=0, calibration=calibration, settings={}, source=None)
    comparisons = [item for (a, b), match in matches.items() for item in compare_pair(estimator, a, b, match)]
    return Slice(by, value or None, models, tuple(comparisons))


def _totals_of_slice(pooled: Totals) -> Totals:
    """Return what holds of every slice too: the origin, with counts such as lost text, and which reference it is."""
    reference = pooled.reference
    if reference is None or reference.exact is not None:
        return Totals(origin=pooled.origin)
    return Totals(origin=pooled.origin, reference=replace(reference, worst=()))


def _with_spectrum(model: ModelSummary, by: str, value: str, hits: Grid, pooled: ModelSummary) -> ModelSummary:
    """Return a slice's summary with what its audit needs, or unchanged if the scores have no spectrum for it."""
    assert pooled.observed is not None and pooled.spectrum is not None
    spectrum = replace(pooled.spectrum, labels=None)
    if spectrum.conditional:
        if by not in pooled.totals.breakdown.spectra:
            return model
        spectrum = pooled.totals.breakdown.spectrum(by, value)
    if pooled.observed.grid.folded:
        hits = hits.fold()
        if spectrum.conditional:
            spectrum = replace(spectrum, grid=spectrum.grid.fold())
    return replace(model, observed=Observed(hits, np.empty(0), {}), totals=replace(model.totals, spectrum=spectrum))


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


def _harm(item: Slice, criteria: Criteria, models: Mapping[str, ModelResult], pooled: list[Comparison]) -> float:
    """Return what slices are sorted by: the highest KL, or else the most that a model loses to the first one, or else
    the highest loss.
    """
    baseline = next(iter(models))
    harms = []
    if criteria.rank_by is None:
        harms = [model.reference.kl.mean for model in item.models.values() if model.reference]
    compared = (criteria.metric_named(pair.loss) for pair in pooled if pair.a == baseline and pair.raw_difference)
    metric = criteria.rank_by or next((metric for metric in compared if not metric.needs_reference), None)
    if not harms and metric is not None:
        differences = (
            pair.raw_difference for pair in item.comparisons if (pair.a, pair.loss) == (baseline, metric.name)
        )
        harms = [-metric.harm(difference).mean for difference in differences if difference]
    if not harms:
        metric = criteria.rank_by or criteria.losses[0]
        harms = [metric.harm(value).mean for model in item.models.values() if (value := estimate_of(model, metric))]
    return max((harm for harm in harms if not math.isnan(harm)), default=-math.inf)


def _means(
    field: FieldSummary,
    slices: list[Slice],
    whole: Estimator,
    models: Mapping[str, ModelResult],
    comparisons: list[Comparison],
    *,
    apart: bool,
) -> Iterator[SliceMean]:
    """Yield each figure and each difference that all of a field's slices have, pooled and unweighted."""
    criteria = whole.criteria

    def mean_of(metric: Metric, pooled: Estimate, level: Level, a: str, b: str | None = None) -> SliceMean:
        means = [field.parts[item.value or ""].summary.mean(metric, a, b) for item in slices if a in item.models]
        least, most = metric.bounds if b is None else (-math.inf, math.inf)
        unweighted = level.skewed(_unweighted(means, apart=apart), 0.0, least)
        return SliceMean(field.name, a, b, metric.name, pooled, replace(unweighted, high=min(unweighted.high, most)))

    for name, model in models.items():
        for metric in dict.fromkeys((KL, *criteria.losses, BITS_PER_BYTE, *criteria.metrics)):
            in_each = all(estimate_of(item.models[name], metric) for item in slices if name in item.models)
            if in_each and (pooled := estimate_of(model, metric)):
                yield mean_of(metric, pooled, criteria.level, name)
    compared = [{(pair.a, pair.b, pair.loss) for pair in item.comparisons if pair.raw_difference} for item in slices]
    for pair in comparisons:
        if pair.raw_difference and all((pair.a, pair.b, pair.loss) in pairs for pairs in compared):
            yield mean_of(criteria.metric_named(pair.loss), pair.raw_difference, whole.level, pair.a, pair.b)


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
