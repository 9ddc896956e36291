"""The ranking as a table, and what it rests on in words."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import chain

from calibrant._core.results import Comparison, Rank, Result
from calibrant._report.blocks import TextTable
from calibrant._report.numbers import (
    change,
    counted,
    format_difference,
    format_mean,
    format_value,
    listed,
    metric_in,
    ratio,
    safe,
    short_names,
)

_LEAST_NUMBERED = 3
_NUMBER = re.compile(r"(?<![\d.])(?<!\b[A-Za-z])\d{1,15}(?:\.\d{1,15})?(?!\d)")  # not as in Q4 or f16
_BARS = "▁▂▃▄▅▆▇█"


def measure(result: Result) -> str:
    """What the models are ranked by, in words."""
    loss = result.ranking[0].loss
    after = any(item.loss == loss and item.basis == "calibrated" for item in result.comparisons)
    return safe(f"{'calibrated ' if after else ''}{metric_in(result, loss).label}")


def table(result: Result, labels: Mapping[str, str], intervals: int = 3) -> TextTable:
    """The leader has its own perplexity, and the others their change from it.

    So many columns have `intervals`: the gap's, then the value's, then the perplexity's.
    """
    metric = metric_in(result, result.ranking[0].loss)
    rows = []
    for item in result.ranking:
        leads = item is result.ranking[0]
        perplexity = change(item.perplexity_change, ends=intervals > 2)
        if leads and any(other.perplexity_change for other in result.ranking[1:]):
            perplexity = ratio(result.models[item.name].perplexity.mean)
        elif leads:
            perplexity = ""
        could = "not known" if item.reason else "yes" if item.could_be_best else "no"
        value = format_value(metric, item.value) if intervals > 1 else format_mean(metric, item.value)
        format_gap = format_difference if metric.format == "percent" else format_value
        behind = "" if leads else format_gap(metric, item.behind_best)
        rows.append((safe(labels[item.name]), value, behind, perplexity, could))
    title = f"Ranking by {measure(result)}"
    in_order = sorted(result.ranking, key=lambda item: metric.harm(item.value).mean) == list(result.ranking)
    if (reference := result.models[result.ranking[0].name].reference) and metric.needs_reference:
        title += f" from {safe(reference.name)}"
    header = ("model", measure(result), "behind the best", "perplexity", "could be best")
    return TextTable(
        f"{title}, {'best first' if in_order else 'with losses that are too low last'}", header, rows
    ).without_empty_columns()


def best(result: Result) -> str:
    short, (first, *others) = short_names(result.models), result.ranking
    rivals = [short[item.name] for item in others if item.could_be_best and not item.reason]
    unknown = [item for item in others if item.reason]
    if len(unknown) == len(others):
        return safe(f"No model is shown to be the best: {unknown[0].reason}.")
    if not rivals and not unknown:
        text = f"{short[first.name]} is the best of the {len(result.ranking)} by {measure(result)}."
    else:
        text = f"{short[first.name]} leads by {measure(result)}"
        text += f", but {listed(rivals)} could also be the best." if rivals else "."
    if unknown:
        alike = [short[item.name] for item in unknown if item.reason == unknown[0].reason]
        text += f" It has no win over {listed(alike)}: {unknown[0].reason}."
    return safe(text)


def numbered(result: Result) -> list[tuple[float, Rank]]:
    """The most models whose names differ only in a number, in its order, if there are enough for a curve."""
    families: dict[tuple[str, str], dict[float, Rank]] = {}
    for item in result.ranking:
        for found in _NUMBER.finditer(item.name) if math.isfinite(item.value.mean) else ():
            families.setdefault((item.name[: found.start()], item.name[found.end() :]), {})[float(found[0])] = item
    largest = max(families.values(), key=len, default={})
    return sorted(largest.items()) if len(largest) >= _LEAST_NUMBERED else []


def curve(result: Result) -> str | None:
    """The numbered models as a row of bars."""
    if not (steps := [item for _, item in numbered(result)]):
        return None
    values, short = [item.value.mean for item in steps], short_names(result.models)
    span = max(values) - min(values) or 1.0
    bars = "".join(_BARS[round((value - min(values)) / span * (len(_BARS) - 1))] for value in values)
    return safe(f"{bars} from {short[steps[0].name]} to {short[steps[-1].name]}")


def between(result: Result, first: str, second: str) -> list[Comparison]:
    return [item for item in result.comparisons if {item.a, item.b} == {first, second} and item.difference]


def closest(result: Result) -> Comparison | None:
    """The leader against the next, under the ranking's loss."""
    if len(result.ranking) < 2:
        return None
    first, second, *_ = result.ranking
    return next((item for item in between(result, first.name, second.name) if item.loss == first.loss), None)


