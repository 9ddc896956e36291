"""Finite-sample guarantees for a calibrated candidate (docs/methods.md#certified-intervals).

The notation is that of the paper by Haghtalab, Musco and Waggoner: a loss is f(z) at z = 1 / q, and distances are in
the l1 norm. Functions take L = ln z.
"""

import math
from dataclasses import dataclass

from calibrant._core.losses import BoundConstants, Loss


class TheoremNotApplicable(Exception):
    """Raised where the conditions of a theorem do not hold. The message says which."""


@dataclass(frozen=True)
class BoundSetting:
    """A loss, a domain, and what is known of the candidate."""

    loss: Loss
    log_size: float  # the natural log of the number of outcomes
    alpha1: float = 0.0  # outcomes that share a value of q get at least 1 - alpha1 times their true mass
    least_surprisal: float = 0.0  # ln z0, the surprisal of the candidate's likeliest outcome

    @property
    def constants(self) -> BoundConstants:
        """The loss's constants C, D and c, which only a built-in local loss has."""
        if self.loss.power_sum_term:
            raise TheoremNotApplicable(f"{self.loss.name} is not a local loss")
        if self.loss.constants is None:
            raise TheoremNotApplicable(f"the constants of {self.loss.name} are not proved; check_loss estimates them")
        return self.loss.constants

    def f(self, L: float) -> float:
        """Return the loss at z = exp(L), shifted so as not to be negative where a shift can do that."""
        return float(self.loss.value(L)) + self.constants.offset

    def require_non_negative(self) -> None:
        """Refuse a loss that is negative where the candidate has mass, as the paper's theorems need f >= 0."""
        if self.f(self.least_surprisal) < -1e-12:
            raise TheoremNotApplicable(
                f"{self.loss.name} is negative where q exceeds 1/e; "
                "give a max_probability below that, or use shifted-loglog"
            )

    def gap(self, distance: float) -> float:
        """Return a lower bound on the gap: a candidate's expected loss less the truth's, at this distance from it."""
        constants = self.constants
        if self.loss.is_log:
            return distance**2 / 2  # Pinsker's inequality
        reduced_distance = max(distance - 2 * self.alpha1, 0.0)
        bound = 0.0
        if reduced_distance:
            bound = constants.curvature(self.log_size + math.log(4 / reduced_distance)) * reduced_distance**2 / 32
            sharp_bound = constants.sharp(self.log_size) * reduced_distance**2 / 2 if constants.sharp else 0.0
            bound = max(bound, sharp_bound)
        if not self.alpha1:
            return float(bound)
        slope = constants.slope(self.log_size - math.log(self.alpha1), self.least_surprisal)
        if math.isinf(slope) and not self.least_surprisal:
            raise TheoremNotApplicable(f"the slope of {self.loss.name} has no bound near q = 1; give max_probability")
        return float(bound - self.alpha1 * slope)

    def radius(self, samples: float, delta: float) -> float:
        """Return a bound on how far the samples' mean loss is from its expectation, with probability 1 - delta.

        Each side has half of delta.
        """
        constants = self.constants
        log_moment = self.log_size - math.log1p(-self.alpha1)  # a bound on ln E[z]
        least_loss = self.f(self.least_surprisal)
        if math.isinf(least_loss):
            raise TheoremNotApplicable(
                f"{self.loss.name} is unbounded below near q = 1; give max_probability, or use shifted-loglog"
            )
        if self.loss.is_concave_in_surprisal():
            slope = float(self.loss.slope(log_moment))
            rate = math.log(2 / delta) / samples
            return ((self.f(log_moment) - least_loss) / math.sqrt(2) + 2 * slope) * math.sqrt(rate) + slope * rate
        # Otherwise it is the lesser of Hoeffding's bound on the clipped loss and Chebyshev's bound.
        clip = log_moment + math.log(2 * samples / delta)
        hoeffding = (self.f(clip) - least_loss) * math.sqrt(math.log(4 / delta) / (2 * samples))
        hoeffding += float(self.loss.slope(clip)) * delta / (2 * samples)
        scale = math.exp(min((log_moment - math.log(samples * delta)) / 2, 709))  # beyond which exp overflows
        chebyshev = constants.growth * scale if scale < 1e307 else math.inf
        return min(hoeffding, chebyshev)

    def empirical_gap(self, distance: float, samples: float, delta: float) -> float:
        """Return a lower bound on a candidate's mean loss over the samples less the truth's, at this l1 distance.

        It holds with probability 1 - delta.
        """
        if self.loss.is_log:
            return _bhattacharyya_bound(distance) - 2 * math.log(1 / delta) / samples
        # The two radii share delta. For a concave loss the one side that counts fails with only half of what `radius`
        # is given. For any other, `radius` may be Chebyshev's bound, where one side can take all of it.
        delta_each = delta if self.loss.is_concave_in_surprisal() else delta / 2
        truth = BoundSetting(self.loss, self.log_size, alpha1=0.0, least_surprisal=self.least_surprisal)
        return self.gap(distance) - self.radius(samples, delta_each) - truth.radius(samples, delta_each)


def _bhattacharyya_bound(distance: float) -> float:
    """Return -ln(1 - distance^2 / 4), a lower bound on twice the Bhattacharyya distance."""
    return -math.log1p(-(distance**2) / 4) if distance < 2 else math.inf
