"""The compiled kernel that applies a piecewise linear map of surprisal. It reads each row from memory only once.

A row's normaliser is a pair (anchor, offset), under which the logit x has the surprisal (anchor - x) + offset.
"""

import math
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._logits.cpu.normaliser import SPAN, find_normaliser
from calibrant._logits.cpu.simd import decode, larger, multiply_add, read_row, smaller, use_widest_vectors

_PIECES_PER_PASS = 4
_CHUNK = 1024


def tabulate_pieces(knots: Array, slopes: Array) -> Array:
    """Return the (start, width, slope) of each linear piece, shaped (pieces, 3).

    The map's last piece, which has no end, comes first. The others are padded with zeros to a multiple of four.
    """
    table = np.zeros((1 + -(-(len(knots) - 1) // _PIECES_PER_PASS) * _PIECES_PER_PASS, 3))
    table[: len(knots)] = np.roll(np.column_stack((knots, np.diff(knots, append=np.inf), slopes)), 1, axis=0)
    return table


@compiled_helper
def _decode_row(row: Array, out: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(row))):
        out[i] = decode(row[i])


@compiled_helper
def _map_surprisals(
    values: Array, anchor: Any, offset: Any, max_surprisal: Any, pieces: Array, surprisals: Array
) -> None:
    """Replace logits by minus their mapped surprisals.

    Every piece's contribution is added to every outcome, because a search for the right piece does not vectorise.
    """
    use_widest_vectors()
    zero = values.dtype.type(0)
    start = pieces[0, 0]
    slope = -pieces[0, 2]
    for i in range(np.uint64(len(values))):
        surprisals[i] = surprisal = smaller((anchor - values[i]) + offset, max_surprisal)
        values[i] = slope * larger(surprisal - start, zero)
    for first in range(1, len(pieces), _PIECES_PER_PASS):
        group = pieces[first:]
        # Each of these is a piece's start, its width, and minus its slope.
        a = (group[0, 0], group[0, 1], -group[0, 2])
        b = (group[1, 0], group[1, 1], -group[1, 2])
        c = (group[2, 0], group[2, 1], -group[2, 2])
        d = (group[3, 0], group[3, 1], -group[3, 2])
        for i in range(np.uint64(len(values))):
            surprisal = surprisals[i]
            total = values[i]
            total = multiply_add(smaller(larger(surprisal - a[0], zero), a[1]), a[2], total)
            total = multiply_add(smaller(larger(surprisal - b[0], zero), b[1]), b[2], total)
            total = multiply_add(smaller(larger(surprisal - c[0], zero), c[1]), c[2], total)
            values[i] = multiply_add(smaller(larger(surprisal - d[0], zero), d[1]), d[2], total)


@compiled_helper
def _add_biases(biases: Array, values: Array) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(biases))):
        values[i] += biases[i]


@compiled_helper
def _subtract_normaliser(values: Array, anchor: Any, offset: Any) -> None:
    use_widest_vectors()
    for i in range(np.uint64(len(values))):
        values[i] = (values[i] - anchor) - offset


@compiled_helper
def _apply_floor(values: Array, floor: float) -> None:
    """Mix log-probabilities with the uniform distribution, so that no probability is below `floor`."""
    for i in range(np.uint64(len(values))):
        values[i] = min(math.log(floor + (1 - floor * len(values)) * math.exp(values[i])), 0.0)


@compiled
def apply(layout: tuple[Array, Array, int, Array], pieces: Array, biases: Array, floor: float, out: Array) -> None:
    """Fill `out` with each row's mapped log-probabilities, or with NaN where the row's softmax is undefined.

    `layout` is a `host.RowLayout`. `biases` may be empty, and `floor` may be 0.
    """
    flat, row_starts, stride, buffer = layout
    dtype = out.dtype.type
    spans = np.empty((2, -(-len(buffer) // SPAN)))
    surprisals = np.empty(_CHUNK, out.dtype)
    max_surprisal = dtype(-math.log(floor) if floor else math.inf)
    for r in range(len(row_starts)):
        values = out[r]
        _decode_row(read_row(flat, row_starts[r], stride, buffer), values)
        anchor, offset = find_normaliser(values, 0, spans[0], spans[1], surprisals[:0], spans[0, :0])
        if math.isnan(offset):
            values[:] = math.nan
            continue
        for start in range(0, len(values), _CHUNK):
            _map_surprisals(
                values[start : start + _CHUNK], dtype(anchor), dtype(offset), max_surprisal, pieces, surprisals
            )
        _add_biases(biases, values)
        anchor, offset = find_normaliser(values, 0, spans[0], spans[1], surprisals[:0], spans[0, :0])
        _subtract_normaliser(values, dtype(anchor), dtype(offset))
        if floor:
            _apply_floor(values, floor)
