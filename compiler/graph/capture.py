"""From a PyTorch program to a `Graph`."""

import contextlib
import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from compiler.errors import UnsupportedError
from compiler.graph.assumptions import ASSERTED, TRACED_PATH
from compiler.graph.decompositions import decomposition_table
from compiler.graph.ir import Assumption, AssumptionKind, Graph, Node, Origin, Ref, numel, simplify, symbol
from compiler.graph.op_sets import while_loop
from compiler.graph.opaque_ops import open_up
from compiler.graph.passes import folding, padding_rules
from compiler.graph.passes.building import NodeBuilder, Term
from compiler.graph.passes.control_flow import ControlFlow
from compiler.graph.passes.padded_outputs import pad_output
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.settling import settle
from compiler.graph.passes.strided import strided_lookup
from compiler.graph.program import Program
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.graph.size_guards import record_size_guards
from compiler.graph.torch_internals import (
    TRACED_NUMBERS,
    Op,
    as_finally_traced,
    aten,
    complete_arguments,
    finite_range,
    may_alias,
    mutates,
    plain_region,
    size_expression,
)
from compiler.graph.tracing import Trace, decomposed, labelled_symbols, module_path, source_line, trace
from compiler.graph.trees import leaves, map_leaves

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_VIEWS = (aten.view.default, aten._unsafe_view.default)
# The last result of these is not 0 for a matrix that is singular or not positive definite. The functions that call
# them then raise, by an op that decomposing drops.
_REPORT_FAILURE = (
    aten.linalg_inv_ex.default, aten._linalg_solve_ex.default,
    aten.linalg_cholesky_ex.default, aten.linalg_lu_factor_ex.default,
)  # fmt: skip
_CONTROL_FLOW = {
    "cond": ControlFlow.cond,
    "while_loop": ControlFlow.while_loop,
    "scan": ControlFlow.scan,
    "map_impl": ControlFlow.map,
}


def capture(program: Program, lowered: Collection[Op]) -> Graph:
    """A functional graph with constants folded and assumptions settled. Its ops are in `lowered` where they can be."""
    traced = trace(program)
    graph = _without_decomposing(traced, program, lowered)
    if graph is None:
        table = decomposition_table(lowered)
        open_up(traced.exported.graph_module, {*lowered, *table})
        traced.exported = decomposed(traced.exported, program, table)
        graph = _Importer(traced, program, lowered).graph()
    record_size_guards(traced, program, graph, lowered)
    settle(graph, program, lowered)
    return graph


def _without_decomposing(traced: Trace, program: Program, lowered: Collection[Op]) -> Graph | None:
    """Decomposing is a second trace, as slow as the first, and most models are whole without it."""
    parts = [part for part in traced.exported.graph_module.modules() if isinstance(part, fx.GraphModule)]
    if all(_remove_mutation(part.graph) for part in parts):
        with contextlib.suppress(UnsupportedError):
            graph = _Importer(traced, program, lowered).graph()
            if all(node.op in lowered for node in _with_bodies(graph)):
                return graph
    return None


