"""The one micro-kernel under both the linear layers and attention: a small matrix product held in vector registers.

Numba will not keep a tile of accumulators in registers by itself, so this is written as LLVM IR with
generic vector types, which LLVM lowers to AVX-512, AVX2, SSE or NEON.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# Two vectors for each row, the two weight vectors and one broadcast must fit in 32 registers, or in 16.
ROWS = 8 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 6
HAS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES

_INT, _LONG, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class _Vectors:
    """Emits vector instructions."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
        return self._builder.shuffle_vector(
            self._builder.insert_element(empty, scalar, _INT(0)), empty, _INTS(None)
        )

    def lanes_below(self, width: Any, first: int) -> Any:
        lanes = _INTS(list(range(first, first + LANES)))
        return self._builder.icmp_signed("<", lanes, self.splat(self._builder.trunc(width, _INT)))

    def load(self, pointer: Any, kind: Any = _FLOATS) -> Any:
        return self._builder.load(self._builder.bitcast(pointer, kind.as_pointer()), align=2)

    def load_masked(self, pointer: Any, mask: Any) -> Any:
        return self._call(
            f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, pointer, _INT(4), mask, _FLOATS(None)
        )

    def store_masked(self, value: Any, pointer: Any, mask: Any) -> None:
        self._call(
            f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, _INT(4), mask
        )

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)

    def prefetch(self, address: Any) -> None:
        self._call(
            "llvm.prefetch.p0",
            ir.VoidType(),
            self._builder.inttoptr(address, _BYTES),
            _INT(0),
            _INT(2),
            _INT(1),
        )

    def load_weights(self, pointer: Any, dtype: Any) -> list[Any]:
        """Two vectors of a packed panel, widened to float32."""
        builder = self._builder
        if (
            dtype == types.uint32
        ):  # a bfloat16 is the top half of a float32, and each word holds one for each vector
            pairs = self.load(pointer, _INTS)
            halves = (
                builder.shl(pairs, self.splat(_INT(16))),
                builder.and_(pairs, self.splat(_INT(-1 << 16))),
            )
            return [builder.bitcast(half, _FLOATS) for half in halves]
        pointers = pointer, builder.gep(pointer, [_LONG(LANES)])
        if dtype == types.uint16:
            return [
                builder.fpext(self.load(at, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
                for at in pointers
            ]
        return [self.load(at) for at in pointers]

    def _call(self, name: str, returns: Any, *args: Any) -> Any:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self._builder.call(
            cgutils.get_or_insert_function(self._builder.module, kind, name), args
        )


def _tile_product(vectors: int, *, packed: bool) -> Any:
    """Makes `product(a, b, c, size, add, ahead)`: c = a @ b, or c += a @ b with `add`.

    Each matrix is (array, offset of its first element, row stride). `size` is (rows, depth, width), with at most ROWS
    rows and `vectors` vectors of width. `ahead` is (address, bytes for each step of depth) of memory to prefetch.
    A `packed` b is a whole panel of weights; any other is float32 and is read no further than `width`.
    """

    def typed(typing_context: Any, a: Any, b: Any, c: Any, size: Any, add: Any, ahead: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            simd = _Vectors(builder)

            def integers(index: int) -> list[Any]:
                values = cgutils.unpack_tuple(builder, args[index])
                kinds = signature.args[index]
                return [
                    context.cast(builder, v, k, types.int64)
                    for v, k in zip(values, kinds, strict=True)
                    if isinstance(k, types.Integer)
                ]

            def matrix(index: int) -> Any:
                data = context.make_array(signature.args[index][0])(
                    context, builder, builder.extract_value(args[index], 0)
                ).data
                offset, stride = integers(index)
                return lambda row, column: builder.gep(
                    data, [builder.add(builder.add(offset, builder.mul(row, stride)), column)]
                )

            at_a, at_b, at_c = matrix(0), matrix(1), matrix(2)
            (rows, depth, width), (prefetch_from, prefetch_step) = integers(3), integers(5)
            masks = [simd.lanes_below(width, v * LANES) for v in range(vectors)]

            def product(count: int) -> None:
                places = [
                    (r, v, at_c(_LONG(r), _LONG(v * LANES)))
                    for r in range(count)
                    for v in range(vectors)
                ]
                sums = {
                    (r, v): cgutils.alloca_once_value(builder, _FLOATS(None)) for r, v, _ in places
                }
                with builder.if_then(args[4]):
                    for r, v, place in places:
                        builder.store(simd.load_masked(place, masks[v]), sums[r, v])
                with cgutils.for_range(builder, depth) as loop:
                    k = loop.index
                    address = builder.add(prefetch_from, builder.mul(k, prefetch_step))
                    for line in range(
                        1 if b[0].dtype != types.float32 else max(1, vectors * LANES // 16)
                    ):
                        simd.prefetch(builder.add(address, _LONG(64 * line)))
                    if packed:
                        right = simd.load_weights(at_b(k, _LONG(0)), b[0].dtype)
                    else:
                        right = [
                            simd.load_masked(at_b(k, _LONG(v * LANES)), masks[v])
                            for v in range(vectors)
                        ]
                    for r in range(count):
                        left = simd.splat(builder.load(at_a(_LONG(r), k)))
                        for v in range(vectors):
                            builder.store(
                                simd.multiply_add(left, right[v], builder.load(sums[r, v])),
                                sums[r, v],
                            )
                for r, v, place in places:
                    simd.store_masked(builder.load(sums[r, v]), place, masks[v])

            for count in range(
                1, ROWS + 1
            ):  # registers cannot be indexed, so each row count gets its own loop
                with builder.if_then(builder.icmp_signed("==", rows, _LONG(count))):
                    product(count)

        return types.void(a, b, c, size, types.boolean, ahead), emit

    return intrinsic(typed)


PANEL = 2 * LANES
weight_product = _tile_product(2, packed=True)
value_product = _tile_product(2, packed=False)
KEY_WIDTH = min(PANEL, 16)  # a block of the default size
key_product = _tile_product(KEY_WIDTH // LANES, packed=False)
