"""The public n-gram model: fitting, scoring, sampling and saving it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, as_labels, factorise, log
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_integer, quote
from calibrant._base.options import PathLike
from calibrant._core.losses import LossLike
from calibrant._core.spectrum import Spectrum
from calibrant._models.fitting import FitReport, majorise_minimise, validate_training_data, validate_training_loss
from calibrant._models.ngram.alphabet import CODE_POINTS, Characters, Words
from calibrant._models.ngram.chain import Automaton, Chain
from calibrant._models.ngram.constrained_fit import fit_recalibrated
from calibrant._models.ngram.counting import BATCH_CHARACTERS, NGramCounts, count_ngrams
from calibrant._models.ngram.trie import Events, Keys, Trie
from calibrant._models.protocols import BuiltInModel
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_spectrum

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_AUTOMATON_MOVES = 400_000
_MAX_COUNTED_LENGTH = 60  # the mean length past which strings are sampled rather than counted
_SAMPLED_SYMBOLS = 1_500_000  # for a spectrum
_MAX_SAVED_LENGTH = 10_000  # the mean length past which samples take too long for a spectrum to be saved unasked
_BATCH_STRINGS = 1 << 13
MAX_ORDER = 6


def as_texts(labels: Array) -> list[str]:
    """Return outcomes as a list of strings, or refuse the first that is not one."""
    texts: list[str] = labels.tolist()
    if not set(map(type, texts)) <= {str, np.str_}:
        index = next(index for index, text in enumerate(texts) if not isinstance(text, str))
        raise CalibrantError(f"outcomes[{index}] is {quote(texts[index])}; an n-gram models strings")
    return texts


@dataclass(frozen=True, eq=False, repr=False)
class NGram(BuiltInModel):
    """A distribution over all strings, in which each character or word depends on the few before it.

    >>> model = NGram.fit(["ab", "ac"], order=2, smoothing=0)
    >>> np.exp(model.log_prob(["ab", "b"])).tolist()
    [0.5, 0.0]
    """

    alphabet: Characters | Words
    chain: Chain
    mean_length: float
    report: FitReport
    saved_spectrum: Spectrum | None = None

    @property
    def order(self) -> int:
        return len(self.chain.direct)

    def sum_over_symbols(self, outcomes: Column, term: Callable[[Array], Array]) -> Array:
        """Return, for each string, the sum of `term(log-probability)` over its symbols and its end."""
        texts = as_texts(as_labels(outcomes, "outcomes"))
        batch_size = max(_BATCH_STRINGS, len(self.chain.direct[-1]) // 8)
        sums = [np.empty(0)]
        for first in range(0, len(texts), batch_size):
            symbols, lengths, log_shares = self.alphabet.encode(texts[first : first + batch_size])
            events = Events.of(symbols, lengths, order=self.order, start=self.chain.start)
            logprob = log(self.chain.probability(events.history, events.symbols))
            logprob[events.symbols == self.chain.unseen] += log_shares
            sums.append(np.add.reduceat(term(logprob), events.starts))
        return np.concatenate(sums)

    def count_matrix(self, texts: list[str]) -> csr_array:
        """Return how often each string has each of the longest n-grams, shaped (strings, n-grams)."""
        trie = self.chain.trie
        symbols, lengths, _ = self.alphabet.encode(texts)
        events = Events.of(symbols, lengths, order=self.order, start=self.chain.start)
        context = trie.find_contexts(events.history, len(events.symbols))[-1]
        return trie.count_matrix(trie.grams[-1].find(context * trie.size + events.symbols), events.starts)

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each string."""
        # A certain symbol's probability can round to just above 1, so the sum stops at 0.
        return np.minimum(self.sum_over_symbols(outcomes, term=lambda logprob: logprob), 0.0)

    def sample(self, n: int, rng: Seed = None) -> list[str]:
        """Return `n` independent strings. `rng` is a seed or a NumPy generator."""
        check_integer("n", n, 0, MAX_SAMPLES)
        generator = np.random.default_rng(rng)
        return self.alphabet.decode(*self.chain.sample(n, generator), generator)

    def tempered(self, temperature: float) -> Self:
        """Return a flatter model (above 1) or a sharper one, with the same strings possible."""
        if not 0.05 <= temperature <= 20:
            raise CalibrantError(f"temperature is {temperature}; give a number from 0.05 to 20")
        return replace(self, chain=self.chain.tempered(temperature), saved_spectrum=None)

    @cached_property
    def automaton(self) -> Automaton | None:
        """The model as an automaton, or None if its strings cannot be counted."""
        if self.mean_length > _MAX_COUNTED_LENGTH:
            return None
        if isinstance(self.alphabet, Characters):
            return self.chain.automaton(self.alphabet.log_unseen_count, _MAX_AUTOMATON_MOVES)
        # Smoothing allows unseen words, whose probabilities differ with their spelling.
        return None if self.chain.backoff[-1].any() else self.chain.automaton(0.0, _MAX_AUTOMATON_MOVES)

    def spectrum(self) -> Spectrum:
        """Return the spectrum, by dynamic programming or, for a very large or smoothed word model, from samples."""
        return self._spectrum

    @cached_property
    def _spectrum(self) -> Spectrum:
        """The saved spectrum, or else one counted on the automaton, or without an automaton one from samples."""
        if self.saved_spectrum is not None:
            return self.saved_spectrum
        if self.automaton is None:
            samples = int(np.clip(_SAMPLED_SYMBOLS / (self.mean_length + 1), 512, DEFAULT_SAMPLES))
            return sampled_spectrum(self, self, samples, tempered=self.mean_length <= 20)
        from calibrant._models.ngram.lattice import lattice_spectrum

        return lattice_spectrum(self.automaton)

    def state(self) -> storage.State:
        chain = self.chain
        seen = self.alphabet.seen
        arrays = {"alphabet": storage.labels_to_array(np.array(seen, object)) if isinstance(seen, list) else seen}
        for k, (contexts, grams) in enumerate(zip(chain.trie.contexts, chain.trie.grams, strict=True)):
            arrays |= {f"contexts{k}": contexts.values, f"grams{k}": grams.values}
            arrays |= {f"direct{k}": chain.direct[k], f"backoff{k}": chain.backoff[k]}
        header = {"kind": "ngram", "order": self.order, "unit": "word" if isinstance(seen, list) else "char"}
        return storage.State({**header, "mean_length": self.mean_length, "fit": asdict(self.report)}, arrays)

    def _state_with_spectrum(self) -> storage.State:
        """Return the state with any sampled spectrum. `state` omits it, as checkpoints identify a model by `state`."""
        state = self.state()
        if self.mean_length > _MAX_SAVED_LENGTH or self.automaton is not None:
            return state
        try:
            header, arrays = self.spectrum().state()
        except CalibrantError:  # as where a sharpened model's strings never end, which scoring will say
            return state
        nested = {f"spectrum/{name}": array for name, array in arrays.items()}
        return storage.State(state.header | {"spectrum": header}, state.arrays | nested)

    @classmethod
    def restore(cls, state: storage.State) -> NGram:
        """Return the model that `state` saved."""
        header, arrays = state
        seen = storage.labels_from_array(arrays["alphabet"])
        alphabet = Words(as_texts(seen)) if header["unit"] == "word" else Characters(seen)
        levels = range(header["order"])
        contexts, grams, direct, backoff = (
            [arrays[f"{name}{k}"] for k in levels] for name in ("contexts", "grams", "direct", "backoff")
        )
        chain = Chain(Trie(len(alphabet) + 3, list(map(Keys, contexts)), list(map(Keys, grams))), direct, backoff)
        alphabet_is_valid = header["unit"] == "word" or ((seen >= 0) & (seen < CODE_POINTS)).all()
        if not (alphabet_is_valid and levels and math.isfinite(header["mean_length"]) and _is_distribution(chain)):
            raise ValueError("the n-gram is not a distribution")
        report = FitReport(**{**header["fit"], "objective": tuple(header["fit"]["objective"])})
        spectrum = Spectrum.restore(storage.nested_state(state, "spectrum")) if "spectrum" in header else None
        return cls(alphabet, chain, header["mean_length"], report, saved_spectrum=spectrum)

    @classmethod
    def fit(
        cls,
        outcomes: Column,
        weights: Column | None = None,
        *,
        order: int = 3,
        unit: Literal["char", "word"] = "char",
        loss: LossLike = "log",
        smoothing: float = 1.0,
        alpha: float = 1.0,
        iterations: int = 200,
        recalibrated: bool = False,
    ) -> Self:
        """Fit to strings under any loss that is concave in the surprisal.

        Args:
            outcomes: The training strings. Under log loss, memory follows the distinct n-grams, and an iterator without
                weights is read as a stream.
            weights: A count for each string. If their mean is below 1, as with probabilities, they are first scaled to
                a mean of 1.
            order: The n of the n-grams, from 1 to 6.
            unit: "char", or "word" for words that are split at white space.
            loss: The loss to lower.
            smoothing: A factor on Witten-Bell interpolation, where 0 is no smoothing.
            alpha: A power to raise each distinct outcome's weight to, which is the paper's heuristic.
            iterations: The most refits or, with `recalibrated`, the number of gradient steps.
            recalibrated: Whether to lower the loss that the model will have after `calibrate`. Until then it only sorts
                strings well, and is worse than the plain fit.
        """
        _validate_fit_options(order=order, unit=unit, smoothing=smoothing, alpha=alpha, iterations=iterations)
        order = int(order)
        objective = validate_training_loss(loss)
        alphabet_type = Characters if unit == "char" else Words
        needs_only_counts = objective.is_log and not recalibrated
        if needs_only_counts and alpha == 1 and weights is None and isinstance(outcomes, Iterator):
            counts = count_ngrams(_read_in_batches(outcomes), alphabet_type, order)
            return cls._from_counts(counts, smoothing, objective.name)
        labels, mass = _prepare_training_data(outcomes, weights, alpha)
        texts = as_texts(labels)
        if needs_only_counts:
            return cls._from_counts(count_ngrams([(texts, mass)], alphabet_type, order), smoothing, objective.name)

        alphabet = alphabet_type.of(texts)
        symbols, lengths, _ = alphabet.encode(texts)
        events = Events.of(symbols, lengths, order=order, start=len(alphabet) + 2)
        trie, gram_of_event = Trie.of(events, len(alphabet) + 3)  # with the end, "unseen" and the start
        matrix = trie.count_matrix(gram_of_event, events.starts)
        mean_length = float(np.average(lengths, weights=mass))

        def model_from_counts(counts: Array) -> NGram:
            unfinished = FitReport(objective.name, (), converged=False)
            return cls(alphabet, Chain.estimate(trie, counts, smoothing), mean_length, unfinished)

        def refit(reweighted: Array) -> tuple[NGram, Array]:
            model = model_from_counts(reweighted @ matrix)
            return model, matrix @ log(model.chain.gram_probabilities())

        if recalibrated:
            model, report = fit_recalibrated(model_from_counts, matrix, labels, mass, loss=objective, steps=iterations)
        else:
            model, report = majorise_minimise(refit, labels, mass, loss=objective, iterations=iterations)
        return cls(alphabet, model.chain, mean_length, report)

    @classmethod
    def _from_counts(cls, counts: NGramCounts, smoothing: float, loss: str) -> Self:
        """Return the fit under log loss, which needs only the weight of each n-gram."""
        chain = Chain.estimate(counts.trie, counts.weights, smoothing)
        log_loss = float(counts.weights @ np.maximum(-log(chain.gram_probabilities()), 0.0)) / counts.total_weight
        mean_length = counts.total_length / counts.total_weight
        return cls(counts.alphabet, chain, mean_length, FitReport(loss, (log_loss,), converged=True))

    @property
    def fit_report(self) -> FitReport:
        """How the fit went."""
        return self.report

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model to a file that `load` and the command line read.

        A spectrum that is found from samples takes some seconds, so it is found now and saved too.

        Args:
            path: The file.
            force: Whether to replace a file that Calibrant did not write.
        """
        storage.save(path, self._state_with_spectrum(), force=force)

    def __repr__(self) -> str:
        unit = "characters" if isinstance(self.alphabet, Characters) else "words"
        return f"NGram(order {self.order}, {len(self.alphabet)} {unit}, {len(self.chain.direct[-1])} n-grams)"


def _validate_fit_options(*, order: int, unit: str, smoothing: float, alpha: float, iterations: int) -> None:
    if isinstance(order, bool) or order not in range(1, MAX_ORDER + 1):
        raise CalibrantError(f"order is {quote(order)}; give a whole number from 1 to {MAX_ORDER}")
    if unit not in ("char", "word"):
        raise CalibrantError(f"unit is {quote(unit)}; give 'char' or 'word'")
    for name, value in (("smoothing", smoothing), ("alpha", alpha)):
        if not 0 <= value < 1e100:
            raise CalibrantError(f"{name} is {value}; give a finite number that is not negative")
    check_integer("iterations", iterations, 0)


def _prepare_training_data(outcomes: Column, weights: Column | None, alpha: float) -> tuple[Array, Array]:
    """Return the outcomes and their weights, scaled up to a mean of 1 if it is less.

    Unless `alpha` is 1, each distinct outcome's weight is then raised to that power, and the total is restored.
    """
    labels, mass = validate_training_data(outcomes, weights)
    mass = mass / min(mass.mean(), 1)
    if alpha == 1:
        return labels, mass
    labels, codes = factorise(labels)
    summed = np.bincount(codes, mass)
    powered = (summed / summed.max()) ** alpha
    return validate_training_data(labels, powered * (mass.sum() / powered.sum()))


def _read_in_batches(outcomes: Iterator[object]) -> Iterator[tuple[list[str], Array]]:
    """Yield a stream's strings in batches, each with weights of 1."""
    texts: list[str] = []
    size = 0
    for index, text in enumerate(outcomes):
        if not isinstance(text, str):
            raise CalibrantError(f"outcomes[{index}] is {quote(text)}; an n-gram models strings")
        texts.append(text)
        size += len(text) + 1
        if size > BATCH_CHARACTERS:
            yield texts, np.ones(len(texts))
            texts = []
            size = 0
    yield texts, np.ones(len(texts))


def _is_distribution(chain: Chain) -> bool:
    """Return whether a chain that was read from a file is a distribution."""
    trie = chain.trie
    if not all((np.diff(keys.values, prepend=-1) > 0).all() for keys in (*trie.contexts, *trie.grams)):
        return False
    levels = zip(trie.context_of_gram, trie.contexts, chain.direct, chain.backoff, strict=True)
    for context_of_gram, contexts, direct, backoff in levels:
        if context_of_gram[-1] + 1 != len(contexts.values) or min(direct.min(), backoff.min()) < 0:
            return False
        if not np.allclose(np.bincount(context_of_gram, direct) + backoff, 1):
            return False
    return all(index.min() >= 0 for index in trie.suffix_of_gram)
