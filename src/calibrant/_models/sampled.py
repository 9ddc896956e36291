"""The spectrum of a model that can only sample and score, by importance sampling.

See docs/methods.md#a-sampled-spectrum.
"""

import math
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array, Seed, own_stream
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_whole, quote
from calibrant._core.spectrum import Spectrum, tally
from calibrant._models.protocols import Model, Outcomes, Samples, can_temper, log_probs

ESTIMATES = 32
DEFAULT_SAMPLES = 100_000
_TEMPERATURES = (1.3, 1.8)


def draw(model: Samples, n: int, rng: np.random.Generator) -> tuple[Outcomes, Array]:
    outcomes = model.sample(n, rng=rng)
    logprob = log_probs(model, outcomes)
    if len(logprob) != n:
        raise CalibrantError(f"{type(model).__name__}.sample({n}) gave {len(logprob)} outcomes; it must give {n}")
    if logprob.min() == -np.inf:
        odd = quote(outcomes[int(np.argmin(logprob))])
        raise CalibrantError(f"the model sampled {odd} but gives it probability 0; sample and log_prob must agree")
    return outcomes, logprob


def sampled_spectrum(
    model: Model, base: Samples, samples: int = DEFAULT_SAMPLES, rng: Seed = 0, *, tempered: bool = True
) -> Spectrum:
    """Estimate each cell's size as the mean of 1 / m(x) over draws from a proposal m, in independent batches.

    The proposal is `base` or, where it has `tempered`, an even mixture of it and flatter versions. Its own share keeps
    every weight bounded. `base` is the model itself, unless that is slow to sample.
    """
    check_whole("samples", samples, 4 * ESTIMATES, MOST_SAMPLES)
    generator = own_stream(rng)
    parts = [base, *map(base.tempered, _TEMPERATURES)] if tempered and can_temper(base) else [base]
    each = samples // (len(parts) * ESTIMATES) * ESTIMATES
    scores = []
    for part in parts:
        outcomes, own = draw(part, each, generator)
        scores.append([own if other is part else log_probs(other, outcomes) for other in (model, *parts)])
    logprob: Array = np.concatenate(scores, axis=1)
    return weighted_spectrum(
        logprob[0], np.logaddexp.reduce(logprob[1:], axis=0) - math.log(len(parts)), each, generator
    )


def weighted_spectrum(logprob: Array, proposal: Array, own_draws: int, rng: np.random.Generator) -> Spectrum:
    """From draws' log-probabilities under the model and the proposal, each component's draws being consecutive."""
    # A sampler may return its draws sorted, so each component's are dealt to the batches at random.
    deals = [rng.permutation(own_draws) % ESTIMATES for _ in range(len(logprob) // own_draws)]
    grid = tally(logprob, -proposal - math.log(len(logprob) / ESTIMATES), np.concatenate(deals), ESTIMATES)
    return Spectrum(replace(grid, folded=True), bounded=False, draws=own_draws)
