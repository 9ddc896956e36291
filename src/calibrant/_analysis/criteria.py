"""What a summary is judged by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from calibrant._analysis.metrics import METRICS, STANDARD_METRICS, Metric, find_metric, metric_of_loss
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import EvaluationOptions, GateOptions
from calibrant._core.fields import NO_SLICES, SliceRequest
from calibrant._core.losses import Loss, LossLike, power_sum_exponents, resolve_losses
from calibrant._stats.intervals import Level


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """The options of an evaluation, with each name resolved to the loss or the metric that it stands for."""

    losses: list[Metric]
    metrics: list[Metric]  # those that were asked for beside the losses
    rank_by: Metric | None  # a member of either list, if the user chose one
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
    ) -> Self:
        """Return the criteria for options as users give them. A `rank_by` that is no loss is added to the metrics."""
        options = options or EvaluationOptions()
        losses = [losses] if isinstance(losses, str | Loss) else list(losses)
        for metric in METRICS:
            if metric.name in losses:
                raise CalibrantError(f"{metric.name} is a metric and not a loss; give it with --metric or --rank-by")
        loss_metrics = [metric_of_loss(loss) for loss in resolve_losses(losses)]
        if not loss_metrics:
            raise CalibrantError("there is no loss to evaluate; name at least one")
        slice_request = SliceRequest.of(by)
        if class_groups is not None and not slice_request.classes:
            raise CalibrantError("--class-groups is for the audit by class; give --by class too")

        names = [options.metrics] if isinstance(options.metrics, str) else list(options.metrics or ())
        metrics = [find_metric(name) for name in dict.fromkeys(names)]
        rank_by = None
        if options.rank_by is not None:
            known = {metric.name: metric for metric in (*METRICS, *loss_metrics)}
            if not isinstance(options.rank_by, str):
                raise CalibrantError(f"rank_by is {quote(options.rank_by)}; give one name, as a string")
            if (rank_by := known.get(options.rank_by)) is None:
                raise CalibrantError(
                    f"--rank-by is {quote(options.rank_by)}; choose from {', '.join(known)}, or add it with --loss"
                )
            if rank_by.loss is None and rank_by not in metrics:
                metrics.append(rank_by)
        return cls(
            losses=loss_metrics,
            metrics=metrics,
            rank_by=rank_by,
            evaluation_options=options,
            slice_request=slice_request,
            class_groups=class_groups,
        )

    @property
    def level(self) -> Level:
        """The significance level of a single interval, before any correction for the number of intervals."""
        return Level(1 - self.evaluation_options.confidence, self.anytime)

    @property
    def powers(self) -> list[float]:
        """The k for which the losses need the sum of q ** k over all outcomes."""
        return power_sum_exponents(metric.loss for metric in self.losses if metric.loss)

    def metric_named(self, name: str) -> Metric:
        """Return the loss or the metric behind a name in the result."""
        return next(metric for metric in (*self.losses, *self.metrics, *STANDARD_METRICS) if metric.name == name)
