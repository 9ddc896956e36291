"""Fitting a map's slopes together with a bias for each class (docs/methods.md#class-biases)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.optimize import Bounds, minimize

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError
from calibrant._calibration.class_kernel import LANES, add_sums
from calibrant._calibration.positions import Sample, lengths_in, loss_with_floor, pieces, roughness
from calibrant._calibration.slope_fit import Fitted
from calibrant._core.class_groups import as_given, by_frequency
from calibrant._logits.cpu.host import sketch
from calibrant._logits.sketches import chances

_SKETCH = 128  # entries for a position, if it has more classes
_ENTRIES = 1 << 24
_FOLDS = 5
_GROUP_PRECISION = 1.0  # of the prior on a group's bias
_PRECISIONS = 2.0 ** np.arange(-3, 15)  # that are tried for a class's bias about its group's
_MOST_SURPRISAL = 1e30


class _Sums(NamedTuple):
    normalisers: Array
    lengths: Array  # expected in each piece
    expected: Array  # for each class
    variances: Array


@dataclass(frozen=True, eq=False)
class _Rows:
    """Positions as weighted entries, of which the first is the target. `rows` are those in use, in order."""

    entries: tuple[Array, Array, Array, Array]
    rows: Array
    knots: Array
    classes: int

    def __getitem__(self, rows: slice | Array) -> _Rows:
        return replace(self, rows=self.rows[rows])

    @property
    def targets(self) -> Array:
        return np.asarray(self.entries[0][self.rows, 0])

    @classmethod
    def of(cls, sample: Sample, knots: Array) -> _Rows:
        """They stay in the order in which they came, so that a fold has whole documents, unless that is by class."""
        made, numbers = None, np.empty(0, np.int64)
        for place, own, surprisal, targets in sample.chunks(_room):
            if made is None:
                shape = _room(surprisal.shape[1]), min(surprisal.shape[1], _SKETCH + 1) + 1
                empty = (np.empty(shape, kind) for kind in (np.uint32, np.uint8, np.float32, np.float32))
                made, numbers = cls(tuple(empty), numbers, knots, surprisal.shape[1]), np.empty(shape[0], np.int64)  # type: ignore[arg-type]
            if surprisal.shape[1] != made.classes:
                raise CalibrantError(
                    f"the batches have {made.classes:,} and {surprisal.shape[1]:,} classes; give all the same"
                )
            classes, values, log_weights = _entries(surprisal, targets, sample.rng)
            found = classes, np.searchsorted(knots[1:], values, side="right"), values, log_weights
            for table, column in zip(made.entries, found, strict=True):
                table[place] = column
            numbers[place] = own
        assert made is not None
        made = replace(made, rows=np.argsort(numbers[: sample.size]))
        shares, changes = np.bincount(made.targets) / sample.size, np.mean(np.diff(made.targets) != 0)
        return made[sample.rng.permutation(sample.size)] if changes < (1 - shares @ shares) / 2 else made

    def sums(self, slopes: Array, biases: Array) -> _Sums:
        normalisers, by_piece = np.empty(len(self.rows)), np.zeros((LANES, len(slopes), 2))
        lines, by_class = np.column_stack((pieces(self.knots, slopes)[2], slopes)), np.zeros((self.classes, 2))
        add_sums(self.entries, self.rows, lines, biases, normalisers, by_piece, by_class)
        mass, moment = by_piece.sum(axis=0).T
        return _Sums(normalisers, mass @ lengths_in(moment / np.maximum(mass, 1e-300), self.knots), *by_class.T)

    def lengths(self) -> Array:
        return lengths_in(self.entries[2][self.rows, 0].astype(np.float64), self.knots)

    def judged(self, slopes: Array, biases: Array, floor: float) -> float:
        own = self.lengths() @ slopes - biases[self.targets] + self.sums(slopes, biases).normalisers
        return loss_with_floor(own, floor, self.classes)


def _room(classes: int) -> int:
    return _ENTRIES // min(classes, _SKETCH)


def _entries(surprisal: Array, targets: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """The target with weight 1, and all the other classes or a weighted sample of them."""
    if surprisal.shape[1] <= _SKETCH + 1:
        others = np.broadcast_to(np.arange(surprisal.shape[1]), surprisal.shape)
        log_weights = np.zeros(surprisal.shape)
    else:
        others, rates = sketch(-surprisal, np.zeros((len(targets), 2)), rng.random(len(targets)), _SKETCH)
        log_weights = -log(np.maximum(chances(-np.take_along_axis(surprisal, others, 1), rates), 1e-300))
    classes = np.column_stack((targets, np.maximum(others, 0)))
    log_weights = np.where((others < 0) | (others == targets[:, None]), -np.inf, log_weights)
    values = np.minimum(np.take_along_axis(surprisal, classes, 1), _MOST_SURPRISAL)
    return classes, values, np.column_stack((np.zeros(len(targets)), log_weights))


class _Point(NamedTuple):
    log_slopes: Array
    of_groups: Array
    of_classes: Array  # beyond their group's


class _Problem:
    """Folds of consecutive positions, each with the groups that it is to be fitted under."""

    def __init__(self, rows: _Rows, fixed: int, given: Mapping[str, str] | None) -> None:
        self.folds = [rows[part] for part in np.array_split(np.arange(len(rows.rows)), _FOLDS)]
        self.counts = np.array([np.bincount(fold.targets, minlength=rows.classes) for fold in self.folds])
        self.fixed, self.size, self.lengths = fixed, len(rows.rows), rows.lengths().sum(axis=0)
        if given is None:
            unchanged = np.ones(len(rows.knots)), np.zeros(rows.classes)
            self.groups = by_frequency(np.array([fold.sums(*unchanged).expected for fold in self.folds]))
        else:
            self.groups = as_given(np.arange(rows.classes).astype(str), given, _FOLDS)

    def _slopes(self, point: _Point) -> Array:
        return np.asarray(np.exp(np.append(np.zeros(self.fixed), point.log_slopes)))

    def _sums(self, point: _Point) -> _Sums:
        """With a row for each fold, whose `normalisers` are its total loss but for the slopes' part."""
        biases = point.of_groups[self.groups.by_part] + point.of_classes
        found = [fold.sums(self._slopes(point), own) for fold, own in zip(self.folds, biases, strict=True)]
        totals = [
            own.normalisers.sum() - count @ bias for own, count, bias in zip(found, self.counts, biases, strict=True)
        ]
        return _Sums(np.array(totals), *(np.array(column) for column in list(zip(*found, strict=True))[1:]))

    def _by_group(self, values: Array) -> Array:
        return np.bincount(self.groups.by_part.ravel(), values.ravel(), len(self.groups.names))

    def _best(self, start: _Point, precision: Array) -> _Point:
        """The least penalised loss. Each parameter is scaled by its rough error, as classes differ so in size."""
        variances, free = np.maximum(self._sums(start).variances, self.counts / 8), len(start.log_slopes)
        sizes = (
            np.full(free, 40 + self.size / free),
            self._by_group(variances) + _GROUP_PRECISION,
            variances.sum(axis=0) + precision,
        )
        scale, cuts = np.concatenate(sizes) ** -0.5, np.cumsum([free, len(start.of_groups)])

        def objective(scaled: Array) -> tuple[float, Array]:
            point = _Point(*np.split(scaled * scale, cuts))
            slopes, sums, (penalty, pull) = self._slopes(point), self._sums(point), roughness(point.log_slopes)
            of_groups, of_classes, excess = (
                _GROUP_PRECISION * point.of_groups,
                precision * point.of_classes,
                sums.expected - self.counts,
            )
            penalty += (of_groups @ point.of_groups + of_classes @ point.of_classes) / 2
            of_slopes = ((self.lengths - sums.lengths.sum(axis=0)) * slopes)[self.fixed :] + pull
            gradient = np.concatenate((of_slopes, self._by_group(excess) + of_groups, excess.sum(axis=0) + of_classes))
            return float(sums.normalisers.sum() + self.lengths @ slopes + penalty), gradient * scale

        limits = np.where(np.arange(len(scale)) < free, 6, 40) / scale
        options = {"gtol": 0.02, "ftol": 0.01 / self.size, "maxcor": 30}
        found = minimize(
            objective,
            np.concatenate(start) / scale,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-limits, limits),
            options=options,
        )
        return _Point(*np.split(found.x * scale, cuts))

    def _precision(self, point: _Point) -> Array:
        """For each class, that under which the biases from the other folds do best on each fold, by Poisson's law."""
        sums, gains = self._sums(point), []
        size, excess = sums.variances, self.counts - sums.expected
        others = size.sum(axis=0) - size
        for precision in _PRECISIONS:
            bias = np.log((np.maximum(others + excess.sum(axis=0) - excess, 0) + precision) / (others + precision))
            gains.append(self._by_group(excess * bias - size * (special.expm1(bias) - bias)))
        # A group's own gains are noisy, so those of the others count a little too.
        pooled = np.array(gains) + np.mean(gains, axis=1, keepdims=True)
        return np.asarray(_PRECISIONS[pooled.argmax(axis=0)][self.groups.members])

    def solved(self, slopes: Array) -> tuple[Array, Array]:
        """The slopes, which start as these, and the biases."""
        start = _Point(np.log(slopes[self.fixed :]), np.zeros(len(self.groups.names)), np.zeros(self.counts.shape[1]))
        grouped = self._best(start, np.full(len(start.of_classes), 1e12))
        point = self._best(grouped, self._precision(grouped))
        return self._slopes(point), point.of_groups[self.groups.by_part].mean(axis=0) + point.of_classes


def fit_classes(sample: Sample, knots: Array, fixed: int, floor: float, groups: Mapping[str, str] | None) -> Fitted:
    """`groups` names the classes by their numbers."""
    rows = _Rows.of(sample, knots)
    unchanged, cut = np.ones(len(knots)), len(rows.rows) - len(rows.rows) // 5
    trial = _Problem(rows[:cut], fixed, groups).solved(unchanged)
    before, after = rows[cut:].judged(unchanged, np.zeros(rows.classes), floor), rows[cut:].judged(*trial, floor)
    return Fitted(*_Problem(rows, fixed, groups).solved(trial[0]), before, after)
