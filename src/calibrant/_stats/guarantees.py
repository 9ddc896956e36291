"""Finite-sample guarantees for a calibrated candidate (docs/methods.md#certified-intervals), with L = ln z."""

import math
from dataclasses import dataclass

from calibrant._core.losses import BoundConstants, Loss


class Inapplicable(Exception):
    """A theorem's conditions fail."""


@dataclass(frozen=True)
class Setting:
    """A loss, a domain, and what is known of the candidate."""

    loss: Loss
    log_size: float
    alpha1: float = 0.0
    least: float = 0.0  # the candidate's least surprisal, ln z0

    @property
    def constants(self) -> BoundConstants:
        """C, D and c."""
        if self.loss.pooled:
            raise Inapplicable(f"{self.loss.name} is not a local loss")
        if self.loss.constants is None:
            raise Inapplicable(f"the constants of {self.loss.name} are not proved; check_loss estimates them")
        return self.loss.constants

    def f(self, L: float) -> float:
        """The loss at z = exp(L), shifted so as not to be negative where a shift can do that."""
        return float(self.loss.value(L)) + self.constants.offset

    def require_non_negative(self) -> None:
        """The paper's theorems need f >= 0 wherever the candidate has mass."""
        if self.f(self.least) < -1e-12:
            raise Inapplicable(
                f"{self.loss.name} is negative where q exceeds 1/e; "
                "give a max_probability below that, or use shifted-loglog"
            )

    def gap(self, distance: float) -> float:
        """A lower bound on the gap of a candidate at this distance."""
        constants, near = self.constants, max(distance - 2 * self.alpha1, 0.0)
        if self.loss.is_log:
            return distance**2 / 2
        bound = 0.0
        if near:
            bound = constants.curvature(self.log_size + math.log(4 / near)) * near**2 / 32
            bound = max(bound, constants.sharp(self.log_size) * near**2 / 2 if constants.sharp else 0.0)
        if not self.alpha1:
            return float(bound)
        slope = constants.slope(self.log_size - math.log(self.alpha1), self.least)
        if math.isinf(slope) and not self.least:
            raise Inapplicable(f"the slope of {self.loss.name} has no bound near q = 1; give max_probability")
        return float(bound - self.alpha1 * slope)

    def radius(self, samples: float, delta: float) -> float:
        """With probability 1 - delta, half for each side, the samples' mean is this near its expectation."""
        constants, log_moment = self.constants, self.log_size - math.log1p(-self.alpha1)
        floor = self.f(self.least)
        if math.isinf(floor):
            raise Inapplicable(
                f"{self.loss.name} is unbounded below near q = 1; give max_probability, or use shifted-loglog"
            )
        if self.loss.concave_in_surprisal():
            slope, s = float(self.loss.slope(log_moment)), math.log(2 / delta) / samples
            return ((self.f(log_moment) - floor) / math.sqrt(2) + 2 * slope) * math.sqrt(s) + slope * s
        clip = log_moment + math.log(2 * samples / delta)
        clipped = (self.f(clip) - floor) * math.sqrt(math.log(4 / delta) / (2 * samples))
        clipped += float(self.loss.slope(clip)) * delta / (2 * samples)
        spread = math.exp(min((log_moment - math.log(samples * delta)) / 2, 709))
        return min(clipped, constants.growth * spread if spread < 1e307 else math.inf)

    def empirical_gap(self, distance: float, samples: float, delta: float) -> float:
        """With probability 1 - delta, the gap on the samples is at least this."""
        if self.loss.is_log:
            return _samples_exponent(distance) - 2 * math.log(1 / delta) / samples
        # Chebyshev's bound spends all of delta on each use, where the others spend half on the one side that counts.
        each = delta if self.loss.concave_in_surprisal() else delta / 2
        truth = Setting(self.loss, self.log_size, 0.0, self.least)
        return self.gap(distance) - self.radius(samples, each) - truth.radius(samples, each)


def _samples_exponent(distance: float) -> float:
    """-ln(1 - distance^2 / 4), a lower bound on twice the Bhattacharyya distance."""
    return -math.log1p(-(distance**2) / 4) if distance < 2 else math.inf
