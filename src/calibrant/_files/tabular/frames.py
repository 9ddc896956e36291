"""Any table, whether delimited text, JSON, Parquet or Arrow, as batches of Arrow columns."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.parquet import to_numpy
from calibrant._files.open.containers import arrow_columns
from calibrant._files.open.streams import File
from calibrant._files.tabular.layout import QUOTED, SPACES, Layout, is_blank, split
from calibrant._files.tabular.numbers import BadValue, Numbers, is_text, looks_numeric
from calibrant._files.tabular.records import json_columns

MAX_ROW = 4 << 20  # bytes of one row of delimited text
_BATCH = 1 << 14
_FORMATS = {",": "CSV", ";": "CSV with semicolons", "\t": "TSV", "|": "text with bars"}
_TOTAL = re.compile(r"\W*(grand |sub)?(totals?|sum|summe|gesamt|somme|mean|average|avg|all|overall)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Frame:
    """Consecutive rows of a table."""

    columns: dict[str, pa.Array]
    start: int = 0  # rows before it
    last: bool = False
    places: Array | None = None  # of its rows among those that were read, if they are not all of those in order

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, kept: Array) -> "Frame":
        places = np.flatnonzero(kept) if self.places is None else self.places[kept]
        return replace(self, columns={key: column.filter(kept) for key, column in self.columns.items()}, places=places)

    def first_rows(self, count: int) -> "Frame":
        return replace(self, columns={key: column[:count] for key, column in self.columns.items()})

    def refusal(self, name: str, row: int, why: str) -> CalibrantError:
        number = self.start + (row if self.places is None else self.places[row]) + 1
        return CalibrantError(f"row {number}, column {quote(name)}: {quote(self.columns[name][row].as_py())} {why}")

    def refuse(self, name: str, bad: Array, why: str) -> None:
        """Raise for the first bad cell of a column, if there is one."""
        if bad.any():
            raise self.refusal(name, int(np.argmax(bad)), why)

    def numbers(self, name: str, reader: Numbers) -> Array:
        try:
            return reader(self.columns[name])
        except BadValue as error:
            raise self.refusal(name, *error.args) from None

    def labels(self, name: str, *, trim: bool = True) -> Array:
        """A column as integers if it is stored so, and otherwise as text. With `trim`, a label may not be blank."""
        column = self.columns[name]
        if column.null_count:
            raise self.refusal(
                name, pc.index(column.is_null(), True).as_py(), "is missing; fill it in or remove the row"
            )
        if pa.types.is_integer(column.type):
            return to_numpy(column).astype(np.int64, copy=False)
        if pa.types.is_nested(column.type):
            raise self.refusal(
                name, 0, "is not a single value; choose columns with --text-column and --document-column"
            )
        column = column if is_text(column) else column.cast(pa.string())
        if trim:
            column = pc.utf8_trim_whitespace(column)
            self.refuse(name, to_numpy(pc.equal(column, "")), "is blank; fill it in or remove the row")
        return to_numpy(column)


class TableFile(NamedTuple):
    """A file's rows, with the first frame at hand."""

    file: File
    format: str
    head: Frame
    rest: Iterator[Frame]
    decimal: str = "."  # the usual mark in this kind of file


def is_structured(file: File) -> bool:
    """Whether it says itself what its columns are."""
    return file.kind in ("parquet", "arrow") or file.is_json


def table_of(file: File, layout: Layout | None, *, scores: bool) -> TableFile:
    """The rows of a file of `scores` or of outcomes. `layout` is needed unless the file is structured."""
    if layout is None:
        format = {"parquet": "Parquet", "arrow": "Arrow"}.get(file.kind, "JSON")
        batches = json_columns(file, scores=scores) if file.kind == "text" else _binary(file)
    elif layout.delimiter in (SPACES, QUOTED):
        format, batches = "text with spaces", _spaced(file, layout)
    else:
        format, batches = _FORMATS[layout.delimiter] if layout.columns[1:] else "one column", _delimited(file, layout)
    rest = numbered(batches)
    return TableFile(file, file.described(format), next(rest), rest, layout.decimal if layout else ".")


