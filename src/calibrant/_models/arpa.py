"""The model in an ARPA file, as a distribution over sentences."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Self

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, as_labels, encode_utf8
from calibrant._base.errors import MAX_SAMPLES, check_integer
from calibrant._core.provenance import Provenance
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin
from calibrant._models.backoff import END, UNKNOWN, Backoff
from calibrant._models.ngram.model import as_texts
from calibrant._models.protocols import BuiltInModel
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_spectrum

_SAMPLED_WORDS = 1_500_000  # for the spectrum
_BATCH_SENTENCES = 1 << 15
_MASS_TOLERANCE = 2e-3  # how far rounding can move a context's mass from 1, in a file with 4 digits
_UNKNOWN_WORDS_NOTE = (
    "Words outside the vocabulary are scored as <unk>, which favours a small vocabulary. To compare models, "
    "give them the same one."
)


def _split_sentences(texts: list[str]) -> tuple[list[list[bytes]], list[int]]:
    """Return the words of each line, and the number of lines in each text. Blank lines between others are left out.

    Words are split at ASCII white space only, as KenLM splits them. A line's own `<s>` and `</s>` are dropped, as
    scoring adds them.
    """
    sentences = []
    counts = []
    for text in texts:
        lines = [words for line in encode_utf8(text).split(b"\n") if (words := line.split())] or [[]]
        for words in lines:
            sentences.append(words[words[:1] == [b"<s>"] : len(words) - (words[-1:] == [b"</s>"])])
        counts.append(len(lines))
    return sentences, counts


@dataclass(frozen=True, eq=False, repr=False)
class Arpa(BuiltInModel):
    """A distribution over sentences, in which every word outside the vocabulary is the one word `<unk>`."""

    words: list[str]
    grams: Backoff
    notes: tuple[str, ...] = ()
    normalised: bool = False  # whether to score as it samples, with each context's probabilities scaled to add up to 1

    @cached_property
    def _index(self) -> dict[bytes, int]:
        """Each word's number, by its UTF-8 bytes."""
        return {encode_utf8(word): number for number, word in enumerate(self.words)}

    def __repr__(self) -> str:
        return f"Arpa(order {len(self.grams.levels)}, {self.grams.size} words, {len(self.grams.keys) - 1} n-grams)"

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each sentence, after `<s>` and with its `</s>`.

        Each line of a text is a sentence, and the text has the sum of theirs.
        """
        texts = as_texts(as_labels(outcomes, "outcomes"))
        sums = [np.empty(0)]
        for first in range(0, len(texts), _BATCH_SENTENCES):
            lines, counts = _split_sentences(texts[first : first + _BATCH_SENTENCES])
            sentences = [[*words, b"</s>"] for words in lines]
            ids = np.fromiter(map(self._index.get, chain.from_iterable(sentences), repeat(UNKNOWN)), np.int64)
            starts = np.cumsum([0, *map(len, sentences[:-1])])
            logprob, states = self.grams.score_words(ids, starts)
            if self.normalised:
                logprob = np.minimum(logprob - self.grams.log_normalisers(states), 0)
            sums.append(np.add.reduceat(logprob, starts[np.cumsum(counts) - counts]))
        return np.concatenate(sums)

    def sample(self, n: int, rng: Seed = None) -> list[str]:
        """Return `n` independent sentences."""
        check_integer("n", n, 0, MAX_SAMPLES)
        ids, lengths = self.grams.sample(n, np.random.default_rng(rng))
        words = np.array(self.words, object)[ids]
        return [" ".join(sentence) for sentence in np.split(words, np.cumsum(lengths))[:-1]]

    def spectrum(self) -> Spectrum:
        """Return the spectrum, which is estimated from seeded samples."""
        return self._spectrum

    @cached_property
    def _spectrum(self) -> Spectrum:
        """The spectrum from about `_SAMPLED_WORDS` words. A pilot of 64 sentences says how many sentences that is."""
        _, lengths = self.grams.sample(64, np.random.default_rng(0))
        samples = int(np.clip(_SAMPLED_WORDS / (lengths.mean() + 1), 512, DEFAULT_SAMPLES))
        return sampled_spectrum(self, replace(self, normalised=True), samples)

    @cached_property
    def normalisation_error(self) -> str | None:
        """A phrase that says how far the model is from being a distribution, or None if that is only rounding."""
        masses = self.grams.context_masses()
        if np.abs(masses - 1).max() <= _MASS_TOLERANCE:
            return None
        return f"probabilities add up to between {masses.min():.3g} and {masses.max():.3g}, depending on the context"

    def origin(self) -> Origin:
        return self._origin

    @cached_property
    def _origin(self) -> Origin:
        """The notes on the file, with one more if its probabilities do not add up to 1."""
        if self.normalisation_error is None:
            return Origin(self.notes)
        note = f"The model's {self.normalisation_error}. Its scores are as in the file, and its samples are normalised."
        masses = self.grams.context_masses()
        excess_mass = masses.max() - 1 if masses.max() > 1 + _MASS_TOLERANCE else masses.min() - 1
        return Origin((*self.notes, note), excess_mass=float(excess_mass))

    def outcome_origin(self, texts: Array, weights: Array) -> Origin:
        """Return the number of words, the bytes of the unknown ones, and notes on those and on line breaks."""
        sentences, counts = _split_sentences(texts.tolist())
        unknown = [word for words in sentences for word in words if word not in self._index]
        notes = [_UNKNOWN_WORDS_NOTE] if unknown else []
        if has_several := len(sentences) > len(texts):
            notes.append("Each line is a sentence, as in KenLM. A text of several has their total loss, and no audit.")
        return Origin(
            notes=tuple(notes),
            source=Provenance("ARPA", left_out={"spellings of unknown words": len(unknown)} if unknown else {}),
            lost_bytes=sum(map(len, unknown)),
            words=float(np.repeat(weights, counts) @ [len(words) + 1 for words in sentences]),
            joined_sentences=has_several,
        )

    def state(self) -> storage.State:
        arrays = {"keys": self.grams.keys, "logprob": self.grams.logprob, "backoff": self.grams.backoff}
        arrays["words"] = storage.labels_to_array(np.array(self.words, object))
        return storage.State({"kind": "arpa", "notes": self.notes}, arrays)

    @classmethod
    def restore(cls, state: storage.State) -> Self:
        """Return the model that `state` saved."""
        header, arrays = state
        words = as_texts(storage.labels_from_array(arrays["words"]))
        keys, logprob, backoff = arrays["keys"], arrays["logprob"], arrays["backoff"]
        grams = Backoff(len(words), keys, logprob, backoff)
        lists_every_word = len(words) > END and np.array_equal(keys[: len(words) + 1], np.arange(-1, len(words)))
        shapes_agree = keys.shape == logprob.shape == backoff.shape
        values_are_valid = (logprob <= 0).all() and (backoff < np.inf).all()
        if not (lists_every_word and shapes_agree and values_are_valid and (np.diff(keys) > 0).all() and grams.levels):
            raise ValueError("the n-grams are inconsistent")
        return cls(words, grams, tuple(header["notes"]))
