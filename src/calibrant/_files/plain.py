"""Scores from the columns of a plain table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._arrays import Array, log
from calibrant._errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.frames import Frame, TotalRow, weights
from calibrant._files.layout import UNLABELLED
from calibrant._files.numbers import Numbers
from calibrant._files.streams import File
from calibrant._scores import SENTINELS, Origin, Scores

_NATS = {"e": 1.0, "2": math.log(2), "10": math.log(10)}
_ROW = "(row)"


def _value_column(file: File, columns: list[str]) -> tuple[str, str | None, float]:
    """The column of scores, what it holds if that is known, and the nats in one unit of it."""
    found = names.find(columns, [*names.SCORES, "unlabelled"], file.how.column)
    logs = [name for name in found if names.plain(name) not in names.PROB] or found
    if len(logs) > 1:
        raise CalibrantError(f"columns {names.listing(logs)} could each hold the scores; choose one with --column")
    if not logs:
        raise CalibrantError(
            f"none of the columns {names.listing(columns)} is named like scores (logprob, nll, prob); name one with "
            "--column or, if this file is a model, give the held-out data with --data"
        )
    kind, base = names.SCORES.get(names.plain(logs[0]), (None, None))
    if file.how.values in ("count", "logits"):
        raise CalibrantError(
            f"--values {file.how.values} does not describe a column of scores; use logprob, nll or prob"
        )
    return logs[0], file.how.values or kind, _NATS[file.how.log_base or base or "e"]


def to_logprob(frame: Frame, name: str, values: Array, kind: str | None, unit: float) -> Array:
    """A column of log-probabilities, surprisals or probabilities, as natural-log probabilities."""
    if kind == "prob":
        frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; if it is a log, see --values")
        return log(values)
    logprob = 0.0 - values if kind == "nll" else values
    if not logprob.max() <= 0:
        frame.refuse(name, np.isnan(logprob), "is not a number; look for an overflow in the model")
        why = {
            "nll": "is negative, so it is no surprisal; if the column holds log-probabilities, pass --values logprob",
            "logprob": (
                "is positive, so it is no log-probability; pass --values nll or --values prob if it is one of those"
            ),
            None: "is positive, and the column's name does not say what it holds; pass --values nll or --values prob",
        }
        frame.refuse(name, logprob > 0, why[kind])
    if logprob.min() <= SENTINELS[0]:
        marks = (logprob == SENTINELS[0]) | np.isclose(logprob, SENTINELS[1], rtol=1e-6)
        frame.refuse(
            name, marks, "is a server's mark, not a score; evaluate the server's own file, or write -inf for q = 0"
        )
    return logprob if unit == 1 else logprob * unit


def _exploded(frame: Frame, name: str, prefix: str) -> Frame:
    """Rows that hold a list of scores each, as one row for each score."""
    lists = frame.columns[name]
    lengths = pc.list_value_length(lists)
    frame.refuse(name, lengths.is_null().to_numpy(zero_copy_only=False), "is missing; remove the row")
    owner = np.repeat(np.arange(len(frame)), lengths.to_numpy())
    columns = {_ROW: pa.array([f"{prefix}{frame.start + row}" for row in range(len(frame))]).take(owner)}
    for key, column in frame.columns.items():
        if hasattr(column, "value_lengths"):
            if pc.list_value_length(column).equals(lengths):
                columns[key] = column.flatten()
        elif names.plain(key) in names.BYTES:
            sizes = weights(frame, key, frame.numbers(key, Numbers(None, None)), whole=False)
            columns[key] = pa.array(sizes[owner] * (np.diff(owner, prepend=-1) > 0))
        elif names.plain(key) not in names.TEXT:
            columns[key] = column.take(owner)
    return replace(frame, columns=columns, last=False)


def read_scores(file: File, source: Iterator[Frame], decimal: str, prefix: str) -> Iterator[Scores]:
    """Batches of scores. `decimal` is the usual mark for this kind of file."""
    how, head = file.how, next(source)
    value, kind, unit = _value_column(file, list(head.columns))
    nested = hasattr(head.columns[value], "value_lengths")
    present = [name for name in (_exploded(head, value, prefix) if nested else head).columns if name != value]
    roles = {
        "documents": names.first(present, names.DOCUMENT, how.document_column),
        "ids": names.first(present, names.ID),
        "text": names.first(present, names.TEXT, how.text_column),
        "counts": names.first(present, names.COUNT[:-1]),
        "probs": names.first(present, names.TARGET_PROB),
        "nbytes": names.first(present, names.BYTES),
    }
    if nested:
        roles.update(documents=roles["documents"] or roles["ids"] or _ROW, ids=None)
    elif names.plain(roles["ids"] or "") in names.EXAMPLE and not any(map(roles.get, ("documents", "counts", "probs"))):
        roles["documents"] = roles["ids"]
    if roles["ids"] == roles["documents"]:
        roles["ids"] = None
    if roles["counts"] and roles["probs"]:
        raise CalibrantError(f"it has both {quote(roles['counts'])} and {quote(roles['probs'])} as weights; remove one")
    readers = {
        role: Numbers(how.decimal, None if role in ("counts", "nbytes") else decimal) for role in (*roles, "value")
    }
    notes = []
    if value == UNLABELLED and not how.values and not how.log_base:
        notes.append(f"{file.name} has no header, so its values were read as natural-log probabilities.")
    if unused := [name for name in present if name not in roles.values() and not name.startswith("(")]:
        notes.append(
            f"Columns not used: {names.listing(unused)}."
            + " If one groups correlated rows, pass --document-column." * (not roles["documents"])
        )
    total, mass = TotalRow(file), 0.0
    for frame in chain([head], source):
        frame = _exploded(frame, value, prefix) if nested else frame
        if not len(frame):
            continue
        frame, values = total.trimmed(frame, value, readers["value"])
        if not len(frame):
            continue
        columns = {"logprob": to_logprob(frame, value, values, kind, unit)}
        for role, name in roles.items():
            if name and role in ("documents", "ids", "text"):
                columns[role] = frame.labels(name, trim=role != "text")
            elif name:
                columns[role] = weights(frame, name, frame.numbers(name, readers[role]), whole=role == "counts")
        mass += values.sum() if kind == "prob" else 0.0
        if frame.last and abs(mass - 1) < 1e-6 and not roles["counts"] and not roles["probs"]:
            notes.append(f"The probabilities in {file.name} add up to 1. If it is a model, not scores, give --data.")
        yield Scores._of(columns, None, Origin(tuple(notes)))
