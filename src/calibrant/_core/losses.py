"""`Loss`, and every built-in loss, written once as a function g of the surprisal s = ln(1/q).

Here q is the model's probability of the observed outcome. `0.0 - x` is written for `-x`, so that 0 never becomes -0.0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from calibrant._base.arrays import Array, Column, array_namespace, as_array, is_tensor, refuse_where
from calibrant._base.errors import CalibrantError, quote

if TYPE_CHECKING:
    from torch import Tensor

Curve: TypeAlias = Callable[[Any], Any]  # elementwise, on numbers, arrays and tensors alike
V = TypeVar("V", float, Array, "Tensor")
_SURPRISAL_GRID = np.geomspace(1e-4, 200, 600)


@dataclass(frozen=True)
class BoundConstants:
    """What the bounds need to know of f(z) = g(ln z). Each function takes L = ln z, so that z may be astronomical."""

    curvature: Callable[[float], float]  # C: non-increasing, and at most -z^2 f''(z)
    sharp: Callable[[float], float] | None  # C*: such a C whose reciprocal is concave in z
    slope: Callable[[float, float], float]  # D: bounds g' from the model's least surprisal (2nd argument) up to L
    growth: float  # c: the least constant with f(z) + offset <= c sqrt(z)
    offset: float = 0.0  # added to make the loss non-negative


@dataclass(frozen=True)
class PowerSumTerm:
    """The term that makes a loss non-local: `factor` times the sum of q ** `exponent` over all outcomes."""

    factor: float
    exponent: float


class Loss:
    """A loss of one natural-log probability, elementwise on NumPy arrays and torch tensors.

    Built-in losses come from `calibrant.loss`.

    Args:
        name: What the loss is called in results.
        function: The loss of a log-probability.
        derivative: Its derivative with respect to that log-probability. By default it is found by central differences.

    >>> cubic = Loss("cube-root", lambda logprob: -np.exp(logprob / 3))
    >>> float(cubic(0.0))
    -1.0
    """

    # Only built-in losses have these.
    constants: BoundConstants | None = None
    proper: bool = False
    power_sum_term: PowerSumTerm | None = None
    advice: str | None = None  # when to pick the loss

    def __init__(self, name: str, function: Curve, derivative: Curve | None = None) -> None:
        self._name = name
        self._function = function
        self._derivative = derivative

    @property
    def name(self) -> str:
        """What the loss is called in results."""
        return self._name

    def __repr__(self) -> str:
        return f"Loss({self.name!r})"

    def __call__(self, logprob: Any) -> Any:
        """Return the loss of each log-probability."""
        return self.value(self._surprisal(logprob))

    def derivative(self, logprob: Any) -> Any:
        """Return the derivative of the loss with respect to each log-probability."""
        return 0.0 - self.slope(self._surprisal(logprob))

    def _surprisal(self, logprob: Column) -> Any:
        """Return minus the log-probabilities. Refuse a non-local loss and, except in a tensor, an invalid value."""
        self.require_local("be computed from one log-probability; evaluate it on a table or on logits")
        if is_tensor(logprob):
            return 0.0 - logprob
        values = as_array(logprob).astype(np.float64, copy=False)
        refuse_where(~(values.ravel() <= 0), values.ravel(), "logprob", "a natural-log probability is at most 0")
        return 0.0 - values

    def is_same_as(self, other: Loss) -> bool:
        """Return whether two losses of one name are known to be the same function."""
        return self._function == other._function or (isinstance(self, _BuiltIn) and isinstance(other, _BuiltIn))

    def value(self, surprisal: V) -> V:
        """Return the loss g(s) of each surprisal s. For a non-local loss it is the local part."""
        return self.value_at_logprob(0.0 - surprisal)

    def value_at_logprob(self, logprob: V) -> V:
        """Return the same as `value`, given log-probabilities that are known to be valid."""
        return _apply_quietly(self._function, logprob)

    def slope(self, surprisal: V) -> V:
        """Return the derivative g'(s) at each surprisal s, by central differences if none was given."""
        if self._derivative is not None:
            return 0.0 - _apply_quietly(self._derivative, 0.0 - surprisal)
        # The step shrinks towards s = 0, where g may be steep, and grows with a large s, to outlast rounding.
        step = 1e-5 * (array_namespace(surprisal).clip(surprisal, 1e-4, 1.0) + 1e-4 * surprisal)
        below = array_namespace(surprisal).clip(surprisal - step, 0.0, None)
        return _apply_quietly(lambda s: (self.value(s + step) - self.value(below)) / (s + step - below), surprisal)

    @property
    def is_log(self) -> bool:
        """Whether this is log loss, the one local loss that is proper without calibration."""
        return self.proper and self.power_sum_term is None

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that it can be, as far as that is known."""
        return -math.inf, math.inf

    @property
    def unbounded_below(self) -> bool:
        """Whether it falls without limit as q nears 1, as loglog does."""
        return bool(self.value(0.0) == -math.inf)

    def require_local(self, purpose: str) -> None:
        """Refuse a non-local loss. `purpose` ends the sentence "it cannot ..."."""
        if self.power_sum_term:
            raise CalibrantError(f"{self.name} depends on every outcome's probability, so it cannot {purpose}")

    def is_concave_in_surprisal(self) -> bool:
        """Return whether g is non-decreasing and concave, as checked on a grid. Fitting by reweighting needs it."""
        slope = self.slope(_SURPRISAL_GRID)
        return bool((slope >= 0).all()) and _is_non_increasing(slope)

    def calibrated_proper(self) -> bool:
        """Return whether the loss is proper among calibrated models, as checked on a grid.

        It is if f(z) = g(ln z) is non-decreasing and concave. Its derivative f'(z) is g'(s) exp(-s).
        """
        slope = self.slope(_SURPRISAL_GRID)
        return bool((slope >= 0).all()) and _is_non_increasing(slope * np.exp(-_SURPRISAL_GRID))


def _is_non_increasing(values: Array) -> bool:
    """Return whether the finite values never rise, allowing for the error of a numerical derivative."""
    usable = values[np.isfinite(values)]
    return bool((np.diff(usable) <= 1e-4 * np.abs(usable[:-1]) + 1e-9).all())


def _apply_quietly(function: Curve, values: V) -> V:
    """Apply a function without NumPy's warnings, as an infinite loss is a valid result."""
    if is_tensor(values):
        return cast(V, function(values))
    with np.errstate(all="ignore"):
        return cast(V, function(np.asarray(values, np.float64)))


