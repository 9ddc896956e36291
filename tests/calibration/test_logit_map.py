"""Maps of a conditional model's logits."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import log_softmax
from worlds import draw_rows

import calibrant as cb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def world(rng):
    logprob = log_softmax(rng.normal(size=(12_000, 300)) * 2, axis=1)
    return logprob, draw_rows(logprob, rng)


def held_out(mapping, logits, targets):
    return -cb.from_logits(mapping(logits[6000:]), targets[6000:]).logprob.mean()


def test_a_map_undoes_a_temperature(world):
    logprob, targets = world
    simple = cb.LogitMap.fit(logprob[:6000] / 0.7, targets[:6000], temperature_only=True)
    assert simple.slopes == pytest.approx((0.7,), abs=0.02)
    mapping = cb.LogitMap.fit((logprob[at : at + 1000] / 0.7, targets[at : at + 1000]) for at in range(0, 6000, 1000))
    assert held_out(mapping, logprob / 0.7, targets) == pytest.approx(held_out(np.asarray, logprob, targets), abs=0.005)
    assert (np.argsort(mapping(logprob[:50])) == np.argsort(logprob[:50])).all()


@pytest.mark.parametrize("below", [None, np.exp(-5)])
def test_a_map_mends_a_tail_that_temperature_cannot(world, below):
    logprob, targets = world
    bent = logprob + 2 * np.minimum(logprob + 5, 0)
    mapping, simple = (
        cb.LogitMap.fit(bent[:6000], targets[:6000], **options)
        for options in ({"below": below}, {"temperature_only": True})
    )
    assert held_out(mapping, bent, targets) < min(
        held_out(simple, bent, targets) - 0.02, held_out(np.asarray, logprob, targets) + 0.015
    )
    assert below is None or mapping.slopes[0] == 1


def test_a_map_gives_the_same_on_tensors(rng):
    torch = pytest.importorskip("torch")
    mapping, logits = cb.LogitMap((0.0, 2.0, 5.0), (1.2, 0.5, 2.0)), rng.normal(size=(4, 50)) * 3
    logits[:, 0] = -np.inf
    np.testing.assert_allclose(mapping(torch.tensor(logits)).numpy(), mapping(logits))


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 130, 2500]),
    scale=st.sampled_from([0.1, 5, 200]),
    knots=st.integers(1, 17),
    masked=st.booleans(),
    extra=st.booleans(),
)
def test_the_fused_map_matches_interpolation(seed, size, scale, knots, masked, extra):
    rng = np.random.default_rng(seed)
    starts, slopes = np.append(0, rng.uniform(0.1, 3, knots - 1).cumsum()), rng.lognormal(0, 0.5, knots)
    biases, floor = (rng.normal(size=size), 1e-7) if extra else (0, 0)
    logits = rng.normal(size=(3, size)) * scale
    logits[:, : size // 2 * masked] = -np.inf
    surprisal = np.minimum(-log_softmax(logits, axis=1), -np.log(floor) if floor else np.inf)
    heights = np.interp(surprisal, starts, np.append(0, (np.diff(starts) * slopes[:-1]).cumsum()))
    wanted = log_softmax(biases - heights - slopes[-1] * np.maximum(surprisal - starts[-1], 0), axis=1)
    wanted = np.log(floor + (1 - floor * size) * np.exp(wanted)) if floor else wanted
    mapping = cb.LogitMap(tuple(starts), tuple(slopes), biases=tuple(biases) if extra else None, floor=floor or None)
    np.testing.assert_allclose(mapping(np.asfortranarray(logits)), wanted, rtol=1e-12, atol=1e-12)
    torch = pytest.importorskip("torch")
    for gradient in (False, True):
        found = mapping(torch.tensor(logits, dtype=torch.float32, requires_grad=gradient))
        assert (found.dtype, found.requires_grad) == (torch.float32, gradient)
        np.testing.assert_allclose(found.detach(), wanted, rtol=1e-5, atol=1e-5 * max(scale, 1))


def test_a_map_goes_by_a_data_frames_names_and_refuses_what_it_cannot_mend(rng):
    pd = pytest.importorskip("pandas")
    logits = pd.DataFrame(rng.normal(size=(600, 3)), columns=["elm", "fir", "oak"])
    labels = (logits.to_numpy() + np.array([1, 0, -1]) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    mapping = cb.LogitMap.fit(logits, labels, class_bias=True)
    assert mapping(logits[["oak", "fir", "elm"]])[:, ::-1] == pytest.approx(mapping(logits.to_numpy()))
    probabilities = pd.DataFrame(np.exp(mapping(logits)), columns=logits.columns)
    scores = cb.from_probabilities(probabilities[["oak", "elm", "fir"]], ["elm"] * 600, classes=mapping.classes)
    assert scores.logprob == pytest.approx(np.log(probabilities["elm"]))
    with pytest.raises(cb.CalibrantError, match="probabilities"):
        mapping(probabilities[:2])
    with pytest.raises(cb.CalibrantError, match="same class"):
        cb.LogitMap.fit(logits, np.zeros(600, int), class_bias=True)
