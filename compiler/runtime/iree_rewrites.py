"""Exact rewrites of two forms of legal StableHLO that IREE cannot compile."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

# IREE reads the results of these in the memory of their operand.
_VIEWS = ("stablehlo.slice", "stablehlo.dynamic_slice", "stablehlo.reshape", "stablehlo.transpose")


def rewrite(module: Any) -> None:
    rules = {"stablehlo.convolution": _widen_depthwise_operands, "stablehlo.gather": _copy_sliced_table}
    found = []

    def visit(op: Any) -> Any:
        if op.name in rules:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            rules[op.name](op)


def _widen_depthwise_operands(op: Any) -> None:
    """With one filter for each channel, IREE takes the kernel to have the result's element type."""
    groups, element = op.attributes["feature_group_count"].value, op.result.type.element_type
    axis = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_output_feature_dimension
    if groups == 1 or op.operands[1].type.shape[axis] != groups:
        return
    for index, x in enumerate(op.operands):
        if x.type.element_type != element and isinstance(x.type.element_type, ir.FloatType | ir.IntegerType):
            wide = stablehlo.convert(ir.RankedTensorType.get(x.type.shape, element), x)
            op.operands[index] = _apart(wide)  # or IREE folds the conversion back in, and may compute wrongly


def _copy_sliced_table(op: Any) -> None:
    """IREE cannot gather from memory whose neighbouring elements are apart, as a matrix's column is."""
    table = op.operands[0]
    while isinstance(table, ir.OpResult) and table.owner.name in _VIEWS:
        if table.owner.name.endswith("slice"):
            op.operands[0] = _apart(op.operands[0])
            return
        table = table.owner.operands[0]


def _apart(x: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([x]).results[0]
