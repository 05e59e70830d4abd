"""A stored StableHLO program as primitives, for a bundle that was converted without `deploy: litert`.

It reads the ops in the forms that hf2mlir writes. What lowering took apart, such as GELU, stays apart.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from compiler.devices.deploying import Compilation
from compiler.errors import UnsupportedError
from compiler.graph.ir import numel
from compiler.graph.refusals import Refusal
from compiler.primitives.builder import Builder, uniform
from compiler.primitives.dag import settle_views
from compiler.primitives.primitive import BINARY, P
from compiler.primitives.value import Function, Value
from compiler.runtime import mlir
from compiler.runtime.mlir import ir, stablehlo
from compiler.runtime.stablehlo_passes import QUANTIZED_TO_PLAIN, after_passes, refining_passes
from compiler.runtime.weights import external_weights
from compiler.targets.stablehlo.emitter import COMBINERS, ELEMENTWISE_OPS

_KINDS = {name: kind for kind, name in ELEMENTWISE_OPS.items()}
_COMBINES = {f"stablehlo.{name}": combine for combine, name in COMBINERS.items()}
_COMBINES |= {"stablehlo.or": "max", "stablehlo.and": "min", "stablehlo.return": None}  # type: ignore[dict-item]
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQ": lambda a, b: a.builder.equal(a, b), "NE": lambda a, b: ~a.builder.equal(a, b),
    "GT": operator.gt, "GE": operator.ge, "LT": operator.lt, "LE": operator.le,
}  # fmt: skip


def from_stablehlo(b: Builder, compilation: Compilation) -> Function:
    """Symbolic sizes are fixed at those that the program's description gives its inputs."""
    program, section = compilation.program, compilation.lowered.stablehlo
    assert section is not None
    weights = external_weights(compilation.folder, program)
    types = [(x.shape, x.dtype) for x in program.inputs] + [([*x.shape], x.dtype.name) for x in weights.values()]
    passes = [*[QUANTIZED_TO_PLAIN] * section.quantized_types, *(refining_passes(types) if program.symbols else ())]
    module = mlir.deserialize(after_passes((compilation.folder / program.file).read_bytes(), section.version, passes))
    inputs = {x.name: b.input(x.name, x.shape, getattr(torch, x.dtype)) for x in program.inputs}
    stored = [b.const(_tensor(x.tobytes(), x.shape, x.dtype.name), name) for name, x in weights.items()]
    results = _Importer(b, module).region(mlir.main_of(module), [*inputs.values(), *stored])
    settle_views(results)
    return Function(inputs, {spec.name: y for spec, y in zip(program.outputs, results, strict=True)})


def _tensor(data: bytes, shape: Sequence[int], dtype: str) -> torch.Tensor:
    return (
        torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))
        .view(getattr(torch, dtype))
        .reshape(*shape, 1)[..., 0]
    )


def _type_of(result: Any) -> tuple[list[Any], torch.dtype]:
    if (known := mlir.tensor_type(result.type)) is None:
        raise Refusal(f"it gives a {result.type}")
    return known[0], getattr(torch, known[1])


def _numbers(op: Any, name: str, default: Sequence[int] = ()) -> list[int]:
    return list(op.attributes[name]) if name in op.attributes else list(default)


def _pads(op: Any, rank: int) -> list[tuple[int, int]]:
    amounts = _numbers(op, "padding", [0] * 2 * rank)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _combine(op: Any) -> Any:
    return _COMBINES[op.regions[0].blocks[0].operations[0].operation.name]


