"""Slices and classes in words and in tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from calibrant._analysis.metrics import KL, Metric
from calibrant._analysis.models import estimate_of
from calibrant._core.class_groups import BY_FREQUENCY
from calibrant._core.results import ClassAudit, ClassRow, Comparison, Estimate, Result, Slice, negated
from calibrant._report.blocks import TextTable
from calibrant._report.numbers import (
    bounds,
    format_difference,
    format_mean,
    format_value,
    listed,
    metric_in,
    percent,
    safe,
    shortened,
)

_SHOWN_PAIRS = 3


class FieldSlices(NamedTuple):
    """One field's slices, from the worst down."""

    name: str
    slices: list[Slice]
    result: Result

    def against_first(self, first: str, name: str, loss: str) -> list[tuple[Slice, Comparison]]:
        pairs = ((item, pair) for item in self.slices for pair in item.comparisons)
        return [(item, pair) for item, pair in pairs if (pair.a, pair.b, pair.loss) == (first, name, loss)]

    def lead(self, first: str, name: str) -> Metric | None:
        """Return what these two are compared by: `rank_by`, or else the first metric that can give a slice a winner."""
        pairs = [
            pair
            for item in self.slices
            for pair in item.comparisons
            if (pair.a, pair.b) == (first, name) and pair.raw_difference
        ]
        rank_by = self.result.settings.get("rank_by")
        pairs.sort(key=lambda pair: (pair.reason is not None, pair.loss != rank_by))
        return metric_in(self.result, pairs[0].loss) if pairs else None

    def own_metric(self, name: str) -> Metric:
        """Return what a model is shown by when it is not compared."""
        model = next(item.models[name] for item in self.slices if name in item.models)
        if (rank_by := self.result.settings.get("rank_by")) in (*model.losses, *model.metrics):
            return metric_in(self.result, rank_by)
        return KL if model.reference else metric_in(self.result, next(iter(model.losses)))


def fields_of(result: Result) -> list[FieldSlices]:
    names = dict.fromkeys(item.by for item in result.slices)
    return [FieldSlices(name, [item for item in result.slices if item.by == name], result) for name in names]


def label(item: Slice) -> str:
    return "(missing)" if item.value is None else safe(shortened(item.value, 40))


def _compared(field: FieldSlices, first: str, name: str, metric: Metric) -> str:
    loss = metric.name
    pairs = [(label(item), pair) for item, pair in field.against_first(first, name, loss)]
    worse = sorted(
        (
            (value, metric.harm(pair.raw_difference))
            for value, pair in pairs
            if pair.winner == first and pair.raw_difference
        ),
        key=lambda found: found[1].mean,
    )
    better = [value for value, pair in reversed(pairs) if pair.winner == name]
    if not worse and not better:
        reasons = {pair.reason for _, pair in pairs}
        why = f": {reasons.pop()}" if len(reasons) == 1 and None not in reasons else ""
        return f"under {loss}, no slice has a winner between {first} and {name}{why}."
    parts = []
    if worse:
        where = "every slice" if len(worse) == len(pairs) > 1 else listed([value for value, _ in worse])
        most = f", most in {worse[0][0]}" if len(worse) > 1 else ""
        parts.append(f"worse than {first} in {where}{most}, by {format_difference(metric, negated(worse[0][1]))}")
    if better:
        where = "every slice" if len(better) == len(pairs) > 1 else listed(better)
        parts.append(f"better{'' if worse else ' than ' + first} in {where}")
    rest = len(pairs) - len(worse) - len(better)
    return f"under {loss}, {name} is {', and '.join(parts)}." + (
        f" The other {rest} show{'s' if rest == 1 else ''} no clear difference." if rest else ""
    )


def _extremes(field: FieldSlices, name: str) -> str:
    metric = field.own_metric(name)
    found = [
        (own, label(item))
        for item in field.slices
        if name in item.models and (own := estimate_of(item.models[name], metric))
    ]
    (high, top), *rest = sorted(found, key=lambda pair: -pair[0].mean)
    lowest = f", and lowest in {rest[-1][1]}, at {format_value(metric, rest[-1][0])}" if rest else ""
    return f"the {metric.label} of {name} is highest in {top}, at {format_value(metric, high)}{lowest}."


