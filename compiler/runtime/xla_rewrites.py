"""Exact rewrites of a program with symbolic sizes, which XLA compiles anew for each shape."""

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_SMALLEST_WEIGHT = 1 << 12
# The types that MLIR hands to NumPy.
_ARRAY_TYPES = ("f32", "f16", "i8", "ui8", "i16", "i32")
# With fewer rows, a product takes the time of reading its weight.
_LEAST_ROWS = 8


def _ops_of_main(module: Any, name: str) -> tuple[Any, list[Any]]:
    main = next(op for op in module.body.operations if ir.StringAttr(op.attributes["sym_name"]).value == "main")
    return main, [op for op in main.regions[0].blocks[0].operations if op.operation.name == name]


def take_out_weights(module: Any) -> list[np.ndarray]:
    """Makes large constants the last arguments, and gives their values. All shapes then share one copy."""
    main, constants = _ops_of_main(module, "stablehlo.constant")
    block, weights = main.regions[0].blocks[0], []
    for op in constants:
        kind, value = op.result.type, op.attributes["value"]
        if str(kind.element_type) in _ARRAY_TYPES and math.prod(kind.shape) >= _SMALLEST_WEIGHT and not value.is_splat:
            weights.append(np.array(value))
            op.result.replace_all_uses_with(block.add_argument(kind, op.location))
            op.operation.erase()
    results = main.attributes["function_type"].value.results
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([x.type for x in block.arguments], results))
    if "arg_attrs" in main.attributes:
        plain = [ir.DictAttr.get({})] * len(weights)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([*main.attributes["arg_attrs"], *plain])
    return weights


def use_unsigned_products(module: Any) -> None:
    """x86's dot product instruction multiplies uint8 by int8, and XLA uses it for no other pair.

    So `x @ w` becomes `(x + 128) @ w - 128 @ w`. One more row, of zeros, gives the second term in the same product.
    """
    for op in _ops_of_main(module, "stablehlo.dot_general")[1]:
        (x, weight), axes = op.operands, stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        *leading, depth = x.type.shape or [1]
        is_plain = axes.lhs_contracting_dimensions == [len(leading)] and not axes.lhs_batching_dimensions
        types = [str(each.type.element_type) for each in (x, weight, op.result)]
        rows = math.prod(leading)
        if types == ["i8", "i8", "i32"] and is_plain and weight.type.rank == 2 and rows >= _LEAST_ROWS:
            with ir.InsertionPoint(op), op.location:
                product = _unsigned_product(x, weight, rows, depth, axes.rhs_contracting_dimensions[0])
                op.result.replace_all_uses_with(stablehlo.reshape(op.result.type, product))
            op.operation.erase()


def _unsigned_product(x: Any, weight: Any, rows: int, depth: int, summed_axis: int) -> Any:
    def tensor(element: str, *shape: int) -> Any:
        return ir.RankedTensorType.get(shape, ir.Type.parse(element))

    def filled(value: int, *shape: int) -> Any:
        kind = tensor("i8", *shape)
        return stablehlo.constant(ir.DenseElementsAttr.get_splat(kind, ir.IntegerAttr.get(kind.element_type, value)))

    columns = weight.type.shape[1 - summed_axis]
    longer = stablehlo.pad(stablehlo.reshape(tensor("i8", rows, depth), x), filled(0), [0, 0], [1, 0], [0, 0])
    moved = stablehlo.bitcast_convert(
        tensor("ui8", rows + 1, depth), stablehlo.xor(longer, filled(-128, rows + 1, depth))
    )
    axes = stablehlo.DotDimensionNumbers.get([], [], [1], [summed_axis])
    product = stablehlo.dot_general(tensor("i32", rows + 1, columns), moved, weight, axes)
    offsets = stablehlo.slice(product, [rows, 0], [rows + 1, columns], [1, 1])
    return stablehlo.subtract(
        stablehlo.slice(product, [0, 0], [rows, columns], [1, 1]),
        stablehlo.broadcast_in_dim(tensor("i32", rows, columns), offsets, [0, 1]),
    )
