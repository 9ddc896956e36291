"""The words for a result's data, by the task of its models."""

from typing import NamedTuple

from calibrant._core.provenance import Task
from calibrant._core.results import Result
from calibrant._report.formatting import format_count


class Nouns(NamedTuple):
    """What the data of a task is made of."""

    observation: str  # what gets one score
    document: str  # an independent group of those
    outcome: str  # what is predicted
    outcomes: str


NOUNS: dict[Task, Nouns] = {
    "language model": Nouns("token", "document", "token", "tokens"),
    "classifier": Nouns("row", "group", "class", "classes"),
    "recommender": Nouns("set", "group", "item", "items"),
    "strings": Nouns("string", "document", "string", "strings"),
    "scores": Nouns("observation", "document", "outcome", "outcomes"),
}


def find_common_task(result: Result) -> Task:
    """Return the task of those models whose task is known, or "scores" if they differ."""
    tasks = {model.task for model in result.models.values()} - {"scores"}
    return tasks.pop() if len(tasks) == 1 else "scores"


def choose_nouns(result: Result) -> Nouns:
    return NOUNS[find_common_task(result)]


def get_sampling_unit(result: Result) -> str:
    """Return the word for what the intervals take to be independent, such as "row" or "document"."""
    model, nouns = next(iter(result.models.values())), choose_nouns(result)
    return nouns.observation if model.documents == model.observations else nouns.document


def describe_sample(result: Result) -> str:
    """Return a phrase such as "9,000 tokens in 40 documents"."""
    nouns = choose_nouns(result)
    counts = [model.observations for model in result.models.values()]
    size = format_count(max(counts), nouns.observation)
    if min(counts) < max(counts):
        size = f"{min(counts):,} to {size}"
    first = next(iter(result.models.values()))
    return (
        size if first.documents == first.observations else f"{size} in {format_count(first.documents, nouns.document)}"
    )
