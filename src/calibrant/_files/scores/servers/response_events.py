"""The events of OpenAI's Responses API, which give each token several times."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from calibrant._files.scores.servers.replies import RESPONSES, Choice, Reply, is_error, response_of
from calibrant._files.scores.servers.tokens import Record, TokenList, from_objects

_ENDS = ("response.completed", "response.incomplete", "response.failed")


def is_event(record: Record) -> bool:
    kind = record.get("type")
    return isinstance(kind, str) and kind.startswith("response.")


@dataclass
class _Item:
    owner: str | None  # the latest response when it began, as its events name none
    parts: dict[int, TokenList] = field(default_factory=dict)


class ResponseEvents:
    """Makes one reply of each response: from its final object or, where that has no tokens, from its deltas."""

    def __init__(self) -> None:
        self._open: dict[str | None, bool] = {}  # whether an error has followed its start
        self._items: dict[str, _Item] = {}

    def takes(self, record: Record) -> bool:
        """Whether it is an event, or the first error since the latest response began."""
        if record.get("type") == "error" or is_error(record):
            return not next(reversed(self._open.values()), True)
        return is_event(record)

    def add(self, record: Record) -> Reply | None:
        """The reply that this event ends, if any."""
        kind, latest = record.get("type", "error"), next(reversed(self._open), None)
        if not is_event(record):
            self._open[latest] = True
        elif kind == "response.created":
            self._open[str(record["response"].get("id"))] = False
        elif kind in ("response.output_text.delta", "response.output_text.done"):
            self._open.setdefault(latest, False)
            item = self._items.setdefault(str(record.get("item_id")), _Item(latest))
            index, tokens = int(record.get("content_index") or 0), from_objects("logprobs", record.get("logprobs"))
            if kind.endswith("delta"):
                item.parts.setdefault(index, TokenList()).extend(tokens)
            elif len(tokens):
                item.parts[index] = tokens
        elif kind in _ENDS:
            return self._end(record["response"], kind == "response.failed")
        return None

    def _end(self, response: Record, failed: bool) -> Reply:
        name = str(response.get("id"))
        owner = name if name in self._open else None
        listed = dict.fromkeys(str(item.get("id")) for item in response.get("output") or ())
        streamed = self._tokens([item for item in listed if item in self._items] or self._owned_by(owner))
        if owner is not None or not self._owned_by(None):
            self._open.pop(owner, None)
        reply = response_of(response)
        if not len(reply.choices[0].tokens):
            reply.choices[0].tokens = streamed
        reply.streamed, reply.failed = True, reply.failed or failed
        return reply

    def _owned_by(self, owner: str | None) -> list[str]:
        return [name for name, item in self._items.items() if item.owner == owner]

    def _tokens(self, names: list[str]) -> TokenList:
        tokens = TokenList()
        for name in names:
            for part in self._items.pop(name).parts.values():
                tokens.extend(part)
        return tokens

    def unfinished(self) -> Iterator[Reply]:
        """What the end of the file has cut off."""
        # Where responses were interleaved, an item's owner may have ended with other items.
        strays = [name for name, item in self._items.items() if item.owner not in self._open]
        for owner, failed in self._open.items():
            names = self._owned_by(owner)
            if not names and strays:
                names = [strays.pop(0)]
            yield Reply(RESPONSES, {0: Choice(self._tokens(names))}, streamed=True, failed=failed)
