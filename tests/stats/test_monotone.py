"""The gates' test, against a direct search over all the samples that lie above the data."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, stats

from calibrant._stats.intervals import Level
from calibrant._stats.monotone import MonotoneTest, Sample
from calibrant._stats.skew import CentralMoments


def is_shown(values, counts=None):
    size = len(values) if counts is None else counts.sum()
    return MonotoneTest(Sample.of(values, counts), Level(0.05), size - 1).is_shown()


def is_shown_by_search(values):
    size, events = len(values), stats.t.ppf(0.975, max(len(values) - 1, 250)) ** 2
    jump = events * max(values.max(), 0) / size

    def upper_limit(floor):
        raised = np.maximum(values, floor)
        return raised.mean() + jump / 2 + np.hypot(jump / 2, stats.t.ppf(0.975, size - 1) * stats.sem(raised))

    least = min(map(upper_limit, np.concatenate([np.linspace(values.min(), np.median(values), 300), values])))
    return max(least, values.mean() + (1 + 2 * min(np.sqrt(40 / size), 1)) * jump)


@pytest.mark.parametrize("size", [8, 40, 300])
def test_it_passes_where_some_sample_above_the_data_does(rng, size):
    values = rng.normal(size=size)
    values[0] = -40  # which a plain t test would take for a sign of noise
    boundary = optimize.brentq(lambda shift: is_shown_by_search(values - shift), -2, 10, xtol=1e-4)
    assert is_shown(values - boundary - 2e-3) and not is_shown(values - boundary + 2e-3)


@given(st.integers(0, 2**32), st.sampled_from([3, 20, 200]), st.sampled_from([1.0, 30.0, np.inf]))
def test_no_rise_in_any_value_makes_it_pass(seed, size, extreme):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(3, size) - rng.uniform(0, 12) / np.sqrt(size)
    values[: rng.integers(3)] -= extreme
    higher = values.copy()
    higher[0] = max(values[0], -rng.exponential(5))
    higher[1:] += rng.exponential(0.05, size - 1)
    assert is_shown(values) >= is_shown(higher)


def test_a_sample_is_the_same_however_it_is_cut_or_counted(rng):
    values, counts = rng.lognormal(size=700), rng.integers(0, 4, 700)
    first, second = (Sample.of(values[part], counts[part]) for part in (slice(90), slice(90, None)))
    draws = np.repeat(values, counts)
    wanted = (len(draws), draws.mean(), *(len(draws) * stats.moment(draws, [2, 3])))
    for sample in (first.merge(second), second.merge(first)):
        assert tuple(vars(sample.moments()).values()) == pytest.approx(wanted) and sample.largest == draws.max()
        assert sample.negate().largest == 0 and sample.shift(-100).negate().largest == pytest.approx(100 - draws.min())
    assert CentralMoments.of(values, 0 * counts).merge(CentralMoments.of(draws)) == CentralMoments.of(draws)
