"""What OpenAI's API, vLLM, llama.cpp's server, Ollama and SGLang answer: whole, streamed or in batches."""

import math
from collections import Counter
from collections.abc import Iterator

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.provenance import Provenance, merged
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import File
from calibrant._files.scores.batch_builder import NATURAL_LOGS, BatchBuilder, expecting
from calibrant._files.scores.events import holds_events, values
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.scores.servers.chunks import Streams
from calibrant._files.scores.servers.prompts import prompt_of, samples_each
from calibrant._files.scores.servers.replies import (
    CHAT,
    COMPLETIONS,
    LLAMACPP,
    OLLAMA,
    SGLANG,
    VLLM,
    Choice,
    Reply,
    is_error,
    is_reply,
    reply_of,
)
from calibrant._files.scores.servers.response_events import ResponseEvents, is_event
from calibrant._files.scores.servers.tokens import Record, TokenList

_MARK = -9999.0
_ECHOED = "The model's own tokens follow each echoed prompt, and are included; max_tokens=0 avoids them."
_MAY_BE_ECHOED = (
    "Without a stream's usage, tokens that the model generated cannot be told from its echoed prompt, and any are "
    "included; max_tokens=0 avoids them."
)
_SAMPLED = "These probabilities were taken after sampling, so they describe the sampler, not the model."
_ALIKE = (
    "Some choices start alike, and each counts as a prompt. If they are samples of one prompt, the figures are wrong; "
    "ask for n=1, or keep the response's usage."
)
# Warnings that hold a count, and so are given once the whole file is read.
_MISSING = (
    "{count} generated token(s) in {file} are missing from its scores, by the server's own count, so the losses "
    "are probably too low. llama.cpp skips tokens that end inside a character, and the one that ends a streamed chat."
)
_CUT_OFF = "{count} stream(s) in {file} are cut off before their end; the tokens that arrived are included."
_REPEATED = (
    "{count} prompt(s) in {file} repeat the one before, and count each time. If they are samples of one prompt, "
    "the intervals are too narrow; ask for n=1."
)


def recognises(file: File) -> bool:
    """Whether it starts with such a reply, with an event, or with a line of a batch."""
    if holds_events(file):
        return True
    record = file.first_record
    if not record and file.is_json and file.head(0)[-1].startswith("[{"):  # a list of replies on each line
        _, first = next(values(file), ("", None))
        return isinstance(first, dict) and is_reply(first)
    return is_reply(record) or is_event(record) or is_error(record) or {"custom_id", "response"} <= record.keys()


def _in_batch(record: Record, seen: set[str]) -> Reply:
    label, response = str(record["custom_id"]), record.get("response")
    if record.get("error") or not response or int(response.get("status_code", 200)) != 200:
        return Reply("", custom_id=label, failed=True)
    if label in seen:
        raise CalibrantError(f"custom_id {quote(label)} is answered twice; keep one answer")
    seen.add(label)
    reply = reply_of(response["body"])
    reply.custom_id, reply.stream = label, None
    return reply


def _replies(file: File) -> Iterator[tuple[int, Reply]]:
    """Each request's whole reply, with its place."""
    streams, events, seen, in_events = Streams(), ResponseEvents(), set[str](), holds_events(file)
    for where, record in values(file):
        with expecting(where, file.read_options.format or "OpenAI, vLLM, llama.cpp, Ollama or SGLang"):
            if "custom_id" in record:
                streams.add(_in_batch(record, seen))
            elif not events.takes(record):
                streams.add(reply_of(record, in_events))
            elif reply := events.add(record):
                streams.add(reply)
        yield from streams.ready()
    for reply in events.unfinished():
        streams.add(reply)
    yield from streams.ready(ended=True)


def _missing(reply: Reply) -> int:
    """How many generated tokens have no entry. Only some servers count just the tokens that they should list."""
    choices = list(reply.choices.values())
    if reply.server == OLLAMA:  # it counts the token that ends the text, and never lists it
        return max((choices[0].count or 0) - len(choices[0].tokens) - (choices[0].finish == "stop"), 0)
    if reply.server == LLAMACPP and any(choice.count for choice in choices):
        return sum(max((choice.count or 0) - len(choice.tokens), 0) for choice in choices)
    if reply.server in (CHAT, COMPLETIONS):
        # This may be llama.cpp without its marks. Others also count tokens of reasoning and of calls to tools.
        plain = "itemised" not in reply.usage and all(choice.finish != "tool_calls" for choice in choices)
        if not plain or all(text.isascii() for choice in choices for text in choice.tokens.text):
            return 0
    elif reply.server != LLAMACPP:
        return 0
    return max(int(reply.usage.get("completion_tokens", 0)) - sum(len(choice.tokens) for choice in choices), 0)


