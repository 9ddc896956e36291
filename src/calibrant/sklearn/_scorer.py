"""Calibrant's losses as scorers for scikit-learn's model selection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.multiclass import unique_labels

from calibrant._base.errors import CalibrantError
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant._jobs.evaluate import evaluate
from calibrant._jobs.from_arrays import from_logits
from calibrant.sklearn._outputs import predict_logits


def scorer(loss: LossLike = "log", *, calibrated: bool | None = None) -> Callable[[Any, Any, Any], float]:
    """Return a `scoring` function for `GridSearchCV` or `cross_val_score`: minus the mean loss, so higher is better.

    A class that a model never saw has probability 0.

    Args:
        loss: A loss or its name.
        calibrated: Whether to judge each model after recalibration, which must be said for an improper loss. Its raw
            value rewards overconfidence. Its calibrated value needs folds with some hundreds of rows outside the
            commonest class, or it favours a model that predicts the same for every row.
    """
    definition = find_loss(loss)
    if calibrated and definition.power_sum_term:
        raise CalibrantError(f"{definition.name} is proper, and has no calibrated form; leave out calibrated")
    if calibrated is None and not definition.proper:
        raise CalibrantError(
            f"raw {definition.name} rewards overconfidence, so a search by it would not pick the best model; use a "
            "proper loss such as log or quadratic, or pass calibrated=True, or calibrated=False for the raw value"
        )
    return _Scorer(loss, bool(calibrated))


@dataclass(frozen=True)
class _Scorer:
    """What `scorer` returns. Unlike a closure, it can be pickled with a search."""

    loss: LossLike
    calibrated: bool

    def _accept_sample_weight(self) -> bool:
        """Return True. A search that is fitted with weights asks this of each scorer in a dictionary."""
        return True

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        if not hasattr(estimator, "predict_proba"):
            raise CalibrantError(
                f"a {type(estimator).__name__} gives no probabilities; wrap it in CalibratedClassifier"
            )
        classes = unique_labels(estimator.classes_, y)
        logits = predict_logits(estimator, X, classes)
        targets = np.searchsorted(classes, np.ravel(y))
        scores = from_logits(logits, targets, sample_weight=sample_weight, spectrum=self.calibrated, losses=self.loss)
        (result,) = evaluate(scores, losses=self.loss).models["model"].losses.values()
        estimate = result.calibrated if self.calibrated else result.raw
        if estimate is None:
            raise CalibrantError(f"{len(targets)} rows are too few for a calibrated loss; use fewer folds, or log loss")
        return -estimate.mean
