"""Conversations that share a system prompt, and long ones: python benchmarks/prefixes.py SOURCE...

A source is a chat model, such as hf:HuggingFaceTB/SmolLM2-135M-Instruct or a GGUF file of it.
"""

import sys
from functools import partial

import numpy as np
from timing import ratios, turns

import calibrant as cb
from calibrant._text.layouts import parse_rows

WORDS = ["the", "river", "boat", "north", "keeps", "small", "light", "under", "stone", "bridge", "every", "morning"]
rng = np.random.default_rng(0)


def write(words):
    return " ".join(rng.choice(WORDS, words))


def converse(exchanges, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    said = [{"role": role, "content": write(8)} for _ in range(exchanges) for role in ("user", "assistant")]
    return {"messages": opening + said}


for source in sys.argv[1:]:
    model = cb.hf.LanguageModel(source[3:]) if source.startswith("hf:") else cb.gguf.LanguageModel(source)
    prompt = write(300)
    shared, own = [converse(1, prompt) for _ in range(24)], [converse(1, write(300)) for _ in range(24)]
    cb.score(model, shared[:2])
    times = turns(0, own=partial(cb.score, model, own), shared=partial(cb.score, model, shared))
    print(f"{source}: a prompt of its own in each row takes {ratios(times, 'own', 'shared')}")
    rows = {name: parse_rows(np.array([converse(exchanges)])) for name, exchanges in (("short", 100), ("long", 1000))}
    times = turns(2, **{name: partial(model.tokenize, row, np.arange(1)) for name, row in rows.items()})
    print(f"2,000 messages are tokenised in {min(times['long']):.2f} s; over 200, {ratios(times, 'long', 'short')}")
