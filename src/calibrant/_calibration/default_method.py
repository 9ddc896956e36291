"""The default method: a pilot sample places the groups, and Clopper-Pearson limits on the other draws certify them.

See docs/methods.md#certificate.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_fraction, check_integer
from calibrant._calibration.certificate import PILOT_SHARE, MassLimits, Pilot, assign_groups, draws_needed
from calibrant._calibration.gain import estimate_gain
from calibrant._calibration.groupings import (
    CountedGrouping,
    Grouping,
    ListedGrouping,
    SampledGrouping,
    estimate_log_sizes,
)
from calibrant._calibration.model import CalibratedModel, Repair
from calibrant._calibration.string_counts import log_string_count
from calibrant._core.totals import Certificate

_MIN_DRAWS_PER_BUCKET = 50
_TYPICAL_BUCKETS = 10
_TIE_GAP = 1e-11  # relative


@dataclass(frozen=True, kw_only=True)
class CertificateRequest:
    """The validated arguments of `calibrate` for a model of whole outcomes."""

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
                check = check_fraction if name in ("alpha1", "alpha2", "delta") else check_integer
                check(name, value)
        check_integer("samples", self.samples, most=MAX_SAMPLES)
        if (self.alpha1 is None) != (self.alpha2 is None) or (self.alpha1 and self.buckets):
            raise CalibrantError("give either buckets, or both alpha1 and alpha2")
        if self.max_length and (self.domain_size or self.max_length > 100_000):
            raise CalibrantError("give either a max_length of at most 100,000 or a domain_size")

    @property
    def alphas(self) -> tuple[float, float] | None:
        return (self.alpha1, self.alpha2) if self.alpha1 and self.alpha2 else None

    @property
    def log_domain(self) -> float | None:
        """The log of the number of possible outcomes, if the user bounded it."""
        if self.max_length:
            return log_string_count(self.max_length)
        return math.log(self.domain_size) if self.domain_size else None


def calibrate_by_default_method(
    grouping: Grouping, surprisal: Array, weights: Array, *, losses: Array, exact: bool, request: CertificateRequest
) -> CalibratedModel:
    """Return the calibrated model, with its certificate.

    Args:
        grouping: The kind of groups, as yet without edges.
        surprisal: What decides the group of each outcome of the data. A counted grouping has rounded it.
        weights: The outcomes' counts or, if `exact`, their true probabilities.
        losses: The original model's log loss on each outcome.
        exact: Whether the target is known exactly, so that it needs no pilot sample and no confidence limits.
        request: The user's options.
    """
    is_sampled = isinstance(grouping, SampledGrouping)
    delta = request.delta / 2 if is_sampled and not exact else request.delta  # half each for the sizes and the masses
    total = weights.sum()
    if exact:
        pilot_weights = weights
        draws = math.inf
    else:
        pilot_weights = request.rng.binomial(weights.astype(np.int64), PILOT_SHARE)
        weights = weights - pilot_weights
        draws = weights.sum()
    pilot = Pilot.of(surprisal, pilot_weights, _max_surprisal(grouping))
    grouping = _with_edges(grouping, _choose_edges(pilot, request, draws=draws, total=total, delta=delta))
    log_sizes, estimated_log_sizes, base_surprisal = _find_log_sizes(grouping, request, delta)

    observed = np.bincount(assign_groups(grouping.edges, surprisal), weights, len(grouping.edges) + 1)
    used = (log_sizes > -np.inf) | (observed > 0)
    # A group that holds data has at least one outcome.
    log_sizes = np.where(used & (log_sizes == -np.inf), 0.0, log_sizes)
    shares = observed[used] / observed.sum()
    limits = MassLimits(shares, shares, shares) if exact else MassLimits.of(observed[used], delta)
    levels = np.full(len(used), -np.inf)
    levels[used] = log(limits.mass) - log_sizes[used]
    levels = _break_ties(levels)

    if grouping.rescaled:  # The last group is not made uniform, so all its mass is charged to alpha2.
        limits = replace(limits, low=np.append(limits.low[:-1], 0.0))
    alpha1 = request.alphas[0] if request.alphas else limits.balanced_alpha1()
    alpha2 = float(limits.alpha2(alpha1))
    shortfall = float(limits.shortfall) + _share_lost(limits.mass, np.exp(levels[used] + log_sizes[used]))
    if request.alphas and (shortfall > alpha1 or alpha2 > request.alphas[1]):
        raise _too_few_samples(total, request.alphas, delta)
    certificate = Certificate(
        alpha1=max(alpha1, shortfall),
        alpha2=alpha2,
        delta=0.0 if exact and not is_sampled else request.delta,
        shortfall=shortfall,
        log_domain_size=math.inf if grouping.rescaled else float(np.logaddexp.reduce(log_sizes)),
        uncovered=float(limits.high[-1]) if grouping.rescaled else 0.0,
        padding=max(1 - float(np.exp(levels + estimated_log_sizes).sum()), 0.0) if is_sampled else 0.0,
    )

    correction = np.zeros(len(used))
    if not exact:
        correction[used] = _leave_one_out_correction(observed[used], limits.mass, delta)
    new_losses = -grouping.calibrated_logprob(levels + correction, surprisal)
    held_out = weights > 0
    repair = Repair(
        groups=int(used.sum()),
        distance=l1_distance(grouping, levels, request, base_surprisal=base_surprisal, padding=certificate.padding),
        loss_before=float(np.average(losses[held_out], weights=weights[held_out])),
        loss_after=float(np.average(new_losses[held_out], weights=weights[held_out])),
        gain=estimate_gain(
            losses[held_out], new_losses[held_out], **{"probs" if exact else "counts": weights[held_out]}
        ),
    )
    return CalibratedModel(grouping, levels, log_sizes, certificate, repair)


def _max_surprisal(grouping: Grouping) -> float:
    """Return the largest finite surprisal in the domain, or inf if that is not known."""
    if not isinstance(grouping, ListedGrouping):
        return math.inf
    logprob = grouping.table.logprob
    return -float(logprob.min(initial=0.0, where=logprob > -np.inf))


def _choose_edges(pilot: Pilot, request: CertificateRequest, *, draws: float, total: float, delta: float) -> Array:
    """Return the groups' edges. Of `total` draws, `draws` are left for certifying; it is inf for an exact target."""
    alphas = request.alphas
    if alphas and math.isfinite(draws):
        edges = pilot.finest_edges(draws, alphas, delta) if len(pilot.weight) else None
        if edges is None:
            raise _too_few_samples(total, alphas, delta)
        # With enough data for one group only, the uniform distribution would be certified, and be of no use.
        is_one_group = len(edges) < 2 < len(pilot.weight)
        if is_one_group and not pilot.can_certify(pilot.place_edges(2, draws, alphas[1]), draws, alphas, delta=delta):
            raise _too_few_samples(total, alphas, delta)
        return edges
    # By default the number of buckets grows as the cube root of the draws, as a histogram's bins do, from 2 to 128.
    buckets = request.buckets or round(min(max(draws ** (1 / 3) / 1.5, 2), 128))
    if math.isfinite(draws) and total < _MIN_DRAWS_PER_BUCKET * buckets:
        raise CalibrantError(
            f"{total:,.0f} samples are too few for {buckets} buckets; "
            f"give at least {_MIN_DRAWS_PER_BUCKET * buckets:,}, or ask for fewer buckets"
        )
    return pilot.place_edges(buckets, draws)


