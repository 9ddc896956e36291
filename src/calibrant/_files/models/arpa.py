"""Reading ARPA files of n-grams, as KenLM, SRILM and IRSTLM write them."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files.open.streams import InputFile
from calibrant._files.tabular.numbers import looks_numeric
from calibrant._models.arpa import Arpa
from calibrant._models.backoff import UNKNOWN, Backoff, find_keys

MAX_NGRAMS = 200_000_000
MAX_ORDER = 32
_BATCH_LINES = 1 << 18
_SPECIAL_WORDS = ("<s>", "</s>", "<unk>")
_NO_UNKNOWN = "The file has no <unk>, so an unknown word gets a base-10 log-probability of -100, as in KenLM."
_ADVICE = "write or fetch the file again"


class _NGramBatch(NamedTuple):
    """Consecutive lines of one section, with their numbers in base-10 logs."""

    lines: list[str]
    words: list[pa.Array]  # the first word of each line, then the second, and so on
    logprob: Array
    backoff: Array

    def refuse(self, is_bad: Array, why: str) -> None:
        """Raise an error that quotes the first bad line, if there is one."""
        if is_bad.any():
            raise CalibrantError(f"the line {quote(self.lines[int(np.argmax(is_bad))], 100)} {why}")


def recognises(file: InputFile) -> bool:
    return file.kind == "text" and any(line.strip() == "\\data\\" for line in file.head())


def read(file: InputFile) -> Arpa:
    """Return the model in an ARPA file.

    Its n-grams are nodes of a trie, under a root for the empty one. They are stored by rising key, which is the index
    of the n-gram's prefix times the size of the vocabulary, plus the id of its last word.
    """
    lines = (line for line in file.lines() if line.strip())
    counts = _read_header(lines)
    unigrams = list(_read_section(lines, 1, counts))
    words, has_unknown = _build_vocabulary(unigrams)
    if not has_unknown:
        unigrams.append(_parse_lines(["-100 <unk>"], 1))
    spellings = pa.array([*words, "<UNK>"], pa.large_string())

    keys = np.array([-1])
    logprobs = [np.zeros(1)]
    backoffs = [np.zeros(1)]
    for order in range(1, len(counts) + 1):
        batches: Iterable[_NGramBatch] = unigrams if order == 1 else _read_section(lines, order, counts)
        parts = [(_compute_keys(batch, spellings, keys), batch.logprob, batch.backoff) for batch in batches]
        if not parts:
            continue
        new_keys, log10_prob, log10_backoff = map(np.concatenate, zip(*parts, strict=True))
        by_key = np.argsort(new_keys, kind="stable")
        keys = np.append(keys, new_keys[by_key])
        duplicates = np.flatnonzero(np.diff(keys) == 0)
        if duplicates.size:
            word = words[keys[duplicates[0]] % len(words)]
            raise CalibrantError(f"it lists a {order}-gram that ends in {quote(word)} twice; remove one")
        logprobs.append(log10_prob[by_key] * math.log(10))
        # The highest order is never a context, so its back-off weights are set to 0.
        backoffs.append(log10_backoff[by_key] * (math.log(10) if order < len(counts) else 0))
    model = Backoff(len(words), keys, np.concatenate(logprobs), np.concatenate(backoffs))
    return Arpa(words, model, () if has_unknown else (_NO_UNKNOWN,))


def _read_header(lines: Iterator[str]) -> list[int]:
    """Return the declared number of n-grams of each order, and consume the title of the first section."""
    for line in lines:
        if line.strip() in ("iARPA", "qARPA") or line.startswith("qARPA "):
            raise CalibrantError(
                "it is in a format of IRSTLM's own, whose values are not yet an ARPA model's; convert it with "
                "`compile-lm --text=yes`"
            )
        if line.strip() == "\\data\\":
            break
    counts: list[int] = []
    for line in lines:
        if line.strip() == "\\1-grams:" and counts:
            break
        match = re.fullmatch(r"\s*ngram\s+([0-9]{1,9})\s*=\s*([0-9]{1,18})\s*", line)
        if not match or int(match[1]) != len(counts) + 1:
            raise CalibrantError(f"it has {quote(line)} where `ngram {len(counts) + 1}=COUNT` should be; {_ADVICE}")
        counts.append(int(match[2]))
        if sum(counts) > MAX_NGRAMS or len(counts) > MAX_ORDER:
            raise CalibrantError(
                f"it is past the limit of {MAX_NGRAMS:,} n-grams, of order up to {MAX_ORDER}; prune it, or evaluate "
                "the output of KenLM's `query`"
            )
    return counts or [1]  # A file that ends here is then reported as cut off in its first section.


def _read_section(lines: Iterator[str], order: int, counts: list[int]) -> Iterator[_NGramBatch]:
    """Yield the n-grams of one order in batches, and consume the title of the next section."""
    count = counts[order - 1]
    for start in range(0, count, _BATCH_LINES):
        size = min(_BATCH_LINES, count - start)
        batch = list(islice(lines, size))
        if len(batch) < size:
            raise CalibrantError(
                f"it is cut off after {start + len(batch):,} of its {count:,} {order}-grams; {_ADVICE}"
            )
        yield _parse_lines(batch, order)
    next_title = f"\\{order + 1}-grams:" if order < len(counts) else "\\end\\"
    line = next(lines, "").strip()
    if line == next_title:
        return
    if line and looks_numeric(line.split()[0]):
        raise CalibrantError(f"it has more {order}-grams than it declares; {_ADVICE}")
    raise CalibrantError(f"it has no line {next_title}, and may be cut off; {_ADVICE}")


def _parse_lines(lines: list[str], order: int) -> _NGramBatch:
    """Parse lines that each hold a log-probability, `order` words and perhaps a back-off weight."""
    pieces = pc.split_pattern(pc.replace_substring(pa.array(lines, pa.large_string()), "\t", " "), " ")
    is_field = pc.not_equal(pieces.flatten(), "")
    fields = pieces.flatten().filter(is_field)
    n_fields = np.bincount(np.asarray(pc.list_parent_indices(pieces).filter(is_field)), minlength=len(lines))
    starts = np.cumsum(n_fields) - n_fields  # the index of each line's first field
    has_backoff = n_fields == order + 2
    is_malformed = ~has_backoff & (n_fields != order + 1)
    if is_malformed.any():
        line = lines[int(np.argmax(is_malformed))]
        if line.startswith("\\"):
            raise CalibrantError(f"it has fewer {order}-grams than it declares; {_ADVICE}")
        raise CalibrantError(f"the line {quote(line, 100)} is no {order}-gram; {_ADVICE}")

    backoff = np.zeros(len(lines))
    lines_with_backoff = [lines[index] for index in np.flatnonzero(has_backoff)]
    backoff[has_backoff] = _parse_numbers(fields.take(starts[has_backoff] + order + 1), lines_with_backoff)
    batch = _NGramBatch(
        lines,
        words=[fields.take(starts + 1 + position) for position in range(order)],
        logprob=_parse_numbers(fields.take(starts), lines),
        backoff=backoff,
    )
    batch.refuse(~(batch.logprob <= 0) | ~(backoff < 100), "holds a probability above 1, or no number; mend it")
    return batch


def _parse_numbers(texts: pa.Array, lines: list[str]) -> Array:
    """Return the texts as floats. Each came from the line with the same index, which an error quotes."""
    try:
        return np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        bad = (index for index, text in enumerate(texts.to_pylist()) if not re.fullmatch(r"[-+\d.eE]+|-inf", text))
        line = lines[next(bad, 0)]
        raise CalibrantError(f"the line {quote(line, 100)} has no number where one should be; mend it") from None


def _build_vocabulary(unigrams: list[_NGramBatch]) -> tuple[list[str], bool]:
    """Return the words, with the special ones first, and whether the file lists the unknown word."""
    listed = [word for batch in unigrams for word in batch.words[0].to_pylist()]
    for word in _SPECIAL_WORDS[:UNKNOWN]:  # <s> and </s>
        if word not in listed:
            raise CalibrantError(f"it has no {word}, so it is no model of sentences; train it with <s> and </s>")
    special = (*_SPECIAL_WORDS, "<UNK>")
    words = [*_SPECIAL_WORDS, *dict.fromkeys(word for word in listed if word not in special)]
    return words, "<unk>" in listed or "<UNK>" in listed


def _compute_keys(batch: _NGramBatch, spellings: pa.Array, shorter_keys: Array) -> Array:
    """Return each n-gram's key, given the keys of all shorter n-grams. `spellings` is the vocabulary and then <UNK>."""
    size = len(spellings) - 1
    ids = np.asarray(pc.index_in(pa.concat_arrays(batch.words), spellings).fill_null(-1), np.int64)
    ids = np.where(ids == size, UNKNOWN, ids).reshape(len(batch.words), -1)  # shaped (order, lines)
    batch.refuse(ids.min(axis=0) < 0, "has a word that is not among the 1-grams; add it there")
    nodes = np.zeros(len(batch.lines), np.int64)
    for word_ids in ids[:-1]:
        nodes = find_keys(shorter_keys, nodes * size + word_ids)
        batch.refuse(nodes < 0, "goes on from an n-gram that is not listed; add that, or prune the model another way")
    return np.asarray(nodes * size + ids[-1])
