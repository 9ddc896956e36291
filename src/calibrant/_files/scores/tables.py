"""Scores from the columns of a plain table."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import SENTINELS, Columns
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models import arpa
from calibrant._files.open.streams import File
from calibrant._files.scores import class_columns, classes, first_rows
from calibrant._files.scores.reader import NO_LOGITS, ReadRequest
from calibrant._files.tabular.fields import Fields, holders
from calibrant._files.tabular.frames import Frame, TableFile, TotalRow, is_structured, table_of, weights
from calibrant._files.tabular.layout import UNLABELLED, detect
from calibrant._files.tabular.numbers import Numbers, is_list, is_text

NATS = {"e": 1.0, "2": math.log(2), "10": math.log(10)}
_ROW = "(row)"
_LOGS = {"e": "natural", "2": "base-2", "10": "base-10"}
_UNITS = {"e": "nats", "2": "bits", "10": "base 10"}


def recognises(file: File) -> bool:
    return True


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    return read_table(table_in(file), request)


def table_in(file: File) -> TableFile:
    """Parquet, Arrow, JSON or delimited text."""
    if arpa.recognises(file):
        raise CalibrantError("it is an ARPA model; give the held-out sentences with --data FILE")
    layout = None if is_structured(file) else detect(file, needs_values=False, also=names.TRUTH)
    if layout is None and not is_structured(file):
        raise CalibrantError(
            f"it starts with {quote(file.head(0)[-1])}, and no header names a column of scores (logprob, nll, prob); "
            "name one with --column or, if this file is a model, give the held-out data with --data"
        )
    return table_of(file, layout, scores=True)


def read_table(table: TableFile, request: ReadRequest) -> Iterator[Scores]:
    """A classifier's predictions, or else one column of scores. Such a column comes first, unless it is theirs."""
    read_options, columns = table.file.read_options, table.head.columns
    own = (
        [name for name in columns if name == read_options.column]
        if read_options.column
        else _score_columns(list(columns), None)
    )
    slice_request, rows = (
        read_options.values == "positive" or read_options.format == "classes",
        class_columns.as_rows(table),
    )
    try:
        predictions = (
            None if read_options.format == "table" and len(own) == 1 and not slice_request else class_columns.find(rows)
        )
    except CalibrantError:
        if len(own) != 1 or slice_request:
            raise
        predictions = None
    if predictions is None:
        if read_options.format == "classes":
            raise CalibrantError("no columns beside the true label add up to 1; for logits pass --values logits")
        return _scores(table, request, [])
    # The one column of scores may be all of the predictions, or that of a class with a name such as `loss`.
    is_a_class = bool(own) and class_columns.canonical(own[0]) in class_columns.labels_in(rows.head, predictions.truth)
    if slice_request or len(own) != 1 or own == predictions.columns or is_a_class:
        return classes.read(rows, predictions, request)
    note = (
        f"{quote(own[0])} in {table.file.name} was read as the true outcome's score. To read and audit the "
        f"predictions in {names.listing(predictions.columns)} instead, pass --format classes."
    )
    return _scores(table, request, [note])


def _score_columns(columns: list[str], given: str | None) -> list[str]:
    found = names.find(columns, [*names.SCORES, "unlabelled"], given)
    return [name for name in found if names.plain(name) not in names.PROB] or found


def _value_column(file: File, columns: list[str]) -> tuple[str, str | None, str | None]:
    """The column of scores, with what it holds and the base of its logarithms where those are known."""
    found = _score_columns(columns, file.read_options.column)
    if len(found) > 1:
        raise CalibrantError(f"columns {names.listing(found)} could each hold the scores; choose one with --column")
    if not found:
        advice = "if this file is a model, give the held-out data with --data"
        if names.first(columns, names.TRUTH):
            advice = "for a binary classifier's probability of class 1 pass --values positive, and for a column of "
            advice += "logits for each class --values logits; for a model give --data"
        raise CalibrantError(
            f"none of the columns {names.listing(columns)} is named like scores (logprob, nll, prob); name one with "
            f"--column or, {advice}"
        )
    kind, base = names.SCORES.get(names.plain(found[0]), (None, None))
    if file.read_options.values in ("count", "logits"):
        raise CalibrantError(
            f"--values {file.read_options.values} does not describe a column of scores; use logprob, nll or prob"
        )
    return found[0], file.read_options.values or kind, file.read_options.log_base or base


def unit_of(kind: str | None, base: str | None) -> str:
    """What a column holds, in words."""
    if kind in ("prob", "count"):
        return "probabilities" if kind == "prob" else "counts"
    return f"surprisals in {_UNITS[base or 'e']}" if kind == "nll" else f"{_LOGS[base or 'e']} log-probabilities"


