"""Products with a stored weight, in the forms that XLA and IREE run fast without keeping a wide copy of it.

Left to itself, XLA widens every narrow weight while it compiles, or else widens all of them at the start of each call.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from compiler.graph.ir import is_static, numel
from compiler.primitives.builder import Builder
from compiler.primitives.evaluate import evaluate
from compiler.primitives.layout import inverse, replaced
from compiler.primitives.primitive import ELEMENTWISE, P
from compiler.primitives.value import Function, Value, in_order

_SMALLEST_WEIGHT = 2**14
# Up to this many rows, reading the weight is what takes the time.
_FEW_ROWS = 4
# LLVM unrolls a sum this short, and then vectorizes along the columns.
_BLOCKS = (16, 8, 4)
# With fewer narrow weights than this, a wide copy is worth its memory: it saves widening them in every call.
_WIDE_COPY_LIMIT = 100_000_000


def tune_products(function: Function, b: Builder, external: bool) -> Function:
    """Changes the function's values in place."""
    values = in_order(function.outputs.values())
    _store_tied_weights_for_products(values, set(function.outputs.values()), b)
    products = [x for x in values if x.kind == P.MATMUL and x.operands[1].fixed and is_static(x.operands[1].shape)]
    products = [x for x in products if _is_narrow(x.operands[1])]
    keeps_narrow = external or sum(numel(x.operands[1].shape) for x in products) >= _WIDE_COPY_LIMIT
    for product in products:
        b.origin, (x, weight) = product.origin, product.operands
        if (blocked := _blocked_product(b, x, weight)) is not None:
            product.kind, product.operands, product.attributes = P.RESHAPE, (blocked,), {}
        elif keeps_narrow and weight.dtype not in (torch.int8, torch.bfloat16):  # XLA multiplies those as they are
            product.operands = x, _widened_after(b, x, weight)
    return function


def _store_tied_weights_for_products(values: list[Value], outputs: set[Value], b: Builder) -> None:
    """A table that is also the output layer's weight. Looking up a few columns costs less than transposing it."""
    users = defaultdict(list)
    for value in values:
        for operand in set(value.operands):
            users[operand].append(value)
    for table in values:
        lookups = [user for user in users[table] if user.kind == P.TAKE and user.operands[1] is not table]
        others = [user for user in users[table] if user not in lookups]
        if table.data is None or table in outputs or not lookups or [user.kind for user in others] != [P.TRANSPOSE]:
            continue
        stored, order = others[0], others[0].attributes["order"]
        stored.data = evaluate(stored, table.data)
        stored.kind, stored.operands, stored.attributes = P.CONST, (), table.attributes.copy()
        for lookup in lookups:
            b.origin, indices, old = lookup.origin, lookup.operands[1], lookup.attributes["axis"]
            axis = order.index(old)
            found = b.node(
                P.TAKE, [stored, indices], replaced(stored.shape, axis, *indices.shape), table.dtype, axis=axis
            )
            # Where each axis of `found` belongs in the lookup's result.
            places = [place + (indices.rank - 1) * (place > old) for place in order]
            places[axis : axis + 1] = range(old, old + indices.rank)
            lookup.kind, lookup.operands, lookup.attributes = P.TRANSPOSE, (found,), {"order": inverse(places)}


def _stored(weight: Value) -> Value:
    """The largest constant that a weight is made from."""
    return max((x for x in in_order([weight]) if x.kind == P.CONST), key=lambda x: numel(x.shape))


def _is_narrow(weight: Value) -> bool:
    stored = _stored(weight)
    return stored.dtype.itemsize < 4 and numel(stored.shape) >= _SMALLEST_WEIGHT


def _widened_after(b: Builder, x: Value, weight: Value) -> Value:
    """The same weight, which no compiler can compute before `x`. XLA drops a barrier before it orders its ops."""
    if not is_static(x.shape) or 0 in x.shape:
        return weight
    stored, first = _stored(weight), b.cast(b.window(x, [0] * x.rank, [1] * x.rank), torch.float32)
    never = b.reshape((first > 1) & (first < 0), ())
    copies = {stored: b.select(never, b.scalar(0, stored.dtype), stored)}
    for value in in_order([weight]):
        if any(operand in copies for operand in value.operands):
            copies[value] = replace(value, operands=tuple(copies.get(y, y) for y in value.operands), fixed=False)
    return copies[weight]


