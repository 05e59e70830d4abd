"""An integer program as a graph of one op, `primitive`, which PyTorch executes exactly as TOSA defines it.

So the interpreter is the simulation, and the graph is stored, cut and checked like any other.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from compiler.graph.ir import Graph, Node, Ref
from compiler.primitives import fixed_point
from compiler.primitives.evaluate import MEANINGS
from compiler.primitives.value import Function, Value, in_order

Tensor = torch.Tensor

# Sums of this many products of int8 are exact in float32, which is much faster than any integer type.
_EXACT_DEPTH = 1024

_library = torch.library.Library("hf2mlir", "FRAGMENT")
_library.define("primitive(Tensor[] operands, str kind, int[] shape, ScalarType dtype, str attributes) -> Tensor")
primitive = torch.ops.hf2mlir.primitive.default


def as_graph(function: Function) -> Graph:
    refs = {value: Ref(value.shape, value.dtype, name) for name, value in function.inputs.items()}
    nodes = []
    for value in in_order(function.outputs.values()):
        if value.data is not None:
            refs[value] = Ref.constant(value.data, value.attributes["name"])
        elif value not in refs:
            refs[value] = Ref(value.shape, value.dtype)
            args = [refs[x] for x in value.operands], value.kind, list(value.shape), value.dtype, repr(value.attributes)
            nodes.append(Node(primitive, args, {}, [refs[value]], value.origin))
    inputs, outputs = (
        {name: refs[value] for name, value in end.items()} for end in (function.inputs, function.outputs)
    )
    return Graph(inputs, outputs, nodes)


@functools.lru_cache(maxsize=4096)
def parsed(attributes: str) -> dict[str, Any]:
    return ast.literal_eval(attributes)


def _product(x: Tensor, y: Tensor) -> Tensor:
    pairs = zip(x.split(_EXACT_DEPTH, -1), y.split(_EXACT_DEPTH, -2), strict=True)
    return functools.reduce(Tensor.add_, ((left.float() @ right.float()).int() for left, right in pairs))


def _matmul(value: Value, x: Tensor, y: Tensor) -> Tensor:
    x_zero, y_zero = value.attributes.get("zero_points", (0, 0))
    x_sums, y_sums = x.sum(-1, keepdim=True, dtype=torch.int32), y.sum(-2, keepdim=True, dtype=torch.int32)
    return _product(x, y).sub_(y_sums * x_zero).sub_((x_sums - x_zero * x.shape[-1]) * y_zero)


def _taps(value: Value, x: Tensor, kernel: Sequence[int], fill: int) -> list[Tensor]:
    """The input at each position of the kernel, across all windows."""
    geometry = value.attributes
    x = F.pad(x, [0, 0, *(amount for pair in reversed(geometry["pads"]) for amount in pair)], value=fill)
    gaps, taps = geometry.get("dilations", [1] * len(kernel)), []
    for offsets in itertools.product(*map(range, kernel)):
        axes = zip(offsets, gaps, geometry["strides"], value.shape[1:-1], strict=True)
        taps.append(x[(slice(None), *(slice(at * gap, at * gap + n * step, step) for at, gap, step, n in axes))])
    return taps


def _dense_conv(value: Value, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    zero, rows = value.attributes["zero_point"], weight.flatten(1).float()
    patches = torch.cat(_taps(value, x, weight.shape[1:-1], zero), -1).flatten(0, -2)
    return _product(patches, rows.t()).add_(bias - rows.sum(1).int() * zero).reshape(value.shape)


def _depthwise_conv(value: Value, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps = _taps(value, x.int() - value.attributes["zero_point"], weight.shape[:2], 0)
    products = (tap[..., None] * factors for tap, factors in zip(taps, weight.flatten(0, 1).int(), strict=True))
    return functools.reduce(Tensor.add_, products).flatten(-2) + bias


def _max_pool(value: Value, x: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, _taps(value, x, value.attributes["kernel"], torch.iinfo(x.dtype).min))


def _rescale(value: Value, x: Tensor) -> Tensor:
    names = ("multipliers", "shifts", "input_zero_point", "zero_point")
    return fixed_point.rescale(x, *(value.attributes[name] for name in names), value.dtype).reshape(value.shape)  # type: ignore[call-arg]


def _scatter(value: Value, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return x.scatter(1, indices.long()[..., None].expand_as(rows), rows)


_MEANINGS: dict[str, Callable[..., Tensor]] = MEANINGS | {
    "rescale": _rescale,
    "scaled_mul": lambda value, x, y: fixed_point.scaled_product(x, y, value.attributes["shift"]),
    "table": lambda value, x, entries: fixed_point.table(x, entries),
    "clz": lambda value, x: fixed_point.leading_zeros(x),
    "matmul": _matmul,
    "offset_matmul": _matmul,
    "dense_conv": _dense_conv,
    "depthwise_conv": _depthwise_conv,
    "pool2d": _max_pool,
    "gather": lambda value, x, indices: x[torch.arange(len(x))[:, None], indices],
    "scatter": _scatter,
    "argmax": lambda value, x: x.argmax(value.attributes["axis"], keepdim=True),
    "cast_signed": lambda value, x: x.view(torch.int8),
    "tile": MEANINGS["broadcast"],
    "permute": MEANINGS["transpose"],
}


def _execute(operands: list[Tensor], kind: str, shape: list[int], dtype: torch.dtype, attributes: str) -> Tensor:
    value = Value(None, kind, (), tuple(shape), dtype, parsed(attributes))  # type: ignore[arg-type]
    return _MEANINGS[kind](value, *operands).to(dtype)


_library.impl("primitive", _execute, "CompositeExplicitAutograd")
