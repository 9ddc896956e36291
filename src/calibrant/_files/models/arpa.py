"""ARPA files of n-grams, as KenLM, SRILM and IRSTLM write them."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files.open.streams import File
from calibrant._files.tabular.numbers import looks_numeric
from calibrant._models.arpa import Arpa
from calibrant._models.backoff import UNKNOWN, Backoff, find

MOST_GRAMS, MOST_ORDER = 200_000_000, 32
_BATCH = 1 << 18
_SPECIAL = ("<s>", "</s>", "<unk>")
_NO_UNKNOWN = "The file has no <unk>, so an unknown word gets a base-10 log-probability of -100, as in KenLM."
_AGAIN = "write or fetch the file again"


class _Grams(NamedTuple):
    """Lines of one section, in base-10 logs."""

    lines: list[str]
    words: list[pa.Array]  # the first of each line, the second, and so on
    logprob: Array
    backoff: Array

    def refuse(self, bad: Array, why: str) -> None:
        if bad.any():
            raise CalibrantError(f"the line {quote(self.lines[int(np.argmax(bad))], 100)} {why}")


def recognises(file: File) -> bool:
    return file.kind == "text" and any(line.strip() == "\\data\\" for line in file.head())


def _declared(lines: Iterator[str]) -> list[int]:
    """The number of n-grams of each order. It reads on through the title of the first section."""
    next(line for line in lines if line.strip() == "\\data\\")
    counts: list[int] = []
    for line in lines:
        if line.strip() == "\\1-grams:" and counts:
            break
        match = re.fullmatch(r"\s*ngram\s+([0-9]{1,9})\s*=\s*([0-9]{1,18})\s*", line)
        if not match or int(match[1]) != len(counts) + 1:
            raise CalibrantError(f"it has {quote(line)} where `ngram {len(counts) + 1}=COUNT` should be; {_AGAIN}")
        counts.append(int(match[2]))
        if sum(counts) > MOST_GRAMS or len(counts) > MOST_ORDER:
            raise CalibrantError(
                f"it is past the limit of {MOST_GRAMS:,} n-grams, of order up to {MOST_ORDER}; prune it, or evaluate "
                "the output of KenLM's `query`"
            )
    return counts or [1]


def _numbers(texts: pa.Array, lines: list[str]) -> Array:
    try:
        return np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        odd = next((at for at, text in enumerate(texts.to_pylist()) if not re.fullmatch(r"[-+\d.eE]+|-inf", text)), 0)
        raise CalibrantError(f"the line {quote(lines[odd], 100)} has no number where one should be; mend it") from None


def _parsed(lines: list[str], order: int) -> _Grams:
    fields = pc.split_pattern(pc.replace_substring(pa.array(lines, pa.large_string()), "\t", " "), " ")
    filled = pc.not_equal(fields.flatten(), "")
    flat = fields.flatten().filter(filled)
    counts = np.bincount(np.asarray(pc.list_parent_indices(fields).filter(filled)), minlength=len(lines))
    firsts, weighted = np.cumsum(counts) - counts, counts == order + 2
    if (odd := ~weighted & (counts != order + 1)).any():
        line = lines[int(np.argmax(odd))]
        if line.startswith("\\"):
            raise CalibrantError(f"it has fewer {order}-grams than it declares; {_AGAIN}")
        raise CalibrantError(f"the line {quote(line, 100)} is no {order}-gram; {_AGAIN}")
    backoff = np.zeros(len(lines))
    backoff[weighted] = _numbers(
        flat.take(firsts[weighted] + order + 1), [lines[at] for at in np.flatnonzero(weighted)]
    )
    words = [flat.take(firsts + 1 + at) for at in range(order)]
    grams = _Grams(lines, words, _numbers(flat.take(firsts), lines), backoff)
    grams.refuse(~(grams.logprob <= 0) | ~(backoff < 100), "holds a probability above 1, or no number; mend it")
    return grams


def _section(lines: Iterator[str], order: int, count: int, after: str) -> Iterator[_Grams]:
    """It reads on through the line that should come `after`."""
    for done in range(0, count, _BATCH):
        batch = list(islice(lines, wanted := min(_BATCH, count - done)))
        if len(batch) < wanted:
            raise CalibrantError(f"it is cut off after {done + len(batch):,} of its {count:,} {order}-grams; {_AGAIN}")
        yield _parsed(batch, order)
    if (line := next(lines, "").strip()) != after:
        more = line and looks_numeric(line.split()[0])
        why = f"has more {order}-grams than it declares" if more else f"has no line {after}, and may be cut off"
        raise CalibrantError(f"it {why}; {_AGAIN}")


def _vocabulary(parts: list[_Grams]) -> tuple[list[str], tuple[str, ...]]:
    """With the special words first."""
    listed = [word for part in parts for word in part.words[0].to_pylist()]
    for word in _SPECIAL[:UNKNOWN]:
        if word not in listed:
            raise CalibrantError(f"it has no {word}, so it is no model of sentences; train it with <s> and </s>")
    special = (*_SPECIAL, "<UNK>")
    words = [*_SPECIAL, *dict.fromkeys(word for word in listed if word not in special)]
    return words, () if {"<unk>", "<UNK>"} & set(listed) else (_NO_UNKNOWN,)


def _keys(grams: _Grams, spellings: pa.Array, shorter: Array) -> Array:
    size, nodes = len(spellings) - 1, np.zeros(len(grams.lines), np.int64)
    numbers = np.asarray(pc.index_in(pa.concat_arrays(grams.words), spellings).fill_null(-1), np.int64)
    *prefix, last = columns = np.where(numbers == size, UNKNOWN, numbers).reshape(len(grams.words), -1)
    grams.refuse(columns.min(axis=0) < 0, "has a word that is not among the 1-grams; add it there")
    for words in prefix:
        nodes = find(shorter, nodes * size + words)
        grams.refuse(nodes < 0, "goes on from an n-gram that is not listed; add that, or prune the model another way")
    return np.asarray(nodes * size + last)


def read(file: File) -> Arpa:
    lines = (line for line in file.lines() if line.strip())
    counts = _declared(lines)
    keys, logprob, backoff = np.array([-1]), [np.zeros(1)], [np.zeros(1)]
    for order, count in enumerate(counts, 1):
        parts = _section(lines, order, count, f"\\{order + 1}-grams:" if order < len(counts) else "\\end\\")
        if order == 1:
            words, notes = _vocabulary(held := list(parts))
            spellings = pa.array([*words, "<UNK>"], pa.large_string())
            parts = iter([*held, _parsed(["-100 <unk>"], 1)] if notes else held)
        if not (found := [(_keys(part, spellings, keys), part.logprob, part.backoff) for part in parts]):
            continue
        own, values, weights = map(np.concatenate, zip(*found, strict=True))
        rising = np.argsort(own, kind="stable")
        keys = np.append(keys, own[rising])
        if (twice := np.flatnonzero(np.diff(keys) == 0)).size:
            word = words[keys[twice[0]] % len(words)]
            raise CalibrantError(f"it lists a {order}-gram that ends in {quote(word)} twice; remove one")
        logprob.append(values[rising] * math.log(10))
        backoff.append(weights[rising] * (math.log(10) if order < len(counts) else 0))
    return Arpa(words, Backoff(len(words), keys, np.concatenate(logprob), np.concatenate(backoff)), notes)
