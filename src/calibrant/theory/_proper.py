"""Losses that are proper on the whole simplex (Appendices G and H)."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from calibrant._base.arrays import Array, Column
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant.theory._exact import distribution, pair


def _differences(entropy: Callable[[Array], float], q: Array) -> Array:
    if not q.all():
        raise CalibrantError("q has a zero, where the slope of H cannot be found numerically; pass its gradient")
    steps = np.diag(1e-5 * q)
    return np.array([(entropy(q + step) - entropy(q - step)) / (2 * step.sum()) for step in steps])


def proper_loss(
    entropy: Callable[[Array], float], gradient: Callable[[Array], Column] | None = None
) -> Callable[[Column], Array]:
    """The proper loss whose expectation under the truth is the concave function H: its tangent plane (Theorem 9).

    The result maps a distribution q to the loss of each outcome, and goes into `expected_loss` and `gap`. Without a
    `gradient` central differences are used. A q at which H is seen not to be concave is refused.

    >>> brier = proper_loss(lambda q: 0.5 - q @ q / 2, lambda q: -q)
    >>> brier([0.5, 0.5]).tolist()
    [0.25, 0.25]
    """

    def losses(q: Column) -> Array:
        q = distribution(q, "q")
        slope = _differences(entropy, q) if gradient is None else np.asarray(gradient(q), np.float64)
        plane = entropy(q) + slope - q[q > 0] @ slope[q > 0]
        for x in range(min(len(q), 100)):
            towards = q / 2
            towards[x] += 0.5
            if entropy(towards) > (entropy(q) + plane[x]) / 2 + 1e-7 * (1 + abs(plane[x])):
                raise CalibrantError("H rises above its tangent at q, so it is not concave and gives no proper loss")
        return np.asarray(plane)

    return losses


def bregman_divergence(
    entropy: Callable[[Array], float], p: Column, q: Column, gradient: Callable[[Array], Column] | None = None
) -> float:
    """How far H's tangent at q lies above H at p. It is the gap of H's proper loss."""
    p, q = pair(p, q)
    return float(p[p > 0] @ proper_loss(entropy, gradient)(q)[p > 0] - entropy(p))


def strong_properness_constant(loss: LossLike, domain_size: float, norm: Literal["l1", "l2"] = "l1") -> float:
    """A beta with gap >= beta ||p - q||^2 / 2 for all p and q, calibrated or not. The loss must be proper.

    It is the best constant for every domain size at once, but for `quadratic` in l1, where it is 1 / N.

    >>> round(strong_properness_constant("inverse-root", 1000), 6)
    0.707107
    """
    found = find_loss(loss)
    if not found.proper:
        raise CalibrantError(f"{found.name} is not proper without calibration; see strong_properness")
    if norm not in ("l1", "l2") or not domain_size >= 2:
        raise CalibrantError(f"norm is {quote(norm)}; give 'l1' or 'l2', and a domain size of at least 2")
    factor, exponent = (found.pooled.factor, found.pooled.exponent) if found.pooled else (1.0, 1.0)
    if exponent == 2:
        return math.exp(-math.log(domain_size)) if norm == "l1" else 1.0
    # A direction sums to 0, so its squared l1 norm is at least twice its squared l2 norm, with equality on two points.
    beta = factor * exponent * 2 ** (1 - exponent) if found.pooled else 1.0
    return beta if norm == "l1" else 2 * beta
