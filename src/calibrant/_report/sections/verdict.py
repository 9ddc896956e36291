"""The sentences of the verdict, and the lines on gates, sources and intervals."""

import math
from collections.abc import Iterator

from calibrant._analysis.metrics import KL
from calibrant._core.provenance import Provenance
from calibrant._core.reasons import Reason
from calibrant._core.results import Check, Comparison, Gate, ReferenceResult, Result, negate_estimate
from calibrant._report.blocks import LabelledText
from calibrant._report.formatting import (
    format_difference,
    format_estimate,
    format_ratio,
    format_ratio_interval,
    format_significant,
    format_size,
    format_value,
    join_names,
    look_up_metric,
    sanitise,
    shorten_names,
)
from calibrant._report.sections import audit_text, ranking, slice_text

FEW_MODELS = 3  # with more, a brief view speaks of the leader alone


def describe_result(result: Result, *, details: bool = False) -> list[LabelledText]:
    """Return the verdict as labelled sentences. Without `details` it stays short, however many models there are."""
    sentences = []
    if sparkline := ranking.draw_sparkline(result):
        sentences.append(("curve", sparkline))
    if len(result.models) > 2:
        sentences.append(("best", ranking.describe_leader(result)))
    sentences += _describe_kl(result, details=details)
    if len(result.models) == 1:
        sentences += _describe_only_model(result)
    elif len(result.models) == 2:
        pairs = (pair for pair in result.comparisons if look_up_metric(result, pair.loss) is not KL)
        sentences += [(pair.loss, _describe_comparison(pair, result)) for pair in pairs]
    else:
        sentences += _describe_other_metrics(result)
    sentences += slice_text.describe_slices(result)
    sentences += ranking.describe_evidence(result)
    if len(result.models) <= 2 or any(model.calibration for model in result.models.values()):
        sentences += _describe_calibration(result, details=details)
    return [(sanitise(label), sanitise(text)) for label, text in sentences]


def _describe_other_metrics(result: Result) -> Iterator[LabelledText]:
    """Yield the best values of each metric that the user asked for, unless the ranking shows them."""
    labels = shorten_names(result.models)
    for name in result.settings.get("metrics", ()):
        if name == result.ranking[0].loss:
            continue
        metric = look_up_metric(result, name)
        values = {labels[model]: figures.metrics[name] for model, figures in result.models.items()}
        order = sorted((metric.harm(value).mean, label) for label, value in values.items())
        listed = ", ".join(f"{label} {format_value(metric, values[label])}" for _, label in order[:FEW_MODELS])
        rest = f", and {len(order) - FEW_MODELS} more" if len(order) > FEW_MODELS else ""
        first = "Highest" if metric.higher_is_better else "Lowest"
        yield name, f"{first} first: {listed}{rest}. --details has the differences."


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


def _describe_kl(result: Result, *, details: bool) -> Iterator[LabelledText]:
    """Yield which of two models is nearer to the reference, and then how far each is from it."""
    pairs = [pair for pair in result.comparisons if look_up_metric(result, pair.loss) is KL]
    if len(pairs) == 1:  # Just two models have a KL. There may be others, such as the reference itself.
        yield KL.name, _describe_comparison(pairs[0], result)
    ranks = result.ranking if details or len(result.models) <= FEW_MODELS else result.ranking[:1]
    for rank in ranks:
        if reference := result.models[rank.name].reference:
            size = result.models[rank.name].size
            yield KL.name, _describe_distance(f"{rank.name} ({format_size(size)})" if size else rank.name, reference)


def _describe_distance(name: str, reference: ReferenceResult) -> str:
    """Return sentences on a model's KL from the reference, and on its worst flagged bucket against that."""
    text = f"{name} has a KL of {format_significant(reference.kl)} from {reference.name}"
    if not math.isnan(reference.top1_agreement.mean):
        text += f", and the same top outcome {reference.top1_agreement.mean:.1%} of the time"
    flagged = audit_text.find_flagged_buckets(reference.calibration)
    if not flagged or flagged[0].log10_high == -math.inf:
        return f"{text}."
    return (
        f"{text}. To outcomes that it gives {audit_text.format_range(flagged[0])}, {reference.name} gives "
        f"{format_ratio(flagged[0].ratio.mean)} times as much."
    )


