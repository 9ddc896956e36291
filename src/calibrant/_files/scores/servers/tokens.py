"""Parsing the lists in which servers give tokens and their log-probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from calibrant._base.errors import CalibrantError
from calibrant._files.scores.batch_builder import parse_logprob

Record: TypeAlias = dict[str, Any]  # a JSON object
_LLAMACPP_LOG_ZERO = -3.4e38  # llama.cpp writes the lowest float32 for -inf, which JSON lacks


@dataclass
class TokenList:
    """Scored tokens in order. A log-probability of -9999 is kept as written, as its meaning depends on the server."""

    key: str = ""  # where in the JSON they were found
    logprobs: list[float] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    nbytes: list[int] = field(default_factory=list)  # shorter than `logprobs` if some token does not say
    unscored_first: str | None = None  # the token before them, if they are a prompt's
    after_sampling: bool = False  # whether the probabilities are the sampler's and not the model's
    has_alternatives: list[bool] = field(default_factory=list)  # for each token, where a server can list its rivals
    first_alternatives: list[tuple[str, float]] = field(default_factory=list)  # the likeliest at the first token

    def __post_init__(self) -> None:
        if len(self.logprobs) != len(self.text):
            raise CalibrantError(
                f"it has {len(self.logprobs)} log-probabilities but {len(self.text)} tokens; make that request again"
            )

    def __len__(self) -> int:
        """Return the number of tokens, counting an unscored first one."""
        return len(self.logprobs) + (self.unscored_first is not None)

    def extend(self, more: TokenList) -> None:
        if not len(self):
            self.key = more.key
            self.unscored_first = more.unscored_first
            self.first_alternatives = more.first_alternatives
        self.logprobs += more.logprobs
        self.text += more.text
        self.nbytes += more.nbytes
        self.after_sampling |= more.after_sampling
        self.has_alternatives += more.has_alternatives

    def without_last(self, count: int) -> TokenList:
        """Return a prompt without the `count` tokens that were generated after it."""
        end = max(len(self.logprobs) - count, 0)
        return replace(self, logprobs=self.logprobs[:end], text=self.text[:end], nbytes=self.nbytes[:end])

    def censor_placeholders(self) -> list[float]:
        """Return the log-probabilities, with NaN for the 0 without rivals that llama.cpp writes for a drafted token."""
        if not any(self.has_alternatives) or len(self.has_alternatives) != len(self.logprobs):
            return self.logprobs
        pairs = zip(self.logprobs, self.has_alternatives, strict=True)
        return [logprob if logprob or has_alternatives else math.nan for logprob, has_alternatives in pairs]

    def starts_with(self, other: TokenList) -> bool:
        count = len(other.logprobs)
        return self.logprobs[:count] == other.logprobs and self.text[:count] == other.text


def _parse_token_logprob(value: float | str) -> float:
    """Return a valid log-probability, with llama.cpp's stand-in for -inf as -inf."""
    logprob = parse_logprob(value)
    return -math.inf if logprob <= _LLAMACPP_LOG_ZERO else logprob


def _get_logprob(token: Record) -> float | str:
    """Return a token's `logprob`, or the log of the `prob` that llama.cpp gives after sampling."""
    if "logprob" in token:
        logprob: float | str = token["logprob"]
        return logprob
    return math.log(token["prob"]) if token["prob"] != 0 else -math.inf


def parse_objects(key: str, tokens: list[Record] | None) -> TokenList:
    """Parse a list with an object for each token, as in OpenAI's chat."""
    tokens = tokens or []
    return TokenList(
        key,
        logprobs=[_parse_token_logprob(_get_logprob(token)) for token in tokens],
        text=[str(token["token"]) for token in tokens],
        nbytes=[len(token["bytes"]) for token in tokens if token.get("bytes") is not None],
        after_sampling=any("logprob" not in token for token in tokens),
        has_alternatives=[bool(token.get("top_logprobs") or token.get("top_probs")) for token in tokens],
        first_alternatives=[
            (str(other["token"]), _parse_token_logprob(_get_logprob(other)))
            for token in tokens[:1]
            for other in token.get("top_logprobs") or token.get("top_probs") or ()
        ],
    )


def parse_arrays(
    key: str, logprobs: list[Any], text: list[Any], first_top: Iterable[tuple[Any, Any]] = ()
) -> TokenList:
    """Parse parallel arrays, as in OpenAI's completions. Only the first score may be null, as in a prompt.

    `first_top` has the text and the score of the likeliest tokens at the first position.
    """
    start = 1 if logprobs and logprobs[0] is None else 0
    if None in logprobs[start:]:
        raise CalibrantError(f"{key} has a null after the first token, so that score is unknown; score it again")
    return TokenList(
        key,
        logprobs=list(map(_parse_token_logprob, logprobs[start:])),
        text=list(map(str, text[start:])),
        unscored_first=str(text[0]) if start else None,
        first_alternatives=[(str(token), _parse_token_logprob(logprob)) for token, logprob in first_top],
    )


def parse_triples(key: str, triples: list[list[Any]] | None, top: list[list[list[Any]]] | None = None) -> TokenList:
    """Parse SGLang's `[logprob, id, text]`. The text is null unless it was asked for, and the id then stands in."""
    triples = triples or []
    text = [triple[2] if len(triple) > 2 and triple[2] is not None else triple[1] for triple in triples]
    return parse_arrays(
        key, [triple[0] for triple in triples], text, [(triple[-1], triple[0]) for triple in (top or [[]])[0] or ()]
    )


def parse_prompt_logprobs(entries: list[Record], ids: list[int] | None) -> TokenList:
    """Parse vLLM's `prompt_logprobs`, which has a map from token ids to scores for each token after the first."""
    maps = entries[1:]
    keys = _infer_prompt_ids(maps) if ids is None else list(map(str, ids[1:]))
    tokens = [entry[key] for entry, key in zip(maps, keys, strict=True)]
    return TokenList(
        "prompt_logprobs",
        text=[str(token.get("decoded_token") or key) for token, key in zip(tokens, keys, strict=True)],
        logprobs=[_parse_token_logprob(token["logprob"]) for token in tokens],
        unscored_first=str(ids[0]) if ids else "",
    )


def _infer_prompt_ids(maps: list[Record]) -> list[str]:
    """Return which key of each map is the prompt's token, when vLLM was not asked for the ids.

    A map holds the top k tokens and the actual one. If that is outside the top k, it has the worst rank. Otherwise the
    only sign is that it comes first, which is lost if the keys were sorted.
    """
    top_k = min(map(len, maps), default=0)
    worst_keys = [max(entry, key=lambda key: entry[key]["rank"]) for entry in maps]
    worst_is_actual = [
        len(entry) == 1 or len(entry) > top_k or entry[key]["rank"] > len(entry)
        for entry, key in zip(maps, worst_keys, strict=True)
    ]
    may_be_sorted = any(all(list(entry) == sorted(entry, key=order) for entry in maps) for order in (str, int))
    if all(worst_is_actual):
        return worst_keys
    first_keys = [next(iter(entry)) for entry in maps]
    first_agrees = all(
        first == worst for first, worst, known in zip(first_keys, worst_keys, worst_is_actual, strict=True) if known
    )
    if first_agrees and not may_be_sorted:
        return first_keys
    raise CalibrantError(
        "the keys of prompt_logprobs may have been sorted, so the actual tokens cannot be told from the top ones; "
        "ask vLLM for return_token_ids: true, or for prompt_logprobs: 0"
    )
