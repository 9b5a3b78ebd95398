"""The micro-kernel under the linear layers and attention: a small matrix product in registers.

Numba will not keep a tile of accumulators in registers by itself, so this is written as LLVM IR
with generic vector types, which LLVM lowers to AVX-512, AVX2, SSE or NEON.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic


def _cpu_has(feature: str) -> bool:
    """Whether the CPU that numba compiles for has it. NUMBA_CPU_FEATURES can name an older one."""
    features = config.CPU_FEATURES
    if features is None:
        features = get_host_cpu_features()
    return f"+{feature}" in features.split(",")


# LANES is the number of floats in a vector.
if _cpu_has("avx512f"):
    INSTRUCTION_SET = "AVX-512"
    LANES = 16
elif _cpu_has("avx"):
    INSTRUCTION_SET = "AVX2" if _cpu_has("avx2") else "AVX"
    LANES = 8
else:
    INSTRUCTION_SET = "NEON" if _cpu_has("neon") else "baseline"
    LANES = 4

# Two vectors for each row, two of weights and one broadcast must fit in 32 registers, or in 16.
ROWS = 8 if _cpu_has("avx512f") or _cpu_has("neon") else 6
PANEL = 2 * LANES  # the width of a product with weights or values
KEY_WIDTH = min(PANEL, 16)  # and with keys: at most a block of the default size
UNROLL = 4  # steps of depth that share one round of a loop's counting and addressing
HAS_FLOAT16 = _cpu_has("f16c") or _cpu_has("neon")
CACHE_LINE_BYTES = 64
FLOAT_BYTES = 4
NARROW_BYTES = 2  # of a 16-bit weight

_HAS_AVX = _cpu_has("avx")
_INT = ir.IntType(32)
_LONG = ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()
_VOID = ir.VoidType()
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_ZEROS = _FLOATS(None)


class _Vectors:
    """Emits vector instructions. Every argument and result is an LLVM value."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def splat(self, scalar: Any) -> Any:
        """A vector with `scalar` in every lane."""
        empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
        in_first_lane = self._builder.insert_element(empty, scalar, _INT(0))
        return self._builder.shuffle_vector(in_first_lane, empty, _INTS([0] * LANES))

    def lanes_below(self, width: Any, first: int) -> Any:
        """A mask of the lanes within `width`, for a vector that begins at column `first`."""
        columns = _INTS(list(range(first, first + LANES)))
        widths = self.splat(self._builder.trunc(width, _INT))
        return self._builder.icmp_signed("<", columns, widths)

    def load(self, pointer: Any, kind: Any = _FLOATS) -> Any:
        return self._builder.load(self._builder.bitcast(pointer, kind.as_pointer()), align=2)

    def load_masked(self, pointer: Any, mask: Any | None) -> Any:
        """Lanes outside the mask, if there is one, are not read, and come back as zeros."""
        if mask is None:
            return self.load(pointer)
        alignment = _INT(FLOAT_BYTES)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return self._call(name, _FLOATS, pointer, alignment, mask, _ZEROS)

    def store_masked(self, value: Any, pointer: Any, mask: Any | None) -> None:
        if mask is None:
            whole = self._builder.bitcast(pointer, _FLOATS.as_pointer())
            self._builder.store(value, whole, align=FLOAT_BYTES)
            return
        alignment = _INT(FLOAT_BYTES)
        self._call(f"llvm.masked.store.v{LANES}f32.p0", _VOID, value, pointer, alignment, mask)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)

    def pin(self, value: Any) -> Any:
        """Returns `value`, and makes LLVM compute it before any later load. It costs nothing.

        Left to itself, LLVM starts the loads of several steps together. That pushes values out to
        the stack, and can halve the speed.
        """
        if not _HAS_AVX:
            return value
        in_and_out_of_a_register = "=v,0,~{memory}"
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        return self._builder.asm(kind, "", in_and_out_of_a_register, [value], side_effect=True)

    def prefetch(self, address: Any) -> None:
        pointer = self._builder.inttoptr(address, _BYTE_POINTER)
        to_read = _INT(0)
        into_l2 = _INT(2)
        as_data = _INT(1)
        self._call("llvm.prefetch.p0", _VOID, pointer, to_read, into_l2, as_data)

    def load_weights(self, pointer: Any, dtype: Any) -> list[Any]:
        """Two vectors of a packed panel, widened to float32."""
        builder = self._builder
        if dtype == types.uint32:
            # A bfloat16 is the top half of a float32, and each word holds one for each vector.
            pairs = self.load(pointer, _INTS)
            low = builder.shl(pairs, self.splat(_INT(16)))
            high = builder.and_(pairs, self.splat(_INT(-1 << 16)))
            return [builder.bitcast(low, _FLOATS), builder.bitcast(high, _FLOATS)]
        pointers = [pointer, builder.gep(pointer, [_LONG(LANES)])]
        if dtype == types.uint16:
            return [builder.fpext(self.load(at, _HALVES), _FLOATS) for at in pointers]
        return [self.load(at) for at in pointers]

    def _call(self, name: str, returns: Any, *args: Any) -> Any:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(function, args)


