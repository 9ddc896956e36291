"""Calibrating a conditional model: a monotone map of log-probability, renormalised at each position."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias, cast, overload, runtime_checkable

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Logits, Seed, as_array, is_tensor
from calibrant._base.errors import CalibrantError, check_fraction, import_optional, quote
from calibrant._base.options import PathLike
from calibrant._calibration.fitting.positions import MapCoefficients, check_floor, piece_intercepts
from calibrant._calibration.fitting.sample import PositionKeys, PositionSample
from calibrant._calibration.fitting.scale import ScaleSample
from calibrant._calibration.fitting.slope_fit import BIN_EDGES, fit_slopes
from calibrant._calibration.gain import estimate_gain, gain_from_header, gain_to_header
from calibrant._core.class_groups import has_only_index_names, read_binary_classes, validate_class_groups
from calibrant._core.reasons import MIN_SAMPLE_SIZE_FOR_WINNER
from calibrant._core.results import Estimate
from calibrant._logits.mapping import apply_map
from calibrant._logits.records import MapParameters
from calibrant._logits.rows import as_logits
from calibrant._logits.sampling import apply_temperature
from calibrant._logits.scoring import get_column_names, refuse_probabilities

if TYPE_CHECKING:
    from torch import Tensor, nn

LabelledLogits: TypeAlias = "tuple[Logits, Array, Array | None, Array | None]"  # with targets, documents and weights
KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.5, 7.0, 8.5, 10.0, 12.0, 14.0, 16.0, 20.0, 24.0, 32.0)
# The kinds of saved file. The second may have biases or a floor, and the third a scale, so that a release which would
# ignore those refuses the file.
MAP_KINDS = ("logit-map", "class-map", "scaled-map")
_SLOPE_MAP_FIELDS = ("knots", "slopes", "loss_before", "loss_after")  # what the first kind saves, with the gain


@dataclass(frozen=True)
class LogitMap:
    """A map that replaces each surprisal s by a rising, piecewise linear function of s, and renormalises each position.

    Equal slopes are temperature scaling, and only `biases` change the order of a position's outcomes. It carries no
    certificate. `fit` makes one from data, and sets the other fields too.

    Args:
        knots: The surprisals, in nats, at which the slope may change.
        slopes: A positive slope for each knot.
        biases: A number to add to each class's logit after the map.
        floor: The least probability of any outcome.
        scale: A factor on the logits, before all else.

    >>> LogitMap((0.0,), (2.0,))(np.log([0.25, 0.75])).round(4).tolist()
    [-2.3026, -0.1054]
    """

    knots: tuple[float, ...]
    """The surprisals at which the slope may change, rising from 0."""
    slopes: tuple[float, ...]
    """The slope from each knot on. 1 is no change, and less flattens."""
    loss_before: float | None = None
    """If it was fitted: the log loss without it, on the third of the documents that was held out."""
    loss_after: float | None = None
    """The log loss there under a fit to the other positions."""
    biases: tuple[float, ...] | None = field(default=None, repr=False)
    """If given, what is then added to each class's logit."""
    floor: float | None = None
    """If given, lower probabilities are raised to this before the map, and every outcome has at least this after it."""
    floored: int = 0
    """The targets in the fit that were under the floor. Both losses have it."""
    classes: tuple[str, ...] | None = field(default=None, repr=False)
    """The classes' names, if it was fitted to a table. Another's columns are matched to `biases` by them."""
    gain: Estimate | None = field(default=None, repr=False)
    """If it was fitted: `loss_before` less `loss_after`, with a paired 95% interval."""
    scale: float = field(default=1.0, repr=False)
    """What the logits are first multiplied by. A fit leaves it at 1 unless they are far too flat or too sharp."""

    def __post_init__(self) -> None:
        knots_rise = len(self.knots) > 0 and self.knots[0] == 0 and (np.diff(self.knots) > 0).all()
        slopes_fit = len(self.slopes) == len(self.knots) and all(0 < slope < np.inf for slope in self.slopes)
        if not (knots_rise and slopes_fit and np.isfinite(self.knots).all()):
            raise CalibrantError("a map needs knots that rise from 0, and a positive slope for each")
        if not 0 < self.scale < np.inf:
            raise CalibrantError("a map's scale must be a positive number")
        if self.floor is not None:
            check_fraction("floor", self.floor)
        if self.biases is not None and not (np.isfinite(self._biases).all() and self._biases.ndim == 1):
            raise CalibrantError("a map's biases must be one finite number for each class")

    @cached_property
    def _biases(self) -> Array:
        return np.array(0.0 if self.biases is None else self.biases, np.float64)

    @overload
    def __call__(self, logits: Array | Sequence[object]) -> Array: ...
    @overload
    def __call__(self, logits: Tensor) -> Tensor: ...
    def __call__(self, logits: Column) -> Logits:
        """Return the calibrated log-probabilities of NumPy or torch logits, with outcomes on the last axis.

        A data frame's columns are matched to the map's `classes` by name, and keep their order.
        """
        values = logits if is_tensor(logits) else as_array(logits)
        refuse_probabilities(values)
        names = get_column_names(logits)
        return (align_to_classes(self, names)[0] if names and self.classes else self).apply(values)

    @overload
    def apply(self, values: Array) -> Array: ...
    @overload
    def apply(self, values: Tensor) -> Tensor: ...
    def apply(self, values: Logits) -> Logits:
        """Return the calibrated log-probabilities of what is known to be logits, with the classes in its order."""
        outcomes = values.shape[-1] if values.ndim else 1
        check_floor(self.floor, outcomes)
        if self.biases is not None and outcomes != len(self.biases):
            raise CalibrantError(
                f"the map has biases for {len(self.biases):,} classes, and the logits have {outcomes:,}; "
                "give a map of the same model"
            )
        knots = np.array(self.knots, float)
        slopes = np.array(self.slopes, float)
        intercepts = piece_intercepts(knots, slopes)
        values = apply_temperature(as_logits(values, "logits"), 1 / self.scale)
        return apply_map(values, MapParameters(knots, slopes, intercepts, self._biases, self.floor or 0.0))

    def module(self) -> nn.Module:
        """Return the map as a `torch.nn.Module` from logits to log-probabilities, to export with its network."""
        import_optional("torch", "torch")
        from calibrant._calibration.map_module import MapModule

        return MapModule(self.knots, self.slopes, self._biases, self.floor or 0.0, self.scale)

    @classmethod
    def fit(
        cls,
        logits: Column,
        targets: Column | None = None,
        *,
        documents: Column | None = None,
        sample_weight: Column | None = None,
        ignore_index: int | None = -100,
        temperature_only: bool = False,
        below: float | None = None,
        rng: Seed = 0,
        class_bias: bool = False,
        class_groups: Mapping[Any, object] | None = None,
        floor: float | None = None,
    ) -> LogitMap:
        """Fit a map by log loss. Memory is bounded: beyond 32,768 positions, a random sample of that many is used.

        Args:
            logits: Logits as `from_logits` takes them or, without `targets`, an iterable of (logits, targets), each of
                which may go on with documents and then sample weights.
            targets: The true class at each position, or soft labels that are shaped like `logits`.
            documents: A label for each position or sequence. Those with one label are held out together. By default
                each sequence is a document, and each row of two-dimensional logits is independent.
            sample_weight: How much each position or sequence matters. Weights do not count as more data.
            ignore_index: The target that marks a position to leave out.
            temperature_only: Whether to fit a single slope, which is temperature scaling.
            below: A probability above about which the slope stays 1, so that only the tail is recalibrated.
            rng: The seed of the random samples.
            class_bias: Whether to fit a bias for each class too, from up to 131,072 positions, or more for under 128
                classes.
            class_groups: The group of each class's number. Each bias is shrunk towards that of its group, which by
                default has the classes of like expected frequency.
            floor: The least probability of any outcome. Without one, a target of probability 0 is refused.
        """
        if targets is None and (documents is not None or sample_weight is not None):
            raise CalibrantError(
                "documents go with targets, as weights do; in an iterable, give (logits, targets, documents, weights)"
            )
        batches = cast(Iterable[object], logits) if targets is None else [(logits, targets, documents, sample_weight)]
        fit = fit_map_with_trial(
            batches,
            PositionKeys(rng, ignore_index),
            temperature_only=temperature_only,
            below=below,
            class_bias=class_bias,
            class_groups=class_groups,
            floor=floor,
        )
        return replace(fit.final, classes=get_column_names(logits) if class_bias else None)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the map to a file that `load` and the command line read.

        Args:
            path: The file.
            force: Whether to replace a file that Calibrant did not write.
        """
        storage.save(path, storage.State(map_header(self), {}), force=force)


class MapWithTrial(NamedTuple):
    """A fitted map, and the trial map whose gain it reports."""

    final: LogitMap
    trial: LogitMap
    last_held_out: np.uint64 | None  # The trial map saw no document with a key up to this. None if there were too few.


def fit_map_with_trial(
    batches: Iterable[object],
    keys: PositionKeys,
    *,
    temperature_only: bool,
    below: float | None = None,
    class_bias: bool,
    class_groups: Mapping[Any, object] | None,
    floor: float | None,
) -> MapWithTrial:
    """Do what `LogitMap.fit` does, for an iterable of batches."""
    for name, share in (("below", below), ("floor", floor)):
        if share is not None:
            check_fraction(name, share)
    if class_groups is not None and not class_bias:
        raise CalibrantError("class groups are for class biases; give --class-bias, or class_bias=True, too")
    entries = keys.iterate_entries(batches)
    first = list(islice(entries, 1))
    scale = ScaleSample(first).choose_scale() if below is None else 1.0
    sample = PositionSample(chain(first, entries), floor, scale)
    knots = np.array(KNOTS[:1] if temperature_only else KNOTS)
    fixed = 0  # the number of pieces, from the first, whose slope stays 1
    if below is not None:
        first_free_knot = BIN_EDGES[max(np.abs(BIN_EDGES + np.log(below)).argmin(), 1)]
        knots = np.concatenate(([0, first_free_knot], knots[knots > first_free_knot]))
        fixed = 1
    if class_bias:
        from calibrant._calibration.fitting.class_fit import fit_slopes_and_biases

        groups = None if class_groups is None else validate_class_groups(class_groups)
        fit = fit_slopes_and_biases(sample, knots, fixed=fixed, floor=floor or 0.0, groups=groups)
    else:
        fit = fit_slopes(sample, knots, fixed=fixed, floor=floor or 0.0)

    if sample.total > sample.size:
        warnings.warn(f"the map is fitted to a random {sample.size:,} of the {sample.total:,} positions", stacklevel=3)

    split = sample.split()
    weights = sample.weights[split.judged]
    losses = sample.losses[split.judged], sample.scaled_losses[split.judged] - fit.gains
    before, after = (float(np.average(each, weights=weights)) for each in losses)
    gain = Estimate(before - after)
    documents = sample.document_keys[split.judged].view(np.int64)
    if len(np.unique(documents)) >= MIN_SAMPLE_SIZE_FOR_WINNER:
        gain = estimate_gain(*losses, documents=documents, sample_weights=weights if np.ptp(weights) else None)
    if after > before + 1e-3:
        warnings.warn(
            f"the map raised the held-out log loss from {before:.4f} to {after:.4f}; use more data", stacklevel=3
        )

    def make_map(coefficients: MapCoefficients) -> LogitMap:
        slopes, biases = (None if values is None else tuple(values.tolist()) for values in coefficients)
        return LogitMap(
            tuple(knots.tolist()), slopes or (), biases=biases, floor=floor, floored=sample.floored, scale=scale
        )

    final = replace(make_map(fit.final), loss_before=before, loss_after=after, gain=gain)
    return MapWithTrial(final, make_map(fit.trial), split.last_document)


@runtime_checkable
class TakesMap(Protocol):
    """A language model, as far as `calibrate` needs to know it to fit a map to its logits."""

    def labelled_logits(
        self, texts: Array, documents: Array | None, weights: Array | None
    ) -> Generator[LabelledLogits]: ...

    def class_names(self) -> Array: ...

    def with_map(self, mapping: LogitMap) -> Self: ...


def find_map_kind(mapping: LogitMap) -> int:
    """Return the index of the first of `MAP_KINDS` that can hold a map."""
    return 2 if mapping.scale != 1 else int(mapping.biases is not None or mapping.floor is not None)


def map_header(mapping: LogitMap) -> storage.Header:
    """Return the map as the JSON of a saved file."""
    return _header_without_gain(mapping) | gain_to_header(mapping.gain)


def _header_without_gain(mapping: LogitMap) -> storage.Header:
    """Return what a map's checksum is taken of, which must stay the same for the maps of earlier releases."""
    kind = find_map_kind(mapping)
    names = [entry.name for entry in fields(mapping) if entry.name != "gain" and (entry.name != "scale" or kind == 2)]
    if not kind:
        names = [*_SLOPE_MAP_FIELDS, *(["classes"] if mapping.classes else [])]
    return {"kind": MAP_KINDS[kind], **{name: getattr(mapping, name) for name in names}}


