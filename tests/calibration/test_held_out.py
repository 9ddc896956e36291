"""Every repair is judged on the same held-out rows, with a paired interval, whatever the data's order."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from worlds import corpus, covers, table, zipf

import calibrant as cb
from calibrant._calibration.fitting import sample, slope_fit

pytestmark = pytest.mark.filterwarnings("ignore:the map")
KINDS = ({}, {"temperature_only": True}, {"class_bias": True})


@pytest.mark.parametrize("with_documents", [False, True])
@pytest.mark.parametrize("vocabulary", [5, 200])
def test_each_kind_of_map_has_the_same_rows_in_any_order_and_any_batches(rng, monkeypatch, with_documents, vocabulary):
    for module in (sample, slope_fit):  # so that a map with biases has room for more positions than one without
        monkeypatch.setattr(module, "COMMON_POSITIONS", 1000)
    logits, targets, documents = corpus(rng, length=40, vocabulary=vocabulary)
    columns = [1.5 * logits, targets, documents][: 2 + with_documents]
    parts = np.array_split(np.argsort(targets), 7)
    before = set()
    for kind in KINDS:
        whole = cb.LogitMap.fit([columns], **kind)
        in_parts = cb.LogitMap.fit(([column[rows] for column in columns] for rows in parts), **kind)
        assert (whole.slopes, whole.biases, whole.gain) == (in_parts.slopes, in_parts.biases, in_parts.gain)
        assert whole.gain.mean == pytest.approx(whole.loss_before - whole.loss_after) and whole.gain.low > 0
        before.add(whole.loss_before)
    assert len(before) == 1


def test_identical_rows_are_split_like_any_others():
    mapping = cb.LogitMap.fit(np.zeros((3000, 2)), np.arange(3000) < 300, class_bias=True)
    assert covers(mapping.gain, np.log(2) + 0.1 * np.log(0.1) + 0.9 * np.log(0.9))


@pytest.mark.parametrize("count", [3, 17])
def test_too_few_documents_give_a_gain_with_no_interval(rng, count, tmp_path):
    logits, targets, documents = corpus(rng, documents=count)
    mapping = cb.LogitMap.fit(2 * logits, targets, documents=documents)
    mapping.save(tmp_path / "map")
    assert mapping.gain.mean > 0 and np.isnan(mapping.gain.low) and cb.load(tmp_path / "map") == mapping


def test_neither_padding_nor_the_order_of_the_classes_changes_the_held_out_rows(rng):
    logits = rng.normal(size=(900, 2, 5))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
    padded = np.pad(logits, ((0, 0), (0, 3), (0, 0))), np.pad(targets, ((0, 0), (0, 3)), constant_values=-100)
    layouts = ((logits, targets), padded, (logits[..., ::-1], 4 - targets))
    first, *others = (cb.LogitMap.fit(2 * x, y, class_bias=True).gain for x, y in layouts)
    assert first.low > 0 and all(vars(gain) == pytest.approx(vars(first), abs=1e-4) for gain in others)


def test_a_true_model_is_seldom_shown_to_gain(rng):
    gains = []
    for _ in range(60):
        logits, targets, documents = corpus(rng, documents=60, length=20, vocabulary=10, repeats=5)
        gains.append(cb.LogitMap.fit(logits, targets, documents=documents, temperature_only=True).gain)
    assert np.mean([gain.low > 0 for gain in gains]) <= 0.05 < np.mean([gain.high > 0 for gain in gains])


def test_a_certificate_does_not_depend_on_the_order_of_the_draws(cli, rng):
    draws = np.array(table(zipf(300)).sample(5000, rng=rng))
    outcomes, counts = np.unique(draws, return_counts=True)
    model = table(zipf(300, 1.5))
    listed, counted = cb.calibrate(model, draws), cb.calibrate(model, outcomes, counts=counts)
    assert (listed.repair, listed.certificate) == (counted.repair, counted.certificate)
    assert 0 < listed.repair.gain.low < listed.repair.loss_before - listed.repair.loss_after < listed.repair.gain.high
    listed.save("mended")
    assert cb.load("mended").repair == listed.repair
    with pytest.raises(cb.CalibrantError, match="independent draws"):
        cb.calibrate(model, draws, documents=np.arange(5000) // 50)


def test_the_command_gives_the_same_answer_for_a_table_in_any_order(cli, rng):
    logits, targets, _ = corpus(rng, vocabulary=4, repeats=1)
    frame = pd.DataFrame(softmax(2 * logits, axis=1)).add_prefix("p_").assign(label=targets)
    said = []
    for rows in (frame, frame.sort_values("label")):
        rows.to_csv("p.csv", index=False)
        said.append(cli("calibrate", "p.csv", "--class-bias", "-o", "map").out)
    gains, audits = zip(*(text.split("As it stands") for text in said), strict=True)
    verdicts = [re.findall(r"p is (\w+)", text) for text in audits]
    assert verdicts[0] == verdicts[1] and len(verdicts[0]) == 4
    assert gains[0] == gains[1] and "The repair helps: the gain is" in gains[0]
    assert f"{cb.load('map').gain.low:.4g} to" in said[0]
