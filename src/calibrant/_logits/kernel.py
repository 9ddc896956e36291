"""The compiled kernel: each row's target log-probability and spectrum, from one read of the logits.

The first pass sums exp over spans of a row against a running reference, so no pass is spent on the maximum. The
second finds the row in cache and makes one packed integer add per logit, which carries both its count and its mass,
into four interleaved histograms. Outcomes in the head and the far tail, which are few, are then placed one by one.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._core.lattice import BEYOND, BODY, BODY_CELLS, CELLS, EDGES, FAR, FAR_RATE, WIDTH, ZERO, audit_bucket
from calibrant._core.spectrum import COUNT, MASS, NATS
from calibrant._logits.simd import (
    add_in_any_order,
    clamp,
    decode,
    exp,
    larger,
    multiply_add,
    prefetch_to_l1,
    prefetch_to_l2,
    rank,
    row_of,
    use_widest_vectors,
)

SPAN = 2048
PIECE = 512
LANES = 4
SLOTS = BODY_CELLS + 2  # the body's cells, between one slot for the head and one for the far tail
# An outcome's word is (BIAS + slot) << LACK_BITS, plus its lack. The word both names its slot and is added to it. While
# a lane's slot has had at most BIAS words, one division of their sum gives their number and their lack.
LACK_BITS = 14
BIAS = (1 << (32 - LACK_BITS)) - (1 << SLOTS.bit_length())
# The share of a cell's top probability that an outcome lacks, 1 - exp(-WIDTH f) at the fraction f of the way through
# the cell, as the quadratic f (LINEAR - SQUARE f) in units of LACK. With rounding, it is good to 2e-6.
LACK = WIDTH / ((1 << LACK_BITS) - 1)
SQUARE = 2 * (math.expm1(-WIDTH) - 2 * math.expm1(-WIDTH / 2)) / LACK
LINEAR = SQUARE - math.expm1(-WIDTH) / LACK

_DECADE = 64  # cells
_BUCKETS, _TOPS = audit_bucket(np.arange(CELLS)), np.exp(-EDGES)
_FLOAT32_ROWS = 64  # whose probabilities are summed in float32 before they go to the total


@helper
def _sum_exp(row: Array, start: int, stop: int, reference: Any) -> float:
    use_widest_vectors()
    total = decode(row.dtype.type(0))
    for i in range(np.uint64(start), np.uint64(stop)):
        total = add_in_any_order(total, exp(decode(row[i]) - reference))
    return float(np.float64(total))


@helper
def _keep_exp(row: Array, start: int, stop: int, reference: Any, kept: Array) -> float:
    """As `_sum_exp`, leaving each term in `kept`, if there is room for them."""
    if not len(kept):
        return _sum_exp(row, start, stop, reference)
    use_widest_vectors()
    total = decode(row.dtype.type(0))
    for i in range(np.uint64(start), np.uint64(stop)):
        gap = decode(row[i]) - reference
        term = exp(gap)
        kept[i], total = term if gap > np.float32(-80) else np.float32(0), add_in_any_order(total, term)
    return float(np.float64(total))


@helper
def _argmax(row: Array, start: int, stop: int) -> int:
    use_widest_vectors()
    top, best = rank(decode(row[start])), np.int32(0)
    for i in range(np.uint64(start), np.uint64(stop)):
        top = max(top, rank(decode(row[i])))
    for i in range(np.uint64(stop - start)):
        best = max(best, np.int32(i) if rank(decode(row[np.uint64(start) + i])) == top else np.int32(0))
    return start + int(best)


@helper
def _exact_normaliser(row: Array) -> tuple[float, float]:
    best = _argmax(row, 0, len(row))
    top, rest = np.float64(decode(row[best])), 0.0
    for i in range(len(row)):
        if i != best:
            rest += math.exp(decode(row[i]) - top)
    return top, (math.log1p(rest) if math.isfinite(top) else math.nan)


@helper
def _normaliser(row: Array, target: int, sums: Array, references: Array, kept: Array) -> tuple[float, float]:
    """(a, b) such that the surprisal of logit x is (a - x) + b. Each span leaves its sum and its reference."""
    size = len(row)
    reference = max(decode(row[target]), decode(row[0]))
    total, heaviest = 0.0, 0
    for span in range(len(sums)):
        start, stop = span * SPAN, min(span * SPAN + SPAN, size)
        part = _keep_exp(row, start, stop, reference, kept)
        if part > 1e6:
            top = decode(row[_argmax(row, start, stop)])
            shrink = math.exp(np.float64(reference) - top)
            for earlier in range(span):
                sums[earlier] *= shrink
            reference, total, part = top, total * shrink, _keep_exp(row, start, stop, top, kept)
        sums[span], references[span] = part, reference
        total += part
        if part > sums[heaviest]:
            heaviest = span
    anchor, offset = np.float64(reference), math.log(total)
    start, stop = heaviest * SPAN, min(heaviest * SPAN + SPAN, size)
    best = _argmax(row, start, stop) if sums[heaviest] > 0.5 * total else target
    if (anchor - decode(row[best])) + offset < 0.7:
        # One outcome may hold nearly everything. Summing the others apart keeps its tiny surprisal exact.
        rest = _sum_exp(row, start, best, reference) + _sum_exp(row, best + 1, stop, reference)
        for span in range(len(sums)):
            rest += sums[span] if span != heaviest else 0.0
        anchor = np.float64(decode(row[best]))
        offset = math.log1p(rest * math.exp(reference - anchor)) if rest > 1e-16 else math.nan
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
    if surprisal < EDGES[cell]:  # rounding can put it one cell out
        return cell - 1
    return cell + 1 if surprisal >= EDGES[cell + 1] else cell


@helper
def _place(surprisal: float, spectrum: Array, coarse: Array) -> None:
    cell = _cell(surprisal)
    share = 0.0 if cell == ZERO else math.exp(EDGES[cell] - surprisal)
    spectrum[COUNT, cell] += 1
    spectrum[MASS, cell] += share
    if len(coarse):
        coarse[COUNT, _BUCKETS[cell]] += 1
        coarse[MASS, _BUCKETS[cell]] += share * _TOPS[cell]
        coarse[NATS, _BUCKETS[cell]] += share * _TOPS[cell] * min(surprisal, 1e300)


@helper
def _position(logit: Any, origin: Any, shift: np.float32) -> Any:
    """The slot of a logit, with the fraction of the way through it."""
    return clamp(multiply_add(np.float32(origin - logit), np.float32(1 / WIDTH), shift), np.float32(SLOTS - 1))


@helper
def _slot(word: np.uint32) -> np.int64:
    return (np.int64(word) >> LACK_BITS) - BIAS


@helper
def _histogram(row: Array, start: int, origin: Any, shift: np.float32, packed: Array, words: Array, ahead: int) -> bool:
    """Add one piece of a row, leaving its slots in `words`. Returns whether any of them is the head or the far tail.

    The adds leave the memory bus idle, so the next piece, and the next row, which lies `ahead`, are fetched meanwhile.
    """
    use_widest_vectors()
    size = min(len(row) - start, PIECE)
    for i in range(np.uint64(size)):
        position = _position(decode(row[np.uint64(start) + i]), origin, shift)
        slot = np.int32(position)
        fraction = position - np.float32(slot)
        slope = multiply_add(np.float32(-SQUARE), fraction, np.float32(LINEAR))
        lack = np.int32(multiply_add(fraction, slope, np.float32(0.5)))
        words[i] = np.uint32(BIAS << LACK_BITS) | np.uint32(slot << LACK_BITS) | np.uint32(lack)
    for group in range(size // 16):
        prefetch_to_l1(row, start + size + 16 * group)
        prefetch_to_l2(row, start + ahead + 16 * group)
        for i in range(16):
            word = words[np.uint64(16 * group + i)]
            packed[np.uint64(i % LANES * SLOTS + _slot(word))] += word
    for i in range(size // 16 * 16, size):
        packed[np.uint64(i % LANES * SLOTS + _slot(words[i]))] += words[i]
    odd = False
    for lane in range(LANES):
        odd |= (packed[lane * SLOTS] | packed[lane * SLOTS + SLOTS - 1]) != 0
        packed[lane * SLOTS] = packed[lane * SLOTS + SLOTS - 1] = 0
    return odd


@helper
def _unpack(words: Array, first: int, numbers: Array, lacks: Array) -> None:
    """Add one lane's sums for the decade of slots from `first`, and clear them. float64 divides them exactly."""
    use_widest_vectors()
    for i in range(np.uint64(_DECADE)):
        total, unit = np.float64(np.int64(words[i])), np.float64((BIAS + first + np.int64(i)) << LACK_BITS)
        number = np.floor(total / unit)
        numbers[i] += number
        lacks[i] += LACK * (total - number * unit)
        words[i] = 0


