"""What the numbers of an unfinished trace are on the example, for a model whose Python code asks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sympy
import torch
from torch import fx

from compiler.graph.torch_internals import traced_expressions
from compiler.graph.trees import leaves
from compiler.graph.weights import loaded


class ExampleValues(fx.Interpreter):
    """Runs the ops that have been traced so far on real tensors, each op once."""

    def __init__(self, tracer: fx.Tracer, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(tracer.root, garbage_collect_values=False, graph=tracer.graph)
        self.args_iter = iter(inputs)
        self._values: dict[sympy.Basic, Any] = {}
        self._read: set[fx.Node] = set()

    def of(self, expression: sympy.Basic) -> sympy.Basic:
        # The modes that make tensors fake and record ops belong to a thread.
        with ThreadPoolExecutor(1) as untraced:
            untraced.submit(self._catch_up).result()
        for node in self.graph.nodes:
            if node not in self._read and "val" in node.meta:  # the last op may still be running
                self._read.add(node)
                for traced, real in zip(leaves(node.meta["val"]), leaves(self.env[node]), strict=False):
                    self._note(traced, real)
        return expression.xreplace(self._values)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(target, *loaded((args, kwargs)))  # loops and branches take no lazy weight

    def _catch_up(self) -> None:
        with torch.no_grad():
            for node in self.graph.nodes:
                if node not in self.env:
                    self.env[node] = self.run_node(node)

    def _note(self, traced: Any, real: Any) -> None:
        if isinstance(traced, torch.Tensor):
            layouts = ((*x.shape, *x.stride(), x.storage_offset()) for x in (traced, real))
            for pair in zip(*layouts, strict=True):
                self._note(*pair)
        for expression in traced_expressions(traced):
            unknown = expression.lhs if isinstance(expression, sympy.Eq) and expression.rhs == 1 else expression
            if unknown.is_Symbol:
                self._values.setdefault(unknown, sympy.sympify(int(real) if isinstance(real, bool) else real))
