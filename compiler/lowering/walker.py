"""Apply the rules to a graph."""

from typing import Any

from compiler.graph.ir import Graph, Node, Origin, Ref, is_static, map_refs, numel
from compiler.graph.problems import Problem, Refusal, unsupported
from compiler.lowering.registry import FUSIONS, RULES
from compiler.lowering.types import narrow, stored_type, working_type
from compiler.targets.builder import Builder
from compiler.targets.dag import settle_views
from compiler.targets.value import Function, Value

_SYMBOLIC_ERRORS = ("cannot determine truth value", "cannot be interpreted as an integer", "Cannot convert symbols")


def lower_graph(graph: Graph, b: Builder) -> Function:
    """Raises one error that lists every op that could not be lowered."""
    return Walker(b).lower(graph)


class Walker:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.values: dict[Ref, Value] = {}

    def lower(self, graph: Graph) -> Function:
        b, problems, inputs, outputs = self.b, [], {}, {}
        for name, ref in graph.inputs.items():
            try:
                inputs[name] = self.values[ref] = b.input(name, ref.shape, stored_type(ref.dtype))
            except Refusal as refusal:
                problems.append(Problem(f"input {name}", Origin(), str(refusal)))
        for node in graph.nodes:
            b.origin, b.results = node.origin, node.results
            try:
                self.values.update(self._results(node))
            except Refusal as refusal:
                problems.append(Problem(str(node.op), node.origin, str(refusal)))
                self._stand_in(node.results)
            except _Skipped:
                self._stand_in(node.results)
        for name, ref in graph.outputs.items():
            try:
                outputs[name] = self.value(ref)
            except Refusal as refusal:
                problems.append(Problem(f"output {name}", Origin(), str(refusal)))
            except _Skipped:
                pass
        if problems:
            raise unsupported(problems, f"cannot be lowered to {b.title}")
        settle_views(outputs.values())
        return Function(inputs, outputs)

    def value(self, ref: Ref) -> Value:
        if ref not in self.values:
            if ref.data is None:
                raise _Skipped
            self.values[ref] = self.b.const(narrow(ref.data), ref.name)
        return self.values[ref]

    def apply(self, node: Node) -> Any:
        if node.op not in RULES:
            raise Refusal("it has no lowering rule")
        b, rule = self.b, RULES[node.op]

        def operand(ref: Ref) -> Value:
            value = self.value(ref)
            return value if rule.moves else b.cast(value, working_type(value.dtype))

        args, kwargs = map_refs(operand, (node.args, node.kwargs))
        fused = FUSIONS[node.op](b, *args, **kwargs) if node.op in FUSIONS else None
        return rule.lower(b, *args, **kwargs) if fused is None else fused

    def _results(self, node: Node) -> dict[Ref, Value]:
        b = self.b
        if all(0 in ref.shape for ref in node.results):
            return {ref: b.full(ref.shape, 0, stored_type(ref.dtype)) for ref in node.results}
        dtypes = [stored_type(ref.dtype) for ref in node.results]
        try:
            lowered = self.apply(node)
        except TypeError as error:
            symbolic = not all(is_static(ref.shape) for ref in (*node.operands, *node.results))
            if symbolic and any(text in str(error) for text in _SYMBOLIC_ERRORS):
                raise Refusal("it needs a size that is symbolic here to be a number") from error
            raise
        results = {}
        for ref, dtype, value in zip(
            node.results, dtypes, [lowered] if isinstance(lowered, Value) else lowered, strict=True
        ):
            if 0 in ref.shape:
                value = b.full(ref.shape, 0, dtype)
            sizes = numel(value.shape), numel(ref.shape)
            assert sizes[0] == sizes[1] or not is_static(sizes), f"{node.op} gave {value}, not {ref}"
            results[ref] = b.reshape(b.cast(value, dtype), ref.shape)
        return results

    def _stand_in(self, results: list[Ref]) -> None:
        """Let the walk go on past a refused op, to find the other ones."""
        for ref in results:
            try:
                self.values[ref] = self.b.input(f"refused {len(self.values)}", ref.shape, stored_type(ref.dtype))
            except Refusal:
                continue


class _Skipped(Exception):
    """An operand is missing because of a problem that is already listed."""
