"""Reading the replies of OpenAI's API, vLLM, llama.cpp's server, Ollama and SGLang: whole, streamed or in batches."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.provenance import Provenance, merge_provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import InputFile
from calibrant._files.scores.batch_builder import NATURAL_LOGS, BatchBuilder, explain_bad_record
from calibrant._files.scores.events import holds_events, read_json_values
from calibrant._files.scores.reader import Batch, ReadRequest
from calibrant._files.scores.servers.choices import read_choices
from calibrant._files.scores.servers.chunks import ChunkJoiner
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
    parse_reply,
)
from calibrant._files.scores.servers.response_events import EventJoiner, is_event
from calibrant._files.scores.servers.tokens import Record, TokenList

_SENTINEL = -9999.0  # vLLM writes it for probability 0, and OpenAI for a token outside the top 20
_PROMPT_TOLERANCE = 0.25  # the nats by which a prompt's scores may differ between its samples

_UNKNOWN_PROMPT_END = (
    "its usage does not show where each echoed prompt ends and the model's own tokens start; pass --max-tokens with "
    "the requests' max_tokens or, if some stopped before that, make them again with max_tokens=0"
)
_AFTER_SAMPLING = "These probabilities were taken after sampling, so they describe the sampler, not the model."
# These warnings hold a count, and so are given once the whole file is read.
_MISSING = (
    "{count} generated token(s) in {file} are missing from its scores, by the server's own count, and so are "
    "censored. llama.cpp skips tokens that end inside a character."
)
_CUT_OFF = "{count} stream(s) in {file} are cut off before their end; the tokens that arrived are included."
_REPEATED = "{count} prompt(s) in {file} repeat the one before, and are one document with it."


def recognises(file: InputFile) -> bool:
    """Return whether the file starts with a server's reply, with an event, or with a line of a batch."""
    if holds_events(file):
        return True
    record = file.first_record
    if not record and file.is_json and file.first_nonblank_line().startswith("[{"):  # Each line is a list of replies.
        _, first = next(read_json_values(file), ("", None))
        return isinstance(first, dict) and is_reply(first)
    return is_reply(record) or is_event(record) or is_error(record) or _is_wrapped(record)


def _is_wrapped(record: Record) -> bool:
    """Return whether a record holds a reply beside the id of its request, as a line of a batch does."""
    response = record.get("response")
    if "custom_id" in record:
        return not is_reply(record) and bool({"response", "error"} & record.keys())
    return "id" in record and isinstance(response, dict) and is_reply(response)


def read(file: InputFile, request: ReadRequest) -> Iterator[Batch]:
    """Return the scores of the replies' tokens or, with a table of targets, their predictions among the choices."""
    if request.checklist is not None:
        return read_choices(file, (reply for _, reply in read_replies(file)), request)
    return _read_tokens(file, request)


def _read_tokens(file: InputFile, request: ReadRequest) -> Iterator[Scores]:
    """Yield batches of scores. Each request, or each of its prompts, is a document, named by `custom_id` or number."""
    collector = _ReplyCollector(file.read_options.format, file.read_options.max_tokens)
    # One batch is held back, so that failed requests at the very end have one to be counted with.
    held_back: Scores | None = None
    for number, reply in read_replies(file):
        collector.add(f"{request.prefix}{number}" if reply.custom_id is None else reply.custom_id, reply)
        if collector.builder.is_full:
            if held_back is not None:
                yield held_back
            held_back = collector.take_batch()
    if held_back is None:
        held_back = collector.take_batch()
    elif len(collector.builder):
        yield held_back
        held_back = collector.take_batch()
    notes = tuple(note.format(count=count, file=file.name) for note, count in collector.note_counts.items() if count)
    yield held_back.merge_origin(collector.take_origin().merge(Origin(notes)))


