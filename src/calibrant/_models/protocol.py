"""What it takes to be a model."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

import numpy as np

from calibrant._arrays import Array, as_floats, check_length, refuse_where
from calibrant._errors import CalibrantError


@runtime_checkable
class Model(Protocol):
    """Anything with `log_prob(outcomes)`.

    To be audited, a model also has `spectrum()`, or else `sample(n, rng=)`, from which a spectrum is estimated. If it
    has `tempered(temperature)` too, returning a flatter model that samples and scores, that estimate reaches further
    into the tail.
    """

    def log_prob(self, outcomes: Any, /) -> Any:
        """The natural-log probability of each outcome."""


def log_probs(model: Any, outcomes: Any) -> Array:
    """A model's checked log-probabilities."""
    if not isinstance(model, Model):
        raise CalibrantError(f"a {type(model).__name__} is not a model: it needs a method log_prob(outcomes)")
    name = f"{type(model).__name__}.log_prob(outcomes)"
    values = check_length(as_floats(model.log_prob(outcomes), name), name, len(outcomes))
    refuse_where(~(values <= 0), values, name, "a natural-log probability is at most 0")
    return np.asarray(values)
