"""Groups of outcomes whose sizes are known: by listing them, by counting on a lattice, or from samples."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special

from calibrant._arrays import Array, as_labels, log
from calibrant._errors import CalibrantError, quote
from calibrant._models.ngram import NGram
from calibrant._models.ngram.alphabet import Characters
from calibrant._models.protocol import log_probs
from calibrant._models.sampled import draw
from calibrant._models.table import Table

_STEPS = (0.025, 0.05, 0.1)  # nats in one step of the counting lattice; rounding blurs the model's order
_USUAL_DEPTH = 60.0  # nats
_MOST_COUNTS = 60_000_000
_SCALAR_VALUES = 0x110000 - 0x800


def group_of(edges: Array, surprisal: Array) -> Array:
    """Group j holds edges[j - 1] <= surprisal < edges[j], and the last group holds all the rest."""
    return np.asarray(np.searchsorted(edges, surprisal, side="right"))


def surprisal_within(model: Any, outcomes: Any, max_length: int | None) -> Array:
    """A model's surprisals, with NaN for strings past `max_length`."""
    found = 0.0 - log_probs(model, outcomes)
    return found if max_length is None else np.where([len(outcome) > max_length for outcome in outcomes], np.nan, found)


def log_strings(max_length: int) -> float:
    """The log of the number of Unicode strings up to a length."""
    return float(special.logsumexp(np.arange(max_length + 1) * math.log(_SCALAR_VALUES)))


def listed_surprisal(table: Table, outcomes: Any) -> Array:
    """A table's surprisals, with NaN for what it does not list."""
    rows = table._find(outcomes)
    return np.where(rows < 0, np.nan, 0.0 - table._logprob[rows])


class Counted:
    """The strings of an n-gram up to a length, grouped by the sum of their symbols' surprisals rounded to a step.

    Any partition will do for a certificate. Rounding makes the sums whole, so dynamic programming counts each group
    exactly, and walking back through the counts samples it uniformly.
    """

    def __init__(self, model: NGram, max_length: int, edges: Array, step: float) -> None:
        self.model, self.max_length, self.edges, self.step = model, max_length, edges, step
        machine = model._automaton
        assert machine is not None
        self._machine, self._cost = machine, np.rint(machine.cost / step).astype(np.int64)
        self._many = np.where(
            machine.symbols == model._chain.unseen, math.exp(getattr(model._alphabet, "log_unseen", 0)), 1.0
        )
        size = math.ceil(edges.max(initial=0) / step) + 1
        # ways[r, state, t]: the endings from that state with at most r more symbols and a rounded surprisal of t.
        # Each is scaled by exp(-t step), which makes it about a probability, so it cannot overflow.
        self._ways = np.zeros((max_length + 1, len(machine.offsets) - 1, size))
        from calibrant._models.ngram.lattice import count_endings

        self._weight = self._many * np.exp(-step * self._cost)
        count_endings(machine.offsets, machine.targets, self._cost, self._weight, self._ways)
        self._log_counts = log(self._ways[-1, machine.start]) + step * np.arange(size)
        self._groups = group_of(edges, step * np.arange(size))
        sizes = [np.logaddexp.reduce(self._log_counts[self._groups == j], initial=-np.inf) for j in range(len(edges))]
        total = log_strings(max_length)
        self.log_sizes = np.append(sizes, total + log(max(1 - np.exp(np.array(sizes) - total).sum(), 0.0)))

    @staticmethod
    def fits(model: Any, max_length: int | None, step: float, deepest: float) -> bool:
        """Whether this model's strings can be counted in reasonable memory."""
        if not (
            max_length and isinstance(model, NGram) and isinstance(model._alphabet, Characters) and model._automaton
        ):
            return False
        return (max_length + 1) * len(model._automaton.offsets) * (deepest / step + 2) <= _MOST_COUNTS

    @classmethod
    def finest_step(cls, model: Any, max_length: int | None) -> float | None:
        """The step to count with, or None if this model's strings cannot be counted."""
        return next((step for step in _STEPS if cls.fits(model, max_length, step, _USUAL_DEPTH)), None)

    @staticmethod
    def rounded(model: NGram, outcomes: Any, max_length: int, step: float) -> Array:
        """Each string's rounded surprisal, with NaN past the length."""
        labels = as_labels(outcomes, "outcomes")
        found = step * model._sum_over(labels, lambda logprob: np.rint(np.abs(logprob) / step))
        return np.where(np.fromiter(map(len, labels), int, len(labels)) > max_length, np.nan, found)

    def sample(self, groups: Array, rng: np.random.Generator) -> list[str]:
        """One uniform string from each of these groups."""
        from calibrant._models.ngram.lattice import walk_endings

        strings, last = np.empty(len(groups), object), len(self.edges)
        totals = np.zeros(len(groups), np.int64)
        for j in np.unique(groups[groups < last]):
            shares = np.exp(np.where(self._groups == j, self._log_counts - self.log_sizes[j], -np.inf))
            totals[groups == j] = rng.choice(len(shares), np.count_nonzero(groups == j), p=shares / shares.sum())
        machine, inner = self._machine, groups < last
        chances = rng.random((np.count_nonzero(inner), self.max_length + 1))
        moves = walk_endings(
            machine.start,
            machine.offsets,
            machine.targets,
            self._cost,
            self._weight,
            self._ways,
            totals[inner],
            chances,
        )
        strings[inner] = self.model._alphabet.decode(machine.symbols[moves[moves >= 0]], (moves >= 0).sum(axis=1), rng)
        todo, anything = np.flatnonzero(~inner), Characters(np.empty(0, np.int64))
        shares = np.exp(np.arange(self.max_length + 1) * math.log(_SCALAR_VALUES) - log_strings(self.max_length))
        while len(todo):
            lengths = rng.choice(len(shares), len(todo), p=shares / shares.sum())
            strings[todo] = anything.decode(np.ones(lengths.sum(), np.int64), lengths, rng)
            todo = todo[
                group_of(self.edges, self.rounded(self.model, strings[todo], self.max_length, self.step)) < last
            ]
        return list(strings)


