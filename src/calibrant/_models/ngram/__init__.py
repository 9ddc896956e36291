"""N-gram models: true distributions over all strings."""

from __future__ import annotations

import math
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal

import numpy as np

from calibrant import _storage
from calibrant._arrays import Array, Seed, as_labels, factorise, log
from calibrant._errors import CalibrantError, check_whole, quote
from calibrant._losses import LossLike
from calibrant._models.fitting import FitReport, fittable, minimise, training_data
from calibrant._models.ngram.alphabet import CODE_POINTS, Characters, Words
from calibrant._models.ngram.chain import Automaton, Chain
from calibrant._models.ngram.sorting import fit_recalibrated
from calibrant._models.ngram.trie import Events, Keys, Trie
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_spectrum
from calibrant._models.table import Saved
from calibrant._spectrum import Spectrum

MAX_ORDER = 6
_LATTICE_MOVES = 400_000
_LATTICE_LENGTH = 60  # the mean length past which strings are sampled rather than counted
_SAMPLED_SYMBOLS = 1_500_000
_BATCH = 1 << 13


def _texts(labels: Array) -> list[str]:
    texts: list[str] = labels.tolist()
    if not set(map(type, texts)) <= {str, np.str_}:
        index = next(index for index, text in enumerate(texts) if not isinstance(text, str))
        raise CalibrantError(f"outcomes[{index}] is {quote(texts[index])}; an n-gram models strings")
    return texts


