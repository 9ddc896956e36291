import pickle

import mpmath as mp
import numpy as np
import pytest

import calibrant as cb
from calibrant._core.losses import list_loss_names, loss as find_loss

# Each loss as a function of q, in 600-digit arithmetic.
REFERENCE = {
    "log": lambda q: -mp.log(q),
    "loglog": lambda q: mp.log(-mp.log(q)),
    "shifted-loglog": lambda q: mp.log(1 - mp.log(q)),
    "squared-log": lambda q: mp.log(mp.e**2 / q) ** 2,
    "linear": lambda q: -q,
    "root": lambda q: -mp.sqrt(q),
    "inverse-sqrt": lambda q: 1 / mp.sqrt(q),
    "log-power:0.5": lambda q: mp.sqrt(-mp.log(q)),
    "box-cox:0.25": lambda q: (1 - q**0.25) * 4,
    "box-cox:-0.25": lambda q: (q**-0.25 - 1) * 4,
    "tailr:0.25": lambda q: -mp.log(0.25 + 0.75 * q) / 0.75,
}


def test_every_local_loss_has_a_reference():
    assert {name for name in list_loss_names() if not find_loss(name).power_sum_term} <= REFERENCE.keys()


@pytest.mark.parametrize("name", REFERENCE)
@pytest.mark.parametrize("surprisal", [1e-9, 0.3, 7.0, 200.0, 1e6])
def test_values_and_derivatives_match_high_precision(name, surprisal):
    with mp.workdps(200):
        value = REFERENCE[name](mp.exp(-surprisal))
        slope = mp.diff(lambda logprob: REFERENCE[name](mp.exp(logprob)), -surprisal)
    assert cb.loss(name)(-surprisal) == pytest.approx(float(value), rel=1e-12, abs=1e-300)
    assert cb.loss(name).derivative(-surprisal) == pytest.approx(float(slope), rel=1e-12, abs=1e-300)


@pytest.mark.parametrize(
    ("name", "at_zero", "at_one"),
    [
        ("log", np.inf, 0),
        ("loglog", np.inf, -np.inf),
        ("shifted-loglog", np.inf, 0),
        ("squared-log", np.inf, 4),
        ("linear", 0, -1),
        ("root", 0, -1),
        ("inverse-sqrt", np.inf, 1),
        ("log-power:0.5", np.inf, 0),
        ("box-cox:0.25", 4, 0),
    ],
)
def test_both_ends(name, at_zero, at_one):
    assert cb.loss(name)([-np.inf, 0.0]).tolist() == [at_zero, at_one]
    assert (cb.loss(name).derivative([-np.inf, 0.0]) <= 0).all()


def test_a_loss_of_ones_own_is_evaluated_like_a_built_in_one(rng):
    own = cb.Loss("own", lambda logprob: -np.exp(logprob / 2))
    scores = cb.from_logits(rng.normal(size=(2000, 20)), rng.integers(20, size=2000))
    found = cb.evaluate(scores, losses=[own, "root"]).models["model"].losses
    assert vars(found["own"].calibrated) == pytest.approx(vars(found["root"].calibrated), rel=1e-6)


@pytest.mark.parametrize("name", ["nope", "box-cox", "box-cox:x", "box-cox:-1", "log-power:2", "power:1", "log:2"])
def test_bad_names_are_refused(name):
    with pytest.raises(cb.CalibrantError, match="loss"):
        cb.loss(name)


def test_bad_arguments_are_refused():
    with pytest.raises(cb.CalibrantError, match=r"logprob\[1\]"):
        cb.loss("log")([-1, 0.5])
    with pytest.raises(cb.CalibrantError, match="every outcome"):
        cb.loss("quadratic")(-1.0)


def test_built_in_losses_pickle():
    assert pickle.loads(pickle.dumps(cb.loss("box-cox:0.5")))(-2.0) == cb.loss("box-cox:0.5")(-2.0)