DEFAULT_LOSSES = ("log", "shifted-loglog", "linear")
_SurprisalCurve: TypeAlias = Callable[[Any, ModuleType], Any]  # of s, and of xp: its library, NumPy or torch


LossLike: TypeAlias = str | Loss


class _BuiltIn(Loss):
    """Built-in losses hold lambdas, so they are pickled by name."""

    def __reduce__(self) -> tuple[object, ...]:
        return loss, (self.name,)

    @property
    def bounds(self) -> tuple[float, float]:
        """A local loss rises with the surprisal, and no non-local one is negative."""
        return (0.0, math.inf) if self.power_sum_term else (float(self.value(0.0)), float(self.value(math.inf)))


def _define(
    name: str,
    *,
    g: _SurprisalCurve,
    slope: _SurprisalCurve,
    advice: str,
    constants: BoundConstants | None = None,
    proper: bool = False,
    power_sum_term: PowerSumTerm | None = None,
) -> Loss:
    """Return a built-in loss, given its value g(s) and its slope g'(s). One with a `power_sum_term` is proper."""
    built_in = _BuiltIn(
        name,
        function=lambda logprob: g(0.0 - logprob, array_namespace(logprob)),
        derivative=lambda logprob: 0.0 - slope(0.0 - logprob, array_namespace(logprob)),
    )
    built_in.constants = constants
    built_in.proper = proper or power_sum_term is not None
    built_in.power_sum_term = power_sum_term
    built_in.advice = advice
    return built_in


def _log(name: str) -> Loss:
    """Return the loss g(s) = s = ln(1/q)."""
    advice = "The default: proper without calibration, and most sensitive to the tail."
    constants = BoundConstants(curvature=lambda _: 1.0, sharp=lambda _: 1.0, slope=lambda *_: 1.0, growth=2 / math.e)
    return _define(
        name, g=lambda s, _: s, slope=lambda s, xp: xp.ones_like(s), advice=advice, constants=constants, proper=True
    )


def _log_power(name: str, p: float) -> Loss:
    """Return the loss g(s) = s^p."""
    if p == 1:
        return _log(name)
    constants = BoundConstants(
        curvature=lambda L: p * L ** (p - 1) + p * (1 - p) * L ** (p - 2),
        sharp=lambda L: p * L ** (p - 1),
        slope=lambda _, least: p * least ** (p - 1) if least else math.inf,
        growth=(2 * p / math.e) ** p,
    )
    advice = "A dial from log loss (P = 1) towards the head."
    return _define(name, g=lambda s, _: s**p, slope=lambda s, _: p * s ** (p - 1), advice=advice, constants=constants)


