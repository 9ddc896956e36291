"""Formatting of numbers, intervals and users' text, which all the views share."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from calibrant._analysis.metrics import Metric, describe_metric
from calibrant._core.provenance import ModelSize
from calibrant._core.results import Estimate, Result

MISSING = "n/a"
MAX_SYMMETRIC_RATIO = 1.1  # of an interval's longer side to its shorter, for it to be written with ±
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # control, format, surrogate, and line or paragraph separator


_JOINERS = "\u200c\u200d"  # Persian and Indic spellings need these, and no view acts on them.


def sanitise(text: object) -> str:
    """Return text with its control, direction and surrogate characters spelt out, so that no view acts on them."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES and char not in _JOINERS else char
        for char in str(text)
    )


def shorten(text: str, max_length: int) -> str:
    """Return text with its middle left out if it is too long."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def shorten_names(names: Iterable[str]) -> dict[str, str]:
    """Map each model's name to the part after its last slash, or to itself if two of those parts are the same."""
    labels = {name: re.sub(r"^[\w.~/-]*/(?=.)", "", name) for name in names}
    return labels if len(set(labels.values())) == len(labels) else {name: name for name in labels}


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Return distinct names of at most this length. Long ones first lose the words that all start or end with."""
    words = [re.findall(r"[\W_]*[^\W_]+|[\W_]+$", name) for name in names]
    start, end = (
        len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))
        for rows in (words, [each[::-1] for each in words])
    )
    short = []
    for name, each in zip(names, words, strict=True):
        middle = "".join(each[start : len(each) - end])[1 if start else 0 :]
        marked = f"{'…' if start else ''}{middle}{'…' if end else ''}" if middle else name
        short.append(name if len(name) <= max_length else shorten(marked, max_length))
    if len(set(short)) < len(short):
        return [f"{number}:{shorten(name, max_length - 2)}" for number, name in enumerate(short, 1)]
    return short


def join_names(names: Sequence[str], max_names: int = 3) -> str:
    """Return names as a phrase such as "a and b" or "a, b, c and 2 more"."""
    if len(names) > max_names:
        names = [*names[:max_names], f"{len(names) - max_names} more"]
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def format_count(count: int, unit: str) -> str:
    """Return a phrase such as "1 document" or "1,200 documents"."""
    return f"{count:,} {unit}" + ("" if count == 1 else "s")


def format_size(size: ModelSize | None) -> str:
    """Return a size to three figures, in powers of 1,000, as "145 MB"."""
    if size is None:
        return ""
    rounded = float(f"{size.bytes:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 4)
    return f"{rounded / 1000**power:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def format_number(value: float, decimals: int = 4) -> str:
    """Return a number with fixed decimals or, if it is very small or very large, to three significant figures."""
    if math.isnan(value):
        return MISSING
    if math.isfinite(value) and value and not 10.0 ** (1 - decimals) <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value + 0.0:.{decimals}f}"  # adding 0 turns -0 into 0


def format_percent(share: float) -> str:
    """Return a share as a percentage with three significant figures, or with one if it is under 0.01%."""
    return f"{100 * share:.3g}%" if share >= 1e-4 else f"{100 * share:.1g}%".replace("-0", "-")


def format_ratio(value: float) -> str:
    """Return a ratio or a perplexity in a few characters, whatever its size."""
    if 0.01 <= value < 100 or value in (0, math.inf):
        return f"{value:.2f}"
    if math.isnan(value):
        return MISSING
    if 100 <= value < 1e5:
        return f"{value:.0f}"
    return f"{value:.1e}".replace("+0", "").replace("+", "").replace("-0", "-")  # 1.2e+05 becomes 1.2e5


def format_limits(estimate: Estimate, format_one: Callable[[float], str]) -> str:
    """Return a figure that has no mean, as in "at least 1.04"."""
    if not math.isfinite(estimate.low):
        return f"at most {format_one(estimate.high)}" if math.isfinite(estimate.high) else MISSING
    low = format_one(estimate.low)
    return f"{low} to {format_one(estimate.high)}" if math.isfinite(estimate.high) else f"at least {low}"


def format_ratio_interval(estimate: Estimate) -> str:
    """Return a ratio or a perplexity with the ends of its interval, as in "1.04 (0.89 to 1.21)"."""
    if math.isnan(estimate.mean):
        return format_limits(estimate, format_ratio)
    if math.isnan(estimate.low) or estimate.low == estimate.high:
        return format_ratio(estimate.mean)
    return f"{format_ratio(estimate.mean)} ({format_ratio(estimate.low)} to {format_ratio(estimate.high)})"


def format_estimate(estimate: Estimate | None) -> str:
    """Return "mean ± half-width", with enough decimals to show the width.

    The half-width is the longer side. An interval whose sides differ by over a tenth is written "mean (low to high)".
    With no interval, the mean stands alone.
    """
    if estimate is None:
        return MISSING
    if math.isnan(estimate.mean):
        return format_limits(estimate, format_number)
    shorter, longer = sorted((estimate.mean - estimate.low, estimate.high - estimate.mean))
    if not longer > 0:
        return format_number(estimate.mean)
    for_two_significant_figures = 1 - math.floor(math.log10(min(longer, 1)))
    if longer <= MAX_SYMMETRIC_RATIO * shorter:
        decimals = min(max(for_two_significant_figures, 4), 7)
        return f"{format_number(estimate.mean, decimals)} ± {format_number(longer, decimals)}"
    decimals = min(max(for_two_significant_figures, 3), 7)
    mean, low, high = (f"{value + 0.0:.{decimals}f}" for value in (estimate.mean, estimate.low, estimate.high))
    fits_in_decimals = longer > 1e-6 and max(longer, abs(estimate.mean)) < 1e6
    return f"{mean} ({low} to {high})" if fits_in_decimals else format_significant(estimate)


def format_significant(estimate: Estimate, *, as_percent: bool = False) -> str:
    """Return "mean (low to high)", to three significant figures or as percentages.

    A mean of 0 whose interval starts there is written as in "under 0.002".
    """

    def format_one(value: float) -> str:
        if as_percent:
            return f"{value:.2%}" if value >= 1e-3 else format_percent(value)
        return f"{value:#.3g}".removesuffix(".") if value else "0"

    if math.isnan(estimate.mean):
        return format_limits(estimate, format_one)
    if estimate.low == estimate.mean == 0 < estimate.high:
        return f"under {format_one(estimate.high)}"
    ends = f" ({format_one(estimate.low)} to {format_one(estimate.high)})" if estimate.low < estimate.high else ""
    return format_one(estimate.mean) + ends


def format_change(change: Estimate | None, *, with_interval: bool = True) -> str:
    """Return a relative change as a signed percentage."""

    def format_one(value: float) -> str:
        return f"{value:+,.0%}" if 1 <= abs(value) < 1e4 else f"{100 * value:+.3g}%"

    if change is None or math.isnan(change.mean):
        return MISSING
    if with_interval and change.low < change.high:
        return f"{format_one(change.mean)} ({format_one(change.low)} to {format_one(change.high)})"
    return format_one(change.mean)


def look_up_metric(result: Result, name: str) -> Metric:
    """Return the loss or the metric that a name in a result stands for."""
    return describe_metric(name, result.settings["losses"])


def list_metric_names(result: Result) -> list[str]:
    """Return the names of the losses and then of the other metrics that were asked for."""
    return [*result.settings["losses"], *result.settings.get("metrics", ())]


def format_value(metric: Metric, estimate: Estimate | None) -> str:
    """Return a metric's value with its interval, in the metric's own format."""
    if estimate is None or metric.format == "decimals":
        return format_estimate(estimate)
    return format_significant(estimate, as_percent=metric.format == "percent")


def format_mean(metric: Metric, estimate: Estimate | None) -> str:
    """Return a metric's value without its interval."""
    return (
        MISSING
        if estimate is None
        else format_value(metric, estimate if math.isnan(estimate.mean) else Estimate(estimate.mean))
    )


def format_difference(metric: Metric, difference: Estimate | None) -> str:
    """Return a difference in a metric with its interval. A difference of percentages is in percentage points."""
    if difference is None or metric.format != "percent" or math.isnan(difference.mean):
        return format_estimate(difference)
    ends = f" ({100 * difference.low:.3g} to {100 * difference.high:.3g})" if difference.low < difference.high else ""
    return f"{100 * difference.mean:.3g}{ends} points"
