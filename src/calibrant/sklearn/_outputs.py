"""A fitted estimator's output as logits."""

from typing import Any

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError


def predict_logits(estimator: Any, features: Any, classes: Array) -> Array:
    """Return an estimator's logits, with a column for each of the sorted `classes`. One that it never saw gets -inf."""
    if hasattr(estimator, "predict_proba"):
        outputs = log(np.asarray(estimator.predict_proba(features), np.float64))
        if np.isneginf(outputs).any() and hasattr(estimator, "predict_log_proba"):  # The zeros may be an underflow.
            with np.errstate(divide="ignore"):
                outputs = np.asarray(estimator.predict_log_proba(features), np.float64)
    elif hasattr(estimator, "decision_function"):
        parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        is_pairwise = any(
            name.endswith("decision_function_shape") and value == "ovo" for name, value in parameters.items()
        )
        if is_pairwise and len(estimator.classes_) > 2:
            raise CalibrantError('the estimator scores pairs of classes; give it decision_function_shape="ovr"')
        outputs = np.asarray(estimator.decision_function(features), np.float64)
        if outputs.ndim == 1:  # With two classes, it is the second one's margin over the first.
            outputs = np.column_stack((np.zeros(len(outputs)), outputs))
    else:
        raise CalibrantError(
            f"a {type(estimator).__name__} has no predict_proba or decision_function; give a classifier with one"
        )
    if outputs.shape[1:] != (len(estimator.classes_),):
        raise CalibrantError(f"the estimator's output has shape {outputs.shape}; give one with a column for each class")
    logits = np.full((len(outputs), len(classes)), -np.inf)
    logits[:, np.searchsorted(classes, estimator.classes_)] = outputs
    return logits
