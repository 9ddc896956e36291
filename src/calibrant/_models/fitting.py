"""Fitting any model that has a weighted maximum-likelihood fit under any loss that is concave in the surprisal."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from calibrant._base.arrays import Array, Column, as_labels, as_weights, factorise
from calibrant._base.errors import CalibrantError, check_whole, quote
from calibrant._core.losses import Loss, LossLike, loss as find_loss
from calibrant._models.protocols import log_probs

M = TypeVar("M")
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class FitReport:
    """How a fit went."""

    loss: str
    """The name of the loss that was lowered."""
    objective: tuple[float, ...]
    """The training loss after the first, plain fit and after each accepted refit."""
    converged: bool
    """Whether it stopped because the loss had stopped falling."""
    collapsed: bool = False
    """Whether the model put nearly all its mass on one outcome, which losses far from log can reward."""


def training_data(outcomes: Column, weights: Column | None) -> tuple[Array, Array]:
    """The outcomes that have weight, with their checked weights."""
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there is no data to fit; give at least one outcome")
    mass = np.ones(len(labels)) if weights is None else as_weights(weights, "weights", len(labels))
    return (labels, mass) if mass.all() else (labels[mass > 0], mass[mass > 0])


def fittable(name: LossLike) -> Loss:
    """The loss, if majorise-minimise can lower it."""
    loss = find_loss(name)
    loss.require_local("be fitted by reweighting the data; it is proper, so fit under log")
    if not loss.concave_in_surprisal():
        raise CalibrantError(
            f"cannot fit under {loss.name}: it is not concave in the surprisal, so its tangent is no upper bound and "
            "reweighting need not lower it. Fit under log and evaluate under this loss"
        )
    return loss


def minimise(
    refit: Callable[[Array], tuple[M, Array]], labels: Array, weights: Array, loss: Loss, iterations: int
) -> tuple[M, FitReport]:
    """Majorise-minimise. `refit(weights)` gives a model and its log-probability of each outcome.

    A concave g lies below its tangent, so a fit with weights p g'(s) cannot raise the mean of g(s). Steps are
    lengthened while that pays, and one that does not lower the loss is never taken.
    """
    total = weights.sum()

    def attempt(tilt: Array) -> tuple[M, Array, float, Array]:
        scaled = weights * np.exp(tilt - tilt.max())
        model, logprob = refit(scaled * (total / scaled.sum()))
        return model, logprob, float(np.einsum("i,i", weights, loss.value(np.maximum(-logprob, 0.0))) / total), tilt

    model, logprob, value, tilt = attempt(np.zeros(len(weights)))
    first, objective, converged, reach = logprob, [value], loss.proper, 1.0
    while not converged and len(objective) <= iterations and math.isfinite(objective[-1]):
        slopes = loss.slope(np.maximum(-logprob, 0.0))
        if not (np.isfinite(slopes).all() and slopes.any()):
            converged = True
            break
        wanted = np.log(np.maximum(slopes, np.finfo(float).tiny))
        step = attempt(tilt + reach * (wanted - tilt))
        if reach > 1 and not step[2] < objective[-1]:
            reach, step = 1.0, attempt(wanted)
        if step[2] < objective[-1]:
            model, logprob, value, tilt = step
        converged = not objective[-1] - step[2] > _TOLERANCE * max(abs(objective[0]), 1e-3)
        if value < objective[-1]:
            objective.append(value)
        reach = min(reach * 1.3, 1.7)
    report = FitReport(loss.name, tuple(objective), converged, _collapsed(labels, weights, first, logprob, loss))
    if not converged and not report.collapsed:
        warnings.warn(f"the fit under {loss.name} had not converged after {iterations} iterations", stacklevel=3)
    return model, report


def _collapsed(labels: Array, weights: Array, first: Array, last: Array, loss: Loss) -> bool:
    top = int(np.argmax(last))
    if loss.proper or last[top] < math.log(0.5):
        return False
    _, codes = factorise(labels)
    share, q = weights[codes == codes[top]].sum() / weights.sum(), math.exp(last[top])
    unbounded = loss.unbounded_below
    if not (unbounded and q > 0.999) and 1 - q > (1 - max(share, math.exp(first[top]))) / 3:
        return False
    message = (
        f"the fit under {loss.name} collapsed onto {quote(labels[top])}, which has {share:.1%} of the data and "
        f"{q:.1%} of the model"
    )
    if unbounded:
        raise CalibrantError(f"{message}; use shifted-loglog, as {loss.name} is unbounded below")
    other = "a loss nearer to log, such as box-cox:0.05" if loss.name == "shifted-loglog" else "shifted-loglog"
    warnings.warn(f"{message}; use {other}", stacklevel=4)
    return True


def fit(
    fitter: Callable[[Any, Array], M],
    outcomes: Column,
    weights: Column | None = None,
    *,
    loss: LossLike = "log",
    iterations: int = 200,
) -> tuple[M, FitReport]:
    """Fit a model of your own under `loss`, given `fitter(outcomes, weights)`, its weighted maximum-likelihood fit.

    Returns the model and a report. The loss must be concave in the surprisal, and never rises between iterations.

    >>> from calibrant import Table
    >>> model, report = fit(Table, ["a", "b", "c"], [4, 3, 3], loss="box-cox:0.5")
    >>> np.exp(model.log_prob(["a"])).round(2).tolist(), report.converged
    ([0.47], True)
    """
    check_whole("iterations", iterations, 0)
    labels, mass = training_data(outcomes, weights)
    data = labels.tolist()

    def refit(reweighted: Array) -> tuple[M, Array]:
        model = fitter(data, reweighted)
        return model, log_probs(model, data)

    return minimise(refit, labels, mass, fittable(loss), iterations)