def _too_few_samples(total: float, alphas: tuple[float, float], delta: float) -> CalibrantError:
    """Return the error for alphas that `total` draws cannot certify, which says about how many would."""
    least = max(draws_needed(2, alphas, delta), int(total * 1.5))
    typical = max(draws_needed(_TYPICAL_BUCKETS, alphas, delta), int(total * 2))
    return CalibrantError(
        f"{total:,.0f} samples cannot certify alpha1 = {alphas[0]:g} and alpha2 = {alphas[1]:g}. "
        f"About {least:,} would with 2 buckets, and {typical:,} with {_TYPICAL_BUCKETS}"
    )


def _with_edges(grouping: Grouping, edges: Array) -> Grouping:
    """Return the grouping with as many edges as fit in memory, and a group for a table's outcomes of probability 0."""
    while not grouping.fits_in_memory(edges):
        edges = edges[:-1]
    if isinstance(grouping, ListedGrouping) and grouping.table.logprob.min() == -np.inf:
        edges = np.append(edges, np.inf)
    return replace(grouping, edges=edges)


def _find_log_sizes(grouping: Grouping, request: CertificateRequest, delta: float) -> tuple[Array, Array, Array | None]:
    """Return each group's log size as certified and as estimated, and the surprisals of any draws that this took."""
    if isinstance(grouping, ListedGrouping):
        log_sizes = log(np.bincount(grouping.group_of_row, minlength=len(grouping.edges) + 1))
        return log_sizes, log_sizes, None
    if isinstance(grouping, CountedGrouping):
        return grouping.counts.log_sizes, grouping.counts.log_sizes, None
    _, surprisal = grouping.sample_base(request.samples, request.rng)
    upper, estimate = estimate_log_sizes(surprisal, grouping.edges, delta=delta, log_domain=request.log_domain)
    return upper, estimate, surprisal


def _break_ties(levels: Array) -> Array:
    """Return the levels with ties lowered very slightly, as groups of equal probability would count as one."""
    levels = levels.copy()
    order = [group for group in np.argsort(-levels) if np.isfinite(levels[group])]
    for above, below in pairwise(order):
        levels[below] = min(levels[below], levels[above] - _TIE_GAP * max(abs(levels[above]), 1))
    return levels


def _share_lost(intended: Array, actual: Array) -> float:
    """Return the largest share of its intended mass that any group lost to rounding or to breaking ties."""
    return float(np.max(1 - actual[intended > 0] / intended[intended > 0]))


def _leave_one_out_correction(counts: Array, masses: Array, delta: float) -> Array:
    """Return the change in each group's log mass without one of its draws, so that no draw is judged by its own fit."""
    without_one = MassLimits.of(np.maximum(counts - np.eye(len(counts)), 0), delta)
    return np.asarray(np.log(without_one.mass.diagonal() / masses))


def l1_distance(
    grouping: Grouping,
    levels: Array,
    request: CertificateRequest,
    *,
    base_surprisal: Array | None = None,
    padding: float = 0.0,
) -> float:
    """Return the l1 distance from the old model to the new: twice the mass that was lost, less what went to padding.

    Unless the model is a table, this takes its draws. `base_surprisal` has the surprisals of any that were made before.
    """
    if isinstance(grouping, ListedGrouping):
        return float(np.abs(np.exp(levels)[grouping.group_of_row] - np.exp(grouping.table.logprob)).sum())
    if base_surprisal is None:
        outcomes, base_surprisal = grouping.sample_base(min(request.samples, 50_000), request.rng)
        new_logprob = grouping.calibrated_logprob(levels, grouping.surprisal(outcomes))
    else:
        new_logprob = grouping.calibrated_logprob(levels, base_surprisal)
    log_ratio = new_logprob + np.nan_to_num(base_surprisal)
    return float(2 * np.mean(1 - np.exp(np.minimum(log_ratio, 0.0))) - padding)
