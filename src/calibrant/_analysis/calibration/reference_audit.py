"""The audit with a reference's probabilities as the observed mass (docs/methods.md#the-audit-against-a-reference)."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from calibrant._analysis.calibration.audit import audit, audit_of, bucket_of, status_of
from calibrant._analysis.calibration.cost import cost_against
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array
from calibrant._core.lattice import AUDIT_LOG10
from calibrant._core.reference import HEAD, OBSERVED, ReferenceId, ReferenceStats
from calibrant._core.results import INFINITE, Audit, Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.shares import DENSE_BLOCKS, ratio_limits

_LEAST_MASS = 1e-300
_CLIPPED = -6  # log10 of the probability under which llama.cpp's base file says too little


def audit_against(model: ModelSummary, against: ReferenceStats, level: Level, tolerance: float) -> Audit | None:
    spectrum = model.spectrum
    if model.observed is None or spectrum is None:
        return None
    if against.exact is not None:
        grid = replace(against.masses, values=against.masses.values[[OBSERVED]])
        seen = replace(model.observed, grid=grid, evidence={})
        totals = replace(model.totals, spectrum=replace(spectrum, labels=None))
        return audit(replace(model, exact=True, sums=None, observed=seen, totals=totals), level, tolerance)
    observed, expected = against.masses.values
    used = np.flatnonzero((against.masses.values > _LEAST_MASS).any(axis=(0, 1)))
    each, total, buckets = level.shared(len(used)), expected.sum(), []
    for at in used:
        ratio = _ratio(observed[:, at], expected[:, at], against.reference_id, each)
        if against.reference_id.clipped and -math.inf < AUDIT_LOG10[at] <= _CLIPPED:
            ratio = Estimate(math.nan)
        masses = observed[:, at].sum() / total, expected[:, at].sum() / total
        status = status_of(ratio, tolerance, math.isnan(ratio.mean))
        buckets.append(bucket_of(AUDIT_LOG10[at : at + 2], math.nan, *masses, ratio, status))
    method = "the reference's mass, clustered by document" if model.sums else "the reference's mass"
    return audit_of(buckets, spectrum, level, method, cost_against(observed[:, used], expected[:, used], level))


def _ratio(observed: Array, expected: Array, reference_id: ReferenceId, level: Level) -> Estimate:
    """From each block's masses in one bucket."""
    if expected.sum() < _LEAST_MASS:
        return INFINITE
    with np.errstate(over="ignore"):
        ratio = float(observed.sum() / expected.sum())
    enough = max(min(DENSE_BLOCKS, len(expected)), 2)
    if np.count_nonzero(expected) < enough:
        return Estimate(ratio if ratio or reference_id.sketch is None else math.nan)
    if reference_id.sketch is None or np.count_nonzero(observed) >= enough:
        return Estimate(ratio, *ratio_limits(observed, expected, level))
    # Few entries fell here. A mass m draws at least `rate` times m of them, which limits it from above.
    rate = reference_id.sketch * HEAD
    most = float(special.gammainccinv(rate * observed.sum() + 1, level.alpha / 2)) / rate
    return Estimate(ratio if ratio or most < expected.sum() else math.nan, 0.0, most / float(expected.sum()))
