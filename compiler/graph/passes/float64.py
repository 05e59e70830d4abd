"""float64 in programs that have only float32.

Rounding to float32 changes a number by a part in 2^24, which most ops pass on as it is. The ops here can magnify that,
as the difference of two timestamps does. Each of them gets the assumption that it does not.
"""

import math
from typing import Any

import torch

from compiler.graph.assumptions import FLOAT32_SUFFICES
from compiler.graph.intervals import CASTS, COMPARISONS, PRODUCTS, Intervals, families
from compiler.graph.ir import Assumption, Graph, Node, Ref
from compiler.graph.passes.building import NodeBuilder, Term
from compiler.graph.torch_internals import aten

# An error that grows by this much is at most a part in a thousand of the result.
_MAX_GAIN = 2.0**14
_LARGEST_WHOLE = 2.0**24
_FLOAT32 = torch.finfo(torch.float32)

# Their error is that of the operand, however small the result is.
_PERIODIC = families("sin cos tan")
_EXPONENTIAL = families("exp exp2 expm1 sinh cosh pow prod cumprod")
# They see only how their operand's elements differ.
_BY_DIFFERENCES = families(
    "var var_mean layer_norm native_layer_norm group_norm native_group_norm _cdist_forward _pdist_forward "
    "argmax argmin sort topk searchsorted bucketize"
)
_SUMS = [*families("sum mean batch_norm _native_batch_norm_legit_no_training"), *PRODUCTS]


def record_precision(graph: Graph, g: NodeBuilder, of: Intervals) -> None:
    """Adds to the graph what its float64 ops assume."""
    for node in graph.nodes:
        g.origin = node.origin
        g.nodes.append(node)
        tensors = [*node.operands, *node.results]
        if any(x.dtype == torch.float64 for x in node.operands) and not any(
            x.dtype.is_complex or 0 in x.shape for x in tensors
        ):
            if limit := _largest_operand(node, of):
                graph.assumptions.append(Assumption(FLOAT32_SUFFICES, node.origin, node.args[0], (-limit, limit)))
            elif (loses := _loses(g, of, node)) is not None:
                graph.assumptions.append(Assumption(FLOAT32_SUFFICES, node.origin, loses.ref, (0, 0)))
    graph.nodes = g.nodes


def _largest_operand(node: Node, of: Intervals) -> float | None:
    family, dtype = node.op.overloadpacket, node.results[0].dtype
    if family in CASTS and not dtype.is_floating_point and dtype != torch.bool:
        return _LARGEST_WHOLE
    if family in (aten.remainder, aten.fmod) and isinstance(node.args[1], int | float):
        return _MAX_GAIN * abs(node.args[1])
    return _MAX_GAIN if family in _PERIODIC else None


def _loses(g: NodeBuilder, of: Intervals, node: Node) -> Term | None:
    """Whether float32 loses the result on this call, or None if it never does. NaN fails each comparison."""
    family, args, result = node.op.overloadpacket, node.args, node.results[0]

    def peak(x: Any) -> Term:
        return g.term(x).to(torch.float32).apply(aten.abs.default).apply(aten.amax.default, [], shape=())

    def dwarfs(x: Term, rest: Any) -> Term:
        return x > peak(rest) * _MAX_GAIN

    if family in COMPARISONS:
        is_with_zero = (0, 0) in (of[args[0]], of[args[1]])
        return None if is_with_zero else dwarfs(peak(args[0]), g.term(args[0]) - args[1])
    if result.dtype not in (torch.float64, torch.int64):
        return None
    if family in (aten.add, aten.sub, aten.rsub):
        return dwarfs(peak(args[0]), result) if _may_cancel(of, node) else None
    if family in (aten.remainder, aten.fmod):
        return dwarfs(peak(args[0]), args[1])
    if family in _BY_DIFFERENCES or (family in (aten.max, aten.min) and len(node.results) > 1):
        return dwarfs(peak(args[0]), g.term(args[0]) - g.term(args[0]).apply(aten.amax.default, [], shape=()))
    if family in PRODUCTS:
        x, y = args[1:3] if family in (aten.addmm, aten.baddbmm) else args[:2]
        return dwarfs(peak(x) * peak(y), result)
    if family in (aten.linalg_inv_ex, aten._linalg_solve_ex):  # this much is a lower bound on the condition number
        return dwarfs(peak(args[0]) * peak(result), args[1] if family is aten._linalg_solve_ex else 1)
    if family is aten.linalg_cholesky_ex:
        diagonal = g.term(result).apply(aten.diagonal.default, 0, -2, -1, shape=result.shape[:-1])
        return ~(peak(args[0]) <= diagonal * diagonal * _MAX_GAIN)
    if family in _SUMS:
        return dwarfs(peak(args[0]), result) if of[args[0]].low < 0 or family not in (aten.sum, aten.mean) else None
    if family in (aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax):
        return peak(g.term(args[0]).apply(aten.amax.default, [], shape=())) > _MAX_GAIN
    if family in _EXPONENTIAL and isinstance(args[0], Ref):
        leaves_range = (peak(result) > _FLOAT32.max) | (peak(result) < _FLOAT32.tiny)
        return leaves_range & (peak(args[0]) < math.inf) & _has_no_zero(g.term(args[0]), family)
    return None


def _may_cancel(of: Intervals, node: Node) -> bool:
    x, y = of[node.args[0]], of[node.args[1]]
    is_plain_sum = node.op is aten.add.Tensor and not node.kwargs
    return (0, 0) not in (x, y) and not (is_plain_sum and (min(x.low, y.low) >= 0 or max(x.high, y.high) <= 0))


def _has_no_zero(x: Term, family: Any) -> Term:
    """A power or a product of 0 is 0 in any precision."""
    if family is aten.exp:
        return x.builder.term(True)
    return ~x.equals(0).any()