def read_replies(file: InputFile) -> Iterator[tuple[int, Reply]]:
    """Yield (the request's number in the file, its whole reply) pairs."""
    chunks = ChunkJoiner()
    events = EventJoiner()
    answered_ids: set[str] = set()
    in_event_stream = holds_events(file)
    for where, record in read_json_values(file):
        with explain_bad_record(where, file.read_options.format or "OpenAI, vLLM, llama.cpp, Ollama or SGLang"):
            if "custom_id" in record or _is_wrapped(record):
                chunks.add(_parse_batch_line(record, answered_ids))
            elif not events.accepts(record):
                parsed = parse_reply(record, in_event_stream=in_event_stream)
                parsed.id = None if record.get("id") is None else str(record["id"])
                chunks.add(parsed)
            elif reply := events.add(record):
                chunks.add(reply)
        yield from chunks.flush()
    for reply in events.take_unfinished():
        chunks.add(reply)
    yield from chunks.flush(at_end=True)


def _parse_batch_line(record: Record, answered_ids: set[str]) -> Reply:
    """Parse a reply that was saved with its request's id, which is added to `answered_ids` unless it failed."""
    custom_id = str(record["custom_id" if "custom_id" in record else "id"])
    response = record if is_reply(record) else record.get("response")
    if record.get("error") or not response or int(response.get("status_code", 200)) != 200:
        return Reply("", custom_id=custom_id, failed=True)
    if custom_id in answered_ids:
        raise CalibrantError(f"custom_id {quote(custom_id)} is answered twice; keep one answer")
    answered_ids.add(custom_id)
    reply = parse_reply(response.get("body") or response)
    reply.custom_id = custom_id
    reply.stream_key = None
    return reply


