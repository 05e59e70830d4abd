"""Apply the rules to a graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from compiler.graph.intervals import Intervals
from compiler.graph.ir import Graph, Node, Origin, Ref, is_static, map_refs, numel
from compiler.graph.passes.complex_numbers import has_complex_numbers, split_complex_numbers
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.lowering import curves, qdq_fusion
from compiler.lowering.dtypes import narrow, stored_type, working_type
from compiler.lowering.quantized_values import defer, per_tensor_int8
from compiler.lowering.registry import FUSIONS, RULES, moving_ops
from compiler.primitives.builder import Builder
from compiler.primitives.dag import settle_views
from compiler.primitives.value import Function, Value


class Walker:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.values: dict[Ref, Value | Refusal] = {}
        self.curves: dict[Ref, tuple[Any, curves.Curve]] = {}
        self.problems: list[Problem] = []

    def lower(self, graph: Graph) -> Function:
        """Raises one error that lists every op that could not be lowered."""
        b, function = self.b, Function({}, {})
        if any(map(has_complex_numbers, graph.nodes)):
            graph = graph.copy()
            self.problems += split_complex_numbers(graph, moving_ops())
        b.largest = Intervals(graph, {}).largest
        for name, ref in graph.inputs.items():
            with self._collecting(f"input {name}", Origin(), [ref]):
                function.inputs[name] = self.input(name, ref)
        for node in graph.nodes:
            b.origin, b.results, b.op = node.origin, node.results, node.op
            with self._collecting(str(node.op), node.origin, node.results):
                self.visit(node)
        for name, ref in graph.outputs.items():
            with self._collecting(f"output {name}", Origin()):
                function.outputs[name] = self.output(name, ref)
        if self.problems:
            raise unsupported(self.problems, f"cannot be lowered to {b.title}")
        settle_views(function.outputs.values())
        return function

    @contextmanager
    def _collecting(self, what: str, origin: Origin, results: Sequence[Ref] = ()) -> Iterator[None]:
        """Lets the walk go on past a refused op, to find the other ones."""
        try:
            yield
        except (Refusal, Skipped) as error:
            if isinstance(error, Refusal):
                self.problems.append(Problem(what, origin, str(error)))
            for ref in results:
                with suppress(Refusal):
                    self.stand_in(ref)

    def stand_in(self, ref: Ref) -> None:
        self.values[ref] = self.b.input(f"refused {len(self.values)}", ref.shape, stored_type(ref.dtype))

    def input(self, name: str, ref: Ref) -> Value:
        value = self.values[ref] = self.b.input(name, ref.shape, stored_type(ref.dtype))
        return value

    def visit(self, node: Node) -> None:
        self.values.update(self._results(node))

    def output(self, name: str, ref: Ref) -> Value:
        stored_type(ref.dtype)
        return self.value(ref)

    def value(self, ref: Ref) -> Any:
        if ref not in self.values:
            if ref.data is None:
                raise Skipped
            self.values[ref] = self.b.const(narrow(ref.data), ref.name)
        if isinstance(value := self.values[ref], Refusal):
            raise value
        return value

    def apply(self, node: Node) -> Any:
        if node.op not in RULES:
            raise Refusal("it has no lowering rule")
        b, rule = self.b, self.b.overrides.get(node.op) or RULES[node.op]

        def operand(ref: Ref) -> Value:
            value = self.value(ref)
            return value if rule.moves else b.cast(value, working_type(value.dtype))

        args, kwargs = map_refs(operand, (node.args, node.kwargs))
        if not b.integers or any(ref.dtype != torch.float32 for ref in node.results):
            return rule.lower(b, *args, **kwargs)
        fuse = FUSIONS.get(node.op) or FUSIONS.get(node.op.overloadpacket)
        result = fuse(b, *args, **kwargs) if fuse else None
        result = rule.lower(b, *args, **kwargs) if result is None else result
        if b.has_tables and (curve := curves.extended(node, self.curve_of)):
            self.curves[node.results[0]] = curve
            if result not in b.integers and result not in b.deferred:
                defer(b, result, lambda scale, zero: qdq_fusion.looked_up(b, *curve, scale, zero))
        return result

    def curve_of(self, ref: Ref) -> tuple[Any, curves.Curve] | None:
        if ref in self.curves or per_tensor_int8(self.b, self.value(ref)) is None:
            return self.curves.get(ref)
        return self.value(ref), lambda x: x

    def _results(self, node: Node) -> dict[Ref, Any]:
        if all(0 in ref.shape for ref in node.results):
            return {ref: self._fitted(None, ref) for ref in node.results}
        try:
            lowered = self.apply(node)
        except TypeError as error:
            # SymPy has no error of its own for a symbol that is used as a number.
            if not all(is_static(ref.shape) for ref in (*node.operands, *node.results)):
                raise Refusal("it needs a size that is symbolic here to be a number") from error
            raise
        lowered = [lowered] if isinstance(lowered, Value) else lowered
        return {ref: self._fitted(value, ref) for ref, value in zip(node.results, lowered, strict=True)}

    def _fitted(self, value: Any, ref: Ref) -> Any:
        """A rule's result in the shape and type that PyTorch gives."""
        b = self.b
        if 0 in ref.shape:
            return b.full(ref.shape, 0, stored_type(ref.dtype))
        if isinstance(value, Refusal):
            return value
        sizes = numel(value.shape), numel(ref.shape)
        assert sizes[0] == sizes[1] or not is_static(sizes), f"a rule gave {value}, not {ref}"
        return b.reshape(b.cast(value, stored_type(ref.dtype)), ref.shape)


class Skipped(Exception):
    """An operand is missing because of a problem that is already listed."""
