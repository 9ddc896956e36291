"""The sentences that answer the user's question."""

import math
import re
from collections.abc import Iterator, Sequence

from calibrant._analysis.metrics import KL, Metric
from calibrant._core.results import Rank, Slice
from calibrant._report.formatting import format_count, join_names, sanitise, shorten
from calibrant._report.screen.digits import as_perplexity_change, describe_percentage_change, write_roughly
from calibrant._report.screen.figures import find_headline, list_asked_metrics, speaks_of_perplexity
from calibrant._report.screen.subjects import MAX_SLICE_LABEL, Subjects, contrast_with_reference
from calibrant._report.sections import audit_text
from calibrant._report.sections.slice_text import FieldSlices, group_by_field, label_slice

_VERDICTS = {1: "better", -1: "worse"}
_MIN_SAVING = 0.01  # of a model's size, for another to be called smaller


def write_answer(subjects: Subjects) -> str:
    """Return the answer, in one or two sentences."""
    if subjects.are_copies:
        sentences = _describe_copies(subjects)
    elif subjects.pair:
        sentences = _describe_pair(subjects, *subjects.pair)
    elif len(subjects.ranks) > 1:
        sentences = _describe_ranking(subjects)
    else:
        sentences = _describe_only_model(subjects)
    opening = "After recalibration, " if subjects.result.settings.get("recalibrate") else ""
    text = " ".join(sentences)
    if opening and not text.startswith(tuple(subjects.labels.values())):
        text = text[0].lower() + text[1:]
    return opening + text


def _name_metric(subjects: Subjects, metric: Metric) -> str:
    return sanitise(f"calibrated {metric.label}" if subjects.is_recalibrated(metric) else metric.label)


def _describe_only_model(subjects: Subjects) -> Iterator[str]:
    """Yield whether a model's probabilities can be trusted, or why that is not known."""
    ((name, model),) = subjects.result.models.items()
    label, nouns = subjects.labels[name], subjects.nouns
    if headline := find_headline(subjects):
        yield f"The {headline.label} of {label} is {headline.write(model, with_interval=True) or 'not known'}."
    elif model.zero_probability:
        sample = format_count(model.observations, nouns.observation)
        yield f"{label} gives probability 0 to {model.zero_probability:,} of {sample}, so its log loss is infinite."
        if flaw := audit_text.describe_flaw(model):
            yield f"On the others it {flaw}."
    else:
        where = audit_text.locate_miscalibration(name, subjects.result)
        yield sanitise(audit_text.describe_calibration(label, model, subjects.result.settings["tolerance"], where))


def _describe_copies(subjects: Subjects) -> Iterator[str]:
    """Yield which model is nearest to the reference, and what a smaller one costs."""
    result, labels = subjects.result, subjects.labels
    leader, *others = subjects.ranks
    reference = labels[subjects.reference or ""]
    checks = () if result.gate is None else result.gate.checks  # A gate that failed is false.
    within_limit = [check for check in checks if check.name == "max-kl"]
    if not others:
        yield from _describe_only_copy(subjects, leader.name, reference)
        return
    if result.gate is not None and result.gate.smallest:
        yield f"{labels[result.gate.smallest]} is the smallest model that is shown to be within --max-kl."
    elif within_limit and not any(check.passed for check in within_limit if check.by is None):
        yield "No model is shown to be within --max-kl."

    contrasts = {rank.name: subjects.contrast(result, leader.name, rank.name, subjects.metric) for rank in others}
    is_first = leader is result.ranking[0]  # so that its own tests, which are one-sided, hold
    rivals = [rank.name for rank in others if (rank.could_be_best if is_first else contrasts[rank.name].sign <= 0)]
    if reason := next((contrasts[name].reason for name in rivals if contrasts[name].reason), None):
        yield sanitise(f"No model is shown to be closest to {reference}: {reason}.")
    elif rivals:
        names = join_names([labels[name] for name in (leader.name, *rivals)], max_names=4)
        yield f"The data cannot tell which of {names} is closest to {reference}."
    else:
        yield f"{labels[leader.name]} is closest to {reference}."
    if not within_limit:
        yield from _describe_saving(subjects, leader, others)


