"""What lets a report stand alone: its title, its data, its terms and what to do next."""

import os
from collections.abc import Iterator

from calibrant._analysis.calibration.cost import is_worth_repair
from calibrant._analysis.metrics import KL, TOP1_AGREEMENT, TOTAL_VARIATION
from calibrant._core.results import Result
from calibrant._report.numbers import counted, listed, metric_in, safe, short_names
from calibrant._report.sections import ranking, verdict

_PROTOCOLS = {
    "documents": "each is scored apart",
    "joined": "the texts are joined, as in the transformers guide",
    "llama.cpp": "the texts are joined, and the second half of each window is scored, as by llama-perplexity",
}
SLICES = (
    "Each slice is the rows with one value of {field}. The intervals hold for all slices at once. In the pooled mean "
    "each observation counts the same, and in the unweighted mean each slice does."
)
CLASSES = (
    "Observed is a class's share of the data, and expected is the mean probability that the model gives it over all "
    "rows. A ratio over 1 means that the model gives it too little. A class that few documents hold is judged only "
    "through its group. The intervals hold for all of a model's classes and groups at once."
)
MOST_DIFFERENT = (
    "Each figure is a document's part of the raw difference, and the parts of all documents add up to it. Stronger "
    "shades mark the tokens that differ more."
)
DIVERGENCES = (
    "These are the positions with the most KL from the reference, with each side's likeliest outcomes there. What came "
    "next in the data is underlined."
)
REFERENCE_AUDIT = (
    "Outcomes are grouped by the probability that the model gives them. Observed is what the reference gives to the "
    "same outcomes, so a ratio over 1 means that the model gives them too little."
)
AUDIT = (
    "Each row is a bucket: all the outcomes to which the model gives a probability in that range. Observed is their "
    "share of the data, and expected is the share that the model predicts, so a calibrated model has every ratio near "
    "1. Total variation is half the sum of the gaps. The intervals hold for all of a model's buckets at once."
)
FLAGGED = (
    "These are the buckets with the most misplaced mass. In excerpts, darker tokens were more surprising, and "
    "underlined ones fell in the bucket."
)
_TABLES = (
    "A raw loss is the plain mean. A calibrated loss is the loss once each bucket of probability has been set to what "
    "the data shows, which takes away any gain from overconfidence. A difference in loss below 0 favours the first of "
    "the pair."
)
_RANKING = (
    "Behind the best is the gap to the leader on the same documents, so it is much surer than either figure alone. A "
    "model could be best unless the leader is shown to beat it."
)
_ONE_SIDED = "That test allows only for the leader's pairs, so it can part two models whose own pair has no winner."
_PERPLEXITY = "Perplexity is the exponential of log loss, so 0.01 nats is about 1% of it."
_CHANGES = f"{_PERPLEXITY} The leader has its own, and the others their change from that."


def _settings(result: Result, key: str) -> list[str]:
    values = (model.settings.get(key) for model in result.models.values())
    return list(dict.fromkeys(str(value) for value in values if value is not None))


def _data_names(result: Result) -> list[str]:
    sources = (model.source and model.source.data for model in result.models.values())
    return list(dict.fromkeys(data.name for data in sources if data and data.name)) or _settings(result, "data")


def title(result: Result) -> str:
    names, data = list(short_names(result.models).values()), _data_names(result)
    text = f"{len(names)} models compared"
    if len(names) <= 2:
        text = f"{names[1]} against {names[0]}" if names[1:] else f"Evaluation of {names[0]}"
    return safe(f"{text} on {os.path.basename(data[0].rstrip('/'))}" if len(data) == 1 else text)


def about(result: Result) -> Iterator[tuple[str, str]]:
    """What was measured, as labelled lines."""
    models = list(result.models.values())
    counts = sorted({model.observations for model in models})
    size = " to ".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
    size += " tokens" if _settings(result, "protocol") and not _settings(result, "first_tokens") else " observations"
    size += f" in {counted(models[0].documents, 'document')}" if models[0].documents != models[0].observations else ""
    data, files = _data_names(result), _settings(result, "file")
    origin = listed(data) if data else f"the scores in {listed(files)}" if files else "scores made in Python"
    yield "Data", safe(f"{origin}, with {size}")
    for protocol in _settings(result, "protocol"):
        windows = _settings(result, "window")
        replies = "; only replies and completions count" if _settings(result, "score") == ["replies"] else ""
        how = f"{_PROTOCOLS.get(protocol, 'unknown')}. Windows have up to {' or '.join(windows)} tokens{replies}."
        yield "Protocol", safe(f"{protocol}, in which {how}")
    if references := list(dict.fromkeys(model.reference.name for model in models if model.reference)):
        yield "Reference", safe(listed(references))


