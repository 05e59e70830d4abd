"""Find the first op whose lowering disagrees with PyTorch, by running each alone on its real operands."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compiler.errors import ConversionError, VerificationError
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref, map_leaves, map_refs
from compiler.graph.op_sets import DEQUANTIZE
from compiler.graph.slicing import fixed_refs, subgraph
from compiler.runtime.runners import open_program
from compiler.spec.model_facts import ModelFacts
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify.exported import Exported, Sample
from compiler.verify.outputs import Mismatch, check_program
from compiler.verify.references import tolerances

_MAX_TRIALS = 400


class _Found(Exception):
    pass


def locate(graph: Graph, sample: Sample, variant: Variant, reproducer: Path) -> str:
    """A sentence for the error. If an op is at fault, a program of it alone is saved in `reproducer`."""
    fixed, producers, tried = fixed_refs(graph), graph.producers(), set[str]()
    seen: dict[Ref, torch.Tensor] = dict(zip(graph.inputs.values(), sample.inputs.values(), strict=True))
    last_user = {operand: node for node in graph.nodes for operand in _with_dequantizers(node, producers)[1]}

    def execute(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        seen.update((ref, tensor) for ref, tensor in zip(node.results, results, strict=True) if ref in last_user)
        chosen, operands = _with_dequantizers(node, producers)
        # Layers repeat, and a rule that is wrong for one is wrong for all that have its shapes.
        signature = repr(
            (node.op, map_refs(lambda ref: (ref.shape, ref.dtype, ref.data is None), (node.args, node.kwargs)))
        )
        if node.results[0] not in fixed and signature not in tried and len(tried) < _MAX_TRIALS:
            tried.add(signature)
            part = subgraph(graph, chosen)
            if reason := _disagreement(part, [seen[ref] for ref in part.inputs.values()], variant, reproducer):
                raise _Found(
                    f"The first op that diverges is {node.op} in {node.origin}: {reason}. "
                    f"A program of that op alone, with its inputs, is in {reproducer}"
                )
        for operand in operands:
            if last_user[operand] is node:
                seen.pop(operand, None)
        return results

    try:
        run(graph, list(sample.inputs.values()), execute)
    except _Found as found:
        return str(found)
    return (
        "Each op is right when it is lowered alone. So the error builds up over many ops, or the model does not do "
        "what was traced (it has state, randomness or a branch on its inputs), or the file was changed."
    )


def _with_dequantizers(node: Node, producers: dict[Ref, Node]) -> tuple[list[Node], list[Ref]]:
    """The node and those that it is fused with, and all of their operands."""
    sources = dict.fromkeys(producers[ref] for ref in node.operands if ref in producers)
    chosen = [*(source for source in sources if source.op.overloadpacket in DEQUANTIZE), node]
    return chosen, [operand for each in chosen for operand in each.operands]


def _disagreement(part: Graph, inputs: list[torch.Tensor], variant: Variant, reproducer: Path) -> str | None:
    if part.bounds:
        part = _at_sizes(part, inputs)
    sample = Sample(dict(zip(part.inputs, inputs, strict=True)), run(part, inputs))
    if not part.outputs or any(t.numel() == 0 or t.isnan().any() for t in (*inputs, *sample.expected.values())):
        return None
    floors = tolerances(part, [sample])
    alone = Exported({"main": floors}, ModelFacts(), graphs={"main": part}, samples={"main": [sample]})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            lowered = write_programs(alone.graphs, variant.but(weights=None, quantized_types=False), folder)
        except ConversionError:
            return None
        try:
            arrays = sample.arrays()
        except VerificationError as error:
            return str(error)
        try:
            (program,) = alone.described(lowered).programs
            check_program(program, open_program(folder, lowered, program), [sample], floors)
        except VerificationError as error:
            for name, array in arrays.items():
                np.save(folder / f"{name}.npy", array)
            shutil.copytree(folder, reproducer, dirs_exist_ok=True)
            return error.reason if isinstance(error, Mismatch) else str(error)
    return None


def _at_sizes(part: Graph, inputs: list[torch.Tensor]) -> Graph:
    """A static copy. Sizes that the inputs do not show leave it without outputs, so that it is not tried."""
    pairs = [
        pair
        for ref, x in zip(part.inputs.values(), inputs, strict=True)
        for pair in zip(ref.shape, x.shape, strict=True)
    ]
    sizes = {size: actual for size, actual in pairs if not isinstance(size, int)}
    copies: dict[Ref, Ref] = {}

    def fix(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return copies.setdefault(leaf, replace(leaf, shape=tuple(map(fix, leaf.shape))))
        return int(leaf.subs(sizes)) if hasattr(leaf, "subs") else leaf

    try:
        nodes = [Node(n.op, *map_leaves(fix, (n.args, n.kwargs, n.results)), n.origin) for n in part.nodes]  # type: ignore[call-arg,misc]
        return Graph(map_leaves(fix, part.inputs), map_leaves(fix, part.outputs), nodes)
    except TypeError:
        return Graph(part.inputs, {}, [])
