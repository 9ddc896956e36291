"""Finding the layout of lists of counts that are no regular tables: with phrases or ranks, or from `uniq -c`."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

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
from calibrant._files.tabular.roles import DataUse

_COLUMNS = {"first": [UNLABELLED, "outcome"], "last": ["outcome", UNLABELLED]}  # by the side that has the counts
_RANKED = ["(rank)", "outcome", UNLABELLED]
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
    return _split_last_word(_split_first_word(line)[1])


def _is_count(word: str) -> bool:
    return looks_numeric(word) and not word.endswith(".")  # A full stop marks an ordinal, or the end of a sentence.


def _is_ranking(fields: list[str]) -> bool:
    """Return whether the fields count up in steps of 1."""
    start = int(fields[0]) if re.fullmatch("[0-9]{1,9}", fields[0]) else 0
    return len(fields) > 2 and fields == [str(start + step) for step in range(len(fields))]


def detect_count_list(file: InputFile, regular: Layout | None, use: DataUse, flag: str | None) -> Layout | None:
    """Return the layout of a table of outcomes, or None if each line is one outcome.

    `regular` is the layout that the file has as a regular table, if it has one. `flag` is as `--weight-column`.
    """
    lines = [line for line in file.head() if line.strip()]
    header_lines = len(file.head(0))  # the lines to skip if the first that is not blank is a header
    is_vector = len(lines) > 1 and lines[0].strip() == '"x"'  # R's header for a named vector
    for header, start in ((_COLUMNS["last"], ""), (_RANKED, r'"\d+" ')):
        if all(re.fullmatch(start + _QUOTED_OUTCOME_AND_COUNT, line) for line in lines[is_vector:]):
            return Layout(header, QUOTED, skip=header_lines if is_vector else 0)
    header = lines[0].split()
    if regular is None and len(header) == 2 and all(names.find_column(header, n) for n in (names.COUNT, names.TEXT)):
        regular = Layout(header, SPACES, skip=header_lines)
    if regular is not None and regular.skip:
        if regular.delimiter != SPACES or len(regular.columns) != 2:
            return regular
        usual = (*normalise_flags(flag), *names.COUNT, "unlabelled", *names.SCORES)
        is_first = names.find_column(regular.columns, usual) == regular.columns[0]
        return replace(regular, splitter=_split_first_word if is_first else _split_last_word)
    if _PYTHON_REPR.match(lines[0]):
        raise CalibrantError("it is a Counter or a dict as Python prints it; write it with json.dump, to a .json file")
    for delimiter in (*CHARACTER_DELIMITERS, SPACES):
        rows = [split_fields(line, delimiter) for line in lines]
        is_regular = len(set(map(len, rows))) == 1
        columns = [list(column) for column in zip(*rows, strict=True)] if is_regular else []
        has_counts = [all(map(_is_count, column)) for column in columns]
        if delimiter != SPACES and has_counts == [True, False, True] and _is_ranking(columns[0]):
            return Layout(_RANKED, delimiter, skip=0)
        if len(columns) > 2 and any(has_counts[1:-1] if delimiter == SPACES else has_counts) and not _is_uniq(lines):
            raise CalibrantError(
                f"its lines, such as {quote(lines[0])}, have three columns or more; add a header, or pass "
                "--format lines if each line is one outcome"
            )
    return _detect_without_header(file, lines, SPACES if regular is None else regular.delimiter, use, flag)


def _is_uniq(lines: list[str]) -> bool:
    """Return whether each line starts with a count that is aligned right, as `uniq -c` sets it."""
    return lines[0].startswith(" ") and all(re.match(r" *\d+( |$)", line) for line in lines)


def _detect_without_header(
    file: InputFile, lines: list[str], delimiter: str, use: DataUse, flag: str | None
) -> Layout | None:
    """Return the layout of lines that each start or end with a count. Refuse those that could be read in two ways."""
    splitters: dict[str, Callable[[str], list[str]]] = {"first": _split_first_word, "last": _split_last_word}
    if delimiter != SPACES:
        splitters = dict.fromkeys(splitters, lambda line: split_fields(line, delimiter))
    elif all(re.search(r"\S:\s+\S+\s*$", line) for line in lines):
        splitters["last"] = _split_at_colon
    is_uniq = _is_uniq(lines)

    def read_pairs(side: str, among: list[str] = lines) -> list[tuple[str, str]]:
        """Return the outcome and the count of each line that has a count on this side."""
        rows = (row[:: 1 if side == "last" else -1] for row in map(splitters[side], among) if len(row) == 2)
        return [(outcome, count) for outcome, count in rows if _is_count(count) and (outcome or is_uniq)]

    sides = [side for side in splitters if len(read_pairs(side)) == len(lines)]
    if not sides:
        for side in splitters:
            if _look_like_counts(read_pairs(side), len(lines)):
                odd = next(line for line in lines if not read_pairs(side, [line]))
                raise CalibrantError(
                    f"most of its lines look like counts, but {quote(odd)} does not; remove such lines, or pass "
                    "--format lines if each line is one outcome"
                )
        return None
    is_ranked = "first" in sides and _is_ranking([count for _, count in read_pairs("first")]) and not is_uniq
    if is_ranked and "last" in sides and flag != "first":
        sides = ["last"]
        if delimiter == SPACES and len(lines[0].split()) > 2:
            splitters["last"] = _split_without_rank
    elif flag in sides or is_uniq:
        sides = [flag if flag in sides else "first"]
    elif len(sides) == 2:  # Outcomes are whole numbers that do not repeat.
        outcomes = {side: [outcome for outcome, _ in read_pairs(side)] for side in sides}
        sides = [
            side for side in sides if len(set(outcomes[side])) == len(lines) and "." not in "".join(outcomes[side])
        ]
    if len(sides) != 1:
        raise CalibrantError(
            f"its lines, such as {quote(lines[0])}, have a number at each end; pass --weight-column first or "
            "--weight-column last for the count, or --format lines if it has none. Add a header to more columns"
        )
    (side,) = sides
    pairs = read_pairs(side)
    # After a delimiter, only row numbers and the few small numbers of a label or a rating are likely to be no counts.
    few_values = len({count for _, count in pairs}) <= len(pairs) / 2 and all(len(count) == 1 for _, count in pairs)
    is_table = delimiter != SPACES and not few_values and not (is_ranked and side == "first")
    is_settled = flag in (side, "none") or file.read_options.format == "table" or use is DataUse.MODEL
    if not (
        is_settled or is_uniq or is_table or (is_ranked and side == "last") or _look_like_counts(pairs, len(lines))
    ):
        raise CalibrantError(
            f"the number in lines such as {quote(lines[0])} could be a count; pass --weight-column {side} if it is, "
            "--format lines if it is part of the outcome, or --weight-column none to leave it out"
        )
    return Layout(_COLUMNS[side], delimiter, skip=0, splitter=splitters[side] if delimiter == SPACES else None)


def _look_like_counts(pairs: list[tuple[str, str]], n_lines: int) -> bool:
    """Return whether most lines are distinct outcomes that are in lower case, unlike "Route 66", or sorted by count.

    A few lines may be either by chance, and so must be both.
    """
    outcomes = [outcome for outcome, _ in pairs]
    counts = [float(digits) for _, count in pairs if re.fullmatch(r"\d+(\.\d*)?(e-?\d+)?", digits := count.strip())]
    if len(counts) < max(2, n_lines / 2) or len(set(outcomes)) < 0.9 * len(outcomes):
        return False
    is_falling = all(first >= second for first, second in pairwise(counts)) and counts[0] > counts[-1]
    is_lower = 2 * sum(outcome != outcome.lower() for outcome in outcomes) < len(outcomes)
    return (is_falling and is_lower) or ((is_falling or is_lower) and len(counts) >= 10)
