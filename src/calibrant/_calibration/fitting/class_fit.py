"""Fitting a map's slopes together with a bias for each class (docs/methods.md#class-biases)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special
from scipy.optimize import Bounds, minimize

from calibrant._base.arrays import Array, log
from calibrant._base.compiling import compiled
from calibrant._base.errors import CalibrantError
from calibrant._calibration.fitting.positions import (
    MapCoefficients,
    MapFit,
    piece_intercepts,
    piece_lengths,
    roughness_penalty,
    slopes_from_logs,
    surprisal_with_floor,
)
from calibrant._calibration.fitting.sample import PositionSample
from calibrant._core.class_groups import group_as_given, group_by_frequency
from calibrant._logits.cpu.host import sample_sketch
from calibrant._logits.cpu.simd import add_in_any_order, exp, larger
from calibrant._logits.sketches import compute_inclusion_probabilities

_SKETCH_SIZE = 128  # entries for a position, if it has more classes
_MAX_ENTRIES = 1 << 24
_FOLDS = 5
_GROUP_PRECISION = 1.0  # of the prior on a group's bias
_CLASS_PRECISIONS = 2.0 ** np.arange(-3, 15)  # those that are tried for the prior on a class's bias about its group's
_MAX_SURPRISAL = 1e30
_LANES = 4  # copies of the sums by piece, so that one addition need not wait for the last

# The class, the piece of the map, the surprisal and the log weight of each entry, all shaped (positions, entries).
_Entries: TypeAlias = tuple[Array, Array, Array, Array]


def fit_slopes_and_biases(
    sample: PositionSample, knots: Array, *, fixed: int, floor: float, groups: Mapping[str, str] | None
) -> MapFit:
    """Fit by penalised log loss. The first `fixed` slopes stay 1, and `groups` names the classes by their numbers."""
    positions = _SketchedPositions.collect(sample, knots)
    if len(np.unique(positions.targets)) == 1:
        raise CalibrantError(
            "every target is the same class, as with sampled negatives, so class biases would learn the answer; "
            "leave them out"
        )
    split = sample.split()
    identity = np.ones(len(knots))
    trial_slopes, trial_biases = _BiasFitter(positions[split.slots[split.held_out :]], fixed, groups).fit(identity)
    judged = positions[split.judged]
    before = judged.losses(identity, np.zeros(positions.classes), floor)
    return MapFit(
        final=MapCoefficients(*_BiasFitter(positions[split.slots], fixed, groups).fit(trial_slopes)),
        trial=MapCoefficients(trial_slopes, trial_biases),
        gains=before - judged.losses(trial_slopes, trial_biases, floor),
    )


class _MappedSums(NamedTuple):
    """What the mapped model expects over some positions."""

    log_normalisers: Array  # for each position
    lengths: Array  # for each piece, the expected surprisal that lies in it
    counts: Array  # for each class, its expected count
    variances: Array  # of those counts


@dataclass(frozen=True, eq=False)
class _SketchedPositions:
    """Positions, each as weighted entries that stand for all its classes. The first entry is the target."""

    entries: _Entries
    rows: Array  # the rows of `entries` that are in use, in order
    weights: Array  # of those rows
    knots: Array
    classes: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Array) -> _SketchedPositions:
        return replace(self, rows=self.rows[rows], weights=self.weights[rows])

    @property
    def targets(self) -> Array:
        classes, _, _, _ = self.entries
        return np.asarray(classes[self.rows, 0])

    @classmethod
    def collect(cls, sample: PositionSample, knots: Array) -> _SketchedPositions:
        """Read the sample's positions, and return them by slot."""
        entries = None
        for slots, uniform, surprisal, targets in sample.chunks(_capacity_for):
            if entries is None:
                classes = surprisal.shape[1]
                entries = _allocate_entries(classes)
            if surprisal.shape[1] != classes:
                raise CalibrantError(
                    f"the batches have {classes:,} and {surprisal.shape[1]:,} classes; give all the same"
                )
            ids, values, log_weights = _sketch_positions(surprisal, targets, uniform)
            pieces = np.searchsorted(knots[1:], values, side="right")
            for table, block in zip(entries, (ids, pieces, values, log_weights), strict=True):
                table[slots] = block
        assert entries is not None
        return cls(entries, np.arange(sample.size), sample.weights, knots, classes)

    def mapped_sums(self, slopes: Array, biases: Array) -> _MappedSums:
        """Return what the model expects over these positions once it is mapped with these slopes and biases."""
        lines = np.column_stack((piece_intercepts(self.knots, slopes), slopes))
        log_normalisers = np.empty(len(self))
        by_piece = np.zeros((_LANES, len(slopes), 2))
        by_class = np.zeros((self.classes, 2))
        _add_mapped_sums(self.entries, self.rows, self.weights, lines, biases, log_normalisers, by_piece, by_class)
        mass, moment = by_piece.sum(axis=0).T
        lengths = mass @ piece_lengths(moment / np.maximum(mass, 1e-300), self.knots)
        return _MappedSums(log_normalisers, lengths, *by_class.T)

    def target_lengths(self) -> Array:
        """Return how much of each target's surprisal lies in each piece, shaped (positions, pieces)."""
        _, _, surprisals, _ = self.entries
        return piece_lengths(surprisals[self.rows, 0].astype(np.float64), self.knots)

    def losses(self, slopes: Array, biases: Array, floor: float) -> Array:
        """Return each position's log loss under a map, after giving every outcome at least `floor`, which may be 0."""
        log_normalisers = self.mapped_sums(slopes, biases).log_normalisers
        surprisal = self.target_lengths() @ slopes - biases[self.targets] + log_normalisers
        return surprisal_with_floor(surprisal, floor, self.classes)