def numbered(batches: Iterable[dict[str, pa.Array]]) -> Iterator[Frame]:
    """Batches of columns as frames that know their place."""
    held: Frame | None = None
    for columns in batches:
        if columns and len(frame := Frame(columns, 0 if held is None else held.start + len(held))):
            if held is not None:
                yield held
            held = frame
    if held is None:
        raise CalibrantError("it has no rows; check that whatever wrote it has finished")
    yield replace(held, last=True)


def _binary(file: File) -> Iterator[dict[str, pa.Array]]:
    with storage.opening(file.name), pa.OSFile(os.fsencode(file.path)) as stream:
        if file.kind == "arrow":
            yield from arrow_columns(file.path)
            return
        for batch in pq.ParquetFile(stream).iter_batches(CHUNK_ROWS, use_threads=False):
            columns = (
                item.dictionary_decode() if pa.types.is_dictionary(item.type) else item for item in batch.columns
            )
            yield dict(zip(batch.schema.names, columns, strict=True))


def _delimited(file: File, layout: Layout) -> Iterator[dict[str, pa.Array]]:
    odd: list[str] = []

    def uneven(row: pa_csv.InvalidRow) -> str:
        if is_blank(row.text):
            return "skip"
        odd.append(f"the row {quote(row.text)} has {row.actual_columns} fields, not {row.expected_columns}")
        return "error"

    reading = pa_csv.ReadOptions(column_names=layout.columns, skip_rows=layout.skip, block_size=MAX_ROW)
    reading.encoding, reading.use_threads = file.read_options.encoding or "utf8", False
    parsing = pa_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=uneven)
    parsing.quote_char = '"' if _is_quoted(file, layout) else False
    converting = pa_csv.ConvertOptions(column_types=dict.fromkeys(layout.columns, pa.string()))
    try:
        with file.binary() as stream, pa_csv.open_csv(stream, reading, parsing, converting) as reader:
            for batch in reader:
                filled = np.zeros(len(batch), bool)
                for column in batch.columns:
                    _refuse_swallowed_rows(column, layout)
                    if not filled.all():
                        filled |= _filled(column)
                yield dict(zip(layout.columns, (batch if filled.all() else batch.filter(filled)).columns, strict=True))
    except pa.ArrowException as error:
        if "UTF8" in str(error):
            raise UnicodeError("a row holds other bytes") from error
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            return
        too_long = f"a row is past the limit of {MAX_ROW >> 20} MiB, or a quote is not closed"
        why = too_long if "straddl" in str(error) else first_line(error)
        raise CalibrantError(
            f"{odd[0] if odd else why}; mend or remove it, and quote text that holds the delimiter"
        ) from error


def _filled(column: pa.Array) -> Array:
    """Which cells hold more than spaces. Most columns show by their first bytes that all do."""
    _, offsets, data = column.buffers()
    starts = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    if (starts[1:] > starts[:-1]).all() and (np.frombuffer(data, np.uint8).take(starts[:-1]) > ord(" ")).all():
        return np.ones(len(column), bool)
    return to_numpy(pc.and_not(pc.not_equal(column, ""), pc.ascii_is_space(column)))


def _is_quoted(file: File, layout: Layout) -> bool:
    """Tab-separated files are usually written without quoting, and a token may well be a quotation mark."""
    if layout.delimiter != "\t":
        return True
    rows = [line.split("\t") for line in file.head()]
    if len(layout.columns) == 1 and file.suffix == ".csv" and not looks_numeric(rows[-1][0]) and _quotes_close(file):
        return True
    bare = any('"' in row for row in rows if len(row) == len(layout.columns))
    return not bare and any(re.fullmatch('".+"', cell) for cell in chain(*rows))


