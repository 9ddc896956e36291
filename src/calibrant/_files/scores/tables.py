"""Reading scores from the columns of a plain table."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._core.columns import SENTINELS, Columns
from calibrant._core.fields import SliceRequest
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models import arpa
from calibrant._files.open.streams import InputFile
from calibrant._files.scores import class_columns, classes, first_tokens
from calibrant._files.scores.reader import NO_LOGITS_FOR_MAP, ReadRequest
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import (
    Frame,
    TableFile,
    TotalRowCheck,
    is_structured,
    open_table,
    validate_weight_column,
)
from calibrant._files.tabular.layout import UNLABELLED, detect_layout
from calibrant._files.tabular.numbers import NumberParser, is_list, is_text

NATS_PER_UNIT = {"e": 1.0, "2": math.log(2), "10": math.log(10)}  # for each base of logarithm, the nats in one unit
_LOG_NAMES = {"e": "natural", "2": "base-2", "10": "base-10"}
_SURPRISAL_UNITS = {"e": "nats", "2": "bits", "10": "base 10"}
_ROW_COLUMN = "(row)"  # added to a table of lists, to say which row each score came from
_WRONG_SIGN = {  # for each kind of column, what is wrong with a value that would be a probability above 1
    "nll": "is negative, so it is no surprisal; if the column holds log-probabilities, pass --values logprob",
    "logprob": "is positive, so it is no log-probability; pass --values nll or --values prob if it is one of those",
    None: "is positive, and the column's name does not say what it holds; pass --values nll, "
    "--values prob or, for a binary classifier's probability of class 1, --values positive",
}


@dataclass(frozen=True)
class _ScoreRoles:
    """The name of the table's column for each column of the scores, and how the scores are written."""

    scores: str
    kind: str | None  # logprob, nll or prob, if a flag or the column's name says
    base: str | None  # of the logarithms, likewise
    is_nested: bool  # whether each row holds a list of scores
    documents: str | None
    ids: str | None
    text: str | None
    counts: str | None
    probs: str | None
    nbytes: str | None

    @property
    def used(self) -> tuple[str | None, ...]:
        """The columns that have a role."""
        return self.scores, self.documents, self.ids, self.text, self.counts, self.probs, self.nbytes

    @property
    def sequences(self) -> str | None:
        """The column that says which sequence of tokens each score belongs to, or `WHOLE_FILE` if there is only one."""
        if self.is_nested:
            return _ROW_COLUMN
        if self.documents is None and self.text and not self.ids:
            return first_tokens.WHOLE_FILE
        return self.documents


def recognises(file: InputFile) -> bool:
    return True


def read(file: InputFile, request: ReadRequest) -> Iterator[Scores]:
    return read_table(open_score_table(file), request)


def open_score_table(file: InputFile) -> TableFile:
    """Open Parquet, Arrow, JSON or delimited text as a table of scores."""
    if arpa.recognises(file):
        raise CalibrantError("it is an ARPA model; give the held-out sentences with --data FILE")
    if is_structured(file):
        return open_table(file, None, scores=True)
    layout = detect_layout(file, needs_numbers=False, label_names=names.TRUE_LABEL)
    if layout is None:
        raise CalibrantError(
            f"it starts with {quote(file.first_nonblank_line())}, and no header names a column of scores "
            "(logprob, nll, prob); name one with --column or, if this file is a model, "
            "give the held-out data with --data"
        )
    return open_table(file, layout, scores=True)


def read_table(table: TableFile, request: ReadRequest) -> Iterator[Scores]:
    """Return batches of scores, from one column of scores or from a classifier's predictions.

    If the table has both, the column of scores is read, unless it is part of the predictions or a flag asks for those.
    """
    options = table.file.read_options
    if options.column:
        candidates = [name for name in table.head.columns if name == options.column]
    else:
        candidates = _list_score_columns(table.head.columns)
    # This is the column of scores that will be read unless the predictions take its place.
    wants_classes = options.values == "positive" or options.format == "classes"
    score_column = candidates[0] if len(candidates) == 1 and not wants_classes else None

    expanded = class_columns.expand_single_row(table)
    predictions = None
    if score_column is None:
        predictions = class_columns.find_predictions(expanded)
    elif options.format != "table":
        with suppress(CalibrantError):
            predictions = class_columns.find_predictions(expanded)
    if predictions is None:
        if options.format == "classes":
            raise CalibrantError("no columns beside the true label add up to 1; for logits pass --values logits")
        return _read_score_column(table, request, notes=[])

    # The column of scores may be all of the predictions, or that of a class with a name such as `loss`.
    if (
        score_column is None
        or predictions.columns == [score_column]
        or class_columns.normalise_label(score_column)
        in class_columns.probe_labels(expanded.head, predictions.label_column)
    ):
        return classes.read(expanded, predictions, request)
    note = (
        f"{quote(score_column)} in {table.file.name} was read as the true outcome's score. To read and audit the "
        f"predictions in {names.listing(predictions.columns)} instead, pass --format classes."
    )
    return _read_score_column(table, request, notes=[note])


