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
from calibrant._report.numbers import safe, shortened

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
BLUE, RED = _COLOURS[:2]
_RATIO_LIMIT = 100.0
_MARKERS = "os^DvPX*"
_DASHES = ("-", "--", "-.", ":")


def plain_text(label: object, most: int = 30) -> str:
    """A user's text, short, and with nothing in it read as mathematics or as a hidden legend entry."""
    text = shortened(safe(label), most)
    text = text.replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def styles(skip: int = 0) -> Iterator[tuple[str, str, str]]:
    return islice(zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES), strict=False), skip, None)


def nothing(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, ha="center", va="center", transform=ax.transAxes, color="#555555")
    ax.set_axis_off()


def legend(ax: Axes) -> None:
    ax.legend(frameon=False, fontsize=8, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)


def models_named(result: Result, model: str | None) -> list[str]:
    if model is not None and model not in result.models:
        raise CalibrantError(f"there is no model {quote(model)}; choose from {', '.join(map(quote, result.models))}")
    return [name for name in result.models if model in (None, name)]


def clipped(ratios: list[Estimate]) -> Array:
    """Rows of their means and ends, within what a plot shows."""
    return np.clip([(ratio.mean, ratio.low, ratio.high) for ratio in ratios], 1 / _RATIO_LIMIT, _RATIO_LIMIT).T


def label_ratios(axis: Axis, *, narrow: bool) -> None:
    limits = {_RATIO_LIMIT: "≥ ", 1 / _RATIO_LIMIT: "≤ "}
    axis.set_major_formatter(FuncFormatter(lambda y, _: f"{limits.get(round(y, 6), '')}{y:g}"))
    axis.set_minor_formatter(
        FuncFormatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "") if narrow else NullFormatter()
    )


def intervals(ax: Axes, labels: list[str], series: dict[str, list[Estimate | None]], *, dodge: bool = True) -> None:
    """One row for each label, with a mark and an interval for each series, which stand apart if they `dodge`."""
    series = {name: values for name, values in series.items() if any(values)}
    drawn = False
    for index, ((name, values), (colour, marker, _)) in enumerate(zip(series.items(), styles(), strict=False)):
        step = min(0.3, 0.8 / len(series)) if dodge else 0.0
        rows = np.arange(len(labels)) + step * (index - (len(series) - 1) / 2)
        ax.plot([], [], color=colour, marker=marker, ms=5, label=name)
        for row, value in zip(rows, values, strict=True):
            if value and math.isfinite(value.mean):
                ax.plot([value.low, value.high], [row, row], color=colour, lw=1.5)
                ax.plot(value.mean, row, color=colour, marker=marker, ms=5)
                drawn = True
            elif value:
                word = "undefined" if math.isnan(value.mean) else f"{value.mean}"
                place, side = (0.02, "left") if value.mean < 0 else (0.98, "right")
                ax.text(place, row, word, transform=ax.get_yaxis_transform(), ha=side, va="center", color=colour)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=5)
    if not drawn:
        ax.set_xticks([])
    legend(ax)


def chosen_loss(loss: str | None, names: list[str]) -> str:
    if loss is not None and loss not in names:
        raise CalibrantError(f"the result has no loss {quote(loss)}; choose from {', '.join(names)}")
    return loss or names[0]