class NGram(Saved):
    """A distribution over all strings, in which each character or word depends on the few before it.

    >>> model = NGram.fit(["ab", "ac"], order=2, smoothing=0)
    >>> np.exp(model.log_prob(["ab", "b"])).tolist()
    [0.5, 0.0]
    """

    fit_report: FitReport
    """How the fit went."""
    _alphabet: Characters | Words
    _chain: Chain
    _mean_length: float

    def __init__(self) -> None:
        raise TypeError("make an NGram with NGram.fit(outcomes) or calibrant.load(path)")

    @classmethod
    def _of(cls, alphabet: Characters | Words, chain: Chain, mean_length: float) -> NGram:
        made = cls.__new__(cls)
        made._alphabet, made._chain, made._mean_length = alphabet, chain, mean_length
        return made

    @classmethod
    def fit(
        cls,
        outcomes: Any,
        weights: Any = None,
        *,
        order: int = 3,
        unit: Literal["char", "word"] = "char",
        loss: LossLike = "log",
        smoothing: float = 1.0,
        alpha: float = 1.0,
        iterations: int = 200,
        recalibrated: bool = False,
    ) -> NGram:
        """Fit to strings under any loss that is concave in the surprisal.

        `smoothing` scales Witten-Bell interpolation, and 0 is none. Weights act as counts; if their mean is below 1,
        as with probabilities, they are first scaled to a mean of 1. `alpha` raises each distinct outcome's weight to
        that power, which is the paper's heuristic. Words are split at white space.

        With `recalibrated`, `iterations` gradient steps lower the loss that the model will have after `calibrate`.
        Until then it only sorts strings well, and is worse than the plain fit.
        """
        if isinstance(order, bool) or order not in range(1, MAX_ORDER + 1):
            raise CalibrantError(f"order is {quote(order)}; give a whole number from 1 to {MAX_ORDER}")
        if unit not in ("char", "word"):
            raise CalibrantError(f"unit is {quote(unit)}; give 'char' or 'word'")
        for name, value in (("smoothing", smoothing), ("alpha", alpha)):
            if not 0 <= value < 1e100:
                raise CalibrantError(f"{name} is {value}; give a finite number that is not negative")
        check_whole("iterations", iterations, 0)
        objective, (labels, mass) = fittable(loss), training_data(outcomes, weights)
        mass = mass / min(mass.mean(), 1)
        if alpha != 1:
            labels, codes = factorise(labels)
            summed = np.bincount(codes, mass)
            powered = (summed / summed.max()) ** alpha
            labels, mass = training_data(labels, powered * (mass.sum() / powered.sum()))
        texts = _texts(labels)
        alphabet = (Characters if unit == "char" else Words).of(texts)
        symbols, lengths, _ = alphabet.encode(texts)
        events = Events.of(symbols, lengths, int(order), len(alphabet) + 2)
        trie, gram = Trie.of(events, len(alphabet) + 3)
        uses, mean_length = trie.uses(gram, events.starts), float(np.average(lengths, weights=mass))

        def model_of(counts: Array) -> NGram:
            return cls._of(alphabet, Chain.estimate(trie, counts, smoothing), mean_length)

        def refit(reweighted: Array) -> tuple[NGram, Array]:
            model = model_of(reweighted @ uses)
            return model, uses @ log(model._chain.of_longest())

        model: NGram
        if recalibrated:
            model, report = fit_recalibrated(model_of, uses, labels, mass, objective, iterations)
        else:
            model, report = minimise(refit, labels, mass, objective, iterations)
        model.fit_report = report
        return model

    def __repr__(self) -> str:
        unit = "characters" if isinstance(self._alphabet, Characters) else "words"
        return (
            f"NGram(order {len(self._chain.direct)}, {len(self._alphabet)} {unit}, "
            f"{len(self._chain.direct[-1])} n-grams)"
        )

    def _sum_over(self, outcomes: Any, term: Any) -> Array:
        """For each string, the sum of `term(log-probability)` over its symbols and its end."""
        texts, sums = _texts(as_labels(outcomes, "outcomes")), [np.empty(0)]
        step = max(_BATCH, len(self._chain.direct[-1]) // 8)
        for at in range(0, len(texts), step):
            symbols, lengths, shares = self._alphabet.encode(texts[at : at + step])
            events = Events.of(symbols, lengths, len(self._chain.direct), self._chain.start)
            logprob = log(self._chain.probability(events.history, events.symbols))
            logprob[events.symbols == self._chain.unseen] += shares
            sums.append(np.add.reduceat(term(logprob), events.starts))
        return np.concatenate(sums)

    def _uses(self, texts: list[str]) -> Any:
        """How often each string has each of the longest n-grams."""
        trie = self._chain.trie
        events = Events.of(*self._alphabet.encode(texts)[:2], len(trie.grams), self._chain.start)
        context = trie.locate(events.history, len(events.symbols))[-1]
        return trie.uses(trie.grams[-1].find(context * trie.size + events.symbols), events.starts)

    def log_prob(self, outcomes: Any) -> Array:
        """The natural-log probability of each string."""
        # A certain symbol's probability can round to just above 1.
        return np.minimum(self._sum_over(outcomes, np.asarray), 0.0)

    def sample(self, n: int, rng: Seed = None) -> list[str]:
        """`n` independent strings. `rng` is a seed or a NumPy generator."""
        check_whole("n", n, 0)
        generator = np.random.default_rng(rng)
        return self._alphabet.decode(*self._chain.sample(n, generator), generator)

    def tempered(self, temperature: float) -> NGram:
        """A flatter model (above 1) or a sharper one, with the same strings possible."""
        if not 0.05 <= temperature <= 20:
            raise CalibrantError(f"temperature is {temperature}; give a number from 0.05 to 20")
        made = self._of(self._alphabet, self._chain.tempered(temperature), self._mean_length)
        made.fit_report = self.fit_report
        return made

    @cached_property
    def _automaton(self) -> Automaton | None:
        if (isinstance(self._alphabet, Words) and self._chain.backoff[-1].any()) or self._mean_length > _LATTICE_LENGTH:
            return None
        return self._chain.automaton(getattr(self._alphabet, "log_unseen", 0.0), _LATTICE_MOVES)

    @cached_property
    def _spectrum(self) -> Spectrum:
        if self._automaton is None:
            samples = int(np.clip(_SAMPLED_SYMBOLS / (self._mean_length + 1), 512, DEFAULT_SAMPLES))
            return sampled_spectrum(self, samples, tempered=self._mean_length <= 20)
        from calibrant._models.ngram.lattice import lattice_spectrum

        return lattice_spectrum(self._automaton)

    def spectrum(self) -> Spectrum:
        """The spectrum, by dynamic programming or, for a very large or smoothed word model, from seeded samples."""
        return self._spectrum

    def _state(self) -> _storage.State:
        chain, seen = self._chain, self._alphabet.seen
        arrays = {"alphabet": _storage.labels_to_array(np.array(seen, object)) if isinstance(seen, list) else seen}
        for k, (contexts, grams) in enumerate(zip(chain.trie.contexts, chain.trie.grams, strict=True)):
            arrays |= {
                f"contexts{k}": contexts.values,
                f"grams{k}": grams.values,
                f"direct{k}": chain.direct[k],
                f"backoff{k}": chain.backoff[k],
            }
        header = {"kind": "ngram", "order": len(chain.direct), "unit": "word" if isinstance(seen, list) else "char"}
        return {**header, "mean_length": self._mean_length, "fit": asdict(self.fit_report)}, arrays

    @classmethod
    def _restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> NGram:
        seen, levels = _storage.labels_from_array(arrays["alphabet"]), range(header["order"])
        alphabet = Words(_texts(seen)) if header["unit"] == "word" else Characters(seen)
        contexts, grams, direct, backoff = (
            [arrays[f"{name}{k}"] for k in levels] for name in ("contexts", "grams", "direct", "backoff")
        )
        chain = Chain(Trie(len(alphabet) + 3, list(map(Keys, contexts)), list(map(Keys, grams))), direct, backoff)
        sound = header["unit"] == "word" or ((seen >= 0) & (seen < CODE_POINTS)).all()
        sound = sound and all((np.diff(keys, prepend=-1) > 0).all() for keys in (*contexts, *grams))
        for k, owner in enumerate(chain.trie.owners):
            sound = sound and owner[-1] + 1 == len(contexts[k]) and min(direct[k].min(), backoff[k].min()) >= 0
            sound = sound and np.allclose(np.bincount(owner, direct[k]) + backoff[k], 1)
        if not (
            sound
            and levels
            and all(index.min() >= 0 for index in chain.trie.shorter)
            and math.isfinite(header["mean_length"])
        ):
            raise ValueError("the n-gram is not a distribution")
        made = cls._of(alphabet, chain, header["mean_length"])
        made.fit_report = FitReport(**{**header["fit"], "objective": tuple(header["fit"]["objective"])})
        return made