def _read_score_column(table: TableFile, request: ReadRequest, notes: list[str]) -> Iterator[Scores]:
    """Yield a batch for each frame of a table that has one column of scores. Notes are added to `notes`."""
    file = table.file
    roles, columns_present = _assign_roles(table, request.prefix)
    parsers = {
        name: NumberParser(file.read_options.decimal, table.decimal if name in (roles.scores, roles.probs) else None)
        for name in roles.used
        if name is not None
    }
    notes += _note_assumptions(table, roles)
    fields = FieldReader(table, request.slice_request, roles.text, roles.used)
    notes += _note_unused_columns(table, roles, columns_present, request.slice_request)
    source = _describe_reading(table, roles)

    total_row = TotalRowCheck(file)
    total_probability = 0.0
    n_unscored = 0  # since the last batch
    previous = None
    for as_read in chain([table.head], table.rest):
        flat = _flatten_lists(as_read, roles.scores, request.prefix) if roles.is_nested else as_read
        if not len(flat):
            continue
        frame, values = _parse_scores(flat, roles, parsers[roles.scores], previous)
        if previous is None and roles.kind != "prob" and first_tokens.has_leading_zeros(frame, values, roles.sequences):
            notes.append(
                f"In {file.name} a document's first score is 0, which was read as probability 1. If it only stands "
                "for a token with no context, the losses are too low: leave those cells blank."
            )
        previous = flat
        n_unscored += len(flat) - len(frame)
        if len(frame):
            frame, values = total_row.drop_total_row(frame, roles.scores, values)
        if not len(frame):
            continue

        columns = _build_columns(frame, values, roles, parsers)
        columns = replace(columns, fields=fields.read_required(replace(frame, last=as_read.last)))
        if roles.kind == "prob":
            total_probability += values.sum()
        if frame.last and abs(total_probability - 1) < 1e-6 and columns.weights is None:
            notes.append(f"The probabilities in {file.name} add up to 1. If it is a model, not scores, give --data.")
        left_out = dict(total_row.left_out)
        if n_unscored:
            left_out[first_tokens.LEFT_OUT] = n_unscored
            notes.append(f"In {file.name}, each document's first token that has no score is left out.")
        yield Scores.of(columns, origin=Origin(tuple(dict.fromkeys(notes)), source=replace(source, left_out=left_out)))
        n_unscored = 0


def _list_score_columns(columns: Iterable[str], chosen: str | None = None) -> list[str]:
    """Return the `chosen` column, or else those named like scores. Logs are preferred to probabilities."""
    candidates = names.find_columns(columns, [*names.SCORES, "unlabelled"], chosen)
    return [name for name in candidates if names.normalise(name) not in names.PROB] or candidates


def _choose_score_column(columns: list[str], options: ReadOptions) -> str:
    """Return the one column that holds the scores. Refuse a table with none, or with several."""
    candidates = _list_score_columns(columns, options.column)
    if len(candidates) > 1:
        raise CalibrantError(
            f"columns {names.listing(candidates)} could each hold the scores; choose one with --column"
        )
    if not candidates:
        advice = "if this file is a model, give the held-out data with --data"
        if names.find_column(columns, names.TRUE_LABEL):
            advice = (
                "for a binary classifier's probability of class 1 pass --values positive, and for a column of "
                "logits for each class --values logits; for a model give --data"
            )
        raise CalibrantError(
            f"none of the columns {names.listing(columns)} is named like scores (logprob, nll, prob); name one with "
            f"--column or, {advice}"
        )
    if options.values in ("count", "logits"):
        raise CalibrantError(
            f"--values {options.values} does not describe a column of scores; use logprob, nll or prob"
        )
    return candidates[0]


