"""The plots of slices and of classes."""

import numpy as np
from matplotlib.axes import Axes

from calibrant._analysis.metrics import Metric
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import POSITION
from calibrant._core.results import ClassAudit, ClassRow, Estimate, Result, Slice, negate_estimate
from calibrant._report.formatting import list_metric_names, look_up_metric
from calibrant._report.plots.drawing import (
    BLUE,
    GREY,
    LIGHT_GREY,
    RED,
    clip_ratios,
    draw_intervals,
    draw_legend,
    draw_placeholder,
    escape_label,
    label_ratio_axis,
    select_loss,
    select_models,
)
from calibrant._report.screen.subjects import Subjects
from calibrant._report.sections import slice_text

_MAX_SLICES = 20
_MAX_SERIES = 4
_MAX_GROUPS = 20
_MAX_CLASSES = 8


def validate_field(result: Result, by: str) -> None:
    """Refuse a field that the result has no slices by."""
    if not any(part.by == by for part in result.slices):
        raise CalibrantError(f"the result has no slices by {quote(by)}; evaluate with by={quote(by)}")


def draw_slices(ax: Axes, result: Result, *, model: str | None, loss: str | None, by: str | None) -> None:
    """Draw each model's difference from the baseline in each slice or, if none is compared, its own value."""
    if not result.slices:
        draw_placeholder(ax, "No slices: evaluate with by=")
        return
    field = next(field for field in slice_text.group_by_field(result) if by in (None, field.name))
    parts = field.slices[:_MAX_SLICES]
    if field.name == POSITION:
        parts.sort(key=slice_text.parse_first_position)
    names = select_models(result, model)
    compared = {name: metric for name, metric in field.choose_comparison_metrics().items() if name in names}
    subjects = Subjects(result)
    preferred = [metric.name for metric in (subjects.slice_metric, *compared.values(), field.choose_metric(names[0]))]
    metric = look_up_metric(result, select_loss(loss, list(dict.fromkeys([*preferred, *list_metric_names(result)]))))

    labels = subjects.labels
    series: dict[str, list[Estimate | None]] = {}
    baseline = subjects.pair[1] if subjects.pair else field.baseline
    if (compared or subjects.pair) and not metric.needs_reference:
        for name in [name for name in names if name != baseline][:_MAX_SERIES]:
            series[escape_label(labels[name])] = [
                _find_change(subjects, part, name, baseline, metric) for part in parts
            ]
        ax.axvline(0, color=GREY, lw=0.8)
        side = "below" if metric.higher_is_better else "above"
        meaning = f"minus that of {escape_label(labels[baseline], 20)} ({side} 0 is worse)"
    else:
        for name in names[:_MAX_SERIES]:
            series[escape_label(labels[name])] = [slice_text.get_slice_estimate(part, name, metric) for part in parts]
        side = "higher" if metric.higher_is_better else "lower"
        meaning = f"({side} is {'nearer' if metric.needs_reference else 'better'})"
    draw_intervals(ax, [escape_label(slice_text.label_slice(part), 22) for part in parts], series)
    if len(field.slices) > _MAX_SLICES:
        meaning += f"\nthe worst {_MAX_SLICES} of {len(field.slices)} slices"
    ax.set(xlabel=f"{escape_label(metric.label)} {meaning}", ylabel=escape_label(field.name))


def _find_change(subjects: Subjects, part: Slice, name: str, baseline: str, metric: Metric) -> Estimate | None:
    """Return a model's raw figure minus the baseline's in a slice."""
    for pair in part.comparisons:
        if pair.loss == metric.name and {pair.a, pair.b} == {name, baseline} and pair.raw_difference:
            return pair.raw_difference if pair.a == name else negate_estimate(pair.raw_difference)
    return subjects.contrast(part, name, baseline, metric).change


def _choose_class_rows(audit: ClassAudit) -> tuple[list[ClassRow], list[ClassRow]]:
    """Return the groups and the classes to draw.

    Of too many groups the flagged ones come first, and of too many classes only flagged ones are kept.
    """
    groups = list(audit.groups)
    if len(groups) > _MAX_GROUPS:
        groups = sorted(groups, key=lambda row: row.status != "outside")[:_MAX_GROUPS]
    classes = list(audit.items)
    if len(classes) > _MAX_CLASSES:
        classes = slice_text.find_flagged_classes(classes)[:_MAX_CLASSES]
    return groups, classes


def draw_classes(ax: Axes, result: Result, model: str | None) -> None:
    """Draw observed over expected for one model's groups of classes, and for the classes that are most off."""
    audits = (result.models[name].classes for name in select_models(result, model))
    audit = next(filter(None, audits), None)
    if audit is None:
        draw_placeholder(ax, "No classes: evaluate with by='class'")
        return
    groups, classes = _choose_class_rows(audit)
    rows = [*groups, *classes]
    mean, low, high = clip_ratios([row.ratio for row in rows])
    tolerance = result.settings["tolerance"]
    ax.axvspan(1 - tolerance, 1 + tolerance, color=LIGHT_GREY, lw=0, label=f"within {tolerance:.0%}")
    for index, row in enumerate(rows):
        colour, fill = (RED, RED) if row.status == "outside" else (BLUE, "white")
        ax.plot([low[index], high[index]], [index, index], color=colour, lw=1.5)
        ax.plot(mean[index], index, color=colour, marker="s" if index < len(groups) else "o", ms=5, mfc=fill)
    ax.plot([], [], color=BLUE, marker="s", mfc="white", ls="", label="group")
    if classes:
        ax.plot([], [], color=BLUE, marker="o", mfc="white", ls="", label="class")

    labels = [escape_label(row.name, 32) for row in groups] + [escape_label(repr(row.name), 24) for row in classes]
    ax.set_yticks(range(len(rows)), labels, fontsize=8)
    in_view = np.append(mean[np.isfinite(mean)], (0.6, 1.6))  # The axis always has room on both sides of 1.
    ax.set(
        xscale="log",
        xlim=(in_view.min() / 1.6, in_view.max() * 1.6),
        ylim=(len(rows) - 0.4, -0.6),
        xlabel="observed / expected\n(filled marks are flagged)",
    )
    label_ratio_axis(ax.xaxis, narrow=in_view.max() / in_view.min() < 30)
    draw_legend(ax)