def _describe_only_model(result: Result) -> Iterator[LabelledText]:
    """Yield the first loss, the perplexity and the other metrics of a model that is evaluated alone."""
    ((name, model),) = result.models.items()
    loss_name, loss = next(iter(model.losses.items()))
    perplexity = format_ratio_interval(model.perplexity)
    yield loss_name, f"{name} has a loss of {format_estimate(loss.raw)}. Its perplexity is {perplexity}."
    for metric_name, estimate in model.metrics.items():
        metric = look_up_metric(result, metric_name)
        yield metric.name, f"The {metric.label} of {name} is {format_value(metric, estimate)}."


def choose_featured_models(result: Result) -> list[str]:
    """Return the models whose audits get sentences of their own in a brief verdict: all if few, or else the leader."""
    names = [rank.name for rank in result.ranking]
    # With a reference, each model has a sentence on its KL too, which leaves room for fewer audits.
    max_models = 2 if ranking.get_ranking_metric(result).needs_reference else FEW_MODELS
    return names if len(names) <= max_models else names[:1]


def _describe_calibration(result: Result, *, details: bool) -> Iterator[LabelledText]:
    """Yield sentences on the audits of the featured models, and one on all the others."""
    featured = list(result.models) if details else choose_featured_models(result)
    others = [name for name in result.models if name not in featured]
    for name in featured:
        model = result.models[name]
        label = shorten_names(result.models)[name] if others else name
        fields = audit_text.find_miscalibrated_fields(name, result)
        yield from audit_text.describe_audits(label, model, result.settings["tolerance"], fields, brief=bool(others))
        if model.calibration and model.calibration.samples and "log" in model.losses:
            expected = format_estimate(model.calibration.expected_surprisal)
            observed = format_estimate(model.losses["log"].raw)
            yield "surprisal", f"{name} finds {expected} nats in its own samples, and {observed} in the data."
    if others:
        yield "audit", audit_text.describe_other_audits(others, result)


def describe_check(check: Check) -> LabelledText:
    """Return the outcome of a gate's check, with its reason."""
    outcome = {True: "passed", False: "failed", None: "not judged"}[check.passed]
    return outcome, sanitise(f"{check.reason}.")


def describe_smallest(gate: Gate, result: Result) -> Iterator[LabelledText]:
    """Yield a sentence that names the smallest of several models within the limit on KL, if there is one."""
    if gate.smallest is not None and len(result.models) > 1:
        size = format_size(result.models[gate.smallest].size)
        yield "smallest", sanitise(f"{gate.smallest}, at {size}, is the smallest that is shown to be within --max-kl.")


def describe_source(source: Provenance) -> str:
    """Return one line on how a file was read: its format, the roles of its columns, and what was left out."""
    parts = [f"{source.name}, as {source.format}" if source.name else source.format]
    parts += [f"{role} from {column}" for role, column in source.columns.items()]
    if source.unit:
        parts.insert(2 if "scores" in source.columns else 1, source.unit)  # after the scores' column, or the format
    if source.weights:
        parts.append(f"weighted by {source.weights}")
    elif source.columns:
        parts.append("no weights")
    if source.left_out:
        parts.append("left out: " + ", ".join(f"{what} ({count:,})" for what, count in source.left_out.items()))
    line = sanitise("; ".join(parts))
    return f"{line}. Data: {describe_source(source.data)}" if source.data else line


def describe_sources(result: Result) -> list[LabelledText]:
    """Return how each model's scores were read, beside its name. Of three or more, those read alike share a line."""
    lines = {sanitise(name): describe_source(model.source) for name, model in result.models.items() if model.source}
    if len(lines) <= 2:
        return list(lines.items())
    names_by_line: dict[str, list[str]] = {}
    for name, line in lines.items():
        names_by_line.setdefault(line, []).append(name)
    return [
        (join_names(names, max_names=FEW_MODELS if len(names) <= FEW_MODELS else 1), line)
        for line, names in names_by_line.items()
    ]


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
