"""What lets a report stand alone: its title, its data, its terms and what to do next."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from calibrant._analysis.calibration.cost import is_worth_repair
from calibrant._core.results import BITS_PER_BYTE, KL, Result
from calibrant._report import ranking, words
from calibrant._report.numbers import counted, listed, safe, short_names

_PROTOCOLS = {
    "documents": "each is scored apart",
    "joined": "the texts are joined, as in the transformers guide",
    "llama.cpp": "the texts are joined, and the second half of each window is scored, as by llama-perplexity",
}
_LOSSES = {
    KL: "KL is how far a model's whole distribution is from the reference's, in nats. It is 0 for an exact copy.",
    BITS_PER_BYTE: "Bits per byte is the log loss for each byte of text, which can be compared across tokenizers.",
    "log": "Log loss is the mean of -ln q, in nats, with q the probability that the model gave to what really came.",
    "shifted-loglog": "The shifted-loglog loss is the mean of ln(1 - ln q), in which outliers count for less.",
    "linear": "Linear loss is the mean of -q, or minus the chance that one sample is right.",
}
_RANKING = (
    "Behind the best is the gap to the leader on the same documents, so it is much surer than either figure alone. A "
    "model could be best unless the leader is shown to beat it."
)
_ONE_SIDED = "That test allows only for the leader's pairs, so it can part two models whose own pair has no winner."
_PERPLEXITY = "Perplexity is the exponential of log loss, so 0.01 nats is about 1% of it."
_CHANGES = f"{_PERPLEXITY} The leader has its own, and the others their change from that."


class Step(NamedTuple):
    text: str
    command: str | None = None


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
    size += " tokens" if _settings(result, "window") else " observations"
    size += f" in {counted(models[0].documents, 'document')}" if models[0].documents != models[0].observations else ""
    data, files = _data_names(result), _settings(result, "file")
    origin = listed(data) if data else f"the scores in {listed(files)}" if files else "scores made in Python"
    yield "Data", safe(f"{origin}, with {size}")
    if windows := _settings(result, "window"):
        protocol = (_settings(result, "protocol") or ["documents"])[0]
        replies = "; only replies and completions count" if _settings(result, "score") == ["replies"] else ""
        how = f"{_PROTOCOLS.get(protocol, 'unknown')}. Windows have up to {' or '.join(windows)} tokens{replies}."
        yield "Protocol", safe(f"{protocol}, in which {how}")
    if references := list(dict.fromkeys(model.reference.name for model in models if model.reference)):
        yield "Reference", safe(listed(references))


def of_ranking(result: Result) -> str:
    loss = _LOSSES.get(result.ranking[0].loss, "")
    changes = any(item.perplexity_change for item in result.ranking[1:])
    return " ".join(
        filter(None, (loss, _RANKING, _ONE_SIDED if len(result.models) > 2 else "", _CHANGES if changes else ""))
    )


def of_verdict(result: Result) -> list[str]:
    """The terms that it uses, but for those that the ranking has explained."""
    said = result.ranking[0].loss if len(result.models) > 1 else None
    losses = dict.fromkeys((result.ranking[0].loss, *result.settings["losses"]))
    terms = [" ".join(_LOSSES[loss] for loss in losses if loss in _LOSSES and loss != said)]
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
    return [*filter(None, terms), f"A ± or a bracketed range is an interval. {words.levels(result)}"]


def _to_repair(result: Result) -> list[str]:
    """Not a baseline that is beaten, nor a copy, whose flaws against the data are mostly its original's."""
    baseline, leader = next(iter(result.models)), result.ranking[0]
    names = [] if leader.loss == KL else words.told_in_full(result)
    return [
        name for name in names if (name == leader.name or name != baseline) and is_worth_repair(result.models[name])
    ]


def next_steps(result: Result) -> list[Step]:
    steps, short = [], short_names(result.models)
    pair = ranking.closest(result)
    if pair and result.ranking[1].could_be_best and pair.documents_to_separate:
        more = pair.documents_to_separate - result.models[pair.a].documents
        names = f"{short[pair.a]} and {short[pair.b]}"
        if more > 100 * result.models[pair.a].documents:
            steps.append(Step(f"Choose between {names} on other grounds; a hundred times the data may not part them."))
        elif more > 0:
            steps.append(
                Step(f"If the gap holds, about {counted(more, f'more {ranking.unit_of(result)}')} would part {names}.")
            )
    if result.ranking[0].loss == KL and result.gate is None:
        steps.append(Step("Take the cheapest whose KL you can accept. --max-kl X sets a limit."))
    for name in _to_repair(result):
        if command := result.repairs.get(name):
            steps.append(Step(f"Try to repair {short[name]}, and keep that if it lowers the held-out loss:", command))
        else:
            steps.append(Step(f"Try to repair {short[name]} with calibrate or, for logits, LogitMap.fit."))
    return [Step(safe(step.text), step.command and safe(step.command)) for step in steps]


def last_resort(result: Result) -> Step:
    """For a result that calls for nothing else."""
    if result.gate is not None and not result.gate.passed:
        return Step("Add the data that the gate asks for or, if a model is worse, read the documents that differ most.")
    if result.slices:
        return Step("Read the worst slices and the documents that differ most, to see whether they matter to your use.")
    return Step("A mean can hide harm to part of the data. Run again with --by FIELD, --by position or --by class.")
