"""Totals that stay on a device until a batch is done."""

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._core.lattice import AUDIT_EDGES, BODY, CELLS, EDGES, audit_bucket
from calibrant._core.spectrum import COUNT, MASS
from calibrant._logits.device.chunks import Chunks, on
from calibrant._logits.device.slots import FIRST_SLOT, FRACTION_BITS, SLOTS, tables_on
from calibrant._logits.records import GroupIndex

UNITS = 2**24  # of a mass of 1, relative to the top of its cell
WITHOUT_FLOAT64 = ("mps",)
_MOST_COPIES, _TABLE_SLOTS = 32, 1 << 24
_COUNT_BIT = 36  # an outcome's count lies above its fraction
_MOST_ADDS = 1 << (_COUNT_BIT - FRACTION_BITS)  # to one slot, before the two must be parted
_FLOAT32_ROWS = 256  # whose probabilities are summed in float32 before they go to the total


class SlotHistogram:
    """By line and slot. Each outcome is one integer add, into one of several copies so that few adds collide."""

    def __init__(self, chunks: Chunks, lines: GroupIndex) -> None:
        most, size = (
            torch.get_num_threads() if chunks.device.type == "cpu" else _MOST_COPIES,
            chunks.step * chunks.width,
        )
        copies = max(min(most, _TABLE_SLOTS // (lines.lines * SLOTS)), -(-size // _MOST_ADDS))
        self._copies = torch.zeros((copies, lines.lines * SLOTS), dtype=torch.int64, device=chunks.device)
        self._room, self._carried = self._copies.new_empty((2, size + copies)), list[Tensor]()
        self._lines, self._starts = (
            lines.line,
            on(chunks.device, (lines.line[:, None] * SLOTS - FIRST_SLOT).astype(np.int32)),
        )
        self._by_copy, self._by_line = 0, np.zeros(lines.lines, np.int64)  # the adds since the last carry

    def add(self, rows: slice, words: Tensor, spare: Tensor) -> None:
        """It overwrites both arrays."""
        size, copies = words.numel(), len(self._copies)
        each, adds = -(-size // copies), np.bincount(self._lines[rows], minlength=len(self._by_line)) * words.shape[1]
        if min(self._by_copy + each, (self._by_line + adds).max()) > _MOST_ADDS:
            self._carry()
            self._copies.zero_()
        self._by_copy, self._by_line = self._by_copy + each, self._by_line + adds
        slots, terms = self._room[:, : each * copies]
        if size % copies:
            slots[size:], terms[size:] = 0, 0
        slots[:size] = torch.bitwise_right_shift(words, FRACTION_BITS, out=spare).add_(self._starts[rows]).view(-1)
        terms[:size] = words.bitwise_and_((1 << FRACTION_BITS) - 1).view(-1)
        terms[:size].add_(1 << _COUNT_BIT)
        self._copies.scatter_add_(1, slots.view(copies, each), terms.view(copies, each))

    def _carry(self) -> None:
        parts = [(self._copies >> _COUNT_BIT).sum(0), self._copies.bitwise_and_((1 << _COUNT_BIT) - 1).sum(0)]
        self._carried = [old.add_(new) for old, new in zip(self._carried, parts, strict=False)] or parts
        self._by_copy, self._by_line = 0, 0 * self._by_line

    def totals(self, cells: Tensor, surprisals: Tensor) -> Tensor:
        """`[layer, line, cell]`, with masses in `UNITS`. It takes each row's likeliest outcomes, to place the head."""
        self._carry()
        tables, (count, fractions) = tables_on(cells.device), (own.view(-1, SLOTS) for own in self._carried)
        mean = fractions.float() / count.clamp(min=1) / 2**FRACTION_BITS
        mass = torch.addcmul(tables.leads, mean, tables.widths).clamp_(min=-1).neg_().exp_().mul_(count).mul_(UNITS)
        totals = count.new_zeros((2, len(count), CELLS + 1))
        totals[COUNT].index_add_(1, tables.cell_of_slot, count)
        totals[MASS].index_add_(1, tables.cell_of_slot, mass.round_().long())
        shares = ((tables.edges[cells] - surprisals).exp_() * UNITS).round_().nan_to_num_(0.0, 0.0).long()
        places = (torch.where(cells < BODY, cells, CELLS) + on(cells.device, self._lines[:, None] * (CELLS + 1))).view(
            -1
        )
        totals.view(2, -1).scatter_add_(
            1, places.expand(2, -1), torch.stack((torch.ones_like(places), shares.view(-1)))
        )
        return totals[..., :CELLS]


def by_bucket(totals: Tensor) -> tuple[Tensor, Tensor]:
    """The counts, and then mass and mass times surprisal, each relative to the top of the audit's bucket."""
    tables, buckets = tables_on(totals.device), audit_bucket(np.arange(CELLS))
    weights: Array = np.append(np.exp(AUDIT_EDGES[buckets[:-1]] - EDGES[:-1]), 0).astype(np.float32)
    count, mass, index = totals[COUNT], totals[MASS].float() / UNITS, tables.bucket_of_cell[:CELLS]
    surprisal = tables.edges.clamp(max=1e30) - (mass / count).log().nan_to_num(0.0, 0.0, 0.0)
    layers = torch.stack((mass, mass * surprisal)) * on(totals.device, weights)
    return (
        count.new_zeros((len(count), len(AUDIT_EDGES))).index_add_(1, index, count),
        layers.new_zeros((2, len(count), len(AUDIT_EDGES))).index_add_(2, index, layers),
    )


class ClassSums:
    """Each pool's sum of probabilities."""

    def __init__(self, chunks: Chunks, pools: GroupIndex) -> None:
        copies = -(-chunks.step // _FLOAT32_ROWS)
        self._lines = on(chunks.device, np.arange(len(pools.line)) % copies * pools.lines + pools.line)
        self._copies = torch.zeros((copies, pools.lines, chunks.width), dtype=chunks.dtype, device=chunks.device)
        widest = torch.float32 if chunks.device.type in WITHOUT_FLOAT64 else torch.float64
        self._totals, self._rows = torch.zeros_like(self._copies[0], dtype=widest), 0

    def add(self, part: slice, probabilities: Tensor) -> None:
        self._copies.flatten(0, 1).index_add_(0, self._lines[part], probabilities)
        self._rows += len(probabilities)
        if self._rows >= _FLOAT32_ROWS:
            self.totals()

    def totals(self) -> Tensor:
        self._totals += self._copies.sum(0)
        self._copies.zero_()
        self._rows = 0
        return self._totals
