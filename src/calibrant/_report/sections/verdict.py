"""The sentences of the verdict, and the lines on gates and intervals."""

import math
from collections.abc import Iterator, Sequence

from calibrant._analysis.metrics import KL
from calibrant._core.reasons import Reason
from calibrant._core.results import Check, Comparison, ReferenceResult, Result, negate_estimate
from calibrant._report.blocks import LabelledText
from calibrant._report.formatting import (
    format_difference,
    format_estimate,
    format_ratio,
    format_significant,
    look_up_metric,
    sanitise,
)
from calibrant._report.sections import audit_text, ranking, slice_text


def describe_result(result: Result, names: Sequence[str]) -> list[LabelledText]:
    """Return every finding as a labelled sentence. Those on single models are given for `names`."""
    sentences = []
    if sparkline := ranking.draw_sparkline(result):
        sentences.append(("curve", sparkline))
    if len(result.models) == 2:
        sentences += [(pair.loss, _describe_comparison(pair, result)) for pair in result.comparisons]
    for name in names:
        if reference := result.models[name].reference:
            sentences.append((KL.name, _describe_distance(name, reference)))
    sentences += slice_text.describe_slices(result)
    sentences += ranking.describe_evidence(result)
    if any(model.calibration for model in result.models.values()):
        sentences += _describe_calibration(result, names)
    return [(sanitise(label), sanitise(text)) for label, text in sentences]


def _describe_comparison(pair: Comparison, result: Result) -> str:
    """Return the verdict on two models under one loss or metric."""
    metric = look_up_metric(result, pair.loss)
    if pair.difference is None:
        # Where the tokens differ, the verdict by bits per byte stands just before this one.
        return f"{pair.reason}." if pair.withheld is Reason.DIFFERENT_TOKENS else f"no winner: {pair.reason}."
    after = " after recalibration" if pair.basis == "calibrated" else ""
    magnitude = pair.difference if pair.difference.mean >= 0 else negate_estimate(pair.difference)
    margin = format_difference(metric, magnitude)
    if pair.winner:
        loser = pair.b if pair.winner == pair.a else pair.a
        return f"{pair.winner} is {metric.better_than} {loser}, by {margin}{after}."
    if pair.better_after_recalibration:
        return f"no winner. {pair.better_after_recalibration} is better{after}, by {margin}, but worse as it stands."
    difference = f"{pair.a} minus {pair.b} is {format_difference(metric, pair.difference)}{after}"
    return f"no winner: {pair.reason}. {difference}." if pair.reason else f"no clear difference; {difference}."


def _describe_distance(name: str, reference: ReferenceResult) -> str:
    """Return sentences on a model's KL from the reference, and on its worst flagged bucket against that."""
    text = f"{name} has a KL of {format_significant(reference.kl)} from {reference.name}"
    if not math.isnan(reference.top1_agreement.mean):
        text += f", and the same top outcome {reference.top1_agreement.mean:.1%} of the time"
    flagged = audit_text.find_flagged_buckets(reference.calibration)
    if not flagged or flagged[0].log10_high == -math.inf:
        return f"{text}."
    return (
        f"{text}. Where its probability is {audit_text.format_range(flagged[0])}, that of {reference.name} is "
        f"{format_ratio(flagged[0].ratio.mean)} times as large."
    )


def _describe_calibration(result: Result, names: Sequence[str]) -> Iterator[LabelledText]:
    """Yield sentences on the audits of these models."""
    if ranking.get_ranking_metric(result).needs_reference:
        yield "audit", "These audits are against the data. A copy inherits most such faults from its reference."
    for name in names:
        model = result.models[name]
        where = audit_text.locate_miscalibration(name, result)
        yield from audit_text.describe_audits(name, model, result.settings["tolerance"], where)
        if model.calibration and model.calibration.samples and "log" in model.losses:
            expected = format_estimate(model.calibration.expected_surprisal)
            observed = format_estimate(model.losses["log"].raw)
            yield "surprisal", f"{name} has a log loss of {expected} on its own samples, and {observed} on the data."


def describe_check(check: Check) -> LabelledText:
    """Return the outcome of a gate's check, with its reason."""
    outcome = {True: "passed", False: "failed", None: "not judged"}[check.passed]
    return outcome, sanitise(f"{check.reason}.")


def explain_intervals(result: Result) -> str:
    """Return sentences on the confidence level, on what it covers, and on how any KL was computed."""
    text = f"Lower losses are better. Intervals are {100 * result.confidence:g}%"
    text += ", and hold however the run was stopped." if result.settings["anytime_valid"] else "."
    if len(result.models) > 2:
        text += " Those of differences hold for all pairs at once."
    if result.slices:
        text += " Those of slices hold for all slices at once."
    names_by_method: dict[str, list[str]] = {}
    for name, model in result.models.items():
        if model.reference is not None:
            names_by_method.setdefault(model.reference.method, []).append(sanitise(name))
    for method, names in names_by_method.items():
        whose = f" of {', '.join(names)}" if len(names_by_method) > 1 else ""
        text += f" KL{whose} is in nats, {method}."
    return text
