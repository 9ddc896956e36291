"""The compiled kernel for two models' logits: KL, total variation, top outcomes, and p's mass by q's bucket.

KL is summed as p (exp(g) - 1 - g), with g = ln(q / p). No term is negative and an error in a normaliser is of second
order, so float32 resolves a KL of 1e-9. A span in which a probability is tiny or 0 is done again in float64.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._core.lattice import AUDIT_EDGES, BODY, DECADE, EDGES
from calibrant._logits.simd import (
    add_in_any_order,
    decode,
    exp_parts,
    larger,
    multiply_add,
    smaller,
    use_widest_vectors,
)

SPAN = 2048
KL, VARIATION, AGREES = range(3)
_FIRST_DECADE = int(np.searchsorted(AUDIT_EDGES, EDGES[BODY]))  # the bucket from 0.1 to 0.01
_START = float(EDGES[BODY])
_LEAST_LOG = -75.0
_LARGEST = 250.0  # of a logit, beyond which float32 cannot place the edges of buckets


@helper
def _terms(p: Array, q: Array, anchors: Any, offset: Any, shift: Any, shares: Array) -> tuple[Any, ...]:
    """One span's KL and twice its variation, and the range of each side's logits. Each p is left in `shares`."""
    use_widest_vectors()
    kind = shares.dtype.type
    kl = variation = kind(0)
    low_p = low_q = kind(np.inf)
    top_p = top_q = kind(-np.inf)
    for i in range(np.uint64(len(p))):
        xp, xq = kind(decode(p[i])), kind(decode(q[i]))
        low_p, top_p, low_q, top_q = smaller(low_p, xp), larger(top_p, xp), smaller(low_q, xq), larger(top_q, xq)
        scale, rest = exp_parts((xp - anchors[0]) - offset)
        shares[i] = share = multiply_add(scale, rest, scale)
        gap = ((xq - anchors[1]) - (xp - anchors[0])) - shift
        scale, rest = exp_parts(gap)
        excess = multiply_add(scale, rest, scale - kind(1))
        kl = add_in_any_order(kl, share * (excess - gap))
        variation = add_in_any_order(variation, share * abs(excess))
    return kl, variation, low_p, top_p, low_q, top_q


@helper
def _add_four(q: Array, shares: Array, origin: float, decade: int, masses: Array) -> None:
    """Add to four decades, of which 0 begins at the logit `origin`. Masked sums vectorise, unlike a histogram."""
    use_widest_vectors()
    kind = shares.dtype.type
    zero = a = b = c = d = kind(0)
    e0, e1, e2 = (
        kind(origin - decade * DECADE),
        kind(origin - (decade + 1) * DECADE),
        kind(origin - (decade + 2) * DECADE),
    )
    e3, e4 = kind(origin - (decade + 3) * DECADE), kind(origin - (decade + 4) * DECADE)
    for i in range(np.uint64(len(q))):
        share, x = shares[i], kind(decode(q[i]))
        a = add_in_any_order(a, share if (x <= e0) & (not x <= e1) else zero)
        b = add_in_any_order(b, share if (x <= e1) & (not x <= e2) else zero)
        c = add_in_any_order(c, share if (x <= e2) & (not x <= e3) else zero)
        d = add_in_any_order(d, share if (x <= e3) & (not x <= e4) else zero)
    for step, total in enumerate((a, b, c, d)):
        masses[_FIRST_DECADE + decade + step] += total


@helper
def _add_masses(q: Array, shares: Array, normaliser: float, low: float, top: float, masses: Array) -> None:
    """Add each p to the bucket of its q."""
    origin = normaliser - _START
    for decade in range(max(int((origin - top) / DECADE - 1e-4), 0), int((origin - low) / DECADE + 1e-4) + 1, 4):
        _add_four(q, shares, origin, decade, masses)
    edge = shares.dtype.type(origin)
    for i in range(len(q) if top > edge else 0):
        if decode(q[i]) > edge:
            masses[_bucket(normaliser - decode(q[i]))] += shares[i]


@helper
def _bucket(surprisal: float) -> int:
    bucket = 0
    while bucket + 1 < len(AUDIT_EDGES) and AUDIT_EDGES[bucket + 1] <= surprisal:
        bucket += 1
    return bucket


@helper
def _slowly(p: Array, q: Array, at: Array, masses: Array) -> tuple[float, float]:
    kl = variation = 0.0
    for i in range(len(p)):
        lp, lq = (decode(p[i]) - at[0]) - at[1], (decode(q[i]) - at[2]) - at[3]
        share, own = math.exp(lp), math.exp(lq)
        variation += abs(share - own)
        if share == 0:
            kl += own
        else:
            kl += max(share * (lp - lq) - (share - own), 0.0)
            if len(masses):
                masses[_bucket(-lq)] += share
    return kl, variation


@helper
def _first(row: Array, start: int, logit: Any) -> int:
    use_widest_vectors()
    part, first = row[start : start + SPAN], np.int32(SPAN)
    for i in range(np.uint64(len(part))):
        first = min(first, np.int32(i) if decode(part[i]) == logit else np.int32(SPAN))
    return start + int(first)


@helper
def _are_equal(p: Array, q: Array) -> bool:
    at = 0
    while at < len(p) and decode(p[at]) == decode(q[at]):
        at += 1
    return at == len(p)


@compiled
def row_of(flat: Array, offset: int, stride: int, gathered: Array) -> Array:
    if stride == 1:
        return flat[offset : offset + len(gathered)]
    for i in range(len(gathered)):
        gathered[i] = flat[offset + i * stride]
    return gathered


@compiled
def scan(
    reference: tuple[Array, Array, int, Array],
    model: tuple[Array, Array, int, Array],
    normalisers: Array,
    blocks: Array,
    found: Array,
    masses: Array,
    shares: Array,
) -> None:
    """Fill `found[KL]`, `[VARIATION]` and `[AGREES]`, and add to `masses` by block unless its rows are empty.

    Each side is its flat storage, where its rows start, their stride, and room for one row.
    """
    kind = shares.dtype.type
    for r in range(len(blocks)):
        p = row_of(reference[0], reference[1][r], reference[2], reference[3])
        q = row_of(model[0], model[1][r], model[2], model[3])
        at, mass = normalisers[r], masses[blocks[r]]
        of_p, of_q = at[0] + at[1], at[2] + at[3]
        kl = variation = 0.0
        best_p = best_q = kind(-np.inf)
        span_p = span_q = 0
        for start in range(0, len(p), SPAN):
            own_p, own_q = p[start : start + SPAN], q[start : start + SPAN]
            terms = _terms(own_p, own_q, (kind(at[0]), kind(at[2])), kind(at[1]), kind(at[3] - at[1]), shares)
            part, moved, low_p, top_p, low_q, top_q = terms
            if top_p > best_p:
                best_p, span_p = top_p, start
            if top_q > best_q:
                best_q, span_q = top_q, start
            if min(low_p - of_p, low_q - of_q) < _LEAST_LOG or max(abs(of_p), abs(of_q)) > _LARGEST:
                part, moved = _slowly(own_p, own_q, at, mass)
            elif len(mass):
                _add_masses(own_q, shares, of_q, low_q, top_q, mass)
            kl, variation = kl + part, variation + moved
        if kl < 1e-9 and _are_equal(p, q):
            kl = variation = 0.0
        found[KL, r], found[VARIATION, r] = max(kl, 0.0), min(variation / 2, 1.0)
        found[AGREES, r] = _first(p, span_p, best_p) == _first(q, span_q, best_q)
