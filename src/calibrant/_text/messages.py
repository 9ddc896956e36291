"""Reading one chat message, in any of the layouts that trainers take, into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from calibrant._base.errors import CalibrantError, quote

Message: TypeAlias = dict[str, Any]  # as a chat template takes it

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
# The keys by which trainers leave a reply out, each with the value that does so.
_MASK_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight", "step_loss_mask", "train", "training"), 0),
    "masked": 1,
}
_PARTIAL_MASK_KEYS = ("train_detail", "loss_scale")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")


class Arguments(dict[str, Any]):
    """A call's arguments, which remember the text that they were written as, for a template that wants that."""

    text: str | None = None

    def as_text(self) -> str:
        return json.dumps(self, ensure_ascii=False) if self.text is None else self.text


def _to_json_types(value: object, *, drop_nulls: bool) -> Any:
    """Return a value as JSON would hold it."""
    if isinstance(value, Mapping):
        kept = ((key, entry) for key, entry in value.items() if entry is not None or not drop_nulls)
        return {key: _to_json_types(entry, drop_nulls=drop_nulls) for key, entry in kept}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_json_types(entry, drop_nulls=drop_nulls) for entry in value]
    return value.item() if isinstance(value, np.generic) else value


def parse_json(value: object, name: str, kind: type | tuple[type, ...]) -> Any:
    """Return the field `name` as a list or a dictionary, which a table may hold as the text of its JSON.

    Arrow gives every object in a column all the keys that any has, so nulls are dropped, except from the text of JSON.
    """
    try:
        parsed = json.loads(value) if isinstance(value, str) else _to_json_types(value, drop_nulls=True)
        if isinstance(value, str) and isinstance(parsed, str):  # It was encoded twice.
            parsed = json.loads(parsed)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        expected = "object" if kind is dict else "list"
        raise CalibrantError(f"has {quote(value)} as its `{name}`, which is not a JSON {expected}; write it as JSON")
    return parsed


def parse_message(entry: object) -> tuple[Message, bool]:
    """Return a message with a standard role and its content as text, and whether its keys let it be scored."""
    if not isinstance(entry, dict) or not {"role", "from"} & entry.keys():
        raise CalibrantError(f"has the message {quote(entry)}; give each a `role` and a `content`")
    message = {key: value for key, value in entry.items() if value is not None}
    if "role" not in message:  # ShareGPT
        message = {"role": message.pop("from", None), "content": message.pop("value", None)} | message
    sender = str(message["role"]).strip().lower()
    if sender not in _ROLES:
        raise CalibrantError(f"has a message from {quote(sender)}; the roles are system, user, assistant and tool")
    is_scored = _pop_mask(message)

    content = message.get("content")
    calls = list(parse_json(message.pop("tool_calls", None) or [], "tool_calls", list))
    calls += [message.pop("function_call")] if "function_call" in message else []
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if isinstance(content, list):
        content, more_reasoning, more_calls = _split_parts(content)
        reasoning = reasoning or more_reasoning
        calls += more_calls
    if sender == "function_call":
        written = parse_json(content, "function_call", (list, dict))
        calls += written if isinstance(written, list) else [written]
        content = ""
    if content is None and (calls or "tool_calls" in entry):
        content = ""
    if not isinstance(content, str):
        raise CalibrantError(f"has a message whose content is {quote(content)}; only text can be scored")

    message |= {"role": _ROLES[sender], "content": content}
    if reasoning:
        message = dict.fromkeys(REASONING_KEYS, reasoning) | message  # Each template reads one of these.
    if calls:
        message["tool_calls"] = list(map(_parse_call, calls))
    return message, is_scored


def _pop_mask(message: Message) -> bool:
    """Remove the keys that say whether a message is scored, and return whether it is."""
    for key in message.keys() & _PARTIAL_MASK_KEYS:
        raise CalibrantError(f"has a message with `{key}`, and a reply is scored whole or not at all; remove that key")
    values = {key: message.pop(key) for key in _MASK_KEYS if key in message}
    for key, value in values.items():
        if value not in (0, 1):
            raise CalibrantError(f"has a message whose `{key}` is {quote(value)}; give 1 or 0, as replies count alike")
    return all(value != _MASK_KEYS[key] for key, value in values.items())


def _split_parts(parts: list[Any]) -> tuple[str, str, list[Any]]:
    """Return the text, the reasoning and the calls in a message's content that comes in typed parts."""
    texts = {"text": "", "reasoning": ""}
    calls = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        value = next((fields[key] for key in ("text", "value", "content", kind) if fields.get(key) is not None), None)
        if kind in _CALL_PARTS:
            calls.append(fields if value is None else parse_json(value, kind, dict))
        elif kind in (*_TEXT_PARTS, *_REASONING_PARTS) and isinstance(value, str):
            texts["text" if kind in _TEXT_PARTS else "reasoning"] += value
        else:
            raise CalibrantError(f"has a message with a part of the type {quote(kind)}; only text can be scored")
    return texts["text"], texts["reasoning"], calls


def _parse_call(call: Any) -> Message:
    """Return a call of a tool in OpenAI's layout, with its arguments as a dictionary."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise CalibrantError(f"has the call {quote(call)}; give each of `tool_calls` a `name` and `arguments`")
    written: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    arguments = Arguments(parse_json(written, "arguments", dict) if isinstance(written, str) else written)
    if isinstance(written, str) and not written.startswith('"'):
        arguments.text = written
    if function is not call:
        return dict(call) | {"function": function | {"arguments": arguments}}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": call["name"], "arguments": arguments}}


def with_arguments_as_text(message: Message) -> Message:
    """Return a message whose calls have their arguments as the text of JSON."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": call["function"]["arguments"].as_text()}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def get_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")


def list_functions(message: Message) -> list[Message]:
    """Return the name and the arguments of each call in a message."""
    return [call["function"] for call in message.get("tool_calls", ())]
