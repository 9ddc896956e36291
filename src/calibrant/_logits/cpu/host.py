"""Running the compiled kernels on several threads over logits in main memory, where they lie."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from calibrant._base.arrays import Array, Logits, is_tensor
from calibrant._core.lattice import AUDIT_EDGES, CELLS
from calibrant._logits.cpu import divergence_kernel, map_kernel, narrow_kernel, sketch_kernel, wide_kernel
from calibrant._logits.numpy_twin import power_sums as power_sums
from calibrant._logits.records import MapParameters, RowGroups, ScanResult

_LOGITS_PER_THREAD = 1 << 18
S = TypeVar("S")
T = TypeVar("T")


def _storage(logits: Logits) -> Array:
    """A NumPy view in the types that the kernel decodes."""
    if is_tensor(logits):
        torch = sys.modules["torch"]
        if logits.dtype == torch.bfloat16:
            return np.asarray(logits.detach().view(torch.int16).numpy().view(np.uint16))
        logits = logits.detach().numpy()
    array = np.asarray(logits)
    if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return np.asarray(array.view({"float16": np.int16, "bfloat16": np.uint16}.get(array.dtype.name, array.dtype)))


def _laid_out(logits: Logits, rows: Array) -> tuple[Array, Array, int]:
    """The logits' memory as one flat array, where each of the rows starts in it, and the stride within a row."""
    array = _storage(logits)
    array = array[None] if array.ndim == 1 else array
    steps = np.array(array.strides) // array.itemsize
    reach = (np.array(array.shape) - 1) * steps
    lowest = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)]
    flat = as_strided(lowest, (int(np.abs(reach).sum()) + 1,), (array.itemsize,), writeable=False)
    if (steps[:-2] == steps[1:-1] * array.shape[1:-1]).all():  # the rows are evenly spaced
        offsets = rows * steps[-2]
    else:
        offsets = steps[:-1] @ np.array(np.unravel_index(rows, array.shape[:-1]))
    offsets -= reach[reach < 0].sum()
    return flat, offsets, int(steps[-1])


