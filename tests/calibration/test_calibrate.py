import itertools
import re
from collections import Counter

import numpy as np
import pytest
from scipy import stats
from worlds import only, sentences, table, zipf

import calibrant as cb
from calibrant import theory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZE = 300
WORLDS = {
    "zipf": (zipf(SIZE), zipf(SIZE, 1.3)),
    "uniform": (np.full(SIZE, 1 / SIZE), zipf(SIZE)),
    "near a point mass": (zipf(SIZE, 8), zipf(SIZE)),
    "far": (zipf(SIZE), zipf(SIZE, 2)[::-1]),
    "zeros": (zipf(SIZE), zipf(SIZE) * (np.arange(SIZE) % 3 > 0)),
    "ties": (zipf(SIZE, 0.5), 1.0 + np.arange(SIZE) % 4),
}


class Unlisted:
    """A model that can only sample and score."""

    def __init__(self, model):
        self.log_prob, self.sample = model.log_prob, model.sample


def holds(model, p):
    claim = model.certificate
    return theory.is_calibrated(p, np.exp(model.log_prob(np.arange(len(p)))), claim.alpha1, claim.alpha2)


@pytest.mark.parametrize("name", WORLDS)
def test_certificates_are_seldom_false(name, rng):
    p, q = WORLDS[name]
    model = table(q)
    runs = [
        cb.calibrate(model, np.arange(SIZE), counts=rng.multinomial(5000, p), buckets=6, rng=seed)
        for seed in range(300)
    ]
    print(name, sum(not holds(run, p) for run in runs))
    assert np.mean([not holds(run, p) for run in runs]) <= 0.05
    assert max(max(run.certificate.alpha1, run.certificate.alpha2) for run in runs) < 0.3
    assert np.array_equal(model.log_prob(range(SIZE)), table(q).log_prob(range(SIZE)))


def test_padded_certificates_are_seldom_false(rng):
    p, q, false = zipf(2000, 0.9), table(zipf(2000, 1.5)), 0
    for seed in range(200):
        model = cb.calibrate(
            Unlisted(q), np.arange(2000), counts=rng.multinomial(20_000, p), domain_size=2000, samples=3000, rng=seed
        )
        logprob, claim = model.log_prob(np.arange(2000)), model.certificate
        levels, members = np.unique(logprob, return_inverse=True)
        padded = np.exp(levels + [model.log_sizes[model.levels == level][0] for level in levels])
        true = np.bincount(members, p)
        sound = np.exp(logprob).sum() <= 1 and (np.bincount(members) * np.exp(levels) <= padded * (1 + 1e-9)).all()
        false += not (
            sound
            and (padded >= (1 - claim.alpha1) * true).all()
            and padded[padded > (1 + claim.alpha1) * true].sum() <= claim.alpha2 + 1e-12
        )
    assert false <= 10


def test_the_wanted_alphas_from_30000_draws(rng):
    p, outcomes = zipf(50_000), np.arange(50_000)
    model = cb.calibrate(table(zipf(50_000, 1.2)), outcomes, counts=rng.multinomial(30_000, p), alpha1=0.1, alpha2=0.1)
    assert model.certificate.alpha1 <= 0.1 >= model.certificate.alpha2 and holds(model, p)
    assert model.repair.distance == pytest.approx(np.abs(np.exp(model.log_prob(outcomes)) - zipf(50_000, 1.2)).sum())
    assert model.repair.loss_after == pytest.approx(-p @ model.log_prob(outcomes), abs=0.08)
    found = only(cb.evaluate(cb.score(model, outcomes, counts=rng.multinomial(40_000, p)))).losses["log"]
    radius = theory.concentration("log", 50_000, 40_000, alpha1=model.certificate.shortfall).value
    assert found.certified.high - found.raw.mean == pytest.approx(radius)


@pytest.mark.parametrize("seed", [lambda: 0, lambda: np.random.default_rng(0)])
def test_the_seed_that_drew_the_data_does_not_bias_the_split(seed):
    p, outcomes = zipf(5000), np.arange(5000)
    mended = cb.calibrate(table(p**1.4), table(p).sample(30_000, rng=seed()), rng=seed())
    claim = mended.certificate
    assert cb.theory.is_calibrated(p, np.exp(mended.log_prob(outcomes)), claim.alpha1, claim.alpha2)


