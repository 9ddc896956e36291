import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import log_softmax
from worlds import only

import calibrant as cb
from calibrant._core.lattice import AUDIT_STARTS, CELLS, EDGES, logprob_to_cell
from calibrant._logits import numpy_twin
from calibrant._logits.cpu import host, narrow_kernel
from calibrant._logits.records import GroupIndex, RowGroups


def both(logits, targets):
    rows = np.arange(np.size(targets))
    groups = RowGroups(GroupIndex(rows % 3, 3), GroupIndex(rows % 3 * 2 + rows % 2, 6), GroupIndex(rows % 3 // 2, 2))
    return [path.scan(logits, rows, np.ravel(targets), groups) for path in (host, numpy_twin)]


def assert_twins(logits, targets, tolerance=1e-5):
    actual, expected = both(logits, targets)
    (count, mass), (expected_count, expected_mass) = (own.spectra.transpose(2, 0, 1) for own in (actual, expected))
    np.testing.assert_allclose(actual.logprob, expected.logprob, rtol=tolerance, atol=0)
    np.testing.assert_allclose(actual.class_sums, expected.class_sums, rtol=20 * tolerance, atol=1e-25)
    np.testing.assert_allclose(actual.bucket_sums.sum(axis=2), expected.bucket_sums.sum(axis=2), rtol=1e-4, atol=1e-12)
    assert np.abs((actual.bucket_sums - expected.bucket_sums)[:, 0]).sum() <= 4 + 1e-4 * count.sum()
    assert count.sum(axis=1).tolist() == expected_count.sum(axis=1).tolist()
    # Rounding may move an outcome into the next cell, and no further.
    assert np.abs((count - expected_count).cumsum(axis=1)).sum() <= 2 + 2e-3 * count.sum()
    same = count == expected_count
    assert np.mean(np.abs(mass - expected_mass)[same] > 3e-5 * count[same] + 1e-12) < 1e-3


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 7, 48, 123, 1025, 4099]),
    scale=st.sampled_from([0.01, 1, 5, 40, 3000]),
    offset=st.sampled_from([0, -100, 1000]),
    dtype=st.sampled_from([np.float32, np.float64]),
    masked=st.sampled_from([None, -np.inf, -1e9]),
)
def test_the_kernel_matches_its_twin(seed, size, scale, offset, dtype, masked):
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=(9, size)) * scale + offset).astype(dtype)
    if masked:
        logits[:, : size // 2] = masked
    assert_twins(logits, rng.integers(size, size=9), 1e-5 if dtype == np.float32 else 1e-12)


def test_the_twin_matches_scipy_and_a_direct_count(rng):
    logits, targets = rng.normal(size=(50, 300)) * 3, rng.integers(300, size=50)
    expected = log_softmax(logits, axis=1)
    np.testing.assert_allclose(both(logits, targets)[1][0], expected[np.arange(50), targets], rtol=1e-12)
    spectrum = cb.from_logits(logits, targets).spectrum
    for cut in spectrum.logprob[[5, 200, 400]]:
        assert np.exp(spectrum.log_count[spectrum.logprob <= cut]).sum() == pytest.approx((expected <= cut).sum())
        assert spectrum.mass[spectrum.logprob <= cut].sum() == pytest.approx(
            np.exp(expected[expected <= cut]).sum(), rel=1e-5
        )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[..., ::2],
        lambda x: x[::-1, :, ::-1],
        lambda x: x.transpose(1, 0, 2),
        np.asfortranarray,
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x[:1], x.shape),
    ],
)
@pytest.mark.parametrize("size", [20, 300])
def test_any_layout(view, size, rng):
    logits = view(rng.normal(size=(3, 5, size)).astype(np.float32) * 4)
    targets = rng.integers(logits.shape[-1], size=logits.shape[:-1])
    expected = np.take_along_axis(log_softmax(logits.astype(float), axis=-1), targets[..., None], -1).ravel()
    np.testing.assert_allclose(cb.from_logits(logits, targets).logprob, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("size", [15, 1500])
def test_tensors_on_both_paths(dtype, size, rng):
    torch = pytest.importorskip("torch")
    logits = (torch.tensor(rng.normal(size=(4, 6, size))) * 3).to(getattr(torch, dtype))
    logits[..., 3], logits[..., 4] = -torch.inf, 1e-6
    assert_twins(logits.requires_grad_()[:, 1:], rng.integers(size, size=(4, 5)))


def test_threads_share_large_inputs_without_copying_them(rng):
    logits, targets = rng.standard_normal((600, 20_000), np.float32), rng.integers(20_000, size=600)
    assert_twins(logits[:90], targets[:90])
    tracemalloc.start()
    scores = cb.from_logits(logits, targets, documents=np.arange(600) // 250)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 10
    assert scores.spectrum.mass.sum() == pytest.approx(600, rel=1e-6)


def test_ignored_positions_may_hold_anything():
    logits = np.array([[[0.0, 0.0], [np.nan, np.inf]]])
    scores = cb.from_logits(logits, [[1, -100]], documents=["a"])
    assert scores.logprob == pytest.approx([np.log(0.5)])
    nothing = cb.from_logits(logits, [[-100, -100]], documents=["b"])
    assert only(cb.evaluate([nothing, scores, nothing])).observations == 1


@pytest.mark.parametrize("classes", [2, 4, 10, 100, 1000, 10_000])
def test_round_probabilities_are_observed_where_they_are_expected(classes):
    audit = only(cb.evaluate(cb.from_logits(np.full((300, classes), 3.7, np.float32), np.zeros(300, int)))).calibration
    assert (audit.verdict, len(audit.buckets)) == ("calibrated", 1)


@pytest.mark.parametrize(
    ("logits", "targets", "message"),
    [
        ([[0, 1], [np.nan, 0]], [0, 1], r"logits\[1\] holds NaN"),
        ([[np.inf, 0.0]], [1], "NaN or .inf"),
        ([[-np.inf, -np.inf]], [0], "only -inf"),
        (np.append(np.zeros(3000, np.float32), np.float32("nan"))[None], [0], "NaN"),
        ([[0.0, 1.0]], [2], r"targets\[0\] is 2, but ids run from 0 to 1"),
        ([[0.0, 1.0]], [0, 1], "must have shape"),
        ([[0.0, 1.0]], [0.5], "integer"),
    ],
)
def test_bad_logits(logits, targets, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.from_logits(logits, targets)


def test_predict_proba():
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    iris = load_iris()
    labels = iris.target_names[iris.target]
    model = LogisticRegression(max_iter=500).fit(iris.data, labels)
    table = model.predict_proba(iris.data)
    assert -cb.from_probabilities(table, labels, classes=model.classes_).logprob.mean() == pytest.approx(
        log_loss(labels, table)
    )
    with pytest.raises(cb.CalibrantError, match="row 0"):
        cb.from_probabilities(table * 2, iris.target)


@pytest.mark.parametrize(("rows", "size"), [(1, 3_000_001), (400_000, 19)])
def test_a_cell_that_takes_millions_of_outcomes_does_not_overflow(rows, size):
    spectrum = cb.from_logits(np.zeros((rows, size), np.float32), [0] * rows, documents=[0] * rows).spectrum
    assert np.exp(spectrum.log_count).round().tolist() == [rows * size]
    assert spectrum.mass.sum() == pytest.approx(rows, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 8, 13, narrow_kernel.MAX_WIDTH])
def test_narrow_rows_in_whole_and_partial_tiles(size, dtype, rng):
    logits = (rng.normal(size=(1003, size)) * rng.choice([0.1, 2, 30], (1003, 1))).astype(dtype)
    targets = rng.integers(size, size=1003)
    assert_twins(logits, targets, 1e-12 if dtype == np.float64 else 1e-5)
    if dtype == np.float64:
        actual, expected = both(logits, targets)
        np.testing.assert_allclose(actual.spectra, expected.spectra, rtol=1e-8)
        np.testing.assert_allclose(actual.bucket_sums, expected.bucket_sums, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_outcome_beside_any_edge_is_counted_in_the_cell_where_it_is_observed(dtype):
    nudges = np.outer([-1, 1], [1e-9, 1e-7, 1e-6, 1e-5, 3e-5, 5e-5, 1e-4]).ravel()
    surprisals = (EDGES[(EDGES > 0.01) & (EDGES < 100), None] + nudges).ravel()
    logits = np.column_stack((-surprisals, np.log(-np.expm1(-surprisals)))).astype(dtype)
    first, second = (both(logits, np.full(len(logits), target))[0] for target in (0, 1))
    observed = np.bincount(logprob_to_cell(np.concatenate((first.logprob, second.logprob))), minlength=CELLS)
    assert first.spectra[..., 0].sum(axis=0).tolist() == observed.tolist()
    assert first.bucket_sums[:, 0].sum(axis=0).tolist() == np.add.reduceat(observed, AUDIT_STARTS).tolist()


@pytest.mark.parametrize("classes", [10, 200])
def test_the_rounding_of_float32_gives_no_winner(classes, rng):
    logits, targets = rng.standard_normal((50_000, classes), np.float32), rng.integers(classes, size=50_000)
    logits[np.arange(len(targets)), targets] += 8
    models = {kind: cb.from_logits(logits.astype(kind), targets, spectrum=False) for kind in ("float32", "float64")}
    assert cb.evaluate(models, losses="log").comparisons[0].winner is None


@pytest.mark.parametrize("width", [10, 300])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_kernels_keep_no_reference_to_the_logits(rng, width, order):
    logits = np.array(rng.normal(size=(100, width)), np.float32, order=order)
    cb.from_logits(logits, rng.integers(width, size=100), metrics="accuracy", by_class=True)
    remembered = weakref.ref(logits)
    del logits
    gc.collect()
    assert remembered() is None
