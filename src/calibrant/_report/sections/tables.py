"""Tables of the result on all the data: losses, differences, audits, and the passages that stand out."""

from collections.abc import Mapping

from calibrant._analysis.metrics import KL, TOP1_AGREEMENT, TOTAL_VARIATION
from calibrant._core.results import Audit, Bucket, Comparison, Divergence, ReferenceResult, Result
from calibrant._report.blocks import Row, TextTable
from calibrant._report.formatting import (
    format_difference,
    format_estimate,
    format_percent,
    format_ratio_interval,
    format_value,
    look_up_metric,
    sanitise,
    shorten,
)
from calibrant._report.sections.audit_text import format_range
from calibrant._report.sections.slice_text import AUDIT_COLUMNS, make_audit_row

_MAX_MODELS_FOR_ALL_PAIRS = 10  # with more, a report has only the leader's pairs
_CONTEXT_CHARACTERS = 50


def make_summary_tables(result: Result, labels: Mapping[str, str], *, explained: bool) -> list[TextTable]:
    """Return the tables of divergences, losses, metrics, sizes and differences that have anything to show.

    `labels` stand for the models' names. If `explained`, as in a report, each missing winner has its reason.
    """
    labels = {name: sanitise(label) for name, label in labels.items()}
    tables = [
        *_make_reference_tables(result, labels),
        _make_loss_table(result, labels),
        _make_metric_table(result, labels),
        _make_size_table(result, labels),
        _make_comparison_table(result, labels, explained=explained),
    ]
    return [table.drop_empty_columns() for table in tables if table.rows]


def _make_reference_tables(result: Result, labels: Mapping[str, str]) -> list[TextTable]:
    """Return the models' mean distances from the reference, and the quantiles of their KL."""
    references = {labels[name]: model.reference for name, model in result.models.items() if model.reference}
    if not references:
        return []
    estimates = {
        KL: [reference.kl for reference in references.values()],
        TOTAL_VARIATION: [reference.total_variation for reference in references.values()],
        TOP1_AGREEMENT: [reference.top1_agreement for reference in references.values()],
    }
    means = [
        (metric.label, label, format_value(metric, estimate))
        for metric, column in estimates.items()
        for label, estimate in zip(references, column, strict=True)
    ]
    quantiles = []
    for label, reference in references.items():
        cells = [f"{value:.3g}" for value in reference.kl_quantiles.values()]
        if len(set(cells)) > 1:  # A `Table` has one distribution, and so no spread. Undefined ones are alike too.
            quantiles.append((label, *cells))
    title = sanitise(f"Against {next(iter(references.values())).name}")
    return [
        TextTable(title, ("figure", "model", "mean"), means, label_columns=2),
        TextTable("Quantiles of KL", ("model", "50%", "90%", "99%", "99.9%", "most"), quantiles),
    ]


def _make_loss_table(result: Result, labels: Mapping[str, str]) -> TextTable:
    rows = []
    for loss_name in result.settings["losses"]:
        for name, model in result.models.items():
            loss = model.losses[loss_name]
            cells = map(format_estimate, (loss.raw, loss.calibrated, loss.certified))
            rows.append((sanitise(loss_name), labels[name], *cells))
    return TextTable("Losses", ("loss", "model", "raw", "calibrated", "certified"), rows, label_columns=2)


def _make_metric_table(result: Result, labels: Mapping[str, str]) -> TextTable:
    metrics = [look_up_metric(result, name) for name in result.settings.get("metrics", ())]
    rows = [
        (sanitise(metric.label), labels[name], format_value(metric, model.metrics[metric.name]))
        for metric in metrics
        for name, model in result.models.items()
    ]
    return TextTable("Metrics", ("metric", "model", "value"), rows, label_columns=2)


def _make_size_table(result: Result, labels: Mapping[str, str]) -> TextTable:
    """Return each model's numbers of observations and documents, with its perplexity and bits per byte."""
    rows = [
        (
            labels[name],
            f"{model.observations:,}",
            f"{model.documents:,}" if model.documents != model.observations else "",
            format_ratio_interval(model.perplexity),
            format_estimate(model.bits_per_byte),
        )
        for name, model in result.models.items()
    ]
    return TextTable("Models", ("model", "observations", "documents", "perplexity", "bits per byte"), rows)


def _describe_winner(pair: Comparison, labels: Mapping[str, str], *, explained: bool) -> str:
    """Return the winner, or the model that is better only if recalibrated, or "none". `explained` adds why."""
    if pair.winner:
        return labels[pair.winner]
    text = f"{labels[pair.better_after_recalibration]}, if recalibrated" if pair.better_after_recalibration else "none"
    return sanitise(f"{text}: {pair.reason or 'the interval holds 0'}") if explained else text


