"""How many samples the guarantees need."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal, localcontext

from calibrant._base.errors import CalibrantError, check_fraction
from calibrant._core.losses import LossLike
from calibrant._stats.guarantees import BoundSetting, TheoremNotApplicable
from calibrant.theory._bounds import Bound, Form, build_setting, check_distance, paper_curvature, try_bound

_C1 = 1.4  # the constant that the paper leaves unnamed in Theorems 3 and 7 and Proposition 1


def _find_min_samples(is_enough: Callable[[int], bool]) -> int:
    """Return the least number of samples that is enough, by bisection. A huge one is found to 50 bits."""
    low = 0
    high = 1
    while not is_enough(high):
        low = high
        high = high * 16
        if high > 1e300:
            raise OverflowError
    while high - low > max(1, high >> 50):
        middle = (low + high) // 2
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high


def _as_sample_bound(samples: int, setting: BoundSetting, method: str) -> Bound:
    exceeds_domain = math.log(samples) > setting.log_size
    return Bound(samples, method, note="this is more samples than the domain has outcomes" if exceeds_domain else "")


def _require_paper_conditions(setting: BoundSetting, delta: float) -> None:
    setting.require_non_negative()
    if delta > 0.5 or setting.alpha1 > 0.5 or math.isinf(setting.constants.growth):
        raise TheoremNotApplicable(
            "the paper's form needs delta <= 1/2, alpha1 <= 1/2 and a loss of at most c / sqrt(q)"
        )


def _as_paper_bound(samples: float, setting: BoundSetting, method: str, *, max_exponent: int) -> Bound:
    """Return a sample size from one of the paper's theorems, which holds only up to N ** max_exponent samples."""
    if math.log(samples) > max_exponent * setting.log_size:
        raise TheoremNotApplicable(f"it asks for {samples:.3g} samples, but holds only up to N^{max_exponent}")
    return _as_sample_bound(math.ceil(samples), setting, method)


def _hoeffding_samples(setting: BoundSetting, precision: float, delta: float, factor: float = 1.0) -> float:
    """Return the sample size of Theorem 3, or of Theorem 7 if alpha1 is positive, times `factor`.

    It is c1 f(z)^2 ln(1 / delta) / precision^2, at z = 16 N^8 / (delta min(precision / c, 1)^2), where c is the loss's
    growth constant. Theorem 7 has 32 for 16.
    """
    log_confidence = math.log((32 if setting.alpha1 else 16) / delta)
    log_margin = log_confidence - 2 * min(math.log(precision / setting.constants.growth), 0)
    return factor * _C1 * setting.f(8 * setting.log_size + log_margin) ** 2 * math.log(1 / delta) / precision**2


def samples_for_precision(
    loss: LossLike,
    domain_size: float,
    precision: float,
    *,
    delta: float = 0.05,
    alpha1: float = 0.0,
    max_probability: float = 1.0,
    floor: float | None = None,
    form: Form = "sharp",
) -> Bound:
    """Return the number of samples that puts a calibrated candidate's mean loss near its expectation.

    The paper's form is Theorem 3, or Theorem 7 with `alpha1`, or Proposition 1 with `floor`.

    Args:
        loss: A loss or its name.
        domain_size: The number of outcomes, N.
        precision: The largest error to allow in the mean loss.
        delta: The probability with which the error may be larger.
        alpha1: The relative error that the candidate may have in the mass of each of its level sets.
        max_probability: An upper bound on the candidate's largest probability.
        floor: If given, the candidate need not be calibrated, but must have q >= floor * p / N everywhere.
        form: "sharp" for the sharpest valid bound, or "paper" for the paper's, corrected.

    >>> samples_for_precision("log", 50_000, 0.1).value, samples_for_precision("log", 50_000, 0.1, form="paper").value
    (34431, 3890865)
    """
    setting = build_setting(loss, domain_size, alpha1=alpha1, max_probability=max_probability, form=form)
    check_fraction("delta", delta)
    if not (0 < precision < math.inf and (floor is None or 0 < floor <= 1)):
        raise CalibrantError(
            f"precision is {precision} and floor is {floor}; give a positive precision, and a floor in (0, 1]"
        )

    def sharp() -> Bound:
        # The floor gives the same moment bound as calibration on a domain of N^2 / floor outcomes.
        effective = setting
        if floor is not None:
            effective = replace(setting, log_size=2 * setting.log_size - math.log(floor), alpha1=0.0)
        samples = _find_min_samples(lambda samples: effective.radius(samples, delta) <= precision)
        return _as_sample_bound(samples, setting, method)

    def paper() -> Bound:
        """Return the paper's own bound, or raise if its conditions do not hold."""
        _require_paper_conditions(setting, delta)
        if floor is None:
            return _as_paper_bound(_hoeffding_samples(setting, precision, delta), setting, method, max_exponent=7)
        inner = math.log(4 / floor) + 3 * setting.log_size - min(math.log(precision / setting.constants.growth), 0)
        max_loss = setting.f(2 * inner + 2 * setting.log_size - math.log(delta))
        return _as_paper_bound(_C1 * max_loss**2 * math.log(1 / delta) / precision**2, setting, method, max_exponent=1)

    if form == "sharp":
        method = "moment bound"
    elif floor is not None:
        method = "Proposition 1"
    else:
        method = "Theorem 7" if alpha1 else "Theorem 3"
    return try_bound(method, sharp if form == "sharp" else paper)


