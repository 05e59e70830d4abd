"""From a PyTorch program to a `Graph`."""

import contextlib
import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from compiler.errors import UnsupportedError
from compiler.graph import folding
from compiler.graph.decompositions import decomposition_table
from compiler.graph.ir import Graph, Node, Origin, Ref, Shape, leaves, map_leaves, simplify, symbol
from compiler.graph.program import Program
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.graph.strided import strided_indices
from compiler.graph.torch_internals import (
    Op,
    aten,
    complete_arguments,
    may_alias,
    mutates,
    plain_region,
    size_expression,
)
from compiler.graph.tracing import explain, module_path, quietly, source_line, trace

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def capture(program: Program, lowered: Collection[Op]) -> Graph:
    """A functional graph, with constants folded, whose ops are in `lowered` wherever a decomposition allows."""
    exported = trace(program)
    # Decomposing is a second trace, as slow as the first, and most models are whole without it.
    if all(
        _remove_mutation(part.graph) for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule)
    ):
        with contextlib.suppress(UnsupportedError):
            graph = _Importer(exported, program, lowered).graph()
            if all(node.op in lowered for node in graph.nodes):
                return graph
    try:
        with quietly():
            exported = exported.run_decompositions(decomposition_table(lowered))
    except Exception as error:
        raise explain(error, program) from error
    return _Importer(exported, program, lowered).graph()


def _remove_mutation(graph: fx.Graph) -> bool:
    """Replace in-place ops on tensors that nothing else can see. Tells whether the graph is now functional."""
    for node in graph.nodes:
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        elif isinstance(node.target, Op) and mutates(node.target):
            updated: Any = node.args[0] if node.args else None
            family = getattr(aten, node.target.overloadpacket.__name__.removesuffix("_"), None)
            pure = getattr(family, node.target.name().partition(".")[2] or "default", None)
            private = isinstance(getattr(updated, "target", None), Op) and not may_alias(updated.target)
            if not (private and len(updated.users) == 1 and pure and torch.Tag.pointwise in pure.tags):
                return False
            if mutates(pure) or _result_type(pure, node) != updated.meta["val"].dtype:
                return False
            node.target = pure
    return True


