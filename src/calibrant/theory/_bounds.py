"""Strong properness, concentration and sample properness, as numbers. All of it works with L = ln z."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from calibrant._errors import CalibrantError, check_fraction, quote
from calibrant._losses import Constants, Loss, LossLike
from calibrant._losses import loss as find_loss
from calibrant.theory._proper import strong_properness_constant

Form: TypeAlias = Literal["sharp", "paper"]


@dataclass(frozen=True)
class Bound:
    """A `value` and its `method`. If conditions fail the value is None. `note` says why, or that it is vacuous."""

    value: float | None
    method: str
    vacuous: bool = False
    note: str = ""

    def __float__(self) -> float:
        if self.value is None:
            raise CalibrantError(f"there is no bound: {self.note}")
        return float(self.value)


class Inapplicable(Exception):
    """A theorem's conditions fail."""


def attempt(method: str, compute: Callable[[], Bound]) -> Bound:
    """The bound, or a bound that says why there is none."""
    try:
        return compute()
    except Inapplicable as error:
        return Bound(None, method, note=str(error))
    except (OverflowError, ZeroDivisionError):
        return Bound(None, method, True, "it is vacuous: the terms are beyond the range of float64")


@dataclass(frozen=True)
class Setting:
    """A loss, a domain, and what is known of the candidate."""

    loss: Loss
    log_size: float
    alpha1: float = 0.0
    least: float = 0.0  # the candidate's least surprisal, ln z0

    @classmethod
    def of(
        cls, loss: LossLike, domain_size: float, alpha1: float, max_probability: float, form: Form = "sharp"
    ) -> Setting:
        """From checked arguments."""
        if not 2 <= domain_size < math.inf:
            raise CalibrantError(
                f"the domain size is {quote(domain_size)}; give at least 2, and a huge one as an integer"
            )
        if not 0 <= alpha1 < 1:
            raise CalibrantError(f"alpha1 is {alpha1}; give a number from 0 to below 1")
        if not (0 < max_probability <= 1 and -math.log(max_probability) <= math.log(domain_size) + 1e-12):
            raise CalibrantError(f"max_probability is {max_probability}; give a number from 1 / domain size to 1")
        if form not in ("sharp", "paper"):
            raise CalibrantError(f"form is {quote(form)}; give 'sharp' or 'paper'")
        return cls(find_loss(loss), math.log(domain_size), alpha1, 0.0 - math.log(max_probability))

    @property
    def constants(self) -> Constants:
        """C, D and c."""
        if self.loss._pooled:
            raise Inapplicable(f"{self.loss.name} is not a local loss")
        if self.loss._constants is None:
            raise Inapplicable(f"the constants of {self.loss.name} are not proved; check_loss estimates them")
        return self.loss._constants

    @property
    def is_log(self) -> bool:
        """Whether this is log loss, which needs no calibration to be proper."""
        return self.loss._proper and not self.loss._pooled

    def f(self, L: float) -> float:
        """The loss at z = exp(L), shifted so as not to be negative where a shift can do that."""
        return float(self.loss._value(L)) + self.constants.offset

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
        if self.is_log:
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
        if self.loss._concave_in_surprisal():
            slope, s = float(self.loss._slope(log_moment)), math.log(2 / delta) / samples
            return ((self.f(log_moment) - floor) / math.sqrt(2) + 2 * slope) * math.sqrt(s) + slope * s
        clip = log_moment + math.log(2 * samples / delta)
        clipped = (self.f(clip) - floor) * math.sqrt(math.log(4 / delta) / (2 * samples))
        clipped += float(self.loss._slope(clip)) * delta / (2 * samples)
        spread = math.exp(min((log_moment - math.log(samples * delta)) / 2, 709))
        return min(clipped, constants.growth * spread if spread < 1e307 else math.inf)

    def empirical_gap(self, distance: float, samples: float, delta: float) -> float:
        """With probability 1 - delta, the gap on the samples is at least this."""
        if self.is_log:
            return samples_exponent(distance) - 2 * math.log(1 / delta) / samples
        # Chebyshev's bound spends all of delta on each use, where the others spend half on the one side that counts.
        each = delta if self.loss._concave_in_surprisal() else delta / 2
        truth = Setting(self.loss, self.log_size, 0.0, self.least)
        return self.gap(distance) - self.radius(samples, each) - truth.radius(samples, each)


def samples_exponent(distance: float) -> float:
    """-ln(1 - distance^2 / 4), a lower bound on twice the Bhattacharyya distance."""
    return -math.log1p(-(distance**2) / 4) if distance < 2 else math.inf


