"""The algorithm of the paper's Theorem 5, repaired.

As printed it can break its own lower limit when alpha2 exceeds 4 alpha1 / 3, divides by zero when no bucket is light,
and lets groups of equal value merge into one level. Here the light group gets min(alpha1, alpha2) / 2 if there is one,
and heavy buckets are raised by a hair each, which parts ties.
"""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._calibration.counting import group_of
from calibrant.theory import paper_calibration_samples


def paper_levels(
    domain: Array, data: Array, weights: Array, exact: bool, alpha1: float, alpha2: float, delta: float
) -> tuple[Array, Array, Array]:
    """Edges, each bucket's log-probability for one outcome, and its size; from a table's and the data's surprisals."""
    buckets, needed = paper_calibration_samples(len(domain), alpha1, alpha2, delta)
    if not exact and weights.sum() < needed:
        raise CalibrantError(
            f"the paper's algorithm needs {needed:,} samples for these alphas, and there are {weights.sum():,.0f}; "
            "use the default method, which needs far fewer"
        )
    if buckets > 10**7:
        raise CalibrantError(f"the paper's algorithm would need {buckets:,} buckets; give a larger alpha1")
    edges, least = -np.log1p(-alpha1 / 24) * np.arange(1, buckets + 1), min(alpha1, alpha2)
    sizes = np.bincount(group_of(edges, domain), minlength=buckets + 1)
    frequency = np.bincount(group_of(edges, data), weights, buckets + 1) / weights.sum()
    heavy = frequency > least / (4 * (buckets + 1))
    each = np.where(heavy, frequency / np.maximum(sizes, 1), least / 2 / max(sizes[~heavy].sum(), 1))
    each[heavy] *= 1 + np.arange(1, heavy.sum() + 1) * (1e-6 * alpha1 / max(heavy.sum(), 1))
    return edges, np.log(each / (each @ sizes)), sizes
