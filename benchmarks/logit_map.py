"""Mending a distorted distilgpt2 with a map and with a temperature: python benchmarks/logit_map.py TEXT.jsonl

The first 3,000 characters of every other document fit the repairs, and those of the rest judge them.
"""

import json
import sys
from pathlib import Path

import calibrant as cb
from calibrant.hf import LanguageModel

texts = [json.loads(line)["text"][:3000] for line in Path(sys.argv[1]).read_text().splitlines()]
original = LanguageModel("distilbert/distilgpt2")
reference = cb.score(original, texts[1::2], spectrum=False)
distortions = {"temperature 0.7": cb.LogitMap((0.0,), (1 / 0.7,)), "a heavy tail": cb.LogitMap((0.0, 9.0), (1.0, 0.6))}


def excess(scores, over):
    found = cb.evaluate({"a": scores, "b": over}, losses="log").comparisons[0].difference
    return f"{found.mean:.4f} ± {found.high - found.mean:.4f}"


print("distortion | log loss over the original's: distorted | with a temperature | with a map | map minus temperature")
for name, distortion in distortions.items():
    model = original.with_map(distortion)
    repairs = (cb.calibrate(model, texts[::2], method=method) for method in ("temperature", "default"))
    scores = [cb.score(item, texts[1::2], spectrum=False) for item in (model, *repairs)]
    cells = [*(excess(item, reference) for item in scores), excess(scores[2], scores[1])]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
