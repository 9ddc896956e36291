"""Numerical evidence on the properties of a user's own loss, with counterexamples where one fails."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._core.losses import Loss, LossLike, loss as find_loss
from calibrant.theory._bounds import build_setting

Pair: TypeAlias = tuple[list[float], list[float]]
_SURPRISALS = np.geomspace(1e-3, 60, 2000)


@dataclass(frozen=True)
class Finding:
    """Whether a property held on everything tried."""

    holds: bool
    """Whether no counterexample was found."""
    detail: str
    """What was found, in words."""
    counterexample: Pair | None = None
    """If it does not hold: a target p and a candidate q that show it."""

    def __bool__(self) -> bool:
        return self.holds


@dataclass(frozen=True)
class LossCheck:
    """Four findings, and the constants of the bounds as measured on a grid."""

    proper: Finding
    """No candidate beats the truth."""
    calibrated_proper: Finding
    """No calibrated candidate beats the truth."""
    strongly_proper: Finding
    """A calibrated candidate's excess loss over the truth, its gap, grows with its L1 distance from the truth."""
    concentrating: Finding
    """A number of samples that is polylogarithmic in the domain's size estimates the loss."""
    C: float
    """The least curvature, up to the domain size."""
    D: float
    """The greatest slope in the surprisal, up to the domain size."""
    c: float
    """The least constant for which the loss is at most c / sqrt(q)."""
    caveat: str = "This is numerical evidence, not proof: only finitely many cases were tried."
    """What the findings are worth."""

    def __str__(self) -> str:
        findings = {name: finding for name, finding in vars(self).items() if isinstance(finding, Finding)}
        lines = [
            f"{name.replace('_', ' ')}: {'yes' if finding else 'no'}; {finding.detail}"
            for name, finding in findings.items()
        ]
        return "\n".join([*lines, f"C = {self.C:.4g}, D = {self.D:.4g}, c = {self.c:.4g}", self.caveat])


def _compute_gap(loss: Loss, p: Array, q: Array) -> float:
    """Return q's expected loss under p less p's own, which is called the gap, or 0 if that is within rounding error."""
    with np.errstate(all="ignore"):
        terms = p[p > 0, None] * np.stack([loss.value(-np.log(values[p > 0])) for values in (q, p)], axis=1)
        changed = p[p > 0] != q[p > 0]
        value = float((terms[changed, 0] - terms[changed, 1]).sum())
    return value if math.isinf(value) or abs(value) > 1e-12 * np.abs(terms[changed]).sum() else 0.0


def _generate_calibrated_pairs() -> Iterator[tuple[Array, Array]]:
    """Yield targets, each with a calibrated candidate that averages two of its outcomes.

    The two hold a mass of every scale, and a third outcome holds the rest.
    """
    for mass in (1.0, *np.geomspace(0.9, 1e-12, 60)):
        for share in (0.25, 0.4, 0.1, 0.01, 0.0):
            p = np.array([share, 1 - share, 0]) * mass
            q = np.array([0.5, 0.5, 0]) * mass
            p[2] = q[2] = 1 - mass
            yield (p[:2], q[:2]) if mass == 1 else (p, q)


def _generate_tempered_pairs() -> Iterator[tuple[Array, Array]]:
    """Yield targets p, each with a candidate that is p raised to a power and normalised."""
    rng = np.random.default_rng(0)
    for p in (np.array([1 / 3, 2 / 3]), np.array([0.5, 0.3, 0.2]), *rng.dirichlet(np.full(4, 0.3), 100)):
        for power in (2.0, 0.5, 1.1, 0.9, 1.01, 0.99):
            yield p, p**power / (p**power).sum()


def _find_counterexample(loss: Loss, pairs: Iterator[tuple[Array, Array]], kind: str) -> Finding:
    """Return a finding with the first pair in which q beats p, if there is one. `kind` is what to call q."""
    for p, q in pairs:
        if (value := _compute_gap(loss, p, q)) < 0:
            detail = (
                f"for p = {p.round(6).tolist()}, the {kind} q = {q.round(6).tolist()} beats the truth by {-value:.3g}"
            )
            return Finding(False, detail, (p.tolist(), q.tolist()))
    return Finding(True, f"no {kind} beat the truth")


