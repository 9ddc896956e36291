"""The audit with a reference's probabilities as the observed mass (docs/methods.md#the-audit-against-a-reference)."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from calibrant._analysis.calibration.audit import audit_model, find_rare_buckets, judge_ratio, make_audit, make_bucket
from calibrant._analysis.calibration.cost import estimate_cost_against_reference
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array
from calibrant._core.lattice import AUDIT_LOG10
from calibrant._core.reference import OBSERVED, SKETCH_HEAD_SHARE, ReferenceId, ReferenceStats
from calibrant._core.results import INFINITE, Audit, Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.proportions import DENSE_BLOCKS, ratio_limits

_MIN_MASS = 1e-300
_CLIPPED_LOG10 = -6  # log10 of the probability under which llama.cpp's base file says too little


def audit_against_reference(
    model: ModelSummary, reference: ReferenceStats, level: Level, tolerance: float
) -> Audit | None:
    """Return a model's audit against its reference, or None if it has no spectrum."""
    spectrum = model.spectrum
    if model.observed is None or spectrum is None:
        return None
    if reference.exact is not None:  # a table is a target that is known exactly
        grid = replace(reference.masses, values=reference.masses.values[[OBSERVED]])
        target = replace(model.observed, grid=grid, evidence={})
        totals = replace(model.totals, spectrum=replace(spectrum, labels=None))
        return audit_model(replace(model, exact=True, sums=None, observed=target, totals=totals), level, tolerance)

    level = model.level_for_blocks(level)
    observed, expected = reference.masses.values
    used = np.flatnonzero((reference.masses.values > _MIN_MASS).any(axis=(0, 1)))
    bucket_level = level.bonferroni(len(used))
    total = expected.sum()
    buckets = []
    for index in used:
        ratio = _estimate_ratio(observed[:, index], expected[:, index], reference.reference_id, bucket_level)
        if reference.reference_id.clipped and -math.inf < AUDIT_LOG10[index] <= _CLIPPED_LOG10:
            ratio = Estimate(math.nan)
        bucket = make_bucket(
            AUDIT_LOG10[index : index + 2],
            count=math.nan,
            observed=observed[:, index].sum() / total,
            expected=expected[:, index].sum() / total,
            ratio=ratio,
            status=judge_ratio(ratio, tolerance, unsampled=math.isnan(ratio.mean)),
        )
        buckets.append(bucket)
    method = "the reference's mass, clustered by document" if model.has_documents else "the reference's mass"
    cost = estimate_cost_against_reference(observed[:, used], expected[:, used], level)
    rare = used[find_rare_buckets(buckets)]
    rare_ratio = None
    if len(rare):
        pooled = observed[:, rare].sum(axis=1), expected[:, rare].sum(axis=1)
        rare_ratio = _estimate_ratio(*pooled, reference.reference_id, level)
    return make_audit(buckets, spectrum, level, method=method, cost=cost, rare_ratio=rare_ratio, tolerance=tolerance)


def _estimate_ratio(observed: Array, expected: Array, reference_id: ReferenceId, level: Level) -> Estimate:
    """Return one bucket's ratio of the reference's mass to the model's, from each block's part of them.

    It has no interval if the model reaches the bucket in few blocks. It is NaN where a 0 may be only the sketch's miss.
    """
    if expected.sum() < _MIN_MASS:
        return INFINITE
    with np.errstate(over="ignore"):
        ratio = float(observed.sum() / expected.sum())
    min_blocks = max(min(DENSE_BLOCKS, len(expected)), 2)
    if np.count_nonzero(expected) < min_blocks:
        return Estimate(ratio if ratio or reference_id.sketch is None else math.nan)
    if reference_id.sketch is None or np.count_nonzero(observed) >= min_blocks:
        return Estimate(ratio, *ratio_limits(observed, expected, level))
    # Few entries of the sketch fell here. A mass m draws at least `rate` times m of them, which limits it from above.
    rate = reference_id.sketch * SKETCH_HEAD_SHARE
    max_mass = float(special.gammainccinv(rate * observed.sum() + 1, level.alpha / 2)) / rate
    return Estimate(ratio if ratio or max_mass < expected.sum() else math.nan, 0.0, max_mass / float(expected.sum()))
