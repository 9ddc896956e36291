"""Finding where a delimited table starts, and what separates its columns."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from calibrant._base.errors import CalibrantError
from calibrant._files import names
from calibrant._files.open.columnar import refuse_repeated_names
from calibrant._files.open.streams import InputFile
from calibrant._files.tabular.numbers import looks_numeric

SPACES = " "  # any run of white space
QUOTED = '" "'  # spaces between quoted fields, as R's write.table sets them
CHARACTER_DELIMITERS = ("\t", ";", ",", "|")

# A column that the file does not name gets a name in brackets.
UNLABELLED = "(unlabelled)"  # a column of numbers
INDEX = "(column 1)"  # a first column, such as pandas' index or R's row names

_R_FIELD = re.compile(r'"((?:\\"(?!\s|$)|\\"(?=")|""|[^"])*+)"|(\S+)')
_NUMERIC_NAMES = {*names.SCORES, *names.COUNT, *names.TARGET_PROB}
_LABEL_NAMES = {*names.TEXT, *names.DOCUMENT, *names.ID}

_NumberedLines: TypeAlias = list[tuple[int, str]]  # counted from 0
# How well a line serves as the header: whether there are numbers below a name that is known, whether the next line has
# as many fields, whether its delimiter is other than spaces, and how many fields it has.
_HeaderRank: TypeAlias = tuple[bool, bool, bool, int]


@dataclass(frozen=True)
class Layout:
    """The names of a text table's columns, their delimiter, and the number of lines before its first row."""

    columns: list[str]
    delimiter: str
    skip: int
    splitter: Callable[[str], list[str]] | None = None  # for lines that no delimiter splits rightly
    padded: frozenset[str] = frozenset()  # the columns whose names have spaces around them, as their cells then do

    @property
    def decimal(self) -> str:
        """The usual decimal mark beside this delimiter."""
        return "," if self.delimiter == ";" else "."


def has_header(column: str) -> bool:
    """Return whether a column was given its name, unlike `INDEX`, `UNLABELLED` and the index that pandas saves."""
    return not column.startswith(("(", "__index_level", "Unnamed: "))


def normalise_flags(*flags: str | None) -> set[str]:
    """Return the normalised column names in these flags' values, less `--weight-column`'s none, first and last."""
    return {names.normalise(name) for name in flags if name and name not in ("none", "first", "last")}


def split_fields(line: str, delimiter: str) -> list[str]:
    """Return the fields of a line, without the quotes around them."""
    if delimiter == SPACES:
        return line.split()
    if delimiter == QUOTED:
        return [bare or re.sub(r'["\\]"', '"', quoted) for quoted, bare in _R_FIELD.findall(line)]
    try:
        return next(csv.reader([line[: 4 << 20]], delimiter=delimiter), [])
    except csv.Error:  # A field is too long for a header.
        return [line]


def is_blank(line: str) -> bool:
    """Return whether a row has nothing but delimiters, as a spreadsheet writes its empty rows."""
    return not re.search(r'[^\s,;|"]', line)


def detect_layout(
    file: InputFile, *, needs_numbers: bool, row_names: bool = True, label_names: Collection[str] = ()
) -> Layout | None:
    """Return the layout of a text file, or None if it does not look like a table.

    The header may follow a title. It is known by a name that a flag gives, by the usual name of a column or, unless
    `needs_numbers`, by a number below it.

    Args:
        file: A text file.
        needs_numbers: Whether only the usual names of numbers, such as `count`, mark a header, and not `text` or `id`.
        row_names: Whether each row may start with a name that the header has no field for, as R writes them.
        label_names: More names, such as `ytrue`, that mark a header unless `needs_numbers`. Beside one of these,
            numbers in a header may name classes.
    """
    head = [(number, line) for number, line in enumerate(file.head()) if not is_blank(line)]
    if not head:
        return None
    # A quoted name in the first line may hold line breaks.
    open_quote = re.search(r'(^|[,;\t])"[^"]*$', head[0][1][:10_000])
    ends = (
        index for index in range(1, len(head[:10])) if sum(line.count('"') for _, line in head[: index + 1]) % 2 == 0
    )
    if open_quote and (end := next(ends, 0)):
        head[: end + 1] = [(head[end][0], "\n".join(line for _, line in head[: end + 1]))]
    options = file.read_options
    if layout := _detect_pandas_defaults(head, options.column) or _detect_headerless(head):
        return layout

    known_names = _NUMERIC_NAMES | normalise_flags(
        options.column, options.text_column, options.completion_column, options.weight_column
    )
    if not needs_numbers:
        known_names |= {*_LABEL_NAMES, *label_names}
    candidates = list(
        _rank_headers(head, known_names, label_names=label_names, needs_numbers=needs_numbers, row_names=row_names)
    )
    if not candidates:
        return None
    (has_numbers, *_), layout = max(candidates, key=lambda candidate: candidate[0])
    # A lone word such as "count" with no number below it may be only the first line of a text.
    if needs_numbers and not has_numbers and len(layout.columns) == 1 and file.suffix not in (".csv", ".tsv"):
        return None
    _refuse_rows_above_header(head, layout)
    columns = [name.strip().strip('"') or f"(column {number})" for number, name in enumerate(layout.columns, 1)]
    refuse_repeated_names(columns)
    padded = frozenset(
        name for name, written in zip(columns, layout.columns, strict=True) if written != written.strip(" ")
    )
    return replace(layout, columns=columns, padded=padded)


