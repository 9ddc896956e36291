"""A test of whether a mean is below 0, which no larger value can make easier to pass (docs/methods.md#gates).

A t test is not like that: one very high value fails it, but one very low value widens its interval and fails it too.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from calibrant._base.arrays import Array
from calibrant._base.merging import Mergeable
from calibrant._stats.intervals import Level, score_reach
from calibrant._stats.skew import CentralMoments, small_sample_weight

# The test raises at most about t² of the lowest values, so this many on each side are enough up to a t of 8.
_EXTREMES = 64
_LARGEST = 1e100  # Values are limited to this size, so that an infinite one is a very large one, with a finite square.
_MAX_GROWTH = 1000  # More data than this many times the sample is not asked for.
# In a small sample, an unseen value is taken to be this many times the largest that was seen. It was chosen by
# simulation, to keep the level on lognormal data at the least cost on normal data.
_UNSEEN_PER_LARGEST_VALUE = 3.0


@dataclass(frozen=True, eq=False)
class Sample(Mergeable):
    """Independent values, of which the most extreme are kept one by one, and the others only as their moments."""

    extremes: Array  # sorted
    counts: Array  # how often each of those occurs
    middle: CentralMoments

    @classmethod
    def of(cls, values: Array, counts: Array | None = None) -> Sample:
        """Return the sample of values that each occur `counts` times, or else once."""
        counts = np.ones(len(values)) if counts is None else counts
        values = np.clip(values[counts > 0], -_LARGEST, _LARGEST)
        counts = counts[counts > 0]
        is_extreme = np.ones(len(values), bool)
        if len(values) > 2 * _EXTREMES:
            is_extreme[np.argpartition(values, (_EXTREMES, -_EXTREMES - 1))[_EXTREMES:-_EXTREMES]] = False
        order = np.flatnonzero(is_extreme)[np.argsort(values[is_extreme])]
        return cls(values[order], counts[order], CentralMoments.of(values[~is_extreme], counts[~is_extreme]))

    def merge(self, other: Sample, offset: int = 0) -> Sample:
        """Return the sample of both, which does not depend on their order."""
        both = Sample.of(np.concatenate((self.extremes, other.extremes)), np.concatenate((self.counts, other.counts)))
        return replace(both, middle=both.middle.merge(self.middle).merge(other.middle))

    def shift(self, amount: float) -> Sample:
        """Return the sample with this added to each value."""
        return Sample(self.extremes + amount, self.counts, replace(self.middle, mean=self.middle.mean + amount))

    def negate(self) -> Sample:
        """Return the sample of the negatives of the values."""
        middle = replace(self.middle, mean=-self.middle.mean, cubes=-self.middle.cubes)
        return Sample(-self.extremes[::-1], self.counts[::-1], middle)

    @property
    def largest(self) -> float:
        """The largest value, or 0 if none is positive."""
        return max(float(self.extremes[-1]), 0.0) if len(self.extremes) else 0.0

    @property
    def size(self) -> float:
        return float(self.middle.count + self.counts.sum())

    def tail_total(self) -> float:
        """Return the sum of the highest values, as many as are sure to be kept, with any negative one as 0."""
        counts = np.diff(np.minimum(np.cumsum(self.counts[::-1]), _EXTREMES), prepend=0)
        return float(np.maximum(self.extremes[::-1], 0) @ counts)

    def moments(self, without_lowest: int = 0) -> CentralMoments:
        """Return the moments of the values, without so many of the lowest entries of `extremes`."""
        return self.middle.merge(CentralMoments.of(self.extremes[without_lowest:], self.counts[without_lowest:]))


@dataclass(frozen=True)
class MonotoneTest:
    """The one-sided test, at half of `level.alpha`, that the mean behind a sample is below 0."""

    sample: Sample
    level: Level
    df: float
    unseen: float = 0.0  # a value that may occur though the sample lacks it. It must not fall when a value rises.

    @property
    def _jump(self) -> float:
        return max(self.unseen, self.sample.largest)

    def is_shown(self) -> bool:
        """Return whether the mean is shown not to be above 0."""
        moments = self.sample.moments()
        if moments.count < 2 or math.isinf(self.level.critical_value(self.df)):
            return False
        return moments.mean + self._heavy_tail_reach(moments.count) <= 0 and self._least_upper_limit() <= 0

    def required_size(self, power: float = 0.8) -> int | None:
        """Return about how many values like these would show it with this power, or None if no number would."""
        moments = self.sample.moments()
        deviation = math.sqrt(moments.squares / max(moments.count - 1, 1))
        jump = self._jump

        def is_enough(size: int) -> bool:
            error = deviation / math.sqrt(size)
            critical = self.level.critical_value(max(self.df * size / moments.count, 1))
            reach = score_reach(critical * error, self.level.jump_factor(size) * jump / size)
            return bool(moments.mean + max(reach, self._heavy_tail_reach(size)) + special.ndtri(power) * error <= 0)

        sizes = range(int(moments.count) + 1, _MAX_GROWTH * int(moments.count))
        index = bisect_left(sizes, True, key=is_enough)
        return sizes[index] if index < len(sizes) else None

    def _heavy_tail_reach(self, size: float) -> float:
        """Return what a few unseen values, each some times the largest that was seen, would add to the mean."""
        effective_size = (self.df + 1) * size / self.sample.size
        factor = 1 + (_UNSEEN_PER_LARGEST_VALUE - 1) * small_sample_weight(effective_size)
        return factor * self.level.jump_factor(size) * self.sample.largest / size

    def _least_upper_limit(self) -> float:
        """Return the least upper limit of any sample whose values are at least these, which is therefore monotone.

        The limit is convex and symmetric in the values, so the best such sample raises the lowest of them to one floor.
        """
        values = self.sample.extremes
        size = self.sample.size
        critical = self.level.critical_value(self.df)
        jump_term = self.level.jump_factor(size) * self._jump / size
        per_square = critical**2 / size / (size - 1)  # turns a sum of squares into the squared half-width

        def upper_limit(moments: CentralMoments) -> float:
            return moments.mean + score_reach(math.sqrt(per_square * moments.squares), jump_term)

        limits = [upper_limit(self.sample.moments())]
        for entries in range(1, min(len(values), _EXTREMES)):
            rest = self.sample.moments(without_lowest=entries)
            raised = size - rest.count
            # While this is positive, the limit has a stationary point in the floor, at `gap` below the others' mean.
            curvature = per_square * rest.count * (per_square * rest.count - raised / size)
            if curvature <= 0:
                break
            gap = math.sqrt(((jump_term / 2) ** 2 + per_square * rest.squares) / curvature)
            floor = float(np.clip(rest.mean - gap, values[entries - 1], values[entries]))
            limits.append(upper_limit(rest.merge(CentralMoments(raised, floor))))
        return min(limits)
