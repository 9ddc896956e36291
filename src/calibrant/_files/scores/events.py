"""The JSON values in what a server sent, which may be JSON, JSON Lines or server-sent events."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from calibrant._files.open.streams import MAX_LINE, InputFile, parse_json_lines

_EVENT_FIELDS = ("data:", "event:", "id:", "retry:", "error:", ":")  # The last starts a comment.
_END_OF_STREAM = "[DONE]"


def holds_events(file: InputFile) -> bool:
    """Return whether a file holds server-sent events, whatever its name.

    A refused request among the events is a line of plain JSON.
    """
    if file.kind != "text":
        return False
    for line in islice(filter(str.strip, file.lines()), 1000):
        if line.startswith(("data:", "error:")):
            return line.partition(":")[2].lstrip().startswith(("{", _END_OF_STREAM))
        if not line.startswith((*_EVENT_FIELDS, '{"error"')):
            return False
    return False


def read_json_values(file: InputFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, value) for each JSON value, or for each item of one that is a list.

    The location, such as "line 3", is for error messages.
    """
    if not holds_events(file) and not file.is_json_lines:
        yield from file.records()
        return
    # Replies are full of small integers, which the plain decoder reads fastest.
    for location, value in parse_json_lines(_extract_payloads(file), decode=json.loads):
        if isinstance(value, list):
            for number, element in enumerate(value, 1):
                yield f"{location}, item {number}", element
        else:
            yield location, value


def _extract_payloads(file: InputFile) -> Iterator[tuple[int, str, Iterable[str]]]:
    """Yield (line number, JSON text, later lines of the same event) for each event or plain line.

    An error becomes {"error": text}, and comments and pings are skipped. The blank lines between events may be gone, as
    many clients drop them.
    """
    lines = enumerate(file.lines(), 1)
    event_type = ""
    for number, line in lines:
        field, text = "", line
        if line.startswith(_EVENT_FIELDS):
            field, _, text = line.partition(":")
        if field == "event" or not line.strip():
            event_type = text.strip()
        if field in ("event", "id", "retry") or line.startswith(":") or text.strip() in ("", _END_OF_STREAM):
            continue
        if "error" in (field, event_type):
            yield number, json.dumps({"error": text}), ()
        elif event_type != "ping":
            continuation = _read_rest_of_event(lines) if field == "data" else ()
            yield number, text, continuation
        event_type = ""


def _read_rest_of_event(lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    """Yield the data on the next lines, up to the blank line that ends the event."""
    size = 0
    for _, line in lines:
        size += len(line)
        if not line.strip() or size > MAX_LINE:
            return
        if line.startswith("data:"):
            yield line.removeprefix("data:")
