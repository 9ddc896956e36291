"""Chat templates: running one, and finding where it puts a reply (docs/methods.md#replies)."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from calibrant._base.arrays import encode_utf8
from calibrant._base.errors import CalibrantError
from calibrant._text.messages import REASONING_KEYS, Message, get_reasoning, list_functions, with_arguments_as_text

if TYPE_CHECKING:
    from jinja2 import Template

Render: TypeAlias = Callable[[list[Message], bool], str]  # the messages, and whether to add the next reply's header

_DATE = datetime(2025, 1, 1)  # some templates write one into the system prompt, and scores must not change overnight
_PLACEHOLDER = "CalibrantReply7f3a"
_LONGEST_HEADER = 200  # characters


def _raise_exception(message: str) -> NoReturn:
    """Stop the rendering. Chat templates call this to refuse a conversation."""
    raise ValueError(message)


def _to_json(value: object, **options: object) -> str:
    """Stand in for Jinja's `tojson` filter, without escaping HTML or, by default, characters beyond ASCII."""
    return json.dumps(value, **{"ensure_ascii": False, **options})  # type: ignore[arg-type]


@lru_cache(maxsize=8)
def _compile(template: str) -> "Template":
    """Compile a chat template in a sandbox, with the settings and functions that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_DATE.strftime)
    # transformers' `generation` block writes what is inside it, as a `with` does.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", template))


def render_template(template: str, variables: Mapping[str, object]) -> str:
    """Return what a template writes under transformers' conventions, but on a fixed date."""
    return _compile(template).render({"tools": None, "documents": None, **variables})


def render_with_calls(render: Callable[[Mapping[str, Any]], str], variables: Mapping[str, Any]) -> str:
    """Render messages with their calls of tools in the form that the template takes.

    Most templates take a call's arguments as a dictionary, and one that fails, or prints that as Python does, wants the
    text of their JSON. A few write a call only if its message's content is None.
    """
    functions = [function for message in variables["messages"] for function in list_functions(message)]
    if not functions:
        return render(variables)

    def render_arguments(messages: list[Message]) -> str:
        with suppress(Exception):  # A template is a program, and may raise anything.
            text = render({**variables, "messages": messages})
            if not any(repr(function["arguments"]) in text for function in functions if function["arguments"]):
                return text
        return render({**variables, "messages": list(map(with_arguments_as_text, messages))})

    texts = [render_arguments(variables["messages"])]
    with suppress(Exception):
        without_empty_content = [
            message | {"content": message["content"] or None} if "tool_calls" in message else message
            for message in variables["messages"]
        ]
        texts.append(render_arguments(without_empty_content))
    names = {str(function["name"]) for function in functions}
    return max(texts, key=lambda text: sum(map(text.count, names)))


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class RenderedReply(NamedTuple):
    """A conversation as far as one reply, whose own text is `text[start:end]`. What follows closes the turn."""

    text: str
    start: int
    end: int
    generation_start: int  # where the model takes over, which is before any space that the template puts before `start`
    shortened: bool  # whether the template left out some of the reply, such as its reasoning
    next_turn: str  # where nothing closes the turn: what the template writes for the message that follows
    own_bytes: int | None  # of its reasoning, content and calls, if the template sets those among its own markup


def last_reply(render: Render, messages: list[Message], following: Message | None) -> RenderedReply:
    """Render a conversation, and find its last message in the text. `following` is the message after that, if any.

    The template's own text before and after that reply, `head` and `tail`, is found by rendering a placeholder in its
    place. The second argument of `render` says whether to add the next reply's header.
    """
    *earlier, reply = messages
    text = render(messages, False)
    with_placeholder = [*earlier, {"role": "assistant", "content": _PLACEHOLDER}]
    try:
        stand_in = render(with_placeholder, False)
    except CalibrantError:  # A few templates take no reply without a key for its reasoning.
        with_placeholder[-1] |= dict.fromkeys(REASONING_KEYS, "")
        stand_in = render(with_placeholder, False)
    head, placeholder, tail = stand_in.rpartition(_PLACEHOLDER)
    if not placeholder:
        raise CalibrantError("its chat template does not write the assistant's replies")
    start = len(head) if text.startswith(head) else common_prefix_length(head, text)
    prompt = render(earlier, True) if earlier else head
    prompt_end = len(prompt) if text.startswith(prompt) else start
    if start < len(head):  # reasoning and calls of tools have a header of their own
        start = prompt_end
        if len(head) - start > _LONGEST_HEADER:
            raise CalibrantError("its chat template rewrites so much that the start of a reply cannot be found")
    elif get_reasoning(reply):  # The prompt may open the reasoning for the model.
        start = max(start, prompt_end)
    end = max(len(text) - len(tail) if text.endswith(tail) else len(text.rstrip()), start)
    next_turn = ""
    if not tail:
        following = following or {"role": "tool" if "tool_calls" in reply else "user", "content": "?"}
        if (continued := render([*messages, following], False)).startswith(text):
            next_turn = continued[len(text) :]
        else:  # The template writes a reply in another way once the conversation has gone on.
            continued = render([*with_placeholder, {"role": "user", "content": "?"}], False)
            _, _, next_turn = continued.rpartition(_PLACEHOLDER)
    return RenderedReply(
        text=text,
        start=start,
        end=end,
        generation_start=prompt_end if text[prompt_end:start].isspace() else start,
        shortened=_is_shortened(reply, text[start:end]),
        next_turn=next_turn,
        own_bytes=_count_own_bytes(reply, text[start:end]),
    )


def _count_own_bytes(reply: Message, written: str) -> int | None:
    """Return the bytes that were written of a reply's reasoning, content and calls, or None if it has only content."""
    reasoning, functions = get_reasoning(reply).strip(), list_functions(reply)
    if not reasoning and not functions:
        return None
    texts = [
        text for text in (reasoning, reply["content"].strip()) if _strip_formatting(text) in _strip_formatting(written)
    ]
    texts += [
        call["name"] + json.dumps(call["arguments"], ensure_ascii=False)
        for call in functions
        if call["name"] in written
    ]
    return len(encode_utf8("".join(texts)))


def omits_any_reply_part(messages: list[Message], written: str) -> bool:
    """Return whether a whole conversation was written without some reply's reasoning, content or calls of tools."""
    stripped = _strip_formatting(written)
    return any(
        _omits_a_tool_call(message, written) or any(part not in stripped for part in _reasoning_and_content(message))
        for message in messages
        if message["role"] == "assistant"
    )


def _is_shortened(reply: Message, written: str) -> bool:
    """Return whether what was written for one reply lacks any of its characters or calls of tools."""
    missing = Counter("".join(_reasoning_and_content(reply))) - Counter(written)
    return bool(missing) or _omits_a_tool_call(reply, written)


def _omits_a_tool_call(reply: Message, written: str) -> bool:
    """Return whether the name of any tool that the reply calls is missing from what was written."""
    return any(str(function["name"]) not in written for function in list_functions(reply))


def _reasoning_and_content(reply: Message) -> tuple[str, str]:
    """Return a reply's reasoning and its content, each without white space or `think` tags."""
    return _strip_formatting(get_reasoning(reply)), _strip_formatting(reply["content"])


def _strip_formatting(text: str) -> str:
    """Return a text without the spaces and tags that a template may change."""
    return re.sub(r"\s|</?think>", "", text)
