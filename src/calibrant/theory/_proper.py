"""Losses that are proper on the whole simplex (Appendices G and H)."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from calibrant._base.arrays import Array, Column
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant.theory._exact import validate_distribution, validate_pair


def _estimate_gradient(entropy: Callable[[Array], float], q: Array) -> Array:
    """Return the gradient of H at q, by central differences."""
    if not q.all():
        raise CalibrantError("q has a zero, where the slope of H cannot be found numerically; pass its gradient")
    steps = np.diag(1e-5 * q)
    return np.array([(entropy(q + step) - entropy(q - step)) / (2 * step.sum()) for step in steps])


def proper_loss(
    entropy: Callable[[Array], float], gradient: Callable[[Array], Column] | None = None
) -> Callable[[Column], Array]:
    """Return the proper loss whose expectation under the truth is a concave function H (Theorem 9).

    The loss is H's tangent plane. It maps a distribution q to the loss of each outcome, and can be passed to
    `expected_loss` and `gap`. It refuses a q at which it finds that H is not concave.

    Args:
        entropy: The function H, from a distribution to a number.
        gradient: The gradient of H. Without it, central differences are used.

    >>> brier = proper_loss(lambda q: 0.5 - q @ q / 2, lambda q: -q)
    >>> brier([0.5, 0.5]).tolist()
    [0.25, 0.25]
    """

    def losses(q: Column) -> Array:
        q = validate_distribution(q, "q")
        slope = _estimate_gradient(entropy, q) if gradient is None else np.asarray(gradient(q), np.float64)
        tangent = entropy(q) + slope - q[q > 0] @ slope[q > 0]
        # A concave H lies under its tangent. That is tested halfway from q to certainty in each of the first outcomes.
        for outcome in range(min(len(q), 100)):
            midpoint = q / 2
            midpoint[outcome] += 0.5
            if entropy(midpoint) > (entropy(q) + tangent[outcome]) / 2 + 1e-7 * (1 + abs(tangent[outcome])):
                raise CalibrantError("H rises above its tangent at q, so it is not concave and gives no proper loss")
        return np.asarray(tangent)

    return losses


def bregman_divergence(
    entropy: Callable[[Array], float], p: Column, q: Column, gradient: Callable[[Array], Column] | None = None
) -> float:
    """Return how far H's tangent at q lies above H at p, which is the gap of H's proper loss.

    Args:
        entropy: The concave function H, from a distribution to a number.
        p: The target distribution.
        q: The candidate distribution.
        gradient: The gradient of H. Without it, central differences are used.
    """
    p, q = validate_pair(p, q)
    return float(p[p > 0] @ proper_loss(entropy, gradient)(q)[p > 0] - entropy(p))


def strong_properness_constant(loss: LossLike, domain_size: float, norm: Literal["l1", "l2"] = "l1") -> float:
    """Return a beta such that gap >= beta ||p - q||^2 / 2 for all p and q, calibrated or not.

    It is the best constant that holds for every domain size at once, except for `quadratic` in l1, where it is 1 / N.

    Args:
        loss: A proper loss, or its name.
        domain_size: The number of outcomes, N.
        norm: The norm of p - q.

    >>> round(strong_properness_constant("inverse-root", 1000), 6)
    0.707107
    """
    definition = find_loss(loss)
    if not definition.proper:
        raise CalibrantError(f"{definition.name} is not proper without calibration; see strong_properness")
    if norm not in ("l1", "l2") or not domain_size >= 2:
        raise CalibrantError(f"norm is {quote(norm)}; give 'l1' or 'l2', and a domain size of at least 2")
    term = definition.power_sum_term
    if term and term.exponent == 2:
        return math.exp(-math.log(domain_size)) if norm == "l1" else 1.0
    # A direction sums to 0, so its squared l1 norm is at least twice its squared l2 norm, with equality on two points.
    beta = term.factor * term.exponent * 2 ** (1 - term.exponent) if term else 1.0
    return beta if norm == "l1" else 2 * beta
