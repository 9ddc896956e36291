"""Bounds on strong properness, concentration and sample properness.

The paper is that of docs/theory.md. It writes a local loss as f(z), with z = 1/q. Here every function of z takes ln z,
so that a huge domain does not overflow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from calibrant._base.errors import CalibrantError, check_fraction, quote
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant._stats.guarantees import BoundSetting, TheoremNotApplicable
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


def try_bound(method: str, compute: Callable[[], Bound]) -> Bound:
    """Return `compute()` or, if its conditions fail or it overflows, a `Bound` that says why there is none."""
    try:
        return compute()
    except TheoremNotApplicable as error:
        return Bound(None, method, note=str(error))
    except (OverflowError, ZeroDivisionError):
        return Bound(None, method, vacuous=True, note="it is vacuous: the terms are beyond the range of float64")


def build_setting(
    loss: LossLike, domain_size: float, *, alpha1: float = 0.0, max_probability: float = 1.0, form: Form = "sharp"
) -> BoundSetting:
    """Validate the arguments that all the bounds share, and return them as a `BoundSetting`."""
    if not 2 <= domain_size < math.inf:
        raise CalibrantError(f"the domain size is {quote(domain_size)}; give at least 2, and a huge one as an integer")
    if not 0 <= alpha1 < 1:
        raise CalibrantError(f"alpha1 is {alpha1}; give a number from 0 to below 1")
    if not (0 < max_probability <= 1 and -math.log(max_probability) <= math.log(domain_size) + 1e-12):
        raise CalibrantError(f"max_probability is {max_probability}; give a number from 1 / domain size to 1")
    if form not in ("sharp", "paper"):
        raise CalibrantError(f"form is {quote(form)}; give 'sharp' or 'paper'")
    return BoundSetting(find_loss(loss), math.log(domain_size), alpha1, 0.0 - math.log(max_probability))


def check_distance(distance: float) -> None:
    if not 0 <= distance <= 2 + 1e-12:
        raise CalibrantError(f"the distance is {distance}; an l1 distance lies between 0 and 2")


def _check_samples(samples: float, delta: float) -> None:
    check_fraction("delta", delta)
    if not 1 <= samples < math.inf:
        raise CalibrantError(f"samples is {samples}; give at least 1")


def _as_lower_bound(value: float, method: str) -> Bound:
    """Return a lower bound on a candidate's excess loss as a `Bound`, which is vacuous unless it is positive."""
    if value > 0:
        return Bound(value, method)
    return Bound(value, method, vacuous=True, note="it is vacuous: it does not show that the truth wins")


def _try_lower_bound(method: str, compute: Callable[[], float]) -> Bound:
    return try_bound(method, lambda: _as_lower_bound(compute(), method))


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
    """Return a lower bound on the gap of any (alpha1, alpha2)-calibrated candidate at a distance (Theorems 2 and 6).

    For a proper loss, the sharp form holds for every candidate, calibrated or not.

    Args:
        loss: A loss or its name.
        domain_size: The number of outcomes.
        distance: The l1 distance between the candidate and the target.
        alpha1: The relative error that the candidate may have in the mass of each of its level sets.
        alpha2: The most mass that it may put on level sets that it overpredicts by more. The sharp form does not depend
            on this.
        max_probability: An upper bound on the candidate's largest probability.
        form: "sharp" for the sharpest valid bound, or "paper" for the paper's, corrected.

    >>> strong_properness("log", 50257**1024, 0.5).value
    0.125
    """
    setting = build_setting(loss, domain_size, alpha1=alpha1, max_probability=max_probability, form=form)
    check_distance(distance)
    if not 0 <= alpha2 <= 1:
        raise CalibrantError(f"alpha2 is {alpha2}; give a number from 0 to 1")
    if setting.loss.power_sum_term:
        return _as_lower_bound(strong_properness_constant(loss, domain_size) * distance**2 / 2, "strong concavity of H")
    if form == "sharp":
        theorem = "sharp Theorem 6" if alpha1 else "sharp Theorem 2"
        method = "Pinsker" if setting.loss.is_log else theorem
        return _try_lower_bound(method, lambda: setting.gap(distance))
    if not alpha1 and not alpha2:
        return _try_lower_bound("Theorem 2", lambda: paper_curvature(setting, distance) * distance**2 / 128)
    return _try_lower_bound("Theorem 6", lambda: _compute_theorem_6(setting, distance, alpha2))


