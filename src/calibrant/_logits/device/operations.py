"""The implementation for tensors on a GPU or another accelerator, in torch's own operations.

Elementwise work is in float32, unless the logits are float64. Spectra are summed as integers, which is exact in any
order. The functions whose names start with `queue` never wait for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array, Logits, as_array, is_tensor
from calibrant._core.lattice import AUDIT_EDGES, CELLS, EDGES, UNBOUNDED_CELL, cell_to_audit_bucket, logprob_to_cell
from calibrant._logits import numpy_twin
from calibrant._logits.device.chunks import MAX_HEAD_OUTCOMES, Chunk, Chunks, to_device
from calibrant._logits.device.sketch import sample_sketch as sample_sketch
from calibrant._logits.device.slots import decode_slots, encode_words, exp_into, find_cells, load_tables
from calibrant._logits.device.sums import MASS_UNITS, ClassSums, SlotHistogram, sum_by_bucket
from calibrant._logits.records import GroupIndex, MapParameters, RowGroups, ScanResult

_GROUPS_PER_ROUND = 256
_REFERENCE_MASS_UNITS = 2**36  # The reference's masses are summed as integers, with this many to a bucket's largest.
_MIN_FLOAT64_LOG = -745  # Below this, a probability is 0 in float64.


class QueuedScan(NamedTuple):
    """The tensors that `scan` reads back from the device."""

    row_values: Tensor  # (4, rows): the target's logit, `Chunk.top`, `Chunk.others`, and the target's cell
    spectra: Tensor  # (2, blocks, cells), as `SlotHistogram.finish` gives them
    bucket_masses: Tensor  # (2, strata, buckets), as `sum_by_bucket` gives them
    bucket_counts: Tensor  # (strata, buckets), apart from the masses because float32 could not hold them
    class_sums: Tensor  # (pools, classes)


def scan(logits: Tensor, rows: Array, targets: Array, groups: RowGroups, *, ranks: bool = False) -> ScanResult:
    """Return what `numpy_twin.scan` does. Weighted sums are not integers, so that does them, on the device too."""
    if groups.weights is not None:
        return numpy_twin.scan(logits, rows, targets, groups, ranks=ranks)
    queued = queue_scan(logits, rows, targets, groups)
    target_logit, top, others, target_cell = as_array(queued.row_values)
    with np.errstate(invalid="ignore"):
        logprob = np.where(np.isfinite(top), 0.0 - ((top - target_logit) + np.log1p(others)), np.nan)
    count, mass_units = as_array(queued.spectra)
    bucket_masses = as_array(queued.bucket_masses) * np.exp(-AUDIT_EDGES)
    result = ScanResult(
        logprob=logprob,
        spectra=np.stack((count, mass_units / MASS_UNITS), axis=-1),
        bucket_sums=np.stack((as_array(queued.bucket_counts), *bucket_masses), axis=1),
        class_sums=as_array(queued.class_sums),
        ranks=as_array(queue_ranks(logits, rows, targets)) if ranks else None,
    )
    if groups.blocks.n_groups and not np.isnan(logprob).any():
        _move_misplaced_targets(result, target_cell.astype(np.int64), groups)
    return result


def queue_ranks(logits: Tensor, rows: Array, targets: Array) -> Tensor:
    """Queue the work for `ScanResult.ranks`."""
    chunks = Chunks(logits, rows, n_top=1)
    target_ids = to_device(targets[:, None], chunks.device)
    parts = []
    for chunk in chunks:
        ids = target_ids[chunk.rows]
        own = chunk.logits.gather(1, ids)
        q = exp_into(chunk.surprisal, chunk.scratch, -1)
        errors = q.scatter_(1, ids, chunk.surprisal.gather(1, ids).neg().expm1())
        columns = (chunk.logits > own).sum(1), (chunk.logits == own).sum(1), 1 / (1 + chunk.others[:, 0])
        parts.append(torch.stack([column.to(chunks.dtype) for column in (*columns, errors.square_().sum(1))], 1))
    return torch.cat(parts)


def queue_scan(logits: Tensor, rows: Array, targets: Array, groups: RowGroups) -> QueuedScan:
    """Queue the work of `scan`. Very many groups are taken in several rounds, so that their histograms stay small."""
    device = logits.device
    finest = groups.strata if groups.strata.n_groups else groups.blocks
    block_of_group = np.zeros(finest.n_groups, np.int64)
    if finest.n_groups:
        block_of_group[finest.codes] = groups.blocks.codes
    row_values = logits.new_zeros((4, len(rows)), dtype=torch.promote_types(logits.dtype, torch.float32))
    spectra = torch.zeros((2, groups.blocks.n_groups, CELLS), dtype=torch.int64, device=device)
    bucket_counts = []
    bucket_masses = []
    class_sums = None
    for first in range(0, max(finest.n_groups, 1), _GROUPS_PER_ROUND):
        stop = first + _GROUPS_PER_ROUND
        in_round = np.flatnonzero((finest.codes >= first) & (finest.codes < stop))
        blocks = block_of_group[first:stop]
        round_values, totals, round_class_sums = _queue_round(
            logits,
            rows[in_round],
            targets[in_round],
            groups=GroupIndex(finest.codes[in_round] - first, len(blocks)),
            pools=GroupIndex(groups.pools.codes[in_round], groups.pools.n_groups),
        )
        row_values[:, to_device(in_round, device)] = round_values
        spectra.index_add_(1, to_device(blocks, device), totals)
        class_sums = round_class_sums if class_sums is None else round_class_sums + class_sums
        counts, masses = sum_by_bucket(totals[:, : groups.strata.n_groups])
        bucket_counts.append(counts)
        bucket_masses.append(masses)
    assert class_sums is not None
    return QueuedScan(row_values, spectra, torch.cat(bucket_masses, 1), torch.cat(bucket_counts), class_sums)


def _queue_round(
    logits: Tensor, rows: Array, targets: Array, *, groups: GroupIndex, pools: GroupIndex
) -> tuple[Tensor, Tensor, Tensor]:
    """Return these rows' `QueuedScan.row_values`, each group's spectrum, and each pool's class sums."""
    chunks = Chunks(logits, rows, n_top=MAX_HEAD_OUTCOMES if groups.n_groups else 1)
    target_ids = to_device(targets[:, None], chunks.device)
    class_sums = ClassSums(chunks, pools)
    histogram = SlotHistogram(chunks, groups) if groups.n_groups else None
    chunk_values = []
    picked_surprisals = []  # of each row's target, and then of its likeliest outcomes
    picked_words = []
    for chunk in chunks:
        chunk_values.append((chunk.logits.gather(1, target_ids[chunk.rows]), chunk.top, chunk.others))
        if pools.n_groups:
            class_sums.add(chunk.rows, exp_into(chunk.surprisal, chunk.scratch, -1))
        if histogram is not None:
            picked_ids = torch.cat((target_ids[chunk.rows], chunk.top_ids), 1)
            picked_surprisals.append(chunk.surprisal.gather(1, picked_ids))
            words, scratch = encode_words(chunk.surprisal, chunk.scratch)
            picked_words.append(words.gather(1, picked_ids))
            histogram.add(chunk.rows, words, scratch)
    values = [torch.cat(column)[:, 0].to(chunks.dtype) for column in zip(*chunk_values, strict=True)]
    if histogram is None:
        unused_cells = values[0]
        return torch.stack((*values, unused_cells)), target_ids.new_zeros((2, 0, CELLS)), class_sums.flush()
    surprisals = torch.cat(picked_surprisals)
    cells = find_cells(decode_slots(torch.cat(picked_words)), surprisals)
    totals = histogram.finish(cells[:, 1:].contiguous(), surprisals[:, 1:])
    return torch.stack((*values, cells[:, 0].to(chunks.dtype))), totals, class_sums.flush()