def unit_of(result: Result) -> str:
    model = next(iter(result.models.values()))
    return "observation" if model.documents == model.observations else "document"


def _fragile(result: Result, item: Comparison, short: Mapping[str, str]) -> Iterator[str]:
    count, documents = item.documents_to_overturn, result.models[item.a].documents
    if count is not None and item.raw_difference and count <= max(min(documents // 10, 5), documents // 1000, 1):
        harm = metric_in(result, item.loss).harm(item.raw_difference)
        ahead, behind = (item.a, item.b) if harm.mean < 0 else (item.b, item.a)
        yield (
            f"Leaving out {count:,} of the {counted(documents, unit_of(result))} would put {short[behind]} ahead of "
            f"{short[ahead]} under {item.loss}."
        )


def _clearly_for(result: Result, item: Comparison, name: str) -> bool:
    if item.basis == "calibrated":
        return item.better_after_recalibration == name
    assert item.difference is not None
    harm = metric_in(result, item.loss).harm(item.difference)
    return harm.high < 0 if item.a == name else harm.low > 0


def _disagreement(result: Result, short: Mapping[str, str]) -> Iterator[str]:
    first, *others = result.ranking
    for rival in (item for item in others if not item.reason):
        pairs = [item for item in between(result, first.name, rival.name) if _clearly_for(result, item, rival.name)]
        if pairs:
            item = min(pairs, key=lambda item: item.reason is not None)
            raw = item.basis == "raw" and item.reason
            yield (
                f"The losses disagree: {first.loss} has {short[first.name]} ahead, and {'raw ' if raw else ''}"
                f"{item.loss} clearly favours {short[rival.name]}."
                + (" Overconfidence can cause that, and so can a few outliers." if raw else "")
            )
            return


def _least_data(result: Result, item: Comparison, short: Mapping[str, str]) -> Iterator[str]:
    pairs = between(result, item.a, item.b)
    needs = {other.loss: other.documents_to_separate for other in pairs if other.documents_to_separate}
    clear = [other.loss for other in pairs if other.winner and other.loss in needs]
    if clear and len(needs) > 1:
        loss = min(clear, key=needs.__getitem__)
        others = ", ".join(f"{count:,} under {name}" for name, count in needs.items() if count > needs[loss])
        pair = "them" if len(result.models) == 2 else f"{short[item.a]} and {short[item.b]}"
        if not others and len(clear) == len(needs):
            yield f"Each loss separates {pair} with about {needs[loss]:,} {unit_of(result)}s."
        elif others and min(needs.values()) == needs[loss]:
            size = counted(needs[loss], unit_of(result))
            yield f"{loss} separates {pair} with the least data: about {size}, against {others}."


def evidence(result: Result) -> Iterator[tuple[str, str]]:
    """What the lead rests on, as labelled sentences."""
    if (item := closest(result)) is None:
        return
    short = short_names(result.models)
    is_open = len(result.models) > 3 and result.ranking[1].could_be_best and item.documents_to_overturn != 1
    fragile = () if is_open else _fragile(result, item, short)
    yield from (("caution", safe(text)) for text in chain(fragile, _disagreement(result, short)))
    yield from (("data", safe(text)) for text in _least_data(result, item, short))
