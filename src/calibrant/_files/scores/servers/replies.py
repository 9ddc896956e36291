"""Parsing one JSON object from any of the servers into a `Reply`, which is a whole reply or a chunk of one."""

from dataclasses import dataclass, field

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.servers.tokens import (
    Record,
    TokenList,
    parse_arrays,
    parse_objects,
    parse_prompt_logprobs,
    parse_triples,
)

VLLM, LLAMACPP, OLLAMA, SGLANG = "vLLM", "llama.cpp", "Ollama", "SGLang"
CHAT, COMPLETIONS, RESPONSES = "OpenAI chat", "OpenAI completions", "OpenAI Responses"


@dataclass
class Choice:
    """One sample for one prompt."""

    tokens: TokenList = field(default_factory=TokenList)  # those generated, which with `echo` follow the prompt's
    prompt: TokenList = field(default_factory=TokenList)  # if the server gives it separately
    prompt_ids: list[int] | None = None
    finish_reason: str | None = None  # None until it has ended
    n_generated: int | None = None  # the server's own count of the tokens generated so far
    may_be_cumulative: bool = False  # whether `tokens` may repeat those of earlier chunks

    @property
    def scored_prompt(self) -> TokenList:
        """The prompt's tokens, or none if it was not scored. An echoed prompt runs on into whatever was generated."""
        if len(self.prompt) or self.tokens.unscored_first is None:
            return self.prompt
        return self.tokens


@dataclass
class Reply:
    """The answer to one request, or a chunk of it."""

    server: str  # empty for an error
    choices: dict[int, Choice] = field(default_factory=dict)
    stream_key: str | None = None  # what the chunks of one request share, or None if no more can belong to it
    has_id: bool = False  # whether `stream_key` holds a request's id, and so tells requests apart
    is_streamed: bool = False  # whether it is known to be, as a chunk of a completion can look like a whole one
    slot: int | None = None  # its index among requests that were sent together
    usage: Record = field(default_factory=dict)
    custom_id: str | None = None
    id: str | None = None  # the server's own, or one that the user saved in its place
    failed: bool = False

    @property
    def is_finished(self) -> bool:
        return bool(self.choices) and all(choice.finish_reason for choice in self.choices.values())


def is_error(record: Record) -> bool:
    return record.get("object") == "error" or record.keys() == {"error"}


def identify_unread_server(record: Record) -> str | None:
    """Return the server of a reply whose layout is not read, with the way to get one that is."""
    if "candidates" in record and {"usageMetadata", "modelVersion", "usage_metadata"} & record.keys():
        return "it is a reply of Gemini's own API, which is not read; save each token's logProbability as `logprobs`"
    if "generated_text" in record and isinstance(record.get("details"), dict):
        return "it is a reply of TGI's /generate, which is not read; use its /v1 routes, or save each token's logprob"
    return None


def is_reply(record: Record) -> bool:
    return bool(identify_unread_server(record)) or (
        _is_openai(record) or _is_llamacpp(record) or _is_ollama(record) or _is_sglang(record) or _is_response(record)
    )


def _is_openai(record: Record) -> bool:
    choices = record.get("choices")
    if choices == []:
        return bool({"object", "usage", "prompt_filter_results"} & record.keys())
    return isinstance(choices, list) and any(isinstance(choice, dict) for choice in choices)


def _is_llamacpp(record: Record) -> bool:
    return "completion_probabilities" in record or {"content", "stop", "tokens_predicted"} <= record.keys()


def _is_ollama(record: Record) -> bool:
    if not isinstance(record.get("done"), bool) or not {"response", "message"} & record.keys():
        return False
    if tokens := record.get("logprobs"):
        return isinstance(tokens, list) and isinstance(tokens[0], dict)
    return "model" in record and ("created_at" in record or not record["done"])


def _is_sglang(record: Record) -> bool:
    meta_info = record.get("meta_info")
    keys = {"input_token_logprobs", "output_token_logprobs", "finish_reason"}
    return isinstance(meta_info, dict) and bool(keys & meta_info.keys())