def _move_misplaced_targets(result: ScanResult, counted_cells: Array, groups: RowGroups) -> None:
    """Move each target to the cell of its own log-probability, where float32 rounding counted it in the next one."""
    lower = EDGES[counted_cells]
    upper = EDGES[np.minimum(counted_cells + 1, CELLS - 1)]
    outside = np.flatnonzero((-result.logprob < lower) | (-result.logprob >= upper))
    misplaced = outside[logprob_to_cell(result.logprob[outside]) != counted_cells[outside]]
    if not len(misplaced):
        return
    surprisal = -result.logprob[misplaced]
    ones = np.ones(len(misplaced))
    bucket_sums = result.bucket_sums.swapaxes(1, 2)
    for sign, cells in ((-1, counted_cells[misplaced]), (1, logprob_to_cell(result.logprob[misplaced]))):
        relative_mass = np.exp(np.minimum(EDGES[np.minimum(cells, UNBOUNDED_CELL)] - surprisal, 0))
        terms = np.column_stack((ones, relative_mass))
        np.add.at(result.spectra, (groups.blocks.codes[misplaced], cells), sign * terms)
        if groups.strata.n_groups:
            mass = np.exp(-surprisal)
            terms = np.column_stack((ones, mass, mass * np.minimum(surprisal, 1e300)))
            np.add.at(bucket_sums, (groups.strata.codes[misplaced], cell_to_audit_bucket(cells)), sign * terms)
    # The subtraction can leave a little mass, of either sign, in a cell that is now empty.
    for table in (result.spectra, bucket_sums):
        table[(table < 0) | (table[..., :1] == 0)] = 0


