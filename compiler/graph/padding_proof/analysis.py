"""The walk over a graph with symbolic sizes that finds a `Fact` for each tensor, or the op that the padding reaches."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch

from compiler.graph.intervals import PRODUCTS
from compiler.graph.ir import Graph, Node, Ref, Size, simplify, symbol
from compiler.graph.padding_proof.facts import PLAIN, VALID, Axis, Fact, Reached
from compiler.graph.padding_proof.spans import FINITE, NONNEGATIVE, Span, exactly, of_data
from compiler.graph.torch_internals import OpFamily, aten
from compiler.graph.trees import leaves
from compiler.graph.weights import is_lazy

# Larger constants are weights, of which nothing more is needed than that they are finite.
_MAX_READ = 1 << 16
_END_A_MASK = {*PRODUCTS, aten.embedding, aten.scaled_dot_product_attention}

# Takes the analysis, the node and its arguments. One fact stands for all results.
Rule = Callable[..., Fact | list[Fact | None]]
RULES: dict[OpFamily, Rule] = {}


def rule(*ops: OpFamily) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Analysis:
    """`analysis[x]` is the fact about a tensor or a number, and raises `Reached` if there is none."""

    def __init__(self, graph: Graph, label: str, on_left: bool, inputs: Mapping[Ref, Fact]) -> None:
        self.graph, self.label, self.size, self.on_left = graph, label, symbol(label), on_left
        self.facts = dict(inputs)
        self.culprits: dict[Ref, Node] = {}
        # The inputs of masks that only lower the padding's scores. They fail where they lower all the others too.
        self.soft_masks: set[Ref] = set()
        self._mask_inputs = {ref: frozenset({ref}) for ref, fact in inputs.items() if fact.layouts}
        self._grows = functools.cache(self._never_shrinks)
        for node in graph.nodes:
            self._step(node)

    def __getitem__(self, x: Any) -> Fact:
        if not isinstance(x, Ref):
            if self.varies(x):
                raise Reached
            return Fact.uniform(_of_size(x) if isinstance(x, sympy.Basic) else exactly(x))
        if x.data is not None and x not in self.facts:
            table = None if is_lazy(x.data) or x.dtype.is_complex else x.data
            self.facts[x] = Fact.uniform(
                FINITE if table is None or table.numel() > _MAX_READ else of_data(table), table
            )
        if x not in self.facts:
            raise Reached
        return self.facts[x]

    def varies(self, tree: Any) -> bool:
        return any(isinstance(leaf, sympy.Basic) and self.size in leaf.free_symbols for leaf in leaves(tree))

    def varying_axes(self, x: Ref) -> list[Axis]:
        return [axis - len(x.shape) for axis, size in enumerate(x.shape) if self.varies(size)]

    def excess(self, size: Size) -> int | None:
        """By how much a size is above the symbol's, if that is a constant."""
        difference = simplify(size - self.size)
        return difference if isinstance(difference, int) else None

    def rely_on_soft_mask(self, masked: Ref) -> None:
        inputs = self._mask_inputs.get(masked, frozenset())
        self.soft_masks |= {x for x in inputs if x.dtype == torch.bool or "mask" in x.name.lower()} or {
            x for x in inputs if not x.dtype.is_floating_point
        }

    def _step(self, node: Node) -> None:
        family, operands = node.op.overloadpacket, node.operands
        if family not in _END_A_MASK:
            inputs = frozenset().union(*(self._mask_inputs.get(x, ()) for x in operands))
            self._mask_inputs |= dict.fromkeys(node.results, inputs)
        try:
            found = RULES.get(family, _without_rule)(self, node, *node.args)
        except Reached:
            found = [None] * len(node.results)
        for ref, fact in zip(node.results, found if isinstance(found, list) else itertools.repeat(found), strict=False):
            axes = self.varying_axes(ref)
            if fact is None or not (set(fact.layouts) <= set(axes) and all(self._grows(ref.shape[a]) for a in axes)):
                self.culprits[ref] = next((self.culprits[x] for x in operands if x in self.culprits), node)
                continue
            # Along its other varying axes, the result repeats one value.
            spans = Fact.by_region(dict.fromkeys(axes, PLAIN) | dict(fact.layouts), fact.__getitem__)
            # A NaN in the valid part is in both calls.
            valid = {VALID: replace(spans[VALID], may_be_nan=False)}
            self.facts[ref] = Fact(spans.layouts, {**spans.spans, **valid}, fact.table)

    def _never_shrinks(self, size: Size) -> bool:
        if size.is_polynomial(self.size) and size.diff(self.size).is_nonnegative:
            return True
        low, high, *step = self.graph.bounds[self.label]
        others = {symbol(label): ends[1] for label, ends in self.graph.bounds.items() if label != self.label}
        at = sympy.lambdify([self.size], size.subs(others), "math")
        return all(a <= b for a, b in itertools.pairwise(map(at, range(low, high + 1, *step))))


def _of_size(size: sympy.Basic) -> Span:
    if size.is_positive:
        return Span(1) if size.is_integer else Span(torch.finfo(torch.float32).tiny)
    return NONNEGATIVE if size.is_nonnegative else FINITE


def _without_rule(a: Analysis, node: Node, *_: Any) -> Fact | list[Fact | None]:
    if torch.Tag.pointwise in node.op.tags:
        return RULES[aten.where](a, node)
    if a.varies((node.args, node.kwargs)) or any(a[x].layouts for x in node.operands):
        raise Reached
    return Fact.uniform(FINITE)