def of_ranking(result: Result) -> str:
    loss = metric_in(result, result.ranking[0].loss).description
    changes = any(item.perplexity_change for item in result.ranking[1:])
    return " ".join(
        filter(None, (loss, _RANKING, _ONE_SIDED if len(result.models) > 2 else "", _CHANGES if changes else ""))
    )


def of_tables(result: Result) -> str:
    """Return the explanation of the tables of losses and differences."""
    if not any(model.reference for model in result.models.values()):
        return _TABLES
    return f"{_TABLES} {TOTAL_VARIATION.description} {TOP1_AGREEMENT.description}"


def of_verdict(result: Result) -> list[str]:
    """The terms that it uses, but for those that the ranking has explained."""
    said = result.ranking[0].loss if len(result.models) > 1 else None
    losses = dict.fromkeys((result.ranking[0].loss, *result.settings["losses"], *result.settings.get("metrics", ())))
    terms = [" ".join(filter(None, (metric_in(result, loss).description for loss in losses if loss != said)))]
    if said is None:
        terms.append(_PERPLEXITY)
    if any(item.basis == "calibrated" for item in result.comparisons):
        terms.append(
            "Overconfidence can lower most losses but log loss, so those are judged after recalibration: each range "
            "of probability is first given the mass that the data shows there."
        )
    if any(model.calibration for model in result.models.values()):
        terms.append(
            "The audit sorts all possible outcomes into buckets by their probability. A model is miscalibrated if some "
            f"bucket is shown to come over {result.settings['tolerance']:.0%} more or less often than it expects. The "
            "cost is the log loss that such gaps account for. An overconfident model gives its likeliest outcomes too "
            "much, and one with a thin tail gives rare ones too little."
        )
    return [*filter(None, terms), f"A ± or a bracketed range is an interval. {verdict.levels(result)}"]


def _to_repair(result: Result) -> list[str]:
    """Not a baseline that is beaten, nor a copy, whose flaws against the data are mostly its original's."""
    baseline, leader = next(iter(result.models)), result.ranking[0]
    names = [] if metric_in(result, leader.loss).needs_reference else verdict.told_in_full(result)
    return [
        name for name in names if (name == leader.name or name != baseline) and is_worth_repair(result.models[name])
    ]


def next_steps(result: Result) -> list[tuple[str, str | None]]:
    """Return what to do next, each step with the command for it if there is one."""
    steps: list[tuple[str, str | None]] = []
    short = short_names(result.models)
    pair = ranking.closest(result)
    if pair and result.ranking[1].could_be_best and pair.documents_to_separate:
        more = pair.documents_to_separate - result.models[pair.a].documents
        names = f"{short[pair.a]} and {short[pair.b]}"
        if more > 100 * result.models[pair.a].documents:
            steps.append(
                (f"Choose between {names} on other grounds; a hundred times the data may not part them.", None)
            )
        elif more > 0:
            size = counted(more, f"more {ranking.unit_of(result)}")
            steps.append((f"If the gap holds, about {size} would part {names}.", None))
    if metric_in(result, result.ranking[0].loss) is KL and result.gate is None:
        steps.append(("Take the cheapest whose KL you can accept. --max-kl X sets a limit.", None))
    for name in _to_repair(result):
        if command := result.repairs.get(name):
            steps.append((f"Try to repair {short[name]}, and keep that if it lowers the held-out loss:", command))
        else:
            steps.append((f"Try to repair {short[name]} with calibrate or, for logits, LogitMap.fit.", None))
    return [(safe(text), command and safe(command)) for text, command in steps]


def last_resort(result: Result) -> str:
    """Return the next step for a result that calls for no other."""
    if result.gate is not None and not result.gate.passed:
        return "Add the data that the gate asks for or, if a model is worse, read the documents that differ most."
    if result.slices:
        return "Read the worst slices and the documents that differ most, to see whether they matter to your use."
    return "A mean can hide harm to part of the data. Run again with --by FIELD, --by position or --by class."
