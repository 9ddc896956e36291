"""The compiled kernel: each row's target log-probability and spectrum, from one read of the logits.

The first pass sums exp over spans of a row against a running reference, so no pass is spent on the maximum. The
second finds the row in cache and makes one packed integer add per logit, count in the high bits and mass in the low,
into four interleaved histograms. Outcomes in the head and the far tail, which are few, are then placed one by one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from calibrant._arrays import Array
from calibrant._compiling import compiled, helper
from calibrant._lattice import BEYOND, BODY, BODY_CELLS, EDGES, FAR, FAR_RATE, WIDTH, ZERO
from calibrant._logits.simd import add_in_any_order, decode, exp

SPAN = 1024
LANES = 4
SLOTS = BODY_CELLS + 2  # the body's cells, between one slot for the head and one for the far tail
COUNT_SHIFT = 40
CAPACITY = 1 << (64 - COUNT_SHIFT)
# The share of a cell's top probability that an outcome lacks, 1 - exp(-WIDTH f) at the fraction f of the way through
# the cell, as the quadratic f (LINEAR - SQUARE f) in units of LACK. Its error is below 1e-6.
LACK = WIDTH / 65535
SQUARE = 2 * (math.expm1(-WIDTH) - 2 * math.expm1(-WIDTH / 2)) / LACK
LINEAR = SQUARE - math.expm1(-WIDTH) / LACK


@helper
def _sum_exp(row: Array, start: int, stop: int, reference: Any) -> float:
    total = decode(row.dtype.type(0))
    for i in range(np.uint64(start), np.uint64(stop)):
        total = add_in_any_order(total, exp(decode(row[i]) - reference))
    return float(np.float64(total))


@helper
def _argmax(row: Array, start: int, stop: int) -> int:
    best, top = start, decode(row[start])
    for i in range(np.uint64(start), np.uint64(stop)):
        if decode(row[i]) > top:
            best, top = np.int64(i), decode(row[i])  # type: ignore[assignment]
    return best


@helper
def _exact_normaliser(row: Array) -> tuple[float, float]:
    best = _argmax(row, 0, len(row))
    top, rest = np.float64(decode(row[best])), 0.0
    for i in range(len(row)):
        if i != best:
            rest += math.exp(decode(row[i]) - top)
    return top, (math.log1p(rest) if math.isfinite(top) else math.nan)


@helper
def _normaliser(row: Array, target: int, sums: Array) -> tuple[float, float]:
    """(a, b) such that the surprisal of logit x is (a - x) + b. Leaves each span's share of the mass in `sums`."""
    size = len(row)
    reference = max(decode(row[target]), decode(row[_argmax(row, 0, min(size, 16))]))
    total, heaviest = 0.0, 0
    for span in range(len(sums)):
        start, stop = span * SPAN, min(span * SPAN + SPAN, size)
        part = _sum_exp(row, start, stop, reference)
        if part > 1e6:
            top = decode(row[_argmax(row, start, stop)])
            shrink = math.exp(np.float64(reference) - top)
            for earlier in range(span):
                sums[earlier] *= shrink
            reference, total, part = top, total * shrink, _sum_exp(row, start, stop, top)
        sums[span] = part
        total += part
        if part > sums[heaviest]:
            heaviest = span
    anchor, offset = np.float64(reference), math.log(total)
    if sums[heaviest] > 0.5 * total:
        # One outcome may hold nearly everything. Summing the others apart keeps its tiny surprisal exact.
        start, stop = heaviest * SPAN, min(heaviest * SPAN + SPAN, size)
        best = _argmax(row, start, stop)
        rest = _sum_exp(row, start, best, reference) + _sum_exp(row, best + 1, stop, reference)
        for span in range(len(sums)):
            rest += sums[span] if span != heaviest else 0.0
        anchor = np.float64(decode(row[best]))
        offset = math.log1p(rest * math.exp(reference - anchor)) if rest > 1e-16 else math.nan
    for span in range(len(sums)):
        sums[span] /= total
    # `exp` clamps, so an outcome that holds all but 1e-16 of the mass takes the slow way, as do infinities.
    return (anchor, offset) if math.isfinite(anchor + offset) else _exact_normaliser(row)


@helper
def _cell(surprisal: float) -> int:
    if surprisal >= EDGES[BEYOND]:
        return ZERO if surprisal == math.inf else BEYOND
    if surprisal < EDGES[BODY]:
        low, high = 0, BODY
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if EDGES[middle] <= surprisal else (low, middle)
        return low
    if surprisal < EDGES[FAR]:
        cell = BODY + int((surprisal - EDGES[BODY]) / WIDTH)
    else:
        cell = FAR + int(math.log(surprisal / EDGES[FAR]) * FAR_RATE)
    return int(cell + (surprisal >= EDGES[cell + 1]) - (surprisal < EDGES[cell]))


