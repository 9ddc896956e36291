"""Encoding strings as symbols, and sharing the probability of the symbol "unseen" among all that it could be.

"Unseen" is the one symbol for every character or word that was not in the training data.
"""

import math
import sys
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Self

import numpy as np

from calibrant._base.arrays import Array

END = 0  # the symbols that were seen in training follow from 1; then come "unseen" and the start symbol
CODE_POINTS = sys.maxunicode + 1
_SURROGATES = np.arange(0xD800, 0xE000)


def _to_code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)


def _to_strings(points: Array, lengths: Array) -> list[str]:
    """Return concatenated code points as strings of these lengths."""
    text = points.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
    ends = np.cumsum(lengths).tolist()
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@cache
def _space_code_points() -> Array:
    return np.array([point for point in range(0x3001) if chr(point).isspace()])  # U+3000 is the last white space


class Characters:
    """The code points that were seen in training. All the others share "unseen" evenly, unless they are forbidden."""

    def __init__(self, seen: Array, forbidden: Array = _SURROGATES) -> None:
        self.seen = seen
        self._forbidden = forbidden
        self._seen_or_forbidden = np.union1d(seen, forbidden)
        self.log_unseen_count = math.log(CODE_POINTS - len(self._seen_or_forbidden))

    @classmethod
    def of(cls, texts: list[str]) -> Self:
        return cls(np.flatnonzero(np.bincount(_to_code_points("".join(texts)))))

    def __len__(self) -> int:
        return len(self.seen)

    def encode(self, texts: list[str]) -> tuple[Array, Array, Array]:
        """Return the texts' concatenated symbols, their lengths, and each unseen character's log share of "unseen"."""
        points = _to_code_points("".join(texts))
        symbol_of_point = np.full(max(points.max(initial=0), self.seen.max(initial=0)) + 1, len(self) + 1)
        symbol_of_point[self.seen] = np.arange(1, len(self) + 1)
        symbols = symbol_of_point[points]
        log_shares = np.where(np.isin(points[symbols > len(self)], self._forbidden), -np.inf, -self.log_unseen_count)
        return symbols, np.fromiter(map(len, texts), np.int64, len(texts)), log_shares

    def decode(self, symbols: Array, lengths: Array, rng: np.random.Generator) -> list[str]:
        """Return concatenated symbols as strings of these lengths, with a random character for each "unseen"."""
        points = np.append(self.seen, 0)[symbols - 1]
        pending = np.flatnonzero(symbols > len(self))
        while len(pending):
            points[pending] = rng.integers(CODE_POINTS, size=len(pending))
            pending = pending[np.isin(points[pending], self._seen_or_forbidden)]
        return _to_strings(points, lengths)


class Words:
    """The words that were seen in training, split at white space.

    Other words share "unseen" by their spelling: a geometric length, and letters as frequent as in the seen words.
    """

    def __init__(self, seen: list[str]) -> None:
        self.seen = seen
        self._index = {word: symbol for symbol, word in enumerate(seen, 1)}

    @classmethod
    def of(cls, texts: list[str]) -> Self:
        return cls(sorted(set(chain.from_iterable(map(str.split, texts)))))

    def __len__(self) -> int:
        return len(self.seen)

    @cached_property
    def _spelling_model(self) -> tuple[Characters, Array, float]:
        """The letters, their probabilities with that of an unseen one last, and the chance of ending after a letter."""
        points, counts = np.unique(_to_code_points("".join(self.seen)), return_counts=True)
        letters = Characters(points, np.union1d(_SURROGATES, _space_code_points()))
        stop = (len(self) + 1) / (counts.sum() + 2)
        return letters, np.append(counts, 1) / (counts.sum() + 1), stop

    def _score_spellings(self, words: list[str]) -> Array:
        """Return each word's log-probability under the spelling model."""
        letters, frequencies, stop = self._spelling_model
        symbols, lengths, log_shares = letters.encode(words)
        logprob = np.log(frequencies)[symbols - 1]
        logprob[symbols > len(letters)] += log_shares
        totals = np.bincount(np.repeat(np.arange(len(words)), lengths), logprob, len(words))
        return np.asarray(totals + math.log(stop) + (lengths - 1) * math.log1p(-stop))

    @cached_property
    def _log_unseen_mass(self) -> float:
        """The log of the probability that the spelling model gives to all the unseen words."""
        return math.log1p(-np.exp(self._score_spellings(self.seen)).sum())

    def encode(self, texts: list[str]) -> tuple[Array, Array, Array]:
        """Return the texts' concatenated symbols, their lengths, and each unseen word's log share of "unseen"."""
        sentences = list(map(str.split, texts))
        words = list(chain.from_iterable(sentences))
        symbols = np.fromiter(map(self._index.get, words, repeat(len(self) + 1)), np.int64, len(words))
        unseen = [words[index] for index in np.flatnonzero(symbols > len(self))]
        log_shares = self._score_spellings(unseen) - self._log_unseen_mass if unseen else np.empty(0)
        return symbols, np.fromiter(map(len, sentences), np.int64, len(sentences)), log_shares

    def decode(self, symbols: Array, lengths: Array, rng: np.random.Generator) -> list[str]:
        """Return concatenated symbols as strings of so many words, with a random spelling for each "unseen"."""
        words = np.array([*self.seen, ""], object)[symbols - 1]
        pending = np.flatnonzero(symbols > len(self))
        while len(pending):
            letters, frequencies, stop = self._spelling_model
            sizes = rng.geometric(stop, len(pending))
            words[pending] = letters.decode(rng.choice(len(frequencies), sizes.sum(), p=frequencies) + 1, sizes, rng)
            pending = pending[[word in self._index for word in words[pending]]]
        return [" ".join(sentence) for sentence in np.split(words, np.cumsum(lengths))[:-1]]
