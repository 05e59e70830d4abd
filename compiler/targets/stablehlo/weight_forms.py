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
from compiler.targets.stablehlo.chosen_experts import multiplies_chosen_experts
from compiler.targets.stablehlo.weight_layouts import Layouts

_SMALLEST_WEIGHT = 2**14
# Up to this many rows, reading the weight is what takes the time.
_FEW_ROWS = 4
# LLVM unrolls a sum this short, and then vectorizes along the columns.
_BLOCKS = (16, 8, 4)
# A block's columns that are stored together: one vector's worth, so that the loop reads its bytes once and in order.
_TILE = 16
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
        of_experts = [x for x in values if multiplies_chosen_experts(x)]
        for product, blocks in [(product, _Blocks.of(*product.operands)) for product in (*products, *of_experts)]:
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
    and for packed int4 the halves are the two nibbles. The experts that a token chose are one such loop too, with one
    row each: `stored` is then a lookup, and the experts are the first axis of all.
    """

    # The weight is `core * scale`, which are [..., depth, columns]. If `is_paired`, [..., 2, depth, columns].
    core: Value
    scale: Value | None
    stored: Value
    is_paired: bool
    size: int
    # Whether a byte's nibbles are neighbours in the weight, as in MXFP4. `core` is then [..., depth, 2, columns].
    is_interleaved: bool

    @classmethod
    def of(cls, x: Value, weight: Value) -> "_Blocks | None":
        rows, scale = numel(x.shape[:-1]), None
        is_few = weight.rank == 2 and isinstance(rows, int) and rows <= _FEW_ROWS
        if not x.is_float or not (is_few if weight.fixed else x.shape[:-1] == (weight.shape[0], 1)):
            return None
        core = weight.source if weight.kind == P.RESHAPE and weight.source.shape[-1:] == weight.shape[-1:] else weight
        stored = _stored(core) if weight.fixed else max(leaves(core), key=lambda leaf: numel(leaf.shape))
        if core.rank < weight.rank or stored not in leaves(core) or stored.shape[-1] != core.shape[-1]:
            return None
        is_lookup = stored.kind == P.TAKE and stored.source.kind == P.CONST and stored.shape[0] == weight.shape[0]
        if not weight.fixed and not (is_lookup and stored.dtype.itemsize < 4):
            return None
        if core.kind == P.MUL and core.source.shape == core.shape and core.operands[1].shape[-2] == 1:
            core, scale = core.operands
        if stored.shape[-2] != core.shape[-2]:
            shorter = _BLOCKS[1]  # its loop has more ops to unroll
            is_byte_pairs = core.rank > weight.rank and core.shape[-2] == 2 and stored.shape[-3] % shorter == 0
            others = [*(leaf for leaf in leaves(core) if leaf is not stored), *([] if scale is None else [scale])]
            is_simple = is_byte_pairs and all(leaf.shape[-3] == 1 for leaf in others)
            return cls(core, scale, stored, True, shorter, is_interleaved=True) if is_simple else None
        is_paired = core.rank > weight.rank and core.shape[-3] == 2 and (scale is None or scale.shape[-3] == 1)
        size = next((size for size in _BLOCKS if core.shape[-2] % (size if is_paired else 2 * size) == 0), None)
        return None if size is None else cls(core, scale, stored, is_paired, size, is_interleaved=False)

    def product(self, x: Value, layouts: Layouts) -> Value:
        b, results, (*depth, columns) = x.builder, numel(x.shape[:-1]), self.core.shape
        rows = numel(x.shape) // numel(depth)
        height, width = self.size * (1 if self.is_paired else 2), _TILE if columns % _TILE == 0 else columns
        stored = self.stored if width == columns else layouts.tiled(self.stored, height, width)
        hidden = Value(b, P.BARRIER, (stored,), stored.shape, stored.dtype, origin=b.origin)

        def in_tiles(leaf: Value) -> Value:
            """[..., depth, columns] as [..., blocks, tiles, height, width]. An axis of 1 stays 1."""
            *outer, own_depth, own_columns = leaf.shape
            if self.is_interleaved:  # no data moves: one of the two axes is 1, or the leaf is in that order already
                outer[-1], own_depth = own_depth, outer[-1]
            blocks, own_height = (1, 1) if own_depth == 1 else (own_depth // height, height)
            tiles, own_width = (1, 1) if own_columns == 1 else (columns // width, width)
            if leaf is self.stored:
                return b.reshape(hidden, (*outer, blocks, tiles, height, width))
            return b.move_axis(b.reshape(leaf, (*outer, blocks, own_height, tiles, own_width)), -2, -3)

        # XLA would compute the inputs anew for each column, but not through a lookup.
        x = b.move_axis(b.reshape(x, (rows, *depth)), -1, -2) if self.is_interleaved else x
        inputs = b.reshape(b.cast(x, torch.float32), (numel(x.shape) // self.size, self.size))
        inputs = b.node(P.TAKE, [inputs, b.iota(inputs.shape[0])], inputs.shape, inputs.dtype, axis=0)
        inputs = in_tiles(b.reshape(inputs, (rows, *depth, 1)))

        def terms(half: int) -> Value:
            if self.is_paired:
                weights = with_leaves(b, self.core, lambda leaf: self._half(in_tiles(leaf), half))
            else:  # XLA would round a slice of bfloat16 once more
                weights = self._half(b.cast(with_leaves(b, self.core, in_tiles), torch.float32), half)
            return self._half(inputs, half) * b.cast(weights, torch.float32)

        first, second, scale = terms(0), terms(1), self.scale
        axis = first.rank - 2
        sums = b.node(P.PAIRED_SUM, [first, second], replaced(first.shape, axis), torch.float32, axis=axis)
        sums = b.reshape(sums, (*sums.shape[:-2], columns))
        if scale is not None and numel(scale.shape[:-1]) > 1:
            sums, scale = sums * scale, None
        total = _sum_of_blocks(b.reshape(sums, (results, numel(sums.shape[:-1]) // results, columns)))
        return total if scale is None else total * b.reshape(scale, (1, numel(scale.shape)))

    def _half(self, tiles: Value, half: int) -> Value:
        """One nibble, or else every other row."""
        b, (*outer, height, width) = tiles.builder, tiles.shape
        if self.is_paired:
            return b.slice(tiles, -5, half, 1) if tiles.rank > 4 and tiles.shape[-5] == 2 else tiles
        if height == 1:
            return tiles
        pairs = b.reshape(tiles, (*outer, self.size, 2, width))
        return b.reshape(b.slice(pairs, -2, half, 1), (*outer, self.size, width))


def _sum_of_blocks(sums: Value) -> Value:
    """[rows, blocks, columns] to [rows, columns]. For a plain sum, XLA would call a library and wake its threads."""
    b, (rows, count, columns) = sums.builder, sums.shape
    size = next((size for size in range(_BLOCKS[0], 1, -1) if count % (2 * size) == 0), None)
    if size is not None:
        halves = b.reshape(sums, (rows, count // (2 * size), 2, size, columns))
        parts = [b.slice(halves, 2, half, 1) for half in (0, 1)]
        sums = b.node(P.PAIRED_SUM, parts, replaced(parts[0].shape, 3), torch.float32, axis=3)
    return b.reshape(b.reduce("sum", sums, [1]), (rows, columns))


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