class _ReplyCollector:
    """The rows of scores that whole replies have given so far, with a record of what was assumed or left out."""

    def __init__(self, chosen_format: str | None, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self.builder = BatchBuilder()
        self.note_counts = Counter[str]()
        self._chosen_format = chosen_format
        self._has_generated = False
        self._notes: dict[str, None] = {}  # an ordered set
        self._layouts: dict[tuple[str, str, str, str], None] = {}  # likewise, of (format, key, document, unit)
        self._previous_prompt = ("", TokenList())  # its document and its tokens
        # These two count from the last call of `take_origin`.
        self._n_failed = 0
        self._left_out = Counter[str]()

    def add(self, document: str, reply: Reply) -> None:
        """Add a reply's scored prompts, and the generated tokens of each choice whose prompt is not scored."""
        choices = [reply.choices[index] for index in sorted(reply.choices)]
        is_aborted = reply.is_streamed and any(choice.finish_reason in ("error", "abort") for choice in choices)
        if reply.failed or is_aborted:
            self._n_failed += 1
            return
        if self._chosen_format == "llamacpp" and reply.server in (CHAT, COMPLETIONS):
            reply.server = LLAMACPP
        if reply.is_streamed and not reply.is_finished and any(len(choice.tokens) for choice in choices):
            self.note_counts[_CUT_OFF] += 1
        self._add_generated(document, [choice.tokens for choice in choices if not len(choice.scored_prompt)], reply)
        if with_prompts := [choice for choice in choices if len(choice.scored_prompt)]:
            self._add_prompts(document, with_prompts, reply)

    def _add_generated(self, document: str, samples: list[TokenList], reply: Reply) -> None:
        """Add each sample's generated tokens to one document. A sample that has none counts as a failure."""
        scored = [tokens for tokens in samples if len(tokens)]
        self._n_failed += len(samples) - len(scored)
        if not scored:
            return
        self._has_generated = True
        for tokens in scored:
            self._add_tokens(document, tokens, reply, document_is="each request")
        n_missing = _count_missing_tokens(reply)
        self.note_counts[_MISSING] += n_missing
        self.builder.add(
            document, [math.nan] * n_missing, text=[""] * n_missing, nbytes=[0] * n_missing * bool(tokens.nbytes)
        )

    def _add_prompts(self, document: str, choices: list[Choice], reply: Reply) -> None:
        """Add each prompt once, as a document of its own, though it comes back with each of its samples."""
        n_generated = _count_echoed_output(choices, reply, self._max_tokens)
        prompts = [choice.scored_prompt.without_last(n_generated) for choice in choices]
        prompts = prompts[:: _infer_samples_per_prompt(choices, prompts, reply.usage)]
        for index, tokens in enumerate(prompts):
            label = document if len(prompts) == 1 else f"{document}.{index}"
            # SGLang answers each sample as a request of its own.
            previous_label, previous = self._previous_prompt
            if reply.server == SGLANG and _count_shared_tokens(previous, tokens) == len(previous) == len(tokens):
                label = previous_label
                self.note_counts[_REPEATED] += 1
            self._previous_prompt = label, tokens
            self._add_tokens(label, tokens, reply, document_is="each prompt")
            self._left_out["first tokens"] += tokens.unscored_first is not None
        self._left_out["repeated prompts"] += len(choices) - len(prompts)
        self._left_out["generated tokens"] += n_generated * len(choices) + len(choices[0].tokens) * (
            reply.server == SGLANG
        )

    def _add_tokens(self, document: str, tokens: TokenList, reply: Reply, *, document_is: str) -> None:
        """Add a row for each token. `document_is` says, for the provenance, what one document is."""
        is_vllm = self._chosen_format == "vllm" if self._chosen_format else reply.server == VLLM
        is_vllm |= tokens.key == "prompt_logprobs"
        # vLLM's -9999 is probability 0. Any other server's is a censored row, which NaN marks.
        sentinel_value = -math.inf if is_vllm else math.nan
        logprobs = [sentinel_value if logprob == _SENTINEL else logprob for logprob in tokens.censor_placeholders()]
        self.builder.add(document, logprobs, text=tokens.text, nbytes=tokens.nbytes)
        if tokens.after_sampling:
            self._notes[_AFTER_SAMPLING] = None

        format_name = VLLM if is_vllm else reply.server
        if reply.custom_id is not None:
            format_name += " batch"
            document_is = "custom_id"
        elif reply.is_streamed:
            format_name += " stream"
        unit = "probabilities" if tokens.after_sampling else NATURAL_LOGS
        self._layouts[format_name, tokens.key, document_is, unit] = None

    def take_batch(self) -> Scores:
        return self.builder.take(self.take_origin())

    def take_origin(self) -> Origin:
        """Return how the replies were read, with the counts of what has failed or been left out since the last call."""
        source: Provenance | None = Provenance("", left_out=self._left_out)
        for format_name, key, document_is, unit in self._layouts:
            source = merge_provenance(source, Provenance(format_name, {"scores": key, "documents": document_is}, unit))
        origin = Origin(
            tuple(self._notes), failed=self._n_failed, generated=self._has_generated, source=source, from_server=True
        )
        self._n_failed = 0
        self._left_out = Counter()
        return origin


def _count_missing_tokens(reply: Reply) -> int:
    """Return how many generated tokens have no entry, or 0 if the server also counts tokens that it never lists."""
    choices = list(reply.choices.values())
    if reply.server == OLLAMA:
        choice = choices[0]
        n_end_tokens = int(choice.finish_reason == "stop")  # Ollama counts the token that ends the text, unlisted.
        return max((choice.n_generated or 0) - len(choice.tokens) - n_end_tokens, 0)
    if reply.server == LLAMACPP and any(choice.n_generated for choice in choices):
        return sum(
            max((choice.n_generated or 0) - len(choice.tokens) - _ends_unlisted(reply, choice), 0) for choice in choices
        )
    if reply.server in (CHAT, COMPLETIONS):
        # This may be llama.cpp without its extra keys, which skips tokens that end inside a character. Other servers
        # also count the tokens of reasoning and of tool calls.
        has_unlisted = "itemised" in reply.usage or any(choice.finish_reason == "tool_calls" for choice in choices)
        if has_unlisted or all(text.isascii() for choice in choices for text in choice.tokens.text):
            return 0
    elif reply.server != LLAMACPP:
        return 0
    n_listed = sum(len(choice.tokens) + _ends_unlisted(reply, choice) for choice in choices)
    return max(int(reply.usage.get("completion_tokens", 0)) - n_listed, 0)


def _ends_unlisted(reply: Reply, choice: Choice) -> bool:
    """Return whether a choice ended with a token that has no entry, as a streamed chat of llama.cpp's does."""
    return reply.is_streamed and choice.finish_reason == "stop" and choice.tokens.key == "logprobs.content"


def _count_echoed_output(choices: list[Choice], reply: Reply, max_tokens: int | None) -> int:
    """Return how many of the model's own tokens follow each echoed prompt. Refuse a reply that does not show it."""
    lists = [choice.scored_prompt for choice in choices]
    prompt_tokens: int = reply.usage.get("prompt_tokens", 0)
    n_generated: int | None = reply.usage.get("completion_tokens")
    n_listed = sum(map(len, lists))
    # With max_tokens=0, vLLM counts a generated token for each choice but lists none. Usage counts each prompt once.
    lists_only_prompts = any(
        n_listed == n_samples * prompt_tokens == n_samples * sum(map(len, lists[::n_samples]))
        for n_samples in range(1, len(lists) + 1)
    )
    if len(choices[0].prompt) or n_generated == 0 or lists_only_prompts:
        return 0
    if len(choices) == 1 and 0 < prompt_tokens < n_listed:
        return n_listed - prompt_tokens
    ran_to_limit = all(choice.finish_reason != "stop" for choice in choices)
    if n_generated is not None and ran_to_limit and n_generated % len(choices) == 0:
        return n_generated // len(choices)
    if max_tokens is not None and (ran_to_limit or max_tokens == 0):
        return max_tokens
    # Without usage, a whole reply is taken for a prompt alone, unless its choices look like samples that part ways.
    part_ways = any(2 <= _count_shared_tokens(a, b) < max(len(a), len(b)) for a, b in pairwise(lists))
    if n_generated is not None or max_tokens is not None or reply.is_streamed or part_ways:
        raise CalibrantError(_UNKNOWN_PROMPT_END)
    return 0


def _infer_samples_per_prompt(choices: list[Choice], prompts: list[TokenList], usage: Record) -> int:
    """Return the number of samples of each prompt, which is the request's `n`. They are consecutive choices."""
    boundaries = [0, len(choices)]  # the indices at which the prompt changes
    for index, (first, second) in enumerate(pairwise(choices)):
        if first.prompt_ids and second.prompt_ids:
            is_same = first.prompt_ids == second.prompt_ids
        else:
            is_same = (
                _count_shared_tokens(*prompts[index : index + 2]) == len(prompts[index]) == len(prompts[index + 1])
            )
        if not is_same:
            boundaries.append(index + 1)
    most = math.gcd(*boundaries)
    # A request may have held one prompt twice, which usage shows, as it counts each prompt once for all its samples.
    divisors = (n for n in range(1, most) if most % n == 0)
    return next((n for n in divisors if usage.get("prompt_tokens") == sum(map(len, prompts[::n]))), most)


def _count_shared_tokens(first: TokenList, second: TokenList) -> int:
    """Return how many tokens both prompts start with, with nearly the same scores. The unscored first one counts."""
    if first.unscored_first != second.unscored_first:
        return 0
    pairs = zip(first.text, second.text, first.logprobs, second.logprobs, strict=False)
    for count, (text, other_text, logprob, other_logprob) in enumerate(pairs, 1):
        if text != other_text or abs(logprob - other_logprob) > _PROMPT_TOLERANCE:
            return count
    return min(len(first), len(second))
