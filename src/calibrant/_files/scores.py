"""Recognising a file of scores, and handing it to its reader."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from calibrant import _parquet
from calibrant._errors import CalibrantError, quote
from calibrant._files import arrays, kenlm, lm_eval, plain, servers
from calibrant._files.frames import frames
from calibrant._files.layout import detect
from calibrant._files.options import Reading
from calibrant._files.streams import File, opened
from calibrant._scores import Scores


def expand(pattern: str) -> list[str]:
    """The files that a path or a glob stands for, in order."""
    if pattern == "-" or Path(pattern).exists() or not glob.has_magic(pattern):
        return [pattern]
    if not (found := sorted(glob.glob(pattern, recursive=True))):
        raise CalibrantError(f"no file matches {quote(pattern)}; check the pattern")
    return found


def read_scores(name: str, how: Reading, index: int = 0, losses: Sequence[str] = ()) -> Iterator[Scores]:
    """The batches of one file, the `index`th of its source. Documents that only have a place are labelled with it."""
    with opened(name, how) as file:
        batches = filter(len, _read(file, f"{index}:" if index else "", losses))
        if (first := next(batches, None)) is None:
            raise CalibrantError("it holds no scores; check that its lists are not empty and its targets not all -100")
        yield from chain([first], batches)


def _read(file: File, prefix: str, losses: Sequence[str]) -> Iterator[Scores]:
    if file.kind in ("npy", "zip"):
        return arrays.read_scores(file, prefix, losses)
    arrays.refuse_map(file)
    if file.kind == "parquet":
        if _parquet.is_saved_scores(file.path):
            return (Scores._of(*part) for part in _parquet.read_scores(file.path))
        return plain.read_scores(file, frames(file, None), ".", prefix)
    form = file.how.format or _recognise(file)
    if form in ("openai", "vllm", "llamacpp"):
        return servers.read_scores(file, prefix)
    if form == "lm-eval":
        return iter([lm_eval.read_scores(file, prefix, losses)])
    if form == "kenlm":
        return kenlm.read_scores(file, prefix)
    if file.is_json:
        return plain.read_scores(file, frames(file, None), ".", prefix)
    layout = detect(file, needs_values=False)
    if layout is None:
        raise CalibrantError(
            f"it starts with {quote(file.head(0)[-1])}, and no header names a column of scores (logprob, nll, prob); "
            "name one with --column or, if this file is a model, give the held-out data with --data"
        )
    return plain.read_scores(file, frames(file, layout), "," if layout.delimiter == ";" else ".", prefix)


def _recognise(file: File) -> str:
    if not file.is_json:
        return "kenlm" if kenlm.recognises(file.head(0)[-1]) else "table"
    _, record = next(file.records(), ("", None))
    if not isinstance(record, dict):
        return "table"
    return "lm-eval" if lm_eval.recognises(record) else "openai" if servers.recognises(record) else "table"
