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
from calibrant._base.compiling import compiled, helper, intrinsic, overload

# What an intrinsic returns: its signature, and the function that emits its instructions.
Emitted: TypeAlias = tuple[Signature, Callable[..., ir.Value]]
LOG2E = 1 / math.log(2)
# 2**r on [-1/2, 1/2]: a least-squares fit at Chebyshev nodes, good to 2e-7, and the Taylor series, good to 2e-15.
_nodes = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
_SINGLE = tuple(np.polynomial.Polynomial.fit(_nodes, np.exp2(_nodes), 5).convert().coef.astype(np.float32))
_DOUBLE = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))
# (exp(r) - 1 - r) / r**2 for |r| up to ln(2) / 2, in the same two ways.
_reduced = _nodes * math.log(2)
_SINGLE_REST = tuple(
    np.polynomial.Polynomial.fit(_reduced, (np.expm1(_reduced) - _reduced) / _reduced**2, 3).convert().coef.astype("f4")
)
_DOUBLE_REST = tuple(1 / math.factorial(k) for k in range(2, 13))


def _reinterpret(source: types.Type, target: types.Type) -> Any:
    def typer(_context: Typing, value: types.Type) -> Emitted:
        return target(source), lambda context, builder, _, args: builder.bitcast(*args, context.get_value_type(target))

    return intrinsic(typer)


_single_from_bits = _reinterpret(types.uint32, types.float32)
bits_of_single = _reinterpret(types.float32, types.uint32)
_double_from_bits = _reinterpret(types.uint64, types.float64)
_bits_of_double = _reinterpret(types.float64, types.uint64)


@intrinsic
def add_in_any_order(_context: Typing, total: types.Type, term: types.Type) -> Emitted:
    """total + term, free to be reordered. Allowing that for a whole loop would undo the rounding trick in `exp`."""
    return term(term, term), lambda _ctx, builder, _, args: builder.fadd(*args, flags=("reassoc", "nsz", "contract"))


