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
from calibrant._logits import divergence_kernel, kernel, sketch_kernel
from calibrant._logits.counting import Counted, Sorting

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
    offsets = steps[:-1] @ np.array(np.unravel_index(rows, array.shape[:-1])) - reach[reach < 0].sum()
    return flat, offsets, int(steps[-1])


def _shared_out(order: Array, logits: Logits) -> list[Array]:
    """One share of these rows for each thread."""
    allowed = sys.modules["torch"].get_num_threads() if is_tensor(logits) else numba.config.NUMBA_NUM_THREADS
    return np.array_split(order, max(1, min(allowed, len(order), len(order) * logits.shape[-1] // _LOGITS_PER_THREAD)))


def _in_threads(work: Callable[[S], T], shares: Sequence[S]) -> list[T]:
    with ThreadPoolExecutor(max(len(shares) - 1, 1)) as pool:
        others = [pool.submit(work, share) for share in shares[1:]]
        return [work(shares[0]), *(other.result() for other in others)]


def _in_order(sorting: Sorting) -> Array:
    """The rows, with those of each pool, block and part together."""
    keys = [places.line.astype(np.min_scalar_type(places.lines)) for places in sorting if places.lines > 1]
    if sorting.parts.lines > 1:
        keys = keys[1:] if sorting.blocks.lines > 1 else keys  # parts are numbered block by block
    return np.lexsort(keys) if keys else np.arange(len(sorting.blocks.line))


def scan(logits: Logits, rows: Array, targets: Array, sorting: Sorting) -> Counted:
    flat, offsets, stride = _laid_out(logits, rows)
    shares, logprob = _shared_out(_in_order(sorting), logits), np.empty(len(rows))
    # Two threads may meet inside one line of a table, so each but the first has a spare line for its own first.
    shapes = (2, CELLS), (3, len(AUDIT_EDGES)), (logits.shape[-1],)
    tables = [
        np.zeros((places.lines and places.lines + len(shares) - 1, *shape))
        for places, shape in zip(sorting, shapes, strict=True)
    ]

    def work(thread: int) -> None:
        share = shares[thread]
        lines, found = np.stack([places.line[share] for places in sorting]), np.empty(len(share))
        for own, places in zip(lines, sorting, strict=True) if thread else ():
            own[own == own[0]] = places.lines + thread - 1
        side = flat, offsets[share], stride, np.empty(logits.shape[-1], flat.dtype)
        scratch = kernel.scratch_for(logits.shape[-1], flat.dtype, classes=sorting.pools.lines > 0)
        kernel.scan(side, targets[share], lines, found, tables[0], tables[1], tables[2], scratch)
        logprob[share] = found

    _in_threads(work, range(len(shares)))
    for table, places in zip(tables, sorting, strict=True):
        for spare, share in zip(table[places.lines :], shares[1:], strict=False):
            table[places.line[share[0]]] += spare
    return Counted(logprob, *(table[: places.lines] for table, places in zip(tables, sorting, strict=True)))


def diverge(
    reference: Logits, logits: Logits, rows: Array, targets: Array, normalisers: Array, block: Array, blocks: int
) -> tuple[Array, Array]:
    """The rows' KL, total variation and agreement, and the reference's mass by block and by the model's bucket.

    `normalisers` are the model's, which may have more outcomes. A bad row of the reference has the KL NaN.
    """
    sides, found = (_laid_out(reference, rows), _laid_out(logits, rows)), np.empty((3, len(rows)))
    kind = np.float64 if any(flat.itemsize == 8 for flat, _, _ in sides) else np.float32

    def work(share: Array) -> Array:
        p, q = (
            (flat, starts[share], step, np.empty(side.shape[-1], flat.dtype))
            for side, (flat, starts, step) in zip((reference, logits), sides, strict=True)
        )
        own, masses = np.empty((3, len(share))), np.zeros((blocks, len(AUDIT_EDGES)) if blocks else (1, 0))
        scratch = divergence_kernel.scratch_for(reference.shape[-1], kind)
        divergence_kernel.scan(p, q, targets[share], normalisers[share], block[share], own, masses, scratch)
        found[:, share] = own
        return masses

    return found, np.sum(_in_threads(work, _shared_out(np.arange(len(rows)), logits)), axis=0)


def sketch(logits: Logits, normalisers: Array, starts: Array, size: int) -> tuple[Array, Array]:
    """Each row's sampled ids, with -1 after the last, and its rates. `starts` are uniform on [0, 1)."""
    flat, offsets, stride = _laid_out(logits, np.arange(len(logits)))
    ids, rates = np.full((len(logits), size + 1), -1, np.int32), np.empty((len(logits), 2))

    def work(share: Array) -> None:
        part = slice(share[0], share[-1] + 1)
        side = flat, offsets[part], stride, np.empty(logits.shape[-1], flat.dtype)
        scratch = np.empty((2, logits.shape[-1]), np.float32)
        sketch_kernel.sample(side, normalisers[part], starts[part], ids[part], rates[part], scratch)

    _in_threads(work, _shared_out(np.arange(len(logits)), logits))
    return ids, rates
