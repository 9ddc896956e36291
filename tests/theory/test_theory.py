import json
import math
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from worlds import FIXTURES

import calibrant as cb
from calibrant import theory as th
from calibrant._calibration.certificate import MassLimits
from calibrant._core.losses import loss as find_loss

GOLDEN = {entry["id"]: entry for entry in json.loads((FIXTURES / "golden.json").read_text())["entries"]}
NAMES = {
    "log": "log",
    "log_power": "log-power:0.5",
    "loglog": "loglog",
    "shifted_loglog": "shifted-loglog",
    "squared_log": "squared-log",
    "linear": "linear",
    "neg_sqrt": "root",
    "sqrt": "inverse-sqrt",
    "power": "box-cox:0.25",
    "quadratic": "quadratic",
    "inverse_root": "inverse-root",
}
LOCAL = [*list(NAMES.values())[:9], "box-cox:-0.25", "box-cox:2"]


def of_z(f):
    return cb.Loss("f", lambda logprob: f(np.exp(-logprob)))


def computed(key, given):
    """Our value for a golden entry. Those that show what the paper prints use its formula, written out here."""
    p, q = ([float(Fraction(x)) for x in given[name]] if isinstance(given.get(name), list) else None for name in "pq")
    kind, _, rest = key.partition("_")
    if kind == "expected":
        return {
            "loss_q": th.expected_loss(NAMES[rest], p, q),
            "loss_p": th.expected_loss(NAMES[rest], p, p),
            "gap": th.gap(NAMES[rest], p, q),
        }
    if kind == "theorem2":
        printed = th.strong_properness(NAMES[rest], 5, 5 / 12, form="paper").value
        return {
            "printed": printed,
            "improved": 4 * printed,
            "sharp": th.strong_properness(NAMES[rest], 5, 5 / 12).value,
        }
    if kind == "samples":
        name, size = NAMES[rest.rpartition("_")[0]], int(Fraction(given["N"]))
        return {
            part: th.samples_for_precision(name, size, 0.1, form=form).value
            for part, form in (("m_a", "paper"), ("m_b", "sharp"))
        }
    if kind == "theorem5":
        return dict(zip("bm", th.paper_calibration_samples(int(Fraction(given["N"])), 0.1, 0.1), strict=True))
    return SINGLES[key](p, q)


def certificate(*_):
    limits = MassLimits.of(np.array([60, 30, 10, 0]), 0.05)
    return {
        "U_1": limits.high[0],
        "L_1": limits.low[0],
        "U_4": limits.high[3],
        "alpha1_min": limits.shortfall,
        "alpha2": limits.alpha2(0.4),
    }


def printed_theorem_6(C, D, f, size, eps, alpha1, alpha2):
    return (
        C(size / (2 * alpha2)) / 32 * (eps - alpha1 - 5 * alpha2) ** 2
        - 2 * alpha1 * D(size / (2 * alpha2))
        - 3 * alpha2 * f(size / (3 * alpha2))
    )


def table2_loglog(*_):
    loss = cb.loss("loglog")
    gap = 0.3 * (loss(math.log(0.312)) - loss(math.log(0.3))) + 0.7 * (
        loss(math.log(0.688e-30)) - loss(math.log(1.4e-30))
    )
    assert th.strong_properness("loglog", 10**30, 0.712, alpha1=0.04, max_probability=0.312).value < gap
    return {"eps": th.l1_distance([0.3, 0.7, 0], [0.312, 0.344, 0.344]), "gap": gap}


def proposition_1(*_):
    r = 1e-6
    log_beta = (
        (2 * math.log(2) + 3 * math.log(1e6) + r * 1e6 + math.log(1 / (math.e * r))) / (1 - r)
        + 2 * math.log(1e6)
        + math.log(20)
    )
    # The mean is off by 1 or more unless the count is within one of half.
    return {"m_over_c1": log_beta**2 * math.log(20), "failure": 1 - stats.binom.pmf(500_000, 10**6, 0.5)}


def printed_theorem_5(p, light):
    w = np.append(p[:-1], light)
    return w.sum(), w / w.sum()


def tie(p, _):
    q = printed_theorem_5(p, 0.05)[1]
    level = th.level_sets(q)[1]
    assert not th.is_calibrated(p, q, 0.1, 0.1)
    return {"level_mass": q[level].sum(), "ratio": q[level].sum() / np.take(p, level).sum()}