def _kl_limits(mean: Array, draws: int, tail: float) -> tuple[Array, Array]:
    """Hoeffding's limits for the mean of a variable in [0, 1]: the mu with draws * kl(mean, mu) <= ln(1 / tail)."""
    limits = []
    for far in (0.0, 1.0):
        inner, outer = mean.copy(), np.full(len(mean), far)
        for _ in range(80):
            middle = (inner + outer) / 2
            near = draws * (special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle)) <= -math.log(tail)
            inner, outer = np.where(near, middle, inner), np.where(near, outer, middle)
        limits.append(outer)
    return limits[0], limits[1]


def padded_sizes(surprisal: Array, edges: Array, delta: float, log_domain: float | None) -> tuple[Array, Array]:
    """From the surprisals of a model's own draws: an upper limit on each group's log size, and an estimate of it.

    Below a group's far edge e, exp(s - e) lies in [0, 1] and has mean exp(-e) times the group's size. Draws put no
    limit on the last group's size. It is padded to the domain's, or without one its entry is the log of its mass.
    """
    group, last = group_of(edges, surprisal), len(edges)
    kept = ~np.isnan(surprisal)
    terms = np.exp(surprisal[kept] - np.append(edges, np.inf)[group[kept]])
    mean = np.bincount(group[kept], np.where(group[kept] == last, 1.0, terms), last + 1) / len(surprisal)
    low, high = _kl_limits(mean, len(surprisal), delta / (2 * (last + 1)))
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


def own_draws(model: Any, n: int, max_length: int | None, rng: np.random.Generator) -> tuple[Any, Array]:
    """A model's draws and their surprisals, with NaN for those past `max_length`."""
    if not hasattr(model, "sample"):
        raise CalibrantError(
            f"a {type(model).__name__} cannot be calibrated without a method sample(n, rng=); or list it as a Table"
        )
    outcomes, logprob = draw(model, n, rng)
    return outcomes, -logprob if max_length is None else np.where(
        [len(item) > max_length for item in outcomes], np.nan, -logprob
    )
