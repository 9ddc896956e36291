"""What a conditional model expects of each slice of the data, and of each class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.merging import Mergeable, keep_first, merge
from calibrant._base.storage import Header, State, labels_from_array, labels_to_array
from calibrant._core.fields import check_slice_count
from calibrant._core.grid import BLOCKS, Grid, are_row_numbers
from calibrant._core.lattice import AUDIT_STARTS
from calibrant._core.spectrum import Spectrum

# Each pool holds a number for every class, so a model with more classes than this gets fewer pools.
_MANY_CLASSES = 1 << 14
_POOLS_FOR_MANY_CLASSES = 32


def assign_pools(keys: Array, classes: int, documents: Array | None) -> Array:
    """Return the pool of each document's hash or block's key. A pool is documents whose class masses are summed.

    The pools of `documents` that are row numbers are always their blocks, so that a later batch's can be rotated.
    """
    if documents is None:
        return np.zeros_like(keys)
    pools = keys % np.uint64(BLOCKS)
    return (
        pools if classes <= _MANY_CLASSES or are_row_numbers(documents) else pools % np.uint64(_POOLS_FOR_MANY_CLASSES)
    )


@dataclass(frozen=True, eq=False)
class ClassMasses(Mergeable):
    """The sum of each class's probabilities over the rows of each pool. Rows without documents are one pool."""

    grid: Grid  # [0, pool, class]
    names: Array | None = None  # unless the classes are only numbered

    merge_rules = {"grid": merge, "names": keep_first}  # no shift by row count, as pools go by document

    def __len__(self) -> int:
        return len(self.grid.cells)

    def has_same_classes(self, other: ClassMasses) -> bool:
        if self.names is None or other.names is None:
            return self.names is other.names and len(self) == len(other)
        return self.names is other.names or np.array_equal(self.names, other.names)


@dataclass(frozen=True, eq=False)
class Breakdown(Mergeable):
    """A spectrum for each slice of the data, and the probability that the model gives to each class."""

    # By field and value: count, mass and mass times surprisal, by block and by the audit's bucket.
    spectra: Mapping[str, Mapping[str, Grid]] = field(default_factory=dict)
    classes: ClassMasses | None = None

    def merge(self, other: Breakdown, offset: int = 0) -> Breakdown:
        """Return the sums over both batches, dropping any field or class masses that the two do not share."""
        spectra = {}
        for name in self.spectra:
            if name in other.spectra:
                # Shift the blocks by the `offset` earlier rows here, as `merge` would not for a value that is new.
                later = {value: grid.fold(offset) if offset else grid for value, grid in other.spectra[name].items()}
                spectra[name] = merge(self.spectra[name], later)
                check_slice_count(name, len(spectra[name]))
        if self.classes is None or other.classes is None or not self.classes.has_same_classes(other.classes):
            return Breakdown(spectra)
        return Breakdown(spectra, self.classes.merge(other.classes))

    def rotate_pools(self, offset: int) -> Breakdown:
        """Return a copy for rows that are their own documents, and that come after `offset` others."""
        if self.classes is None:
            return self
        return replace(self, classes=replace(self.classes, grid=self.classes.grid.fold(offset)))

    def scale(self, factor: float) -> Breakdown:
        """Return the sums for weights that are all multiplied by a factor."""
        spectra = {
            name: {value: grid.scale(factor) for value, grid in grids.items()} for name, grids in self.spectra.items()
        }
        return Breakdown(spectra, self.classes and replace(self.classes, grid=self.classes.grid.scale(factor)))

    def named(self, names: Array) -> Breakdown:
        """Return a copy in which the classes have these names."""
        return self if self.classes is None else replace(self, classes=replace(self.classes, names=names))

    def spectrum(self, name: str, value: str) -> Spectrum:
        """Return one slice's spectrum, whose cells are the audit's buckets."""
        grid = self.spectra[name][value]
        return Spectrum(replace(grid, values=log(grid.values), logs=True), conditional=True)

    def state(self) -> State:
        """Return the saved form. The grids of one field's slices are stacked along the blocks."""
        header: Header = {"spectra": {}}
        arrays = {}
        for index, (name, grids) in enumerate(self.spectra.items()):
            header["spectra"][name] = [(value, len(grid.keys), grid.folded) for value, grid in grids.items()]
            arrays[f"{index}/keys"] = np.concatenate([np.empty(0, np.uint64), *(grid.keys for grid in grids.values())])
            expanded = (grid.expand(grid.keys, AUDIT_STARTS) for grid in grids.values())
            arrays[f"{index}/values"] = np.concatenate([np.empty((3, 0, len(AUDIT_STARTS))), *expanded], axis=1)
        if self.classes is not None:
            arrays |= {"pools": self.classes.grid.keys, "masses": self.classes.grid.values[0]}
            if self.classes.names is not None:
                arrays["names"] = labels_to_array(self.classes.names)
        return State(header, arrays)

    @classmethod
    def restore(cls, state: State) -> Breakdown:
        """Return the breakdown that `state` saved."""
        header, arrays = state
        spectra: dict[str, dict[str, Grid]] = {}
        for index, (name, slices) in enumerate(header["spectra"].items()):
            keys, values = arrays[f"{index}/keys"], arrays[f"{index}/values"]
            if values.shape != (3, len(keys), len(AUDIT_STARTS)) or not (values >= 0).all():
                raise ValueError("the slices' spectra are inconsistent")
            spectra[name] = {}
            start = 0
            for value, blocks, folded in slices:
                end = start + blocks
                spectra[name][value] = make_bucket_grid(keys[start:end], values[:, start:end], folded=folded)
                start = end
        if "masses" not in arrays:
            return cls(spectra)
        names = labels_from_array(arrays["names"]) if "names" in arrays else None
        masses = make_class_masses(arrays["pools"], arrays["masses"])
        if len(arrays["pools"]) != len(arrays["masses"]) or (names is not None and len(names) != len(masses)):
            raise ValueError("the classes' masses are inconsistent")
        return cls(spectra, replace(masses, names=names))


def make_bucket_grid(keys: Array, values: Array, folded: bool) -> Grid:
    """Return a grid of `values[layer, block, bucket]` over all of the audit's buckets, without the empty buckets."""
    used = values.any(axis=(0, 1))
    return Grid(keys, AUDIT_STARTS[used], values[..., used], folded)


def make_class_masses(pools: Array, masses: Array) -> ClassMasses:
    """Wrap `masses[pool, class]` as `ClassMasses`. `pools` has the number of each pool, from `assign_pools`."""
    return ClassMasses(Grid(pools, np.arange(masses.shape[1]), masses[None], folded=True))
