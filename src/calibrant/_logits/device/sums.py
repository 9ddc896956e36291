"""Totals that stay on a device until a batch is done. See `slots.py` for what words and slots are."""

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._core.lattice import AUDIT_EDGES, CELLS, EDGES, FIRST_BODY_CELL, cell_to_audit_bucket
from calibrant._core.spectrum import COUNT, MASS
from calibrant._logits.device.chunks import Chunks, to_device
from calibrant._logits.device.slots import FIRST_SLOT, FRACTION_BITS, SLOTS, load_tables
from calibrant._logits.records import GroupIndex

MASS_UNITS = 2**24  # Masses are summed as integers, with this many units to the highest probability in their cell.
_MAX_COPIES = 32
_MAX_TABLE_SLOTS = 1 << 24
_COUNT_BIT = 36  # One int64 holds a slot's count from this bit up, and the sum of its outcomes' fractions below.
_MAX_ADDS = 1 << (_COUNT_BIT - FRACTION_BITS)  # After more additions to one slot, the fractions could reach the count.
_FLOAT32_ROWS = 256  # This many rows' probabilities are summed in float32 before they are added to the total.


class SlotHistogram:
    """Counts of outcomes by group of rows and by slot.

    Each outcome takes one integer addition, into one of several copies of the histogram so that few additions collide.
    """

    def __init__(self, chunks: Chunks, groups: GroupIndex) -> None:
        max_copies = torch.get_num_threads() if chunks.device.type == "cpu" else _MAX_COPIES
        chunk_size = chunks.chunk_rows * chunks.width
        table_size = groups.n_groups * SLOTS
        n_copies = max(min(max_copies, _MAX_TABLE_SLOTS // table_size), -(-chunk_size // _MAX_ADDS))
        self._copies = torch.zeros((n_copies, table_size), dtype=torch.int64, device=chunks.device)
        self._buffers = self._copies.new_empty((2, chunk_size + n_copies))
        self._unpacked: list[Tensor] = []  # the counts and the sums of fractions, once there are any
        self._codes = groups.codes
        self._row_offsets = to_device((groups.codes[:, None] * SLOTS - FIRST_SLOT).astype(np.int32), chunks.device)
        # Each of these bounds the number of additions that any slot has had since the last unpacking.
        self._adds_per_copy = 0
        self._adds_per_group = np.zeros(groups.n_groups, np.int64)

    def add(self, rows: slice, words: Tensor, scratch: Tensor) -> None:
        """Count the words of a chunk's rows. Both tensors are overwritten."""
        size = words.numel()
        n_copies = len(self._copies)
        per_copy = -(-size // n_copies)
        per_group = np.bincount(self._codes[rows], minlength=len(self._adds_per_group)) * words.shape[1]
        if min(self._adds_per_copy + per_copy, (self._adds_per_group + per_group).max()) > _MAX_ADDS:
            self._unpack()
            self._copies.zero_()
        self._adds_per_copy += per_copy
        self._adds_per_group += per_group
        slots, terms = self._buffers[:, : per_copy * n_copies]
        if size % n_copies:
            slots[size:] = 0
            terms[size:] = 0
        torch.bitwise_right_shift(words, FRACTION_BITS, out=scratch)
        slots[:size] = scratch.add_(self._row_offsets[rows]).view(-1)
        terms[:size] = words.bitwise_and_((1 << FRACTION_BITS) - 1).view(-1)
        terms[:size].add_(1 << _COUNT_BIT)
        self._copies.scatter_add_(1, slots.view(n_copies, per_copy), terms.view(n_copies, per_copy))

    def _unpack(self) -> None:
        """Add the copies' counts and fractions to separate totals. The copies must be cleared before further use."""
        counts = (self._copies >> _COUNT_BIT).sum(0)
        fractions = self._copies.bitwise_and_((1 << _COUNT_BIT) - 1).sum(0)
        if self._unpacked:
            self._unpacked[0].add_(counts)
            self._unpacked[1].add_(fractions)
        else:
            self._unpacked = [counts, fractions]
        self._adds_per_copy = 0
        self._adds_per_group[:] = 0

    def finish(self, top_cells: Tensor, top_surprisals: Tensor) -> Tensor:
        """Return the count and the mass in `MASS_UNITS`, shaped (2, groups, cells).

        Slots do not resolve the head, so that is counted from the cells and surprisals of each row's top outcomes.
        """
        self._unpack()
        device = top_cells.device
        tables = load_tables(device)
        count, fractions = (sums.view(-1, SLOTS) for sums in self._unpacked)
        mean_fraction = fractions.float() / count.clamp(min=1) / 2**FRACTION_BITS
        past_edge = torch.addcmul(tables.slot_offsets, mean_fraction, tables.slot_widths).clamp_(min=-1)
        mass = past_edge.neg_().exp_().mul_(count).mul_(MASS_UNITS)
        totals = count.new_zeros((2, len(count), CELLS + 1))  # The extra cell takes what is to be dropped.
        totals[COUNT].index_add_(1, tables.cell_of_slot, count)
        totals[MASS].index_add_(1, tables.cell_of_slot, mass.round_().long())

        top_masses = (tables.cell_edges[top_cells] - top_surprisals).exp_() * MASS_UNITS
        top_masses = top_masses.round_().nan_to_num_(0.0, 0.0).long()
        head_cells = torch.where(top_cells < FIRST_BODY_CELL, top_cells, CELLS)
        bins = (head_cells + to_device(self._codes[:, None] * (CELLS + 1), device)).view(-1)
        flat_totals = totals.view(2, -1)
        flat_totals.scatter_add_(1, bins.expand(2, -1), torch.stack((torch.ones_like(bins), top_masses.view(-1))))
        return totals[..., :CELLS]


def sum_by_bucket(totals: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `SlotHistogram.finish` gave, summed over the cells of each of the audit's buckets.

    The first result is the counts, shaped (groups, buckets). The second is the mass and the mass times the surprisal,
    shaped (2, groups, buckets) and in units of each bucket's highest probability.
    """
    tables = load_tables(totals.device)
    buckets = cell_to_audit_bucket(np.arange(CELLS))
    cell_to_bucket_units: Array = np.append(np.exp(AUDIT_EDGES[buckets[:-1]] - EDGES[:-1]), 0).astype(np.float32)
    count = totals[COUNT]
    mass = totals[MASS].float() / MASS_UNITS
    bucket_of_cell = tables.bucket_of_cell[:CELLS]
    surprisal = tables.cell_edges.clamp(max=1e30) - (mass / count).log().nan_to_num(0.0, 0.0, 0.0)
    layers = torch.stack((mass, mass * surprisal)) * to_device(cell_to_bucket_units, totals.device)
    return (
        count.new_zeros((len(count), len(AUDIT_EDGES))).index_add_(1, bucket_of_cell, count),
        layers.new_zeros((2, len(count), len(AUDIT_EDGES))).index_add_(2, bucket_of_cell, layers),
    )


class ClassSums:
    """Each pool's sum of probabilities for every class. Rows are dealt among copies, so no float32 sum grows long."""

    def __init__(self, chunks: Chunks, pools: GroupIndex) -> None:
        n_copies = -(-chunks.chunk_rows // _FLOAT32_ROWS)
        self._bins = to_device(np.arange(len(pools.codes)) % n_copies * pools.n_groups + pools.codes, chunks.device)
        self._copies = torch.zeros((n_copies, pools.n_groups, chunks.width), dtype=chunks.dtype, device=chunks.device)
        self._totals = torch.zeros_like(self._copies[0], dtype=torch.float64)
        self._pending_rows = 0

    def add(self, rows: slice, probabilities: Tensor) -> None:
        self._copies.flatten(0, 1).index_add_(0, self._bins[rows], probabilities)
        self._pending_rows += len(probabilities)
        if self._pending_rows >= _FLOAT32_ROWS:
            self.flush()

    def flush(self) -> Tensor:
        """Move the copies' sums into the totals, and return those, shaped (pools, classes)."""
        self._totals += self._copies.sum(0)
        self._copies.zero_()
        self._pending_rows = 0
        return self._totals
