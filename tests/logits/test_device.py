"""The path for tensors on a device against its NumPy twin: on a CUDA GPU if there is one, and else on CPU tensors."""

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from worlds import assert_same, corpus

torch = pytest.importorskip("torch")

import calibrant as cb
from calibrant._core.lattice import AUDIT_EDGES, CELLS, FIRST_FAR_CELL, logprob_to_cell
from calibrant._logits import divergence, numpy_twin, rows as rows_module, scoring
from calibrant._logits.cpu import host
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


def make_groups(rows):
    return RowGroups(GroupIndex(rows % 3, 3), GroupIndex(rows % 3 * 2 + rows % 2, 6), GroupIndex(rows % 3 // 2, 2))


@settings(max_examples=150)
@given(chunks())
def test_it_counts_as_the_twin_does(chunk):
    (logits, targets), rows = chunk, np.arange(ROWS)
    actual = device.scan(logits.to(DEVICE), rows, targets, make_groups(rows))
    expected = numpy_twin.scan(logits, rows, targets, make_groups(rows))
    np.testing.assert_allclose(actual.logprob, expected.logprob, rtol=2e-5, atol=1e-37)
    np.testing.assert_allclose(actual.class_sums, expected.class_sums, rtol=1e-4, atol=1e-37)
    np.testing.assert_allclose(actual.bucket_sums.sum(axis=2), expected.bucket_sums.sum(axis=2), rtol=2e-4, atol=2e-4)
    (count, mass), (expected_count, expected_mass) = (own.spectra.transpose(2, 0, 1) for own in (actual, expected))
    assert (count[rows % 3, logprob_to_cell(actual.logprob)] >= 1).all() and (
        count[:, -1] == expected_count[:, -1]
    ).all()
    # Rounding may move an outcome into the next cell, and no further.
    cumulative, expected_cumulative = count.cumsum(axis=1), expected_count.cumsum(axis=1)
    assert (cumulative[:, :-1] <= expected_cumulative[:, 1:]).all() and (
        expected_cumulative[:, :-1] <= cumulative[:, 1:]
    ).all()
    assert (cumulative[:, -1] == expected_cumulative[:, -1]).all()
    settled = (count == expected_count) & (cumulative == expected_cumulative)
    settled &= np.arange(CELLS) < FIRST_FAR_CELL
    assert np.mean((np.abs(mass - expected_mass) > 2e-4 * count)[settled]) < 1e-3


@settings(max_examples=100)
@example((torch.zeros(ROWS, 1000), np.zeros(ROWS, int)), 1e-2, 0)  # Every probability is close to the edge at 0.001.
@given(chunks(), st.sampled_from([0, 1e-2, 3]), st.sampled_from([0, 1]))
def test_its_kl_is_the_twins(chunk, noise, padding):
    (true, _), rows = chunk, np.arange(ROWS)
    logits = true + noise * torch.randn(true.shape, generator=torch.Generator().manual_seed(0)).to(true.dtype)
    logits = torch.cat([logits, logits[:, -1:] - 9], 1) if padding else logits
    actual, masses = device.measure_divergence(true.to(DEVICE), logits.to(DEVICE), rows, blocks=GroupIndex(rows % 2, 2))
    expected, expected_masses = numpy_twin.measure_divergence(true, logits, rows, blocks=GroupIndex(rows % 2, 2))
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-6 * bool(noise or padding))
    np.testing.assert_allclose(masses.sum(axis=1), 3, rtol=1e-5)
    # The device finds buckets in float32, so an outcome very near an edge may land in the next one. Its mass is then
    # missing from one bucket and extra in another.
    surprisal = -logits.double().log_softmax(1)[:, : true.shape[1]].numpy()
    near_edge = np.searchsorted(AUDIT_EDGES[1:], surprisal - 5e-5) != np.searchsorted(AUDIT_EDGES[1:], surprisal + 5e-5)
    movable_mass = true.double().softmax(1).numpy()[near_edge].sum()
    assert np.abs(masses - expected_masses).sum() <= 2 * movable_mass + 2e-5


def test_kl_reaches_where_float32_underflows_and_is_infinite_at_a_mask():
    true, rows = torch.tensor([[0.0, -1.0, -300.0]] * 2), np.arange(2)
    logits = true + torch.tensor([[0.0, 0.0, 0.5], [0.0, 0.0, -np.inf]])
    actual, masses = device.measure_divergence(true.to(DEVICE), logits.to(DEVICE), rows, blocks=GroupIndex(rows, 2))
    expected, expected_masses = numpy_twin.measure_divergence(true, logits, rows, blocks=GroupIndex(rows, 2))
    assert actual[0].tolist() == [pytest.approx(0, abs=1e-30), np.inf] and expected[0, 1] == np.inf
    np.testing.assert_allclose(masses, expected_masses, rtol=1e-4)


@pytest.fixture
def on_the_device_path(monkeypatch):
    """With chunks, rounds and carries so small that each comes several times."""

    def choose(logits, *_):
        return host if isinstance(logits, np.ndarray) else device

    def switch():
        for module in (rows_module, divergence, scoring):
            monkeypatch.setattr(module, "choose_implementation", choose)
        monkeypatch.setitem(device_chunks.CHUNK_LOGITS, "cpu", 5000)
        monkeypatch.setattr(device, "_GROUPS_PER_ROUND", 25)
        monkeypatch.setattr(device_sums, "_MAX_ADDS", 2000)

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

    expected = result()
    on_the_device_path()
    assert_same(result(), expected, rel=2e-3)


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
    actual = cb.evaluate(cb.from_logits(logits, logits.argmax(1), reference=logits)).models["model"].reference
    assert actual.kl.high == 0 and actual.calibration.buckets[-1].log10_high < -200
    assert [bucket.ratio.mean for bucket in actual.calibration.buckets] == pytest.approx(
        [1] * len(actual.calibration.buckets), abs=3e-3
    )


@pytest.mark.parametrize("bad", [[np.nan, 0, 1], [np.inf, 0, 1], [-np.inf] * 3])
def test_bad_rows_are_refused(on_the_device_path, bad):
    on_the_device_path()
    good, spoilt = torch.zeros(2, 3, device=DEVICE), torch.tensor([[0.0, 0, 0], bad], device=DEVICE)
    for name, logits, true in (("logits", spoilt, None), ("reference", good, spoilt)):
        with pytest.raises(cb.CalibrantError, match=rf"{name}\[1\] holds NaN"):
            cb.from_logits(logits, [1, 1], reference=true)


@pytest.mark.parametrize("width", [2, 1000, 256_000])
def test_it_never_reads_a_value_back(width):
    """A tensor on `meta` has no values to read."""
    logits, rows = torch.empty((4, 60, width), dtype=torch.bfloat16, device="meta"), np.arange(3, 230)
    groups, shape = make_groups(rows), MapParameters(np.array([0.0, 2]), np.ones(2), np.zeros(2), np.zeros(width), 1e-9)
    assert device.queue_scan(logits, rows, rows % 2, groups).class_sums.shape == (2, width)
    assert device.queue_divergence(logits, logits, rows, groups.blocks)[0].shape == (3, len(rows))
    assert device.apply_map(logits, shape).is_meta
    with pytest.raises(NotImplementedError):
        device.scan(logits, rows, rows % 2, groups)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("spread", [0, 1, 8, 300])
def test_a_sketch_on_the_device_is_the_one_that_the_host_draws(rng, dtype, spread):
    from calibrant._logits.cpu import host

    logits = torch.tensor(rng.normal(size=(40, 3000)) * spread).to(getattr(torch, dtype))
    logits[::2, :1000] = -np.inf
    top = logits.double().amax(1)
    normalisers = torch.stack((top, logits.double().logsumexp(1) - top), 1).numpy()
    uniforms = rng.random(40)
    expected_ids, expected_rates = host.sample_sketch(logits, normalisers, uniforms, 64)
    ids, rates = device.sample_sketch(logits.to(DEVICE), normalisers, uniforms, 64)
    assert rates == pytest.approx(expected_rates, rel=1e-4)
    assert np.mean(ids == expected_ids) > 0.99


def test_ordinary_logits_are_not_probed_for_being_probabilities(rng):
    """A probe reads single values, and each read makes the host wait for a device."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class CountReads(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    with CountReads() as probed, pytest.raises(cb.CalibrantError, match="look like probabilities"):
        cb.from_logits(torch.rand(20, 9).softmax(1), [0] * 20)
    with CountReads() as ordinary:
        assert len(cb.from_logits(torch.tensor(rng.normal(size=(20, 9)) * 3), [0] * 20)) == 20
    assert probed.reads > 0 and ordinary.reads == 0
