"""Calibrating a conditional model: a monotone map of log-probability, renormalised at each position."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self, cast, overload, runtime_checkable

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Logits, Seed, as_array, is_tensor, own_stream
from calibrant._base.errors import CalibrantError, check_fraction, quote, require
from calibrant._base.options import PathLike
from calibrant._calibration.positions import Sample, check_floor, pieces
from calibrant._calibration.slope_fit import EDGES, fit_slopes
from calibrant._core.class_groups import are_numbers, checked_groups
from calibrant._logits.mapping import mapped
from calibrant._logits.records import MapParameters

if TYPE_CHECKING:
    from torch import Tensor, nn

KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.5, 7.0, 8.5, 10.0, 12.0, 14.0, 16.0, 20.0, 24.0, 32.0)
MAP_KINDS = ("logit-map", "class-map")  # the first release refuses the second, as it would ignore biases and a floor


@dataclass(frozen=True)
class LogitMap:
    """Replaces each surprisal s by a rising, piecewise linear function of s, and renormalises each position.

    It has the slope `slopes[i]` from `knots[i]` on. Equal slopes are temperature scaling, and only `biases` change
    the order of a position's outcomes. It carries no certificate.

    >>> LogitMap((0.0,), (2.0,))(np.log([0.25, 0.75])).round(4).tolist()
    [-2.3026, -0.1054]
    """

    knots: tuple[float, ...]
    """The surprisals at which the slope may change, rising from 0."""
    slopes: tuple[float, ...]
    """The slope from each knot on. 1 is no change, and less flattens."""
    loss_before: float | None = None
    """If it was fitted: the log loss without it, on a fifth of the positions."""
    loss_after: float | None = None
    """The log loss there under a fit to the other positions."""
    biases: tuple[float, ...] | None = field(default=None, repr=False)
    """If given, what is then added to each class's logit."""
    floor: float | None = None
    """If given, lower probabilities are raised to this before the map, and every outcome has at least this after it."""
    floored: int = 0
    """The targets in the fit that were under the floor. Both losses have it."""
    classes: tuple[str, ...] | None = field(default=None, repr=False)
    """The names that go with `biases`, if it was fitted to a table. Another table's columns are matched by them."""

    def __post_init__(self) -> None:
        rising = len(self.knots) == len(self.slopes) > 0 and self.knots[0] == 0 and (np.diff(self.knots) > 0).all()
        if not (rising and np.isfinite(self.knots).all() and all(0 < slope < np.inf for slope in self.slopes)):
            raise CalibrantError("a map needs knots that rise from 0, and a positive slope for each")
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
        """The calibrated log-probabilities of NumPy or torch logits, with outcomes on the last axis."""
        values = logits if is_tensor(logits) else as_array(logits)
        outcomes = values.shape[-1] if values.ndim else 1
        check_floor(self.floor, outcomes)
        if self.biases is not None and outcomes != len(self.biases):
            raise CalibrantError(
                f"the map has biases for {len(self.biases):,} classes, and the logits have {outcomes:,}; "
                "give a map of the same model"
            )
        return mapped(values, MapParameters(*pieces(self.knots, self.slopes), self._biases, self.floor or 0.0))

    def module(self) -> nn.Module:
        """The map as a `torch.nn.Module` from logits to log-probabilities, to export with its network."""
        require("torch", "torch")
        from calibrant._calibration.map_module import MapModule

        return MapModule(self.knots, self.slopes, self._biases, self.floor or 0.0)

    @classmethod
    def fit(
        cls,
        logits: Column,
        targets: Column | None = None,
        *,
        ignore_index: int | None = -100,
        temperature_only: bool = False,
        below: float | None = None,
        rng: Seed = 0,
        class_bias: bool = False,
        class_groups: Mapping[Any, object] | None = None,
        floor: float | None = None,
    ) -> LogitMap:
        """Fit by log loss, to logits and targets as `from_logits` takes them, or to an iterable of such pairs.

        With `below`, the slope stays 1 for probabilities above about that, so only the tail is mended. Memory is
        bounded: beyond 32,768 positions, a random sample of that many is used.

        `class_bias` fits a bias for each class too, from up to 131,072 positions, or more for under 128 classes. Each
        is shrunk towards that of its group: the classes of like expected frequency, or as `class_groups` maps their
        numbers. Keep the positions of a document together. A target of probability 0 is refused without a `floor`.
        """
        for name, share in (("below", below), ("floor", floor)):
            if share is not None:
                check_fraction(name, share)
        if class_groups is not None and not class_bias:
            raise CalibrantError("class groups are for class biases; give --class-bias, or class_bias=True, too")
        batches = cast(Iterable[object], logits) if targets is None else [(logits, targets)]
        sample = Sample(batches, ignore_index, floor, own_stream(rng))
        knots = np.array(KNOTS[:1] if temperature_only else KNOTS)
        if below is not None:
            first = EDGES[max(np.abs(EDGES + np.log(below)).argmin(), 1)]
            knots = np.concatenate(([0, first], knots[knots > first]))
        if class_bias:
            from calibrant._calibration.class_fit import fit_classes

            groups = None if class_groups is None else checked_groups(class_groups)
            slopes, biases, before, after = fit_classes(sample, knots, int(below is not None), floor or 0.0, groups)
        else:
            slopes, biases, before, after = fit_slopes(sample, knots, int(below is not None), floor or 0.0)
        if after > before + 1e-3:
            warnings.warn(
                f"the map raised the held-out log loss from {before:.4f} to {after:.4f}; use more data", stacklevel=2
            )
        own = None if biases is None else tuple(biases.tolist())
        return cls(tuple(knots.tolist()), tuple(slopes.tolist()), before, after, own, floor, sample.floored)

    def save(self, path: PathLike) -> None:
        """Write the map to a file that `load` and the command line read."""
        storage.save(path, storage.State(map_header(self), {}))


