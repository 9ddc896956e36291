"""The record behind an `NGram`: an alphabet, and a chain over its symbols."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, as_labels, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.spectrum import Census
from calibrant._models.fitting import FitReport
from calibrant._models.ngram.alphabet import CODE_POINTS, Characters, Words
from calibrant._models.ngram.chain import Automaton, Chain
from calibrant._models.ngram.trie import Events, Keys, Trie
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_census

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LATTICE_MOVES = 400_000
_LATTICE_LENGTH = 60  # the mean length past which strings are sampled rather than counted
_SAMPLED_SYMBOLS = 1_500_000
_SAVED_LENGTH = 10_000  # the mean length past which samples take too long for a spectrum to be saved unasked
_BATCH = 1 << 13


def as_texts(labels: Array) -> list[str]:
    texts: list[str] = labels.tolist()
    if not set(map(type, texts)) <= {str, np.str_}:
        index = next(index for index, text in enumerate(texts) if not isinstance(text, str))
        raise CalibrantError(f"outcomes[{index}] is {quote(texts[index])}; an n-gram models strings")
    return texts


@dataclass(frozen=True, eq=False)
class Grams:
    """It scores, samples and tempers as the public class does."""

    alphabet: Characters | Words
    chain: Chain
    mean_length: float
    report: FitReport
    saved: Census | None = None  # its spectrum, from a file

    @property
    def order(self) -> int:
        return len(self.chain.direct)

    def sum_over(self, outcomes: Column, term: Callable[[Array], Array]) -> Array:
        """For each string, the sum of `term(log-probability)` over its symbols and its end."""
        texts, sums = as_texts(as_labels(outcomes, "outcomes")), [np.empty(0)]
        step = max(_BATCH, len(self.chain.direct[-1]) // 8)
        for at in range(0, len(texts), step):
            symbols, lengths, shares = self.alphabet.encode(texts[at : at + step])
            events = Events.of(symbols, lengths, self.order, self.chain.start)
            logprob = log(self.chain.probability(events.history, events.symbols))
            logprob[events.symbols == self.chain.unseen] += shares
            sums.append(np.add.reduceat(term(logprob), events.starts))
        return np.concatenate(sums)

    def uses(self, texts: list[str]) -> csr_array:
        """How often each string has each of the longest n-grams."""
        trie = self.chain.trie
        events = Events.of(*self.alphabet.encode(texts)[:2], self.order, self.chain.start)
        context = trie.locate(events.history, len(events.symbols))[-1]
        return trie.uses(trie.grams[-1].find(context * trie.size + events.symbols), events.starts)

    def log_prob(self, outcomes: Column) -> Array:
        """A certain symbol's probability can round to just above 1, so the sum stops at 0."""
        return np.minimum(self.sum_over(outcomes, np.asarray), 0.0)

    def sample(self, n: int, rng: np.random.Generator) -> list[str]:
        return self.alphabet.decode(*self.chain.sample(n, rng), rng)

    def tempered(self, temperature: float) -> Grams:
        return replace(self, chain=self.chain.tempered(temperature), saved=None)

    @cached_property
    def automaton(self) -> Automaton | None:
        """Its states and moves, where its strings can be counted."""
        if self.mean_length > _LATTICE_LENGTH:
            return None
        if isinstance(self.alphabet, Characters):
            return self.chain.automaton(self.alphabet.log_unseen, _LATTICE_MOVES)
        return None if self.chain.backoff[-1].any() else self.chain.automaton(0.0, _LATTICE_MOVES)

    @cached_property
    def census(self) -> Census:
        if self.saved is not None:
            return self.saved
        if self.automaton is None:
            samples = int(np.clip(_SAMPLED_SYMBOLS / (self.mean_length + 1), 512, DEFAULT_SAMPLES))
            return sampled_census(self, self, samples, tempered=self.mean_length <= 20)
        from calibrant._models.ngram.lattice import lattice_census

        return lattice_census(self.automaton)

    def state(self) -> storage.State:
        chain, seen = self.chain, self.alphabet.seen
        arrays = {"alphabet": storage.labels_to_array(np.array(seen, object)) if isinstance(seen, list) else seen}
        for k, (contexts, grams) in enumerate(zip(chain.trie.contexts, chain.trie.grams, strict=True)):
            arrays |= {f"contexts{k}": contexts.values, f"grams{k}": grams.values}
            arrays |= {f"direct{k}": chain.direct[k], f"backoff{k}": chain.backoff[k]}
        header = {"kind": "ngram", "order": self.order, "unit": "word" if isinstance(seen, list) else "char"}
        return storage.State({**header, "mean_length": self.mean_length, "fit": asdict(self.report)}, arrays)

    def state_with_spectrum(self) -> storage.State:
        """`state` is without it, as checkpoints know a model by that."""
        header, arrays = state = self.state()
        if self.mean_length > _SAVED_LENGTH or self.automaton is not None:
            return state
        try:
            flags, own = self.census.state()
        except CalibrantError:  # as where a sharpened model's strings never end, which scoring will say
            return state
        return storage.State(header | {"spectrum": flags}, arrays | {f"spectrum/{name}": own[name] for name in own})

    @classmethod
    def restore(cls, state: storage.State) -> Grams:
        header, arrays = state
        seen, levels = storage.labels_from_array(arrays["alphabet"]), range(header["order"])
        alphabet = Words(as_texts(seen)) if header["unit"] == "word" else Characters(seen)
        contexts, grams, direct, backoff = (
            [arrays[f"{name}{k}"] for k in levels] for name in ("contexts", "grams", "direct", "backoff")
        )
        chain = Chain(Trie(len(alphabet) + 3, list(map(Keys, contexts)), list(map(Keys, grams))), direct, backoff)
        spelled = header["unit"] == "word" or ((seen >= 0) & (seen < CODE_POINTS)).all()
        if not (spelled and levels and math.isfinite(header["mean_length"]) and _is_sound(chain)):
            raise ValueError("the n-gram is not a distribution")
        report = FitReport(**{**header["fit"], "objective": tuple(header["fit"]["objective"])})
        saved = Census.restore(storage.part_of(state, "spectrum")) if "spectrum" in header else None
        return cls(alphabet, chain, header["mean_length"], report, saved)


def _is_sound(chain: Chain) -> bool:
    trie = chain.trie
    if not all((np.diff(keys.values, prepend=-1) > 0).all() for keys in (*trie.contexts, *trie.grams)):
        return False
    for owner, contexts, direct, backoff in zip(trie.owners, trie.contexts, chain.direct, chain.backoff, strict=True):
        if owner[-1] + 1 != len(contexts.values) or min(direct.min(), backoff.min()) < 0:
            return False
        if not np.allclose(np.bincount(owner, direct) + backoff, 1):
            return False
    return all(index.min() >= 0 for index in trie.shorter)
