"""Finding a last row that only sums or averages the others, as spreadsheets and pivot tables add."""

import re
from collections import Counter

import numpy as np

from calibrant._base.arrays import Array
from calibrant._files.tabular.frames import Frame, TableFile

_TOTAL_LABEL = re.compile(
    r"\W*(grand |sub)?(totals?|sum|summe|gesamt|somme|mean|average|avg|all|overall)\W*", re.IGNORECASE
)


class TotalRowCheck:
    """A check on one column of numbers, frame by frame, for a last row that only sums or averages the others."""

    def __init__(self, table: TableFile, left_out: Counter[str]) -> None:
        self._table = table
        self._choice = table.file.read_options.total_row
        self._sum = 0.0
        self._first_value: float | None = None
        self._left_out = left_out

    def drop_total_row(self, frame: Frame, name: str, values: Array) -> tuple[Frame, Array]:
        """Return the frame and `values`, which are its column `name`, without a total row under `--total-row drop`.

        Such a row stays under `--total-row keep`, and is refused if neither is given.
        """
        if self._first_value is None:
            self._first_value = values[0]
        with np.errstate(all="ignore"):
            sum_above = self._sum + values[:-1].sum()
            self._sum = sum_above + values[-1]
        if not frame.last or self._choice == "keep" or not np.isfinite(self._sum):
            return frame, values
        if not _ends_with_total(self._table, frame, name, values=values, sum_above=sum_above, first=self._first_value):
            return frame, values
        if self._choice is None:
            why = "is the total or mean of the rows above it; pass --total-row drop, or --total-row keep if it is data"
            raise frame.refusal(name, len(values) - 1, why)
        self._left_out["total rows"] += 1
        return frame.first_rows(len(frame) - 1), values[:-1]


def _ends_with_total(
    table: TableFile, frame: Frame, name: str, *, values: Array, sum_above: float, first: float
) -> bool:
    """Return whether the last row looks like a total of those above, of which `first` is the table's first value.

    With a label such as "Total" it may be their sum or their mean. Otherwise it must be their sum, and either have a
    blank cell or, in a single column, follow more than five rows.
    """
    rows_above = frame.start + len(values) - 1
    if rows_above < 2 or not sum_above:
        return False

    def is_near(expected: float, tolerance: float) -> bool:
        return bool(abs(values[-1] - expected) <= tolerance * abs(expected))

    # A row with a label may well be rounded.
    if not is_near(sum_above, 2e-3) and not (is_near(sum_above / rows_above, 2e-3) and first != values[-1]):
        return False
    other_cells = [cell for key, cell in table.read_last_row(frame).items() if key != name]
    if any(isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) for cell in other_cells):
        return True
    if not other_cells:
        return rows_above > 5 and is_near(sum_above, 1e-9)
    has_blank_cell = any(cell is None or not str(cell).strip() for cell in other_cells)
    return has_blank_cell and is_near(sum_above, 1e-9)
