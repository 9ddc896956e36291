"""Accuracy, ranks, the Brier score and ECE: against scikit-learn and TorchMetrics, and as statistics."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

import calibrant as cb
from calibrant._analysis import ranks

ALL = ["accuracy", "top:3", "mrr", "ndcg:5", "brier", "ece"]


def classify(rng, rows, classes, sharpness=1.5):
    logits = sharpness * rng.normal(size=(rows, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def measure(logits, targets, metrics=ALL, **options):
    return cb.evaluate(cb.from_logits(logits, targets, metrics=metrics, **options), losses="log").models["model"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("classes", "dtype"), [(6, "f8"), (300, "f4"), (5000, "f4")])
def test_values_are_those_of_scikit_learn(rng, classes, dtype, weighted):
    logits, targets = classify(rng, 200, classes, 3)
    logits, weights = logits.astype(dtype), rng.lognormal(size=200) if weighted else None
    q, true = softmax(logits.astype(float), axis=1), np.eye(classes)[targets]
    options = {"sample_weight": weights, "labels": np.arange(classes)}
    rank = (q >= q[np.arange(200), targets, None]).sum(axis=1)
    expected = {
        "accuracy": sk.accuracy_score(targets, q.argmax(axis=1), sample_weight=weights),
        "top:3": sk.top_k_accuracy_score(targets, q, k=3, **options),
        "mrr": np.average(1 / rank, weights=weights),
        "ndcg:5": sk.ndcg_score(true, q, k=5, sample_weight=weights, ignore_ties=True),
        "brier": sk.brier_score_loss(targets, q, **options),
    }
    model = measure(logits, targets, sample_weight=weights)
    assert {name: model.metrics[name].mean for name in expected} == pytest.approx(expected, abs=1e-6)
    assert model.losses["log"].raw.mean == pytest.approx(sk.log_loss(targets, q, **options), abs=1e-6)


def test_two_classes_have_half_the_brier_score(rng):
    logits, targets = classify(rng, 100, 2)
    expected = sk.brier_score_loss(targets, softmax(logits, axis=1)[:, 1])
    assert measure(logits, targets).metrics["brier"].mean == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("votes", [None, 15, 5])
def test_ece_is_that_of_torchmetrics_also_on_the_edges_of_bins(rng, votes):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("torchmetrics.functional")
    logits, targets = classify(rng, 300, 4)  # TorchMetrics sums in float32, which on more rows is off by over 1e-6.
    q = softmax(2 * logits, axis=1) if votes is None else rng.multinomial(votes, softmax(logits, axis=1)) / votes
    untied = (q == q.max(axis=1, keepdims=True)).sum(axis=1) == 1
    q, targets, weights = q[untied], targets[untied], rng.integers(4, size=untied.sum())
    for sample_weight, repeats in ((None, 1), (weights * 0.37, weights)):
        tensors = (torch.tensor(np.repeat(each, repeats, axis=0)) for each in (q, targets))
        expected = functional.calibration_error(*tensors, task="multiclass", num_classes=4, n_bins=15).item()
        found = cb.evaluate(cb.from_probabilities(q, targets, sample_weight=sample_weight)).models["model"]
        assert found.metrics["ece"].mean == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=9), st.integers(1, 10))
def test_ties_share_their_places(scores, k):
    higher, tied = (
        np.array([float(sum(test(score) for score in scores))]) for test in (scores[0].__lt__, scores[0].__eq__)
    )
    places = np.arange(higher[0], higher[0] + tied[0]) + 1
    assert ranks.is_in_top(higher, tied, k) == pytest.approx(np.mean(places <= k))
    assert ranks.reciprocal_rank(higher, tied) == pytest.approx(np.mean(1 / places))
    expected = sk.ndcg_score(np.eye(len(scores))[:1], [scores], k=k)
    assert ranks.discounted_gain(higher, tied, k) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [8, 3000])
def test_a_constant_model_earns_chance(classes):
    model = measure(np.zeros((50, classes), np.float32), np.zeros(50, int))
    expected = [1 / classes, 3 / classes, np.mean(1 / np.arange(1, classes + 1))]
    assert [model.metrics[name].mean for name in ALL[:3]] == pytest.approx(expected)


def test_exact_match_is_of_whole_documents_in_any_batches(rng):
    logits, targets = classify(rng, 600, 5, 6)
    documents, weights = np.arange(600) % 100, np.tile(rng.lognormal(size=100), 6)
    is_exact = (logits.argmax(axis=1) == targets).reshape(6, 100).all(axis=0)
    for w in (None, weights):
        batches = [
            cb.from_logits(
                logits[part],
                targets[part],
                documents=documents[part],
                metrics="exact",
                sample_weight=None if w is None else w[part],
            )
            for part in (slice(250), slice(250, None))
        ]
        found = cb.evaluate(batches).models["model"].metrics["exact"]
        assert found.mean == pytest.approx(np.average(is_exact, weights=None if w is None else w[:100]))
        assert found.low < found.mean - 0.05 < found.mean + 0.05 < found.high


def test_ece_has_no_interval_and_no_winner_and_its_floor_is_right(rng):
    logits, targets = classify(rng, 400, 5)
    result = cb.evaluate({scale: cb.from_logits(scale * logits, targets, metrics="ece") for scale in (1, 5)})
    pair = result.comparisons[-1]
    assert (pair.loss, pair.winner) == ("ece", None) and "biased" in pair.reason and pair.difference.mean < -0.1
    assert result.to_dict()["models"]["1"]["metrics"]["ece"]["low"] is None
    with pytest.raises(cb.CalibrantError, match="biased upward"):
        cb.evaluate(cb.from_logits(logits, targets, metrics="ece"), rank_by="ece")

    q = softmax(logits, axis=1).max(axis=1)
    gaps = (rng.random((2000, 400)) < q) - q
    simulated = np.abs(gaps @ np.eye(15)[(15 * q).astype(int)]).sum(axis=1).mean() / 400
    assert result.models["1"].ece_if_calibrated == pytest.approx(simulated, rel=0.03)
    copies = measure(np.repeat(logits, 4, axis=0), np.repeat(targets, 4), documents=np.arange(1600) // 4)
    assert copies.ece_if_calibrated == pytest.approx(simulated, rel=0.05)


def test_saved_scores_keep_the_metrics_and_others_refuse_them(rng, cli):
    logits, targets = classify(rng, 200, 6)
    cb.from_logits(logits, targets, metrics="top:2").save("with.parquet")
    cb.from_logits(logits, targets).save("without.parquet")
    assert list(cli("evaluate", "with.parquet", "--json").json["models"]["with"]["metrics"]) == ["top:2"]
    found = cli("evaluate", "with.parquet", "--metric", "accuracy", "--json").json["models"]["with"]["metrics"]
    assert found["accuracy"]["mean"] == pytest.approx(np.mean(logits.argmax(axis=1) == targets))
    assert (
        "score logits or a language model with --metric mrr"
        in cli("evaluate", "without.parquet", "--metric", "mrr", status=2).err
    )


def test_a_table_ranks_its_outcomes():
    scores = cb.score(cb.Table(["a", "b", "c"], [2, 1, 1]), ["a", "b", "z"], metrics=["accuracy", "top:2"])
    found = cb.evaluate(scores).models["model"].metrics
    assert [found["accuracy"].mean, found["top:2"].mean] == pytest.approx([1 / 3, 1.5 / 3])


@pytest.mark.slow
@pytest.mark.parametrize(("sharpness", "spread"), [(2, 1), (130, 0), (130, 1)])
def test_intervals_cover_also_near_perfect_accuracy_and_under_weights(rng, sharpness, spread):
    """`benchmarks/metrics.py` has more settings and more runs."""
    logits, targets = classify(rng, 400_000, 6, sharpness)
    rival = logits + rng.normal(size=logits.shape)
    truth = [{name: each.mean for name, each in measure(x, targets).metrics.items()} for x in (logits, rival)]
    covered = []
    for rows in np.arange(250 * 200).reshape(250, 200):
        weights = rng.lognormal(0, spread, 200) if spread else None
        options = {"metrics": ALL[:-1], "sample_weight": weights, "spectrum": False}
        result = cb.evaluate(
            {x is rival: cb.from_logits(x[rows], targets[rows], **options) for x in (logits, rival)}, losses="log"
        )
        found = [(each, truth[0][name]) for name, each in result.models["False"].metrics.items()]
        assert all(0 <= each.low <= each.high <= 2 for each, _ in found)
        found += [(pair.difference, truth[0][pair.loss] - truth[1][pair.loss]) for pair in result.comparisons[1:]]
        covered.append([each.low <= value <= each.high for each, value in found])
    assert np.mean(covered, axis=0).min() >= 0.93