def paper_curvature(setting: BoundSetting, distance: float) -> float:
    """Return C(4N / distance), the curvature in the paper's Theorem 2."""
    return float(setting.constants.curvature(setting.log_size + math.log(4 / distance))) if distance else 0.0


def _compute_theorem_6(setting: BoundSetting, distance: float, alpha2: float) -> float:
    """Return the lower bound of the paper's Theorem 6 on a candidate's excess loss, as corrected in docs/theory.md.

    The term that is squared is clipped at 0, and the curvature C and the slope D are taken where the proof supports
    them.
    """
    setting.require_non_negative()
    if setting.alpha1 > 0.5 or not alpha2:
        raise TheoremNotApplicable("Theorem 6 needs alpha1 <= 1/2 and alpha2 > 0; the sharp form does not")
    constants = setting.constants
    log_z = setting.log_size - math.log(alpha2)
    gain = constants.curvature(log_z) / 32 * max(distance - setting.alpha1 - 5 * alpha2, 0) ** 2
    slope = constants.slope(log_z + math.log(2), setting.least_surprisal) if setting.alpha1 else 0.0
    return float(gain - 2 * setting.alpha1 * slope - 3 * alpha2 * max(setting.f(max(log_z - math.log(3), 0)), 0))


def concentration(
    loss: LossLike,
    domain_size: float,
    samples: float,
    *,
    delta: float = 0.05,
    alpha1: float = 0.0,
    max_probability: float = 1.0,
) -> Bound:
    """Return a bound on how far a calibrated candidate's mean loss on a sample lies from its expected loss.

    This sharpens Theorems 3 and 7. For the paper's form, see `samples_for_precision`.

    Args:
        loss: A loss or its name.
        domain_size: The number of outcomes.
        samples: The number of independent draws from the target.
        delta: The probability with which the bound may fail.
        alpha1: The relative error that the candidate may have in the mass of each of its level sets.
        max_probability: An upper bound on the candidate's largest probability.
    """
    setting = build_setting(loss, domain_size, alpha1=alpha1, max_probability=max_probability)
    _check_samples(samples, delta)

    def compute() -> Bound:
        radius = setting.radius(samples, delta)
        vacuous = radius >= setting.f(setting.log_size) - setting.f(setting.least_surprisal)
        note = "it is vacuous: wider than the uniform model's loss" if vacuous else ""
        return Bound(radius, "moment bound", vacuous=vacuous, note=note)

    return try_bound("moment bound", compute)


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
    """Return a lower bound on how far a calibrated candidate's mean loss on a sample exceeds the target's.

    This replaces Theorems 4 and 8. Under log loss the candidate need not be calibrated.

    Args:
        loss: A loss or its name.
        domain_size: The number of outcomes.
        distance: The l1 distance between the candidate and the target.
        samples: The number of independent draws from the target.
        delta: The probability with which the bound may fail.
        alpha1: The relative error that the candidate may have in the mass of each of its level sets.
        max_probability: An upper bound on the largest probability of both the candidate and the target.
    """
    setting = build_setting(loss, domain_size, alpha1=alpha1, max_probability=max_probability)
    check_distance(distance)
    _check_samples(samples, delta)
    method = "Bhattacharyya" if setting.loss.is_log else "moment bound"
    return _try_lower_bound(method, lambda: setting.empirical_gap(distance, samples, delta))