def _detect_pandas_defaults(head: _NumberedLines, score_column: str | None) -> Layout | None:
    """Return the layout if the header is 0, or 0 and 1, which pandas writes for columns without a name."""
    number, line = head[0]
    name = "0" if score_column == "0" else UNLABELLED
    if line in (",0", ";0", "\t0"):
        delimiter = line[0]
        cells = [row.rpartition(delimiter)[2] for _, row in head[1:]]
        holds_text = bool(cells) and not any(map(looks_numeric, cells))
        return Layout([INDEX, "text" if holds_text else name], delimiter, skip=number + 1)
    if line == ",0,1":
        return Layout([INDEX, "outcome", UNLABELLED], ",", skip=number + 1)
    if line == "0" and score_column == "0":
        return Layout([name], "\t", skip=number + 1)
    return None


def _detect_headerless(head: _NumberedLines) -> Layout | None:
    """Return the layout if every line is one number, or if every line is an outcome and a number."""
    lines = [line for _, line in head]
    if all(looks_numeric(line) and len(line.split()) == 1 for line in lines):
        if any(re.fullmatch(r"\s*[1-9]\d*,\d+\s*", line) for line in lines):
            raise CalibrantError("its lines could be one number with a decimal comma, or two columns; add a header")
        return Layout([UNLABELLED], "\t", skip=0)
    for delimiter in (*CHARACTER_DELIMITERS, SPACES):
        rows = [split_fields(line, delimiter) for line in lines]
        if any(len(row) != 2 for row in rows):
            continue
        skip = 0
        if rows[0] == ["0", "1"] and not all(looks_numeric(field) for row in rows for field in row):
            rows, skip = rows[1:], head[0][0] + 1  # This is pandas' header.
        sides = [side for side in (1, 0) if all(looks_numeric(row[side]) for row in rows)]
        if len(sides) == 2:  # Outcomes that are numbers are whole ones.
            sides = [side for side in sides if all(re.fullmatch(r"\s*\d+(\.0*)?\s*", row[1 - side]) for row in rows)]
        if sides:
            return Layout(["outcome", UNLABELLED] if sides[0] else [UNLABELLED, "outcome"], delimiter, skip)
    return None


def _rank_headers(
    head: _NumberedLines,
    known_names: Collection[str],
    *,
    label_names: Collection[str],
    needs_numbers: bool,
    row_names: bool,
) -> Iterator[tuple[_HeaderRank, Layout]]:
    """Yield (rank, layout) for each line and delimiter that could make the header. The highest rank is best.

    The search ends after 30 lines, or at the first line that has a number below one of the `known_names`.
    """
    for index, (number, line) in enumerate(head[:30]):
        below = [later for _, later in head[index + 1 :]]
        spaces = QUOTED if re.fullmatch('".*" ".*"', line[:1000].strip()) else SPACES
        is_settled = False
        for delimiter in (*CHARACTER_DELIMITERS, spaces):
            is_spaced = delimiter == spaces
            header = split_fields(line, delimiter)
            has_known_name = any(names.normalise(name) in known_names for name in header)
            if (needs_numbers and not has_known_name) or not _can_be_names(header, label_names):
                continue
            if row_names and not (is_spaced and "\t" in line) and _has_row_names(header, below, delimiter):
                header = ["", *header]
            if len(header) == 1 and (delimiter != "\t" or line[0] in ",;"):
                continue  # A single column counts once, under the tab.

            # Two rows are tried where there may be scores, as a first token may have none.
            rows = [split_fields(later, delimiter) for later in below[: 1 if needs_numbers else 2]]
            fits = bool(rows) and len(rows[0]) == len(header)
            has_numbers = fits and any(_has_number_below(header, row, known_names) for row in rows)
            is_table_of_labels = fits and len(header) > 1 and not needs_numbers
            is_above_numbers = is_table_of_labels and any(map(looks_numeric, rows[0]))
            if (
                has_numbers
                or is_above_numbers
                or (has_known_name and not is_spaced and (index == 0 or is_table_of_labels))
            ):
                yield (has_numbers, fits, not is_spaced, len(header)), Layout(header, delimiter, skip=number + 1)
            is_settled |= has_numbers or (is_above_numbers and not is_spaced)
        if is_settled:
            return


def _can_be_names(fields: list[str], label_names: Collection[str]) -> bool:
    """Return whether these fields could be a header.

    Any numbers among them must name classes: there must be two or more, beside one of the `label_names`.
    """
    n_numbers = sum(map(looks_numeric, fields))
    return n_numbers == 0 or (n_numbers > 1 and bool(names.find_columns(fields, label_names)))


def _has_row_names(header: list[str], below: list[str], delimiter: str) -> bool:
    """Return whether each row starts with a distinct name that the header has no field for, as R writes them."""
    rows = [split_fields(line, delimiter) for line in below]
    if not rows or any(len(row) != len(header) + 1 or not row[-1] for row in rows):
        return False
    row_start = {",": r'"\d+",', ";": r'"\d+";', QUOTED: '"'}.get(delimiter, r'"|\d+\s')
    return all(re.match(row_start, line) for line in below) and len({row[0] for row in rows}) == len(rows)


def _has_number_below(header: list[str], row: list[str], known_names: Collection[str]) -> bool:
    """Return whether a row fits the header, and has a number under one of the known names."""
    return len(row) == len(header) and any(
        names.normalise(name) in known_names and looks_numeric(cell.strip('" '))
        for name, cell in zip(header, row, strict=True)
    )


def _refuse_rows_above_header(head: _NumberedLines, layout: Layout) -> None:
    """Refuse a line above the header that has as many fields as the header and ends with a number."""
    for number, line in head:
        if number >= layout.skip - 1:
            return
        fields = split_fields(line, layout.delimiter)
        if len(fields) == len(layout.columns) and looks_numeric(fields[-1]):
            raise CalibrantError(f"line {number + 1} looks like a row, but the header is below it; move or remove it")
