"""A target's rank, the top probability and the Brier score in compiled code, with no sort and no pass of their own."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._logits.cpu.normaliser import MEASURES, SPAN, max_logit, sum_and_measure
from calibrant._logits.cpu.simd import decode, read_row


@compiled_helper
def combine_spans(measures: Array, surprisal: float, anchor: float, offset: float, out: Array) -> None:
    """Fill `out` with a row's `RANK_STATISTICS`, from its spans' measures, target's surprisal and normaliser."""
    higher = tied = squares = 0.0
    top = anchor
    for start in range(0, len(measures), MEASURES):
        higher += measures[start]
        tied += measures[start + 1]
        if measures[start + 2] > -math.inf:
            top = max(top, measures[start + 2])
            squares += measures[start + 3] * math.exp(2 * ((measures[start + 4] - anchor) - offset))
    out[0] = higher
    out[1] = tied
    out[2] = math.exp((top - anchor) - offset)
    out[3] = math.expm1(-surprisal) ** 2 + squares + (tied - 1) * math.exp(-2 * surprisal)


@compiled
def measure(layout: tuple[Array, Array, int, Array], targets: Array, ranks: Array) -> None:
    """Fill `ranks` for rows that the wide kernel does not take. `layout` is a `host.RowLayout`."""
    flat, row_starts, stride, buffer = layout
    measures = np.empty(-(-len(buffer) // SPAN) * MEASURES)
    for r in range(len(row_starts)):
        row = read_row(flat, row_starts[r], stride, buffer)
        top, own = max_logit(row), decode(row[targets[r]])
        total = 0.0
        for index in range(len(measures) // MEASURES):
            total += sum_and_measure(row[index * SPAN : index * SPAN + SPAN], top, own, measures[index * MEASURES :])
        offset = max(math.log(total), 0.0)
        combine_spans(measures, (np.float64(top) - own) + offset, np.float64(top), offset, ranks[r])