def samples_for_distance(
    loss: LossLike,
    domain_size: float,
    distance: float,
    *,
    delta: float = 0.05,
    alpha1: float = 0.0,
    alpha2: float = 0.0,
    max_probability: float = 1.0,
    form: Form = "sharp",
) -> Bound:
    """Return the number of samples on which the truth beats a calibrated candidate at a distance.

    The paper's form is Theorem 4, or Theorem 8 with alphas. Under log loss the sharp form needs no calibration.

    Args:
        loss: A loss or its name.
        domain_size: The number of outcomes.
        distance: The l1 distance between the candidate and the target.
        delta: The probability with which the truth may fail to win.
        alpha1: The relative error that the candidate may have in the mass of each of its level sets.
        alpha2: The most mass that it may put on level sets that it overpredicts by more.
        max_probability: An upper bound on the largest probability of both the candidate and the target.
        form: "sharp" for the sharpest valid bound, or "paper" for the paper's, corrected.

    >>> samples_for_distance("log", 50_000, 0.1).value
    2394
    """
    setting = build_setting(loss, domain_size, alpha1=alpha1, max_probability=max_probability, form=form)
    check_fraction("delta", delta)
    check_distance(distance)

    def sharp() -> Bound:
        if not setting.gap(distance) > 0:
            raise TheoremNotApplicable("the bound on the gap is vacuous here, so no number of samples is known to do")
        samples = _find_min_samples(lambda samples: setting.empirical_gap(distance, samples, delta) > 0)
        return _as_sample_bound(samples, setting, method)

    def paper() -> Bound:
        """Return the paper's own bound, or raise if its conditions do not hold."""
        _require_paper_conditions(setting, delta)
        curvature = paper_curvature(setting, distance)
        if alpha1 or alpha2:
            if not alpha2 or max(alpha1, alpha2) > distance / 12:
                raise TheoremNotApplicable("Theorem 8 needs 0 < alpha2, and both alphas at most distance / 12")
            curvature = setting.constants.curvature(setting.log_size + math.log(2 / alpha2))
            if setting.gap(distance) <= curvature * distance**2 / 192:
                raise TheoremNotApplicable(
                    "the samples would track the gap, but at these alphas it is not known to be positive"
                )
        if not curvature * distance:
            raise TheoremNotApplicable("the bound on the gap is 0 here")
        # Theorem 3 is applied twice, at delta / 2. Bounding ln(2 / delta) by 2 ln(1 / delta) gives c1 = 2.8 * 384^2.
        factor = 2 * math.log(1 / delta) / math.log(2 / delta)
        samples = _hoeffding_samples(setting, curvature * distance**2 / 384, delta / 2, factor=factor)
        return _as_paper_bound(samples, setting, method, max_exponent=7)

    if form == "sharp":
        method = "Bhattacharyya" if setting.loss.is_log else "moment bound"
    else:
        method = "Theorem 8" if alpha1 or alpha2 else "Theorem 4"
    return try_bound(method, sharp if form == "sharp" else paper)


def paper_calibration_samples(domain_size: float, alpha1: float, alpha2: float, delta: float = 0.05) -> tuple[int, int]:
    """Return the numbers of buckets and of samples that the corrected algorithm of Theorem 5 needs.

    Args:
        domain_size: The number of outcomes.
        alpha1: The relative error that the result may have in the mass of each of its level sets.
        alpha2: The most mass that it may put on level sets that it overpredicts by more.
        delta: The probability with which the algorithm may fail.

    >>> paper_calibration_samples(50_000, 0.1, 0.1)
    (3904, 3151205872497377)
    """
    for name, value in (("alpha1", alpha1), ("alpha2", alpha2), ("delta", delta)):
        check_fraction(name, value)
    if not 1 <= domain_size < math.inf:
        raise CalibrantError("the domain size must be at least 1")
    with localcontext(prec=50):
        ratio = Decimal(str(alpha1)) / 3
        min_alpha = Decimal(str(min(alpha1, alpha2)))
        buckets = math.ceil((ratio / 8 / int(domain_size)).ln() / (1 - ratio / 8).ln())
        error = ratio * min_alpha / (8 * (buckets + 1))
        return buckets, math.ceil(3 * (2 * (buckets + 1) / Decimal(str(delta))).ln() / error**2)
