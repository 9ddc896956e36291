"""A table of text, which the terminal, the page, Markdown and LaTeX each lay out in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

FLAGS = ("too common", "too rare", "worse")  # in a last column that has no header


@dataclass(frozen=True)
class TextTable:
    """A titled table. The first `labels` columns hold words, and the others hold figures."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    labels: int = 1
    totals: int = 0  # the last rows, which sum up the others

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
