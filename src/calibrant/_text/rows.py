"""What a language model is given: a text, a prompt with its completion, or a conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import CLASS, are_short, coded, from_records

Message: TypeAlias = dict[str, Any]  # as a chat template takes it

MESSAGES = ("messages", "conversations", "conversation")
_IMAGES = ("image", "images")
FIELDS = (*MESSAGES, "prompt", "completion", "system", "tools", "chat_template_kwargs", *_IMAGES)
REASONING = ("reasoning_content", "reasoning", "thinking")
MOST_MESSAGES = 2000  # each reply is rendered with all that is before it

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    def __str__(self) -> str:
        """All that it holds, for checksums."""
        return json.dumps([self.prompt, self.completion])


@dataclass(frozen=True, eq=False)
class Conversation:
    messages: list[Message]
    replies: list[int]  # the places of the messages that are scored
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, and its own options

    def __len__(self) -> int:
        return sum(len(message["content"]) + 1 for message in self.messages)

    def __str__(self) -> str:
        """All that it holds, for checksums."""
        return json.dumps([self.messages, self.replies, self.variables], sort_keys=True, default=str)


Row: TypeAlias = str | Completion | Conversation


def opening_of(row: Row) -> str:
    """What a user would know it by."""
    if isinstance(row, Conversation):
        return next((str(message["content"]) for message in row.messages if message["role"] != "system"), "")
    return row if isinstance(row, str) else row.prompt + row.completion


def has_prompts(names: Mapping[str, object] | list[str]) -> bool:
    """Whether fields of these names make a conversation or a completion."""
    return any(name in names for name in MESSAGES) or ("prompt" in names and "completion" in names)


def rows_of(outcomes: Array) -> tuple[list[Row], tuple[str, ...]]:
    """The rows that a user gives in Python, with any note on how they were read."""
    rows: list[Row] = []
    notes: tuple[str, ...] = ()
    for index, item in enumerate(outcomes):
        if isinstance(item, tuple) and item and isinstance(item[0], Mapping):
            item = {"messages": item}
        if isinstance(item, Mapping) and isinstance(item.get("text"), str):
            if has_prompts(item):
                notes = ("Rows with a `text` were scored on all of it. To score only the replies, leave it out.",)
            item = item["text"]
        if isinstance(item, Mapping):
            try:
                item = row_of(item)
            except CalibrantError as error:
                raise CalibrantError(f"outcomes[{index}] {error}") from None
        if not isinstance(item, Row):
            raise CalibrantError(
                f"outcomes[{index}] is {quote(item)}; a language model scores strings, or dictionaries with "
                "`messages`, or with `prompt` and `completion`"
            )
        rows.append(item)
    return rows, notes


def short_fields(outcomes: Array) -> dict[str, Array]:
    """What else those rows hold, that they can be sliced by."""
    own = (
        {key: value for key, value in item.items() if key not in (*FIELDS, "text", CLASS)}
        if isinstance(item, Mapping)
        else {}
        for item in outcomes
    )
    found = {name: coded(values, name) for name, values in from_records(own).items()}
    return {name: field.column() for name, field in found.items() if are_short(field.values)}


def row_of(fields: Mapping[str, object]) -> Completion | Conversation:
    """One row of data. An error's message goes on from the row's name."""
    given = {name: value for name in FIELDS if not _is_missing(value := fields.get(name))}
    if any(str(given.get(name, "")) not in ("", "[]") for name in _IMAGES):
        raise CalibrantError("has images, which the model would not see; only text can be scored")
    if name := next((name for name in MESSAGES if name in given), None):
        messages = _messages(given[name], name)
        unprompted = "prompt" in given and bool(messages) and messages[0]["role"] == "assistant"
        return _conversation(_side(given["prompt"], "prompt", "user") if unprompted else [], messages, given)
    if "prompt" not in given or "completion" not in given:
        raise CalibrantError("has no `messages`, nor both a `prompt` and a `completion`; fill it in or remove it")
    prompt, completion = (str(part) if type(part) is int else part for part in (given["prompt"], given["completion"]))
    if isinstance(prompt, str) and isinstance(completion, str):
        if given.get("system"):
            raise CalibrantError(
                "has a `system`, for which a plain prompt has no place; put it into the prompt, or give `messages`"
            )
        return Completion(prompt, completion)
    if isinstance(prompt, int | float) or isinstance(completion, int | float):
        raise CalibrantError("has a number as its prompt or completion; give it as text")
    return _conversation(_side(prompt, "prompt", "user"), _side(completion, "completion", "assistant"), given)


def _side(value: object, name: str, role: str) -> list[Message]:
    """A prompt or a completion as messages."""
    return _messages([{"role": role, "content": value}] if isinstance(value, str) else value, name)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and np.isnan(value))


def _plain(value: object) -> Any:
    """As JSON would hold it. Arrow gives every message all the keys that any has, so those of None go."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _parsed(value: object, name: str, kind: type) -> Any:
    """A list or a dictionary, which a table may hold as the text of its JSON."""
    try:
        found = _plain(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        raise CalibrantError(
            f"has {quote(value)} as its `{name}`, which is not a JSON {'list' if kind is list else 'object'}; "
            "save the data as JSON Lines or Parquet"
        )
    return found


def _conversation(prompt: list[Message], rest: list[Message], given: Mapping[str, object]) -> Conversation:
    system = given.get("system")
    if system and isinstance(system, str) and all(message["role"] != "system" for message in prompt + rest):
        prompt = [{"role": "system", "content": system}, *prompt]
    messages = prompt + rest
    if len(messages) > MOST_MESSAGES:
        raise CalibrantError(f"has more than the limit of {MOST_MESSAGES:,} messages; split it")
    weighted = [message.pop("weight", 1) != 0 for message in messages]  # as in OpenAI's files for fine-tuning
    replies = [at for at in range(len(prompt), len(messages)) if messages[at]["role"] == "assistant" and weighted[at]]
    variables = _parsed(given.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    if len(tools := _parsed(given["tools"], "tools", list) if len(str(given.get("tools", ""))) else []):
        variables["tools"] = tools
    return Conversation(messages, replies, variables)


def _messages(value: object, name: str) -> list[Message]:
    return [_message(item) for item in _parsed(value, name, list)]


def _message(item: object) -> Message:
    if isinstance(item, dict) and "from" in item and "role" not in item:  # ShareGPT
        item = {"role": item["from"], "content": item.get("value"), "weight": item.get("weight", 1)}
    if not isinstance(item, dict) or "role" not in item:
        raise CalibrantError(f"has the message {quote(item)}; give each a `role` and a `content`")
    role, content = _ROLES.get(str(item["role"]).strip().lower()), item.get("content")
    if role is None:
        raise CalibrantError(
            f"has a message from {quote(item['role'])}; the roles are system, user, assistant and tool"
        )
    if content is None and "tool_calls" in item:
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise CalibrantError(f"has a message whose content is {quote(content)}; only text can be scored")
    message = item | {"role": role, "content": content}
    if reasoning := next((item[key] for key in REASONING if key in item), None):
        message = dict.fromkeys(REASONING, reasoning) | message  # each template reads one of these
    if calls := _parsed(message.pop("tool_calls", None) or [], "tool_calls", list):
        message["tool_calls"] = list(map(_call, calls))
    return message


def _call(call: Any) -> Any:
    """Servers write a call's arguments as the text of their JSON, and templates take them as a dictionary."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise CalibrantError(f"has the call {quote(call)}; give each of `tool_calls` a `name` and `arguments`")
    if function is call or not isinstance(function.get("arguments"), str):
        return call
    return call | {"function": function | {"arguments": _parsed(function["arguments"] or "{}", "arguments", dict)}}
