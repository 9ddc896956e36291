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
from calibrant._calibration.certificate import assign_groups
from calibrant._calibration.string_counts import RoundedNGram, StringCounts
from calibrant._models.ngram.model import NGram
from calibrant._models.protocols import Model, Outcomes, can_sample, log_probs
from calibrant._models.sampled import sample_and_score
from calibrant._models.table import Table, table_of_model
from calibrant._stats.proportions import hoeffding_kl_limits


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouping(ABC):
    """A partition of a model's outcomes by their surprisal, as `assign_groups` makes it from the edges."""

    saved_name: ClassVar[str]
    base: Model  # the model that is calibrated
    edges: Array = field(default_factory=lambda: np.empty(0))
    max_length: int | None = None
    rescaled: bool = False  # whether the last group has no known size, and so is rescaled rather than made uniform

    @abstractmethod
    def surprisal(self, outcomes: Outcomes) -> Array:
        """Return the surprisal that decides each outcome's group, or NaN outside the domain."""

    def fits_in_memory(self, edges: Array) -> bool:
        """Return whether groups with these edges can be sized in reasonable memory."""
        return True

    def calibrated_logprob(self, levels: Array, surprisal: Array) -> Array:
        """Return the new log-probabilities. A rescaled last group's level is the log of a factor on the old ones."""
        group = assign_groups(self.edges, surprisal)
        logprob = levels[group]
        if self.rescaled:
            logprob = np.where(group == len(self.edges), np.minimum(logprob - surprisal, 0.0), logprob)
        return np.where(np.isnan(surprisal), -np.inf, logprob)

    def sample_base(self, n: int, rng: np.random.Generator) -> tuple[Outcomes, Array]:
        """Return draws of the original model with their surprisals, which are NaN past `max_length`."""
        if not can_sample(self.base):
            raise CalibrantError(
                f"a {type(self.base).__name__} cannot be calibrated without a method sample(n, rng=); "
                "or list it as a Table"
            )
        outcomes, logprob = sample_and_score(self.base, n, rng)
        return outcomes, self._mask_too_long(outcomes, -logprob)

    def _mask_too_long(self, outcomes: Column, surprisal: Array) -> Array:
        """Return the surprisals, with NaN for each outcome that is longer than `max_length`."""
        if self.max_length is None:
            return surprisal
        lengths = np.fromiter(map(len, as_labels(outcomes, "outcomes")), int, len(surprisal))
        return np.where(lengths > self.max_length, np.nan, surprisal)


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedGrouping(Grouping):
    """Groups of a table's outcomes."""

    saved_name = "listed"
    table: Table

    def surprisal(self, outcomes: Outcomes) -> Array:
        rows = self.table.find(outcomes)
        return np.where(rows < 0, np.nan, 0.0 - self.table.logprob[rows])

    @cached_property
    def group_of_row(self) -> Array:
        """The group of each row of the table."""
        return assign_groups(self.edges, -self.table.logprob)


@dataclass(frozen=True, eq=False, kw_only=True)
class CountedGrouping(Grouping):
    """Groups of a character n-gram's strings up to a length."""

    saved_name = "counted"
    ngram: RoundedNGram

    def surprisal(self, outcomes: Outcomes) -> Array:
        return self.ngram.surprisal(outcomes)

    def fits_in_memory(self, edges: Array) -> bool:
        return self.ngram.fits_in_memory(edges.max(initial=0))

    @cached_property
    def counts(self) -> StringCounts:
        return StringCounts(self.ngram, self.edges)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledGrouping(Grouping):
    """Groups of the outcomes of any model that samples and scores."""

    saved_name = "sampled"

    def surprisal(self, outcomes: Outcomes) -> Array:
        return self._mask_too_long(outcomes, 0.0 - log_probs(self.base, outcomes))


def choose_grouping(model: Model, max_length: int | None, *, bounded: bool, step: float | None = None) -> Grouping:
    """Return the most exact grouping that a model allows, as yet without edges. `step` is that of a saved one."""
    if (table := table_of_model(model)) is not None:
        return ListedGrouping(base=model, table=table)
    if max_length and isinstance(model, NGram) and (ngram := RoundedNGram.of(model, max_length, step)):
        return CountedGrouping(base=model, max_length=max_length, ngram=ngram)
    return SampledGrouping(base=model, max_length=max_length, rescaled=not bounded)


def estimate_log_sizes(
    surprisal: Array, edges: Array, *, delta: float, log_domain: float | None
) -> tuple[Array, Array]:
    """Return an upper limit on each group's log size, and an estimate, from the surprisals of the model's own draws.

    Below a group's far edge e, exp(s - e) lies in [0, 1] and has mean exp(-e) times the group's size. Draws put no
    limit on the last group's size. It is padded to the domain's, or without one its entry is the log of its mass.
    """
    draws = len(surprisal)
    last = len(edges)
    surprisal = surprisal[~np.isnan(surprisal)]
    group = assign_groups(edges, surprisal)
    terms = np.exp(surprisal - np.append(edges, np.inf)[group])
    mean = np.bincount(group, np.where(group == last, 1.0, terms), last + 1) / draws
    low, high = hoeffding_kl_limits(mean, draws, delta / (2 * (last + 1)))
    upper, lower, estimate = (log(values) + np.append(edges, 0.0) for values in (high, low, mean))
    small = np.append(upper[:-1] < 30, False)
    upper[small] = log(np.floor(np.exp(upper[small]) + 1e-9))  # sizes are whole numbers
    if log_domain is not None:
        if special.logsumexp(np.append(lower[:-1], -np.inf)) > log_domain + 1e-9:
            raise CalibrantError(
                f"the model's samples show more than the {quote(round(math.exp(min(log_domain, 700))))} outcomes given "
                "as its domain"
            )
        upper[-1] = log_domain + log(max(1 - np.exp(lower[:-1] - log_domain).sum(), 0.0))
        estimate[-1] = log_domain + log(max(1 - np.exp(np.minimum(estimate[:-1] - log_domain, 0)).sum(), 0.0))
    return upper, np.minimum(estimate, upper)