def _blocked_product(b: Builder, x: Value, weight: Value) -> Value | None:
    """A few rows times a weight as one loop that unpacks, multiplies and sums, so that only stored bytes are read.

    The sum runs over short blocks of two halves. XLA fuses a reduction of two operands with all that leads to it,
    and for packed int4 the halves are the two nibbles.
    """
    rows, columns = numel(x.shape[:-1]), weight.shape[-1]
    if weight.rank != 2 or not isinstance(rows, int) or rows > _FEW_ROWS:
        return None
    core = weight.source if weight.kind == P.RESHAPE and weight.source.shape[-1:] == (columns,) else weight
    stored, scale = _stored(core), None
    if core.rank < 2 or not any(leaf is stored for leaf in _leaves(core)):
        return None
    if core.kind == P.MUL and core.source.shape == core.shape and core.operands[1].shape[-2] == 1:
        core, scale = core.operands
    is_paired = core.rank > 2 and core.shape[-3] == 2 and (scale is None or scale.shape[-3] == 1)
    block = next((size for size in _BLOCKS if core.shape[-2] % (size if is_paired else 2 * size) == 0), None)
    if block is None:
        return None

    def in_blocks(value: Value, half: int) -> Value:
        """[..., depth, columns] or [..., 2, depth, columns] as one half of it, [..., blocks, 1, block, columns]."""
        *outer, depth, last = value.shape
        if is_paired:
            value = b.slice(value, -3, half, 1) if outer[-1] == 2 else value
            return b.reshape(value, (*outer[:-1], *((1, 1, 1) if depth == 1 else (depth // block, 1, block)), last))
        if depth == 1:
            return b.reshape(value, (*outer, 1, 1, 1, last))
        return b.slice(b.reshape(value, (*outer, depth // (2 * block), 2, block, last)), -3, half, 1)

    hidden = Value(b, P.BARRIER, (stored,), stored.shape, stored.dtype, origin=b.origin)
    inputs = b.reshape(b.cast(x, torch.float32), (rows, *core.shape[:-1], 1))
    halves = [
        in_blocks(inputs, half)
        * b.cast(
            _with_leaves(b, core, lambda y, half=half: in_blocks(hidden if y is stored else y, half)), torch.float32
        )
        for half in (0, 1)
    ]
    axis = halves[0].rank - 2
    sums = b.node(P.PAIRED_SUM, halves, replaced(halves[0].shape, axis), torch.float32, axis=axis)
    # A block's sum of int8 products is exact in float32, and the whole sum may not be.
    sums = sums if x.is_float else b.cast(sums, torch.int32)
    if scale is not None and numel(scale.shape[:-1]) > 1:
        scale = in_blocks(scale, 0)
        sums, scale = sums * b.reshape(scale, replaced(scale.shape, scale.rank - 2)), None
    total = b.reshape(b.reduce("sum", b.reshape(sums, (rows, numel(sums.shape[1:-1]), columns)), [1]), (rows, columns))
    return total if scale is None else total * b.reshape(scale, (1, scale.shape[-1]))


def _is_computed(value: Value) -> bool:
    return value.kind in ELEMENTWISE and value.kind != P.TABLE


def _leaves(value: Value) -> list[Value]:
    return [leaf for operand in value.operands for leaf in _leaves(operand)] if _is_computed(value) else [value]


def _with_leaves(b: Builder, value: Value, change: Callable[..., Value]) -> Value:
    """An elementwise expression again, of other leaves."""
    if not _is_computed(value):
        return change(value)
    operands = [_with_leaves(b, operand, change) for operand in value.operands]
    return b.elementwise(value.kind, operands, value.dtype, **value.attributes)
