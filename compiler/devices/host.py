"""What a device has no op for: the lookups and masks of token ids go to a program for the host, the rest is refused."""

import torch

from compiler.devices.npus import profile_of
from compiler.errors import UnsupportedError
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.refusals import Problem, unsupported
from compiler.lowering.integer.profile import Profile
from compiler.lowering.plan import Plan
from compiler.primitives.primitive import P
from compiler.spec.devices import HOST

_CONVOLUTIONS = (P.DENSE_CONV, P.DEPTHWISE_CONV, P.SCALED_CONV)
_PRODUCTS = (*_CONVOLUTIONS, P.MATMUL, P.OFFSET_MATMUL, P.SCALED_MATMUL)
_TOSA_NAMES = {P.EQ: "equal", P.GT: "greater", P.GE: "greater_equal", P.DIV: "intdiv", P.SHR: "arithmetic_right_shift"}
_TOSA_NAMES |= dict.fromkeys(_CONVOLUTIONS, "conv3d") | {P.SCALED_MATMUL: "matmul", P.SCALED_MUL: "mul"}
_TOSA_NAMES |= {P.MAX: "maximum", P.MIN: "minimum"}


def host_nodes(graph: Graph, device: Profile) -> list[Node]:
    """The nodes of a graph of primitives that must run on the host.

    Raises if an op that the device lacks depends on the model's arithmetic.
    """
    early = {ref for name, ref in graph.inputs.items() if graph.annotation(name).scale is None}
    problems, needed = [], set[Ref]()
    for node in graph.nodes:
        kind = node.args[1]
        if kind not in _PRODUCTS and all(ref.data is not None or ref in early for ref in node.operands):
            early.update(node.results)
        if reason := _lack(node, device):
            needed.update(node.results)
            if node.results[0] not in early:
                problems.append(
                    Problem(
                        f"tosa.{_TOSA_NAMES.get(kind, kind)}",
                        node.origin,
                        reason + (f"; {device.alternative} has" if device.alternative else ""),
                    )
                )
    if problems:
        raise unsupported(problems, f"cannot run on {device.name}")
    for node in reversed(graph.nodes):
        needed.update(node.operands if node.results[0] in needed else ())
    return [node for node in graph.nodes if node.results[0] in needed]


def _lack(node: Node, device: Profile) -> str | None:
    operands, kind = node.args[:2]
    if kind in device.lacks:
        return "the device has no such op"
    if not device.has_bools and any(ref.dtype == torch.bool for ref in (*operands, *node.results)):
        return "the device has no bool tensors"
    if kind in _CONVOLUTIONS and not device.has_3d_kernels and len(operands[1].shape) == 5 and operands[1].shape[1] > 1:
        return "the device has no 3-D kernels"
    return None


def with_host_program(graphs: dict[str, Graph], plan: Plan | None) -> dict[str, Graph]:
    """The graphs unchanged or, if the device cannot run all of them, split into a host program and the rest."""
    if plan is None or plan.integer is None:
        return graphs
    device = profile_of(plan.integer.device)
    needs = {name: host_nodes(graph, device) for name, graph in graphs.items()}
    if not any(needs.values()):
        return graphs
    if len(graphs) > 1:
        raise UnsupportedError(
            f"{device.name} leaves this model's lookups and masks to a program for the host, which only a bundle of "
            "one program can have. Give one shape and no `kv_cache`, or choose another `npu`."
        )
    ((name, graph),) = graphs.items()
    first, moved = Graph({}, {}, needs[name]), set(needs[name])
    rest = Graph({}, graph.outputs, [node for node in graph.nodes if node not in moved])
    read = [
        {ref for node in part.nodes for ref in node.operands} | set(part.outputs.values()) for part in (first, rest)
    ]
    first.inputs = {key: ref for key, ref in graph.inputs.items() if ref in read[0]}
    rest.inputs = {key: ref for key, ref in graph.inputs.items() if ref in read[1] or ref not in read[0]}
    first.annotations, rest.annotations = dict(graph.annotations), dict(graph.annotations)
    for index, ref in enumerate(ref for node in first.nodes for ref in node.results if ref in read[1]):
        first.outputs[f"{HOST}.{index}"] = rest.inputs[f"from_{HOST}.{index}"] = ref
        rest.annotate(f"from_{HOST}.{index}", carried_from=f"{HOST}.{index}")
    return {HOST: first, name: rest}
