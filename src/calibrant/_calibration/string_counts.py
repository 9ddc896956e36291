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
from calibrant._calibration.certificate import assign_groups
from calibrant._models.ngram.alphabet import Characters
from calibrant._models.ngram.chain import Automaton
from calibrant._models.ngram.model import NGram

_STEPS = (0.025, 0.05, 0.1)  # nats; the larger the step, the more rounding blurs the model's order of the strings
_TYPICAL_MAX_SURPRISAL = 60.0  # nats
_MAX_TABLE_ENTRIES = 60_000_000
_UNICODE_CHARACTERS = 0x110000 - 0x800  # without the surrogates


def log_string_count(max_length: int) -> float:
    """Return the log of the number of Unicode strings up to a length."""
    return float(special.logsumexp(np.arange(max_length + 1) * math.log(_UNICODE_CHARACTERS)))


@dataclass(frozen=True, eq=False)
class RoundedNGram:
    """A character n-gram over strings up to a length, with each symbol's surprisal rounded to `step` nats."""

    model: NGram
    alphabet: Characters
    automaton: Automaton
    max_length: int
    step: float

    @classmethod
    def of(cls, model: NGram, max_length: int, step: float | None = None) -> Self | None:
        """Round to this step, or else to the finest that memory allows. Return None if strings cannot be counted."""
        if not isinstance(model.alphabet, Characters) or model.automaton is None:
            return None
        if step is not None:
            return cls(model, model.alphabet, model.automaton, max_length, step)
        candidates = [cls(model, model.alphabet, model.automaton, max_length, size) for size in _STEPS]
        return next((ngram for ngram in candidates if ngram.fits_in_memory(_TYPICAL_MAX_SURPRISAL)), None)

    def fits_in_memory(self, max_surprisal: float) -> bool:
        """Return whether the table of counts up to this surprisal is small enough."""
        entries = (self.max_length + 1) * len(self.automaton.offsets) * (max_surprisal / self.step + 2)
        return entries <= _MAX_TABLE_ENTRIES

    def surprisal(self, outcomes: Column) -> Array:
        """Return each string's rounded surprisal, or NaN if it is too long."""
        labels = as_labels(outcomes, "outcomes")
        steps = self.model.sum_over_symbols(labels, lambda logprob: np.rint(np.abs(logprob) / self.step))
        lengths = np.fromiter(map(len, labels), int, len(labels))
        return np.where(lengths > self.max_length, np.nan, self.step * steps)


class StringCounts:
    """The number of strings in each group, as `log_sizes`, and uniform draws from a group."""

    def __init__(self, ngram: RoundedNGram, edges: Array) -> None:
        from calibrant._models.ngram.lattice import count_endings

        automaton, step = ngram.automaton, ngram.step
        self._ngram = ngram
        self._edges = edges
        self._cost = np.rint(automaton.cost / step).astype(np.int64)
        is_unseen = automaton.symbols == ngram.model.chain.unseen
        multiplicity = np.where(is_unseen, math.exp(ngram.alphabet.log_unseen_count), 1.0)
        surprisals = step * np.arange(math.ceil(edges.max(initial=0) / step) + 1)
        # ways[r, state, t] counts the endings from that state with at most r more symbols and a surprisal of t steps.
        # Each is scaled by exp(-t step), which makes it about a probability, so it cannot overflow.
        self._ways = np.zeros((ngram.max_length + 1, len(automaton.offsets) - 1, len(surprisals)))
        self._weight = multiplicity * np.exp(-step * self._cost)
        count_endings(automaton.offsets, automaton.targets, self._cost, self._weight, self._ways)
        self._log_counts = log(self._ways[-1, automaton.start]) + surprisals
        self._groups = assign_groups(edges, surprisals)
        log_sizes = [
            np.logaddexp.reduce(self._log_counts[self._groups == group], initial=-np.inf) for group in range(len(edges))
        ]
        log_total = log_string_count(ngram.max_length)
        last_share = max(1 - np.exp(np.array(log_sizes) - log_total).sum(), 0.0)
        self.log_sizes = np.append(log_sizes, log_total + log(last_share))

    def sample(self, groups: Array, rng: np.random.Generator) -> list[str]:
        """Return one uniform draw from each of these groups."""
        strings = np.empty(len(groups), object)
        is_last = groups == len(self._edges)
        strings[~is_last] = self._sample_counted_groups(groups[~is_last], rng)
        strings[is_last] = self._sample_last_group(int(is_last.sum()), rng)
        return list(strings)

    def _sample_counted_groups(self, groups: Array, rng: np.random.Generator) -> list[str]:
        """Draw a rounded surprisal within each group, and then a string that has it."""
        from calibrant._models.ngram.lattice import sample_paths

        totals = np.zeros(len(groups), np.int64)
        for group in np.unique(groups):
            shares = np.exp(np.where(self._groups == group, self._log_counts - self.log_sizes[group], -np.inf))
            totals[groups == group] = rng.choice(
                len(shares), np.count_nonzero(groups == group), p=shares / shares.sum()
            )
        automaton = self._ngram.automaton
        uniforms = rng.random((len(groups), self._ngram.max_length + 1))
        moves = sample_paths(
            automaton.start,
            automaton.offsets,
            automaton.targets,
            self._cost,
            self._weight,
            self._ways,
            totals,
            uniforms,
        )
        return self._ngram.alphabet.decode(automaton.symbols[moves[moves >= 0]], (moves >= 0).sum(axis=1), rng)

    def _sample_last_group(self, n: int, rng: np.random.Generator) -> Array:
        """Draw uniformly from all strings, and reject those of the other groups."""
        max_length = self._ngram.max_length
        empty_alphabet = Characters(np.empty(0, np.int64))  # whose one symbol, "unseen", decodes to any character
        shares = np.exp(np.arange(max_length + 1) * math.log(_UNICODE_CHARACTERS) - log_string_count(max_length))
        strings = np.empty(n, object)
        pending = np.arange(n)
        while len(pending):
            lengths = rng.choice(len(shares), len(pending), p=shares / shares.sum())
            strings[pending] = empty_alphabet.decode(np.ones(lengths.sum(), np.int64), lengths, rng)
            groups = assign_groups(self._edges, self._ngram.surprisal(strings[pending]))
            pending = pending[groups < len(self._edges)]
        return strings
