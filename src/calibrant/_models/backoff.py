"""An n-gram model with back-off, over numbered words (docs/methods.md#arpa-models).

Node 0 is the empty context, and the others are the n-grams, shorter ones first. A node's key is its prefix's node times
the number of words, plus its last word, so the keys are sorted and each node's children are adjacent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError

START, END, UNKNOWN = 0, 1, 2
_MOST_STEPS, _MOST_WORDS = 200_000, 200_000_000


class Mixture(NamedTuple):
    """The same model as P(w | h) = direct(h, w) + backoff(h) P(w | a shorter h), with negative parts set to 0."""

    running: Array  # the sum of the direct parts of all nodes before each
    children: Array  # each node's first
    mass: Array  # of all words after each node
    distribution: Array  # the share of the draws of each node that the true model would make too
    true_mass: Array


@dataclass(frozen=True, eq=False)
class Backoff:
    """The arrays have an entry for each node. Logs are natural."""

    size: int  # of the vocabulary
    keys: Array
    logprob: Array
    backoff: Array

    @cached_property
    def levels(self) -> list[slice]:
        """The nodes of each length, from 1."""
        ends = [1]
        while ends[-1] < len(self.keys):
            ends.append(int(np.searchsorted(self.keys, ends[-1] * self.size)))
            if ends[-1] == ends[-2]:
                raise ValueError("an n-gram has no prefix")
        return [slice(*pair) for pair in pairwise(ends)]

    def _step(self, states: Array, words: Array, links: Array) -> tuple[Array, Array]:
        """The longest n-gram that each word makes after its state, and the back-off weights passed on the way."""
        nodes, passed, todo = np.empty_like(states), np.zeros(len(states)), np.arange(len(states))
        while len(todo):
            found = find(self.keys, states * self.size + words[todo])
            nodes[todo], missed = found, found < 0
            todo, states = todo[missed], states[missed]
            passed[todo] += self.backoff[states]
            states = links[states]
        return nodes, passed

    @cached_property
    def _shorter(self) -> tuple[Array, Array]:
        """Each node's longest suffix that is a node, and the log of the weight that this has in the node's context."""
        links, weights = np.zeros(len(self.keys), np.int64), np.full(len(self.keys), -np.inf)
        for level in self.levels[1:]:
            prefixes, words = np.divmod(self.keys[level], self.size)
            links[level], passed = self._step(links[prefixes], words, links)
            weights[level] = passed + self.backoff[prefixes]
        return links, weights

    def along(self, words: Array, starts: Array) -> tuple[Array, Array]:
        """The log-probability of each word of sentences that lie end to end, and the state before it.

        Only the last few words decide a state, so each pass can take all positions at once, and one word more.
        """
        nodes = 1 + words
        for _ in range(len(self.levels)):
            states = np.roll(nodes, 1)
            states[starts] = 1 + START
            nodes, passed = self._step(states, words, self._shorter[0])
        return self.logprob[nodes] + passed, states

    @cached_property
    def mixture(self) -> Mixture:
        (links, weights), (prefixes, words) = self._shorter, np.divmod(self.keys, self.size)
        prefixes[0] = 0
        own = np.where(words == START, 0.0, np.exp(self.logprob))  # which is only ever a context
        own[0] = 0.0
        direct = own - np.exp(weights) * own[links]
        positive = np.maximum(direct, 0)
        upper = positive.copy()
        mass, true_mass = (np.bincount(prefixes, part, len(own)) for part in (positive, direct))
        for level in self.levels:
            upper[level] += np.exp(weights[level]) * upper[links[level]]
            for total in (mass, true_mass):
                total[level] += np.exp(self.backoff[level]) * total[links[level]]
        children = np.searchsorted(self.keys, np.arange(len(own) + 1) * self.size)
        kept = np.divide(own, upper, out=np.zeros(len(own)), where=upper > 0)
        return Mixture(np.append(0, np.cumsum(positive)), children, mass, kept, true_mass)

    def masses(self) -> Array:
        """What the probabilities add up to, in each context that a sentence can reach."""
        return np.asarray(self.mixture.true_mass[1:][self.keys[1:] % self.size != END])

    def log_mass(self, states: Array) -> Array:
        return log(np.maximum(self.mixture.true_mass[states], 0))

    def _propose(self, states: Array, rng: np.random.Generator) -> Array:
        running, children, mass, *_ = self.mixture
        words, todo = np.empty_like(states), np.arange(len(states))
        while len(todo):
            first, last = children[states], children[states + 1]
            point = running[first] + rng.random(len(todo)) * mass[states]
            here = (point < running[last]) | (states == 0)
            nodes = np.clip(np.searchsorted(running, point[here], "right") - 1, first[here], last[here] - 1)
            words[todo[here]] = self.keys[nodes] % self.size
            todo, states = todo[~here], self._shorter[0][states[~here]]
        return words

    def _steps(self, n: int, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
        """At each step, the sentences that go on and their words. One whose draw is rejected waits a step."""
        alive, states, total = np.arange(n), np.full(n, 1 + START), 0
        for _ in range(_MOST_STEPS):
            if not len(alive):
                return
            words = self._propose(states, rng)
            nodes, _ = self._step(states, words, self._shorter[0])
            taken = rng.random(len(alive)) < self.mixture.distribution[nodes]
            states, going = np.where(taken, nodes, states), ~taken | (words != END)
            yield alive[taken & going], words[taken & going]
            alive, states = alive[going], states[going]
            if (total := total + len(alive)) > _MOST_WORDS:
                raise CalibrantError(f"{n} samples run past {_MOST_WORDS:,} words; draw fewer at a time")
        raise CalibrantError(
            f"a sentence that the model drew did not end in {_MOST_STEPS:,} words; give one that was trained with </s>"
        )

    def sample(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The words of `n` sentences, laid end to end, and their lengths. Each context is normalised."""
        nothing = np.empty(0, np.int64)
        owners, words = map(np.concatenate, zip((nothing, nothing), *self._steps(n, rng), strict=True))
        return words[np.argsort(owners, kind="stable")], np.bincount(owners, minlength=n)


def find(keys: Array, wanted: Array) -> Array:
    """The place of each among the sorted keys, or -1."""
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[at] == wanted, at, -1)