def _to_logprob(frame: Frame, name: str, values: Array, kind: str | None, unit: float) -> Array:
    """A column of log-probabilities, surprisals or probabilities, none of them NaN, as natural-log probabilities."""
    if kind == "prob":
        frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; if it is a log, see --values")
        return log(values)
    logprob = 0.0 - values if kind == "nll" else values
    if (logprob > 0).any():
        why = {
            "nll": "is negative, so it is no surprisal; if the column holds log-probabilities, pass --values logprob",
            "logprob": (
                "is positive, so it is no log-probability; pass --values nll or --values prob if it is one of those"
            ),
            None: "is positive, and the column's name does not say what it holds; pass --values nll, "
            "--values prob or, for a binary classifier's probability of class 1, --values positive",
        }
        frame.refuse(name, logprob > 0, why[kind])
    if (logprob <= SENTINELS[0]).any():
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
        if is_list(column):
            if pc.list_value_length(column).equals(lengths):
                columns[key] = column.flatten()
        elif names.plain(key) in names.BYTES:
            sizes = weights(frame, key, frame.numbers(key, Numbers(None, None)), whole=False)
            columns[key] = pa.array(np.where(np.diff(owner, append=len(frame)) > 0, sizes[owner], 0.0))
        elif names.plain(key) not in names.TEXT:
            columns[key] = column.take(owner)
    return replace(frame, columns=columns, last=False, places=owner)


@dataclass(frozen=True)
class _Roles:
    """The table's column for each of the scores' other columns."""

    documents: str | None
    ids: str | None
    text: str | None
    counts: str | None
    probs: str | None
    nbytes: str | None

    @classmethod
    def of(cls, file: File, present: list[str], nested: bool) -> Self:
        documents, ids = (
            names.first(present, names.DOCUMENT, file.read_options.document_column),
            names.first(present, names.ID),
        )
        counts, probs = names.first(present, names.COUNT[:-1]), names.first(present, names.TARGET_PROB)
        if chosen := file.read_options.weight_column:
            column = None if chosen == "none" else names.first(present, (), chosen)
            counts, probs = (None, column) if names.plain(chosen) in names.TARGET_PROB else (column, None)
        if nested:
            documents, ids = documents or ids or _ROW, None
        elif names.plain(ids or "") in names.EXAMPLE and not (documents or counts or probs):
            documents = ids
        if counts and probs:
            raise CalibrantError(
                f"it has both {quote(counts)} and {quote(probs)} as weights; choose with --weight-column"
            )
        text, nbytes = (
            names.first(present, names.TEXT, file.read_options.text_column),
            names.first(present, names.BYTES),
        )
        return cls(documents, None if ids == documents else ids, text, counts, probs, nbytes)


def _assumptions(table: TableFile, value: str, kind: str | None, base: str | None, roles: _Roles) -> Iterator[str]:
    """A note on each column that has another usual reading than the one taken."""
    file, read_options, head = table.file, table.file.read_options, table.head
    if value == UNLABELLED and not read_options.values and not read_options.log_base:
        yield f"{file.name} has no header, so its values were read as natural-log probabilities."
    if list(head.columns) == [UNLABELLED] and head.columns[value][0].as_py() == "0" and len(head) > 1:
        yield f"The first line of {file.name}, 0, was read as a score. If it is pandas' header, pass --column 0."
    if kind == "nll" and base is None and names.plain(value).startswith("surpris"):
        yield f"{quote(value)} was read as nats, but many tools write bits; pass --log-base 2 or --log-base e."
    if roles.counts and not read_options.weight_column and names.plain(roles.counts) not in ("count", "counts"):
        yield (
            f"The rows of {file.name} were weighted by {quote(roles.counts)}, as numbers of draws. If it is something "
            f"else, such as a word's frequency in another corpus, pass --weight-column none."
        )
    rows = class_columns.as_rows(table).head
    if kind == "prob" and not read_options.values and (truth := class_columns.binary_column(rows, read_options, value)):
        yield (
            f"{quote(value)} was read as the probability of each row's own {quote(truth)}. If it is that of class 1, "
            "as a binary classifier gives it, these figures are wrong: pass --values positive (or else --values prob)."
        )


def _sizes(frame: Frame, name: str, reader: Numbers) -> Array:
    """Numbers of bytes, which a server gives as a list of the bytes themselves."""
    column = frame.columns[name]
    if is_list(column):
        frame = replace(frame, columns={name: pc.list_value_length(column)})
    elif is_text(column) and pc.all(pc.starts_with(column, "[")).as_py():
        frame = replace(frame, columns={name: pc.count_substring_regex(column, r"\d+")})
    return weights(frame, name, frame.numbers(name, reader), whole=False)


