"""Peak memory of a process that evaluates and audits a stream of scores, in documents of 1,000."""

import sys
import time

import numpy as np
from timing import apart, peak_megabytes

import calibrant as cb

BATCH = 100_000


def stream(count):
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, 50_001)
    model = cb.Table(np.arange(len(weights)), weights)
    pool = np.array(model.sample(20 * BATCH, rng))
    for first in range(0, count, BATCH):
        start = rng.integers(len(pool) - BATCH)
        yield cb.score(model, pool[start : start + BATCH], documents=np.arange(first, first + BATCH) // 1000)


if sys.argv[1:]:
    started = time.perf_counter()
    found = cb.evaluate(stream(int(sys.argv[1]))).models["model"]
    print(found.observations, peak_megabytes(), time.perf_counter() - started)
else:
    for power in (7, 8, 9):
        rows, memory, seconds = apart(__file__, 10**power)
        print(f"{rows:.0e} scores: {memory:.0f} MB, {seconds:.0f} s", flush=True)
