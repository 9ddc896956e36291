"""The spectrum of a model that can only sample and score, by importance sampling.

See docs/methods.md#a-sampled-spectrum.
"""

import math
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array, Seed, independent_rng
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_integer, quote
from calibrant._core.spectrum import Spectrum, count_into_cells
from calibrant._models.protocols import Model, Outcomes, SamplingModel, log_probs

REPLICATES = 32  # independent estimates of the spectrum, whose spread gives its error
DEFAULT_SAMPLES = 100_000
_TEMPERATURES = (1.3, 1.8)


def sample_and_score(model: SamplingModel, n: int, rng: np.random.Generator) -> tuple[Outcomes, Array]:
    """Return `n` of a model's draws with their log-probabilities. Refuse a model that contradicts itself."""
    outcomes = model.sample(n, rng=rng)
    logprob = log_probs(model, outcomes)
    if len(logprob) != n:
        raise CalibrantError(f"{type(model).__name__}.sample({n}) gave {len(logprob)} outcomes; it must give {n}")
    if logprob.min() == -np.inf:
        example = quote(outcomes[int(np.argmin(logprob))])
        raise CalibrantError(f"the model sampled {example} but gives it probability 0; sample and log_prob must agree")
    return outcomes, logprob


def sampled_spectrum(
    model: Model, sampler: SamplingModel, samples: int = DEFAULT_SAMPLES, *, rng: Seed = 0, tempered: bool = True
) -> Spectrum:
    """Estimate the number of outcomes in each cell by weighting each draw x from a proposal m by 1 / m(x).

    The proposal is `sampler` or, where that has `tempered`, an even mixture of it and flatter versions. The share of
    `sampler` keeps every weight bounded. `sampler` is the model itself, unless that is slow to sample.
    """
    check_integer("samples", samples, 4 * REPLICATES, MAX_SAMPLES)
    generator = independent_rng(rng)
    components = [sampler]
    if tempered and hasattr(sampler, "tempered"):
        components += map(sampler.tempered, _TEMPERATURES)
    draws_each = samples // (len(components) * REPLICATES) * REPLICATES
    parts = []
    for component in components:
        outcomes, own_logprob = sample_and_score(component, draws_each, generator)
        parts.append(
            [own_logprob if other is component else log_probs(other, outcomes) for other in (model, *components)]
        )
    logprob: Array = np.concatenate(parts, axis=1)  # a row for the model, and then one for each component
    log_proposal = np.logaddexp.reduce(logprob[1:], axis=0) - math.log(len(components))
    return spectrum_from_draws(logprob[0], log_proposal, draws_each=draws_each, rng=generator)


def spectrum_from_draws(logprob: Array, log_proposal: Array, *, draws_each: int, rng: np.random.Generator) -> Spectrum:
    """Return the spectrum that is estimated from draws' log-probabilities under the model and under the proposal.

    The draws come in consecutive runs of `draws_each`, one for each component of the proposal.
    """
    # A sampler may return its draws sorted, so each component's are assigned to the replicates at random.
    replicates = [rng.permutation(draws_each) % REPLICATES for _ in range(len(logprob) // draws_each)]
    log_weights = -log_proposal - math.log(len(logprob) / REPLICATES)
    grid = count_into_cells(logprob, log_weights, np.concatenate(replicates), REPLICATES)
    return Spectrum(replace(grid, folded=True), bounded=False, draws=draws_each)
