"""The compiled kernel that compares two models' logits: KL, total variation, top outcomes, and p's mass by q's bucket.

Throughout, p is the reference and q the model. An outcome's weight is exp(p's logit - anchor), which is its probability
under p times a constant for the row.
A row's normaliser is a pair (anchor, offset), under which the logit x has the surprisal (anchor - x) + offset.

KL is summed as p (exp(g) - 1 - g), with g = ln(q / p). No term is negative and an error in a normaliser is of second
order, so float32 resolves a KL of 1e-9. A span in which a probability is tiny or 0 is summed again in float64.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._core.lattice import AUDIT_EDGES, DECADE, EDGES, FIRST_BODY_CELL
from calibrant._logits.cpu.simd import (
    add_in_any_order,
    decode,
    exp,
    exp_parts,
    larger,
    multiply_add,
    prefetch_to_l2,
    read_row,
    smaller,
    use_widest_vectors,
)

SPAN = 1024
KL, VARIATION, AGREES = range(3)
_FIRST_DECADE = int(np.searchsorted(AUDIT_EDGES, EDGES[FIRST_BODY_CELL]))  # the bucket from 0.1 to 0.01
_BODY_START = float(EDGES[FIRST_BODY_CELL])
_MAX_ANCHOR_GAP = 30  # A target more than this many nats below the top logit is too poor an anchor for its row.
_MIN_FAST_LOGPROB = -75.0
_MAX_FAST_LOGIT = 250.0  # Among larger logits, float32 cannot resolve the edges of the buckets.


@compiled_helper
def _prefetch_span(row: Array, start: int) -> None:
    """Prefetch the span after next.

    The processor's own prefetching stops at each page, which leaves a third of the time to waiting.
    """
    for index in range(start + 2 * SPAN, start + 3 * SPAN, 64 // row.itemsize):
        prefetch_to_l2(row, index)


@compiled_helper
def _fill_span_weights(p: Array, anchor: Any, weights: Array) -> tuple[Any, Any, Any]:
    """Fill in one span's weights. Return their sum, and the span's lowest and highest logits."""
    use_widest_vectors()
    dtype = weights.dtype.type
    total = dtype(0)
    low = dtype(np.inf)
    top = dtype(-np.inf)
    for i in range(np.uint64(len(p))):
        x = dtype(decode(p[i]))
        weights[i] = weight = exp(x - anchor)
        total = add_in_any_order(total, weight)
        low = smaller(low, x)
        top = larger(top, x)
    return total, low, top


@compiled_helper
def _fill_weights(p: Array, anchor: Any, weights: Array, span_minima: Array) -> tuple[float, Any, int]:
    """Fill in a row's weights, and each span's lowest logit.

    Return the sum of the weights, the highest logit, and the start of the span that holds it.
    """
    total = 0.0
    row_top = weights.dtype.type(-np.inf)
    top_span = 0
    for start in range(0, len(p), SPAN):
        _prefetch_span(p, start)
        span_total, span_minima[start // SPAN], top = _fill_span_weights(
            p[start : start + SPAN], anchor, weights[start : start + SPAN]
        )
        total += span_total
        if top > row_top:
            row_top = top
            top_span = start
    return total, row_top, top_span


@compiled_helper
def _sum_span(p: Array, q: Array, weights: Array, anchors: Any, offset_gap: Any) -> tuple[Any, Any, Any, Any]:
    """Return a span's KL and l1 distance, both in units of the weights, and q's lowest and highest logits in it.

    `anchors` is p's anchor and then q's, and `offset_gap` is q's offset less p's.
    """
    use_widest_vectors()
    dtype = weights.dtype.type
    kl = dtype(0)
    variation = dtype(0)
    low = dtype(np.inf)
    top = dtype(-np.inf)
    for i in range(np.uint64(len(p))):
        x = dtype(decode(q[i]))
        log_ratio = ((x - anchors[1]) - (dtype(decode(p[i])) - anchors[0])) - offset_gap
        scale, remainder = exp_parts(log_ratio)
        excess = multiply_add(scale, remainder, scale - dtype(1))
        kl = add_in_any_order(kl, weights[i] * (excess - log_ratio))
        variation = add_in_any_order(variation, weights[i] * abs(excess))
        low = smaller(low, x)
        top = larger(top, x)
    return kl, variation, low, top


@compiled_helper
def _sum_below_edges(q: Array, weights: Array, edges: Array) -> tuple[Any, ...]:
    """Return the weight of the outcomes whose logit in q is at or below each of eight edges.

    Masked sums vectorise, whereas additions to a histogram do not.
    """
    use_widest_vectors()
    dtype = weights.dtype.type
    zero = s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = dtype(0)
    e0, e1, e2, e3, e4, e5, e6, e7 = edges[0], edges[1], edges[2], edges[3], edges[4], edges[5], edges[6], edges[7]
    for i in range(np.uint64(len(q))):
        weight = weights[i]
        x = dtype(decode(q[i]))
        s0 = add_in_any_order(s0, weight if x <= e0 else zero)
        s1 = add_in_any_order(s1, weight if x <= e1 else zero)
        s2 = add_in_any_order(s2, weight if x <= e2 else zero)
        s3 = add_in_any_order(s3, weight if x <= e3 else zero)
        s4 = add_in_any_order(s4, weight if x <= e4 else zero)
        s5 = add_in_any_order(s5, weight if x <= e5 else zero)
        s6 = add_in_any_order(s6, weight if x <= e6 else zero)
        s7 = add_in_any_order(s7, weight if x <= e7 else zero)
    return s0, s1, s2, s3, s4, s5, s6, s7


@compiled_helper
def _sum_between_edges(q: Array, weights: Array, upper: Any, lower: Any) -> Any:
    """Return the weight of the outcomes whose logit in q is above `lower` and at or below `upper`."""
    use_widest_vectors()
    zero = total = weights.dtype.type(0)
    for i in range(np.uint64(len(q))):
        x = weights.dtype.type(decode(q[i]))
        total = add_in_any_order(total, weights[i] if (x <= upper) & (x > lower) else zero)
    return total


@compiled_helper
def _add_decades(q: Array, weights: Array, low: Any, top: Any, edges: Array, unit: float, masses: Array) -> None:
    """Add each weight, times `unit`, to the bucket for the decade of its probability under q.

    `edges` are the logits of q at which the decades begin. `low` and `top` are the span's extremes.
    """
    first = 0
    while top <= edges[first + 1]:
        first += 1
    while low <= edges[first]:
        sums = _sum_below_edges(q, weights, edges[first:])
        for step in range(8):
            upper = edges[first + step]
            lower = edges[first + step + 1]
            below = sums[step + 1] if step < 7 else sums[step] * (low <= lower)
            # A difference that has lost digits is summed again on its own.
            in_decade = (
                sums[step] - below if below <= 0.99 * sums[step] else _sum_between_edges(q, weights, upper, lower)
            )
            masses[_FIRST_DECADE + first + step] += in_decade * unit
        first += 8


@compiled_helper
def _find_bucket(surprisal: float) -> int:
    bucket = 0
    while bucket + 1 < len(AUDIT_EDGES) and AUDIT_EDGES[bucket + 1] <= surprisal:
        bucket += 1
    return bucket


@compiled_helper
def _sum_span_exactly(p: Array, q: Array, normalisers: Any, masses: Array) -> tuple[float, float]:
    """Return a span's KL and l1 distance in float64, and add p's mass to `masses` unless that is empty.

    `normalisers` is p's anchor and offset, and then q's.
    """
    kl = variation = 0.0
    for i in range(len(p)):
        log_p = (decode(p[i]) - normalisers[0]) - normalisers[1]
        log_q = (decode(q[i]) - normalisers[2]) - normalisers[3]
        prob_p = math.exp(log_p)
        prob_q = math.exp(log_q)
        variation += abs(prob_p - prob_q)
        if prob_p == 0:
            kl += prob_q
        else:
            kl += max(prob_p * (log_p - log_q) - (prob_p - prob_q), 0.0)
            if len(masses):
                masses[_find_bucket(-log_q)] += prob_p
    return kl, variation


@compiled_helper
def _find_logit(row: Array, start: int, logit: Any) -> int:
    """Return the index of the first outcome with this logit in the span that begins at `start`."""
    use_widest_vectors()
    span = row[start : start + SPAN]
    first = np.int32(SPAN)
    for i in range(np.uint64(len(span))):
        first = min(first, np.int32(i) if decode(span[i]) == logit else np.int32(SPAN))
    return start + int(first)


@compiled_helper
def _are_equal(p: Array, q: Array) -> bool:
    index = 0
    while index < len(p) and decode(p[index]) == decode(q[index]):
        index += 1
    return index == len(p)


@compiled
def scan(
    reference: tuple[Array, Array, int, Array],
    model: tuple[Array, Array, int, Array],
    targets: Array,
    normalisers: Array,
    blocks: Array,
    results: Array,
    masses: Array,
    scratch: tuple[Array, Array, Array],
) -> None:
    """Fill `results[KL]`, `results[VARIATION]` and `results[AGREES]`, which have an entry for each row.

    The reference's mass is added to `masses`, shaped (blocks, buckets), unless that has no columns. `reference` and
    `model` are each a `host.RowLayout`, and `normalisers` are the model's. The KL is NaN where the reference's softmax
    is undefined.
    """
    weights, span_minima, edges = scratch
    dtype = weights.dtype.type
    for r in range(len(blocks)):
        p = read_row(reference[0], reference[1][r], reference[2], reference[3])
        q = read_row(model[0], model[1][r], model[2], model[3])
        anchor = dtype(decode(p[targets[r]]))
        total, top_p, top_span_p = _fill_weights(p, anchor, weights, span_minima)
        if not top_p - anchor < _MAX_ANCHOR_GAP:
            anchor = top_p
            total, top_p, top_span_p = _fill_weights(p, anchor, weights, span_minima)
        if math.isnan(total):
            results[KL, r] = math.nan
            continue
        # The (anchor, offset) of p, and then that of q.
        pairs = (np.float64(anchor), math.log(total), normalisers[r, 0], normalisers[r, 1])
        block_masses = masses[blocks[r]]
        logsumexp_p = pairs[0] + pairs[1]
        logsumexp_q = pairs[2] + pairs[3]
        for decade in range(len(edges)):
            edges[decade] = logsumexp_q - _BODY_START - decade * DECADE
        kl = 0.0
        l1 = 0.0
        top_q = dtype(-np.inf)
        top_span_q = 0
        for start in range(0, len(p), SPAN):
            stop = min(start + SPAN, len(p))
            span_p = p[start:stop]
            span_q = q[start:stop]
            span_weights = weights[start:stop]
            _prefetch_span(q, start)
            anchors = (anchor, dtype(pairs[2]))
            offset_gap = dtype(pairs[3] - pairs[1])
            weighted_kl, weighted_l1, low, top = _sum_span(span_p, span_q, span_weights, anchors, offset_gap)
            span_kl = weighted_kl / total
            span_l1 = weighted_l1 / total
            if top > top_q:
                top_q = top
                top_span_q = start
            min_logprob = min(span_minima[start // SPAN] - logsumexp_p, low - logsumexp_q)
            if min_logprob < _MIN_FAST_LOGPROB or max(abs(logsumexp_p), abs(logsumexp_q)) > _MAX_FAST_LOGIT:
                span_kl, span_l1 = _sum_span_exactly(span_p, span_q, pairs, block_masses)
            elif len(block_masses):
                _add_decades(span_q, span_weights, low, top, edges, 1 / total, block_masses)
                # Outcomes with q above 0.1 have buckets finer than a decade. Few spans hold one.
                searched = len(span_q) if top > edges[0] else 0
                for i in range(searched):
                    if decode(span_q[i]) > edges[0]:
                        block_masses[_find_bucket(logsumexp_q - decode(span_q[i]))] += span_weights[i] / total
            kl = kl + span_kl
            l1 = l1 + span_l1
        if kl < 1e-9 and _are_equal(p, q):  # Equal rows get exactly 0, whatever the rounding.
            kl = l1 = 0.0
        agrees = _find_logit(p, top_span_p, top_p) == _find_logit(q, top_span_q, top_q)
        for i in range(len(p), len(q)):  # outcomes that the reference lacks
            extra = math.exp((decode(q[i]) - pairs[2]) - pairs[3])
            kl = kl + extra
            l1 = l1 + extra
            agrees = agrees and decode(q[i]) <= top_q
        results[KL, r] = max(kl, 0.0)
        results[VARIATION, r] = min(l1 / 2, 1.0)
        results[AGREES, r] = agrees


def allocate_scratch(width: int, dtype: type[np.floating]) -> tuple[Array, Array, Array]:
    """Return one thread's working memory for `scan`."""
    return (
        np.empty(width, dtype),
        np.empty(-(-width // SPAN), dtype),
        np.empty(int(-_MIN_FAST_LOGPROB / DECADE) + 12, dtype),
    )
