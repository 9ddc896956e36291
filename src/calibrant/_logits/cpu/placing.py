"""Counting one outcome at a time into the lattice's cells and the audit's buckets, in compiled code."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import helper
from calibrant._core import lattice
from calibrant._core.lattice import BEYOND, BODY, CELL_OF_STEP, CELLS, EDGES, FAR, FAR_RATE, WIDTH, ZERO
from calibrant._core.spectrum import COUNT, MASS, NATS
from calibrant._logits.cpu.simd import float32_to_bits

BUCKET_OF_CELL = lattice.audit_bucket(np.arange(CELLS))
CELL_TOP_PROBABILITY = np.exp(-EDGES)
_STEP_SHIFT = lattice.STEP_SHIFT
_FIRST_STEP = lattice.FIRST_STEP


@helper
def find_head_step(surprisal: float) -> np.int32:
    """Return the index into `CELL_OF_STEP` of a surprisal that lies in the head of the lattice."""
    step = (np.int32(float32_to_bits(np.float32(surprisal))) >> _STEP_SHIFT) - _FIRST_STEP
    return np.int32(step if step > 0 else 0)


@helper
def find_cell(surprisal: float) -> int:
    """Return the lattice cell that holds a surprisal. Arithmetic gives it or the one before, and the edge decides."""
    if surprisal < EDGES[BODY]:
        cell = int(CELL_OF_STEP[find_head_step(surprisal)])
    elif surprisal < EDGES[FAR]:
        cell = BODY + int((surprisal - EDGES[BODY]) * (1 / WIDTH) - 1e-6)
    elif surprisal < EDGES[BEYOND]:
        cell = FAR + int(math.log(surprisal / EDGES[FAR]) * FAR_RATE - 1e-6)
    else:
        return ZERO if surprisal == math.inf else BEYOND
    return cell + int(surprisal >= EDGES[cell + 1])


@helper
def count_outcome(surprisal: float, spectrum: Array, bucket_sums: Array) -> None:
    """Add one outcome to a block's row of `ScanResult.spectra` and a stratum's row of `ScanResult.bucket_sums`.

    `bucket_sums` may be empty, and is then skipped.
    """
    cell = find_cell(surprisal)
    relative_mass = 0.0 if cell == ZERO else math.exp(EDGES[cell] - surprisal)
    spectrum[cell, COUNT] += 1
    spectrum[cell, MASS] += relative_mass
    if len(bucket_sums):
        bucket_sums[COUNT, BUCKET_OF_CELL[cell]] += 1
        bucket_sums[MASS, BUCKET_OF_CELL[cell]] += relative_mass * CELL_TOP_PROBABILITY[cell]
        bucket_sums[NATS, BUCKET_OF_CELL[cell]] += relative_mass * CELL_TOP_PROBABILITY[cell] * min(surprisal, 1e300)