class _Importer:
    """The method `_name` reads `stablehlo.name`, given the op and its operands."""

    def __init__(self, b: Builder, module: Any) -> None:
        self.b, self.functions = b, ir.SymbolTable(module.operation)

    def region(self, owner: Any, arguments: Sequence[Value], index: int = 0) -> list[Value]:
        block = owner.regions[index].blocks[0]
        known = dict(zip(block.arguments, arguments, strict=True))
        *ops, end = (view.operation for view in block.operations)
        for op in ops:
            try:
                results = self.op(op, *(known[x] for x in op.operands))
                for result, value in zip(op.results, [results] if isinstance(results, Value) else results, strict=True):
                    shape, dtype = _type_of(result)
                    known[result] = self.b.reshape(self.b.cast(value, dtype), shape)
            except Refusal as refusal:
                raise UnsupportedError(f"{op.name} at {op.location} cannot be run on LiteRT: {refusal}") from None
        return [known[x] for x in end.operands]

    def op(self, op: Any, *operands: Value) -> Any:
        b, name = self.b, op.name.removeprefix("stablehlo.")
        if (kind := _KINDS.get(name)) is None:
            if not hasattr(self, f"_{name}"):
                raise Refusal("it has no rule")
            return getattr(self, f"_{name}")(op, *operands)
        if kind == P.CAST:
            return operands[0]
        if kind == P.SELECT:
            return b.select(*operands)  # type: ignore[arg-type]
        wide = [
            x if x.dtype == torch.bool else b.cast(x, torch.float32 if x.is_float else torch.int32) for x in operands
        ]
        return b.binary(kind, *wide) if kind in BINARY else b.unary(kind, *wide)

    def _constant(self, op: Any) -> Value:
        (shape, dtype), attribute = _type_of(op.result), op.attributes["value"]
        if 0 in shape or attribute.is_splat:
            return self.b.full(shape, 0 if 0 in shape else attribute.get_splat_value().value, dtype)
        if dtype in (torch.float32, torch.int32, torch.int8):
            return self.b.const(torch.from_numpy(np.array(attribute)))
        # The bindings show other types only as numbers or as text, which is in hex for all but the smallest.
        if dtype != torch.bool and (found := re.search('"0x(.*)"', str(attribute))):
            return self.b.const(_tensor(bytes.fromhex(found[1]), shape, str(dtype).removeprefix("torch.")))
        return self.b.const(torch.tensor(list(attribute)).to(dtype).reshape(shape))

    def _reshape(self, op: Any, *operands: Value) -> Sequence[Value]:
        return operands

    _optimization_barrier = _reshape

    def _bitcast_convert(self, op: Any, x: Value) -> Value:
        if x.dtype != _type_of(op.result)[1]:
            raise Refusal("it reads one type as another")
        return x

    def _iota(self, op: Any) -> Value:
        shape, axis = _type_of(op.result)[0], int(op.attributes["iota_dimension"])
        return self.b.broadcast(self.b.iota(shape[axis], axis, len(shape)), shape)

    def _compare(self, op: Any, a: Value, b: Value) -> Value:
        return _COMPARISONS[stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value](a, b)

    def _clamp(self, op: Any, low: Value, x: Value, high: Value) -> Value:
        return self.b.minimum(self.b.maximum(x, low), high)

    def _transpose(self, op: Any, x: Value) -> Value:
        return self.b.transpose(x, _numbers(op, "permutation"))

    def _broadcast_in_dim(self, op: Any, x: Value) -> Value:
        shape, axes = _type_of(op.result)[0], _numbers(op, "broadcast_dimensions")
        sizes, ordered = dict(zip(axes, x.shape, strict=True)), self.b.transpose(x, np.argsort(axes).tolist())
        return self.b.broadcast(self.b.reshape(ordered, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)

    def _slice(self, op: Any, x: Value) -> Value:
        return self.b.window(x, _numbers(op, "start_indices"), _type_of(op.result)[0], _numbers(op, "strides"))

    def _dynamic_slice(self, op: Any, x: Value, *starts: Value) -> Value:
        for axis, (start, size) in enumerate(zip(starts, _numbers(op, "slice_sizes"), strict=True)):
            if size != x.shape[axis]:
                x = self.b.take(x, self.b.clamp(start, 0, x.shape[axis] - size) + self.b.iota(size), axis)
        return x

    def _concatenate(self, op: Any, *parts: Value) -> Value:
        return self.b.concat(parts, int(op.attributes["dimension"]))

    def _pad(self, op: Any, x: Value, fill: Value) -> Value:
        pads = zip(_numbers(op, "edge_padding_low"), _numbers(op, "edge_padding_high"), strict=True)
        if (number := uniform(fill)) is not None:
            return self.b.pad(x, list(pads), number)
        return self.b.select(
            self._pad(op, self.b.full(x.shape, 1, torch.bool), self.b.scalar(0, torch.bool)),
            self.b.pad(x, list(pads)),
            fill,
        )

    def _reverse(self, op: Any, x: Value) -> Value:
        return functools.reduce(self.b.reverse, _numbers(op, "dimensions"), x)

    def _reduce(self, op: Any, *operands: Value) -> list[Value]:
        return [self.b.reduce(_combine(op), x, _numbers(op, "dimensions")) for x in operands[: len(op.results)]]

    def _dot_general(self, op: Any, a: Value, b: Value) -> Value:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])

        def as_rows(x: Value, batch: list[int], summed: list[int]) -> Value:
            kept = [axis for axis in range(x.rank) if axis not in batch + summed]
            sizes = [numel(x.shape[axis] for axis in axes) for axes in (batch, kept, summed)]
            return self.b.reshape(self.b.transpose(x, batch + kept + summed), sizes)

        rows = as_rows(a, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
        columns = as_rows(b, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions)
        return self.b.matmul(rows, self.b.transpose(columns, (0, 2, 1)))

    def _convolution(self, op: Any, x: Value, kernel: Value) -> Value:
        ones, groups = [1] * (x.rank - 2), int(op.attributes["feature_group_count"])
        geometry = _numbers(op, "window_strides", ones), _pads(op, len(ones)), _numbers(op, "rhs_dilation", ones)
        return self.b.conv(x, self.b.move_axis(kernel, -1, 0), None, *geometry, groups)

    def _reduce_window(self, op: Any, x: Value, start: Value) -> Value:
        kernel, strides = (_numbers(op, name, [1] * x.rank)[1:-1] for name in ("window_dimensions", "window_strides"))
        if _combine(op) == "max":
            return self.b.pool("max", x, kernel, strides, _pads(op, x.rank)[1:-1])
        padded = self.b.pad(x, _pads(op, x.rank))
        return self.b.pool("mean", padded, kernel, strides, [(0, 0)] * len(kernel)) * numel(kernel)

    def _gather(self, op: Any, x: Value, indices: Value) -> Value:
        (axis,) = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]).start_index_map
        return self.b.take(x, self.b.clamp(indices, 0, x.shape[axis] - 1), axis)

    def _scatter(self, op: Any, x: Value, indices: Value, rows: Value) -> Value:
        return self.b.put(x, self.b.reshape(indices, (1, *indices.shape)), rows, _combine(op))

    def _dynamic_update_slice(self, op: Any, x: Value, rows: Value, *starts: Value) -> Value:
        return self.b.put(x, self.b.reshape(starts[1], (1, 1)), rows)

    def _sort(self, op: Any, *lists: Value) -> list[Value]:
        body = op.regions[0].blocks[0]
        order = self.b.argsort(lists[0], descending=body.operations[0].operands[0] == body.arguments[1])
        return [self.b.take_each(self.b.reshape(x, (*x.shape, 1)), order) for x in lists]

    def _composite(self, op: Any, *operands: Value) -> list[Value]:
        return self.region(self.functions[op.attributes["decomposition"].value], operands)

    def _while(self, op: Any, *operands: Value) -> list[Value]:
        inputs = {str(index): self.b.input(f"{id(op)}.{index}", x.shape, x.dtype) for index, x in enumerate(operands)}
        body = Function(inputs, dict(zip(inputs, self.region(op, list(inputs.values()), 1), strict=True)))
        whole = self.b.node(P.WHILE, operands, (), operands[0].dtype, body=body)
        return [self.b.node(P.RESULT, [whole], x.shape, x.dtype, index=index) for index, x in enumerate(operands)]
