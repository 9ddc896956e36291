"""The compiled kernel for rows too narrow to fill a vector. It turns a tile of them on its side, in float64."""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._core.lattice import BODY, CELL_OF_STEP, EDGES, FAR, WIDTH
from calibrant._core.spectrum import COUNT, MASS, NATS
from calibrant._logits.cpu.normaliser import exact_normaliser
from calibrant._logits.cpu.placing import BUCKETS, place, step_of
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, larger, log1p, smaller, use_widest_vectors

WIDEST = 64
_TILE = 64
_UNITS, _MOST_ROWS = 2.0**34, 1 << 22  # of a mass of 1, and so many rows that their sum cannot overflow
_NEAR = 75.0  # nats, within which `exp` does not clamp
_CELLS = np.concatenate((CELL_OF_STEP, np.arange(BODY, FAR, dtype=np.uint16)))  # the head's steps, and then the body
_HEAD_STEPS, _START, _SCALES = len(CELL_OF_STEP), float(EDGES[BODY]), _UNITS * np.exp(EDGES[:FAR])


@helper
def _normalise(tile: Array, terms: Array, top: Array, rest: Array, offset: Array) -> None:
    """Each row's top logit, its terms exp(logit - top), the sum of all but one of the top ones, and its offset."""
    use_widest_vectors()
    for r in range(_TILE):
        top[r], rest[r], offset[r] = tile[0, r], 0.0, -1.0
    for i in range(1, len(tile)):
        logits = tile[i]
        for r in range(_TILE):
            top[r] = larger(top[r], logits[r])
    for i in range(len(tile)):
        logits, own = tile[i], terms[i]
        for r in range(_TILE):
            gap = logits[r] - top[r]
            own[r] = term = 0.0 if gap < -80.0 else exp(gap)
            rest[r] += 0.0 if gap == 0 else term
            offset[r] += 1.0 if gap == 0 else 0.0
    for r in range(_TILE):
        rest[r] += offset[r]
        offset[r] = log1p(rest[r])


@helper
def _scale(tile: Array, terms: Array, top: Array, rest: Array, offset: Array, steps: Array) -> None:
    """Logits become surprisals, and terms probabilities."""
    use_widest_vectors()
    for r in range(_TILE):
        rest[r] = 1 / (1 + rest[r])
    for i in range(len(tile)):
        logits, own, step = tile[i], terms[i], steps[i]
        for r in range(_TILE):
            logits[r] = surprisal = (top[r] - logits[r]) + offset[r]
            own[r] *= rest[r]
            in_body = np.int32((smaller(surprisal, _NEAR) - _START) * (1 / WIDTH) - 1e-6) + np.int32(_HEAD_STEPS)
            step[r] = step_of(surprisal) if surprisal < _START else in_body


@helper
def _count(surprisals: Array, terms: Array, steps: Array, blocks: Array, sums: Array) -> bool:
    """One outcome of each row, whose step becomes its cell. Returns whether any is too far to be counted here."""
    far = False
    for r in range(np.uint64(len(blocks))):
        if surprisals[r] < _NEAR:
            cell = np.uint64(_CELLS[steps[r]])
            steps[r] = cell = cell + np.uint64(surprisals[r] >= EDGES[cell + np.uint64(1)])
            at = (np.uint64(blocks[r]) * np.uint64(FAR) + cell) * np.uint64(2)
            sums[at + np.uint64(COUNT)] += 1
            sums[at + np.uint64(MASS)] += np.int64(terms[r] * _SCALES[cell] + 0.5)
        else:
            far = True
    return far


@helper
def _carry(sums: Array, spectra: Array) -> None:
    for block in range(len(spectra)):
        for cell in range(FAR):
            at = (block * FAR + cell) * 2
            if sums[at + COUNT]:
                spectra[block, cell, COUNT] += sums[at + COUNT]
                spectra[block, cell, MASS] += sums[at + MASS] / _UNITS
                sums[at + COUNT] = sums[at + MASS] = 0


@helper
def _count_coarsely(surprisals: Array, cells: Array, terms: Array, parts: Array, coarse: Array) -> None:
    for r in range(np.uint64(len(parts))):
        if surprisals[r] < _NEAR:
            part, bucket = np.uint64(parts[r]), np.uint64(BUCKETS[cells[r]])
            coarse[part, COUNT, bucket] += 1
            coarse[part, MASS, bucket] += terms[r]
            coarse[part, NATS, bucket] += terms[r] * surprisals[r]


@helper
def _count_far(surprisals: Array, blocks: Array, parts: Array, spectra: Array, coarse: Array) -> None:
    for r in range(len(blocks)):
        if surprisals[r] >= _NEAR:
            place(surprisals[r], spectra[blocks[r]], coarse[parts[r]] if len(coarse) else spectra[0, :0])


@helper
def _pool(terms: Array, pools: Array, classes: Array) -> None:
    use_widest_vectors()
    mixed = False
    for r in range(np.uint64(len(pools))):
        mixed |= pools[r] != pools[0]
    for i in range(np.uint64(len(terms))):
        own, total = terms[i], 0.0
        if mixed:
            for r in range(np.uint64(len(pools))):
                classes[np.uint64(pools[r]), i] += own[r]
        else:
            for r in range(np.uint64(len(pools))):
                total = add_in_any_order(total, own[r])
            classes[pools[0], i] += total


@helper
def _turn(flat: Array, offsets: Array, stride: int, tile: Array) -> None:
    use_widest_vectors()
    for i in range(len(tile)):
        own, step = tile[i], i * stride
        for r in range(np.uint64(len(offsets))):
            own[r] = decode(flat[np.uint64(offsets[r] + step)])


@compiled
def scan(
    side: tuple[Array, Array, int, Array],
    targets: Array,
    lines: tuple[Array, Array, Array],
    logprob: Array,
    spectra: Array,
    coarse: Array,
    classes: Array,
) -> None:
    """As `kernel.scan`, but the rows may be in any order."""
    flat, offsets, stride, gathered = side
    size, (blocks, parts, pools), sums = len(gathered), lines, np.zeros(len(spectra) * FAR * 2, np.int64)
    tile, terms, steps = np.zeros((size, _TILE)), np.empty((size, _TILE)), np.empty((size, _TILE), np.uint32)
    top, rest, offset, row = np.empty(_TILE), np.empty(_TILE), np.empty(_TILE), np.empty(size)
    for start in range(0, len(offsets), _TILE):
        stop = min(start + _TILE, len(offsets))
        _turn(flat, offsets[start:stop], stride, tile)
        _normalise(tile, terms, top, rest, offset)
        for r in range(stop - start):
            if not rest[r] > 1e-16:
                for i in range(size):
                    row[i] = tile[i, r]
                top[r], offset[r] = exact_normaliser(row)
        _scale(tile, terms, top, rest, offset, steps)
        for r in range(stop - start):
            logprob[start + r] = 0.0 - tile[np.uint64(targets[start + r]), r]
        for i in range(size if len(spectra) else 0):
            if _count(tile[i], terms[i], steps[i], blocks[start:stop], sums):
                _count_far(tile[i], blocks[start:stop], parts[start:stop], spectra, coarse)
            if len(coarse):
                _count_coarsely(tile[i], steps[i], terms[i], parts[start:stop], coarse)
        if stop == len(offsets) or stop % _MOST_ROWS == 0:
            _carry(sums, spectra)
        if len(classes):
            _pool(terms, pools[start:stop], classes)
