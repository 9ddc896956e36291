"""What a model can do, as small protocols.

A user's model declares what it can do by having the methods that `Model` documents. The other protocols are met by the
record behind one of our own models, so no attribute of a user's can be mistaken for them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar, runtime_checkable

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, as_floats, check_length, refuse_where
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._base.public import Public, ours, record_of
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import SliceFields
from calibrant._core.reference import SketchSpec
from calibrant._core.spectrum import Census, Spectrum
from calibrant._models.listing import Listing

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
        """The natural-log probability of each outcome."""


class Samples(Model, Protocol):
    def sample(self, n: int, /, rng: Any) -> Outcomes: ...


class Tempers(Samples, Protocol):
    def tempered(self, temperature: float, /) -> Samples: ...


class HasSpectrum(Model, Protocol):
    def spectrum(self) -> Spectrum: ...


# From Python 3.12, `isinstance` with a protocol would miss the methods that a wrapper forwards with `__getattr__`.
def can_sample(model: object) -> TypeGuard[Samples]:
    return hasattr(model, "sample")


def can_temper(model: object) -> TypeGuard[Tempers]:
    return hasattr(model, "tempered")


def has_spectrum(model: object) -> TypeGuard[HasSpectrum]:
    return hasattr(model, "spectrum")


def behind(model: object) -> object:
    """The record behind one of our own models, which may meet the protocols below. None for any other."""
    found = ours(model)
    return None if found is None else record_of(found)


@runtime_checkable
class Lists(Protocol):
    def listing(self) -> Listing | None:
        """Every outcome with its probability, if this model of the class has them."""


@runtime_checkable
class Saves(Protocol):
    def state(self) -> storage.State:
        """What a saved file holds. Its header's `kind` tells `_files/models/saved.py` how to read it."""


@runtime_checkable
class Explains(Protocol):
    def origin(self) -> Origin:
        """What is to be known of its scores. A model too large to be identified by its state has settings here."""


@runtime_checkable
class Generates(Protocol):
    def judged(self, outcomes: Array) -> Array:
        """The part of each outcome that `log_prob` scores."""

    def sampled_census(self, samples: int | None, rng: Seed) -> Census:
        """Its spectrum from its own samples, by a way that is cheaper than sampling and then scoring."""


@runtime_checkable
class Tokenises(Protocol):
    def tokenising(self, texts: Array) -> Origin:
        """What is lost or misread when the texts are cut into tokens."""


@runtime_checkable
class CountsWords(Protocol):
    def counted(self, texts: Array, weights: Array) -> Origin:
        """The words in these sentences, and those that it does not know."""


class Referring(NamedTuple):
    """Scoring against a reference, or else as one."""

    reference: object  # the record behind a model or behind Scores, or None
    keeping: SketchSpec
    sized: bool  # whether the user chose the size of the sketch


@runtime_checkable
class ScoresTokens(Protocol):
    def score_tokens(
        self,
        texts: Array,
        documents: Column | None,
        spectrum: bool,
        powers: Sequence[float],
        progress: Progress | None,
        referring: Referring | None,
        splitting: SliceFields,
    ) -> Batch:
        """One row for each token of each text."""

    def shard_characters(self) -> int:
        """How much text makes some seconds of work."""


S_co = TypeVar("S_co", bound=Saves, covariant=True)


class Saved(Public[S_co]):
    """A model that can be written to a file."""

    def save(self, path: PathLike) -> None:
        """Write the model to a file that `load` and the command line read."""
        storage.save(path, self._record.state())


def listing_of(model: object) -> Listing | None:
    record = behind(model)
    return record.listing() if isinstance(record, Lists) else None


def log_probs(model: object, outcomes: Outcomes) -> Array:
    """A model's checked log-probabilities."""
    if not isinstance(model, Model):
        raise CalibrantError(f"a {type(model).__name__} is not a model: it needs a method log_prob(outcomes)")
    name = f"{type(model).__name__}.log_prob(outcomes)"
    values = check_length(as_floats(model.log_prob(outcomes), name), name, len(outcomes))
    refuse_where(~(values <= 0), values, name, "a natural-log probability is at most 0")
    return np.asarray(values)
