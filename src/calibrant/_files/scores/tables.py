"""Reading scores from a table: one in each row, or a list of them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, find_runs
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import SENTINELS, Columns
from calibrant._core.parquet import to_numpy
from calibrant._core.scores import Scores, weight_rows
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models import arpa
from calibrant._files.open.streams import InputFile
from calibrant._files.scores import classes
from calibrant._files.scores.reader import Batch, ReadRequest
from calibrant._files.tabular.arrays import ARRAY_FORMATS, open_columns, read_arrays, read_targets
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.chooser.scores import choose_score_roles
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import (
    Frame,
    TableFile,
    is_structured,
    open_table,
    validate_weight_column,
)
from calibrant._files.tabular.layout import UNLABELLED, detect_layout, normalise_flags
from calibrant._files.tabular.numbers import NumberParser, is_list, is_text, parse_lists
from calibrant._files.tabular.roles import Roles, to_logprob
from calibrant._files.tabular.rows import RowReader, describe_unit
from calibrant._files.tabular.targets import TARGET_ROW, Checklist, load_targets
from calibrant._files.tabular.total_row import TotalRowCheck

_FIRST_TOKENS = "first tokens with no score"
_BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_WRONG_SIGN = {  # for each kind of column, what is wrong with a value that is no probability
    "prob": "is not a probability; if it is a log, see --values",
    "nll": "is negative, so it is no surprisal; if it is a placeholder leave it blank, or else see --values logprob",
    "logprob": "is positive, so it is no log-probability; pass --values nll or --values prob if it is one of those",
    None: "is positive, and the column's name does not say what it holds; pass --values nll, "
    "--values prob or, for a binary classifier's probability of class 1, --values positive",
}


def recognises(file: InputFile) -> bool:
    return True


def choose_roles(file: InputFile, later_files: Sequence[str]) -> Roles:
    return choose_score_roles(SourceSample(_open_with_targets(file), later_files, _open_with_targets))


def read(file: InputFile, request: ReadRequest) -> Iterator[Batch]:
    table, roles = _open_with_roles(file, request.roles)
    if request.checklist is not None:
        table = _tick_off_targets(table, request.checklist)
    return classes.read(table, roles, request) if roles.classes else _read_scores(table, roles, request)


def _tick_off_targets(table: TableFile, checklist: Checklist) -> TableFile:
    """Return the table with frames that record, as they are read, which targets they have predictions for."""
    assert table.joined is not None
    _, ids = checklist.targets.choose_ids([name for name in table.head.columns if name not in table.joined.added])

    def tick(frame: Frame) -> Frame:
        checklist.tick(frame.columns[TARGET_ROW].to_numpy(), ids)
        return frame

    return table._replace(head=tick(table.head), rest=map(tick, table.rest))


def _open_with_targets(file: InputFile) -> TableFile:
    targets = load_targets(file.read_options)
    return open_score_table(file) if targets is None else targets.join(open_score_table(file))


def _open_with_roles(file: InputFile, roles: Roles | None = None) -> tuple[TableFile, Roles]:
    """Open a table of scores. It has the `roles` of its source if it has their columns, and otherwise its own."""
    table = _open_with_targets(file)
    if roles is None or not roles.holds_for(table.head.columns):
        roles = choose_score_roles(SourceSample(table, (), _open_with_targets))
    if file.kind == "npy" and roles.classes:
        roles = replace(roles, options_used=roles.options_used | {"targets"})
    return table, roles


def open_score_table(file: InputFile) -> TableFile:
    """Open Parquet, Arrow, JSON, delimited text or the arrays of a NumPy file as a table of scores."""
    if file.kind in ARRAY_FORMATS:
        arrays = read_arrays(file)
        return open_columns(file, arrays | read_targets(file.read_options) if UNLABELLED in arrays else arrays)
    if arpa.recognises(file):
        raise CalibrantError("it is an ARPA model; give the held-out sentences with --data FILE")
    layout = None
    if not is_structured(file):
        options = file.read_options
        flagged = normalise_flags(options.candidates, *(targets.columns if (targets := load_targets(options)) else ()))
        layout = detect_layout(file, needs_numbers=False, label_names=(*names.TRUE_LABEL, *names.POSITIVE, *flagged))
        if layout is None:
            raise CalibrantError(
                f"it starts with {quote(file.first_nonblank_line())}, and has no header; add one such as logprob, with "
                "one score to a line or lists in JSON Lines or, if this file is a model, give the held-out --data"
            )
    table = open_table(file, layout, scores=True)

    def with_lists(frame: Frame) -> Frame:
        return replace(frame, columns={name: parse_lists(column) for name, column in frame.columns.items()})

    return table._replace(head=_expand_single_row(with_lists(table.head)), rest=map(with_lists, table.rest))


def _expand_single_row(frame: Frame) -> Frame:
    """Return predictions that are one row of lists, as `json.dump` makes of a dict of columns, as rows."""
    label_column = names.find_column(frame.columns, names.TRUE_LABEL)
    if len(frame) > 1 or not frame.last or label_column is None or not is_list(frame.columns[label_column]):
        return frame
    lists = {name: column.flatten() for name, column in frame.columns.items() if is_list(column)}
    columns = {name: column for name, column in lists.items() if len(column) == len(lists[label_column]) > 0}
    scores = names.find_column(columns, [name for name in names.SCORES if name not in names.PROB])
    return frame if len(columns) < 2 or (scores and not is_list(columns[scores])) else replace(frame, columns=columns)


def _read_scores(table: TableFile, roles: Roles, request: ReadRequest) -> Iterator[Scores]:
    """Yield a batch for each frame of a table that has one column of scores."""
    options = table.file.read_options
    (name,) = roles.values
    field_columns = find_slice_columns(table.head, request.slice_request)
    rows = RowReader(table, roles, request.file_number, field_columns, request.needs.columns)
    fields = FieldReader(table, request.slice_request, roles.outcomes, roles.columns)
    is_exact = names.normalise(roles.weights or "") in names.TARGET_PROB
    parsers = {
        column: NumberParser(options.decimal, table.decimal if column == name or is_exact else None)
        for column in roles.columns
    }
    notes = rows.note_unused_columns()
    total_row = TotalRowCheck(table, rows)

    def take_origin() -> Origin:
        first_tokens = (f"In {table.file.name}, each document's first token that has no score is left out.",)
        return Origin(
            notes + first_tokens if rows.left_out[_FIRST_TOKENS] else notes,
            source=rows.take_provenance(describe_unit(roles.kind, roles.base), scores=name),
            options_used=roles.options_used,
        )

    for frame, values in _parse_scores(rows, roles, parsers[name]):
        if not roles.is_nested:
            frame, values = total_row.drop_total_row(frame, name, values)
        if not len(frame):
            continue
        logprob = _validate_logprob(frame, values, roles)
        if options.zeros == "drop":
            rows.left_out["placeholders"] += int(np.count_nonzero(logprob == 0))
            frame, logprob = frame.where(logprob != 0), logprob[logprob != 0]
        elif (
            options.zeros is None
            and logprob.max() == 0
            and (roles.documents or roles.has_sequences or name == UNLABELLED)
        ):
            _refuse_padding(frame, name, logprob == 0, rows.read_documents(frame))
        if not len(frame):
            continue
        weights = None
        if roles.weights:
            weights = frame.numbers(roles.weights, parsers[roles.weights])
            validate_weight_column(frame, roles.weights, weights, whole=not is_exact)
        columns = Columns(
            logprob=logprob,
            documents=rows.read_documents(frame),
            ids=frame.labels(roles.ids) if roles.ids and not roles.is_nested else None,
            text=frame.labels(roles.outcomes, trim=False) if roles.outcomes else None,
            counts=None if is_exact else weights,
            probs=weights if is_exact else None,
            nbytes=_parse_byte_counts(frame, roles.nbytes, parsers[roles.nbytes]) if roles.nbytes else None,
            statistics=rows.read_statistics(frame),
            fields=fields.read_required(frame),
        )
        if (sample_weights := rows.read_sample_weights(frame)) is not None:
            columns = weight_rows(columns, sample_weights)
        yield Scores.of(columns, origin=take_origin())
    if +rows.left_out:
        yield Scores.of(Columns(np.empty(0)), origin=take_origin())


def _parse_scores(rows: RowReader, roles: Roles, parser: NumberParser) -> Iterator[tuple[Frame, Array]]:
    """Yield the rows that have a score, and those scores as written. Only a sequence's first token may lack one."""
    (name,) = roles.values
    previous: Frame | None = None
    for frame in rows.frames():
        earlier, previous = previous, frame
        with suppress(CalibrantError):
            values = frame.numbers(name, parser)
            if roles.placeholder is None and not np.isnan(values).any():
                yield frame, values
                continue
        is_first = _mask_first_tokens(rows, frame, earlier) & roles.has_sequences
        is_blank = _mask_blanks(frame.columns[name])
        why = "is missing or is not a number, which only a document's first token may be; mend or remove the row"
        frame.refuse(name, is_blank & ~is_first, why if roles.documents else f"{why}, or pass --document-column")
        values = np.full(len(frame), np.nan)
        values[~is_blank] = frame.where(~is_blank).numbers(name, parser) if not is_blank.all() else 0
        is_scored = ~is_blank & ~(is_first & (values == roles.placeholder))
        rows.left_out[_FIRST_TOKENS] += int(np.count_nonzero(~is_scored))
        if is_scored.any():
            yield frame.where(is_scored), values[is_scored]


