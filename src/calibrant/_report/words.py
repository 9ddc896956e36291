"""A result in words."""

import math
from collections.abc import Iterator

from calibrant._core.provenance import Provenance
from calibrant._core.reasons import UNITS_FOR_WINNER, Code, Reason
from calibrant._core.results import (
    BITS_PER_BYTE,
    KL,
    Comparison,
    Estimate,
    ReferenceResult,
    Result,
    negated,
)
from calibrant._report import audit_words, ranking, where
from calibrant._report.audit_words import flagged, span
from calibrant._report.numbers import bounds, figures, listed, plus_minus, ratio, safe, short_names

FEW = 3  # models, beyond which a brief view speaks of the leader alone


def _margin(estimate: Estimate | None) -> str:
    if estimate is None or estimate.mean >= 0:
        return plus_minus(estimate)
    return plus_minus(negated(estimate))


def _pair(item: Comparison, result: Result) -> str:
    after = " after recalibration" if item.basis == "calibrated" else ""
    best = item.winner or item.better_after_recalibration
    if best:
        other = item.b if best == item.a else item.a
        if item.loss == KL:
            return f"{best} is nearer to the reference than {other}, by {_margin(item.difference)}."
        if item.winner:
            return f"{best} is better than {other}, by {_margin(item.difference)}{after}."
        return f"no winner. {best} is better{after}, by {_margin(item.difference)}, but worse as it stands."
    if item.difference is None:
        by_byte = [
            other for other in result.comparisons if (other.a, other.b, other.loss) == (item.a, item.b, BITS_PER_BYTE)
        ]
        return f"{item.reason}." if by_byte and item.loss != BITS_PER_BYTE else f"no winner: {item.reason}."
    figure = f"{item.a} minus {item.b} is {plus_minus(item.difference)}{after}"
    return f"no winner: {item.reason}. {figure}." if item.reason else f"no clear difference; {figure}."


def _field(items: list[Comparison], result: Result) -> str:
    judged = [item for item in items if item.difference is not None]
    if not judged:
        return _pair(items[0], result)
    names = list(dict.fromkeys(name for item in judged for name in (item.a, item.b)))
    wins = {name: sum(item.winner == name for item in judged) for name in names}
    beaten = {item.a if item.winner == item.b else item.b for item in judged if item.winner}
    if len(judged) == 1:
        return _pair(judged[0], result) + " The other pairs cannot be compared."
    if not beaten:
        return "no pair has a winner."
    rest = "" if len(judged) == len(items) else " that it can be compared with"
    unbeaten = [name for name in names if name not in beaten]
    if len(unbeaten) == 1 and wins[unbeaten[0]] == sum(unbeaten[0] in (item.a, item.b) for item in judged):
        better = "nearer to the reference" if items[0].loss == KL else "better"
        return f"{unbeaten[0]} is {better} than every other model{rest}."
    losers = ", ".join(name for name in names if name in beaten)
    return f"no single winner. Unbeaten: {', '.join(unbeaten) or 'none'}. Beaten: {losers}."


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
    by_loss: dict[str, list[Comparison]] = {}
    for item in result.comparisons:
        is_ranked = len(result.models) > 2 and item.loss == result.ranking[0].loss
        if not is_ranked and (not brief or item.loss == KL):
            by_loss.setdefault(item.loss, []).append(item)
    if items := by_loss.pop(KL, None):
        yield KL, _pair(items[0], result) if len(items) == 1 else _field(items, result)
    for place in result.ranking[: 1 if brief and len(result.models) > FEW else None]:
        if found := result.models[place.name].reference:
            yield KL, _reference(place.name, found)
    for loss, items in by_loss.items():
        yield loss, _pair(items[0], result) if len(result.models) == 2 else _field(items, result)
    for name, model in result.models.items() if len(result.models) == 1 else ():
        loss, first = next(iter(model.losses.items()))
        yield loss, f"{name} has a loss of {plus_minus(first.raw)}. Its perplexity is {bounds(model.perplexity)}."


def _of_audit(name: str, result: Result, *, brief: bool) -> Iterator[tuple[str, str]]:
    model = result.models[name]
    shown, fields = short_names(result.models)[name] if brief else name, audit_words.off_by(name, result)
    yield from audit_words.of_model(shown, model, result.settings["tolerance"], fields, brief=brief)
    if model.calibration and model.calibration.samples and "log" in model.losses:
        own, data = plus_minus(model.calibration.expected_surprisal), plus_minus(model.losses["log"].raw)
        yield "surprisal", f"{name} finds {own} nats in its own samples, and {data} in the data."


def told_in_full(result: Result) -> list[str]:
    """The models whose audits get sentences of their own in a brief verdict."""
    names = [item.name for item in result.ranking]
    return names if len(names) <= (2 if result.ranking[0].loss == KL else FEW) else names[:1]


def verdicts(result: Result, *, details: bool = False) -> list[tuple[str, str]]:
    """The verdict as labelled sentences. Without `details` it stays short, however many models there are."""
    many, found = len(result.models) > 2, list[tuple[str, str]]()
    if many:
        found.append(("best", ranking.best(result)))
    found += _of_losses(result, brief=many and not details)
    found += [*where.slice_sentences(result), *ranking.evidence(result)]
    if any(model.calibration for model in result.models.values()) or not many:
        told = list(result.models) if details else told_in_full(result)
        found += [row for name in told for row in _of_audit(name, result, brief=len(told) < len(result.models))]
        if others := [name for name in result.models if name not in told]:
            found.append(("audit", audit_words.of_the_others(others, result)))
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


_SENTENCES = {
    Code.DIFFERENT_TOKENS: "not comparable: the models cut the text into different tokens",
    Code.DIFFERENT_TEXT: (
        "not comparable: the models were scored on different parts of the text, as their windows, tokenizers or chat "
        "templates differ"
    ),
    Code.CENSORED: "censored values hide the largest losses",
    Code.BOTH_INFINITE: "both losses are infinite",
    Code.OWN_OUTPUT: "the scores of {model} are of its own output, not of held-out data",
    Code.NO_SPECTRUM: "{model} has no spectrum, and raw {loss} rewards overconfidence",
    Code.IMPROPER: "this loss is not proper even among calibrated models",
    Code.UNSAMPLED_BUCKET: "the data reaches a bucket that a model's samples miss",
    Code.UNSTABLE: "{loss} is unstable where q exceeds 1/e; use shifted-loglog",
    Code.LOSES_TEXT: "the tokenizer of {model} loses some of the text, so its losses are too low",
    Code.SLICE_AS_IT_STANDS: "raw {loss} rewards overconfidence, and a slice is not recalibrated on its own",
    Code.COARSE_BUCKETS: "there are too few observations to recalibrate {model}",
    Code.FEW_UNITS: f"a winner needs data worth at least {UNITS_FOR_WINNER} independent documents or draws",
    Code.NOT_ROBUST: "{model} leads, but not under every way of recalibrating",
    Code.WORSE_RAW: "{model} is worse as it stands",
    Code.NO_SPREAD: "the pilot shows no spread to plan from",
    Code.NO_DIFFERENCE: "the pilot shows no difference; give --difference",
    Code.PILOTS_DIFFERENCE: "if the pilot's difference is the true one; it may well be 0",
    Code.OTHER_BUCKETS: "at least, as the verdict also tries other buckets",
}


def sentence(reason: Reason) -> str:
    return _SENTENCES[reason.code].format(model=reason.model, loss=reason.loss)