def _with_bodies(graph: Graph) -> list[Node]:
    bodies = [node.kwargs["body"] for node in graph.nodes if node.op is while_loop]
    return [*graph.nodes, *(node for body in bodies for node in _with_bodies(body))]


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
    def __init__(self, traced: Trace, program: Program, lowered: Collection[Op]) -> None:
        self.exported, self.branches, self.program = traced.exported, traced.value_branches, program
        self.values: dict[fx.Node, Any] = {}
        self.symbols: dict[sympy.Basic, Any] = labelled_symbols(self.exported, program)
        self.problems: dict[Node, Problem] = {}
        # Why a padded tensor or an unknown is missing. The ops that go on to use it are not at fault.
        self.blamed: dict[Ref | sympy.Symbol, Problem] = {}
        self.inputs: dict[str, Ref] = {}
        self.g = NodeBuilder(lowered)
        ranges = {size: finite_range(values) for size, values in self.exported.range_constraints.items()}
        self.p = Padding(self.g, map(symbol, program.bounds), program.size_bound, ranges)
        self.control = ControlFlow(self.p, self._inline, program.bounds)

    def graph(self) -> Graph:
        specs = iter(self.exported.graph_signature.input_specs)
        self._refuse_state()
        self.p.in_outputs = self.p.unknowns([self._ref(node.meta["val"]).shape for node in self._outputs()])
        for node in self.exported.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self._placeholder(node, next(specs))
            else:
                self._step(node)
        graph = Graph(self.inputs, {}, self.g.nodes, dict(self.program.bounds), dict(self.program.annotations))
        names = self.exported.call_spec.out_spec.context
        graph.outputs = dict(zip(names, map(self.values.__getitem__, self._outputs()), strict=True))
        problems = []
        for name, ref in list(graph.outputs.items()):
            try:
                if ref in self.p.padded:
                    pad_output(self.p, graph, name)
            except Refusal as refusal:
                problems.append(Problem(f"output {name}", Origin(), str(refusal)))
        graph.assumptions = self._assumptions()
        graph.prune()
        self._refuse(graph, problems)
        return graph

    def _assumptions(self) -> list[Assumption]:
        """A trace asserts most of the values that Python was given just as it does the model's own assertions."""
        asserted, self.p.assumed = self.p.assumed, []
        for condition, origin in self.branches.items():
            self.g.origin = origin
            self._assume(TRACED_PATH, self._substituted(as_finally_traced(condition, self.exported)))
        if self.branches:
            first = next(iter(self.branches.values()))
            asserted = [replace(x, kind=TRACED_PATH, origin=first) if x.kind is ASSERTED else x for x in asserted]
        return [*self.p.assumed, *asserted, *self.p.bounded.values()]

    def _refuse(self, graph: Graph, of_outputs: list[Problem]) -> None:
        nodes = _with_bodies(graph)
        found = {id(problem): problem for node in nodes if (problem := self.problems.get(node))}
        if problems := [*found.values(), *of_outputs]:
            lacking = [n for n in nodes if n not in self.problems and n.op not in self.g.lowered]
            # Ops on complex tensors have rules of their own, which only lowering knows.
            lacking = [n for n in lacking if not any(ref.dtype.is_complex for ref in (*n.operands, *n.results))]
            problems += [Problem(str(n.op), n.origin, "it has no lowering rule") for n in lacking]
            raise unsupported(problems, "cannot be converted")

    def _step(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(node.graph.owning_module)  # type: ignore[arg-type]
            self.values[node] = Ref.constant(value) if isinstance(value, torch.Tensor) else value
        elif node.op == "call_function":
            self.g.origin = _origin(node)
            self.values[node] = self._call(node)

    def _inline(self, body: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        for node, argument in zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True):
            self.values[node] = self._as_traced(node.meta["val"], argument) if isinstance(argument, Term) else argument
        for node in body.graph.nodes:
            self._step(node)
        return self._resolved(body.graph.output_node().args[0])

    def _as_traced(self, example: Any, value: Term) -> Any:
        """The tensor or the number of the trace that `value` holds."""
        if isinstance(example, torch.Tensor):
            return self.p.tensor(self._ref(example).shape, value)
        self.p.define(self._size(example), value)
        return self._size(example)

    def _resolved(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self.values.get(leaf) if isinstance(leaf, fx.Node) else leaf, tree)

    def _outputs(self) -> list[fx.Node]:
        pairs = zip(self.exported.graph_signature.output_specs, self.exported.graph.output_node().args[0], strict=True)  # type: ignore[arg-type]
        return [node for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def _refuse_state(self) -> None:
        signature = self.exported.graph_signature
        written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        if not written:
            return
        needed = set(self._outputs())
        for node in reversed(self.exported.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        paths = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
        if state := sorted(map(module_path, written.intersection(paths.get(node.name) for node in needed))):
            raise UnsupportedError(
                f"the model keeps state between calls, in {', '.join(state)}\n"
                "Only the buffers of a module, as a `factory` gives it, become inputs and outputs. Use register_buffer."
            )

    def _placeholder(self, node: fx.Node, spec: Any) -> Any:
        if spec.kind == InputKind.USER_INPUT:
            name = self.program.input_names[len(self.inputs)]
            self.inputs[name] = self._ref(node.meta["val"], name)
            return self.inputs[name]
        data = self.exported.state_dict.get(spec.target, self.exported.constants.get(spec.target))
        return Ref.constant(data.cpu(), module_path(spec.target)) if isinstance(data, torch.Tensor) else data

    def _substituted(self, expression: sympy.Basic) -> sympy.Basic:
        # Not `subs`, which fails where the thing replaced is a whole condition.
        return expression.xreplace({key: sympy.sympify(value) for key, value in self.symbols.items()})

    def _size(self, size: Any) -> Any:
        if not isinstance(size, TRACED_NUMBERS):
            return size
        expression = self._substituted(size_expression(size))
        if isinstance(size, torch.SymBool):
            return bool(expression) if expression in (True, False) else expression
        if isinstance(size, torch.SymFloat) and expression.is_number:
            return float(expression)
        return simplify(expression)

    def _ref(self, example: torch.Tensor, name: str = "") -> Ref:
        return Ref(tuple(map(self._size, example.shape)), example.dtype, name)

    def _call(self, source: fx.Node) -> Any:
        args, kwargs = self._resolved((source.args, source.kwargs))
        example: Any = source.meta.get("val")
        if source.target is operator.getitem:
            return args[0][args[1]]
        if (body := plain_region(source.target, args)) is not None:
            return self._inline(*body)
        if source.target in (aten.item.default, aten._local_scalar_dense.default):
            return self._item(args[0], example)
        if source.target is aten._assert_scalar.default:
            return self._assume(ASSERTED, args[0])
        if source.target is torch.ops.higher_order.cond and (holds := _known_truth(args[0])) is not None:
            return self._taken_branch(args[1 if holds else 2], args[3], example)
        is_control_flow = not isinstance(source.target, Op) and source.target.__name__ in _CONTROL_FLOW  # type: ignore[union-attr]
        if not is_control_flow and not any(isinstance(leaf, torch.Tensor) for leaf in leaves(example)):
            return self._size(example)  # arithmetic on sizes, or an assertion

        results = map_leaves(lambda x: self._ref(x) if isinstance(x, torch.Tensor) else self._size(x), example)
        refs = [leaf for leaf in leaves(results) if isinstance(leaf, Ref)]
        node = Node(source.target, args, kwargs, refs, self.g.origin)  # type: ignore[arg-type]
        met = self.p.unknowns((args, kwargs))
        problem = next((self.blamed[key] for key in (*node.operands, *met) if key in self.blamed), None)
        try:
            if problem is None and is_control_flow:
                terms = _CONTROL_FLOW[source.target.__name__](self.control, *args)  # type: ignore[union-attr,operator]
                return [self._as_traced(*pair) for pair in zip(example, terms, strict=True)]
            if problem is None:
                self._normalize(node, source)
                made = iter(self._add(node))
                if node.op in _REPORT_FAILURE and (kwargs.get("check_errors") or not node.origin.op.endswith("_ex")):
                    self.p.assume(ASSERTED, self.p[node.results[-1]].equals(0))
                return map_leaves(lambda leaf: next(made) if isinstance(leaf, Ref) else leaf, results)
        except Refusal as refusal:
            problem = Problem(str(node.op), node.origin, str(refusal))
        self.problems[node] = problem
        missing = self.p.unknowns([results, *(ref.shape for ref in refs)]) - set(self.p.numbers)
        self.blamed |= dict.fromkeys([*missing, *filter(self.p.varying_axes, refs)], problem)
        self.g.nodes.append(node)
        return results

    def _taken_branch(self, body: fx.GraphModule, operands: Sequence[Any], example: Any) -> Any:
        """Where the branches differ in shape, the trace has an unknown for the size that this one gives."""
        results = self._inline(body, operands)
        for traced, ref in zip(example, results, strict=True):
            if isinstance(ref, Ref):
                self._settle(self._ref(traced).shape, ref.shape)
        return results

    def _settle(self, traced: Any, actual: Any) -> None:
        pairs = zip(leaves(traced), leaves(actual), strict=True)
        self.symbols |= {size: found for size, found in pairs if self.p.unknowns(size) and size.is_Symbol}

    def _item(self, x: Ref, example: Any) -> Any:
        if x.data is not None:
            if isinstance(example, TRACED_NUMBERS):
                self.symbols[size_expression(example)] = x.data.item()
            if isinstance(example, torch.SymBool):  # a branch that was not taken holds the opposite condition
                self.symbols[sympy.Not(size_expression(example))] = not x.data.item()
            return x.data.item()
        self.p.define(self._size(example), self.p[x].reshape(()), self._counted(x))
        return self._size(example)

    def _counted(self, x: Ref) -> Any:
        """The most that `x` can be, if it is how many elements of a mask are true."""
        node = next((node for node in reversed(self.g.nodes) if x in node.results), None)
        is_sum = node is not None and getattr(node.op, "overloadpacket", None) is aten.sum
        return numel(node.args[0].shape) if node and is_sum and node.args[0].dtype == torch.bool else None

    def _assume(self, kind: AssumptionKind, condition: Any) -> None:
        if self.p.always_holds(condition) or self.p.unknowns(condition) & set(self.blamed):
            return
        if kind is ASSERTED and not self.p.unknowns(condition) <= set(self.p.numbers):  # such as an offset in memory
            return
        try:
            self.p.assume(kind, self.p.number(condition))
        except Refusal as refusal:
            raise unsupported([Problem("a branch", self.g.origin, str(refusal))], "cannot be converted") from None

    def _add(self, node: Node) -> list[Ref]:
        if folding.is_random(node):
            raise Refusal("it draws random numbers")
        if self.p.unknowns([ref.shape for ref in node.results]) and self._settle_by_constants(node):
            return node.results
        clamps = self.g.clamps_indices
        # Once a check may have failed, the values are not those that PyTorch would have.
        self.g.clamps_indices = clamps or bool((self.branches and self.p.assumed) or self.p.bounded)
        try:
            if padding_rules.needs_padding(self.p, node) and not folding.fold(node, ()):
                self.g.clamps_indices = True
                return padding_rules.pad(self.p, node)
            if node.results[0].data is None:
                self.g.append(node)
            return node.results
        finally:
            self.g.clamps_indices = clamps

    def _settle_by_constants(self, node: Node) -> bool:
        """A size that depends on constants alone is a number."""
        unknown = [ref.shape for ref in node.results]
        if node.op is aten.index.Tensor and node.args[0].data is None and not self.p.varying_axes(node.args[0]):
            masks = [index for index in node.args[1] if index is not None and index.dtype == torch.bool]
            if not masks or any(index.data is None for index in node.args[1] if index is not None):
                return False
            count = int(masks[0].data.sum())
            node.results[0].shape = tuple(count if self.p.unknowns(size) else size for size in unknown[0])
            self.g.append(node)
        elif not folding.fold(node, ()):
            return False
        self._settle(unknown, [ref.shape for ref in node.results])
        return True

    def _normalize(self, node: Node, source: fx.Node) -> None:
        """Make the op independent of memory layout, which the graph does not keep."""
        if not isinstance(node.op, Op):
            raise Refusal("it has no lowering rule")
        node.args, kwargs = complete_arguments(node.op, node.args, node.kwargs)
        node.kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        if node.op in _VIEWS:
            node.op = aten.reshape.default
        elif node.op is aten._to_copy.default and isinstance(node.args[0], int | float):  # as `vmap` traces a number
            node.args = (Ref.constant(torch.tensor(node.args[0], dtype=node.results[0].dtype)),)
        elif node.op.overloadpacket in (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter):
            x, traced = node.args[0], source.args[0].meta["val"]  # type: ignore[union-attr]
            memory = (*traced.stride(), traced.storage_offset(), traced.untyped_storage().nbytes() // traced.itemsize)
            table, places = strided_lookup(self.p, x, traced, list(map(self._size, memory)), *node.args[-3:])
            if node.op is not aten.as_strided_scatter.default:
                node.op, node.args = aten.take.default, (table, places)
            elif table is x:
                node.op, node.args = aten.put.default, (x, places, node.args[1], False)
            else:
                raise Refusal("its sizes are symbolic, and its operand is transposed. Call `contiguous` first")


def _known_truth(condition: Any) -> bool | None:
    if isinstance(condition, Ref):
        return None if condition.data is None else bool(condition.data)
    return condition if isinstance(condition, bool) else None


def _origin(node: fx.Node) -> Origin:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    called = node.meta.get("torch_fn", ("", "."))[1].split(".")[1]  # as in "function.grid_sample"
    module = module_path(stack[-1][0]) if stack else ""
    return Origin(module, source_line(_FRAME.findall(node.stack_trace or "")), called)
