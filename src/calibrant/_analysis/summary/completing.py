"""What can be done to a summary only once all its rows are in: scaling sample weights, and judging whole documents."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from calibrant._analysis.metrics import DOCUMENTS, WEIGHT, Metric
from calibrant._analysis.summary.observed import ObservedMass
from calibrant._analysis.summary.summary import ModelSummary, SliceSummary, Summary
from calibrant._base.errors import CalibrantError, quote


def complete(summary: Summary, metrics: Iterable[Metric]) -> Summary:
    """Return the summary with these metrics of whole documents found, and with sample weights on the scale of counts.

    The weights then add up to the effective sample size, so that nothing depends on the scale that they came in.
    """
    first = next(iter(summary.models.values())).tallies
    if first.weight and first.is_weighted and not first.squared_weights:
        raise CalibrantError("the sample weights are too small for float64 to square; multiply them all by one number")
    factor = 1 / first.unit_weight
    of_documents = [metric for metric in metrics if metric.denominator == DOCUMENTS]
    if not of_documents and not any(model.tallies.is_weighted for model in summary.models.values()):
        return summary

    def complete_part(part: Summary) -> Summary:
        models = {
            name: scale_weights(_judge_documents(name, model, of_documents), factor)
            for name, model in part.models.items()
        }
        return replace(part, models=models)

    def complete_slice(part: SliceSummary) -> SliceSummary:
        return SliceSummary(
            complete_part(part.summary), {name: grid.scale(factor) for name, grid in part.bucket_counts.items()}
        )

    fields = {
        name: replace(field, parts={value: complete_slice(part) for value, part in field.parts.items()})
        for name, field in summary.fields.items()
    }
    return replace(complete_part(summary), fields=fields)


def _judge_documents(name: str, model: ModelSummary, metrics: list[Metric]) -> ModelSummary:
    """Return a summary with each document's product of values, for which its rows gave their logs and their number."""
    sums = model.sums
    if sums is None or DOCUMENTS not in sums.names:
        return model
    if sums.labels is None:
        raise CalibrantError(
            f"{quote(name)} has over {sums.grid.limit:,} documents, which are summed in groups, so there is no "
            f"{metrics[0].label}; evaluate fewer at a time or, if each has one row, ask for accuracy"
        )
    weights = sums[WEIGHT] / np.maximum(sums[DOCUMENTS], 1)
    for metric in metrics:
        sums = sums.with_column(metric.numerator, weights * np.exp(sums[metric.numerator]))
    return replace(model, sums=sums.with_column(DOCUMENTS, weights))


def scale_weights(model: ModelSummary, factor: float) -> ModelSummary:
    """Return a summary as it would be if every sample weight were multiplied by a factor."""
    if not model.tallies.is_weighted:
        return model
    assert model.sums is not None
    spectrum, tallies = model.spectrum, model.tallies
    if spectrum is not None and spectrum.conditional:
        spectrum = replace(spectrum, grid=spectrum.grid.scale(factor))
    return replace(
        model,
        totals=replace(model.totals, spectrum=spectrum, breakdown=model.totals.breakdown.scale(factor)),
        tallies=replace(
            tallies,
            observations=round(tallies.label_shares),
            weight=tallies.weight * factor,
            squared_weights=tallies.squared_weights * factor * factor,
            likely=tallies.likely * factor,
            risk=tallies.risk * factor,
        ),
        sums=replace(model.sums, grid=model.sums.grid.scale(factor)),
        observed=model.observed and _scale_observed(model.observed, factor),
        class_hits=model.class_hits and replace(model.class_hits, grid=model.class_hits.grid.scale(factor)),
    )


def _scale_observed(observed: ObservedMass, factor: float) -> ObservedMass:
    def scale(weights: Counter[object]) -> Counter[object]:
        return Counter({label: weight * factor for label, weight in weights.items()})

    evidence = {
        bucket: replace(found, outcomes=scale(found.outcomes), documents=scale(found.documents))
        for bucket, found in observed.evidence.items()
    }
    return ObservedMass(observed.grid.scale(factor), observed.surprisal * factor, evidence)
