"""However one model's scores are cut into batches, joining or streaming them gives the result of the whole."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import calibrant as cb

ROWS = 300  # more than the 127 blocks, so that rows and documents share them
CLASSES = 6


def flatten(value, path=()):
    """Yield each single value of a JSON result, with the keys that lead to it."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, element in value.items():
            yield from flatten(element, (*path, key))
    else:
        yield path, value


def assert_same(result, whole):
    assert result.keys() == whole.keys()
    for path, expected in whole.items():
        if isinstance(expected, float):
            assert math.isclose(result[path], expected, rel_tol=1e-6, abs_tol=1e-9), path
        else:
            assert result[path] == expected, path


@pytest.mark.parametrize("documents", [None, 12, 200])
@settings(max_examples=10, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(seed=st.integers(0, 1000), cuts=st.sets(st.integers(1, ROWS - 1), min_size=1, max_size=4))
def test_batches_give_the_result_of_the_whole(documents, seed, cuts):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(ROWS, CLASSES))
    logits = 2 * truth + rng.normal(size=truth.shape)
    targets = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    labels = np.sort(rng.integers(documents or ROWS, size=ROWS))
    topics = 3 * labels // (documents or ROWS)  # in order, so that a slice may begin in a later batch

    def score(rows):
        return cb.from_logits(
            logits[rows],
            targets[rows],
            documents=labels[rows] if documents else None,
            reference=truth[rows],
            slices={"topic": topics[rows]},
            by_class=True,
        )

    def evaluate(scores):
        return dict(flatten(cb.evaluate(scores, by=["topic", "class"]).to_dict()))

    whole = evaluate(score(slice(None)))
    assert {"slices", "classes", "divergences", "buckets"} <= {key for path in whole for key in path}
    batches = [score(slice(start, end)) for start, end in pairwise([0, *sorted(cuts), ROWS])]
    assert_same(evaluate(cb.Scores.concat(batches)), whole)
    assert_same(evaluate(iter(batches)), whole)
