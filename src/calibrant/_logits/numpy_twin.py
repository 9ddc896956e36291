"""The plain implementation, in float64 and a chunk of rows at a time, in NumPy or torch.

The compiled kernels and the device's operations are tested against it.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from calibrant._base.arrays import Array, Logits, array_namespace, as_array, is_tensor
from calibrant._core.lattice import AUDIT_EDGES, CELLS, EDGES, UNBOUNDED_CELL
from calibrant._logits.records import GroupIndex, RowGroups, ScanResult

_CHUNK_LOGITS = 1 << 19
_DEVICE_CHUNK_LOGITS = 1 << 24


def _choose_namespace(logits: Logits) -> tuple[ModuleType, dict[str, object]]:
    """Return NumPy or torch, and the keywords that put a new array where the work is done."""
    if not is_tensor(logits):
        return np, {}
    return array_namespace(logits), {"device": logits.device}


def iterate_surprisals(logits: Logits, rows: Array) -> Iterator[tuple[slice, Any]]:
    """Yield slices of `rows`, each with every outcome's surprisal in float64. A row with no softmax is all NaN."""
    xp, placement = _choose_namespace(logits)
    logits = logits.detach() if is_tensor(logits) else logits
    logits = logits[None] if logits.ndim == 1 else logits
    on_device = str(placement.get("device", "cpu")) != "cpu"
    step = max(1, (_DEVICE_CHUNK_LOGITS if on_device else _CHUNK_LOGITS) // logits.shape[-1])
    for start in range(0, len(rows), step):
        chunk = logits[np.unravel_index(rows[start : start + step], tuple(logits.shape[:-1]))]
        chunk = xp.asarray(xp.asarray(chunk, **placement), dtype=xp.float64)
        with np.errstate(all="ignore"):
            below_top = xp.amax(chunk, axis=1, keepdims=True) - chunk
            terms = xp.exp(-below_top)
            # Leaving the top term to log1p keeps a tiny surprisal exact.
            terms[xp.arange(len(chunk), **placement), xp.argmax(chunk, axis=1)] -= 1
            surprisal = below_top + xp.log1p(terms.sum(axis=1, keepdims=True))
        yield slice(start, start + step), surprisal


def _find_bins(xp: ModuleType, edges: Any, surprisal: Any) -> Any:
    """Return the index of the last edge that is at or below each surprisal."""
    return xp.searchsorted(edges, xp.ravel(surprisal), side="right").reshape(surprisal.shape) - 1


def scan(logits: Logits, rows: Array, targets: Array, groups: RowGroups, *, ranks: bool = False) -> ScanResult:
    """Return the log-probability of each row's target, and the sums over all outcomes for each group of rows."""
    xp, placement = _choose_namespace(logits)
    cell_edges = xp.asarray(EDGES, **placement)
    bucket_edges = xp.asarray(AUDIT_EDGES, **placement)
    target_ids = xp.asarray(targets, **placement)
    block, stratum, pool = (xp.asarray(index.codes, **placement)[:, None] for index in groups.indices)
    weights = xp.asarray(np.ones(len(rows)) if groups.weights is None else groups.weights, **placement)[:, None]
    statistics = xp.zeros((len(rows), 4), dtype=xp.float64, **placement)
    logprob = xp.zeros(len(rows), dtype=xp.float64, **placement)
    spectra = xp.zeros((groups.blocks.n_groups, CELLS, 2), dtype=xp.float64, **placement)
    bucket_sums = xp.zeros((groups.strata.n_groups, 3, len(AUDIT_EDGES)), dtype=xp.float64, **placement)
    class_sums = xp.zeros((groups.pools.n_groups, logits.shape[-1]), dtype=xp.float64, **placement)

    def add(table: Any, group: Any, column: Any, terms: Any) -> None:
        """Add each term of the current chunk, times its row's weight, to `table[group, column]`, in place."""
        terms = terms * weights[chunk]
        bins = xp.ravel(group * table.shape[1] + column)
        table += xp.bincount(bins, xp.ravel(terms), minlength=len(table) * table.shape[1]).reshape(table.shape)

    for chunk, surprisal in iterate_surprisals(logits, rows):
        logprob[chunk] = 0.0 - surprisal[xp.arange(len(surprisal), **placement), target_ids[chunk]]
        if ranks:
            own, q = 0.0 - logprob[chunk, None], xp.exp(-surprisal)
            statistics[chunk, 0] = (surprisal < own).sum(axis=1)
            statistics[chunk, 1] = (surprisal == own).sum(axis=1)
            statistics[chunk, 2] = xp.amax(q, axis=1)
            q[xp.arange(len(q), **placement), target_ids[chunk]] -= 1
            statistics[chunk, 3] = (q * q).sum(axis=1)
        if len(spectra):
            cell = _find_bins(xp, cell_edges, surprisal)
            add(spectra[..., 0], block[chunk], cell, xp.ones_like(surprisal))
            add(spectra[..., 1], block[chunk], cell, xp.exp(cell_edges[xp.clip(cell, 0, UNBOUNDED_CELL)] - surprisal))
        if len(bucket_sums):
            bucket = _find_bins(xp, bucket_edges, surprisal)
            q = xp.exp(-surprisal)
            for layer, terms in enumerate((xp.ones_like(q), q, q * xp.clip(surprisal, 0, 1e300))):
                add(bucket_sums[:, layer], stratum[chunk], bucket, terms)
        if len(class_sums):
            add(class_sums, pool[chunk], xp.arange(class_sums.shape[1], **placement), xp.exp(-surprisal))
    result = ScanResult(*map(as_array, (logprob, spectra, bucket_sums, class_sums)))
    return result._replace(ranks=as_array(statistics)) if ranks else result


def measure_divergence(
    reference: Logits, logits: Logits, rows: Array, *, blocks: GroupIndex, **_hints: Array
) -> tuple[Array, Array]:
    """Return each row's divergences from the reference, and the reference's mass by block and by the model's bucket.

    The first is shaped (3, rows): KL, total variation, and 1 where the top outcomes agree. The KL is NaN where the
    reference has no softmax. The model may have more outcomes than the reference. Only the compiled kernel needs hints.
    """
    xp, placement = _choose_namespace(logits)
    edges = xp.asarray(AUDIT_EDGES, **placement)
    block = xp.asarray(blocks.codes, **placement)
    results = xp.zeros((3, len(rows)), dtype=xp.float64, **placement)
    masses = xp.zeros(blocks.n_groups * len(edges), dtype=xp.float64, **placement)
    for chunk, surprisal_q in iterate_surprisals(logits, rows):
        pieces = (
            piece if is_tensor(logits) else as_array(piece) for _, piece in iterate_surprisals(reference, rows[chunk])
        )
        surprisal_p = xp.full_like(surprisal_q, np.inf)
        surprisal_p[:, : reference.shape[-1]] = xp.concat([xp.asarray(piece, **placement) for piece in pieces])
        p, q = xp.exp(-surprisal_p), xp.exp(-surprisal_q)
        with np.errstate(invalid="ignore"):
            terms = xp.where(p > 0, p * (surprisal_q - surprisal_p), 0.0) - (p - q)
        results[0, chunk] = xp.clip(terms, 0, None).sum(axis=1)
        results[1, chunk] = xp.abs(p - q).sum(axis=1) / 2
        results[2, chunk] = xp.argmin(surprisal_p, axis=1) == xp.argmin(surprisal_q, axis=1)
        if blocks.n_groups:
            bins = _find_bins(xp, edges, surprisal_q) + len(edges) * block[chunk, None]
            masses += xp.bincount(xp.ravel(bins), xp.ravel(p), minlength=len(masses))
    return as_array(results), as_array(masses).reshape(blocks.n_groups, len(edges))


def power_sums(logits: Logits, rows: Array, exponents: Sequence[float]) -> dict[float, Array]:
    """Return each row's sum of q ** k for each exponent k, which the non-local losses need."""
    if not exponents:
        return {}
    xp = array_namespace(logits)
    sums = np.empty((len(exponents), len(rows)))
    for chunk, surprisal in iterate_surprisals(logits, rows):
        for out, k in zip(sums, exponents, strict=True):
            out[chunk] = as_array(xp.exp(-k * surprisal).sum(axis=1))
    return dict(zip(exponents, sums, strict=True))
