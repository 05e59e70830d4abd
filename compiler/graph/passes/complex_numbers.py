"""Complex tensors inside a model become pairs of real ones. A program's inputs and outputs are always real."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from compiler.graph.ir import Graph, Node, Ref, Size, is_static, map_refs
from compiler.graph.passes.building import NodeBuilder, Term, replaced
from compiler.graph.refusals import Problem, Refusal
from compiler.graph.torch_internals import Op, OpFamily, aten
from compiler.graph.trees import map_leaves

# The name of the matrices that a Fourier transform multiplies by, whose side is the signal's length.
DFT = "dft"
_MAX_TRANSFORM = 4096
# These move data, but also bring in numbers, which the two parts of a complex tensor must not share.
_FILLING = (aten.full, aten.full_like, aten.ones, aten.ones_like, aten.new_ones, aten.new_full, aten.scatter)


@dataclass(frozen=True)
class Complex:
    real: Term
    imag: Term

    def each(self, function: Callable[[Term], Term]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


# `rule(builder, node, *arguments)`, for an op with a complex operand or result. Ops that only move data need none.
COMPLEX_RULES: dict[OpFamily, Callable[..., Any]] = {}


def has_complex_numbers(node: Node) -> bool:
    return any(ref.dtype.is_complex for ref in (*node.operands, *node.results))


def split_complex_numbers(graph: Graph, moving: Collection[Op]) -> list[Problem]:
    """Gives the ops that it cannot rewrite, in whose place it leaves zeros. `moving` are ops that only move data."""
    g, problems = NodeBuilder(moving), []
    parts: dict[Ref, Complex] = {}
    reals: dict[Ref, Ref] = {}

    def operand(ref: Ref) -> Complex | Term:
        if not ref.dtype.is_complex:
            return g.term(ref)
        if ref.data is not None:
            data = ref.data.resolve_conj()
            return Complex(*(g.term(Ref.constant(part, ref.name)) for part in (data.real, data.imag)))
        return parts.get(ref) or _zeros(g, ref)  # an input, which lowering refuses

    for node in graph.nodes:
        if not has_complex_numbers(node):
            g.nodes.append(node)
            continue
        g.origin = node.origin
        try:
            results = _rewritten(g, node, moving, map_refs(operand, node.args))
        except Refusal as refusal:
            problems.append(Problem(str(node.op), node.origin, str(refusal)))
            results = [_zeros(g, ref) for ref in node.results]
        for ref, result in zip(node.results, results, strict=True):
            if ref.dtype.is_complex:
                parts[ref] = _as_complex(g, result).each(lambda x, ref=ref: _fitted(x, ref))  # type: ignore[misc]
            else:
                reals[ref] = _fitted(result, ref).ref
    graph.nodes = g.nodes
    graph.substitute(reals)
    graph.prune()
    return problems


def _rewritten(g: NodeBuilder, node: Node, moving: Collection[Op], args: Any) -> list[Any]:
    if rule := COMPLEX_RULES.get(node.op.overloadpacket):
        return [rule(g, node, *args)]
    fills = node.op.overloadpacket in _FILLING or (node.op is aten.constant_pad_nd.default and args[2] != 0)
    if node.op not in moving or node.op is aten.view.dtype or fills:
        raise Refusal("it has no lowering rule for complex numbers")
    if node.op is aten.cat.default:
        args = ([_as_complex(g, part) for part in args[0]], *args[1:])
    elif node.op is aten.copy.default:
        args = (_as_complex(g, args[0]), _as_complex(g, args[1]))

    def moved(part: str) -> list[Term]:
        def of(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return leaf.to_real()
            return getattr(leaf, part) if isinstance(leaf, Complex | complex) else leaf

        results = [Ref(ref.shape, ref.dtype.to_real()) for ref in node.results]
        return g.call(node.op, map_leaves(of, args), map_leaves(of, node.kwargs), results)

    pairs = zip(node.results, moved("real"), moved("imag"), strict=True)
    return [Complex(real, imag) if ref.dtype.is_complex else real for ref, real, imag in pairs]


def _zeros(g: NodeBuilder, ref: Ref) -> Any:
    zeros = g.full(ref.shape, 0, ref.dtype.to_real())
    return Complex(zeros, zeros) if ref.dtype.is_complex else zeros


def _fitted(x: Term, ref: Ref) -> Term:
    return x.to(ref.dtype.to_real()).expand(ref.shape)


def _as_complex(g: NodeBuilder, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    real = _as_real(g, x.real if isinstance(x, complex) else x)
    return Complex(real, g.full(real.shape, x.imag if isinstance(x, complex) else 0, real.dtype))


def _as_real(g: NodeBuilder, x: Any) -> Term:
    term = g.term(x, torch.float64)
    return term if term.dtype.is_floating_point else term.to(torch.float32)


def _rule(*families: OpFamily) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX_RULES.update(dict.fromkeys(families, rule))
        return rule

    return register


@_rule(aten.view_as_complex)
def _from_pairs(g: NodeBuilder, node: Node, x: Term) -> Complex:
    return Complex(*(x.apply(aten.select.int, -1, index, shape=x.shape[:-1]) for index in (0, 1)))


@_rule(aten.view_as_real)
def _to_pairs(g: NodeBuilder, node: Node, x: Complex) -> Term:
    return g.cat([part.reshape((*part.shape, 1)) for part in (x.real, x.imag)], x.real.rank)


@_rule(aten.complex)
def _from_parts(g: NodeBuilder, node: Node, real: Term, imag: Term) -> Complex:
    return Complex(real, imag)


@_rule(aten.polar)
def _polar(g: NodeBuilder, node: Node, size: Term, angle: Term) -> Complex:
    return Complex(size * angle.apply(aten.cos.default), size * angle.apply(aten.sin.default))


@_rule(aten._to_copy, aten.to, aten.type_as)
def _convert(g: NodeBuilder, node: Node, x: Any, *_: Any) -> Complex | Term:
    if (dtype := node.results[0].dtype) == torch.bool:
        return x.real.to(dtype) | x.imag.to(dtype)
    return x if dtype.is_complex else x.real


@_rule(aten._conj, aten._conj_physical, aten.conj_physical)
def _conjugate(g: NodeBuilder, node: Node, x: Complex) -> Complex:
    return Complex(x.real, x.imag.apply(aten.neg.default))


@_rule(aten.abs)
def _magnitude(g: NodeBuilder, node: Node, x: Complex) -> Term:
    return x.real.apply(aten.hypot.default, x.imag)


@_rule(aten.angle)
def _angle(g: NodeBuilder, node: Node, x: Complex) -> Term:
    return x.imag.apply(aten.atan2.default, x.real)


@_rule(aten.exp)
def _exp(g: NodeBuilder, node: Node, x: Complex) -> Complex:
    return _polar(g, node, x.real.apply(aten.exp.default), x.imag)


@_rule(aten.mul)
def _multiply(g: NodeBuilder, node: Node, x: Any, y: Any) -> Complex:
    for other, factor in ((x, y), (y, x)):
        if not isinstance(factor, Complex | complex):
            z, factor = _as_complex(g, other), _as_real(g, factor)
            return Complex(z.real * factor, z.imag * factor)
    x, y = _as_complex(g, x), _as_complex(g, y)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@_rule(aten.div)
def _divide(g: NodeBuilder, node: Node, x: Any, y: Any) -> Complex:
    if not isinstance(y, Complex | complex):
        return x.each(lambda part: part / _as_real(g, y))
    y = _as_complex(g, y)
    size = _magnitude(g, node, y)
    return _multiply(g, node, x, _conjugate(g, node, y).each(lambda part: part / size)).each(lambda part: part / size)


@_rule(aten.add, aten.sub)
def _add(g: NodeBuilder, node: Node, x: Any, y: Any, alpha: Any = 1) -> Complex:
    alpha = node.kwargs.get("alpha", alpha)
    op = aten.add.Tensor if node.op.overloadpacket is aten.add else aten.sub.Tensor
    x, y = _as_complex(g, x), _as_complex(g, y if alpha == 1 else _multiply(g, node, y, alpha))
    return Complex(g.pointwise(op, x.real, y.real), g.pointwise(op, x.imag, y.imag))


@_rule(aten.rsub)
def _subtract_from(g: NodeBuilder, node: Node, x: Any, y: Any, alpha: Any = 1) -> Complex:
    return _add(g, node, y, x, alpha)


def _dft_matrix(inputs: Size, outputs: Size, length: Size, sign: int, normalization: int) -> torch.Tensor:
    if not is_static((inputs, outputs, length)) or length > _MAX_TRANSFORM:
        raise Refusal(f"a Fourier transform needs a fixed length of at most {_MAX_TRANSFORM}")
    steps = torch.arange(inputs)[:, None] * torch.arange(outputs) % length
    turns = torch.exp(steps.double() * (sign * 2j * math.pi / length))
    # Quarter turns are exact, so that a bin which must be real has no imaginary part to turn its angle.
    turns = torch.complex(*(part.masked_fill(part.abs() < 1e-12, 0) for part in (turns.real, turns.imag)))
    return turns / length ** (normalization / 2)


def _along(x: Term, dim: int, matrix: torch.Tensor) -> Term:
    """The product of the matrix with each line of `x` along `dim`."""

    def swapped(x: Term) -> Term:
        shape = replaced(replaced(x.shape, dim % x.rank, x.shape[-1]), x.rank - 1, x.shape[dim])
        return x.apply(aten.transpose.int, dim, -1, shape=shape)

    rows, weight = swapped(x), Ref.constant(matrix.to(x.dtype).contiguous(), DFT)
    return swapped(rows.apply(aten.matmul.default, weight, shape=(*rows.shape[:-1], matrix.shape[1])))


@_rule(aten._fft_c2c)
def _transform(g: NodeBuilder, node: Node, x: Complex, dims: list[int], normalization: int, forward: bool) -> Complex:
    for dim in dims:
        length = x.real.shape[dim]
        turns = _dft_matrix(length, length, length, -1 if forward else 1, normalization)
        (p, q), (r, s) = ([_along(part, dim, m) for m in (turns.real, turns.imag)] for part in (x.real, x.imag))
        x = Complex(p - s, q + r)
    return x


@_rule(aten._fft_r2c)
def _transform_real(g: NodeBuilder, node: Node, x: Term, dims: list[int], normalization: int, _: bool) -> Complex:
    *others, dim = dims
    turns = _dft_matrix(x.shape[dim], node.results[0].shape[dim], x.shape[dim], -1, normalization)
    first = Complex(_along(x, dim, turns.real), _along(x, dim, turns.imag))
    return _transform(g, node, first, others, normalization, True)


@_rule(aten._fft_c2r)
def _transform_to_real(
    g: NodeBuilder, node: Node, x: Complex, dims: list[int], normalization: int, length: Size
) -> Term:
    *others, dim = dims
    x = _transform(g, node, x, others, normalization, False)
    turns = _dft_matrix(x.real.shape[dim], length, length, 1, normalization)
    turns[1 : (length + 1) // 2] *= 2  # each of these stands for its conjugate too
    turns[length // 2 + 1 :] = 0
    return _along(x.real, dim, turns.real) - _along(x.imag, dim, turns.imag)
