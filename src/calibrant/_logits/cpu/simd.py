"""Scalar building blocks, written so that LLVM vectorises the loops that use them."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext as Target
from numba.core.typing import BaseContext as Typing, Signature

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled, compiled_helper, intrinsic, overload

# What an intrinsic returns: its signature, and the function that emits its instructions.
Emitted: TypeAlias = tuple[Signature, Callable[..., ir.Value]]
LOG2E = 1 / math.log(2)
# Polynomials for 2**r on [-1/2, 1/2]. That for float32 is a least-squares fit at Chebyshev nodes, good to 2e-7, and
# that for float64 is the Taylor series, good to 2e-15.
_nodes = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
_EXP2_FLOAT32 = tuple(np.polynomial.Polynomial.fit(_nodes, np.exp2(_nodes), 5).convert().coef.astype(np.float32))
_EXP2_FLOAT64 = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))
# Polynomials for (exp(r) - 1 - r) / r**2 with |r| up to ln(2) / 2, found in the same two ways.
_reduced = _nodes * math.log(2)
_EXPM1_FLOAT32 = tuple(
    np.polynomial.Polynomial.fit(_reduced, (np.expm1(_reduced) - _reduced) / _reduced**2, 3).convert().coef.astype("f4")
)
_EXPM1_FLOAT64 = tuple(1 / math.factorial(k) for k in range(2, 13))


def _make_bitcast(source: types.Type, target: types.Type) -> Any:
    """Return an intrinsic that reads the bits of a value as another type."""

    def typer(_context: Typing, value: types.Type) -> Emitted:
        return target(source), lambda context, builder, _, args: builder.bitcast(*args, context.get_value_type(target))

    return intrinsic(typer)


_float32_from_bits = _make_bitcast(types.uint32, types.float32)
float32_to_bits = _make_bitcast(types.float32, types.uint32)
_float64_from_bits = _make_bitcast(types.uint64, types.float64)
_float64_to_bits = _make_bitcast(types.float64, types.uint64)


@intrinsic
def add_in_any_order(_context: Typing, total: types.Type, term: types.Type) -> Emitted:
    """Return total + term, and let LLVM reorder such additions so that a sum vectorises.

    Allowing that for a whole loop would undo the rounding trick in `exp`.
    """
    return term(term, term), lambda _ctx, builder, _, args: builder.fadd(*args, flags=("reassoc", "nsz", "contract"))


@intrinsic
def multiply_add(_context: Typing, factor: types.Type, other: types.Type, term: types.Type) -> Emitted:
    """Return factor * other + term, in one instruction where the processor has one."""

    def generate(_context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.fadd(builder.fmul(*arguments[:2], flags=("contract",)), arguments[2], flags=("contract",))

    return term(term, term, term), generate


@intrinsic
def select(_context: Typing, condition: types.Type, chosen: types.Type, other: types.Type) -> Emitted:
    """Return `chosen if condition else other` without a branch. Several branches in a row vectorise badly."""
    return chosen(types.boolean, chosen, chosen), lambda _ctx, builder, _, args: builder.select(*args)


def _make_min_or_max(name: str) -> Any:
    """Return an intrinsic that calls LLVM's minimum or maximum of this name."""

    def typer(_context: Typing, first: types.Type, second: types.Type) -> Emitted:
        def generate(_context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
            float_type = arguments[0].type
            function = builder.module.declare_intrinsic(
                name, [float_type], ir.FunctionType(float_type, [float_type, float_type])
            )
            return builder.call(function, arguments, fastmath=("nnan", "nsz"))

        return second(second, second), generate

    return intrinsic(typer)


# The maximum and the minimum of two floats that are not NaN, each in one instruction.
larger = _make_min_or_max("llvm.maxnum")
smaller = _make_min_or_max("llvm.minnum")


@compiled_helper
def clamp(value: np.float32, upper: np.float32) -> Any:
    """Return a float32 clamped to [0, upper]. Comparing its bits as integers takes half the instructions."""
    bits = max(np.int32(float32_to_bits(value)), np.int32(0))
    return _float32_from_bits(np.uint32(min(bits, np.int32(float32_to_bits(upper)))))


@intrinsic
def use_widest_vectors(_context: Typing) -> Emitted:
    """Let the calling function use 512-bit vectors, which LLVM otherwise avoids on Intel's processors."""

    def generate(context: Target, builder: ir.IRBuilder, _: Signature, _arguments: list[ir.Value]) -> ir.Value:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), generate


