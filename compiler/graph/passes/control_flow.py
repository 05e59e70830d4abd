"""`torch.cond`, `while_loop`, `scan` and `map` as nodes of a graph.

A loop is one node: `while_loop([goes_on, *carried], captured, body=graph)`. While `goes_on` holds, the body takes both
lists and gives the first one anew.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from compiler.graph.ir import Graph, Node, Ref, map_refs, numel, symbol
from compiler.graph.op_sets import while_loop
from compiler.graph.passes.building import Term, replaced
from compiler.graph.passes.padding import Padding
from compiler.graph.refusals import Refusal

# A fixed count of up to this many steps is written out, so that recipes and optimizers see each step.
_MAX_UNROLLED = 256
# A larger constant is an operand of the loop, so that it is stored with the other weights.
_MAX_CONSTANT_IN_BODY = 16

# Imports a subgraph on these arguments: tensors, sizes, or a `Term` for a number that a loop carries.
Inline = Callable[[fx.GraphModule, Sequence[Any]], Any]


class ControlFlow:
    def __init__(self, p: Padding, inline: Inline, bounds: dict[str, Any]) -> None:
        self.p, self.g, self.bounds, self._inline = p, p.g, bounds, inline
        # Inside a branch, whether it is taken.
        self.reached: Term | None = None

    def inline(self, body: fx.GraphModule, arguments: Sequence[Any]) -> list[Term]:
        """A subgraph's results, padded. It may be imported again."""
        origin = self.g.origin
        with self.p.scope():
            results = self._inline(body, arguments)
            self.g.origin = origin
            return [self._term(x) for x in (results if isinstance(results, list | tuple) else [results])]

    def _term(self, x: Any) -> Term:
        return self.p[x] if isinstance(x, Ref) else self.p.number(x)

    @contextlib.contextmanager
    def _only_if(self, condition: Term) -> Iterator[None]:
        before, known = (self.reached, self.g.clamps_indices), len(self.p.assumed)
        self.reached, self.g.clamps_indices = condition if self.reached is None else self.reached & condition, True
        try:
            yield
            # What a branch assumes need not hold where it is not taken.
            own = self.p.assumed[known:]
            self.p.assumed[known:] = [replace(each, value=(~condition | each.value).ref) for each in own]
        finally:
            self.reached, self.g.clamps_indices = before

    def cond(self, condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> list[Term]:
        """Both branches run, and their results are selected."""
        holds = self._term(condition).any()
        with self._only_if(holds):
            taken = self.inline(if_true, operands)
        with self._only_if(~holds):
            others = self.inline(if_false, operands)
        if any(a.shape != b.shape for a, b in zip(taken, others, strict=True)):
            raise Refusal("its branches give results of different shapes")
        return [a.where(holds, b) for a, b in zip(taken, others, strict=True)]

    def while_loop(self, test: fx.GraphModule, body: fx.GraphModule, first: Any, extra: Any) -> list[Term]:
        def arguments(carried: Sequence[Term]) -> list[Any]:
            pairs = zip(first, carried, strict=True)
            return [*(self.p.tensor(x.shape, now) if isinstance(x, Ref) else now for x, now in pairs), *extra]

        return self._loop(
            list(map(self._term, first)),
            lambda carried: self.inline(test, arguments(carried))[0],
            lambda carried: self.inline(body, arguments(carried)),
        )

    def map(self, body: fx.GraphModule, sequences: Any, extra: Any) -> list[Term]:
        return self.scan(body, [], sequences, extra)

    def scan(self, body: fx.GraphModule, first: Any, sequences: Any, extra: Any) -> list[Term]:
        p, g, count = self.p, self.g, sequences[0].shape[0]

        def step(carried: Sequence[Term], rows: Sequence[Term]) -> tuple[list[Term], list[Term]]:
            carried_refs = [p.tensor(x.shape, now) for x, now in zip(first, carried, strict=True)]
            row_refs = [p.tensor(x.shape[1:], r.reshape(r.shape[1:])) for x, r in zip(sequences, rows, strict=True)]
            results = self.inline(body, [*carried_refs, *row_refs, *extra])
            return results[: len(first)], [y.reshape((1, *y.shape)) for y in results[len(first) :]]

        carried = [p[x] for x in first]
        if isinstance(count, int) and 0 < count <= _MAX_UNROLLED:
            steps = []
            for index in range(count):
                carried, outputs = step(carried, [p[x].narrow(0, index, 1) for x in sequences])
                steps.append(outputs)
            return [*carried, *(g.cat(column, 0) for column in zip(*steps, strict=True))]

        def looped(state: Sequence[Term]) -> list[Term]:
            index, stacks = state[0], state[1 + len(first) :]
            carried, outputs = step(state[1 : 1 + len(first)], [p[x].take(0, index) for x in sequences])
            put = torch.ops.aten.index_copy.default
            written = [stack.apply(put, 0, index.flatten(), y) for stack, y in zip(stacks, outputs, strict=True)]
            return [index + 1, *carried, *written]

        # One step outside the loop shows the outputs' shapes. Nothing uses its results, so it is dropped.
        rows = step(carried, [p[x].narrow(0, 0, 1) for x in sequences])[1]
        stacks = [g.full(replaced(y.shape, 0, p.capacity(count)), 0, y.dtype) for y in rows]
        last = p.number(count).at_most(p.number(p.capacity(count))) if p.unknowns(count) else p.number(count)
        return self._loop([g.term(0), *carried, *stacks], lambda state: state[0] < last, looped)[1:]

    def _loop(
        self, first: list[Term], test: Callable[[list[Term]], Term], step: Callable[[list[Term]], list[Term]]
    ) -> list[Term]:
        g = self.g
        goes_on = test(first).reshape(())
        first = [goes_on if self.reached is None else goes_on & self.reached, *first]
        carried = [Term(g, Ref(x.shape, x.dtype)) for x in first]
        outer, g.nodes = g.nodes, []
        try:
            following = [self.p.fit(y, x.shape).to(x.dtype) for x, y in zip(first[1:], step(carried[1:]), strict=True)]
            following.insert(0, test(following).reshape(()))
        finally:
            traced, g.nodes = g.nodes, outer
        changing, nodes = {x.ref for x in carried}, []
        for node in traced:
            if changing.intersection(node.operands):
                changing.update(node.results)
                nodes.append(node)
            else:
                g.nodes.append(node)
        if any(each.value in changing for each in self.p.bounded.values()):
            raise Refusal("a size inside it depends on the data, and no bound follows from the shapes")
        body = Graph({}, {f"next_{index}": y.ref for index, y in enumerate(following)}, nodes, dict(self.bounds))
        body.assumptions = [each for each in self.p.assumed if each.value in changing]
        self.p.assumed = [each for each in self.p.assumed if each.value not in changing]
        captured = self._close(body, [x.ref for x in carried], changing)
        results = [Ref(x.shape, x.dtype) for x in first]
        g.nodes.append(Node(while_loop, ([x.ref for x in first], captured), {"body": body}, results, g.origin))
        return [Term(g, ref) for ref in results[1:]]

    def _close(self, body: Graph, carried: list[Ref], own: set[Ref]) -> list[Ref]:
        """Makes the body refer to nothing outside itself. Gives the tensors that it needs beside the carried ones."""
        body.prune()
        # A graph reads each symbolic size from an input that has it.
        used = [self.g.arange(symbol(label)).ref for label in self.bounds]
        used += [*(operand for node in body.nodes for operand in node.operands), *body.outputs.values()]
        outside = [x for x in used if x not in own and (x.data is None or numel(x.shape) > _MAX_CONSTANT_IN_BODY)]
        inner = {x: Ref(x.shape, x.dtype) for x in outside}
        for node in body.nodes:
            node.args, node.kwargs = map_refs(lambda ref: inner.get(ref, ref), (node.args, node.kwargs))
        body.outputs = map_refs(lambda ref: inner.get(ref, ref), body.outputs)
        body.inputs = {f"loop input {index}": ref for index, ref in enumerate([*carried, *inner.values()])}
        return list(inner)