SINGLES = {
    "growth_constants": lambda *_: {
        key: find_loss(NAMES[key]).constants.growth for key in GOLDEN["growth_constants"]["value"]
    },
    "cx_observation1": lambda p, q: th.gap(of_z(np.square), p, q),
    "cx_theorem1_tie": lambda p, q: th.gap(of_z(np.asarray), p, q),
    "cx_theorem1_decreasing": lambda p, q: th.gap(of_z(lambda z: -(z**2)), p, q),
    "cx_lemma1": lambda p, q: {
        "actual": th.expected_loss(of_z(np.asarray), p, p),
        "printed": th.expected_loss(of_z(np.asarray), p, q),
    },
    "cx_lemma2_step": lambda p, _: th.l1_distance(p, th.coarsen(p, [range(4)])),
    "cx_loglog_negative": lambda *_: cb.loss("loglog")(math.log(0.5)),
    "cx_table2_D": lambda *_: {
        "actual": -cb.loss("squared-log").derivative(math.log(0.1)),
        "printed": 2 * math.log(10) + 2,
    },
    "cx_table2_C": lambda *_: {"actual": find_loss("log-power:0.5").constants.curvature(4), "printed": 4**-0.5},
    "cx_table2_loglog": table2_loglog,
    "cx_table2_sqrt": lambda *_: printed_theorem_6(
        lambda z: 1 / (4 * z**0.5), lambda z: 2 * z**0.5, math.sqrt, 1e30, 1, 1e-30, 1e-30
    ),
    "cx_theorem6": lambda *_: printed_theorem_6(lambda _: 1, lambda _: 1, math.log, 2, 0, 0, 0.6),
    "cx_lemma5": lambda p, _: {"printed": p[0] / (2 * (1 - 0.5)), "correct": (1 - 0.5) * p[0] / 2},
    "cx_theorem8_step": lambda *_: {"actual": (1.5 - 6 * 1.5**2 / 12) ** 2, "needed": 1.5**2 / 4},
    "cx_theorem5_norm": lambda p, _: {
        "w_norm": printed_theorem_5(p, 0.25)[0],
        "ratio": 1 - th.smallest_alphas(p, printed_theorem_5(p, 0.25)[1])[0][0],
    },
    "cx_theorem5_tie": tie,
    "cx_proposition1": proposition_1,
    "cx_theorem3_delta": lambda p, _: np.abs(cb.loss("log")(np.log(p)) - th.expected_loss("log", p, p)).min(),
    "cx_inverse_root": lambda p, q: {
        "gap": th.gap("inverse-root", p, q),
        "beta": 2 * th.gap("inverse-root", p, q) / th.l1_distance(p, q) ** 2,
    },
    "cx_theorem9": lambda p, q: th.gap("linear", p, q),
    "bhattacharyya_samples": lambda *_: th.samples_for_distance("log", 50_000, 0.1).value,
    "certificate_small": certificate,
}


@pytest.mark.parametrize("key", GOLDEN)
def test_golden(key):
    expected, actual = GOLDEN[key]["value"], computed(key, GOLDEN[key]["inputs"])
    pairs = (
        [(actual[name], expected[name]) for name in expected] if isinstance(expected, dict) else [(actual, expected)]
    )
    for ours, theirs in pairs:
        assert ours == (theirs if isinstance(theirs, int) else pytest.approx(float(theirs), rel=1e-9, abs=1e-14))


