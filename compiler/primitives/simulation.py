"""An integer program as a graph of one op, `primitive`, which PyTorch executes exactly as TOSA defines it.

So the interpreter is the simulation, and the graph is stored, cut and checked like any other.
"""

import ast
import functools
from collections.abc import Sequence

import torch

from compiler.graph.ir import Graph, Node, Ref
from compiler.primitives.evaluate import evaluate
from compiler.primitives.primitive import Attributes, Primitive
from compiler.primitives.value import Function, Value, in_order

Tensor = torch.Tensor

# The order in which an input with the layout "NHWC" has PyTorch's axes.
NHWC = (0, 2, 3, 1)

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
            operands = [refs[x] for x in value.operands]
            args = operands, value.kind.value, list(value.shape), value.dtype, repr(value.attributes)
            nodes.append(Node(primitive, args, {}, [refs[value]], value.origin))
    inputs, outputs = (
        {name: refs[value] for name, value in end.items()} for end in (function.inputs, function.outputs)
    )
    return Graph(inputs, outputs, nodes)


def program_inputs(graph: Graph, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """The inputs by name, with floats quantized where the graph takes integers in their place."""
    named = dict(zip(graph.inputs, inputs, strict=True))
    for name, ref in graph.inputs.items():
        if graph.annotation(name).layout == "NHWC":
            named[name] = named[name].permute(NHWC).contiguous()
        if (qparams := graph.annotation(name)).scale is not None:
            steps = (named[name].float() / qparams.scale).round() + (qparams.zero_point or 0)
            named[name] = steps.clamp(torch.iinfo(ref.dtype).min, torch.iinfo(ref.dtype).max).to(ref.dtype)
    return named


def real_values(graph: Graph, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the graph's outputs, with floats in the place of the integers that stand for them."""
    all_qparams = {name: graph.annotation(name) for name in named}
    return {
        name: x
        if all_qparams[name].scale is None
        else (x.float() - (all_qparams[name].zero_point or 0)) * (all_qparams[name].scale or 1)
        for name, x in named.items()
    }


@functools.lru_cache(maxsize=4096)
def parsed(attributes: str) -> Attributes:
    return ast.literal_eval(attributes)


def _execute(operands: list[Tensor], kind: str, shape: list[int], dtype: torch.dtype, attributes: str) -> Tensor:
    value = Value(None, Primitive(kind), (), tuple(shape), dtype, parsed(attributes))  # type: ignore[arg-type]
    return evaluate(value, *operands)


_library.impl("primitive", _execute, "CompositeExplicitAutograd")
