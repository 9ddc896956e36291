"""A calibrated classifier and scorers for scikit-learn. Needs the `sklearn` extra."""

from calibrant._base.errors import import_optional

import_optional("sklearn", "sklearn")

from calibrant.sklearn._classifier import CalibratedClassifier  # noqa: E402
from calibrant.sklearn._scorer import scorer  # noqa: E402

__all__ = ["CalibratedClassifier", "scorer"]
