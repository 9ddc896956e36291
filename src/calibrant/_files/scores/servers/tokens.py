"""The lists in which servers give tokens and their log-probabilities."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.batch_builder import logprob_of

Record: TypeAlias = dict[str, Any]  # JSON
_LLAMACPP_ZERO = -3.4e38


@dataclass
class TokenList:
    """Scored tokens in order. A value of -9999 is still as written, since its meaning depends on the server."""

    key: str = ""  # where they were found
    values: list[float] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    nbytes: list[int] = field(default_factory=list)  # fewer than the values if some token does not say
    first: str | None = None  # the token before them, which opens a prompt and has no score
    sampled: bool = False  # probabilities after sampling

    def __post_init__(self) -> None:
        if len(self.values) != len(self.text):
            raise CalibrantError(
                f"it has {len(self.values)} log-probabilities but {len(self.text)} tokens; make that request again"
            )

    def __len__(self) -> int:
        """The number of tokens, with an unscored first one."""
        return len(self.values) + (self.first is not None)

    def extend(self, more: TokenList) -> None:
        if not len(self):
            self.key, self.first = more.key, more.first
        self.values += more.values
        self.text += more.text
        self.nbytes += more.nbytes
        self.sampled |= more.sampled

    def starts_with(self, other: TokenList) -> bool:
        count = len(other.values)
        return self.values[:count] == other.values and self.text[:count] == other.text


def _value(value: float | str) -> float:
    number = logprob_of(value)
    return -math.inf if number <= _LLAMACPP_ZERO else number


def _logprob(token: Record) -> float | str:
    if "logprob" in token:
        given: float | str = token["logprob"]
        return given
    return math.log(token["prob"]) if token["prob"] != 0 else -math.inf


def from_objects(key: str, tokens: list[Record] | None) -> TokenList:
    """An object for each token, as in OpenAI's chat."""
    tokens = tokens or []
    return TokenList(
        key,
        [_value(_logprob(token)) for token in tokens],
        [str(token["token"]) for token in tokens],
        [len(token["bytes"]) for token in tokens if token.get("bytes") is not None],
        sampled=any("logprob" not in token for token in tokens),
    )


def from_arrays(key: str, values: list[Any], text: list[Any]) -> TokenList:
    """Parallel arrays, as in OpenAI's completions. A null can only come first, where it opens a prompt."""
    start = 1 if values and values[0] is None else 0
    if None in values[start:]:
        raise CalibrantError(f"{key} has a null after the first token, so that score is unknown; score it again")
    scores = [_value(item) for item in values[start:]]
    return TokenList(key, scores, list(map(str, text[start:])), first=str(text[0]) if start else None)


def from_triples(key: str, entries: list[list[Any]] | None) -> TokenList:
    """SGLang's `[logprob, id, text]`, whose text is null unless it was asked for."""
    entries = entries or []
    text = [entry[2] if len(entry) > 2 and entry[2] is not None else entry[1] for entry in entries]
    return from_arrays(key, [entry[0] for entry in entries], text)


def from_maps(entries: list[Record], ids: list[int] | None) -> TokenList:
    """vLLM's `prompt_logprobs`: for each token after the first, a map from ids to scores."""
    maps = entries[1:]
    keys = _actual_tokens(maps) if ids is None else list(map(str, ids[1:]))
    chosen = [entry[key] for entry, key in zip(maps, keys, strict=True)]
    text = [str(item.get("decoded_token") or key) for item, key in zip(chosen, keys, strict=True)]
    return TokenList(
        "prompt_logprobs", [_value(item["logprob"]) for item in chosen], text, first=str(ids[0]) if ids else ""
    )


def _actual_tokens(maps: list[Record]) -> list[str]:
    """Which entry of each map is the prompt's token, when vLLM was not asked for the ids.

    A map holds the top k and the actual token. If that is outside the top k it has the last rank. Otherwise only its
    being first tells, which is lost if the keys were sorted.
    """
    top = min(map(len, maps), default=0)
    last = [max(entry, key=lambda key: entry[key]["rank"]) for entry in maps]
    sure = [
        len(entry) == 1 or len(entry) > top or entry[key]["rank"] > len(entry)
        for entry, key in zip(maps, last, strict=True)
    ]
    firsts = [next(iter(entry)) for entry in maps]
    as_written = not any(all(list(entry) == sorted(entry, key=order) for entry in maps) for order in (str, int))
    if all(sure):
        return last
    if as_written and all(first == key for first, key, known in zip(firsts, last, sure, strict=True) if known):
        return firsts
    raise CalibrantError(
        "the keys of prompt_logprobs may have been sorted, so the actual tokens cannot be told from the top ones; "
        "ask vLLM for return_token_ids: true, or for prompt_logprobs: 0"
    )
