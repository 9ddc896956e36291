"""The compiled kernel that samples a sketch of each row's distribution (docs/methods.md#a-sketch)."""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, helper
from calibrant._core.reference import FLATTER, HEAD, LEAST_LOG
from calibrant._logits.cpu.divergence_kernel import SPAN
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, row_of, use_widest_vectors

_MOST_RATE = 1e30


@helper
def _powers(row: Array, anchor: float, offset: float, power: float, out: Array) -> None:
    use_widest_vectors()
    top = type(decode(row[0]))(anchor)
    for i in range(np.uint64(len(row))):
        logs = (np.float32(decode(row[i]) - top) - np.float32(offset)) * np.float32(power)
        out[i] = exp(logs) if logs > np.float32(LEAST_LOG) else np.float32(0)


@helper
def _under(values: Array, cap: np.float32) -> tuple[int, float]:
    """The number of values that reach the cap, and the sum of the others."""
    use_widest_vectors()
    count, total = np.int32(0), np.float32(0)
    for i in range(np.uint64(len(values))):
        count = np.int32(count + np.int32(values[i] >= cap))
        total = add_in_any_order(total, values[i] if values[i] < cap else np.float32(0))
    return int(count), float(np.float64(total))


@helper
def _rate(values: Array, size: float) -> float:
    """The r at which min(1, r * value) adds up to `size`. Each round caps more values, and none overshoots."""
    rate, capped = 0.0, -1
    while True:
        count, rest, cap = 0, 0.0, np.float32(1 / rate)
        for start in range(0, len(values), SPAN):
            more, part = _under(values[start : start + SPAN], cap)
            count, rest = count + more, rest + part
        if count <= capped or count >= size:
            return rate
        rate, capped = min((size - count) / rest, _MOST_RATE), count


@compiled
def sample(
    side: tuple[Array, Array, int, Array], normalisers: Array, starts: Array, ids: Array, rates: Array, scratch: Array
) -> None:
    """Systematic sampling: an outcome is kept wherever the running sum of the chances passes a whole number."""
    size = ids.shape[1] - 1
    plain, flatter = scratch[0], scratch[1]
    for r in range(len(starts)):
        row = row_of(side[0], side[1][r], side[2], side[3])
        _powers(row, normalisers[r, 0], normalisers[r, 1], 1.0, plain)
        _powers(row, normalisers[r, 0], normalisers[r, 1], FLATTER, flatter)
        a, b = np.float32(_rate(plain, size * HEAD)), np.float32(_rate(flatter, size * (1 - HEAD)))
        rates[r, 0], rates[r, 1] = a, b
        for i in range(np.uint64(len(row))):
            chance = a * plain[i] + b * flatter[i]
            plain[i] = chance if chance < np.float32(1) else np.float32(1)
        running, count = starts[r], 0
        for i in range(np.uint64(len(row))):
            running += plain[i]
            if running >= count + 1:
                ids[r, count] = i
                count += 1
                if count > size:  # which only rounding could bring about
                    break