@helper
def _holds_any(packed: Array, first: int) -> bool:
    use_widest_vectors()
    bits = np.uint64(0)
    for i in range(np.uint64(first), np.uint64(first + _DECADE)):
        for lane in range(LANES):
            bits |= packed[i + np.uint64(lane * SLOTS)]
    return bool(bits != 0)


@helper
def _add_decade(numbers: Array, lacks: Array, cell: int, spectrum: Array, coarse: Array) -> None:
    use_widest_vectors()
    count = mass = nats = 0.0
    counts, masses, tops, edges = spectrum[COUNT, cell:], spectrum[MASS, cell:], _TOPS[cell:], EDGES[cell:]
    for i in range(np.uint64(_DECADE)):
        number, lack = numbers[i], lacks[i]
        counts[i] += number
        masses[i] += number - lack
        numbers[i] = lacks[i] = 0.0
        own, mean = (number - lack) * tops[i], lack / larger(number, 1.0)
        count, mass = add_in_any_order(count, number), add_in_any_order(mass, own)
        nats = add_in_any_order(nats, own * (edges[i] + mean * (1 + mean * (1 / 2 + mean / 3))))
    if len(coarse):
        coarse[COUNT, _BUCKETS[cell]] += count
        coarse[MASS, _BUCKETS[cell]] += mass
        coarse[NATS, _BUCKETS[cell]] += nats


