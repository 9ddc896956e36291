"""Finding a last row that only sums or averages the others, as spreadsheets and pivot tables add."""

import re

import numpy as np

from calibrant._base.arrays import Array
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.rows import RowReader

_ROUNDING = 2e-3  # of a labelled total, as a share of it
_SPREAD_OF_FILE_MEANS = 0.1
_TOTAL_LABEL = re.compile(
    r"\W*(grand |sub)?(totals?|sum|summe|gesamt|somme|mean|average|avg|all|overall)\W*", re.IGNORECASE
)


class TotalRowCheck:
    """A check on one column of numbers, frame by frame, for a last row that only sums or averages the others."""

    def __init__(self, table: TableFile, rows: RowReader) -> None:
        self._table = table
        self._rows = rows
        self._choice = table.file.read_options.total_row
        self._sum = 0.0
        self._first_value: float | None = None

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
        if not self._is_total(frame, name, value=values[-1], sum_above=sum_above):
            return frame, values
        if self._choice is None:
            why = "is the total or mean of the rows above it; pass --total-row drop, or --total-row keep if it is data"
            raise frame.refusal(name, len(values) - 1, why)
        self._rows.left_out["total rows"] += 1
        return frame.first_rows(len(frame) - 1), values[:-1]

    def _is_total(self, frame: Frame, name: str, *, value: float, sum_above: float) -> bool:
        """Return whether the last row looks like a total of those above.

        With a label such as "Total" it may be their sum or their mean. Otherwise it must be their sum, and either have
        a blank cell or, in a single column, follow more than five rows.

        In a later file of a source, a labelled row may cover the earlier files too. Those may be read elsewhere, so it
        is taken to if it exceeds this file's sum, or lies near this file's mean.
        """
        rows_above = frame.start + len(frame) - 1
        is_later_file = self._rows.file_number > 0
        if rows_above < 2 or not sum_above:
            return False

        def is_near(expected: float, tolerance: float) -> bool:
            return bool(abs(value - expected) <= tolerance * abs(expected))

        may_be_sum = is_near(sum_above, _ROUNDING) or (is_later_file and value / sum_above > 1)
        mean_tolerance = _SPREAD_OF_FILE_MEANS if is_later_file else _ROUNDING
        may_be_mean = is_near(sum_above / rows_above, mean_tolerance) and value != self._first_value
        if not may_be_sum and not may_be_mean:
            return False
        other_cells = [cell for key, cell in self._table.read_last_row(frame).items() if key != name]
        if any(isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) for cell in other_cells):
            return True
        if not other_cells:
            return rows_above > 5 and is_near(sum_above, 1e-9)
        has_blank_cell = any(cell is None or not str(cell).strip() for cell in other_cells)
        return has_blank_cell and is_near(sum_above, 1e-9)
