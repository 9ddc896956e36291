"""The text that lets a report stand alone: its title, its data and its terms."""

import os
from collections.abc import Iterator

from calibrant._analysis.metrics import TOP1_AGREEMENT, TOTAL_VARIATION
from calibrant._core.results import Result
from calibrant._report.blocks import LabelledText
from calibrant._report.formatting import (
    join_names,
    list_metric_names,
    look_up_metric,
    sanitise,
    shorten_names,
)
from calibrant._report.nouns import describe_sample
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
_TABLES = "A raw loss is the plain mean. A difference in loss below 0 favours the first of the pair."
CALIBRATED_LOSS = (
    "A calibrated loss is for comparing models, and is not what a repair would give. Each bucket of probability is set "
    "to what the data shows, and its outcomes are made equally likely. That takes away any gain from overconfidence, "
    "and some real information too, so even a true model's is usually above its raw loss."
)
_RANKING = (
    "Behind the best is the gap to the leader on the same documents, so it is much surer than either figure alone. A "
    "model could be best unless another is shown to beat it."
)
_ONE_SIDED = "That test allows only for the leader's pairs, so it can part two models whose own pair has no winner."
_PERPLEXITY = "Perplexity is the exponential of log loss, so 0.01 nats is about 1% of it."
_CHANGES = f"{_PERPLEXITY} The leader has its own, and the others their change from that."


def _collect_setting(result: Result, key: str) -> list[str]:
    """Return the distinct values that the models have for a setting."""
    values = (model.settings.get(key) for model in result.models.values())
    return list(dict.fromkeys(str(value) for value in values if value is not None))


def _collect_data_names(result: Result) -> list[str]:
    """Return the distinct names of the data that the models were scored on."""
    sources = (model.source.data for model in result.models.values() if model.source)
    names = list(dict.fromkeys(data.name for data in sources if data and data.name))
    return names or _collect_setting(result, "data")


def make_title(result: Result) -> str:
    labels = list(shorten_names(result.models).values())
    reference = result.models[result.ranking[0].name].reference
    if reference and ranking.get_ranking_metric(result).needs_reference:
        title = f"{labels[0] if len(labels) == 1 else f'{len(labels)} models'} against {reference.name}"
    elif len(labels) == 1:
        title = f"Evaluation of {labels[0]}"
    elif len(labels) == 2:
        title = f"{labels[1]} against {labels[0]}"
    else:
        title = f"{len(labels)} models compared"
    data_names = _collect_data_names(result)
    if len(data_names) == 1:
        title += f" on {os.path.basename(data_names[0].rstrip('/'))}"
    return sanitise(title)


def _describe_data(result: Result) -> str:
    """Return a phrase such as "text.jsonl, with 9,000 tokens in 40 documents"."""
    if data_names := _collect_data_names(result):
        origin = join_names(data_names)
    elif files := _collect_setting(result, "file"):
        origin = f"the scores in {join_names(files)}"
    else:
        origin = "scores made in Python"

    return f"{origin}, with {describe_sample(result)}"


def describe_setup(result: Result) -> Iterator[LabelledText]:
    """Yield lines on the data, on each protocol (the way that texts are cut into windows), and on any reference."""
    yield "Data", sanitise(_describe_data(result))
    for protocol in _collect_setting(result, "protocol"):
        meaning = _PROTOCOLS.get(protocol, "unknown")
        windows = " or ".join(_collect_setting(result, "window"))
        replies = "; only replies and completions count" if _collect_setting(result, "score") == ["replies"] else ""
        yield "Protocol", sanitise(f"{protocol}, in which {meaning}. Windows have up to {windows} tokens{replies}.")
    references = dict.fromkeys(model.reference.name for model in result.models.values() if model.reference)
    if references:
        yield "Reference", sanitise(join_names(list(references)))


def explain_ranking(result: Result) -> str:
    """Return the explanation of the ranking's columns."""
    metric = ranking.get_ranking_metric(result)
    sentences = [metric.description] if metric.description else []
    if metric.higher_is_better:
        sentences.append("Higher is better.")
    sentences.append(_RANKING)
    if len(result.models) > 2:
        sentences.append(_ONE_SIDED)
    if any(rank.perplexity_change for rank in result.ranking[1:]):
        sentences.append(_CHANGES)
    return " ".join(sentences)


def explain_tables(result: Result) -> str:
    """Return the explanation of the tables of losses and differences."""
    if not any(model.reference for model in result.models.values()):
        return _TABLES
    return f"{_TABLES} {TOTAL_VARIATION.description} {TOP1_AGREEMENT.description}"


def explain_terms(result: Result) -> list[str]:
    """Return paragraphs that define the verdict's terms, except for those that the ranking has explained."""
    has_ranking = len(result.models) > 1
    names = list(dict.fromkeys((result.ranking[0].loss, *list_metric_names(result))))
    descriptions = [look_up_metric(result, name).description for name in (names[1:] if has_ranking else names)]
    paragraphs = [" ".join(filter(None, descriptions))] if any(descriptions) else []
    if not has_ranking:
        paragraphs.append(_PERPLEXITY)
    if any(pair.basis == "calibrated" for pair in result.comparisons):
        paragraphs.append(
            "Overconfidence can lower most losses but log loss, so those are judged after recalibration: each range "
            "of probability is first given the mass that the data shows there."
        )
    if any(model.calibration for model in result.models.values()):
        paragraphs.append(
            "The audit sorts all possible outcomes into buckets by their probability. A model is miscalibrated if some "
            f"bucket is shown to come over {result.settings['tolerance']:.0%} more or less often than it expects. The "
            "cost is the log loss that such gaps account for. An overconfident model gives its likeliest outcomes too "
            "much, and one with a thin tail gives rare ones too little."
        )
    paragraphs.append(f"A ± or a bracketed range is an interval. {verdict.explain_intervals(result)}")
    return paragraphs
