"""The compiled kernel for narrow rows, in which the work for each row would outweigh that for each logit.

It transposes the rows, a tile of them at a time, so that its loops vectorise across rows. Each block has a histogram
with a slot for each of the lattice's evenly spaced cells, and an outcome costs one integer addition to it. The rest are
counted one by one in float64: those near a probability of 1 or 0, and those so near an edge that rounding could put
them in the wrong cell.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._core.lattice import AUDIT_EDGES, EDGES, EVEN_HEAD_EDGES, FIRST_BODY_CELL, WIDTH, logprob_to_cell
from calibrant._core.spectrum import COUNT, MASS, MASS_TIMES_SURPRISAL
from calibrant._logits.cpu.normaliser import find_normaliser_exactly
from calibrant._logits.cpu.placing import (
    BUCKET_OF_CELL,
    add_to_bucket,
    find_cell,
    find_relative_mass,
)
from calibrant._logits.cpu.shuffles import SQUARE_SIDE, count_trailing_zeros, find_below, transpose_square
from calibrant._logits.cpu.simd import (
    add_in_any_order,
    decode,
    exp,
    larger,
    log1p,
    multiply_add,
    prefetch_to_l2,
    select,
    use_widest_vectors,
)

MAX_WIDTH = 104  # Past this, the wide kernel counts slices faster.
_ROWS = 64  # in a tile, which is as many as `find_below` looks at
_PIECE = 8  # outcomes, whose slots and deficits stay in the nearest cache
_CACHE_LINE = 64  # bytes
_TERMS_IN_PARTIAL_SUM = 16  # which is then added to a total in float64
_BUCKETS = len(AUDIT_EDGES)
# An outcome's position is linear in its surprisal, with one line for the head's even cells and one for the body's. The
# whole part of a position is its slot. The slots reach 69 nats, up to which `exp` does not clamp. The first `_ROWS` are
# spare: an outcome that is counted on its own is added to its row's, so that it needs no branch and holds up no other.
_SLOTS = 2048
_FIRST_BODY_SLOT = 192
_FIRST_HEAD_SLOT = _FIRST_BODY_SLOT - len(EVEN_HEAD_EDGES)
_BODY_ORIGIN = _FIRST_BODY_SLOT - float(EDGES[FIRST_BODY_CELL]) / WIDTH  # the position of a surprisal of 0
_HEAD_ORIGIN = _FIRST_HEAD_SLOT - float(EVEN_HEAD_EDGES[0]) / (WIDTH / 2)
_CELL_OF_SLOT = logprob_to_cell(
    -np.concatenate((np.zeros(_FIRST_HEAD_SLOT), EVEN_HEAD_EDGES, EDGES[FIRST_BODY_CELL:]))[:_SLOTS]
)
_BUCKET_OF_SLOT = BUCKET_OF_CELL[_CELL_OF_SLOT].astype(np.uint8)
# The three slots that an edge of the audit cuts in two.
_CUT_SLOTS = tuple(np.flatnonzero(np.diff(_CELL_OF_SLOT) == 2).astype(np.int32))
# This is twice the most by which float32 can misplace an outcome, in cells of the body. Positions are raised by it, so
# that all the outcomes that are this near an edge lie at the start of a slot, where one comparison finds them.
_MARGIN = 1e-3
# An outcome's deficit is the share by which its probability falls short of the highest in its cell. A slot holds its
# count in the high bits, and the sum of its deficits in the low ones. Neither overflows below a count of 2**20.
_COUNT_SHIFT = 44
_HALF_FULL = 1 << 19
_DEFICIT_UNIT = WIDTH / (1 << 24)
# At x cells of the body into a slot the deficit is 1 - exp(-WIDTH (x - _MARGIN)). Its series in x is good to 4e-12,
# and to 7e-8 without the last two terms.
_DEFICIT_SERIES = tuple(
    ((k == 0) - math.exp(WIDTH * _MARGIN) * (-WIDTH) ** k / math.factorial(k)) / _DEFICIT_UNIT for k in range(6)
)


class Tile(NamedTuple):
    """One thread's working memory. Its floats are float32 unless the logits are float64, or a comment says so."""

    # shaped (outcomes, rows)
    logits: Array  # as they are stored
    terms: Array  # exp(logit - top), and later the probabilities. Where nothing reads those, it has one row.
    # shaped (outcomes of a piece, rows)
    slots: Array  # numbered through the histograms of all blocks
    deficits: Array  # in units of `_DEFICIT_UNIT`
    # for each row
    top: Array
    others: Array  # float64: the sum of the terms, less one top term
    offset: Array  # float64: the top outcome's surprisal
    top_position: Array
    first_slot: Array  # of its block
    floats: Array  # scratch, as is `integers`
    integers: Array
    # for each outcome that is counted on its own
    indices: Array  # into the flattened logits
    surprisals: Array  # float64
    cells: Array
    addends: Array  # float64: for each outcome of a piece, its rows' counts, then masses, then masses times surprisals
    histograms: Array  # those of all blocks, end to end


