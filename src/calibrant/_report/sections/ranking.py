"""The ranking as a table, and sentences on how firm it is."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from calibrant._analysis.metrics import Metric
from calibrant._core.reasons import Reason
from calibrant._core.results import Comparison, Rank, Result
from calibrant._report.blocks import LabelledText, Row, TextTable
from calibrant._report.formatting import (
    format_change,
    format_count,
    format_difference,
    format_mean,
    format_ratio,
    format_size,
    format_value,
    look_up_metric,
    sanitise,
    shorten_names,
)
from calibrant._report.nouns import get_sampling_unit

_MIN_CHECKPOINTS = 3
_STEP_NUMBER = re.compile(r"(?<![\d.])(?<!\b[A-Za-z])\d{1,15}(?:\.\d{1,15})?(?!\d)")  # not as in Q4 or f16
_BARS = "▁▂▃▄▅▆▇█"


def get_ranking_metric(result: Result) -> Metric:
    return look_up_metric(result, result.ranking[0].loss)


def describe_criterion(result: Result) -> str:
    """Return what the models are ranked by, such as "KL" or "calibrated linear loss"."""
    loss = result.ranking[0].loss
    is_calibrated = any(pair.loss == loss and pair.basis == "calibrated" for pair in result.comparisons)
    return sanitise(f"{'calibrated ' if is_calibrated else ''}{get_ranking_metric(result).label}")


def make_title(result: Result) -> str:
    """Return a title such as "Ranking by log loss, best first"."""
    metric = get_ranking_metric(result)
    title = f"Ranking by {describe_criterion(result)}"
    reference = result.models[result.ranking[0].name].reference
    if reference and metric.needs_reference:
        title += f" from {sanitise(reference.name)}"
    if all(rank.reason for rank in result.ranking[1:]):
        return title.replace("Ranking by", "Models, with no order shown in")
    # A model whose losses are known to be too low, as when it has censored rows, is ranked last whatever its value.
    is_sorted = sorted(result.ranking, key=lambda rank: metric.harm(rank.value).mean) == list(result.ranking)
    is_sorted &= not any(math.isnan(rank.value.mean) and not math.isnan(rank.value.low) for rank in result.ranking)
    return f"{title}, {'best first' if is_sorted else 'with losses that are too low last'}"


def make_table(result: Result, labels: Mapping[str, str]) -> TextTable:
    """Return the ranking without a title. The leader has its own perplexity, and the others their change from it.

    Its narrower variants leave out the interval of the perplexity, then the sizes, and then the interval of the value.
    A distance from a reference is weighed against size, so there the gap goes in place of the sizes.
    """
    metric = get_ranking_metric(result)
    leader, *others = result.ranking
    format_gap = format_difference if metric.format == "percent" else format_value
    has_sizes = len({model.size for model in result.models.values()} - {None}) > 1
    header = ("model", "size", describe_criterion(result), "behind the best", "perplexity", "could be best")

    def make_row(rank: Rank, left_out: Sequence[str]) -> Row:
        size = format_size(result.models[rank.name].size) if has_sizes and "size" not in left_out else ""
        value = (format_mean if "value interval" in left_out else format_value)(metric, rank.value)
        gap = perplexity = ""
        if rank is not leader:
            gap = "" if "gap" in left_out else format_gap(metric, rank.behind_best)
            perplexity = format_change(rank.perplexity_change, with_interval="perplexity interval" not in left_out)
        elif any(other.perplexity_change for other in others):
            perplexity = format_ratio(result.models[rank.name].perplexity.mean)
        could_be_best = "yes" if rank.could_be_best else "no"
        return sanitise(labels[rank.name]), size, value, gap, perplexity, "not known" if rank.reason else could_be_best

    order = "perplexity interval", "gap" if has_sizes and metric.needs_reference else "size", "value interval"

    def make_variant(count: int) -> TextTable:
        table = TextTable("", header, [make_row(rank, order[:count]) for rank in result.ranking]).drop_empty_columns()
        return replace(table, narrower=make_variant(count + 1)) if count < len(order) else table

    return make_variant(0)


def find_checkpoints(result: Result) -> list[tuple[float, Rank]]:
    """Return the largest family of models whose names differ only in a number, each with its number, in order.

    The list is empty if they are too few for a curve.
    """
    families: dict[tuple[str, str], dict[float, Rank]] = {}
    for rank in result.ranking:
        if not math.isfinite(rank.value.mean):
            continue
        for match in _STEP_NUMBER.finditer(rank.name):
            prefix, suffix = rank.name[: match.start()], rank.name[match.end() :]
            families.setdefault((prefix, suffix), {})[float(match[0])] = rank
    largest = max(families.values(), key=len, default={})
    return sorted(largest.items()) if len(largest) >= _MIN_CHECKPOINTS else []


def draw_sparkline(result: Result) -> str | None:
    """Return the checkpoints' values as a row of bars, or None if the models are not checkpoints."""
    ranks = [rank for _, rank in find_checkpoints(result)]
    if not ranks:
        return None
    values = [rank.value.mean for rank in ranks]
    spread = max(values) - min(values) or 1.0
    bars = "".join(_BARS[round((value - min(values)) / spread * (len(_BARS) - 1))] for value in values)
    labels = shorten_names(result.models)
    return f"{bars} from {labels[ranks[0].name]} to {labels[ranks[-1].name]}"


