"""The records that every path takes and gives: where each row is counted, what comes of that, and a map."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, runs
from calibrant._core.breakdown import by_bucket
from calibrant._core.fields import CodedField
from calibrant._core.grid import Grid


class GroupIndex(NamedTuple):
    """Each row's line in a table, which has so many lines. With none, nothing is counted."""

    line: Array
    lines: int

    @classmethod
    def none(cls, rows: int) -> "GroupIndex":
        return cls(np.zeros(rows, np.int64), 0)


class RowGroups(NamedTuple):
    """All the rows of a part are in one block, and all those of a block in one pool."""

    blocks: GroupIndex  # for the spectrum
    parts: GroupIndex  # for the spectra of slices, each of which is made of whole parts
    pools: GroupIndex  # for the classes' masses

    @classmethod
    def by_block(cls, block: Array, blocks: int) -> "RowGroups":
        return cls(GroupIndex(block, blocks), GroupIndex.none(len(block)), GroupIndex.none(len(block)))


class ScanResult(NamedTuple):
    logprob: Array  # of each row's target, or NaN for a bad row
    spectra: Array  # [block, cell, layer]: count, and mass relative to the cell's top
    coarse: Array  # [part, layer, bucket of the audit]: count, mass, and mass times surprisal
    classes: Array  # [pool, class]: mass


class MapParameters(NamedTuple):
    """The surprisal s becomes offset + slope * s from each knot on. `floor` is 0 if there is none."""

    knots: Array
    slopes: Array
    offsets: Array
    biases: Array  # one for each class, or a single 0
    floor: float


def numbered(values: Array, bound: int) -> GroupIndex:
    """Numbers under `bound` as lines, in their order and without gaps."""
    if bound > 8 * len(values):
        distinct, line = np.unique(values, return_inverse=True)
        return GroupIndex(line, len(distinct))
    ranks = np.cumsum(np.bincount(values, minlength=bound) > 0)
    return GroupIndex(ranks[values] - 1, int(ranks[-1]))


def parts_of(blocks: GroupIndex, fields: Mapping[str, CodedField]) -> GroupIndex:
    parts = blocks
    for values, codes in fields.values():
        parts = numbered(parts.line * len(values) + codes, parts.lines * len(values))
    return parts


def spectra_of(field: CodedField, sorting: RowGroups, coarse: Array, keys: Array, folded: bool) -> dict[str, Grid]:
    """Each slice's, from those of its parts. `keys` are the blocks'."""
    place = np.empty(sorting.parts.lines, np.int64)
    place[sorting.parts.line] = field.codes * len(keys) + sorting.blocks.line
    order = np.argsort(place, kind="stable")
    starts, _ = runs(place[order])
    sums = coarse[order] if len(starts) == len(order) else np.add.reduceat(coarse[order], starts)
    code, block = np.divmod(place[order][starts], len(keys))
    return {
        field.values[code[at]]: by_bucket(keys[block[at : at + size]], sums[at : at + size].swapaxes(0, 1), folded)
        for at, size in zip(*runs(code), strict=True)
    }
