"""The fields of a table or of a record, which its rows can be sliced by."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import (
    CLASS,
    FILE,
    POSITION,
    CodedField,
    SliceRequest,
    check_values,
    coded,
    from_records,
    is_the_outcome,
    missing,
    no_such_field,
    ranges_of,
)
from calibrant._core.parquet import to_numpy
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import is_text

BUILT_IN = (FILE, POSITION)


def _objects(column: pa.Array) -> list[Mapping[str, object]] | None:
    """Its cells, if they are objects or the JSON of objects."""
    if pa.types.is_struct(column.type):
        return [cell or {} for cell in column.to_pylist()]
    if not is_text(column) or not pc.any(pc.starts_with(column, '{"')).as_py():
        return None
    with suppress(ValueError, RecursionError):
        cells: list[Mapping[str, object]] = [json.loads(cell) if cell else {} for cell in column.to_pylist()]
        return cells if all(isinstance(cell, dict) for cell in cells) else None
    return None


def _single_values(frame: Frame, columns: Collection[str]) -> dict[str, pa.Array | Array]:
    """Of these columns and of the objects in them."""
    found: dict[str, pa.Array | Array] = {}
    for name in columns:
        if (objects := _objects(frame.columns[name])) is not None:
            found |= {f"{name}.{key}": values for key, values in from_records(objects).items()}
        elif not pa.types.is_nested(frame.columns[name].type):
            found[name] = frame.columns[name]
    return found


def _coded(column: pa.Array | Array, name: str) -> CodedField:
    if isinstance(column, np.ndarray):
        return coded(column, name)
    encoded = (column.cast(pa.string()) if pa.types.is_null(column.type) else column).dictionary_encode(
        null_encoding="encode"
    )
    values, codes = coded(np.fromiter(encoded.dictionary.to_pylist(), object), name)
    return CodedField(values, codes[to_numpy(encoded.indices)])


def asked_for(name: str, field: CodedField) -> Array:
    """As a column. Positions that are whole numbers go into doubling ranges."""
    if name == POSITION and all(value.isascii() and value.isdigit() and len(value) < 16 for value in field.values):
        return np.asarray(ranges_of(field.values.astype(np.int64))[field.codes])
    check_values(name, len(field.values))
    return field.column()


def match(name: str, present: Collection[str]) -> str | None:
    """The field that a user means, whatever its case."""
    return (
        name if name in present else next((key for key in present if names.plain(key) == names.plain(name) != ""), None)
    )


def holders(frame: Frame, slice_request: SliceRequest) -> list[str]:
    """The columns that may hold what is asked for."""
    tops = {part for name in slice_request.fields for part in (name, name.partition(".")[0])}
    return [column for top in sorted(tops) if (column := match(top, frame.columns))]


class Fields:
    """Reads them from each frame of one table. `taken` are the columns that have other roles."""

    def __init__(
        self, table: TableFile, wanted: SliceRequest, outcome: str | None, taken: Collection[str | None]
    ) -> None:
        self._table, self._wanted, self._taken, self._seen = table, wanted, {outcome, *taken}, set[str]()
        for name in wanted.fields:
            if outcome is not None and match(name, table.head.columns) == outcome:
                raise is_the_outcome(outcome)

    def _others(self, frame: Frame) -> dict[str, pa.Array | Array]:
        return _single_values(
            frame, [name for name in frame.columns if name not in self._taken and not name.startswith("(")]
        )

    def present(self) -> list[str]:
        return list(self._others(self._table.head))

    def of(self, frame: Frame) -> dict[str, Array]:
        """Those that the frame has."""
        found, held = {}, _single_values(frame, holders(frame, self._wanted))
        for name, column in self._others(frame).items() if self._wanted.keep_short else ():
            if name != CLASS:
                found[name] = _coded(column, name).column()
        for name in self._wanted.fields:
            if (key := match(name, held)) is not None:
                found[name] = asked_for(name, _coded(held[key], name))
            elif (key := match(name, frame.columns)) is not None and pa.types.is_list(frame.columns[key].type):
                raise CalibrantError(
                    f"its {quote(key)} is a list, and a slice takes one value for each row; add a field"
                )
        return found

    def required(self, frame: Frame) -> dict[str, Array]:
        """All that are asked for, but for those that need no column. JSON may come to a key only in later rows."""
        found = self.of(frame)
        self._seen |= found.keys()
        for name in self._wanted.fields:
            if name not in found and name not in BUILT_IN:
                if name not in self._seen and (frame.last or not self._table.file.is_json):
                    raise no_such_field(name, "it", [*self.present(), *BUILT_IN])
                found[name] = missing(len(frame))
        return found


def in_records(records: list[dict[str, object]], slice_request: SliceRequest) -> dict[str, Array]:
    """The fields that are asked for, from one object for each row."""
    return among(from_records(records) if slice_request.fields else {}, slice_request)


def among(columns: Mapping[str, Array], slice_request: SliceRequest) -> dict[str, Array]:
    """The same from arrays of any shape."""
    found = {}
    for name in slice_request.fields:
        if (key := match(name, columns)) is not None:
            found[name] = asked_for(name, coded(columns[key].ravel(), name)).reshape(columns[key].shape)
        elif name not in BUILT_IN:
            raise no_such_field(name, "it", [*columns, *BUILT_IN])
    return found
