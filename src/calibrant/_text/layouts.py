"""The layouts of rows that trainers take: conversations, completions, instruction pairs and preference pairs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import CLASS, factorise_field, fields_from_records, is_plain_category
from calibrant._text.messages import Message, parse_json, parse_message
from calibrant._text.rows import Completion, Conversation, Instruction, Row

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_REPLIES = ("completion", "chosen", "response", "output", "solution", "answer", "targets", "target")
_DETAILS = ("input", "context")  # These follow an instruction or a question, as in Alpaca and Dolly.
_OTHER_FIELDS = ("system", "system_prompt", "history", "tools", "chat_template_kwargs", "image", "images")
ROW_FIELDS = (*MESSAGE_FIELDS, *_PROMPTS, *_REPLIES, *_OTHER_FIELDS)
_MAX_MESSAGES = 2000  # each reply is rendered with all that is before it
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*{\s*["'].*["']?(role|from)["']\s*:""", re.DOTALL)


class RowLayout(NamedTuple):
    """The fields of a row that hold each part of what a model is given."""

    prompt: str | None  # text, or the messages that come before the reply
    reply: str  # text, one message or several, which may be a whole conversation
    details: tuple[str, ...] = ()
    others: Mapping[str, str] = {}  # by their names in `_OTHER_FIELDS`

    @property
    def fields(self) -> list[str]:
        return [*filter(None, [self.prompt]), self.reply, *self.details, *self.others.values()]


def holds_messages(cell: object) -> bool:
    """Return whether a cell is a chat message or a list of them, or the JSON of either."""
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0 and holds_messages(cell[0]) and not isinstance(cell[0], str)
    if isinstance(cell, str):
        return (bool(_MESSAGES_AS_TEXT.match(cell)) and cell.lstrip().startswith("[")) or _is_one_message(cell)
    return isinstance(cell, Mapping) and bool({"role", "from"} & cell.keys())


def _is_one_message(text: str) -> bool:
    has_keys = all(re.search(f'"({keys})"\\s*:', text) for keys in ("role|from", "content|value"))
    return text.startswith("{") and text.endswith("}") and has_keys


def _awaits_reply(cell: object) -> bool:
    """Return whether a cell holds messages that end with another than the assistant's."""
    with suppress(CalibrantError, IndexError):  # A fault is reported when its row is read.
        return bool(_parse_messages(cell, "messages")[-1][0]["role"] != "assistant")
    return False


def choose_layout(row: Mapping[str, object], prompt: str | None = None, reply: str | None = None) -> RowLayout | None:
    """Return the layout of rows like this one, or None if they are plain texts. The user may name either field."""
    by_name = {re.sub(r"\W+", "_", str(name).strip().lower()): name for name in row}
    others = {name: by_name[name] for name in _OTHER_FIELDS if name in by_name}

    def find(usual: tuple[str, ...], excluded: str | None = None) -> str | None:
        return next((by_name[name] for name in usual if by_name.get(name, excluded) != excluded), None)

    messages = find(MESSAGE_FIELDS, reply)
    if (
        messages is not None
        and prompt is None
        and (holds_messages(row[messages]) or not isinstance(row[messages], str | int))
    ):
        reply = reply or (find(_REPLIES) if _awaits_reply(row[messages]) else None)
        return RowLayout(messages, reply, (), others) if reply else RowLayout(find(("prompt",)), messages, (), others)
    is_named = bool(prompt or reply)
    reply = reply or find(_REPLIES, prompt)
    prompt = prompt or find(_PROMPTS, reply)
    if reply is None or (prompt is None and not holds_messages(row[reply])):
        if is_named:
            raise CalibrantError(
                "a prompt goes with its reply; name both, with --prompt-column and --completion-column"
            )
        return None
    if not is_named and not holds_messages(row[reply]) and reply != by_name.get("completion"):
        if not isinstance(row[reply], str | None) and "text" in by_name:
            return None  # It is a label.
        text = row.get(by_name.get("text", ""))
        if (isinstance(text, str) and str(row[reply]).strip() not in text) or {"choices", "options"} & by_name.keys():
            raise CalibrantError(
                f"{quote(reply)} may be the reply to {quote(prompt)} alone, or to more; pass --completion-column "
                f"{reply} if it is, or --text-column for a column of plain text"
            )
    is_plain_prompt = by_name.get("prompt") == prompt and by_name.get("completion") == reply
    details = [by_name[name] for name in _DETAILS if name in by_name and by_name[name] not in (prompt, reply)]
    return RowLayout(prompt, reply, () if is_plain_prompt else tuple(details), others)


