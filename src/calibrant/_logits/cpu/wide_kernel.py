"""The compiled kernel for wide rows: each target's log-probability, and the spectrum, from one read of the logits.

The first pass finds a row's normaliser. The second, with the row now in cache, goes through it in pieces. It packs each
outcome's count and mass into one integer, a word, and adds that to one of four interleaved histograms, the lanes. A
histogram has one slot for each cell in the body of the lattice. Outcomes in the head and the far tail, which are few,
are then counted one by one.

A row's normaliser is a pair (anchor, offset), under which the logit x has the surprisal (anchor - x) + offset.
"""

import math
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._core.lattice import BODY_CELLS, EDGES, FIRST_BODY_CELL, WIDTH
from calibrant._core.spectrum import COUNT, MASS, MASS_TIMES_SURPRISAL
from calibrant._logits.cpu.normaliser import MEASURES, SPAN, find_normaliser
from calibrant._logits.cpu.placing import BUCKET_OF_CELL, CELL_TOP_PROBABILITY, count_outcome, find_cell
from calibrant._logits.cpu.rank_kernel import combine_spans
from calibrant._logits.cpu.simd import (
    add_in_any_order,
    clamp,
    decode,
    larger,
    multiply_add,
    prefetch_to_l1,
    prefetch_to_l2,
    read_row,
    use_widest_vectors,
)

PIECE = 512
LANES = 4
SLOTS = BODY_CELLS + 2  # the body's cells, between one slot for the head and one for the far tail
# An outcome's word is (BIAS + slot) << DEFICIT_BITS, plus its deficit. The word both names its slot and is added to it.
# While a lane's slot has had at most BIAS words, one division of their sum gives their count and their total deficit.
DEFICIT_BITS = 14
BIAS = (1 << (32 - DEFICIT_BITS)) - (1 << SLOTS.bit_length())
# An outcome's deficit is the share by which its probability falls short of the highest in its cell. At the fraction f
# of the way through the cell that is 1 - exp(-WIDTH f). It is approximated by f (LINEAR - SQUARE f), in units of
# DEFICIT_UNIT, which with rounding is good to 2e-6.
DEFICIT_UNIT = WIDTH / ((1 << DEFICIT_BITS) - 1)
SQUARE = 2 * (math.expm1(-WIDTH) - 2 * math.expm1(-WIDTH / 2)) / DEFICIT_UNIT
LINEAR = SQUARE - math.expm1(-WIDTH) / DEFICIT_UNIT

_MAX_SEARCHED = 10  # Up to this many outcomes outside the body are found by searching a piece from both ends.
_CELLS_PER_DECADE = 64
_FLOAT32_ROWS = 64  # This many rows' probabilities are summed in float32 before they are added to the total.
_Scratch: TypeAlias = tuple[Array, Array, Array, Array, Array, Array]


@compiled_helper
def _slot_position(logit: Any, origin: Any, origin_slot: np.float32) -> Any:
    """Return a logit's slot as a float, whose fractional part is how far through the slot it lies.

    `origin` is the row's logsumexp, rounded to the type of the logits, and `origin_slot` is its unclamped position.
    """
    return clamp(multiply_add(np.float32(origin - logit), np.float32(1 / WIDTH), origin_slot), np.float32(SLOTS - 1))


@compiled_helper
def _slot_of_word(word: np.uint32) -> np.int64:
    return (np.int64(word) >> DEFICIT_BITS) - BIAS


