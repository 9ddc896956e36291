"""The file that `--class-groups` names."""

import os
from collections.abc import Mapping
from itertools import chain
from typing import Any

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.class_groups import checked_groups
from calibrant._core.fields import text_of
from calibrant._files import names
from calibrant._files.open.streams import File, opened
from calibrant._files.tabular.frames import is_structured, table_of
from calibrant._files.tabular.layout import detect

_CLASS = ("class", "label", "token", "name", "classname", "outcome", "word", "id", "classid")
_ADVICE = 'give a table with the columns class and group, or JSON such as {"cat": "animal"}'


def class_groups_of(given: PathLike | Mapping[Any, object] | None, read_options: ReadOptions) -> dict[str, str] | None:
    if not isinstance(given, str | os.PathLike):
        return None if given is None else checked_groups(given)
    with opened(os.path.expanduser(given), ReadOptions(encoding=read_options.encoding)) as file:
        groups: dict[object, object] = {}
        for label, group in _pairs(file):
            if isinstance(label, list | dict):
                raise CalibrantError(f"it has {quote(label)} as a class; {_ADVICE}")
            if text_of(groups.setdefault(label, group)) != text_of(group):
                raise CalibrantError(
                    f"it puts {quote(label)} in both {quote(groups[label])} and {quote(group)}; choose one"
                )
        return checked_groups(groups)


def _pairs(file: File) -> list[tuple[object, object]]:
    record = file.first_record
    if record and not (names.find(record, _CLASS) and names.find(record, ("group",))):
        # A list is the classes of one group.
        return [
            pair
            for key, value in record.items()
            for pair in ([(label, key) for label in value] if isinstance(value, list) else [(key, value)])
        ]
    layout = None if is_structured(file) else detect(file, needs_values=False)
    if layout is None and not is_structured(file):
        raise CalibrantError(f"it starts with {quote(file.head(0)[-1])}, which is no header; {_ADVICE}")
    table = table_of(file, layout, scores=False)
    columns = [name for name in table.head.columns if not name.startswith("(")]
    label = names.first([name for name in columns if names.plain(name) != "group"], _CLASS)
    others = [name for name in columns if name != label]
    group = names.first(others, ("group",)) or (others[0] if len(others) == 1 else None)
    if label is None or group is None:
        raise CalibrantError(f"it has the columns {names.listing(columns)}; {_ADVICE}")
    frames = chain([table.head], table.rest)
    return [
        pair
        for frame in frames
        for pair in zip(frame.columns[label].to_pylist(), frame.columns[group].to_pylist(), strict=True)
    ]
