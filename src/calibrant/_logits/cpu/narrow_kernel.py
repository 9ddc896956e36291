"""The compiled kernel for rows that are too narrow to fill a vector register.

It transposes the rows, a tile of them at a time, so that its loops vectorise across rows. A tile is float64, shaped
(outcomes, rows). A step is a narrow range of surprisals, which `_CELL_OF_STEP` turns into a cell.
"""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._core.lattice import CELL_OF_STEP, EDGES, FIRST_BODY_CELL, FIRST_FAR_CELL, WIDTH
from calibrant._core.spectrum import COUNT, MASS, MASS_TIMES_SURPRISAL
from calibrant._logits.cpu.normaliser import find_normaliser_exactly
from calibrant._logits.cpu.placing import BUCKET_OF_CELL, count_outcome, find_head_step
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, larger, log1p, smaller, use_widest_vectors

MAX_WIDTH = 64
_TILE = 64
_MASS_UNITS = 2.0**34  # Masses are summed as integers, with this many units to a mass of 1.
_MAX_PENDING_ROWS = 1 << 22  # The integer sums cannot overflow in this many rows.
_MAX_FAST_SURPRISAL = 75.0  # Up to this many nats, `exp` does not clamp.
# The cell of each of the head's steps, followed by the body's cells.
_CELL_OF_STEP = np.concatenate((CELL_OF_STEP, np.arange(FIRST_BODY_CELL, FIRST_FAR_CELL, dtype=np.uint16)))
_HEAD_STEPS = len(CELL_OF_STEP)
_BODY_START = float(EDGES[FIRST_BODY_CELL])
_MASS_SCALES = _MASS_UNITS * np.exp(EDGES[:FIRST_FAR_CELL])


@compiled_helper
def _normalise(tile: Array, terms: Array, top: Array, others: Array, offset: Array) -> None:
    """Find the normalisers of a tile's rows.

    It fills `top` with each row's top logit, `terms` with exp(logit - top), `others` with the sum of the terms less one
    top term, and `offset` with log1p of that. Until the end, `offset` counts the ties for the top.
    """
    use_widest_vectors()
    for r in range(_TILE):
        top[r] = tile[0, r]
        others[r] = 0.0
        offset[r] = -1.0
    for i in range(1, len(tile)):
        logits = tile[i]
        for r in range(_TILE):
            top[r] = larger(top[r], logits[r])
    for i in range(len(tile)):
        logits = tile[i]
        outcome_terms = terms[i]
        for r in range(_TILE):
            gap = logits[r] - top[r]
            outcome_terms[r] = term = 0.0 if gap < -80.0 else exp(gap)
            others[r] += 0.0 if gap == 0 else term
            offset[r] += 1.0 if gap == 0 else 0.0
    for r in range(_TILE):
        others[r] += offset[r]
        offset[r] = log1p(others[r])


@compiled_helper
def _convert_to_surprisals(tile: Array, terms: Array, top: Array, others: Array, offset: Array, steps: Array) -> None:
    """Turn `tile` into surprisals and `terms` into probabilities. Fill `steps` with indices into `_CELL_OF_STEP`."""
    use_widest_vectors()
    for r in range(_TILE):
        others[r] = 1 / (1 + others[r])
    for i in range(len(tile)):
        logits = tile[i]
        outcome_terms = terms[i]
        step = steps[i]
        for r in range(_TILE):
            logits[r] = surprisal = (top[r] - logits[r]) + offset[r]
            outcome_terms[r] *= others[r]
            in_body = np.int32((smaller(surprisal, _MAX_FAST_SURPRISAL) - _BODY_START) * (1 / WIDTH) - 1e-6) + np.int32(
                _HEAD_STEPS
            )
            step[r] = find_head_step(surprisal) if surprisal < _BODY_START else in_body


@compiled_helper
def _count_cells(surprisals: Array, probabilities: Array, steps: Array, blocks: Array, sums: Array) -> bool:
    """Count one outcome of each row into the integer `sums`, and replace its step by its cell.

    Return whether any outcome was too unlikely to be counted here, which leaves it to `_count_far`.
    """
    any_far = False
    for r in range(np.uint64(len(blocks))):
        if surprisals[r] < _MAX_FAST_SURPRISAL:
            cell = np.uint64(_CELL_OF_STEP[steps[r]])
            steps[r] = cell = cell + np.uint64(surprisals[r] >= EDGES[cell + np.uint64(1)])
            index = (np.uint64(blocks[r]) * np.uint64(FIRST_FAR_CELL) + cell) * np.uint64(2)
            sums[index + np.uint64(COUNT)] += 1
            sums[index + np.uint64(MASS)] += np.int64(probabilities[r] * _MASS_SCALES[cell] + 0.5)
        else:
            any_far = True
    return any_far