class _Scores:
    """Turns whole replies into rows, and keeps account of them."""

    def __init__(self, forced: str | None) -> None:
        self.rows, self.counted = BatchBuilder(), Counter[str]()
        self._forced, self._generated, self._notes = forced, False, dict[str, None]()
        self._failed, self._left_out = 0, Counter[str]()
        self._sources: dict[tuple[str, str, str, str], None] = {}
        self._previous: list[str] = []

    def add(self, label: str, reply: Reply) -> None:
        choices = [reply.choices[index] for index in sorted(reply.choices)]
        if reply.failed or (reply.streamed and any(choice.finish in ("error", "abort") for choice in choices)):
            self._failed += 1
            return
        if self._forced == "llamacpp" and reply.server in (CHAT, COMPLETIONS):
            reply.server = LLAMACPP
        prompted = [choice for choice in choices if len(prompt_of(choice))]
        own = [choice.tokens for choice in choices if not len(prompt_of(choice))]
        self._failed += sum(not len(tokens) for tokens in own)
        if reply.streamed and not reply.finished and any(len(choice.tokens) for choice in choices):
            self.counted[_CUT_OFF] += 1
        if own := [tokens for tokens in own if len(tokens)]:
            self._generated = True
            for tokens in own:
                self._rows(label, tokens, reply, "each request")
            missing = _missing(reply)
            self.counted[_MISSING] += missing
            self._left_out["missing tokens"] += missing
        if prompted:
            self._prompts(label, prompted, reply)

    def _prompts(self, label: str, prompted: list[Choice], reply: Reply) -> None:
        n = samples_each(prompted, reply.usage)
        if n is None:
            self._notes[_ALIKE] = None
        prompts = [prompt_of(choice) for choice in prompted[:: n or 1]]
        if not len(prompted[0].prompt) and reply.usage.get("prompt_tokens") != sum(map(len, prompts)):
            if reply.usage.get("completion_tokens"):
                self._notes[_ECHOED] = None
            elif reply.streamed and not reply.usage:
                self._notes[_MAY_BE_ECHOED] = None
        for index, tokens in enumerate(prompts):
            self._rows(label if len(prompts) == 1 else f"{label}.{index}", tokens, reply, "each prompt")
            self._left_out["first tokens"] += tokens.first is not None
        self._left_out["repeated prompts"] += len(prompted) - len(prompts)
        if reply.server == SGLANG:  # it answers each sample as a request of its own
            self._left_out["generated tokens"] += len(prompted[0].tokens)
            self.counted[_REPEATED] += bool(self._previous) and prompts[0].text == self._previous
            self._previous = prompts[0].text

    def _rows(self, label: str, tokens: TokenList, reply: Reply, document: str) -> None:
        # vLLM writes -9999 for probability 0. OpenAI writes it for a token outside the top 20.
        vllm = self._forced == "vllm" or (not self._forced and reply.server == VLLM) or tokens.key == "prompt_logprobs"
        mark = -math.inf if vllm else math.nan
        scores = [mark if value == _MARK else value for value in tokens.values]
        self.rows.add(label, scores, text=tokens.text, nbytes=tokens.nbytes)
        if tokens.sampled:
            self._notes[_SAMPLED] = None
        name = VLLM if vllm else reply.server
        if reply.custom_id is not None:
            name, document = f"{name} batch", "custom_id"
        elif reply.streamed:
            name = f"{name} stream"
        unit = "probabilities" if tokens.sampled else NATURAL_LOGS
        self._sources[name, tokens.key, document, unit] = None

    def origin(self) -> Origin:
        """How the replies were read, with the counts since this was last asked."""
        source: Provenance | None = Provenance("", left_out=self._left_out)
        for name, key, document, unit in self._sources:
            source = merged(source, Provenance(name, {"scores": key, "documents": document}, unit))
        origin = Origin(tuple(self._notes), self._failed, self._generated, source=source)
        self._failed, self._left_out = 0, Counter()
        return origin


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    """Batches of scores. Each request, or each of its prompts, is a document, labelled by `custom_id` or by place."""
    scores, held = _Scores(file.read_options.format), list[Scores]()
    for place, reply in _replies(file):
        scores.add(f"{request.prefix}{place}" if reply.custom_id is None else reply.custom_id, reply)
        if scores.rows.full:
            yield from held
            held = [scores.rows.take(scores.origin())]
    # One batch is held back, so that failed lines at the very end have one to be counted with.
    if len(scores.rows) or not held:
        held.append(scores.rows.take(scores.origin()))
    notes = tuple(note.format(count=count, file=file.name) for note, count in scores.counted.items() if count)
    held[-1] = held[-1].merge_origin(scores.origin().merge(Origin(notes)))
    yield from held
