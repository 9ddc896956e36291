"""Intervals, winners and audits where the evidence is in a few rows. `benchmarks/error_rates.py` has the whole grid."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logit, softmax
from worlds import assert_same, binary_logprob, clicks, corpus, only

import calibrant as cb
from calibrant._core.columns import CHUNK_ROWS


def difference(a, b, **shared):
    scores = {"a": cb.Scores(a, **shared), "b": cb.Scores(b, **shared)}
    return cb.evaluate(scores, losses="log").comparisons[0].difference


@pytest.mark.parametrize("rows", [400, CHUNK_ROWS + 5000])
def test_the_interval_is_that_of_the_formula(rng, rows):
    risks, events = clicks(rng, rows, 0.02)
    a, b = binary_logprob(risks, events), binary_logprob(risks * rng.uniform(0.2, 1, rows), events)
    c_a, c_b = (np.minimum(1 - np.exp(x), 0.5) for x in (a, b))
    c, jumps, residuals = (c_a + c_b) / 2, logit(c_b) - logit(c_a), b - a - np.mean(b - a)
    variances, squares, cubes = c * (1 - 2 * c) * jumps**2, np.sum(residuals**2), np.sum(residuals**3)
    cubes *= 1 + 4 * np.sqrt(40 / rows) * abs(cubes) / squares**1.5 * max(1 - variances.sum() / squares, 0)
    critical, ends = stats.t.ppf(0.975, rows - 1), []
    for sign in (-1, 1):
        jump = (max(sign * cubes, 0) + variances @ np.maximum(sign * jumps, 0)) / (squares + variances.sum())
        shift = critical**2 * jump / (2 * rows)
        ends.append(np.mean(b - a) + sign * (shift + np.hypot(shift, critical * stats.sem(b - a))))
    found = difference(a, b)
    assert [found.low, found.high] == pytest.approx(ends, rel=1e-8)
    assert_same(vars(difference(a, b, documents=np.arange(rows))), vars(found), 1e-8)


@pytest.mark.parametrize("rows", [101, 10_001])  # All the pairs are summed together, or three at a time.
def test_a_pair_among_many_has_its_own_interval_and_a_copy_has_none(rng, rows):
    risks, events = clicks(rng, rows, 0.05)
    counts = rng.integers(0, 4, rows)
    scores = {f"m{n}": cb.Scores(binary_logprob(risks * n, events), counts=counts) for n in (0.2, 0.5, 1, 1.2, 1.5)}
    scores["copy"] = scores["m0.2"]
    together = cb.evaluate(scores, losses="log")
    assert len(together.comparisons) == 15
    for pair in together.comparisons:
        alone = cb.evaluate({name: scores[name] for name in (pair.a, pair.b)}, losses="log", confidence=1 - 0.05 / 15)
        assert_same(vars(pair.difference), vars(alone.comparisons[0].difference), 1e-9)
        assert (pair.difference.low == pair.difference.high) == ((pair.a, pair.b) == ("m0.2", "copy"))


def test_counts_stand_for_repeated_rows(rng):
    risks, events = clicks(rng, 200, 0.05)
    a, b, counts = binary_logprob(risks, events), binary_logprob(risks / 2, events), rng.integers(0, 5, 200)
    assert_same(vars(difference(a, b, counts=counts)), vars(difference(a.repeat(counts), b.repeat(counts))), 1e-9)


@pytest.mark.parametrize("burst", [1, 25])
def test_with_no_event_the_interval_holds_the_truth_and_half_the_risk_does_not_win(burst):
    """At a risk of 1%, 300 independent units have no event in 5% of samples."""
    rows = np.ones(300 * burst)
    documents = None if burst == 1 else np.arange(len(rows)) // burst
    found = difference(np.log(0.99) * rows, np.log(0.995) * rows, documents=documents)
    assert found.low < -stats.entropy([0.99, 0.01], [0.995, 0.005]) < 0 < found.mean
    alone = only(cb.evaluate(cb.Scores(np.log(0.99) * rows, documents=documents))).losses
    assert alone["log"].raw.high > stats.entropy([0.99, 0.01]) and alone["linear"].raw.high > -(0.99**2 + 0.01**2)


def test_a_slice_that_lacks_a_rare_harm_learns_of_it_from_the_others(rng):
    base, field = -rng.uniform(2, 4, 1000), np.arange(1000) // 50
    new = base + 0.01 - 2 * ((np.arange(1000) % 50 == 0) & (field > 0))
    scores = {name: cb.Scores(x, slices={"s": field}) for name, x in (("base", base), ("new", new))}
    assert not any(part.comparisons[0].winner for part in cb.evaluate(scores, by="s", losses="log").slices)
    assert difference(base[:50], new[:50]).low > 0


def test_intervals_stay_within_the_bounds_of_the_loss():
    losses = only(cb.evaluate(cb.Scores([-0.01, -9.0, -0.02]))).losses
    assert (losses["log"].raw.low, losses["linear"].raw.low, losses["linear"].raw.high) == (0, -1, 0)


def test_soft_labels_of_a_sample_of_items_have_an_interval(rng):
    x = rng.normal(size=(50, 3))
    a, b = (log_softmax(x + rng.normal(0, 0.3, x.shape), 1) for _ in "ab")
    found = difference(a.ravel(), b.ravel(), probs=softmax(x, 1).ravel(), documents=np.arange(150) // 3)
    wanted = stats.ttest_1samp((softmax(x, 1) * (b - a)).sum(axis=1), 0).confidence_interval()
    assert found.low <= wanted.low + 1e-12 and wanted.high - 1e-12 <= found.high < wanted.high + 0.01


def verdicts(probabilities, targets, **more):
    model = only(cb.evaluate(cb.from_probabilities(probabilities, targets, **more), by="class"))
    return {model.calibration.verdict, model.classes.verdict}


def test_calibrated_takes_evidence_on_the_rare_outcomes(rng):
    few, many = np.arange(5000) < 18, np.arange(500_000) < 2500
    half, true = np.full((5000, 2), [0.9975, 0.0025]), np.full((500_000, 2), [0.995, 0.005])
    assert verdicts(half, few) == {"inconclusive"} and verdicts(true, many) == {"calibrated"}
    said = " ".join(cb.evaluate(cb.from_probabilities(half, few)).to_text(details=True).split())
    assert "Its rare outcomes occur 1.44 (0.85 to 2.27) times as often as predicted" in said
    labels = np.repeat([0, 1, 2], [3000, 1982, 18])
    assert verdicts(np.full((5000, 3), [0.6, 0.3975, 0.0025]), labels) == {"inconclusive"}


def test_bursts_that_did_not_come_are_no_sign_of_miscalibration():
    rows = np.full((10_000, 2), [0.99, 0.01])
    assert verdicts(rows, np.zeros(10_000, int)) == {"miscalibrated"}
    assert verdicts(rows, np.zeros(10_000, int), documents=np.arange(10_000) // 100) == {"inconclusive"}


def test_rows_that_are_sorted_by_class_keep_their_variance(rng):
    risks, events = clicks(rng, 40_000, 0.1)
    rows = np.c_[1 - risks / 2, risks / 2]
    as_drawn, by_class = (
        only(cb.evaluate(cb.from_probabilities(rows[order], events[order])))
        for order in (slice(None), np.argsort(events))
    )
    assert vars(as_drawn.calibration.cost) == pytest.approx(vars(by_class.calibration.cost), rel=0.05)
    for name in ("log", "linear"):
        first, second = (model.losses[name].calibrated for model in (as_drawn, by_class))
        assert second.high - second.low == pytest.approx(first.high - first.low, rel=0.3)


def test_copies_of_a_text_are_one_document(rng):
    logits, targets, documents = corpus(rng, documents=12)

    def score(scale, copies):
        batches = []
        for copy in range(copies):
            scores = cb.from_logits(scale * logits, targets, documents=documents + 100 * copy)
            batches.append(scores.with_columns(digests={"text": np.diff(documents, prepend=-1) * (documents + 1.0)}))
        return batches

    once, often = (cb.evaluate({"a": score(1, copies), "b": score(1.1, copies)}) for copies in (1, 20))
    assert often.models["a"].documents == 12 and "228 document(s) repeat a text" in often.warnings[0]
    assert vars(often.comparisons[0].difference) == pytest.approx(vars(once.comparisons[0].difference), rel=0.02)
    for first, second in zip(*(found.models["a"].calibration.buckets[:4] for found in (once, often)), strict=True):
        assert second.ratio.high - second.ratio.low > 0.7 * (first.ratio.high - first.ratio.low)


def test_cutting_a_file_of_logits_changes_nothing(cli, rng):
    logits = 2 * rng.normal(size=(150, 20, 12))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
    np.savez("whole.npz", logits=logits, targets=targets)
    for index, rows in enumerate(np.split(np.arange(150), [40, 95])):
        np.savez(f"part{index}.npz", logits=logits[rows], targets=targets[rows])
    whole, cut = (cb.run({"m": name}, by="class").to_dict()["models"]["m"] for name in ("whole.npz", "part*.npz"))
    for key in ("classes", "losses", "calibration"):
        assert_same(whole[key], cut[key], 1e-5)


GRID = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/error_rates.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        ("intervals", "half the risk", 0.001, 3000, "independent rows"),
        ("intervals", "twice the risk", 0.01, 3000, "bursts"),
        ("intervals", "sharpened", 0.01, 3000, "documents", 10),
        ("intervals", "lognormal harm", 1.0, 30, "independent rows"),
        ("audits", "half the risk", 0.05, 3000, "uneven bursts"),
        ("stopping", "half the risk", 0.01, 4000, "independent rows"),
    ],
    ids=str,
)
def test_claims_are_seldom_false(cell):
    rates, runs = GRID["simulate"](GRID["Cell"](*cell), 300, 0)
    for claim, rate in rates.items():
        level = 0.025 if "--" in claim else 0.05
        assert rate <= level + 2 * np.sqrt(level / runs), claim


@pytest.mark.slow
def test_a_harmed_slice_of_rare_clicks_is_still_found(rng):
    field, found = np.arange(20_000) % 20, []
    for _ in range(100):
        risks, events = clicks(rng, 20_000, 0.01)
        rival = np.where(field == 0, 5 * risks, risks * rng.lognormal(0, 0.1, 20_000)).clip(max=0.9)
        scores = {
            name: cb.Scores(binary_logprob(q, events), slices={"s": field}) for name, q in (("a", risks), ("b", rival))
        }
        parts = cb.evaluate(scores, by="s", losses="log").slices
        found.append(any(part.value == "0" and part.comparisons[0].winner == "a" for part in parts))
    print(np.mean(found))
    assert np.mean(found) >= 0.4
