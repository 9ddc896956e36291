"""Finding the layout of lists of counts that are not regular tables: with phrases, with ranks, or from `uniq -c`."""

import re
from collections.abc import Callable
from dataclasses import replace

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.open.streams import InputFile
from calibrant._files.tabular.layout import (
    CHARACTER_DELIMITERS,
    QUOTED,
    SPACES,
    UNLABELLED,
    Layout,
    normalise_flags,
    split_fields,
)
from calibrant._files.tabular.numbers import looks_numeric

_COUNT_FIRST = [UNLABELLED, "outcome"]
_COUNT_LAST = ["outcome", UNLABELLED]
_RANKED = ["(rank)", "outcome", UNLABELLED]
_SIDE_FLAGS = "--weight-column first or --weight-column last"
_PYTHON_REPR = re.compile(
    r"""\s*(Counter\(|defaultdict\(.{1,40}?, )?(\{|\[[(\[])(['"].{0,200}?['"]|\d+)[:,] ?\d+[,)}\]]"""
)
_QUOTED_OUTCOME_AND_COUNT = r'"(\\"|[^"])*+" [\d.e+-]+\s*'


def _split_first_word(line: str) -> list[str]:
    return [*line.strip().split(None, 1), ""][:2]  # uniq counts empty lines too.


def _split_last_word(line: str) -> list[str]:
    return line.strip().rsplit(None, 1)


def _split_at_colon(line: str) -> list[str]:
    return [field.strip() for field in line.rsplit(":", 1)]


def _split_without_rank(line: str) -> list[str]:
    """Split "rank outcome count" into the outcome and the count."""
    _, rest = _split_first_word(line)
    return _split_last_word(rest)


def _is_count(word: str) -> bool:
    return looks_numeric(word) and not word.endswith(".")  # A full stop marks an ordinal, or the end of a sentence.


def _starts_with_count(line: str) -> bool:
    return _is_count(_split_first_word(line)[0])


def _ends_with_count(line: str) -> bool:
    fields = _split_last_word(line)
    return len(fields) == 2 and _is_count(fields[1])


def _is_uniq_output(lines: list[str]) -> bool:
    """Return whether each line starts with a count that is aligned right in 7 places, as GNU's uniq sets it."""
    return lines[0].startswith(" ") and all(re.match(r"(?=[ \d]{6}\d) *\d+( |$)", line) for line in lines)


def _has_colons(lines: list[str]) -> bool:
    """Return whether every line is like "outcome: count"."""
    return all(re.search(r"\S:\s+\S+\s*$", line) for line in lines)


def _is_ranking(fields: list[str]) -> bool:
    """Return whether the fields count up from 0 or from 1."""
    return len(fields) > 1 and any(fields == [str(start + step) for step in range(len(fields))] for start in (0, 1))


def _read_first_lines(file: InputFile) -> list[str]:
    return [line for line in file.head() if line.strip()]


def choose_count_side(file: InputFile, layout: Layout, *, may_be_uniq: bool) -> Layout:
    """Return the layout of two columns of numbers without a header, with the counts on the requested or likelier side.

    The likelier side is the last, unless `may_be_uniq` and the lines are aligned as `uniq -c` writes them. Any other
    layout is returned as it is.
    """
    if layout.skip or len(layout.columns) != 2:
        return layout
    lines = _read_first_lines(file)
    if not all(looks_numeric(field) for line in lines for field in split_fields(line, layout.delimiter)):
        return layout
    side = file.read_options.weight_column
    notes = layout.notes
    if side not in ("first", "last"):
        side = "first" if may_be_uniq and _is_uniq_output(lines) else "last"
        notes += (
            f"In {file.name} either column could hold the counts (uniq -c puts them first), and the {side} was taken; "
            f"settle it with {_SIDE_FLAGS}.",
        )
    return replace(layout, columns=_COUNT_FIRST if side == "first" else _COUNT_LAST, notes=notes)


