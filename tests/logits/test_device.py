"""The path for tensors on a device against its NumPy twin: on a CUDA GPU if there is one, and else on CPU tensors."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from worlds import assert_same, corpus

torch = pytest.importorskip("torch")

import calibrant as cb
from calibrant._core.lattice import CELLS, FAR, cell_of
from calibrant._logits import divergence, numpy_twin, rows as rows_module, scoring
from calibrant._logits.device import chunks as device_chunks, operations as device, sums as device_sums
from calibrant._logits.records import GroupIndex, MapParameters, RowGroups

ROWS = 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@st.composite
def chunks(draw):
    rng, size = (
        np.random.default_rng(draw(st.integers(0, 1000))),
        draw(st.sampled_from([2, 3, 10, 11, 97, 1000, 4099, 50_257, 256_000])),
    )
    logits = rng.normal(size=(ROWS, size)) * draw(st.sampled_from([0, 0.01, 1, 5, 40, 3000]))
    logits = (logits.round() if draw(st.booleans()) else logits) + draw(st.sampled_from([0, -100]))
    logits[::2, -1] += draw(st.sampled_from([0, 20, 60]))
    if masked := draw(st.sampled_from([None, -np.inf, -1e4, -1e9])):
        logits[:, : size // 2] = masked
    dtype = getattr(torch, draw(st.sampled_from(["float32", "bfloat16", "float64"])))
    return torch.tensor(logits).to(dtype), np.where(np.arange(ROWS) % 3, rng.integers(size, size=ROWS), size - 1)


def sorting_of(rows):
    return RowGroups(GroupIndex(rows % 3, 3), GroupIndex(rows % 3 * 2 + rows % 2, 6), GroupIndex(rows % 3 // 2, 2))


@settings(max_examples=150)
@given(chunks())
def test_it_counts_as_the_twin_does(chunk):
    (logits, targets), rows = chunk, np.arange(ROWS)
    found = device.scan(logits.to(DEVICE), rows, targets, sorting_of(rows))
    wanted = numpy_twin.scan(logits, rows, targets, sorting_of(rows))
    np.testing.assert_allclose(found.logprob, wanted.logprob, rtol=2e-5, atol=1e-37)
    np.testing.assert_allclose(found.classes, wanted.classes, rtol=1e-4, atol=1e-37)
    np.testing.assert_allclose(found.coarse.sum(axis=2), wanted.coarse.sum(axis=2), rtol=2e-4, atol=2e-4)
    (count, mass), (wanted_count, wanted_mass) = (own.spectra.transpose(2, 0, 1) for own in (found, wanted))
    assert (count[rows % 3, cell_of(found.logprob)] >= 1).all() and (count[:, -1] == wanted_count[:, -1]).all()
    # Rounding may move an outcome into the next cell, and no further.
    running, wanted_running = count.cumsum(axis=1), wanted_count.cumsum(axis=1)
    assert (running[:, :-1] <= wanted_running[:, 1:]).all() and (wanted_running[:, :-1] <= running[:, 1:]).all()
    assert (running[:, -1] == wanted_running[:, -1]).all()
    settled = (count == wanted_count) & (running == wanted_running)
    settled &= np.arange(CELLS) < FAR
    assert np.mean((np.abs(mass - wanted_mass) > 2e-4 * count)[settled]) < 1e-3


@settings(max_examples=100)
@given(chunks(), st.sampled_from([0, 1e-2, 3]), st.sampled_from([0, 1]))
def test_its_kl_is_the_twins(chunk, noise, padding):
    (true, targets), rows = chunk, np.arange(ROWS)
    logits = true + noise * torch.randn(true.shape, generator=torch.Generator().manual_seed(0)).to(true.dtype)
    logits = torch.cat([logits, logits[:, -1:] - 9], 1) if padding else logits
    found, masses = device.diverge(true.to(DEVICE), logits.to(DEVICE), rows, targets, None, rows % 2, 2)
    wanted, wanted_masses = numpy_twin.diverge(true, logits, rows, targets, None, rows % 2, 2)
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-6 * bool(noise or padding))
    np.testing.assert_allclose(masses.sum(axis=1), 3, rtol=1e-5)
    assert np.abs(masses - wanted_masses).sum() < 1e-3 or not noise


def test_kl_reaches_where_float32_underflows_and_is_infinite_at_a_mask():
    true, rows = torch.tensor([[0.0, -1.0, -300.0]] * 2), np.arange(2)
    logits = true + torch.tensor([[0.0, 0.0, 0.5], [0.0, 0.0, -np.inf]])
    found, masses = device.diverge(true.to(DEVICE), logits.to(DEVICE), rows, rows, None, rows, 2)
    wanted, wanted_masses = numpy_twin.diverge(true, logits, rows, rows, None, rows, 2)
    assert found[0].tolist() == [pytest.approx(0, abs=1e-30), np.inf] and wanted[0, 1] == np.inf
    np.testing.assert_allclose(masses, wanted_masses, rtol=1e-4)


@pytest.fixture
def on_the_device_path(monkeypatch):
    """With chunks, rounds and carries so small that each comes several times."""

    def switch():
        for module in (rows_module, divergence, scoring):
            monkeypatch.setattr(module, "path_for", lambda *_: device)
        monkeypatch.setitem(device_chunks.CHUNK_LOGITS, "cpu", 5000)
        monkeypatch.setattr(device, "_LINES_IN_A_ROUND", 25)
        monkeypatch.setattr(device_sums, "_MOST_ADDS", 2000)

    return switch


def test_a_whole_evaluation_is_that_of_the_kernel(rng, on_the_device_path):
    logits, targets, owner = (torch.tensor(own[:2000]).unflatten(0, (40, 50)) for own in corpus(rng))
    targets[::3, :20] = -100

    def result():
        shared = {
            "documents": owner[:, 1:],
            "slices": {"half": owner[:, 1:] % 2},
            "by_class": True,
            "losses": "quadratic",
        }
        scores = cb.from_logits(logits.float()[:, 1:] * 1.1, targets[:, 1:], reference=logits.numpy()[:, 1:], **shared)
        return cb.evaluate(scores, losses=["log", "linear", "quadratic"], by=["half", "class"]).to_dict()

    wanted = result()
    on_the_device_path()
    assert_same(result(), wanted, rel=2e-3)


@pytest.mark.parametrize("classes", [2, 4, 10, 100, 1000, 10_000, 100_000])
def test_round_probabilities_are_observed_where_they_are_expected(on_the_device_path, classes):
    on_the_device_path()
    audit = (
        cb.evaluate(cb.from_logits(torch.full((20, classes), 3.7, device=DEVICE), [0] * 20)).models["model"].calibration
    )
    assert len(audit.buckets) == 1 and audit.buckets[0].expected == pytest.approx(1, abs=2e-4)


def test_a_model_with_a_very_long_tail_passes_against_itself(rng, on_the_device_path):
    on_the_device_path()
    logits = torch.tensor(rng.normal(size=(400, 300)) * 100, dtype=torch.float32, device=DEVICE)
    found = cb.evaluate(cb.from_logits(logits, logits.argmax(1), reference=logits)).models["model"].reference
    assert found.kl.high == 0 and found.calibration.buckets[-1].log10_high < -200
    assert [bucket.ratio.mean for bucket in found.calibration.buckets] == pytest.approx(
        [1] * len(found.calibration.buckets), abs=3e-3
    )


@pytest.mark.parametrize("bad", [[np.nan, 0, 1], [np.inf, 0, 1], [-np.inf] * 3])
def test_bad_rows_are_refused(on_the_device_path, bad):
    on_the_device_path()
    good, spoilt = torch.zeros(2, 3, device=DEVICE), torch.tensor([[0.0, 0, 0], bad], device=DEVICE)
    for name, logits, true in (("logits", spoilt, None), ("reference", good, spoilt)):
        with pytest.raises(cb.CalibrantError, match=rf"{name}\[1\] holds NaN"):
            cb.from_logits(logits, [1, 1], reference=true)


@pytest.mark.parametrize("width", [2, 1000, 256_000])
def test_it_never_reads_a_value_back_and_needs_no_float64(width):
    """A tensor on `meta` has no values to read."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            found = function(*args, **(kwargs or {}))
            seen.add(found.dtype if getattr(found, "is_meta", False) else None)
            return found

    logits, rows, seen = torch.empty((4, 60, width), dtype=torch.bfloat16, device="meta"), np.arange(3, 230), set()
    sorting, shape = sorting_of(rows), MapParameters(np.array([0.0, 2]), np.ones(2), np.zeros(2), np.zeros(width), 1e-9)
    with Types(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_sums, "WITHOUT_FLOAT64", ("meta",))
        assert device.queue_scan(logits, rows, rows % 2, sorting).classes.shape == (2, width)
        assert device.queue_divergence(logits, logits, rows, sorting.blocks)[0].shape == (3, len(rows))
        assert device.mapped(logits, shape).is_meta
    assert torch.float32 in seen and torch.float64 not in seen
    with pytest.raises(NotImplementedError):
        device.scan(logits, rows, rows % 2, sorting)


def test_ordinary_logits_are_not_probed_for_being_probabilities(rng, monkeypatch):
    with pytest.warns(UserWarning, match="look like probabilities"):
        cb.from_logits(torch.rand(20, 9).softmax(1), [0] * 20)
    monkeypatch.setattr(scoring, "row_at", None)
    assert len(cb.from_logits(rng.normal(size=(20, 9)) * 3, [0] * 20)) == 20
