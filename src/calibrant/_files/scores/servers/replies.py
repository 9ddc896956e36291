"""What one JSON object from a server says, in the same terms for each server. It is a whole reply or a chunk of one."""

from dataclasses import dataclass, field

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.servers.tokens import Record, TokenList, from_arrays, from_maps, from_objects, from_triples

VLLM, LLAMACPP, OLLAMA, SGLANG = "vLLM", "llama.cpp", "Ollama", "SGLang"
CHAT, COMPLETIONS, RESPONSES = "OpenAI chat", "OpenAI completions", "OpenAI Responses"


@dataclass
class Choice:
    """One sample for one prompt."""

    tokens: TokenList = field(default_factory=TokenList)  # generated, or with `echo` the prompt's and then generated
    prompt: TokenList = field(default_factory=TokenList)  # where the server gives it apart
    prompt_ids: list[int] | None = None
    finish: str | None = None  # the reason, once it has ended
    count: int | None = None  # of the tokens generated so far, by the server's own account
    may_repeat: bool = False  # whether `tokens` may start again from the first


@dataclass
class Reply:
    """The answer to one request, or part of it."""

    server: str
    choices: dict[int, Choice] = field(default_factory=dict)
    stream: str | None = None  # what the chunks of one request share, or None if no more can belong to it
    named: bool = False  # whether `stream` holds an id, and so tells requests apart
    streamed: bool = False  # known to be, as a chunk of a completion can look like a whole one
    slot: int | None = None  # its place among requests that were sent together
    usage: Record = field(default_factory=dict)
    custom_id: str | None = None
    failed: bool = False

    @property
    def finished(self) -> bool:
        return bool(self.choices) and all(choice.finish for choice in self.choices.values())


def is_error(record: Record) -> bool:
    return record.get("object") == "error" or record.keys() == {"error"}


def is_reply(record: Record) -> bool:
    choices = record.get("choices")
    if isinstance(choices, list) and any(isinstance(choice, dict) for choice in choices):
        return True
    if choices == [] and {"object", "usage", "prompt_filter_results"} & record.keys():
        return True
    return _is_llamacpp(record) or _is_ollama(record) or _is_sglang(record) or _is_response(record)


def _is_llamacpp(record: Record) -> bool:
    return "completion_probabilities" in record or {"content", "stop", "tokens_predicted"} <= record.keys()


def _is_ollama(record: Record) -> bool:
    if not isinstance(record.get("done"), bool) or not {"response", "message"} & record.keys():
        return False
    if tokens := record.get("logprobs"):
        return isinstance(tokens, list) and isinstance(tokens[0], dict)
    return "model" in record and ("created_at" in record or not record["done"])


def _is_sglang(record: Record) -> bool:
    about = record.get("meta_info")
    keys = {"input_token_logprobs", "output_token_logprobs", "finish_reason"}
    return isinstance(about, dict) and bool(keys & about.keys())


def _is_response(record: Record) -> bool:
    return record.get("object") == "response"


def reply_of(record: Record, in_events: bool = False) -> Reply:
    if is_error(record) or record.get("type") == "error" or (record.get("error") and not record.get("choices")):
        return Reply("", failed=True)
    if _is_llamacpp(record) or {"content", "stop"} <= record.keys():
        return _llamacpp(record)
    if "choices" in record:
        return _openai(record, in_events)
    if "meta_info" in record:
        return _sglang(record, in_events)
    if "done" in record:
        return _ollama(record)
    if _is_response(record) or "output" in record:
        return response_of(record)
    raise CalibrantError("it is not a server's reply, as it has no key such as 'choices'; remove it, or see --format")


def _count(value: int | None) -> int | None:
    return None if value is None else int(value)


def _usage(given: Record | None) -> Record:
    """The counts of tokens in the prompts and in the text that was generated."""
    given = given or {}
    usage = {key: int(given[key]) for key in ("prompt_tokens", "completion_tokens") if given.get(key) is not None}
    if "completion_tokens_details" in given:
        usage["itemised"] = True
    return usage


