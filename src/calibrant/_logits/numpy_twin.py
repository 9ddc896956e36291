"""The kernels' plain twin, a chunk of rows at a time in NumPy or torch.

It is the reference that the kernels and the device path are tested against.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from calibrant._base.arrays import Array, Logits, as_array, is_tensor, namespace
from calibrant._core.lattice import AUDIT_EDGES, BEYOND, CELLS, EDGES
from calibrant._logits.records import RowGroups, ScanResult

_CHUNK_LOGITS = 1 << 19
_DEVICE_CHUNK_LOGITS = 1 << 24


def _namespace(logits: Logits) -> tuple[ModuleType, dict[str, object]]:
    if not is_tensor(logits):
        return np, {}
    # Apple's GPUs have no float64, so their chunks come to the host.
    return namespace(logits), {"device": "cpu" if logits.device.type == "mps" else logits.device}


def surprisals(logits: Logits, rows: Array) -> Iterator[tuple[slice, Any]]:
    """Every outcome's float64 surprisal for the chosen rows, in chunks. A bad row is all NaN."""
    xp, place = _namespace(logits)
    logits = logits.detach() if is_tensor(logits) else logits
    logits = logits[None] if logits.ndim == 1 else logits
    on_device = str(place.get("device", "cpu")) != "cpu"
    step = max(1, (_DEVICE_CHUNK_LOGITS if on_device else _CHUNK_LOGITS) // logits.shape[-1])
    for start in range(0, len(rows), step):
        chunk = logits[np.unravel_index(rows[start : start + step], tuple(logits.shape[:-1]))]
        chunk = xp.asarray(xp.asarray(chunk, **place), dtype=xp.float64)
        with np.errstate(all="ignore"):
            gaps = xp.amax(chunk, axis=1, keepdims=True) - chunk
            terms = xp.exp(-gaps)
            terms[xp.arange(len(chunk), **place), xp.argmax(chunk, axis=1)] -= 1
            found = gaps + xp.log1p(terms.sum(axis=1, keepdims=True))
        yield slice(start, start + step), found


def scan(logits: Logits, rows: Array, targets: Array, sorting: RowGroups) -> ScanResult:
    xp, place = _namespace(logits)
    edges, bucket_edges, chosen = (xp.asarray(values, **place) for values in (EDGES, AUDIT_EDGES, targets))
    block, part, pool = (xp.asarray(places.line, **place)[:, None] for places in sorting)
    shapes = (
        (len(rows),),
        (sorting.blocks.lines, CELLS, 2),
        (sorting.parts.lines, 3, len(AUDIT_EDGES)),
        (sorting.pools.lines, logits.shape[-1]),
    )
    logprob, spectra, coarse, classes = (xp.zeros(shape, dtype=xp.float64, **place) for shape in shapes)

    def add(table: Any, line: Any, column: Any, terms: Any) -> None:
        slots = xp.ravel(line * table.shape[1] + column)
        table += xp.bincount(slots, xp.ravel(terms), minlength=len(table) * table.shape[1]).reshape(table.shape)

    for own, surprisal in surprisals(logits, rows):
        logprob[own] = 0.0 - surprisal[xp.arange(len(surprisal), **place), chosen[own]]
        if len(spectra):
            cell = xp.searchsorted(edges, xp.ravel(surprisal), side="right").reshape(surprisal.shape) - 1
            add(spectra[..., 0], block[own], cell, xp.ones_like(surprisal))
            add(spectra[..., 1], block[own], cell, xp.exp(edges[xp.clip(cell, 0, BEYOND)] - surprisal))
        if len(coarse):
            bucket = xp.searchsorted(bucket_edges, xp.ravel(surprisal), side="right").reshape(surprisal.shape) - 1
            q = xp.exp(-surprisal)
            for layer, terms in enumerate((xp.ones_like(q), q, q * xp.clip(surprisal, 0, 1e300))):
                add(coarse[:, layer], part[own], bucket, terms)
        if len(classes):
            add(classes, pool[own], xp.arange(classes.shape[1], **place), xp.exp(-surprisal))
    return ScanResult(*map(as_array, (logprob, spectra, coarse, classes)))


def diverge(
    reference: Logits, logits: Logits, rows: Array, _targets: Array, _normalisers: Array, block: Array, blocks: int
) -> tuple[Array, Array]:
    """The rows' KL, total variation and agreement, and the reference's mass by block and by the model's bucket."""
    xp, place = _namespace(logits)
    edges, owner = (xp.asarray(values, **place) for values in (AUDIT_EDGES, block))
    found = xp.zeros((3, len(rows)), dtype=xp.float64, **place)
    masses = xp.zeros(blocks * len(edges), dtype=xp.float64, **place)
    for part, own in surprisals(logits, rows):
        chunks = (chunk if is_tensor(logits) else as_array(chunk) for _, chunk in surprisals(reference, rows[part]))
        true = xp.full_like(own, np.inf)
        true[:, : reference.shape[-1]] = xp.concat([xp.asarray(chunk, **place) for chunk in chunks])
        p, q = xp.exp(-true), xp.exp(-own)
        with np.errstate(invalid="ignore"):
            terms = xp.where(p > 0, p * (own - true), 0.0) - (p - q)
        found[0, part], found[1, part] = xp.clip(terms, 0, None).sum(axis=1), xp.abs(p - q).sum(axis=1) / 2
        found[2, part] = xp.argmin(true, axis=1) == xp.argmin(own, axis=1)
        if blocks:
            bucket = xp.searchsorted(edges, xp.ravel(own), side="right").reshape(own.shape) - 1
            masses += xp.bincount(xp.ravel(bucket + len(edges) * owner[part, None]), xp.ravel(p), minlength=len(masses))
    return as_array(found), as_array(masses).reshape(blocks, len(edges))


def power_sums(logits: Logits, rows: Array, exponents: Sequence[float]) -> dict[float, Array]:
    """For the non-local losses: each row's sum of q ** k, for each k."""
    if not exponents:
        return {}
    xp = namespace(logits)
    sums = np.empty((len(exponents), len(rows)))
    for part, surprisal in surprisals(logits, rows):
        for out, k in zip(sums, exponents, strict=True):
            out[part] = as_array(xp.exp(-k * surprisal).sum(axis=1))
    return dict(zip(exponents, sums, strict=True))
