"""The compiled kernel that applies a map. It reads each row from memory once, and the rest happens in cache."""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._logits.cpu.normaliser import SPAN, normaliser
from calibrant._logits.cpu.simd import decode, larger, multiply_add, row_of, smaller, use_widest_vectors

_AT_ONCE = 4  # pieces
_STRETCH = 1024


def pieces_of(knots: Array, slopes: Array) -> Array:
    """Rows of start, width and slope. The first is the last piece, which has no end, and the others come in fours."""
    table = np.zeros((1 + -(-(len(knots) - 1) // _AT_ONCE) * _AT_ONCE, 3))
    table[: len(knots)] = np.roll(np.column_stack((knots, np.diff(knots, append=np.inf), slopes)), 1, axis=0)
    return table


@helper
def _copy(row: Array, out: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(row))):
        out[i] = decode(row[i])


@helper
def _map(values: Array, anchor: Any, offset: Any, most: Any, pieces: Array, surprisals: Array) -> None:
    """Logits become minus their mapped surprisals. Every piece is added to all, as a search does not vectorise."""
    use_widest_vectors()
    zero, start, slope = values.dtype.type(0), pieces[0, 0], -pieces[0, 2]
    for i in range(np.uint64(len(values))):
        surprisals[i] = surprisal = smaller((anchor - values[i]) + offset, most)
        values[i] = slope * larger(surprisal - start, zero)
    for first in range(1, len(pieces), _AT_ONCE):
        own = pieces[first:]
        a, b, c, d = (
            (own[0, 0], own[0, 1], -own[0, 2]),
            (own[1, 0], own[1, 1], -own[1, 2]),
            (own[2, 0], own[2, 1], -own[2, 2]),
            (own[3, 0], own[3, 1], -own[3, 2]),
        )
        for i in range(np.uint64(len(values))):
            surprisal, total = surprisals[i], values[i]
            total = multiply_add(smaller(larger(surprisal - a[0], zero), a[1]), a[2], total)
            total = multiply_add(smaller(larger(surprisal - b[0], zero), b[1]), b[2], total)
            total = multiply_add(smaller(larger(surprisal - c[0], zero), c[1]), c[2], total)
            values[i] = multiply_add(smaller(larger(surprisal - d[0], zero), d[1]), d[2], total)


@helper
def _add(biases: Array, values: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(biases))):
        values[i] += biases[i]


@helper
def _shift(values: Array, anchor: Any, offset: Any) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(values))):
        values[i] = (values[i] - anchor) - offset


@helper
def _lift(values: Array, floor: float) -> None:
    for i in range(np.uint64(len(values))):
        values[i] = min(math.log(floor + (1 - floor * len(values)) * math.exp(values[i])), 0.0)


@compiled
def apply(side: tuple[Array, Array, int, Array], pieces: Array, biases: Array, floor: float, out: Array) -> None:
    """Fill the rows of `out`. `biases` may be empty and `floor` 0. A bad row gives NaN."""
    flat, offsets, stride, gathered = side
    kind, spans, surprisals = out.dtype.type, np.empty((2, -(-len(gathered) // SPAN))), np.empty(_STRETCH, out.dtype)
    most = kind(-math.log(floor) if floor else math.inf)
    for r in range(len(offsets)):
        values = out[r]
        _copy(row_of(flat, offsets[r], stride, gathered), values)
        anchor, offset = normaliser(values, 0, spans[0], spans[1], surprisals[:0])
        if math.isnan(offset):
            values[:] = math.nan
            continue
        for start in range(0, len(values), _STRETCH):
            _map(values[start : start + _STRETCH], kind(anchor), kind(offset), most, pieces, surprisals)
        _add(biases, values)
        anchor, offset = normaliser(values, 0, spans[0], spans[1], surprisals[:0])
        _shift(values, kind(anchor), kind(offset))
        if floor:
            _lift(values, floor)