def detect_count_list(file: InputFile, regular: Layout | None) -> Layout | None:
    """Return the layout of a list of counts, or None if it is no such list.

    `regular` is the layout that the file has as a regular table, if it has one.
    """
    lines = _read_first_lines(file)
    header_lines = len(file.head(0))  # the lines to skip if the first that is not blank is a header
    if layout := _detect_r_output(lines, header_lines):
        return layout
    if regular is not None and (regular.delimiter != SPACES or len(regular.columns) != 2):
        return choose_count_side(file, regular, may_be_uniq=True)
    if _PYTHON_REPR.match(lines[0]):
        raise CalibrantError("it is a Counter or a dict as Python prints it; write it with json.dump, to a .json file")
    if regular is None:
        header = lines[0].split()
        if len(header) != 2 or not names.find_column(header, names.COUNT) or not names.find_column(header, names.TEXT):
            return _detect_irregular(file, lines)
        regular = Layout(header, SPACES, skip=header_lines)
    regular = choose_count_side(file, regular, may_be_uniq=True)
    return replace(regular, splitter=_choose_splitter(file, regular, lines))


def _detect_r_output(lines: list[str], header_lines: int) -> Layout | None:
    """Return the layout of a named vector or a table from R's write.table, whose columns have no names."""
    skip = 0
    if len(lines) > 1 and lines[0].strip() == '"x"':  # R's header for a named vector
        skip = header_lines
        lines = lines[1:]
    if all(re.fullmatch(_QUOTED_OUTCOME_AND_COUNT, line) for line in lines):
        return Layout(_COUNT_LAST, QUOTED, skip)
    if all(re.fullmatch(r'"\d+" ' + _QUOTED_OUTCOME_AND_COUNT, line) for line in lines):
        return Layout(_RANKED, QUOTED, skip)
    return None


def _choose_splitter(file: InputFile, layout: Layout, lines: list[str]) -> Callable[[str], list[str]]:
    """Return how to split two columns with spaces between them, so that an outcome may hold spaces too."""
    if not layout.skip and _has_colons(lines):
        return _split_at_colon
    flagged = normalise_flags(file.read_options.weight_column) if layout.skip else set()
    count_column = names.find_column(layout.columns, (*flagged, *names.COUNT, "unlabelled", *names.SCORES))
    return _split_first_word if count_column == layout.columns[0] else _split_last_word


def _detect_irregular(file: InputFile, lines: list[str]) -> Layout | None:
    """Return the layout of a list without a header that has ranks, or has outcomes of several words."""
    for delimiter in CHARACTER_DELIMITERS:
        rows = [split_fields(line, delimiter) for line in lines]
        if all(len(row) == 3 and looks_numeric(row[2]) for row in rows) and _is_ranking([row[0] for row in rows]):
            return Layout(_RANKED, delimiter, skip=0)
    if all(len(line.split()) == 1 for line in lines):
        return None

    could_be_first = all(_starts_with_count(line) for line in file.lines() if line.strip())
    could_be_last = all(_ends_with_count(line) for line in file.lines() if line.strip())
    side = file.read_options.weight_column
    if could_be_first and side != "last" and (side == "first" or not could_be_last or _is_uniq_output(lines)):
        return Layout(_COUNT_FIRST, SPACES, skip=0, splitter=_split_first_word)
    if not could_be_last:
        return None
    if side != "last":
        if could_be_first and _is_ranking([line.split()[0] for line in lines]):
            note = f"The first number on each line of {file.name} was read as a rank (else pass {_SIDE_FLAGS})."
            return Layout(_COUNT_LAST, SPACES, skip=0, splitter=_split_without_rank, notes=(note,))
        if could_be_first or all(looks_numeric(line.split()[-2]) for line in lines):
            raise CalibrantError(
                f"its lines, such as {quote(lines[0])}, have three columns or more, and several could be the count; "
                f"add a header or, if the rest of a line is the outcome, pass {_SIDE_FLAGS} (or else --format lines)"
            )
    return Layout(_COUNT_LAST, SPACES, skip=0, splitter=_split_at_colon if _has_colons(lines) else _split_last_word)


def note_possible_counts(file: InputFile) -> tuple[str, ...]:
    """Return a note if most lines of a file that is read as plain texts look like counts."""
    lines = _read_first_lines(file)
    for has_count in (_ends_with_count, _starts_with_count):
        if sum(len(line.split()) > 1 and has_count(line) for line in lines) > len(lines) / 2:
            exception = next((line for line in file.lines() if line.strip() and not has_count(line)), lines[0])
            return (
                f"Most lines of {file.name} look like counts, but {quote(exception)} does not, so each was read as one "
                "text. If they are counts, remove such lines; if not, pass --format lines.",
            )
    return ()
