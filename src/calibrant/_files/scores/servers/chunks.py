"""Joining streamed chunks into whole replies, each with the place of its request in the file."""

from collections.abc import Iterator
from dataclasses import dataclass

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.servers.replies import CHAT, COMPLETIONS, LLAMACPP, OLLAMA, VLLM, Choice, Reply

# A stream that seems to have ended is kept for this many more tokens, as another choice or its usage may follow.
PATIENCE = 100_000
_MIXED = (
    "its stream names no request, and its count of tokens shows that requests are mixed or one was cut off; "
    "save each request in a file of its own"
)


@dataclass
class _Held:
    place: int
    reply: Reply
    recent: bool = True
    interrupted: bool = False  # an error came straight after its latest chunk

    @property
    def open(self) -> bool:
        """Whether it is a stream that has yet to end."""
        return self.reply.stream is not None and self.reply.streamed and not self.reply.finished


class Streams:
    """Takes replies and chunks in the order of the file, and gives back whole replies."""

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._streams: dict[str, _Held] = {}
        self._latest: _Held | None = None
        self._places = self._base = self._seen = 0
        self._slots: set[int] = set()

    def add(self, reply: Reply) -> None:
        self._seen += 1 + sum(len(choice.tokens) + len(choice.prompt) for choice in reply.choices.values())
        latest, self._latest = self._latest, None
        if not reply.server and reply.custom_id is None and latest is not None and latest.open:
            latest.interrupted = True  # an error names no request
            return
        held = None if reply.stream is None else self._streams.get(reply.stream)
        if held is not None and _continues(held, reply):
            if held.interrupted:  # so the error was another request's
                held.interrupted = False
                self._hold(Reply("", failed=True))
            _merge(held.reply, reply)
            held.recent = True
        elif reply.choices or reply.failed or reply.stream is None:
            held = self._hold(reply)
        self._latest = held

    def _hold(self, reply: Reply) -> _Held:
        held = _Held(self._place(reply.slot), reply)
        self._held.append(held)
        if reply.stream is not None:
            self._streams.pop(reply.stream, None)
            if reply.streamed or not reply.finished or (reply.named and not reply.usage):
                self._streams[reply.stream] = held
        return held

    def _place(self, slot: int | None) -> int:
        """The next place or, for requests that were sent together and answered in any order, that of the slot."""
        if slot is None or slot in self._slots:
            self._slots.clear()
        if not self._slots:
            self._base = self._places
        if slot is not None:
            self._slots.add(slot)
        place = self._base + max(slot or 0, 0)
        self._places = max(self._places, place + 1)
        return place

    def ready(self, ended: bool = False) -> Iterator[tuple[int, Reply]]:
        """The replies to which nothing more is expected, or all of them once the file has `ended`."""
        if self._seen < PATIENCE and not ended:
            return
        waiting, self._held, self._seen = sorted(self._held, key=lambda held: held.place), [], 0
        for held in waiting:
            stream = held.reply.stream or ""
            current = self._streams.get(stream) is held
            if current and not ended and (held.recent or held.open):
                held.recent = False
                self._held.append(held)
                continue
            if current:
                del self._streams[stream]
            held.reply.failed |= held.interrupted
            yield held.place, held.reply


def _continues(held: _Held, more: Reply) -> bool:
    """Whether a chunk belongs to the request before it, as ids can be missing or used again."""
    if (held.interrupted or held.reply.failed) and not more.named:
        return False
    for index, new in more.choices.items():
        if (old := held.reply.choices.get(index)) is None:
            continue
        if old.finish:
            # After its end a choice may only be named again, with its usage or a filter's verdict.
            if len(new.tokens) or len(new.prompt) or not (more.named and held.reply.streamed):
                return False
        elif _has_new_prompt(old, new):
            return False
        elif not more.named and more.server == LLAMACPP and not new.finish and _goes_back(old, new):
            if new.count != 1:
                raise CalibrantError(_MIXED)
            return False
    return True


def _has_new_prompt(old: Choice, new: Choice) -> bool:
    if len(new.prompt):
        return not new.prompt.starts_with(old.prompt)
    return new.tokens.first is not None and len(old.tokens) > 0


def _goes_back(old: Choice, new: Choice) -> bool:
    return bool(old.count and new.count and len(new.tokens) and new.count <= old.count)


def _merge(reply: Reply, more: Reply) -> None:
    if reply.server in (CHAT, COMPLETIONS) and more.server in (VLLM, LLAMACPP):
        reply.server = more.server
    reply.streamed, reply.failed, reply.usage = True, reply.failed or more.failed, more.usage or reply.usage
    for index, new in more.choices.items():
        old = reply.choices.setdefault(index, Choice())
        adds_up = new.count == len(old.tokens) + len(new.tokens)
        if new.may_repeat and not adds_up and new.tokens.starts_with(old.tokens):
            old.tokens = new.tokens
        else:
            old.tokens.extend(new.tokens)
        if len(new.prompt):
            old.prompt = new.prompt
        old.prompt_ids = old.prompt_ids or new.prompt_ids
        old.finish, old.count = new.finish or old.finish, new.count or old.count
        if not more.named and reply.server in (LLAMACPP, OLLAMA) and new.count and len(old.tokens) > new.count:
            raise CalibrantError(_MIXED)