def test_too_few_samples_get_a_number_that_is_enough(rng):
    p, outcomes = zipf(5000), np.arange(5000)
    with pytest.raises(cb.CalibrantError, match="cannot certify") as error:
        cb.calibrate(table(p), outcomes, counts=rng.multinomial(500, p), alpha1=0.05, alpha2=0.05)
    needed = int(re.search(r"About ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert (
        cb.calibrate(table(p), outcomes, counts=rng.multinomial(needed, p), alpha1=0.05, alpha2=0.05).certificate.alpha2
        <= 0.05
    )


@pytest.mark.parametrize("method", ["paper", "default"])
@pytest.mark.parametrize(
    ("p", "q", "alpha2"),
    [
        ([0.6, 0.4, 0], [0.5, 0.3, 0.2], 0.5),
        ([0.85, 0.05, 0.05, 0.05, 0], [0.65, 0.1, 0.1, 0.1, 0.05], 0.1),
        ([0.6, 0.4], [0.7, 0.3], 0.1),
    ],
    ids=["norm", "tie", "no light group"],
)
def test_the_counterexamples_to_theorem_5(p, q, alpha2, method):
    model = cb.calibrate(table(q), range(len(p)), probs=p, alpha1=0.1, alpha2=alpha2, method=method)
    assert theory.is_calibrated(p, np.exp(model.log_prob(range(len(p)))), 0.1, alpha2)


def test_the_papers_algorithm_states_its_need():
    with pytest.raises(cb.CalibrantError, match="3,151,205,872,497,377 samples"):
        cb.calibrate(table(zipf(50_000)), [0, 1], alpha1=0.1, alpha2=0.1, method="paper")


def test_an_ngram_is_counted_and_sampled_exactly(rng):
    base = cb.NGram.fit(["a", "ab", "bab", "bb", "aab"], [5, 4, 3, 2, 1], order=2, smoothing=0)
    domain = ["".join(letters) for length in range(9) for letters in itertools.product("ab", repeat=length)]
    p = zipf(len(domain))
    model = cb.calibrate(base, domain[1:], counts=rng.multinomial(50_000, p[:-1] / p[:-1].sum()), max_length=8)
    logprob = model.log_prob(domain)
    assert np.exp(logprob).sum() == pytest.approx(1 - np.exp(model.levels[-1] + model.log_sizes[-1]))
    drawn, expected = Counter(model.sample(100_000, rng=0)), 100_000 * np.exp(logprob)
    observed = np.array([drawn[text] for text in domain])[expected > 1]
    assert (
        stats.chisquare(observed, expected[expected > 1] * observed.sum() / expected[expected > 1].sum()).pvalue > 1e-3
    )
    assert model.log_prob(["a" * 9]) == -np.inf


def test_the_trigram_q2_is_certified_and_not_ruined(noisy_words, rng):
    words, p = noisy_words
    q2 = cb.NGram.fit(words, p, smoothing=0, alpha=1.4)
    model = cb.calibrate(q2, words, counts=rng.multinomial(100_000, p), alpha1=0.1, alpha2=0.1, max_length=30)
    assert model.certificate.alpha1 <= 0.1 >= model.certificate.alpha2
    assert (model.certificate.uncovered, model.certificate.padding) == (0, 0)
    assert -p @ model.log_prob(words) < 11.8


def test_without_a_bound_the_last_group_is_uncovered(rng):
    words = " ".join(sentences(rng, 3000)).split()
    with pytest.warns(UserWarning, match="does not cover"):
        model = cb.calibrate(cb.NGram.fit(words[:2000], order=2), words[2000:], samples=50_000)
    assert 0 < model.certificate.uncovered < 0.05
    found = only(cb.evaluate(cb.score(model, words[:2000])))
    assert found.losses["log"].certified is None and found.calibration is not None
    drawn = Counter(model.sample(20_000, rng=0))
    top = [text for text, _ in drawn.most_common(5)]
    assert [drawn[text] / 20_000 for text in top] == pytest.approx(
        np.exp(model.log_prob(top)) / (1 - model.certificate.padding), rel=0.2
    )


def test_a_rise_in_loss_is_warned_of(rng):
    with pytest.warns(UserWarning, match="raised the held-out log loss"):
        cb.calibrate(table(zipf(1000)), range(1000), counts=rng.multinomial(10_000, zipf(1000)), buckets=2)


@pytest.mark.parametrize(
    ("outcomes", "options", "message"),
    [
        ([0, 1], {}, "too few"),
        ([0, 7] * 200, {}, "does not list 7"),
        ([0], {"alpha1": 2, "alpha2": 0.1}, "between 0 and 1"),
        ([0], {"alpha1": 0.1}, "both"),
        ([], {}, "no outcomes"),
    ],
)
def test_bad_input(outcomes, options, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.calibrate(table([1, 2]), outcomes, **options)
