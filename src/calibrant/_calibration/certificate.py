"""A certificate's confidence limits, and the pilot sample that places its groups (docs/methods.md#certificate)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibrant._base.arrays import Array
from calibrant._stats.proportions import clopper_pearson

PILOT_SHARE = 0.1  # of the draws
_TAIL_GROUP_NATS = 2.0
_MAX_TAIL_MASS = 0.05
_MAX_TAIL_GROUPS = 48
_BUCKET_CHOICES = (256, 181, 128, 90, 64, 45, 32, 26, 21, 17, 14, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)
_SIMULATIONS = 100


def assign_groups(edges: Array, surprisal: Array) -> Array:
    """Return each surprisal's group. Group j holds edges[j - 1] <= s < edges[j], and the last holds all the rest."""
    return np.asarray(np.searchsorted(edges, surprisal, side="right"))


@dataclass(frozen=True, eq=False)
class MassLimits:
    """Simultaneous confidence limits on the groups' true masses, and the masses that the new model gives them.

    In a certificate, every group has at least 1 - alpha1 times its true mass, and those with more than 1 + alpha1 times
    it hold at most alpha2 in all.
    """

    low: Array
    high: Array
    mass: Array

    @classmethod
    def of(cls, counts: Array, delta: float) -> Self:
        """Return Clopper-Pearson limits from counts that have the groups on their last axis.

        The masses are in proportion to the upper limits, which makes alpha1 least.
        """
        low, high = clopper_pearson(counts, counts.sum(axis=-1, keepdims=True), delta / (2 * counts.shape[-1]))
        return cls(low, high, high / high.sum(axis=-1, keepdims=True))

    @property
    def shortfall(self) -> Array:
        """The largest share by which a group's mass may fall short of its true mass, and so the least alpha1."""
        return np.asarray(((self.high - self.mass) / np.where(self.high > 0, self.high, 1)).max(axis=-1, initial=0.0))

    def alpha2(self, alpha1: float) -> Array:
        """Return the mass of the groups that may have more than 1 + alpha1 times their true mass."""
        return np.asarray(np.where(self.mass > (1 + alpha1) * self.low, self.mass, 0.0).sum(axis=-1))

    def certifies(self, alpha1: float, alpha2: float) -> bool:
        """Return whether these limits support both alphas, in every row if there are several."""
        return bool(((self.shortfall <= alpha1) & (self.alpha2(alpha1) <= alpha2)).all())

    def balanced_alpha1(self) -> float:
        """Return the alpha1 that makes the larger of the two alphas least."""
        least = float(self.shortfall)
        # alpha2 drops where alpha1 passes a group's excess over its lower limit, so try just above each.
        excess = (self.mass[self.low > 0] / self.low[self.low > 0] - 1) * (1 + 1e-9) + 1e-15
        candidates = [least, *excess[(excess > least) & (excess < 1)].tolist()]
        return min(candidates, key=lambda alpha1: (max(alpha1, self.alpha2(alpha1)), alpha1))


