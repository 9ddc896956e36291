"""Reading the output of KenLM's `query`, which is in base-10 logs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from calibrant._base.arrays import encode_utf8
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import InputFile
from calibrant._files.scores.batch_builder import BatchBuilder, explain_bad_record, parse_logprob
from calibrant._files.scores.reader import ReadRequest

_WORD = re.compile(r"(\S*)=(\d+) \d+ (\S+)", re.ASCII)  # word=id, the length of the n-gram that matched, and log10 p
_SUMMARY_STARTS = ("Perplexity including OOVs:", "Perplexity excluding OOVs:", "OOVs:\t", "Tokens:\t", "Name:query")
_TOTAL = re.compile(r"Total: \S+ OOV: \d+")
_ADVICE = "run `query MODEL < TEXT` with no -v option"
_MAX_NOTES = 5
_SOURCE = Provenance(
    "KenLM query", {"scores": "each word's field", "documents": "each sentence"}, "base-10 log probabilities"
)


class _Word(NamedTuple):
    text: str
    id: int  # 0 if it is out of vocabulary
    logprob: float  # a natural log


def recognises(file: InputFile) -> bool:
    if file.kind != "text" or file.is_json:
        return False
    line = file.first_nonblank_line()
    if _TOTAL.fullmatch(line) or line.startswith(_SUMMARY_STARTS[0]):
        return True
    first_field, tab, _ = line.partition("\t")
    return bool(tab and _WORD.fullmatch(first_field[:1000]))


def read(file: InputFile, request: ReadRequest) -> Iterator[Scores]:
    """Yield batches of scores, with each sentence as a document. KenLM's summary is not used, as it can be wrong."""
    builder = BatchBuilder()
    notes: list[str] = []
    n_known = n_unknown = lost_bytes = 0
    known_loss = 0.0
    for index, words in enumerate(_read_sentences(file, notes)):
        if builder.is_full:
            yield builder.take(Origin(source=_SOURCE))
        builder.add(f"{request.prefix}{index}", [word.logprob for word in words], text=[word.text for word in words])
        known_logprobs = [word.logprob for word in words if word.id]
        n_known += len(known_logprobs)
        n_unknown += len(words) - len(known_logprobs)
        known_loss -= sum(known_logprobs)
        lost_bytes += sum(len(encode_utf8(word.text)) for word in words if not word.id)
    if not len(builder):
        raise CalibrantError(f"it holds no word's score; {_ADVICE}")
    if n_unknown:
        note = f"{n_unknown} word(s) are out of vocabulary and scored as <unk>, which favours small vocabularies."
        if n_known:
            note += f" Without them the log loss is {known_loss / n_known:.6f}."
        notes.append(note)
    yield builder.take(Origin(tuple(notes[-_MAX_NOTES:]), source=_SOURCE, lost_bytes=lost_bytes))


def _read_sentences(file: InputFile, notes: list[str]) -> Iterator[list[_Word]]:
    """Yield each sentence's words, and add any warnings to `notes`.

    A sentence is a line that ends with its total. `-v word` prints no totals, so there only `</s>` ends a sentence.
    """
    for number, line in enumerate(file.lines(), 1):
        with explain_bad_record(f"line {number}", "KenLM"):
            words = _parse_words(line)
        start = 0
        if "Total: " not in line:
            for end, word in enumerate(words, 1):
                if word.text == "</s>":
                    yield words[start:end]
                    start = end
            if start < len(words):
                notes.append(f"Line {number} has no end of sentence, as KenLM's input lacked a final newline.")
        if start < len(words):
            yield words[start:]


def _parse_words(line: str) -> list[_Word]:
    """Return the scored words on a line, up to any total or summary."""
    words = []
    for field in line.split("\t"):
        if field.startswith("Total: ") or f"{field}\t".startswith(_SUMMARY_STARTS):
            break
        if match := _WORD.fullmatch(field.strip(" ")):
            words.append(_Word(match[1], int(match[2]), parse_logprob(match[3]) * math.log(10)))
        elif field.strip():
            raise CalibrantError(f"{quote(field)} is not `word=id length log10p`; {_ADVICE}")
    return words
