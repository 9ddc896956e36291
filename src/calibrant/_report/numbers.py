"""Numbers and users' text as they are shown."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from calibrant._analysis.metrics import Metric, describe_metric
from calibrant._core.results import Estimate, Result

MISSING = "n/a"


def safe(text: object) -> str:
    """Users' text with control, direction and surrogate characters spelled out, so that no view acts on them."""
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in unsafe else char for char in str(text))


def shortened(text: str, most: int) -> str:
    """Text with its middle left out, if it is too long."""
    return text if len(text) <= most else text[: most // 2 - 1] + "…" + text[-(most // 2) :]


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Names without the owner or folder before their last slash, if that keeps them apart."""
    short = {name: re.sub(r"^[\w.~/-]*/(?=.)", "", name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def number(value: float, decimals: int = 4) -> str:
    """A number with fixed decimals, or in scientific form where those would hide it."""
    if math.isnan(value):
        return MISSING
    if math.isfinite(value) and value and not 10.0 ** (1 - decimals) <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value + 0.0:.{decimals}f}"


def plus_minus(estimate: Estimate | None) -> str:
    """An interval, with enough decimals to show its width. One that is not symmetric is given by its ends."""
    if estimate is None:
        return MISSING
    half = (estimate.high - estimate.low) / 2
    if not half > 0:
        return number(estimate.mean)
    if abs(estimate.high - estimate.mean - half) > 1e-3 * half:
        return figures(estimate)
    decimals = min(max(4, 1 - math.floor(math.log10(min(half, 1)))), 7)
    return f"{number(estimate.mean, decimals)} ± {number(half, decimals)}"


def ratio(value: float) -> str:
    if 0.01 <= value < 100 or value in (0, math.inf):
        return f"{value:.2f}"
    if math.isnan(value):
        return MISSING
    if 100 <= value < 1e5:
        return f"{value:.0f}"
    return f"{value:.1e}".replace("+0", "").replace("+", "").replace("-0", "-")


def bounds(estimate: Estimate) -> str:
    """A ratio or a perplexity, with the ends of its interval."""
    if math.isnan(estimate.low) or estimate.low == estimate.high:
        return ratio(estimate.mean)
    return f"{ratio(estimate.mean)} ({ratio(estimate.low)} to {ratio(estimate.high)})"


def figures(estimate: Estimate, *, share: bool = False) -> str:
    """A small quantity, or a share as a percentage, with the ends of its interval."""

    def shown(value: float) -> str:
        if share:
            return f"{value:.2%}" if value >= 1e-3 else percent(value)
        return f"{value:#.3g}".removesuffix(".") if value else "0"

    if math.isnan(estimate.mean):
        return MISSING
    if estimate.low == estimate.mean == 0 < estimate.high:
        return f"under {shown(estimate.high)}"
    ends = f" ({shown(estimate.low)} to {shown(estimate.high)})" if estimate.low < estimate.high else ""
    return shown(estimate.mean) + ends


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-4 else f"{100 * share:.1g}%".replace("-0", "-")


def change(estimate: Estimate | None, *, ends: bool = True) -> str:
    """A relative change as a percentage."""

    def shown(value: float) -> str:
        return f"{value:+,.0%}" if 1 <= abs(value) < 1e4 else f"{100 * value:+.3g}%"

    if estimate is None or math.isnan(estimate.mean):
        return MISSING
    known = ends and estimate.low < estimate.high
    return shown(estimate.mean) + (f" ({shown(estimate.low)} to {shown(estimate.high)})" if known else "")


def listed(names: Sequence[str], most: int = 3) -> str:
    *others, last = names if len(names) <= most else [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}" + ("" if count == 1 else "s")


def metric_in(result: Result, name: str) -> Metric:
    """Return the loss or the metric that a name in a result stands for."""
    return describe_metric(name, result.settings["losses"])


def format_value(metric: Metric, estimate: Estimate | None) -> str:
    """Return a metric's value with its interval, in the metric's own format."""
    if estimate is None or metric.format == "decimals":
        return plus_minus(estimate)
    return figures(estimate, share=metric.format == "percent")


def format_mean(metric: Metric, estimate: Estimate | None) -> str:
    """Return a metric's value without its interval."""
    return format_value(metric, estimate and Estimate(estimate.mean))


def format_difference(metric: Metric, difference: Estimate | None) -> str:
    """Return a difference in a metric with its interval. A difference of percentages is in percentage points."""
    if difference is None or metric.format != "percent" or math.isnan(difference.mean):
        return plus_minus(difference)
    ends = f" ({100 * difference.low:.3g} to {100 * difference.high:.3g})" if difference.low < difference.high else ""
    return f"{100 * difference.mean:.3g}{ends} points"