def _describe_only_copy(subjects: Subjects, name: str, reference: str) -> Iterator[str]:
    model, label = subjects.result.models[name], subjects.labels[name]
    assert model.reference is not None
    contrast = contrast_with_reference(model)
    figure = "perplexity" if subjects.task == "language model" else "log loss"
    if headline := find_headline(subjects):
        yield f"For {label}, the {headline.label} is {headline.write(model, with_interval=True)}."
    elif model.reference.kl.mean == 0:
        yield f"{label} gives the same probabilities as {reference} on this data."
    elif contrast.sign:
        yield f"{label} differs from {reference} enough to {'lower' if contrast.sign > 0 else 'raise'} its {figure}."
    else:
        yield f"{label} differs from {reference}, but the data shows no change in its {figure}."


def _describe_saving(subjects: Subjects, leader: Rank, others: Sequence[Rank]) -> Iterator[str]:
    """Yield what the nearest of the smaller models saves, and how much further it is."""
    models = subjects.result.models
    sizes = {rank.name: size.bytes for rank in (leader, *others) if (size := models[rank.name].size)}
    if len(sizes) <= len(others) or len(set(sizes.values())) == 1:
        return
    savings = ((rank, 1 - sizes[rank.name] / sizes[leader.name]) for rank in others)
    smaller, saving = next(((rank, saving) for rank, saving in savings if saving >= _MIN_SAVING), (None, 0.0))
    if smaller is None:
        yield f"None is smaller than {subjects.labels[leader.name]}."
        return
    text = f"{subjects.labels[smaller.name]} is {saving:.0%} smaller than {subjects.labels[leader.name]}"
    if subjects.metric is KL and 0 < leader.value.mean <= smaller.value.mean < math.inf:
        text += f", at {write_roughly(smaller.value.mean / leader.value.mean)} times the KL"
    yield f"{text}."


def _name_slices(field: FieldSlices, parts: Sequence[Slice]) -> str:
    """Return a phrase such as "on code and prose". Values that are no words follow their field's name."""
    if len(parts) == len(field.slices) > 1:
        return f"on every {sanitise(field.name)}"
    labels = [shorten(label_slice(part), MAX_SLICE_LABEL) for part in parts]
    are_words = all(
        re.match(r"[^\W\d]{3}", label) and label.lower() not in ("true", "false", "yes") for label in labels
    )
    values = join_names(labels, max_names=3 if len(labels) == 3 else 2)
    return f"on {values}" if are_words else f"on {sanitise(field.name)} {values}"


def _sort_slices(subjects: Subjects, field: FieldSlices, name: str, other: str) -> tuple[list[Slice], list[Slice]]:
    """Return the slices in which a model is shown to be better than another, and worse, each from the largest gap."""
    shown = []
    for part in field.slices:
        contrast = subjects.contrast(part, name, other, subjects.slice_metric)
        if contrast.sign and contrast.change:
            shown.append((contrast.sign, abs(contrast.change.mean), part))
    shown.sort(key=lambda entry: -entry[1])
    return [part for sign, _, part in shown if sign > 0], [part for sign, _, part in shown if sign < 0]


def _describe_pair(subjects: Subjects, name: str, baseline: str) -> Iterator[str]:
    """Yield whether a candidate is better than its baseline, and where. A trade-off between slices comes first."""
    label, other = subjects.labels[name], subjects.labels[baseline]
    fields = [(field, *_sort_slices(subjects, field, name, baseline)) for field in group_by_field(subjects.result)]
    sign = subjects.contrast(subjects.result, name, baseline, subjects.metric).sign
    for field, better, worse in fields:
        if better and worse:
            gains, losses = _name_slices(field, better), _name_slices(field, worse)
            harm = subjects.contrast(worse[0], name, baseline, subjects.slice_metric).change
            if harm and math.isfinite(harm.mean) and speaks_of_perplexity(subjects, subjects.slice_metric):
                most = "up to " if len(worse) > 1 else ""
                losses += f", where its perplexity is {most}{write_roughly(as_perplexity_change(harm).mean)}% higher"
            yield f"There is a trade-off: {label} is better than {other} {gains}, and worse {losses}."
            yield f"Over all the data, {_describe_difference(subjects, name, baseline, 'it', '')}"
            return

    overall = _describe_difference(subjects, name, baseline, label, other)
    yield overall if overall.startswith(label) else overall[0].upper() + overall[1:]
    for field, better, worse in fields:
        if against := (worse if sign > 0 else better if sign < 0 else better or worse):
            yield f"But {label} is {'better' if better else 'worse'} {_name_slices(field, against)}."
            return
    for field, better, worse in fields:
        if shown := better or worse:
            verb, opposite = ("gains", "worse") if better else ("loses", "better")
            where = _name_slices(field, shown[:1])
            yield f"It {verb} most {where}, and no {sanitise(field.name)} is shown to be {opposite}."
            return


