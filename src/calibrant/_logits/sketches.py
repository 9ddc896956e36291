"""Keeping a reference's distribution, and comparing a model with a sketch of one (docs/methods.md#a-sketch).

`normalisers` has a pair (anchor, offset) for each row. The logit x has the log-probability (x - anchor) - offset.
"""

import numpy as np

from calibrant._base.arrays import Array, Logits, as_array
from calibrant._core.columns import Columns
from calibrant._core.lattice import AUDIT_EDGES
from calibrant._core.reference import MIN_LOG_CHANCE, SKETCH_TAIL_POWER, PositionDivergences, ReferenceDistribution
from calibrant._logits.records import GroupIndex
from calibrant._logits.rows import choose_implementation, gather_logits, recover_normalisers, to_numpy_floats


def build_reference_distribution(
    logits: Logits, columns: Columns, context: Array, size: int | None, keys: Array
) -> ReferenceDistribution:
    """Return what is kept of a reference's logits: all of them, or a sketch of `size` entries for each row.

    `columns` are those rows' scores, and `context` their checksums. Each row's 64-bit key seeds its sketch.
    """
    top = as_array(logits.argmax(-1)).astype(np.int32)
    width = np.full(len(logits), logits.shape[-1], np.int32)
    if size is None or size >= logits.shape[-1]:
        return ReferenceDistribution(context, width, top, to_numpy_floats(logits).copy())
    rows = np.arange(len(logits))
    normalisers = recover_normalisers(logits, rows, columns)
    uniforms = (keys >> np.uint64(11)) / 2.0**53  # A key's top 53 bits make a float in [0, 1).
    ids, rates = choose_implementation(rows, logits).sample_sketch(logits, normalisers, uniforms, size)
    logprob = _round_to_float32(_gather_logprob(logits, np.maximum(ids, 0), normalisers))
    values = np.where(ids >= 0, logprob, -np.inf)
    return ReferenceDistribution(context, width, top, values, ids=ids, rates=rates)


def compute_inclusion_probabilities(logprob: Array, rates: Array) -> Array:
    """Return each outcome's chance of being in a sketch: min(1, a p + b p ** SKETCH_TAIL_POWER), for rates (a, b)."""
    plain, flatter = (
        np.where(logs > MIN_LOG_CHANCE, np.exp(logs), 0.0) for logs in (logprob, SKETCH_TAIL_POWER * logprob)
    )
    return np.asarray(np.minimum(rates[:, :1] * plain + rates[:, 1:] * flatter, 1.0))


def compare_with_sketch(
    reference: ReferenceDistribution, logits: Logits, normalisers: Array, blocks: GroupIndex
) -> tuple[PositionDivergences, Array, Array]:
    """Return Horvitz-Thompson estimates of how a model differs from a reference. `normalisers` are the model's.

    The results are the divergences at each position, the reference's mass by block and by the bucket of the model's
    probability, and each row's mass in the reference on outcomes that the model lacks.
    """
    assert reference.ids is not None and reference.rates is not None
    log_p = reference.values.astype(np.float64)
    inclusion = np.where(
        reference.ids >= 0, np.maximum(compute_inclusion_probabilities(log_p, reference.rates), 1e-300), 1.0
    )
    weight = np.exp(log_p) / inclusion

    # Outcomes that the model lacks are left out, and the reference is renormalised.
    is_padding = reference.ids >= logits.shape[-1]
    padding_mass = np.minimum((weight * is_padding).sum(axis=1, keepdims=True), 0.999)
    is_used = (reference.ids >= 0) & ~is_padding
    weight = np.where(is_used, weight / (1 - padding_mass), 0.0)
    log_q = _gather_logprob(logits, np.where(is_used, reference.ids, 0), normalisers)

    with np.errstate(invalid="ignore", over="ignore"):
        log_ratio = np.where(weight > 0, _round_to_float32(log_q) - (log_p - np.log1p(-padding_mass)), 0.0)
        kl_terms = 0.0 - weight * log_ratio
        excess = np.expm1(log_ratio)
        divergences = PositionDivergences(
            kl=kl_terms.sum(axis=1),
            total_variation=(weight * np.maximum(0.0 - excess, 0.0)).sum(axis=1),
            agrees=as_array(logits.argmax(-1)) == reference.top,
            steady_kl=(weight * (excess - log_ratio)).sum(axis=1),
            noise=_estimate_sampling_variance(kl_terms, inclusion),
        )
    n_buckets = len(AUDIT_EDGES)
    bins = np.searchsorted(AUDIT_EDGES[1:], -log_q, side="right") + n_buckets * blocks.codes[:, None]
    masses = np.bincount(bins.ravel(), weight.ravel(), max(blocks.n_groups, 1) * n_buckets).reshape(-1, n_buckets)
    return divergences, masses, padding_mass[:, 0]


def _estimate_sampling_variance(terms: Array, inclusion: Array) -> Array:
    """Return the variance that drawing a sketch gives to each row's sum of `terms`."""
    exclusion = 1 - inclusion
    mean = (exclusion * terms).sum(axis=1, keepdims=True) / np.maximum(exclusion.sum(axis=1, keepdims=True), 1e-300)
    return np.asarray(np.nan_to_num((exclusion * (terms - mean) ** 2).sum(axis=1), posinf=0.0))


def _gather_logprob(logits: Logits, ids: Array, normalisers: Array) -> Array:
    """Return each row's log-probabilities for the outcomes in its row of `ids`."""
    return np.asarray((gather_logits(logits, np.arange(len(ids)), ids) - normalisers[:, :1]) - normalisers[:, 1:])


def _round_to_float32(logprob: Array) -> Array:
    """Round log-probabilities as a sketch stores them. A model's are rounded too, so that equal ones stay equal."""
    with np.errstate(over="ignore"):
        return logprob.astype(np.float32)
