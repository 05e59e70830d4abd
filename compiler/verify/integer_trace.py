"""What each op of an integer-only program took and gave, as real numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.devices.npus import builder_for
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Node, Ref, numel
from compiler.graph.torch_internals import aten
from compiler.lowering.integer.fixed import Fixed, as_fixed, fixed, stored
from compiler.lowering.integer.matmul import Planned, bytes_of, layer_input
from compiler.lowering.integer.walker import IntegerWalker
from compiler.lowering.plan import Plan
from compiler.primitives.primitive import P
from compiler.primitives.simulation import as_graph
from compiler.primitives.value import Function, Value

Tensor = torch.Tensor

ATTENTION = aten.scaled_dot_product_attention
LAYERS = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
# By op, the arguments that it multiplies, where none is a layer's weight.
_FACTORS = dict.fromkeys((aten.mm, aten.bmm, aten.matmul, aten.linear), (0, 1))
_FACTORS |= {aten.addmm: (1, 2), aten.baddbmm: (1, 2)}
_MASK = torch.finfo(torch.float32).min


@dataclass
class TracedOp:
    """One op of the float graph, as the integer rules have lowered it."""

    node: Node
    # By position, each operand that is rounded before it is multiplied, as the parts whose sum it then is.
    factors: dict[int, list[Fixed]]
    planned: Planned | None
    is_wide: bool
    # The narrowest type that a tensor passes through on the way, and the most values that one sum has.
    bits: int = 32
    summed: int = 1


class IntegerTrace(IntegerWalker):
    def __init__(self, graph: Graph, plan: Plan) -> None:
        super().__init__(builder_for(graph, plan), plan)
        self.steps: list[TracedOp] = []
        self._borders: set[Value] = set()
        function = self.lower(graph)
        self._inputs = function.inputs
        # Each output that stands for floats, on the grid that the manifest gives it.
        self.outputs = {
            name: fixed(value, self.all_qparams[name].scale, zero=self.all_qparams[name].zero_point or 0)
            for name, value in function.outputs.items()
            if name in self.all_qparams
        }
        # By a table's result: its operand in 8 bits, where a user gets that result from an 8-bit table instead.
        self.narrow_indices = {ref: x for ref in self.tabulated if (x := self._narrow_index(self.curves[ref][0]))}

    def _narrow_index(self, source: Ref) -> Fixed | None:
        x = self.reals[source]
        ends, bits = self.b.rounded.get(x.key, (None, 32))
        return stored(self.b, replace(x, observed=ends, is_stored=False)) if bits == 8 and not x.is_int8 else None

    def visit(self, node: Node) -> None:
        super().visit(node)
        if not any(ref.dtype.is_floating_point for ref in (*node.operands, *node.results)):
            return  # by the rules of float programs, which need no rounding
        args, _ = self.arguments(node)
        step = TracedOp(node, self._factors(node, args), _planned(args), self.b.precision.is_wide)
        operands = {self._integers(ref) for ref in node.operands if ref.data is None}
        results = [self._integers(ref) for ref in node.results if ref in self.reals or ref in self.values]
        least = min((numel(value.shape) for value in operands), default=0)
        for value in _between(results, self._borders | operands):
            if value.dtype != torch.bool and value not in (*operands, *results) and numel(value.shape) >= least:
                step.bits = min(step.bits, 8 * value.dtype.itemsize)
            if value.kind == P.REDUCE and value not in operands:
                step.summed = max(step.summed, numel(value.source.shape) // max(numel(value.shape), 1))
        self._borders.update(results)
        self.steps.append(step)

    def _integers(self, ref: Ref) -> Value:
        return self.reals[ref].values if ref in self.reals else self.value(ref)

    def _factors(self, node: Node, args: list[Any]) -> dict[int, list[Fixed]]:
        """The builder merges equal values, so these are the very integers that the rule has multiplied."""
        family = node.op.overloadpacket
        if family in LAYERS and not isinstance(args[1], Fixed) and len(node.args[1].shape) > 1:
            return {0: layer_input(self.b, args[0], args[1], len(node.args[1].shape) - 2)}
        places = (0, 1, 2) if family is ATTENTION else _FACTORS.get(family, ())
        if places and node.args[places[0]].shape[-1] == 1 and len(node.args[places[0]].shape) > 1:
            return {}  # an outer product keeps every bit
        return {at: bytes_of(self.b, self._as_fixed(node.args[at]), self.b.precision.is_wide) for at in places}

    def _as_fixed(self, ref: Ref) -> Fixed:
        return self.reals[ref] if ref.data is None else as_fixed(self.b, ref.data)

    def simulated(self, inputs: Sequence[Tensor]) -> "Simulation":
        """Simulates the integer program on these inputs, and keeps every value that is checked."""
        reals = [*self.reals.values(), *(x for step in self.steps for parts in step.factors.values() for x in parts)]
        reals += [*self.outputs.values(), *self.narrow_indices.values()]
        wanted = [*(x.values for x in reals), *(x.masked for x in reals), *self.values.values()]
        values = [value for value in dict.fromkeys(wanted) if isinstance(value, Value)]
        graph = as_graph(Function(self._inputs, {str(index): value for index, value in enumerate(values)}))
        return Simulation(self, dict(zip(values, run(graph, inputs).values(), strict=True)))


@dataclass
class Simulation:
    trace: IntegerTrace
    tensors: dict[Value, Tensor]

    def real(self, x: Fixed) -> Tensor:
        numbers = ((self.tensors[x.values].double() - x.zero) * x.scale).float()
        return numbers if x.masked is None else torch.where(self.tensors[x.masked], _MASK, numbers)

    def of(self, ref: Ref) -> Tensor:
        """The tensor as the float graph would hold it, but in float32 whatever its float type."""
        if ref.data is not None:
            return ref.data.float() if ref.dtype.is_floating_point else ref.data
        if ref in self.trace.reals:
            return self.real(self.trace.reals[ref])
        return self.tensors[self.trace.value(ref)].to(ref.dtype)


def _planned(args: list[Any]) -> Planned | None:
    return next((arg for arg in args if isinstance(arg, Planned)), None)


def _between(results: Sequence[Value], borders: set[Value]) -> Iterator[Value]:
    """The values that lead to the results, back to and with the nearest borders, but for those of constants alone."""
    seen, stack = set[Value](), list(results)
    while stack:
        if (value := stack.pop()) not in seen and not value.fixed:
            seen.add(value)
            stack.extend(() if value in borders else value.operands)
            yield value
