"""Finding where a delimited table starts, and what separates its columns."""

import csv
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.open.streams import File
from calibrant._files.tabular.numbers import looks_numeric

SPACES = " "
QUOTED = '" "'  # spaces between quoted fields, as R's write.table sets them
UNLABELLED, INDEX = "(unlabelled)", "(column 1)"
_WHOLE = re.compile(r"-?\d+(\.0)?")
_R_FIELD = re.compile(r'"((?:\\"(?!\s|$)|\\"(?=")|""|[^"])*+)"|(\S+)')
DELIMITERS = ("\t", ";", ",", "|", SPACES)
_VALUES = {*names.SCORES, *names.COUNT, *names.TARGET_PROB}
_LABELS = {*names.TEXT, *names.DOCUMENT, *names.ID}


@dataclass(frozen=True)
class Layout:
    """The columns' names, their delimiter, and the number of lines before the first row."""

    columns: list[str]
    delimiter: str
    skip: int
    cut: Callable[[str], list[str]] | None = None  # for lines that no delimiter splits rightly
    notes: tuple[str, ...] = ()

    @property
    def decimal(self) -> str:
        """The usual decimal mark beside this delimiter."""
        return "," if self.delimiter == ";" else "."


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        return line.split()
    if delimiter == QUOTED:
        return [bare or re.sub(r'["\\]"', '"', quoted) for quoted, bare in _R_FIELD.findall(line)]
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=False), [])


def is_blank(line: str) -> bool:
    """Whether a row has nothing but delimiters, as a spreadsheet writes its empty rows."""
    return not re.search(r'[^\s,;|"]', line)


def _has_row_names(header: list[str], below: list[str], delimiter: str) -> bool:
    """Whether each row starts with a name that the header has no field for, as R writes them."""
    start = {",": r'"\d+",', ";": r'"\d+";', QUOTED: '"'}.get(delimiter, r'"|\d+\s')
    rows = [split(line, delimiter) for line in below]
    if not rows or any(len(row) != len(header) + 1 or not row[-1] for row in rows):
        return False
    return all(re.match(start, line) for line in below) and len({row[0] for row in rows}) == len(rows)


def _is_header(fields: list[str], also: Collection[str]) -> bool:
    """Numbers are no names, but for those of classes beside the true label."""
    numbers = [field.strip() for field in fields if looks_numeric(field)]
    return not numbers or (len(numbers) > 1 and all(map(_WHOLE.fullmatch, numbers)) and bool(names.find(fields, also)))


def _from_pandas(file: File, head: list[tuple[int, str]]) -> Layout | None:
    """Columns without a name get the headers 0 and 1."""
    number, line = head[0] if head else (0, "")
    name = "0" if file.read_options.column == "0" else UNLABELLED
    if line in (",0", ";0", "\t0"):
        worded = head[1:] and not any(looks_numeric(later.rpartition(line[0])[2]) for _, later in head[1:])
        return Layout([INDEX, "text" if worded else name], line[0], number + 1)
    if line == ",0,1":
        return Layout([INDEX, "outcome", UNLABELLED], ",", number + 1)
    return Layout([name], "\t", number + 1) if line == name == "0" else None


def detect(file: File, *, needs_values: bool, row_names: bool = True, also: Collection[str] = ()) -> Layout | None:
    """The layout, or None if the file does not look like a table. A header may follow a title.

    A header has the usual name of a column, or one of `also`. If it `needs_values`, that of a column of numbers.
    """
    head = [(number, line) for number, line in enumerate(file.head()) if not is_blank(line)]
    if series := _from_pandas(file, head):
        return series
    flags = (file.read_options.column, file.read_options.text_column, file.read_options.weight_column)
    flagged = {names.plain(name) for name in flags if name and name not in ("none", "first", "last")}
    known = _VALUES | flagged | (set() if needs_values else _LABELS | set(also))
    options: list[tuple[tuple[bool, bool, int], Layout]] = []
    for at, (number, line) in enumerate(head[:30]):
        for delimiter in (*DELIMITERS[:-1], QUOTED if re.fullmatch('".*" ".*"', line[:1000].strip()) else SPACES):
            fields, spaced = split(line, delimiter), delimiter in (SPACES, QUOTED)
            if not any(names.plain(field) in known for field in fields) or not _is_header(fields, also):
                continue
            later = [later for _, later in head[at + 1 :]]
            if row_names and not (spaced and "\t" in line) and _has_row_names(fields, later, delimiter):
                fields = ["", *fields]
            if len(fields) == 1 and (delimiter != "\t" or line[0] in ",;"):
                continue
            hits = [i for i, field in enumerate(fields) if names.plain(field) in known]
            rows = [row for row in (split(text, delimiter) for text in later[:2]) if len(row) == len(fields)]
            fits = bool(later) and len(split(later[0], delimiter)) == len(fields)
            probed = rows if not needs_values else rows[:1]  # a first token may have no score
            numeric = fits and any(looks_numeric(row[i].strip('" ')) for i in hits for row in probed)
            if numeric or (not spaced and not at) or (fits and len(fields) > 1 and not spaced and not needs_values):
                options.append(((numeric, fits, len(fields)), Layout(fields, delimiter, number + 1)))
        if any(rank[0] for rank, _ in options):
            break
    headerless = _headerless(head)
    if headerless or not options:
        return headerless
    rank, layout = max(options, key=lambda option: option[0])
    if needs_values and not rank[0] and len(layout.columns) == 1 and file.suffix not in (".csv", ".tsv"):
        return None
    for number, line in head:
        above = split(line, layout.delimiter)
        if number < layout.skip - 1 and len(above) == len(layout.columns) and looks_numeric(above[-1]):
            raise CalibrantError(f"line {number + 1} looks like a row, but the header is below it; move or remove it")
    columns = [name.strip().strip('"') or f"(column {i + 1})" for i, name in enumerate(layout.columns)]
    for name in columns:
        if columns.count(name) > 1:
            raise CalibrantError(f"two columns are named {quote(name)}; rename one")
    return Layout(columns, layout.delimiter, layout.skip)


def _headerless(head: list[tuple[int, str]]) -> Layout | None:
    """Lines that are all one number, or all an outcome and a number."""
    if not head:
        return None
    if all(looks_numeric(line) and len(line.split()) == 1 for _, line in head):
        if any(re.fullmatch(r"\s*[1-9]\d*,\d+\s*", line) for _, line in head):
            raise CalibrantError("its lines could be one number with a decimal comma, or two columns; add a header")
        return Layout([UNLABELLED], "\t", 0)
    for delimiter in DELIMITERS:
        rows = [split(line, delimiter) for _, line in head]
        if all(len(row) == 2 for row in rows):
            for value, columns in ((1, ["outcome", UNLABELLED]), (0, [UNLABELLED, "outcome"])):
                if all(looks_numeric(row[value]) for row in rows):
                    doubt = "The first line, 0 and 1, was read as a row. If it is pandas' header, name the columns."
                    return Layout(columns, delimiter, 0, notes=(doubt,) if rows[0] == ["0", "1"] else ())
    return None
