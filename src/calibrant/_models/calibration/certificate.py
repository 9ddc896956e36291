"""The certificate of approximate calibration (the paper's Definition 8), from counts in groups fixed beforehand."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant._analysis.intervals import clopper_pearson
from calibrant._arrays import Array


@dataclass(frozen=True)
class Certificate:
    """With probability 1 - `delta` over independent draws, the model is (`alpha1`, `alpha2`)-calibrated.

    That is: every level of probability has at least 1 - alpha1 times its true mass, and the levels with more than
    1 + alpha1 times theirs hold at most alpha2. If `uncovered` is not 0, nothing is claimed of a last group that has
    up to that much of the true mass. If `padding` is not 0, the claim is about the domain enlarged by dummy outcomes
    that never occur, and about that much of the model's mass is spent on them.
    """

    alpha1: float
    alpha2: float
    delta: float
    shortfall: float  # the least alpha1 for the lower limit alone, which is all that the bounds on losses need
    log_domain_size: float
    uncovered: float = 0.0
    padding: float = 0.0


@dataclass(frozen=True, eq=False)
class Limits:
    """Simultaneous limits on the groups' true masses, and the masses that the new model gives them."""

    low: Array
    high: Array
    mass: Array

    @classmethod
    def of(cls, counts: Array, delta: float) -> Limits:
        """Clopper-Pearson limits, along the last axis. Masses in proportion to the upper ones make alpha1 least."""
        low, high = clopper_pearson(counts, counts.sum(axis=-1, keepdims=True), delta / (2 * counts.shape[-1]))
        return cls(low, high, high / high.sum(axis=-1, keepdims=True))

    @property
    def shortfall(self) -> Array:
        """The least alpha1 that these limits support."""
        return np.asarray(((self.high - self.mass) / np.where(self.high > 0, self.high, 1)).max(axis=-1, initial=0.0))

    def alpha2(self, alpha1: float) -> Array:
        """The mass of the groups that may have more than 1 + alpha1 times their due."""
        return np.asarray((self.mass * (self.mass > (1 + alpha1) * self.low)).sum(axis=-1))

    def balanced(self) -> float:
        """The alpha1 that makes the larger of the two alphas least."""
        least = float(self.shortfall)
        excess = (self.mass[self.low > 0] / self.low[self.low > 0] - 1) * (1 + 1e-9) + 1e-15
        options = [least, *excess[(excess > least) & (excess < 1)].tolist()]
        return min(options, key=lambda alpha1: (max(alpha1, self.alpha2(alpha1)), alpha1))
