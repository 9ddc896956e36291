"""`NGram`, and its fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, factorise, log
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_whole, quote
from calibrant._base.options import PathLike
from calibrant._base.public import wrap
from calibrant._core.losses import LossLike
from calibrant._core.spectrum import Spectrum
from calibrant._models.fitting import FitReport, fittable, minimise, training_data
from calibrant._models.ngram.alphabet import Characters, Words
from calibrant._models.ngram.chain import Chain
from calibrant._models.ngram.constrained_fit import fit_recalibrated
from calibrant._models.ngram.counting import BATCH_CHARACTERS, Counts, count
from calibrant._models.ngram.grams import Grams, as_texts
from calibrant._models.ngram.trie import Events, Trie
from calibrant._models.protocols import Saved

MAX_ORDER = 6


class NGram(Saved[Grams]):
    """A distribution over all strings, in which each character or word depends on the few before it.

    >>> model = NGram.fit(["ab", "ac"], order=2, smoothing=0)
    >>> np.exp(model.log_prob(["ab", "b"])).tolist()
    [0.5, 0.0]
    """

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

        `smoothing` scales Witten-Bell interpolation, and 0 is none. Weights act as counts; if their mean is below 1,
        as with probabilities, they are first scaled to a mean of 1. `alpha` raises each distinct outcome's weight to
        that power, which is the paper's heuristic. Words are split at white space.

        Under log loss, memory follows the distinct n-grams, and an iterator without weights is read as a stream.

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
        objective, kind = fittable(loss), Characters if unit == "char" else Words
        counted = objective.is_log and not recalibrated  # so that the fit needs only each n-gram's weight
        if counted and alpha == 1 and weights is None and isinstance(outcomes, Iterator):
            return wrap(cls, _by_counts(count(_in_batches(outcomes), kind, int(order)), smoothing, objective.name))
        labels, mass = training_data(outcomes, weights)
        mass = mass / min(mass.mean(), 1)
        if alpha != 1:
            labels, codes = factorise(labels)
            summed = np.bincount(codes, mass)
            powered = (summed / summed.max()) ** alpha
            labels, mass = training_data(labels, powered * (mass.sum() / powered.sum()))
        texts = as_texts(labels)
        if counted:
            return wrap(cls, _by_counts(count([(texts, mass)], kind, int(order)), smoothing, objective.name))
        alphabet = kind.of(texts)
        symbols, lengths, _ = alphabet.encode(texts)
        events = Events.of(symbols, lengths, int(order), len(alphabet) + 2)
        trie, gram = Trie.of(events, len(alphabet) + 3)
        uses, mean_length = trie.uses(gram, events.starts), float(np.average(lengths, weights=mass))

        def model_of(counts: Array) -> Grams:
            unfinished = FitReport(objective.name, (), converged=False)
            return Grams(alphabet, Chain.estimate(trie, counts, smoothing), mean_length, unfinished)

        def refit(reweighted: Array) -> tuple[Grams, Array]:
            model = model_of(reweighted @ uses)
            return model, uses @ log(model.chain.of_longest())

        if recalibrated:
            model, report = fit_recalibrated(model_of, uses, labels, mass, objective, iterations)
        else:
            model, report = minimise(refit, labels, mass, objective, iterations)
        return wrap(cls, replace(model, report=report))

    @property
    def fit_report(self) -> FitReport:
        """How the fit went."""
        return self._record.report

    def save(self, path: PathLike) -> None:
        """Write the model to a file that `load` and the command line read.

        A spectrum that is found from samples takes some seconds, so it is found now and saved too.
        """
        storage.save(path, self._record.state_with_spectrum())

    def __repr__(self) -> str:
        grams = self._record
        unit = "characters" if isinstance(grams.alphabet, Characters) else "words"
        return f"NGram(order {grams.order}, {len(grams.alphabet)} {unit}, {len(grams.chain.direct[-1])} n-grams)"

    def log_prob(self, outcomes: Column) -> Array:
        """The natural-log probability of each string."""
        return self._record.log_prob(outcomes)

    def sample(self, n: int, rng: Seed = None) -> list[str]:
        """`n` independent strings. `rng` is a seed or a NumPy generator."""
        check_whole("n", n, 0, MOST_SAMPLES)
        return self._record.sample(n, np.random.default_rng(rng))

    def tempered(self, temperature: float) -> Self:
        """A flatter model (above 1) or a sharper one, with the same strings possible."""
        if not 0.05 <= temperature <= 20:
            raise CalibrantError(f"temperature is {temperature}; give a number from 0.05 to 20")
        return wrap(type(self), self._record.tempered(temperature))

    def spectrum(self) -> Spectrum:
        """The spectrum, by dynamic programming or, for a very large or smoothed word model, from seeded samples."""
        return wrap(Spectrum, self._record.census)


def _in_batches(outcomes: Iterator[object]) -> Iterator[tuple[list[str], Array]]:
    texts, size = list[str](), 0
    for index, text in enumerate(outcomes):
        if not isinstance(text, str):
            raise CalibrantError(f"outcomes[{index}] is {quote(text)}; an n-gram models strings")
        texts.append(text)
        if (size := size + len(text) + 1) > BATCH_CHARACTERS:
            yield texts, np.ones(len(texts))
            texts, size = [], 0
    yield texts, np.ones(len(texts))


def _by_counts(counts: Counts, smoothing: float, loss: str) -> Grams:
    chain = Chain.estimate(counts.trie, counts.weights, smoothing)
    nats = float(counts.weights @ np.maximum(-log(chain.of_longest()), 0.0)) / counts.mass
    return Grams(counts.alphabet, chain, counts.length / counts.mass, FitReport(loss, (nats,), converged=True))
