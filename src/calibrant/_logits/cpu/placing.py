"""Counting one outcome at a time into the lattice's cells and the audit's buckets, in compiled code."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled_helper
from calibrant._core import lattice
from calibrant._core.lattice import (
    CELL_OF_STEP,
    CELLS,
    EDGES,
    FAR_RATE,
    FIRST_BODY_CELL,
    FIRST_FAR_CELL,
    UNBOUNDED_CELL,
    WIDTH,
    ZERO_CELL,
)
from calibrant._core.spectrum import COUNT, MASS, MASS_TIMES_SURPRISAL
from calibrant._logits.cpu.simd import float32_to_bits, multiply_add

BUCKET_OF_CELL = lattice.cell_to_audit_bucket(np.arange(CELLS))
CELL_TOP_PROBABILITY = np.exp(-EDGES)
_STEP_SHIFT = lattice.STEP_SHIFT
_FIRST_STEP = lattice.FIRST_STEP


@compiled_helper
def find_head_step(surprisal: float) -> np.int32:
    """Return the index into `CELL_OF_STEP` of a surprisal that lies in the head of the lattice."""
    step = (np.int32(float32_to_bits(np.float32(surprisal))) >> _STEP_SHIFT) - _FIRST_STEP
    return np.int32(step if step > 0 else 0)


@compiled_helper
def find_cell(surprisal: float) -> int:
    """Return the lattice cell that holds a surprisal. Arithmetic gives it or the one before, and the edge decides."""
    if surprisal < EDGES[FIRST_BODY_CELL]:
        cell = int(CELL_OF_STEP[np.uint64(find_head_step(surprisal))])
    elif surprisal < EDGES[FIRST_FAR_CELL]:
        cell = FIRST_BODY_CELL + int((surprisal - EDGES[FIRST_BODY_CELL]) * (1 / WIDTH) - 1e-6)
    elif surprisal < EDGES[UNBOUNDED_CELL]:
        cell = FIRST_FAR_CELL + int(math.log(surprisal / EDGES[FIRST_FAR_CELL]) * FAR_RATE - 1e-6)
    else:
        return ZERO_CELL if surprisal == math.inf else UNBOUNDED_CELL
    return cell + int(surprisal >= EDGES[np.uint64(cell + 1)])


@compiled_helper
def find_relative_mass(surprisal: float, cell: int) -> float:
    """Return an outcome's probability over the highest in its cell."""
    x = float(EDGES[np.uint64(cell)]) - surprisal
    if cell < FIRST_FAR_CELL:  # These cells are so narrow that this series is good to 2e-14.
        high = multiply_add(multiply_add(multiply_add(x, 1 / 720, 1 / 120), x, 1 / 24), x, 1 / 6)
        return float(multiply_add(multiply_add(high, x, 1 / 2), x * x, 1 + x))
    return 0.0 if cell == ZERO_CELL else math.exp(x)


@compiled_helper
def add_to_bucket(bucket_sums: Array, cell: int, weight: float, relative_mass: float, surprisal: float) -> None:
    """Add one outcome of a cell to a stratum's row of `ScanResult.bucket_sums`."""
    bucket = np.uint64(BUCKET_OF_CELL[cell])
    mass = relative_mass * CELL_TOP_PROBABILITY[cell]
    bucket_sums[COUNT, bucket] += weight
    bucket_sums[MASS, bucket] += mass
    bucket_sums[MASS_TIMES_SURPRISAL, bucket] += mass * min(surprisal, 1e300)


@compiled_helper
def count_outcome(surprisal: float, spectrum: Array, bucket_sums: Array, weight: float = 1.0) -> None:
    """Add one outcome to a block's row of `ScanResult.spectra` and a stratum's row of `ScanResult.bucket_sums`.

    `bucket_sums` may be empty, and is then skipped.
    """
    cell = find_cell(surprisal)
    relative_mass = weight * find_relative_mass(surprisal, cell)
    spectrum[cell, COUNT] += weight
    spectrum[cell, MASS] += relative_mass
    if len(bucket_sums):
        add_to_bucket(bucket_sums, cell, weight, relative_mass, surprisal)
