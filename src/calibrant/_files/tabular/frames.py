"""Reading any table, whether delimited text, JSON, Parquet or Arrow, as batches of Arrow columns."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.parquet import to_numpy
from calibrant._files.open.columnar import read_arrow, read_parquet
from calibrant._files.open.streams import InputFile, take_lines
from calibrant._files.tabular.layout import QUOTED, SPACES, Layout, is_blank, split_fields
from calibrant._files.tabular.numbers import BadCellError, NumberParser, is_text, looks_numeric
from calibrant._files.tabular.records import read_json_columns

_MAX_ROW_BYTES = 4 << 20  # of delimited text
_LONG_ROW = f"a row is past the limit of {_MAX_ROW_BYTES >> 20} MiB, or a quote is not closed"
_MEND_ROW = "mend or remove it, and quote text that holds the delimiter"
_BATCH_LINES = 1 << 14
_BATCH_CHARACTERS = 4 << 20
_FORMAT_NAMES = {",": "CSV", ";": "CSV with semicolons", "\t": "TSV", "|": "text with bars"}


@dataclass(frozen=True)
class Frame:
    """Consecutive rows of a table, which know their row numbers so that an error can name a cell."""

    columns: dict[str, pa.Array]
    start: int = 0  # the number of rows before it
    last: bool = False  # whether it ends the table
    places: Array | None = None  # each row's index in the frame as it was read, if rows were dropped or split

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, mask: Array) -> "Frame":
        """Return the rows at which the mask is true."""
        places = np.flatnonzero(mask) if self.places is None else self.places[mask]
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return replace(self, columns=columns, places=places)

    def cells(self, name: str) -> list[object]:
        """Return a column as Python objects."""
        return list(self.columns[name].to_pylist())

    def cast_to_text(self, name: str) -> pa.Array:
        """Return a column of single values as text, whatever type it is stored in."""
        column = self.columns[name]
        try:
            return column.cast(pa.large_string())
        except pa.ArrowException:  # as for bytes that are no text
            return pa.array([None if cell is None else str(cell) for cell in self.cells(name)], pa.large_string())

    def first_rows(self, count: int) -> "Frame":
        return replace(self, columns={name: column[:count] for name, column in self.columns.items()})

    def refusal(self, name: str, row: int, why: str) -> CalibrantError:
        """Return an error that gives a cell's row, column and value, followed by `why`."""
        number = self.start + (row if self.places is None else self.places[row]) + 1
        return CalibrantError(f"row {number}, column {quote(name)}: {quote(self.columns[name][row].as_py())} {why}")

    def refuse(self, name: str, bad: Array, why: str) -> None:
        """Refuse the first cell of a column at which the mask `bad` is true, if there is one."""
        if bad.any():
            raise self.refusal(name, int(np.argmax(bad)), why)

    def numbers(self, name: str, parser: NumberParser) -> Array:
        """Return a column as float64, and refuse a cell that is not a number."""
        try:
            return parser(self.columns[name])
        except BadCellError as error:
            raise self.refusal(name, *error.args) from None

    def labels(self, name: str, *, trim: bool = True) -> Array:
        """Return a column as integers if it is stored so, and otherwise as text.

        With `trim`, spaces around a label are dropped, and a blank label is refused.
        """
        column = self.columns[name]
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise self.refusal(name, row, "is missing; fill it in or remove the row")
        if pa.types.is_integer(column.type):
            return to_numpy(column).astype(np.int64, copy=False)
        if pa.types.is_nested(column.type):
            raise self.refusal(
                name, 0, "is not a single value; choose columns with --text-column and --document-column"
            )
        if not is_text(column):
            column = self.cast_to_text(name)
        if trim:
            column = pc.utf8_trim_whitespace(column)
            self.refuse(name, to_numpy(pc.equal(column, "")), "is blank; fill it in or remove the row")
        return to_numpy(column)


class JoinedColumns(NamedTuple):
    """The columns that `--targets` added to a table."""

    ids: str  # the table's own column that they were joined on
    added: tuple[str, ...]
    labels: str | None  # the one that holds the true labels
    shares: str | None  # or else the start of the names of those that hold soft labels


class TableFile(NamedTuple):
    """A table that is being read. Its first frame has been read already, so that its columns can be chosen."""

    file: InputFile
    format: str
    head: Frame
    rest: Iterator[Frame]
    decimal: str = "."  # the usual decimal mark in this kind of file
    delimiter: str | None = None  # of delimited text
    joined: JoinedColumns | None = None
    skipped: set[str] | None = None  # of Parquet and Arrow: the columns that `rest` is to leave unread

    def frames(self, needed: Collection[str] | None = None) -> Iterator[Frame]:
        """Return an iterator over all the frames, which may lack the columns that are not `needed`.

        This can be done only once.
        """
        if needed is not None and self.skipped is not None:
            kept = {*needed, self.joined.ids} if self.joined else set(needed)
            self.skipped.update(self.head.columns.keys() - kept)
        return chain([self.head], self.rest)

    def read_last_row(self, frame: Frame) -> dict[str, object]:
        """Return the cells of a frame's last row. If columns were skipped, that takes another read of the file."""
        cells = {name: column[-1].as_py() for name, column in frame.columns.items()}
        if not self.skipped:
            return cells
        index = frame.start + (len(frame) - 1 if frame.places is None else int(frame.places[len(frame) - 1]))
        whole = next(each for each in iterate_frames(_read_columnar(self.file)) if index < each.start + len(each))
        return {name: column[index - whole.start].as_py() for name, column in whole.columns.items()} | cells


