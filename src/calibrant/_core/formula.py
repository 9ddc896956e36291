"""The record behind a `Loss`: a function g of the surprisal s = ln(1/q), with the constants of its guarantees."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from calibrant._base.arrays import Array, is_tensor, namespace
from calibrant._base.errors import CalibrantError

if TYPE_CHECKING:
    from torch import Tensor

Curve: TypeAlias = Callable[[Any], Any]  # elementwise, on numbers, arrays and tensors alike
V = TypeVar("V", float, Array, "Tensor")
_GRID = np.geomspace(1e-4, 200, 600)


@dataclass(frozen=True)
class BoundConstants:
    """What the bounds need to know of f(z) = g(ln z). Each function takes L = ln z, so that z may be astronomical."""

    curvature: Callable[[float], float]  # C: non-increasing, and at most -z^2 f''(z)
    sharp: Callable[[float], float] | None  # C*: such a C whose reciprocal is concave in z
    slope: Callable[[float, float], float]  # D at L, valid from the model's least surprisal (the second argument) on
    growth: float  # c: the least constant with f(z) + offset <= c sqrt(z)
    offset: float = 0.0  # added to make the loss non-negative


@dataclass(frozen=True)
class PowerSumTerm:
    """The term that makes a loss non-local: `factor` times the sum of q ** `exponent` over all outcomes."""

    factor: float
    exponent: float


@dataclass(frozen=True)
class Formula:
    """A loss. `function` and `derivative` take the log-probability; a user's own loss has only those."""

    name: str
    function: Curve
    derivative: Curve | None = None
    constants: BoundConstants | None = None
    proper: bool = False
    pooled: PowerSumTerm | None = None
    advice: str | None = None  # when to pick it, which every built-in loss says

    def value(self, surprisal: V) -> V:
        """g(s); for a non-local loss, its local part."""
        return quietly(self.function, 0.0 - surprisal)

    def slope(self, surprisal: V) -> V:
        """g'(s)."""
        if self.derivative is not None:
            return 0.0 - quietly(self.derivative, 0.0 - surprisal)
        step = 1e-5 * (namespace(surprisal).clip(surprisal, 1e-4, 1.0) + 1e-4 * surprisal)
        below = namespace(surprisal).clip(surprisal - step, 0.0, None)
        return quietly(lambda s: (self.value(s + step) - self.value(below)) / (s + step - below), surprisal)

    @property
    def is_log(self) -> bool:
        """Whether this is log loss, the one local loss that is proper without calibration."""
        return self.proper and self.pooled is None

    @property
    def unbounded_below(self) -> bool:
        """Whether it falls without limit as q nears 1, as loglog does."""
        return bool(self.value(0.0) == -math.inf)

    def require_local(self, purpose: str) -> None:
        if self.pooled:
            raise CalibrantError(f"{self.name} depends on every outcome's probability, so it cannot {purpose}")

    def concave_in_surprisal(self) -> bool:
        """Whether g rises ever more slowly, on a grid. Majorise-minimise needs it."""
        slope = self.slope(_GRID)
        return bool((slope >= 0).all()) and _never_rises(slope)

    def calibrated_proper(self) -> bool:
        """Whether f is non-decreasing and concave, on a grid: f'(z) is g'(s) exp(-s)."""
        slope = self.slope(_GRID)
        return bool((slope >= 0).all()) and _never_rises(slope * np.exp(-_GRID))


def _never_rises(values: Array) -> bool:
    usable = values[np.isfinite(values)]
    return bool((np.diff(usable) <= 1e-4 * np.abs(usable[:-1]) + 1e-9).all())


def quietly(function: Curve, values: V) -> V:
    """Infinite losses are results, so NumPy is not to warn of them."""
    if is_tensor(values):
        return cast(V, function(values))
    with np.errstate(all="ignore"):
        return cast(V, function(np.asarray(values, np.float64)))
