"""The compiled kernel that samples a sketch of each row's distribution (docs/methods.md#a-sketch).

A row's normaliser is a pair (anchor, offset), under which the logit x has the surprisal (anchor - x) + offset.
"""

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper
from calibrant._core.reference import MAX_SKETCH_RATE, MIN_LOG_CHANCE, SKETCH_HEAD_SHARE, SKETCH_TAIL_POWER
from calibrant._logits.cpu.divergence_kernel import SPAN
from calibrant._logits.cpu.simd import add_in_any_order, decode, exp, read_row, use_widest_vectors


@compiled_helper
def _fill_powers(row: Array, anchor: float, offset: float, power: float, out: Array) -> None:
    """Fill `out` with each probability raised to `power`, or with 0 where that is too small for float32."""
    use_widest_vectors()
    top = type(decode(row[0]))(anchor)
    for i in range(np.uint64(len(row))):
        log_power = (np.float32(decode(row[i]) - top) - np.float32(offset)) * np.float32(power)
        out[i] = exp(log_power) if log_power > np.float32(MIN_LOG_CHANCE) else np.float32(0)


@compiled_helper
def _split_at_cap(values: Array, cap: np.float32) -> tuple[int, float]:
    """Return the number of values that reach the cap, and the sum of the others."""
    use_widest_vectors()
    count = np.int32(0)
    total = np.float32(0)
    for i in range(np.uint64(len(values))):
        count = np.int32(count + np.int32(values[i] >= cap))
        total = add_in_any_order(total, values[i] if values[i] < cap else np.float32(0))
    return int(count), float(np.float64(total))


@compiled_helper
def _solve_rate(values: Array, size: float) -> float:
    """Return the rate at which min(1, rate * value) adds up to `size`.

    Each round caps more values, and no round overshoots.
    """
    rate = 0.0
    previous_count = -1
    while True:
        count = 0
        uncapped_sum = 0.0
        cap = np.float32(1 / rate)
        for start in range(0, len(values), SPAN):
            span_count, span_sum = _split_at_cap(values[start : start + SPAN], cap)
            count = count + span_count
            uncapped_sum = uncapped_sum + span_sum
        if count <= previous_count or count >= size:
            return rate
        rate = min((size - count) / uncapped_sum, MAX_SKETCH_RATE)
        previous_count = count


@compiled
def sample(
    layout: tuple[Array, Array, int, Array],
    normalisers: Array,
    uniforms: Array,
    ids: Array,
    rates: Array,
    scratch: Array,
) -> None:
    """Fill `ids` with a systematic sample of each row's outcomes, and `rates` with its (a, b).

    An outcome's inclusion probability is min(1, a p + b p ** SKETCH_TAIL_POWER). It is kept wherever the cumulative sum
    of those, started at the row's entry of `uniforms`, passes a whole number. `layout` is a `host.RowLayout`.
    """
    size = ids.shape[1] - 1
    plain = scratch[0]
    flatter = scratch[1]
    for r in range(len(uniforms)):
        row = read_row(layout[0], layout[1][r], layout[2], layout[3])
        _fill_powers(row, normalisers[r, 0], normalisers[r, 1], 1.0, plain)
        _fill_powers(row, normalisers[r, 0], normalisers[r, 1], SKETCH_TAIL_POWER, flatter)
        a = np.float32(_solve_rate(plain, size * SKETCH_HEAD_SHARE))
        b = np.float32(_solve_rate(flatter, size * (1 - SKETCH_HEAD_SHARE)))
        rates[r, 0] = a
        rates[r, 1] = b
        for i in range(np.uint64(len(row))):
            inclusion = a * plain[i] + b * flatter[i]
            plain[i] = inclusion if inclusion < np.float32(1) else np.float32(1)
        cumulative = uniforms[r]
        count = 0
        for i in range(np.uint64(len(row))):
            cumulative += plain[i]
            if cumulative >= count + 1:
                ids[r, count] = i
                count += 1
                if count > size:  # Only rounding can bring this about.
                    break
