"""Products with a stored weight, in the forms that XLA and IREE run fast without keeping a wide copy of it.

Left to itself, XLA widens every narrow weight while it compiles, or else widens all of them at the start of each call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from compiler.graph.ir import is_static, numel
from compiler.primitives.builder import Builder
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import ELEMENTWISE, P
from compiler.primitives.value import Function, Value, in_order
from compiler.targets.stablehlo.weight_layouts import Layouts

_SMALLEST_WEIGHT = 2**14
# Up to this many rows, reading the weight is what takes the time.
_FEW_ROWS = 4
# LLVM unrolls a sum this short, and then vectorizes along the columns.
_BLOCKS = (16, 8, 4)
# Columns that are stored together. Rows of a whole weight lie so far apart that they push each other out of the cache.
_TILE = 64
# With fewer narrow weights than this, a wide copy is worth its memory: it saves widening them in every call.
_WIDE_COPY_LIMIT = 100_000_000


def tune_products(functions: Sequence[Function], external: bool) -> None:
    """Changes the functions' values in place. External weights are shared, so they get one layout in all."""
    for group in [functions] if external else [[function] for function in functions]:
        outputs = [value for function in group for value in function.outputs.values()]
        values = in_order(outputs)
        layouts = Layouts(values, outputs)
        layouts.transpose_tied_tables()
        products = [x for x in values if x.kind == P.MATMUL and _is_narrow(x.operands[1])]
        keeps_narrow = external or sum(numel(x.operands[1].shape) for x in products) >= _WIDE_COPY_LIMIT
        # Other programs keep their plain products, which any compiler recognizes.
        is_step = any(function.carried for function in group)
        for product, blocks in [(product, _Blocks.of(*product.operands)) for product in products]:
            b, (x, weight) = product.builder, product.operands
            b.origin = product.origin
            if x.dtype == torch.int8 and numel(x.shape[:-1]) == 1 and weight.rank == 2:
                # XLA widens the weight to int32 for one row, and has an int8 kernel for two.
                twice = b.matmul(b.broadcast(b.reshape(x, (1, x.shape[-1])), (2, x.shape[-1])), weight)
                _become_reshaped(product, b.slice(twice, 0, 0, 1))
            elif blocks is not None and (keeps_narrow or is_step):
                _become_reshaped(product, blocks.product(x, layouts))
        for product in products if keeps_narrow else ():
            # XLA multiplies int8 and bfloat16 as they are.
            if product.kind == P.MATMUL and product.operands[1].dtype not in (torch.int8, torch.bfloat16):
                product.builder.origin = product.origin
                product.operands = product.source, _widened_after(*product.operands)


def _become_reshaped(value: Value, result: Value) -> None:
    value.kind, value.operands, value.attributes = P.RESHAPE, (result,), {}


def _stored(weight: Value) -> Value:
    """The largest constant that a weight is made from."""
    return max((x for x in in_order([weight]) if x.kind == P.CONST), key=lambda x: numel(x.shape))


def _is_narrow(weight: Value) -> bool:
    if not weight.fixed or not is_static(weight.shape):
        return False
    stored = _stored(weight)
    return stored.dtype.itemsize < 4 and numel(stored.shape) >= _SMALLEST_WEIGHT


def _widened_after(x: Value, weight: Value) -> Value:
    """The weight, made to depend on `x` so that no compiler can dequantize it earlier.

    XLA drops a barrier before it orders its ops.
    """
    if not is_static(x.shape) or 0 in x.shape:
        return weight
    b, stored = x.builder, _stored(weight)
    first = b.cast(b.window(x, [0] * x.rank, [1] * x.rank), torch.float32)
    never = b.reshape((first > 1) & (first < 0), ())
    copies = {stored: b.select(never, b.scalar(0, stored.dtype), stored)}
    for value in in_order([weight]):
        if any(operand in copies for operand in value.operands):
            copies[value] = replace(value, operands=tuple(copies.get(y, y) for y in value.operands), fixed=False)
    return copies[weight]


