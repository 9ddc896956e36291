"""The ranking, the change in perplexity, and the documents that a difference rests on."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from worlds import corpus, shorter_side, write_rows

import calibrant as cb
from calibrant._analysis.summary import summary


def of_losses(*losses, **options):
    return cb.evaluate(
        {f"m{at}": cb.Scores(-np.asarray(own, float), **options) for at, own in enumerate(losses)}, losses="log"
    )


def test_each_model_is_set_against_the_leader_one_sided(rng):
    losses = (
        5 + rng.normal(size=60) + 0.3 * rng.normal(size=(6, 60)) + np.array([0.3, 0, 0.05, 0.1, 0.15, 0.2])[:, None]
    )
    ranking = of_losses(*losses).ranking
    order = np.argsort(losses.mean(axis=1))
    assert [item.name for item in ranking] == [f"m{at}" for at in order]
    assert (ranking[0].behind_best, ranking[0].could_be_best) == (cb.Estimate(0, 0, 0), True)
    for item, at in zip(ranking[1:], order[1:], strict=True):
        test = stats.ttest_rel(losses[at], losses[order[0]], alternative="greater")
        assert item.could_be_best == (test.pvalue >= 0.05 / 5)
        for_all_pairs = stats.ttest_rel(losses[at], losses[order[0]]).confidence_interval(1 - 0.05 / 15)
        assert shorter_side(item.behind_best) == pytest.approx((for_all_pairs.high - for_all_pairs.low) / 2)
        assert item.perplexity_change.mean == pytest.approx(np.exp(losses[at].mean() - losses[order[0]].mean()) - 1)
    assert {item.could_be_best for item in ranking[1:]} == {True, False}


def test_two_models_are_ranked_as_their_verdict_has_it(rng):
    found = of_losses(*(5 + rng.normal(size=(2, 50)) + [[0.5], [0]]))
    assert vars(found.ranking[1].behind_best) == pytest.approx(vars(found.comparisons[0].difference))
    change, ratio = (
        found.comparisons[0].perplexity_change,
        np.divide(*(m.perplexity.mean for m in found.models.values())),
    )
    assert change.mean == pytest.approx(ratio - 1) and change.low == pytest.approx(
        np.expm1(found.comparisons[0].difference.low)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("models", "runs"), [(2, 1000), (3, 3000), (10, 500)])
def test_the_true_best_could_be_best(rng, models, runs):
    """The hardest case: the others are as good, to within a hair."""
    kept, documents = 0, np.repeat(np.arange(40), 3)
    for _ in range(runs):
        losses = 8 + rng.normal(size=40)[documents] + rng.normal(0, 0.2, (models, 40))[:, documents]
        losses[0] -= 1e-6
        kept += next(
            item.could_be_best for item in of_losses(*losses, documents=documents).ranking if item.name == "m0"
        )
    print(f"{models} models: the best could be best in {kept / runs:.1%} of {runs} runs")
    assert kept / runs >= 0.95


def test_an_improper_loss_ranks_only_after_recalibration(rng):
    logits, targets, documents = corpus(rng, length=200)
    models = {"sharp": 2 * logits + rng.normal(size=logits.shape), "true": logits}
    for spectrum, loss in ((True, "linear"), (False, "log")):
        scores = {
            name: cb.from_logits(x, targets, documents=documents, spectrum=spectrum) for name, x in models.items()
        }
        found = cb.evaluate(scores, losses="linear")
        assert found.models["sharp"].losses["linear"].raw.mean < found.models["true"].losses["linear"].raw.mean
        assert [(item.name, item.loss, item.could_be_best) for item in found.ranking] == [
            ("true", loss, True),
            ("sharp", loss, spectrum),
        ]


def test_a_reference_ranks_by_kl_and_other_tokens_by_the_byte(rng):
    logits, targets, documents = corpus(rng)
    copies = {f"step {step}": np.round(logits / step) * step for step in (1, 0.1, 0.5)}
    found = cb.evaluate(
        {name: cb.from_logits(x, targets, documents=documents, reference=logits) for name, x in copies.items()}
    )
    assert [(item.name, item.loss) for item in found.ranking] == [(f"step {step}", "kl") for step in (0.1, 0.5, 1)]
    assert found.ranking[1].value == found.models["step 0.5"].reference.kl

    def model(tokens, nats):
        losses = nats / tokens + 0.01 * rng.normal(size=30 * tokens)
        return cb.Scores(-losses, documents=np.repeat(np.arange(30), tokens), nbytes=np.full(30 * tokens, 12 // tokens))

    found = cb.evaluate({"fine": model(6, 9), "coarse": model(2, 8), "worse": model(2, 10)})
    assert [item.name for item in found.ranking] == ["coarse", "fine", "worse"]
    assert [item.behind_best.mean for item in found.ranking] == pytest.approx(
        np.array([0, 1, 2]) / 12 / np.log(2), abs=0.002
    )
    assert [item.perplexity_change is None for item in found.ranking] == [False, True, False]


def test_too_few_documents_rule_nobody_out():
    found = of_losses([1, 1, 1], [2, 2, 2.01], [3, 3, 3.01])
    assert all(item.could_be_best for item in found.ranking) and "at least 6" in found.ranking[1].reason
    assert repr(found).startswith("No model is shown to be the best") and "not known" in found.to_text(details=True)


def by_trying_all(gaps):
    sign = np.sign(sum(gaps))
    sizes = (
        len(gaps) - kept for kept in range(len(gaps), 0, -1) if any(sum(c) * sign < 0 for c in combinations(gaps, kept))
    )
    return next(sizes, None)


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 3)), min_size=1, max_size=5),
    st.sampled_from(["documents", "rows", "counts"]),
)
def test_the_documents_to_overturn_are_the_fewest_that_do(rows, kind):
    gaps, sizes = np.array(rows).T
    each, documents = np.repeat(gaps, sizes), np.repeat(np.arange(len(gaps)), sizes)
    own, options = {
        "documents": (each, {"documents": documents}),
        "rows": (each, {}),
        "counts": (gaps, {"counts": sizes}),
    }[kind]
    found = of_losses(10 + own / 10, np.full(len(own), 10), **options).comparisons[0].documents_to_overturn
    assert found == by_trying_all((gaps * sizes if kind == "documents" else each).tolist())


@pytest.mark.parametrize("documents", [None, np.arange(200) // 2])
@pytest.mark.parametrize("outlier", [60, np.inf])
def test_a_lead_that_rests_on_one_outlier_is_said_to(rng, documents, outlier, monkeypatch):
    monkeypatch.setattr("calibrant._core.scores.CHUNK_ROWS", 64)
    first = 3 + rng.random(200)
    second = np.where(np.arange(200) == 7, outlier, first - 0.1 - 0.01 * rng.random(200))
    found = cb.evaluate(
        {"steady": cb.Scores(-first, documents=documents), "spiky": cb.Scores(-second, documents=documents)}
    )
    assert found.comparisons[0].documents_to_overturn == 1
    text = " ".join(found.to_text(details=True).split())
    assert "Leaving out 1 of the" in text and "would put spiky ahead" in text
    assert "Note: spiky is ahead of steady in raw" in text


def test_a_tie_at_zero_is_no_reversal(cli):
    for name, penalties in (("a", 0), ("b", 4)):
        write_rows(f"{name}.jsonl", [{"logprob": -1.0, "reward": -float(row < penalties)} for row in range(49)])
    found = cb.run(["a.jsonl", "b.jsonl"], metrics="column:reward", losses="log").comparisons[1]
    assert found.difference.mean == pytest.approx(4 / 49) and found.documents_to_overturn is None


def test_past_the_limit_it_says_that_they_are_not_counted(monkeypatch):
    monkeypatch.setattr("calibrant._core.scores.CHUNK_ROWS", 10)
    monkeypatch.setattr(summary, "EXACT_DOCUMENTS", 25)
    found = of_losses([1] * 39 + [50], [2] * 40)
    assert found.comparisons[0].documents_to_overturn is None and "not counted past" in found.warnings[-1]


def test_the_loss_that_needs_least_data_is_named(rng):
    logits, targets, documents = corpus(rng, documents=200)
    near = logits + 0.03 * rng.normal(size=logits.shape)
    options = {"documents": documents, "reference": logits}
    found = cb.evaluate(
        {"near": cb.from_logits(near, targets, **options), "far": cb.from_logits(2 * near - logits, targets, **options)}
    )
    needs = {item.loss: item.documents_to_separate for item in found.comparisons}
    assert needs["kl"] < needs["log"] and "as measured, kl separates them with the least" in " ".join(
        found.to_text(details=True).split()
    )
