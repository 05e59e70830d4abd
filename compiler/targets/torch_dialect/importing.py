"""From a graph to a module of the Torch dialect. The only module that knows torch-mlir's importer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.extras.fx_importer import FxImporter, FxImporterHooks, create_mlir_tensor_type

from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Origin, Ref
from compiler.graph.passes.folding import without_repeats
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.graph.weights import raw_bytes
from compiler.lowering.dtypes import narrow, stored_type
from compiler.runtime import mlir
from compiler.targets.mlir import location_of
from compiler.targets.torch_dialect.decompositions import DECOMPOSITIONS

_TO_BACKEND_FORM = ["torchdynamo-export-to-torch-backend-pipeline"]
SMALLEST_WEIGHT = 17


def constants_of(graph: Graph) -> dict[Ref, torch.Tensor]:
    """Each constant as it is stored: in 32 bits at most, and before it was expanded."""
    refs = [*(operand for node in graph.nodes for operand in node.operands), *graph.outputs.values()]
    return {ref: _stored(ref.data) for ref in refs if ref.data is not None}


def _stored(data: torch.Tensor) -> torch.Tensor:
    try:
        return narrow(without_repeats(data))
    except Refusal:  # inside a program, the dialect has PyTorch's types
        return without_repeats(data)


def import_graph(graph: Graph, constants: dict[Ref, torch.Tensor], arguments: Sequence[Ref]) -> Any:
    """The constants in `arguments` follow the inputs, and the others are embedded."""
    order = [*arguments, *(ref for ref in constants if ref not in set(arguments))]
    traced = _traced(graph, {ref: constants[ref] for ref in order})
    placeholders = traced.graph.find_nodes(op="placeholder")[len(graph.inputs) + len(arguments) :]
    for placeholder, ref in zip(placeholders, order[len(arguments) :], strict=True):
        setattr(traced, placeholder.name, constants[ref])
        _embed(traced.graph, placeholder)

    with mlir.new_context() as context:
        importer = FxImporter(context=context, hooks=_Literals())
        importer.import_stateless_graph(traced.graph)
        _finish(importer.module, graph.nodes)
    return importer.module


def _embed(graph: fx.Graph, placeholder: fx.Node) -> None:
    """Turns a placeholder into a constant, with a node for each use since the importer takes each only once."""

    def embedded(node: fx.Node) -> fx.Node:
        if node is placeholder:
            node = graph.create_node("get_attr", placeholder.name)
            node.meta["val"] = placeholder.meta["val"]
        return node

    for user in list(placeholder.users):
        with graph.inserting_before(user):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), embedded)  # type: ignore[assignment]
    graph.erase_node(placeholder)


def _traced(graph: Graph, constants: dict[Ref, torch.Tensor]) -> fx.GraphModule:
    """The graph in the ops that the importer expects, with its constants as further inputs and 32-bit ends."""
    lifted = {ref: Ref(ref.shape, ref.dtype) for ref in constants}
    whole = graph.copy()
    whole.substitute(lifted)
    refs = [*graph.inputs.values(), *lifted.values()]
    whole.inputs = {str(index): ref for index, ref in enumerate(refs)}
    places, located, problems = {node: place for place, node in enumerate(whole.nodes)}, set[fx.Node](), []

    def execute(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        try:
            results = _decomposed(node, args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            problems.append(Problem(str(node.op), node.origin, str(error).partition("\n")[0][:200]))
            results = [torch.empty(ref.shape, dtype=ref.dtype) for ref in node.results]
        for added in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if added.op == "placeholder" or added in located:
                break
            # Until the last pass has run, a location is the node's place, so that a failure can name its op.
            added.meta["stack_trace"] = f'File "graph", line {places[node]},'
            located.add(added)
        return results

    def main(*arguments: torch.Tensor) -> list[torch.Tensor]:
        widened = [x.to(ref.dtype) for x, ref in zip(arguments, refs, strict=True)]
        inputs = [x if x.shape == ref.shape else x.expand(ref.shape) for x, ref in zip(widened, refs, strict=True)]
        return [y.to(stored_type(y.dtype)) for y in run(whole, inputs, execute).values()]

    examples = [torch.empty(ref.shape, dtype=stored_type(ref.dtype)) for ref in graph.inputs.values()]
    examples += [torch.empty(data.shape, dtype=data.dtype) for data in constants.values()]
    with torch.no_grad():
        traced = make_fx(main, get_decomposition_table() | DECOMPOSITIONS, tracing_mode="fake")(*examples)
    if problems:
        raise unsupported(problems, "cannot be written in the Torch dialect")
    traced.graph.eliminate_dead_code()
    return traced


def _decomposed(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
    if node.op not in DECOMPOSITIONS:
        return call(node, args, kwargs)
    results = DECOMPOSITIONS[node.op](*args, **kwargs)
    return [results] if isinstance(results, torch.Tensor) else results


class _Literals(FxImporterHooks):
    """The importer's own way takes each weight through a Python list."""

    def __init__(self) -> None:
        self.made: dict[torch.Tensor, Any] = {}

    def resolve_literal(self, importer: Any, literal: Any, info: Any = None) -> Any:
        if not isinstance(literal, torch.Tensor):
            return None
        is_float8 = literal.is_floating_point() and literal.element_size() == 1
        if literal.numel() < SMALLEST_WEIGHT and not is_float8:
            return None
        if literal in self.made:
            return self.made[literal]
        data, kind = np.frombuffer(raw_bytes(literal), np.uint8), create_mlir_tensor_type(literal)
        if is_float8:  # IREE cannot read these from a resource
            value = mlir.ir.DenseElementsAttr.get(data, type=kind)
        else:
            name, width = f"weight_{len(self.made)}", literal.element_size()
            value = mlir.ir.DenseResourceElementsAttr.get_from_buffer(data, name, kind, alignment=width)
        result = importer._cc.tensor_to_vtensor_type(literal)
        op = mlir.ir.Operation.create("torch.vtensor.literal", [result], attributes={"value": value})
        return self.made.setdefault(literal, op.result)


