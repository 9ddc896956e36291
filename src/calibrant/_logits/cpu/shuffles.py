"""Work across the lanes of a vector, which LLVM does not find in scalar loops. Bounds are not checked."""

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext as Target
from numba.core.typing import BaseContext as Typing, Signature

from calibrant._base.compiling import intrinsic
from calibrant._logits.cpu.simd import Emitted

SQUARE_SIDE = 8
_INT32 = ir.IntType(32)
# Vectors that lie 1, 2 and then 4 apart are interleaved, in patterns for which processors have instructions.
_INTERLEAVINGS = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)
_COLUMN_OF_VECTOR = (0, 2, 1, 3, 4, 6, 5, 7)  # after those


@intrinsic
def transpose_square(
    _context: Typing, flat: types.Array, starts: types.Type, out: types.Type, stride: types.Type
) -> Emitted:
    """Set out[i * stride + r] to flat[starts[r] + i], for each i and r below `SQUARE_SIDE`."""

    def generate(context: Target, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        source, offsets, target = (
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        pointer = ir.VectorType(context.get_data_type(flat.dtype), SQUARE_SIDE).as_pointer()
        alignment = flat.dtype.bitwidth // 8
        vectors = []
        for r in range(SQUARE_SIDE):
            address = builder.gep(source, [builder.load(builder.gep(offsets, [_INT32(r)]))])
            vectors.append(builder.load(builder.bitcast(address, pointer), align=alignment))
        for distance, *patterns in _INTERLEAVINGS:
            for r in (r for r in range(SQUARE_SIDE) if not r & distance):
                vectors[r], vectors[r + distance] = (
                    builder.shuffle_vector(vectors[r], vectors[r + distance], ir.VectorType(_INT32, SQUARE_SIDE)(picks))
                    for picks in patterns
                )
        for i, vector in zip(_COLUMN_OF_VECTOR, vectors, strict=True):
            address = builder.gep(target, [builder.mul(arguments[3], arguments[3].type(i))])
            builder.store(vector, builder.bitcast(address, pointer), align=alignment)
        return context.get_dummy_value()

    return types.none(flat, starts, out, types.intp), generate


@intrinsic
def find_below(_context: Typing, values: types.Type, limit: types.Type) -> Emitted:
    """Return a uint64 whose bit i is set if values[i] is below `limit`, for 64 adjacent 32-bit values under 2**31."""

    def generate(context: Target, builder: ir.IRBuilder, _: Signature, arguments: list[ir.Value]) -> ir.Value:
        address = context.make_array(values)(context, builder, arguments[0]).data
        vector = builder.load(builder.bitcast(address, ir.VectorType(_INT32, 64).as_pointer()), align=4)
        limits = builder.insert_element(vector, arguments[1], _INT32(0))
        limits = builder.shuffle_vector(limits, limits, vector.type(None))
        return builder.bitcast(builder.icmp_signed("<", vector, limits), ir.IntType(64))

    return types.uint64(values, types.int32), generate


@intrinsic
def count_trailing_zeros(_context: Typing, bits: types.Type) -> Emitted:
    """Return the index of the lowest bit that is set in an integer, or its number of bits if it is 0."""
    return bits(bits), lambda _ctx, builder, _, args: builder.cttz(args[0], ir.IntType(1)(0))
