"""Counting single outcomes in compiled code."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import helper
from calibrant._core import lattice
from calibrant._core.lattice import BEYOND, BODY, CELL_OF_STEP, CELLS, EDGES, FAR, FAR_RATE, WIDTH, ZERO
from calibrant._core.spectrum import COUNT, MASS, NATS
from calibrant._logits.cpu.simd import bits_of_single

BUCKETS, TOPS = lattice.audit_bucket(np.arange(CELLS)), np.exp(-EDGES)
_SHIFT, _FIRST = lattice.STEP_SHIFT, lattice.FIRST_STEP


@helper
def step_of(surprisal: float) -> np.int32:
    """In the head, its place in `CELL_OF_STEP`."""
    step = (np.int32(bits_of_single(np.float32(surprisal))) >> _SHIFT) - _FIRST
    return np.int32(step if step > 0 else 0)


@helper
def cell_of(surprisal: float) -> int:
    if surprisal < EDGES[BODY]:
        cell = int(CELL_OF_STEP[step_of(surprisal)])
    elif surprisal < EDGES[FAR]:
        cell = BODY + int((surprisal - EDGES[BODY]) * (1 / WIDTH) - 1e-6)
    elif surprisal < EDGES[BEYOND]:
        cell = FAR + int(math.log(surprisal / EDGES[FAR]) * FAR_RATE - 1e-6)
    else:
        return ZERO if surprisal == math.inf else BEYOND
    return cell + int(surprisal >= EDGES[cell + 1])


@helper
def place(surprisal: float, spectrum: Array, coarse: Array) -> None:
    """`spectrum` and `coarse`, which may be empty, are one line of each of those tables of `Counted`."""
    cell = cell_of(surprisal)
    share = 0.0 if cell == ZERO else math.exp(EDGES[cell] - surprisal)
    spectrum[cell, COUNT] += 1
    spectrum[cell, MASS] += share
    if len(coarse):
        coarse[COUNT, BUCKETS[cell]] += 1
        coarse[MASS, BUCKETS[cell]] += share * TOPS[cell]
        coarse[NATS, BUCKETS[cell]] += share * TOPS[cell] * min(surprisal, 1e300)
