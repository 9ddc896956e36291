"""Running the compiled kernels on several threads, over logits in main memory and without copying them."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from calibrant._base.arrays import Array, Logits, is_tensor
from calibrant._core.columns import RANK_STATISTICS
from calibrant._core.lattice import AUDIT_EDGES, CELLS
from calibrant._logits.cpu import (
    divergence_kernel,
    map_kernel,
    narrow_kernel,
    rank_kernel,
    sketch_kernel,
    weighted_kernel,
    wide_kernel,
)
from calibrant._logits.numpy_twin import power_sums as power_sums
from calibrant._logits.records import GroupIndex, MapParameters, RowGroups, ScanResult

# How a kernel finds rows of logits: their memory as one flat array, where each row starts in it, the stride within a
# row, and a buffer that is one row long. With that, one compiled function serves every shape and memory order.
RowLayout: TypeAlias = tuple[Array, Array, int, Array]
S = TypeVar("S")
T = TypeVar("T")
_LOGITS_PER_THREAD = 1 << 18


def _view_storage(logits: Logits) -> Array:
    """Return a NumPy view of the logits, in a type that `simd.decode` reads."""
    if is_tensor(logits):
        torch = sys.modules["torch"]
        if logits.dtype == torch.bfloat16:
            return np.asarray(logits.detach().view(torch.int16).numpy().view(np.uint16))
        logits = logits.detach().numpy()
    array = np.asarray(logits)
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return np.asarray(array.view({"float16": np.int16, "bfloat16": np.uint16}.get(array.dtype.name, array.dtype)))


def _lay_out(logits: Logits, rows: Array) -> RowLayout:
    """Return the `RowLayout` by which a kernel finds these rows in memory. Strides may be negative."""
    array = _view_storage(logits)
    array = array[None] if array.ndim == 1 else array
    strides = np.array(array.strides) // array.itemsize
    extents = (np.array(array.shape) - 1) * strides
    ascending = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    flat = as_strided(ascending, (int(np.abs(extents).sum()) + 1,), (array.itemsize,), writeable=False)
    evenly_spaced = (strides[:-2] == strides[1:-1] * array.shape[1:-1]).all()
    if evenly_spaced:
        row_starts = rows * strides[-2]
    else:
        row_starts = strides[:-1] @ np.array(np.unravel_index(rows, array.shape[:-1]))
    if (extents < 0).any():
        row_starts -= extents[extents < 0].sum()
    return flat, row_starts, int(strides[-1]), np.empty(array.shape[-1], flat.dtype)


def _select_rows(layout: RowLayout, share: slice | Array) -> RowLayout:
    """Return the layout of one thread's share of the rows, with a buffer of its own."""
    flat, row_starts, stride, buffer = layout
    return flat, row_starts[share], stride, np.empty_like(buffer)


