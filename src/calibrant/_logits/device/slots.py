"""The lattice on a device, by arithmetic on the bits of float32.

A surprisal in units of a cell, plus 4096, is a float whose leading bits number the body's cells and whose last bits say
how far through its cell it is. Each further power of two has as many slots again, so the far tail is cut finer than
its cells without a logarithm. Past 1,000 nats, where only counts matter, 16 slots become one.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._core import lattice
from calibrant._core.lattice import BEYOND, BODY, EDGES, WIDTH, ZERO

FRACTION_BITS = 11
FIRST_OF_BODY = 66  # slot 0 is for probability 0, and the others before this for the head, which is placed apart
_SQUEEZE, _ORIGIN = 4, 4096.0
_SHIFT = _ORIGIN + FIRST_OF_BODY - float(EDGES[BODY]) / WIDTH
_START = float(np.float32(_SHIFT))
_ZERO = (_ORIGIN + 0.5 - _START) * WIDTH


def _word(value: float) -> int:
    return int(np.float32(value).view(np.int32))


_BASE, _KNEE = _word(_ORIGIN), _word(8 * _ORIGIN)
_LIFT = _KNEE - (_KNEE >> _SQUEEZE)
_LAST = (_word(1.01 * EDGES[BEYOND] / WIDTH) >> _SQUEEZE) + _LIFT
FIRST_SLOT = _BASE >> FRACTION_BITS
SLOTS = (_LAST >> FRACTION_BITS) - FIRST_SLOT + 1


def _edges() -> Array:
    """The surprisal at which each slot starts, and then the last one's end."""
    words = (np.arange(SLOTS + 1) + FIRST_SLOT) << FRACTION_BITS
    words = np.where(words > _KNEE, (words - _LIFT) << _SQUEEZE, words)
    return np.asarray((words.astype(np.int32).view(np.float32).astype(np.float64) - _SHIFT) * WIDTH)


class Tables(NamedTuple):
    edges: Tensor  # of the cells
    cell_of_step: Tensor
    bucket_of_cell: Tensor
    cell_of_slot: Tensor  # the head's go to one past the last
    leads: Tensor  # how far each slot starts past its cell's edge, less what the spread within it adds to its mass
    widths: Tensor
    start: Tensor


@cache
def tables_on(device: torch.device) -> Tables:
    edges = _edges()
    widths, cells = np.diff(edges), lattice.cell_of(-(edges[1:] + edges[:-1]) / 2)
    leads = edges[:-1] - EDGES[np.clip(cells, 0, BEYOND)] - np.minimum(widths, 1) ** 2 / 24
    cells[:FIRST_OF_BODY], cells[0], leads[:FIRST_OF_BODY] = ZERO + 1, ZERO, np.inf
    arrays = (
        EDGES,
        lattice.CELL_OF_STEP,
        lattice.audit_bucket(np.arange(ZERO + 2)),
        cells,
        leads,
        widths,
        np.array(_START),
    )
    with torch.inference_mode(False):
        return Tables(
            *(torch.from_numpy(own.astype("f4" if own.dtype.kind == "f" else "i8")).to(device) for own in arrays)
        )


def words_of(surprisal: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Each one's slot from `FIRST_SLOT` above its fraction, and spare int32. Both overwrite the two given."""
    surprisal.nan_to_num_(_ZERO, _ZERO)
    torch.add(tables_on(surprisal.device).start, surprisal, alpha=1 / WIDTH, out=surprisal)
    words, squeezed = (own.float().view(torch.int32) for own in (surprisal, spare))
    torch.bitwise_right_shift(words, _SQUEEZE, out=squeezed)
    return torch.minimum(words, squeezed.add_(_LIFT).clamp_(max=_LAST), out=words), squeezed


def cells_of(slots: Tensor, surprisal: Tensor) -> Tensor:
    """For a few outcomes, including any in the head."""
    tables, own = tables_on(slots.device), surprisal.float().nan_to_num(0.0).clamp(0, float(EDGES[BODY]))
    steps = (own.clamp(min=lattice.LEAST_STEP).view(torch.int32) >> lattice.STEP_SHIFT) - lattice.FIRST_STEP
    head, others = tables.cell_of_step[steps], tables.cell_of_slot[slots]
    return torch.where(others > ZERO, (head + (own >= tables.edges[head + 1])).clamp_(max=BODY - 1), others)


def slots_of(words: Tensor) -> Tensor:
    return (words >> FRACTION_BITS) - FIRST_SLOT


def exp(values: Tensor, out: Tensor, times: float = 1.0) -> Tensor:
    """exp(times * values). On a CPU, torch's `exp2` takes a quarter of the time of its `exp`."""
    return torch.mul(values, times / math.log(2), out=out).exp2_()
