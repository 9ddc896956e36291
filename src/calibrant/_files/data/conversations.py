"""Tables whose rows are conversations, or prompts with their completions."""

import json
import re

import numpy as np
import pyarrow as pa

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._text import rows

_PROMPTS = ("prompt", "instruction", "question", "query", "input", "inputs")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*{.*["'](role|from)["']""", re.DOTALL)


def _holds_messages(column: pa.Array) -> bool:
    """Going by the first cell that holds anything."""
    for cell in column[:100].drop_null().to_pylist():
        if cell not in ([], "[]", ""):
            return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith(("[{", "[\n", '["')))
    return False


def fields_of(table: TableFile) -> dict[str, str]:
    """The column of each field of a row, if the table has conversations or completions."""
    columns, chosen = table.head.columns, table.file.read_options.text_column
    named = {field: name for field in rows.FIELDS for name in names.find(columns, [names.plain(field)])[:1]}
    found = {key: name for key, name in named.items() if key not in rows.MESSAGES or _holds_messages(columns[name])}
    if chosen and _holds_messages(columns[name := names.find(columns, (), chosen)[0]]):
        cell = columns[name].drop_null()[0].as_py()
        if _LIST_OF_MESSAGES.match(cell if isinstance(cell, str) else json.dumps(cell, default=str)):
            return found | {"messages": name}
    return found if rows.has_prompts(found) else {}


def has_other_text(table: TableFile, fields: dict[str, str]) -> bool:
    """Whether the user, or a column named `text`, asks for plain texts all the same."""
    if chosen := table.file.read_options.text_column:
        return names.first(table.head.columns, (), chosen) != fields.get("messages")
    return names.first(table.head.columns, ["text"]) is not None


def unseen_prompts(table: TableFile, fields: dict[str, str], text: str) -> tuple[str, ...]:
    """A note for a table that is read as the plain texts of one column, but has prompts."""
    read = f"The column {quote(text)} of {table.file.name} was scored whole, as plain text"
    if fields:
        cure = "leave out --text-column" if table.file.read_options.text_column else f"remove the column {quote(text)}"
        return (f"{read}. To score only the replies, each after its prompt, {cure}.",)
    prompts = names.first((name for name in table.head.columns if name != text), _PROMPTS)
    if prompts is None or names.plain(text) == "text":
        return ()
    return (
        f"{read}, and the model did not see {quote(prompts)}. If that is its prompt, name the two columns prompt and "
        "completion.",
    )


def _cell(field: str, value: object) -> object:
    """A prompt or a completion may be text, or the JSON of some messages."""
    if field in rows.MESSAGES and value == "":
        return None
    if field not in ("prompt", "completion") or not isinstance(value, str) or not _LIST_OF_MESSAGES.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def rows_in(frame: Frame, fields: dict[str, str]) -> Array:
    found = np.empty(len(frame), object)
    cells = zip(*(frame.columns[name].to_pylist() for name in fields.values()), strict=True)
    for at, row in enumerate(cells):
        try:
            found[at] = rows.row_of({field: _cell(field, value) for field, value in zip(fields, row, strict=True)})
        except CalibrantError as error:
            raise CalibrantError(f"row {frame.start + at + 1} {error}") from None
    return found
