"""How far one more rare event could move a mean, from the skew that was seen and the skew that was to be expected.

A jump is what such an event adds to a total. See docs/methods.md#intervals.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from operator import attrgetter

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.merging import Mergeable
from calibrant._stats.intervals import kish_sample_size

# A sample from a heavy tail understates its own skew, the more so the more skewed its mean is. The observed skew is
# multiplied by 1 plus this times that skewness, which restores the coverage of lognormal data.
_UNDERSTATEMENT = 4.0
_MAX_FACTOR = 3.0
_SMALL_SAMPLE = 40
_UNDERSTATEMENT_BY_SIZE = 2.0  # the factor for the skew that is inferred from documents of all sizes, likewise


def small_sample_weight(size: float) -> float:
    """Return how much of the allowance for an unseen tail a sample needs. A larger one has seen more of its tail."""
    return math.sqrt(_SMALL_SAMPLE / max(size, _SMALL_SAMPLE))


@dataclass(frozen=True)
class CentralMoments(Mergeable):
    """The count and mean of some values, and the sums of the squares and cubes of their deviations from that mean."""

    count: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0

    @classmethod
    def of(cls, values: Array, counts: Array | None = None) -> CentralMoments:
        """Return the moments of values that each occur `counts` times, or else once."""
        return cls.of_each(values[None], counts)[0]

    @classmethod
    def of_each(cls, samples: Array, counts: Array | None) -> list[CentralMoments]:
        """Return the moments of each row of `samples`. All the rows have the same `counts`."""
        count = float(samples.shape[1] if counts is None else counts.sum())
        if not count:
            return [cls()] * len(samples)
        with np.errstate(all="ignore"):
            means = (samples.sum(axis=1) if counts is None else np.einsum("ij,j->i", samples, counts)) / count
            deviations = samples - means[:, None]
            squares = deviations * (deviations if counts is None else deviations * counts)
            sums = means, squares.sum(axis=1), np.einsum("ij,ij->i", squares, deviations)
        return [cls(count, *moments) for moments in np.array(sums).T.tolist()]

    def merge(self, other: CentralMoments, offset: int = 0) -> CentralMoments:
        """Return the moments of both samples, by Pébay's formulas."""
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        share = other.count / count
        delta = other.mean - self.mean
        between = delta * delta * self.count * share
        cubes = self.cubes + other.cubes + between * delta * (1 - 2 * share)
        cubes += 3 * delta * ((1 - share) * other.squares - share * self.squares)
        return CentralMoments(count, self.mean + delta * share, self.squares + other.squares + between, cubes)


@dataclass(frozen=True)
class Skew(Mergeable):
    """Sums over independent units, from which the size of a plausible jump in their total follows."""

    count: float = 0.0
    squares: float = 0.0  # of the residuals
    cubes: float = 0.0
    uneven_squares: float = 0.0  # the part of `squares` that is put down to the units' unequal sizes
    # Among uneven units `cubes` rests on the few largest. This is what it would be if all had their residuals' shape.
    cubes_by_size: float = 0.0
    # The same for the events that the models expect: each one's chance times its jump squared, or cubed.
    expected_squares: float = 0.0
    expected_cubes_down: float = 0.0  # over the jumps that lower the total, in absolute value
    expected_cubes_up: float = 0.0

    @classmethod
    def of_residuals(cls, residuals: Array, sizes: Array) -> Skew:
        """Return the sums for the residuals of documents of these sizes."""
        moments = CentralMoments.of(residuals[(sizes > 0) | (residuals != 0)])
        residuals, sizes = residuals[sizes > 0], sizes[sizes > 0]
        if not len(sizes) or np.ptp(sizes) == 0 or not 0 < moments.squares < math.inf:
            return cls(moments.count, moments.squares, moments.cubes)
        # A short document is scaled as if its observations were independent, so that its noise does not decide.
        shape = CentralMoments.of(residuals / np.sqrt(sizes * np.maximum(sizes, np.median(sizes))))
        with np.errstate(all="ignore"):
            skewness = np.divide(shape.cubes / shape.count, np.power(shape.squares / shape.count, 1.5))
            skewness_of_total = np.nan_to_num(skewness * (sizes**3).sum() / (sizes @ sizes) ** 1.5).clip(-1, 1)
            cubes_by_size = float(skewness_of_total * np.power(moments.squares, 1.5))
        uneven_squares = moments.squares * (1 - kish_sample_size(sizes) / len(sizes))
        return cls(moments.count, moments.squares, moments.cubes, uneven_squares, cubes_by_size)

    @classmethod
    def of_expected_events(cls, expected_counts: Array, jumps: Array) -> list[Skew]:
        """Return the sums for events that would each add their jump to a total, and are expected so many times.

        `jumps` is [total, event], and `expected_counts` is broadcast to that. Each total gets its own sums.
        """
        with np.errstate(all="ignore"):
            variances = expected_counts * jumps * jumps
            sums = (
                variances.sum(axis=1),
                -np.einsum("ij,ij->i", variances, np.minimum(jumps, 0)),
                np.einsum("ij,ij->i", variances, np.maximum(jumps, 0)),
            )
        return [
            cls(expected_squares=squares, expected_cubes_down=down, expected_cubes_up=up)
            for squares, down, up in np.array(sums).T.tolist()
        ]

    @classmethod
    def add_up(cls, parts: Iterable[Skew]) -> Skew:
        """Return the sums over all the parts' units."""
        return cls(*map(sum, zip(*map(_get_sums, parts), strict=True)))

    def merge(self, other: Skew, offset: int = 0) -> Skew:
        """Add the sums. The general rule is far slower, and each pair of models asks for this in each slice."""
        return self.add_up((self, other))

    def negate(self) -> Skew:
        """Return the sums for the negative of the total."""
        down, up = self.expected_cubes_down, self.expected_cubes_up
        return replace(
            self, cubes=-self.cubes, cubes_by_size=-self.cubes_by_size, expected_cubes_down=up, expected_cubes_up=down
        )

    def expected_part(self) -> Skew:
        """Return the sums for the expected events alone."""
        return replace(self, count=0.0, squares=0.0, cubes=0.0, uneven_squares=0.0, cubes_by_size=0.0)

    def symmetrise(self) -> Skew:
        """Return the sums for expected events whose direction is not known."""
        cubes = self.expected_cubes_down + self.expected_cubes_up
        return replace(self, expected_cubes_down=cubes, expected_cubes_up=cubes)

    def jumps(self) -> tuple[float, float]:
        """Return the sizes of a plausible jump down and of one up. Each is a third moment over the second."""
        squares = self.squares + self.expected_squares
        if not squares:
            return 0.0, 0.0
        cubes = self.cubes
        # Only the variance that the expected events do not explain can come from an unknown tail.
        if self.squares > self.expected_squares:
            unexplained = 1 - self.expected_squares / self.squares
            skewness = abs(cubes) / self.squares / math.sqrt(self.squares)
            uneven = unexplained * self.uneven_squares / self.squares
            weight = unexplained * small_sample_weight(self.count * (1 - uneven))
            cubes *= (1 - uneven) * min(1 + _UNDERSTATEMENT * skewness * weight, _MAX_FACTOR)
            cubes += uneven * _UNDERSTATEMENT_BY_SIZE * self.cubes_by_size
        return (max(-cubes, 0) + self.expected_cubes_down) / squares, (max(cubes, 0) + self.expected_cubes_up) / squares


_get_sums = attrgetter(*(field.name for field in fields(Skew)))
