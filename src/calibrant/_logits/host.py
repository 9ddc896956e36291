"""Running the compiled kernels on several threads over logits in main memory, where they lie."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from calibrant._base.arrays import Array, Logits, is_tensor
from calibrant._core.lattice import AUDIT_EDGES, CELLS
from calibrant._logits import divergence_kernel, kernel, sketch_kernel

_LOGITS_PER_THREAD = 1 << 18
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


def _in_threads(work: Callable[[Array], T], shares: list[Array]) -> list[T]:
    with ThreadPoolExecutor(max(len(shares) - 1, 1)) as pool:
        others = [pool.submit(work, share) for share in shares[1:]]
        return [work(shares[0]), *(other.result() for other in others)]


def scan(logits: Logits, rows: Array, targets: Array, block: Array, blocks: int) -> tuple[Array, Array, Array]:
    """Log-probabilities of the chosen rows, and count and relative mass by block and cell."""
    flat, offsets, stride = _laid_out(logits, rows)
    shares = _shared_out(np.argsort(block.astype(np.uint8), kind="stable"), logits)
    logprob, tables = np.empty(len(rows)), np.zeros((2, blocks, CELLS))

    def work(share: Array) -> Array:
        # Threads may meet inside a block, so each keeps its first block apart.
        first = block[share[0]]
        apart = np.zeros((2, min(blocks, 1), CELLS))
        scratch = kernel.scratch_for(logits.shape[-1], flat.dtype)
        for part, out, base in (
            (share[block[share] == first], apart, first),
            (share[block[share] != first], tables, 0),
        ):
            found = np.empty(len(part))
            count, mass = out
            kernel.scan(flat, offsets[part], stride, targets[part], block[part] - base, found, count, mass, scratch)
            logprob[part] = found
        return apart

    firsts = _in_threads(work, shares)
    if blocks:
        for share, apart in zip(shares, firsts, strict=True):
            tables[:, block[share[0]]] += apart[:, 0]
    return logprob, tables[0], tables[1]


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