def _loglog(name: str) -> Loss:
    """Return the loss g(s) = ln s."""
    constants = BoundConstants(
        curvature=lambda L: (1 + L) / L**2,
        sharp=lambda L: 1 / L,
        slope=lambda _, least: 1 / least if least else math.inf,
        growth=0.2638607706336345,
    )
    advice = "To reproduce the paper; only where no probability exceeds 1/e."
    return _define(name, g=lambda s, xp: xp.log(s), slope=lambda s, _: 1 / s, advice=advice, constants=constants)


def _shifted_loglog(name: str) -> Loss:
    """Return the loss g(s) = ln(1 + s)."""

    def curvature(L: float) -> float:
        return (2 + L) / (1 + L) ** 2

    constants = BoundConstants(curvature=curvature, sharp=curvature, slope=lambda *_: 1.0, growth=0.4350328650470009)
    advice = "When the head matters most and outliers should not decide; needs few samples."
    return _define(
        name, g=lambda s, xp: xp.log1p(s), slope=lambda s, _: 1 / (1 + s), advice=advice, constants=constants
    )


def _squared_log(name: str) -> Loss:
    """Return the loss g(s) = (2 + s)^2."""
    constants = BoundConstants(
        curvature=lambda _: 2.0, sharp=lambda _: 2.0, slope=lambda L, _: 4 + 2 * L, growth=16 / math.e
    )
    advice = "When missing a rare outcome is worse than log loss says."
    return _define(name, g=lambda s, _: (2 + s) ** 2, slope=lambda s, _: 4 + 2 * s, advice=advice, constants=constants)


def _box_cox_constants(a: float, scale: float, offset: float) -> BoundConstants:
    """Return the constants of scale * (1 - q^a) / a, which is `linear`, `root` and `box-cox` up to a shift."""

    def curvature(L: float) -> float:
        return scale * (1 + a) * math.exp(-max(a, 0) * L)

    def slope(L: float, _: float) -> float:
        return scale * float(_apply_quietly(np.exp, -min(a, 0) * L))

    growth = 2 * (1 + 2 * a) ** (-1 - 1 / (2 * a)) if a >= -0.5 else math.inf
    return BoundConstants(
        curvature=curvature, sharp=curvature if a <= 1 else None, slope=slope, growth=scale * growth, offset=offset
    )


def _linear(name: str) -> Loss:
    """Return the loss -q."""
    advice = "The chance that one sample is right; bounded, and blind to the tail."
    return _define(
        name,
        g=lambda s, xp: -xp.exp(-s),
        slope=lambda s, xp: xp.exp(-s),
        advice=advice,
        constants=_box_cox_constants(a=1, scale=1, offset=1),
    )


def _root(name: str) -> Loss:
    """Return the loss -sqrt(q)."""
    advice = "Bounded like linear, but sees further into the tail."
    constants = _box_cox_constants(a=0.5, scale=0.5, offset=1)
    return _define(
        name,
        g=lambda s, xp: -xp.exp(-s / 2),
        slope=lambda s, xp: xp.exp(-s / 2) / 2,
        advice=advice,
        constants=constants,
    )


def _inverse_sqrt(name: str) -> Loss:
    """Return the loss 1 / sqrt(q)."""
    constants = BoundConstants(
        curvature=lambda _: 0.25,
        sharp=lambda _: 0.25,
        slope=lambda L, _: float(_apply_quietly(np.exp, L / 2)) / 2,
        growth=1.0,
    )
    advice = "Small domains only: a few rare outcomes decide it."
    return _define(
        name, g=lambda s, xp: xp.exp(s / 2), slope=lambda s, xp: xp.exp(s / 2) / 2, advice=advice, constants=constants
    )


def _box_cox(name: str, a: float) -> Loss:
    """Return the loss (1 - q^a) / a, or at a = 0 its limit, which is log loss."""
    if a == 0:
        return _log(name)
    advice = "A dial from log (A = 0) to linear (A = 1); for training on noisy labels."
    return _define(
        name,
        g=lambda s, xp: -xp.expm1(-a * s) / a,
        slope=lambda s, xp: xp.exp(-a * s),
        advice=advice,
        constants=_box_cox_constants(a, scale=1, offset=0),
    )


def _tailr(name: str, gamma: float) -> Loss:
    """Return the loss -ln(gamma + (1 - gamma) q) / (1 - gamma).

    Its gradient is log loss's times the weight of the method TaiLr, q / (gamma + (1 - gamma) q).
    """
    return _define(
        name,
        g=lambda s, xp: -xp.log1p((1 - gamma) * xp.expm1(-s)) / (1 - gamma),
        slope=lambda s, xp: xp.exp(-s) / (gamma + (1 - gamma) * xp.exp(-s)),
        advice="A training preset.",
    )


