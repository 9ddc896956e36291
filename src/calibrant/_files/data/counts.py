"""Lists of counts that are not regular tables: with phrases, with ranks, or as `uniq -c` writes them."""

import re
from collections.abc import Callable
from dataclasses import replace

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.open.streams import File
from calibrant._files.tabular.layout import DELIMITERS, QUOTED, SPACES, UNLABELLED, Layout, split
from calibrant._files.tabular.numbers import looks_numeric

_FIRST, _LAST = [UNLABELLED, "outcome"], ["outcome", UNLABELLED]
_SIDES = "--weight-column first or --weight-column last"
_PRINTED = re.compile(r"""\s*(Counter\(|defaultdict\(.{1,40}?, )?(\{|\[[(\[])(['"].{0,200}?['"]|\d+)[:,] ?\d+[,)}\]]""")


def _count_first(line: str) -> list[str]:
    return [*line.strip().split(None, 1), ""][:2]  # uniq counts empty lines too


def _count_last(line: str) -> list[str]:
    return line.strip().rsplit(None, 1)


def _after_a_colon(line: str) -> list[str]:
    return [field.strip() for field in line.rsplit(":", 1)]


def _after_a_rank(line: str) -> list[str]:
    return _count_last(_count_first(line)[1])


def _fits(line: str, cut: Callable[[str], list[str]], at: int) -> bool:
    fields = cut(line)
    return len(fields) == 2 and looks_numeric(fields[at]) and not fields[at].endswith(".")


def _from_uniq(lines: list[str]) -> bool:
    """GNU's uniq sets each count right in 7 places."""
    return lines[0].startswith(" ") and all(re.match(r"(?=[ \d]{6}\d) *\d+( |$)", line) for line in lines)


def _have_colons(lines: list[str]) -> bool:
    return all(re.search(r"\S:\s+\S+\s*$", line) for line in lines)


def _are_ranks(fields: list[str]) -> bool:
    return len(fields) > 1 and any(fields == [str(at + start) for at in range(len(fields))] for start in (0, 1))


def sided(file: File, layout: Layout, *, uniq: bool) -> Layout:
    """Two columns of numbers without a header, with the counts on the side that is asked for or is likelier."""
    lines = [line for line in file.head() if line.strip()]
    if layout.skip or len(layout.columns) != 2:
        return layout
    if not all(looks_numeric(field) for line in lines for field in split(line, layout.delimiter)):
        return layout
    if file.read_options.weight_column in ("first", "last"):
        return replace(layout, columns=_FIRST if file.read_options.weight_column == "first" else _LAST)
    first = uniq and _from_uniq(lines)
    note = (
        f"In {file.name} either column could hold the counts (uniq -c puts them first), and the "
        f"{'first' if first else 'last'} was taken; settle it with {_SIDES}."
    )
    return replace(layout, columns=_FIRST if first else _LAST, notes=(*layout.notes, note))


def listed(file: File, regular: Layout | None) -> Layout | None:
    """The layout of a list of counts, given the one that it has as a regular table. None if it is no such list."""
    head = [(number, line) for number, line in enumerate(file.head()) if line.strip()]
    skip = head[0][0] + 1 if head[1:] and head[0][1].strip() == '"x"' else 0  # R's header for a named vector
    for columns in (_LAST, ["(rank)", *_LAST]):
        quoted = r'"\d+" ' * (len(columns) - 2) + r'"(\\"|[^"])*+" [\d.e+-]+\s*'
        if all(re.fullmatch(quoted, line) for _, line in head[bool(skip) :]):
            return Layout(columns, QUOTED, skip)
    if regular is not None and (regular.delimiter != SPACES or len(regular.columns) != 2):
        return sided(file, regular, uniq=True)
    if _PRINTED.match(head[0][1]):
        raise CalibrantError("it is a Counter or a dict as Python prints it; write it with json.dump, to a .json file")
    lines = [line for _, line in head]
    header = lines[0].split()
    if regular is None and len(header) == 2 and names.first(header, names.COUNT) and names.first(header, names.TEXT):
        regular = Layout(header, SPACES, head[0][0] + 1)
    if regular is None:
        return _irregular(file, lines)
    regular = sided(file, regular, uniq=True)
    if not regular.skip and _have_colons(lines):
        return replace(regular, cut=_after_a_colon)
    counts = names.first(regular.columns, (*names.COUNT, "unlabelled", *names.SCORES), file.read_options.column)
    return replace(regular, cut=_count_first if counts == regular.columns[0] else _count_last)


def _irregular(file: File, lines: list[str]) -> Layout | None:
    for delimiter in DELIMITERS[:-1]:
        rows = [split(line, delimiter) for line in lines]
        if all(len(row) == 3 and looks_numeric(row[2]) for row in rows) and _are_ranks([row[0] for row in rows]):
            return Layout(["(rank)", *_LAST], delimiter, 0)
    if all(len(line.split()) == 1 for line in lines):
        return None
    first = all(_fits(line, _count_first, 0) for line in file.lines() if line.strip())
    last = all(_fits(line, _count_last, 1) for line in file.lines() if line.strip())
    side = file.read_options.weight_column
    if first and (side == "first" or (side != "last" and (not last or _from_uniq(lines)))):
        return Layout(_FIRST, SPACES, 0, _count_first)
    if not last:
        return None
    if side != "last":
        if first and _are_ranks([line.split()[0] for line in lines]):
            note = f"The first number on each line of {file.name} was read as a rank (else pass {_SIDES})."
            return Layout(_LAST, SPACES, 0, _after_a_rank, (note,))
        if first or all(looks_numeric(line.split()[-2]) for line in lines):
            raise CalibrantError(
                f"its lines, such as {quote(lines[0])}, have three columns or more, and several could be the count; "
                f"add a header or, if the rest of a line is the outcome, pass {_SIDES} (or else --format lines)"
            )
    return Layout(_LAST, SPACES, 0, _after_a_colon if _have_colons(lines) else _count_last)


def nearly_listed(file: File) -> tuple[str, ...]:
    """A note on lines of text of which most look like counts."""
    lines = [line for line in file.head() if line.strip()]
    for cut, at in ((_count_last, 1), (_count_first, 0)):
        if sum(len(line.split()) > 1 and _fits(line, cut, at) for line in lines) > len(lines) / 2:
            odd = next((line for line in file.lines() if line.strip() and not _fits(line, cut, at)), lines[0])
            return (
                f"Most lines of {file.name} look like counts, but {quote(odd)} does not, so each was read as one "
                "text. If they are counts, remove such lines; if not, pass --format lines.",
            )
    return ()