def miscalibrated_in(field: FieldSlices, name: str) -> list[str]:
    audits = ((item, item.models[name].calibration) for item in field.slices if name in item.models)
    return [label(item) for item, audit in audits if audit and audit.verdict == "miscalibrated"]


def slice_sentences(result: Result) -> Iterator[tuple[str, str]]:
    first, *others = result.models
    for field in fields_of(result):
        lines = [_compared(field, first, name, loss) for name in others if (loss := field.lead(first, name))]
        lines += [
            _extremes(field, name) for name in result.models if not lines or field.own_metric(name).needs_reference
        ]
        for name in result.models:
            if flagged := miscalibrated_in(field, name):
                places = "every slice" if len(flagged) == len(field.slices) > 1 else listed(flagged)
                lines.append(f"{name} is miscalibrated in {places}.")
        yield from ((safe(f"by {field.name}"), safe(line)) for line in lines)


def _cut(rows: list[tuple[str, ...]], most: int) -> list[tuple[str, ...]]:
    """The first rows and the last few."""
    if len(rows) <= most:
        return rows
    return [*rows[: most - 3], (f"{len(rows) - most + 1} more", *[""] * (len(rows[0]) - 1)), *rows[-2:]]


def _means(result: Result, by: str, loss: str, name: str, minus: str | None = None) -> list[Estimate]:
    """Pooled and unweighted, where there are such."""
    rows = (row for row in result.slice_means if (row.by, row.loss, row.model, row.minus) == (by, loss, name, minus))
    return next(([row.pooled, row.unweighted] for row in rows), [])


def _differences(
    result: Result, field: FieldSlices, name: str, metric: Metric, labels: Mapping[str, str], most: int
) -> TextTable:
    loss = metric.name
    first, rows = next(iter(result.models)), list[tuple[str, ...]]()
    pairs = field.against_first(first, name, loss)
    for item, pair in sorted(
        pairs, key=lambda found: metric.harm(found[1].raw_difference).mean if found[1].raw_difference else math.inf
    ):
        own = [estimate_of(item.models[model], metric) if model in item.models else None for model in (first, name)]
        count = max(model.observations for model in item.models.values())
        difference = format_difference(metric, pair.raw_difference and negated(pair.raw_difference))
        mark = {first: "worse", name: "better"}.get(pair.winner or "", "")
        rows.append((label(item), f"{count:,}", *(format_mean(metric, side) for side in own), difference, mark))
    means = (
        _means(result, field.name, loss, first),
        _means(result, field.name, loss, name),
        _means(result, field.name, loss, first, name),
    )
    totals = [
        (kind, "", format_mean(metric, a), format_mean(metric, b), format_difference(metric, negated(gap)), "")
        for kind, a, b, gap in zip(("pooled", "unweighted"), *means, strict=False)
    ]
    header = (
        "slice",
        "count",
        *(safe(shortened(labels[model], 14)) for model in (first, name)),
        "difference",
        "",
    )
    title = f"By {field.name}: {labels[name]} minus {labels[first]} in {loss}, worst first"
    return TextTable(safe(title), header, [*_cut(rows, most), *totals], totals=len(totals)).without_empty_columns()


def _alone(
    result: Result, field: FieldSlices, name: str, metrics: Sequence[Metric], labels: Mapping[str, str], most: int
) -> TextTable:
    losses = [metric.name for metric in metrics]

    def worst(item: Slice) -> float:
        own = estimate_of(item.models[name], metrics[0])
        return -metrics[0].harm(own).mean if own and not math.isnan(own.mean) else math.inf

    rows: list[tuple[str, ...]] = []
    for item in sorted((item for item in field.slices if name in item.models), key=worst):
        model = item.models[name]
        audit = model.calibration.verdict if model.calibration else ""
        rows.append(
            (
                label(item),
                f"{model.observations:,}",
                *(format_value(metric, estimate_of(model, metric)) for metric in metrics),
                audit,
            )
        )
    means = zip(("pooled", "unweighted"), *(_means(result, field.name, loss, name) for loss in losses), strict=False)
    totals = [(kind, "", *map(format_value, metrics, own), "") for kind, *own in means]
    header = ("slice", "count", *map(safe, losses), "audit")
    title = safe(f"By {field.name}: {labels[name]}, worst first")
    return TextTable(title, header, [*_cut(rows, most), *totals], totals=len(totals)).without_empty_columns()