@intrinsic
def multiply_add(_context: Typing, factor: types.Type, other: types.Type, term: types.Type) -> Emitted:
    """factor * other + term, in one instruction where there is one."""

    def generate(_context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.fadd(builder.fmul(*arguments[:2], flags=("contract",)), arguments[2], flags=("contract",))

    return term(term, term, term), generate


def _extreme(name: str) -> Any:
    def typer(_context: Typing, first: types.Type, second: types.Type) -> Emitted:
        def generate(_context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
            kind = arguments[0].type
            function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
            return builder.call(function, arguments, fastmath=("nnan", "nsz"))

        return second(second, second), generate

    return intrinsic(typer)


# Of two floats that are not NaN, in one instruction.
larger, smaller = _extreme("llvm.maxnum"), _extreme("llvm.minnum")


@helper
def clamp(value: np.float32, top: np.float32) -> Any:
    """A float32 brought within 0 and `top`. Comparing its bits as integers takes half the instructions."""
    bits = max(np.int32(bits_of_single(value)), np.int32(0))
    return _single_from_bits(np.uint32(min(bits, np.int32(bits_of_single(top)))))


@intrinsic
def use_widest_vectors(_context: Typing) -> Emitted:
    """Let the calling function use 512-bit vectors, which LLVM otherwise avoids on Intel's processors."""

    def generate(context: Target, builder: ir.IRBuilder, _: Signature, _arguments: list[ir.Value]) -> ir.Value:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), generate


def _prefetcher(locality: int) -> Any:
    def typer(_context: Typing, array: types.Type, index: types.Type) -> Emitted:
        def generate(context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
            address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
            pointer, whole = ir.IntType(8).as_pointer(), ir.IntType(32)
            signature = ir.FunctionType(ir.VoidType(), [pointer, whole, whole, whole])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
            builder.call(function, [builder.bitcast(address, pointer), whole(0), whole(locality), whole(1)])
            return context.get_dummy_value()

        return types.none(array, index), generate

    return intrinsic(typer)


# Each starts bringing array[index] into a cache. An index out of range is harmless.
prefetch_to_l1, prefetch_to_l2 = _prefetcher(3), _prefetcher(2)


@compiled
def row_of(flat: Array, offset: int, stride: int, gathered: Array) -> Array:
    """One row, in place or else copied into `gathered`."""
    if stride == 1:
        return flat[offset : offset + len(gathered)]
    for i in range(len(gathered)):
        gathered[i] = flat[offset + i * stride]
    return gathered


def decode(raw: Any) -> Any:
    """A stored logit as a float. bfloat16 arrives as uint16 and float16 as int16, since Numba has neither."""
    raise NotImplementedError("only for compiled code")


@overload(decode)
def _decode(raw: Any) -> Callable[..., object]:
    def bfloat(raw: Any) -> object:
        return _single_from_bits(np.uint32(np.uint32(raw) << 16))

    def half(raw: Any) -> object:
        bits = np.uint32(np.int32(raw) << 13)
        special = np.uint32(0x70000000) if (bits & 0x0F800000) == 0x0F800000 else np.uint32(0)
        return _single_from_bits(np.uint32((bits & 0x8FFFFFFF) | special)) * np.float32(2.0**112)

    def same(raw: Any) -> object:
        return raw

    if raw == types.uint16:
        return bfloat
    return half if raw == types.int16 else same


def exp(x: Any) -> Any:
    """exp(x) for x clamped to [-80, 80], keeping NaN."""
    raise NotImplementedError("only for compiled code")


@overload(exp, fastmath={"contract"}, forceinline=True)
def _exp(x: Any) -> Callable[..., object]:
    # Adding the magic number rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
    # With the product between them, each clamp compiles to one instruction.
    def single(x: Any) -> object:
        x = (np.float32(80) if x > np.float32(80) else x) * np.float32(LOG2E)
        x = np.float32(-80 * LOG2E) if x < np.float32(-80 * LOG2E) else x
        magic = np.float32(1.5 * 2**23 + 127)
        rounded = x + magic
        r = x - (rounded - magic)
        c = _SINGLE
        power = ((((c[5] * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _single_from_bits(np.uint32(bits_of_single(rounded) << 23))

    def double(x: Any) -> object:
        x = (80.0 if x > 80.0 else x) * LOG2E
        x = -80 * LOG2E if x < -80 * LOG2E else x
        magic = 1.5 * 2**52 + 1023
        rounded = x + magic
        r = x - (rounded - magic)
        c = _DOUBLE
        power = (((((c[12] * r + c[11]) * r + c[10]) * r + c[9]) * r + c[8]) * r + c[7]) * r + c[6]
        power = (((((power * r + c[5]) * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]
        return power * _double_from_bits(np.uint64(_bits_of_double(rounded) << np.uint64(52)))

    return single if x == types.float32 else double


def exp_parts(x: Any) -> Any:
    """A power of two s and a rest r with exp(x) = s (1 + r), for x within 80 of 0. Near 0, r is expm1(x)."""
    raise NotImplementedError("only for compiled code")


@overload(exp_parts, fastmath={"contract"}, forceinline=True)
def _exp_parts(x: Any) -> Callable[..., object]:
    def single(x: Any) -> object:
        magic = np.float32(1.5 * 2**23 + 127)
        rounded = x * np.float32(LOG2E) + magic
        r, c = x - (rounded - magic) * np.float32(1 / LOG2E), _SINGLE_REST
        rest = (((c[3] * r + c[2]) * r + c[1]) * r + c[0]) * (r * r) + r
        return _single_from_bits(np.uint32(bits_of_single(rounded) << 23)), rest

    def double(x: Any) -> object:
        magic = 1.5 * 2**52 + 1023
        rounded = x * LOG2E + magic
        r, c = x - (rounded - magic) * (1 / LOG2E), _DOUBLE_REST
        rest = ((((c[10] * r + c[9]) * r + c[8]) * r + c[7]) * r + c[6]) * r + c[5]
        rest = (((((rest * r + c[4]) * r + c[3]) * r + c[2]) * r + c[1]) * r + c[0]) * (r * r) + r
        return _double_from_bits(np.uint64(_bits_of_double(rounded) << np.uint64(52))), rest

    return single if x == types.float32 else double


@helper
def log1p(x: float) -> Any:
    """ln(1 + x) for a finite float64 that is not negative, by the series of the inverse hyperbolic tangent."""
    bits = np.uint64(_bits_of_double((1 + x) * math.sqrt(2)))
    power = np.int64(bits >> np.uint64(52)) - 1023
    rest = (1 + x) * _double_from_bits(np.uint64((1023 - power) << 52)) - 1 if power else x
    z = rest / (2 + rest)
    w = z * z
    series = ((((1 / 21 * w + 1 / 19) * w + 1 / 17) * w + 1 / 15) * w + 1 / 13) * w + 1 / 11
    series = ((((series * w + 1 / 9) * w + 1 / 7) * w + 1 / 5) * w + 1 / 3) * w + 1
    return power * math.log(2) + 2 * z * series
