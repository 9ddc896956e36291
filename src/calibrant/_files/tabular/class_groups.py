"""Reading the file that `--class-groups` names."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.class_groups import checked_groups
from calibrant._core.fields import text_of
from calibrant._files import names
from calibrant._files.open.streams import File, opened
from calibrant._files.tabular.frames import is_structured, table_of
from calibrant._files.tabular.layout import detect, has_header

_CLASS_NAMES = ("class", "label", "token", "name", "classname", "outcome", "word", "id", "classid")
_ADVICE = 'give a table with the columns class and group, or JSON such as {"cat": "animal"}'


def class_groups_of(given: PathLike | Mapping[Any, object] | None, read_options: ReadOptions) -> dict[str, str] | None:
    """Return the group of each class, from a file or a mapping, or None if neither is given."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        return checked_groups(given)
    with opened(os.path.expanduser(given), ReadOptions(encoding=read_options.encoding)) as file:
        groups: dict[object, object] = {}
        for label, group in _read_pairs(file):
            if isinstance(label, list | dict):
                raise CalibrantError(f"it has {quote(label)} as a class; {_ADVICE}")
            earlier_group = groups.setdefault(label, group)
            if text_of(earlier_group) != text_of(group):
                raise CalibrantError(
                    f"it puts {quote(label)} in both {quote(earlier_group)} and {quote(group)}; choose one"
                )
        return checked_groups(groups)


def _read_pairs(file: File) -> Iterator[tuple[object, object]]:
    """Yield each class with its group."""
    record = file.first_record
    is_table_row = names.find(record, _CLASS_NAMES) and names.find(record, ("group",))
    if not record or is_table_row:
        yield from _read_table_pairs(file)
        return
    for key, value in record.items():
        if isinstance(value, list):  # the classes of one group
            yield from ((label, key) for label in value)
        else:
            yield key, value


def _read_table_pairs(file: File) -> Iterator[tuple[object, object]]:
    layout = None
    if not is_structured(file):
        layout = detect(file, needs_values=False)
        if layout is None:
            raise CalibrantError(f"it starts with {quote(file.head(0)[-1])}, which is no header; {_ADVICE}")
    table = table_of(file, layout, scores=False)
    columns = list(filter(has_header, table.head.columns))
    class_column = names.first(columns, _CLASS_NAMES)
    others = [name for name in columns if name != class_column]
    group_column = others[0] if len(others) == 1 else names.first(others, ("group",))
    if class_column is None or group_column is None:
        raise CalibrantError(f"it has the columns {names.listing(columns)}; {_ADVICE}")
    for frame in table.frames():
        yield from zip(frame.columns[class_column].to_pylist(), frame.columns[group_column].to_pylist(), strict=True)
