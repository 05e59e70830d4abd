"""Primitives as StableHLO ops, with the dynamic form of an op wherever a size is symbolic."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import Size, is_static, simplify
from compiler.primitives.builder import Pads, identity_of
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Function, Value
from compiler.runtime.mlir import ir, stablehlo
from compiler.targets.mlir import Attributes, Emitter

_SAME_NAME = (
    P.ABS, P.NOT, P.FLOOR, P.CEIL, P.LOG, P.SQRT, P.RSQRT, P.TANH, P.SIGN, P.ADD, P.ATAN2, P.AND, P.OR, P.XOR, P.SELECT,
)  # fmt: skip
ELEMENTWISE_OPS = {primitive: primitive.value for primitive in _SAME_NAME} | {
    P.NEG: "negate", P.CLZ: "count_leading_zeros", P.ROUND: "round_nearest_even", P.CAST: "convert",
    P.EXP: "exponential", P.EXPM1: "exponential_minus_one", P.LOG1P: "log_plus_one", P.SIGMOID: "logistic",
    P.SIN: "sine", P.COS: "cosine", P.SUB: "subtract", P.MUL: "multiply", P.DIV: "divide", P.REM: "remainder",
    P.POW: "power", P.MAX: "maximum", P.MIN: "minimum", P.SHL: "shift_left", P.SHR: "shift_right_arithmetic",
}  # fmt: skip
_HIGHEST = "#stablehlo<precision HIGHEST>"
COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_SIZE_OPS = {sympy.Add: "add", sympy.Mul: "multiply", sympy.Max: "maximum", sympy.Min: "minimum"}


class StablehloEmitter(Emitter):
    def is_lazy(self, value: Value) -> bool:
        return value.kind in (P.CONST, P.RESHAPE, P.REDUCE, P.TRANSPOSE)

    def naming(self, name: str) -> Attributes:
        """A carried input gives its memory to the output that replaces it, so a cache is written in place."""
        inputs, outputs, output = self.function.inputs, self.function.outputs, self.function.carried.get(name)
        if (
            output is None
            or not is_static(inputs[name].shape)
            or self.type_of(inputs[name]) != self.type_of(outputs[output])
        ):
            return {}
        return {"tf.aliasing_output": self.attribute(f"{list(outputs).index(output)} : i32")}

    @handles(*ELEMENTWISE_OPS)
    def emit_elementwise(self, value: Value, *operands: Value) -> Any:
        return self.hlo(ELEMENTWISE_OPS[value.kind], value, *(self.expanded(x, value.shape) for x in operands))

    def hlo(self, name: str, result: Any, *operands: Any, **attributes: Any) -> Any:
        return self.op(f"stablehlo.{name}", result, *operands, **attributes)

    def number(self, number: Any, dtype: torch.dtype, shape: Sequence[int] = ()) -> Any:
        def make() -> Any:
            tensor = self.tensor_type(shape, dtype)
            element = self.dense(torch.tensor(number, dtype=dtype)).get_splat_value()
            return self.hlo("constant", tensor, value=ir.DenseElementsAttr.get_splat(tensor, element))

        return self.once(("number", repr(number), dtype, *shape), make)

    def expanded(self, x: Value, shape: Sequence[Size]) -> Any:
        """StableHLO does not broadcast by itself."""
        shape = tuple(shape)
        return self.get(x) if x.shape == shape else self.once((x, shape), lambda: self._broadcast(x, shape))

    def _broadcast(self, x: Value, shape: tuple[Size, ...]) -> Any:
        if x.data is not None and x.data.numel() == 1 and is_static(shape) and 0 not in shape:
            return self.number(x.data.item(), x.dtype, shape)
        axes = list(range(x.rank))
        if x.kind == P.RESHAPE and x.source.shape == tuple(size for size in x.shape if size != 1):
            x, axes = x.source, [axis for axis in axes if x.shape[axis] != 1]
        result = self.tensor_type(shape, x.dtype)
        if is_static(shape):
            return self.hlo("broadcast_in_dim", result, x, broadcast_dimensions=axes)
        return self.hlo("dynamic_broadcast_in_dim", result, x, self.sizes(shape), broadcast_dimensions=axes)

    def reshaped(self, x: Any, shape: Sequence[Size], dtype: torch.dtype) -> Any:
        result = self.tensor_type(shape, dtype)
        if is_static(shape) and x.type.has_static_shape:
            return self.hlo("reshape", result, x)
        return self.hlo("dynamic_reshape", result, x, self.sizes(shape))

    def size(self, size: Size, dtype: torch.dtype = torch.int32) -> Any:
        """A size as a scalar, computed from the sizes of the inputs."""
        size = sympy.sympify(size)
        if size.is_number:
            return self.number(float(size) if dtype.is_floating_point else int(size), dtype)
        return self.once(("size", size, dtype), lambda: self._compute(size, dtype))

    def _compute(self, size: sympy.Basic, dtype: torch.dtype) -> Any:
        scalar = self.tensor_type((), dtype)
        if dtype.is_floating_point and size.is_integer:
            return self.hlo("convert", scalar, self.size(size))
        if size.is_Symbol:
            x = next(x for x in self.function.inputs.values() if size in x.shape)
            return self.hlo("get_dimension_size", scalar, x, dimension=x.shape.index(size))
        if size.func in (sympy.floor, sympy.ceiling) or (not dtype.is_floating_point and size.as_numer_denom()[1] != 1):
            rounded = size.func in (sympy.floor, sympy.ceiling)
            above, below = (size.args[0] if rounded else size).as_numer_denom()
            above = above + below - 1 if size.func is sympy.ceiling else above
            return self.hlo("divide", scalar, self.size(sympy.expand(above)), self.size(below))
        parts = [self.size(part, dtype) for part in size.args]
        if size.func in _SIZE_OPS:
            return functools.reduce(lambda a, b: self.hlo(_SIZE_OPS[size.func], scalar, a, b), parts)
        if size.func is sympy.Pow and size.args[1].is_Integer and size.args[1] > 0:
            return functools.reduce(lambda a, b: self.hlo("multiply", scalar, a, b), parts[:1] * int(size.args[1]))
        if size.func in (sympy.Pow, sympy.Mod):
            return self.hlo("power" if size.func is sympy.Pow else "remainder", scalar, *parts)
        raise UnsupportedError(f"the size {size} cannot be computed at run time. Give the sizes as numbers.")

    def sizes(self, sizes: Sequence[Size]) -> Any:
        def element(size: Size) -> Any:
            if isinstance(size, int):
                return self.number(size, torch.int32, (1,))
            return self.once(("element", size), lambda: self.reshaped(self.size(size), (1,), torch.int32))

        def make() -> Any:
            parts = [element(simplify(size)) for size in sizes]
            return self.hlo("concatenate", self.tensor_type((len(parts),), torch.int32), *parts, dimension=0)

        return self.once(("sizes", *sizes), make)

    def with_body(
        self,
        name: str,
        result: Any,
        operands: Sequence[Any],
        dtype: torch.dtype,
        combine: str | None,
        **attributes: Any,
    ) -> Any:
        """An op whose region combines two scalars, or keeps the second."""
        op = self.operation(f"stablehlo.{name}", [result], operands, attributes, regions=1)
        scalar = self.tensor_type((), dtype)
        block = op.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(block):
            combined = self.hlo(COMBINERS[combine], scalar, *block.arguments) if combine else block.arguments[1]
            self.operation("stablehlo.return", [], [combined], {})
        return op.result

    def padding(self, pads: Pads) -> str:
        return f"dense<{[list(pair) for pair in pads]}> : tensor<{len(pads)}x2xi64>"

    @handles(P.CONST)
    def emit_const(self, value: Value, name: str) -> Any:
        assert value.data is not None
        if value.dtype == torch.bool and value.data.numel() > 1:
            # IREE's data tiling cannot pack a constant of i1, such as a causal mask.
            stored = self.dense(value.data.to(torch.int8))
            return self.hlo("convert", value, self.hlo("constant", stored.type, value=stored))
        return self.hlo("constant", value, value=self.dense(value.data))

    @handles(P.SIZE)
    def emit_size(self, value: Value, expression: Size) -> Any:
        return self.size(expression, value.dtype)

    @handles(P.IOTA)
    def emit_iota(self, value: Value) -> Any:
        return self.hlo("dynamic_iota", value, self.sizes(value.shape), iota_dimension=0)

    @handles(P.EQ, P.GT, P.GE)
    def emit_eq(self, value: Value, a: Value, b: Value) -> Any:
        direction = stablehlo.ComparisonDirectionAttr.get(value.kind.upper())
        return self.hlo(
            "compare", value, *(self.expanded(x, value.shape) for x in (a, b)), comparison_direction=direction
        )

    @handles(P.BOUND)
    def emit_bound(self, value: Value, low: Value, x: Value, high: Value) -> Any:
        return self.hlo("clamp", value, low, x, high)

    @handles(P.RESHAPE)
    def emit_reshape(self, value: Value, x: Value) -> Any:
        if x.kind == P.REDUCE:
            kept = self._reduced(x)
            return kept if kept.type == self.type_of(value) else self.reshaped(kept, value.shape, value.dtype)
        return self.reshaped(self.get(x), value.shape, value.dtype)

    @handles(P.TRANSPOSE)
    def emit_transpose(self, value: Value, x: Value, order: Sequence[int]) -> Any:
        return self.hlo("transpose", value, x, permutation=order)

    @handles(P.BROADCAST)
    def emit_broadcast(self, value: Value, x: Value) -> Any:
        return self.expanded(x, value.shape)

    @handles(P.SLICE)
    def emit_slice(self, value: Value, x: Value, starts: Sequence[Size], steps: Sequence[int]) -> Any:
        limits = [
            simplify(at + (size - 1) * step + 1) for at, size, step in zip(starts, value.shape, steps, strict=True)
        ]
        if is_static((*starts, *limits, *x.shape)):
            return self.hlo("slice", value, x, start_indices=starts, limit_indices=limits, strides=steps)
        return self.hlo("real_dynamic_slice", value, x, *map(self.sizes, (starts, limits, steps)))

    @handles(P.WHILE)
    def emit_while(self, value: Value, *operands: Value, body: Function) -> Any:
        return self.loop("stablehlo.while", "stablehlo.return", operands, body)

    @handles(P.CONCAT)
    def emit_concat(self, value: Value, *parts: Value, axis: int) -> Any:
        return self.hlo("concatenate", value, *parts, dimension=axis)

    @handles(P.PAD)
    def emit_pad(self, value: Value, x: Value, fill: Value, pads: Pads) -> Any:
        low, high, interior = [pair[0] for pair in pads], [pair[1] for pair in pads], [0] * x.rank
        if is_static(low + high):
            return self.hlo(
                "pad", value, x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=interior
            )
        return self.hlo("dynamic_pad", value, x, fill, *map(self.sizes, (low, high, interior)))

    @handles(P.REVERSE)
    def emit_reverse(self, value: Value, x: Value, axis: int) -> Any:
        return self.hlo("reverse", value, x, dimensions=[axis])

    def _reduced(self, value: Value) -> Any:
        """The reduction as StableHLO gives it, without the reduced axes."""
        combine, axes = value.attributes["combine"], value.attributes["axes"]

        def make() -> Any:
            result = self.tensor_type([n for axis, n in enumerate(value.shape) if axis not in axes], value.dtype)
            operands = [value.source, self.number(identity_of(combine, value.dtype), value.dtype)]
            return self.with_body("reduce", result, operands, value.dtype, combine, dimensions=axes)

        return self.once(("reduced", value), make)

    @handles(P.REDUCE)
    def emit_reduce(self, value: Value, x: Value, combine: str, axes: Sequence[int]) -> Any:
        return self.reshaped(self._reduced(value), value.shape, value.dtype)

    @handles(P.MATMUL)
    def emit_matmul(self, value: Value, a: Value, b: Value) -> Any:
        batch, depth = list(range(b.rank - 2)), b.rank - 2
        if b.kind == P.TRANSPOSE and b.attributes["order"] == (*batch, depth + 1, depth):
            b, depth = b.source, depth + 1
        numbers = stablehlo.DotDimensionNumbers.get(batch, batch, [a.rank - 1], [depth])
        return self.hlo("dot_general", value, a, b, dot_dimension_numbers=numbers, **_precision(a))

    @handles(P.COMPOSITE)
    def emit_composite(self, value: Value, *operands: Value, composite: Any) -> Any:
        return composite.emit(self, value, *operands)

    @handles(P.BARRIER)
    def emit_barrier(self, value: Value, x: Value) -> Any:
        return self.hlo("optimization_barrier", value, x)

    @handles(P.PAIRED_SUM)
    def emit_paired_sum(self, value: Value, a: Value, b: Value, axis: int) -> Any:
        zero, scalar = self.number(0, value.dtype), self.tensor_type((), value.dtype)
        op = self.operation("stablehlo.reduce", [value, value], [a, b, zero, zero], {"dimensions": [axis]}, regions=1)
        block = op.regions[0].blocks.append(*[scalar] * 4)
        with ir.InsertionPoint(block):
            sums = [self.hlo("add", scalar, block.arguments[half], block.arguments[half + 2]) for half in (0, 1)]
            self.operation("stablehlo.return", [], sums, {})
        return self.hlo("add", value, *op.results)

    @handles(P.CONVOLUTION)
    def emit_convolution(
        self,
        value: Value,
        x: Value,
        kernel: Value,
        groups: int,
        strides: Sequence[int],
        pads: Pads,
        dilations: Sequence[int],
    ) -> Any:
        last, spatial = x.rank - 1, list(range(1, x.rank - 1))
        numbers = stablehlo.ConvDimensionNumbers.get(
            0, last, spatial, last - 1, last, list(range(last - 1)), 0, last, spatial
        )
        geometry = {"window_strides": strides, "padding": self.padding(pads), "rhs_dilation": dilations}
        return self.hlo(
            "convolution",
            value,
            x,
            kernel,
            **geometry,
            dimension_numbers=numbers,
            feature_group_count=groups,
            batch_group_count=1,
            **_precision(x),
        )

    @handles(P.POOL)
    def emit_pool(
        self, value: Value, x: Value, combine: str, kernel: Sequence[int], strides: Sequence[int], pads: Pads
    ) -> Any:
        geometry = {"window_dimensions": (1, *kernel, 1), "window_strides": (1, *strides, 1)}
        operands = [x, self.number(identity_of(combine, x.dtype), x.dtype)]
        return self.with_body(
            "reduce_window",
            value,
            operands,
            x.dtype,
            combine,
            **geometry,
            padding=self.padding([(0, 0), *pads, (0, 0)]),
        )

    @handles(P.TAKE)
    def emit_take(self, value: Value, x: Value, indices: Value, axis: int) -> Any:
        offsets = [*range(axis), *range(axis + indices.rank, value.rank)]
        numbers = stablehlo.GatherDimensionNumbers.get(offsets, [axis], [], [], [axis], indices.rank)
        sizes = replaced(x.shape, axis, 1)
        if is_static(sizes):
            return self.hlo("gather", value, x, indices, dimension_numbers=numbers, slice_sizes=sizes)
        return self.hlo("dynamic_gather", value, x, indices, self.sizes(sizes), dimension_numbers=numbers)

    @handles(P.SCATTER_ROWS)
    def emit_scatter(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Any:
        if combine is None and indices.shape == (1,):
            zero = self.number(0, indices.dtype)
            return self.hlo(
                "dynamic_update_slice", value, x, rows, zero, self.reshaped(self.get(indices), (), indices.dtype), zero
            )
        numbers = stablehlo.ScatterDimensionNumbers.get([0, 2], [1], [], [], [1], 1)
        return self.with_body("scatter", value, [x, indices, rows], x.dtype, combine, scatter_dimension_numbers=numbers)

    @handles(P.SORT)
    def emit_sort(self, value: Value, x: Value, places: Value, descending: bool) -> Any:
        op = self.operation("stablehlo.sort", [x, places], [x, places], {"dimension": 1, "is_stable": True}, regions=1)
        key, place, truth = (self.tensor_type((), dtype) for dtype in (x.dtype, places.dtype, torch.bool))
        block = op.regions[0].blocks.append(key, key, place, place)

        def compare(direction: str, a: Any, b: Any) -> Any:
            return self.hlo(
                "compare", truth, a, b, comparison_direction=stablehlo.ComparisonDirectionAttr.get(direction)
            )

        low, high = block.arguments[int(descending)], block.arguments[int(not descending)]
        with ir.InsertionPoint(block):
            precedes = compare("LT", low, high)
            if x.is_float:
                before_nan = self.hlo("and", truth, compare("EQ", low, low), compare("NE", high, high))
                precedes = self.hlo("or", truth, precedes, before_nan)
            self.operation("stablehlo.return", [], [precedes], {})
        return op.results[1]


def _precision(operand: Value) -> Attributes:
    """The attributes that ask for full float32 precision.

    By default a GPU multiplies float32 with 10 bits, and a TPU with 7.
    """
    return {"precision_config": f"[{_HIGHEST}, {_HIGHEST}]"} if operand.dtype == torch.float32 else {}
