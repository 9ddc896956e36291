"""Metrics beside the losses, and the one that leads the ranking."""

import numpy as np
import pytest
from worlds import corpus, table, zipf

import calibrant as cb


@pytest.fixture
def copies(rng):
    """Two copies of a model. The sharp one keeps every top outcome, and the noisy one has the lower KL."""
    logits, targets, documents = corpus(rng)
    models = {"sharp": 1.6 * logits, "noisy": logits + 0.3 * rng.normal(size=logits.shape)}
    scores = {name: cb.from_logits(x, targets, documents=documents, reference=logits) for name, x in models.items()}
    return scores, np.mean(models["noisy"].argmax(axis=1) == logits.argmax(axis=1))


def test_a_metric_is_the_figure_that_the_reference_result_has(copies):
    scores, agreement = copies
    result = cb.evaluate(scores, metrics=["top1-agreement", "total-variation", "kl"])
    model = result.models["noisy"]
    assert model.metrics["top1-agreement"].mean == pytest.approx(agreement)
    figures = model.reference.top1_agreement, model.reference.total_variation, model.reference.kl
    assert tuple(model.metrics.values()) == figures
    names = ["kl", "log", "shifted-loglog", "linear", "top1-agreement", "total-variation"]
    assert [pair.loss for pair in result.comparisons] == names


def test_rank_by_leads_the_ranking_in_the_metrics_own_direction(copies):
    scores, agreement = copies
    assert [rank.name for rank in cb.evaluate(scores).ranking] == ["noisy", "sharp"]
    best, other = cb.evaluate(scores, rank_by="top1-agreement").ranking
    assert (best.name, best.value.mean, other.could_be_best) == ("sharp", 1, False)
    assert other.behind_best.mean == pytest.approx(1 - agreement)


def test_gates_judge_what_leads_the_ranking(copies, tmp_path):
    files = [tmp_path / f"{name}.parquet" for name in copies[0]]
    for scores, file in zip(copies[0].values(), files, strict=True):
        scores.save(file)
    assert cb.run(files, require_no_worse=0.01).gate.passed
    assert not cb.run(files, require_no_worse=0.01, rank_by="top1-agreement").gate.passed


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"require_no_worse": "1%"}, "by a percentage.*0.01"),
        ({"require_no_worse": 1}, "could never fail"),
        ({"fail_if_worse": 2}, "could never fail"),
    ],
)
def test_a_margin_in_the_wrong_units_is_refused_before_anything_is_read(gate, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.run(["missing-a.npz", "missing-b.npz"], rank_by="top1-agreement", **gate)


def test_a_loss_for_each_token_does_not_rank_models_whose_tokens_differ(rng):
    """The model that halves each word has the lower loss for each token, and the higher for each byte."""
    losses, documents = rng.exponential(4, 400), np.arange(400) // 10
    scores = {
        "words": cb.Scores(-losses, documents=documents, nbytes=np.full(400, 4)),
        "halves": cb.Scores(-0.7 * losses.repeat(2), documents=documents.repeat(2), nbytes=np.full(800, 2)),
    }
    assert cb.evaluate(scores, rank_by="bits-per-byte").ranking[0].name == "words"
    with pytest.raises(cb.CalibrantError, match="--rank-by bits-per-byte"):
        cb.evaluate(scores, rank_by="log")


def test_a_tie_is_not_called_a_lead(rng):
    logits, targets, documents = corpus(rng)
    scores = {str(k): cb.from_logits(k * logits, targets, documents=documents, reference=logits) for k in (2, 1.1)}
    text = " ".join(cb.evaluate(scores, losses="log", rank_by="top1-agreement").to_text().split())
    assert "cannot tell which of 2 and 1.1 is closest" in text and "ahead" not in text


def test_a_metric_that_was_asked_for_is_shown_among_many_models_and_in_slices(rng):
    logits, targets, documents = corpus(rng)
    options = {"documents": documents, "reference": logits, "slices": {"half": documents % 2}}
    scores = {f"x{k}": cb.from_logits(k * logits, targets, **options) for k in (2, 1.1, 1.5)}
    result = cb.evaluate(scores, losses="log", metrics="total-variation", by="half")
    assert f"{result.models['x1.1'].metrics['total-variation'].mean:.1%}" in repr(result)
    text = " ".join(result.to_text(details=True).split())
    assert f"x1.1 {result.models['x1.1'].metrics['total-variation'].mean:.2%}" in text
    assert "x1.1 minus x2 in total-variation" in text


def test_a_loss_that_can_be_cheated_does_not_lead_without_recalibration():
    scores = {"a": cb.Scores([-1, -2] * 9), "b": cb.Scores([-0.1, -9] * 9)}
    with pytest.raises(cb.CalibrantError, match="cannot be ranked by linear"):
        cb.evaluate(scores, rank_by="linear")


def test_a_metric_from_a_table_is_exact_and_is_in_no_slice():
    truth, draws = table(zipf(30)), np.arange(600) % 30
    options = {"reference": truth, "slices": {"half": np.arange(600) // 300}}
    scores = {str(power): cb.score(table(zipf(30, power)), draws, **options) for power in (1.2, 2)}
    result = cb.evaluate(scores, rank_by="total-variation", by="half")
    distance = np.abs(zipf(30) - zipf(30, 2)).sum() / 2
    assert result.ranking[1].value == cb.Estimate(*[pytest.approx(distance)] * 3)
    assert result.slices[0].models["2"].metrics == {} and "total variation" in result.to_text(details=True)


@pytest.mark.parametrize("name", ["kl", "bits-per-byte"])
def test_a_users_loss_is_not_taken_for_the_metric_of_its_name(rng, name):
    logits, targets, documents = corpus(rng)
    options = {"documents": documents, "slices": {"half": documents % 2}}
    scores = {str(scale): cb.from_logits(scale * logits, targets, **options) for scale in (1, 0.5)}

    def views(loss_name):
        result = cb.evaluate(scores, losses=cb.Loss(loss_name, lambda logprob: np.log1p(-logprob)), by="half")
        return result.to_csv(), " ".join(result.to_text(details=True).split())

    other_name = "Z" * len(name)
    assert views(name) == tuple(view.replace(other_name, name) for view in views(other_name))


def test_a_loss_may_not_share_its_name_with_a_metric_in_the_result(copies):
    with pytest.raises(cb.CalibrantError, match="rename the loss"):
        cb.evaluate(copies[0], losses=cb.Loss("kl", np.negative))