def _is_response(record: Record) -> bool:
    """Return whether the record is a whole response of OpenAI's Responses API."""
    return record.get("object") == "response"


def parse_reply(record: Record, *, in_event_stream: bool = False) -> Reply:
    """Parse a record from any server. `in_event_stream` says that it came as a server-sent event."""
    if is_error(record) or record.get("type") == "error" or (record.get("error") and not record.get("choices")):
        return Reply("", failed=True)
    if message := identify_unread_server(record):
        raise CalibrantError(f"{message} in a list for each line of JSON Lines")
    if _is_llamacpp(record) or {"content", "stop"} <= record.keys():
        return _parse_llamacpp(record)
    if "choices" in record:
        return _parse_openai(record, in_event_stream=in_event_stream)
    if "meta_info" in record:
        return _parse_sglang(record, in_event_stream=in_event_stream)
    if "done" in record:
        return _parse_ollama(record)
    if _is_response(record) or "output" in record:
        return parse_response(record)
    raise CalibrantError("it is not a server's reply, as it has no key such as 'choices'; remove it, or see --format")


def _optional_int(value: int | None) -> int | None:
    return None if value is None else int(value)


def _parse_usage(usage: Record) -> Record:
    """Return the counts of prompt and completion tokens, with `itemised` if the latter is broken down by kind."""
    counts = {key: int(usage[key]) for key in ("prompt_tokens", "completion_tokens") if usage.get(key) is not None}
    if "completion_tokens_details" in usage:
        counts["itemised"] = True
    return counts


def _parse_openai(record: Record, *, in_event_stream: bool) -> Reply:
    """Parse a chat or a completion in OpenAI's layout. vLLM and llama.cpp use it too, and are known by extra keys."""
    choices = record["choices"]
    is_chat_chunk = any("delta" in choice for choice in choices) or record.get("object") == "chat.completion.chunk"
    is_whole_chat = not is_chat_chunk and (
        any("message" in choice for choice in choices) or record.get("object") == "chat.completion"
    )
    reply = Reply(
        CHAT if is_chat_chunk or is_whole_chat else COMPLETIONS, usage=_parse_usage(record.get("usage") or {})
    )
    for position, choice in enumerate(choices):
        index = position if choice.get("index") is None else int(choice["index"])
        if index in reply.choices:
            index = max(reply.choices) + 1
        reply.choices[index] = _parse_openai_choice(choice, record)
        reply.server = _identify_server(choice) or reply.server
    if "timings" in record:
        reply.server = LLAMACPP
        _add_timings(reply, record["timings"])

    is_whole = is_whole_chat or any(len(choice.prompt) for choice in reply.choices.values())
    reply.is_streamed = is_chat_chunk or (in_event_stream and not is_whole)
    reply.has_id = bool(record.get("id"))
    if reply.is_streamed or (reply.has_id and not is_whole):
        reply.stream_key = f"choices {record.get('id') or ''}"
    reply.failed = bool(record.get("error")) and reply.is_streamed
    return reply


def _identify_server(choice: Record) -> str | None:
    """Return the server that a choice in OpenAI's layout came from, if a key that OpenAI lacks shows it."""
    if {"prompt_logprobs", "stop_reason"} & choice.keys():
        return VLLM
    tokens = (choice.get("logprobs") or {}).get("content")
    return LLAMACPP if tokens and "id" in tokens[0] else None


def _add_timings(reply: Reply, timings: Record) -> None:
    """Record llama.cpp's count of generated tokens, which is that of the first choice alone."""
    if reply.choices:
        first_choice = next(iter(reply.choices.values()))
        first_choice.n_generated = reply.usage.get("completion_tokens", _optional_int(timings.get("predicted_n")))
    elif "predicted_n" in timings:
        reply.usage.setdefault("completion_tokens", int(timings["predicted_n"]))


