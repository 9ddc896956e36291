"""Reading the file that `--class-groups` names."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.class_groups import validate_class_groups
from calibrant._core.fields import field_text
from calibrant._files import names
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.tabular.frames import is_structured, open_table
from calibrant._files.tabular.layout import detect_layout, has_header

_CLASS_NAMES = ("class", "label", "token", "name", "classname", "outcome", "word", "id", "classid")
_ADVICE = 'give a table with the columns class and group, or JSON such as {"cat": "animal"}'


def read_class_groups(
    given: PathLike | Mapping[Any, object] | None, read_options: ReadOptions
) -> dict[str, str] | None:
    """Return the group of each class, from a file or a mapping, or None if neither is given."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        return validate_class_groups(given)
    with open_input(os.path.expanduser(given), ReadOptions(encoding=read_options.encoding)) as file:
        groups: dict[object, object] = {}
        for label, group in _read_pairs(file):
            if isinstance(label, list | dict):
                raise CalibrantError(f"it has {quote(label)} as a class; {_ADVICE}")
            earlier_group = groups.setdefault(label, group)
            if field_text(earlier_group) != field_text(group):
                raise CalibrantError(
                    f"it puts {quote(label)} in both {quote(earlier_group)} and {quote(group)}; choose one"
                )
        return validate_class_groups(groups)


def _read_pairs(file: InputFile) -> Iterator[tuple[object, object]]:
    """Yield (class, group) pairs from a table, or from JSON that is {class: group} or {group: [classes]}."""
    record = file.first_record
    is_table_row = names.find_columns(record, _CLASS_NAMES) and names.find_columns(record, ("group",))
    if not record or is_table_row:
        yield from _read_table_pairs(file)
        return
    for key, value in record.items():
        if isinstance(value, list):  # the classes of one group
            yield from ((label, key) for label in value)
        else:
            yield key, value


def _read_table_pairs(file: InputFile) -> Iterator[tuple[object, object]]:
    """Yield (class, group) pairs. The groups are in the only other named column, or else in the one named `group`."""
    layout = None
    if not is_structured(file):
        layout = detect_layout(file, needs_numbers=False)
        if layout is None:
            raise CalibrantError(f"it starts with {quote(file.first_nonblank_line())}, which is no header; {_ADVICE}")
    table = open_table(file, layout, scores=False)
    columns = list(filter(has_header, table.head.columns))
    class_column = names.find_column(columns, _CLASS_NAMES)
    others = [name for name in columns if name != class_column]
    group_column = others[0] if len(others) == 1 else names.find_column(others, ("group",))
    if class_column is None or group_column is None:
        raise CalibrantError(f"it has the columns {names.listing(columns)}; {_ADVICE}")
    for frame in table.frames():
        yield from zip(frame.columns[class_column].to_pylist(), frame.columns[group_column].to_pylist(), strict=True)
