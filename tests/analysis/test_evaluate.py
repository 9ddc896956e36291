"""Exact properties of evaluation, the faults that other tools have had, and the ways of cheating."""

import json
import pickle
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax
from worlds import assert_same, corpus, draw_rows, only, table, zipf

import calibrant as cb
from calibrant import theory


def test_rows_are_paired_by_id(rng):
    values, order = -1 - rng.exponential(size=50), rng.permutation(50)
    found = cb.evaluate({"a": cb.Scores(values, ids=range(50)), "b": cb.Scores(values[order] - 0.01, ids=order)})
    assert (found.comparisons[0].winner, found.comparisons[0].difference.high) == ("a", pytest.approx(-0.01))
    assert (found.comparisons[1].winner, found.comparisons[1].basis) == (None, "raw")
    assert "no spectrum" in found.comparisons[1].reason


def test_a_known_target_has_no_sampling_error():
    p = zipf(100)
    model = only(cb.evaluate(cb.score(table(p), np.arange(100), probs=p)))
    assert vars(model.losses["log"].raw) == pytest.approx(dict.fromkeys(("mean", "low", "high"), stats.entropy(p)))
    assert model.losses["linear"].calibrated.low == model.losses["linear"].calibrated.high
    assert model.calibration.verdict == "calibrated"


def test_calibrated_loss_is_that_of_the_coarsening():
    q, p = [0.6, 0.2, 0.15, 0.05], [0.3, 0.2, 0.4, 0.1]
    model = only(cb.evaluate(cb.score(table(q), range(4), probs=p), buckets=2))
    for name, found in model.losses.items():
        assert found.calibrated.mean == pytest.approx(
            theory.expected_loss(name, p, theory.coarsen(p, [[0, 1], [2, 3]]))
        )


def test_bfloat16_logits_are_summed_precisely():
    torch = pytest.importorskip("torch")
    assert -cb.from_logits(torch.zeros(1, 50_257, dtype=torch.bfloat16), [0]).logprob[0] == pytest.approx(
        10.824905, abs=1e-6
    )


def test_nothing_is_clipped():
    rows = np.array([[1e-10, 1], [0, 1]], np.float32)
    assert (-cb.from_probabilities(rows, [0, 0]).logprob).tolist() == [pytest.approx(23.025851, abs=1e-6), np.inf]


def test_the_softmax_does_not_underflow():
    logits = np.tile(np.float32([0, -110]), (100, 1))
    assert only(cb.evaluate(cb.from_logits(logits, [1] + [0] * 99))).perplexity.mean == pytest.approx(3.004, abs=1e-3)


def test_probability_one_is_in_the_top_bucket():
    (bucket,) = only(cb.evaluate(cb.from_logits([[0, -np.inf]] * 50, [0] * 50))).calibration.buckets
    assert (bucket.low, bucket.high, bucket.count) == (0.99, 1, 50)


def test_a_sentinel_is_not_a_number():
    with pytest.raises(cb.CalibrantError, match=r"logprob\[1\] is -9999"):
        cb.Scores([-0.5, -9999, -1.5])


def test_probability_zero_is_a_result():
    found = cb.evaluate(cb.score(cb.Table(["a", "b"], [1, 1]), ["a", "b", "zebra", "a"]))
    model = json.loads(json.dumps(found.to_dict(), allow_nan=False))["models"]["model"]
    assert (model["zero_probability"], model["perplexity"]["mean"]) == (1, "inf")
    assert model["losses"]["linear"]["raw"]["mean"] == -0.375
    assert model["calibration"]["verdict"] == "miscalibrated"
    assert any("'zebra'" in warning for warning in found.warnings)


def test_loglog_is_exact_near_one_and_names_no_winner(rng):
    assert cb.loss("loglog")(cb.from_logits(np.float32([[20, 0]]), [0]).logprob) == pytest.approx(-20, abs=1e-5)
    logits, targets, documents = corpus(rng)
    models = {
        name: cb.from_logits(values, targets, documents=documents)
        for name, values in (("true", logits), ("noisy", logits + rng.normal(size=logits.shape)))
    }
    (pair,) = cb.evaluate(models, losses="loglog").comparisons
    assert (pair.winner, pair.better_after_recalibration) == (None, None)
    assert "1/e" in pair.reason


