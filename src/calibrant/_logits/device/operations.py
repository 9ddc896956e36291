"""The path for tensors on a GPU or the like, in torch's own operations.

Elementwise work is in float32, unless the logits are float64. Spectra are summed as integers, which is exact in any
order and needs no float64. The functions whose names start with `queue` never wait for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array, Logits, as_array, is_tensor
from calibrant._core.lattice import AUDIT_EDGES, BEYOND, CELLS, EDGES, audit_bucket, cell_of
from calibrant._logits.device.chunks import HEAD, Chunks, on
from calibrant._logits.device.slots import cells_of, exp, slots_of, tables_on, words_of
from calibrant._logits.device.sums import UNITS, ClassSums, SlotHistogram, by_bucket
from calibrant._logits.records import GroupIndex, MapParameters, RowGroups, ScanResult

_LINES_IN_A_ROUND = 256


class Queued(NamedTuple):
    """What `scan` reads back."""

    figures: Tensor  # [4, row]: the target's logit, the top logit, the `rest` of its chunk, and the target's cell
    spectra: Tensor  # [layer, block, cell], as `SlotHistogram` has them
    coarse: Tensor  # [layer, part, bucket]: as in `ScanResult`, but with masses relative to each bucket's top
    counts: Tensor  # [part, bucket], which float32 could not hold
    classes: Tensor


def queue_scan(logits: Tensor, rows: Array, targets: Array, sorting: RowGroups) -> Queued:
    """Where there are very many parts, they are taken in rounds, so that their tables stay small."""
    lines, device = sorting.parts if sorting.parts.lines else sorting.blocks, logits.device
    block_of_line = np.zeros(lines.lines, np.int64)
    block_of_line[lines.line[: len(rows) if lines.lines else 0]] = sorting.blocks.line[
        : len(rows) if lines.lines else 0
    ]
    figures = logits.new_zeros((4, len(rows)), dtype=torch.promote_types(logits.dtype, torch.float32))
    spectra = torch.zeros((2, sorting.blocks.lines, CELLS), dtype=torch.int64, device=device)
    coarse, counts, classes, most = [], [], list[Tensor](), _LINES_IN_A_ROUND
    for first in range(0, max(lines.lines, 1), most):
        own, blocks = (
            np.flatnonzero((lines.line >= first) & (lines.line < first + most)),
            block_of_line[first : first + most],
        )
        places = GroupIndex(lines.line[own] - first, len(blocks)), sorting.pools._replace(line=sorting.pools.line[own])
        figures[:, on(device, own)], totals, pooled = _queue_round(logits, rows[own], targets[own], *places)
        spectra.index_add_(1, on(device, blocks), totals)
        classes = [pooled + classes[0] if classes else pooled]
        found = by_bucket(totals[:, : sorting.parts.lines])
        counts.append(found[0])
        coarse.append(found[1])
    return Queued(figures, spectra, torch.cat(coarse, 1), torch.cat(counts), classes[0])


def _queue_round(
    logits: Tensor, rows: Array, targets: Array, lines: GroupIndex, pools: GroupIndex
) -> tuple[Tensor, Tensor, Tensor]:
    chunks = Chunks(logits, rows, HEAD if lines.lines else 1)
    chosen, classes = on(chunks.device, targets[:, None]), ClassSums(chunks, pools)
    histogram = SlotHistogram(chunks, lines) if lines.lines else None
    figures, few = [], []
    for chunk in chunks:
        figures.append((chunk.logits.gather(1, chosen[chunk.rows]), chunk.top, chunk.rest))
        if pools.lines:
            classes.add(chunk.rows, exp(chunk.surprisal, chunk.spare, -1))
        if histogram:
            places = torch.cat((chosen[chunk.rows], chunk.head), 1)
            surprisals, (words, spare) = chunk.surprisal.gather(1, places), words_of(chunk.surprisal, chunk.spare)
            few.append((surprisals, words.gather(1, places)))
            histogram.add(chunk.rows, words, spare)
    found = [torch.cat(column)[:, 0].to(chunks.dtype) for column in zip(*figures, strict=True)]
    if histogram is None:
        return torch.stack((*found, found[0])), chosen.new_zeros((2, 0, CELLS)), classes.totals()
    surprisals, words = map(torch.cat, zip(*few, strict=True))
    cells = cells_of(slots_of(words), surprisals)
    totals = histogram.totals(cells[:, 1:].contiguous(), surprisals[:, 1:])
    return torch.stack((*found, cells[:, 0].to(chunks.dtype))), totals, classes.totals()


def scan(logits: Tensor, rows: Array, targets: Array, sorting: RowGroups) -> ScanResult:
    (chosen, top, rest, cell), (count, units), coarse, counts, classes = map(
        as_array, queue_scan(logits, rows, targets, sorting)
    )
    with np.errstate(invalid="ignore"):
        logprob = np.where(np.isfinite(top), 0.0 - ((top - chosen) + np.log1p(rest)), np.nan)
    spectra = np.stack((count, units / UNITS), axis=-1)
    found = ScanResult(logprob, spectra, np.stack((counts, *(coarse * np.exp(-AUDIT_EDGES))), axis=1), classes)
    if sorting.blocks.lines and not np.isnan(logprob).any():
        _move_targets(found, cell.astype(np.int64), sorting)
    return found


def _move_targets(found: ScanResult, counted: Array, sorting: RowGroups) -> None:
    """In float32 a target can round into the cell next to the one where it is observed."""
    near = np.flatnonzero(
        (-found.logprob < EDGES[counted]) | (-found.logprob >= EDGES[np.minimum(counted + 1, CELLS - 1)])
    )
    surprisal, observed = -found.logprob[near], cell_of(found.logprob[near])
    near, surprisal, observed = (own[observed != counted[near]] for own in (near, surprisal, observed))
    for sign, cell in ((-1, counted[near]), (1, observed)):
        shares = np.column_stack(
            (np.ones(len(near)), np.exp(np.minimum(EDGES[np.minimum(cell, BEYOND)] - surprisal, 0)))
        )
        np.add.at(found.spectra, (sorting.blocks.line[near], cell), sign * shares)
        if sorting.parts.lines:
            terms = np.column_stack(
                (shares[:, 0], np.exp(-surprisal), np.exp(-surprisal) * np.minimum(surprisal, 1e300))
            )
            np.add.at(found.coarse.swapaxes(1, 2), (sorting.parts.line[near], audit_bucket(cell)), sign * terms)
    for table in (found.spectra, found.coarse.swapaxes(1, 2)) if len(near) else ():
        table[(table < 0) | (table[..., :1] == 0)] = 0


def queue_divergence(
    reference: Tensor, logits: Tensor, rows: Array, blocks: GroupIndex
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The rows' gaps, and for each chunk the reference's mass by block and bucket, as a log scale and whole units."""
    head = HEAD if blocks.lines else 1  # on both sides, so that equal rows have equal sums
    own = Chunks(logits, rows, head)
    true, tables, found, masses = Chunks(reference, rows, head, own.step), tables_on(own.device), [], []
    lines, size = on(own.device, blocks.line[:, None] * len(AUDIT_EDGES)), blocks.lines * len(AUDIT_EDGES)
    for model, truth in zip(own, true, strict=True):
        log_p, gap = -truth.surprisal, truth.surprisal - model.surprisal[:, : true.width]
        p, (q, extra) = exp(log_p, truth.spare), exp(model.surprisal, model.spare, -1).tensor_split([true.width], 1)
        # No term is negative, and an error in a normaliser is of second order.
        near, far = p * (gap.expm1() - gap), q - p * (1 + gap.nan_to_num(0.0, 0.0, 0.0))
        terms = torch.where(gap.abs() < 1, near, far).masked_fill_((gap == -math.inf) & (log_p > -745), math.inf)
        kl, variation = terms.sum(1) + extra.sum(1) + 0 * truth.top[:, 0], ((p - q).abs().sum(1) + extra.sum(1)) / 2
        found.append(torch.stack((kl, variation, (model.logits.argmax(1) == truth.logits.argmax(1)).to(kl.dtype))))
        if blocks.lines:
            few = model.surprisal.gather(1, model.head)
            slots = slots_of(words_of(model.surprisal, model.spare)[0])
            cells = tables.cell_of_slot[slots].scatter_(1, model.head, cells_of(slots.gather(1, model.head), few))
            places = (tables.bucket_of_cell[cells[:, : true.width]] + lines[model.rows]).view(-1)
            scale = log_p.new_full((size,), -1e30).scatter_reduce_(0, places, log_p.view(-1), "amax")
            units = ((log_p.view(-1) - scale[places]).exp_() * 2**36).long()
            masses.append((scale, units.new_zeros(size).scatter_add_(0, places, units)))
    return torch.cat(found, 1), masses


