"""Intervals against SciPy's."""

import numpy as np
import pytest
from scipy import stats
from worlds import only, shorter_side

import calibrant as cb
from calibrant._stats import totals
from calibrant._stats.intervals import Level
from calibrant._stats.proportions import clopper_pearson


def log_loss(scores):
    return only(cb.evaluate(scores)).losses["log"].raw


def test_independent_draws_get_the_t_interval(rng):
    values, counts = 1 + rng.exponential(size=300_000), rng.integers(0, 4, 300_000)
    draws = np.repeat(values, counts)
    found = log_loss(cb.Scores(-values, counts=counts))
    wanted = stats.ttest_1samp(draws, 0).confidence_interval()
    assert found.low == pytest.approx(wanted.low, rel=1e-10) and 0 < found.high - wanted.high < 1e-4


def test_pairs_get_the_t_interval_of_document_means_whatever_the_order(rng):
    a, b, documents = *(1 + rng.exponential(size=(2, 600))), np.arange(600) // 20
    order = rng.permutation(600)
    found = cb.evaluate(
        {"a": cb.Scores(-a, documents=documents), "b": cb.Scores(-b[order], documents=documents[order].astype(str))}
    )
    difference = found.comparisons[0].difference
    wanted = stats.ttest_1samp((a - b).reshape(30, 20).mean(axis=1), 0).confidence_interval()
    assert shorter_side(difference) == pytest.approx((wanted.high - wanted.low) / 2)


def test_documents_are_weighted_by_their_length():
    assert log_loss(cb.Scores([-1, -1, -1, -5], documents=[0, 0, 0, 1])).mean == 2


def test_past_the_limit_documents_are_hashed_and_still_counted(rng, monkeypatch):
    scores = cb.Scores(-np.repeat(rng.exponential(size=100_000), 3), documents=np.arange(300_000) // 3)
    exact = only(cb.evaluate(scores))
    monkeypatch.setattr(totals, "EXACT_DOCUMENTS", 4096)
    monkeypatch.setattr(totals, "COUNTED_DOCUMENTS", 16_384)
    hashed = only(cb.evaluate(scores))
    assert (exact.documents, hashed.documents) == (100_000, pytest.approx(100_000, rel=0.03))
    assert hashed.perplexity.high - exact.perplexity.mean == pytest.approx(
        exact.perplexity.high - exact.perplexity.mean, rel=0.04
    )


def test_a_limit_too_small_for_a_float_is_zero():
    # Half of this beta distribution lies below 0.5 ** 1e6.
    low, high = clopper_pearson(np.array([1e-6, 5.0]), np.array([1e-5, 10.0]), 0.025)
    assert (low[0], high[0]) == (0, 1)
    assert low[1] == pytest.approx(stats.binomtest(5, 10).proportion_ci().low)


def test_uneven_documents_get_the_jackknife(rng):
    documents = np.repeat(np.arange(12), lengths := rng.integers(1, 200, 12))
    values = 1 + rng.exponential(size=len(documents))
    moves = np.array([values[documents != left_out].mean() for left_out in range(12)]) - values.mean()
    half = stats.t.ppf(0.975, lengths.sum() ** 2 / (lengths @ lengths) - 1) * np.sqrt(11 / 12 * moves @ moves)
    found = log_loss(cb.Scores(-values, documents=documents))
    assert (found.mean, shorter_side(found)) == pytest.approx((values.mean(), half))


def test_the_audits_limits_are_clopper_and_pearsons():
    audit = only(cb.evaluate(cb.score(cb.Table(["a", "b"], [0.8, 0.2]), ["a", "b"], counts=[70, 30]))).calibration
    for bucket, (count, mass) in zip(audit.buckets, [(70, 0.8), (30, 0.2)], strict=True):
        wanted = np.array(stats.binomtest(count, 100).proportion_ci(1 - 0.05 / 2)) / mass
        assert (bucket.ratio.low, bucket.ratio.high) == pytest.approx(wanted)


@pytest.mark.parametrize("n", [30, 80, 150])
def test_the_confidence_sequence_ends_where_the_mixture_reaches_its_level(n):
    t, effects = Level(0.05, anytime=True).critical_value(n - 1), np.linspace(-10, 10, 2001) / np.sqrt(n)
    mixture = np.trapezoid(stats.nct.pdf(t, n - 1, effects * np.sqrt(n)) * stats.norm.pdf(effects, scale=0.2), effects)
    assert mixture / stats.t.pdf(t, n - 1) == pytest.approx(1 / 0.05, rel=1e-3)