def measure_divergence(
    reference: Logits, logits: Logits, rows: Array, *, blocks: GroupIndex, **_hints: Array
) -> tuple[Array, Array]:
    """Return what `numpy_twin.measure_divergence` does. Logits that lie elsewhere are brought to the device."""
    device = next((side.device for side in (logits, reference) if is_tensor(side) and side.device.type != "cpu"), "cpu")
    reference_tensor, model_tensor = (
        side.to(device) if is_tensor(side) else torch.tensor(side, device=device) for side in (reference, logits)
    )
    divergences, chunk_masses = queue_divergence(reference_tensor, model_tensor, rows, blocks)
    masses = np.zeros(blocks.n_groups * len(AUDIT_EDGES))
    for log_scale, units in chunk_masses:
        masses += np.exp(as_array(log_scale)) * as_array(units) / _REFERENCE_MASS_UNITS
    return as_array(divergences), masses.reshape(blocks.n_groups, len(AUDIT_EDGES))


def queue_divergence(
    reference: Tensor, logits: Tensor, rows: Array, blocks: GroupIndex
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Queue the work of `measure_divergence`. Return the rows' divergences, and each chunk's `_queue_masses`."""
    n_top = MAX_HEAD_OUTCOMES if blocks.n_groups else 1  # It is the same on both sides, so equal rows have equal sums.
    model_chunks = Chunks(logits, rows, n_top)
    reference_chunks = Chunks(reference, rows, n_top, chunk_rows=model_chunks.chunk_rows)
    first_bins = to_device(blocks.codes[:, None] * len(AUDIT_EDGES), model_chunks.device)
    divergences = []
    masses = []
    for model_chunk, reference_chunk in zip(model_chunks, reference_chunks, strict=True):
        log_p = -reference_chunk.surprisal
        divergences.append(_queue_row_divergences(reference_chunk, model_chunk, log_p))
        if blocks.n_groups:
            masses.append(_queue_masses(model_chunk, log_p, first_bins, n_bins=blocks.n_groups * len(AUDIT_EDGES)))
    return torch.cat(divergences, 1), masses


def _queue_row_divergences(reference: Chunk, model: Chunk, log_p: Tensor) -> Tensor:
    """Return the KL, the total variation and the agreement of a chunk's rows, shaped (3, rows)."""
    width = log_p.shape[1]
    log_ratio = reference.surprisal - model.surprisal[:, :width]
    p = exp_into(log_p, reference.scratch)
    q, extra_q = exp_into(model.surprisal, model.scratch, -1).tensor_split([width], 1)
    # Both are q - p - p ln(q / p). That is never negative, and an error in a normaliser is of second order in it.
    near_terms = p * (log_ratio.expm1() - log_ratio)
    far_terms = q - p * (1 + log_ratio.nan_to_num(0.0, 0.0, 0.0))
    terms = torch.where(log_ratio.abs() < 1, near_terms, far_terms)
    terms.masked_fill_((log_ratio == -math.inf) & (log_p > _MIN_FLOAT64_LOG), math.inf)
    kl = terms.sum(1) + extra_q.sum(1) + 0 * reference.top[:, 0]  # The last term is NaN if the row has no softmax.
    total_variation = ((p - q).abs().sum(1) + extra_q.sum(1)) / 2
    agrees = model.logits.argmax(1) == reference.logits.argmax(1)
    return torch.stack((kl, total_variation, agrees.to(kl.dtype)))


def _queue_masses(model: Chunk, log_p: Tensor, first_bins: Tensor, *, n_bins: int) -> tuple[Tensor, Tensor]:
    """Return the reference's mass in each bin, as the log of its largest term and a whole number of units of that.

    A bin is a block and a bucket of the model's probability. `first_bins` has the first bin of each row's block.
    """
    tables = load_tables(log_p.device)
    top_surprisals = model.surprisal.gather(1, model.top_ids)
    words, _ = encode_words(model.surprisal, model.scratch)
    slots = decode_slots(words)
    cells = tables.cell_of_slot[slots]
    cells.scatter_(1, model.top_ids, find_cells(slots.gather(1, model.top_ids), top_surprisals))
    bins = (tables.bucket_of_cell[cells[:, : log_p.shape[1]]] + first_bins[model.rows]).view(-1)
    log_scale = log_p.new_full((n_bins,), -1e30).scatter_reduce_(0, bins, log_p.view(-1), "amax")
    units = ((log_p.view(-1) - log_scale[bins]).exp_() * _REFERENCE_MASS_UNITS).long()
    return log_scale, units.new_zeros(n_bins).scatter_add_(0, bins, units)


def power_sums(logits: Tensor, rows: Array, exponents: Sequence[float]) -> dict[float, Array]:
    """Return each row's sum of q ** k, for each exponent k."""
    if not exponents:
        return {}
    sums = [
        torch.stack([exp_into(chunk.surprisal, chunk.scratch, -k).sum(1) for k in exponents])
        for chunk in Chunks(logits, rows, n_top=1)
    ]
    return dict(zip(exponents, as_array(torch.cat(sums, 1)), strict=True))


def apply_map(logits: Tensor, parameters: MapParameters) -> Tensor:
    """Return the log-probabilities under a map. Gradients flow through it."""
    floor = parameters.floor
    surprisal = -torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
    if floor:
        surprisal = surprisal.clamp(max=-math.log(floor))
    knots, slopes, intercepts, biases = (
        torch.tensor(array, dtype=surprisal.dtype).to(logits.device, non_blocking=logits.device.type == "cuda")
        for array in (parameters.knots, parameters.slopes, parameters.intercepts, parameters.biases)
    )
    piece = torch.bucketize(surprisal.contiguous(), knots[1:], out_int32=True)
    logprob = torch.log_softmax(biases - torch.addcmul(intercepts[piece], slopes[piece], surprisal), -1)
    if not floor:
        return logprob
    return torch.logaddexp(logprob + math.log1p(-floor * logprob.shape[-1]), logprob.new_full((), math.log(floor)))
