"""Scalar building blocks, written so that LLVM vectorises the loops that use them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from calibrant._compiling import intrinsic, overload

LOG2E = 1 / math.log(2)
# Least-squares fits of 2**r on [-1/2, 1/2], at Chebyshev nodes. Relative errors: 2e-7 and 2e-15.
_nodes = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
_SINGLE = tuple(np.polynomial.Polynomial.fit(_nodes, np.exp2(_nodes), 5).convert().coef.astype(np.float32))
_DOUBLE = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))


def _reinterpret(source: Any, target: Any) -> Any:
    def typer(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typer)


_single_from_bits = _reinterpret(types.uint32, types.float32)
_bits_of_single = _reinterpret(types.float32, types.uint32)
_double_from_bits = _reinterpret(types.uint64, types.float64)
_bits_of_double = _reinterpret(types.float64, types.uint64)


@intrinsic
def add_in_any_order(_context: Any, total: Any, term: Any) -> Any:
    """total + term, free to be reordered. Allowing that for a whole loop would undo the rounding trick in `exp`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc", "nsz"))

    return term(term, term), generate


def decode(raw: Any) -> Any:
    """A stored logit as a float. bfloat16 arrives as uint16 and float16 as int16, since Numba has neither."""
    raise NotImplementedError("only for compiled code")


@overload(decode)
def _decode(raw: Any) -> Any:
    def bfloat(raw: Any) -> Any:
        return _single_from_bits(np.uint32(np.uint32(raw) << 16))

    def half(raw: Any) -> Any:
        bits = np.uint32(np.int32(raw) << 13)
        special = np.uint32(0x70000000) if (bits & 0x0F800000) == 0x0F800000 else np.uint32(0)
        return _single_from_bits(np.uint32((bits & 0x8FFFFFFF) | special)) * np.float32(2.0**112)

    def same(raw: Any) -> Any:
        return raw

    return {types.uint16: bfloat, types.int16: half}.get(raw, same)


def exp(x: Any) -> Any:
    """exp(x) for x clamped to [-80, 80], keeping NaN."""
    raise NotImplementedError("only for compiled code")


@overload(exp, fastmath={"contract"}, forceinline=True)
def _exp(x: Any) -> Any:
    # Adding the magic number rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
    def single(x: Any) -> Any:
        x = np.float32(-80) if x < np.float32(-80) else x
        x = np.float32(80) if x > np.float32(80) else x
        magic = np.float32(1.5 * 2**23 + 127)
        rounded = x * np.float32(LOG2E) + magic
        r = x * np.float32(LOG2E) - (rounded - magic)
        c = _SINGLE
        power = ((((c[5] * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _single_from_bits(np.uint32(_bits_of_single(rounded) << 23))

    def double(x: Any) -> Any:
        x = -80.0 if x < -80.0 else x
        x = 80.0 if x > 80.0 else x
        magic = 1.5 * 2**52 + 1023
        rounded = x * LOG2E + magic
        r = x * LOG2E - (rounded - magic)
        c = _DOUBLE
        power = (((((c[12] * r + c[11]) * r + c[10]) * r + c[9]) * r + c[8]) * r + c[7]) * r + c[6]
        power = (((((power * r + c[5]) * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _double_from_bits(np.uint64(_bits_of_double(rounded) << np.uint64(52)))

    return single if x == types.float32 else double
