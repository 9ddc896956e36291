"""Chat templates: running one, and finding where it puts a reply (docs/methods.md#replies)."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

from calibrant._base.errors import CalibrantError
from calibrant._text.rows import REASONING_KEYS, Message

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
    next_turn: str  # where nothing closes the turn: what the template would write if the user went on


def last_reply(render: Render, messages: list[Message]) -> RenderedReply:
    """Render a conversation, and find its last message in the text.

    The template's own text before and after that reply, `head` and `tail`, is found by rendering a placeholder in its
    place. The second argument of `render` says whether to add the next reply's header.
    """
    *earlier, reply = messages
    text = render(messages, False)
    with_placeholder = [*earlier, {"role": "assistant", "content": _PLACEHOLDER}]
    head, placeholder, tail = render(with_placeholder, False).rpartition(_PLACEHOLDER)
    if not placeholder:
        raise CalibrantError("its chat template does not write the assistant's replies")
    start = len(head) if text.startswith(head) else common_prefix_length(head, text)
    prompt = render(earlier, True) if earlier else head
    prompt_end = len(prompt) if text.startswith(prompt) else start
    if start < len(head):  # reasoning and calls of tools have a header of their own
        start = prompt_end
        if len(head) - start > _LONGEST_HEADER:
            raise CalibrantError("its chat template rewrites so much that the start of a reply cannot be found")
    end = max(len(text) - len(tail) if text.endswith(tail) else len(text.rstrip()), start)
    next_turn = ""
    if not tail:
        continued = render([*with_placeholder, {"role": "user", "content": "?"}], False)
        _, _, next_turn = continued.rpartition(_PLACEHOLDER)
    return RenderedReply(
        text=text,
        start=start,
        end=end,
        generation_start=prompt_end if text[prompt_end:start].isspace() else start,
        shortened=_is_shortened(reply, text[start:end]),
        next_turn=next_turn,
    )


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
    calls = (call.get("function", call) for call in reply.get("tool_calls", ()))
    return any(str(call.get("name", "")) not in written for call in calls)


def _reasoning_and_content(reply: Message) -> tuple[str, str]:
    """Return a reply's reasoning and its content, each without white space or `think` tags."""
    reasoning = next((reply[key] for key in REASONING_KEYS if isinstance(reply.get(key), str)), "")
    return _strip_formatting(reasoning), _strip_formatting(reply["content"])


def _strip_formatting(text: str) -> str:
    """Return a text without the spaces and tags that a template may change."""
    return re.sub(r"\s|</?think>", "", text)