def _capacity_for(classes: int) -> int:
    """Return the most positions that the sample may hold, for this number of classes."""
    return _MAX_ENTRIES // min(classes, _SKETCH_SIZE)


def _allocate_entries(classes: int) -> _Entries:
    shape = _capacity_for(classes), min(classes, _SKETCH_SIZE + 1) + 1
    return (
        np.empty(shape, np.uint32),
        np.empty(shape, np.uint8),
        np.empty(shape, np.float32),
        np.empty(shape, np.float32),
    )


def _sketch_positions(surprisal: Array, targets: Array, uniform: Array) -> tuple[Array, Array, Array]:
    """Return the classes, surprisals and log weights of each position's entries.

    They are the target with weight 1, and then all the other classes or a weighted sample of them, which the
    position's `uniform` number decides.
    """
    if surprisal.shape[1] <= _SKETCH_SIZE + 1:
        others = np.broadcast_to(np.arange(surprisal.shape[1]), surprisal.shape)
        log_weights = np.zeros(surprisal.shape)
    else:
        others, rates = sample_sketch(-surprisal, np.zeros((len(targets), 2)), uniform, _SKETCH_SIZE)
        inclusion = compute_inclusion_probabilities(-np.take_along_axis(surprisal, others, 1), rates)
        log_weights = -log(np.maximum(inclusion, 1e-300))
    classes = np.column_stack((targets, np.maximum(others, 0)))
    log_weights = np.where((others < 0) | (others == targets[:, None]), -np.inf, log_weights)
    values = np.minimum(np.take_along_axis(surprisal, classes, 1), _MAX_SURPRISAL)
    return classes, values, np.column_stack((np.zeros(len(targets)), log_weights))


@compiled
def _add_mapped_sums(
    entries: _Entries,
    rows: Array,
    weights: Array,
    lines: Array,
    biases: Array,
    log_normalisers: Array,
    by_piece: Array,
    by_class: Array,
) -> None:
    """Fill the rows' log normalisers, and add what the map gives to each piece and to each class.

    `lines` has each piece's intercept and slope. A piece gets its mass and its mass times surprisal. A class gets its
    mass, and the variance of its count.
    """
    classes, pieces, surprisals, log_weights = entries
    terms = np.empty(classes.shape[1])
    for index, row in enumerate(rows):
        label, piece, surprisal, log_weight = classes[row], pieces[row], surprisals[row], log_weights[row]
        top = -1e300
        for i in range(len(terms)):
            terms[i] = log_weight[i] + biases[label[i]] - (lines[piece[i], 0] + lines[piece[i], 1] * surprisal[i])
            top = larger(top, terms[i])
        total = 0.0
        for i in range(len(terms)):
            terms[i] = exp(terms[i] - top)
            total = add_in_any_order(total, terms[i])
        log_normalisers[index] = top + math.log(total)
        scale = 1 / total
        for i in range(len(terms)):
            share = terms[i] * scale
            mass = share * weights[index]
            by_piece[i % _LANES, piece[i], 0] += mass
            by_piece[i % _LANES, piece[i], 1] += mass * surprisal[i]
            by_class[label[i], 0] += mass
            by_class[label[i], 1] += mass * (1 - share)


class _BiasParameters(NamedTuple):
    log_slopes: Array  # of the pieces that are not fixed
    group_biases: Array
    class_biases: Array  # beyond their group's


