"""A row's normaliser in compiled code, from one read of it.

Spans of the row are summed against a running reference, so no pass is spent on the maximum.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import helper
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, larger, use_widest_vectors

SPAN = 2048
_LEAST_REST = 1e-16  # `exp` clamps, so an outcome that holds all but this much of the mass takes the slow way


@helper
def _sum_exp(span: Array, reference: Any, kept: Array) -> float:
    """The sum of exp(logit - reference). The terms are left in `kept`, if it has room."""
    use_widest_vectors()
    total = decode(span.dtype.type(0))
    if not len(kept):
        for i in range(np.uint64(len(span))):
            total = add_in_any_order(total, exp(decode(span[i]) - reference))
        return float(np.float64(total))
    for i in range(np.uint64(len(span))):
        gap = decode(span[i]) - reference
        kept[i] = term = exp(gap) if not gap < np.float32(-80) else np.float32(0)
        total = add_in_any_order(total, term)
    return float(np.float64(total))


@helper
def _top(span: Array) -> Any:
    use_widest_vectors()
    top = decode(span[0])
    for i in range(np.uint64(len(span))):
        top = larger(top, decode(span[i]))
    return top


@helper
def _sum_under(span: Array, top: Any) -> float:
    """The sum of exp(logit - top) over the logits that are under it."""
    use_widest_vectors()
    zero = total = decode(span.dtype.type(0))
    for i in range(np.uint64(len(span))):
        total = add_in_any_order(total, exp(decode(span[i]) - top) if decode(span[i]) < top else zero)
    return float(np.float64(total))


@helper
def exact_normaliser(row: Array) -> tuple[float, float]:
    """As `normaliser`, for any row. A bad one gives NaN."""
    best, rest = 0, 0.0
    for i in range(len(row)):
        best = i if decode(row[i]) > decode(row[best]) else best
    top = np.float64(decode(row[best]))
    for i in range(len(row)):
        if i != best and decode(row[i]) != -math.inf:
            rest += math.exp(decode(row[i]) - top)
    return top, (math.log1p(rest) if math.isfinite(top) else math.nan)


@helper
def normaliser(row: Array, guess: int, sums: Array, references: Array, kept: Array) -> tuple[float, float]:
    """(a, b) such that the surprisal of logit x is (a - x) + b, where a is the top logit of the heaviest span.

    `guess` is an outcome that may be likely. Each span leaves its reference, and any `kept` terms are relative to it.
    """
    reference = max(decode(row[guess]), decode(row[0]))
    total, heaviest = 0.0, 0
    for at in range(len(sums)):
        span, own = row[at * SPAN : at * SPAN + SPAN], kept[at * SPAN : at * SPAN + SPAN]
        part = _sum_exp(span, reference, own)
        if part > 1e6:
            best = _top(span)
            shrink = math.exp(np.float64(reference) - best)
            for earlier in range(at):
                sums[earlier] *= shrink
            reference, total, part = best, total * shrink, _sum_exp(span, best, own)
        sums[at], references[at], total = part, reference, total + part
        if part > sums[heaviest]:
            heaviest = at
    span = row[heaviest * SPAN : heaviest * SPAN + SPAN]
    top = _top(span)
    above = np.float64(top) - reference
    offset = math.log(total) - above
    if offset < 0.3:
        # One outcome holds nearly everything. Summing the others apart keeps its tiny surprisal exact.
        rest = 0.0
        for at in range(len(sums)):
            rest += sums[at] if at != heaviest else 0.0
        rest = rest * math.exp(-above) + _sum_under(span, top)
        offset = math.log1p(rest) if rest > _LEAST_REST else math.nan
    return (np.float64(top), offset) if math.isfinite(top + offset) else exact_normaliser(row)
