"""An n-gram model with back-off, over numbered words (docs/methods.md#arpa-models).

Node 0 is the empty context, and the others are the n-grams, shorter ones first. A node's key is its prefix's node times
the number of words, plus its last word, so the keys are sorted and each node's children are adjacent. A state is the
node of the longest n-gram that the words so far end in. The 1-gram of word w is node 1 + w.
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
_MAX_SENTENCE_STEPS = 200_000
_MAX_SAMPLED_WORDS = 200_000_000


class Mixture(NamedTuple):
    """The model as P(w | h) = direct(h, w) + backoff(h) P(w | a shorter h), with negative direct parts set to 0.

    The direct part is what a listed n-gram has beyond what backing off would give it.
    The mixture is the proposal for rejection sampling. Each array is indexed by node.
    """

    cumulative: Array  # the sum of the direct parts of all earlier nodes
    first_child: Array
    proposal_mass: Array  # of all words after the node, under the mixture
    acceptance: Array  # the probability of keeping a proposal of the node
    true_mass: Array  # of all words after the node, under the model itself


@dataclass(frozen=True, eq=False)
class Backoff:
    """The n-grams of an ARPA model. The arrays have an entry for each node, and logs are natural."""

    size: int  # of the vocabulary
    keys: Array
    logprob: Array
    backoff: Array

    @cached_property
    def levels(self) -> list[slice]:
        """The nodes of the 1-grams, those of the 2-grams, and so on."""
        ends = [1]
        while ends[-1] < len(self.keys):
            ends.append(int(np.searchsorted(self.keys, ends[-1] * self.size)))
            if ends[-1] == ends[-2]:
                raise ValueError("an n-gram has no prefix")
        return [slice(*pair) for pair in pairwise(ends)]

    def _advance(self, states: Array, words: Array, suffixes: Array) -> tuple[Array, Array]:
        """Return the state after each word, and the sum of the log back-off weights on the way to it.

        A state that has no n-gram for its word backs off to its entry in `suffixes`, and tries again.
        """
        nodes = np.empty_like(states)
        log_backoff = np.zeros(len(states))
        pending = np.arange(len(states))
        while len(pending):
            matches = find_keys(self.keys, states * self.size + words[pending])
            nodes[pending] = matches
            missed = matches < 0
            pending = pending[missed]
            states = states[missed]
            log_backoff[pending] += self.backoff[states]
            states = suffixes[states]
        return nodes, log_backoff

    @cached_property
    def _suffix_links(self) -> tuple[Array, Array]:
        """Each node's longest proper suffix that is a node, and the log back-off weight that leads to it."""
        suffixes = np.zeros(len(self.keys), np.int64)
        log_weights = np.full(len(self.keys), -np.inf)
        for level in self.levels[1:]:
            prefixes, words = np.divmod(self.keys[level], self.size)
            suffixes[level], log_backoff = self._advance(suffixes[prefixes], words, suffixes)
            log_weights[level] = log_backoff + self.backoff[prefixes]
        return suffixes, log_weights

    def score_words(self, words: Array, starts: Array) -> tuple[Array, Array]:
        """Return the log-probability of each word of concatenated sentences, and the state before it.

        Only the last few words decide a state, so each pass takes all positions at once, with one more word of context.
        """
        suffixes, _ = self._suffix_links
        nodes = 1 + words
        for _order in self.levels:
            states = np.roll(nodes, 1)
            states[starts] = 1 + START
            nodes, log_backoff = self._advance(states, words, suffixes)
        return self.logprob[nodes] + log_backoff, states

    @cached_property
    def mixture(self) -> Mixture:
        """The model as a mixture over the suffixes of each context, from which words are drawn by rejection."""
        suffixes, log_weights = self._suffix_links
        nodes = len(self.keys)
        prefixes, words = np.divmod(self.keys, self.size)
        prefixes[0] = 0
        probability = np.where(words == START, 0.0, np.exp(self.logprob))  # <s> is only ever a context
        probability[0] = 0.0
        direct = probability - np.exp(log_weights) * probability[suffixes]
        positive = np.maximum(direct, 0)
        proposal = positive.copy()
        proposal_mass = np.bincount(prefixes, positive, nodes)
        true_mass = np.bincount(prefixes, direct, nodes)
        for level in self.levels:
            proposal[level] += np.exp(log_weights[level]) * proposal[suffixes[level]]
            for mass in (proposal_mass, true_mass):
                mass[level] += np.exp(self.backoff[level]) * mass[suffixes[level]]
        return Mixture(
            cumulative=np.append(0, np.cumsum(positive)),
            first_child=np.searchsorted(self.keys, np.arange(nodes + 1) * self.size),
            proposal_mass=proposal_mass,
            acceptance=np.divide(probability, proposal, out=np.zeros(nodes), where=proposal > 0),
            true_mass=true_mass,
        )

    def context_masses(self) -> Array:
        """Return what the probabilities add up to, in each context that a sentence can reach."""
        return np.asarray(self.mixture.true_mass[1:][self.keys[1:] % self.size != END])

    def log_normalisers(self, states: Array) -> Array:
        """Return the log of what the probabilities add up to in each of these states."""
        return log(np.maximum(self.mixture.true_mass[states], 0))

    def _propose(self, states: Array, rng: np.random.Generator) -> Array:
        """Return a next word for each state, drawn from the mixture."""
        mixture = self.mixture
        suffixes, _ = self._suffix_links
        words = np.empty_like(states)
        pending = np.arange(len(states))
        while len(pending):
            first = mixture.first_child[states]
            stop = mixture.first_child[states + 1]
            point = mixture.cumulative[first] + rng.random(len(pending)) * mixture.proposal_mass[states]
            is_direct = (point < mixture.cumulative[stop]) | (states == 0)  # the empty context cannot back off
            nodes = np.searchsorted(mixture.cumulative, point[is_direct], "right") - 1
            nodes = np.clip(nodes, first[is_direct], stop[is_direct] - 1)
            words[pending[is_direct]] = self.keys[nodes] % self.size
            pending = pending[~is_direct]
            states = suffixes[states[~is_direct]]
        return words

    def _generate(self, n: int, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
        """Yield (sentence numbers, their next words) at each step. A rejected proposal or `</s>` adds no word."""
        suffixes, _ = self._suffix_links
        unfinished = np.arange(n)
        states = np.full(n, 1 + START)
        total_words = 0
        for _step in range(_MAX_SENTENCE_STEPS):
            if not len(unfinished):
                return
            words = self._propose(states, rng)
            nodes, _ = self._advance(states, words, suffixes)
            accepted = rng.random(len(unfinished)) < self.mixture.acceptance[nodes]
            continues = ~accepted | (words != END)
            yield unfinished[accepted & continues], words[accepted & continues]
            states = np.where(accepted, nodes, states)[continues]
            unfinished = unfinished[continues]
            total_words += len(unfinished)
            if total_words > _MAX_SAMPLED_WORDS:
                raise CalibrantError(f"{n} samples run past {_MAX_SAMPLED_WORDS:,} words; draw fewer at a time")
        raise CalibrantError(
            f"a sentence that the model drew did not end in {_MAX_SENTENCE_STEPS:,} words; "
            "give one that was trained with </s>"
        )

    def sample(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the concatenated words of `n` sentences, and their lengths. Each context is normalised."""
        empty = np.empty(0, np.int64)
        sentences, words = map(np.concatenate, zip((empty, empty), *self._generate(n, rng), strict=True))
        return words[np.argsort(sentences, kind="stable")], np.bincount(sentences, minlength=n)


def find_keys(keys: Array, queries: Array) -> Array:
    """Return the index of each query among the sorted keys, or -1."""
    index = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
    return np.where(keys[index] == queries, index, -1)
