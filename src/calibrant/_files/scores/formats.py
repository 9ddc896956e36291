"""The readers of scores, in the order in which they are asked. It imports none of them, as `--help` needs it."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A module that is a `Reader`, and the values of `--format` that choose it for a file of text."""

    module: str
    formats: tuple[str, ...] = ()
    takes_map: bool = False
    takes_reference: bool = False


READERS = [
    Entry("calibrant._files.scores.saved_scores"),
    Entry("calibrant._files.scores.arrays", takes_map=True, takes_reference=True),
    Entry("calibrant._files.scores.lm_eval", ("lm-eval",)),
    Entry("calibrant._files.scores.servers.responses", ("openai", "vllm", "llamacpp", "ollama", "sglang")),
    Entry("calibrant._files.scores.kenlm", ("kenlm",)),
    Entry(
        "calibrant._files.scores.tables", ("table", "lines", "classes"), takes_map=True
    ),  # it takes any file, so it comes last
]


def formats() -> list[str]:
    return [name for entry in READERS for name in entry.formats]