def _openai(record: Record, in_events: bool) -> Reply:
    given = record["choices"]
    deltas = any("delta" in item for item in given) or record.get("object") == "chat.completion.chunk"
    messages = not deltas and (any("message" in item for item in given) or record.get("object") == "chat.completion")
    reply = Reply(CHAT if deltas or messages else COMPLETIONS, usage=_usage(record.get("usage")))
    for place, item in enumerate(given):
        index = place if item.get("index") is None else int(item["index"])
        if index in reply.choices:
            index = max(reply.choices) + 1
        reply.choices[index] = _choice(item, record)
        if {"prompt_logprobs", "stop_reason"} & item.keys():
            reply.server = VLLM
        elif "id" in ((item.get("logprobs") or {}).get("content") or [{}])[0]:
            reply.server = LLAMACPP
    if "timings" in record:
        reply.server = LLAMACPP
        if given:  # its count is that of the first choice alone
            count = _count(record["timings"].get("predicted_n"))
            next(iter(reply.choices.values())).count = reply.usage.get("completion_tokens", count)
        elif "predicted_n" in record["timings"]:
            reply.usage.setdefault("completion_tokens", int(record["timings"]["predicted_n"]))
    whole = messages or any(len(choice.prompt) for choice in reply.choices.values())
    reply.streamed, reply.named = deltas or (in_events and not whole), bool(record.get("id"))
    if reply.streamed or (reply.named and not whole):
        reply.stream = f"choices {record.get('id') or ''}"
    reply.failed = bool(record.get("error")) and reply.streamed
    return reply


def _choice(item: Record, record: Record) -> Choice:
    ids = item.get("prompt_token_ids") or record.get("prompt_token_ids")
    choice = Choice(prompt_ids=list(ids) if ids else None, finish=item.get("finish_reason"))
    logprobs = item.get("logprobs") or {}
    if prompt := item.get("prompt_logprobs") or record.get("prompt_logprobs"):
        choice.prompt = from_maps(prompt, ids)
    elif logprobs.get("content"):
        choice.tokens = from_objects("logprobs.content", logprobs["content"])
    elif logprobs.get("token_logprobs"):
        choice.tokens = from_arrays("logprobs.token_logprobs", logprobs["token_logprobs"], logprobs["tokens"])
    return choice


def _llamacpp(record: Record) -> Reply:
    tokens = from_objects("completion_probabilities", record.get("completion_probabilities"))
    ended, slot = bool(record.get("stop", True)), int(record.get("index") or 0)
    choice = Choice(tokens, finish="stop" if ended else None, count=_count(record.get("tokens_predicted")))
    choice.may_repeat = ended
    return Reply(LLAMACPP, {0: choice}, f"{LLAMACPP} {slot}", streamed=not ended, slot=None if ended else slot)


def _ollama(record: Record) -> Reply:
    finish = (record.get("done_reason") or "stop") if record["done"] else None
    choice = Choice(from_objects("logprobs", record.get("logprobs")), finish=finish)
    choice.count = _count(record.get("eval_count"))
    return Reply(OLLAMA, {0: choice}, f"{OLLAMA} {record.get('model')}", streamed=not finish)


def _sglang(record: Record, in_events: bool) -> Reply:
    about = record["meta_info"]
    finish = about.get("finish_reason")
    choice = Choice(
        from_triples("meta_info.output_token_logprobs", about.get("output_token_logprobs")),
        from_triples("meta_info.input_token_logprobs", about.get("input_token_logprobs")),
        finish=finish["type"] if isinstance(finish, dict) else finish,
        count=_count(about.get("completion_tokens")),
        may_repeat=True,
    )
    # Unless it is asked for the prompt's scores, it lists just the last token, with none.
    if not choice.prompt.values and about.get("prompt_tokens") != 1:
        choice.prompt = TokenList()
    reply = Reply(SGLANG, {0: choice}, named=bool(about.get("id")), failed=choice.finish == "abort")
    reply.streamed = in_events or (finish is None and "finish_reason" in about)
    if reply.streamed or reply.named:
        reply.stream = f"{SGLANG} {about.get('id') or record.get('index')}"
    if reply.streamed:
        reply.slot = _count(record.get("index"))
    return reply


def response_of(record: Record) -> Reply:
    """An object of OpenAI's Responses API."""
    tokens = TokenList()
    for item in record.get("output") or ():
        for part in item.get("content") or ():
            tokens.extend(from_objects("output.content.logprobs", part.get("logprobs")))
    failed = bool(record.get("error")) or record.get("status") in ("failed", "cancelled")
    return Reply(RESPONSES, {0: Choice(tokens, finish="stop")}, failed=failed)
