"""How a model's outcomes fall into groups, whose sizes are known by listing, by counting, or from samples."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, Column, as_labels, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration import counting
from calibrant._models.ngram.model import NGram
from calibrant._models.protocols import Model, Outcomes, can_sample, log_probs
from calibrant._models.sampled import draw
from calibrant._models.table import Table, table_of_model
from calibrant._stats.shares import kl_limits


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouping(ABC):
    """Group j holds edges[j - 1] <= surprisal < edges[j], and the last group holds all the rest."""

    how: ClassVar[str]  # its name in saved files
    base: Model
    edges: Array = field(default_factory=lambda: np.empty(0))
    max_length: int | None = None
    rescaled: bool = False  # whether the last group has no known size, and so keeps its shape

    @abstractmethod
    def surprisal(self, outcomes: Outcomes) -> Array:
        """What decides each outcome's group, with NaN outside the domain."""

    def fits(self, edges: Array) -> bool:
        """Whether groups with these edges can be sized in reasonable memory."""
        return True

    def apply(self, levels: Array, surprisal: Array) -> Array:
        """The new log-probabilities. A rescaled last group's level is a factor on the old probability."""
        group = counting.group_of(self.edges, surprisal)
        found = levels[group]
        if self.rescaled:
            found = np.where(group == len(self.edges), np.minimum(found - surprisal, 0.0), found)
        return np.where(np.isnan(surprisal), -np.inf, found)

    def own_draws(self, n: int, rng: np.random.Generator) -> tuple[Outcomes, Array]:
        """The original model's draws and their surprisals, with NaN for those past `max_length`."""
        if not can_sample(self.base):
            raise CalibrantError(
                f"a {type(self.base).__name__} cannot be calibrated without a method sample(n, rng=); "
                "or list it as a Table"
            )
        outcomes, logprob = draw(self.base, n, rng)
        return outcomes, self._within(outcomes, -logprob)

    def _within(self, outcomes: Column, surprisal: Array) -> Array:
        if self.max_length is None:
            return surprisal
        lengths = np.fromiter(map(len, as_labels(outcomes, "outcomes")), int, len(surprisal))
        return np.where(lengths > self.max_length, np.nan, surprisal)


@dataclass(frozen=True, eq=False, kw_only=True)
class Listed(Grouping):
    """A table's outcomes."""

    how = "listed"
    listing: Table

    def surprisal(self, outcomes: Outcomes) -> Array:
        """NaN for what the table does not list."""
        rows = self.listing.find(outcomes)
        return np.where(rows < 0, np.nan, 0.0 - self.listing.logprob[rows])

    @cached_property
    def members(self) -> Array:
        """The group of each row of the table."""
        return counting.group_of(self.edges, -self.listing.logprob)


@dataclass(frozen=True, eq=False, kw_only=True)
class Counted(Grouping):
    """A character n-gram's strings up to a length."""

    how = "counted"
    strings: counting.Strings

    def surprisal(self, outcomes: Outcomes) -> Array:
        """The sum of the symbols' rounded surprisals."""
        return self.strings.rounded(outcomes)

    def fits(self, edges: Array) -> bool:
        """The deeper the last edge, the more counts are kept."""
        return self.strings.fit(edges.max(initial=0))

    @cached_property
    def counts(self) -> counting.Counts:
        return counting.Counts(self.strings, self.edges)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampled(Grouping):
    """The outcomes of any model that samples and scores."""

    how = "sampled"

    def surprisal(self, outcomes: Outcomes) -> Array:
        return self._within(outcomes, 0.0 - log_probs(self.base, outcomes))


def grouping_of(model: Model, max_length: int | None, *, bounded: bool, step: float | None = None) -> Grouping:
    """The most exact grouping that a model allows, as yet without edges. A saved one gives the `step` it counted by."""
    if (listing := table_of_model(model)) is not None:
        return Listed(base=model, listing=listing)
    if max_length and isinstance(model, NGram) and (strings := counting.Strings.of(model, max_length, step)):
        return Counted(base=model, max_length=max_length, strings=strings)
    return Sampled(base=model, max_length=max_length, rescaled=not bounded)


def padded_sizes(surprisal: Array, edges: Array, delta: float, log_domain: float | None) -> tuple[Array, Array]:
    """From the surprisals of a model's own draws: an upper limit on each group's log size, and an estimate of it.

    Below a group's far edge e, exp(s - e) lies in [0, 1] and has mean exp(-e) times the group's size. Draws put no
    limit on the last group's size. It is padded to the domain's, or without one its entry is the log of its mass.
    """
    group, last = counting.group_of(edges, surprisal), len(edges)
    kept = ~np.isnan(surprisal)
    terms = np.exp(surprisal[kept] - np.append(edges, np.inf)[group[kept]])
    mean = np.bincount(group[kept], np.where(group[kept] == last, 1.0, terms), last + 1) / len(surprisal)
    low, high = kl_limits(mean, len(surprisal), delta / (2 * (last + 1)))
    most, least, guess = (log(values) + np.append(edges, 0.0) for values in (high, low, mean))
    small = np.append(most[:-1] < 30, False)
    most[small] = log(np.floor(np.exp(most[small]) + 1e-9))  # sizes are whole numbers
    if log_domain is not None:
        if special.logsumexp(np.append(least[:-1], -np.inf)) > log_domain + 1e-9:
            raise CalibrantError(
                f"the model's samples show more than the {quote(round(math.exp(min(log_domain, 700))))} outcomes given "
                "as its domain"
            )
        most[-1] = log_domain + log(max(1 - np.exp(least[:-1] - log_domain).sum(), 0.0))
        guess[-1] = log_domain + log(max(1 - np.exp(np.minimum(guess[:-1] - log_domain, 0)).sum(), 0.0))
    return most, np.minimum(guess, most)
