"""Joining the streamed events of OpenAI's Responses API, which give each token several times."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from calibrant._files.scores.servers.replies import RESPONSES, Choice, Reply, is_error, parse_response
from calibrant._files.scores.servers.tokens import Record, TokenList, parse_objects

_TEXT_EVENTS = ("response.output_text.delta", "response.output_text.done")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def is_event(record: Record) -> bool:
    kind = record.get("type")
    return isinstance(kind, str) and kind.startswith("response.")


@dataclass
class _OutputItem:
    """The tokens that have been streamed so far for one of a response's output items."""

    response_id: str | None  # that of the latest response when the item began, as its events name none
    parts: dict[int, TokenList] = field(default_factory=dict)  # by content index


class EventJoiner:
    """A buffer that makes one reply of each response, from its final object or, if that has no tokens, its deltas."""

    def __init__(self) -> None:
        # For each response that has not ended, by id, this says whether an error has come since it began.
        self._open_responses: dict[str | None, bool] = {}
        self._items: dict[str, _OutputItem] = {}

    def accepts(self, record: Record) -> bool:
        """Return whether the record is an event, or the first error since the latest open response began."""
        if record.get("type") == "error" or is_error(record):
            latest_has_failed = next(reversed(self._open_responses.values()), True)
            return not latest_has_failed
        return is_event(record)

    def add(self, record: Record) -> Reply | None:
        """Add a record that `accepts` allows, and return the reply that it ends, if any."""
        kind = record.get("type")
        latest_id = next(reversed(self._open_responses), None)
        if not is_event(record):
            self._open_responses[latest_id] = True
        elif kind == "response.created":
            self._open_responses[str(record["response"].get("id"))] = False
        elif kind in _TEXT_EVENTS:
            self._add_text(record, latest_id)
        elif kind in _FINAL_EVENTS:
            return self._end_response(record["response"], failed=kind == "response.failed")
        return None

    def _add_text(self, event: Record, response_id: str | None) -> None:
        """Add a delta's tokens to its part, or replace them by those that the part's last event lists."""
        self._open_responses.setdefault(response_id, False)
        item = self._items.setdefault(str(event.get("item_id")), _OutputItem(response_id))
        index = int(event.get("content_index") or 0)
        tokens = parse_objects("logprobs", event.get("logprobs"))
        if event["type"].endswith("delta"):
            item.parts.setdefault(index, TokenList()).extend(tokens)
        elif len(tokens):
            item.parts[index] = tokens

    def _end_response(self, response: Record, *, failed: bool) -> Reply:
        """Return a finished response's reply, with the streamed tokens if its final object lists none."""
        response_id: str | None = str(response.get("id"))
        if response_id not in self._open_responses:
            response_id = None  # Tokens that came with no `response.created` are kept under None.
        listed_ids = dict.fromkeys(str(item.get("id")) for item in response.get("output") or ())
        item_ids = [item_id for item_id in listed_ids if item_id in self._items] or self._list_items(response_id)
        streamed_tokens = self._take_tokens(item_ids)
        if response_id is not None or not self._list_items(None):
            self._open_responses.pop(response_id, None)
        reply = parse_response(response)
        if not len(reply.choices[0].tokens):
            reply.choices[0].tokens = streamed_tokens
        reply.is_streamed = True
        reply.failed |= failed
        return reply

    def _list_items(self, response_id: str | None) -> list[str]:
        return [item_id for item_id, item in self._items.items() if item.response_id == response_id]

    def _take_tokens(self, item_ids: list[str]) -> TokenList:
        """Remove these items, and return all their tokens."""
        tokens = TokenList()
        for item_id in item_ids:
            for part in self._items.pop(item_id).parts.values():
                tokens.extend(part)
        return tokens

    def take_unfinished(self) -> Iterator[Reply]:
        """Yield a reply for each response that the end of the file has cut off."""
        # Where responses were interleaved, an item may have been put down to one that has since ended without it.
        orphans = [item_id for item_id, item in self._items.items() if item.response_id not in self._open_responses]
        for response_id, failed in self._open_responses.items():
            item_ids = self._list_items(response_id)
            if not item_ids and orphans:
                item_ids = [orphans.pop(0)]
            yield Reply(RESPONSES, {0: Choice(self._take_tokens(item_ids))}, is_streamed=True, failed=failed)
