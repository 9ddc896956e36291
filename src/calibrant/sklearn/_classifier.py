"""Any classifier, followed by a `LogitMap`."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import utils
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, check_cv
from sklearn.utils import get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.logit_map import LogitMap
from calibrant._calibration.positions import LEAST_POSITIONS
from calibrant._core.class_groups import by_number, checked_groups
from calibrant.sklearn._outputs import logits_of

rows_of = utils._safe_indexing  # noqa: SLF001 (scikit-learn documents it as public)


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose probabilities go through a `LogitMap`, which suits many classes and rare ones.

    The map is fitted to predictions on held-out folds, as `cv` gives them, and `estimator` (by default a
    `LogisticRegression`) is then fitted to all the rows. One that is wrapped in `FrozenEstimator` is left as it is,
    and all the rows go to the map. `class_bias`, `class_groups` (by label) and `floor` are as in `LogitMap.fit`.
    `classes` names any that the training data may lack, and those need a floor.

    Once fitted it has `estimator_`, `map_` and `classes_`.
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
        self.estimator, self.cv, self.class_bias = estimator, cv, class_bias
        self.class_groups, self.floor, self.classes = class_groups, floor, classes

    def _base(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(get_tags(self._base()).input_tags)
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows of one of the `groups` stay in one fold."""
        if y is None:
            raise CalibrantError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        X, y, groups = indexable(X, y, groups)
        self.estimator_ = clone(self._base()).fit(X, y)
        self.classes_ = unique_labels(self.estimator_.classes_, y, *([] if self.classes is None else [self.classes]))
        if self.floor is None and len(unseen := np.setdiff1d(self.classes_, self.estimator_.classes_)):
            raise CalibrantError(
                f"the estimator never saw the class {quote(unseen[0])}, and gives it probability 0; "
                "give a floor, such as floor=1e-6"
            )
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        self.map_ = self._map(X, y, groups)
        return self

    def _map(self, X: Any, y: Array, groups: Any) -> LogitMap:
        pairs = list(self._held_out(X, y, groups)) if len(y) >= LEAST_POSITIONS else []
        if sum(len(targets) for _, targets in pairs) < LEAST_POSITIONS:
            warnings.warn(
                f"a map needs {LEAST_POSITIONS} held-out rows, so the probabilities are not calibrated", stacklevel=3
            )
            return LogitMap((0.0,), (1.0,), floor=self.floor)
        names = np.array([str(label) for label in self.classes_], object)
        numbered = None if self.class_groups is None else by_number(names, checked_groups(self.class_groups))
        return LogitMap.fit(pairs, class_bias=self.class_bias, class_groups=numbered, floor=self.floor)

    def _held_out(self, X: Any, y: Array, groups: Any) -> Iterator[tuple[Array, Array]]:
        """Logits and targets, fold by fold."""
        targets, lost = np.searchsorted(self.classes_, y), 0
        if isinstance(self._base(), FrozenEstimator):
            yield logits_of(self.estimator_, X, self.classes_), targets
            return
        for train, test in self._splitter(targets, groups).split(X, y, groups):
            own, known = rows_of(X, train), test[np.isin(targets[test], targets[train])]
            held, lost = rows_of(X, known), lost + len(test) - len(known)
            if get_tags(self).input_tags.pairwise:
                own, held = rows_of(own, train, axis=1), rows_of(held, train, axis=1)
            if len(known):
                yield logits_of(clone(self._base()).fit(own, y[train]), held, self.classes_), targets[known]
        if lost:
            warnings.warn(
                f"{lost} row(s) are left out of the map's fit, as only their own fold has their class", stacklevel=4
            )

    def _splitter(self, targets: Array, groups: Any) -> Any:
        if not isinstance(self.cv, Integral):
            return check_cv(self.cv, targets, classifier=True)
        if groups is not None:
            return GroupKFold(self.cv)
        return StratifiedKFold(self.cv) if np.bincount(targets).max() >= self.cv else KFold(self.cv)

    def predict_log_proba(self, X: Any) -> Array:
        """The calibrated log-probabilities, with a column for each of `classes_`."""
        check_is_fitted(self)
        return self.map_(logits_of(self.estimator_, X, self.classes_))

    def predict_proba(self, X: Any) -> Array:
        """The calibrated probabilities."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def predict(self, X: Any) -> Array:
        """The class that is likeliest after calibration."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])
