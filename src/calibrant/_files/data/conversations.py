"""Reading tables whose rows are conversations, or prompts with their completions."""

import json
import re

import numpy as np
import pyarrow as pa

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._text import rows

_PROMPT_NAMES = ("prompt", "instruction", "question", "query", "input", "inputs")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*{.*["'](role|from)["']""", re.DOTALL)


def _holds_lists(column: pa.Array) -> bool:
    """Return whether the first cell that is not empty is a list, or the JSON of one."""
    for cell in column[:100].drop_null().to_pylist():
        if cell not in ([], "[]", ""):
            return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith(("[{", "[\n", '["')))
    return False


def _holds_messages(column: pa.Array) -> bool:
    """Return whether the column's first cell that is not null is a list of chat messages, or the JSON of one."""
    if not _holds_lists(column):
        return False
    cell = column.drop_null()[0].as_py()
    return bool(_LIST_OF_MESSAGES.match(cell if isinstance(cell, str) else json.dumps(cell, default=str)))


def find_conversation_columns(table: TableFile) -> dict[str, str]:
    """Return the column for each part of a row, such as `messages` or `prompt`, or {} for a table of plain texts."""
    columns = table.head.columns
    parts = {}
    for part in rows.ROW_FIELDS:
        name = names.find_column(columns, [names.normalise(part)])
        if name is not None and (part not in rows.MESSAGE_FIELDS or _holds_lists(columns[name])):
            parts[part] = name
    if text_column := table.file.read_options.text_column:
        name = names.find_columns(columns, (), text_column)[0]
        if _holds_messages(columns[name]):
            return parts | {"messages": name}
    return parts if rows.has_prompts(parts) else {}


def prefers_plain_text(table: TableFile, parts: dict[str, str]) -> bool:
    """Return whether `--text-column`, or a column named `text`, asks for plain texts though there are conversations."""
    if text_column := table.file.read_options.text_column:
        return names.find_column(table.head.columns, (), text_column) != parts.get("messages")
    return names.find_column(table.head.columns, ["text"]) is not None


def note_unused_prompts(table: TableFile, parts: dict[str, str], text_column: str) -> tuple[str, ...]:
    """Return a note if a table has prompts, though it is read as the plain texts of one column."""
    how_read = f"The column {quote(text_column)} of {table.file.name} was scored whole, as plain text"
    if parts:
        was_flagged = table.file.read_options.text_column
        cure = "leave out --text-column" if was_flagged else f"remove the column {quote(text_column)}"
        return (f"{how_read}. To score only the replies, each after its prompt, {cure}.",)
    prompt_column = names.find_column((name for name in table.head.columns if name != text_column), _PROMPT_NAMES)
    if prompt_column is None or names.normalise(text_column) == "text":
        return ()
    return (
        f"{how_read}, and the model did not see {quote(prompt_column)}. If that is its prompt, name the two columns "
        "prompt and completion.",
    )


def _parse_cell(part: str, cell: object) -> object:
    """Return a cell's value. A prompt or a completion may be text, or the JSON of some messages."""
    if part in rows.MESSAGE_FIELDS and cell == "":
        return None
    if part not in ("prompt", "completion") or not isinstance(cell, str) or not _LIST_OF_MESSAGES.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell


def parse_conversations(frame: Frame, parts: dict[str, str]) -> Array:
    """Return an array of objects with the conversation, or the prompt and completion, in each row of a frame."""
    parsed = np.empty(len(frame), object)
    columns = [frame.columns[name].to_pylist() for name in parts.values()]
    for index, cells in enumerate(zip(*columns, strict=True)):
        record = {part: _parse_cell(part, cell) for part, cell in zip(parts, cells, strict=True)}
        try:
            parsed[index] = rows.parse_row(record)
        except CalibrantError as error:
            raise CalibrantError(f"row {frame.start + index + 1} {error}") from None
    return parsed