@dataclass(frozen=True)
class _Blocks:
    """A few rows times a weight as one loop that unpacks, multiplies and sums, so that only stored bytes are read.

    The sum runs over short blocks of two halves. XLA fuses a reduction of two operands with all that leads to it,
    and for packed int4 the halves are the two nibbles.
    """

    # The weight is `core * scale`, which are [..., depth, columns]. If `is_paired`, [..., 2, depth, columns].
    core: Value
    scale: Value | None
    stored: Value
    is_paired: bool
    size: int

    @classmethod
    def of(cls, x: Value, weight: Value) -> "_Blocks | None":
        rows, scale = numel(x.shape[:-1]), None
        if weight.rank != 2 or not x.is_float or not isinstance(rows, int) or rows > _FEW_ROWS:
            return None
        core = weight.source if weight.kind == P.RESHAPE and weight.source.shape[-1:] == weight.shape[-1:] else weight
        stored = _stored(core)
        if core.rank < 2 or stored not in leaves(core) or stored.shape[-2:] != core.shape[-2:]:
            return None
        if core.kind == P.MUL and core.source.shape == core.shape and core.operands[1].shape[-2] == 1:
            core, scale = core.operands
        is_paired = core.rank > 2 and core.shape[-3] == 2 and (scale is None or scale.shape[-3] == 1)
        size = next((size for size in _BLOCKS if core.shape[-2] % (size if is_paired else 2 * size) == 0), None)
        return None if size is None else cls(core, scale, stored, is_paired, size)

    def product(self, x: Value, layouts: Layouts) -> Value:
        b, rows, (*depth, columns) = x.builder, numel(x.shape[:-1]), self.core.shape
        width = _TILE if columns % _TILE == 0 and columns > _TILE else columns
        stored = self.stored if width == columns else layouts.tiled(self.stored, _TILE)
        hidden = Value(b, P.BARRIER, (stored,), stored.shape, stored.dtype, origin=b.origin)

        def in_tiles(leaf: Value) -> Value:
            """[..., columns] as [tiles, ..., width]."""
            *outer, last = leaf.shape
            if leaf is self.stored:
                return b.reshape(hidden, (columns // width, *outer, width))
            if width < last and numel(outer) > 1 and layouts.can_tile(leaf):
                return b.reshape(layouts.tiled(leaf, _TILE), (columns // width, *outer, width))
            return b.move_axis(b.reshape(leaf, (*outer, *((1, 1) if last == 1 else (columns // width, width)))), -2, 0)

        # XLA would compute the inputs anew for each column, but not through a lookup.
        inputs = b.reshape(b.cast(x, torch.float32), (numel(x.shape) // self.size, self.size))
        inputs = b.node(P.TAKE, [inputs, b.iota(inputs.shape[0])], inputs.shape, inputs.dtype, axis=0)
        inputs = b.reshape(inputs, (rows, 1, *depth, 1))

        def terms(half: int) -> Value:
            weights = with_leaves(b, self.core, lambda leaf: self._half(in_tiles(leaf), half))
            return self._half(inputs, half) * b.cast(weights, torch.float32)

        first, second, scale = terms(0), terms(1), None if self.scale is None else with_leaves(b, self.scale, in_tiles)
        axis = first.rank - 2
        sums = b.node(P.PAIRED_SUM, [first, second], replaced(first.shape, axis), torch.float32, axis=axis)
        if scale is not None and numel(scale.shape[1:-1]) > 1:
            scale = self._half(scale, 0)
            sums, scale = sums * b.reshape(scale, replaced(scale.shape, scale.rank - 2)), None
        total = b.reduce("sum", b.reshape(sums, (*sums.shape[:2], numel(sums.shape[2:-1]), width)), [2])
        total = b.reshape(total, (rows, columns))
        return total if scale is None else total * b.reshape(scale, (1, numel(scale.shape)))

    def _half(self, value: Value, half: int) -> Value:
        """One half of a weight or its parameters, as [..., blocks, 1, size, columns].

        An axis along which it is the same stays 1.
        """
        b, (*outer, depth, last) = value.builder, value.shape
        if self.is_paired:
            value = b.slice(value, -3, half, 1) if outer[-1] == 2 else value
            blocks = (1, 1, 1) if depth == 1 else (depth // self.size, 1, self.size)
            return b.reshape(value, (*outer[:-1], *blocks, last))
        if depth == 1:
            return b.reshape(value, (*outer, 1, 1, 1, last))
        return b.slice(b.reshape(value, (*outer, depth // (2 * self.size), 2, self.size, last)), -3, half, 1)


def _is_computed(value: Value) -> bool:
    return value.kind in ELEMENTWISE and value.kind != P.TABLE


def leaves(value: Value) -> list[Value]:
    return [leaf for operand in value.operands for leaf in leaves(operand)] if _is_computed(value) else [value]


def with_leaves(b: Builder, value: Value, change: Callable[[Value], Value]) -> Value:
    """An elementwise expression again, of other leaves."""
    if not _is_computed(value):
        return change(value)
    operands = [with_leaves(b, operand, change) for operand in value.operands]
    return b.elementwise(value.kind, operands, value.dtype, **value.attributes)