def parse_row(row: Mapping[str, object], layout: RowLayout) -> Completion | Conversation:
    """Return a row as a completion or a conversation. Errors read "has ...", as the caller adds the row's name."""
    given = {name: row[field] for name, field in layout.others.items() if not _is_empty(row.get(field))}
    if given.keys() & {"image", "images"}:
        raise CalibrantError("has images, which the model would not see; only text can be scored")
    prompt, reply = (_as_text(row.get(field or "")) for field in (layout.prompt, layout.reply))
    is_conversation = holds_messages(reply) or layout.reply.lower() in MESSAGE_FIELDS or not isinstance(reply, str)
    if reply is None or (prompt is None and not is_conversation):
        raise CalibrantError("has no `messages`, nor both a prompt and its reply; fill it in or remove it")
    if isinstance(prompt, str) and not holds_messages(prompt):
        details = (_as_text(row.get(field)) for field in layout.details)
        prompt = "\n".join([prompt, *(str(text) for text in details if not _is_empty(text))])

    turns = _parse_messages(reply if is_conversation else {"role": "assistant", "content": reply}, layout.reply)
    are_texts = isinstance(prompt, str) and not holds_messages(prompt) and not is_conversation
    # As in TRL, a completion goes on from its prompt, and so does a preferred text that a space joins to it.
    goes_on = str(prompt)[-1:].isspace() or str(reply)[:1].isspace()
    names = (str(layout.prompt).lower(), layout.reply.lower())
    if (
        are_texts
        and names[0] == "prompt"
        and (names[1] == "completion" or (goes_on and names[1] in ("chosen", "rejected")))
    ):
        if given.keys() & {"system", "system_prompt"}:
            raise CalibrantError(
                "has a `system`, for which a plain prompt has no place; put it into the prompt, or give `messages`"
            )
        return Completion(str(prompt), str(reply))

    context: list[Message] = []
    # Messages that do not open with the assistant's reply are a whole conversation, which has its own question.
    if prompt is not None and turns and turns[0][0]["role"] == "assistant":
        is_text = isinstance(prompt, str) and not holds_messages(prompt)
        earlier = _parse_messages({"role": "user", "content": prompt} if is_text else prompt, str(layout.prompt))
        context = [message for message, _ in earlier]
    return _build_conversation(Instruction if are_texts else Conversation, context, turns, given)


def _is_empty(value: object) -> bool:
    """Return whether a value is missing, empty text, an empty list, or an empty list as a CSV file writes it."""
    return value is None or (isinstance(value, float) and np.isnan(value)) or str(value) in ("", "[]")


def _as_text(value: object) -> object:
    """Return an answer such as 42 as text, and NaN as None. A float or a boolean has several spellings."""
    if isinstance(value, float) and np.isnan(value):
        return None
    if isinstance(value, bool | float):
        raise CalibrantError("has a number as its prompt or completion; give it as text")
    return str(value) if isinstance(value, int) else value


def _parse_messages(value: object, name: str) -> list[tuple[Message, bool]]:
    """Return one message or a list of them, or the JSON of either, each with whether it may be scored."""
    parsed = parse_json(value, name, (list, dict))
    return list(map(parse_message, parsed if isinstance(parsed, list) else [parsed]))


def _build_conversation(
    kind: type[Conversation], context: list[Message], turns: list[tuple[Message, bool]], fields: Mapping[str, Any]
) -> Conversation:
    """Return the conversation in which the assistant's messages among `turns` are scored, and none of `context`."""
    history = parse_json(fields.get("history", []), "history", list) if kind is Instruction else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise CalibrantError("has a `history` that is not pairs of an instruction and its answer; give `messages`")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages = [*earlier, *context, *(message for message, _ in turns)]
    system = fields.get("system", fields.get("system_prompt"))
    if isinstance(system, str) and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    if len(messages) > _MAX_MESSAGES:
        raise CalibrantError(f"has more than the limit of {_MAX_MESSAGES:,} messages; split it")
    numbered = enumerate(turns, len(messages) - len(turns))
    replies = [index for index, (message, is_scored) in numbered if is_scored and message["role"] == "assistant"]
    variables = parse_json(fields.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
    if tools := parse_json(fields.get("tools", []), "tools", list):
        variables["tools"] = tools
    return kind(messages, replies, variables)


def parse_rows(outcomes: Array) -> list[Row]:
    """Return the rows that a user gives in Python."""
    rows: list[Row] = []
    for index, row in enumerate(outcomes):
        if isinstance(row, tuple) and holds_messages(row):
            row = {"messages": row}
        if isinstance(row, Mapping):
            try:
                layout = choose_layout({name: cell for name, cell in row.items() if cell is not None})
                row = row.get("text", row) if layout is None else parse_row(row, layout)
            except CalibrantError as error:
                raise CalibrantError(f"outcomes[{index}] {error}") from None
        if not isinstance(row, Row):
            raise CalibrantError(
                f"outcomes[{index}] is {quote(row)}; a language model scores strings, or dictionaries with "
                "`messages`, or with `prompt` and `completion`"
            )
        rows.append(row)
    return rows


def extract_slice_fields(outcomes: Array) -> dict[str, Array]:
    """Return the other fields of rows that are dictionaries, where they are plain categories."""

    def other_fields(row: object) -> dict[str, object]:
        if not isinstance(row, Mapping):
            return {}
        return {key: value for key, value in row.items() if key not in (*ROW_FIELDS, "text", CLASS)}

    columns = {
        name: factorise_field(values, name) for name, values in fields_from_records(map(other_fields, outcomes)).items()
    }
    return {
        name: column.column()
        for name, column in columns.items()
        if is_plain_category(name, column.values, len(outcomes))
    }