def _quotes_close(file: File) -> bool:
    """Whether every cell of a single column that starts with a quotation mark is quoted as CSV would have it."""
    inside = False
    for line in file.lines():
        if inside or line.startswith('"'):
            rest = (line if inside else line[1:]).replace('""', "")
            if '"' in rest[:-1]:
                return False
            inside = not rest.endswith('"')
    return not inside


def _refuse_swallowed_rows(column: pa.Array, layout: Layout) -> None:
    """Between two unescaped quotation marks in one column, whole rows would pass for a single cell."""
    gaps = len(layout.columns) - 1
    for cell in column.filter(pc.match_substring(column, "\n")).to_pylist() if gaps else ():
        fields = [line.split(layout.delimiter) for line in cell.split("\n")]
        numeric = sum(any(map(looks_numeric, row)) for row in fields if len(row) > 1)
        if sum(len(row) - 1 for row in fields) == gaps * (len(fields) - 1) and numeric >= len(fields) - 1:
            raise CalibrantError(
                f"the quoted text {quote(cell)} looks like rows; write a quotation mark that is data as "
                '"""", or save the table as JSON Lines'
            )


def _spaced(file: File, layout: Layout) -> Iterator[dict[str, pa.Array]]:
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if number > layout.skip and line.strip())
    cut = layout.cut or partial(split, delimiter=layout.delimiter)
    while batch := list(islice(lines, _BATCH)):
        rows = [cut(line) for _, line in batch]
        for (number, line), row in zip(batch, rows, strict=True):
            if len(row) != len(layout.columns):
                raise CalibrantError(
                    f"line {number}, {quote(line)}, does not have {len(layout.columns)} fields as the first lines do; "
                    "mend it, or pass --format lines if each line is one text"
                )
        yield dict(zip(layout.columns, map(pa.array, zip(*rows, strict=True)), strict=True))


class TotalRow:
    """Watches a column of values for a last row that only sums or averages the others."""

    def __init__(self, file: File) -> None:
        self._choice, self._sum = file.read_options.total_row, 0.0
        self.left_out: dict[str, int] = {}

    def trimmed(self, frame: Frame, name: str, values: Array) -> tuple[Frame, Array]:
        """The frame and the column's values, without such a row if the user said to drop it."""
        with np.errstate(all="ignore"):
            others, rows = self._sum + values[:-1].sum(), frame.start + len(values) - 1
            self._sum = others + values[-1]
        if not frame.last or self._choice == "keep" or rows < 2 or not np.isfinite(self._sum):
            return frame, values
        cells = [column[-1].as_py() for key, column in frame.columns.items() if key != name]
        named = any(isinstance(cell, str) and _TOTAL.fullmatch(cell) for cell in cells)
        unnamed = any(cell is None or not str(cell).strip() for cell in cells) or (not cells and rows > 5)
        near = [abs(values[-1] - total) <= (2e-3 if named else 1e-9) * abs(total) for total in (others, others / rows)]
        if not others or not ((near[0] and (named or unnamed)) or (near[1] and named and values[0] != values[-1])):
            return frame, values
        if self._choice is None:
            why = "is the total or mean of the rows above it; pass --total-row drop, or --total-row keep if it is data"
            raise frame.refusal(name, len(values) - 1, why)
        self.left_out = {"total rows": 1}
        return frame.first_rows(len(frame) - 1), values[:-1]


def weights(frame: Frame, name: str, values: Array, *, whole: bool) -> Array:
    """A column of counts or shares, once checked."""
    frame.refuse(name, ~np.isfinite(values) | (values < 0), "must be finite and not negative")
    if whole:
        why = "is not a whole number of draws; if these are shares of a known target, name the column target_prob"
        frame.refuse(name, values % 1 != 0, why)
        frame.refuse(name, values > 2**53, "is too large to be a count")
    frame.refuse(name, values > 1e290, "is too large to be added up; scale the column down")
    return values
