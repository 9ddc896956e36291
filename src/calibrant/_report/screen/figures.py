"""Which figures the first screen shows for a task."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from calibrant._analysis.metrics import (
    BITS_PER_BYTE,
    CLASSIFIER_METRICS,
    ECE,
    KL,
    LOG_LOSS,
    OUTSIDE_CHOICES,
    TOP1_AGREEMENT,
    Metric,
)
from calibrant._analysis.models import get_raw_estimate
from calibrant._core.losses import DEFAULT_LOSSES
from calibrant._core.results import Estimate, ModelResult, exponentiate
from calibrant._report.formatting import look_up_metric, sanitise
from calibrant._report.screen.digits import (
    as_perplexity_change,
    choose_decimals_of_change,
    count_decimals,
    scale,
    write_estimate,
    write_number,
)
from calibrant._report.screen.subjects import Subjects

_ECE_BY_CHANCE = "ECE by chance"  # what a calibrated model would show


class Statistic(NamedTuple):
    """A figure that each model may have."""

    label: str
    read: Callable[[ModelResult], Estimate | None]
    metric: Metric | None = None  # under which models are compared on it, if they are
    unit: str = ""
    signed: bool = False

    def write(self, model: ModelResult | None, *, with_interval: bool = False, decimals: int | None = None) -> str:
        """Return a model's cell in a table, which is empty if it has no such figure."""
        if model is None or (estimate := self.read(model)) is None:
            return ""
        if self.metric is ECE or self.label == _ECE_BY_CHANCE:
            return write_number(estimate.mean, 3) if math.isfinite(estimate.mean) else ""
        if self.metric and math.isnan(estimate.mean) and (estimate.low, estimate.high) == self.metric.bounds:
            return ""  # Limits that every model has say nothing.
        if with_interval or math.isnan(estimate.mean):
            return write_estimate(estimate, self.unit, signed=self.signed, with_ends=self.metric is KL)
        if self.signed:
            decimals = choose_decimals_of_change(estimate)
        elif self.unit:  # One decimal would show 99.96% as 100%.
            decimals = max(count_decimals(min(estimate.mean, 100 - estimate.mean), 2), 1)
        return write_number(estimate.mean, decimals, signed=self.signed) + self.unit

    def write_change(self, change: Estimate | None) -> str:
        """Return a difference with its interval. One of percentages is in percentage points."""
        if change is None:
            return ""
        return (
            write_estimate(scale(change, 100), " points", signed=True)
            if self.unit
            else write_estimate(change, signed=True)
        )


def make_statistic(metric: Metric, subjects: Subjects, *, of_slice: bool = False) -> Statistic:
    """Return a loss or a metric as the first screen shows it."""
    if subjects.is_recalibrated(metric) and not of_slice:
        return Statistic(
            sanitise(f"calibrated {metric.name}"), lambda model: model.losses[metric.name].calibrated, metric
        )
    labels = {
        KL: f"KL from {subjects.labels[subjects.reference]}" if subjects.reference else "KL",
        TOP1_AGREEMENT: f"same top {subjects.nouns.outcome}",
    }
    label = labels.get(metric, sanitise(metric.label.removesuffix(" score")))
    if metric.format != "percent":
        return Statistic(label, partial(get_raw_estimate, metric=metric), metric)
    return Statistic(label, lambda model: (share := get_raw_estimate(model, metric)) and scale(share, 100), metric, "%")


def list_asked_metrics(subjects: Subjects) -> list[Metric]:
    """Return the ranking's metric, and then the losses and metrics that were asked for or are usual for the task."""
    result = subjects.result
    losses = () if tuple(result.settings["losses"]) == DEFAULT_LOSSES else result.settings["losses"]
    usual = [] if subjects.are_copies or subjects.metric is BITS_PER_BYTE else result.settings["losses"][:1]
    names = dict.fromkeys((subjects.metric.name, *usual, *losses, *result.settings.get("metrics", ())))
    metrics = [look_up_metric(result, name) for name in names]
    metrics = [
        metric for metric in metrics if metric is not OUTSIDE_CHOICES or metric is subjects.metric
    ]  # A note has it.
    if any(model.arbitrary_scale for model in result.models.values()):
        return [metric for metric in metrics if metric.basis != "probabilities"] or metrics[:1]
    return metrics


