"""Sentences and tables about slices and classes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from calibrant._analysis.metrics import KL, Metric
from calibrant._analysis.models import get_raw_estimate
from calibrant._core.class_groups import FREQUENCY_GROUP_PREFIX
from calibrant._core.results import Bucket, ClassAudit, ClassRow, Comparison, Estimate, Result, Slice, negate_estimate
from calibrant._report.blocks import LabelledText, Row, TextTable
from calibrant._report.formatting import (
    format_difference,
    format_mean,
    format_percent,
    format_ratio_interval,
    format_value,
    join_names,
    list_metric_names,
    look_up_metric,
    sanitise,
    shorten,
)

AUDIT_COLUMNS = ("count", "observed", "expected", "ratio", "")
_KINDS_OF_MEAN = ("pooled", "unweighted")


class FieldSlices(NamedTuple):
    """One field's slices, from the worst down, with the result that they belong to."""

    name: str
    slices: list[Slice]
    result: Result

    @property
    def baseline(self) -> str:
        """The first model, with which the others are compared."""
        return next(iter(self.result.models))

    def find_comparisons(self, model: str, metric: Metric | None = None) -> list[tuple[Slice, Comparison]]:
        """Return each slice with its comparison of the baseline and a model, under one metric or under all."""
        return [
            (part, pair)
            for part in self.slices
            for pair in part.comparisons
            if (pair.a, pair.b) == (self.baseline, model) and (metric is None or pair.loss == metric.name)
        ]

    def choose_comparison_metrics(self) -> dict[str, Metric]:
        """Return the metric by which each model is compared with the baseline, for the models that can be.

        A metric that can give a slice a winner is preferred. Among equals, it is `rank_by` or else the first.
        """
        rank_by = self.result.settings.get("rank_by")
        metrics = {}
        for model in self.result.models:
            if pairs := [pair for _, pair in self.find_comparisons(model) if pair.raw_difference]:
                preferred = min(pairs, key=lambda pair: (pair.reason is not None, pair.loss != rank_by))
                metrics[model] = look_up_metric(self.result, preferred.loss)
        return metrics

    def choose_metric(self, model: str) -> Metric:
        """Return the metric by which a model is shown on its own: `rank_by`, or else KL, or else the first loss."""
        example = next(part.models[model] for part in self.slices if model in part.models)
        rank_by = self.result.settings.get("rank_by")
        if rank_by in (*example.losses, *example.metrics):
            return look_up_metric(self.result, rank_by)
        return KL if example.reference else look_up_metric(self.result, next(iter(example.losses)))

    def find_miscalibrated(self, model: str) -> list[str]:
        """Return the labels of the slices in which a model is miscalibrated."""
        audits = ((part, part.models[model].calibration) for part in self.slices if model in part.models)
        return [label_slice(part) for part, audit in audits if audit and audit.verdict == "miscalibrated"]

    def find_means(self, metric: Metric, model: str, minus: str | None = None) -> list[Estimate]:
        """Return [pooled mean, unweighted mean] of `model`, or of its difference from the model `minus`, or else []."""
        for mean in self.result.slice_means:
            if (mean.by, mean.loss, mean.model, mean.minus) == (self.name, metric.name, model, minus):
                return [mean.pooled, mean.unweighted]
        return []


def group_by_field(result: Result) -> list[FieldSlices]:
    names = dict.fromkeys(part.by for part in result.slices)
    return [FieldSlices(name, [part for part in result.slices if part.by == name], result) for name in names]


def label_slice(part: Slice) -> str:
    return "(missing)" if part.value is None else sanitise(shorten(part.value, 40))


def parse_first_position(part: Slice) -> float:
    """Return the start of a slice's range of positions, as 16 of "16-31", or infinity if it has none."""
    start = (part.value or "").partition("-")[0]
    return float(start) if start.isdecimal() else math.inf


def get_slice_estimate(part: Slice, model: str, metric: Metric) -> Estimate | None:
    """Return a model's value of a metric in one slice, or None if it has none there."""
    return get_raw_estimate(part.models[model], metric) if model in part.models else None


def describe_slices(result: Result) -> Iterator[LabelledText]:
    """Yield sentences on where each model is better or worse than the baseline, and where it is miscalibrated."""
    for field in group_by_field(result):
        compared = field.choose_comparison_metrics()
        sentences = [_describe_comparison(field, model, metric) for model, metric in compared.items()]
        for model in result.models:
            if not compared or field.choose_metric(model).needs_reference:
                sentences.append(_describe_extremes(field, model))
        for model in result.models:
            if labels := field.find_miscalibrated(model):
                sentences.append(f"{model} is miscalibrated in {_join_slices(labels, len(field.slices))}.")
        yield from ((f"by {field.name}", sentence) for sentence in sentences)