def is_structured(file: InputFile) -> bool:
    """Return whether a file's format names its columns, so that no header has to be found."""
    return file.kind in ("parquet", "arrow") or file.is_json


def open_table(file: InputFile, layout: Layout | None, *, scores: bool) -> TableFile:
    """Start to read a table. `layout` is None for Parquet, Arrow and JSON.

    `scores` says whether the table holds scores, and not outcomes, which matters only for JSON.
    """
    skipped: set[str] | None = None if file.kind == "text" else set()
    if layout is None:
        format = {"parquet": "Parquet", "arrow": "Arrow"}.get(file.kind, "JSON")
        batches = read_json_columns(file, scores=scores) if skipped is None else _read_columnar(file, skipped)
    elif layout.delimiter in (SPACES, QUOTED):
        format = "text with spaces"
        batches = _read_spaced(file, layout)
    else:
        format = _FORMAT_NAMES[layout.delimiter] if len(layout.columns) > 1 else "one column"
        batches = _read_delimited(file, layout)
    frames = iterate_frames(batches)
    table = TableFile(file, format=file.described(format), head=next(frames), rest=frames, skipped=skipped)
    return table if layout is None else table._replace(decimal=layout.decimal, delimiter=layout.delimiter)


def iterate_frames(batches: Iterable[dict[str, pa.Array]]) -> Iterator[Frame]:
    """Yield the batches that have rows as frames, with the last one marked. Refuse a table without rows."""
    previous = None
    start = 0
    for columns in batches:
        frame = Frame(columns, start)
        if not columns or not len(frame):
            continue
        if previous is not None:
            yield previous
        previous = frame
        start += len(frame)
    if previous is None:
        raise CalibrantError("it has no rows; check that whatever wrote it has finished")
    yield replace(previous, last=True)


def _read_columnar(file: InputFile, skipped: Collection[str] = ()) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns from a Parquet or Arrow file."""
    with storage.report_read_errors(file.name):
        yield from (read_arrow if file.kind == "arrow" else read_parquet)(file.path, skipped)


def _read_delimited(file: InputFile, layout: Layout) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns, all as text, without the rows that are blank."""
    uneven_rows: list[str] = []

    def handle_uneven_row(row: pa_csv.InvalidRow) -> str:
        if is_blank(row.text):
            return "skip"
        uneven_rows.append(f"the row {quote(row.text)} has {row.actual_columns} fields, not {row.expected_columns}")
        return "error"

    read_options = pa_csv.ReadOptions(
        column_names=layout.columns,
        skip_rows=layout.skip,
        block_size=_MAX_ROW_BYTES,
        encoding=file.read_options.encoding or "utf8",  # Arrow's own UTF-8 skips a byte-order mark.
        use_threads=False,
    )
    parse_options = pa_csv.ParseOptions(
        delimiter=layout.delimiter,
        quote_char='"' if _uses_quotes(file, layout) else False,
        newlines_in_values=True,
        invalid_row_handler=handle_uneven_row,
    )
    convert_options = pa_csv.ConvertOptions(column_types=dict.fromkeys(layout.columns, pa.string()))
    open_reader = partial(
        pa_csv.open_csv, read_options=read_options, parse_options=parse_options, convert_options=convert_options
    )
    try:
        with closing(file.read_with(open_reader)) as batches:
            for batch in batches:
                _refuse_long_row(batch)
                for column in batch.columns:
                    _refuse_swallowed_rows(column, layout)
                columns = zip(layout.columns, _drop_blank_rows(batch).columns, strict=True)
                yield {name: _strip_padding(cells) if name in layout.padded else cells for name, cells in columns}
    except pa.ArrowException as error:
        if "UTF8" in str(error):
            raise UnicodeError("a row holds other bytes") from error
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            return
        if uneven_rows:
            why = uneven_rows[0]
        elif "straddl" in str(error):  # A row straddles more than two of Arrow's blocks.
            why = _LONG_ROW
        else:
            why = first_line(error)
        raise CalibrantError(f"{why}; {_MEND_ROW}") from error


def _refuse_long_row(batch: pa.RecordBatch) -> None:
    """Refuse a row past the limit. Arrow does so only if it spans three blocks, which depends on where it lies."""
    ends = [_get_offsets(column) for column in batch.columns]
    limit = _MAX_ROW_BYTES - (batch.num_columns - 1)
    if sum(int(offsets[-1] - offsets[0]) for offsets in ends) > limit and np.max(sum(map(np.diff, ends))) > limit:
        raise CalibrantError(f"{_LONG_ROW}; {_MEND_ROW}")