@dataclass(frozen=True, eq=False)
class Pilot:
    """The draws that are set aside to place the groups, as distinct surprisals in order, with their weights.

    In its methods, `draws` is the number of other draws, from which the groups will be certified.
    """

    surprisal: Array
    weight: Array
    max_surprisal: float  # the largest finite surprisal in the domain, or inf if that is not known

    @classmethod
    def of(cls, surprisal: Array, weight: Array, max_surprisal: float) -> Self:
        values, index = np.unique(surprisal[weight > 0], return_inverse=True)
        return cls(values, np.bincount(index, weight[weight > 0]), max_surprisal)

    def place_edges(self, buckets: int, draws: float, alpha2: float = 1.0) -> Array:
        """Return the edges of up to `buckets` groups of about equal mass, and then those of a tail.

        One wide last group would spread its mass over very unlikely outcomes, so the tail is cut every two nats. Its
        groups are too light to certify and are charged to alpha2, so with few draws they are fewer and wider.
        """
        finite = np.isfinite(self.surprisal)
        values = self.surprisal[finite]
        if not len(values):
            return np.empty(0)
        tail_mass = min(alpha2 / 2, _MAX_TAIL_MASS)
        edges = _equal_mass_edges(values, self.weight[finite], buckets, min(tail_mass, 0.5 / buckets))
        end = min(self.max_surprisal, values[-1] + (values[-1] - edges[-1]) / 2 + 2 * _TAIL_GROUP_NATS)
        # Even an empty group costs about 7 / draws.
        tail_groups = math.floor(min((end - edges[-1]) / _TAIL_GROUP_NATS, tail_mass * draws / 30, _MAX_TAIL_GROUPS))
        if tail_groups > 0:
            # Widths grow from two nats just fast enough to reach the end.
            steps = np.arange(1, tail_groups + 1)
            stretch = max(end - edges[-1] - _TAIL_GROUP_NATS * (tail_groups + 1), 0) / (tail_groups + 1) ** 3
            edges = np.append(edges, edges[-1] + _TAIL_GROUP_NATS * steps + stretch * steps**3)
        return np.asarray(edges[edges <= self.max_surprisal])

    def can_certify(self, edges: Array, draws: float, alphas: tuple[float, float], *, delta: float) -> bool:
        """Return whether, going by the pilot, the other draws would almost surely certify these groups."""
        observed = np.bincount(assign_groups(edges, self.surprisal), self.weight, len(edges) + 2)
        if not MassLimits.of(observed / observed.sum() * draws, delta).certifies(*alphas):
            return False
        rng = np.random.default_rng(0)
        simulated = rng.multinomial(int(draws), rng.dirichlet(observed + 0.1, _SIMULATIONS))
        return MassLimits.of(simulated, delta).certifies(*alphas)

    def finest_edges(self, draws: float, alphas: tuple[float, float], delta: float) -> Array | None:
        """Return the edges of the finest groups that can be certified at these alphas, if any can."""
        for buckets in _BUCKET_CHOICES:
            edges = self.place_edges(buckets, draws, alphas[1])
            if self.can_certify(edges, draws, alphas, delta=delta):
                return edges
        return None


def _equal_mass_edges(values: Array, weights: Array, buckets: int, tail_share: float) -> Array:
    """Return the upper edges of groups that share evenly all but the last `tail_share` of the weight."""
    cumulative = np.cumsum(weights)
    body = cumulative[-1] * (1 - tail_share)
    cuts = []
    covered = 0.0
    while covered < body * (1 - 1e-9):
        # A heavy outcome overfills its group, and then the rest is shared among fewer.
        groups_left = max(int((body - covered) / body * buckets + 0.25), 1)
        cuts.append(int(np.searchsorted(cumulative, covered + (body - covered) / groups_left * (1 - 1e-12))))
        covered = cumulative[cuts[-1]]
    next_values = np.append(values[1:], values[-1] + _TAIL_GROUP_NATS)
    return np.asarray(np.minimum((values[cuts] + next_values[cuts]) / 2, values[cuts] + _TAIL_GROUP_NATS / 2))


def draws_needed(buckets: int, alphas: tuple[float, float], delta: float) -> int:
    """Return about how many draws in all certify these alphas with this many buckets, for a target with a long tail."""
    quantiles = np.arange(1, 20_001) / 20_001
    surprisal = -4 * np.log1p(-quantiles)
    draws = 100.0
    while draws < 1e15:
        pilot = Pilot(surprisal, np.full(len(surprisal), draws * PILOT_SHARE / len(surprisal)), math.inf)
        others = draws * (1 - PILOT_SHARE)
        if pilot.can_certify(pilot.place_edges(buckets, others, alphas[1]), others, alphas, delta=delta):
            break
        draws *= 1.15
    return int(float(f"{draws * 1.15:.2g}"))