def _assign_roles(table: TableFile, prefix: str) -> tuple[_ScoreRoles, list[str]]:
    """Return the columns' roles, and the names of all the columns that have a value for each score."""
    options = table.file.read_options
    scores = _choose_score_column(list(table.head.columns), options)
    if options.map:
        raise CalibrantError(NO_LOGITS_FOR_MAP)
    kind_by_name, base_by_name = names.SCORES.get(names.normalise(scores), (None, None))
    is_nested = is_list(table.head.columns[scores])
    head = _flatten_lists(table.head, scores, prefix) if is_nested else table.head
    others = [name for name in head.columns if name != scores]

    documents = names.find_column(others, names.DOCUMENT, options.document_column)
    ids = names.find_column(others, names.ID)
    counts, probs = _choose_weight_columns(others, options.weight_column)
    if is_nested:
        documents = documents or ids or _ROW_COLUMN
        ids = None
    elif names.normalise(ids or "") in names.EXAMPLE and not (documents or counts or probs):
        documents = ids  # The rows of one example may be correlated.
    roles = _ScoreRoles(
        scores=scores,
        kind=options.values or kind_by_name,
        base=options.log_base or base_by_name,
        is_nested=is_nested,
        documents=documents,
        ids=None if ids == documents else ids,
        text=names.find_column(others, names.TEXT, options.text_column),
        counts=counts,
        probs=probs,
        nbytes=names.find_column(others, names.BYTES),
    )
    return roles, list(head.columns)


def _choose_weight_columns(columns: list[str], chosen: str | None) -> tuple[str | None, str | None]:
    """Return the column of counts and the column of true probabilities, of which there is at most one."""
    if chosen == "none":
        return None, None
    if chosen:
        column = names.find_column(columns, (), chosen)
        return (None, column) if names.normalise(chosen) in names.TARGET_PROB else (column, None)
    counts = names.find_column(columns, [name for name in names.COUNT if name != "n"])
    probs = names.find_column(columns, names.TARGET_PROB)
    if counts and probs:
        raise CalibrantError(f"it has both {quote(counts)} and {quote(probs)} as weights; choose with --weight-column")
    if counts and names.normalise(counts) not in ("count", "counts"):
        raise names.unclear_weights_error(counts)
    return counts, probs


def describe_unit(kind: str | None, base: str | None) -> str:
    """Return in words what a column of this kind holds, such as "surprisals in bits"."""
    if kind == "prob":
        return "probabilities"
    if kind == "count":
        return "counts"
    if kind == "nll":
        return f"surprisals in {_SURPRISAL_UNITS[base or 'e']}"
    return f"{_LOG_NAMES[base or 'e']} log-probabilities"


def _describe_reading(table: TableFile, roles: _ScoreRoles) -> Provenance:
    columns = {
        "scores": roles.scores,
        "outcomes": roles.text,
        "documents": roles.documents,
        "ids": roles.ids,
        "bytes": roles.nbytes,
    }
    return Provenance(
        table.format,
        columns={role: name for role, name in columns.items() if name},
        unit=describe_unit(roles.kind, roles.base),
        weights=roles.counts or roles.probs,
    )


def _note_assumptions(table: TableFile, roles: _ScoreRoles) -> Iterator[str]:
    """Yield a note on each column that has another usual reading than the one taken."""
    name, options, head = table.file.name, table.file.read_options, table.head
    if roles.scores == UNLABELLED and not options.values and not options.log_base:
        yield f"{name} has no header, so its values were read as natural-log probabilities."
    if list(head.columns) == [UNLABELLED] and head.columns[roles.scores][0].as_py() == "0" and len(head) > 1:
        yield f"The first line of {name}, 0, was read as a score. If it is pandas' header, pass --column 0."
    if roles.kind == "nll" and roles.base is None and names.normalise(roles.scores).startswith("surpris"):
        yield f"{quote(roles.scores)} was read as nats, but many tools write bits; pass --log-base 2 or --log-base e."
    if roles.kind == "prob" and not options.values:
        rows = class_columns.expand_single_row(table).head
        if label_column := class_columns.find_binary_column(rows, options, excluded=roles.scores):
            yield (
                f"{quote(roles.scores)} was read as the probability of each row's own {quote(label_column)}. If it is "
                "that of class 1, as a binary classifier gives it, these figures are wrong: pass --values positive "
                "(or else --values prob)."
            )


def _note_unused_columns(
    table: TableFile, roles: _ScoreRoles, columns: list[str], slice_request: SliceRequest
) -> Iterator[str]:
    used = (*roles.used, *find_slice_columns(table.head, slice_request))
    if unused := [name for name in columns if name not in used and not name.startswith("(")]:
        advice = "" if roles.documents else " If one groups correlated rows, pass --document-column."
        yield f"Columns not used: {names.listing(unused)}.{advice}"