def _join_slices(labels: list[str], total: int) -> str:
    """Return the labels as a phrase, or "every slice" if they are all `total` of the slices."""
    return "every slice" if len(labels) == total > 1 else join_names(labels)


def _describe_comparison(field: FieldSlices, model: str, metric: Metric) -> str:
    """Return a sentence on the slices in which a model is worse than the baseline, and those in which it is better."""
    baseline = field.baseline
    pairs = [(label_slice(part), pair) for part, pair in field.find_comparisons(model, metric)]
    worse = [
        (label, metric.candidate_harm(pair.raw_difference))
        for label, pair in pairs
        if pair.winner == baseline and pair.raw_difference
    ]
    worse.sort(key=lambda labelled_harm: -labelled_harm[1].mean)
    better = [label for label, pair in reversed(pairs) if pair.winner == model]
    if not worse and not better:
        reasons = {pair.reason for _, pair in pairs}
        why = f": {reasons.pop()}" if len(reasons) == 1 and None not in reasons else ""
        return f"under {metric.name}, no slice has a winner between {baseline} and {model}{why}."

    clauses = []
    worse_than, better_than = ("further than", "nearer") if metric.needs_reference else ("worse than", "better")
    if worse:
        worst_label, worst_harm = worse[0]
        where = _join_slices([label for label, _ in worse], len(pairs))
        if len(worse) > 1:
            where += f", most in {worst_label}"
        clauses.append(f"{worse_than} {baseline} in {where}, by {format_difference(metric, worst_harm)}")
    if better:
        than = "" if worse else f" than {baseline}"
        clauses.append(f"{better_than}{than} in {_join_slices(better, len(pairs))}")
    text = f"under {metric.name}, {model} is {', and '.join(clauses)}."
    if undecided := len(pairs) - len(worse) - len(better):
        text += f" The other {undecided} show{'s' if undecided == 1 else ''} no clear difference."
    return text


def _describe_extremes(field: FieldSlices, model: str) -> str:
    """Return a sentence on the slices in which a model's metric is highest and lowest."""
    metric = field.choose_metric(model)
    values = [(part, estimate) for part in field.slices if (estimate := get_slice_estimate(part, model, metric))]
    values.sort(key=lambda part_and_estimate: -part_and_estimate[1].mean)
    if len(values) > 1 and values[0][1].mean == values[-1][1].mean:
        return f"the {metric.label} of {model} is {format_mean(metric, values[0][1])} in every slice."
    places = [f"{label_slice(part)}, at {format_value(metric, estimate)}" for part, estimate in values]
    lowest = f", and lowest in {places[-1]}" if len(places) > 1 else ""
    return f"the {metric.label} of {model} is highest in {places[0]}{lowest}."


def make_slice_tables(field: FieldSlices, labels: Mapping[str, str], *, complete: bool) -> list[TextTable]:
    """Return a table of each model against the baseline, and then tables of single models.

    A model gets its own table if none can be compared, or if its metric is measured from a reference. The metrics that
    the user asked for are always shown. If `complete`, every model gets one, with every loss and metric.
    """
    result = field.result
    compared = field.choose_comparison_metrics()
    tables = [_make_difference_table(field, model, metric, labels) for model, metric in compared.items()]
    asked = [look_up_metric(result, name) for name in result.settings.get("metrics", ())]
    for model, shown in compared.items():
        for metric in asked:
            if metric.name != shown.name and field.find_comparisons(model, metric):
                tables.append(_make_difference_table(field, model, metric, labels))
    for model in result.models:
        main = field.choose_metric(model)
        if complete:
            others = [look_up_metric(result, name) for name in list_metric_names(result) if name != main.name]
            tables.append(_make_model_table(field, model, [main, *others], labels))
        elif not compared or main.needs_reference:
            others = [metric for metric in asked if metric.name != main.name]
            tables.append(_make_model_table(field, model, [main, *others], labels))
    return tables


