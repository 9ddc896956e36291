"""Joining streamed chunks into whole replies, each with the number of its request in the file."""

from collections.abc import Iterator
from dataclasses import dataclass

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.servers.replies import CHAT, COMPLETIONS, LLAMACPP, OLLAMA, VLLM, Choice, Reply

# A stream that seems to have ended is kept for this many more tokens, as another choice or its usage may follow.
FLUSH_TOKENS = 100_000
_MIXED_STREAMS = (
    "its stream names no request, and its count of tokens shows that requests are mixed or one was cut off; "
    "save each request in a file of its own"
)


@dataclass
class _PendingReply:
    """A reply to which more chunks may yet be added."""

    number: int  # of its request in the file
    reply: Reply
    is_recent: bool = True  # whether it has had a chunk since the last flush
    is_interrupted: bool = False  # whether an error came straight after its latest chunk

    @property
    def is_open(self) -> bool:
        """Whether it is a stream that has yet to end."""
        return self.reply.stream_key is not None and self.reply.is_streamed and not self.reply.is_finished


class ChunkJoiner:
    """A buffer that takes replies and chunks in the order of the file, and gives back whole replies."""

    def __init__(self) -> None:
        self._pending: list[_PendingReply] = []
        self._by_stream_key: dict[str, _PendingReply] = {}
        self._latest: _PendingReply | None = None  # the reply that the last record belonged to
        self._tokens_since_flush = 0
        self._next_number = 0
        # These two describe the latest group of requests that were sent together.
        self._group_start = 0
        self._group_slots: set[int] = set()

    def add(self, chunk: Reply) -> None:
        """Add a whole reply, a chunk of one, or an error."""
        self._tokens_since_flush += 1 + sum(
            len(choice.tokens) + len(choice.prompt) for choice in chunk.choices.values()
        )
        # An error names no request, so it is put down to the stream before it, unless that stream then goes on.
        is_bare_error = not chunk.server and chunk.custom_id is None
        if is_bare_error and self._latest is not None and self._latest.is_open:
            self._latest.is_interrupted = True
            self._latest = None
            return
        pending = None if chunk.stream_key is None else self._by_stream_key.get(chunk.stream_key)
        if pending is not None and _is_continuation(pending, chunk):
            if pending.is_interrupted:  # So the error was another request's.
                pending.is_interrupted = False
                self._queue_reply(Reply("", failed=True))
            _merge_chunk(pending.reply, chunk)
            pending.is_recent = True
        elif chunk.choices or chunk.failed or chunk.stream_key is None:
            pending = self._queue_reply(chunk)
        self._latest = pending

    def _queue_reply(self, reply: Reply) -> _PendingReply:
        """Give a reply its number and queue it. If more chunks may follow, file it under its stream key too."""
        pending = _PendingReply(self._assign_number(reply.slot), reply)
        self._pending.append(pending)
        if reply.stream_key is not None:
            self._by_stream_key.pop(reply.stream_key, None)
            usage_may_follow = reply.has_id and not reply.usage
            if reply.is_streamed or not reply.is_finished or usage_may_follow:
                self._by_stream_key[reply.stream_key] = pending
        return pending

    def _assign_number(self, slot: int | None) -> int:
        """Return the next request's number.

        Requests that were sent together come back in any order, so they are numbered by `slot`, their index in that
        group. A slot that is None or has been seen starts a new group.
        """
        if slot is None or slot in self._group_slots:
            self._group_slots.clear()
        if not self._group_slots:
            self._group_start = self._next_number
        if slot is not None:
            self._group_slots.add(slot)
        number = self._group_start + max(slot or 0, 0)
        self._next_number = max(self._next_number, number + 1)
        return number

    def flush(self, *, at_end: bool = False) -> Iterator[tuple[int, Reply]]:
        """Yield the replies to which nothing more is expected, or all at the end of the file, with their numbers.

        Before the end, this does nothing until `FLUSH_TOKENS` tokens have been added since the last flush.
        """
        if self._tokens_since_flush < FLUSH_TOKENS and not at_end:
            return
        self._tokens_since_flush = 0
        in_order = sorted(self._pending, key=lambda pending: pending.number)
        self._pending = []
        for pending in in_order:
            stream_key = pending.reply.stream_key or ""
            if self._by_stream_key.get(stream_key) is pending:
                if not at_end and (pending.is_recent or pending.is_open):
                    pending.is_recent = False
                    self._pending.append(pending)
                    continue
                del self._by_stream_key[stream_key]
            pending.reply.failed |= pending.is_interrupted
            yield pending.number, pending.reply


def _is_continuation(pending: _PendingReply, chunk: Reply) -> bool:
    """Return whether a chunk belongs to the reply that has its stream key. Ids can be missing, or be used again."""
    if (pending.is_interrupted or pending.reply.failed) and not chunk.has_id:
        return False
    for index, new in chunk.choices.items():
        old = pending.reply.choices.get(index)
        if old is None:
            continue
        if old.finish_reason:
            # After its end, a choice can only come again with its usage or a content filter's verdict.
            if len(new.tokens) or len(new.prompt) or not (chunk.has_id and pending.reply.is_streamed):
                return False
        elif _has_new_prompt(old, new):
            return False
        elif not chunk.has_id and chunk.server == LLAMACPP and not new.finish_reason and _has_count_reset(old, new):
            if new.n_generated != 1:
                raise CalibrantError(_MIXED_STREAMS)
            return False
    return True


def _has_new_prompt(old: Choice, new: Choice) -> bool:
    """Return whether the `new` chunk starts another prompt, and so does not continue the `old` choice."""
    if len(new.prompt):
        return not new.prompt.starts_with(old.prompt)
    return new.tokens.unscored_first is not None and len(old.tokens) > 0


def _has_count_reset(old: Choice, new: Choice) -> bool:
    """Return whether a chunk brings tokens, and yet the server's count of them has not risen."""
    return bool(old.n_generated and new.n_generated and len(new.tokens) and new.n_generated <= old.n_generated)


def _merge_chunk(reply: Reply, chunk: Reply) -> None:
    """Add a chunk to the reply, in place."""
    if reply.server in (CHAT, COMPLETIONS) and chunk.server in (VLLM, LLAMACPP):
        reply.server = chunk.server
    reply.is_streamed = True
    reply.failed |= chunk.failed
    reply.usage = chunk.usage or reply.usage
    may_be_mixed = not chunk.has_id and reply.server in (LLAMACPP, OLLAMA)
    for index, new in chunk.choices.items():
        old = reply.choices.setdefault(index, Choice())
        # A chunk holds either only its new tokens or, from some servers, all the tokens so far.
        is_incremental = new.n_generated == len(old.tokens) + len(new.tokens)
        if new.may_be_cumulative and not is_incremental and new.tokens.starts_with(old.tokens):
            old.tokens = new.tokens
        else:
            old.tokens.extend(new.tokens)
        if len(new.prompt):
            old.prompt = new.prompt
        old.prompt_ids = old.prompt_ids or new.prompt_ids
        old.finish_reason = new.finish_reason or old.finish_reason
        old.n_generated = new.n_generated or old.n_generated
        if may_be_mixed and new.n_generated and len(old.tokens) > new.n_generated:
            raise CalibrantError(_MIXED_STREAMS)
