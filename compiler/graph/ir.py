"""The graph between capture and lowering: ATen ops in order, over typed tensors, with no mutation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from compiler.graph.torch_internals import Op
from compiler.graph.trees import leaves, map_leaves
from compiler.spec.manifest import Annotation

# An int, or a sympy expression over the graph's symbols.
Size = Any
Shape = tuple[Size, ...]
# An op's keyword arguments.
Kwargs = dict[str, Any]


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, positive=True, integer=True)


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def simplify(size: Size) -> Size:
    """One spelling for each size, so that `==` compares them."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def numel(shape: Iterable[Size]) -> Size:
    return simplify(math.prod(shape))


@dataclass(frozen=True)
class Origin:
    """Where an op came from: a module path, a `file.py:line` without its folder, and the function that was called."""

    module: str = ""
    source: str = ""
    op: str = ""

    def __str__(self) -> str:
        return (self.module or "the top module") + (f" ({self.source})" if self.source else "")


@dataclass(eq=False)
class Ref:
    """A tensor of the graph: an input, a constant (which has `data`) or a node's result."""

    shape: Shape
    dtype: torch.dtype
    name: str = ""
    data: torch.Tensor | None = field(default=None, repr=False)

    @staticmethod
    def constant(data: torch.Tensor, name: str = "") -> "Ref":
        return Ref(tuple(data.shape), data.dtype, name, data.detach())


@dataclass(eq=False)
class Node:
    """One op of a graph. `args` holds every positional argument of the op's schema, with defaults filled in."""

    op: Op
    args: tuple[Any, ...]
    kwargs: Kwargs
    results: list[Ref]
    origin: Origin = Origin()

    @property
    def operands(self) -> list[Ref]:
        return list(refs_in((self.args, self.kwargs)))


@dataclass(frozen=True)
class AssumptionKind:
    """A kind of assumption that a trace makes.

    `check` names the output that reports such assumptions, and `failure` is the error when one does not hold.
    """

    check: str
    failure: str
    may_limit_inputs: bool = False
    must_hold_on_example: bool = False


@dataclass(frozen=True)
class Assumption:
    """The graph computes what the model does only if every element of `value` is in `interval`, or is true."""

    kind: AssumptionKind
    origin: Origin
    value: Ref
    interval: tuple[float, float] = (1, 1)


@dataclass
class Graph:
    inputs: dict[str, Ref]
    outputs: dict[str, Ref]
    nodes: list[Node]
    bounds: dict[str, tuple[int, ...]] = field(default_factory=dict)  # least, greatest, and perhaps a step
    annotations: dict[str, Annotation] = field(default_factory=dict)  # by an input's or output's name
    assumptions: list[Assumption] = field(default_factory=list)  # until capture settles them

    def annotation(self, name: str) -> Annotation:
        return self.annotations.get(name, Annotation())

    def annotate(self, name: str, **changes: Any) -> None:
        self.annotations[name] = self.annotation(name).but(**changes)

    def producers(self) -> dict[Ref, Node]:
        return {result: node for node in self.nodes for result in node.results}

    def users(self) -> dict[Ref, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    def copy(self) -> "Graph":
        """A graph whose nodes can be edited without changing these. Refs and their data are shared."""
        nodes = [Node(n.op, n.args, dict(n.kwargs), list(n.results), n.origin) for n in self.nodes]
        inputs, outputs = dict(self.inputs), dict(self.outputs)
        return Graph(inputs, outputs, nodes, dict(self.bounds), dict(self.annotations), list(self.assumptions))

    def substitute(self, replacements: dict[Ref, Ref]) -> None:
        def replacement(ref: Ref) -> Ref:
            while ref in replacements:
                ref = replacements[ref]
            return ref

        for node in self.nodes:
            node.args, node.kwargs = map_refs(replacement, (node.args, node.kwargs))
        self.outputs = map_refs(replacement, self.outputs)
        self.assumptions = [replace(each, value=replacement(each.value)) for each in self.assumptions]

    def prune(self) -> None:
        """Drop the nodes that no output and no assumption needs."""
        needed, kept = {*self.outputs.values(), *(each.value for each in self.assumptions)}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.results):
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]


def fixed_refs(graph: Graph) -> set[Ref]:
    """Results that depend on constants alone, such as dequantized weights."""
    fixed: set[Ref] = set()
    for node in graph.nodes:
        if all(operand.data is not None or operand in fixed for operand in node.operands):
            fixed.update(node.results)
    return fixed


def map_refs(function: Callable[[Ref], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Ref) else leaf, tree)


def refs_in(tree: Any) -> Iterator[Ref]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Ref))
