"""What a summary is judged by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from calibrant._analysis.metrics import (
    STANDARD_METRICS,
    Metric,
    find_needs,
    list_metric_choices,
    look_up,
    metric_of_loss,
    resolve_metrics,
)
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import EvaluationOptions, GateOptions
from calibrant._core.columns import RowNeeds
from calibrant._core.fields import NO_SLICES, SliceRequest
from calibrant._core.losses import Loss, LossLike, resolve_losses
from calibrant._core.reasons import Reason
from calibrant._core.totals import Origin
from calibrant._stats.intervals import Level


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """The options of an evaluation, with each name resolved to the loss or the metric that it stands for."""

    losses: list[Metric]
    metrics: list[Metric]  # those that were asked for beside the losses
    rank_by: Metric | None  # a member of either list, if the user chose one
    takes_default_metrics: bool = False  # whether the scores are still to add their own, as none was asked for
    evaluation_options: EvaluationOptions = field(default_factory=EvaluationOptions)
    gates: GateOptions = field(default_factory=GateOptions)
    anytime: bool = False  # whether the intervals hold however the run was stopped
    slice_request: SliceRequest = NO_SLICES
    class_groups: Mapping[str, str] | None = None

    @classmethod
    def of(
        cls,
        losses: LossLike | Iterable[LossLike],
        options: EvaluationOptions | None = None,
        by: str | Iterable[str] | None = None,
        class_groups: Mapping[str, str] | None = None,
        metric_names: str | Iterable[str] | None = None,
    ) -> Self:
        """Return the criteria for options as users give them. A `rank_by` that is no loss is added to the metrics."""
        options = options or EvaluationOptions()
        losses = [losses] if isinstance(losses, str | Loss) else list(losses)
        if misplaced := next(filter(None, map(look_up, losses)), None):
            raise CalibrantError(f"{misplaced.name} is a metric and not a loss; give it with --metric or --rank-by")
        loss_metrics = [metric_of_loss(loss) for loss in resolve_losses(losses)]
        if not loss_metrics:
            raise CalibrantError("there is no loss to evaluate; name at least one")
        slice_request = SliceRequest.of(by)
        if class_groups is not None and not slice_request.classes:
            raise CalibrantError("--class-groups is for the audit by class; give --by class too")

        metrics = resolve_metrics(metric_names)
        rank_by = None
        if options.rank_by is not None:
            rank_by = _find_rank_by(options.rank_by, loss_metrics)
            if rank_by.loss is None and rank_by not in metrics:
                metrics.append(rank_by)
        return cls(
            losses=loss_metrics,
            metrics=metrics,
            rank_by=rank_by,
            takes_default_metrics=metric_names is None,
            evaluation_options=options,
            slice_request=slice_request,
            class_groups=class_groups,
        )

    @property
    def level(self) -> Level:
        """The significance level of a single interval, before any correction for the number of intervals."""
        return Level(1 - self.evaluation_options.confidence, self.anytime)

    @property
    def needs(self) -> RowNeeds:
        """What scoring must keep of each row."""
        return find_needs((metric.loss for metric in self.losses if metric.loss), self.metrics)

    def with_default_metrics(self, origins: Iterable[Origin]) -> Self:
        """Return the criteria with the metrics that all of the scores have by default, unless others were asked for."""
        if not self.takes_default_metrics:
            return self
        first, *others = (origin.metrics for origin in origins)
        shared = [name for name in first if all(name in names for names in others)]
        taken = {loss.name for loss in self.losses}
        defaults = resolve_metrics(name for name in shared if name not in taken)
        return replace(self, metrics=list(dict.fromkeys((*defaults, *self.metrics))), takes_default_metrics=False)

    def metric_named(self, name: str) -> Metric:
        """Return the loss or the metric behind a name in the result."""
        return next(metric for metric in (*self.losses, *self.metrics, *STANDARD_METRICS) if metric.name == name)


def _find_rank_by(name: object, losses: list[Metric]) -> Metric:
    """Return the loss or the metric that the user ranks by, and refuse one that can have no winner."""
    if not isinstance(name, str):
        raise CalibrantError(f"rank_by is {quote(name)}; give one name, as a string")
    metric = next((loss for loss in losses if loss.name == name), None) or look_up(name)
    if metric is None:
        choices = ", ".join([*(loss.name for loss in losses), list_metric_choices()])
        raise CalibrantError(f"--rank-by is {quote(name)}; choose from {choices}, or add it with --loss")
    if metric.interval == "none":
        raise CalibrantError(f"{Reason.BIASED.explain(loss=name)}; rank by brier, or gate with --fail-if-miscalibrated")
    if not metric.has_direction:
        raise CalibrantError(
            f"it is not known whether more is better; give --rank-by {name}:higher or --rank-by {name}:lower"
        )
    return metric
