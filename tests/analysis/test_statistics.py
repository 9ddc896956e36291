"""Coverage and false verdicts, by seeded simulation."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from worlds import corpus, covers, only, table, zipf

import calibrant as cb
from calibrant._analysis.compare.planning import is_settled
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._jobs.scoring.sequential import LEAST_DOCUMENTS

RUNS = 1000
pytestmark = pytest.mark.slow


def coverage(draw, truth):
    hits = Counter()
    for _ in range(RUNS):
        model = only(cb.evaluate(draw()))
        hits["false alarm"] += model.calibration.verdict == "miscalibrated"
        for name, found in model.losses.items():
            hits[name, "raw"] += covers(found.raw, truth[name].raw.mean)
            hits[name, "calibrated"] += covers(found.calibrated, truth[name].calibrated.mean)
    rates = {key: count / RUNS for key, count in hits.items()}
    print(rates)
    assert rates.pop("false alarm") <= 0.05
    assert all(0.93 <= rate <= 0.97 for rate in rates.values()), rates


def sampled(rng, first=0, **shape):
    logits, targets, documents = corpus(rng, **shape)
    return cb.from_logits(logits, targets, documents=documents + first)


@pytest.mark.parametrize("uneven", [0.1, 1.0])
def test_intervals_cover_with_correlated_tokens(uneven, rng):
    truth = only(cb.evaluate(sampled(rng, 2000 * batch, documents=2000, uneven=uneven) for batch in range(10)))
    assert truth.calibration.verdict == "calibrated"
    coverage(lambda: sampled(rng, uneven=uneven), truth.losses)


def test_intervals_cover_with_independent_draws(rng):
    p, outcomes = zipf(2000), np.arange(2000)
    model = table(p)
    coverage(
        lambda: cb.score(model, outcomes, counts=rng.multinomial(10_000, p)),
        only(cb.evaluate(cb.score(model, outcomes, probs=p))).losses,
    )


@pytest.mark.parametrize(
    "shape", [{"documents": 3}, {"documents": 8, "repeats": 25}, {"documents": 200, "length": 10, "repeats": 5}]
)
def test_few_documents_and_bursts_raise_no_false_alarm(shape, rng):
    alarms = [
        only(cb.evaluate(sampled(rng, **shape), losses="log")).calibration.verdict == "miscalibrated"
        for _ in range(120)
    ]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("models", [2, 3])
def test_equally_good_models_seldom_have_a_winner(models, rng):
    winners, runs = Counter(), 1200 // models**2 * 2
    for _ in range(runs):
        logits, targets, documents = corpus(rng, vocabulary=20)
        noise = rng.normal(size=(models, *logits.shape)) * rng.uniform(0.3, 1, (models, 40, 1))[:, documents]
        scores = {index: cb.from_logits(logits + own, targets, documents=documents) for index, own in enumerate(noise)}
        winners.update({pair.loss for pair in cb.evaluate(scores).comparisons if pair.winner})
    print(winners, runs)
    assert 0 < max(winners.values()) / runs <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / runs)


def peek(rng, effect, margin=0.0):
    """The documents scored when the rule stopped, looking after every fifth of 400 skewed and uneven ones."""
    criteria, total = replace(Criteria.of("log"), anytime=True), Summary()
    for first in range(0, 400, 5):
        lengths = np.maximum(rng.lognormal(1.5, 0.7, 5).astype(int), 1)
        documents = np.repeat(np.arange(first, first + 5), lengths)
        gap = np.repeat(rng.gamma(2, 0.1, 5) - 0.2 + effect, lengths)
        chunk = {"a": cb.Scores(-3 - gap, documents=documents), "b": cb.Scores(-3 + 0 * gap, documents=documents)}
        total = total.merge(summarise_all(chunk, criteria))
        if first + 5 >= LEAST_DOCUMENTS and is_settled(Estimator.of(total, criteria), margin):
            return first + 5
    return None


def test_constant_peeking_seldom_finds_a_false_winner(rng):
    rate = np.mean([peek(rng, 0.0) is not None for _ in range(100)])
    print(rate)
    assert rate <= 0.05


def test_peeking_stops_early_on_a_real_difference_or_within_the_margin(rng):
    assert peek(rng, 0.2) < 100  # It waits until a few unseen documents could not undo a gap of 0.2 in a loss of 3.
    assert peek(rng, 0.0, margin=0.1) < 200
