"""Reading tables whose rows are conversations, or prompts with their replies."""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._text.layouts import RowLayout, choose_layout, holds_messages, parse_row


def find_row_layout(table: TableFile) -> RowLayout | None:
    """Return the columns of a prompt and its reply, or None for a table of plain texts."""
    options = table.file.read_options
    # Each column is judged by its first cell that is not empty.
    cells = {name: column[:100].to_pylist() for name, column in table.head.columns.items()}
    example = {
        name: next((cell for cell in column if cell not in (None, "", [], "[]")), None)
        for name, column in cells.items()
    }
    text, prompt, reply = (
        names.find_column(example, (), flag)
        for flag in (options.text_column, options.prompt_column, options.completion_column)
    )
    if text is not None and not holds_messages(example[text]):
        return None
    layout = choose_layout(example, prompt, reply or text)
    if layout is not None and layout.goes_on and layout.prompt is not None:  # Every pair has to bear that out.
        pairs = zip(cells[layout.prompt], cells[layout.reply], strict=True)
        rows = (example | {layout.prompt: first, layout.reply: second} for first, second in pairs)
        layouts = (choose_layout(row, layout.prompt, layout.reply) for row in rows)
        layout = layout._replace(goes_on=all(each is None or each.goes_on for each in layouts))
    if layout is not None and text is not None:  # All the replies in that column are scored.
        layout = layout._replace(others={role: name for role, name in layout.others.items() if role != "rival"})
    return layout


def parse_conversations(frame: Frame, layout: RowLayout) -> Array:
    """Return an array of objects with the conversation, or the prompt and completion, in each row of a frame."""
    parsed = np.empty(len(frame), object)
    for index, cells in enumerate(zip(*map(frame.cells, layout.fields), strict=True)):
        try:
            parsed[index] = parse_row(dict(zip(layout.fields, cells, strict=True)), layout)
        except CalibrantError as error:
            raise CalibrantError(f"row {frame.start + index + 1} {error}") from None
    return parsed
