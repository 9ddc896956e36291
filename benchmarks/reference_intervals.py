"""The intervals of KL on real documents: distilgpt2 against copies of it with rounded weights.

    python benchmarks/reference_intervals.py paragraphs.jsonl

It takes some minutes and 8 GB. The population is the openings of 300 paragraphs, from which 40 are drawn at a time.
"""

import copy
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import calibrant as cb
from calibrant._stats.intervals import Level
from calibrant._stats.totals import document_ratio, document_skew

NAME, DRAWN, RUNS, LEVEL = "distilbert/distilgpt2", 40, 20_000, Level(0.05)
texts = [json.loads(line)["text"][:300] for line in Path(sys.argv[1]).read_text().splitlines()[::7][:300]]
network, words = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)


def rounded(bits, offset=0.0):
    """Its blocks' weights to so many bits, in groups of 32."""
    own = copy.deepcopy(network)
    for weight in own.transformer.h.parameters():
        if weight.ndim == 2:
            groups = weight.data.T.reshape(-1, 32)
            step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            weight.data = ((torch.round(groups / step + offset) - offset) * step).view(weight.T.shape).T.contiguous()
    return cb.hf.LanguageModel(own, words)


def by_document(scores):
    with tempfile.TemporaryDirectory() as folder:
        scores.save(path := Path(folder, "scores.parquet"))
        groups = pandas.read_parquet(path).groupby("document")["reference:kl"]
    return groups.sum().to_numpy(), groups.size().to_numpy().astype(float)


def intervals(totals, sizes, draws, least=0.0):
    """The ends of ours, and of the t interval, for each draw."""
    found = []
    for own in draws:
        mean = document_ratio(totals[own], sizes[own])
        with_jumps = mean.allow_jumps(document_skew(totals[own], sizes[own]).jumps(), sizes[own].sum())
        found.append((LEVEL.interval(with_jumps, (least, np.inf)), LEVEL.interval(mean)))
    return np.array([[(item.low, item.high) for item in pair] for pair in found]).transpose(1, 2, 0)


models = {f"{bits} bits": rounded(bits) for bits in (8, 6, 5, 4)} | {"4 bits, shifted": rounded(4, 0.25)}
sums = {}
for sketch in ("all", None):
    kept = cb.score(cb.hf.LanguageModel(network, words), texts, keep_distribution=True, sketch=sketch)
    sums[sketch] = {name: by_document(cb.score(model, texts, reference=kept)) for name, model in models.items()}
    del kept

draws = np.random.default_rng(0).integers(len(texts), size=(RUNS, DRAWN))
print(
    "| Model | KL | Covered, exact | From the sketch | By a t interval | Width, sketch over exact | Least lower end |"
)
for name in models:
    exact, sizes = sums["all"][name]
    truth = exact.sum() / sizes.sum()
    (ours, plain), (sketched, _) = (intervals(sums[sketch][name][0], sizes, draws) for sketch in sums)
    covered = (f"{np.mean((low <= truth) & (truth <= high)):.1%}" for low, high in (ours, sketched, plain))
    wider = np.diff(sketched, axis=0).mean() / np.diff(ours, axis=0).mean()
    print(f"| {name} | {truth:.3g} | {' | '.join(covered)} | {wider:.2f} | {min(ours.min(), sketched.min()):.2g} |")

for a, b in itertools.combinations(list(models)[1:], 2):
    first, second = sums[None][a][0], sums[None][b][0]
    found = intervals(first - second * first.sum() / second.sum(), sizes, draws, -np.inf)
    ours, plain = (np.mean((low > 0) | (high < 0)) for low, high in found)
    print(f"{a} and {b}, scaled to the same KL, have a winner in {ours:.1%} of draws ({plain:.1%} by a t interval)")
