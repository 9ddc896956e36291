"""Keeping a reference's distribution, and judging a model by a sketch of one (docs/methods.md#a-sketch)."""

import numpy as np

from calibrant._base.arrays import Array, Logits, as_array, is_tensor
from calibrant._core.columns import Columns
from calibrant._core.lattice import AUDIT_EDGES
from calibrant._core.reference import FLATTER, LEAST_LOG, PositionDivergences, ReferenceDistribution
from calibrant._logits.rows import entries, in_floats, normalisers


def _logs(logits: Logits, ids: Array, found: Array) -> Array:
    return np.asarray((entries(logits, np.arange(len(ids)), ids) - found[:, :1]) - found[:, 1:])


def _rounded(logs: Array) -> Array:
    """A model's log-probabilities are rounded as the reference's were, so that equal ones stay equal."""
    with np.errstate(over="ignore"):
        return logs.astype(np.float32)


def kept_of(logits: Logits, columns: Columns, context: Array, size: int | None, keys: Array) -> ReferenceDistribution:
    """All of these rows of logits, or a sketch of `size` entries that each row's 64-bit key seeds."""
    rows, top = np.arange(len(logits)), as_array(logits.argmax(-1)).astype(np.int32)
    width = np.full(len(rows), logits.shape[-1], np.int32)
    if size is None or size >= logits.shape[-1]:
        return ReferenceDistribution(context, width, top, in_floats(logits).copy())
    from calibrant._logits.cpu.host import sketch

    found, starts = normalisers(logits, rows, columns), (keys >> np.uint64(11)) / 2.0**53
    ids, rates = sketch(logits.cpu() if is_tensor(logits) else logits, found, starts, size)
    values = np.where(ids >= 0, _rounded(_logs(logits, np.maximum(ids, 0), found)), -np.inf)
    return ReferenceDistribution(context, width, top, values, ids, rates)


def chances(logprob: Array, rates: Array) -> Array:
    parts = (np.where(logs > LEAST_LOG, np.exp(logs), 0.0) for logs in (logprob, FLATTER * logprob))
    return np.asarray(np.minimum(rates[:, :1] * next(parts) + rates[:, 1:] * next(parts), 1.0))


def by_sketch(
    kept: ReferenceDistribution, logits: Logits, found: Array, block: Array, blocks: int
) -> tuple[PositionDivergences, Array, Array]:
    """A model's gaps, the reference's mass by block and bucket, and its mass beyond the model's outcomes.

    `found` is the model's normalisers.
    """
    assert kept.ids is not None and kept.rates is not None
    true = kept.values.astype(np.float64)
    chance = np.where(kept.ids >= 0, np.maximum(chances(true, kept.rates), 1e-300), 1.0)
    weight, beyond = np.exp(true) / chance, kept.ids >= logits.shape[-1]
    padding = np.minimum((weight * beyond).sum(axis=1, keepdims=True), 0.999)
    used = (kept.ids >= 0) & ~beyond
    weight, own = np.where(used, weight / (1 - padding), 0.0), _logs(logits, np.where(used, kept.ids, 0), found)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.where(weight > 0, _rounded(own) - (true - np.log1p(-padding)), 0.0)
        terms, excess, doubt = 0.0 - weight * gap, np.expm1(gap), 1 - chance
        centre = (doubt * terms).sum(axis=1, keepdims=True) / np.maximum(doubt.sum(axis=1, keepdims=True), 1e-300)
        gaps = PositionDivergences(
            kl=terms.sum(axis=1),
            total_variation=(weight * np.maximum(0.0 - excess, 0.0)).sum(axis=1),
            agrees=as_array(logits.argmax(-1)) == kept.top,
            steady_kl=(weight * (excess - gap)).sum(axis=1),
            noise=np.nan_to_num((doubt * (terms - centre) ** 2).sum(axis=1), posinf=0.0),
        )
    size = len(AUDIT_EDGES)
    slot = np.searchsorted(AUDIT_EDGES[1:], -own, side="right") + size * block[:, None]
    masses = np.bincount(slot.ravel(), weight.ravel(), max(blocks, 1) * size).reshape(-1, size)
    return gaps, masses, padding[:, 0]
