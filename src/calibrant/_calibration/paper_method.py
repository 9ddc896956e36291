"""The algorithm of the paper's Theorem 5, with three corrections.

As printed it can break its own lower limit when alpha2 exceeds 4 alpha1 / 3, divides by zero when no bucket is light,
and lets groups of equal value merge into one level. Here the light group gets min(alpha1, alpha2) / 2 if there is one,
and each heavy bucket is raised very slightly, which breaks ties.
"""

import math
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError
from calibrant._calibration.certificate import assign_groups
from calibrant._calibration.default_method import CertificateRequest, l1_distance
from calibrant._calibration.gain import estimate_gain
from calibrant._calibration.groupings import Grouping, ListedGrouping
from calibrant._calibration.model import CalibratedModel, Repair
from calibrant._core.totals import Certificate
from calibrant.theory import paper_calibration_samples

_MAX_BUCKETS = 10**7


def calibrate_by_paper_method(
    grouping: Grouping, surprisal: Array, weights: Array, *, exact: bool, request: CertificateRequest
) -> CalibratedModel:
    """Return the calibrated table, from the data's surprisals and their counts or, if `exact`, true probabilities."""
    if not isinstance(grouping, ListedGrouping) or not request.alphas:
        raise CalibrantError("the paper's algorithm needs a Table, and alpha1 and alpha2")
    alpha1, alpha2 = request.alphas
    buckets, needed = paper_calibration_samples(len(grouping.table), alpha1, alpha2, request.delta)
    if not exact and weights.sum() < needed:
        raise CalibrantError(
            f"the paper's algorithm needs {needed:,} samples for these alphas, and there are {weights.sum():,.0f}; "
            "use the default method, which needs far fewer"
        )
    if buckets > _MAX_BUCKETS:
        raise CalibrantError(f"the paper's algorithm would need {buckets:,} buckets; give a larger alpha1")
    grouping = replace(grouping, edges=-np.log1p(-alpha1 / 24) * np.arange(1, buckets + 1))
    sizes = np.bincount(grouping.group_of_row, minlength=buckets + 1)
    frequencies = np.bincount(assign_groups(grouping.edges, surprisal), weights, buckets + 1) / weights.sum()
    levels = _bucket_levels(frequencies, sizes, request.alphas)
    certificate = Certificate(alpha1, alpha2, request.delta, shortfall=alpha1, log_domain_size=math.log(sizes.sum()))
    new_losses = -grouping.calibrated_logprob(levels, surprisal)
    repair = Repair(
        groups=len(np.unique(levels[sizes > 0])),
        distance=l1_distance(grouping, levels, request),
        loss_before=float(np.average(surprisal, weights=weights)),
        loss_after=float(np.average(new_losses, weights=weights)),
        gain=estimate_gain(surprisal, new_losses, **{"probs" if exact else "counts": weights}),
    )
    return CalibratedModel(grouping, levels, log(sizes), certificate, repair)


def _bucket_levels(frequencies: Array, sizes: Array, alphas: tuple[float, float]) -> Array:
    """Return the log-probability of one outcome of each bucket. The light buckets, with hardly any data, share one."""
    heavy = frequencies > min(alphas) / (4 * len(frequencies))
    light_probability = min(alphas) / 2 / max(sizes[~heavy].sum(), 1)
    probability = np.where(heavy, frequencies / np.maximum(sizes, 1), light_probability)
    probability[heavy] *= 1 + np.arange(1, heavy.sum() + 1) * (1e-6 * alphas[0] / max(heavy.sum(), 1))
    return np.asarray(np.log(probability / (probability @ sizes)))
