"""What a model of whole outcomes can do.

A user's model declares what it can do by having the methods that `Model` documents. Whatever else Calibrant asks of a
model it asks only of a `BuiltInModel`, so no attribute of a user's model is called by mistake.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Seed, as_floats, check_length, refuse_where
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin

Outcomes: TypeAlias = Sequence[object] | Array
Progress: TypeAlias = Callable[[float], object]  # takes the share of some work that is done


@runtime_checkable
class Model(Protocol):
    """Anything with `log_prob(outcomes)`.

    To be audited, a model also has `spectrum()`, or else `sample(n, rng=)`, from which a spectrum is estimated. If it
    has `tempered(temperature)` too, returning a flatter model that samples and scores, that estimate reaches further
    into the tail.
    """

    def log_prob(self, outcomes: Any, /) -> Any:
        """Return the natural-log probability of each outcome."""


class SamplingModel(Model, Protocol):
    """A model that can also draw outcomes."""

    def sample(self, n: int, /, rng: Any) -> Outcomes: ...


def can_sample(model: object) -> TypeGuard[SamplingModel]:
    # From Python 3.12, `isinstance` with a protocol would miss the methods that a wrapper forwards with `__getattr__`.
    return hasattr(model, "sample")


class BuiltInModel:
    """The base of Calibrant's own models of whole outcomes."""

    def state(self) -> storage.State | None:
        """Return what a saved file holds, or None if the model cannot be saved.

        The header's `kind` tells `_files/models/saved.py` how to read it.
        """
        return None

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model to a file that `load` and the command line read.

        Args:
            path: The file.
            force: Whether to replace a file that Calibrant did not write.
        """
        state = self.state()
        if state is None:
            raise CalibrantError(f"{self!r} cannot be saved; make it again in Python")
        storage.save(path, state, force=force)

    def as_table(self) -> Model | None:
        """Return the same distribution as a `Table`, if the model lists its outcomes."""
        return None

    def origin(self) -> Origin:
        """Return the notes, the settings and any certificate that go with all of the model's scores."""
        return Origin()

    def outcome_origin(self, outcomes: Array, weights: Array) -> Origin:
        """Return the notes and counts that go with the scores of these outcomes, such as text that is not scored."""
        return Origin()

    def scored_part(self, outcomes: Array) -> Array:
        """Return the part of each outcome that `log_prob` scores."""
        return outcomes

    def estimate_spectrum(self, samples: int | None, rng: Seed) -> Spectrum | None:
        """Return a spectrum from the model's own samples, if it has a quicker way than to sample and then score."""
        return None


def log_probs(model: object, outcomes: Outcomes) -> Array:
    """Return a model's log-probability of each outcome. Refuse any value that cannot be one."""
    if not isinstance(model, Model):
        raise CalibrantError(f"a {type(model).__name__} is not a model: it needs a method log_prob(outcomes)")
    name = f"{type(model).__name__}.log_prob(outcomes)"
    values = check_length(as_floats(model.log_prob(outcomes), name), name, len(outcomes))
    refuse_where(~(values <= 0), values, name, "a natural-log probability is at most 0")
    return np.asarray(values)