def _result_type(op: Op, node: fx.Node) -> torch.dtype | None:
    """An in-place op keeps its operand's type, where its pure form promotes."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    with contextlib.suppress(RuntimeError, TypeError):
        return op(*args, **kwargs).dtype
    return None


class _Importer:
    def __init__(self, exported: ExportedProgram, program: Program, lowered: Collection[Op]) -> None:
        self.exported, self.program, self.lowered = exported, program, lowered
        self.values: dict[fx.Node, Any] = {}
        self.symbols: dict[sympy.Basic, Any] = {}
        self.nodes: list[Node] = []
        self.problems: dict[Node, Problem] = {}
        self.inputs: dict[str, Ref] = {}

    def graph(self) -> Graph:
        specs = iter(self.exported.graph_signature.input_specs)
        self._refuse_state()
        for node in self.exported.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self._placeholder(node, next(specs))
            else:
                self._step(node)
        names = self.exported.call_spec.out_spec.context
        graph = Graph(self.inputs, dict(zip(names, map(self.values.get, self._outputs()), strict=True)), self.nodes)  # type: ignore[arg-type]
        graph.bounds = dict(self.program.bounds)
        graph.prune()
        if problems := [self.problems[node] for node in graph.nodes if node in self.problems]:
            lacking = [n for n in graph.nodes if n not in self.problems and n.op not in self.lowered]
            # Ops on complex tensors have rules of their own, which only lowering knows.
            lacking = [n for n in lacking if not any(ref.dtype.is_complex for ref in (*n.operands, *n.results))]
            problems += [Problem(str(n.op), n.origin, "it has no lowering rule") for n in lacking]
            raise unsupported(problems, "cannot be converted")
        return graph

    def _step(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.values[node] = operator.attrgetter(node.target)(node.graph.owning_module)  # type: ignore[arg-type]
        elif node.op == "call_function":
            self.values[node] = self._call(node)

    def _inline(self, body: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        self.values.update(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in body.graph.nodes:
            self._step(node)
        return self._resolved(body.graph.output_node().args[0])

    def _resolved(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self.values.get(leaf) if isinstance(leaf, fx.Node) else leaf, tree)

    def _branch(self, source: fx.Node, condition: Any, *rest: Any) -> Any:
        """`torch.cond`: both branches run, and their results are selected. None if they differ in shape."""
        *bodies, operands = rest
        if isinstance(condition, bool) or (isinstance(condition, Ref) and condition.data is not None):
            return self._inline(bodies[not (condition if isinstance(condition, bool) else condition.data)], operands)
        pairs = list(zip(*(self._inline(body, operands) for body in bodies), strict=True))
        if not isinstance(condition, Ref) or any(not isinstance(a, Ref) or a.shape != b.shape for a, b in pairs):
            return None

        def add(op: Op, args: tuple[Any, ...], shape: Shape, dtype: torch.dtype) -> Ref:
            self.nodes.append(Node(op, args, {}, [Ref(shape, dtype)], _origin(source)))
            return self.nodes[-1].results[0]

        holds = add(aten.any.default, (condition,), (), torch.bool)
        return [add(aten.where.self, (holds, a, b), a.shape, a.dtype) for a, b in pairs]

    def _outputs(self) -> list[fx.Node]:
        pairs = zip(self.exported.graph_signature.output_specs, self.exported.graph.output_node().args[0], strict=True)  # type: ignore[arg-type]
        return [node for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def _refuse_state(self) -> None:
        signature = self.exported.graph_signature
        if not signature.buffers_to_mutate:
            return
        needed = set(self._outputs())
        for node in reversed(self.exported.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        read = {signature.inputs_to_buffers.get(node.name) for node in needed}
        if state := sorted(map(module_path, read.intersection(signature.buffers_to_mutate.values()))):  # type: ignore[arg-type]
            raise UnsupportedError(
                f"the model keeps state between calls, in {', '.join(state)}\n"
                "A program has no state: pass these tensors in as inputs, and return their new values."
            )

    def _placeholder(self, node: fx.Node, spec: Any) -> Any:
        if spec.kind == InputKind.USER_INPUT:
            name = self.program.input_names[len(self.inputs)]
            for axis, label in self.program.symbolic_axes.get(name, {}).items():
                self.symbols.setdefault(size_expression(node.meta["val"].shape[axis]), symbol(label))
            self.inputs[name] = self._ref(node.meta["val"], name)
            return self.inputs[name]
        data = self.exported.state_dict.get(spec.target, self.exported.constants.get(spec.target))
        return Ref.constant(data.cpu(), module_path(spec.target)) if isinstance(data, torch.Tensor) else data

    def _size(self, size: Any) -> Any:
        if not isinstance(size, _SCALARS):
            return size
        # Not `subs`, which fails where the thing replaced is a whole condition.
        expression = size_expression(size).xreplace({key: sympy.sympify(value) for key, value in self.symbols.items()})
        if isinstance(size, torch.SymBool):
            return bool(expression) if expression in (True, False) else expression
        if isinstance(size, torch.SymFloat) and expression.is_number:
            return float(expression)
        return simplify(expression)

    def _ref(self, example: torch.Tensor, name: str = "") -> Ref:
        return Ref(tuple(map(self._size, example.shape)), example.dtype, name)

    def _depends_on_data(self, tree: Any) -> bool:
        known = set(map(symbol, self.program.bounds))
        return any(leaf.free_symbols - known for leaf in leaves(tree) if isinstance(leaf, sympy.Basic))

    def _call(self, source: fx.Node) -> Any:
        args, kwargs = self._resolved((source.args, source.kwargs))
        example = source.meta.get("val")
        if source.target is operator.getitem:
            return args[0][args[1]]
        if (body := plain_region(source.target, args)) is not None:
            return self._inline(*body)
        if source.target is torch.ops.higher_order.cond and (chosen := self._branch(source, *args)) is not None:
            return chosen
        if source.target in (aten.item.default, aten._local_scalar_dense.default) and args[0].data is not None:
            if isinstance(example, _SCALARS):
                self.symbols[size_expression(example)] = args[0].data.item()
            return args[0].data.item()
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves(example)):
            return self._size(example)  # arithmetic on sizes, or an assertion

        results = map_leaves(lambda leaf: self._ref(leaf) if isinstance(leaf, torch.Tensor) else leaf, example)
        refs = [leaf for leaf in leaves(results) if isinstance(leaf, Ref)]
        node = Node(source.target, args, kwargs, refs, _origin(source))  # type: ignore[arg-type]
        try:
            self._normalize(node, source)
            if self._depends_on_data((node.args, node.kwargs)):
                raise Refusal("it uses a number that was read from a tensor at run time")
            known_size = not self._depends_on_data([ref.shape for ref in refs])
            if known_size and folding.fold(node, self.lowered):
                return results
            if not known_size and not self._fold_data_dependent(node):
                raise Refusal("its output size depends on the data")
            if folding.is_random(node):
                raise Refusal("it draws random numbers")
        except Refusal as refusal:
            # Only the first op that meets an unknown size is at fault.
            if not self._depends_on_data([operand.shape for operand in node.operands]):
                self.problems[node] = Problem(str(node.op), node.origin, str(refusal))
        if refs[0].data is None:
            self.nodes.append(node)
        return results

    def _fold_data_dependent(self, node: Node) -> bool:
        unknown = [ref.shape for ref in node.results]
        if not folding.fold(node, ()):
            return False
        sizes = zip(leaves(unknown), leaves([ref.shape for ref in node.results]), strict=True)
        self.symbols.update({size: actual for size, actual in sizes if isinstance(size, sympy.Symbol)})
        return True

    def _normalize(self, node: Node, source: fx.Node) -> None:
        """Make the op independent of memory layout, which the graph does not keep."""
        if not isinstance(node.op, Op):
            raise Refusal("a program has no loops, and no branches whose results differ in shape")
        node.args, kwargs = complete_arguments(node.op, node.args, node.kwargs)
        node.kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        if node.op in _VIEWS:
            node.op = aten.reshape.default
        elif node.op.overloadpacket in (aten.as_strided, aten.as_strided_copy):
            indices = strided_indices(source.args[0].meta["val"], *node.args[1:])  # type: ignore[union-attr]
            node.op, node.args = aten.take.default, (node.args[0], Ref.constant(indices))
        elif node.op is aten.as_strided_scatter.default:
            indices = strided_indices(source.args[0].meta["val"], *node.args[2:])  # type: ignore[union-attr]
            node.op, node.args = aten.put.default, (node.args[0], Ref.constant(indices), node.args[1], False)


def _origin(node: fx.Node) -> Origin:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return Origin(module_path(stack[-1][0]) if stack else "", source_line(_FRAME.findall(node.stack_trace or "")))