def _scored(
    frame: Frame, name: str, reader: Numbers, sequences: str | None, before: Frame | None
) -> tuple[Frame, Array]:
    """The rows that have a score, and those scores."""
    with suppress(CalibrantError):
        if not np.isnan(values := frame.numbers(name, reader)).any():
            return frame, values
    frame = first_rows.without_blanks(frame, name, sequences, before)
    values = frame.numbers(name, reader) if len(frame) else np.empty(0)
    frame.refuse(name, np.isnan(values), "is not a number; look for an overflow in the model")
    return frame, values


def _scores(table: TableFile, request: ReadRequest, notes: list[str]) -> Iterator[Scores]:
    file, read_options, head, prefix = table.file, table.file.read_options, table.head, request.prefix
    value, kind, base = _value_column(file, list(head.columns))
    if read_options.map:
        raise CalibrantError(NO_LOGITS)
    nested = is_list(head.columns[value])
    present = [name for name in (_exploded(head, value, prefix) if nested else head).columns if name != value]
    roles = _Roles.of(file, present, nested)
    sequences = _ROW if nested else roles.documents
    if sequences is None and roles.text and not roles.ids:
        sequences = first_rows.WHOLE_FILE
    readers = {
        name: Numbers(read_options.decimal, table.decimal if name in (value, roles.probs) else None)
        for name in (value, *present)
    }
    notes += _assumptions(table, value, kind, base, roles)
    fields = Fields(table, request.slice_request, roles.text, (value, *astuple(roles)))
    if unused := [
        name
        for name in present
        if name not in (*astuple(roles), *holders(head, request.slice_request)) and not name.startswith("(")
    ]:
        advice = "" if roles.documents else " If one groups correlated rows, pass --document-column."
        notes.append(f"Columns not used: {names.listing(unused)}.{advice}")
    used = {
        "scores": value,
        "outcomes": roles.text,
        "documents": roles.documents,
        "ids": roles.ids,
        "bytes": roles.nbytes,
    }
    columns_used = {role: name for role, name in used.items() if name}
    source = Provenance(table.format, columns_used, unit_of(kind, base), roles.counts or roles.probs)

    def amounts(frame: Frame, name: str | None, *, whole: bool = False) -> Array | None:
        return weights(frame, name, frame.numbers(name, readers[name]), whole=whole) if name else None

    total, mass, unscored, before = TotalRow(file), 0.0, 0, None
    for read in chain([head], table.rest):
        if nested and not is_list(read.columns[value]):
            raise read.refusal(value, 0, "is not a list of scores, as the rows before it are")
        whole = _exploded(read, value, prefix) if nested else read
        if not len(whole):
            continue
        frame, values = _scored(whole, value, readers[value], sequences, before)
        if before is None and kind != "prob" and len(frame) and first_rows.zeros_stand_first(frame, values, sequences):
            notes.append(
                f"In {file.name} a document's first score is 0, which was read as probability 1. If it only stands "
                "for a token with no context, the losses are too low: leave those cells blank."
            )
        before, unscored = whole, unscored + len(whole) - len(frame)
        if len(frame):
            frame, values = total.trimmed(frame, value, values)
        if not len(frame):
            continue
        columns = Columns(
            logprob=_to_logprob(frame, value, values, kind, NATS[base or "e"]),
            documents=frame.labels(roles.documents) if roles.documents else None,
            ids=frame.labels(roles.ids) if roles.ids else None,
            text=frame.labels(roles.text, trim=False) if roles.text else None,
            counts=amounts(frame, roles.counts, whole=True),
            probs=amounts(frame, roles.probs),
            nbytes=_sizes(frame, roles.nbytes, readers[roles.nbytes]) if roles.nbytes else None,
            fields=fields.required(replace(frame, last=read.last)),
        )
        mass += values.sum() if kind == "prob" else 0.0
        if frame.last and abs(mass - 1) < 1e-6 and columns.weights is None:
            notes.append(f"The probabilities in {file.name} add up to 1. If it is a model, not scores, give --data.")
        left_out = total.left_out | ({first_rows.LEFT_OUT: unscored} if unscored else {})
        if unscored:
            notes.append(f"In {file.name}, each document's first token that has no score is left out.")
        yield Scores.of(columns, None, Origin(tuple(dict.fromkeys(notes)), source=replace(source, left_out=left_out)))
        unscored = 0
