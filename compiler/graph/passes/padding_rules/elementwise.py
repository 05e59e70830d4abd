"""Ops that keep each element in its place."""

from typing import Any

from compiler.graph import op_sets
from compiler.graph.ir import Ref
from compiler.graph.passes.building import Term
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.padding_rules.registry import NO_RULE, aligned, padding_rule
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten

_INTEGER_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


@padding_rule(aten.permute, aten.transpose, aten.t, aten.alias, aten.contiguous, aten.detach, aten.clone, aten.dropout)
@padding_rule(aten.to, aten._to_copy, aten.type_as, aten.lift_fresh_copy)
@padding_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones, aten.empty_like)
@padding_rule(aten.empty, aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.unfold)
@padding_rule(aten._native_batch_norm_legit_no_training, aten.embedding, aten.index_select)
@padding_rule(*op_sets.PER_TENSOR, *op_sets.PER_TOKEN, *op_sets.PER_CHANNEL, *op_sets.FAKE_QUANTIZE)
def _unchanged(p: Padding, *_: Any, **__: Any) -> list[Term]:
    return p.again()


@padding_rule(aten.masked_fill, aten.where, aten.hardtanh, aten.leaky_relu, aten.elu, aten.gelu, aten.mish, aten.rsub)
@padding_rule(aten.floor_divide, aten.__and__, aten.__or__, aten.__xor__, aten.round)
def pointwise(p: Padding, *args: Any, **kwargs: Any) -> list[Term] | Term:
    family = p.node.op.overloadpacket
    operands = [aligned(p, x, p.out.shape) if isinstance(x, Ref) else x for x in args]
    if family in _INTEGER_DIVISIONS and isinstance(args[1], Ref) and not args[1].dtype.is_floating_point:
        operands[1] = aligned(p, args[1], p.out.shape, p.filled(args[1], 1))
    if p.unknowns(kwargs):
        raise Refusal(NO_RULE)
    if p.unknowns(args):  # a number that was read from a tensor becomes a tensor again
        if family is aten.rsub:
            return p.number(args[1]) - operands[0] * args[2]
        forms = [getattr(family, name) for name in ("Tensor", "Tensor_Tensor", "self") if hasattr(family, name)]
        if not (forms and forms[0] in p.g.lowered):
            raise Refusal(NO_RULE)
        numbers = 3 if family in (aten.clamp, aten.where, aten.masked_fill) else 2
        operands = [x if x is None or isinstance(x, Term) else p.number(x) for x in operands[:numbers]]
        results = [Ref(p.capacity(p.out.shape), p.out.dtype)]
        return p.g.call(forms[0], operands, kwargs | ({"alpha": args[2]} if len(args) > numbers else {}), results)
    return p.again(*operands)


@padding_rule(aten.full, aten.full_like)
def _full(p: Padding, like: Any, fill: Any, **_: Any) -> Term:
    return p.g.full(p.capacity(p.out.shape), p.number(fill) if p.unknowns(fill) else fill, p.out.dtype)


@padding_rule(aten.scalar_tensor)
def _scalar(p: Padding, number: Any, **_: Any) -> Term:
    return p.number(number)


@padding_rule(aten.arange)
def _arange(p: Padding, *numbers: Any, **_: Any) -> Term:
    start, step = (0, 1) if len(numbers) == 1 else (numbers[0], (*numbers[2:], 1)[0])
    return p.g.arange(p.capacity(p.out.shape[0])) * p.number(step) + p.number(start)


@padding_rule(aten.expand)
def _expand(p: Padding, x: Ref, *_: Any, **__: Any) -> Term:
    padded = aligned(p, x, p.out.shape)
    return padded.reshape(padded.shape[max(padded.rank - len(p.out.shape), 0) :]).expand(p.capacity(p.out.shape))


@padding_rule(aten.copy)
def _copy(p: Padding, destination: Ref, source: Ref, *_: Any) -> Term:
    return _expand(p, source)