def _shared_out(rows: int, logits: Logits) -> list[slice]:
    """One share of so many rows for each thread."""
    allowed = sys.modules["torch"].get_num_threads() if is_tensor(logits) else numba.config.NUMBA_NUM_THREADS
    threads = max(1, min(allowed, rows, rows * logits.shape[-1] // _LOGITS_PER_THREAD))
    return [slice(rows * thread // threads, rows * (thread + 1) // threads) for thread in range(threads)]


def _in_threads(work: Callable[[S], T], shares: Sequence[S]) -> list[T]:
    if len(shares) == 1:
        return [work(shares[0])]
    with ThreadPoolExecutor(len(shares) - 1) as pool:
        others = [pool.submit(work, share) for share in shares[1:]]
        return [work(shares[0]), *(other.result() for other in others)]


def _in_order(sorting: RowGroups) -> Array:
    """The rows, with those of each pool, block and part together."""
    keys = [places.line.astype(np.min_scalar_type(places.lines)) for places in sorting if places.lines > 1]
    if sorting.parts.lines > 1:
        keys = keys[1:] if sorting.blocks.lines > 1 else keys  # parts are numbered block by block
    return np.lexsort(keys) if keys else np.arange(len(sorting.blocks.line))


def _tables(sorting: RowGroups, classes: int, spare: int) -> list[Array]:
    shapes = (CELLS, 2), (3, len(AUDIT_EDGES)), (classes,)
    return [
        np.zeros((places.lines and places.lines + spare, *shape)) for places, shape in zip(sorting, shapes, strict=True)
    ]


def scan(logits: Logits, rows: Array, targets: Array, sorting: RowGroups) -> ScanResult:
    return (_scan_narrow if logits.shape[-1] <= narrow_kernel.WIDEST else _scan_wide)(logits, rows, targets, sorting)


def _scan_narrow(logits: Logits, rows: Array, targets: Array, sorting: RowGroups) -> ScanResult:
    """Each thread takes consecutive rows, and has tables of its own."""
    (flat, offsets, stride), logprob = _laid_out(logits, rows), np.empty(len(rows))

    def work(share: slice) -> list[Array]:
        spectra, coarse, classes = tables = _tables(sorting, logits.shape[-1], 0)
        side = flat, offsets[share], stride, np.empty(logits.shape[-1], flat.dtype)
        lines = sorting.blocks.line[share], sorting.parts.line[share], sorting.pools.line[share]
        narrow_kernel.scan(side, targets[share], lines, logprob[share], spectra, coarse, classes)
        return tables

    totals, *others = _in_threads(work, _shared_out(len(rows), logits))
    for tables in others:
        for total, table in zip(totals, tables, strict=True):
            total += table
    return ScanResult(logprob, *totals)


def _scan_wide(logits: Logits, rows: Array, targets: Array, sorting: RowGroups) -> ScanResult:
    """Two threads may meet inside one line of a table, so each but the first has a spare line for its own first."""
    (flat, offsets, stride), order, logprob = _laid_out(logits, rows), _in_order(sorting), np.empty(len(rows))
    shares = [order[share] for share in _shared_out(len(rows), logits)]
    spectra, coarse, classes = tables = _tables(sorting, logits.shape[-1], len(shares) - 1)

    def work(thread: int) -> None:
        share, found = shares[thread], np.empty(len(shares[thread]))
        lines = sorting.blocks.line[share], sorting.parts.line[share], sorting.pools.line[share]
        for own, places in zip(lines, sorting, strict=True):
            if thread and places.lines:
                own[own == own[0]] = places.lines + thread - 1
        side = flat, offsets[share], stride, np.empty(logits.shape[-1], flat.dtype)
        scratch = wide_kernel.scratch_for(logits.shape[-1], flat.dtype, classes=len(classes) > 0)
        wide_kernel.scan(side, targets[share], lines, found, spectra, coarse, classes, scratch)
        logprob[share] = found

    _in_threads(work, range(len(shares)))
    for table, places in zip(tables, sorting, strict=True):
        for spare, share in zip(table[places.lines :], shares[1:], strict=False):
            table[places.line[share[0]]] += spare
    return ScanResult(logprob, *(table[: places.lines] for table, places in zip(tables, sorting, strict=True)))


def diverge(
    reference: Logits, logits: Logits, rows: Array, targets: Array, normalisers: Array, block: Array, blocks: int
) -> tuple[Array, Array]:
    """The rows' KL, total variation and agreement, and the reference's mass by block and by the model's bucket.

    `normalisers` are the model's, which may have more outcomes. A bad row of the reference has the KL NaN.
    """
    sides, found = (_laid_out(reference, rows), _laid_out(logits, rows)), np.empty((3, len(rows)))
    kind = np.float64 if any(flat.itemsize == 8 for flat, _, _ in sides) else np.float32

    def work(share: slice) -> Array:
        p, q = (
            (flat, starts[share], step, np.empty(side.shape[-1], flat.dtype))
            for side, (flat, starts, step) in zip((reference, logits), sides, strict=True)
        )
        own, masses = (
            np.empty((3, share.stop - share.start)),
            np.zeros((blocks, len(AUDIT_EDGES)) if blocks else (1, 0)),
        )
        scratch = divergence_kernel.scratch_for(reference.shape[-1], kind)
        divergence_kernel.scan(p, q, targets[share], normalisers[share], block[share], own, masses, scratch)
        found[:, share] = own
        return masses

    return found, np.sum(_in_threads(work, _shared_out(len(rows), logits)), axis=0)


def sketch(logits: Logits, normalisers: Array, starts: Array, size: int) -> tuple[Array, Array]:
    """Each row's sampled ids, with -1 after the last, and its rates. `starts` are uniform on [0, 1)."""
    flat, offsets, stride = _laid_out(logits, np.arange(len(logits)))
    ids, rates = np.full((len(logits), size + 1), -1, np.int32), np.empty((len(logits), 2))

    def work(part: slice) -> None:
        side = flat, offsets[part], stride, np.empty(logits.shape[-1], flat.dtype)
        scratch = np.empty((2, logits.shape[-1]), np.float32)
        sketch_kernel.sample(side, normalisers[part], starts[part], ids[part], rates[part], scratch)

    _in_threads(work, _shared_out(len(logits), logits))
    return ids, rates


def mapped(logits: Logits, shape: MapParameters, kind: type[np.floating]) -> Array:
    """The log-probabilities under a map, computed in `kind`."""
    out = np.empty(tuple(logits.shape), kind)
    lines = out.reshape(-1, logits.shape[-1])
    flat, offsets, stride = _laid_out(logits, np.arange(len(lines)))
    pieces = map_kernel.pieces_of(shape.knots, shape.slopes).astype(kind)
    biases = shape.biases.astype(kind) if shape.biases.ndim else np.empty(0, kind)

    def work(share: slice) -> None:
        side = flat, offsets[share], stride, np.empty(logits.shape[-1], flat.dtype)
        map_kernel.apply(side, pieces, biases, shape.floor, lines[share])

    _in_threads(work, _shared_out(len(lines), logits))
    return out
