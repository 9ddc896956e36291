"""The paper's experiment (Figure 1 and Appendix E): trigrams on English words mixed with French and German ones."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibrant._base.errors import CalibrantError, import_optional
from calibrant._core.scores import Scores
from calibrant._jobs.evaluate import evaluate
from calibrant._jobs.score import score
from calibrant._models.ngram.model import NGram
from calibrant._models.table import Table
from calibrant._report.evaluation import Evaluation

NOISE = 0.1223  # the target's mass on French and German words
DRAWS = 10_000
LOSSES = ("log", "loglog")


def _word_frequencies(language: str, count: int) -> Counter[str]:
    """Return the frequencies of the commonest words that, without their accents, have only the letters a to z."""
    wordfreq = import_optional("wordfreq", "demo")
    frequencies = Counter[str]()
    shares = wordfreq.get_frequency_dict(language, "small" if count <= 10_000 else "best")
    for word, share in Counter(shares).most_common(count):
        plain = "".join(char for char in unicodedata.normalize("NFKD", word) if not unicodedata.combining(char))
        if plain.isascii() and plain.isalpha():
            frequencies[plain] += share
    return frequencies


def build_noisy_words() -> tuple[Table, set[str]]:
    """Return the target, which is built from wordfreq's lists, and the English words in it."""
    english = _word_frequencies("en", 36_663)
    foreign = sorted(_word_frequencies("fr", 10_000) | _word_frequencies("de", 10_000))
    weights = np.array(list(english.values()))
    shares = np.append((1 - NOISE) * weights / weights.sum(), np.full(len(foreign), NOISE / len(foreign)))
    return Table([*english, *foreign], shares), set(english)


@dataclass(frozen=True)
class Experiment:
    """The outcome of the experiment. Each dictionary is by the model's name, and the clean words are the English."""

    scores: dict[str, Scores]
    evaluation: Evaluation
    clean_mass: dict[str, float]  # the total probability of the clean words
    distinct: dict[str, int]  # the number of distinct clean words in `DRAWS` samples
    samples: dict[str, list[str]]
    fitted_under: str  # the loss that the direct model was fitted under


def run(target: Table, clean: set[str], seed: int) -> Experiment:
    """Fit three trigram models, and judge them against the target p, which is known exactly.

    The paper's q1 and q2 are fitted by log loss, to p and to p ** 1.4. The "direct" one is fitted by log-log loss.
    """
    words, shares = target.outcomes, np.exp(target.logprob)
    fit = partial(NGram.fit, words, shares, smoothing=0)
    models: dict[str, Table | NGram] = {"p": target, "q1": fit(), "q2": fit(alpha=1.4)}
    try:
        direct = fit(loss="loglog")
    except CalibrantError:  # it collapsed onto the top word
        direct = fit(loss="shifted-loglog")
    models["direct"] = direct
    scores = {name: score(model, words, probs=shares) for name, model in models.items()}
    draws = {name: model.sample(DRAWS, rng=seed) for name, model in models.items()}
    return Experiment(
        scores,
        evaluate(scores, losses=LOSSES),
        {name: float(np.exp(model.log_prob(sorted(clean))).sum()) for name, model in models.items()},
        {name: len(clean.intersection(drawn)) for name, drawn in draws.items()},
        {name: drawn[:8] for name, drawn in draws.items()},
        direct.fit_report.loss,
    )
