"""Numerical evidence on a loss of one's own, with counterexamples where a property fails."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._core.losses import Loss, LossLike, loss as find_loss
from calibrant.theory._bounds import setting_of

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
    """A calibrated candidate's gap grows with its distance from the truth."""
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
        findings = {name: item for name, item in vars(self).items() if isinstance(item, Finding)}
        lines = [
            f"{name.replace('_', ' ')}: {'yes' if item else 'no'}; {item.detail}" for name, item in findings.items()
        ]
        return "\n".join([*lines, f"C = {self.C:.4g}, D = {self.D:.4g}, c = {self.c:.4g}", self.caveat])


def _gap(loss: Loss, p: Array, q: Array) -> float:
    """The gap, or 0 if it is within rounding error of that."""
    with np.errstate(all="ignore"):
        terms = p[p > 0, None] * np.stack([loss.value(-np.log(values[p > 0])) for values in (q, p)], axis=1)
        changed = p[p > 0] != q[p > 0]
        value = float((terms[changed, 0] - terms[changed, 1]).sum())
    return value if math.isinf(value) or abs(value) > 1e-12 * np.abs(terms[changed]).sum() else 0.0


def _calibrated_pairs() -> Iterator[tuple[Array, Array]]:
    """Two outcomes averaged, at every scale, with the rest of the mass on a third."""
    for mass in (1.0, *np.geomspace(0.9, 1e-12, 60)):
        for share in (0.25, 0.4, 0.1, 0.01, 0.0):
            p, q = np.array([share, 1 - share, 0]) * mass, np.array([0.5, 0.5, 0]) * mass
            p[2] = q[2] = 1 - mass
            yield (p[:2], q[:2]) if mass == 1 else (p, q)


def _any_pairs() -> Iterator[tuple[Array, Array]]:
    """Targets against sharpened and flattened copies."""
    rng = np.random.default_rng(0)
    for p in (np.array([1 / 3, 2 / 3]), np.array([0.5, 0.3, 0.2]), *rng.dirichlet(np.full(4, 0.3), 100)):
        for power in (2.0, 0.5, 1.1, 0.9, 1.01, 0.99):
            yield p, p**power / (p**power).sum()


def _search(loss: Loss, pairs: Iterator[tuple[Array, Array]], kind: str) -> Finding:
    for p, q in pairs:
        if (value := _gap(loss, p, q)) < 0:
            detail = (
                f"for p = {p.round(6).tolist()}, the {kind} q = {q.round(6).tolist()} beats the truth by {-value:.3g}"
            )
            return Finding(False, detail, (p.tolist(), q.tolist()))
    return Finding(True, f"no {kind} beat the truth")


def check_loss(loss: LossLike, domain_size: float = 50_000) -> LossCheck:
    """Search for counterexamples to each property of a local loss, and measure its constants.

    >>> found = check_loss("linear")
    >>> found.proper.holds, found.calibrated_proper.holds
    (False, True)
    """
    found = find_loss(loss)
    found.require_local("be checked as a local loss; it is proper by construction")
    log_size = setting_of(loss, domain_size, 0.0, 1.0).log_size
    grid = np.geomspace(1e-3, log_size, 400)
    with np.errstate(all="ignore"):
        slope = found.slope(grid)
        # -z^2 f''(z) = g'(s) - g''(s). A difference that is lost in rounding counts as 0.
        step = 1e-2 * np.minimum(grid, 1)
        curvature = slope - (found.slope(grid + step) - found.slope(grid - step)) / (2 * step)
        curvature = np.where(np.abs(curvature) > 1e-4 * np.abs(slope), curvature, 0.0)
        values = found.value(_SURPRISALS)
        lowest = float(found.value(0.0))
        ratio = (values - (min(lowest, 0) if math.isfinite(lowest) else 0)) * np.exp(-_SURPRISALS / 2)
    C = float(np.nanmin(curvature))
    D = math.inf if not np.isfinite(found.slope(0.0)) else float(max(np.nanmax(slope), found.slope(0.0)))
    c = float(np.nanmax(ratio)) if ratio[-1] <= ratio[-2] * (1 + 1e-9) or ratio[-1] <= 0 else math.inf

    calibrated = _search(found, _calibrated_pairs(), "calibrated candidate")
    proper = _search(found, _any_pairs(), "candidate") if calibrated else calibrated
    if not calibrated:
        strong = calibrated
    elif C > 0:
        strong = Finding(True, f"a calibrated candidate's gap grows with its distance, with curvature at least {C:.3g}")
    else:
        p, q = min(_calibrated_pairs(), key=lambda pair: _gap(found, *pair) / np.abs(pair[0] - pair[1]).sum() ** 2)
        distance, gap = np.abs(p - q).sum(), _gap(found, p, q)
        detail = f"a calibrated candidate at distance {distance:.3g} has a gap of only {gap:.3g}"
        strong = Finding(False, detail, (p.tolist(), q.tolist()))
    return LossCheck(proper, calibrated, strong, _concentrating(found, lowest, values), max(C, 0.0), D, c)


def _concentrating(loss: Loss, lowest: float, values: Array) -> Finding:
    """Whether polylog(N) samples do. The witness is the truth itself, with one outcome too rare to be drawn."""
    with np.errstate(all="ignore"):
        power = np.log(np.abs(values[-1] / values[np.searchsorted(_SURPRISALS, 30)])) / 30
    if math.isfinite(lowest) and np.isfinite(values).all() and not power > 0.1:
        return Finding(True, "it grows no faster than a power of the surprisal, so polylog(N) samples do")
    if not math.isfinite(lowest):
        p = [1 - 1e-12, 1e-12]
        return Finding(
            False, "it is unbounded near q = 1, so no sample size holds for all calibrated candidates", (p, p)
        )
    p = [0.9, *[1e-5] * 10_000]
    detail = f"it grows like (1/q)^{power:.2g}, so a thin tail decides it and samples must grow as a power of N"
    return Finding(False, detail, (p, p))
