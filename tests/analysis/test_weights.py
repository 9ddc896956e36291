"""Sample weights and soft labels, through evaluation, the audit and the repairs."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import calibrant as cb


@pytest.fixture
def world(rng):
    logits = 1.5 * rng.normal(size=(1200, 7))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), rng.lognormal(size=1200)


def numbers(value):
    """Every number in a result's JSON, in order."""
    if isinstance(value, dict | list):
        return [number for each in (value.values() if isinstance(value, dict) else value) for number in numbers(each)]
    return [value] if isinstance(value, int | float) else []


def evaluate(logits, targets, weights, parts=1):
    groups = np.arange(len(targets)) % 3

    def score(factor):
        for rows in np.array_split(np.arange(len(targets)), parts):
            q = softmax(factor * logits[rows], axis=1)
            yield cb.from_probabilities(q, targets[rows], sample_weight=weights[rows], slices={"group": groups[rows]})

    return cb.evaluate({"true": score(1), "sharp": score(2)}, by=["group", "class"])


@pytest.mark.parametrize(("factor", "parts"), [(1e-9, 1), (1e7, 1), (1, 23)])
def test_neither_the_scale_of_the_weights_nor_the_batches_change_anything(world, factor, parts):
    logits, targets, weights = world
    expected = evaluate(logits, targets, weights)
    found = evaluate(logits, targets, weights * factor, parts)
    assert numbers(found.to_dict()) == pytest.approx(numbers(expected.to_dict()), rel=1e-6, abs=1e-12)
    assert [model.calibration.direction for model in found.models.values()] == [None, "overconfident"]
    assert found.models["true"].observations == found.models["true"].documents == 1200


def test_whole_weights_give_the_means_of_repeated_rows_and_wider_intervals(world, rng):
    logits, targets, _ = world
    weights = rng.integers(6, size=1200)
    weighted = evaluate(logits, targets, weights).models["sharp"]
    repeated = cb.from_probabilities(
        np.repeat(softmax(2 * logits, axis=1), weights, axis=0), np.repeat(targets, weights)
    )
    repeated = cb.evaluate(repeated, by="class").models["model"]
    for rows in (lambda model: model.calibration.buckets, lambda model: model.classes.items):
        masses = [[(row.observed, row.expected) for row in rows(model)] for model in (weighted, repeated)]
        assert np.array(masses[0]) == pytest.approx(np.array(masses[1]), rel=1e-6)
    ours, theirs = (model.losses["log"].raw for model in (weighted, repeated))
    assert ours.mean == pytest.approx(theirs.mean) and ours.high - ours.low > 1.5 * (theirs.high - theirs.low)
    assert weighted.observations == np.count_nonzero(weights)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_bad_weight_is_refused_with_its_row(world, bad):
    logits, targets, weights = world
    weights[17] = bad
    for call in (cb.from_logits, cb.LogitMap.fit):
        with pytest.raises(cb.CalibrantError, match=r"sample_weight\[17\]"):
            call(logits, targets, sample_weight=weights)


def test_weighted_scores_are_saved_whole(world, tmp_path):
    logits, targets, weights = world
    scores = cb.from_logits(logits, targets, sample_weight=weights)
    scores.save(tmp_path / "s")
    assert cb.evaluate([cb.load(tmp_path / "s")] * 2) == cb.evaluate([scores] * 2)
    assert cb.evaluate([scores] * 2).models["model"].documents == 2400


def test_soft_labels_give_expected_values_and_count_as_one_row_each(world):
    logits, _, weights = world
    truth, logprob = softmax(logits, axis=1), log_softmax(1.5 * logits, axis=1)
    scores = cb.from_probabilities(np.exp(logprob), truth, sample_weight=weights)
    model = cb.evaluate(scores, by="class").models["model"]
    assert model.losses["log"].raw.mean == pytest.approx(np.average(-(truth * logprob).sum(axis=1), weights=weights))
    assert model.metrics["accuracy"].mean == pytest.approx(np.average(truth.max(axis=1), weights=weights))
    assert (model.observations, model.documents, model.calibration.direction) == (1200, 1200, "overconfident")
    perfect = cb.evaluate(cb.from_logits(logits, truth, metrics="ece")).models["model"]
    assert [bucket.ratio.mean for bucket in perfect.calibration.buckets] == pytest.approx(
        [1] * len(perfect.calibration.buckets)
    )
    assert perfect.metrics["ece"].mean < 1e-9 and perfect.ece_if_calibrated < 1e-3
    with pytest.raises(cb.CalibrantError, match=r"targets\[0\] adds up to 3"):
        cb.from_logits(logits, 3 * truth)


@pytest.mark.parametrize("class_bias", [False, True])
def test_a_map_follows_the_weights_and_soft_labels(world, rng, class_bias):
    logits, targets, weights = world
    options = {"temperature_only": True, "class_bias": class_bias}
    mixed = np.vstack((2 * logits, logits / 2)), np.tile(targets, 2)
    fits = [cb.LogitMap.fit(*mixed, sample_weight=np.append(weights, 1e-6 * weights) * k, **options) for k in (1, 1e5)]
    assert fits[0].slopes[0] == pytest.approx(0.5, abs=0.05) and fits[0].slopes == pytest.approx(fits[1].slopes)
    wide = 2 * rng.normal(size=(300, 40))
    assert cb.LogitMap.fit(2 * wide, softmax(wide, axis=1), **options).slopes[0] == pytest.approx(0.5, abs=0.01)


def test_the_estimator_takes_weights_and_soft_labels(world):
    from sklearn.neighbors import KNeighborsClassifier

    from calibrant.sklearn import CalibratedClassifier

    logits, targets, _ = world
    model = CalibratedClassifier(cv=2).fit(logits, targets, sample_weight=np.where(targets == 0, 5.0, 1.0))
    shifted = softmax(logits + np.log(5) * (np.arange(7) == 0), axis=1)
    assert model.predict_proba(logits)[:, 0].mean() == pytest.approx(shifted[:, 0].mean(), abs=0.03)
    soft = CalibratedClassifier(cv=2).fit(logits[:300], softmax(logits[:300], axis=1))
    assert np.abs(soft.predict_proba(logits) - softmax(logits, axis=1)).mean() < 0.01
    with pytest.raises(cb.CalibrantError, match="takes no sample_weight"):
        CalibratedClassifier(KNeighborsClassifier()).fit(logits, targets, sample_weight=np.ones(1200))
