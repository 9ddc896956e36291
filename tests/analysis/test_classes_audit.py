"""The audit by class."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from worlds import draw_rows, long_tail, only, table, zipf

import calibrant as cb


def classes_of(scores, **options):
    return only(cb.evaluate(scores, losses="log", by="class", **options)).classes


def outside(rows):
    return [row.name for row in rows if row.status == "outside"]


def test_even_predictions_against_labels_of_a_tenth_are_miscalibrated():
    scores = cb.from_probabilities(np.full((1000, 2), 0.5), ["no"] * 900 + ["yes"] * 100, classes=["no", "yes"])
    result = cb.evaluate(scores, by="class")
    found = only(result).classes
    assert (only(result).calibration.verdict, found.verdict) == ("calibrated", "miscalibrated")
    assert [(row.name, row.count, row.expected, row.ratio.mean) for row in found.items] == [
        ("no", 900, 0.5, 1.8),
        ("yes", 100, 0.5, 0.2),
    ]
    exact = stats.binomtest(100, 1000).proportion_ci(1 - 0.05 / 4)
    assert (found.items[1].ratio.low, found.items[1].ratio.high) == pytest.approx((2 * exact.low, 2 * exact.high))
    assert "is calibrated" not in repr(result) and "miscalibrated by class" in repr(result)
    assert repr(cb.evaluate(scores)).startswith("model is miscalibrated by class")


@pytest.mark.parametrize("width", [7, 5000, 20_000])
def test_the_sums_are_those_of_a_softmax_over_all_rows(rng, width):
    logits, targets = rng.standard_normal((300, width), np.float32) * 3, rng.integers(7, size=300)
    found = classes_of(cb.from_logits(logits, targets, documents=np.arange(300) // 2, spectrum=False, by_class=True))
    wanted = softmax(logits.astype(float), axis=1).mean(axis=0)
    assert [row.expected for row in found.items] == pytest.approx(wanted[: len(found.items)], rel=1e-5)
    assert [row.count for row in found.items[:7]] == np.bincount(targets).tolist()
    assert len(found.items) == (width if width <= 5000 else 7)
    assert sum(row.expected for row in found.groups) == pytest.approx(1)


def test_the_rarest_third_is_flagged_as_a_group(rng):
    logits, targets, truth = long_tail(rng, 10_000)
    scores = cb.from_logits(logits, targets, by_class=True)
    rarest = classes_of(scores).groups[-1]
    assert rarest.status == "outside" and 2.3 < rarest.ratio.mean < 3.5
    given = classes_of(scores, class_groups=dict.fromkeys(range(200, 300), "rare"))
    assert [row.name for row in given.groups] == ["(no group)", "rare"] and outside(given.groups) == ["rare"]
    assert classes_of(cb.from_logits(truth, targets, by_class=True)).verdict != "miscalibrated"


def test_a_class_in_few_documents_is_judged_only_through_its_group(rng):
    targets, owner = rng.integers(2, 6, size=(200, 50)), np.arange(200)
    targets[:9, :40], targets[20:60, :25] = 0, 1
    logits = np.broadcast_to(np.log([1e-4, 1e-4, 0.25, 0.25, 0.25, 0.25]), (200, 50, 6))
    found = classes_of(
        cb.from_logits(logits, targets, documents=owner, by_class=True), class_groups={0: "odd", 1: "odd"}
    )
    assert [row.status for row in found.items[:2]] == ["sparse", "outside"] and np.isnan(found.items[0].ratio.low)
    assert outside(found.groups) == ["odd"]


def test_a_class_of_probability_0_that_comes_is_flagged():
    found = classes_of(cb.from_probabilities([[0.5, 0.5, 0.0, 0.0]] * 9, [0, 1] * 4 + [2]))
    assert (found.items[2].ratio.low, found.items[2].status, found.items[3].status) == (np.inf, "outside", "sparse")


def unigram(counts, shares):
    """A table's audit on documents that are rows of counts."""
    owner, word = np.nonzero(counts)
    return classes_of(cb.score(table(shares), word, counts=counts[owner, word], documents=owner, by_class=True))


def topical(rng, documents=100, burstiness=30, words=1000):
    return np.array([rng.multinomial(300, own) for own in rng.dirichlet(burstiness * zipf(words), documents)])


def test_a_word_that_is_far_off_is_found_among_bursty_ones(rng):
    for factor in (1 / 5, 5):
        found = unigram(topical(rng, 300), zipf(1000) * np.where(np.arange(1000) == 3, factor, 1))
        assert "3" in outside(found.items)


