"""A fitted estimator's output as logits."""

from typing import Any

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError


def logits_of(estimator: Any, features: Any, classes: Array) -> Array:
    """With a column for each of `classes`, which are sorted. Those that it never saw have probability 0."""
    if hasattr(estimator, "predict_proba"):
        own = log(np.asarray(estimator.predict_proba(features), np.float64))
    elif hasattr(estimator, "decision_function"):
        own = np.asarray(estimator.decision_function(features), np.float64)
        own = np.column_stack((np.zeros(len(own)), own)) if own.ndim == 1 else own
    else:
        raise CalibrantError(
            f"a {type(estimator).__name__} has no predict_proba or decision_function; give a classifier with one"
        )
    if own.shape[1:] != (len(estimator.classes_),):
        raise CalibrantError(f"the estimator's output has shape {own.shape}; give one with a column for each class")
    logits = np.full((len(own), len(classes)), -np.inf)
    logits[:, np.searchsorted(classes, estimator.classes_)] = own
    return logits