def diverge(
    reference: Logits, logits: Logits, rows: Array, _targets: Array, _normalisers: Array, block: Array, blocks: int
) -> tuple[Array, Array]:
    """As `host.diverge`. One of the two may lie elsewhere, and is brought to the other's device."""
    device = next((side.device for side in (logits, reference) if is_tensor(side) and side.device.type != "cpu"), "cpu")
    theirs, own = (
        side.to(device) if is_tensor(side) else torch.tensor(side, device=device) for side in (reference, logits)
    )
    gaps, masses = queue_divergence(theirs, own, rows, GroupIndex(block, blocks))
    total = sum(
        (np.exp(as_array(scale)) * as_array(units) / 2**36 for scale, units in masses),
        np.zeros(blocks * len(AUDIT_EDGES)),
    )
    return as_array(gaps), total.reshape(blocks, len(AUDIT_EDGES))


def power_sums(logits: Tensor, rows: Array, exponents: Sequence[float]) -> dict[float, Array]:
    if not exponents:
        return {}
    sums = [
        torch.stack([exp(chunk.surprisal, chunk.spare, -k).sum(1) for k in exponents])
        for chunk in Chunks(logits, rows, 1)
    ]
    return dict(zip(exponents, as_array(torch.cat(sums, 1)), strict=True))


def mapped(logits: Tensor, shape: MapParameters) -> Tensor:
    """It keeps any gradient."""
    most = -math.log(shape.floor) if shape.floor else math.inf
    surprisal = -torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
    surprisal = surprisal.clamp(max=most) if shape.floor else surprisal
    knots, slopes, offsets, biases = (
        torch.tensor(own, dtype=surprisal.dtype).to(logits.device, non_blocking=True) for own in shape[:4]
    )
    piece = torch.bucketize(surprisal.contiguous(), knots[1:], out_int32=True)
    found = torch.log_softmax(biases - torch.addcmul(offsets[piece], slopes[piece], surprisal), -1)
    if not shape.floor:
        return found
    return torch.logaddexp(found + math.log1p(-shape.floor * found.shape[-1]), found.new_full((), -most))
