"""Fourier transforms and the complex arithmetic around them, rewritten as ops on real tensors."""

from typing import Any

import torch

from compiler.graph.ir import Graph, Node, Ref, map_refs
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.graph.torch_internals import Op, aten
from compiler.lowering import complex_numbers, curves
from compiler.lowering.registry import RULES

# The name of a transform's matrices.
_DFT = "dft"
Parts = tuple[Ref, Ref]


def without_complex_numbers(graph: Graph) -> None:
    rewriter = _Rewriter()
    for node in graph.nodes:
        if not any(ref.dtype.is_complex for ref in (*node.operands, *node.results)):
            rewriter.keep(node)
            continue
        try:
            rewriter.rewrite(node)
        except Refusal as refusal:
            problems = [Problem(str(node.op), node.origin, str(refusal))]
            raise unsupported(problems, "cannot be lowered to integer-only TOSA") from None
    graph.nodes = rewriter.nodes
    graph.prune()


def spectral_nodes(graph: Graph) -> set[Node]:
    """The transforms, and the ops from there to a logarithm. A spectrum's quiet bins count as much as its loud ones."""
    nodes, spectra = set(), set[Ref]()
    for node in graph.nodes:
        weights = [ref.data for ref in node.operands if ref.data is not None]
        is_product = node.op in (aten.matmul.default, aten.linear.default, aten.mm.default, aten.bmm.default)
        if is_product and any(ref.name == _DFT for ref in node.operands):
            follows = True
        elif is_product:  # a bank of filters, and no layer
            follows = not spectra.isdisjoint(node.operands) and len(weights) == 1 and bool((weights[0] >= 0).all())
        else:
            passes = curves.is_pointwise(node) or (node.op in RULES and RULES[node.op].moves)
            follows = passes and not spectra.isdisjoint(node.operands)
        if follows:
            nodes.add(node)
            if node.op.overloadpacket not in (aten.log, aten.log10, aten.log2, aten.log1p):
                spectra.update(node.results)
    return nodes


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.parts: dict[Ref, Parts] = {}
        # The square of each magnitude.
        self.powers: dict[Ref, Ref] = {}

    def keep(self, node: Node) -> None:
        if node.op is aten.pow.Tensor_Scalar and node.args[1] == 2 and node.args[0] in self.powers:
            node.op, node.args = aten.alias.default, (self.powers[node.args[0]],)
        self.nodes.append(node)

    def emit(self, op: Op, *args: Any, **kwargs: Any) -> Ref:
        shapes = map_refs(lambda ref: torch.empty(ref.shape, dtype=ref.dtype, device="meta"), (args, kwargs))
        result = op(*shapes[0], **shapes[1])
        self.nodes.append(Node(op, args, kwargs, [Ref(tuple(result.shape), result.dtype)], self.origin))
        return self.nodes[-1].results[0]

    def rewrite(self, node: Node) -> None:
        self.origin = node.origin
        if len(node.results) > 1:
            raise Refusal("it has no integer form for complex numbers")
        result, (wanted,) = self._result(node), node.results
        if isinstance(result, Ref):
            self.nodes.append(Node(aten.alias.default, (result,), {}, [wanted], node.origin))
        else:
            self.parts[wanted] = result

    def _parts(self, x: Any) -> Parts:
        if isinstance(x, Ref) and x.dtype.is_complex and x.data is not None:
            data = x.data.resolve_conj()
            return Ref.constant(data.real.float()), Ref.constant(data.imag.float())
        if not isinstance(x, Ref) or x not in self.parts:
            raise Refusal("it has no integer form for this mix of complex and real operands")
        return self.parts[x]

    def _result(self, node: Node) -> Ref | Parts:
        op, (x, *rest), emit = node.op, node.args, self.emit
        if op in (aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default):
            return self._transform(node)
        if op is aten.complex.default:
            return x, rest[0]
        if op is aten.view_as_complex.default:
            return emit(aten.select.int, x, -1, 0), emit(aten.select.int, x, -1, 1)
        if op.overloadpacket is aten.mul:
            return self._product(x, rest[0])
        real, imag = self._parts(x)
        if op is aten.view_as_real.default:
            return emit(aten.cat.default, [emit(aten.unsqueeze.default, part, -1) for part in (real, imag)], -1)
        if op is aten.abs.default:
            power = emit(aten.add.Tensor, *(emit(aten.mul.Tensor, part, part) for part in (real, imag)))
            self.powers[node.results[0]] = power
            return emit(aten.sqrt.default, power)
        if op.overloadpacket in (aten._conj, aten._conj_physical, aten.conj_physical):
            return real, emit(aten.neg.default, imag)
        if op in (aten.add.Tensor, aten.sub.Tensor):
            other = self._parts(rest[0])
            return emit(op, real, other[0], **node.kwargs), emit(op, imag, other[1], **node.kwargs)
        is_linear = op.overloadpacket is aten.div or (
            op in RULES and RULES[op].moves and op is not aten.constant_pad_nd.default
        )
        if (
            not is_linear
            or any(ref.dtype.is_complex for ref in node.operands[1:])
            or any(isinstance(n, complex) for n in rest)
        ):
            raise Refusal("it has no integer form for complex numbers")
        return emit(op, real, *rest, **node.kwargs), emit(op, imag, *rest, **node.kwargs)

    def _product(self, x: Any, y: Any) -> Parts:
        def times(a: Any, b: Any) -> Ref:
            return self.emit(aten.mul.Tensor, a, b)

        for spectrum, factor in ((x, y), (y, x)):
            if isinstance(factor, int | float) or (isinstance(factor, Ref) and not factor.dtype.is_complex):
                real, imag = self._parts(spectrum)
                return times(real, factor), times(imag, factor)
        (p, q), (r, s) = self._parts(x), self._parts(y)
        return self.emit(aten.sub.Tensor, times(p, r), times(q, s)), self.emit(
            aten.add.Tensor, times(p, s), times(q, r)
        )

    def _transform(self, node: Node) -> Ref | Parts:
        x, (*others, last), normalization, option = node.args
        count = node.results[0].shape[last]

        def each_axis(parts: Parts, dims: list[int], sign: int) -> Parts:
            for dim in dims:
                length = parts[0].shape[dim]
                turns = complex_numbers.dft_matrix(length, length, length, sign, normalization)
                (p, q), (r, s) = ([self._along(part, dim, m) for m in (turns.real, turns.imag)] for part in parts)
                parts = self.emit(aten.sub.Tensor, p, s), self.emit(aten.add.Tensor, q, r)
            return parts

        if node.op is aten._fft_c2c.default:
            return each_axis(self._parts(x), [*others, last], -1 if option else 1)
        if node.op is aten._fft_r2c.default:
            turns = complex_numbers.dft_matrix(x.shape[last], count, x.shape[last], -1, normalization)
            return each_axis((self._along(x, last, turns.real), self._along(x, last, turns.imag)), others, -1)
        real, imag = each_axis(self._parts(x), others, 1)
        turns = complex_numbers.real_dft_matrix(real.shape[last], count, normalization)
        return self.emit(aten.sub.Tensor, self._along(real, last, turns.real), self._along(imag, last, turns.imag))

    def _along(self, x: Ref, dim: int, matrix: torch.Tensor) -> Ref:
        rows = self.emit(aten.transpose.int, x, dim, -1)
        product = self.emit(aten.matmul.default, rows, Ref.constant(matrix.float().contiguous(), _DFT))
        return self.emit(aten.transpose.int, product, dim, -1)