@helper
def _flush(packed: Array, unpacked: Array, spectrum: Array, coarse: Array) -> None:
    for first in range(1, SLOTS - 1, _DECADE):
        if _holds_any(packed, first):
            for lane in range(LANES):
                _unpack(packed[lane * SLOTS + first :], first, unpacked[0], unpacked[1])
            _add_decade(unpacked[0], unpacked[1], BODY + first - 1, spectrum, coarse)


@helper
def _add_scaled(terms: Array, scale: Any, sums: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(terms))):
        sums[i] = multiply_add(terms[i], scale, sums[i])


@helper
def _add_classes(row: Array, anchor: float, offset: float, references: Array, kept: Array, sums: Array) -> None:
    """Add the row's probabilities, from the terms that its normaliser left."""
    if math.isfinite(references[0]):
        for span in range(len(references)):
            scale, start = math.exp((references[span] - anchor) - offset), span * SPAN
            _add_scaled(kept[start : start + SPAN], kept.dtype.type(scale), sums[start:])
    else:
        for i in range(len(row)):
            sums[i] += math.exp((decode(row[i]) - anchor) - offset)


@helper
def _carry(sums: Array, totals: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(sums))):
        totals[i] += sums[i]
        sums[i] = 0


@compiled
def scan(
    side: tuple[Array, Array, int, Array],
    targets: Array,
    lines: Array,
    logprob: Array,
    spectra: Array,
    coarse: Array,
    classes: Array,
    scratch: tuple[Array, Array, Array, Array, Array],
) -> None:
    """Fill `logprob`, and add to each of the tables of `Counted` that is not empty.

    `side` is the logits' flat storage, where the rows start, their stride, and room for one row. `lines` has each
    row's block, part and pool, and rows that share one are adjacent.
    """
    flat, offsets, stride, gathered = side
    spans, packed, unpacked, words, terms = scratch
    sums, references, kept, pooled, blocks, parts, pools = (
        spans[0],
        spans[1],
        terms[0],
        terms[1],
        lines[0],
        lines[1],
        lines[2],
    )
    size, pending, no_part = len(gathered), 0, unpacked[:0]
    for r in range(len(offsets)):
        row, after = row_of(flat, offsets[r], stride, gathered), min(r + 1, len(offsets) - 1)
        anchor, offset = _normaliser(row, targets[r], sums, references, kept)
        chosen = decode(row[targets[r]])
        surprisal = (anchor - chosen) + offset
        logprob[r] = 0.0 - surprisal
        if len(classes):
            _add_classes(row, anchor, offset, references, kept, pooled)
            if after == r or pools[after] != pools[r] or after % _FLOAT32_ROWS == 0:
                _carry(pooled, classes[pools[r]])
        if not len(spectra) or math.isnan(surprisal):
            continue
        spectrum, own = spectra[blocks[r]], coarse[parts[r]] if len(coarse) else no_part
        origin = type(chosen)(anchor + offset)
        shift = np.float32(((anchor - origin) + offset - EDGES[BODY]) / WIDTH + 1)
        slot = int(_position(chosen, origin, shift))
        # In float32 the target could round into the cell next to the one where it is observed. Such rows are rare.
        if (0 < slot < SLOTS - 1 and BODY + slot - 1 != _cell(surprisal)) or abs(shift) > SLOTS:
            for i in range(size):
                _place((anchor - decode(row[i])) + offset, spectrum, own)
        else:
            ahead = offsets[after] - offsets[r] if stride == 1 else 0
            for start in range(0, size, PIECE):
                if _histogram(row, start, origin, shift, packed, words, ahead):
                    for i in range(np.uint64(min(size - start, PIECE))):
                        if not 0 < _slot(words[i]) < SLOTS - 1:
                            _place((anchor - decode(row[np.uint64(start) + i])) + offset, spectrum, own)
                pending += PIECE // LANES
                if pending + PIECE // LANES > BIAS:
                    _flush(packed, unpacked, spectrum, own)
                    pending = 0
        if after == r or blocks[after] != blocks[r] or parts[after] != parts[r]:
            _flush(packed, unpacked, spectrum, own)
            pending = 0


def scratch_for(size: int, dtype: np.dtype[np.generic], *, classes: bool) -> tuple[Array, Array, Array, Array, Array]:
    """Working memory for one thread."""
    return (
        np.empty((2, -(-size // SPAN))),
        np.zeros(LANES * SLOTS, np.uint64),
        np.zeros((2, _DECADE)),
        np.empty(PIECE, np.uint32),
        np.zeros((2, size if classes else 0), np.float64 if dtype.itemsize == 8 else np.float32),
    )