@pytest.mark.slow
@pytest.mark.parametrize(("documents", "burstiness"), [(30, 30), (100, 30), (400, 5), (400, 300)])
def test_a_true_unigram_model_passes_on_bursty_words(rng, documents, burstiness):
    false = sum(unigram(topical(rng, documents, burstiness), zipf(1000)).verdict == "miscalibrated" for _ in range(100))
    print(f"{documents} documents at a concentration of {burstiness}: flagged in {false} of 100 runs")
    assert false <= 5


@pytest.mark.slow
@pytest.mark.parametrize("documents", [30, 62, 200])
def test_a_true_unigram_model_passes_on_real_articles(rng, data, documents):
    texts = [json.loads(line)["text"].split() for line in (data / "wikitext2-test.jsonl").read_text().splitlines()]
    number = {word: at for at, word in enumerate(Counter(word for text in texts for word in text))}
    counts = np.array([np.bincount([number[word] for word in text], minlength=len(number)) for text in texts])
    runs = (unigram(counts[rng.integers(len(texts), size=documents)], counts.sum(axis=0)) for _ in range(60))
    false = sum(found.verdict == "miscalibrated" for found in runs)
    print(f"{documents} articles: flagged in {false} of 60 runs")
    assert false <= 3


@pytest.mark.slow
def test_a_true_classifier_passes(rng):
    runs = (long_tail(rng, 3000, share=1)[:2] for _ in range(200))
    false = sum(
        classes_of(cb.from_logits(*run, by_class=True), tolerance=1e-6).verdict == "miscalibrated" for run in runs
    )
    print(f"with no tolerance, flagged in {false} of 200 runs")
    assert false <= 10


def test_a_true_model_that_expects_what_it_has_seen_passes(rng):
    """Grouped by all the data, the tokens that never came would be the rarest group, and far too rare."""
    seen, logs, targets = np.tile(20 * zipf(5000), (60, 1)), [], []
    for _ in range(60):
        logs.append(np.log(seen / seen.sum(axis=1, keepdims=True)).astype(np.float32))
        targets.append(draw_rows(logs[-1], rng))
        seen[np.arange(60), targets[-1]] += 1
    scores = cb.from_logits(np.stack(logs, 1), np.stack(targets, 1), documents=range(60), by_class=True)
    found = classes_of(scores)
    assert found.verdict != "miscalibrated" and 0.5 < found.groups[-1].ratio.mean < 2


def test_scores_with_and_without_classes_still_join(rng):
    rows = softmax(rng.normal(size=(40, 3)), axis=1)
    joined = cb.Scores.concat([cb.from_probabilities(rows, [0] * 40), cb.from_logits(np.log(rows), [1] * 40)])
    assert only(cb.evaluate(joined)).observations == 80
    with pytest.raises(cb.CalibrantError, match="by_class=True"):
        classes_of(joined)


def test_groups_that_do_not_fit_are_told():
    scores = cb.from_probabilities([[0.5, 0.5]], ["a"], classes=["a", "b"])
    assert "such as 'z', name no class" in " ".join(
        cb.evaluate(scores, by="class", class_groups={"a": 1, "z": 2}).warnings
    )
    for groups, message in (
        ({"z": 1}, "name none of the classes"),
        (["a"], "must map"),
        ({"g": ["a"]}, "a collection"),
    ):
        with pytest.raises(cb.CalibrantError, match=message):
            classes_of(scores, class_groups=groups)
    with pytest.raises(cb.CalibrantError, match="give --by class too"):
        cb.evaluate(scores, class_groups={"a": 1})


def test_a_class_that_is_often_expected_and_never_comes_is_named():
    even = cb.from_probabilities(
        np.full((30_000, 100), 0.01), np.arange(30_000) % 99, documents=np.arange(30_000) // 99
    )
    found = cb.evaluate(even, by="class", class_groups={k: k % 2 for k in range(100)})
    assert found.models["model"].classes.verdict == "inconclusive"
    assert any("'99' came 0 time(s), of 300 expected" in warning for warning in found.warnings)


@pytest.mark.parametrize(("counts", "verdict"), [([16] * 50 + [4] * 50, "inconclusive"), ([3000] * 4, "calibrated")])
def test_one_group_of_all_the_classes_clears_none_of_them(counts, verdict):
    even = np.full((sum(counts), len(counts)), 1 / len(counts))
    found = cb.evaluate(cb.from_probabilities(even, np.repeat(range(len(counts)), counts)), by="class")
    assert found.models["model"].classes.verdict == verdict
