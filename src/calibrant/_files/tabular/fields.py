"""Reading the fields that `--by` can slice rows by, from tables, JSON records and arrays."""

import json
from collections.abc import Collection, Iterable, Mapping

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
    check_slice_count,
    factorise_field,
    fields_from_records,
    missing_field,
    position_ranges,
    sliced_by_outcome_error,
    unknown_field_error,
)
from calibrant._core.parquet import to_numpy
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.numbers import is_list, is_text

_BUILT_IN_FIELDS = (FILE, POSITION)  # These need no column.


def _parse_objects(column: pa.Array) -> list[Mapping[str, object]] | None:
    """Return a column's cells if they are objects, or the JSON of objects, and otherwise None."""
    if pa.types.is_struct(column.type):
        return [cell or {} for cell in column.to_pylist()]
    if not is_text(column) or not pc.any(pc.starts_with(column, '{"')).as_py():
        return None
    try:
        cells: list[Mapping[str, object]] = [json.loads(cell) if cell else {} for cell in column.to_pylist()]
    except (ValueError, RecursionError):
        return None
    return cells if all(isinstance(cell, dict) for cell in cells) else None


def _extract_fields(frame: Frame, columns: Iterable[str]) -> dict[str, pa.Array | Array]:
    """Return those of the columns that have one value a row, and the members of any objects as `column.member`."""
    available: dict[str, pa.Array | Array] = {}
    for name in columns:
        column = frame.columns[name]
        objects = _parse_objects(column)
        if objects is not None:
            available |= {f"{name}.{key}": values for key, values in fields_from_records(objects).items()}
        elif not pa.types.is_nested(column.type):
            available[name] = column
    return available


def _encode_column(column: pa.Array | Array, name: str) -> CodedField:
    """Return a column as its distinct values, with each row's index among them."""
    if isinstance(column, np.ndarray):
        return factorise_field(column, name)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode(null_encoding="encode")
    values, codes = factorise_field(np.fromiter(encoded.dictionary.to_pylist(), object), name)
    return CodedField(values, codes[to_numpy(encoded.indices)])


def _label_slices(name: str, field: CodedField) -> Array:
    """Return the slice of each row. Positions that are whole numbers go into ranges that double in length."""
    if name == POSITION and all(value.isascii() and value.isdigit() and len(value) < 16 for value in field.values):
        return np.asarray(position_ranges(field.values.astype(np.int64))[field.codes])
    check_slice_count(name, len(field.values))
    return field.column()


def match_field(name: str, present: Collection[str]) -> str | None:
    """Return the field among those `present` that a user means by a name, whatever its case, or None."""
    if name in present:
        return name
    normalised = names.normalise(name)
    if not normalised:
        return None
    return next((key for key in present if names.normalise(key) == normalised), None)


def find_slice_columns(frame: Frame, slice_request: SliceRequest) -> list[str]:
    """Return the columns that may hold the requested fields. `meta.source` may be a column, or a member of `meta`."""
    candidates = {part for name in slice_request.fields for part in (name, name.partition(".")[0])}
    columns = (match_field(candidate, frame.columns) for candidate in sorted(candidates))
    return [column for column in columns if column]


class FieldReader:
    """A reader of the fields to slice by, from each frame of one table."""

    def __init__(
        self, table: TableFile, slice_request: SliceRequest, outcome: str | None, taken: Collection[str | None]
    ) -> None:
        """Refuse a request to slice by the `outcome` column. `taken` are the columns that have other roles."""
        self._table = table
        self._slice_request = slice_request
        self._taken = {outcome, *taken}
        self._fields_so_far: set[str] = set()
        for name in self._slice_request.fields:
            if outcome is not None and match_field(name, table.head.columns) == outcome:
                raise sliced_by_outcome_error(outcome)

    def list_possible_columns(self) -> list[str]:
        """Return all the columns that could hold a field, which are those that are not lists.

        Held-out data is read with these whatever `--by` asks for, so that this cannot move the cuts between its
        batches, on which its checksum depends.
        """
        return [name for name, column in self._table.head.columns.items() if not is_list(column)]

    def _extract_spare_fields(self, frame: Frame) -> dict[str, pa.Array | Array]:
        """Return the fields in the columns that the file names and that have no other role."""
        return _extract_fields(frame, (name for name in frame.columns if name not in self._taken and has_header(name)))

    def read_present(self, frame: Frame) -> dict[str, Array]:
        """Return the requested fields that the frame has and, with `keep_categories`, all its other fields."""
        fields = {}
        if self._slice_request.keep_categories:
            for name, column in self._extract_spare_fields(frame).items():
                if name != CLASS:
                    fields[name] = _encode_column(column, name).column()
        available = _extract_fields(frame, find_slice_columns(frame, self._slice_request))
        for name in self._slice_request.fields:
            key = match_field(name, available)
            if key is not None:
                fields[name] = _label_slices(name, _encode_column(available[key], name))
                continue
            key = match_field(name, frame.columns)
            if key is not None and pa.types.is_list(frame.columns[key].type):
                raise CalibrantError(
                    f"its {quote(key)} is a list, and a slice takes one value for each row; add a field"
                )
        return fields

    def read_required(self, frame: Frame) -> dict[str, Array]:
        """Return all the requested fields that need a column, and refuse one that the table lacks.

        In JSON a key may first appear in a later frame. Until it does, the field's values are missing.
        """
        fields = self.read_present(frame)
        self._fields_so_far |= fields.keys()
        may_come_later = self._table.file.is_json and not frame.last
        for name in self._slice_request.fields:
            if name in fields or name in _BUILT_IN_FIELDS:
                continue
            if name not in self._fields_so_far and not may_come_later:
                raise unknown_field_error(
                    name, "it", [*self._extract_spare_fields(self._table.head), *_BUILT_IN_FIELDS]
                )
            fields[name] = missing_field(len(frame))
        return fields


def read_record_fields(records: list[dict[str, object]], slice_request: SliceRequest) -> dict[str, Array]:
    """Return the requested fields from a list with one object for each row."""
    return read_array_fields(fields_from_records(records), slice_request) if slice_request.fields else {}


def read_array_fields(columns: Mapping[str, Array], slice_request: SliceRequest) -> dict[str, Array]:
    """Return the requested fields from named arrays, each in the shape of its array."""
    fields = {}
    for name in slice_request.fields:
        key = match_field(name, columns)
        if key is not None:
            fields[name] = _label_slices(name, factorise_field(columns[key].ravel(), name)).reshape(columns[key].shape)
        elif name not in _BUILT_IN_FIELDS:
            raise unknown_field_error(name, "it", [*columns, *_BUILT_IN_FIELDS])
    return fields
