"""What a result is about: its task's nouns, its models' names, and which model is measured against which."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from calibrant._analysis.compare.comparisons import has_valid_difference
from calibrant._analysis.metrics import LOG_LOSS, Metric
from calibrant._core.provenance import Task
from calibrant._core.reasons import Reason
from calibrant._core.results import Estimate, ModelResult, Rank, Result, Slice, negate_estimate
from calibrant._report.formatting import abbreviate_names, look_up_metric, sanitise, shorten_names
from calibrant._report.nouns import Nouns, choose_nouns, find_common_task

MAX_SLICE_LABEL = 20  # characters, in the answer and in the tables alike
_MAX_PLAIN_NAME = 16  # characters


class Contrast(NamedTuple):
    """One model against another, in all the data or in a slice."""

    change: Estimate | None  # the model's figure minus the other's, or None if that would mislead
    sign: int = 0  # 1 if the model is shown to be better, and -1 if it is shown to be worse
    reason: str | None = None  # why neither can be shown


@dataclass(frozen=True)
class Subjects:
    """A result, read as the answer to a question about its models."""

    result: Result
    max_name: int | None = None  # characters, for a table that has no room for the models' whole names

    @cached_property
    def task(self) -> Task:
        return find_common_task(self.result)

    @cached_property
    def nouns(self) -> Nouns:
        return choose_nouns(self.result)

    @cached_property
    def metric(self) -> Metric:
        """What the models are ranked by."""
        return look_up_metric(self.result, self.result.ranking[0].loss)

    @cached_property
    def slice_metric(self) -> Metric:
        """What slices are judged by. They are not recalibrated, so log loss stands in for a loss that needs that."""
        can_stand_in = LOG_LOSS.name in self.result.settings["losses"]
        return LOG_LOSS if can_stand_in and self.is_recalibrated(self.metric) else self.metric

    @property
    def are_copies(self) -> bool:
        """Whether the question is how near the models are to a reference."""
        return self.metric.needs_reference

    @cached_property
    def reference(self) -> str | None:
        return next((model.reference.name for model in self.result.models.values() if model.reference), None)

    @cached_property
    def ranks(self) -> list[Rank]:
        """The ranking, without the reference itself where the others' distance from it is the question."""
        others = [rank for rank in self.result.ranking if rank.name != self.reference]
        return others if self.are_copies and others else list(self.result.ranking)

    @cached_property
    def is_ranked(self) -> bool:
        """Whether the leader's gap to some other model means anything."""
        leader, *others = self.ranks
        return any(self.contrast(self.result, rank.name, leader.name, self.metric).change for rank in others)

    @cached_property
    def pair(self) -> tuple[str, str] | None:
        """The candidate and its baseline, if the question is whether one model improves on one other.

        The baseline is the first of two models, or the reference of a model that is no copy of it.
        """
        names = list(self.result.models)
        if self.are_copies or len(names) > 2:
            return None
        if len(names) == 2:
            return (names[0], names[1]) if names[1] == self.reference else (names[1], names[0])
        reference = self.result.models[names[0]].reference
        if reference and reference.loss_change and reference.name != names[0] and self.metric.name == LOG_LOSS.name:
            return names[0], reference.name
        return None

    @cached_property
    def labels(self) -> Mapping[str, str]:
        """What each model and the reference are called. Copies with long names lose the part that they share."""
        labels = shorten_names(dict.fromkeys([*self.result.models, *filter(None, [self.reference])]))
        parts = zip(*(re.findall(r"[^-.]*[-.]", label) for label in labels.values()), strict=False)
        shared = "".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, parts))
        ends = {name: label.removeprefix(shared) for name, label in labels.items()}
        are_long = max(map(len, labels.values())) > _MAX_PLAIN_NAME
        if self.are_copies and are_long and all(end[:1].isalpha() for end in ends.values()):
            labels = ends
        texts = list(map(sanitise, labels.values()))
        return dict(zip(labels, abbreviate_names(texts, self.max_name) if self.max_name else texts, strict=True))

    def is_recalibrated(self, metric: Metric) -> bool:
        """Return whether the models are compared by their calibrated values of this loss."""
        return any(pair.loss == metric.name and pair.basis == "calibrated" for pair in self.result.comparisons)

    def contrast(self, part: Result | Slice, name: str, other: str, metric: Metric) -> Contrast:
        """Return how a model differs from another, or from its reference, under a metric."""
        if other not in self.result.models:
            is_known = name in part.models and metric.name == LOG_LOSS.name
            return contrast_with_reference(part.models[name]) if is_known else Contrast(None)
        for pair in part.comparisons:
            if pair.loss == metric.name and (pair.a, pair.b) in ((name, other), (other, name)):
                change = pair.difference if has_valid_difference(pair) or pair.withheld is Reason.NO_DIRECTION else None
                if change is not None and pair.a == other:
                    change = negate_estimate(change)
                return Contrast(change, {name: 1, other: -1}.get(pair.winner or "", 0), pair.reason)
        return Contrast(None)


def contrast_with_reference(model: ModelResult) -> Contrast:
    """Return how a model's log loss differs from its reference's."""
    if model.reference is None:
        return Contrast(None)
    return Contrast(model.reference.loss_change, {"better": 1, "worse": -1, None: 0}[model.reference.loss_verdict])