def _split_among_threads(n_rows: int, logits: Logits) -> list[slice]:
    """Return a share of the rows for each thread. Small inputs get fewer threads than are allowed."""
    allowed = sys.modules["torch"].get_num_threads() if is_tensor(logits) else numba.config.NUMBA_NUM_THREADS
    threads = max(1, min(allowed, n_rows, n_rows * logits.shape[-1] // _LOGITS_PER_THREAD))
    return [slice(n_rows * thread // threads, n_rows * (thread + 1) // threads) for thread in range(threads)]


def _map_in_threads(work: Callable[[S], T], shares: Sequence[S]) -> list[T]:
    """Return `work` of each share. The calling thread takes the first."""
    if len(shares) == 1:
        return [work(shares[0])]
    with ThreadPoolExecutor(len(shares) - 1) as pool:
        futures = [pool.submit(work, share) for share in shares[1:]]
        return [work(shares[0]), *(future.result() for future in futures)]


def _order_by_group(groups: RowGroups) -> Array:
    """Return an order of the rows in which those of each pool, block and stratum are adjacent."""
    # Strata are numbered block by block, so sorting by stratum also sorts by block.
    finest = groups.strata if groups.strata.n_groups > 1 else groups.blocks
    keys = [
        index.codes.astype(np.min_scalar_type(index.n_groups)) for index in (finest, groups.pools) if index.n_groups > 1
    ]
    return np.lexsort(keys) if keys else np.arange(len(groups.blocks.codes))


def _allocate_tables(groups: RowGroups, width: int, spare_groups: int = 0) -> list[Array]:
    """Return zeros for the three tables of a `ScanResult`. A table without groups gets no spare ones either."""
    shapes = (CELLS, 2), (3, len(AUDIT_EDGES)), (width,)
    return [
        np.zeros((index.n_groups + spare_groups if index.n_groups else 0, *shape))
        for index, shape in zip(groups.indices, shapes, strict=True)
    ]


def scan(logits: Logits, rows: Array, targets: Array, groups: RowGroups, *, ranks: bool = False) -> ScanResult:
    """Return what `numpy_twin.scan` does, from the kernel that suits the width of the rows."""
    statistics = np.empty((len(rows) if ranks else 0, len(RANK_STATISTICS)))
    is_wide = logits.shape[-1] > narrow_kernel.MAX_WIDTH and groups.weights is None
    result = (_scan_wide if is_wide else _scan_in_order)(logits, rows, targets, groups, statistics)
    return result._replace(ranks=statistics) if ranks else result


def _scan_in_order(logits: Logits, rows: Array, targets: Array, groups: RowGroups, ranks: Array) -> ScanResult:
    """Scan narrow or weighted rows, with each thread taking consecutive ones, into tables of its own."""
    layout = _lay_out(logits, rows)
    logprob = np.empty(len(rows))

    def work(share: slice) -> list[Array]:
        tables = spectra, bucket_sums, class_sums = _allocate_tables(groups, logits.shape[-1])
        codes = groups.blocks.codes[share], groups.strata.codes[share], groups.pools.codes[share]
        arguments = _select_rows(layout, share), targets[share], codes, logprob[share], spectra, bucket_sums, class_sums
        if groups.weights is None:
            with_probabilities = len(bucket_sums) > 0 or len(class_sums) > 0
            tile = narrow_kernel.allocate_tile(
                logits.shape[-1], layout[0].dtype, len(spectra), with_probabilities=with_probabilities
            )
            narrow_kernel.scan(*arguments, tile)
        else:
            weighted_kernel.scan(*arguments, groups.weights[share])
        if len(ranks):
            rank_kernel.measure(_select_rows(layout, share), targets[share], ranks[share])
        return tables

    totals, *others = _map_in_threads(work, _split_among_threads(len(rows), logits))
    for tables in others:
        for total, table in zip(totals, tables, strict=True):
            total += table
    return ScanResult(logprob, *totals)


def _scan_wide(logits: Logits, rows: Array, targets: Array, groups: RowGroups, ranks: Array) -> ScanResult:
    """Scan the rows in the order of their groups, with all threads adding to the same tables.

    A thread's first group may be the previous thread's last. So each thread but the first counts its first group
    into a spare one, which is added in afterwards.
    """
    width = logits.shape[-1]
    layout = _lay_out(logits, rows)
    order = _order_by_group(groups)
    shares = [order[share] for share in _split_among_threads(len(rows), logits)]
    logprob = np.empty(len(rows))
    tables = _allocate_tables(groups, width, spare_groups=len(shares) - 1)
    spectra, bucket_sums, class_sums = tables

    def work(thread: int) -> None:
        share = shares[thread]
        codes = groups.blocks.codes[share], groups.strata.codes[share], groups.pools.codes[share]
        for share_codes, index in zip(codes, groups.indices, strict=True):
            if thread and index.n_groups:
                share_codes[share_codes == share_codes[0]] = index.n_groups + thread - 1
        share_logprob = np.empty(len(share))
        scratch = wide_kernel.allocate_scratch(
            width, layout[0].dtype, by_class=len(class_sums) > 0, with_ranks=len(ranks) > 0
        )
        share_ranks = np.empty_like(ranks[: len(share)])
        outputs = share_logprob, spectra, bucket_sums, class_sums, share_ranks
        wide_kernel.scan(_select_rows(layout, share), targets[share], codes, *outputs, scratch)
        logprob[share] = share_logprob
        if len(ranks):
            ranks[share] = share_ranks

    _map_in_threads(work, range(len(shares)))
    for table, index in zip(tables, groups.indices, strict=True):
        for spare, share in zip(table[index.n_groups :], shares[1:], strict=False):
            table[index.codes[share[0]]] += spare
    return ScanResult(logprob, *(table[: index.n_groups] for table, index in zip(tables, groups.indices, strict=True)))


def measure_divergence(
    reference: Logits, logits: Logits, rows: Array, *, blocks: GroupIndex, targets: Array, normalisers: Array
) -> tuple[Array, Array]:
    """Return what `numpy_twin.measure_divergence` does. The targets and the model's normalisers each save a pass."""
    reference_layout = _lay_out(reference, rows)
    model_layout = _lay_out(logits, rows)
    has_float64 = any(flat.itemsize == 8 for flat, *_ in (reference_layout, model_layout))
    dtype = np.float64 if has_float64 else np.float32
    results = np.empty((3, len(rows)))

    def work(share: slice) -> Array:
        share_results = np.empty((3, share.stop - share.start))
        masses = np.zeros((blocks.n_groups, len(AUDIT_EDGES)) if blocks.n_groups else (1, 0))
        divergence_kernel.scan(
            _select_rows(reference_layout, share),
            _select_rows(model_layout, share),
            targets[share],
            normalisers[share],
            blocks.codes[share],
            share_results,
            masses,
            divergence_kernel.allocate_scratch(reference.shape[-1], dtype),
        )
        results[:, share] = share_results
        return masses

    thread_masses = _map_in_threads(work, _split_among_threads(len(rows), logits))
    return results, np.sum(thread_masses, axis=0)


def sample_sketch(logits: Logits, normalisers: Array, uniforms: Array, size: int) -> tuple[Array, Array]:
    """Return each row's sampled ids, padded with -1 to `size + 1`, and its two sampling rates.

    `uniforms` has a draw from [0, 1) for each row, which is all the randomness that a sketch takes.
    """
    layout = _lay_out(logits, np.arange(len(logits)))
    ids = np.full((len(logits), size + 1), -1, np.int32)
    rates = np.empty((len(logits), 2))

    def work(share: slice) -> None:
        scratch = np.empty((2, logits.shape[-1]), np.float32)
        sketch_kernel.sample(
            _select_rows(layout, share), normalisers[share], uniforms[share], ids[share], rates[share], scratch
        )

    _map_in_threads(work, _split_among_threads(len(logits), logits))
    return ids, rates


def apply_map(logits: Logits, parameters: MapParameters, dtype: type[np.floating]) -> Array:
    """Return the log-probabilities under a map, computed in `dtype`."""
    out = np.empty(tuple(logits.shape), dtype)
    out_rows = out.reshape(-1, logits.shape[-1])
    layout = _lay_out(logits, np.arange(len(out_rows)))
    pieces = map_kernel.tabulate_pieces(parameters.knots, parameters.slopes).astype(dtype)
    biases = parameters.biases.astype(dtype) if parameters.biases.ndim else np.empty(0, dtype)

    def work(share: slice) -> None:
        map_kernel.apply(_select_rows(layout, share), pieces, biases, parameters.floor, out_rows[share])

    _map_in_threads(work, _split_among_threads(len(out_rows), logits))
    return out