@compiled_helper
def _flush_sums(sums: Array, spectra: Array) -> None:
    """Move the integer sums into the spectra."""
    for block in range(len(spectra)):
        for cell in range(FIRST_FAR_CELL):
            index = (block * FIRST_FAR_CELL + cell) * 2
            if sums[index + COUNT]:
                spectra[block, cell, COUNT] += sums[index + COUNT]
                spectra[block, cell, MASS] += sums[index + MASS] / _MASS_UNITS
                sums[index + COUNT] = sums[index + MASS] = 0


@compiled_helper
def _count_buckets(surprisals: Array, cells: Array, probabilities: Array, strata: Array, bucket_sums: Array) -> None:
    """Count one outcome of each row into its stratum's buckets."""
    for r in range(np.uint64(len(strata))):
        if surprisals[r] < _MAX_FAST_SURPRISAL:
            stratum = np.uint64(strata[r])
            bucket = np.uint64(BUCKET_OF_CELL[cells[r]])
            bucket_sums[stratum, COUNT, bucket] += 1
            bucket_sums[stratum, MASS, bucket] += probabilities[r]
            bucket_sums[stratum, MASS_TIMES_SURPRISAL, bucket] += probabilities[r] * surprisals[r]


@compiled_helper
def _count_far(surprisals: Array, blocks: Array, strata: Array, spectra: Array, bucket_sums: Array) -> None:
    """Count the outcomes that `_count_cells` skipped."""
    for r in range(len(blocks)):
        if surprisals[r] >= _MAX_FAST_SURPRISAL:
            count_outcome(
                surprisals[r], spectra[blocks[r]], bucket_sums[strata[r]] if len(bucket_sums) else spectra[0, :0]
            )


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
                total = add_in_any_order(total, outcome_probabilities[r])
            class_sums[pools[0], i] += total


@compiled_helper
def _transpose(flat: Array, row_starts: Array, stride: int, tile: Array) -> None:
    """Fill a tile with the rows that start at `row_starts`, one in each column."""
    use_widest_vectors()
    for i in range(len(tile)):
        logits = tile[i]
        step = i * stride
        for r in range(np.uint64(len(row_starts))):
            logits[r] = decode(flat[np.uint64(row_starts[r] + step)])


@compiled
def scan(
    layout: tuple[Array, Array, int, Array],
    targets: Array,
    groups: tuple[Array, Array, Array],
    logprob: Array,
    spectra: Array,
    bucket_sums: Array,
    class_sums: Array,
) -> None:
    """Do what `wide_kernel.scan` does, for rows in any order."""
    flat, row_starts, stride, buffer = layout
    width = len(buffer)
    blocks, strata, pools = groups
    sums = np.zeros(len(spectra) * FIRST_FAR_CELL * 2, np.int64)
    tile = np.zeros((width, _TILE))
    terms = np.empty((width, _TILE))
    steps = np.empty((width, _TILE), np.uint32)
    top = np.empty(_TILE)
    others = np.empty(_TILE)
    offset = np.empty(_TILE)
    row = np.empty(width)
    for start in range(0, len(row_starts), _TILE):
        stop = min(start + _TILE, len(row_starts))
        _transpose(flat, row_starts[start:stop], stride, tile)
        _normalise(tile, terms, top, others, offset)
        for r in range(stop - start):
            if not others[r] > 1e-16:  # The top outcome has nearly all the mass, or the sum is NaN.
                for i in range(width):
                    row[i] = tile[i, r]
                top[r], offset[r] = find_normaliser_exactly(row)
        _convert_to_surprisals(tile, terms, top, others, offset, steps)
        for r in range(stop - start):
            logprob[start + r] = 0.0 - tile[np.uint64(targets[start + r]), r]
        counted_outcomes = width if len(spectra) else 0
        for i in range(counted_outcomes):
            if _count_cells(tile[i], terms[i], steps[i], blocks[start:stop], sums):
                _count_far(tile[i], blocks[start:stop], strata[start:stop], spectra, bucket_sums)
            if len(bucket_sums):
                _count_buckets(tile[i], steps[i], terms[i], strata[start:stop], bucket_sums)
        if stop == len(row_starts) or stop % _MAX_PENDING_ROWS == 0:
            _flush_sums(sums, spectra)
        if len(class_sums):
            _add_class_sums(terms, pools[start:stop], class_sums)
