"""Calibrating a table of 1e7 outcomes from 1e6 draws, against one sort of its probabilities."""

import numpy as np
from timing import best

import calibrant as cb

rng = np.random.default_rng(0)
p = rng.permutation(1 / np.arange(1, 10**7 + 1))
q = p**1.2
model, draws = cb.Table(np.arange(len(q)), q), rng.choice(len(p), 10**6, p=p / p.sum())
times = best(3, calibrate=lambda: cb.calibrate(model, draws), argsort=lambda: np.argsort(q))
print(f"calibrate: {times['calibrate']:.2f} s, {times['calibrate'] / times['argsort']:.2f}x one numpy.argsort")