def check_loss(loss: LossLike, domain_size: float = 50_000) -> LossCheck:
    """Search for counterexamples to each property of a local loss, and measure its constants.

    Args:
        loss: A local loss or its name.
        domain_size: The number of outcomes up to which the constants C and D are measured.

    >>> found = check_loss("linear")
    >>> found.proper.holds, found.calibrated_proper.holds
    (False, True)
    """
    definition = find_loss(loss)
    definition.require_local("be checked as a local loss; it is proper by construction")
    min_curvature, max_slope = _measure_derivatives(definition, build_setting(loss, domain_size).log_size)
    calibrated = _find_counterexample(definition, _generate_calibrated_pairs(), "calibrated candidate")
    if calibrated:
        proper = _find_counterexample(definition, _generate_tempered_pairs(), "candidate")
        strong = _check_strong_properness(definition, min_curvature)
    else:
        proper = strong = calibrated  # One counterexample refutes all three.
    with np.errstate(all="ignore"):
        values = definition.value(_SURPRISALS)
        value_at_zero = float(definition.value(0.0))
    return LossCheck(
        proper=proper,
        calibrated_proper=calibrated,
        strongly_proper=strong,
        concentrating=_check_concentration(values, value_at_zero),
        C=max(min_curvature, 0.0),
        D=max_slope,
        c=_measure_growth(values, value_at_zero),
    )


def _measure_derivatives(loss: Loss, log_size: float) -> tuple[float, float]:
    """Return the least curvature and the greatest slope of a loss, on a grid of surprisals up to `log_size`."""
    grid = np.geomspace(1e-3, log_size, 400)
    with np.errstate(all="ignore"):
        slope = loss.slope(grid)
        # With g the loss in the surprisal s, -z^2 f''(z) = g'(s) - g''(s). A difference lost in rounding counts as 0.
        step = 1e-2 * np.minimum(grid, 1)
        curvature = slope - (loss.slope(grid + step) - loss.slope(grid - step)) / (2 * step)
        curvature = np.where(np.abs(curvature) > 1e-4 * np.abs(slope), curvature, 0.0)
    slope_at_zero = loss.slope(0.0)
    max_slope = float(max(np.nanmax(slope), slope_at_zero)) if np.isfinite(slope_at_zero) else math.inf
    return float(np.nanmin(curvature)), max_slope


def _measure_growth(values: Array, value_at_zero: float) -> float:
    """Return the least c for which a loss is at most c / sqrt(q), from its values at `_SURPRISALS` and at 0.

    It is infinite if the loss times sqrt(q) is positive and still rising at the last surprisal.
    """
    shift = min(value_at_zero, 0) if math.isfinite(value_at_zero) else 0  # so that the loss starts at 0 or more
    with np.errstate(all="ignore"):
        ratio = (values - shift) * np.exp(-_SURPRISALS / 2)
    has_levelled_off = ratio[-1] <= ratio[-2] * (1 + 1e-9) or ratio[-1] <= 0
    return float(np.nanmax(ratio)) if has_levelled_off else math.inf


def _check_strong_properness(loss: Loss, min_curvature: float) -> Finding:
    """Return whether a calibrated candidate's excess loss over the truth grows with its L1 distance from the truth.

    If it does not, the counterexample is the pair with the least excess loss for its squared distance.
    """
    if min_curvature > 0:
        detail = f"a calibrated candidate's gap grows with its distance, with curvature at least {min_curvature:.3g}"
        return Finding(True, detail)
    p, q = min(
        _generate_calibrated_pairs(), key=lambda pair: _compute_gap(loss, *pair) / np.abs(pair[0] - pair[1]).sum() ** 2
    )
    distance = np.abs(p - q).sum()
    detail = f"a calibrated candidate at distance {distance:.3g} has a gap of only {_compute_gap(loss, p, q):.3g}"
    return Finding(False, detail, (p.tolist(), q.tolist()))


def _check_concentration(values: Array, value_at_zero: float) -> Finding:
    """Return whether polylog(N) samples estimate a loss, from its values at `_SURPRISALS` and at 0.

    A counterexample is the truth as its own candidate, with outcomes that are too rare to be drawn.
    """
    if not math.isfinite(value_at_zero):
        p = [1 - 1e-12, 1e-12]
        detail = "it is unbounded near q = 1, so no sample size holds for all calibrated candidates"
        return Finding(False, detail, (p, p))
    with np.errstate(all="ignore"):
        # This is the k for which the loss grows like (1/q) ** k, between the surprisals 30 and 60.
        power = np.log(np.abs(values[-1] / values[np.searchsorted(_SURPRISALS, 30)])) / 30
    if np.isfinite(values).all() and not power > 0.1:
        return Finding(True, "it grows no faster than a power of the surprisal, so polylog(N) samples do")
    p = [0.9, *[1e-5] * 10_000]
    detail = f"it grows like (1/q)^{power:.2g}, so a thin tail decides it and samples must grow as a power of N"
    return Finding(False, detail, (p, p))