def _mask_blanks(column: pa.Array) -> Array:
    if is_text(column):
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null("")))
        return to_numpy(pc.is_in(words, pa.array(_BLANKS, words.type)))
    return to_numpy(column.is_null(nan_is_null=True))


def _mask_first_tokens(rows: RowReader, frame: Frame, previous: Frame | None) -> Array:
    """Return a mask of the rows that start a document, or that start the file if it has no documents."""
    documents = rows.read_documents(frame)
    if documents is None:
        return np.asarray((np.arange(len(frame)) == 0) & (previous is None))
    before = None if previous is None else rows.read_documents(previous)
    return np.append(before is None or before[-1] != documents[0], documents[1:] != documents[:-1])


def _refuse_padding(frame: Frame, name: str, is_zero: Array, documents: Array | None) -> None:
    """Refuse log-probabilities of 0 that gather where documents start or end, far more than they come elsewhere."""
    is_boundary = np.zeros(len(frame) + 1, bool)  # before each row, and after the last
    is_boundary[0] = not frame.start
    if documents is not None:
        is_boundary[1:] = np.append(documents[1:] != documents[:-1], frame.last)
    starts, lengths = find_runs(is_zero + 2 * np.cumsum(is_boundary[:-1]))
    at_edge = is_zero[starts] & (is_boundary[starts] | is_boundary[starts + lengths])
    n_at_edge = lengths[at_edge].sum()
    expected = is_boundary.sum() * 2 * (is_zero.sum() - n_at_edge) / max(len(frame) - n_at_edge, 1)
    matters = n_at_edge > len(frame) / 100 or at_edge.sum() > is_boundary.sum() / 3
    if matters and at_edge.sum() > 4 * expected and n_at_edge < len(frame) and is_boundary.sum() < 0.6 * len(frame) + 1:
        pandas = "; if the first line is pandas' header, pass --column 0" if name == UNLABELLED else ""
        raise CalibrantError(
            f"{quote(name)} has probability 1 where first tokens or padding would be; pass --zeros drop if those are "
            f"placeholders, or --zeros keep if they are scores{pandas}"
        )


def _validate_logprob(frame: Frame, values: Array, roles: Roles) -> Array:
    """Return scores as natural-log probabilities, and refuse any that is no such thing."""
    (name,) = roles.values
    logs = to_logprob(values, roles.kind, None)
    if not logs.max() <= 0:
        frame.refuse(name, ~(logs <= 0), _WRONG_SIGN[roles.kind])
    # Servers write these very low numbers in place of a score that is unknown or -inf.
    if logs.min() <= SENTINELS[0]:
        is_sentinel = (logs == SENTINELS[0]) | np.isclose(logs, SENTINELS[1], rtol=1e-6)
        why = "is a server's mark, not a score; evaluate the server's own file, or write -inf for q = 0"
        frame.refuse(name, is_sentinel, why)
    return logs if roles.kind == "prob" else to_logprob(logs, "logprob", roles.base)


def _parse_byte_counts(frame: Frame, name: str, parser: NumberParser) -> Array:
    """Return each row's number of bytes, from a number or from a list of the bytes themselves, as servers give."""
    if is_list(frame.columns[name]):
        frame = replace(frame, columns={name: pc.list_value_length(frame.columns[name])})
    return validate_weight_column(frame, name, frame.numbers(name, parser), whole=False)
