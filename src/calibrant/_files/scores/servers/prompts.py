"""Telling the prompts of one request apart, when each comes back once for each of its n samples."""

import math
from itertools import pairwise

from calibrant._files.scores.servers.replies import Choice
from calibrant._files.scores.servers.tokens import Record, TokenList

_NOISE = 0.25  # nats, by which a prompt's scores may differ between its samples


def prompt_of(choice: Choice) -> TokenList:
    """A choice's scored prompt, which may be empty. An echoed one is followed by whatever was generated."""
    if len(choice.prompt) or choice.tokens.first is None:
        return choice.prompt
    return choice.tokens


def _shared(a: TokenList, b: TokenList) -> int:
    """How many tokens both start with."""
    if a.first != b.first:
        return 0
    for count, (text, other, value, again) in enumerate(zip(a.text, b.text, a.values, b.values, strict=False), 1):
        if text != other or abs(value - again) > _NOISE:
            return count
    return min(len(a), len(b))


def samples_each(choices: list[Choice], usage: Record) -> int | None:
    """The n of the request, or None if it cannot be told. The samples of a prompt are neighbours."""
    if len(choices) == 1:
        return 1
    prompts = [prompt_of(choice) for choice in choices]
    shared = [_shared(a, b) for a, b in pairwise(prompts)]
    echoed = not len(choices[0].prompt)
    # The usage counts each prompt once, so it tells n even where a prompt was sent twice or samples follow it.
    if prompted := usage.get("prompt_tokens"):
        # With max_tokens=0, vLLM counts a generated token for each choice but lists none.
        for generated in (0, usage.get("completion_tokens", 0) if echoed else 0):
            n, rest = divmod(sum(map(len, prompts)) - generated, prompted)
            if rest or n < 1 or len(choices) % n:
                continue
            if n == 1 or sum(min(shared[start : start + n - 1]) for start in range(0, len(choices), n)) >= prompted:
                return int(n)
    starts = [0, len(choices)]
    for index, (a, b) in enumerate(pairwise(choices)):
        if a.prompt_ids and b.prompt_ids:
            same = a.prompt_ids == b.prompt_ids
        else:
            same = shared[index] == len(prompts[index]) == len(prompts[index + 1])
        if not same:
            starts.append(index + 1)
    n = math.gcd(*starts)
    bounded = not echoed or choices[0].prompt_ids or usage.get("completion_tokens") == 0
    return n if n > 1 or bounded or max(shared) < 2 else None
