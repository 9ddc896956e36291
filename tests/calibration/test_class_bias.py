"""Maps with a bias for each class, or with a floor."""

import numpy as np
import pytest
from scipy.special import log_softmax
from worlds import draw_rows, long_tail, only, zipf

import calibrant as cb


def excess(logs, truth):
    """The mean KL from the truth."""
    return float((np.exp(truth) * (truth - logs)).sum(axis=1).mean())


def test_the_rarest_third_is_repaired_on_separate_data(rng):
    (logits, targets, _), (later, labels, truth) = long_tail(rng, 10_000), long_tail(rng, 10_000)
    mapping, groups = cb.LogitMap.fit(logits, targets, class_bias=True), dict.fromkeys(range(200, 300), "rare")

    def verdicts(values):
        scores = cb.from_logits(values, labels, by_class=True)
        return [only(cb.evaluate(scores, by="class", class_groups=own)).classes.verdict for own in (None, groups)]

    assert verdicts(later) == ["miscalibrated"] * 2 and "miscalibrated" not in verdicts(mapping(later))
    assert excess(mapping(later), truth) < excess(later, truth) / 5
    assert mapping.loss_after < mapping.loss_before - 0.01 and mapping.gain.low > 0


@pytest.mark.filterwarnings("ignore:the map raised")
def test_a_true_model_is_left_nearly_as_it_is(rng):
    logits, targets, truth = long_tail(rng, 3000, share=1)
    assert excess(cb.LogitMap.fit(logits, targets, class_bias=True)(truth), truth) < 0.01  # unshrunk, over 0.05


@pytest.mark.parametrize("order", ["random", "by class"])
def test_biases_and_a_temperature_are_undone_together(rng, order):
    truth, bias = log_softmax(rng.normal(size=(20_000, 20)) * 2, axis=1), rng.normal(size=20)
    targets = draw_rows(truth, rng)
    rows = np.argsort(targets) if order == "by class" else np.arange(20_000)
    mapping = cb.LogitMap.fit((truth[rows] + bias) / 0.6, targets[rows], class_bias=True, temperature_only=True)
    assert mapping.slopes == pytest.approx((0.6,), abs=0.02)
    assert np.array(mapping.biases) - np.mean(mapping.biases) == pytest.approx(bias.mean() - bias, abs=0.15)


@pytest.mark.filterwarnings("ignore:the map raised")
def test_the_topics_of_documents_are_not_taken_for_biases(rng):
    truth = np.log(zipf(100))[None]
    targets = np.concatenate([rng.choice(100, 400, p=own) for own in rng.dirichlet(20 * zipf(100), 30)])
    mapping = cb.LogitMap.fit(np.broadcast_to(truth, (30, 400, 100)), targets.reshape(30, 400), class_bias=True)
    counted = np.log((np.bincount(targets, minlength=100) + 1) / (len(targets) + 100))
    assert excess(mapping(truth), truth) < excess(counted, truth) / 3


@pytest.mark.parametrize("class_bias", [False, True])
def test_probability_0_needs_a_floor_that_is_then_reported(rng, tmp_path, class_bias):
    logits, targets, _ = long_tail(rng, 4000, classes=12, share=1)
    logits[:, -1] = -np.inf
    with pytest.raises(cb.CalibrantError, match="floor"):
        cb.LogitMap.fit(logits, targets, class_bias=class_bias)
    mapping = cb.LogitMap.fit(logits, targets, class_bias=class_bias, floor=1e-5)
    assert (mapping.floor, mapping.floored) == (1e-5, (targets == 11).sum())
    mended = np.exp(mapping(logits))
    assert mended.min() >= 1e-5 and mended.sum(axis=1) == pytest.approx(1)
    assert mended[:, -1].mean() == pytest.approx(np.mean(targets == 11), rel=0.1 if class_bias else 0.7)
    assert mapping.loss_after == pytest.approx(-np.log(mended[np.arange(4000), targets]).mean(), abs=0.08)
    mapping.save(tmp_path / "map")
    assert cb.load(tmp_path / "map") == mapping


def test_refusals():
    for make, message in (
        (lambda: cb.LogitMap((0.0,), (1.0,), biases=(0.0, 1.0))(np.zeros(3)), "biases for 2 classes"),
        (lambda: cb.LogitMap((0.0,), (1.0,), biases=(np.nan,)), "finite"),
        (lambda: cb.LogitMap((0.0,), (1.0,), floor=0.5)(np.zeros(3)), "takes all the probability"),
        (lambda: cb.LogitMap.fit(np.zeros((60, 3)), [0] * 60, class_groups={0: 1}), "class_bias=True"),
        (lambda: cb.LogitMap.fit([(np.zeros((60, n)), [0] * 60) for n in (3, 4)], class_bias=True), "3 and 4 classes"),
    ):
        with pytest.raises(cb.CalibrantError, match=message):
            make()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("extra", [{}, {"biases": (0.5, -1.0, 0.0, 2.0, 0.1), "floor": 1e-3}])
def test_the_module_exports_with_its_network(rng, tmp_path, extra):
    torch = pytest.importorskip("torch")
    mapping = cb.LogitMap((0.0, 1.0, 4.0), (1.3, 0.5, 2.0), **extra)
    masked = np.array([[0.0, -np.inf, 1.0, -30.0, 9.0]])
    for apply in (mapping, mapping.module()):
        np.testing.assert_allclose(apply(torch.tensor(masked)).numpy(), mapping(masked), rtol=1e-6, atol=1e-7)
    network, inputs = torch.nn.Linear(3, 5), torch.tensor(rng.normal(size=(8, 3)) * 5, dtype=torch.float32)
    whole, wanted = torch.nn.Sequential(network, mapping.module()), mapping(network(inputs).detach().numpy())
    torch.export.save(
        torch.export.export(whole, (inputs[:4],), dynamic_shapes=({0: torch.export.Dim("rows")},)),
        tmp_path / "whole.pt2",
    )
    for exported in (torch.export.load(tmp_path / "whole.pt2").module(), torch.jit.script(whole)):
        np.testing.assert_allclose(exported(inputs).detach().numpy(), wanted, atol=1e-5)
    whole(inputs)[:, 0].sum().backward()
    assert network.weight.grad.abs().sum() > 0 and not list(mapping.module().parameters())