def _get_offsets(column: pa.Array) -> Array:
    """Return where each cell of a column of text starts in its buffer, and where the last one ends."""
    return np.frombuffer(column.buffers()[1], np.int32, count=len(column) + 1, offset=4 * column.offset)


def _strip_padding(column: pa.Array) -> pa.Array:
    """Return cells without the spaces around them, and without any quotation marks that those hid."""
    return pc.replace_substring_regex(pc.utf8_trim(column, " "), '^"(.*)"$', r"\1")


def _drop_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    has_content = np.zeros(len(batch), bool)
    for column in batch.columns:
        if has_content.all():
            break
        has_content |= _mask_nonblank(column)
    return batch if has_content.all() else batch.filter(has_content)


def _mask_nonblank(column: pa.Array) -> Array:
    """Return a mask of the cells that hold more than spaces."""
    # Most columns show by the first byte of each cell that none is blank.
    offsets = _get_offsets(column)
    if (offsets[1:] > offsets[:-1]).all():
        first_bytes = np.frombuffer(column.buffers()[2], np.uint8).take(offsets[:-1])
        if (first_bytes > ord(" ")).all():
            return np.ones(len(column), bool)
    return to_numpy(pc.and_not(pc.not_equal(column, ""), pc.ascii_is_space(column)))


def _uses_quotes(file: InputFile, layout: Layout) -> bool:
    """Return whether quotation marks enclose cells.

    Tab-separated files are usually written without quoting, and a token may well be a quotation mark.
    """
    if layout.delimiter != "\t":
        return True
    rows = [line.split("\t") for line in file.head()]
    is_csv_of_texts = len(layout.columns) == 1 and file.suffix == ".csv" and not looks_numeric(rows[-1][0])
    if is_csv_of_texts and _has_valid_quoting(file):
        return True
    # Each row is a list of cells, so this looks for a cell that is just a quotation mark.
    has_lone_quote = any('"' in row for row in rows if len(row) == len(layout.columns))
    return not has_lone_quote and any(re.fullmatch('".+"', cell) for cell in chain(*rows))


def _has_valid_quoting(file: InputFile) -> bool:
    """Return whether each cell of a single column that starts with a quotation mark is quoted as CSV requires."""
    inside_quotes = False
    for line in file.lines():
        if inside_quotes or line.startswith('"'):
            rest = (line if inside_quotes else line[1:]).replace('""', "")
            if '"' in rest[:-1]:
                return False
            inside_quotes = not rest.endswith('"')
    return not inside_quotes


def _refuse_swallowed_rows(column: pa.Array, layout: Layout) -> None:
    """Refuse a cell that looks like whole rows, as happens between two unescaped quotation marks in one column."""
    delimiters_per_row = len(layout.columns) - 1
    if not delimiters_per_row:
        return
    for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
        line_ends = cell.count("\n")
        rows = [line.split(layout.delimiter) for line in cell.split("\n")]
        rows_with_numbers = sum(any(map(looks_numeric, row)) for row in rows if len(row) > 1)
        if cell.count(layout.delimiter) == delimiters_per_row * line_ends and rows_with_numbers >= line_ends:
            raise CalibrantError(
                f"the quoted text {quote(cell)} looks like rows; write a quotation mark that is data as "
                '"""", or save the table as JSON Lines'
            )


def _read_spaced(file: InputFile, layout: Layout) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns, all as text, from a table whose columns are set apart by spaces."""
    lines = islice(file.lines(), layout.skip, None)
    lines_read = layout.skip
    splitter = layout.splitter or partial(split_fields, delimiter=layout.delimiter)
    while taken := list(take_lines(islice(lines, _BATCH_LINES), _BATCH_CHARACTERS)):
        batch = [(number, line) for number, line in enumerate(taken, lines_read + 1) if line.strip()]
        lines_read += len(taken)
        rows = [splitter(line) for _, line in batch]
        for (number, line), row in zip(batch, rows, strict=True):
            if len(row) != len(layout.columns):
                raise CalibrantError(
                    f"line {number}, {quote(line)}, does not have {len(layout.columns)} fields as the first lines do; "
                    "mend it, or pass --format lines if each line is one text"
                )
        if rows:
            yield dict(zip(layout.columns, map(pa.array, zip(*rows, strict=True)), strict=True))


def validate_weight_column(frame: Frame, name: str, values: Array, *, whole: bool) -> Array:
    """Return the values of a column of weights, and refuse any that cannot be one. Counts must be `whole` numbers."""
    frame.refuse(name, ~np.isfinite(values) | (values < 0), "must be finite and not negative")
    if whole:
        why = "is not a whole number of draws; if these are shares of a known target, name the column target_prob"
        frame.refuse(name, values % 1 != 0, why)
        frame.refuse(name, values > 2**53, "is too large to be a count")
    frame.refuse(name, values > 1e290, "is too large to be added up; scale the column down")
    return values