def slice_tables(
    result: Result, field: FieldSlices, labels: Mapping[str, str], most: int, *, every: bool
) -> list[TextTable]:
    """Each model against the first. A model has a table of its own if that would say more, or if `every` one does."""
    first, *others = result.models
    leads = {name: loss for name in others if (loss := field.lead(first, name))}
    found = [_differences(result, field, name, loss, labels, most) for name, loss in leads.items()]
    for name in result.models:
        own = field.own_metric(name)
        if every or not leads or own.needs_reference:
            others = [*result.settings["losses"], *result.settings.get("metrics", ())] if every else []
            metrics = [own, *(metric_in(result, other) for other in others if other != own.name)]
            found.append(_alone(result, field, name, metrics, labels, most))
    return found


def flagged_classes(rows: Sequence[ClassRow]) -> list[ClassRow]:
    """Those with the most misplaced mass first."""
    return sorted((row for row in rows if row.status == "outside"), key=lambda row: -abs(row.observed - row.expected))


def _as_often(row: ClassRow) -> str:
    return f"{percent(row.observed)} of the data, and it expects {percent(row.expected)}"


def class_sentence(name: str, found: ClassAudit, tolerance: float) -> str:
    groups, items = flagged_classes(found.groups), flagged_classes(found.items)
    if found.verdict == "calibrated":
        return f"{name} is calibrated by class: none is clearly off, and most of the mass is within {tolerance:.0%}."
    if found.verdict == "inconclusive":
        return f"{name} is inconclusive by class: none is clearly off, but too few are surely within {tolerance:.0%}."
    parts = [f"the group {shortened(groups[0].name, 40)!r} makes up {_as_often(groups[0])}"] if groups else []
    parts += [f"the class {shortened(items[0].name, 40)!r} makes up {_as_often(items[0])}"] if items else []
    counts = f"{len(groups)} group(s) and {len(items):,} class(es) are flagged"
    return f"{name} is miscalibrated by class: {'; '.join(parts)}. {counts}."


def _class_row(row: ClassRow, name: str) -> tuple[str, ...]:
    mark = "ok" if row.status == "inside" else ""
    mark = ("too common" if row.observed > row.expected else "too rare") if row.status == "outside" else mark
    return safe(name), f"{row.count:,.0f}", percent(row.observed), percent(row.expected), bounds(row.ratio), mark


def class_tables(name: str, found: ClassAudit | None, most: int) -> list[TextTable]:
    """The groups, and the classes that are flagged or, if there are few, all."""
    if found is None:
        return []
    header = ("count", "observed", "expected", "ratio", "")
    groups = found.groups if len(found.groups) <= 2 * most else flagged_classes(found.groups)
    items = found.items if len(found.items) <= most else flagged_classes(found.items)
    prefix = BY_FREQUENCY if found.by_frequency else ""
    rows = (
        [_class_row(row, shortened(row.name.removeprefix(prefix), 32)) for row in groups],
        [_class_row(row, repr(shortened(row.name, 24))) for row in items],
    )
    kinds = [
        "Groups of classes" if groups is found.groups else "Flagged groups of classes",
        "Classes" if items is found.items else "Flagged classes",
    ]
    tables = (
        TextTable(
            safe(f"{kinds[0]} of {name}"),
            ("mean probability" if found.by_frequency else "group", *header),
            _cut(rows[0], 2 * most),
        ),
        TextTable(safe(f"{kinds[1]} of {name}"), ("class", *header), _cut(rows[1], most)),
    )
    return [table.without_empty_columns() for table in tables if table.rows]


def most_moved(result: Result) -> list[Comparison]:
    """The pairs with the first model that differ most, each under its first loss."""
    first, pairs = next(iter(result.models)), dict[str, Comparison]()
    for item in result.comparisons:
        if item.a == first and item.most_different:
            pairs.setdefault(item.b, item)
    return sorted(pairs.values(), key=lambda item: -abs(item.most_different[0].difference))[:_SHOWN_PAIRS]
