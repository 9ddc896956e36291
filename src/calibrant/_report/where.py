"""Slices and classes in words and in tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from calibrant._core.class_groups import BY_FREQUENCY
from calibrant._core.results import KL, ClassAudit, ClassRow, Comparison, Estimate, ModelResult, Result, Slice, negated
from calibrant._report.numbers import bounds, figures, listed, number, percent, plus_minus, safe, shortened
from calibrant._report.text_table import TextTable

_SHOWN_PAIRS = 3


class Field(NamedTuple):
    """One field's slices, from the worst down."""

    name: str
    slices: list[Slice]

    def against_first(self, first: str, name: str, loss: str) -> list[tuple[Slice, Comparison]]:
        pairs = ((item, pair) for item in self.slices for pair in item.comparisons)
        return [(item, pair) for item, pair in pairs if (pair.a, pair.b, pair.loss) == (first, name, loss)]

    def lead(self, first: str, name: str) -> str | None:
        """The first loss under which these two can have a winner in a slice, or else a difference."""
        pairs = [
            pair
            for item in self.slices
            for pair in item.comparisons
            if (pair.a, pair.b) == (first, name) and pair.raw_difference
        ]
        return next((pair.loss for pair in sorted(pairs, key=lambda pair: pair.reason is not None)), None)


def fields_of(result: Result) -> list[Field]:
    names = dict.fromkeys(item.by for item in result.slices)
    return [Field(name, [item for item in result.slices if item.by == name]) for name in names]


def label(item: Slice) -> str:
    return "(missing)" if item.value is None else safe(shortened(item.value, 40))


def figure_of(model: ModelResult, loss: str) -> Estimate | None:
    if loss == KL:
        return model.reference.kl if model.reference else None
    return model.losses[loss].raw if loss in model.losses else model.bits_per_byte


def own_loss(field: Field, name: str) -> str:
    """What a model is shown by when it is not compared."""
    model = next(item.models[name] for item in field.slices if name in item.models)
    return KL if model.reference else next(iter(model.losses))