def check_distance(distance: float) -> None:
    """Refuse what cannot be an l1 distance."""
    if not 0 <= distance <= 2 + 1e-12:
        raise CalibrantError(f"the distance is {distance}; an l1 distance lies between 0 and 2")


def _check_samples(samples: float, delta: float) -> None:
    check_fraction("delta", delta)
    if not 1 <= samples < math.inf:
        raise CalibrantError(f"samples is {samples}; give at least 1")


def _lower(value: float, method: str) -> Bound:
    return Bound(
        value, method, not value > 0, "" if value > 0 else "it is vacuous: it does not show that the truth wins"
    )


def strong_properness(
    loss: LossLike,
    domain_size: float,
    distance: float,
    *,
    alpha1: float = 0.0,
    alpha2: float = 0.0,
    max_probability: float = 1.0,
    form: Form = "sharp",
) -> Bound:
    """A lower bound on the gap of any (alpha1, alpha2)-calibrated candidate at this distance (Theorems 2 and 6).

    The sharp form does not depend on alpha2, and for a proper loss it holds for every candidate. `max_probability`
    bounds the candidate's largest probability.

    >>> strong_properness("log", 50257**1024, 0.5).value
    0.125
    """
    setting = Setting.of(loss, domain_size, alpha1, max_probability, form)
    check_distance(distance)
    if not 0 <= alpha2 <= 1:
        raise CalibrantError(f"alpha2 is {alpha2}; give a number from 0 to 1")
    if setting.loss._pooled:
        return _lower(strong_properness_constant(loss, domain_size) * distance**2 / 2, "strong concavity of H")
    if form == "sharp":
        method = "Pinsker" if setting.is_log else "sharp Theorem 6" if alpha1 else "sharp Theorem 2"
        return attempt(method, lambda: _lower(setting.gap(distance), method))
    if not alpha1 and not alpha2:
        return attempt("Theorem 2", lambda: _lower(paper_curvature(setting, distance) * distance**2 / 128, "Theorem 2"))
    return attempt("Theorem 6", lambda: _lower(_theorem_6(setting, distance, alpha2), "Theorem 6"))


def paper_curvature(setting: Setting, distance: float) -> float:
    """C(4N / distance)."""
    return float(setting.constants.curvature(setting.log_size + math.log(4 / distance))) if distance else 0.0


def _theorem_6(setting: Setting, distance: float, alpha2: float) -> float:
    """With the bracket's positive part, and with C and D at the points that its proof supports."""
    setting.require_non_negative()
    if setting.alpha1 > 0.5 or not alpha2:
        raise Inapplicable("Theorem 6 needs alpha1 <= 1/2 and alpha2 > 0; the sharp form does not")
    constants, at = setting.constants, setting.log_size - math.log(alpha2)
    gain = constants.curvature(at) / 32 * max(distance - setting.alpha1 - 5 * alpha2, 0) ** 2
    slope = constants.slope(at + math.log(2), setting.least) if setting.alpha1 else 0.0
    return float(gain - 2 * setting.alpha1 * slope - 3 * alpha2 * max(setting.f(max(at - math.log(3), 0)), 0))


def concentration(
    loss: LossLike,
    domain_size: float,
    samples: float,
    *,
    delta: float = 0.05,
    alpha1: float = 0.0,
    max_probability: float = 1.0,
) -> Bound:
    """With probability 1 - delta, a calibrated candidate's mean loss on the samples is this near its expected loss.

    This sharpens Theorems 3 and 7. For the paper's form, see `samples_for_precision`.
    """
    setting = Setting.of(loss, domain_size, alpha1, max_probability)
    _check_samples(samples, delta)

    def compute() -> Bound:
        radius = setting.radius(samples, delta)
        vacuous = radius >= setting.f(setting.log_size) - setting.f(setting.least)
        return Bound(radius, "moment bound", vacuous, "it is vacuous: wider than the uniform model's loss" * vacuous)

    return attempt("moment bound", compute)


def sample_properness(
    loss: LossLike,
    domain_size: float,
    distance: float,
    samples: float,
    *,
    delta: float = 0.05,
    alpha1: float = 0.0,
    max_probability: float = 1.0,
) -> Bound:
    """With probability 1 - delta, a calibrated candidate at this distance loses at least this much on the samples.

    This replaces Theorems 4 and 8. `max_probability` must bound the target as well as the candidate. Under log loss
    the candidate need not be calibrated.
    """
    setting = Setting.of(loss, domain_size, alpha1, max_probability)
    check_distance(distance)
    _check_samples(samples, delta)
    method = "Bhattacharyya" if setting.is_log else "moment bound"
    return attempt(method, lambda: _lower(setting.empirical_gap(distance, samples, delta), method))