def random_pair(seed, alpha1=0.0):
    """A target, and a coarsening of it whose levels are then off by up to about alpha1."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 3, 6, 40]))
    p = rng.dirichlet(np.full(size, rng.choice([0.3, 1, 30]))) * (rng.random(size) > 0.1) + np.eye(size)[0] * 1e-3
    p, group = p / p.sum(), rng.integers(rng.integers(1, size), size=size)
    q = (
        th.coarsen(p, [np.flatnonzero(group == j) for j in range(size)])
        * (1 + alpha1 * rng.uniform(-1, 1, size))[group]
    )
    return p, q / q.sum()


def slack(name, seed, alpha1=0.0, form="sharp", inflation=1.0):
    p, q = random_pair(seed, alpha1)
    least, alpha2 = th.smallest_alphas(p, q)[0]
    options = {"alpha1": least, "alpha2": max(alpha2, 1e-4)} if alpha1 else {}
    bound = th.strong_properness(
        name, len(p), th.l1_distance(p, q), max_probability=min(q.max() * (1 + 1e-12), 1), form=form, **options
    ).value
    return math.inf if bound is None or p.max() == 1 else th.gap(name, p, q) - inflation * bound


@pytest.mark.parametrize("name", [*LOCAL, "quadratic", "inverse-root", "power:0.25"])
@given(seed=st.integers(0, 10**6))
def test_no_gap_is_below_its_bound(name, seed):
    assert min(slack(name, seed, alpha1, form) for alpha1 in (0, 1e-3, 0.05) for form in ("sharp", "paper")) >= -1e-12


@pytest.mark.parametrize("name", [*LOCAL[:-1], "inverse-root"])
def test_an_inflated_bound_is_caught(name):
    assert min(slack(name, seed, inflation=2.5) for seed in range(300)) < -1e-12


@pytest.mark.parametrize("name", LOCAL)
def test_the_constants_bound_the_true_derivatives(name):
    loss, constants = cb.loss(name), find_loss(name).constants
    for L in np.geomspace(0.05, 30, 25):
        slope = -float(loss.derivative(-L))
        second = float(mp.diff(lambda s: -float(loss.derivative(-float(s))), L, h=1e-6 * L))
        assert constants.curvature(L) <= (slope - second) * (1 + 1e-6)
        assert slope <= constants.slope(L, 0.05) * (1 + 1e-12)
        assert loss(-L) + constants.offset <= constants.growth * math.exp(L / 2) * (1 + 1e-12)


@pytest.mark.parametrize(
    "name", ["log", "shifted-loglog", "squared-log", "linear", "root", "inverse-sqrt", "log-power:0.5"]
)
def test_planned_samples_reach_the_precision(name, rng):
    size, loss = 50_000, cb.loss(name)
    samples = th.samples_for_precision(name, size, 0.1).value
    for atom in (0.1, 0.5, 0.9, 0.999):
        spread = loss(math.log((1 - atom) / (size - 1))) - loss(math.log(atom))
        assert np.mean(np.abs(rng.binomial(samples, atom, 4000) / samples - atom) * spread > 0.1) <= 0.05
    assert th.concentration(name, size, samples).value <= 0.1 < th.concentration(name, size, samples - 1).value


def test_a_tenth_of_the_planned_samples_does_not(rng):
    samples = th.samples_for_precision("log", 50_000, 0.1).value // 10
    assert np.mean(np.abs(rng.binomial(samples, 0.5, 4000) / samples - 0.5) * math.log(49_999) > 0.1) > 0.05


@pytest.mark.parametrize("name", ["log", "shifted-loglog", "squared-log", "linear", "root"])
def test_planned_samples_show_the_distance(name, rng):
    for p, q in map(random_pair, range(20)):
        if (distance := th.l1_distance(p, q)) > 0.1:
            samples = th.samples_for_distance(name, len(p), distance).value
            gaps = cb.loss(name)(np.log(q[p > 0])) - cb.loss(name)(np.log(p[p > 0]))
            assert np.mean(rng.multinomial(samples, p[p > 0], 500) @ gaps <= 0) <= 0.05
            assert th.sample_properness(name, len(p), distance, samples).value > 0


def test_the_papers_sample_sizes_exceed_the_sharp_ones():
    size = 10**40
    for options in ({}, {"alpha1": 1e-4, "alpha2": 1e-4}):
        sharp, paper = (
            th.samples_for_distance("shifted-loglog", size, 0.5, form=form, **options).value
            for form in ("sharp", "paper")
        )
        assert sharp < paper
    sharp, paper = (
        th.samples_for_precision("log", size, 0.1, floor=0.5, form=form).value for form in ("sharp", "paper")
    )
    assert th.samples_for_precision("log", size, 0.1).value < sharp < paper


def test_huge_domains_and_failed_conditions():
    size = 50_257**1024
    assert th.samples_for_precision("shifted-loglog", size, 0.1).value == pytest.approx(
        math.log(40) * math.log1p(math.log(size)) ** 2 / 0.02, rel=1e-3
    )
    assert th.strong_properness("linear", size, 1).vacuous
    assert th.samples_for_precision("inverse-sqrt", size, 0.1).vacuous
    assert "near q = 1" in th.samples_for_precision("loglog", 1000, 0.1).note
    assert th.samples_for_precision("loglog", 1000, 0.1, max_probability=0.3).value > 0
    with pytest.raises(cb.CalibrantError, match="no bound"):
        float(th.concentration("loglog", 1000, 10))


def test_example_1_linear_is_proper_only_among_calibrated_models():
    p = [1 / 3, 2 / 3]
    assert th.gap("linear", p, [0, 1]) < 0
    assert sorted(q.tolist() for q in th.calibrated_distributions(p)) == [p, [0.5, 0.5]]
    target = [0.4, 0.31, 0.17, 0.12]
    assert len(th.calibrated_distributions(target)) == 15
    assert all(
        th.is_calibrated(target, q) and th.gap("linear", target, q) >= 0 for q in th.calibrated_distributions(target)
    )


def test_example_2_pinsker(rng):
    for p, q in rng.dirichlet(np.ones(4), (200, 2)):
        assert th.kl_divergence(p, q) == pytest.approx(stats.entropy(p, q))
        assert th.gap("log", p, q) >= th.strong_properness("log", 4, th.l1_distance(p, q)).value


def test_example_3_linear_can_rank_a_distant_calibrated_model_first():
    m, half = 2500, 100_000
    p = np.concatenate(([0.27, 0.23], np.full(half, 0.5 / half), np.zeros(half)))
    q = th.coarsen(p, [[0, 1], range(2, len(p))])
    assert th.is_calibrated(p, q) and th.l1_distance(p, q) > 0.5
    counts = np.random.default_rng(0).multinomial(m, [0.27, 0.23, 0.5], 400_000)
    assert np.mean(counts @ (p - q)[:3] < 0) == pytest.approx(0.0022, abs=4e-4)


def test_example_4_log_loss_does_not_concentrate_without_calibration(rng):
    p, q = np.full(10_000, 1e-4), np.append(0, np.full(9999, 1 / 9999))
    assert th.expected_loss("log", p, q) == math.inf
    assert np.mean([q[rng.integers(10_000, size=100)].all() for _ in range(200)]) > 0.95


def test_example_5_divergences(rng):
    p, q = rng.dirichlet(np.ones(5), 2)
    assert th.bregman_divergence(lambda u: -u @ np.log(u), p, q) == pytest.approx(th.kl_divergence(p, q), rel=1e-6)
    assert th.bregman_divergence(lambda u: 0.5 - u @ u / 2, p, q, np.negative) == pytest.approx(
        th.gap("quadratic", p, q)
    )
    assert th.expected_loss(th.proper_loss(lambda u: (u**0.7).sum()), p, q) == pytest.approx(
        th.expected_loss("power:0.3", p, q)
    )
    with pytest.raises(cb.CalibrantError, match="not concave"):
        th.proper_loss(lambda u: u @ u)(q)


def test_propositions_2_and_3_quadratic_loss_is_weak_in_l1():
    size = 1000
    left, uniform = np.repeat([2 / size, 0], size // 2), np.full(size, 1 / size)
    assert th.gap("quadratic", left, left[::-1]) == pytest.approx(2 / size)
    assert th.gap("quadratic", left, uniform) == pytest.approx(th.strong_properness_constant("quadratic", size) / 2)


@pytest.mark.parametrize("name", ["log", "quadratic", "inverse-root", "power:0.2"])
def test_strong_properness_constants_hold_and_are_attained(name, rng):
    for norm, order in (("l1", 1), ("l2", 2)):
        beta = th.strong_properness_constant(name, 3, norm)
        assert all(
            th.gap(name, p, q) >= beta * np.linalg.norm(p - q, order) ** 2 / 2 * (1 - 1e-9)
            for p, q in rng.dirichlet(np.ones(3), (300, 2))
        )
        near = 2 * th.gap(name, [0.501, 0.499], [0.5, 0.5]) / np.linalg.norm([1e-3, 1e-3], order) ** 2
        assert near == pytest.approx(th.strong_properness_constant(name, 2, norm), rel=1e-3)


def test_the_checker():
    square = of_z(np.square)
    p, q = th.check_loss(square).calibrated_proper.counterexample
    assert th.is_calibrated(p, q) and th.gap(square, p, q) < 0
    linear = th.check_loss(cb.Loss("own", lambda logprob: -np.exp(logprob)), 100)
    assert linear.calibrated_proper and linear.strongly_proper and linear.concentrating
    assert th.gap("linear", *linear.proper.counterexample) < 0
    assert (linear.C, linear.D, linear.c) == pytest.approx((0.02, 1, 0.385), rel=2e-3)
    assert "not proof" in str(linear)
    assert th.check_loss("log").proper and not th.check_loss("inverse-sqrt").concentrating
    assert not th.check_loss(of_z(np.asarray)).strongly_proper
