"""Fitting under any loss that is concave in the surprisal, by repeated weighted maximum-likelihood fits."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from calibrant._base.arrays import Array, Column, as_labels, as_weights, factorise
from calibrant._base.errors import CalibrantError, check_integer, quote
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


def fit(
    fitter: Callable[[Any, Array], M],
    outcomes: Column,
    weights: Column | None = None,
    *,
    loss: LossLike = "log",
    iterations: int = 200,
) -> tuple[M, FitReport]:
    """Fit a model of your own under any loss that is concave in the surprisal, and return it with a report.

    Args:
        fitter: The model's weighted maximum-likelihood fit, which is called as `fitter(outcomes, weights)`.
        outcomes: The training data.
        weights: A weight for each outcome. By default they are equal.
        loss: The loss to lower. It never rises between iterations.
        iterations: The most refits after the first fit.

    >>> from calibrant import Table
    >>> model, report = fit(Table, ["a", "b", "c"], [4, 3, 3], loss="box-cox:0.5")
    >>> np.exp(model.log_prob(["a"])).round(2).tolist(), report.converged
    ([0.47], True)
    """
    check_integer("iterations", iterations, 0)
    labels, mass = validate_training_data(outcomes, weights)
    data = labels.tolist()

    def refit(reweighted: Array) -> tuple[M, Array]:
        model = fitter(data, reweighted)
        return model, log_probs(model, data)

    return majorise_minimise(refit, labels, mass, loss=validate_training_loss(loss), iterations=iterations)


def validate_training_data(outcomes: Column, weights: Column | None) -> tuple[Array, Array]:
    """Return the outcomes that have a positive weight, and their weights."""
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there is no data to fit; give at least one outcome")
    mass = np.ones(len(labels)) if weights is None else as_weights(weights, "weights", len(labels))
    return (labels, mass) if mass.all() else (labels[mass > 0], mass[mass > 0])


def validate_training_loss(name: LossLike) -> Loss:
    """Return the loss, or refuse one that reweighting cannot lower: one that is non-local or not concave."""
    loss = find_loss(name)
    loss.require_local("be fitted by reweighting the data; it is proper, so fit under log")
    if not loss.is_concave_in_surprisal():
        raise CalibrantError(
            f"cannot fit under {loss.name}: it is not concave in the surprisal, so its tangent is no upper bound and "
            "reweighting need not lower it. Fit under log and evaluate under this loss"
        )
    return loss


def majorise_minimise(
    refit: Callable[[Array], tuple[M, Array]], labels: Array, weights: Array, *, loss: Loss, iterations: int
) -> tuple[M, FitReport]:
    """Lower a loss by reweighting the data. `refit(weights)` gives a model and its log-probability of each outcome.

    The loss g is concave in the surprisal s, so it lies below its tangent, and a fit with each weight multiplied by
    g'(s) cannot raise the mean of g(s). Steps are lengthened while that pays, and taken only if they lower the loss.
    """
    total = weights.sum()

    def fit_tilted(tilt: Array) -> tuple[M, Array, float]:
        """Return the fit with the weights multiplied by exp(tilt), its log-probabilities, and its mean loss."""
        scaled = weights * np.exp(tilt - tilt.max())
        model, logprob = refit(scaled * (total / scaled.sum()))
        return model, logprob, float(np.einsum("i,i", weights, loss.value(np.maximum(-logprob, 0.0))) / total)

    tilt = np.zeros(len(weights))
    model, logprob, initial_loss = fit_tilted(tilt)
    initial_logprob = logprob
    objective = [initial_loss]
    converged = loss.proper  # under log loss the plain fit is already the best
    step_size = 1.0
    while not converged and len(objective) <= iterations and math.isfinite(objective[-1]):
        slopes = loss.slope(np.maximum(-logprob, 0.0))
        if not (np.isfinite(slopes).all() and slopes.any()):
            converged = True
            break
        tangent_tilt = np.log(np.maximum(slopes, np.finfo(float).tiny))
        new_tilt = tilt + step_size * (tangent_tilt - tilt)
        new_model, new_logprob, new_loss = fit_tilted(new_tilt)
        if step_size > 1 and not new_loss < objective[-1]:
            step_size = 1.0
            new_tilt = tangent_tilt
            new_model, new_logprob, new_loss = fit_tilted(new_tilt)
        converged = not objective[-1] - new_loss > _TOLERANCE * max(abs(initial_loss), 1e-3)
        if new_loss < objective[-1]:
            model, logprob, tilt = new_model, new_logprob, new_tilt
            objective.append(new_loss)
        step_size = min(step_size * 1.3, 1.7)
    collapsed = _check_collapse(labels, weights, before=initial_logprob, after=logprob, loss=loss)
    if not converged and not collapsed:
        warnings.warn(f"the fit under {loss.name} had not converged after {iterations} iterations", stacklevel=3)
    return model, FitReport(loss.name, tuple(objective), converged=converged, collapsed=collapsed)


def _check_collapse(labels: Array, weights: Array, *, before: Array, after: Array, loss: Loss) -> bool:
    """Return whether a fit collapsed onto one outcome, from the log-probabilities of the plain fit and the last.

    It did if that outcome has half the mass or more, and the others keep at most a third of what they had in the data
    or the plain fit, whichever is less. That gives a warning. Under a loss that is unbounded below it is an error, and
    so is a mass above 0.999.
    """
    top = int(np.argmax(after))
    if loss.proper or after[top] < math.log(0.5):
        return False
    _, codes = factorise(labels)
    data_share = weights[codes == codes[top]].sum() / weights.sum()
    model_share = math.exp(after[top])
    diverges = loss.unbounded_below and model_share > 0.999
    others_keep_a_third = 1 - model_share > (1 - max(data_share, math.exp(before[top]))) / 3
    if others_keep_a_third and not diverges:
        return False
    message = (
        f"the fit under {loss.name} collapsed onto {quote(labels[top])}, which has {data_share:.1%} of the data and "
        f"{model_share:.1%} of the model"
    )
    if loss.unbounded_below:
        raise CalibrantError(f"{message}; use shifted-loglog, as {loss.name} is unbounded below")
    alternative = "a loss nearer to log, such as box-cox:0.05" if loss.name == "shifted-loglog" else "shifted-loglog"
    warnings.warn(f"{message}; use {alternative}", stacklevel=4)
    return True
