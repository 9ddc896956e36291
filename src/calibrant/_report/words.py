"""A result in words, and numbers as they are shown."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Iterator

from calibrant._analysis.result import Bucket, Comparison, Estimate, ModelResult, Result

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
    short = {name: name.rpartition("/")[2] or name for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def number(value: float, decimals: int = 4) -> str:
    """A number with fixed decimals, or in scientific form where those would hide it."""
    if math.isnan(value):
        return MISSING
    if math.isfinite(value) and value and not 10.0 ** (1 - decimals) <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value + 0.0:.{decimals}f}"


def plus_minus(estimate: Estimate | None) -> str:
    """A symmetric interval, with enough decimals to show its width."""
    if estimate is None:
        return MISSING
    half = (estimate.high - estimate.low) / 2
    if not half > 0:
        return number(estimate.mean)
    decimals = min(max(4, 1 - math.floor(math.log10(min(half, 1)))), 7)
    return f"{number(estimate.mean, decimals)} ± {number(half, decimals)}"


def _short(value: float) -> str:
    if 0.01 <= value < 100 or value in (0, math.inf):
        return f"{value:.2f}"
    return (
        MISSING
        if math.isnan(value)
        else f"{value:.0f}"
        if 100 <= value < 1e5
        else f"{value:.1e}".replace("+0", "").replace("+", "").replace("-0", "-")
    )


def bounds(estimate: Estimate) -> str:
    """A ratio or a perplexity, with the ends of its interval."""
    if math.isnan(estimate.low) or estimate.low == estimate.high:
        return _short(estimate.mean)
    return f"{_short(estimate.mean)} ({_short(estimate.low)} to {_short(estimate.high)})"


def percent(share: float) -> str:
    """A share of the mass."""
    return f"{100 * share:.3g}%" if share >= 1e-4 else f"{100 * share:.1g}%".replace("-0", "-")


def span(bucket: Bucket) -> str:
    """The probabilities that a bucket holds."""
    if bucket.log10_high == -math.inf:
        return "exactly 0"

    def end(value: float, log10: float) -> str:
        return f"{value:g}" if log10 >= -3 or log10 == -math.inf else f"1e{round(log10)}"

    return f"{end(bucket.low, bucket.log10_low)} to {end(bucket.high, bucket.log10_high)}"


def flagged(model: ModelResult) -> list[Bucket]:
    """The buckets outside the tolerance, those with the most misplaced mass first."""
    buckets = model.calibration.buckets if model.calibration else ()
    return sorted((b for b in buckets if b.status == "outside"), key=lambda b: -abs(b.observed - b.expected))


def behind(bucket: Bucket) -> str:
    """The outcomes and the documents behind a flagged bucket."""
    outcomes = ", ".join(repr(shortened(row["outcome"], 40)) for row in bucket.outcomes)
    documents = ", ".join(shortened(row["document"], 24) for row in bucket.documents[:3])
    return safe("; ".join(filter(None, (outcomes, documents and f"documents {documents}"))))


def _margin(estimate: Estimate | None) -> str:
    if estimate is None or estimate.mean >= 0:
        return plus_minus(estimate)
    return plus_minus(Estimate(-estimate.mean, -estimate.high, -estimate.low))


def _pair(item: Comparison) -> str:
    after = " after recalibration" if item.basis == "calibrated" else ""
    best = item.winner or item.better_after_recalibration
    if best:
        other = item.b if best == item.a else item.a
        if item.winner:
            return f"{best} is better than {other}, by {_margin(item.difference)}{after}."
        return f"no winner. {best} is better{after}, by {_margin(item.difference)}, but worse as it stands."
    if item.difference is None:
        return f"{item.reason}." if str(item.reason).startswith("not ") else f"no winner: {item.reason}."
    figure = f"{item.a} minus {item.b} is {plus_minus(item.difference)}{after}"
    return f"no winner: {item.reason}. {figure}." if item.reason else f"no clear difference; {figure}."


def _field(items: list[Comparison]) -> str:
    judged = [item for item in items if item.difference is not None]
    if not judged:
        return _pair(items[0])
    names = list(dict.fromkeys(name for item in judged for name in (item.a, item.b)))
    wins = {name: sum(item.winner == name for item in judged) for name in names}
    beaten = {item.a if item.winner == item.b else item.b for item in judged if item.winner}
    if len(judged) == 1:
        return _pair(judged[0]) + " The other pairs cannot be compared."
    if not beaten:
        return "no pair has a winner."
    rest = "" if len(judged) == len(items) else " that it can be compared with"
    unbeaten = [name for name in names if name not in beaten]
    if len(unbeaten) == 1 and wins[unbeaten[0]] == sum(unbeaten[0] in (item.a, item.b) for item in judged):
        return f"{unbeaten[0]} is better than every other model{rest}."
    losers = ", ".join(name for name in names if name in beaten)
    return f"no single winner. Unbeaten: {', '.join(unbeaten) or 'none'}. Beaten: {losers}."


def _audit(name: str, model: ModelResult, tolerance: float) -> str:
    if model.calibration is None:
        return f"{name} could not be audited."
    if model.calibration.verdict == "calibrated":
        return f"{name} is calibrated: within {tolerance:.0%} on {percent(model.calibration.mass_inside)} of the mass."
    if not (worst := flagged(model)):
        return f"{name} is inconclusive: no bucket is clearly off, but too few are known to be within {tolerance:.0%}."
    if worst[0].expected == 0 and worst[0].log10_high == -math.inf:
        return f"{name} is miscalibrated: it gives probability 0 to {percent(worst[0].observed)} of the data."
    return (
        f"{name} is miscalibrated: outcomes that it gives {span(worst[0])} make up {percent(worst[0].observed)} "
        f"of the data, and it expects {percent(worst[0].expected)}."
    )


def verdicts(result: Result) -> Iterator[tuple[str, str]]:
    """The verdict as labelled sentences: one for each loss, then one for each model's audit."""
    by_loss: dict[str, list[Comparison]] = {}
    for item in result.comparisons:
        by_loss.setdefault(item.loss, []).append(item)
    for loss, items in by_loss.items():
        yield safe(loss), safe(_pair(items[0]) if len(result.models) == 2 else _field(items))
    for name, model in result.models.items():
        if not by_loss:
            loss, first = next(iter(model.losses.items()))
            yield safe(loss), safe(f"{name} has a loss of {plus_minus(first.raw)}.")
        yield "audit", safe(_audit(name, model, result.settings["tolerance"]))
        if model.calibration and "samples" in model.calibration.method and "log" in model.losses:
            own, data = plus_minus(model.calibration.expected_surprisal), plus_minus(model.losses["log"].raw)
            yield "surprisal", safe(f"{name} finds {own} nats in its own samples, and {data} in the data.")


def levels(result: Result) -> str:
    """What the intervals mean."""
    text = f"Lower losses are better. Intervals are {100 * result.confidence:g}%"
    text += ", and hold however the run was stopped." if result.settings["anytime_valid"] else "."
    return text + (" Those of differences hold for all pairs at once." if len(result.models) > 2 else "")
