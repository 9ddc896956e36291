"""What a language model is given: a text, a prompt with its completion, or a conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import CLASS, factorise_field, fields_from_records, is_plain_category

Message: TypeAlias = dict[str, Any]  # as a chat template takes it

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_IMAGE_FIELDS = ("image", "images")
ROW_FIELDS = (*MESSAGE_FIELDS, "prompt", "completion", "system", "tools", "chat_template_kwargs", *_IMAGE_FIELDS)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MAX_MESSAGES = 2000  # each reply is rendered with all that is before it

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion, as plain text. Its length is in characters."""

    prompt: str
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    def __str__(self) -> str:
        """Return all that it holds, for checksums."""
        return json.dumps([self.prompt, self.completion])


@dataclass(frozen=True, eq=False)
class Conversation:
    """Messages for a chat template. Its length is roughly in characters."""

    messages: list[Message]
    replies: list[int]  # the indices of the messages that are scored
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, and its own options

    def __len__(self) -> int:
        return sum(len(message["content"]) + 1 for message in self.messages)

    def __str__(self) -> str:
        """Return all that it holds, for checksums."""
        return json.dumps([self.messages, self.replies, self.variables], sort_keys=True, default=str)


Row: TypeAlias = str | Completion | Conversation


def leading_text(row: Row) -> str:
    """Return the text by which a user would recognise a row: for a conversation, what follows the system prompt."""
    if isinstance(row, Conversation):
        return next((str(message["content"]) for message in row.messages if message["role"] != "system"), "")
    return row if isinstance(row, str) else row.prompt + row.completion


def has_prompts(names: Mapping[str, object] | list[str]) -> bool:
    """Return whether fields of these names make a conversation or a completion."""
    return any(name in names for name in MESSAGE_FIELDS) or ("prompt" in names and "completion" in names)


def parse_rows(outcomes: Array) -> tuple[list[Row], tuple[str, ...]]:
    """Return the rows that a user gives in Python, with any note on how they were read."""
    rows: list[Row] = []
    notes: tuple[str, ...] = ()
    for index, row in enumerate(outcomes):
        if isinstance(row, tuple) and row and isinstance(row[0], Mapping):  # bare messages
            row = {"messages": row}
        if isinstance(row, Mapping) and isinstance(row.get("text"), str):
            if has_prompts(row):
                notes = ("Rows with a `text` were scored on all of it. To score only the replies, leave it out.",)
            row = row["text"]
        if isinstance(row, Mapping):
            try:
                row = parse_row(row)
            except CalibrantError as error:
                raise CalibrantError(f"outcomes[{index}] {error}") from None
        if not isinstance(row, Row):
            raise CalibrantError(
                f"outcomes[{index}] is {quote(row)}; a language model scores strings, or dictionaries with "
                "`messages`, or with `prompt` and `completion`"
            )
        rows.append(row)
    return rows, notes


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


def parse_row(fields: Mapping[str, object]) -> Completion | Conversation:
    """Return a row as a completion or a conversation. Errors read "has ...", as the caller adds the row's name."""
    given = {name: fields[name] for name in ROW_FIELDS if not _is_missing(fields.get(name))}
    if any(name in given and not _is_empty_cell(given[name]) for name in _IMAGE_FIELDS):
        raise CalibrantError("has images, which the model would not see; only text can be scored")
    if name := next((name for name in MESSAGE_FIELDS if name in given), None):
        messages = _parse_messages(given[name], name)
        # Messages that open with the assistant's reply have their question in `prompt`.
        needs_prompt = "prompt" in given and bool(messages) and messages[0]["role"] == "assistant"
        context = _as_messages(given["prompt"], "prompt", role="user") if needs_prompt else []
        return _build_conversation(context, messages, given)
    if "prompt" not in given or "completion" not in given:
        raise CalibrantError("has no `messages`, nor both a `prompt` and a `completion`; fill it in or remove it")
    prompt = _integer_as_text(given["prompt"])
    completion = _integer_as_text(given["completion"])
    if isinstance(prompt, str) and isinstance(completion, str):
        if given.get("system"):
            raise CalibrantError(
                "has a `system`, for which a plain prompt has no place; put it into the prompt, or give `messages`"
            )
        return Completion(prompt, completion)
    if isinstance(prompt, bool | float) or isinstance(completion, bool | float):
        raise CalibrantError("has a number as its prompt or completion; give it as text")
    context = _as_messages(prompt, "prompt", role="user")
    return _build_conversation(context, _as_messages(completion, "completion", role="assistant"), given)