def _explain(reason: str | None) -> str:
    """Return why there is no winner, as it follows a colon."""
    return sanitise(reason or "").removeprefix("not comparable: ")


def _describe_difference(subjects: Subjects, name: str, baseline: str, label: str, other: str) -> str:
    """Return a sentence, with no capital, on a candidate against its baseline. Without `other`, that was just named."""
    result, metric = subjects.result, subjects.metric
    contrast = subjects.contrast(result, name, baseline, metric)
    if contrast.reason and not contrast.sign:
        return f"neither is shown to be better: {_explain(contrast.reason)}."

    by_sign: dict[int, list[str]] = {1: [], -1: [], 0: []}
    for each in list_asked_metrics(subjects):
        by_sign[subjects.contrast(result, name, baseline, each).sign].append(_name_metric(subjects, each))
    opposed = [sign for sign in (1, -1) if by_sign[sign] and sign != contrast.sign]
    clauses = [f"{_VERDICTS[sign]} in {join_names(by_sign[sign])}" for sign in opposed]
    but = f", but {' and '.join(clauses)}" if clauses else ""

    change, perplexity = contrast.change, ""
    if change and math.isfinite(change.mean) and speaks_of_perplexity(subjects, metric) and not but:
        perplexity = f": its perplexity is {describe_percentage_change(as_perplexity_change(change))}"
    than, criterion = f" than {other}" if other else "", _name_metric(subjects, metric)
    if contrast.sign:
        verdict = f"{label} is {_VERDICTS[contrast.sign]}{than}"
        return f"{verdict}{perplexity}." if perplexity else f"{verdict} in {join_names(by_sign[contrast.sign])}{but}."
    if but:
        return f"{label} is not clearly better or worse{than} in {criterion}{but}."
    if change is not None and change.mean == 0:
        return f"the two have the same {criterion}."
    if not other:
        return "neither is shown to be better."
    return f"the data cannot tell whether {label} is better or worse{than}{perplexity or f' in {criterion}'}."


def _describe_ranking(subjects: Subjects) -> Iterator[str]:
    """Yield which of three or more models is the best, or which could be, and any slice on which another beats it."""
    labels = subjects.labels
    leader, *others = subjects.ranks
    label, criterion = labels[leader.name], _name_metric(subjects, subjects.metric)
    rivals = [labels[rank.name] for rank in others if rank.could_be_best and not rank.reason]
    unjudged = [rank for rank in others if rank.reason]
    if len(unjudged) == len(others):
        yield f"No model is shown to be the best: {_explain(unjudged[0].reason)}."
        return
    if rivals:
        yield f"The data cannot tell which of {join_names([label, *rivals], max_names=4)} is best in {criterion}."
    elif unjudged:
        yield f"{label} leads in {criterion}."
    else:
        yield f"{label} is the best of the {len(subjects.ranks)} in {criterion}."

    if unjudged:
        names = [labels[rank.name] for rank in unjudged if rank.reason == unjudged[0].reason]
        yield f"It cannot be judged against {join_names(names)}: {_explain(unjudged[0].reason)}."
        return
    for field in group_by_field(subjects.result):
        for rank in others:
            if better := _sort_slices(subjects, field, rank.name, leader.name)[0]:
                yield f"There is a trade-off: {labels[rank.name]} is better than {label} {_name_slices(field, better)}."
                return
