"""The calibrated loss against the formulas of docs/methods.md, written out here with plain loops.

Each world has two levels of probability and asks for two buckets, so the buckets are known beforehand.
"""

import numpy as np
import pytest
from scipy import stats
from worlds import only, shorter_side, table

import calibrant as cb

LOSS = cb.loss("shifted-loglog")
Q = np.array([0.3, 0.3, 0.1, 0.1, 0.1, 0.1])
BUCKET, SIZES = np.array([0, 0, 1, 1, 1, 1]), np.array([2, 4])


def calibrated(scores):
    return only(cb.evaluate(scores, losses=LOSS, buckets=2)).losses[LOSS.name].calibrated


def half_width(plug_in, counts):
    """From the numerical derivative of a plug-in estimate with respect to each row's weight, for rows of one size."""
    step = 1e-6 * np.eye(len(counts))
    moves = np.array([plug_in(1 + row) - plug_in(1 - row) for row in step]) / 2e-6
    return stats.t.ppf(0.975, len(moves) - 1) * np.sqrt(moves @ moves * len(moves) / (len(moves) - 1))


def test_a_known_target_is_flattened_exactly():
    p = np.array([0.1, 0.3, 0.2, 0.05, 0.05, 0.3])
    mass = np.bincount(BUCKET, p)
    found = calibrated(cb.score(table(Q), range(6), probs=p))
    assert found.low == found.mean == found.high == pytest.approx(mass @ LOSS(np.log(mass / SIZES)))


def test_draws_are_judged_by_the_other_documents(rng):
    draws = np.array([rng.choice(6, 200, p=rng.dirichlet(np.full(6, 5))) for _ in range(30)])
    counts = np.array([np.bincount(BUCKET[row], minlength=2) for row in draws])

    def levels(seen):
        return np.log((seen + 0.5) / (seen.sum() + 1) / SIZES)

    found = calibrated(cb.score(table(Q), draws.ravel(), documents=np.repeat(np.arange(30), 200)))
    assert found.mean == pytest.approx(sum(own @ LOSS(levels(counts.sum(0) - own)) for own in counts) / counts.sum())
    wanted = half_width(lambda w: np.average(LOSS(levels(w @ counts)), weights=w @ counts), counts)
    assert shorter_side(found) == pytest.approx(wanted, rel=1e-2)


def test_independent_draws_have_the_delta_methods_variance(rng):
    counts = rng.multinomial(100_000, [0.1, 0.1, 0.2, 0.2, 0.2, 0.2])
    share = counts[:2].sum() / 100_000

    def plug_in(x):
        return np.array([x, 1 - x]) @ LOSS(np.log(np.array([x, 1 - x]) / SIZES))

    slope = (plug_in(share + 1e-6) - plug_in(share - 1e-6)) / 2e-6
    found = calibrated(cb.score(table(Q), range(6), counts=counts))
    assert found.mean == pytest.approx(plug_in(share), abs=1e-4)
    assert shorter_side(found) == pytest.approx(1.96 * abs(slope) * np.sqrt(share * (1 - share) / 1e5), rel=1e-3)


def test_a_conditional_models_sizes_are_cross_fitted_too(rng):
    """A position has either Q, or three outcomes at 0.3 and one at 0.1. Documents mix the two in their own ways."""
    other = rng.random((30, 200)) < rng.random((30, 1))
    rows = np.where(other[..., None], [0.3, 0.3, 0.3, 0.1, 0, 0], Q)
    targets = rng.integers(4, size=(30, 200))
    top = np.take_along_axis(rows, targets[..., None], -1)[..., 0] == 0.3
    counts = np.stack([top.sum(1), (~top).sum(1)], axis=1)
    sizes = np.stack([(rows == 0.3).sum((1, 2)), (rows == 0.1).sum((1, 2))], axis=1)

    def levels(seen, size):
        return np.log((seen + 0.5) / (size + 1))

    found = calibrated(cb.from_probabilities(rows, targets, documents=range(30)))
    held_out = [counts[d] @ LOSS(levels(counts.sum(0) - counts[d], sizes.sum(0) - sizes[d])) for d in range(30)]
    assert found.mean == pytest.approx(sum(held_out) / counts.sum())
    wanted = half_width(lambda w: np.average(LOSS(levels(w @ counts, w @ sizes)), weights=w @ counts), counts)
    assert shorter_side(found) == pytest.approx(wanted, rel=1e-2)