@compiled_helper
def _count_piece(
    row: Array, start: int, origin: Any, origin_slot: np.float32, histograms: Array, words: Array, next_row: int
) -> int:
    """Add one piece of a row to the histograms, and leave its words in `words`.

    Return the number of its outcomes that lie outside the body, which is exact only if they are few. The additions
    leave the memory bus idle, so the next piece and the next row are prefetched meanwhile. `next_row` is the distance
    in memory to that row.
    """
    use_widest_vectors()
    size = min(len(row) - start, PIECE)
    for i in range(np.uint64(size)):
        position = _slot_position(decode(row[np.uint64(start) + i]), origin, origin_slot)
        slot = np.int32(position)
        fraction = position - np.float32(slot)
        slope = multiply_add(np.float32(-SQUARE), fraction, np.float32(LINEAR))
        deficit = np.int32(multiply_add(fraction, slope, np.float32(0.5)))
        words[i] = np.uint32(BIAS << DEFICIT_BITS) | np.uint32(slot << DEFICIT_BITS) | np.uint32(deficit)
    next_piece = start + size if start + size < len(row) else next_row
    for group in range(size // 16):
        prefetch_to_l1(row, next_piece + 16 * group)
        prefetch_to_l2(row, start + next_row + 16 * group)
        for i in range(16):
            word = words[np.uint64(16 * group + i)]
            histograms[np.uint64(i % LANES * SLOTS + _slot_of_word(word))] += word
    for i in range(size // 16 * 16, size):
        histograms[np.uint64(i % LANES * SLOTS + _slot_of_word(words[i]))] += words[i]
    outside = 0
    for lane in range(LANES):
        outside += int(np.int64(histograms[lane * SLOTS] + histograms[lane * SLOTS + SLOTS - 1]))
        histograms[lane * SLOTS] = histograms[lane * SLOTS + SLOTS - 1] = 0
    return min(outside // (BIAS << DEFICIT_BITS), PIECE)


@compiled_helper
def _find_outside_body(words: Array) -> tuple[int, int]:
    """Return the indices of the first and the last word that lie outside the body. There must be at least one."""
    use_widest_vectors()
    first = np.uint32(PIECE)
    last = np.uint32(0)
    body_start = np.uint32((BIAS + 1) << DEFICIT_BITS)
    body_length = np.uint32(BODY_CELLS << DEFICIT_BITS)
    index = np.uint32(0)
    for i in range(np.uint64(len(words))):
        is_outside = np.uint32(words[i] - body_start) >= body_length
        first = min(first, index if is_outside else np.uint32(PIECE))
        last = max(last, index if is_outside else np.uint32(0))
        index = np.uint32(index + np.uint32(1))
    return int(first), int(last)


@compiled_helper
def _count_outside_body(
    piece: Array, words: Array, count: int, anchor: float, offset: float, spectrum: Array, bucket_sums: Array
) -> None:
    """Count, one by one, the `count` outcomes of a piece that lie in the head or the far tail."""
    if count <= _MAX_SEARCHED:
        start = 0
        stop = len(piece)
        for _ in range(0, count, 2):
            first, last = _find_outside_body(words[start:stop])
            count_outcome((anchor - decode(piece[start + first])) + offset, spectrum, bucket_sums)
            if last > first:
                count_outcome((anchor - decode(piece[start + last])) + offset, spectrum, bucket_sums)
            start, stop = start + first + 1, start + last
        return
    for i in range(np.uint64(len(piece))):
        if not 0 < _slot_of_word(words[i]) < SLOTS - 1:
            count_outcome((anchor - decode(piece[i])) + offset, spectrum, bucket_sums)


@compiled_helper
def _unpack_decade(word_sums: Array, first_slot: int, counts: Array, deficits: Array) -> None:
    """Move one lane's sums for a decade of slots into `counts` and `deficits`. float64 divides them exactly."""
    use_widest_vectors()
    for i in range(np.uint64(_CELLS_PER_DECADE)):
        total = np.float64(np.int64(word_sums[i]))
        unit = np.float64((BIAS + first_slot + np.int64(i)) << DEFICIT_BITS)
        count = np.floor(total / unit)
        counts[i] += count
        deficits[i] += DEFICIT_UNIT * (total - count * unit)
        word_sums[i] = 0


@compiled_helper
def _has_counts(histograms: Array, first_slot: int) -> bool:
    """Return whether any lane has counted an outcome in the decade of slots that starts at `first_slot`."""
    use_widest_vectors()
    bits = np.uint64(0)
    for i in range(np.uint64(first_slot), np.uint64(first_slot + _CELLS_PER_DECADE)):
        for lane in range(LANES):
            bits |= histograms[i + np.uint64(lane * SLOTS)]
    return bool(bits != 0)


@compiled_helper
def _add_decade(counts: Array, deficits: Array, first_cell: int, spectrum: Array, bucket_sums: Array) -> None:
    """Add a decade's unpacked counts and masses to the spectrum and to its bucket, and clear them."""
    use_widest_vectors()
    total_count = total_mass = total_nats = 0.0
    cells = spectrum[first_cell:]
    tops = CELL_TOP_PROBABILITY[first_cell:]
    edges = EDGES[first_cell:]
    for i in range(np.uint64(_CELLS_PER_DECADE)):
        count = counts[i]
        deficit = deficits[i]
        cells[i, COUNT] += count
        cells[i, MASS] += count - deficit
        counts[i] = deficits[i] = 0.0
        mass = (count - deficit) * tops[i]
        mean_deficit = deficit / larger(count, 1.0)
        total_count = add_in_any_order(total_count, count)
        total_mass = add_in_any_order(total_mass, mass)
        # The mean surprisal is about the edge plus -ln(1 - mean_deficit), here by three terms of its series.
        total_nats = add_in_any_order(
            total_nats, mass * (edges[i] + mean_deficit * (1 + mean_deficit * (1 / 2 + mean_deficit / 3)))
        )
    if len(bucket_sums):
        bucket_sums[COUNT, BUCKET_OF_CELL[first_cell]] += total_count
        bucket_sums[MASS, BUCKET_OF_CELL[first_cell]] += total_mass
        bucket_sums[MASS_TIMES_SURPRISAL, BUCKET_OF_CELL[first_cell]] += total_nats


@compiled_helper
def _flush_histograms(histograms: Array, unpacked: Array, spectrum: Array, bucket_sums: Array) -> None:
    """Move all that the histograms hold into the spectrum and the bucket sums."""
    for first_slot in range(1, SLOTS - 1, _CELLS_PER_DECADE):
        if _has_counts(histograms, first_slot):
            for lane in range(LANES):
                _unpack_decade(histograms[lane * SLOTS + first_slot :], first_slot, unpacked[0], unpacked[1])
            _add_decade(unpacked[0], unpacked[1], FIRST_BODY_CELL + first_slot - 1, spectrum, bucket_sums)


@compiled_helper
def _add_scaled(terms: Array, scale: Any, sums: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(terms))):
        sums[i] = multiply_add(terms[i], scale, sums[i])


@compiled_helper
def _add_probabilities(row: Array, anchor: float, offset: float, shifts: Array, terms: Array, sums: Array) -> None:
    """Add each of a row's probabilities to `sums`, by rescaling the terms that `find_normaliser` stored.

    The first shift is -inf if the target's logit and the first logit both are. The stored terms are then of no use, so
    the probabilities are computed afresh.
    """
    if math.isfinite(shifts[0]):
        for span in range(len(shifts)):
            scale = math.exp((shifts[span] - anchor) - offset)
            start = span * SPAN
            _add_scaled(terms[start : start + SPAN], terms.dtype.type(scale), sums[start:])
    else:
        for i in range(len(row)):
            sums[i] += math.exp((decode(row[i]) - anchor) - offset)


@compiled_helper
def _flush_class_sums(sums: Array, totals: Array) -> None:
    """Add `sums` to `totals`, and clear them."""
    use_widest_vectors()
    for i in range(np.uint64(len(sums))):
        totals[i] += sums[i]
        sums[i] = 0


@partial(compiled, allocates=False)
def scan(
    layout: tuple[Array, Array, int, Array],
    targets: Array,
    groups: tuple[Array, Array, Array],
    logprob: Array,
    spectra: Array,
    bucket_sums: Array,
    class_sums: Array,
    ranks: Array,
    scratch: _Scratch,
) -> None:
    """Fill `logprob`, and each of the other arrays of `ScanResult` that is not empty. The three tables are added to.

    `layout` is a `host.RowLayout`. `groups` has each row's block, stratum and pool, and rows that share one of those
    must be adjacent. `scratch` comes from `allocate_scratch`.
    """
    flat, row_starts, stride, buffer = layout
    spans, measures, histograms, unpacked, words, terms = scratch
    span_sums = spans[0]
    shifts = spans[1]
    row_terms = terms[0]
    pending_class_sums = terms[1]
    blocks, strata, pools = groups
    width = len(buffer)
    pending_adds = 0
    no_stratum = unpacked[:0]
    for r in range(len(row_starts)):
        row = read_row(flat, row_starts[r], stride, buffer)
        next_r = min(r + 1, len(row_starts) - 1)
        anchor, offset = find_normaliser(row, targets[r], span_sums, shifts, row_terms, measures)
        target_logit = decode(row[targets[r]])
        surprisal = (anchor - target_logit) + offset
        logprob[r] = 0.0 - surprisal
        if len(ranks):
            combine_spans(measures, surprisal, anchor, offset, ranks[r])
        if len(class_sums):
            _add_probabilities(row, anchor, offset, shifts, row_terms, pending_class_sums)
            if next_r == r or pools[next_r] != pools[r] or next_r % _FLOAT32_ROWS == 0:
                _flush_class_sums(pending_class_sums, class_sums[pools[r]])
        if not len(spectra) or math.isnan(surprisal):
            continue
        spectrum = spectra[blocks[r]]
        stratum_sums = bucket_sums[strata[r]] if len(bucket_sums) else no_stratum
        origin = type(target_logit)(anchor + offset)
        origin_slot = np.float32(((anchor - origin) + offset - EDGES[FIRST_BODY_CELL]) / WIDTH + 1)
        slot = int(_slot_position(target_logit, origin, origin_slot))
        # In float32 the target could round into the cell next to the one where it is observed. Such rows are rare.
        # They are counted one by one, as are those whose logits are so large that `origin` is badly rounded.
        if (0 < slot < SLOTS - 1 and FIRST_BODY_CELL + slot - 1 != find_cell(surprisal)) or abs(origin_slot) > SLOTS:
            for i in range(width):
                count_outcome((anchor - decode(row[i])) + offset, spectrum, stratum_sums)
        else:
            next_row = row_starts[next_r] - row_starts[r] if stride == 1 else 0
            for start in range(0, width, PIECE):
                outside = _count_piece(row, start, origin, origin_slot, histograms, words, next_row)
                if outside:
                    _count_outside_body(
                        row[start : start + PIECE], words, outside, anchor, offset, spectrum, stratum_sums
                    )
                pending_adds += PIECE // LANES
                if pending_adds + PIECE // LANES > BIAS:
                    _flush_histograms(histograms, unpacked, spectrum, stratum_sums)
                    pending_adds = 0
        if next_r == r or blocks[next_r] != blocks[r] or strata[next_r] != strata[r]:
            _flush_histograms(histograms, unpacked, spectrum, stratum_sums)
            pending_adds = 0


def allocate_scratch(width: int, dtype: np.dtype[np.generic], *, by_class: bool, with_ranks: bool) -> _Scratch:
    """Return one thread's working memory for `scan`."""
    n_spans = -(-width // SPAN)
    return (
        np.empty((2, n_spans)),
        np.empty(n_spans * MEASURES if with_ranks else 0),
        np.zeros(LANES * SLOTS, np.uint64),
        np.zeros((2, _CELLS_PER_DECADE)),
        np.empty(PIECE, np.uint32),
        np.zeros((2, width if by_class else 0), np.float64 if dtype.itemsize == 8 else np.float32),
    )
