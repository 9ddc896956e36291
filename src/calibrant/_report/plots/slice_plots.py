"""The plots of slices and of classes."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from calibrant._analysis.models import estimate_of
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import POSITION
from calibrant._core.results import Estimate, Result, Slice, negated
from calibrant._report.numbers import metric_in, short_names
from calibrant._report.plots.drawing import (
    BLUE,
    RED,
    chosen_loss,
    clipped,
    intervals,
    label_ratios,
    legend,
    models_named,
    nothing,
    plain_text,
)
from calibrant._report.sections import slice_text

_SLICES = 20
_SERIES = 4
_CLASSES = 8


def only_by(result: Result, by: str) -> Result:
    if not (own := tuple(item for item in result.slices if item.by == by)):
        raise CalibrantError(f"the result has no slices by {quote(by)}; evaluate with by={quote(by)}")
    return replace(result, slices=own)


def _start(item: Slice) -> float:
    start = (item.value or "").partition("-")[0]
    return float(start) if start.isdecimal() else np.inf


def slices(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Each model's difference from the first in each slice or, without such, its own loss. Positions are in order."""
    if not result.slices:
        return nothing(ax, "No slices: evaluate with by=")
    field, first, short = slice_text.fields_of(result)[0], next(iter(result.models)), short_names(result.models)
    shown = sorted(field.slices, key=_start) if field.name == POSITION else field.slices
    names = models_named(result, model)
    leads = {name: lead for name in names if (lead := field.lead(first, name))}
    known = [metric.name for metric in (*leads.values(), field.own_metric(names[0]))]
    known += [*result.settings["losses"], *result.settings.get("metrics", ())]
    loss, shown = chosen_loss(loss, list(dict.fromkeys(known))), shown[:_SLICES]
    metric = metric_in(result, loss)
    series: dict[str, list[Estimate | None]] = {}
    for name in list(leads)[:_SERIES]:
        pairs = {item.value: pair.raw_difference for item, pair in field.against_first(first, name, loss)}
        series[plain_text(short[name])] = [
            gap and negated(gap) for gap in map(pairs.get, (item.value for item in shown))
        ]
    for name in () if leads else names[:_SERIES]:
        series[plain_text(short[name])] = [
            estimate_of(item.models[name], metric) if name in item.models else None for item in shown
        ]
    if leads:
        ax.axvline(0, color="#555555", lw=0.8)
    intervals(ax, [plain_text(slice_text.label(item), 22) for item in shown], series)
    what = plain_text(metric.label)
    worse, better = ("below", "higher") if metric.higher_is_better else ("above", "lower")
    text = (
        f"{what} minus that of {plain_text(short[first], 20)} ({worse} 0 is worse)"
        if leads
        else f"{what} ({better} is better)"
    )
    ax.set(
        xlabel=text + (f"\nthe worst {_SLICES} of {len(field.slices)} slices" if len(field.slices) > _SLICES else ""),
        ylabel=plain_text(field.name),
    )
    return None


def classes(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Observed over expected for one model's groups of classes, and for the classes that are most off."""
    found = next((audit for name in models_named(result, model) if (audit := result.models[name].classes)), None)
    if found is None:
        return nothing(ax, "No classes: evaluate with by='class'")
    tolerance, groups = result.settings["tolerance"], list(found.groups)
    if len(groups) > _SLICES:
        groups = sorted(groups, key=lambda row: row.status != "outside")[:_SLICES]
    flagged = slice_text.flagged_classes(found.items)
    items = list(found.items) if len(found.items) <= _CLASSES else flagged[:_CLASSES]
    rows = [*groups, *items]
    mean, low, high = clipped([row.ratio for row in rows])
    ax.axvspan(1 - tolerance, 1 + tolerance, color="#DDDDDD", lw=0, label=f"within {tolerance:.0%}")
    for at, row in enumerate(rows):
        colour = RED if row.status == "outside" else BLUE
        ax.plot([low[at], high[at]], [at, at], color=colour, lw=1.5)
        ax.plot(
            mean[at],
            at,
            color=colour,
            marker="s" if at < len(groups) else "o",
            ms=5,
            mfc=colour if row.status == "outside" else "white",
        )
    for marker, name in (("s", "group"), ("o", "class"))[: 2 if items else 1]:
        ax.plot([], [], color=BLUE, marker=marker, mfc="white", ls="", label=name)
    labels = [plain_text(row.name, 32) for row in groups] + [plain_text(repr(row.name), 24) for row in items]
    ax.set_yticks(range(len(rows)), labels, fontsize=8)
    known = np.append(mean[np.isfinite(mean)], (0.6, 1.6))
    ax.set(
        xscale="log",
        xlim=(known.min() / 1.6, known.max() * 1.6),
        ylim=(len(rows) - 0.4, -0.6),
        xlabel="observed / expected\n(filled marks are flagged)",
    )
    label_ratios(ax.xaxis, narrow=known.max() / known.min() < 30)
    legend(ax)
    return None
