"""Apply the integer rules to a prepared float graph."""

from dataclasses import replace
from typing import Any

import torch

from compiler.graph.ir import Graph, Node, Ref, map_refs
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering import curves, shapes
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer import reductions  # noqa: F401  (with its imports, this registers every rule)
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.canonical import tensor_keys
from compiler.lowering.integer.fixed import Fixed, as_fixed, fixed, per_tensor, power_of_two_above, rescaled, unmasked
from compiler.lowering.integer.matmul import WIDENED, Planned
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.tables import tabulated
from compiler.lowering.quantized import UNSIGNED_OFFSET
from compiler.lowering.registry import INTEGER_RULES
from compiler.lowering.walker import Skipped, Walker
from compiler.primitives.value import Value
from compiler.quantize.layers import find_sites
from compiler.quantize.plan import Plan
from compiler.quantize.rounding import checksum

_VIEWS = (*shapes.COPIES, *shapes.RESHAPES, aten.permute.default, aten.transpose.int)
_TOO_LARGE = 1e30


class IntegerWalker(Walker):
    b: IntegerBuilder

    def __init__(self, graph: Graph, plan: Plan) -> None:
        assert plan.integer is not None
        super().__init__(IntegerBuilder(plan.integer.extensions))
        self.graph, self.plan, self.users = graph, plan, graph.users()
        self.sites = {site.node: site for site in find_sites(graph).values() if site.key in plan.layers}
        ranges = plan.integer.ranges
        self.observed = {ref: tuple(ranges[key]) for ref, key in tensor_keys(graph).items() if key in ranges}
        self.reals: dict[Ref, Fixed] = {}
        self.tabulated: set[Ref] = set()
        # The scale and zero point of each input and output that stands for floats.
        self.grids: dict[str, dict[str, float]] = {}

    def stand_in(self, ref: Ref) -> None:
        if not ref.dtype.is_floating_point:
            return super().stand_in(ref)
        values = self.b.input(f"refused real {len(self.reals)}", ref.shape, torch.int16)
        self.reals[ref] = replace(fixed(values, 2**-10), observed=self.observed.get(ref, (1.0, 2.0)))

    def _described(self, name: str, x: Fixed) -> Value:
        self.grids[name] = {"scale": float(x.scale), "zero_point": x.zero}
        return x.values

    def input(self, name: str, ref: Ref) -> Value:
        if not ref.dtype.is_floating_point:
            return super().input(name, ref)
        wanted, observed = self._wanted_grids(ref), self.observed.get(ref)
        if len(wanted) == 1 and (grid := wanted.pop()):
            x = fixed(self.b.input(name, ref.shape, torch.int8), grid[0], zero=grid[1])
        elif observed is None and self.users[ref]:
            raise Refusal("the model does not quantize it at one scale, so that needs `calibration`")
        elif (peak := max(map(abs, observed or (0,))) or 1) > _TOO_LARGE:
            raise Refusal("it holds a mask's minus infinity; pass the mask as bools")
        else:  # a power of two keeps small whole numbers exact
            x = fixed(self.b.input(name, ref.shape, torch.int16), power_of_two_above(peak * 2 / 32767))
        self.reals[ref] = replace(x, observed=observed)
        return self._described(name, x)

    def _wanted_grids(self, ref: Ref) -> set[tuple[float, int] | None]:
        """The int8 grids that the tensor's users put it on, and None for any other use."""
        wanted: set[tuple[float, int] | None] = {None} if ref in self.graph.outputs.values() else set()
        for node in self.users[ref]:
            layer = self.plan.layers[self.sites[node].key] if node in self.sites else None
            if node.op in _VIEWS:
                wanted |= self._wanted_grids(node.results[0])
            elif node.op is quantized.quantize_per_tensor.default and node.args[5].itemsize == 1:
                wanted.add((node.args[1], node.args[2] - UNSIGNED_OFFSET * (node.args[5] == torch.uint8)))
            elif layer and layer.weight and layer.activations != WIDENED and node.args[0] is ref:
                is_smoothed = self.plan.weights[layer.weight].smoothing is not None
                wanted.add(None if is_smoothed else (layer.scale, layer.zero_point))
            else:
                wanted.add(None)
        return wanted

    def output(self, name: str, ref: Ref) -> Value:
        if not ref.dtype.is_floating_point:
            return self.value(ref)
        x = unmasked(as_fixed(self.b, self._operand(ref)))
        if x.is_int8 or x.observed is None or x.values.fixed:
            return self._described(name, per_tensor(self.b, x))
        scale = x.reach(real.HEADROOM[torch.int16]) / 32767
        return self._described(name, fixed(rescaled(self.b, x, scale, 0, torch.int16), scale))

    def _operand(self, ref: Ref) -> Any:
        if not ref.dtype.is_floating_point:
            return self.value(ref)
        return self.reals[ref] if ref.data is None else ref.data

    def visit(self, node: Node) -> None:
        if any(ref.dtype.is_complex for ref in node.operands):
            raise Skipped
        if any(ref.dtype.is_complex for ref in node.results):
            raise Refusal("complex numbers have no integer form")
        if not any(ref.dtype.is_floating_point for ref in (*node.operands, *node.results)):
            return super().visit(node)
        if curve := curves.extended(node, self.curve_of):
            self.curves[node.results[0]] = curve
        results = self._by_table_or_rule(node)
        results = results if isinstance(results, list) else [results]
        if any(self.users[ref] or ref in self.graph.outputs.values() for ref in node.results[len(results) :]):
            raise Refusal("only its first result has an integer form")
        for ref, result in zip(node.results, results, strict=False):
            if isinstance(result, Value):
                self.values[ref] = self.b.reshape(result, ref.shape)
                continue
            if not ref.dtype.is_floating_point:
                raise Refusal("it reads the bits of a float")
            if result.values.shape != ref.shape:
                result = moved(self.b, result, lambda values, shape=ref.shape: self.b.reshape(values, shape))  # type: ignore[misc]
            self.reals[ref] = replace(result, observed=self.observed.get(ref) if result.masked is None else None)

    def curve_of(self, ref: Ref) -> tuple[Ref, curves.Curve] | None:
        return self.curves.get(ref, (ref, lambda x: x) if ref in self.reals else None)

    def _by_table_or_rule(self, node: Node) -> Any:
        """Once a chain of pointwise ops needs a table, one table can do the whole chain."""
        result = node.results[0]
        ways = [self._by_rule] if node.op.overloadpacket in INTEGER_RULES else []
        if result in self.curves and result.dtype.is_floating_point:
            ways.insert(0 if self.tabulated.intersection(node.operands) else len(ways), self._by_table)
            ways.append(self._by_own_table)
        refusals = []
        for way in ways:
            try:
                return way(node)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Refusal("it has no integer form")

    def _by_table(self, node: Node) -> Fixed:
        source, curve = self.curves[node.results[0]]
        result = tabulated(self.b, self.reals[source], curve)
        self.tabulated.add(node.results[0])
        return result

    def _by_own_table(self, node: Node) -> Fixed:
        """For an op whose chain as a whole is too steep."""
        own = curves.extended(node, lambda ref: (ref, lambda x: x) if ref in self.reals else None)
        if own is None:
            raise Refusal("it has no integer form")
        self.curves[node.results[0]] = own
        return self._by_table(node)

    def _by_rule(self, node: Node) -> Any:
        args, kwargs = map_refs(self._operand, (list(node.args), node.kwargs))
        site = self.sites.get(node)
        layer = self.plan.layers[site.key] if site else None
        self.b.is_wide = layer is None or layer.activations == WIDENED
        if site and layer and layer.weight and site.weight_at is not None:
            weight = self.plan.weights[layer.weight]
            if weight.checksum == checksum(site.matrix):  # otherwise it is a constant that depends on the shape
                args[site.weight_at] = Planned(weight, layer, node.args[site.weight_at].name)
        return INTEGER_RULES[node.op.overloadpacket](self.b, *args, **kwargs)
