"""The first k tokens of a text as one outcome, which is the paper's own setting."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from calibrant._arrays import Array, Seed, as_labels, own_stream
from calibrant._errors import CalibrantError, check_whole
from calibrant._logits import from_logits
from calibrant._models.sampled import ESTIMATES, weighted_spectrum
from calibrant._scores import Origin
from calibrant._spectrum import Spectrum

if TYPE_CHECKING:
    from calibrant.hf._model import LanguageModel

DEFAULT_SAMPLES = 1024
_BATCH = 128
_TEMPERATURES = (1.0, 1.15)


class FirstTokens:
    """A distribution over sequences of k tokens, or fewer that close with the end token.

    An outcome is a text, which is cut or closed to fit, or a tuple of token ids as `sample` returns them.
    """

    def __init__(self, model: LanguageModel, k: int) -> None:
        check_whole("the number of first tokens", k)
        if model._start is None or k > model._window:
            raise CalibrantError(
                f"judging first tokens needs a start token, and at most {model._window} of them, the window"
            )
        self._model, self._k, self._end = model, k, model._tokenizer.eos_token_id
        self._accelerated = model._accelerated

    def __repr__(self) -> str:
        return f"{self._model!r}.first_tokens({self._k})"

    def _settings(self) -> dict[str, Any]:
        return {**self._model._settings(), "first_tokens": self._k}

    def _origin(self) -> Origin:
        return Origin(
            (f"Each observation is the first {self._k} token(s) of a text, taken as one outcome.",),
            settings=self._settings(),
        )

    def _judged(self, outcomes: Array) -> Array:
        """The part of each text that is scored."""
        if not isinstance(outcomes[0], str):
            return outcomes
        return np.array(["".join(row[: self._k]) for row in self._model._encode(outcomes)[1]], object)

    def log_prob(self, outcomes: Any) -> Array:
        """The natural-log probability of each outcome."""
        labels = as_labels(outcomes, "outcomes")
        rows = list(map(list, labels)) if isinstance(labels[0], tuple) else self._model._encode(labels)[0]
        rows = [[*row, self._end][: self._k] for row in rows]
        rows = [row[: row.index(self._end) + 1] if self._end in row else row for row in rows]
        if any(None in row for row in rows):
            raise CalibrantError(
                f"a text has fewer than {self._k} tokens, and the tokenizer has no end token; judge fewer"
            )
        owner, total = np.repeat(np.arange(len(rows)), list(map(len, rows))), np.zeros(len(rows))
        for logits, targets, places in self._model._chunks(rows):
            np.add.at(total, owner[places], from_logits(logits, targets, spectrum=False).logprob)
        return total

    def _generate(
        self, n: int, which: int, temperatures: tuple[float, ...], rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Draws at one of the temperatures, -1 after their end, and their log-probabilities at each of them."""
        model, tokens = self._model, np.full((n, self._k), -1)
        logprob = np.zeros((len(temperatures), n))
        key = "cache" if "cache" in inspect.signature(model._network.forward).parameters else "past_key_values"
        with model._running():
            for at in range(0, n, _BATCH):
                rows = np.arange(at, min(at + _BATCH, n))
                last, cache, alive = torch.full((len(rows), 1), model._start or 0), None, np.ones(len(rows), bool)
                for step in range(self._k):
                    output = model._network(input_ids=last.to(model._network.device), use_cache=True, **{key: cache})
                    logits, cache = model._adjusted(output.logits[:, -1]).float().cpu(), getattr(output, key)
                    running = torch.softmax(logits / temperatures[which], -1).cumsum(-1, dtype=torch.float64)
                    last = torch.searchsorted(
                        running, torch.from_numpy(1 - rng.random((len(rows), 1))) * running[:, -1:]
                    )
                    for index, temperature in enumerate(temperatures):
                        logprob[index, rows[alive]] += from_logits(
                            logits / temperature, last[:, 0], spectrum=False
                        ).logprob[alive]
                    tokens[rows[alive], step] = last[:, 0].numpy()[alive]
                    alive &= last[:, 0].numpy() != self._end
        return tokens, logprob

    def sample(self, n: int, rng: Seed = None) -> list[tuple[int, ...]]:
        """`n` independent sequences of token ids."""
        check_whole("n", n, 0)
        tokens, _ = self._generate(n, 0, (1.0,), np.random.default_rng(rng))
        return [tuple(row[row >= 0].tolist()) for row in tokens]

    def _sampled_spectrum(self, samples: int | None, rng: Seed) -> Spectrum:
        """Half the draws come from a flatter model. Generating gives each draw's probabilities, so none is rescored."""
        check_whole("samples", samples or DEFAULT_SAMPLES, 4 * ESTIMATES)
        generator, each = own_stream(rng), (samples or DEFAULT_SAMPLES) // (2 * ESTIMATES) * ESTIMATES
        logprob = np.concatenate([self._generate(each, which, _TEMPERATURES, generator)[1] for which in (0, 1)], axis=1)
        return weighted_spectrum(logprob[0], np.logaddexp(*logprob) - math.log(2), each, generator)
