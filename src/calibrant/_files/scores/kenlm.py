"""The output of KenLM's `query`, in base-10 logs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import File
from calibrant._files.scores.batch_builder import BatchBuilder, expecting, logprob_of
from calibrant._files.scores.reader import ReadRequest

_WORD = re.compile(r"(\S*)=(\d+) \d+ (\S+)")
_SUMMARY = ("Perplexity including OOVs:", "Perplexity excluding OOVs:", "OOVs:\t", "Tokens:\t", "Name:query")
_TOTAL = re.compile(r"Total: \S+ OOV: \d+")
_ADVICE = "run `query MODEL < TEXT` with no -v option"
_SOURCE = Provenance(
    "KenLM query", {"scores": "each word's field", "documents": "each sentence"}, "base-10 log probabilities"
)


class _Word(NamedTuple):
    text: str
    id: int  # 0 if it is out of vocabulary
    logprob: float


def recognises(file: File) -> bool:
    line = file.head(0)[-1] if file.kind == "text" and not file.is_json else ""
    if _TOTAL.fullmatch(line) or line.startswith(_SUMMARY[0]):
        return True
    return "\t" in line and bool(_WORD.fullmatch(line.split("\t")[0][:1000]))


def _words(line: str) -> list[_Word]:
    words = []
    for field in line.split("\t"):
        if field.startswith("Total: ") or f"{field}\t".startswith(_SUMMARY):
            break
        if match := _WORD.fullmatch(field.strip(" ")):
            words.append(_Word(match[1], int(match[2]), logprob_of(match[3]) * math.log(10)))
        elif field.strip():
            raise CalibrantError(f"{quote(field)} is not `word=id length log10p`; {_ADVICE}")
    return words


def _sentences(file: File, notes: list[str]) -> Iterator[list[_Word]]:
    """Each sentence's words. A line ends with its total; `-v word` prints none, so there only `</s>` parts them."""
    for number, line in enumerate(file.lines(), 1):
        with expecting(f"line {number}", "KenLM"):
            words = _words(line)
        start = 0
        if "Total: " not in line:
            for end, word in enumerate(words, 1):
                if word.text == "</s>":
                    yield words[start:end]
                    start = end
            if words[start:]:
                notes.append(f"Line {number} has no end of sentence, as KenLM's input lacked a final newline.")
        if words[start:]:
            yield words[start:]


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    """Batches of scores, with each sentence as a document. KenLM's own summary is not used, as it can be wrong."""
    rows, notes = BatchBuilder(), list[str]()
    unknown = known = 0
    known_nats = 0.0
    for index, words in enumerate(_sentences(file, notes)):
        if rows.full:
            yield rows.take(Origin(source=_SOURCE))
        rows.add(f"{request.prefix}{index}", [word.logprob for word in words], text=[word.text for word in words])
        listed = [word.logprob for word in words if word.id]
        unknown += len(words) - len(listed)
        known, known_nats = known + len(listed), known_nats - sum(listed)
    if not len(rows):
        raise CalibrantError(f"it holds no word's score; {_ADVICE}")
    if unknown:
        without = f" Without them the log loss is {known_nats / known:.6f}." if known else ""
        notes.append(
            f"{unknown} word(s) are out of vocabulary and scored as <unk>, which favours small vocabularies.{without}"
        )
    yield rows.take(Origin(tuple(notes[-5:]), source=_SOURCE))