def allocate_tile(width: int, dtype: np.dtype[np.generic], blocks: int, *, with_probabilities: bool) -> Tile:
    """Return a `Tile` whose arrays start on cache lines, so that no vector straddles two."""

    def allocate(kind: np.dtype[np.generic] | type[np.generic], *shape: int) -> Array:
        size = math.prod(shape) * np.dtype(kind).itemsize
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(kind).reshape(shape)

    real = np.float64 if dtype.itemsize == 8 else np.float32
    return Tile(
        logits=allocate(dtype, width, _ROWS),
        terms=allocate(real, width if with_probabilities else 1, _ROWS),
        slots=allocate(np.uint32, _PIECE, _ROWS),
        deficits=allocate(np.uint32, _PIECE, _ROWS),
        top=allocate(real, _ROWS),
        others=allocate(np.float64, _ROWS),
        offset=allocate(np.float64, _ROWS),
        top_position=allocate(real, _ROWS),
        first_slot=allocate(np.uint32, _ROWS),
        floats=allocate(real, _ROWS),
        integers=allocate(np.uint32, _ROWS),
        indices=allocate(np.uint32, width * _ROWS + 1),  # `_list_bits` writes one past the end.
        surprisals=allocate(np.float64, width * _ROWS),
        cells=allocate(np.uint32, width * _ROWS),
        addends=allocate(np.float64, _PIECE, 3 * _ROWS),
        histograms=allocate(np.uint64, blocks * _SLOTS),
    )


@compiled_helper
def _transpose(flat: Array, row_starts: Array, stride: int, logits: Array) -> None:
    """Fill a tile's logits with the rows that start at `row_starts`, one in each column."""
    use_widest_vectors()
    width = len(logits)
    in_squares = len(row_starts) // SQUARE_SIDE * SQUARE_SIDE if stride == 1 and width >= SQUARE_SIDE else 0
    for r in range(0, in_squares, SQUARE_SIDE):
        for first in range(0, width, SQUARE_SIDE):
            i = min(first, width - SQUARE_SIDE)  # The last square overlaps the one before.
            transpose_square(flat[i:], row_starts[r:], logits[i, r:], _ROWS)
    for i in range(width):
        outcome_logits = logits[i]
        for r in range(np.uint64(in_squares), np.uint64(len(row_starts))):
            outcome_logits[r] = flat[np.uint64(row_starts[r] + i * stride)]


