"""The figures of each slice, and their unweighted means (docs/methods.md#slices)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from calibrant._analysis.calibration.audit import audit_model
from calibrant._analysis.compare.comparisons import compare_pair
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator, SlicePool
from calibrant._analysis.metrics import BITS_PER_BYTE, KL, LOG_LOSS, Metric
from calibrant._analysis.models import analyse_model, get_raw_estimate
from calibrant._analysis.summary.completing import scale_weights
from calibrant._analysis.summary.observed import ObservedMass
from calibrant._analysis.summary.pairing import Match, match_models
from calibrant._analysis.summary.summary import FieldSummary, ModelSummary, Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import FILE, POSITION, sliced_by_outcome_error
from calibrant._core.grid import Grid
from calibrant._core.lattice import EDGES
from calibrant._core.results import Comparison, Estimate, ModelResult, Rank, Slice, SliceMean
from calibrant._core.spectrum import COUNT
from calibrant._core.totals import Totals
from calibrant._stats.intervals import Level, Mean
from calibrant._stats.totals import COUNTED_DOCUMENTS

# A crossing is a repeat of an outcome in another slice. A field that has none, though chance would give this many,
# is taken to follow from the outcome.
_MIN_EXPECTED_CROSSINGS = 20
_MIN_LIKELY_OUTCOMES = 10
MAX_MODELS_FOR_ALL_PAIRS = 10
_NAMES_OF_CORRECTNESS = ("correct", "is_correct", "incorrect", "wrong", "is_wrong", "misclassified")


def analyse_slices(
    whole: Estimator, models: Mapping[str, ModelResult], comparisons: list[Comparison], leader: Rank
) -> tuple[list[Slice], list[SliceMean]]:
    """Return each field's slices from the worst down, and their means. `models` and `comparisons` are the pooled ones.

    The slices of all fields share one error rate.
    """
    baseline = next(iter(models))
    all_slices: list[Slice] = []
    means: list[SliceMean] = []
    for field in whole.summary.fields.values():
        # Refuse a field that is only the outcome under another name.
        if (
            field.repeats.is_one_to_one
            and field.repeats.expected_crossings >= _MIN_EXPECTED_CROSSINGS
            and field.name != FILE
        ):
            raise sliced_by_outcome_error(field.name)
        if any(_says_whether_right(field, name, model) for name, model in whole.summary.models.items()):
            raise CalibrantError(
                f"{quote(field.name)} says whether a prediction was right, and on rows that are chosen by their "
                "outcome even the true model fails; slice by something that is known beforehand"
            )
        independent = holds_whole_documents(whole.summary, field)
        audited = independent and not follows_from_outcome(field)
        estimators = make_slice_estimators(whole, field)
        slices = [
            _analyse_slice(field, value, part, whole, leader, audited=audited) for value, part in estimators.items()
        ]
        slices.sort(
            key=lambda slice_result: (
                -_slice_harm(slice_result, whole.criteria, baseline, comparisons),
                slice_result.value or "",
            )
        )
        all_slices += slices
        means += _slice_means(estimators, slices, whole, models, comparisons, independent=independent)
    return all_slices, means


def count_slices(summary: Summary) -> int:
    """Return the number of slices over all fields, which is how many share one error rate."""
    return sum(len(field.parts) for field in summary.fields.values())


def make_slice_estimators(whole: Estimator, field: FieldSummary) -> dict[str, Estimator]:
    """Return an estimator for each slice of a field that has any observations, by the field's value."""
    pooled = whole.summary.models
    level = whole.level.bonferroni(count_slices(whole.summary))
    pool = SlicePool(whole.summary)
    estimators = {}
    for value, part in field.parts.items():
        if not any(model.tallies.observations for model in part.summary.models.values()):
            continue
        models = {
            name: replace(
                part.summary.models[name], layout=pooled[name].layout, totals=_totals_of_slice(pooled[name].totals)
            )
            for name in pooled
            if name in part.summary.models
        }
        summary = replace(part.summary, models=models)
        matches = {(a, b): _match_in_slice(field.name, value, a, b, summary, whole) for a, b in whole.matches}
        estimators[value] = Estimator(summary, whole.criteria, whole.buckets, level, matches, pool)
    pool.slices += estimators.values()
    return estimators


def holds_whole_documents(summary: Summary, field: FieldSummary) -> bool:
    """Return whether each document lies in one slice of the field, so that the slices are independent."""
    for name, model in summary.models.items():
        # Copies of a text in two slices are still whole documents, so each copy is counted here.
        parts = [part.summary.models[name] for part in field.parts.values() if name in part.summary.models]
        count = sum(part.documents + part.repeated_documents for part in parts)
        slack = 1 if model.documents < COUNTED_DOCUMENTS else 1.01  # past that limit the counts are estimates
        if count > (model.documents + model.repeated_documents) * slack:
            return False
    return True