@runtime_checkable
class TakesMap(Protocol):
    """A language model, as far as `calibrate` needs to know it to fit a map to its logits."""

    def logits_and_targets(self, texts: Array) -> Iterator[tuple[Logits, Array]]: ...

    def class_names(self) -> Array: ...

    def with_map(self, mapping: LogitMap) -> Self: ...


def is_plain(mapping: LogitMap) -> bool:
    """Whether the first release could apply it."""
    return mapping.biases is None and mapping.floor is None


def map_header(mapping: LogitMap) -> storage.Header:
    own = {item.name: getattr(mapping, item.name) for item in fields(mapping)[: 4 if is_plain(mapping) else None]}
    return {"kind": MAP_KINDS[not is_plain(mapping)], **own}


def restore_map(header: storage.Header) -> LogitMap:
    own = {item.name: header[item.name] for item in fields(LogitMap) if item.name in header}
    return LogitMap(**{key: tuple(value) if isinstance(value, list) else value for key, value in own.items()})  # type: ignore[arg-type]


def identity_of_map(mapping: LogitMap) -> object:
    """What stands for it in a model's settings."""
    return (
        mapping.slopes
        if is_plain(mapping)
        else hashlib.sha256(json.dumps(map_header(mapping)).encode()).hexdigest()[:16]
    )


def floor_notes(mapping: LogitMap) -> tuple[str, ...]:
    return (
        () if mapping.floor is None else (f"The map gives every outcome a probability of at least {mapping.floor:g}.",)
    )


def in_order_of(mapping: LogitMap, classes: Sequence[str]) -> tuple[LogitMap, tuple[str, ...]]:
    """The map for a table that has these classes, with a note if they cannot be matched by name."""
    if mapping.biases is None:
        return mapping, ()
    own = mapping.classes or tuple(map(str, range(len(mapping.biases))))
    if set(own) != set(classes) and (are_numbers(own) or are_numbers(classes)):
        note = f"The map's biases were matched to the classes by position, with {quote(own[0])} as {quote(classes[0])}."
        return mapping, (note,)
    biases = dict(zip(own, mapping.biases, strict=True))
    if odd := sorted(biases.keys() ^ set(classes)):
        raise CalibrantError(
            f"the class {quote(odd[0])} is in only one of the map and these predictions; give a map of the same model"
        )
    return replace(mapping, biases=tuple(biases[name] for name in classes), classes=tuple(classes)), ()