def _integers(context: Any, builder: Any, kinds: Any, argument: Any) -> list[Any]:
    """The integers in a tuple argument whose members have these numba types, as int64."""
    integers = []
    for value, kind in zip(cgutils.unpack_tuple(builder, argument), kinds, strict=True):
        if isinstance(kind, types.Integer):
            integers.append(context.cast(builder, value, kind, types.int64))
    return integers


class _Matrix:
    """An argument of (array, offset of the first element, row stride)."""

    def __init__(self, context: Any, builder: Any, kinds: Any, argument: Any) -> None:
        array_kind, _, _ = kinds
        array, _, _ = cgutils.unpack_tuple(builder, argument)
        self.dtype = array_kind.dtype
        self._builder = builder
        self._data = context.make_array(array_kind)(context, builder, array).data
        self._offset, self._stride = _integers(context, builder, kinds, argument)

    def at(self, row: Any, column: Any) -> Any:
        """A pointer to one element."""
        builder = self._builder
        row_start = builder.add(self._offset, builder.mul(row, self._stride))
        return builder.gep(self._data, [builder.add(row_start, column)])


class _Product:
    """Emits the code of one call to a function that `_tile_product` has made."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, args: Any, vectors: int, packed: bool
    ) -> None:
        self._builder = builder
        self._simd = _Vectors(builder)
        self._vectors = vectors
        self._packed = packed

        a, b, c, size, self._add, ahead = args
        a_kinds, b_kinds, c_kinds, size_kinds, _, ahead_kinds = signature.args
        self._a = _Matrix(context, builder, a_kinds, a)
        self._b = _Matrix(context, builder, b_kinds, b)
        self._c = _Matrix(context, builder, c_kinds, c)
        self._rows, self._depth, self._width = _integers(context, builder, size_kinds, size)
        self._ahead_address, self._ahead_step = _integers(context, builder, ahead_kinds, ahead)

    def emit(self) -> None:
        """Emits a fast loop for tiles of a regular size, and a masked one for any other.

        On AVX2 a mask takes a register, and makes a store slow. Both loops sum in the same order.
        """
        builder = self._builder
        has_all_columns = builder.icmp_signed(">=", self._width, _LONG(self._vectors * LANES))
        odd_steps = builder.urem(self._depth, _LONG(UNROLL))
        has_whole_rounds = builder.icmp_signed("==", odd_steps, _LONG(0))
        is_regular = builder.and_(has_all_columns, has_whole_rounds)
        with builder.if_else(is_regular, likely=True) as (regular, ragged):
            with regular:
                self._emit_loops([None] * self._vectors, UNROLL)
            with ragged:
                firsts = range(0, self._vectors * LANES, LANES)
                masks = [self._simd.lanes_below(self._width, first) for first in firsts]
                self._emit_loops(masks, unroll=1)

    def _emit_loops(self, masks: list[Any], unroll: int) -> None:
        # Registers cannot be indexed, so each number of rows gets its own loop.
        for rows in range(1, ROWS + 1):
            with self._builder.if_then(self._builder.icmp_signed("==", self._rows, _LONG(rows))):
                self._emit_loop(rows, masks, unroll)

    def _emit_loop(self, rows: int, masks: list[Any], unroll: int) -> None:
        builder = self._builder
        simd = self._simd
        cells = [(r, v) for r in range(rows) for v in range(self._vectors)]  # a register each
        places = {(r, v): self._c.at(_LONG(r), _LONG(v * LANES)) for r, v in cells}
        sums = {cell: cgutils.alloca_once_value(builder, _ZEROS) for cell in cells}

        with builder.if_then(self._add):
            for r, v in cells:
                builder.store(simd.load_masked(places[r, v], masks[v]), sums[r, v])

        with cgutils.for_range(builder, builder.udiv(self._depth, _LONG(unroll))) as loop:
            for offset in range(unroll):
                step = builder.add(builder.mul(loop.index, _LONG(unroll)), _LONG(offset))
                self._prefetch(step, offset)
                right = self._row_of_b(step, masks)
                for r in range(rows):
                    left = simd.splat(builder.load(self._a.at(_LONG(r), step)))
                    for v in range(self._vectors):
                        total = simd.multiply_add(left, right[v], builder.load(sums[r, v]))
                        builder.store(simd.pin(total), sums[r, v])

        for r, v in cells:
            simd.store_masked(builder.load(sums[r, v]), places[r, v], masks[v])

    def _prefetch(self, step: Any, offset: int) -> None:
        """Fetches a cache line for each that begins in this step's row of b.

        `offset` is the step's place among those that are unrolled together.
        """
        builder = self._builder
        value_bytes = FLOAT_BYTES if self._b.dtype == types.float32 else NARROW_BYTES
        row_bytes = self._vectors * LANES * value_bytes
        address = builder.add(self._ahead_address, builder.mul(step, self._ahead_step))
        if offset * row_bytes % CACHE_LINE_BYTES == 0:
            for line in range(0, row_bytes, CACHE_LINE_BYTES):
                self._simd.prefetch(builder.add(address, _LONG(line)))

    def _row_of_b(self, row: Any, masks: list[Any]) -> list[Any]:
        if self._packed:
            # A panel's rows lie end to end, and a constant stride takes no register.
            stride = LANES if self._b.dtype == types.uint32 else PANEL
            start = self._b.at(_LONG(0), self._builder.mul(row, _LONG(stride)))
            return self._simd.load_weights(start, self._b.dtype)
        return [
            self._simd.load_masked(self._b.at(row, _LONG(v * LANES)), mask)
            for v, mask in enumerate(masks)
        ]


def _tile_product(width: int, *, packed: bool) -> Any:
    """Makes `product(a, b, c, size, add, ahead)`: c = a @ b, or with `add`, c += a @ b.

    - Each matrix is (array, offset of its first element, row stride).
    - `size` is (rows, depth, columns). There are at most ROWS rows, and only the first `width`
      columns are computed.
    - `ahead` is memory to prefetch: (address, bytes for each step of depth).

    A `packed` b is a whole panel of weights, with no gap between its rows. Any other is float32,
    and is read no further than its columns.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _Product(context, builder, signature, args, width // LANES, packed).emit()

    def typed(typing_context: Any, a: Any, b: Any, c: Any, size: Any, add: Any, ahead: Any) -> Any:
        return types.void(a, b, c, size, types.boolean, ahead), emit

    return intrinsic(typed)


weight_product = _tile_product(PANEL, packed=True)
value_product = _tile_product(PANEL, packed=False)
key_product = _tile_product(KEY_WIDTH, packed=False)
