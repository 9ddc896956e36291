"""Classifiers' predictions as tables give what `from_probabilities` gives for the same numbers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import log_softmax
from worlds import assert_same, draw_rows, only

import calibrant as cb

RNG = np.random.default_rng(0)
LOGS = log_softmax(RNG.normal(size=(900, 3)) * 1.5, axis=1)
ROWS, TRUTH, NAMES = np.exp(LOGS), draw_rows(LOGS, RNG), np.array(["elm", "red fir", "oak"])
GUESS = NAMES[ROWS.argmax(axis=1)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def csv(columns, name="model.csv"):
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    return name


def each(pattern, classes=NAMES, values=ROWS):
    return {pattern.format(name): column for name, column in zip(classes, values.T, strict=True)}


def assert_read_as(name, rows, truth, **options):
    right = cb.evaluate(cb.from_probabilities(rows, truth)).to_dict()
    assert_same(cb.run({"model": name}, **options).to_dict(), right)
    assert right["models"]["model"]["calibration"]["verdict"]


@pytest.mark.parametrize(
    "columns",
    [
        each("prediction_{}") | {"label": GUESS, "target": NAMES[TRUTH]},
        each("prediction_{}") | {"label": ROWS.argmax(axis=1), "target": TRUTH},
        {"y_true": NAMES[TRUTH], "y_pred": GUESS, "confidence": ROWS.max(axis=1)} | each("{}"),
        {"label": NAMES[TRUTH], "age": ROWS[:, 0] / 2} | each("{}"),
        {"truth": NAMES[TRUTH], ".pred_class": GUESS} | each(".pred_{}"),
        {"label": np.char.upper(NAMES[TRUTH])} | each("P({})"),
        {"label": NAMES[TRUTH]} | each("{}_prob"),
        {"": np.arange(900)} | each("{}", range(3)) | {"label": TRUTH},
        each("p{}", range(3)) | {"y": TRUTH * 1.0},
        each("prob_{}", (1, 2, 3)) | {"y": TRUTH + 1},
        each("prob_{}", (1, 2, 3)) | {"y": TRUTH},
        each("prob_{}", (2, 0, 1)) | {"y": np.array([2, 0, 1])[TRUTH]},
        each("prob_{}") | {"actual": TRUTH + 1},
        each("logit_{}", values=LOGS + 4) | {"label": TRUTH},
        each("logp_{}", values=LOGS) | {"label": TRUTH},
        each("y_{}", range(3), np.eye(3)[TRUTH]) | each("logit_{}", range(3), LOGS) | {"label": TRUTH},
        each("{}", ("gold", "article", "loss")) | {"label": np.array(["gold", "article", "loss"])[TRUTH]},
        {"y_true": TRUTH - 1} | each("{}", (-1, 0, 1)),
        {"y_true": TRUTH - 1} | each("prob_{}", (-1, 0, 1)),
        {"y_true": TRUTH * 1.0} | each("{}.0", range(3)),
    ],
    ids=lambda columns: ",".join(columns),
)
def test_a_column_for_each_class(columns):
    assert_read_as(csv(columns), ROWS, TRUTH)


@pytest.mark.parametrize(("key", "values"), [("probs", ROWS), ("logits", LOGS + 2), ("logprobs", LOGS)])
def test_a_list_in_each_row(key, values):
    rows = zip(TRUTH.tolist(), values.tolist(), strict=True)
    Path("model.jsonl").write_text("\n".join(json.dumps({"label": label, key: row}) for label, row in rows))
    assert_read_as("model.jsonl", ROWS, TRUTH)


@pytest.mark.parametrize(
    ("label", "values", "column", "options"),
    [
        ("y_true", (0, 1), "y_prob", {}),
        ("target", (False, True), "y_pred_proba", {}),
        ("label", ("no", "yes"), "prob_1", {}),
        ("label", (0, 1), "prob", {"values": "positive"}),
        ("y_true", (0, 1), "y_prob", {"column": "y_prob"}),
        ("is_spam", (0, 1), "prob", {"values": "positive"}),
        ("y", (-1, 1), "score", {"values": "positive"}),
        ("churned", (0.0, 1.0), "risk", {"values": "positive", "text_column": "churned", "column": "risk"}),
    ],
)
def test_a_binary_classifier(label, values, column, options):
    truth, positive = (TRUTH == 0).astype(int), ROWS[:, 0]
    name = csv({label: np.array(values)[truth], column: positive})
    assert_read_as(name, np.column_stack((1 - positive, positive)), truth, **options)


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"prob_1": [0.9, 0.2], "prob_0": [0.1, 0.8]}, {}),
        ({"yes": [0.9, 0.2], "no": [0.1, 0.8]}, {}),
        ({"sex_f": [0, 1], "sex_m": [1, 0], "y_prob": [0.9, 0.2]}, {}),
        ({"y_pred": [1, 0], "p_churn": [0.9, 0.2]}, {"values": "positive"}),
        ({"0": np.log([1, 8]), "1": np.log([9, 2]), "epoch": [3, 3]}, {"values": "logits"}),
    ],
)
@pytest.mark.parametrize("truth", [[1, 0], [True, False]])
def test_neither_order_nor_other_columns_mislead(truth, more, options):
    found = only(cb.run(csv({"y_true": truth} | more), **options))
    assert found.losses["log"].raw.mean == pytest.approx(-np.log([0.9, 0.8]).mean())


def test_a_dict_of_columns():
    Path("model.json").write_text(json.dumps({"label": TRUTH.tolist(), "probs": ROWS.tolist()}))
    assert_read_as("model.json", ROWS, TRUTH)


def test_models_pair_by_id_in_any_order():
    columns = {"id": np.arange(900), "label": NAMES[TRUTH]} | each("p_{}")
    shuffled = {key: column[::-1] for key, column in columns.items()}
    difference = cb.run([csv(columns, "a.csv"), csv(shuffled, "b.csv")], loss="log").comparisons[0].difference
    assert abs(difference.low) < 1e-12 and abs(difference.high) < 1e-12


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"y_true": [0, 1], "y_score": [0.2, 0.7]}, {}, "--values positive"),
        ({"y_true": [1, 2], "y_prob": [0.2, 0.7]}, {}, "row 2, column 'y_true': '2' is not 0 or 1"),
        ({"y_true": [0, 1], "y_prob": [0.2, 1.7]}, {}, "row 2, column 'y_prob'"),
        ({"label": ["a", "c"], "p_a": [0.2, 0.7], "p_b": [0.8, 0.3]}, {}, "'c' is none of the classes 'a', 'b'"),
        ({"label": ["a", "b"], "p_a": [0.9, 0.7], "p_b": [0.8, 0.6]}, {}, "adds up to 1.7"),
        ({"label": [0], "a_0": [0.2], "a_1": [0.8], "b_0": [0.4], "b_1": [0.6]}, {}, "start of their names"),
        ({"label": [0], "p0": [0.2], "p1": [0.8], "count": [5]}, {}, "--weight-column none"),
        ({"label": ["a", "b"], "a": [2, 0], "b": [0, 2], "age": [3, 3]}, {"values": "logits"}, "one prefix"),
        ({"label": list("aab"), "p_a": ["n/a", 0.7, 0.1], "p_b": [0.8, 0.3, 0.9]}, {}, "row 1, column 'p_a'"),
        ({"kind": [0], "prob": [0.2]}, {"values": "positive"}, "--text-column"),
    ],
)
def test_what_is_unclear_or_wrong_is_named(columns, options, cause):
    with pytest.raises(cb.CalibrantError, match=cause):
        cb.run(csv(columns), **options)


def test_a_prefix_chooses_between_two_models_columns():
    name = csv({"label": [0], "a_0": [0.2], "a_1": [0.8], "b_0": [0.4], "b_1": [0.6]})
    assert only(cb.run(name, column="b_")).losses["log"].raw.mean == pytest.approx(-math.log(0.4))


@given(st.integers(2, 40), st.integers(2, 5), st.sampled_from(["f4", "f8"]))
def test_rounded_rows_are_renormalised(classes, decimals, dtype):
    rows = np.random.default_rng(classes).dirichlet(np.ones(classes), 50).round(decimals).astype(dtype)
    scores = cb.from_probabilities(rows, rows.argmax(axis=1))
    assert scores.logprob == pytest.approx(np.log(rows.max(axis=1) / rows.sum(axis=1)), abs=1e-6)
    missed = np.abs(rows.astype(float).sum(axis=1) - 1).max() > 1e-5
    assert missed == any("renormalised" in warning for warning in cb.evaluate(scores).warnings)


def test_rows_in_bfloat16_are_renormalised():
    torch = pytest.importorskip("torch")
    scores = cb.from_probabilities(torch.tensor(ROWS).bfloat16(), TRUTH)
    assert scores.logprob == pytest.approx(LOGS[np.arange(900), TRUTH], abs=1e-2)
    assert any("renormalised" in warning for warning in cb.evaluate(scores).warnings)


@pytest.mark.parametrize("row", [[0.5, 0.48], [0.3, 0.3, 0.3], [0.5012345, 0.4951234], [0.6, 0.5] + [0] * 98])
def test_a_miss_that_rounding_cannot_explain_is_refused(row):
    with pytest.raises(cb.CalibrantError, match="adds up to"):
        cb.from_probabilities([row], [0])


def test_a_calibrated_loss_that_the_data_cannot_support_is_withheld(rng):
    def result(items, classes, **options):
        logits = rng.normal(size=(items, classes))
        logits[:, 0] += 9
        return cb.evaluate(cb.from_logits(logits, draw_rows(log_softmax(logits, axis=1), rng)), **options)

    few, enough = result(20, 1000), only(result(1000, 1000)).losses["log"]
    assert only(few).losses["log"].calibrated is None and any("too few buckets" in text for text in few.warnings)
    assert only(result(40, 1000, buckets=2)).losses["log"].calibrated is None
    assert enough.calibrated.mean == pytest.approx(enough.raw.mean, abs=0.1)
