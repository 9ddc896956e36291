"""What the chooser knows of a source's content: its first rows and, where those do not settle a question, the rest."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, splitmix64
from calibrant._base.errors import CalibrantError
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import BadCellError, NumberParser, is_list, looks_numeric
from calibrant._files.tabular.roles import to_logprob

_SAMPLED_ROWS = 1000
_SAMPLED_LISTS = 200
_REMEMBERED_LABELS = 1 << 17


def normalise_label(label: object) -> str:
    """Return a label in lower case, and a whole number without decimals, so that `1.0` and `1.000e+00` match `1`."""
    text = "" if label is None else str(label).strip().casefold()
    if re.fullmatch(r"-?\d[.,]\d*e\+0?\d", text):
        text = repr(float(text.replace(",", ".")))
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", text)


class SourceSample:
    """The first rows of a source, however it is cut into files. A file with mostly other columns is no part of it."""

    def __init__(
        self, first: TableFile, later_files: Sequence[str], reopen: Callable[[InputFile], TableFile | None]
    ) -> None:
        """Take the first file's table, of which only the head is used, and the function that opens any of the files."""
        self.options = first.file.read_options
        self.columns = list(first.head.columns)
        self.first = first
        self.has_several_files = bool(later_files)
        self._later_files = later_files
        self._reopen = reopen
        frames = [first.head]
        later_frames = self._read_later_files()
        while frames[-1].last and sum(map(len, frames)) <= _SAMPLED_ROWS and (frame := next(later_frames, None)):
            frames.append(frame)
        excess = max(sum(map(len, frames)) - _SAMPLED_ROWS, 0)
        self.is_whole = frames[-1].last and not excess
        self._hold([*frames[:-1], frames[-1].first_rows(len(frames[-1]) - excess)])

    def _hold(self, frames: list[Frame]) -> None:
        self.frames = list(filter(len, frames))
        self.numbers = cache(self._read_numbers)
        self.labels = cache(self._read_labels)

    def __len__(self) -> int:
        return sum(map(len, self.frames))

    def spread(self, columns: Collection[str]) -> "SourceSample":
        """Return a sample of some columns from all over the source, as the first rows of a sorted one can mislead.

        Its other columns may be absent or null.
        """
        if self.is_whole:
            return self
        kept: list[tuple[Frame, Array]] = []
        n_rows = 0
        for frame in self.scan(columns):
            kept.append((frame, splitmix64(n_rows + np.arange(len(frame)))))
            n_rows += len(frame)
            limit = np.sort(np.concatenate([keys for _, keys in kept]))[: 2 * _SAMPLED_ROWS][-1]
            kept = [(rows.where(keys <= limit), keys[keys <= limit]) for rows, keys in kept if keys.min() <= limit]
        sample = copy(self)
        sample._hold([rows for rows, _ in kept])  # noqa: SLF001 (it is of this class)
        return sample

    def without(self, hidden: Collection[str | None], **options: Any) -> "SourceSample":
        """Return a view in which some columns cannot be chosen, and these options are set."""
        sample = copy(self)
        sample.columns = [name for name in self.columns if name not in hidden]
        sample.options = replace(self.options, **options)
        return sample

    def _read_later_files(self, needed: Collection[str] | None = None) -> Iterator[Frame]:
        for path in filter(os.path.isfile, self._later_files):
            # A fault in one of these files is reported when its turn comes to be read.
            with suppress(CalibrantError), open_input(path, self.options) as file:
                table = self._reopen(file)
                if table and 2 * len(table.head.columns.keys() & self.columns) > len(self.columns):
                    for frame in table.frames(needed):
                        missing = {name: pa.nulls(len(frame)) for name in self.columns if name not in frame.columns}
                        yield replace(frame, columns=frame.columns | missing)

    def scan(self, needed: Collection[str]) -> Iterator[Frame]:
        """Yield all the rows of the source, which reads these columns again unless the sample is the whole of it."""
        if self.is_whole:
            yield from self.frames
            return
        first = self._reopen(self.first.file)
        assert first is not None
        yield from first.frames(needed)
        yield from self._read_later_files(needed)

    def is_list(self, name: str) -> bool:
        return is_list(self.frames[0].columns[name])

    def scalar_columns(self, excluded: Iterable[str | None] = ()) -> list[str]:
        """Return the columns that hold one value in each row, other than the `excluded`."""
        taken = set(excluded)
        return [name for name in self.columns if name not in taken and not self.frames[0].columns[name].type.num_fields]

    def lists(self, name: str) -> list[list[object]]:
        """Return the first cells of a column of lists."""
        cells = [cell for frame in self.frames for cell in frame.columns[name][:_SAMPLED_LISTS].to_pylist()]
        return [cell if isinstance(cell, list) else [] for cell in cells[:_SAMPLED_LISTS]]

    def _read_labels(self, name: str) -> Array:
        """Return a column's cells as normalised labels."""
        return np.array([normalise_label(cell) for frame in self.frames for cell in frame.cells(name)], object)

    def all_labels(self, name: str) -> set[str]:
        """Return the distinct normalised labels of a column in the whole source."""
        columns = (frame.columns[name] for frame in self.scan([name]))
        return {normalise_label(cell) for column in columns for cell in column.unique().to_pylist()}

    def _read_numbers(self, name: str) -> Array | None:
        """Return a column's numbers, or those in its first lists end to end, or None unless most cells are numbers."""
        columns = [frame.columns[name] for frame in self.frames]
        parts = (self.parse(column[:_SAMPLED_LISTS].flatten() if is_list(column) else column) for column in columns)
        values = np.concatenate(list(parts))
        return values if 2 * np.count_nonzero(~np.isnan(values)) >= max(len(values), 1) else None

    def parse(self, column: pa.Array) -> Array:
        """Return cells as numbers, with NaN for any that is not one. Those are refused when the rows are read."""
        parser = NumberParser(self.options.decimal, self.first.decimal)
        with suppress(BadCellError):
            return parser(column)
        values = np.full(len(column), np.nan)
        is_number = np.array([looks_numeric(str(cell)) for cell in column.to_pylist()], bool)
        with suppress(BadCellError):
            values[is_number] = parser(column.filter(is_number))
        return values

    def find_repeating(self, candidates: Iterable[str]) -> list[str]:
        """Return those of the columns in which some label comes twice in the source, and not all are the same."""
        seen = {name: pa.array([], pa.large_string()) for name in candidates}
        repeating = set()

        def is_settled(name: str) -> bool:
            return name in repeating and len(seen[name]) > 1

        for frame in self.scan(seen) if seen else ():
            for name in seen:
                labels = frame.cast_to_text(name).drop_null()
                distinct = labels.unique()
                if len(distinct) < len(labels) or pc.any(pc.is_in(seen[name], distinct)).as_py():
                    repeating.add(name)
                if len(seen[name]) < _REMEMBERED_LABELS:
                    seen[name] = pa.concat_arrays([seen[name], distinct]).unique()
            if all(map(is_settled, seen)):
                break
        return list(filter(is_settled, seen))

    def adds_up_to_one(self, name: str, kind: str | None, base: str | None) -> bool:
        """Return whether a column is a whole distribution over the rows of the source, but for rounding."""
        total = 0.0
        for frame in self.scan([name]):
            with np.errstate(over="ignore"):
                total += np.nansum(np.exp(to_logprob(self.parse(frame.columns[name]), kind, base)))
            if total > 2:
                break
        return bool(abs(total - 1) < 0.011)