def follows_from_outcome(field: FieldSummary) -> bool:
    """Return whether each outcome lies in only one slice, though by chance many would lie in several.

    A field that is named like `correct` is taken to do so too.
    """
    is_named_so = field.name.lower() in _NAMES_OF_CORRECTNESS
    return is_named_so or (not field.repeats.crossings and field.repeats.expected_crossings >= _MIN_EXPECTED_CROSSINGS)


def _says_whether_right(field: FieldSummary, name: str, pooled: ModelSummary) -> bool:
    """Return whether each outcome with a probability over 1/2 came in one of two slices, and none did in the other."""
    if len(field.parts) != 2 or field.name not in pooled.totals.breakdown.spectra:
        return False
    shares = []
    for value, part in field.parts.items():
        grid = pooled.totals.breakdown.spectrum(field.name, value).grid
        offered = np.exp(grid.values[COUNT][:, EDGES[grid.cells] < math.log(2)]).sum()
        if offered < _MIN_LIKELY_OUTCOMES or name not in part.summary.models:
            return False
        shares.append(part.summary.models[name].tallies.likely / offered)
    return bool(min(shares) == 0 and max(shares) > 0.999)


def _analyse_slice(
    field: FieldSummary, value: str, estimator: Estimator, whole: Estimator, leader: Rank, *, audited: bool
) -> Slice:
    """Return one slice's results, with intervals that hold for all slices at once."""
    criteria = whole.criteria
    level = criteria.level.bonferroni(count_slices(whole.summary))
    bucket_counts = field.parts[value].bucket_counts
    models = {}
    for name, model in estimator.summary.models.items():
        calibration = None
        if audited and name in bucket_counts and whole.summary.models[name].spectrum is not None:
            auditable = _with_spectrum(model, field.name, value, bucket_counts[name], whole.summary.models[name])
            auditable = scale_weights(auditable, 1 / model.tallies.unit_weight)
            calibration = audit_model(auditable, level, criteria.evaluation_options.tolerance, of_slice=True)
        result = analyse_model(estimator, name, level)
        models[name] = replace(result, failed=0, calibration=calibration, settings={}, source=None)
    compared = _choose_compared_models(whole, models, leader)
    matches = ((a, b, match) for (a, b), match in estimator.matches.items() if a in compared or b in compared)
    comparisons = [pair for a, b, match in matches for pair in compare_pair(estimator, a, b, match)]
    return Slice(field.name, value or None, models, tuple(comparisons))


def _choose_compared_models(whole: Estimator, in_slice: Mapping[str, ModelResult], leader: Rank) -> set[str]:
    """Return the models that a slice sets against all the others.

    Of many, those are the first, the overall leader, and the slice's best by the ranking's metric and by log loss.
    The level is still that for all pairs, so it allows for the leaders' being chosen by the data.
    """
    names = list(whole.summary.models)
    if len(names) <= MAX_MODELS_FOR_ALL_PAIRS:
        return set(names)
    compared = {names[0], leader.name}
    for metric in (whole.criteria.metric_named(leader.loss), LOG_LOSS):
        values = {name: get_raw_estimate(model, metric) for name, model in in_slice.items()}
        harms = {
            name: metric.harm(value).mean for name, value in values.items() if value and not math.isnan(value.mean)
        }
        compared.add(min(harms, key=harms.__getitem__, default=leader.name))
    return compared


def _totals_of_slice(pooled: Totals) -> Totals:
    """Return the part of the pooled totals that a slice keeps: the origin, and the reference unless it is exact.

    The reference loses its worst positions, which may lie in other slices.
    """
    reference = pooled.reference
    if reference is None or reference.exact is not None:
        return Totals(origin=pooled.origin)
    return Totals(origin=pooled.origin, reference=replace(reference, worst=()))


def _with_spectrum(model: ModelSummary, by: str, value: str, bucket_counts: Grid, pooled: ModelSummary) -> ModelSummary:
    """Return a slice's summary with what its audit needs, or unchanged if the scores have no spectrum for it."""
    assert pooled.observed is not None and pooled.spectrum is not None
    spectrum = replace(pooled.spectrum, labels=None)
    if spectrum.conditional:
        if by not in pooled.totals.breakdown.spectra:
            return model
        spectrum = pooled.totals.breakdown.spectrum(by, value)
    if pooled.observed.grid.folded:
        bucket_counts = bucket_counts.fold()
        if spectrum.conditional:
            spectrum = replace(spectrum, grid=spectrum.grid.fold())
    return replace(
        model, observed=ObservedMass(bucket_counts, np.empty(0), {}), totals=replace(model.totals, spectrum=spectrum)
    )