def _flatten_lists(frame: Frame, score_column: str, prefix: str) -> Frame:
    """Turn a frame with a list of scores in each row into a frame with one row for each score.

    Other lists of the same lengths are spread out likewise, and single values are repeated. A row's number of bytes
    goes to its last score, and its whole text is dropped.
    """
    if not is_list(frame.columns[score_column]):
        raise frame.refusal(score_column, 0, "is not a list of scores, as the rows before it are")
    lengths = pc.list_value_length(frame.columns[score_column])
    frame.refuse(score_column, lengths.is_null().to_numpy(zero_copy_only=False), "is missing; remove the row")
    parent_rows = np.repeat(np.arange(len(frame)), lengths.to_numpy())
    row_labels = pa.array([f"{prefix}{frame.start + row}" for row in range(len(frame))])
    columns = {_ROW_COLUMN: row_labels.take(parent_rows)}
    for name, column in frame.columns.items():
        if is_list(column):
            if pc.list_value_length(column).equals(lengths):
                columns[name] = column.flatten()
        elif names.normalise(name) in names.BYTES:
            nbytes = validate_weight_column(frame, name, frame.numbers(name, NumberParser(None, None)), whole=False)
            is_last_of_row = np.diff(parent_rows, append=len(frame)) > 0
            columns[name] = pa.array(np.where(is_last_of_row, nbytes[parent_rows], 0.0))
        elif names.normalise(name) not in names.TEXT:
            columns[name] = column.take(parent_rows)
    return replace(frame, columns=columns, last=False, places=parent_rows)


def _parse_scores(
    frame: Frame, roles: _ScoreRoles, parser: NumberParser, previous: Frame | None
) -> tuple[Frame, Array]:
    """Return the rows that have a score, and those scores as written.

    Only a sequence's first token may lack one. `previous` is the frame before, in which a sequence may have started.
    """
    with suppress(CalibrantError):
        values = frame.numbers(roles.scores, parser)
        if not np.isnan(values).any():
            return frame, values
    frame = first_tokens.drop_unscored(frame, roles.scores, roles.sequences, previous)
    values = frame.numbers(roles.scores, parser) if len(frame) else np.empty(0)
    frame.refuse(roles.scores, np.isnan(values), "is not a number; look for an overflow in the model")
    return frame, values


def _build_columns(frame: Frame, values: Array, roles: _ScoreRoles, parsers: dict[str, NumberParser]) -> Columns:
    """Return the frame's columns in their roles. `values` are its scores as written."""

    def parse_weights(name: str, *, whole: bool) -> Array:
        return validate_weight_column(frame, name, frame.numbers(name, parsers[name]), whole=whole)

    return Columns(
        logprob=_to_logprob(frame, values, roles),
        documents=frame.labels(roles.documents) if roles.documents else None,
        ids=frame.labels(roles.ids) if roles.ids else None,
        text=frame.labels(roles.text, trim=False) if roles.text else None,
        counts=parse_weights(roles.counts, whole=True) if roles.counts else None,
        probs=parse_weights(roles.probs, whole=False) if roles.probs else None,
        nbytes=_parse_byte_counts(frame, roles.nbytes, parsers[roles.nbytes]) if roles.nbytes else None,
    )


def _to_logprob(frame: Frame, values: Array, roles: _ScoreRoles) -> Array:
    """Convert log-probabilities, surprisals or probabilities, none of them NaN, to natural-log probabilities."""
    name = roles.scores
    if roles.kind == "prob":
        frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; if it is a log, see --values")
        return log(values)
    logprob = 0.0 - values if roles.kind == "nll" else values  # Negation would turn 0 into -0.
    if (logprob > 0).any():
        frame.refuse(name, logprob > 0, _WRONG_SIGN[roles.kind])
    # Servers write these very low numbers in place of a score that is unknown or -inf.
    if (logprob <= SENTINELS[0]).any():
        is_sentinel = (logprob == SENTINELS[0]) | np.isclose(logprob, SENTINELS[1], rtol=1e-6)
        why = "is a server's mark, not a score; evaluate the server's own file, or write -inf for q = 0"
        frame.refuse(name, is_sentinel, why)
    nats_per_unit = NATS_PER_UNIT[roles.base or "e"]
    return logprob if nats_per_unit == 1 else logprob * nats_per_unit


def _parse_byte_counts(frame: Frame, name: str, parser: NumberParser) -> Array:
    """Return each row's number of bytes, from a number or from a list of the bytes themselves, as servers give."""
    column = frame.columns[name]
    if is_list(column):
        frame = replace(frame, columns={name: pc.list_value_length(column)})
    elif is_text(column) and pc.all(pc.starts_with(column, "[")).as_py():
        frame = replace(frame, columns={name: pc.count_substring_regex(column, r"\d+")})
    return validate_weight_column(frame, name, frame.numbers(name, parser), whole=False)
