"""The simulation and the program come from the same rules, so only PyTorch's own ops can show a rule to be wrong."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from compiler.common.agreement import decibels, powers, reported
from compiler.data.batches import Batch
from compiler.errors import VerificationError
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.layers import find_sites
from compiler.graph.program import Outputs
from compiler.graph.torch_internals import aten
from compiler.lowering.integer.canonical import is_quantized, tensor_keys
from compiler.lowering.integer.fixed import qparams
from compiler.lowering.integer.matmul import WIDENED
from compiler.lowering.plan import Plan
from compiler.quantize.gradients import valid_rows
from compiler.quantize.integer.rewrite import Stored, lowered, simulate
from compiler.quantize.quality import Model
from compiler.quantize.rewrite import with_plan

Ranges = dict[Ref, tuple[float, float]]

# Tables and 16-bit tensors, which the float graph does not imitate, may cost this much.
_HIGHEST_FLOOR_DB = 30.0
_FEW_VALUES = 256
_MARGIN_DB = {"many": 6.0, "few": 15.0}


def _rounding(graph: Graph, products: Collection[str], ranges: Ranges, stored: Stored) -> Model:
    """The graph, with int8 operands for these products of activations, and with the `stored` tensors rounded."""
    nodes = {site.node for site in find_sites(graph).values() if site.key in products}

    def kept(refs: Iterable[Ref], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [snapped(x, *stored[ref]) if ref in stored else x for ref, x in zip(refs, tensors, strict=True)]

    def execute(node: Node, args: tuple[Any, ...], kwargs: Any) -> Sequence[torch.Tensor]:
        return kept(
            node.results, [int8_product(node, args, kwargs, ranges)] if node in nodes else call(node, args, kwargs)
        )

    return lambda inputs: run(graph, kept(graph.inputs.values(), inputs), execute)


def int8_product(node: Node, args: tuple[Any, ...], kwargs: Any, ranges: Ranges) -> torch.Tensor:
    is_attention = node.op is aten.scaled_dot_product_attention.default
    pairs = zip(args[: 3 if is_attention else 2], node.args, strict=False)
    operands = [snapped(x, ranges.get(ref) or (float(x.min()), float(x.max())), 8) for x, ref in pairs]
    if not is_attention:
        return call(node, tuple(operands), kwargs)[0]
    query, key, value = operands
    identity = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
    (weights,) = call(node, (query, key, identity, *args[3:]), kwargs)
    step = weights.amax(-1, keepdim=True).clamp(min=1e-30) / 255
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return (weights / step).round() * step @ value


def snapped(x: torch.Tensor, ends: tuple[float, float], bits: int) -> torch.Tensor:
    scale, zero, dtype = qparams(ends, bits)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def require_near_float(graph: Graph, plan: Plan, batches: Sequence[Batch]) -> dict[str, float | None]:
    """The simulation must be as near to the model as the float graph is, when that rounds where the plan says.

    Gives each float output's distance from the model, in dB.
    """
    expected, (integer, stored) = [run(graph, batch.inputs) for batch in batches], lowered(plan, graph)
    found = _distances(expected, [simulate(integer, batch.inputs) for batch in batches], batches)
    for name, floor in _floors(graph, plan, stored, expected, batches).items():
        if name in found and found[name] < min(floor, _HIGHEST_FLOOR_DB):
            raise VerificationError(
                f"the integer program's output {name} is {found[name]:.1f} dB from the model's, further than rounding "
                f"to int8 explains ({min(floor, _HIGHEST_FLOOR_DB):.1f} dB). Some tensor spans more than integers can "
                "hold, or an integer rule is wrong. Use int8-static."
            )
    return {name: reported(distance) for name, distance in found.items()}


def _floors(
    graph: Graph, plan: Plan, stored: Stored, expected: list[Outputs], batches: Sequence[Batch]
) -> dict[str, float]:
    if is_quantized(graph):
        return {}
    narrow = [key for key, layer in plan.layers.items() if layer.weight is None and layer.activations != WIDENED]
    layers = {key: layer for key, layer in plan.layers.items() if layer.weight is not None}
    assert plan.integer is not None
    ranges = {ref: plan.integer.ranges[key] for ref, key in tensor_keys(graph).items() if key in plan.integer.ranges}
    rounded = _rounding(with_plan(replace(plan, layers=layers), graph), narrow, ranges, stored)
    distances = _distances(expected, [rounded(batch.inputs) for batch in batches], batches)
    sizes = {
        name: "few" if sum(each[name].numel() for each in expected) < _FEW_VALUES else "many" for name in distances
    }
    return {name: distance - _MARGIN_DB[sizes[name]] for name, distance in distances.items()}


def _distances(expected: list[Outputs], actual: list[Outputs], batches: Sequence[Batch]) -> dict[str, float]:
    distances = {}
    for name in (name for name, tensor in expected[0].items() if tensor.is_floating_point() and tensor.numel()):
        sums = np.zeros(2)
        for *pair, batch in zip(expected, actual, batches, strict=True):
            sums += powers(*(valid_rows(torch.atleast_1d(each[name]).float(), -1, batch).numpy() for each in pair))
        if sums[0]:
            distances[name] = decibels(*sums)
    return distances