def restore_map(header: storage.Header) -> LogitMap:
    """Return the map that `map_header` saved."""
    saved = {entry.name: header[entry.name] for entry in fields(LogitMap) if entry.name in header}
    arguments: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()
    }
    arguments["gain"] = gain_from_header(header)
    return LogitMap(**arguments)


def map_fingerprint(mapping: LogitMap) -> object:
    """Return what stands for a map in a model's settings: its slopes, or a checksum if it has more than those."""
    if not find_map_kind(mapping):
        return mapping.slopes
    return hashlib.sha256(json.dumps(_header_without_gain(mapping)).encode()).hexdigest()[:16]


def floor_notes(mapping: LogitMap) -> tuple[str, ...]:
    """Return the note that goes with scores under a map that has a floor."""
    if mapping.floor is None:
        return ()
    return (f"The map gives every outcome a probability of at least {mapping.floor:g}.",)


def align_to_classes(mapping: LogitMap, classes: Sequence[str]) -> tuple[LogitMap, tuple[str, ...]]:
    """Return the map with its biases in the order of these classes, and a note if they cannot be matched by name."""
    if mapping.biases is None:
        return mapping, ()
    names = mapping.classes or tuple(map(str, range(len(mapping.biases))))
    if set(names) != set(classes) and (own := read_binary_classes(names)) and (theirs := read_binary_classes(classes)):
        names = tuple(classes[theirs.index(sign)] for sign in own)
    if set(names) != set(classes) and (has_only_index_names(names) or has_only_index_names(classes)):
        example = f"{quote(names[0])} as {quote(classes[0])}"
        return mapping, (f"The map's biases were matched to the classes by position, with {example}.",)
    biases = dict(zip(names, mapping.biases, strict=True))
    if unmatched := sorted(biases.keys() ^ set(classes)):
        raise CalibrantError(
            f"the class {quote(unmatched[0])} is in only one of the map and these predictions; "
            "give a map of the same model"
        )
    return replace(mapping, biases=tuple(biases[name] for name in classes), classes=tuple(classes)), ()
