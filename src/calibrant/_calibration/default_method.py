"""The practical method: a pilot designs the groups, and Clopper-Pearson limits on the other draws certify them.

See docs/methods.md#certificate.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_fraction, check_whole
from calibrant._calibration.certificate import Limits, Pilot, draws_needed
from calibrant._calibration.counting import group_of, log_strings
from calibrant._calibration.groupings import Counted, Grouping, Listed, Sampled, padded_sizes
from calibrant._calibration.model import CalibratedModel, Repair
from calibrant._core.totals import Certificate

PILOT_SHARE = 0.1
_DRAWS_PER_BUCKET = 50
_USUAL_BUCKETS = 10
_NUDGE = 1e-11


@dataclass(frozen=True)
class CertificateRequest:
    buckets: int | None
    alpha1: float | None
    alpha2: float | None
    delta: float
    max_length: int | None
    domain_size: int | None
    samples: int
    rng: np.random.Generator

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and name != "rng":
                check = check_fraction if name in ("alpha1", "alpha2", "delta") else check_whole
                check(name, value)
        check_whole("samples", self.samples, most=MOST_SAMPLES)
        if (self.alpha1 is None) != (self.alpha2 is None) or (self.alpha1 and self.buckets):
            raise CalibrantError("give either buckets, or both alpha1 and alpha2")
        if self.max_length and (self.domain_size or self.max_length > 100_000):
            raise CalibrantError("give either a max_length of at most 100,000 or a domain_size")

    @property
    def alphas(self) -> tuple[float, float] | None:
        return (self.alpha1, self.alpha2) if self.alpha1 and self.alpha2 else None

    @property
    def log_domain(self) -> float | None:
        if self.max_length:
            return log_strings(self.max_length)
        return math.log(self.domain_size) if self.domain_size else None


def _design(pilot: Pilot, draws: float, total: float, request: CertificateRequest, delta: float) -> Array:
    """The edges. `draws` is the number left for certifying, or inf for a target known exactly."""
    if request.alphas and math.isfinite(draws):
        edges = pilot.edges_for(draws, *request.alphas, delta) if len(pilot.weight) else None
        # With enough data for one group only, the uniform distribution would be certified, and be of no use.
        if edges is None or (
            len(edges) < 2 < len(pilot.weight)
            and not pilot.supports(pilot.edges(2, draws, request.alphas[1]), draws, *request.alphas, delta)
        ):
            raise _too_few(total, request.alphas, delta)
        return edges
    buckets = request.buckets or (round(min(max(draws ** (1 / 3) / 1.5, 2), 128)))
    if math.isfinite(draws) and total < _DRAWS_PER_BUCKET * buckets:
        raise CalibrantError(
            f"{total:,.0f} samples are too few for {buckets} buckets; "
            f"give at least {_DRAWS_PER_BUCKET * buckets:,}, or ask for fewer buckets"
        )
    return pilot.edges(buckets, draws)


def _too_few(total: float, alphas: tuple[float, float], delta: float) -> CalibrantError:
    least, usual = (draws_needed(count, *alphas, delta, PILOT_SHARE) for count in (2, _USUAL_BUCKETS))
    return CalibrantError(
        f"{total:,.0f} samples cannot certify alpha1 = {alphas[0]:g} and alpha2 = {alphas[1]:g}. About "
        f"{max(least, int(total * 1.5)):,} would with 2 buckets, and {max(usual, int(total * 2)):,} with "
        f"{_USUAL_BUCKETS}"
    )


def _sizes(grouping: Grouping, request: CertificateRequest, delta: float) -> tuple[Array, Array, Array | None]:
    """Each group's log size as certified and as estimated, and the surprisals of any draws taken to find them."""
    if isinstance(grouping, Listed):
        exact = log(np.bincount(grouping.members, minlength=len(grouping.edges) + 1))
        return exact, exact, None
    if isinstance(grouping, Counted):
        return grouping.counts.log_sizes, grouping.counts.log_sizes, None
    _, own = grouping.own_draws(request.samples, request.rng)
    return *padded_sizes(own, grouping.edges, delta, request.log_domain), own


