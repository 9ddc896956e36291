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
from calibrant._logits.cpu.simd import (
    add_in_any_order,
    decode,
    exp,
    exp_parts,
    larger,
    multiply_add,
    prefetch_to_l2,
    row_of,
    smaller,
    use_widest_vectors,
)

SPAN = 1024
KL, VARIATION, AGREES = range(3)
_FIRST_DECADE = int(np.searchsorted(AUDIT_EDGES, EDGES[BODY]))  # the bucket from 0.1 to 0.01
_START = float(EDGES[BODY])
_FAR = 30  # nats under the top, beyond which a target is too poor an anchor for its row
_LEAST_LOG = -75.0
_LARGEST = 250.0  # of a logit, beyond which float32 cannot place the edges of buckets


@helper
def _fetch_ahead(row: Array, start: int) -> None:
    """The processor's own prefetching stops at each page, and leaves a third of the time to waiting."""
    for at in range(start + 2 * SPAN, start + 3 * SPAN, 64 // row.itemsize):
        prefetch_to_l2(row, at)


@helper
def _exps(p: Array, anchor: Any, shares: Array) -> tuple[Any, Any, Any]:
    """Fill `shares` with exp(logit - anchor). Returns their sum, and the least and the top logit."""
    use_widest_vectors()
    kind = shares.dtype.type
    total, low, top = kind(0), kind(np.inf), kind(-np.inf)
    for i in range(np.uint64(len(p))):
        x = kind(decode(p[i]))
        shares[i] = share = exp(x - anchor)
        total, low, top = add_in_any_order(total, share), smaller(low, x), larger(top, x)
    return total, low, top


@helper
def _shares(p: Array, anchor: Any, shares: Array, lows: Array) -> tuple[float, Any, int]:
    """The same for a row, with each span's least logit in `lows`. Returns the sum, the top logit and its span."""
    total, best, where = 0.0, shares.dtype.type(-np.inf), 0
    for start in range(0, len(p), SPAN):
        _fetch_ahead(p, start)
        part, lows[start // SPAN], top = _exps(p[start : start + SPAN], anchor, shares[start : start + SPAN])
        total += part
        if top > best:
            best, where = top, start
    return total, best, where


@helper
def _terms(p: Array, q: Array, shares: Array, anchors: Any, shift: Any) -> tuple[Any, Any, Any, Any]:
    """In units of `shares`, one span's KL and twice its variation. Then q's least and top logit."""
    use_widest_vectors()
    kind = shares.dtype.type
    kl, variation, low, top = kind(0), kind(0), kind(np.inf), kind(-np.inf)
    for i in range(np.uint64(len(p))):
        x = kind(decode(q[i]))
        gap = ((x - anchors[1]) - (kind(decode(p[i])) - anchors[0])) - shift
        scale, rest = exp_parts(gap)
        excess = multiply_add(scale, rest, scale - kind(1))
        kl = add_in_any_order(kl, shares[i] * (excess - gap))
        variation = add_in_any_order(variation, shares[i] * abs(excess))
        low, top = smaller(low, x), larger(top, x)
    return kl, variation, low, top


@helper
def _under(q: Array, shares: Array, edges: Array) -> tuple[Any, ...]:
    """The shares under each of eight edges. Masked sums vectorise, where adds to a histogram do not."""
    use_widest_vectors()
    kind = shares.dtype.type
    zero = s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = kind(0)
    e0, e1, e2, e3, e4, e5, e6, e7 = edges[0], edges[1], edges[2], edges[3], edges[4], edges[5], edges[6], edges[7]
    for i in range(np.uint64(len(q))):
        share, x = shares[i], kind(decode(q[i]))
        s0 = add_in_any_order(s0, share if x <= e0 else zero)
        s1 = add_in_any_order(s1, share if x <= e1 else zero)
        s2 = add_in_any_order(s2, share if x <= e2 else zero)
        s3 = add_in_any_order(s3, share if x <= e3 else zero)
        s4 = add_in_any_order(s4, share if x <= e4 else zero)
        s5 = add_in_any_order(s5, share if x <= e5 else zero)
        s6 = add_in_any_order(s6, share if x <= e6 else zero)
        s7 = add_in_any_order(s7, share if x <= e7 else zero)
    return s0, s1, s2, s3, s4, s5, s6, s7


@helper
def _between(q: Array, shares: Array, upper: Any, lower: Any) -> Any:
    use_widest_vectors()
    zero = total = shares.dtype.type(0)
    for i in range(np.uint64(len(q))):
        x = shares.dtype.type(decode(q[i]))
        total = add_in_any_order(total, shares[i] if (x <= upper) & (x > lower) else zero)
    return total


@helper
def _add_decades(q: Array, shares: Array, low: Any, top: Any, edges: Array, unit: float, masses: Array) -> None:
    """Add each share, times `unit`, to the decade of its q. `edges` are the logits at which those begin."""
    first = 0
    while top <= edges[first + 1]:
        first += 1
    while low <= edges[first]:
        sums = _under(q, shares, edges[first:])
        for step in range(8):
            upper, lower = edges[first + step], edges[first + step + 1]
            below = sums[step + 1] if step < 7 else sums[step] * (low <= lower)
            # A difference that has lost digits is summed again on its own.
            own = sums[step] - below if below <= 0.99 * sums[step] else _between(q, shares, upper, lower)
            masses[_FIRST_DECADE + first + step] += own * unit
        first += 8


@helper
def _bucket(surprisal: float) -> int:
    bucket = 0
    while bucket + 1 < len(AUDIT_EDGES) and AUDIT_EDGES[bucket + 1] <= surprisal:
        bucket += 1
    return bucket


@helper
def _slowly(p: Array, q: Array, at: Any, masses: Array) -> tuple[float, float]:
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
def scan(
    reference: tuple[Array, Array, int, Array],
    model: tuple[Array, Array, int, Array],
    targets: Array,
    normalisers: Array,
    blocks: Array,
    found: Array,
    masses: Array,
    scratch: tuple[Array, Array, Array],
) -> None:
    """Fill `found[KL]`, `[VARIATION]` and `[AGREES]`, and add to `masses` by block unless its rows are empty.

    Each side is its flat storage, where its rows start, their stride, and room for one row. `normalisers` are the
    model's. A bad row of the reference gives NaN.
    """
    shares, lows, edges = scratch
    kind = shares.dtype.type
    for r in range(len(blocks)):
        p = row_of(reference[0], reference[1][r], reference[2], reference[3])
        q = row_of(model[0], model[1][r], model[2], model[3])
        anchor = kind(decode(p[targets[r]]))
        total, best_p, span_p = _shares(p, anchor, shares, lows)
        if not best_p - anchor < _FAR:
            anchor = best_p
            total, best_p, span_p = _shares(p, anchor, shares, lows)
        if math.isnan(total):
            found[KL, r] = math.nan
            continue
        at, mass = (np.float64(anchor), math.log(total), normalisers[r, 0], normalisers[r, 1]), masses[blocks[r]]
        of_p, of_q = at[0] + at[1], at[2] + at[3]
        for decade in range(len(edges)):
            edges[decade] = of_q - _START - decade * DECADE
        kl, variation, best_q, span_q = 0.0, 0.0, kind(-np.inf), 0
        for start in range(0, len(p), SPAN):
            stop = min(start + SPAN, len(p))
            own_p, own_q, own = p[start:stop], q[start:stop], shares[start:stop]
            _fetch_ahead(q, start)
            terms, moves, low, top = _terms(own_p, own_q, own, (anchor, kind(at[2])), kind(at[3] - at[1]))
            part, moved = terms / total, moves / total
            if top > best_q:
                best_q, span_q = top, start
            if min(lows[start // SPAN] - of_p, low - of_q) < _LEAST_LOG or max(abs(of_p), abs(of_q)) > _LARGEST:
                part, moved = _slowly(own_p, own_q, at, mass)
            elif len(mass):
                _add_decades(own_q, own, low, top, edges, 1 / total, mass)
                for i in range(len(own_q) if top > edges[0] else 0):
                    if decode(own_q[i]) > edges[0]:
                        mass[_bucket(of_q - decode(own_q[i]))] += own[i] / total
            kl, variation = kl + part, variation + moved
        if kl < 1e-9 and _are_equal(p, q):
            kl = variation = 0.0
        agrees = _first(p, span_p, best_p) == _first(q, span_q, best_q)
        for i in range(len(p), len(q)):  # outcomes that the reference lacks
            extra = math.exp((decode(q[i]) - at[2]) - at[3])
            kl, variation, agrees = kl + extra, variation + extra, agrees and decode(q[i]) <= best_q
        found[KL, r], found[VARIATION, r] = max(kl, 0.0), min(variation / 2, 1.0)
        found[AGREES, r] = agrees


def scratch_for(size: int, kind: type[np.floating]) -> tuple[Array, Array, Array]:
    """Working memory for one thread."""
    return np.empty(size, kind), np.empty(-(-size // SPAN), kind), np.empty(int(-_LEAST_LOG / DECADE) + 12, kind)