def _find_comparisons(result: Result, first: str, second: str) -> list[Comparison]:
    """Return the comparisons of two models, in either order, that have a difference."""
    return [pair for pair in result.comparisons if {pair.a, pair.b} == {first, second} and pair.difference]


def find_leading_pair(result: Result) -> Comparison | None:
    """Return the comparison of the leader with the runner-up under the ranking's metric."""
    if len(result.ranking) < 2:
        return None
    leader, runner_up = result.ranking[:2]
    pairs = _find_comparisons(result, leader.name, runner_up.name)
    return next((pair for pair in pairs if pair.loss == leader.loss), None)


def describe_evidence(result: Result) -> Iterator[LabelledText]:
    """Yield sentences on how firm the lead is, and on how much data it takes to show it."""
    pair = find_leading_pair(result)
    if pair is None:
        return
    labels = shorten_names(result.models)
    # Among many models, a lead that the ranking already doubts needs no caution, unless one document would reverse it.
    skip_fragility = len(result.models) > 3 and result.ranking[1].could_be_best and pair.documents_to_overturn != 1
    if not skip_fragility and (text := describe_fragility(result, pair, labels)):
        yield "caution", text
    if text := describe_disagreement(result, labels):
        yield "caution", text
    if text := _describe_data_needed(result, pair, labels):
        yield "data", text


def describe_fragility(result: Result, pair: Comparison, labels: Mapping[str, str]) -> str | None:
    """Return a sentence if leaving out a few documents would reverse the pair's order."""
    count = pair.documents_to_overturn
    documents = result.models[pair.a].documents
    few = max(min(documents // 10, 5), documents // 1000, 1)  # 10% up to 5 documents, or 0.1% if that is more
    if count is None or count > few or not pair.raw_difference:
        return None
    harm = look_up_metric(result, pair.loss).harm(pair.raw_difference)
    ahead, behind = (pair.a, pair.b) if harm.mean < 0 else (pair.b, pair.a)
    return (
        f"Leaving out {count:,} of the {format_count(documents, get_sampling_unit(result))} would put "
        f"{labels[behind]} ahead{f' of {labels[ahead]}' if len(result.models) > 2 else ''}."
    )


def _is_clearly_better(result: Result, pair: Comparison, name: str) -> bool:
    """Return whether the whole interval favours this model, even if the pair was given no winner."""
    if pair.basis == "calibrated":
        return pair.better_after_recalibration == name
    assert pair.difference is not None
    if pair.withheld in (Reason.BIASED, Reason.NO_DIRECTION):
        return False
    harm = look_up_metric(result, pair.loss).harm(pair.difference)
    return harm.high < 0 if pair.a == name else harm.low > 0


def describe_disagreement(result: Result, labels: Mapping[str, str], leave_out: Collection[str] = ()) -> str | None:
    """Return a sentence if some other loss or metric clearly favours a rival over the leader."""
    leader, *others = result.ranking
    for rival in others:
        pairs = [pair for pair in _find_comparisons(result, leader.name, rival.name) if pair.loss not in leave_out]
        # A drift from the reference is no merit where the models are not copies of it.
        pairs = [pair for pair in pairs if not look_up_metric(result, pair.loss).needs_reference]
        dissenting = [pair for pair in pairs if _is_clearly_better(result, pair, rival.name)]
        if rival.reason or not dissenting:
            continue
        pair = min(dissenting, key=lambda pair: pair.reason is not None)  # one with a verdict, if there is one
        text = f"{labels[rival.name]} is ahead of {labels[leader.name]} in"
        label = look_up_metric(result, pair.loss).label
        if pair.basis == "raw" and pair.reason:
            return f"{text} raw {label}. Overconfidence can cause that, and so can a few outliers."
        return f"{text} {'calibrated ' if pair.basis == 'calibrated' else ''}{label}."
    return None


def _describe_data_needed(result: Result, leading: Comparison, labels: Mapping[str, str]) -> str | None:
    """Return a sentence on which loss separates the leading pair with the least data, if that loss has a winner."""
    pairs = _find_comparisons(result, leading.a, leading.b)
    needed = {pair.loss: pair.documents_to_separate for pair in pairs if pair.documents_to_separate}
    decisive = [pair.loss for pair in pairs if pair.winner and pair.loss in needed]
    if not decisive or len(needed) < 2:
        return None
    loss = min(decisive, key=needed.__getitem__)
    others = ", ".join(f"{count:,} under {name}" for name, count in needed.items() if count > needed[loss])
    models = "them" if len(result.models) == 2 else f"{labels[leading.a]} and {labels[leading.b]}"
    unit = get_sampling_unit(result)
    if not others and len(decisive) == len(pairs):
        text = f"If the gaps are as measured, each loss separates {models} with about {needed[loss]:,} {unit}s."
    elif others and min(needed.values()) == needed[loss]:
        size = format_count(needed[loss], unit)
        text = f"If the gaps are as measured, {loss} separates {models} with the least data: about {size}"
        text += f", against {others}."
    else:
        return None
    # A gap that won is more often too large than too small, and the size that is needed goes as its inverse square.
    gap = next(pair.difference for pair in pairs if pair.loss == loss)
    assert gap is not None
    ratio = gap.mean / min(gap.low, gap.high, key=abs)
    if 2 < ratio**2 < math.inf:
        text += f" At the near end of its interval, {loss} would take {math.ceil(needed[loss] * ratio**2):,}."
    return text