def test_a_scrambled_tail_is_flagged_with_what_is_behind_it(rng):
    logprob = log_softmax(rng.normal(size=(4000, 2000)) * 2.5, axis=1)
    targets = draw_rows(logprob, rng)
    for row in logprob:
        row[row < np.log(1e-3)] = rng.permutation(row[row < np.log(1e-3)])
    audit = only(cb.evaluate(cb.from_logits(logprob, targets, documents=np.arange(4000) // 100))).calibration
    flagged = [bucket for bucket in audit.buckets if bucket.status == "outside"]
    assert audit.verdict == "miscalibrated"
    assert all(bucket.high <= 1e-3 and bucket.outcomes and bucket.documents for bucket in flagged)
    assert all(bucket.ratio.low >= 0 for bucket in audit.buckets)


def test_an_outcome_that_never_occurs_is_named():
    audit = only(cb.evaluate(cb.score(cb.Table(["real", "ghost"], [7, 3]), ["real"], counts=[500]))).calibration
    assert [bucket.outcomes[0]["outcome"] for bucket in audit.buckets] == ["real", "ghost"]


def test_an_inverted_binary_classifier_is_miscalibrated(rng):
    chance = rng.uniform(0.12, 0.88, 5000)
    rows, labels = np.stack((1 - chance, chance), axis=1), (rng.random(5000) < chance).astype(int)
    assert only(cb.evaluate(cb.from_probabilities(rows[:, ::-1], labels))).calibration.verdict == "miscalibrated"


def banded(p, width):
    band = (np.log(p[0] / p) / width).astype(int)
    return (np.bincount(band, p) / np.maximum(np.bincount(band), 1))[band]


@pytest.mark.parametrize("size", [2, 30, 5000])
@pytest.mark.parametrize("draws", [None, 3000, 10**6, 10**9])
def test_the_truth_never_loses(size, draws, rng):
    p = zipf(size) if size > 2 else np.array([0.502, 0.498])
    rivals = [p**1.02, p**1.3, p**3, p**0.7, p**0.98, banded(p, 0.1), banded(p, 0.5), banded(p, 2)]
    weights = {"probs": p} if draws is None else {"counts": rng.multinomial(draws, p)}
    losses = ["log", "shifted-loglog", "linear", "root", "squared-log"]
    for rival in rivals:
        models = {name: cb.score(table(q), np.arange(size), **weights) for name, q in (("truth", p), ("rival", rival))}
        for pair in cb.evaluate(models, losses=losses, confidence=0.999).comparisons:
            assert "rival" not in (pair.winner, pair.better_after_recalibration)


def test_sharpening_wins_raw_and_nothing_else_while_real_gains_are_found(rng):
    logits, targets, documents = corpus(rng, documents=100)
    versions = {"true": logits, "sharp": logits / 0.7, "noisy": logits + rng.normal(size=logits.shape)}
    found = cb.evaluate(
        {name: cb.from_logits(values, targets, documents=documents) for name, values in versions.items()}
    )
    assert found.models["sharp"].losses["linear"].raw.mean < found.models["true"].losses["linear"].raw.mean
    assert found.models["sharp"].calibration.verdict == "miscalibrated"
    assert "sharp" not in {pair.winner for pair in found.comparisons if pair.a == "true"}
    assert {pair.winner for pair in found.comparisons if (pair.a, pair.b) == ("true", "noisy")} == {"true"}


@pytest.mark.parametrize("temperature", [0.05, 0.1, 0.5])
def test_a_sharpened_last_bucket_wins_nothing(temperature):
    truth = cb.NGram.fit(["a", "a", "a", "b", "c", ""], order=1, smoothing=0)
    for data in (truth.sample(20_000, rng=seed) for seed in range(3)):
        found = cb.evaluate({"truth": cb.score(truth, data), "cheat": cb.score(truth.tempered(temperature), data)})
        assert "cheat" not in [pair.winner or pair.better_after_recalibration for pair in found.comparisons]


@pytest.mark.parametrize("rows", [100, 5000])
def test_a_classifier_is_paired_with_a_table(rows, rng):
    p = zipf(3)
    labels = rng.choice(3, rows, p=p)
    scores = {"net": cb.from_logits(np.log(np.tile(p, (rows, 1))), labels), "prior": cb.score(table(p), labels)}
    for pair in cb.evaluate(scores).comparisons:
        assert pair.difference.high - pair.difference.low < 1 / rows and pair.difference.mean == pytest.approx(
            0, abs=0.02
        )


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_finite_mask_acts_as_an_infinite_one(mask, rng):
    logits, targets, documents = corpus(rng)
    found, wanted = (
        cb.evaluate(cb.from_logits(np.pad(logits, ((0, 0), (0, 500)), constant_values=v), targets, documents=documents))
        for v in (mask, -np.inf)
    )
    assert_same(found.to_dict(), wanted.to_dict())


def test_a_counter_and_probabilities_as_logits_are_caught(rng):
    with pytest.raises(cb.CalibrantError, match="mapping"):
        cb.score(table(zipf(3)), {0: 5, 1: 2})
    with pytest.raises(cb.CalibrantError, match="look like probabilities"):
        cb.from_logits(rng.dirichlet(np.ones(5), 20), [0] * 20)


def test_repeated_ids_are_not_taken_for_independent_rows_in_silence():
    scores = cb.Scores([-1, -2, -3], ids=[1, 1, 2])
    for models in (scores, {"a": scores, "b": scores}):
        with pytest.raises(cb.CalibrantError, match="repeats an id"):
            cb.evaluate(models)


def test_each_sequence_of_logits_is_a_document_however_they_are_batched(rng):
    logits, targets = rng.normal(size=(12, 30, 5)), rng.integers(5, size=(12, 30))
    right = only(cb.evaluate(cb.from_logits(logits, targets, documents=range(12)))).losses["log"].raw
    batches = [cb.from_logits(logits[at : at + 4], targets[at : at + 4]) for at in (0, 4, 8)]
    result = cb.evaluate({"whole": cb.from_logits(logits, targets), "cut": batches})
    for model in result.models.values():
        assert model.documents == 12 and model.losses["log"].raw.high == pytest.approx(right.high)
    assert only(cb.evaluate(cb.from_logits(logits, np.zeros_like(targets)))).documents == 12


def test_different_tokenizers_are_paired_in_bits_per_byte(rng):
    coarse = cb.Scores(-rng.uniform(3, 4, 100), documents=np.arange(100) // 5, nbytes=[4] * 100)
    fine = cb.Scores(-rng.uniform(2, 3, 200), documents=np.arange(200) // 10, nbytes=[2] * 200)
    first, *rest = cb.evaluate({"coarse": coarse, "fine": fine}).comparisons
    assert (first.loss, first.winner) == ("bits-per-byte", "coarse")
    assert first.difference.mean == pytest.approx((fine.logprob.sum() - coarse.logprob.sum()) / 400 / np.log(2))
    assert all(pair.difference is None and "not comparable" in pair.reason for pair in rest)


def test_too_few_documents_give_no_interval_or_no_winner():
    one = cb.evaluate(cb.from_logits(np.zeros((500, 3)), [0] * 500, documents=["a"] * 500))
    assert one.to_dict()["models"]["model"]["losses"]["log"] == {
        "raw": {"mean": pytest.approx(np.log(3)), "low": None, "high": None},
        "calibrated": None,
        "certified": None,
    }
    assert only(one).calibration.verdict == "inconclusive"
    assert any("no interval holds" in warning for warning in one.warnings)
    few = cb.evaluate({name: cb.Scores([-loss] * 3, documents=["x", "y", "z"]) for name, loss in (("a", 1), ("b", 2))})
    assert few.comparisons[0].winner is None


@pytest.mark.parametrize("grouped", [False, True])
def test_batches_give_the_result_of_the_whole(grouped, rng):
    logits, targets, documents = corpus(rng, documents=300, length=500, vocabulary=8)
    cuts = [0, 1, 50, 51, 7000, 140_001, len(targets)]

    def scores(scale, part):
        return cb.from_logits(logits[part] * scale, targets[part], documents=documents[part] if grouped else None)

    whole = cb.evaluate({scale: scores(scale, slice(None)) for scale in (1, 2)})
    streamed = cb.evaluate({scale: iter([scores(scale, slice(*ends)) for ends in pairwise(cuts)]) for scale in (1, 2)})
    assert_same(streamed.to_dict(), whole.to_dict())


@pytest.mark.parametrize("name", ["quadratic", "inverse-root", "power:0.3"])
def test_non_local_losses_are_judged_raw(name):
    p, q = zipf(20), zipf(20, 2)
    found = cb.evaluate(
        {key: cb.score(table(value), range(20), probs=p) for key, value in (("p", p), ("q", q))}, losses=name
    )
    assert (found.comparisons[0].basis, found.comparisons[0].winner) == ("raw", "p")
    assert -found.comparisons[0].difference.mean == pytest.approx(theory.gap(name, p, q))
    rows = cb.from_logits(np.log([q, q]), [0, 0], losses=name)
    assert only(cb.evaluate(rows, losses=name)).losses[name].raw.mean == pytest.approx(
        theory.expected_loss(name, np.eye(20)[0], q)
    )
    with pytest.raises(cb.CalibrantError, match="needs the probability of every outcome"):
        cb.evaluate(cb.from_logits(np.log([q]), [0]), losses=name)


def test_columns_of_other_libraries():
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    values, documents = [-1.0, -2.0, -4.0], ["null", "null", "007"]
    wanted = cb.evaluate(cb.Scores(values, documents=documents)).to_dict()
    for column in (np.array, pd.Series, pl.Series, pa.array, lambda items: pa.chunked_array([items]), iter):
        assert cb.evaluate(cb.Scores(column(values), documents=column(documents))).to_dict() == wanted


def test_a_result_is_frozen_and_pickles():
    found = cb.evaluate(cb.Scores([-1, -2]))
    assert pickle.loads(pickle.dumps(found)).to_dict() == found.to_dict()
    with pytest.raises(AttributeError):
        found.models = {}
    with pytest.raises(AttributeError):
        found.models["model"].observations = 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.Scores([-1, np.nan]), r"logprob\[1\] is nan"),
        (lambda: cb.Scores([0.2]), r"logprob\[0\] is 0.2"),
        (lambda: cb.Scores([]), "no observations"),
        (lambda: cb.Scores([-1], documents=[1, 2]), "2 entries for 1"),
        (lambda: cb.Scores([-1, -1], documents=["a", None]), r"documents\[1\]"),
        (lambda: cb.Scores([-1], counts=[1.5]), "whole number"),
        (lambda: cb.Scores([-1], counts=[1], probs=[1]), "not both"),
        (lambda: cb.Table(["a"], [-1]), "not negative"),
        (lambda: cb.score(object(), ["a"]), "not a model"),
        (lambda: cb.evaluate([-1.0]), "expected Scores"),
        (lambda: cb.evaluate(iter([])), "no observations"),
        (lambda: cb.evaluate(cb.Scores([-1]), confidence=95), "--confidence .* above 0 and below 1"),
        (lambda: cb.evaluate({"a": cb.Scores([-1]), "b": cb.Scores([-1, -1])}), "not over the same data"),
        (lambda: cb.evaluate({"a": cb.Scores([-1], text=["x"]), "b": cb.Scores([-1], text=["y"])}), "row 0"),
        (lambda: cb.evaluate({"a": cb.Scores([-1], ids=[1]), "b": cb.Scores([-1], ids=[2])}), "id 1 is only in 'a'"),
        (lambda: cb.evaluate({key: cb.Scores([-1], documents=[key]) for key in "ab"}), "is in only one"),
        (
            lambda: cb.evaluate({key: cb.from_logits([[0, 0]], [key], documents=["d"]) for key in (0, 1)}),
            "document 'd'",
        ),
        (lambda: cb.Scores.concat([cb.Scores([-1]), cb.Scores([-1], documents=[0])]), "only one of batches"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(cb.CalibrantError, match=message):
        make()