def _quadratic(name: str) -> Loss:
    """Return the non-local loss 1/2 - q + (the sum of q^2 over all outcomes) / 2."""
    advice = "Half the Brier score: proper and bounded, but weak on large domains."
    return _define(
        name,
        g=lambda s, xp: 0.5 - xp.exp(-s),
        slope=lambda s, xp: xp.exp(-s),
        advice=advice,
        power_sum_term=PowerSumTerm(factor=0.5, exponent=2.0),
    )


def _power(name: str, a: float, scale: float = 1.0) -> Loss:
    """Return the non-local loss scale * ((1 - a) q^-a + a * (the sum of q^(1 - a) over all outcomes))."""
    advice = "Strongly proper on any domain without calibration; noisy in the tail."
    factor = scale * (1 - a)
    return _define(
        name,
        g=lambda s, xp: factor * xp.exp(a * s),
        slope=lambda s, xp: factor * a * xp.exp(a * s),
        advice=advice,
        power_sum_term=PowerSumTerm(factor=scale * a, exponent=1 - a),
    )


_PLAIN: dict[str, Callable[[str], Loss]] = {
    "log": _log,
    "loglog": _loglog,
    "shifted-loglog": _shifted_loglog,
    "squared-log": _squared_log,
    "linear": _linear,
    "dft": _linear,
    "root": _root,
    "inverse-sqrt": _inverse_sqrt,
    "quadratic": _quadratic,
    "inverse-root": lambda name: _power(name, a=0.5, scale=2.0),
}
# For each family: its maker, the parameter's range as a test and in words, and a typical value.
_FAMILIES: dict[str, tuple[Callable[[str, float], Loss], Callable[[float], bool], str, float]] = {
    "log-power": (_log_power, lambda p: 0 < p <= 1, "above 0 and at most 1", 0.5),
    "box-cox": (_box_cox, lambda a: -1 < a < math.inf, "above -1", 0.25),
    "power": (_power, lambda a: 0 < a < 1, "strictly between 0 and 1", 0.25),
    "gce": (_box_cox, lambda a: 0 < a <= 1, "above 0 and at most 1", 0.7),
    "tailr": (_tailr, lambda gamma: 1e-12 <= gamma < 1, "from 1e-12 to below 1", 0.1),
}
# Names from the literature on fine-tuning. Each has the gradient of the method that it is named after.
_PRESETS = ("dft", "gce", "tailr")


def list_loss_names() -> list[str]:
    """Return one name for every built-in loss but the presets, with a typical parameter for each family."""
    names = [*_PLAIN, *(f"{family}:{typical}" for family, (*_, typical) in _FAMILIES.items())]
    return [name for name in names if name.partition(":")[0] not in _PRESETS]


def loss(name: LossLike) -> Loss:
    """Return a built-in loss.

    Args:
        name: Its name, such as `log`, `shifted-loglog` or `box-cox:0.7`. A `Loss` is returned as it is.

    >>> float(loss("linear")(np.log(0.25)))
    -0.25
    """
    if isinstance(name, Loss):
        return name
    family, colon, parameter = str(name).strip().lower().replace("_", "-").partition(":")
    if not colon and family in _PLAIN:
        return _PLAIN[family](family)
    if family not in _FAMILIES:
        raise CalibrantError(f"unknown loss {quote(name)}; choose from {', '.join(list_loss_names())}")
    make, is_valid, valid_range, typical = _FAMILIES[family]
    try:
        value = typical if family == "gce" and not colon else float(parameter)  # only gce has a default
    except ValueError:
        value = math.nan
    if not is_valid(value):
        raise CalibrantError(
            f"loss {quote(name)} needs a number {valid_range} after the colon, as in {family}:{typical}"
        )
    return make(f"{family}:{parameter.strip() or value}", value)


def resolve_losses(losses: LossLike | Iterable[LossLike]) -> list[Loss]:
    """Return the losses that some names or `Loss` objects stand for, without repeats."""
    if isinstance(losses, str | Loss):
        losses = [losses]
    by_name: dict[str, Loss] = {}
    for resolved in map(loss, losses):
        if not by_name.setdefault(resolved.name, resolved).is_same_as(resolved):
            raise CalibrantError(f"two different losses are named {quote(resolved.name)}; rename one")
    return list(by_name.values())


def power_sum_exponents(losses: Iterable[Loss]) -> list[float]:
    """Return the k for which these losses need the sum of q ** k over all outcomes."""
    return sorted({loss.power_sum_term.exponent for loss in losses if loss.power_sum_term})