@compiled_helper
def _normalise(tile: Tile, upcoming: Array) -> None:
    """Fill a tile's `top`, `terms`, `others` and `offset`, and meanwhile prefetch the `upcoming` logits."""
    use_widest_vectors()
    top, others, partial_sums, ties = tile.top, tile.others, tile.floats, tile.integers
    real = top.dtype.type
    for r in range(_ROWS):
        top[r] = decode(tile.logits[0, r])
        others[r] = 0.0
        partial_sums[r] = ties[r] = 0
    for i in range(1, len(tile.logits)):
        logits = tile.logits[i]
        for r in range(_ROWS):
            top[r] = larger(top[r], decode(logits[r]))
    for first in range(0, len(tile.logits), _TERMS_IN_PARTIAL_SUM):
        for i in range(first, min(first + _TERMS_IN_PARTIAL_SUM, len(tile.logits))):
            logits, terms = tile.logits[i], tile.terms[min(i, len(tile.terms) - 1)]
            for ahead in range(0, _ROWS, _CACHE_LINE // logits.itemsize):
                prefetch_to_l2(upcoming, i * _ROWS + ahead)
            for r in range(_ROWS):
                gap = decode(logits[r]) - top[r]
                terms[r] = term = exp(gap)
                partial_sums[r] += select(gap == real(0), real(0), term)
                ties[r] += np.uint32(gap == real(0))
        for r in range(_ROWS):
            others[r] += partial_sums[r]
            partial_sums[r] = 0
    for r in range(_ROWS):
        others[r] += np.int32(ties[r]) - 1.0
        tile.offset[r] = log1p(others[r])


@compiled_helper
def _find_surprisal(tile: Tile, outcome: Any, r: Any) -> Any:
    """Return the surprisal of an outcome in row `r` of a tile, in float64."""
    return (np.float64(tile.top[r]) - decode(tile.logits[outcome, r])) + tile.offset[r]


@compiled_helper
def _place(position: Any) -> tuple[np.int32, np.int32, bool]:
    """Return an outcome's slot and deficit from its position on the body's line, and whether they can be used."""
    real = type(position)
    # The two clamps put NaN and the outcomes without a slot on an edge.
    position = select(position < real(_SLOTS), position, real(_SLOTS))
    in_head = position < real(_FIRST_BODY_SLOT + _MARGIN / 2)
    position = select(in_head, multiply_add(position, real(2), real(_HEAD_ORIGIN - 2 * _BODY_ORIGIN)), position)
    position = select(position > real(_FIRST_HEAD_SLOT), position, real(_FIRST_HEAD_SLOT))
    slot = np.int32(position)
    x = (position - real(slot)) * select(in_head, real(0.5), real(1))
    is_whole = (slot != _CUT_SLOTS[0]) & (slot != _CUT_SLOTS[1]) & (slot != _CUT_SLOTS[2])
    c = _DEFICIT_SERIES
    slope = real(c[3])
    if isinstance(position, np.float64):
        slope = multiply_add(multiply_add(real(c[5]), x, real(c[4])), x, slope)
    slope = multiply_add(multiply_add(slope, x, real(c[2])), x, real(c[1]))
    return slot, np.int32(multiply_add(slope, x, real(c[0] + 0.5))), is_whole & (x > real(2 * _MARGIN))


@compiled_helper
def _count_in_histograms(tile: Tile, blocks: Array, strata: Array, flat_bucket_sums: Array) -> int:
    """Add a tile to the histograms, and to any buckets.

    List the outcomes that went to spare slots in its `indices`, and return their number.
    """
    use_widest_vectors()
    top, top_position, first_slot = tile.top, tile.top_position, tile.first_slot
    for r in range(np.uint64(len(blocks))):
        top_position[r] = tile.offset[r] * (1 / WIDTH) + (_BODY_ORIGIN + _MARGIN)
        first_slot[r] = blocks[r] * _SLOTS
    for r in range(len(blocks), _ROWS):
        top_position[r] = math.inf
    count = np.uint64(0)
    for first in range(0, len(tile.logits), _PIECE):
        size = min(_PIECE, len(tile.logits) - first)
        for i in range(size):
            logits, slots, deficits = tile.logits[first + i], tile.slots[i], tile.deficits[i]
            for r in range(_ROWS):
                gap = top[r] - decode(logits[r])
                slot, deficits[r], is_usable = _place(multiply_add(gap, top.dtype.type(1 / WIDTH), top_position[r]))
                slots[r] = select(is_usable, np.int32(first_slot[r] + slot), np.int32(r))
        for i in range(size):
            slots, deficits = tile.slots[i], tile.deficits[i]
            for r in range(_ROWS):
                tile.histograms[slots[r]] += np.uint64(deficits[r]) + np.uint64(1 << _COUNT_SHIFT)
            left_over = find_below(slots, _ROWS) & (~np.uint64(0) >> np.uint64(_ROWS - len(blocks)))
            count = _list_bits(left_over, (first + i) * _ROWS, tile.indices, count)
        if len(flat_bucket_sums):
            _count_buckets(tile, first, size, strata, flat_bucket_sums)
    return int(count)


@compiled_helper
def _list_bits(bits: np.uint64, origin: int, indices: Array, count: np.uint64) -> np.uint64:
    """Append `origin` plus the index of each bit that is set to the first `count` indices, and return the new count."""
    while True:
        for _ in range(3):  # Taking a few at a time, whether or not they are there, saves mispredicted branches.
            indices[count] = np.uint64(origin) + count_trailing_zeros(bits)
            count += np.uint64(bits != 0)
            bits &= bits - np.uint64(1)
        if not bits:
            return count


@compiled_helper
def _count_one_by_one(tile: Tile, count: int, blocks: Array, strata: Array, spectra: Array, bucket_sums: Array) -> None:
    """Count the outcomes that went to spare slots. Their cells are found first, so that reads of tables overlap."""
    for k in range(np.uint64(count)):
        i, r = tile.indices[k] // np.uint64(_ROWS), tile.indices[k] % np.uint64(_ROWS)
        tile.surprisals[k] = surprisal = _find_surprisal(tile, i, r)
        tile.cells[k] = find_cell(surprisal)
    for k in range(np.uint64(count)):
        r, cell = tile.indices[k] % np.uint64(_ROWS), tile.cells[k]
        relative_mass = find_relative_mass(tile.surprisals[k], cell)
        sums = spectra[np.uint64(blocks[r]), cell]
        sums[COUNT] += 1
        sums[MASS] += relative_mass
        if len(bucket_sums):
            add_to_bucket(bucket_sums[np.uint64(strata[r])], cell, 1.0, relative_mass, tile.surprisals[k])


@compiled_helper
def _flush_histograms(histograms: Array, least_count: int, spectra: Array) -> None:
    """Move each block's histogram into its spectrum, if a slot has at least `least_count`, which is a power of 2."""
    use_widest_vectors()
    for block in range(len(spectra)):
        used = histograms[block * _SLOTS + _FIRST_HEAD_SLOT : (block + 1) * _SLOTS]
        bits = np.uint64(0)
        for i in range(np.uint64(len(used))):
            bits |= used[i]
        if bits >> np.uint64(_COUNT_SHIFT) < np.uint64(least_count):
            continue
        for i in range(len(used)):
            if used[i]:
                count = np.float64(used[i] >> np.uint64(_COUNT_SHIFT))
                deficit = _DEFICIT_UNIT * np.float64(used[i] & np.uint64((1 << _COUNT_SHIFT) - 1))
                spectra[block, _CELL_OF_SLOT[_FIRST_HEAD_SLOT + i], COUNT] += count
                spectra[block, _CELL_OF_SLOT[_FIRST_HEAD_SLOT + i], MASS] += count - deficit
                used[i] = 0


@compiled_helper
def _convert_to_probabilities(tile: Tile) -> None:
    use_widest_vectors()
    scales = tile.floats
    real = scales.dtype.type
    for r in range(_ROWS):
        scales[r] = 1 / (1 + tile.others[r])
    for i in range(len(tile.terms)):
        logits, terms = tile.logits[i], tile.terms[i]
        for r in range(_ROWS):
            is_clamped = decode(logits[r]) - tile.top[r] < real(-80)
            terms[r] = select(is_clamped, real(0), terms[r] * scales[r])


@compiled_helper
def _count_buckets(tile: Tile, first: int, size: int, strata: Array, flat_sums: Array) -> None:
    """Count a piece into its rows' buckets. Outcomes in spare slots add zeros, which saves a branch."""
    use_widest_vectors()
    first_sum = tile.integers
    for r in range(np.uint64(len(strata))):
        first_sum[r] = strata[r] * (3 * _BUCKETS)
    for i in range(size):
        logits, probabilities, slots = tile.logits[first + i], tile.terms[first + i], tile.slots[i]
        addends = tile.addends[i]
        for r in range(_ROWS):
            surprisal = (np.float64(tile.top[r]) - decode(logits[r])) + tile.offset[r]
            addends[r] = select(slots[r] < _ROWS, 0.0, 1.0)
            addends[r + _ROWS] = select(slots[r] < _ROWS, 0.0, np.float64(probabilities[r]))
            addends[r + 2 * _ROWS] = select(slots[r] < _ROWS, 0.0, probabilities[r] * surprisal)
    for i in range(size):
        slots, addends = tile.slots[i], tile.addends[i]
        for r in range(np.uint64(len(strata))):
            place = np.uint64(first_sum[r]) + _BUCKET_OF_SLOT[slots[r] % np.uint32(_SLOTS)]
            flat_sums[place + np.uint64(COUNT * _BUCKETS)] += addends[r]
            flat_sums[place + np.uint64(MASS * _BUCKETS)] += addends[r + np.uint64(_ROWS)]
            flat_sums[place + np.uint64(MASS_TIMES_SURPRISAL * _BUCKETS)] += addends[r + np.uint64(2 * _ROWS)]


@compiled_helper
def _add_class_sums(probabilities: Array, pools: Array, class_sums: Array) -> None:
    """Add a tile's probabilities to the class sums of each row's pool."""
    use_widest_vectors()
    several_pools = False
    for r in range(np.uint64(len(pools))):
        several_pools |= pools[r] != pools[0]
    for i in range(np.uint64(len(probabilities))):
        outcome_probabilities = probabilities[i]
        total = 0.0
        if several_pools:
            for r in range(np.uint64(len(pools))):
                class_sums[np.uint64(pools[r]), i] += outcome_probabilities[r]
        else:
            for r in range(np.uint64(len(pools))):
                total = add_in_any_order(total, np.float64(outcome_probabilities[r]))
            class_sums[pools[0], i] += total


@compiled_helper
def _score_targets(tile: Tile, targets: Array, row: Array, logprob: Array) -> None:
    """Fill `logprob`, after mending the normalisers that `_normalise` could not find. `row` is working memory."""
    for r in range(np.uint64(len(targets))):
        if not tile.others[r] > 1e-16:  # The top outcome has nearly all the mass, or the sum is NaN.
            for i in range(len(row)):
                row[i] = tile.logits[i, r]
            tile.top[r], tile.offset[r] = find_normaliser_exactly(row)
        logprob[r] = 0.0 - _find_surprisal(tile, np.uint64(targets[r]), r)


@partial(compiled, allocates=False)
def scan(
    layout: tuple[Array, Array, int, Array],
    targets: Array,
    groups: tuple[Array, Array, Array],
    logprob: Array,
    spectra: Array,
    bucket_sums: Array,
    class_sums: Array,
    tile: Tile,
) -> None:
    """Do what `wide_kernel.scan` does, for rows in any order. `tile` comes from `allocate_tile`."""
    flat, row_starts, stride, row = layout
    flat_bucket_sums = bucket_sums.reshape(-1)
    rows_between_checks = _HALF_FULL // (_ROWS * len(row)) * _ROWS
    for start in range(0, len(row_starts), _ROWS):
        stop = min(start + _ROWS, len(row_starts))
        blocks, strata, pools = groups[0][start:stop], groups[1][start:stop], groups[2][start:stop]
        _transpose(flat, row_starts[start:stop], stride, tile.logits)
        _normalise(tile, flat[row_starts[min(stop, len(row_starts) - 1)] :])
        _score_targets(tile, targets[start:stop], row, logprob[start:stop])
        if len(bucket_sums) or len(class_sums):
            _convert_to_probabilities(tile)
        if len(spectra):
            count = _count_in_histograms(tile, blocks, strata, flat_bucket_sums)
            _count_one_by_one(tile, count, blocks, strata, spectra, bucket_sums)
            if stop % rows_between_checks == 0:
                _flush_histograms(tile.histograms, _HALF_FULL, spectra)
        if len(class_sums):
            _add_class_sums(tile.terms, pools, class_sums)
    _flush_histograms(tile.histograms, 1, spectra)
