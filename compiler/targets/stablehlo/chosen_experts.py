"""A product with the experts that a token chose, as one product for each.

XLA copies all that a gather picks before it multiplies. One expert at a time, the copy stays in the processor's cache.
"""

from collections.abc import Sequence

from compiler.graph.ir import is_static, numel
from compiler.primitives.primitive import ELEMENTWISE, P
from compiler.primitives.value import Function, Value, in_order
from compiler.targets.stablehlo.weight_layouts import become

_SMALLEST_EXPERT = 2**14


def split_expert_products(functions: Sequence[Function]) -> None:
    """Changes the functions' values in place."""
    for product in in_order(value for function in functions for value in function.outputs.values()):
        if multiplies_chosen_experts(product):
            b, (x, weights) = product.builder, product.operands
            b.origin = product.origin
            parts = [b.matmul(b.slice(x, 0, index, 1), _one(weights, index)) for index in range(weights.shape[0])]
            become(product, b.concat(parts, 0))


def multiplies_chosen_experts(product: Value) -> bool:
    if product.kind != P.MATMUL or (weights := product.operands[1]).rank != 3 or not is_static(product.shape):
        return False
    return numel(weights.shape[1:]) >= _SMALLEST_EXPERT and not weights.fixed and _is_looked_up(weights)


def _is_looked_up(value: Value) -> bool:
    """Whether it is made only of constants and of rows of them, with one lookup for each place on axis 0."""
    if value.kind == P.TAKE:
        return value.source.fixed and value.attributes["axis"] == 0 and value.operands[1].rank > 0
    if value.kind in (P.RESHAPE, P.TRANSPOSE):
        keeps_axis = value.source.shape[:1] == value.shape[:1] and value.attributes.get("order", [0])[0] == 0
        return keeps_axis and _is_looked_up(value.source)
    return value.kind in ELEMENTWISE and all(x.fixed or _is_looked_up(x) for x in value.operands)


def _one(value: Value, index: int) -> Value:
    """`value[index : index + 1]`, computed from a lookup of just that row."""
    b = value.builder
    if value.fixed:
        return value if value.shape[0] == 1 else b.slice(value, 0, index, 1)
    if value.kind == P.TAKE:
        operands = [value.source, b.slice(value.operands[1], 0, index, 1)]
    else:
        operands = [_one(x, index) for x in value.operands]
    return b.node(value.kind, operands, (1, *value.shape[1:]), value.dtype, **value.attributes)
