"""Sections, and the blocks that they are made of. Each view lays these out in its own way, and chooses nothing.

Their text is already free of control characters. A view escapes it for its own markup.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

from calibrant._core.results import Result
from calibrant._report.formatting import MISSING

Row: TypeAlias = tuple[str, ...]
LabelledText: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class TextTable:
    """A titled table whose cells are already formatted."""

    title: str
    header: Row
    rows: Sequence[Row]
    label_columns: int = 1  # how many of the first columns hold words; the others hold figures
    total_rows: int = 0  # how many of the last rows sum up the others
    flagged: Sequence[bool] = ()  # for each of the first rows, whether it shows a fault and is to stand out
    narrower: TextTable | None = None  # the same with fewer intervals, for a terminal that this one does not fit

    def is_flagged(self, index: int) -> bool:
        return index < len(self.flagged) and self.flagged[index]

    def is_total(self, index: int) -> bool:
        return index >= len(self.rows) - self.total_rows

    @property
    def widths(self) -> list[int]:
        """The number of characters in each column's longest cell."""
        return [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]

    @property
    def least_width(self) -> int:
        """The characters that a row takes if each cell may break between its words, with one between cells."""
        columns = zip(self.header, *self.rows, strict=True)
        return sum(
            1 + max(len(word) for cell in column for word in cell.replace("± ", "±_").split(" ")) for column in columns
        )

    def truncate(self, max_rows: int) -> Self:
        """Return the table with at most `max_rows` rows besides its totals.

        A longer one keeps its first rows and its last two, with a row such as "12 more" between them.
        """
        count = len(self.rows) - self.total_rows
        if count <= max_rows:
            return self
        gap_start, gap_end = max_rows - 3, count - 2  # 3 leaves room for the gap's row and the last two
        gap = (f"{gap_end - gap_start} more", *[""] * (len(self.header) - 1))
        return replace(
            self,
            rows=[*self.rows[:gap_start], gap, *self.rows[gap_end:]],
            flagged=[*self.flagged[:gap_start], False, *self.flagged[gap_end:]] if self.flagged else (),
        )

    def drop_empty_columns(self) -> Self:
        """Return the table without the columns of figures that have nothing to show."""
        columns = [
            index
            for index in range(len(self.header))
            if index < self.label_columns or any(row[index] not in ("", MISSING) for row in self.rows)
        ]
        header, *rows = (tuple(row[index] for index in columns) for row in (self.header, *self.rows))
        return replace(self, header=header, rows=rows)


class Sentences(NamedTuple):
    """Sentences, each beside a short label that may be empty."""

    rows: Sequence[LabelledText]
    title: str = ""


class Note(NamedTuple):
    """A paragraph that explains the blocks around it, or a command that is to be copied."""

    text: str
    is_command: bool = False


class Plot(NamedTuple):
    """A plot, for the views that can draw one."""

    caption: str
    result: Result
    arguments: Mapping[str, Any]  # for `calibrant.plot`


class Quotation(NamedTuple):
    """A passage of the data, for the views that can shade text."""

    caption: str
    # Each span has its text, its shade from -1 (blue) to 1 (red), whether it is underlined, and its tooltip.
    spans: Sequence[tuple[str, float, bool, str]]
    details: Sequence[LabelledText] = ()
    prompt: str = ""  # that the passage is a reply to


class Screen(NamedTuple):
    """What every view opens with."""

    answer: str
    tables: Sequence[TextTable]
    notes: Sequence[str]
    more_notes: int  # how many others there are
    next_step: Note | None
    sample: str  # how much data there is, and the level of the intervals
    plot: Plot | None


@dataclass(frozen=True)
class Section:
    """One titled part of a view. A view leaves out the kinds of block that it cannot show."""

    key: str  # which topic it is, for a view to style; empty for a section inside another
    title: str
    blocks: Sequence[Block]
    folded: bool = False  # for a section inside another: whether it is folded away. Every topic but the gate is.
    # For a section of quotations, the tables that take their place in a view that cannot shade text.
    fallback_tables: Sequence[TextTable] | None = None


Block: TypeAlias = TextTable | Sentences | Note | Plot | Quotation | Section