def list_statistics(subjects: Subjects) -> list[Statistic]:
    """Return the figures of the main table, of which the first is what the models are ranked by."""
    first, *others = (make_statistic(metric, subjects) for metric in list_asked_metrics(subjects))
    usual = _list_distances(subjects) if subjects.are_copies else _list_perplexities(subjects)
    # The last figures are the first to go from a table that is too wide.
    asked = [
        each for each in others if subjects.are_copies and each.metric and each.metric.name not in CLASSIFIER_METRICS
    ]
    statistics = [first, *asked, *usual, *(each for each in others if each not in asked)]
    if (ece := next((each for each in statistics if each.metric is ECE), None)) is not None:
        statistics.insert(statistics.index(ece) + 1, Statistic(_ECE_BY_CHANCE, _read_ece_if_calibrated))
    if subjects.reference and not subjects.are_copies:
        if subjects.reference not in subjects.result.models and len(subjects.result.models) > 1:
            statistics.append(_make_change_from_reference(subjects))
        statistics.append(make_statistic(KL, subjects))
    models = subjects.result.models.values()
    if len(models) == 1 and any(model.loss_without_zeros for model in models) and not subjects.are_copies:
        finite = [each for each in statistics if not all(_is_infinite(each.read(model)) for model in models)]
        statistics = [Statistic("log loss of the others", lambda model: model.loss_without_zeros), *finite]
    return list({statistic.label: statistic for statistic in statistics}.values())


def find_headline(subjects: Subjects) -> Statistic | None:
    """Return the figure that is the answer where a lone model has no verdict. The table leaves it out."""
    model, *others = subjects.result.models.values()
    if subjects.are_copies and not others and model.reference and not model.reference.loss_change:
        return list_statistics(subjects)[0]
    if others or subjects.pair or subjects.are_copies or model.calibration:
        return None
    if model.zero_probability and not model.arbitrary_scale:
        return None
    statistics = list_statistics(subjects)
    is_by_log_loss = subjects.metric.name == LOG_LOSS.name
    return next((each for each in statistics if is_by_log_loss and each.label.startswith("perplexity")), statistics[0])


def _read_ece_if_calibrated(model: ModelResult) -> Estimate | None:
    return None if model.ece_if_calibrated is None else Estimate(model.ece_if_calibrated)


def _is_infinite(estimate: Estimate | None) -> bool:
    return estimate is not None and math.isinf(estimate.mean)


def _list_distances(subjects: Subjects) -> list[Statistic]:
    return [
        make_statistic(KL, subjects),
        make_statistic(TOP1_AGREEMENT, subjects),
        _make_change_from_reference(subjects),
    ]


def _make_change_from_reference(subjects: Subjects) -> Statistic:
    """Return the change in perplexity from the reference's or, where that word is not used, the change in log loss."""

    def read_nats(model: ModelResult) -> Estimate | None:
        return model.reference.loss_change if model.reference else None

    # Where the table is short of room, the column of the KL has named the reference.
    against = "" if subjects.max_name and subjects.are_copies else f" vs {subjects.labels[subjects.reference or '']}"
    if subjects.task != "language model":
        return Statistic(f"log loss{against}" if against else "change in log loss", read_nats, signed=True)
    return Statistic(
        f"perplexity{against}", lambda model: (nats := read_nats(model)) and as_perplexity_change(nats), None, "%", True
    )


def _list_perplexities(subjects: Subjects) -> Iterator[Statistic]:
    """Yield the perplexity that the task's field reports, if it has one that holds for all the models."""
    models = subjects.result.models.values()
    if all(model.word_perplexity for model in models):
        yield Statistic("perplexity per word", lambda model: model.word_perplexity)
    elif subjects.task == "strings" and all(model.bits_per_byte for model in models):
        yield Statistic(
            "perplexity per byte",
            lambda model: model.bits_per_byte and exponentiate(scale(model.bits_per_byte, math.log(2))),
        )
    elif subjects.task not in ("classifier", "recommender") and subjects.metric is not BITS_PER_BYTE:
        yield Statistic("perplexity", lambda model: model.perplexity)
        if len(models) == 1 and not subjects.pair:
            yield make_statistic(BITS_PER_BYTE, subjects)


def speaks_of_perplexity(subjects: Subjects, metric: Metric) -> bool:
    """Return whether a sentence gives a difference in this metric as a change in perplexity."""
    return subjects.task == "language model" and metric.name == LOG_LOSS.name
