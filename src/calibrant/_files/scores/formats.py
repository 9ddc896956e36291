"""The readers of scores, in the order in which they are tried. None is imported here, as `--help` needs this list."""

from typing import NamedTuple


class ReaderEntry(NamedTuple):
    """A module that is a `Reader`, and what it can read."""

    module: str
    formats: tuple[str, ...] = ()  # the values of `--format` that choose it for a file of text
    options: tuple[str, ...] = ()  # the fields of `ReadOptions` that it takes, beside those that its batches name
    takes_reference: bool = False


READERS = [
    ReaderEntry("calibrant._files.scores.saved_scores"),
    ReaderEntry("calibrant._files.scores.arrays", takes_reference=True),
    ReaderEntry("calibrant._files.scores.lm_eval", ("lm-eval",), options=("renormalise",)),
    ReaderEntry(
        "calibrant._files.scores.servers.responses",
        ("openai", "vllm", "llamacpp", "ollama", "sglang"),
        options=("max_tokens",),
    ),
    ReaderEntry("calibrant._files.scores.kenlm", ("kenlm",)),
    # This one takes any file, so it comes last.
    ReaderEntry("calibrant._files.scores.tables", ("table", "lines", "classes")),
]


def list_formats() -> list[str]:
    """Return the values of `--format` that choose a reader."""
    return [name for entry in READERS for name in entry.formats]
