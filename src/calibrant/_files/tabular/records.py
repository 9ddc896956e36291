"""Reading JSON as the rows of a table, in the shapes that pandas and `Counter` give it too."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from calibrant._base.errors import CalibrantError
from calibrant._files import names
from calibrant._files.open.streams import InputFile
from calibrant._files.tabular.layout import INDEX, UNLABELLED, normalise_flags
from calibrant._files.tabular.numbers import looks_numeric

_BATCH_ROWS = 1 << 14
_BATCH_SIZE = 4 << 20  # characters of text and items of lists
_MAX_KEYS = 1000


def read_json_columns(file: InputFile, *, scores: bool) -> Iterator[dict[str, pa.Array]]:
    """Return batches of columns from a JSON file. `scores` says whether it holds scores, and not outcomes."""
    values = (value for _, value in file.records())
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(head[0], dict) and head[0]:
        return _batch_columns(iter(_split_into_rows(head[0], file, scores=scores)))
    return _batch_columns(chain(head, values))


def _split_into_rows(document: dict[str, Any], file: InputFile, *, scores: bool) -> Iterable[object]:
    """Return the rows of a file that is one object, which may be a whole table or a single row."""
    options = file.read_options
    flagged = normalise_flags(options.column if scores else options.weight_column, options.text_column)
    column_names = names.ALL | flagged

    if (rows := _read_data_member(document)) is not None:
        return rows
    if all(isinstance(value, dict) for value in document.values()):
        return _read_nested_objects(document, column_names)
    named_share = _share_among(document, column_names)
    if named_share and file.suffix in (".jsonl", ".ndjson"):
        return [document]

    # What is left is a single row, or a mapping from outcomes to numbers such as a `Counter` or a `Series`.
    if all(value is None or type(value) in (int, float) for value in document.values()):
        is_row = _share_among(document, {*names.SCORES, *flagged}) > 0 if scores else named_share == 1
    else:
        is_row = named_share > 0 or not _is_mostly_numeric(document.values())
    return [document] if is_row else ({INDEX: key, UNLABELLED: value} for key, value in document.items())


def _share_among(keys: Collection[str], column_names: Collection[str]) -> float:
    """Return the share of the keys that are among these names of columns."""
    return sum(names.normalise(key) in column_names for key in keys) / max(len(keys), 1)


def _is_mostly_numeric(values: Iterable[object]) -> bool:
    """Return whether, of the first 100 values, over half and at least two look like numbers."""
    sample = list(islice(values, 100))
    return sum(looks_numeric(str(value)) for value in sample) > max(len(sample) / 2, 1)


def _read_data_member(document: dict[str, Any]) -> Iterable[object] | None:
    """Return the rows of what pandas writes with `orient="table"` or `orient="split"`, or None for anything else."""
    data = document.get("data")
    if not isinstance(data, list):
        return None
    if document.keys() == {"schema", "data"}:
        return data
    columns = document.get("columns")
    if isinstance(columns, list):
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise CalibrantError("its data does not have one value for each of its columns; write it again")
        return (dict(zip(map(str, columns), row, strict=True)) for row in data)
    index = document.get("index")
    if isinstance(index, list) and len(index) == len(data):
        name = str(document.get("name") or UNLABELLED)
        return ({INDEX: key, name: value} for key, value in zip(index, data, strict=True))
    return None


def _read_nested_objects(document: dict[str, dict[str, object]], column_names: Collection[str]) -> Iterable[object]:
    """Return the rows of an object of objects, which is {row: {column: cell}} or {column: {row: cell}}.

    It is the former if a larger share of the inner keys than of the outer ones is among `column_names`.
    """
    inner = next(iter(document.values()))
    if _share_among(inner, column_names) > _share_among(document, column_names):
        return ({INDEX: key, **row} for key, row in document.items())
    index = dict.fromkeys(chain(*document.values()))
    return ({INDEX: key} | {name: column.get(key) for name, column in document.items()} for key in index)


def _to_row(value: object) -> dict[str, object]:
    """Return an object, an [outcome, number] pair, a list of messages, a text or a score as a row with named cells."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) in (int, float):
        return {INDEX: value[0], UNLABELLED: value[1]}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return {"messages": value}
    return {"text" if isinstance(value, str) else UNLABELLED: value}


def _estimate_size(cell: object) -> int:
    """Return the length of a text or a list, or 0 for other cells. A list of objects counts as its printed text."""
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        return len(str(cell))
    return len(cell) if isinstance(cell, str | list) else 0


def _batch_columns(values: Iterator[object]) -> Iterator[dict[str, pa.Array]]:
    """Yield the rows as batches of columns. Each batch has every key that has appeared so far."""
    keys: list[str] = []
    for first_value in values:
        rows = []
        size = 0
        for value in chain([first_value], islice(values, _BATCH_ROWS)):
            rows.append(_to_row(value))
            size += sum(map(_estimate_size, rows[-1].values()))
            if size > _BATCH_SIZE:
                break
        keys = list(dict.fromkeys(chain(keys, *rows)))
        if len(keys) > _MAX_KEYS:
            raise CalibrantError(
                f"its objects have more than {_MAX_KEYS:,} different keys; give one object for each row"
            )
        yield {
            key: _to_column(
                [row.get(key) for row in rows],
            )
            for key in keys
        }


def _to_column(cells: Sequence[object]) -> pa.Array:
    """Return the cells as an Arrow column. Objects, and cells of mixed types, are kept as JSON text.

    So are lists of objects, such as messages, as Arrow would give all of those the same keys and types.
    """
    types = set(map(type, cells)) - {type(None)}
    has_objects = list in types and any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)
    needs_json = dict in types or has_objects or (bool in types and len(types) > 1)
    if not needs_json:
        with suppress(pa.ArrowException, UnicodeError, OverflowError):
            return pa.array(cells)
    texts = (cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells)
    return pa.array([None if text is None else text.encode("utf-8", "replace") for text in texts], pa.large_string())
