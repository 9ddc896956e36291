"""A language model's distribution of the first tokens of a text, taken as one outcome."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Protocol

import numpy as np

from calibrant._base.arrays import (
    Array,
    Column,
    Logits,
    Seed,
    as_labels,
    independent_rng,
)
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_integer, quote
from calibrant._base.options import DOCUMENTS, TextProtocol
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin
from calibrant._logits import sampling
from calibrant._logits.sampling import apply_temperature
from calibrant._logits.scoring import score_logits
from calibrant._models.protocols import BuiltInModel
from calibrant._models.sampled import REPLICATES, spectrum_from_draws
from calibrant._text.backend import Backend, Tokens
from calibrant._text.row_tokenizer import RowTokenizer, token_offsets
from calibrant._text.windows import Window

_FIRST_TOKEN_SAMPLES = 1024
_SAMPLING_BATCH = 128
_SAMPLING_TEMPERATURES = (1.0, 1.15)


class TokenPredictor(Protocol):
    """A language model, as far as the distribution of its first tokens needs to know it."""

    backend: Backend
    protocol: TextProtocol
    start: int | None
    window: int

    def origin(self) -> Origin: ...

    def row_tokenizer(self) -> RowTokenizer: ...

    def runs_windows_alone(self) -> bool: ...

    def adjust_logits(self, logits: Logits) -> Logits: ...

    def run_windows(self, windows: list[Window]) -> closing[Generator[tuple[Logits, Array, Array]]]: ...


class FirstTokens(BuiltInModel):
    """A distribution over sequences of k tokens, or fewer that close with the end token.

    An outcome is a text, which is cut or closed to fit, or a tuple of token ids as `sample` returns them.
    """

    def __init__(self, model: TokenPredictor, k: int) -> None:
        check_integer("the number of first tokens", k)
        if model.protocol != DOCUMENTS:
            raise CalibrantError(f"first tokens are those of documents, which the {model.protocol} protocol joins")
        if model.start is None or k > model.window:
            raise CalibrantError(
                f"judging first tokens needs a start token, and at most {model.window} of them, the window"
            )
        self._model = model
        self._k = k
        self._end = model.backend.vocabulary().end

    def __repr__(self) -> str:
        return f"{self._model!r}.first_tokens({self._k})"

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each outcome."""
        labels = as_labels(outcomes, "outcomes")
        if isinstance(labels[0], tuple):
            sequences = [self._cut_or_close(list(ids)) for ids in labels]
        else:
            sequences = [self._cut_or_close(tokens.ids) for tokens in self._encode(labels)]
        lengths = np.array([len(ids) for ids in sequences])
        windows = [
            Window(np.array([self._model.start, *ids[:-1]]), np.arange(len(ids)), np.array(ids), first)
            for ids, first in zip(sequences, np.cumsum(lengths) - lengths, strict=True)
            if ids
        ]
        sequence_of_row = np.repeat(np.arange(len(sequences)), lengths)
        logprob = np.zeros(len(sequences))
        with self._model.run_windows(windows) as chunks:
            for logits, targets, rows in chunks:
                np.add.at(logprob, sequence_of_row[rows], score_logits(logits, targets, spectrum=False).logprob)
        return logprob

    def sample(self, n: int, rng: Seed = None) -> list[tuple[int, ...]]:
        """Return `n` independent sequences of token ids."""
        check_integer("n", n, 0, MAX_SAMPLES)
        tokens, _ = self._generate(n, drawn_at=1.0, scored_at=(), rng=np.random.default_rng(rng))
        return [tuple(row[row >= 0].tolist()) for row in tokens]

    def origin(self) -> Origin:
        note = f"Each observation is the first {self._k} token(s) of a text, taken as one outcome."
        origin = self._model.origin()
        return Origin((note, *origin.notes), settings={**origin.settings, "first_tokens": self._k}, size=origin.size)

    def outcome_origin(self, outcomes: Array, weights: Array) -> Origin:
        tokenizer = self._model.row_tokenizer()
        tokenizer.encode([text for text in outcomes if isinstance(text, str)])
        return replace(tokenizer.origin(), source=None)

    def scored_part(self, outcomes: Array) -> Array:
        if not isinstance(outcomes[0], str):
            return outcomes
        prefixes = []
        for text, tokens in zip(outcomes, self._encode(outcomes), strict=True):
            offsets = token_offsets(text, tokens)
            prefixes.append(text[: offsets[min(self._k, len(offsets) - 1)]])
        return np.array(prefixes, object)

    def estimate_spectrum(self, samples: int | None, rng: Seed) -> Spectrum:
        """Return the spectrum by importance sampling, with half of the samples from a flatter model."""
        samples = samples or _FIRST_TOKEN_SAMPLES
        check_integer("samples", samples, 4 * REPLICATES, MAX_SAMPLES)
        generator = independent_rng(rng)
        half = samples // (2 * REPLICATES) * REPLICATES  # rounded down, to be shared evenly among the replicates
        temperatures = _SAMPLING_TEMPERATURES
        halves = [self._generate(half, temperature, temperatures, generator)[1] for temperature in temperatures]
        logprob = np.concatenate(halves, axis=1)
        log_proposal = np.logaddexp(*logprob) - math.log(2)  # the even mixture of the two temperatures
        return spectrum_from_draws(logprob[0], log_proposal, draws_each=half, rng=generator)

    def _encode(self, texts: Array) -> list[Tokens]:
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise CalibrantError(f"outcomes[{index}] is {quote(text)}; first tokens are those of plain texts")
        return self._model.row_tokenizer().encode(list(texts))

    def _cut_or_close(self, ids: list[int]) -> list[int]:
        """Return a sequence cut after k tokens or after its end token, or closed with one if it is shorter."""
        ids = ids[: self._k]
        if self._end is None:
            if len(ids) < self._k:
                raise CalibrantError(
                    f"a text has fewer than {self._k} tokens, and the tokenizer has no end token; judge fewer"
                )
            return ids
        if self._end in ids:
            return ids[: ids.index(self._end) + 1]
        return [*ids, self._end][: self._k]

    def _generate(
        self, n: int, drawn_at: float, scored_at: tuple[float, ...], rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return `n` draws at the temperature `drawn_at`, and their log-probabilities at each one in `scored_at`.

        The draws are shaped (n, k) and padded with -1. The log-probabilities are shaped (len(scored_at), n).
        """
        model = self._model
        tokens = np.full((n, self._k), -1)
        logprob = np.zeros((len(scored_at), n))
        batch_size = 1 if model.runs_windows_alone() else _SAMPLING_BATCH
        with model.backend.running(model.window):
            for first in range(0, n, batch_size):
                rows = np.arange(first, min(first + batch_size, n))
                next_logits = model.backend.decoder()
                last = np.full(len(rows), model.start)
                unfinished = np.ones(len(rows), bool)
                for step in range(self._k):
                    logits = sampling.to_host(model.adjust_logits(next_logits(last)))
                    last = sampling.draw_outcomes(apply_temperature(logits, drawn_at), rng)
                    for totals, temperature in zip(logprob, scored_at, strict=True):
                        scores = score_logits(apply_temperature(logits, temperature), last, spectrum=False)
                        totals[rows[unfinished]] += scores.logprob[unfinished]
                    tokens[rows[unfinished], step] = last[unfinished]
                    unfinished &= last != self._end
        return tokens, logprob
