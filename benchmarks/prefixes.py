"""Rows that share a prefix, and long conversations: python benchmarks/prefixes.py ROUNDS SOURCE...

A source is a chat model, such as hf:HuggingFaceTB/SmolLM2-135M-Instruct or a GGUF file of it.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from timing import ratios, turns

import calibrant as cb

WORDS = ["the", "river", "boat", "north", "keeps", "small", "light", "under", "stone", "bridge", "every", "morning"]
# As reasoning models' templates do, this one writes a reply in another way once the conversation has gone on.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
)
ROUNDS = int(sys.argv[1])  # after one to warm up, which with 0 is the one that counts
rng = np.random.default_rng(0)


def write(words):
    return " ".join(rng.choice(WORDS, words))


def converse(exchanges, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    said = [{"role": role, "content": write(8)} for _ in range(exchanges) for role in ("user", "assistant")]
    return {"messages": opening + said}


def score_without_sharing(model, rows):
    with patch.object(model.backend, "shares_prefixes", return_value=False):
        cb.score(model, rows)


def time_prefixes(model):
    prompt = write(300)
    shared, own = [converse(1, prompt) for _ in range(24)], [converse(1, write(300)) for _ in range(24)]
    questions = [f"{prompt} {write(60)}" for _ in range(6)]
    choices = [{"prompt": question, "completion": f" {write(4)}"} for question in questions for _ in range(4)]
    jobs = {"shared": shared, "own": own, "choices": choices}
    cb.score(model, shared[:2])
    times = turns(
        ROUNDS,
        **{name: partial(cb.score, model, rows) for name, rows in jobs.items()},
        own_plainly=partial(score_without_sharing, model, own),
        choices_plainly=partial(score_without_sharing, model, choices),
    )
    print(f"A prompt of its own in each row, over a shared one: {ratios(times, 'own', 'shared')}")
    print(f"Those rows, over the same with no search for prefixes: {ratios(times, 'own', 'own_plainly')}")
    print(f"Choices after examples, run whole over shared: {ratios(times, 'choices_plainly', 'choices')}")


def time_turns(label, model, messages, rounds):
    rows = {"short": [converse(messages // 20)], "long": [converse(messages // 2)]}
    times = turns(rounds, **{name: partial(cb.score, model, row) for name, row in rows.items()})
    print(
        f"{label}: {messages:,} messages take {min(times['long']):.1f} s, {ratios(times, 'long', 'short')} of a tenth"
    )


with tempfile.TemporaryDirectory() as folder:
    (template := Path(folder, "rewriting.jinja")).write_text(REWRITING)
    for source in sys.argv[2:]:
        print(source)
        kind = cb.hf.LanguageModel if source.startswith("hf:") else cb.gguf.LanguageModel
        load = partial(kind, source.removeprefix("hf:"))
        time_prefixes(model := load())
        time_turns("By default", model, 100, rounds=ROUNDS)
        time_turns("A template that rewrites", load(chat_template=template), 100, rounds=ROUNDS)
        time_turns("In windows of 256", load(window=256), 2000, rounds=0)
