"""The compiled kernel: each row's target log-probability and spectrum, from one read of the logits.

The first pass finds the normaliser. The second finds the row in cache and makes one packed integer add per logit,
which carries both its count and its mass, into four interleaved histograms. Outcomes in the head and the far tail,
which are few, are then placed one by one.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._core.lattice import BODY, BODY_CELLS, EDGES, WIDTH
from calibrant._core.spectrum import COUNT, MASS, NATS
from calibrant._logits.cpu.normaliser import SPAN, normaliser
from calibrant._logits.cpu.placing import BUCKETS, TOPS, cell_of, place
from calibrant._logits.cpu.simd import (
    add_in_any_order,
    clamp,
    decode,
    larger,
    multiply_add,
    prefetch_to_l1,
    prefetch_to_l2,
    row_of,
    use_widest_vectors,
)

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

_FEW = 10  # outcomes of a piece, which are searched for from both ends
_DECADE = 64  # cells
_FLOAT32_ROWS = 64  # whose probabilities are summed in float32 before they go to the total


@helper
def _position(logit: Any, origin: Any, shift: np.float32) -> Any:
    """The slot of a logit, with the fraction of the way through it."""
    return clamp(multiply_add(np.float32(origin - logit), np.float32(1 / WIDTH), shift), np.float32(SLOTS - 1))


@helper
def _slot(word: np.uint32) -> np.int64:
    return (np.int64(word) >> LACK_BITS) - BIAS


@helper
def _histogram(row: Array, start: int, origin: Any, shift: np.float32, packed: Array, words: Array, ahead: int) -> int:
    """Add one piece of a row, leaving its slots in `words`. Returns how many are outside the body, if they are few.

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
    following = start + size if start + size < len(row) else ahead
    for group in range(size // 16):
        prefetch_to_l1(row, following + 16 * group)
        prefetch_to_l2(row, start + ahead + 16 * group)
        for i in range(16):
            word = words[np.uint64(16 * group + i)]
            packed[np.uint64(i % LANES * SLOTS + _slot(word))] += word
    for i in range(size // 16 * 16, size):
        packed[np.uint64(i % LANES * SLOTS + _slot(words[i]))] += words[i]
    others = 0
    for lane in range(LANES):
        others += int(np.int64(packed[lane * SLOTS] + packed[lane * SLOTS + SLOTS - 1]))
        packed[lane * SLOTS] = packed[lane * SLOTS + SLOTS - 1] = 0
    return min(others // (BIAS << LACK_BITS), PIECE)


@helper
def _outermost(words: Array) -> tuple[int, int]:
    """The first and the last place whose slot is the head or the far tail. There must be one."""
    use_widest_vectors()
    first, last, least, span = (
        np.uint32(PIECE),
        np.uint32(0),
        np.uint32((BIAS + 1) << LACK_BITS),
        np.uint32(BODY_CELLS << LACK_BITS),
    )
    at = np.uint32(0)
    for i in range(np.uint64(len(words))):
        found = np.uint32(words[i] - least) >= span
        first, last = min(first, at if found else np.uint32(PIECE)), max(last, at if found else np.uint32(0))
        at = np.uint32(at + np.uint32(1))
    return int(first), int(last)


@helper
def _place_others(
    piece: Array, words: Array, count: int, anchor: float, offset: float, spectrum: Array, coarse: Array
) -> None:
    """Those of a piece's outcomes that are not in the body, of which there are `count`."""
    if count <= _FEW:
        start, stop = 0, len(piece)
        for _ in range(0, count, 2):
            first, last = _outermost(words[start:stop])
            place((anchor - decode(piece[start + first])) + offset, spectrum, coarse)
            if last > first:
                place((anchor - decode(piece[start + last])) + offset, spectrum, coarse)
            start, stop = start + first + 1, start + last
        return
    for i in range(np.uint64(len(piece))):
        if not 0 < _slot(words[i]) < SLOTS - 1:
            place((anchor - decode(piece[i])) + offset, spectrum, coarse)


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
    own, tops, edges = spectrum[cell:], TOPS[cell:], EDGES[cell:]
    for i in range(np.uint64(_DECADE)):
        number, lack = numbers[i], lacks[i]
        own[i, COUNT] += number
        own[i, MASS] += number - lack
        numbers[i] = lacks[i] = 0.0
        share, mean = (number - lack) * tops[i], lack / larger(number, 1.0)
        count, mass = add_in_any_order(count, number), add_in_any_order(mass, share)
        nats = add_in_any_order(nats, share * (edges[i] + mean * (1 + mean * (1 / 2 + mean / 3))))
    if len(coarse):
        coarse[COUNT, BUCKETS[cell]] += count
        coarse[MASS, BUCKETS[cell]] += mass
        coarse[NATS, BUCKETS[cell]] += nats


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
    lines: tuple[Array, Array, Array],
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
    sums, references, kept, pooled = spans[0], spans[1], terms[0], terms[1]
    blocks, parts, pools = lines
    size, pending, no_part = len(gathered), 0, unpacked[:0]
    for r in range(len(offsets)):
        row, after = row_of(flat, offsets[r], stride, gathered), min(r + 1, len(offsets) - 1)
        anchor, offset = normaliser(row, targets[r], sums, references, kept)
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
        if (0 < slot < SLOTS - 1 and BODY + slot - 1 != cell_of(surprisal)) or abs(shift) > SLOTS:
            for i in range(size):
                place((anchor - decode(row[i])) + offset, spectrum, own)
        else:
            ahead = offsets[after] - offsets[r] if stride == 1 else 0
            for start in range(0, size, PIECE):
                others = _histogram(row, start, origin, shift, packed, words, ahead)
                if others:
                    _place_others(row[start : start + PIECE], words, others, anchor, offset, spectrum, own)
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
