"""What miscalibration costs, against the KL between true bucket masses."""

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax
from worlds import corpus, covers, only, table, zipf

import calibrant as cb

EDGES = np.array([*10.0 ** np.arange(-40, 0), 0.25, 0.5, 0.75, 0.9, 0.99])


def true_cost(truth, model):
    bucket = np.searchsorted(EDGES, model.ravel(), side="right")
    return rel_entr(*(np.bincount(bucket, side.ravel()) / side.sum() for side in (truth, model))).sum()


def audit(scores):
    return only(cb.evaluate(scores, losses="log")).calibration


def test_a_known_target_has_the_exact_cost_which_is_under_its_kl():
    truth, model = zipf(5000), zipf(5000, 1.4)
    cost = audit(cb.score(table(model), range(5000), probs=truth)).cost
    assert cost.low == cost.high == pytest.approx(true_cost(truth, model)) and cost.mean < rel_entr(truth, model).sum()


def test_against_a_reference_it_is_under_the_kl(rng):
    logits, targets, documents = corpus(rng)
    found = only(cb.evaluate(cb.from_logits(1.3 * logits, targets, documents=documents, reference=logits))).reference
    wanted = true_cost(softmax(logits, axis=1), softmax(1.3 * logits, axis=1))
    assert found.calibration.cost.mean == pytest.approx(wanted, rel=0.01) and wanted < found.kl.mean


def test_probability_0_costs_everything_and_one_document_has_no_interval(rng):
    assert audit(cb.score(cb.Table([0, 1], [1, 0]), [0] * 50 + [1])).cost == cb.Estimate(np.inf, np.inf, np.inf)
    logits, targets, _ = corpus(rng)
    cost = audit(cb.from_logits(2 * logits, targets, documents=np.zeros(len(targets), int))).cost
    assert cost.mean > 0.1 and np.isnan([cost.low, cost.high]).all()


@pytest.mark.parametrize(
    ("direction", "bent"),
    [
        ("overconfident", lambda logs: 1.3 * logs),
        ("underconfident", lambda logs: 0.7 * logs),
        ("thin tail", lambda logs: logs - 2 * (logs < -8)),
        ("thick tail", lambda logs: logs + 1.5 * (logs < -8)),
        (None, lambda logs: logs),
    ],
)
def test_the_direction(rng, direction, bent):
    logits, targets, documents = corpus(rng, length=2000, repeats=1)
    assert audit(cb.from_logits(bent(log_softmax(logits, axis=1)), targets, documents=documents)).direction == direction


class Geometric:
    def __init__(self, rate):
        self.rate = rate

    def log_prob(self, outcomes):
        return (np.asarray(outcomes) - 1) * np.log1p(-self.rate) + np.log(self.rate)

    def sample(self, n, rng=None):
        return np.random.default_rng(rng).geometric(self.rate, n)


def worlds(rng, sharpness):
    """Each one's true cost, and a way to draw its scores."""
    logits = corpus(rng, documents=4000, length=20, repeats=1)[0]
    cost = true_cost(softmax(logits, axis=1), softmax(sharpness * logits, axis=1))

    def conditional(clustered, **options):
        logits, targets, documents = corpus(rng, **options)
        return cb.from_logits(sharpness * logits, targets, documents=documents if clustered else None)

    yield "documents", cost, lambda: conditional(True)
    yield "uneven documents", cost, lambda: conditional(True, uneven=1.0)
    yield "500 rows", cost, lambda: conditional(False, documents=500, length=1, uneven=0, repeats=1)
    truth, model = table(zipf(2000)), table(zipf(2000, sharpness))
    yield "draws", true_cost(zipf(2000), zipf(2000, sharpness)), lambda: cb.score(model, truth.sample(2000, rng=rng))
    data, own = Geometric(0.1), Geometric(0.1 * sharpness)
    cost = true_cost(*(np.exp(side.log_prob(np.arange(1, 500))) for side in (data, own)))
    yield "a sampled model", cost, lambda: cb.score(own, data.sample(2000, rng), samples=4096, rng=rng)


@pytest.mark.slow
@pytest.mark.parametrize("sharpness", [1, 1.05, 1.3, 0.7])
def test_the_costs_interval_covers_and_its_bias_is_gone(rng, sharpness):
    for name, truth, draw in worlds(rng, sharpness):
        costs = [audit(draw()).cost for _ in range(400)]
        covered, mean = np.mean([covers(cost, truth) for cost in costs]), np.mean([cost.mean for cost in costs])
        print(f"x{sharpness}, {name}: {truth:.4f} is estimated as {mean:.4f}, and covered in {covered:.1%}")
        assert covered >= 0.9 and min(cost.low for cost in costs) >= 0
        assert mean == pytest.approx(truth, rel=0.05, abs=0.003)