def _make_comparison_table(result: Result, labels: Mapping[str, str], *, explained: bool) -> TextTable:
    """Return the table of paired differences.

    If `explained`, it says why a pair has no winner and keeps the pairs that cannot be compared, but of many models it
    has only the leader's pairs.
    """
    title = "Differences"
    loss_order = list(dict.fromkeys(pair.loss for pair in result.comparisons))
    pairs = sorted(result.comparisons, key=lambda pair: loss_order.index(pair.loss))
    if not explained:
        pairs = [pair for pair in pairs if pair.difference is not None]
    elif len(result.models) > _MAX_MODELS_FOR_ALL_PAIRS:
        leader = result.ranking[0].name
        title = f"Differences with {labels[leader]}"
        pairs = [pair for pair in pairs if leader in (pair.a, pair.b)]
    rows = [
        (
            sanitise(pair.loss),
            f"{labels[pair.a]} - {labels[pair.b]}",
            _describe_winner(pair, labels, explained=explained),
            format_difference(look_up_metric(result, pair.loss), pair.raw_difference),
            format_estimate(pair.difference) if pair.basis == "calibrated" else "",
        )
        for pair in pairs
    ]
    return TextTable(title, ("loss", "pair", "winner", "raw", "calibrated"), rows, label_columns=3)


def make_audit_table(title: str, audit: Audit, max_rows: int) -> TextTable:
    """Return a table of at most `max_rows` buckets, the flagged and the heaviest, with one more row for the rest."""

    def measure_importance(bucket: Bucket) -> float:
        """Return a bucket's mass, counted 100 times over if it is flagged."""
        return max(bucket.observed, bucket.expected) * (100 if bucket.status == "outside" else 1)

    important = sorted(audit.buckets, key=measure_importance, reverse=True)[:max_rows]
    shown = [
        bucket
        for bucket in audit.buckets
        if bucket in important and (bucket.observed or bucket.expected > 1e-4 or bucket.status == "outside")
    ]
    rows = [make_audit_row(format_range(bucket), bucket) for bucket in shown]
    if hidden := [bucket for bucket in audit.buckets if bucket not in shown]:
        rows.append(_sum_up_buckets(hidden))
    flagged = [bucket.status == "outside" for bucket in shown]
    return TextTable(sanitise(title), ("probability", *AUDIT_COLUMNS), rows, flagged=flagged).drop_empty_columns()


def _sum_up_buckets(buckets: list[Bucket]) -> Row:
    """Return the one row of an audit's table that stands for all the buckets that are not shown."""
    observed = format_percent(sum(bucket.observed for bucket in buckets))
    expected = format_percent(sum(bucket.expected for bucket in buckets))
    flagged = sum(bucket.status == "outside" for bucket in buckets)
    return f"{len(buckets)} more", "", observed, expected, "", f"{flagged} flagged" if flagged else ""


def format_top_outcomes(top: tuple[tuple[str, float], ...]) -> str:
    """Return the likeliest outcomes at a position, each with its probability."""
    return sanitise(", ".join(f"{shorten(outcome, 24)!r} {format_percent(share)}" for outcome, share in top))


def _describe_position(position: Divergence) -> str:
    """Return where a position is in the data, and the text that leads up to it."""
    text = f"row {position.row:,}"
    if position.document is not None:
        text = f"document {shorten(position.document, 24)}, {text}"
    if position.context:
        ellipsis = "…" if len(position.context) > _CONTEXT_CHARACTERS else ""
        text += f": {ellipsis}{position.context[-_CONTEXT_CHARACTERS:]!r}"
    return sanitise(text)


def make_divergence_table(name: str, reference: ReferenceResult) -> TextTable:
    """Return the positions at which a model is furthest from its reference."""
    rows = [
        (
            _describe_position(position),
            format_top_outcomes(position.reference_top),
            format_top_outcomes(position.model_top),
            f"{position.kl:.3g}",
        )
        for position in reference.divergences
    ]
    title = sanitise(f"Where {name} is furthest from {reference.name}")
    return TextTable(title, ("where", "reference", "model", "KL"), rows, label_columns=3)


def make_document_table(pair: Comparison) -> TextTable:
    """Return the documents that add most to a pair's difference."""
    rows = [
        (
            sanitise(shorten(document.document, 40)),
            sanitise(shorten("".join(document.tokens), 100)),
            f"{document.difference:+.3g}",
        )
        for document in pair.most_different
    ]
    title = sanitise(f"The documents that add most to {pair.a} minus {pair.b} in {pair.loss}")
    if not any(document.tokens for document in pair.most_different):
        return TextTable(title, ("document", "its part"), [(label, part) for label, _, part in rows])
    return TextTable(title, ("document", "text", "its part"), rows, label_columns=2)
