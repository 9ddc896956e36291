"""Figures with no more digits than their intervals support."""

import math

from calibrant._core.results import Estimate, exponentiate
from calibrant._report.formatting import MAX_SYMMETRIC_RATIO, format_limits

_MAX_DECIMALS = 7
_LARGE = 1e6  # A larger number is written with an exponent.


def count_decimals(value: float, figures: int) -> int:
    """Return the decimals that show this many significant figures of a number."""
    return max(figures - 1 - math.floor(math.log10(abs(value))), 0) if 0 < abs(value) < math.inf else 0


def choose_decimals(estimate: Estimate) -> int:
    """Return the decimals that show two figures of an interval's half-width or, without one, three of the value."""
    half_width = (estimate.high - estimate.low) / 2
    return count_decimals(half_width, 2) if 0 < half_width < math.inf else count_decimals(estimate.mean, 3)


def choose_decimals_of_change(change: Estimate) -> int:
    """Return the same, but one fewer for a half-width that starts with 4 or more, and more where an end would be 0."""
    decimals = choose_decimals(change)
    fewest = decimals - 1 if decimals and (change.high - change.low) / 2 * 10**decimals >= 40 else decimals
    ends = [end for end in (change.low, change.high) if end and math.isfinite(end)]
    return next(
        (count for count in range(fewest, decimals + 2) if all(round(end, count) for end in ends)), decimals + 2
    )


def scale(estimate: Estimate, factor: float) -> Estimate:
    return Estimate(factor * estimate.mean, factor * estimate.low, factor * estimate.high)


def write_number(value: float, decimals: int | None = None, *, signed: bool = False) -> str:
    """Return a number with these decimals, which by default show at least three significant figures."""
    if decimals is None:
        decimals = max(count_decimals(value, 3), 3 if 0 < abs(value) < 10 else 0)
    sign = "+" if signed and value else ""
    if value and (decimals > _MAX_DECIMALS or abs(value) >= _LARGE):
        return f"{value:{sign}.3g}"
    return f"{value + 0.0:{sign},.{min(decimals, _MAX_DECIMALS)}f}"


def write_estimate(estimate: Estimate, unit: str = "", *, signed: bool = False, with_ends: bool = False) -> str:
    """Return "0.444 ± 0.065" or, for a difference or an interval that is not symmetric, "0.44 (0.38, 0.52)"."""
    if math.isnan(estimate.mean):
        return format_limits(estimate, lambda value: write_number(value) + unit)
    decimals = choose_decimals_of_change(estimate) if signed or with_ends else choose_decimals(estimate)
    mean = write_number(estimate.mean, decimals, signed=signed) + unit
    if not (estimate.low < estimate.high and math.isfinite(estimate.mean)):
        return mean
    shorter, longer = sorted((estimate.mean - estimate.low, estimate.high - estimate.mean))
    if not (signed or with_ends) and longer <= MAX_SYMMETRIC_RATIO * shorter:
        return f"{mean} ± {write_number(longer, decimals)}"
    low, high = (write_number(end, decimals, signed=signed) for end in (estimate.low, estimate.high))
    return f"{mean} ({low}, {high})"


def write_roughly(value: float) -> str:
    """Return a positive number to two significant figures, as a sentence gives it."""
    return write_number(value, count_decimals(float(f"{value:.2g}"), 2))


def as_perplexity_change(nats: Estimate) -> Estimate:
    """Return a difference in log loss as the percentage by which perplexity changes."""
    ratio = exponentiate(nats)
    return scale(Estimate(ratio.mean - 1, ratio.low - 1, ratio.high - 1), 100)


def describe_percentage_change(change: Estimate) -> str:
    """Return "38% lower (21% to 51%)" or, if the interval holds 0, "between 1.2% lower and 0.8% higher"."""
    decimals = choose_decimals_of_change(change)
    mean, low, high = (f"{write_number(abs(value), decimals)}%" for value in (change.mean, change.low, change.high))
    side = "lower" if change.mean < 0 else "higher"
    if not change.low < change.high:
        return f"{mean} {side}"
    if change.low < 0 < change.high:
        return f"between {low} lower and {high} higher"
    return f"{mean} {side} ({high} to {low})" if change.mean < 0 else f"{mean} {side} ({low} to {high})"