def _make_prefetch(locality: int) -> Any:
    """Return an intrinsic that prefetches an element of an array. A higher `locality` means a nearer cache."""

    def typer(_context: Typing, array: types.Type, index: types.Type) -> Emitted:
        def generate(context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
            address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
            pointer = ir.IntType(8).as_pointer()
            int32 = ir.IntType(32)
            signature = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
            builder.call(function, [builder.bitcast(address, pointer), int32(0), int32(locality), int32(1)])
            return context.get_dummy_value()

        return types.none(array, index), generate

    return intrinsic(typer)


# Each starts bringing array[index] into a cache. An index out of range is harmless.
prefetch_to_l1 = _make_prefetch(3)
prefetch_to_l2 = _make_prefetch(2)


@compiled
def read_row(flat: Array, start: int, stride: int, buffer: Array) -> Array:
    """Return one row of logits: a view if it is contiguous, and otherwise a copy in `buffer`, which is one row long."""
    if stride == 1:
        return flat[start : start + len(buffer)]
    for i in range(len(buffer)):
        buffer[i] = flat[start + i * stride]
    return buffer


def decode(raw: Any) -> Any:
    """Return a stored logit as a float. bfloat16 arrives as uint16 and float16 as int16, since Numba has neither."""
    raise NotImplementedError("only for compiled code")


@overload(decode)
def _decode(raw: Any) -> Callable[..., object]:
    def from_bfloat16(raw: Any) -> object:
        return _float32_from_bits(np.uint32(np.uint32(raw) << 16))

    def from_float16(raw: Any) -> object:
        # Move the bits to float32's places. `special` keeps inf and NaN, and 2**112 corrects the exponent's bias.
        bits = np.uint32(np.int32(raw) << 13)
        special = np.uint32(0x70000000) if (bits & 0x0F800000) == 0x0F800000 else np.uint32(0)
        return _float32_from_bits(np.uint32((bits & 0x8FFFFFFF) | special)) * np.float32(2.0**112)

    def unchanged(raw: Any) -> object:
        return raw

    if raw == types.uint16:
        return from_bfloat16
    return from_float16 if raw == types.int16 else unchanged


def exp(x: Any) -> Any:
    """Return exp(x) with x clamped to [-80, 80]. NaN stays NaN."""
    raise NotImplementedError("only for compiled code")


@overload(exp, fastmath={"contract"}, forceinline=True)
def _exp(x: Any) -> Callable[..., object]:
    """Compile `exp` for the type of x, as a whole power of 2 times a polynomial in the remainder."""

    # Adding the magic number rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
    # With the product between them, each clamp compiles to one instruction.
    def single(x: Any) -> object:
        x = (np.float32(80) if x > np.float32(80) else x) * np.float32(LOG2E)
        x = np.float32(-80 * LOG2E) if x < np.float32(-80 * LOG2E) else x
        magic = np.float32(1.5 * 2**23 + 127)
        rounded = x + magic
        r = x - (rounded - magic)
        c = _EXP2_FLOAT32
        power = ((((c[5] * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _float32_from_bits(np.uint32(float32_to_bits(rounded) << 23))

    def double(x: Any) -> object:
        x = (80.0 if x > 80.0 else x) * LOG2E
        x = -80 * LOG2E if x < -80 * LOG2E else x
        magic = 1.5 * 2**52 + 1023
        rounded = x + magic
        r = x - (rounded - magic)
        c = _EXP2_FLOAT64
        power = (((((c[12] * r + c[11]) * r + c[10]) * r + c[9]) * r + c[8]) * r + c[7]) * r + c[6]
        power = (((((power * r + c[5]) * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _float64_from_bits(np.uint64(_float64_to_bits(rounded) << np.uint64(52)))

    return single if x == types.float32 else double


def exp_parts(x: Any) -> Any:
    """Return a power of two s and a remainder r such that exp(x) = s (1 + r).

    x must lie within 80 of 0. Near 0, r is expm1(x).
    """
    raise NotImplementedError("only for compiled code")


@overload(exp_parts, fastmath={"contract"}, forceinline=True)
def _exp_parts(x: Any) -> Callable[..., object]:
    """Compile `exp_parts` for the type of x, by the same reduction as `exp`."""

    def single(x: Any) -> object:
        magic = np.float32(1.5 * 2**23 + 127)
        rounded = x * np.float32(LOG2E) + magic
        r = x - (rounded - magic) * np.float32(1 / LOG2E)
        c = _EXPM1_FLOAT32
        remainder = (((c[3] * r + c[2]) * r + c[1]) * r + c[0]) * (r * r) + r
        return _float32_from_bits(np.uint32(float32_to_bits(rounded) << 23)), remainder

    def double(x: Any) -> object:
        magic = 1.5 * 2**52 + 1023
        rounded = x * LOG2E + magic
        r = x - (rounded - magic) * (1 / LOG2E)
        c = _EXPM1_FLOAT64
        remainder = ((((c[10] * r + c[9]) * r + c[8]) * r + c[7]) * r + c[6]) * r + c[5]
        remainder = (((((remainder * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]) * (r * r) + r
        return _float64_from_bits(np.uint64(_float64_to_bits(rounded) << np.uint64(52))), remainder

    return single if x == types.float32 else double


@compiled_helper
def log1p(x: float) -> Any:
    """Return ln(1 + x) for a finite, non-negative float64, by the series of the inverse hyperbolic tangent."""
    bits = np.uint64(_float64_to_bits((1 + x) * math.sqrt(2)))
    exponent = np.int64(bits >> np.uint64(52)) - 1023
    reduced = (1 + x) * _float64_from_bits(np.uint64((1023 - exponent) << 52)) - 1 if exponent else x
    z = reduced / (2 + reduced)
    w = z * z
    series = ((((1 / 21 * w + 1 / 19) * w + 1 / 17) * w + 1 / 15) * w + 1 / 13) * w + 1 / 11
    series = ((((series * w + 1 / 9) * w + 1 / 7) * w + 1 / 5) * w + 1 / 3) * w + 1
    return exponent * math.log(2) + 2 * z * series
