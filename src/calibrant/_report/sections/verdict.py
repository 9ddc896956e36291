"""A result in words."""

import math
from collections.abc import Iterator

from calibrant._analysis.metrics import KL
from calibrant._core.provenance import Provenance
from calibrant._core.reasons import Reason
from calibrant._core.results import Comparison, ReferenceResult, Result, negated
from calibrant._report.numbers import (
    bounds,
    figures,
    format_difference,
    format_value,
    listed,
    metric_in,
    plus_minus,
    ratio,
    safe,
    short_names,
)
from calibrant._report.sections import audit_text, ranking, slice_text
from calibrant._report.sections.audit_text import flagged, span

FEW = 3  # models, beyond which a brief view speaks of the leader alone


def _pair(item: Comparison, result: Result) -> str:
    """Return the verdict on two models under one loss or metric."""
    metric = metric_in(result, item.loss)
    if item.difference is None:
        # Where the tokens differ, the verdict by bits per byte stands just before this one.
        return f"{item.reason}." if item.withheld is Reason.DIFFERENT_TOKENS else f"no winner: {item.reason}."
    after = " after recalibration" if item.basis == "calibrated" else ""
    margin = format_difference(metric, item.difference if item.difference.mean >= 0 else negated(item.difference))
    if item.winner:
        loser = item.b if item.winner == item.a else item.a
        return f"{item.winner} is {metric.better_than} {loser}, by {margin}{after}."
    if item.better_after_recalibration:
        return f"no winner. {item.better_after_recalibration} is better{after}, by {margin}, but worse as it stands."
    figure = f"{item.a} minus {item.b} is {format_difference(metric, item.difference)}{after}"
    return f"no winner: {item.reason}. {figure}." if item.reason else f"no clear difference; {figure}."


def _reference(name: str, found: ReferenceResult) -> str:
    text = f"{name} has a KL of {figures(found.kl)} from {found.name}"
    if not math.isnan(found.top1_agreement.mean):
        text += f", and the same top outcome {found.top1_agreement.mean:.1%} of the time"
    if not (worst := flagged(found.calibration)) or worst[0].log10_high == -math.inf:
        return text + "."
    return (
        f"{text}. To outcomes that it gives {span(worst[0])}, {found.name} gives {ratio(worst[0].ratio.mean)} times "
        "as much."
    )


def _of_losses(result: Result, *, brief: bool) -> Iterator[tuple[str, str]]:
    """Yield the verdict under each loss and metric. Of more than two models, the ranking gives it."""
    pairs = result.comparisons if len(result.models) == 2 else ()
    by_kl = [pair for pair in result.comparisons if metric_in(result, pair.loss) is KL]
    if len(by_kl) == 1:  # as also where a third model, such as the reference itself, has no KL
        yield KL.name, _pair(by_kl[0], result)
    for rank in result.ranking[: 1 if brief and len(result.models) > FEW else None]:
        if reference := result.models[rank.name].reference:
            yield KL.name, _reference(rank.name, reference)
    yield from ((pair.loss, _pair(pair, result)) for pair in pairs if metric_in(result, pair.loss) is not KL)
    if len(result.models) == 1:
        ((name, model),) = result.models.items()
        loss, first = next(iter(model.losses.items()))
        yield loss, f"{name} has a loss of {plus_minus(first.raw)}. Its perplexity is {bounds(model.perplexity)}."
        for metric in (metric_in(result, key) for key in model.metrics):
            yield metric.name, f"The {metric.label} of {name} is {format_value(metric, model.metrics[metric.name])}."


def _of_audit(name: str, result: Result, *, brief: bool) -> Iterator[tuple[str, str]]:
    model = result.models[name]
    shown, fields = short_names(result.models)[name] if brief else name, audit_text.off_by(name, result)
    yield from audit_text.of_model(shown, model, result.settings["tolerance"], fields, brief=brief)
    if model.calibration and model.calibration.samples and "log" in model.losses:
        own, data = plus_minus(model.calibration.expected_surprisal), plus_minus(model.losses["log"].raw)
        yield "surprisal", f"{name} finds {own} nats in its own samples, and {data} in the data."


def told_in_full(result: Result) -> list[str]:
    """The models whose audits get sentences of their own in a brief verdict."""
    names = [item.name for item in result.ranking]
    return (
        names if len(names) <= (2 if metric_in(result, result.ranking[0].loss).needs_reference else FEW) else names[:1]
    )


def verdicts(result: Result, *, details: bool = False) -> list[tuple[str, str]]:
    """The verdict as labelled sentences. Without `details` it stays short, however many models there are."""
    many, found = len(result.models) > 2, list[tuple[str, str]]()
    if many:
        found.append(("best", ranking.best(result)))
    found += _of_losses(result, brief=many and not details)
    found += [*slice_text.slice_sentences(result), *ranking.evidence(result)]
    if any(model.calibration for model in result.models.values()) or not many:
        told = list(result.models) if details else told_in_full(result)
        found += [row for name in told for row in _of_audit(name, result, brief=len(told) < len(result.models))]
        if others := [name for name in result.models if name not in told]:
            found.append(("audit", audit_text.of_the_others(others, result)))
    return [(safe(label), safe(text)) for label, text in found]


def gate_lines(result: Result) -> list[tuple[str, str]]:
    """Each check's outcome, with its reason."""
    outcomes = {True: "passed", False: "failed", None: "not judged"}
    checks = result.gate.checks if result.gate is not None else ()
    return [(outcomes[check.passed], safe(f"{check.reason}.")) for check in checks]


def how_read(source: Provenance) -> str:
    """One line."""
    format = f"{source.name}, as {source.format}" if source.name else source.format
    parts = [format, *(f"{role} from {column}" for role, column in source.columns.items())]
    if source.unit:
        parts.insert(2 if "scores" in source.columns else 1, source.unit)
    if source.weights or source.columns:
        parts.append(f"weighted by {source.weights}" if source.weights else "no weights")
    if source.left_out:
        parts.append("left out: " + ", ".join(f"{what} ({count:,})" for what, count in source.left_out.items()))
    return safe("; ".join(parts)) + (f". Data: {how_read(source.data)}" if source.data else "")


def sources(result: Result) -> list[tuple[str, str]]:
    """How each model's scores were read, beside its name. Several that were read alike share a line."""
    lines = {safe(name): how_read(model.source) for name, model in result.models.items() if model.source}
    alike: dict[str, list[str]] = {}
    for name, line in lines.items():
        alike.setdefault(line, []).append(name)
    if len(lines) <= 2:
        return list(lines.items())
    return [(listed(names, 1 if len(names) > FEW else FEW), line) for line, names in alike.items()]


def levels(result: Result) -> str:
    """What the intervals mean."""
    text = f"Lower losses are better. Intervals are {100 * result.confidence:g}%"
    text += ", and hold however the run was stopped." if result.settings["anytime_valid"] else "."
    text += " Those of differences hold for all pairs at once." if len(result.models) > 2 else ""
    text += " Those of slices hold for all slices at once." if result.slices else ""
    methods: dict[str, list[str]] = {}
    for name, model in result.models.items():
        if model.reference is not None:
            methods.setdefault(model.reference.method, []).append(safe(name))
    for method, names in methods.items():
        text += f" KL{' of ' + ', '.join(names) if len(methods) > 1 else ''} is in nats, {method}."
    return text
