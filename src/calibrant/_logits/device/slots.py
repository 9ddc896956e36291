"""Finding the lattice's cells on a device, by arithmetic on the bits of float32.

A surprisal is measured in cell widths and added to about 4096. The bits of that float, read as an integer, are its
word. The word's leading bits number a slot, and its last bits say how far through the slot it lies. In the body of the
lattice a slot is a cell. Each further power of two has as many slots again, so the far tail is cut finer than its
cells without a logarithm. Past 1,000 nats, where only counts matter, 16 slots are squeezed into one.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._core import lattice
from calibrant._core.lattice import EDGES, FIRST_BODY_CELL, UNBOUNDED_CELL, WIDTH, ZERO_CELL

FRACTION_BITS = 11
_FIRST_BODY_SLOT = 66  # Slot 0 is for probability 0. The others before this are for the head, which is counted apart.
_SQUEEZE_BITS = 4
_ORIGIN = 4096.0
_SHIFT = _ORIGIN + _FIRST_BODY_SLOT - float(EDGES[FIRST_BODY_CELL]) / WIDTH
_SHIFT_FLOAT32 = float(np.float32(_SHIFT))
_SLOT_ZERO_SURPRISAL = (_ORIGIN + 0.5 - _SHIFT_FLOAT32) * WIDTH  # It stands in for infinity, and lands in slot 0.


def _to_word(value: float) -> int:
    """Return the bits of a float32 as an integer."""
    return int(np.float32(value).view(np.int32))


_SQUEEZE_START = _to_word(8 * _ORIGIN)
_SQUEEZE_OFFSET = _SQUEEZE_START - (_SQUEEZE_START >> _SQUEEZE_BITS)  # It leaves the word `_SQUEEZE_START` unmoved.
_LAST_WORD = (_to_word(1.01 * EDGES[UNBOUNDED_CELL] / WIDTH) >> _SQUEEZE_BITS) + _SQUEEZE_OFFSET
FIRST_SLOT = _to_word(_ORIGIN) >> FRACTION_BITS  # the leading bits of a word in slot 0
SLOTS = (_LAST_WORD >> FRACTION_BITS) - FIRST_SLOT + 1


def _compute_slot_edges() -> Array:
    """Return the surprisal at which each slot starts, and then that at which the last one ends."""
    words = (np.arange(SLOTS + 1) + FIRST_SLOT) << FRACTION_BITS
    words = np.where(words > _SQUEEZE_START, (words - _SQUEEZE_OFFSET) << _SQUEEZE_BITS, words)
    return np.asarray((words.astype(np.int32).view(np.float32).astype(np.float64) - _SHIFT) * WIDTH)


class LatticeTables(NamedTuple):
    """The constants that a device needs, as tensors on it."""

    cell_edges: Tensor
    cell_of_step: Tensor
    bucket_of_cell: Tensor
    cell_of_slot: Tensor  # The head's slots go to one past the last cell.
    slot_offsets: Tensor  # how far each slot starts past its cell's edge, less a correction for the spread within it
    slot_widths: Tensor
    shift: Tensor


@cache
def load_tables(device: torch.device) -> LatticeTables:
    """Return the tables on a device. They are copied there only once."""
    edges = _compute_slot_edges()
    widths = np.diff(edges)
    cells = lattice.logprob_to_cell(-(edges[1:] + edges[:-1]) / 2)
    offsets = edges[:-1] - EDGES[np.clip(cells, 0, UNBOUNDED_CELL)] - np.minimum(widths, 1) ** 2 / 24
    cells[:_FIRST_BODY_SLOT] = ZERO_CELL + 1
    cells[0] = ZERO_CELL
    offsets[:_FIRST_BODY_SLOT] = np.inf

    def load(array: Array) -> Tensor:
        return torch.from_numpy(array.astype("f4" if array.dtype.kind == "f" else "i8")).to(device)

    with torch.inference_mode(False):
        return LatticeTables(
            cell_edges=load(EDGES),
            cell_of_step=load(lattice.CELL_OF_STEP),
            bucket_of_cell=load(lattice.cell_to_audit_bucket(np.arange(ZERO_CELL + 2))),
            cell_of_slot=load(cells),
            slot_offsets=load(offsets),
            slot_widths=load(widths),
            shift=load(np.array(_SHIFT_FLOAT32)),
        )


def encode_words(surprisal: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """Return each surprisal's word, and int32 scratch memory of the same shape. Both arguments are overwritten."""
    surprisal.nan_to_num_(_SLOT_ZERO_SURPRISAL, _SLOT_ZERO_SURPRISAL)
    torch.add(load_tables(surprisal.device).shift, surprisal, alpha=1 / WIDTH, out=surprisal)
    words = surprisal.float().view(torch.int32)
    squeezed = scratch.float().view(torch.int32)
    torch.bitwise_right_shift(words, _SQUEEZE_BITS, out=squeezed)
    return torch.minimum(words, squeezed.add_(_SQUEEZE_OFFSET).clamp_(max=_LAST_WORD), out=words), squeezed


def decode_slots(words: Tensor) -> Tensor:
    """Return the slot of each word, counted from 0."""
    return (words >> FRACTION_BITS) - FIRST_SLOT


def find_cells(slots: Tensor, surprisal: Tensor) -> Tensor:
    """Return the cells of a few outcomes. Those in the head, which slots are too coarse for, go by their surprisal."""
    tables = load_tables(slots.device)
    clamped = surprisal.float().nan_to_num(0.0).clamp(0, float(EDGES[FIRST_BODY_CELL]))
    steps = (clamped.clamp(min=lattice.LEAST_STEP).view(torch.int32) >> lattice.STEP_SHIFT) - lattice.FIRST_STEP
    step_cells = tables.cell_of_step[steps]
    slot_cells = tables.cell_of_slot[slots]
    is_in_head = slot_cells > ZERO_CELL
    head_cells = (step_cells + (clamped >= tables.cell_edges[step_cells + 1])).clamp_(max=FIRST_BODY_CELL - 1)
    return torch.where(is_in_head, head_cells, slot_cells)


def exp_into(values: Tensor, out: Tensor, factor: float = 1.0) -> Tensor:
    """Return exp(factor * values), written into `out`. On a CPU, torch's `exp2` is four times as fast as its `exp`."""
    return torch.mul(values, factor / math.log(2), out=out).exp2_()
