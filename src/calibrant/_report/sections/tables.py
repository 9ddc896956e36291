"""The pooled result as tables of text."""

import math
from collections.abc import Mapping

from calibrant._analysis.metrics import KL, TOP1_AGREEMENT, TOTAL_VARIATION
from calibrant._core.results import Audit, Bucket, Comparison, Divergence, ReferenceResult, Result
from calibrant._report.blocks import TextTable
from calibrant._report.numbers import (
    bounds,
    format_difference,
    format_value,
    metric_in,
    percent,
    plus_minus,
    safe,
    shortened,
)
from calibrant._report.sections.audit_text import span

_ALL_PAIRS = 10  # models, beyond which a report has only the leader's pairs


def _outcome(item: Comparison, labels: Mapping[str, str], *, explained: bool) -> str:
    if item.winner:
        return labels[item.winner]
    text = f"{labels[item.better_after_recalibration]}, if recalibrated" if item.better_after_recalibration else "none"
    return f"{text}: {item.reason or 'the interval holds 0'}" if explained else text


def _against(result: Result, labels: Mapping[str, str]) -> list[TextTable]:
    found = {safe(labels[name]): model.reference for name, model in result.models.items() if model.reference}
    if not found:
        return []
    means = [(KL.label, name, format_value(KL, own.kl)) for name, own in found.items()]
    means += [
        (TOTAL_VARIATION.label, name, format_value(TOTAL_VARIATION, own.total_variation)) for name, own in found.items()
    ]
    means += [
        (TOP1_AGREEMENT.label, name, format_value(TOP1_AGREEMENT, own.top1_agreement)) for name, own in found.items()
    ]
    # A table has one distribution, and so no spread.
    spread = [(name, *(f"{value:.3g}" for value in own.kl_quantiles.values())) for name, own in found.items()]
    title = safe(f"Against {next(iter(found.values())).name}")
    return [
        TextTable(title, ("figure", "model", "mean"), means, 2),
        TextTable(
            "Quantiles of KL",
            ("model", "50%", "90%", "99%", "99.9%", "most"),
            [row for row in spread if len(set(row[1:])) > 1],
        ),
    ]


def _differences(result: Result, labels: Mapping[str, str], *, explained: bool) -> TextTable:
    leader = result.ranking[0].name if explained and len(result.models) > _ALL_PAIRS else None
    order, rows = list(dict.fromkeys(item.loss for item in result.comparisons)), []
    for item in sorted(result.comparisons, key=lambda item: order.index(item.loss)):
        if (explained or item.difference is not None) and leader in (None, item.a, item.b):
            described = item.loss, f"{labels[item.a]} - {labels[item.b]}", _outcome(item, labels, explained=explained)
            calibrated = plus_minus(item.difference) if item.basis == "calibrated" else ""
            raw = format_difference(metric_in(result, item.loss), item.raw_difference)
            rows.append((*map(safe, described), raw, calibrated))
    title = "Differences" if leader is None else safe(f"Differences with {labels[leader]}")
    return TextTable(title, ("loss", "pair", "winner", "raw", "calibrated"), rows, 3)


def summary(result: Result, labels: Mapping[str, str], *, explained: bool) -> list[TextTable]:
    """The losses, the models' totals and, if there are several models, their differences.

    `labels` stand for names. If `explained`, as in a report, each missing winner has its reason.
    """
    metrics = [
        (safe(metric.label), safe(labels[name]), format_value(metric, model.metrics[metric.name]))
        for metric in (metric_in(result, key) for key in result.settings.get("metrics", ()))
        for name, model in result.models.items()
    ]
    losses, totals = [], []
    for loss in result.settings["losses"]:
        for name, model in result.models.items():
            found = model.losses[loss]
            losses.append(
                (safe(loss), safe(labels[name]), *map(plus_minus, (found.raw, found.calibrated, found.certified)))
            )
    for name, model in result.models.items():
        counts = f"{model.observations:,}", f"{model.documents:,}" if model.documents != model.observations else ""
        totals.append((safe(labels[name]), *counts, bounds(model.perplexity), plus_minus(model.bits_per_byte)))
    tables = [
        *_against(result, labels),
        TextTable("Losses", ("loss", "model", "raw", "calibrated", "certified"), losses, 2),
        TextTable("Metrics", ("metric", "model", "value"), metrics, 2),
        TextTable("Models", ("model", "observations", "documents", "perplexity", "bits per byte"), totals),
        _differences(result, labels, explained=explained),
    ]
    return [table.without_empty_columns() for table in tables if table.rows]


def _bucket_row(bucket: Bucket) -> tuple[str, ...]:
    mark = {"inside": "ok", "unclear": "", "unsampled": "no samples"}.get(bucket.status)
    mark = mark if mark is not None else "too common" if bucket.observed > bucket.expected else "too rare"
    count = "" if math.isnan(bucket.count) else f"{bucket.count:,.0f}"
    return span(bucket), count, percent(bucket.observed), percent(bucket.expected), bounds(bucket.ratio), mark


def likeliest(top: tuple[tuple[str, float], ...]) -> str:
    return safe(", ".join(f"{shortened(outcome, 24)!r} {percent(share)}" for outcome, share in top))


def place(item: Divergence) -> str:
    """Where it is, and the text that leads up to it."""
    where = (
        f"row {item.row:,}" if item.document is None else f"document {shortened(item.document, 24)}, row {item.row:,}"
    )
    return safe(f"{where}: {'…' * (len(item.context) > 50)}{item.context[-50:]!r}" if item.context else where)


def divergences(name: str, found: ReferenceResult) -> TextTable:
    """Return the positions at which a model is furthest from its reference."""
    rows = [
        (place(item), likeliest(item.reference_top), likeliest(item.model_top), f"{item.kl:.3g}")
        for item in found.divergences
    ]
    return TextTable(
        safe(f"Where {name} is furthest from {found.name}"), ("where", "reference", "model", "KL"), rows, 3
    )


def audit(title: str, found: Audit, most: int) -> TextTable:
    """Its buckets: at most `most` of them, the flagged and the heaviest, with a row for the others."""
    buckets = found.buckets
    ranked = sorted(buckets, key=lambda b: -max(b.observed, b.expected) * (100 if b.status == "outside" else 1))
    shown = [b for b in buckets if b in ranked[:most] and (b.observed or b.expected > 1e-4 or b.status == "outside")]
    rows = [_bucket_row(bucket) for bucket in shown]
    if rest := [bucket for bucket in buckets if bucket not in shown]:
        outside = sum(bucket.status == "outside" for bucket in rest)
        masses = (percent(sum(b.observed for b in rest)), percent(sum(b.expected for b in rest)))
        rows.append((f"{len(rest)} more", "", *masses, "", f"{outside} flagged" if outside else ""))
    return TextTable(
        safe(title), ("probability", "count", "observed", "expected", "ratio", ""), rows
    ).without_empty_columns()


def moved(pair: Comparison) -> TextTable:
    """The documents that add most to a difference."""
    rows = [
        (safe(shortened(item.document, 40)), safe(shortened("".join(item.tokens), 100)), f"{item.difference:+.3g}")
        for item in pair.most_different
    ]
    title = safe(f"The documents that add most to {pair.a} minus {pair.b} in {pair.loss}")
    return TextTable(title, ("document", "text", "its part"), rows, 2)