def _compared(field: Field, first: str, name: str, loss: str) -> str:
    pairs = [(label(item), pair) for item, pair in field.against_first(first, name, loss)]
    worse = sorted(
        ((value, pair.raw_difference) for value, pair in pairs if pair.winner == first and pair.raw_difference),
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
        parts.append(f"worse than {first} in {where}{most}, by {plus_minus(negated(worse[0][1]))}")
    if better:
        where = "every slice" if len(better) == len(pairs) > 1 else listed(better)
        parts.append(f"better{'' if worse else ' than ' + first} in {where}")
    rest = len(pairs) - len(worse) - len(better)
    return f"under {loss}, {name} is {', and '.join(parts)}." + (
        f" The other {rest} show{'s' if rest == 1 else ''} no clear difference." if rest else ""
    )


def _extremes(field: Field, name: str) -> str:
    loss = own_loss(field, name)
    found = [
        (own, label(item))
        for item in field.slices
        if name in item.models and (own := figure_of(item.models[name], loss))
    ]
    (high, top), *rest = sorted(found, key=lambda pair: -pair[0].mean)
    shown, what = (figures, "KL") if loss == KL else (plus_minus, f"{loss} loss")
    lowest = f", and lowest in {rest[-1][1]}, at {shown(rest[-1][0])}" if rest else ""
    return f"the {what} of {name} is highest in {top}, at {shown(high)}{lowest}."


def miscalibrated_in(field: Field, name: str) -> list[str]:
    audits = ((item, item.models[name].calibration) for item in field.slices if name in item.models)
    return [label(item) for item, audit in audits if audit and audit.verdict == "miscalibrated"]


def slice_sentences(result: Result) -> Iterator[tuple[str, str]]:
    first, *others = result.models
    for field in fields_of(result):
        lines = [_compared(field, first, name, loss) for name in others if (loss := field.lead(first, name))]
        lines += [_extremes(field, name) for name in result.models if not lines or own_loss(field, name) == KL]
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


def _differences(result: Result, field: Field, name: str, loss: str, labels: Mapping[str, str], most: int) -> TextTable:
    first, rows = next(iter(result.models)), list[tuple[str, ...]]()
    pairs = field.against_first(first, name, loss)
    for item, pair in sorted(
        pairs, key=lambda found: found[1].raw_difference.mean if found[1].raw_difference else math.inf
    ):
        own = [figure_of(item.models[model], loss) if model in item.models else None for model in (first, name)]
        count = max(model.observations for model in item.models.values())
        difference = plus_minus(pair.raw_difference and negated(pair.raw_difference))
        mark = {first: "worse", name: "better"}.get(pair.winner or "", "")
        rows.append(
            (label(item), f"{count:,}", *(number(side.mean if side else math.nan) for side in own), difference, mark)
        )
    means = (
        _means(result, field.name, loss, first),
        _means(result, field.name, loss, name),
        _means(result, field.name, loss, first, name),
    )
    totals = [
        (kind, "", number(a.mean), number(b.mean), plus_minus(negated(gap)), "")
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
    result: Result, field: Field, name: str, losses: Sequence[str], labels: Mapping[str, str], most: int
) -> TextTable:
    def shown(loss: str, estimate: Estimate | None) -> str:
        return figures(estimate) if loss == KL and estimate else plus_minus(estimate)

    def worst(item: Slice) -> float:
        own = figure_of(item.models[name], losses[0])
        return -own.mean if own and not math.isnan(own.mean) else math.inf

    rows: list[tuple[str, ...]] = []
    for item in sorted((item for item in field.slices if name in item.models), key=worst):
        model = item.models[name]
        audit = model.calibration.verdict if model.calibration else ""
        rows.append(
            (label(item), f"{model.observations:,}", *(shown(loss, figure_of(model, loss)) for loss in losses), audit)
        )
    means = zip(("pooled", "unweighted"), *(_means(result, field.name, loss, name) for loss in losses), strict=False)
    totals = [(kind, "", *map(shown, losses, own), "") for kind, *own in means]
    header = ("slice", "count", *map(safe, losses), "audit")
    title = safe(f"By {field.name}: {labels[name]}, worst first")
    return TextTable(title, header, [*_cut(rows, most), *totals], totals=len(totals)).without_empty_columns()


def slice_tables(result: Result, field: Field, labels: Mapping[str, str], most: int, *, every: bool) -> list[TextTable]:
    """Each model against the first. A model has a table of its own if that would say more, or if `every` one does."""
    first, *others = result.models
    leads = {name: loss for name in others if (loss := field.lead(first, name))}
    found = [_differences(result, field, name, loss, labels, most) for name, loss in leads.items()]
    for name in result.models:
        own = own_loss(field, name)
        if every or not leads or own == KL:
            losses = list(dict.fromkeys((own, *result.settings["losses"]))) if every else [own]
            found.append(_alone(result, field, name, losses, labels, most))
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
    by_frequency = found.groups[0].name.startswith(BY_FREQUENCY)
    rows = (
        [_class_row(row, shortened(row.name.removeprefix(BY_FREQUENCY), 32)) for row in groups],
        [_class_row(row, repr(shortened(row.name, 24))) for row in items],
    )
    kinds = [
        "Groups of classes" if groups is found.groups else "Flagged groups of classes",
        "Classes" if items is found.items else "Flagged classes",
    ]
    tables = (
        TextTable(
            safe(f"{kinds[0]} of {name}"),
            ("mean probability" if by_frequency else "group", *header),
            _cut(rows[0], 2 * most),
        ),
        TextTable(safe(f"{kinds[1]} of {name}"), ("class", *header), _cut(rows[1], most)),
    )
    return [table.without_empty_columns() for table in tables if table.rows]


def all_tables(result: Result, labels: Mapping[str, str], most: int, *, every: bool) -> list[TextTable]:
    found = [table for field in fields_of(result) for table in slice_tables(result, field, labels, most, every=every)]
    return found + [
        table for name, model in result.models.items() for table in class_tables(labels[name], model.classes, most)
    ]


def most_moved(result: Result) -> list[Comparison]:
    """The pairs with the first model that differ most, each under its first loss."""
    first, pairs = next(iter(result.models)), dict[str, Comparison]()
    for item in result.comparisons:
        if item.a == first and item.most_different:
            pairs.setdefault(item.b, item)
    return sorted(pairs.values(), key=lambda item: -abs(item.most_different[0].difference))[:_SHOWN_PAIRS]