@helper
def _place(surprisal: float, count: Array, mass: Array) -> None:
    cell = _cell(surprisal)
    count[cell] += 1
    if cell != ZERO:
        mass[cell] += math.exp(EDGES[cell] - surprisal)


@helper
def _position(logit: Any, origin: Any, shift: Any) -> Any:
    """The slot of a logit, with the fraction of the way through it."""
    position = (np.float32(origin - logit) + shift) * np.float32(1 / WIDTH)
    position = position if position > np.float32(0) else np.float32(0)
    return position if position < np.float32(SLOTS - 1) else np.float32(SLOTS - 1)


@helper
def _histogram(row: Array, origin: Any, shift: Any, packed: Array, slots: Array, terms: Array) -> None:
    for start in range(0, len(row), len(slots)):
        part = row[start : start + len(slots)]
        for i in range(len(part)):
            position = _position(decode(part[i]), origin, shift)
            slot = np.int32(position)
            fraction = position - np.float32(slot)
            slots[i] = slot
            lack = np.int32(fraction * (np.float32(LINEAR) - np.float32(SQUARE) * fraction))
            terms[i] = np.uint64(np.uint32(lack)) | np.uint64(1 << COUNT_SHIFT)
        whole = len(part) // LANES
        for group in range(whole):
            for lane in range(LANES):
                at = np.uint64(LANES * group + lane)
                packed[np.uint64(lane * SLOTS) + slots[at]] += terms[at]
        for i in range(LANES * whole, len(part)):
            packed[slots[i]] += terms[i]


@helper
def _flush(packed: Array, count: Array, mass: Array) -> None:
    for slot in range(1, SLOTS - 1):
        total = np.uint64(0)
        for lane in range(LANES):
            total += packed[lane * SLOTS + slot]
        number = np.int64(total >> np.uint64(COUNT_SHIFT))
        count[BODY + slot - 1] += number
        mass[BODY + slot - 1] += number - LACK * np.int64(total & np.uint64((1 << COUNT_SHIFT) - 1))
    for i in range(len(packed)):
        packed[i] = 0


@compiled
def scan(
    flat: Array,
    offsets: Array,
    stride: int,
    targets: Array,
    blocks: Array,
    logprob: Array,
    count: Array,
    mass: Array,
    scratch: tuple[Array, Array, Array, Array, Array],
) -> None:
    """Fill `logprob`, and add to `count` and `mass` by block unless they are empty. A bad row gives NaN.

    Row r starts at `flat[offsets[r]]`, and rows of one block are adjacent. `mass` is relative to each cell's top.
    """
    gathered, sums, packed, slots, terms = scratch
    size, pending = len(gathered), 0
    for r in range(len(offsets)):
        if stride == 1:
            row = flat[offsets[r] : offsets[r] + size]
        else:
            for i in range(size):
                gathered[i] = flat[offsets[r] + i * stride]
            row = gathered
        anchor, offset = _normaliser(row, targets[r], sums)
        chosen = decode(row[targets[r]])
        surprisal = (anchor - chosen) + offset
        logprob[r] = 0.0 - surprisal
        if not len(count) or math.isnan(surprisal):
            continue
        counts, masses = count[blocks[r]], mass[blocks[r]]
        origin = type(chosen)(anchor + offset)
        shift = np.float32((anchor - origin) + offset - EDGES[BODY] + WIDTH)
        slot = int(_position(chosen, origin, shift))
        # In float32 the target could round into the cell next to the one where it is observed. Such rows are rare.
        if (0 < slot < SLOTS - 1 and BODY + slot - 1 != _cell(surprisal)) or size >= CAPACITY or abs(shift) > 100:
            for i in range(size):
                _place((anchor - decode(row[i])) + offset, counts, masses)
        else:
            _histogram(row, origin, shift, packed, slots, terms)
            pending += size
            far = False
            for lane in range(LANES):
                far |= packed[lane * SLOTS + SLOTS - 1] != 0
                packed[lane * SLOTS + SLOTS - 1] = 0
            lowest_head = type(chosen)(anchor + offset - EDGES[BODY] - 0.5)
            for span in range(len(sums)):
                if far or not sums[span] < 0.09:
                    for i in range(np.uint64(span * SPAN), np.uint64(min(span * SPAN + SPAN, size))):
                        logit = decode(row[i])
                        if (far or logit >= lowest_head) and not 1 <= _position(logit, origin, shift) < SLOTS - 1:
                            _place((anchor - logit) + offset, counts, masses)
        if r + 1 == len(offsets) or blocks[r + 1] != blocks[r] or pending + size >= CAPACITY:
            _flush(packed, counts, masses)
            pending = 0


def scratch_for(size: int, dtype: np.dtype[Any]) -> tuple[Array, Array, Array, Array, Array]:
    """Working memory for one thread."""
    return (
        np.empty(size, dtype),
        np.empty(-(-size // SPAN)),
        np.zeros(LANES * SLOTS, np.uint64),
        np.empty(256, np.uint32),
        np.empty(256, np.uint64),
    )
