"""Sections, and the blocks that they are made of. Each view lays these out in its own way, and chooses nothing.

Their text is already free of control characters. A view escapes it for its own markup.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

from calibrant._core.results import Result

FLAGS = ("too common", "too rare", "worse")  # in a last column that has no header


@dataclass(frozen=True)
class TextTable:
    """A titled table. The first `labels` columns hold words, and the others hold figures."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    labels: int = 1
    totals: int = 0  # the last rows, which sum up the others
    narrower: TextTable | None = None  # the same with fewer intervals, for a terminal that this one does not fit

    def is_flagged(self, row: tuple[str, ...]) -> bool:
        return not self.header[-1] and row[-1] in FLAGS

    @property
    def widths(self) -> list[int]:
        """The characters in each column's longest cell."""
        return [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]

    def without_empty_columns(self) -> Self:
        """The table without the columns that have nothing to show."""
        kept = [
            i for i in range(len(self.header)) if i < self.labels or any(row[i] not in ("", "n/a") for row in self.rows)
        ]
        return replace(
            self, header=tuple(self.header[i] for i in kept), rows=[tuple(row[i] for i in kept) for row in self.rows]
        )


class Sentences(NamedTuple):
    """Sentences, each beside a short label that may be empty."""

    rows: Sequence[tuple[str, str]]
    title: str = ""


class Note(NamedTuple):
    """A paragraph that explains the blocks around it, or a command that is to be copied."""

    text: str
    is_command: bool = False


class Plot(NamedTuple):
    """A plot, for the views that can draw one."""

    caption: str
    result: Result
    arguments: Mapping[str, Any]  # of `calibrant.plot`


class Quotation(NamedTuple):
    """A stretch of the data, for the views that can shade text."""

    caption: str
    # For each piece of text: its shade from -1 (blue) to 1 (red), whether it is underlined, and what hovering shows.
    spans: Sequence[tuple[str, float, bool, str]]
    details: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Section:
    """One titled part of a view. A view leaves out the kinds of block that it cannot show."""

    key: str  # which topic it is, for a view to style; empty for a section inside another
    title: str
    blocks: Sequence[Block]
    folded: bool = False  # whether it is detail, which a view may fold away
    # For a section of quotations: the tables that take their place in a view that cannot shade text.
    plain: Sequence[TextTable] | None = None


Block: TypeAlias = TextTable | Sentences | Note | Plot | Quotation | Section
