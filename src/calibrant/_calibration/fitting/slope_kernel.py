"""The compiled loop of the fit of a map's slopes."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled


@compiled
def add_mapped_bins(
    entries: tuple[Array, Array, Array],
    starts: Array,
    weights: Array,
    lines: Array,
    log_normalisers: Array,
    by_bin: Array,
) -> None:
    """Fill the positions' log normalisers, and add to each bin its mass under a map and that times its surprisal.

    `lines` has the map's intercept and slope in each bin.
    """
    bins, log_count, surprisal = entries
    terms = np.empty(len(lines))
    for row in range(len(starts)):
        start, size = starts[row, 0], starts[row, 1] - starts[row, 0]
        top = -math.inf
        for i in range(size):
            entry = start + i
            terms[i] = log_count[entry] - (lines[bins[entry], 0] + lines[bins[entry], 1] * surprisal[entry])
            top = max(top, terms[i])
        total = 0.0
        for i in range(size):
            terms[i] = math.exp(terms[i] - top)
            total += terms[i]
        log_normalisers[row] = top + math.log(total)
        for i in range(size):
            share = terms[i] * (weights[row] / total)
            by_bin[bins[start + i], 0] += share
            by_bin[bins[start + i], 1] += share * surprisal[start + i]
