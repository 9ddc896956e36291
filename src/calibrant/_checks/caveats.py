"""How much each warning should change a decision, and its form for the first screen."""

import re
from typing import Literal, NamedTuple

from calibrant._core.results import Caveat

# Readers and models leave their notes as text, which is saved with the scores, so those are known by how they start.
MINOR_NOTES = (
    "Columns not used",
    "Arrays not used",
    "Each observation is",
    "Each line is a sentence",
    "The scores do not record each token's context",
    "The map gives every outcome",
    "The network's scores depend",
)
MAJOR_NOTES = ("These figures are on sampled", "These figures are among", "These probabilities were taken after")


class RatedWarning(NamedTuple):
    """A warning whose importance is not the usual one, or whose first sentence does not sum it up."""

    text: str
    importance: Literal["high", "medium", "low"]
    summary: str = ""


def major(text: str, summary: str = "") -> RatedWarning:
    """Return a warning that makes some figure untrustworthy."""
    return RatedWarning(text, "high", summary)


def minor(text: str) -> RatedWarning:
    """Return a warning that changes no decision on the first screen."""
    return RatedWarning(text, "low")


def rate(warning: str | RatedWarning) -> tuple[str, Caveat]:
    """Return a warning's whole text, and its brief form."""
    if isinstance(warning, str):
        is_minor, is_major = warning.startswith(MINOR_NOTES), warning.startswith(MAJOR_NOTES)
        warning = minor(warning) if is_minor else major(warning) if is_major else RatedWarning(warning, "medium")
    first_sentence = re.split(r"(?<=\.) (?=[A-Z])", warning.text, maxsplit=1)[0]
    return warning.text, Caveat(warning.summary or first_sentence, warning.importance)
