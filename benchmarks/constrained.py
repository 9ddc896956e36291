"""The fit under the calibration constraint against recalibrated q1: python benchmarks/constrained.py WORDS.csv

Both are trigrams fitted to the table itself. 100,000 draws calibrate them, and 100,000 others judge them. A fit under
log loss is the control.
"""

import csv
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import calibrant as cb

warnings.filterwarnings("ignore", "calibration raised")
words, probs = zip(*list(csv.reader(Path(sys.argv[1]).read_text().splitlines()))[1:], strict=True)
probs = np.array(probs, float)
valid, test = np.random.default_rng(1).multinomial(100_000, probs / probs.sum(), 2)


def compared(models, buckets):
    scores = {name: cb.score(model, words, counts=test) for name, model in zip("ab", models, strict=True)}
    return cb.evaluate(scores, losses="loglog", buckets=buckets).comparisons[0]


plain = cb.NGram.fit(words, probs, smoothing=0)
print("fitted under | seconds | buckets | gain in calibrated loglog | gain in loglog after calibrate")
for loss in ("loglog", "log"):
    start = time.perf_counter()
    models = plain, cb.NGram.fit(words, probs, smoothing=0, loss=loss, recalibrated=True)
    seconds = time.perf_counter() - start
    for buckets in (16, 32, 64):
        mended = [cb.calibrate(model, words, counts=valid, buckets=buckets, max_length=27) for model in models]
        gains = compared(models, buckets).difference, compared(mended, buckets).raw_difference
        cells = " | ".join(f"{gain.mean:.4f} ± {gain.high - gain.mean:.4f}" for gain in gains)
        print(f"| `{loss}` | {seconds:.0f} | {buckets} | {cells} |", flush=True)
