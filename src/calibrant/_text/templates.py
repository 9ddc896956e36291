"""Chat templates: running one, and finding where it puts a reply (docs/methods.md#replies)."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

from calibrant._base.errors import CalibrantError
from calibrant._text.rows import REASONING, Message

if TYPE_CHECKING:
    from jinja2 import Template

Render: TypeAlias = Callable[[list[Message], bool], str]  # the messages, and whether to add the next reply's header

_DATE = datetime(2025, 1, 1)  # some templates write one into the system prompt, and scores must not change overnight
_MARK = "CalibrantReply7f3a"
_LONGEST_HEADER = 200  # characters


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: object) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})  # type: ignore[arg-type]


@lru_cache(maxsize=8)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime)
    # transformers' `generation` block writes what is inside it, as a `with` does.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", template))


def rendered(template: str, variables: Mapping[str, object]) -> str:
    """What a template writes under transformers' conventions, but on a fixed date."""
    return _compiled(template).render({"tools": None, "documents": None, **variables})


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """That of the start that two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class RenderedReply(NamedTuple):
    """A conversation as far as one reply, whose own text is `text[start:end]`. What follows closes the turn."""

    text: str
    start: int
    end: int
    opening: int  # where the model takes over, which is before any space that the template puts before the reply
    shortened: bool  # whether the template left out some of it, such as its reasoning
    following: str  # where nothing closes the turn: what the template would write if the user went on


def last_reply(render: Render, messages: list[Message]) -> RenderedReply:
    """The template's own text around a reply is found by rendering a mark in the reply's place."""
    *before, reply = messages
    text = render(messages, False)
    marked = [*before, {"role": "assistant", "content": _MARK}]
    head, found, tail = render(marked, False).rpartition(_MARK)
    if not found:
        raise CalibrantError("its chat template does not write the assistant's replies")
    start = len(head) if text.startswith(head) else shared_length(head, text)
    prompt = render(before, True) if before else head
    opening = len(prompt) if text.startswith(prompt) else start
    if start < len(head):  # reasoning and calls of tools have a header of their own
        start = opening
        if len(head) - start > _LONGEST_HEADER:
            raise CalibrantError("its chat template rewrites so much that the start of a reply cannot be found")
    opening = opening if text[opening:start].isspace() else start
    end = max(len(text) - len(tail) if text.endswith(tail) else len(text.rstrip()), start)
    following = "" if tail else render([*marked, {"role": "user", "content": "?"}], False).rpartition(_MARK)[2]
    return RenderedReply(text, start, end, opening, _is_shortened(reply, text[start:end]), following)


def _said(reply: Message) -> list[str]:
    """Its reasoning and its content, without the spaces and tags that a template may change."""
    reasoning = next((part for key in REASONING if isinstance(part := reply.get(key), str)), "")
    return [_bare(reasoning), _bare(reply["content"])]


def _bare(text: str) -> str:
    return re.sub(r"\s|</?think>", "", text)


def _lacks_a_call(reply: Message, written: str) -> bool:
    calls = (call.get("function", call) for call in reply.get("tool_calls", ()))
    return any(str(call.get("name", "")) not in written for call in calls)


def _is_shortened(reply: Message, written: str) -> bool:
    return bool(Counter("".join(_said(reply))) - Counter(written)) or _lacks_a_call(reply, written)


def leaves_out(messages: list[Message], written: str) -> bool:
    """Whether a whole conversation was written without some part of a reply."""
    replies, bare = [message for message in messages if message["role"] == "assistant"], _bare(written)
    return any(_lacks_a_call(reply, written) or any(part not in bare for part in _said(reply)) for reply in replies)
