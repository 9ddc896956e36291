"""The first k tokens of a text as one outcome, which is the paper's own setting."""

import math
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, own_stream
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_whole
from calibrant._base.options import DOCUMENTS
from calibrant._base.public import Public
from calibrant._core.batch import Origin
from calibrant._core.spectrum import Census
from calibrant._logits import sampling
from calibrant._logits.scoring import from_logits
from calibrant._models.sampled import ESTIMATES, weighted_census
from calibrant._text.scorer import TokenScorer
from calibrant._text.windows import Window

DEFAULT_SAMPLES = 1024
_BATCH = 128
_TEMPERATURES = (1.0, 1.15)


class Openings:
    """The record behind `FirstTokens`."""

    def __init__(self, scorer: TokenScorer, k: int) -> None:
        check_whole("the number of first tokens", k)
        if scorer.protocol != DOCUMENTS:
            raise CalibrantError(f"first tokens are those of documents, which the {scorer.protocol} protocol joins")
        if scorer.start is None or k > scorer.window:
            raise CalibrantError(
                f"judging first tokens needs a start token, and at most {scorer.window} of them, the window"
            )
        self.scorer, self.k, self._end = scorer, k, scorer.backend.vocabulary().end

    def origin(self) -> Origin:
        note = f"Each observation is the first {self.k} token(s) of a text, taken as one outcome."
        return Origin((note, *self.scorer.origin().notes), settings={**self.scorer.settings(), "first_tokens": self.k})

    def judged(self, outcomes: Array) -> Array:
        if not isinstance(outcomes[0], str):
            return outcomes
        return np.array(["".join(row[: self.k]) for row in self.scorer.encode(outcomes)[1]], object)

    def tokenising(self, judged: Array) -> Origin:
        marker = self.scorer.marker()
        marker.encode([text for text in judged if isinstance(text, str)])
        return replace(marker.origin(), source=None)

    def fitted(self, ids: list[int]) -> list[int]:
        """A sequence cut after k tokens or its end token, or closed with one if it is shorter."""
        ids = ids[: self.k]
        if self._end is None:
            if len(ids) < self.k:
                raise CalibrantError(
                    f"a text has fewer than {self.k} tokens, and the tokenizer has no end token; judge fewer"
                )
            return ids
        if self._end in ids:
            return ids[: ids.index(self._end) + 1]
        return [*ids, self._end][: self.k]

    def generate(
        self, n: int, drawn_at: float, scored_at: tuple[float, ...], rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Draws at one temperature, -1 after their end, and their log-probabilities at each of some others."""
        scorer, tokens, logprob = self.scorer, np.full((n, self.k), -1), np.zeros((len(scored_at), n))
        size = 1 if scorer.runs_alone() else _BATCH
        with scorer.backend.running(scorer.window):
            for at in range(0, n, size):
                rows, following = np.arange(at, min(at + size, n)), scorer.backend.decoder()
                last, alive = np.full(len(rows), scorer.start), np.ones(len(rows), bool)
                for step in range(self.k):
                    logits = sampling.on_host(scorer.adjusted(following(last)))
                    last = sampling.draw(sampling.tempered(logits, drawn_at), rng)
                    for totals, temperature in zip(logprob, scored_at, strict=True):
                        scores = from_logits(sampling.tempered(logits, temperature), last, spectrum=False)
                        totals[rows[alive]] += scores.logprob[alive]
                    tokens[rows[alive], step] = last[alive]
                    alive &= last != self._end
        return tokens, logprob

    def sampled_census(self, samples: int | None, rng: Seed) -> Census:
        """Half the draws come from a flatter model. Generating gives each draw's probabilities, so none is rescored."""
        check_whole("samples", samples or DEFAULT_SAMPLES, 4 * ESTIMATES, MOST_SAMPLES)
        generator, each = own_stream(rng), (samples or DEFAULT_SAMPLES) // (2 * ESTIMATES) * ESTIMATES
        halves = [self.generate(each, temperature, _TEMPERATURES, generator)[1] for temperature in _TEMPERATURES]
        logprob = np.concatenate(halves, axis=1)
        return weighted_census(logprob[0], np.logaddexp(*logprob) - math.log(2), each, generator)


class FirstTokens(Public[Openings]):
    """A distribution over sequences of k tokens, or fewer that close with the end token.

    An outcome is a text, which is cut or closed to fit, or a tuple of token ids as `sample` returns them.
    """

    def __repr__(self) -> str:
        return f"LanguageModel({self._record.scorer.backend.name!r}).first_tokens({self._record.k})"

    def log_prob(self, outcomes: Column) -> Array:
        """The natural-log probability of each outcome."""
        labels, scorer = as_labels(outcomes, "outcomes"), self._record.scorer
        sequences = list(map(list, labels)) if isinstance(labels[0], tuple) else scorer.encode(labels)[0]
        rows = list(map(self._record.fitted, sequences))
        lengths = np.array(list(map(len, rows)))
        owner, total = np.repeat(np.arange(len(rows)), lengths), np.zeros(len(rows))
        windows = [
            Window(np.array([scorer.start, *ids[:-1]]), np.arange(len(ids)), np.array(ids), first)
            for ids, first in zip(rows, np.cumsum(lengths) - lengths, strict=True)
            if ids
        ]
        for logits, targets, places in scorer.chunks(windows):
            np.add.at(total, owner[places], from_logits(logits, targets, spectrum=False).logprob)
        return total

    def sample(self, n: int, rng: Seed = None) -> list[tuple[int, ...]]:
        """`n` independent sequences of token ids."""
        check_whole("n", n, 0, MOST_SAMPLES)
        tokens, _ = self._record.generate(n, 1.0, (), np.random.default_rng(rng))
        return [tuple(row[row >= 0].tolist()) for row in tokens]
