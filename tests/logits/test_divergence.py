"""KL from another model's logits."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import log_softmax, rel_entr, softmax
from worlds import assert_same, columns, corpus, only

import calibrant as cb
from calibrant._core.results import to_json_value
from calibrant._logits import divergence, numpy_twin
from calibrant._logits.cpu import host


def against(q, p, **options):
    targets = options.pop("targets", np.zeros(np.shape(q)[:-1], int))
    return cb.from_logits(q, targets, reference=p, **options)


def result(q, p, **options):
    return only(cb.evaluate(against(q, p, **options))).reference


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 7, 123, 2049, 5000]),
    scale=st.sampled_from([0.0, 1.0, 4.0, 40.0]),
    noise=st.sampled_from([1e-3, 0.3, 10.0]),
    shift=st.sampled_from([0.0, -90.0, 1e4]),
    masked=st.sampled_from([None, -np.inf, -1e9]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_the_kernel_and_its_twin_agree_with_scipy(seed, size, scale, noise, shift, masked, dtype):
    rng = np.random.default_rng(seed)
    p = (scale * rng.normal(size=(5, size))).astype(dtype)
    q, targets = (p + noise * rng.normal(size=p.shape) + shift).astype(dtype), rng.integers(size, size=5)
    if masked:
        p[:, 1::3] = q[:, 1::6] = masked
    lp, lq = (log_softmax(side.astype(float), axis=1) for side in (p, q))
    with np.errstate(invalid="ignore"):
        expected = np.where(np.exp(lp) > 0, np.exp(lp) * (lp - lq), 0).sum(axis=1)
    actual = [against(q, p, targets=targets)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(divergence, "choose_implementation", lambda *_: numpy_twin)
        actual.append(against(q, p, targets=targets))
    for gaps in (batch.columns.divergences for batch in actual):
        np.testing.assert_allclose(gaps.kl, expected, rtol=2e-5, atol=1e-9)
        np.testing.assert_allclose(gaps.total_variation, np.abs(np.exp(lp) - np.exp(lq)).sum(axis=1) / 2, atol=1e-5)
        assert gaps.agrees.tolist() == (p.argmax(axis=1) == q.argmax(axis=1)).tolist()
    np.testing.assert_allclose(*(batch.totals.reference.masses.values for batch in actual), rtol=1e-4, atol=1e-300)


@pytest.mark.parametrize("shape", [(20_000, 10), (40, 500, 70)])
def test_every_one_of_very_many_rows_is_right(rng, shape):
    p = 2 * rng.normal(size=shape)
    q, targets = p + 0.2 * rng.normal(size=shape), rng.integers(shape[-1], size=shape[:-1])
    expected = rel_entr(softmax(p, axis=-1), softmax(q, axis=-1)).sum(axis=-1).ravel()
    np.testing.assert_allclose(columns(against(q, p, targets=targets)).divergences.kl, expected, rtol=1e-4)


def test_tensors_of_any_type_and_layout(rng):
    torch = pytest.importorskip("torch")
    p = torch.tensor(rng.normal(size=(3, 9, 300)) * 3).bfloat16()
    q = (p + torch.tensor(rng.normal(size=p.shape))).half()
    targets = torch.tensor(rng.integers(300, size=(3, 8)))
    targets[1, 4:] = -100
    expected = rel_entr(*(side[:, :-1].double().softmax(-1).numpy() for side in (p, q))).sum(-1)[targets >= 0]
    turned = p.transpose(1, 2).contiguous().transpose(1, 2)
    for true in (p, turned, p.float().numpy()):
        assert columns(against(q[:, :-1], true[:, :-1], targets=targets)).divergences.kl == pytest.approx(
            expected, rel=1e-5
        )
    assert result(p, p.float()).kl == cb.Estimate(0, 0, 0)


def test_a_model_against_itself_is_exactly_zero(rng):
    logits, targets, documents = corpus(rng)
    actual = result(logits, logits.copy(), targets=targets, documents=documents)
    assert actual.kl == actual.total_variation == cb.Estimate(0, 0, 0) and set(actual.kl_quantiles.values()) == {0}
    assert actual.top1_agreement.low < actual.top1_agreement.mean == 1
    assert actual.calibration.verdict == "calibrated" and not actual.divergences


def test_a_leak_of_one_percent(rng):
    p = softmax(3 * rng.normal(size=(50, 5000)), axis=1)
    p[:, 7] = 1e-12
    q = 0.99 * p / p.sum(axis=1, keepdims=True)
    q[:, 7] += 0.01
    actual = result(*(np.log(side).astype(np.float32) for side in (q, p)))
    assert (actual.kl.mean, actual.total_variation.mean) == pytest.approx((0.0100503, 0.01), rel=1e-4)


def test_a_zero_in_the_model_alone_is_infinite_and_located(rng):
    p = rng.normal(size=(4, 10, 6))
    q = p.copy()
    q[2, 3, 5] = q[:, :, 4] = p[:, :, 4] = -np.inf
    actual = cb.evaluate({"q": against(q, p, documents=list("abcd")), "same": against(p, p, documents=list("abcd"))})
    own = actual.models["q"].reference
    assert own.kl.mean == own.kl_quantiles["1"] == np.inf and 0 < own.total_variation.mean < 0.1
    assert "at 1 position(s), such as row 23 of the scores, in document 'c'" in str(actual.warnings)
    assert own.divergences[0].ruled_out == "5" and own.calibration.verdict == "miscalibrated"
    assert actual.to_dict()["comparisons"][0]["difference"]["mean"] == "inf"
    assert np.isfinite(result(p, q).kl.mean)


@pytest.mark.parametrize("grouped", [False, True])
def test_batches_and_a_saved_file_change_nothing(rng, grouped, tmp_path):
    p, targets, documents = corpus(rng, documents=200, length=30, repeats=1)
    q = p + rng.normal(size=p.shape)

    def scores(rows):
        return against(q[rows], p[rows], targets=targets[rows], documents=documents[rows] if grouped else None)

    scores(slice(None)).save(tmp_path / "saved")
    whole = cb.evaluate(cb.load(tmp_path / "saved"))
    assert_same(whole.to_dict(), cb.evaluate(scores(slice(None))).to_dict(), 1e-12)
    batched = {"model": [scores(rows) for rows in np.array_split(np.arange(len(p)), 7)]}
    assert_same(cb.evaluate(batched).to_dict(), whole.to_dict())
    assert cb.evaluate(batched | {"whole": scores(slice(None))}).comparisons[0].difference.mean == pytest.approx(0)
    actual, each = only(whole).reference, rel_entr(softmax(p, axis=1), softmax(q, axis=1)).sum(axis=1)
    shares = list(map(float, actual.kl_quantiles))
    assert list(actual.kl_quantiles.values()) == pytest.approx(np.quantile(each, shares), rel=3e-3)
    assert [item.row for item in actual.divergences] == np.argsort(-each)[:5].tolist()
    first = actual.divergences[0]
    assert first.model_top[0] == (str(q[first.row].argmax()), pytest.approx(softmax(q[first.row]).max()))


def test_no_array_is_the_size_of_the_logits(rng):
    p, q = rng.standard_normal((2, 8, 65, 20_000), np.float32)
    against(q[:, :2], p[:, :2])
    tracemalloc.start()
    against(q[:, :-1], p[:, :-1], documents=range(8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < p.nbytes / 8


def test_a_models_padding_counts_and_a_references_is_left_out(rng, monkeypatch):
    p, q = rng.normal(size=(2, 30, 10))
    wide_p, wide_q = (np.pad(side, ((0, 0), (0, 6)), constant_values=-8) for side in (p, q))
    expected = result(wide_q, np.pad(p, ((0, 0), (0, 6)), constant_values=-np.inf))
    assert expected.kl.mean > result(q, p).kl.mean + 1e-4
    for path in (host, numpy_twin):
        monkeypatch.setattr(divergence, "choose_implementation", lambda *_, path=path: path)
        for sides, true in (((wide_q, p), expected), ((q, wide_p), result(q, p))):
            actual = cb.evaluate(against(*sides))
            # The reference's own loss is as it stands, with its padding.
            assert_same(*(to_json_value(each) | {"loss_change": None} for each in (only(actual).reference, true)))
            assert "padding" in actual.warnings[0]
    with pytest.raises(cb.CalibrantError, match="too likely to be padding"):
        against(q, p[:, :8])


def test_what_is_no_reference(rng):
    p, q = rng.normal(size=(2, 30, 10))
    for true, message in (
        (p[1:], "for the same positions"),
        (np.where(np.arange(30)[:, None] == 4, np.nan, p), r"reference\[4\] holds NaN"),
        (softmax(p, axis=1), "look like probabilities"),
        ("p.npz", "array of numbers"),
    ):
        with pytest.raises(cb.CalibrantError, match=message):
            against(q, true)
    with pytest.raises(cb.CalibrantError, match="different references"):
        cb.evaluate({"a": against(q, p), "b": against(q, 1.01 * p)})
    with pytest.raises(cb.CalibrantError, match="a reference; give it for all"):
        cb.evaluate([against(q, p), cb.from_logits(q, np.zeros(30, int))])
    assert len(cb.Scores.concat([against(q, p, targets=np.full(30, -100)), against(q, p)])) == 30


def test_files_of_logits(cli, rng):
    p, q, targets = *rng.normal(size=(2, 25, 12, 9)), rng.integers(9, size=(25, 12))
    np.savez("q.npz", logits=q, targets=targets), np.savez("near.npz", logits=(p + q) / 2, targets=targets)
    np.savez("p.npz", logits=p, targets=targets), np.savez_compressed("probs.npz", probs=softmax(p, axis=-1))
    np.savez("other.npz", logits=p, targets=8 - targets), Path("s.csv").write_text("logprob\n-1\n-2\n")
    expected = result(q, p, targets=targets, documents=range(25)).kl
    for name in ("p", "probs"):
        actual = cli("evaluate", "q.npz", "near.npz", "--reference", f"{name}.npz", "--json").json
        assert actual["models"]["q"]["reference"]["name"] == name
        assert actual["models"]["q"]["reference"]["kl"] == pytest.approx(vars(expected))
        assert (actual["comparisons"][0]["loss"], actual["comparisons"][0]["winner"]) == ("kl", "near")
    for name, step in (("up", 1), ("down", -1)):
        np.savez(f"{name}.npz", logits=p, targets=targets, documents=np.arange(25)[::step])
    for sources, message in {
        ("up.npz", "down.npz"): "its documents are not those",
        ("q.npz", "other.npz"): "other.npz: its targets are not those",
        ("q.npz", "s.csv"): "s.csv: it is no file of logits",
        ("s.csv", "p.npz"): "s.csv: it holds no logits",
        ("q.npz", "gone.npz"): "gone.npz",
        ("q.npz", "hf:gpt2"): "give the held-out text",
    }.items():
        assert message in cli("evaluate", sources[0], "--reference", sources[1], status=2).err


def test_the_gate_passes_only_on_evidence(cli, rng):
    p, q, targets = *rng.normal(size=(2, 20, 12, 9)), rng.integers(9, size=(20, 12))
    for count in (19, 20):
        np.savez(f"q{count}.npz", logits=q[:count], targets=targets[:count]), np.save(f"p{count}.npy", p[:count])
    kl = result(q, p, targets=targets, documents=range(20)).kl

    def said(count, limit, status):
        return cli("evaluate", f"q{count}.npz", "--reference", f"p{count}.npy", "--max-kl", limit, status=status).err

    assert "passed: the KL of q20 from p20" in said(20, kl.high * 1.3, 0)
    assert "allows for rarer and larger harms" in said(20, kl.high * 1.001, 1)
    assert "more would pass" in said(20, kl.high * 0.999, 1) and "not below" in said(20, kl.low * 0.999, 1)
    assert "takes at least 20" in said(19, 100, 1) and "--max-kl" in said(20, 0, 2)
    np.savez("flat.npz", logits=q[0].repeat(2, axis=0), targets=np.zeros(24, int))
    assert (
        "24 observations (taken as independent)"
        in cli("evaluate", "flat.npz", "--reference", "flat.npz", "--max-kl", 1).err
    )
    assert "not scored against a reference" in cli("evaluate", "q20.npz", "--max-kl", 1, status=2).err
    check = cb.run(["q20.npz", "again=q20.npz"], reference="p20.npy", max_kl=9, fail_if_worse=0).gate.checks
    assert [(item.name, item.model) for item in check] == [
        ("fail-if-worse", "again"),
        ("max-kl", "q20"),
        ("max-kl", "again"),
    ]


def test_the_metric_takes_a_reference(rng):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
    (p, q), targets = torch.tensor(rng.normal(size=(2, 12, 5, 9))), torch.tensor(rng.integers(9, size=(12, 5)))
    metric = cb.torch.AuditMetric()
    for part in (slice(5), slice(5, None)):
        metric(q[part], targets[part], reference=p[part])
    expected = result(q, p, targets=targets, documents=range(12))
    assert vars(only(metric.evaluation()).reference.kl) == pytest.approx(vars(expected.kl))
    assert metric.compute()["top1_agreement"] == pytest.approx(expected.top1_agreement.mean)