def _parse_openai_choice(choice: Record, record: Record) -> Choice:
    """Parse one choice of the reply `record`. If it has vLLM's scores of the prompt, its own tokens are not read."""
    ids = choice.get("prompt_token_ids") or record.get("prompt_token_ids")
    parsed = Choice(prompt_ids=list(ids) if ids else None, finish_reason=choice.get("finish_reason"))
    logprobs = choice.get("logprobs") or {}
    if prompt_logprobs := choice.get("prompt_logprobs") or record.get("prompt_logprobs"):
        parsed.prompt = parse_prompt_logprobs(prompt_logprobs, ids)
    elif logprobs.get("content"):
        parsed.tokens = parse_objects("logprobs.content", logprobs["content"])
    elif logprobs.get("token_logprobs"):
        top = (logprobs.get("top_logprobs") or [None])[0]
        listed = top.items() if isinstance(top, dict) else ()
        parsed.tokens = parse_arrays("logprobs.token_logprobs", logprobs["token_logprobs"], logprobs["tokens"], listed)
    return parsed


def _parse_llamacpp(record: Record) -> Reply:
    """Parse a reply from llama.cpp's own endpoint, whose last chunk may list all the tokens again."""
    has_ended = bool(record.get("stop", True))
    choice = Choice(
        tokens=parse_objects("completion_probabilities", record.get("completion_probabilities")),
        finish_reason="stop" if has_ended else None,
        n_generated=_optional_int(record.get("tokens_predicted")),
        may_be_cumulative=has_ended,
    )
    slot = int(record.get("index") or 0)
    return Reply(
        LLAMACPP,
        {0: choice},
        stream_key=f"{LLAMACPP} {slot}",
        is_streamed=not has_ended,
        slot=None if has_ended else slot,
    )


def _parse_ollama(record: Record) -> Reply:
    choice = Choice(
        tokens=parse_objects("logprobs", record.get("logprobs")),
        finish_reason=(record.get("done_reason") or "stop") if record["done"] else None,
        n_generated=_optional_int(record.get("eval_count")),
    )
    return Reply(OLLAMA, {0: choice}, stream_key=f"{OLLAMA} {record.get('model')}", is_streamed=not record["done"])


def _parse_sglang(record: Record, *, in_event_stream: bool) -> Reply:
    """Return a reply of SGLang's own API, or one chunk of a streamed reply."""
    meta_info = record["meta_info"]
    finish_reason = meta_info.get("finish_reason")
    choice = Choice(
        tokens=parse_triples(
            "meta_info.output_token_logprobs",
            meta_info.get("output_token_logprobs"),
            meta_info.get("output_top_logprobs"),
        ),
        prompt=parse_triples("meta_info.input_token_logprobs", meta_info.get("input_token_logprobs")),
        finish_reason=finish_reason["type"] if isinstance(finish_reason, dict) else finish_reason,
        n_generated=_optional_int(meta_info.get("completion_tokens")),
        may_be_cumulative=True,
    )
    # Unless SGLang is asked for the prompt's scores, it lists just the prompt's last token, with no score.
    if not choice.prompt.logprobs and meta_info.get("prompt_tokens") != 1:
        choice.prompt = TokenList()
    reply = Reply(
        SGLANG,
        {0: choice},
        has_id=bool(meta_info.get("id")),
        is_streamed=in_event_stream or (finish_reason is None and "finish_reason" in meta_info),
        failed=choice.finish_reason == "abort",
    )
    if reply.is_streamed or reply.has_id:
        reply.stream_key = f"{SGLANG} {meta_info.get('id') or record.get('index')}"
    if reply.is_streamed:
        reply.slot = _optional_int(record.get("index"))
    return reply


def parse_response(record: Record) -> Reply:
    """Parse a whole response from OpenAI's Responses API."""
    tokens = TokenList()
    for output_item in record.get("output") or ():
        for part in output_item.get("content") or ():
            tokens.extend(parse_objects("output.content.logprobs", part.get("logprobs")))
    failed = bool(record.get("error")) or record.get("status") in ("failed", "cancelled")
    return Reply(RESPONSES, {0: Choice(tokens, finish_reason="stop")}, failed=failed)
