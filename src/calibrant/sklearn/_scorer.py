"""Our losses as scores for model selection."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.multiclass import unique_labels

from calibrant._base.errors import CalibrantError
from calibrant._core.losses import LossLike, loss as find_loss
from calibrant._jobs.evaluate import evaluate
from calibrant._logits.scoring import from_logits
from calibrant.sklearn._outputs import logits_of


def scorer(loss: LossLike = "log", *, calibrated: bool = False) -> Callable[[Any, Any, Any], float]:
    """What `GridSearchCV` or `cross_val_score` takes as `scoring`: minus the mean loss, as higher must be better.

    A search under an improper loss picks overconfident models, unless it is `calibrated`, which judges each after
    recalibration and needs folds of some hundreds of rows. A class that a model never saw has probability 0.
    """
    found = find_loss(loss)
    if calibrated and found.pooled:
        raise CalibrantError(f"{found.name} is proper, and has no calibrated form; leave out calibrated")
    if not calibrated and not found.proper:
        warnings.warn(
            f"raw {found.name} rewards overconfidence; to choose a model by it, pass calibrated=True", stacklevel=2
        )
    return _Scorer(loss, calibrated)


@dataclass(frozen=True)
class _Scorer:
    loss: LossLike
    calibrated: bool

    def __call__(self, estimator: Any, X: Any, y: Any) -> float:
        if not hasattr(estimator, "predict_proba"):
            raise CalibrantError(
                f"a {type(estimator).__name__} gives no probabilities; wrap it in CalibratedClassifier"
            )
        classes = unique_labels(estimator.classes_, y)
        logits, targets = logits_of(estimator, X, classes), np.searchsorted(classes, np.ravel(y))
        scores = from_logits(logits, targets, spectrum=self.calibrated, losses=self.loss)
        (found,) = evaluate(scores, losses=self.loss).models["model"].losses.values()
        if (chosen := found.calibrated if self.calibrated else found.raw) is None:
            raise CalibrantError(f"{len(targets)} rows are too few for a calibrated loss; use fewer folds, or log loss")
        return -chosen.mean