def _finish(module: Any, nodes: Sequence[Node]) -> None:
    """Brings the module into the form that back ends take, and refuses ops that torch-mlir's own cannot lower."""

    def problem(location: Any, reason: str) -> Problem:
        node = _node_at(location, nodes)
        return Problem(str(node.op), node.origin, reason) if node else Problem("the program", Origin(), reason)

    problems = [
        problem(op.location, f"the dialect has no {op.attributes['name'].value.removeprefix('torch.')}")
        for op in mlir.ops_in(module)
        if op.name == "torch.operator"
    ]
    try:
        if not problems:
            mlir.run_passes(module, _TO_BACKEND_FORM)
            mlir.run_passes(module.operation.clone(ip=False), ["torch-backend-to-linalg-on-tensors-backend-pipeline"])
    except mlir.ir.MLIRError as error:
        first = error.error_diagnostics[0]
        reason = f"torch-mlir says: {first.message.partition(': %')[0][:200]}"
        problems = [problem(first.location, reason)]
    if problems:
        raise unsupported(problems, "cannot be written in the Torch dialect")
    for op in mlir.ops_in(module):
        node = _node_at(op.location, nodes)
        op.location = location_of(node.origin) if node else mlir.ir.Location.unknown()


def _node_at(location: Any, nodes: Sequence[Node]) -> Node | None:
    location = mlir.ir.Location.from_attr(location.attr)  # a diagnostic's is not of its own class
    if isinstance(location, mlir.ir.FusedLoc):  # passes that merge ops merge their locations
        return _node_at(location.locations[0], nodes)
    return nodes[location.start_line] if isinstance(location, mlir.ir.FileLineColLoc) else None