def _make_difference_table(field: FieldSlices, model: str, metric: Metric, labels: Mapping[str, str]) -> TextTable:
    """Return a table of a model minus the baseline in each slice, worst first."""
    baseline = field.baseline

    def measure_gain(pair: Comparison) -> float:
        """Return how much better the model is than the baseline, or infinity, which sorts last, if unknown."""
        return metric.harm(pair.raw_difference).mean if pair.raw_difference else math.inf

    pairs = sorted(field.find_comparisons(model, metric), key=lambda part_and_pair: measure_gain(part_and_pair[1]))
    rows: list[Row] = []
    for part, pair in pairs:
        count = max(side.observations for side in part.models.values())
        values = (format_mean(metric, get_slice_estimate(part, name, metric)) for name in (baseline, model))
        # A comparison holds the baseline minus the model, and the table shows the reverse.
        difference = negate_estimate(pair.raw_difference) if pair.raw_difference else None
        marks = ("further", "nearer") if metric.needs_reference else ("worse", "better")
        mark = dict(zip((baseline, model), marks, strict=True)).get(pair.winner or "", "")
        rows.append((label_slice(part), f"{count:,}", *values, format_difference(metric, difference), mark))

    means = zip(
        _KINDS_OF_MEAN,
        field.find_means(metric, baseline),
        field.find_means(metric, model),
        field.find_means(metric, baseline, minus=model),
        strict=False,
    )
    totals = [
        (
            kind,
            "",
            format_mean(metric, a),
            format_mean(metric, b),
            format_difference(metric, negate_estimate(a_minus_b)),
            "",
        )
        for kind, a, b, a_minus_b in means
    ]
    names = (sanitise(shorten(labels[name], 14)) for name in (baseline, model))
    return TextTable(
        sanitise(f"By {field.name}: {labels[model]} minus {labels[baseline]} in {metric.name}"),
        ("slice", "count", *names, "difference", ""),
        [*rows, *totals],
        total_rows=len(totals),
        flagged=[pair.winner == baseline for _, pair in pairs],
    )


def _make_model_table(
    field: FieldSlices, model: str, metrics: Sequence[Metric], labels: Mapping[str, str]
) -> TextTable:
    """Return a table of one model's metrics and audit in each slice, worst first by the first metric."""

    def measure_merit(part: Slice) -> float:
        """Return a figure that is lowest for the worst slice, and infinite for a slice that has no value."""
        estimate = get_slice_estimate(part, model, metrics[0])
        return -metrics[0].harm(estimate).mean if estimate and not math.isnan(estimate.mean) else math.inf

    rows: list[Row] = []
    for part in sorted((part for part in field.slices if model in part.models), key=measure_merit):
        in_slice = part.models[model]
        values = (format_value(metric, get_raw_estimate(in_slice, metric)) for metric in metrics)
        verdict = in_slice.calibration.verdict if in_slice.calibration else ""
        rows.append((label_slice(part), f"{in_slice.observations:,}", *values, verdict))
    means = zip(_KINDS_OF_MEAN, *(field.find_means(metric, model) for metric in metrics), strict=False)
    totals = [(kind, "", *map(format_value, metrics, estimates), "") for kind, *estimates in means]
    return TextTable(
        sanitise(f"By {field.name}: {labels[model]}"),
        ("slice", "count", *(sanitise(metric.name) for metric in metrics), "audit"),
        [*rows, *totals],
        total_rows=len(totals),
    )


def find_flagged_classes(rows: Sequence[ClassRow]) -> list[ClassRow]:
    """Return the classes or groups that are outside the tolerance, those with the most misplaced mass first."""
    return sorted((row for row in rows if row.status == "outside"), key=lambda row: -abs(row.observed - row.expected))


def name_status(row: ClassRow | Bucket) -> str:
    """Return the word for what the audit shows of a class or a bucket, or "" if it shows nothing."""
    if row.status == "outside":
        return "underpredicted" if row.observed > row.expected else "overpredicted"
    return {"inside": "ok", "unsampled": "no samples"}.get(row.status, "")


def make_audit_row(label: str, row: ClassRow | Bucket) -> Row:
    """Return the cells of a class or a bucket: its label, count, observed and expected shares, ratio and status."""
    count = "" if math.isnan(row.count) else f"{row.count:,.0f}"
    shares = format_percent(row.observed), format_percent(row.expected)
    return sanitise(label), count, *shares, format_ratio_interval(row.ratio), name_status(row)


def make_class_tables(model: str, audit: ClassAudit, max_rows: int) -> list[TextTable]:
    """Return a table of the groups and one of the classes. Where there are too many, it has only the flagged ones."""

    def make_table(
        kind: str, first_column: str, rows: Sequence[ClassRow], label: Callable[[str], str], limit: int
    ) -> TextTable:
        if len(rows) > limit:
            kind = f"flagged {kind}"
            rows = find_flagged_classes(rows)
        table = TextTable(
            sanitise(f"{kind.capitalize()} of {model}"),
            (first_column, *AUDIT_COLUMNS),
            [make_audit_row(label(row.name), row) for row in rows],
            flagged=[row.status == "outside" for row in rows],
        )
        return table.truncate(limit).drop_empty_columns()

    prefix = FREQUENCY_GROUP_PREFIX if audit.by_frequency else ""
    groups = make_table(
        "groups of classes",
        "mean probability" if audit.by_frequency else "group",
        audit.groups,
        label=lambda name: shorten(name.removeprefix(prefix), 32),
        limit=2 * max_rows,
    )
    classes = make_table("classes", "class", audit.items, label=lambda name: repr(shorten(name, 24)), limit=max_rows)
    return [table for table in (groups, classes) if table.rows]