def _is_empty_cell(value: object) -> bool:
    """Return whether a value is empty text, an empty list, or an empty list as a CSV file writes it."""
    return str(value) in ("", "[]")


def _integer_as_text(value: object) -> object:
    """Return an answer such as 42 as text. A float or a boolean has several spellings, and so is left to be refused."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _is_missing(value: object) -> bool:
    """Return whether a value is None or NaN, as an empty cell of a table may be."""
    return value is None or (isinstance(value, float) and np.isnan(value))


def _to_json_types(value: object) -> Any:
    """Return a value as JSON would hold it. Arrow gives every message all the keys that any has, so None is dropped."""
    if isinstance(value, Mapping):
        return {key: _to_json_types(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_to_json_types, value))
    return value.item() if isinstance(value, np.generic) else value


def _parse_json(value: object, name: str, kind: type) -> Any:
    """Return the field `name` as a list or a dictionary, which a table may hold as the text of its JSON."""
    try:
        parsed = _to_json_types(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise CalibrantError(
            f"has {quote(value)} as its `{name}`, which is not a JSON {'list' if kind is list else 'object'}; "
            "save the data as JSON Lines or Parquet"
        )
    return parsed


def _build_conversation(context: list[Message], turns: list[Message], fields: Mapping[str, object]) -> Conversation:
    """Return the conversation in which the assistant's messages among `turns` are scored, and none of `context`."""
    system = fields.get("system")
    if system and isinstance(system, str) and all(message["role"] != "system" for message in context + turns):
        context = [{"role": "system", "content": system}, *context]
    messages = context + turns
    if len(messages) > _MAX_MESSAGES:
        raise CalibrantError(f"has more than the limit of {_MAX_MESSAGES:,} messages; split it")
    replies = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", 1)  # as in OpenAI's files for fine-tuning
        if index >= len(context) and message["role"] == "assistant" and weight != 0:
            replies.append(index)
    variables = _parse_json(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    tools = _parse_json(fields["tools"], "tools", list) if str(fields.get("tools", "")) else []
    if tools:
        variables["tools"] = tools
    return Conversation(messages, replies, variables)


def _as_messages(value: object, name: str, *, role: str) -> list[Message]:
    """Return a prompt or a completion as messages. Plain text is one message from `role`."""
    return _parse_messages([{"role": role, "content": value}] if isinstance(value, str) else value, name)


def _parse_messages(value: object, name: str) -> list[Message]:
    """Return the messages in a list, or in the text of its JSON. `name` is the field's, for error messages."""
    return [_parse_message(entry) for entry in _parse_json(value, name, list)]


def _parse_message(entry: object) -> Message:
    """Return a message in the form that chat templates take, with a standard role and its content as text."""
    if isinstance(entry, dict) and "from" in entry and "role" not in entry:  # ShareGPT
        entry = {"role": entry["from"], "content": entry.get("value"), "weight": entry.get("weight", 1)}
    if not isinstance(entry, dict) or "role" not in entry:
        raise CalibrantError(f"has the message {quote(entry)}; give each a `role` and a `content`")
    role = _ROLES.get(str(entry["role"]).strip().lower())
    if role is None:
        raise CalibrantError(
            f"has a message from {quote(entry['role'])}; the roles are system, user, assistant and tool"
        )
    content = entry.get("content")
    if content is None and "tool_calls" in entry:
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise CalibrantError(f"has a message whose content is {quote(content)}; only text can be scored")
    message = entry | {"role": role, "content": content}
    if reasoning := next((entry[key] for key in REASONING_KEYS if key in entry), None):
        message = dict.fromkeys(REASONING_KEYS, reasoning) | message  # each template reads one of these
    if calls := _parse_json(message.pop("tool_calls", None) or [], "tool_calls", list):
        message["tool_calls"] = list(map(_parse_tool_call, calls))
    return message


def _parse_tool_call(call: Any) -> Any:
    """Return a tool call with its `function`'s arguments as a dictionary, where a server wrote them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise CalibrantError(f"has the call {quote(call)}; give each of `tool_calls` a `name` and `arguments`")
    if function is call or not isinstance(function.get("arguments"), str):
        return call
    arguments = _parse_json(function["arguments"] or "{}", "arguments", dict)
    return call | {"function": function | {"arguments": arguments}}