def _match_in_slice(by: str, value: str, a: str, b: str, summary: Summary, whole: Estimator) -> Match:
    """Return how two models can be compared within a slice.

    Models whose slices hold different data are refused. They are only left uncompared if the field is `position`, as
    the same tokens may have contexts of different lengths, or if their texts were joined into one before scoring.
    """
    overall = whole.matches[a, b]
    if overall is Match.NOTHING or (by == POSITION and overall is Match.TEXT):
        return Match.NOTHING
    try:
        if a not in summary.models or b not in summary.models:
            raise CalibrantError(f"only one of {quote(a)} and {quote(b)} has any rows; give both the same values")
        in_slice = match_models(a, summary.models[a], b, summary.models[b])
    except CalibrantError as error:
        if by == POSITION or "text_checksum" in whole.summary.models[a].origin.settings:
            return Match.NOTHING
        raise CalibrantError(f"where {by} is {quote(value)}, {error}") from None
    # A slice can have only the comparisons that the whole has, so it takes the whole's match or none.
    if in_slice is Match.TEXT and overall is Match.OUTCOMES:
        return Match.NOTHING
    return Match.TEXT if overall is Match.TEXT and in_slice is Match.OUTCOMES else in_slice


def _slice_harm(slice_result: Slice, criteria: Criteria, baseline: str, comparisons: list[Comparison]) -> float:
    """Return the figure by which slices are sorted, which is higher for a worse slice.

    It is the first of these that the slice has: the highest KL, unless the user chose what to rank by; the most that
    a model is worse than the baseline; and the worst value of any model. `comparisons` are those of all the data.
    """
    harms = []
    if criteria.rank_by is None:
        harms = [model.reference.kl.mean for model in slice_result.models.values() if model.reference]
    if not harms and (metric := criteria.rank_by or _first_compared_metric(comparisons, baseline, criteria)):
        harms = _harms_against_baseline(slice_result, baseline, metric)
    if not harms:
        metric = criteria.rank_by or criteria.losses[0]
        values = [get_raw_estimate(model, metric) for model in slice_result.models.values()]
        harms = [metric.harm(value).mean for value in values if value]
    return max((harm for harm in harms if not math.isnan(harm)), default=-math.inf)


def _first_compared_metric(comparisons: list[Comparison], baseline: str, criteria: Criteria) -> Metric | None:
    """Return the first metric that needs no reference and by which a model could be compared with the baseline."""
    for pair in comparisons:
        metric = criteria.metric_named(pair.loss)
        if pair.a == baseline and pair.raw_difference and not metric.needs_reference:
            return metric
    return None


def _harms_against_baseline(slice_result: Slice, baseline: str, metric: Metric) -> list[float]:
    """Return how much worse than the baseline each other model is in a slice."""
    return [
        metric.candidate_harm(pair.raw_difference).mean
        for pair in slice_result.comparisons
        if pair.a == baseline and pair.loss == metric.name and pair.raw_difference
    ]


def _slice_means(
    estimators: Mapping[str, Estimator],
    slices: list[Slice],
    whole: Estimator,
    models: Mapping[str, ModelResult],
    comparisons: list[Comparison],
    *,
    independent: bool,
) -> Iterator[SliceMean]:
    """Yield each figure and difference that all of a field's slices have, pooled and as a plain mean over slices."""
    criteria = whole.criteria

    def slice_mean(metric: Metric, pooled: Estimate, level: Level, a: str, b: str | None = None) -> SliceMean:
        means = [part.mean(metric, a, b) for part in estimators.values() if a in part.summary.models]
        bounds = metric.bounds_of(difference=b is not None)
        unweighted = level.interval(_unweighted_mean(means, independent=independent), bounds)
        return SliceMean(slices[0].by, a, b, metric.name, pooled, unweighted)

    for name, model in models.items():
        for metric in dict.fromkeys((KL, *criteria.losses, BITS_PER_BYTE, *criteria.metrics)):
            in_each = all(
                get_raw_estimate(slice_result.models[name], metric)
                for slice_result in slices
                if name in slice_result.models
            )
            if in_each and (pooled := get_raw_estimate(model, metric)):
                yield slice_mean(metric, pooled, criteria.level, name)
    compared = [
        {(pair.a, pair.b, pair.loss) for pair in slice_result.comparisons if pair.raw_difference}
        for slice_result in slices
    ]
    for pair in comparisons:
        if pair.raw_difference and all((pair.a, pair.b, pair.loss) in pairs for pairs in compared):
            yield slice_mean(criteria.metric_named(pair.loss), pair.raw_difference, whole.level, pair.a, pair.b)


def _unweighted_mean(means: list[Mean], *, independent: bool) -> Mean:
    """Return the plain average of the slices' means.

    Independent slices' variances add, and a rare event moves only one of them. Otherwise their standard errors and
    their jumps are added, which is the most that those can be.
    """
    count = len(means)
    value = sum(mean.value for mean in means) / count
    if not all(math.isfinite(mean.variance) for mean in means):
        return Mean(value, math.nan)
    jumps = np.array([(mean.jump_down, mean.jump_up) for mean in means]) / count
    if not independent:
        error = sum(math.sqrt(mean.variance) for mean in means) / count
        return Mean(value, error**2, min(mean.df for mean in means), *jumps.sum(axis=0).tolist())
    average = Mean(value, 0.0, math.inf, *jumps.max(axis=0).tolist())
    for mean in means:
        average = average.add_variance(mean.variance / count**2, mean.df)
    return average
