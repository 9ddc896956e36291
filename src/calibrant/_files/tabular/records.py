"""JSON as the rows of a table, in the shapes that pandas and `Counter` give it too."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa

from calibrant._base.errors import CalibrantError
from calibrant._files import names
from calibrant._files.open.streams import File
from calibrant._files.tabular.layout import INDEX, UNLABELLED
from calibrant._files.tabular.numbers import looks_numeric
from calibrant._text.rows import FIELDS

_BATCH_ROWS, _BATCH_SIZE = 1 << 14, 4 << 20


def json_columns(file: File, *, scores: bool) -> Iterator[dict[str, pa.Array]]:
    """Batches of columns, from a file of `scores` or of outcomes."""
    values = (value for _, value in file.records())
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(head[0], dict) and head[0]:
        return _columns(iter(_unfolded(head[0], file, scores)))
    return _columns(chain(head, values))


def _unfolded(whole: dict[str, object], file: File, scores: bool) -> Iterable[object]:
    """The rows of a file that is one object, which may be a whole table or a single row."""
    flagged = [names.plain(name) for name in (file.read_options.column, file.read_options.text_column) if name]

    def named(keys: Iterable[str], usual: Iterable[str] = names.ALL) -> float:
        wanted = {*usual, *flagged}
        found = [names.plain(key) in wanted for key in keys]
        return sum(found) / max(len(found), 1)

    data, columns, index = whole.get("data"), whole.get("columns"), whole.get("index")
    if isinstance(data, list) and whole.keys() == {"schema", "data"}:
        return data
    if isinstance(data, list) and isinstance(columns, list):
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise CalibrantError("its data does not have one value for each of its columns; write it again")
        return (dict(zip(map(str, columns), row, strict=True)) for row in data)
    if isinstance(data, list) and isinstance(index, list) and len(index) == len(data):
        name = str(whole.get("name") or UNLABELLED)
        return ({INDEX: key, name: value} for key, value in zip(index, data, strict=True))
    nested = {key: value for key, value in whole.items() if isinstance(value, dict)}
    if len(nested) == len(whole):
        if named(next(iter(nested.values()))) > named(nested):
            return ({INDEX: key, **row} for key, row in nested.items())
        keys = dict.fromkeys(chain(*nested.values()))
        return ({INDEX: key} | {name: column.get(key) for name, column in nested.items()} for key in keys)
    if file.suffix in (".jsonl", ".ndjson") and named(whole):
        return [whole]
    numbers = all(value is None or type(value) in (int, float) for value in whole.values())
    mostly = sum(looks_numeric(str(value)) for value in islice(whole.values(), 100)) > max(min(len(whole), 100) / 2, 1)
    if (mostly and not named(whole)) or (numbers and (not named(whole, names.SCORES) if scores else named(whole) < 1)):
        return ({INDEX: key, UNLABELLED: value} for key, value in whole.items())
    return [whole]


def _row(item: object) -> dict[str, object]:
    if isinstance(item, dict):
        return item
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and type(item[1]) in (int, float):
        return {INDEX: item[0], UNLABELLED: item[1]}
    if isinstance(item, list) and item and isinstance(item[0], dict) and "role" in item[0]:
        return {"messages": item}
    return {"text" if isinstance(item, str) else UNLABELLED: item}


def _size(value: object) -> int:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return len(str(value))
    return len(value) if isinstance(value, str | list) else 0


def _columns(items: Iterator[object]) -> Iterator[dict[str, pa.Array]]:
    keys: list[str] = []
    for first in items:
        rows, size = [], 0
        for item in chain([first], islice(items, _BATCH_ROWS)):
            rows.append(_row(item))
            size += sum(map(_size, rows[-1].values()))
            if size > _BATCH_SIZE:
                break
        keys = list(dict.fromkeys(chain(keys, *rows)))
        if len(keys) > 1000:
            raise CalibrantError("its objects have more than 1,000 different keys; give one object for each row")
        yield {key: _column([row.get(key) for row in rows], as_json=key in FIELDS) for key in keys}


def _column(values: Sequence[object], *, as_json: bool) -> pa.Array:
    """Lists stay `as_json` where Arrow would give all their objects the same keys and types."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if dict not in kinds and not (as_json and list in kinds) and not (bool in kinds and len(kinds) > 1):
            return pa.array(values)
    except (pa.ArrowException, UnicodeError, OverflowError):
        pass
    texts = (item if item is None or isinstance(item, str) else json.dumps(item) for item in values)
    return pa.array([None if text is None else text.encode("utf-8", "replace") for text in texts], pa.large_string())
