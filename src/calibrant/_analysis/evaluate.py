"""From a summary to the figures of a result."""

from dataclasses import replace

from calibrant._analysis.calibration.classes import audit_classes
from calibrant._analysis.compare.comparisons import compare_pair
from calibrant._analysis.compare.ranking import rank_models
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import KL
from calibrant._analysis.models import analyse_model
from calibrant._analysis.slices import MAX_MODELS_FOR_ALL_PAIRS, analyse_slices
from calibrant._base import VERSION
from calibrant._core.results import Result


def analyse(estimator: Estimator) -> Result:
    """Return every model's figures, the comparisons, the slices and the ranking. Warnings and gates come later."""
    summary, criteria = estimator.summary, estimator.criteria
    comparisons = []
    for (a, b), match in estimator.matches.items():
        comparisons += compare_pair(estimator, a, b, match)
    models = {name: analyse_model(estimator, name, criteria.level) for name in summary.models}
    for name, model in summary.models.items():
        if criteria.slice_request.classes or model.has_classes:
            audit = audit_classes(name, model, criteria)
            if criteria.slice_request.classes or audit.verdict == "miscalibrated":
                models[name] = replace(models[name], classes=audit)
    ranking = rank_models(estimator, models, comparisons, ())
    slices, slice_means = analyse_slices(estimator, models, comparisons, ranking[0])
    if slices and ranking[0].loss == KL.name:  # A slice may show that the models are no copies of their reference.
        first_leader, ranking = ranking[0], rank_models(estimator, models, comparisons, slices)
        has_changed = (ranking[0].name, ranking[0].loss) != (first_leader.name, first_leader.loss)
        slices_depend_on_leader = len(models) > MAX_MODELS_FOR_ALL_PAIRS
        if has_changed and slices_depend_on_leader:
            slices, slice_means = analyse_slices(estimator, models, comparisons, ranking[0])
    return Result(
        confidence=criteria.evaluation_options.confidence,
        warnings=(),
        models=models,
        comparisons=tuple(comparisons),
        settings=_settings(estimator),
        slices=tuple(slices),
        slice_means=tuple(slice_means),
        ranking=ranking,
    )


def _settings(estimator: Estimator) -> dict[str, object]:
    """Return the settings that a result records."""
    criteria = estimator.criteria
    settings: dict[str, object] = {
        "losses": tuple(loss.name for loss in criteria.losses),
        "buckets": estimator.buckets,
        "tolerance": criteria.evaluation_options.tolerance,
        "comparison_confidence": 1 - estimator.level.alpha,
        "anytime_valid": criteria.anytime,
        "version": VERSION,
    }
    if criteria.slice_request.names():
        settings["by"] = criteria.slice_request.names()
    if criteria.metrics:
        settings["metrics"] = tuple(metric.name for metric in criteria.metrics)
    if criteria.evaluation_options.recalibrate:
        settings["recalibrate"] = True
    if criteria.rank_by is not None:
        settings["rank_by"] = criteria.rank_by.name
    return settings
