"""The JSON values in what a server sent: JSON, JSON Lines or server-sent events."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from calibrant._base.errors import CalibrantError, quote
from calibrant._files.open.streams import MAX_LINE, File

_FIELDS = ("data:", "event:", "id:", "retry:", "error:", ":")
_END = "[DONE]"


def holds_events(file: File) -> bool:
    """Whether it is server-sent events, whatever its name. A refused request among them is a line of plain JSON."""
    if file.kind != "text":
        return False
    for line in islice(filter(str.strip, file.lines()), 1000):
        if line.startswith(("data:", "error:")):
            return line.partition(":")[2].lstrip().startswith(("{", _END))
        if not line.startswith((*_FIELDS, '{"error"')):
            return False
    return False


def values(file: File) -> Iterator[tuple[str, Any]]:
    """Each value, with words for where it is. A list gives its items."""
    if not holds_events(file):
        records = file.records()
        first = list(islice(records, 1))
        if not first or not first[0][0].startswith("line"):
            yield from chain(first, records)
            return
    for where, value in _by_line(file):
        if isinstance(value, list):
            yield from ((f"{where}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield where, value


def _by_line(file: File) -> Iterator[tuple[str, Any]]:
    """Lines of JSON and events. The blank lines between events may be gone, as many clients drop them."""
    lines, event = enumerate(file.lines(), 1), ""
    for number, line in lines:
        name, text = "", line
        if line.startswith(_FIELDS):
            name, _, text = line.partition(":")
        if name == "event" or not line.strip():
            event = text.strip()
        if name in ("event", "id", "retry") or line.startswith(":") or text.strip() in ("", _END):
            continue
        if "error" in (name, event):
            yield f"line {number}", {"error": text}
        elif event != "ping":
            yield f"line {number}", _parse(text, number, lines if name else None)
        event = ""


def _parse(text: str, number: int, more: Iterator[tuple[int, str]] | None) -> Any:
    """The value that starts on a line. That of an event may go on over `more` lines."""
    try:
        return json.loads(text)
    except RecursionError:
        raise CalibrantError(f"line {number} is nested past the limit of about 1,000 levels; flatten it") from None
    except ValueError as error:
        if more is not None and (rest := _rest_of_event(more)):
            return _parse(f"{text}\n{rest}", number, None)
        why = error.msg if isinstance(error, json.JSONDecodeError) else f"{quote(text)} holds too long a number"
        raise CalibrantError(f"line {number} is not JSON ({why}); mend or remove that line") from error


def _rest_of_event(lines: Iterator[tuple[int, str]]) -> str:
    parts, size = [], 0
    for _, line in lines:
        size += len(line)
        if not line.strip() or size > MAX_LINE:
            break
        if line.startswith("data:"):
            parts.append(line.removeprefix("data:"))
    return "\n".join(parts)