class _BiasFitter:
    """The penalised fit to some positions. They are cut into consecutive folds, each with its own groups of classes."""

    def __init__(self, positions: _SketchedPositions, fixed: int, groups: Mapping[str, str] | None) -> None:
        self._fixed = fixed
        self._size = positions.weights.sum()
        self._classes = positions.classes
        self._folds = [positions[part] for part in np.array_split(np.arange(len(positions)), _FOLDS)]
        self._observed_counts = np.array(
            [np.bincount(fold.targets, fold.weights, self._classes) for fold in self._folds]
        )
        self._observed_lengths = positions.weights @ positions.target_lengths()
        if groups is None:
            identity = np.ones(len(positions.knots)), np.zeros(self._classes)
            self._groups = group_by_frequency(np.array([fold.mapped_sums(*identity).counts for fold in self._folds]))
        else:
            self._groups = group_as_given(np.arange(self._classes).astype(str), groups, _FOLDS)

    def fit(self, start_slopes: Array) -> tuple[Array, Array]:
        """Return the slopes and the biases. A first fit, of the groups alone, chooses how much to shrink each class."""
        start = _BiasParameters(
            np.log(start_slopes[self._fixed :]), np.zeros(len(self._groups.names)), np.zeros(self._classes)
        )
        groups_only = self._minimise(start, np.full(self._classes, 1e12))  # This precision holds class biases at 0.
        best = self._minimise(groups_only, self._cross_validate_precision(groups_only))
        biases = best.group_biases[self._groups.by_part].mean(axis=0) + best.class_biases
        return slopes_from_logs(best.log_slopes, self._fixed), biases

    def _fold_sums(self, parameters: _BiasParameters) -> tuple[float, Array, Array, Array]:
        """Return the total loss, and each fold's `lengths`, `counts` and `variances` as in `_MappedSums`.

        The loss leaves out the targets' mapped surprisals, which the caller adds as `_observed_lengths @ slopes`.
        """
        slopes = slopes_from_logs(parameters.log_slopes, self._fixed)
        biases_by_fold = parameters.group_biases[self._groups.by_part] + parameters.class_biases
        losses, lengths, counts, variances = [], [], [], []
        for fold, observed, biases in zip(self._folds, self._observed_counts, biases_by_fold, strict=True):
            sums = fold.mapped_sums(slopes, biases)
            losses.append(fold.weights @ sums.log_normalisers - observed @ biases)
            lengths.append(sums.lengths)
            counts.append(sums.counts)
            variances.append(sums.variances)
        return float(np.sum(losses)), np.array(lengths), np.array(counts), np.array(variances)

    def _sum_by_group(self, values: Array) -> Array:
        """Return each group's total of values that are shaped (folds, classes)."""
        return np.bincount(self._groups.by_part.ravel(), values.ravel(), len(self._groups.names))

    def _penalised_loss(self, parameters: _BiasParameters, precision: Array) -> tuple[float, Array]:
        """Return the objective and its gradient. `precision` is that of the prior on each class's bias."""
        slopes = slopes_from_logs(parameters.log_slopes, self._fixed)
        loss, expected_lengths, expected_counts, _ = self._fold_sums(parameters)
        penalty, roughness_gradient = roughness_penalty(parameters.log_slopes)
        group_shrinkage = _GROUP_PRECISION * parameters.group_biases
        class_shrinkage = precision * parameters.class_biases
        penalty += (group_shrinkage @ parameters.group_biases + class_shrinkage @ parameters.class_biases) / 2
        excess = expected_counts - self._observed_counts
        gradients = (
            ((self._observed_lengths - expected_lengths.sum(axis=0)) * slopes)[self._fixed :] + roughness_gradient,
            self._sum_by_group(excess) + group_shrinkage,
            excess.sum(axis=0) + class_shrinkage,
        )
        return float(loss + self._observed_lengths @ slopes + penalty), np.concatenate(gradients)

    def _minimise(self, start: _BiasParameters, precision: Array) -> _BiasParameters:
        """Return the best parameters. Each is scaled by its rough standard error, as classes differ so much in size."""
        *_, variances = self._fold_sums(start)
        variances = np.maximum(variances, self._observed_counts / 8)
        free_slopes = len(start.log_slopes)
        curvatures = (
            np.full(free_slopes, 40 + self._size / free_slopes),
            self._sum_by_group(variances) + _GROUP_PRECISION,
            variances.sum(axis=0) + precision,
        )
        scale = np.concatenate(curvatures) ** -0.5
        cuts = np.cumsum([free_slopes, len(start.group_biases)])

        def unscale(scaled: Array) -> _BiasParameters:
            return _BiasParameters(*np.split(scaled * scale, cuts))

        def objective(scaled: Array) -> tuple[float, Array]:
            value, gradient = self._penalised_loss(unscale(scaled), precision)
            return value, gradient * scale

        limits = np.where(np.arange(len(scale)) < free_slopes, 6, 40) / scale  # on the log slopes, and on the biases
        result = minimize(
            objective,
            np.concatenate(start) / scale,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-limits, limits),
            options={"gtol": 0.02, "ftol": 0.01 / self._size, "maxcor": 30},
        )
        return unscale(result.x)

    def _cross_validate_precision(self, parameters: _BiasParameters) -> Array:
        """Return, for each class, the precision under which its group's biases do best on a fold that is left out.

        The counts are taken to be Poisson, which gives the biases and their gains in closed form.
        """
        *_, expected_counts, variances = self._fold_sums(parameters)
        excess = self._observed_counts - expected_counts
        other_variances = variances.sum(axis=0) - variances
        other_counts = np.maximum(other_variances + excess.sum(axis=0) - excess, 0)
        gains = []
        for precision in _CLASS_PRECISIONS:
            bias = np.log((other_counts + precision) / (other_variances + precision))
            gains.append(self._sum_by_group(excess * bias - variances * (special.expm1(bias) - bias)))
        # A group's own gains are noisy, so those of the others count a little too.
        pooled = np.array(gains) + np.mean(gains, axis=1, keepdims=True)
        return np.asarray(_CLASS_PRECISIONS[pooled.argmax(axis=0)][self._groups.members])
