"""What the plots share. Series differ in marker and dashes as well as in Okabe and Ito's colours."""

import math
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, NullFormatter

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.results import Estimate, Result
from calibrant._report.formatting import sanitise, shorten

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
BLUE, RED = _COLOURS[:2]
GREY = "#555555"
LIGHT_GREY = "#DDDDDD"
_MARKERS = "os^DvPX*"
_DASHES = ("-", "--", "-.", ":")
_MAX_RATIO = 100.0


def escape_label(label: object, max_length: int = 30) -> str:
    """Return a user's text, shortened, with nothing that Matplotlib reads as mathematics or as a hidden label."""
    text = shorten(sanitise(label), max_length).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def cycle_styles(skip: int = 0) -> Iterator[tuple[str, str, str]]:
    """Yield a colour, a marker and a line style for each series, without end."""
    return islice(zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES), strict=False), skip, None)


def draw_placeholder(ax: Axes, message: str) -> None:
    """Say why there is nothing to plot, in place of the axes."""
    ax.text(0.5, 0.5, message, ha="center", va="center", transform=ax.transAxes, color=GREY)
    ax.set_axis_off()


def draw_legend(ax: Axes) -> None:
    ax.legend(frameon=False, fontsize=8, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)


def select_models(result: Result, model: str | None) -> list[str]:
    """Return the one model that was asked for, or else all of them."""
    if model is None:
        return list(result.models)
    if model not in result.models:
        raise CalibrantError(f"there is no model {quote(model)}; choose from {', '.join(map(quote, result.models))}")
    return [model]


def select_loss(loss: str | None, available: list[str]) -> str:
    """Return the loss that was asked for, or else the first."""
    if loss is not None and loss not in available:
        raise CalibrantError(f"the result has no loss {quote(loss)}; choose from {', '.join(available)}")
    return loss or available[0]


def clip_ratios(ratios: list[Estimate]) -> Array:
    """Return the means, the lower ends and the upper ends, shaped (3, ratios), within the range that a plot shows."""
    return np.clip([(ratio.mean, ratio.low, ratio.high) for ratio in ratios], 1 / _MAX_RATIO, _MAX_RATIO).T


def label_ratio_axis(axis: Axis, *, narrow: bool) -> None:
    """Label a logarithmic axis of clipped ratios. A `narrow` one also gets labels at 2 and 5 in each decade."""
    signs = {_MAX_RATIO: "≥ ", 1 / _MAX_RATIO: "≤ "}
    axis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{signs.get(round(ratio, 6), '')}{ratio:g}"))
    if narrow:
        axis.set_minor_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}" if f"{ratio:e}"[0] in "25" else ""))
    else:
        axis.set_minor_formatter(NullFormatter())


def draw_intervals(
    ax: Axes, labels: list[str], series: dict[str, list[Estimate | None]], *, dodge: bool = True
) -> None:
    """Draw one row for each label, with a mark and an interval for each series.

    With `dodge`, the series are spread out within a row so that they do not overlap. A mean that is not finite is
    written as a word at the edge.
    """
    series = {name: estimates for name, estimates in series.items() if any(estimates)}
    has_marks = False
    styles = cycle_styles()
    for index, (name, estimates) in enumerate(series.items()):
        colour, marker, _ = next(styles)
        step = min(0.3, 0.8 / len(series)) if dodge else 0.0
        heights = np.arange(len(labels)) + step * (index - (len(series) - 1) / 2)
        ax.plot([], [], color=colour, marker=marker, ms=5, label=name)  # draws nothing but an entry in the legend
        for y, estimate in zip(heights, estimates, strict=True):
            if estimate and math.isfinite(estimate.mean):
                ax.plot([estimate.low, estimate.high], [y, y], color=colour, lw=1.5)
                ax.plot(estimate.mean, y, color=colour, marker=marker, ms=5)
                has_marks = True
            elif estimate:
                word = "undefined" if math.isnan(estimate.mean) else f"{estimate.mean}"
                x, side = (0.02, "left") if estimate.mean < 0 else (0.98, "right")
                ax.text(x, y, word, transform=ax.get_yaxis_transform(), ha=side, va="center", color=colour)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.set_ylim(len(labels) - 0.4, -0.6)  # reversed, to put the first row at the top
    ax.locator_params(axis="x", nbins=5)
    if not has_marks:
        ax.set_xticks([])
    draw_legend(ax)
