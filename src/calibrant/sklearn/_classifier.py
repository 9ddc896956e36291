"""Any classifier, followed by a `LogitMap`."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn import utils
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, has_fit_parameter

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.fitting.sample import MIN_POSITIONS
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.class_groups import groups_by_class_index, validate_class_groups
from calibrant._core.scores import validate_sample_weights
from calibrant._logits.soft_labels import validate_soft_labels
from calibrant.sklearn._outputs import predict_logits

_take = utils._safe_indexing  # noqa: SLF001 (scikit-learn documents it as public)


def _validate_weights(sample_weight: Any, length: int) -> Array:
    weights = validate_sample_weights(np.asarray(sample_weight), length)
    if not weights.any():
        raise CalibrantError("every sample weight is zero; give some rows a positive one")
    return weights


def _fit_shrunk_temperature(logits: Array, targets: Array, weights: Array, floor: float | None) -> LogitMap:
    """Return the map of one slope with the least log loss, under a standard normal prior on the slope's log.

    The prior keeps a few rows that are all right from making the classifier certain.
    """

    logits, targets, weights = logits[weights > 0], targets[weights > 0], weights[weights > 0]
    weights = weights * weights.sum() / (weights @ weights)

    def make_map(log_slope: float) -> LogitMap:
        return LogitMap((0.0,), (float(np.exp(log_slope)),), floor=floor)

    def penalised_loss(log_slope: float) -> float:
        return float(log_slope**2 / 2 - weights @ make_map(log_slope)(logits)[np.arange(len(targets)), targets])

    if np.isinf(penalised_loss(0.0)):
        raise CalibrantError(
            "one of the held-out rows has probability 0 for its class; give a floor, such as floor=1e-6"
        )
    return make_map(minimize_scalar(penalised_loss, bounds=(-6, 6), method="bounded").x)


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose probabilities go through a `LogitMap`, which suits many classes and rare ones.

    The map is fitted to predictions on held-out folds, and the estimator to all the rows. Once fitted, it has
    `estimator_`, `map_` and `classes_`.

    Args:
        estimator: The classifier, by default a `LogisticRegression`. One that is wrapped in `FrozenEstimator` is left
            as it is, and all the rows go to the map.
        cv: The number of folds, or a splitter.
        class_bias: Whether the map has a bias for each class.
        class_groups: The group of each class, by label. Each bias is shrunk towards that of its group, as in
            `LogitMap.fit`.
        floor: The least probability that any class gets.
        classes: Any classes that the training data may lack. Those need a `floor`.
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        cv: Any = 5,
        class_bias: bool = True,
        class_groups: Mapping[Any, object] | None = None,
        floor: float | None = None,
        classes: Any = None,
    ) -> None:
        self.estimator = estimator
        self.cv = cv
        self.class_bias = class_bias
        self.class_groups = class_groups
        self.floor = floor
        self.classes = classes

    def _base_estimator(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(get_tags(self._base_estimator()).input_tags)
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit the estimator and its map.

        Args:
            X: The features.
            y: The class of each row, or soft labels: a column for each of `classes`, with each row adding up to 1.
            groups: A label for each row. Rows with the same label stay in one fold.
            sample_weight: How much each row matters, to the estimator and to the map.
        """
        if y is None:
            raise CalibrantError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        columns = getattr(y, "columns", None)
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        weights = None if sample_weight is None else _validate_weights(sample_weight, len(y))
        X, y, groups = indexable(X, y, groups)
        if y.ndim == 2 and y.shape[1] > 1:
            X, y, groups, weights = self._repeat_for_each_share(X, y, groups, weights, columns)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.estimator_ = self._fit_estimator(X, y, weights)
        extra_classes = [] if self.classes is None else [self.classes]
        self.classes_ = unique_labels(self.estimator_.classes_, y, *extra_classes)
        unseen = np.setdiff1d(self.classes_, self.estimator_.classes_)
        if self.floor is None and len(unseen):
            raise CalibrantError(
                f"the estimator never saw the class {quote(unseen[0])}, and gives it probability 0; "
                "give a floor, such as floor=1e-6"
            )
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        self.map_ = self._fit_map(X, y, groups, weights)
        return self

    def _repeat_for_each_share(
        self, X: Any, labels: Array, groups: Any, weights: Array | None, columns: Any
    ) -> tuple[Any, Array, Array, Array]:
        """Return a weighted row for each share of each soft label. Those of one label are in one group."""
        shares = validate_soft_labels(labels)
        given = self.classes if columns is None else columns
        classes = np.asarray(
            getattr(self.estimator, "classes_", np.arange(shares.shape[1])) if given is None else given
        )
        if len(classes) != shares.shape[1] or get_tags(self).input_tags.pairwise:
            raise CalibrantError("soft labels need a column for each of classes, and an X of features, not of a kernel")
        rows, outcomes = np.nonzero(shares)
        row_weights = shares[rows, outcomes] * (1.0 if weights is None else weights[rows])
        return _take(X, rows), classes[outcomes], rows if groups is None else np.asarray(groups)[rows], row_weights

    def _fit_estimator(self, X: Any, y: Array, weights: Array | None) -> Any:
        """Return a fitted clone of the estimator. One that would ignore the weights is refused."""
        estimator = clone(self._base_estimator())
        if weights is None or isinstance(estimator, FrozenEstimator):
            return estimator.fit(X, y)
        prefix, last = "", estimator
        while isinstance(last, Pipeline):
            prefix, last = f"{prefix}{last.steps[-1][0]}__", last.steps[-1][1]
        if not has_fit_parameter(last, "sample_weight"):
            raise CalibrantError(
                f"a {type(last).__name__} takes no sample_weight; fit it yourself, and wrap it in FrozenEstimator"
            )
        return estimator.fit(X, y, **{f"{prefix}sample_weight": weights})

    def _fit_map(self, X: Any, y: Array, groups: Any, weights: Array | None) -> LogitMap:
        """Fit a map to held-out predictions. Too few for a whole map get a single slope."""
        folds = list(self._predict_held_out(X, y, groups, weights))
        if not folds:
            raise CalibrantError(f"none of the {len(y)} rows has a class that another fold has too; give more rows")
        if sum(np.count_nonzero(fold_weights) for *_, fold_weights in folds) < MIN_POSITIONS:
            logits, targets, _, fold_weights = zip(*folds, strict=True)
            return _fit_shrunk_temperature(
                np.concatenate(logits), np.concatenate(targets), np.concatenate(fold_weights), self.floor
            )
        names = np.array([str(label) for label in self.classes_], object)
        groups_by_id = (
            None
            if self.class_groups is None
            else groups_by_class_index(names, validate_class_groups(self.class_groups))
        )
        return LogitMap.fit(folds, class_bias=self.class_bias, class_groups=groups_by_id, floor=self.floor)

    def _predict_held_out(
        self, X: Any, y: Array, groups: Any, weights: Array | None
    ) -> Iterator[tuple[Array, Array, Array | None, Array]]:
        """Yield each fold's held-out logits, targets, groups and weights. A frozen estimator gives them as one fold.

        A row is left out if its class is missing from the rows that its fold's estimator is trained on.
        """
        targets = np.searchsorted(self.classes_, y)
        labels = None if groups is None else np.asarray(groups)
        row_weights = np.ones(len(y)) if weights is None else weights
        left_out = 0
        if isinstance(self._base_estimator(), FrozenEstimator):
            yield predict_logits(self.estimator_, X, self.classes_), targets, labels, row_weights
            return
        for train, test in self._choose_splitter(targets, groups).split(X, y, groups):
            train_features = _take(X, train)
            usable = test[np.isin(targets[test], targets[train])]
            test_features = _take(X, usable)
            left_out += len(test) - len(usable)
            if get_tags(self).input_tags.pairwise:  # X is a kernel or distance matrix, so its columns are rows too.
                train_features = _take(train_features, train, axis=1)
                test_features = _take(test_features, train, axis=1)
            if len(usable):
                estimator = self._fit_estimator(train_features, y[train], None if weights is None else weights[train])
                logits = predict_logits(estimator, test_features, self.classes_)
                yield logits, targets[usable], None if labels is None else labels[usable], row_weights[usable]
        if left_out:
            warnings.warn(
                f"{left_out} row(s) are left out of the map's fit, as only their own fold has their class", stacklevel=4
            )

    def _choose_splitter(self, targets: Array, groups: Any) -> Any:
        """Return the splitter for `cv`. A number of folds keeps groups whole, or else is stratified if it can be."""
        if not isinstance(self.cv, Integral):
            return check_cv(self.cv, targets, classifier=True)
        if groups is not None:
            return GroupKFold(self.cv)
        return StratifiedKFold(self.cv) if np.bincount(targets).max() >= self.cv else KFold(self.cv)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the calibrated log-probabilities, with a column for each of `classes_`."""
        check_is_fitted(self)
        return np.asarray(self.map_.apply(predict_logits(self.estimator_, X, self.classes_)))

    def predict_proba(self, X: Any) -> Array:
        """Return the calibrated probabilities, with a column for each of `classes_`."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def predict(self, X: Any) -> Array:
        """Return the class that is likeliest after calibration."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])
