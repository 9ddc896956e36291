"""Counting an n-gram's strings up to a length, grouped by the sum of their symbols' surprisals rounded to a step.

Any partition will do for a certificate. Rounding makes the sums whole, so dynamic programming counts each group
exactly, and walking back through the counts samples it uniformly.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, Column, as_labels, log
from calibrant._models.ngram.alphabet import Characters
from calibrant._models.ngram.chain import Automaton
from calibrant._models.ngram.model import NGram

_STEPS = (0.025, 0.05, 0.1)  # nats in one step of the counting lattice; rounding blurs the model's order
_USUAL_DEPTH = 60.0  # nats
_MOST_COUNTS = 60_000_000
_SCALAR_VALUES = 0x110000 - 0x800


def group_of(edges: Array, surprisal: Array) -> Array:
    """Group j holds edges[j - 1] <= surprisal < edges[j], and the last group holds all the rest."""
    return np.asarray(np.searchsorted(edges, surprisal, side="right"))


def log_strings(max_length: int) -> float:
    """The log of the number of Unicode strings up to a length."""
    return float(special.logsumexp(np.arange(max_length + 1) * math.log(_SCALAR_VALUES)))


@dataclass(frozen=True, eq=False)
class Strings:
    model: NGram
    alphabet: Characters
    machine: Automaton
    max_length: int
    step: float

    @classmethod
    def of(cls, model: NGram, max_length: int, step: float | None = None) -> Self | None:
        """At this step, or else at the finest that memory allows. None if the model's strings cannot be counted."""
        if not isinstance(model.alphabet, Characters) or model.automaton is None:
            return None
        if step is not None:
            return cls(model, model.alphabet, model.automaton, max_length, step)
        options = [cls(model, model.alphabet, model.automaton, max_length, each) for each in _STEPS]
        return next((strings for strings in options if strings.fit(_USUAL_DEPTH)), None)

    def fit(self, deepest: float) -> bool:
        """Whether the counts down to this surprisal fit in reasonable memory."""
        return (self.max_length + 1) * len(self.machine.offsets) * (deepest / self.step + 2) <= _MOST_COUNTS

    def rounded(self, outcomes: Column) -> Array:
        """Each string's rounded surprisal, with NaN past the length."""
        labels = as_labels(outcomes, "outcomes")
        found = self.step * self.model.sum_over(labels, lambda logprob: np.rint(np.abs(logprob) / self.step))
        return np.where(np.fromiter(map(len, labels), int, len(labels)) > self.max_length, np.nan, found)


class Counts:
    """The size of each group, and uniform draws from it."""

    def __init__(self, strings: Strings, edges: Array) -> None:
        from calibrant._models.ngram.lattice import count_endings

        machine, max_length, step = strings.machine, strings.max_length, strings.step
        self.strings, self.edges, self._cost = strings, edges, np.rint(machine.cost / step).astype(np.int64)
        many = np.where(machine.symbols == strings.model.chain.unseen, math.exp(strings.alphabet.log_unseen), 1.0)
        size = math.ceil(edges.max(initial=0) / step) + 1
        # ways[r, state, t]: the endings from that state with at most r more symbols and a rounded surprisal of t.
        # Each is scaled by exp(-t step), which makes it about a probability, so it cannot overflow.
        self._ways = np.zeros((max_length + 1, len(machine.offsets) - 1, size))
        self._weight = many * np.exp(-step * self._cost)
        count_endings(machine.offsets, machine.targets, self._cost, self._weight, self._ways)
        self._log_counts = log(self._ways[-1, machine.start]) + step * np.arange(size)
        self._groups = group_of(edges, step * np.arange(size))
        sizes = [np.logaddexp.reduce(self._log_counts[self._groups == j], initial=-np.inf) for j in range(len(edges))]
        total = log_strings(max_length)
        self.log_sizes = np.append(sizes, total + log(max(1 - np.exp(np.array(sizes) - total).sum(), 0.0)))

    def sample(self, groups: Array, rng: np.random.Generator) -> list[str]:
        """One uniform string from each of these groups."""
        from calibrant._models.ngram.lattice import walk_endings

        strings, last = np.empty(len(groups), object), len(self.edges)
        totals = np.zeros(len(groups), np.int64)
        for j in np.unique(groups[groups < last]):
            shares = np.exp(np.where(self._groups == j, self._log_counts - self.log_sizes[j], -np.inf))
            totals[groups == j] = rng.choice(len(shares), np.count_nonzero(groups == j), p=shares / shares.sum())
        machine, max_length, inner = self.strings.machine, self.strings.max_length, groups < last
        chances = rng.random((np.count_nonzero(inner), max_length + 1))
        automaton = machine.start, machine.offsets, machine.targets
        moves = walk_endings(*automaton, self._cost, self._weight, self._ways, totals[inner], chances)
        strings[inner] = self.strings.alphabet.decode(machine.symbols[moves[moves >= 0]], (moves >= 0).sum(axis=1), rng)
        todo, anything = np.flatnonzero(~inner), Characters(np.empty(0, np.int64))
        shares = np.exp(np.arange(max_length + 1) * math.log(_SCALAR_VALUES) - log_strings(max_length))
        while len(todo):
            lengths = rng.choice(len(shares), len(todo), p=shares / shares.sum())
            strings[todo] = anything.decode(np.ones(lengths.sum(), np.int64), lengths, rng)
            todo = todo[group_of(self.edges, self.strings.rounded(strings[todo])) < last]
        return list(strings)
