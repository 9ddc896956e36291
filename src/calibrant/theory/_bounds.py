"""Strong properness, concentration and sample properness, as numbers. All of it works with L = ln z."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from calibrant._base.errors import CalibrantError, check_fraction, quote
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant._stats.guarantees import Inapplicable, Setting
from calibrant.theory._proper import strong_properness_constant

Form: TypeAlias = Literal["sharp", "paper"]


@dataclass(frozen=True)
class Bound:
    """A bound, or the reason that there is none."""

    value: float | None
    """The bound, or None if its conditions fail."""
    method: str
    """The theorem or inequality behind it."""
    vacuous: bool = False
    """Whether it holds but shows nothing."""
    note: str = ""
    """Why there is no value, or what to know of it."""

    def __float__(self) -> float:
        if self.value is None:
            raise CalibrantError(f"there is no bound: {self.note}")
        return float(self.value)


def attempt(method: str, compute: Callable[[], Bound]) -> Bound:
    """The bound, or a bound that says why there is none."""
    try:
        return compute()
    except Inapplicable as error:
        return Bound(None, method, note=str(error))
    except (OverflowError, ZeroDivisionError):
        return Bound(None, method, True, "it is vacuous: the terms are beyond the range of float64")


def setting_of(
    loss: LossLike, domain_size: float, alpha1: float, max_probability: float, form: Form = "sharp"
) -> Setting:
    if not 2 <= domain_size < math.inf:
        raise CalibrantError(f"the domain size is {quote(domain_size)}; give at least 2, and a huge one as an integer")
    if not 0 <= alpha1 < 1:
        raise CalibrantError(f"alpha1 is {alpha1}; give a number from 0 to below 1")
    if not (0 < max_probability <= 1 and -math.log(max_probability) <= math.log(domain_size) + 1e-12):
        raise CalibrantError(f"max_probability is {max_probability}; give a number from 1 / domain size to 1")
    if form not in ("sharp", "paper"):
        raise CalibrantError(f"form is {quote(form)}; give 'sharp' or 'paper'")
    return Setting(find_loss(loss), math.log(domain_size), alpha1, 0.0 - math.log(max_probability))


def check_distance(distance: float) -> None:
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
    setting = setting_of(loss, domain_size, alpha1, max_probability, form)
    check_distance(distance)
    if not 0 <= alpha2 <= 1:
        raise CalibrantError(f"alpha2 is {alpha2}; give a number from 0 to 1")
    if setting.loss.pooled:
        return _lower(strong_properness_constant(loss, domain_size) * distance**2 / 2, "strong concavity of H")
    if form == "sharp":
        method = "Pinsker" if setting.loss.is_log else "sharp Theorem 6" if alpha1 else "sharp Theorem 2"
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
    setting = setting_of(loss, domain_size, alpha1, max_probability)
    _check_samples(samples, delta)

    def compute() -> Bound:
        radius = setting.radius(samples, delta)
        vacuous = radius >= setting.f(setting.log_size) - setting.f(setting.least)
        note = "it is vacuous: wider than the uniform model's loss" if vacuous else ""
        return Bound(radius, "moment bound", vacuous, note)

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
    setting = setting_of(loss, domain_size, alpha1, max_probability)
    check_distance(distance)
    _check_samples(samples, delta)
    method = "Bhattacharyya" if setting.loss.is_log else "moment bound"
    return attempt(method, lambda: _lower(setting.empirical_gap(distance, samples, delta), method))
