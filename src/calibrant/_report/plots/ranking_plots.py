"""The plots of a ranking."""

import math

from matplotlib.axes import Axes

from calibrant._core.results import Result
from calibrant._report.numbers import metric_in, short_names
from calibrant._report.plots.drawing import BLUE, intervals, legend, nothing, plain_text, styles
from calibrant._report.sections import ranking

_LEVELS = 3


def behind(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Each model's gap to the leader."""
    if len(result.ranking) < 2:
        return nothing(ax, "No models to rank")
    short = short_names(result.models)
    series = {
        label: [item.behind_best if item.could_be_best is could else None for item in result.ranking]
        for label, could in (("could be best", True), ("beaten", False))
    }
    ax.axvline(0, color="#555555", lw=0.8)
    intervals(ax, [plain_text(short[item.name], 24) for item in result.ranking], series, dodge=False)
    ax.set_xlabel(f"{plain_text(ranking.measure(result))} behind the best")
    return None


def checkpoints(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """The loss against the number in the models' names. A few other models are drawn as levels."""
    if not (steps := ranking.numbered(result)):
        return nothing(ax, "No three models whose names differ only in a number")
    ax.plot([x for x, _ in steps], [item.value.mean for _, item in steps], color=BLUE, lw=1.2)
    for x, item in steps:
        gap = metric_in(result, item.loss).harm(item.behind_best)  # in the metric's own direction
        ax.plot([x, x], [item.value.mean + end - gap.mean for end in (gap.low, gap.high)], color=BLUE, lw=1.2)
        ax.plot(x, item.value.mean, color=BLUE, marker="o", ms=5.5, mfc=BLUE if item.could_be_best else "white")
    for label, fill in (("could be best", BLUE), ("beaten", "white")):
        ax.plot([], [], color=BLUE, marker="o", mfc=fill, ls="", label=label)
    drawn, short = {item.name for _, item in steps}, short_names(result.models)
    others = [item for item in result.ranking if item.name not in drawn and math.isfinite(item.value.mean)]
    for item, (colour, _, dashes) in zip(others[:_LEVELS], styles(skip=1), strict=False):
        ax.axhline(item.value.mean, color=colour, ls=dashes, lw=1.2, label=plain_text(short[item.name]))
    ax.set(xlabel="number in the name (bars are for the gap to the best)", ylabel=plain_text(ranking.measure(result)))
    ax.locator_params(axis="x", integer=steps[-1][0] - steps[0][0] > 1)
    legend(ax)
    return None
