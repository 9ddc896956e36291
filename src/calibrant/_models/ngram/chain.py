"""An n-gram's probabilities over symbols: P(w | h) = direct(h, w) + backoff(h) P(w | h without its oldest symbol)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError
from calibrant._models.ngram.alphabet import END
from calibrant._models.ngram.trie import Trie

_MAX_SAMPLED_SYMBOLS = 200_000_000


@dataclass(frozen=True, eq=False)
class Automaton:
    """An n-gram as a weighted finite automaton. State i's moves are rows `offsets[i]` to `offsets[i + 1]`."""

    start: int
    offsets: Array
    symbols: Array
    targets: Array  # the next state, or -1 where the move ends the string
    mass: Array  # the probability of the move
    cost: Array  # the surprisal that the move adds to one string. "Unseen" is one move for many characters.


@dataclass(frozen=True, eq=False)
class Chain:
    """An interpolated Markov chain over symbols.

    Level k of the trie has the contexts of k symbols. For each level, `direct` has an entry for each n-gram and
    `backoff` one for each context. The empty context backs off to the uniform distribution over the end, the seen
    symbols and "unseen".
    """

    trie: Trie
    direct: list[Array]
    backoff: list[Array]

    @classmethod
    def estimate(cls, trie: Trie, counts: Array, smoothing: float) -> Chain:
        """Fit by Witten-Bell interpolation to the counts of the longest n-grams, which may be fractional."""
        direct, backoff = [], []
        for level in reversed(range(len(trie.grams))):
            context = trie.context_of_gram[level]
            reserved = smoothing * np.bincount(context)  # for backing off: so much for each distinct next symbol
            total = np.bincount(context, counts) + reserved
            divisor = np.where(total > 0, total, 1)
            direct.append(counts / divisor[context])
            backoff.append(np.where(total > 0, reserved / divisor, 1))
            if level:
                counts = np.bincount(trie.suffix_of_gram[level - 1], counts)
        return cls(trie, direct[::-1], backoff[::-1])

    @property
    def unseen(self) -> int:
        """The symbol for all that was not seen in training."""
        return self.trie.size - 2

    @property
    def start(self) -> int:
        """The symbol that stands before a string."""
        return self.trie.size - 1

    def gram_probabilities(self) -> Array:
        """Return P(last symbol | context) for each of the longest n-grams."""
        probability: Array = np.array(1 / (self.trie.size - 1))
        for level, context in enumerate(self.trie.context_of_gram):
            lower_order = probability[self.trie.suffix_of_gram[level - 1]] if level else probability
            probability = self.direct[level] + self.backoff[level][context] * lower_order
        return probability

    @cached_property
    def _padded(self) -> list[tuple[Array, Array]]:
        """Each level's `direct` and `backoff` with a last entry for index -1, which stands for what was not found."""
        return [
            (np.append(direct, 0), np.append(backoff, 1))
            for direct, backoff in zip(self.direct, self.backoff, strict=True)
        ]

    def probability(self, history: list[Array], symbols: Array) -> Array:
        """Return the probability of each symbol after its history. `history[k]` has the symbols k + 1 steps back."""
        trie = self.trie
        contexts = trie.find_contexts(history, len(symbols))
        longest = trie.grams[-1].find(contexts[-1] * trie.size + symbols)
        probability = self.gram_probabilities()[longest]
        missing = np.flatnonzero(longest < 0)
        interpolated: Array = np.array(1 / (trie.size - 1))
        for grams, context, (direct, backoff) in zip(trie.grams, contexts, self._padded, strict=True):
            gram = grams.find(context[missing] * trie.size + symbols[missing])
            interpolated = direct[gram] + backoff[context[missing]] * interpolated
        probability[missing] = interpolated
        return np.asarray(probability)

    def tempered(self, temperature: float) -> Chain:
        """Return the chain with each context's choices, of which backing off is one, raised to 1 / temperature."""
        new_direct, new_backoff = [], []
        for context, direct, backoff in zip(self.trie.context_of_gram, self.direct, self.backoff, strict=True):
            direct = direct ** (1 / temperature)
            backoff = backoff ** (1 / temperature)
            total = np.bincount(context, direct) + backoff
            new_direct.append(direct / total[context])
            new_backoff.append(backoff / total)
        return Chain(self.trie, new_direct, new_backoff)

    def sample(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the concatenated symbols of `n` strings, and their lengths."""
        trie = self.trie
        cumulative = [np.cumsum(np.append(0, direct)) for direct in self.direct]
        first_gram = [np.searchsorted(context, np.arange(context[-1] + 2)) for context in trie.context_of_gram]

        def draw_next(history: list[Array], count: int) -> Array:
            """Draw a symbol after each of `count` histories, from the longest context that does not back off."""
            symbols = rng.integers(trie.size - 1, size=count)  # for the strings that back off at every level
            pending = np.arange(count)
            for level, contexts in reversed(list(enumerate(trie.find_contexts(history, count)))):
                _, backoff = self._padded[level]
                is_direct = rng.random(len(pending)) >= backoff[contexts[pending]]
                context = contexts[pending[is_direct]]
                first = first_gram[level][context]
                stop = first_gram[level][context + 1]
                point = rng.uniform(cumulative[level][first], cumulative[level][stop])
                gram = np.clip(np.searchsorted(cumulative[level], point, side="right") - 1, first, stop - 1)
                symbols[pending[is_direct]] = trie.grams[level].values[gram] % trie.size
                pending = pending[~is_direct]
            return symbols

        unfinished = np.arange(n)
        history = [np.full(n, self.start) for _ in trie.contexts[1:]]
        strings_by_step = [unfinished[:0]]
        symbols_by_step = [unfinished[:0]]
        total_symbols = 0
        while len(unfinished):
            symbols = draw_next(history, len(unfinished))
            continues = symbols != END
            unfinished = unfinished[continues]
            history = [column[continues] for column in [symbols, *history][: len(history)]]
            strings_by_step.append(unfinished)
            symbols_by_step.append(symbols[continues])
            total_symbols += len(unfinished)
            if total_symbols > _MAX_SAMPLED_SYMBOLS:
                raise CalibrantError(f"{n} samples run past {_MAX_SAMPLED_SYMBOLS:,} symbols; draw fewer at a time")
        strings = np.concatenate(strings_by_step)
        return np.concatenate(symbols_by_step)[np.argsort(strings, kind="stable")], np.bincount(strings, minlength=n)

    def automaton(self, log_unseen_count: float, max_moves: int) -> Automaton | None:
        """Return the chain as an automaton, or None if that would have too many moves.

        With smoothing, every context of every level is a state and has a move for every symbol. Without, only the
        longest contexts and n-grams can occur. `log_unseen_count` is the log of how many characters are "unseen".
        """
        trie = self.trie
        depth = len(trie.contexts) - 1
        is_smoothed = bool(self.backoff[-1].any())
        levels = range(depth + 1) if is_smoothed else [depth]
        first_states = np.cumsum([0, *(len(trie.contexts[level].values) for level in levels)])
        moves = first_states[-1] * (trie.size - 1) if is_smoothed else len(trie.grams[-1].values)
        if moves > max_moves:
            return None
        states = np.concatenate([trie.histories(level, self.unseen) for level in levels])
        if is_smoothed:
            sources, symbols = np.divmod(np.arange(moves), trie.size - 1)
        else:
            sources, symbols = np.divmod(trie.grams[-1].values, trie.size)
        mass = self.probability(list(states[sources].T), symbols)
        possible = mass > 0
        sources, symbols, mass = sources[possible], symbols[possible], mass[possible]

        def find_states(history: list[Array], count: int) -> Array:
            """Return the state of each history's longest known context."""
            contexts = trie.find_contexts(history, count)
            state = np.full(count, -1)
            for first, level in zip(first_states, levels, strict=False):
                state = np.where(contexts[level] >= 0, first + contexts[level], state)
            return state

        next_history = [symbols, *states[sources].T][:depth]
        return Automaton(
            start=int(find_states([np.array([self.start])] * depth, 1)[0]),
            offsets=np.searchsorted(sources, np.arange(len(states) + 1)),
            symbols=symbols,
            targets=np.where(symbols == END, -1, find_states(next_history, len(symbols))),
            mass=mass,
            cost=np.maximum(-log(mass), 0.0) + np.where(symbols == self.unseen, log_unseen_count, 0.0),
        )
