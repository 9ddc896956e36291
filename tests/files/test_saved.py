"""What was saved opens whole. The files in fixtures/saved are never rewritten: each format version keeps its own."""

import errno
import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, strategies as st
from worlds import FIXTURES, assert_same, corpus, only, table, zipf

import calibrant as cb
from calibrant._base import storage

SAVED = FIXTURES / "saved"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    def round_trip(thing, **options):
        thing.save(path := tmp_path_factory.getbasetemp() / "saved")
        return cb.load(path, **options)

    return round_trip


@given(st.lists(st.tuples(st.floats(-5000, 0), st.text(max_size=3), st.integers(1, 9)), min_size=1, max_size=20))
def test_plain_scores(again, rows):
    logprob, labels, counts = zip(*rows, strict=True)
    scores = cb.Scores(logprob, documents=labels, text=labels, counts=counts, nbytes=counts, ids=counts)
    assert {name: column.tolist() for name, column in again(scores).columns.named().items()} == {
        name: column.tolist() for name, column in scores.columns.named().items()
    }


@pytest.mark.parametrize("grouped", [False, True])
def test_scores_with_a_spectrum(again, rng, grouped):
    logits, targets, documents = corpus(rng, documents=300, length=500, vocabulary=5)
    scores = cb.from_logits(logits, targets, documents=documents if grouped else None)
    assert cb.evaluate(again(scores)).to_dict() == cb.evaluate(scores).to_dict()


@given(st.lists(st.text(max_size=5), min_size=1, max_size=8), st.integers(1, 6), st.sampled_from(["char", "word"]))
def test_ngrams_and_tables(again, texts, order, unit):
    for model in (cb.NGram.fit(texts, order=order, unit=unit), cb.Table(texts, np.arange(len(texts)) + 1)):
        assert again(model).log_prob([*texts, "new 🦆"]).tolist() == model.log_prob([*texts, "new 🦆"]).tolist()
        assert again(model).sample(5, rng=0) == model.sample(5, rng=0)


@given(st.lists(st.floats(0.1, 9), min_size=1, max_size=5))
def test_maps(again, slopes):
    mapping = cb.LogitMap(tuple(map(float, range(len(slopes)))), tuple(slopes))
    assert again(mapping) == mapping


@given(st.integers(0, 1000), st.sampled_from(["listed", "counted", "sampled", "own"]))
def test_calibrated_models(again, seed, how):
    ngram = cb.NGram.fit(["a", "ab", "bab"], order=2)
    data = ngram.sample(400, rng=seed)
    own = type("Own", (), {"log_prob": ngram.log_prob, "sample": ngram.sample})()
    base = {"listed": cb.Table(data, np.ones(400)), "own": own}.get(how, ngram)
    model = cb.calibrate(base, data, max_length=60 if how == "counted" else None, samples=2000)
    loaded = again(model, model=own if how == "own" else None)
    assert (loaded.certificate, loaded.log_prob(data).tolist()) == (model.certificate, model.log_prob(data).tolist())
    assert loaded.sample(3, rng=0) == model.sample(3, rng=0)


@pytest.mark.parametrize("name", json.loads((SAVED / "expected.json").read_text()))
def test_every_released_format_opens(name):
    wanted, loaded = json.loads((SAVED / "expected.json").read_text())[name], cb.load(SAVED / name)
    if isinstance(loaded, cb.Scores):
        model = cb.evaluate(loaded).models["model"]
        found = [model.losses["log"].raw.mean, model.calibration.total_variation]
    else:
        found = loaded(np.arange(3.0)) if isinstance(loaded, cb.LogitMap) else loaded.log_prob(["a", "ab", "b a"])
    assert list(found) == pytest.approx(list(map(float, wanted)), rel=1e-9)


@pytest.mark.parametrize("thing", [table(zipf(500)), cb.NGram.fit(["abc", "abd"]), cb.Scores(-zipf(500))])
def test_a_damaged_file_is_refused_or_unharmed(thing, tmp_path):
    thing.save(path := tmp_path / "saved")
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), len(whole) // 60):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                loaded = cb.load(path)
            except cb.CalibrantError:
                refused += 1
                continue
            mine, theirs = (
                [item.logprob] if isinstance(item, cb.Scores) else list(item.state().arrays.values())
                for item in (loaded, thing)
            )
            assert all(map(np.array_equal, mine, theirs))
    assert refused > 60


def test_a_newer_format_says_so(tmp_path):
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("calibrant.json", '{"format": 2, "kind": "table"}')
    with pytest.raises(cb.CalibrantError, match="newer"):
        cb.load(tmp_path / "new")


@pytest.mark.parametrize("thing", [table([1, 2]), cb.Scores([-1])])
def test_a_full_disk_leaves_the_old_file(thing, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cb.CalibrantError, match="No space"):
        thing.save(tmp_path / "file", force=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_saved_slices_classes_and_biases_open():
    logits, targets = 3 * np.sin(np.arange(240.0) ** 2).reshape(60, 4), np.arange(60) % 4
    made = cb.from_logits(
        logits, targets, documents=np.arange(60) // 3, slices={"half": np.arange(60) // 30}, by_class=True
    )
    found, wanted = (
        cb.evaluate(own, by=["half", "class"]).to_dict() for own in (cb.load(SAVED / "1-sliced.parquet"), made)
    )
    assert_same(found, wanted, 1e-4)
    assert found["slices"][0]["models"]["model"]["calibration"] and found["models"]["model"]["classes"]["items"]
    mapping = cb.LogitMap((0.0, 2.0), (0.9, 1.1), 1.5, 1.25, (0.5, -0.5), 1e-6, 3, ("owl", "wren"))
    assert cb.load(SAVED / "1-class-map") == mapping


def write_tensor(path, dtype, data):
    """Write a safetensors file with one tensor of two surprisals."""
    header = json.dumps({"nll": {"dtype": dtype, "shape": [2], "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def test_bfloat16_is_read_exactly_even_outside_the_range_of_float16(tmp_path):
    surprisals = np.array([1.0078125, 2.0**20], "<f4")
    path = write_tensor(tmp_path / "s.safetensors", "BF16", surprisals.view("<u2")[1::2].tobytes())
    assert only(cb.run(path, losses="log")).losses["log"].raw.mean == (1.0078125 + 2.0**20) / 2


@pytest.mark.parametrize(("dtype", "size"), [("F8_E4M3", 2), ("C64", 16)])
def test_an_unsupported_tensor_type_is_named(tmp_path, dtype, size):
    with pytest.raises(cb.CalibrantError, match=f"'nll' has the type {dtype}; .*float32"):
        cb.run(write_tensor(tmp_path / "s.safetensors", dtype, bytes(size)))


def test_a_tensor_that_does_not_fit_its_shape_is_damage(tmp_path):
    with pytest.raises(cb.CalibrantError, match="damaged"):
        cb.run(write_tensor(tmp_path / "s.safetensors", "F32", bytes(4)))


def test_a_safetensors_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_ARCHIVE_BYTES", 16)
    with pytest.raises(cb.CalibrantError, match="past the limit"):
        cb.run(write_tensor(tmp_path / "s.safetensors", "F32", bytes(8)))
