"""Finding a row's softmax normaliser in compiled code, from one read of the row.

A normaliser is a pair (anchor, offset) under which the logit x has the surprisal (anchor - x) + offset. The anchor is a
logit near the top. Keeping the two apart preserves a tiny surprisal beside a large logit.

The row is summed in spans, each with a running shift subtracted before exp, so no pass is spent on the maximum.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled_helper
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, larger, use_widest_vectors

SPAN = 2048
MEASURES = 5  # for each span
_LEAST_SQUARED_TERM = 1e-18  # The square of a smaller one would be subnormal in float32, and so slow.
_MIN_OTHER_MASS = 1e-16  # `exp` clamps, so a row with less mass than this outside its top outcome takes the slow route


@compiled_helper
def sum_and_measure(span: Array, shift: Any, own: Any, measures: Array) -> float:
    """Return the sum of exp(logit - shift), and fill `measures` with what the metrics of ranks need of a span.

    Those are the numbers of logits that are over `own` and that equal it, the top logit, the sum of the squared terms
    of those that do not equal it, and the shift.
    """
    use_widest_vectors()
    zero = higher = tied = total = squares = decode(span.dtype.type(0))
    one, least = type(zero)(1), type(zero)(_LEAST_SQUARED_TERM)
    top = decode(span[0])
    for i in range(np.uint64(len(span))):
        logit = decode(span[i])
        term = exp(logit - shift)
        total = add_in_any_order(total, term)
        higher = add_in_any_order(higher, one if logit > own else zero)
        tied = add_in_any_order(tied, one if logit == own else zero)
        top = larger(top, logit)
        other = zero if logit == own else larger(term, least)
        squares = add_in_any_order(squares, other * other)
    measures[0] = higher
    measures[1] = tied
    measures[2] = top
    measures[3] = squares
    measures[4] = shift
    return float(np.float64(total))


@compiled_helper
def _sum_exp(span: Array, shift: Any, terms: Array, own: Any, measures: Array) -> float:
    """Return the sum of exp(logit - shift). Store each term in `terms`, and fill `measures`, unless they are empty."""
    use_widest_vectors()
    if len(measures):
        measured_total = sum_and_measure(span, shift, own, measures)
        if not len(terms):
            return measured_total
    total = decode(span.dtype.type(0))
    if not len(terms):
        for i in range(np.uint64(len(span))):
            total = add_in_any_order(total, exp(decode(span[i]) - shift))
        return float(np.float64(total))
    for i in range(np.uint64(len(span))):
        gap = decode(span[i]) - shift
        terms[i] = term = exp(gap) if not gap < np.float32(-80) else np.float32(0)
        total = add_in_any_order(total, term)
    return float(np.float64(total))


@compiled_helper
def max_logit(span: Array) -> Any:
    use_widest_vectors()
    top = decode(span[0])
    for i in range(np.uint64(len(span))):
        top = larger(top, decode(span[i]))
    return top


@compiled_helper
def _sum_exp_below(span: Array, top: Any) -> float:
    """Return the sum of exp(logit - top) over the logits that are below `top`."""
    use_widest_vectors()
    zero = total = decode(span.dtype.type(0))
    for i in range(np.uint64(len(span))):
        total = add_in_any_order(total, exp(decode(span[i]) - top) if decode(span[i]) < top else zero)
    return float(np.float64(total))


@compiled_helper
def find_normaliser_exactly(row: Array) -> tuple[float, float]:
    """Return a row's (anchor, offset) by a slow route in float64. The offset is NaN if the softmax is undefined."""
    argmax = 0
    others = 0.0
    for i in range(len(row)):
        argmax = i if decode(row[i]) > decode(row[argmax]) else argmax
    top = np.float64(decode(row[argmax]))
    for i in range(len(row)):
        if i != argmax and decode(row[i]) != -math.inf:
            others += math.exp(decode(row[i]) - top)
    return top, (math.log1p(others) if math.isfinite(top) else math.nan)


@compiled_helper
def find_normaliser(
    row: Array, guess: int, span_sums: Array, shifts: Array, terms: Array, measures: Array
) -> tuple[float, float]:
    """Return a row's (anchor, offset). The anchor is the top logit of the span with the most mass.

    If the result is not finite, or one outcome has all but 1e-16 of the mass, `find_normaliser_exactly` takes over.

    Args:
        row: The logits.
        guess: An outcome that may be likely, whose logit makes a good first shift.
        span_sums: Working memory, with one entry for each span.
        shifts: Receives the shift of each span.
        terms: Unless it is empty, receives exp(logit - its span's shift) for each outcome.
        measures: Unless it is empty, receives what `sum_and_measure` finds of each span, for the outcome `guess`.
    """
    shift = max(decode(row[guess]), decode(row[0]))
    total = 0.0
    heaviest = 0
    for index in range(len(span_sums)):
        span = row[index * SPAN : index * SPAN + SPAN]
        span_terms = terms[index * SPAN : index * SPAN + SPAN]
        span_measures = measures[index * MEASURES : index * MEASURES + MEASURES]
        span_sum = _sum_exp(span, shift, span_terms, decode(row[guess]), span_measures)
        if span_sum > 1e6:  # The shift is far too low, so raise it and sum this span again.
            new_shift = max_logit(span)
            rescale = math.exp(np.float64(shift) - new_shift)
            for earlier in range(index):
                span_sums[earlier] *= rescale
            shift = new_shift
            total = total * rescale
            span_sum = _sum_exp(span, new_shift, span_terms, decode(row[guess]), span_measures)
        span_sums[index] = span_sum
        shifts[index] = shift
        total = total + span_sum
        if span_sum > span_sums[heaviest]:
            heaviest = index
    span = row[heaviest * SPAN : heaviest * SPAN + SPAN]
    top = max_logit(span)
    top_above_shift = np.float64(top) - shift
    offset = math.log(total) - top_above_shift
    if offset < 0.3:
        # One outcome holds nearly everything. Summing the others apart keeps its tiny surprisal exact.
        others = 0.0
        for index in range(len(span_sums)):
            others += span_sums[index] if index != heaviest else 0.0
        others = others * math.exp(-top_above_shift) + _sum_exp_below(span, top)
        offset = math.log1p(others) if others > _MIN_OTHER_MASS else math.nan
    return (np.float64(top), offset) if math.isfinite(top + offset) else find_normaliser_exactly(row)
