"""What twenty slices, or the classes, add to the time of `from_logits`, on about 1e8 float32 logits and 2 threads."""

import statistics
from functools import partial

import numpy as np
from timing import turns

import calibrant as cb

rng = np.random.default_rng(0)
print("logits | documents | time | with twenty slices | with classes, each in the median round")
for rows, width in ((2048, 50_257), (102_400, 1000)):
    logits, targets = rng.standard_normal((rows, width), np.float32) * 2.5, rng.integers(width, size=rows)
    for count in (40, 400, None):
        documents = None if count is None else np.arange(rows) * count // rows
        values = rng.integers(20, size=rows) if count is None else documents % 20
        plain = partial(cb.from_logits, logits, targets, documents=documents)
        times = turns(
            15, plain=plain, slices=partial(plain, slices={"domain": values}), classes=partial(plain, by_class=True)
        )
        added = (statistics.median(np.divide(times[name], times["plain"])) - 1 for name in ("slices", "classes"))
        cells = [
            f"{rows:,} x {width:,}",
            count or "None",
            f"{min(times['plain']) * 1e3:.0f} ms",
            *(f"{share:+.0%}" for share in added),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