def _parted(levels: Array) -> Array:
    """Groups of equal value would merge into one level, so ties are lowered by a hair."""
    levels = levels.copy()
    order = [j for j in np.argsort(-levels) if np.isfinite(levels[j])]
    for above, below in pairwise(order):
        levels[below] = min(levels[below], levels[above] - _NUDGE * max(abs(levels[above]), 1))
    return levels


def by_counting(
    grouping: Grouping, surprisal: Array, before: Array, weights: Array, exact: bool, request: CertificateRequest
) -> CalibratedModel:
    """Calibrate from the data's surprisals: those that decide groups, and the model's own `before`."""
    sampled, total = isinstance(grouping, Sampled), weights.sum()
    design = weights if exact else request.rng.binomial(weights.astype(np.int64), PILOT_SHARE)
    weights = weights if exact else weights - design
    listed = grouping.listing.logprob if isinstance(grouping, Listed) else None
    deepest = math.inf if listed is None else -float(listed.min(initial=0.0, where=listed > -np.inf))
    delta = request.delta / 2 if sampled and not exact else request.delta  # half each for the sizes and the masses
    edges = _design(Pilot.of(surprisal, design, deepest), math.inf if exact else weights.sum(), total, request, delta)
    while not grouping.fits(edges):
        edges = edges[:-1]
    if listed is not None and listed.min() == -np.inf:
        edges = np.append(edges, np.inf)
    grouping = replace(grouping, edges=edges)
    log_sizes, estimates, own = _sizes(grouping, request, delta)

    group = group_of(edges, surprisal)
    tallies = np.bincount(group, weights, len(edges) + 1)
    used = (log_sizes > -np.inf) | (tallies > 0)
    log_sizes = np.where(used & (log_sizes == -np.inf), 0.0, log_sizes)
    shares = tallies[used] / tallies.sum()
    limits = Limits(shares, shares, shares) if exact else Limits.of(tallies[used], delta)
    levels = np.full(len(used), -np.inf)
    levels[used] = log(limits.mass) - log_sizes[used]
    levels = _parted(levels)
    slack = float(np.max(1 - np.exp(levels[used] + log_sizes[used])[limits.mass > 0] / limits.mass[limits.mass > 0]))
    if grouping.rescaled:
        limits = replace(limits, low=np.append(limits.low[:-1], 0.0))
    alpha1 = request.alphas[0] if request.alphas else limits.balanced()
    shortfall, alpha2 = float(limits.shortfall) + slack, float(limits.alpha2(alpha1))
    if request.alphas and (shortfall > alpha1 or alpha2 > request.alphas[1]):
        raise _too_few(total, request.alphas, delta)
    certificate = Certificate(
        max(alpha1, shortfall),
        alpha2,
        0.0 if exact and not sampled else request.delta,
        shortfall,
        math.inf if grouping.rescaled else float(np.logaddexp.reduce(log_sizes)),
        uncovered=float(limits.high[-1]) if grouping.rescaled else 0.0,
        padding=max(1 - float(np.exp(levels + estimates).sum()), 0.0) if sampled else 0.0,
    )

    # A draw's own count raised its group's mass, so that is taken back before the draw is judged.
    left_out = np.zeros(len(used))
    if not exact:
        fewer = Limits.of(np.maximum(tallies[used] - np.eye(used.sum()), 0), delta)
        left_out[used] = np.log(fewer.mass.diagonal() / limits.mass)
    after = -grouping.apply(levels + left_out, surprisal)
    losses = (float(np.average(values[weights > 0], weights=weights[weights > 0])) for values in (before, after))
    repair = Repair(int(used.sum()), distance_moved(grouping, levels, own, certificate.padding, request), *losses)
    return CalibratedModel(grouping, levels, log_sizes, certificate, repair)


def distance_moved(
    grouping: Grouping, levels: Array, own: Array | None, padding: float, request: CertificateRequest
) -> float:
    """The l1 distance moved: twice the mass that the old model lost, less what went to padding."""
    if isinstance(grouping, Listed):
        return float(np.abs(np.exp(levels)[grouping.members] - np.exp(grouping.listing.logprob)).sum())
    if own is None:
        outcomes, own = grouping.own_draws(min(request.samples, 50_000), request.rng)
        new = grouping.apply(levels, grouping.surprisal(outcomes))
    else:
        new = grouping.apply(levels, own)
    return float(2 * np.mean(1 - np.exp(np.minimum(new + np.nan_to_num(own), 0.0))) - padding)
