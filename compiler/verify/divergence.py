"""Find the first op whose lowering disagrees with PyTorch, by running each alone on its real operands."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compiler.errors import ConversionError, VerificationError
from compiler.files import copy_files
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node, Ref, fixed_refs, map_refs
from compiler.graph.slicing import subgraph
from compiler.graph.torch_internals import aten
from compiler.graph.trees import map_leaves
from compiler.spec.variant import Variant
from compiler.verify.exported import Sample
from compiler.verify.layers import Divergence, Tapped
from compiler.verify.roundings import undoes_rounding

_MAX_TRIALS = 400
_OTHER_CAUSES = "the error builds up over many ops, or the file was changed."


class _Found(Exception):
    pass


class _Untried(Exception):
    """Why an op cannot be run alone."""


def locate(
    graph: Graph, sample: Sample, variant: Variant, reproducer: Path, suspects: Collection[Node] | None = None
) -> str:
    """A sentence for the error. If an op is at fault, a program of it alone is saved in `reproducer`."""
    fixed, producers, signatures = fixed_refs(graph), graph.producers(), set[str]()
    wanted = {node for node in (graph.nodes if suspects is None else suspects) if node.results[0] not in fixed}
    seen: dict[Ref, torch.Tensor] = dict(zip(graph.inputs.values(), sample.inputs.values(), strict=True))
    last_user = {ref: node for node in graph.nodes if node in wanted for ref in _as_fused(node, producers)[1]}
    untried: list[str] = []

    def attempt(node: Node, chosen: list[Node]) -> None:
        if len(signatures) > _MAX_TRIALS:
            raise _Untried(f"the search stops after {_MAX_TRIALS} ops")
        part = subgraph(graph, chosen)
        if reason := _disagreement(part, [seen[ref] for ref in part.inputs.values()], variant, reproducer):
            raise _Found(
                f"The first op that diverges is {node.op} in {node.origin}: {reason}. "
                f"A program of that op alone, with its inputs, is in {reproducer}"
            )

    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        seen.update((ref, tensor) for ref, tensor in zip(node.results, results, strict=True) if ref in last_user)
        if node not in wanted:
            return results
        chosen, operands = _as_fused(node, producers)
        # Layers repeat, and a rule that is wrong for one is wrong for all that have its shapes.
        described = map_refs(lambda ref: (ref.shape, ref.dtype, ref.data is None), (node.args, node.kwargs))
        if (signature := repr((node.op, described))) not in signatures:
            signatures.add(signature)
            try:
                attempt(node, chosen)
            except _Untried as reason:
                untried.append(f"{node.op} in {node.origin}, because {reason}")
        for operand in operands:
            if last_user[operand] is node:
                seen.pop(operand, None)
        return results

    try:
        run(graph, list(sample.inputs.values()), execute)
    except _Found as found:
        return str(found)
    if untried:
        return (
            f"No op was found at fault, but {len(untried)} of {len(signatures)} could not be run alone, the first "
            f"being {untried[0]}. One of those is wrong, or {_OTHER_CAUSES}"
        )
    repeats = ", where the first of those with equal shapes stands for them all" * (len(signatures) < len(wanted))
    if suspects is not None:
        return f"Each op there is right when it is lowered alone{repeats}. So they go wrong where they are joined."
    return f"Each op is right when it is lowered alone{repeats}. So {_OTHER_CAUSES}"


def _as_fused(node: Node, producers: dict[Ref, Node]) -> tuple[list[Node], list[Ref]]:
    """The node after the dequantizations and widening casts that it is fused with, and all of their operands."""
    sources = dict.fromkeys(producers[ref] for ref in node.operands if ref in producers)
    chosen = [*(source for source in sources if undoes_rounding(source)), node]
    return chosen, [operand for each in chosen for operand in each.operands]


def _disagreement(part: Graph, inputs: list[torch.Tensor], variant: Variant, reproducer: Path) -> str | None:
    if part.bounds:
        part = _at_sizes(part, inputs)
    part, inputs = _in_reals(part), [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in inputs]
    sample = Sample(dict(zip(part.inputs, inputs, strict=True)), run(part, inputs))
    if not any(tensor.numel() for tensor in sample.expected.values()):
        return None
    if any(tensor.isnan().any() for tensor in (*inputs, *sample.expected.values())):
        raise _Untried("PyTorch itself has NaN there")
    try:
        arrays = sample.arrays()
    except VerificationError as error:
        return str(error)
    tapped = Tapped(part)
    try:
        with tapped.opened(variant.but(weights=None, quantized_types=False)) as (folder, run_program):
            try:
                tapped.follow(inputs, run_program(sample.inputs))
            except VerificationError as error:
                for name, array in arrays.items():
                    np.save(folder / f"{name}.npy", array)
                copy_files(folder, reproducer)
                return error.reason if isinstance(error, Divergence) else str(error)
    except ConversionError as error:
        raise _Untried(" ".join(str(error).split()).rstrip(".")) from error
    return None


def _in_reals(part: Graph) -> Graph:
    """A program has no complex input or output, so each of those gets a last axis with its two parts."""
    border = [ref for ref in (*part.inputs.values(), *part.outputs.values()) if ref.dtype.is_complex]
    pairs = {ref: Ref((*ref.shape, 2), ref.dtype.to_real()) for ref in border}
    joined = [Node(aten.view_as_complex.default, (pairs[x],), {}, [x]) for x in part.inputs.values() if x in pairs]
    split = [Node(aten.view_as_real.default, (y,), {}, [pairs[y]]) for y in part.outputs.values() if y in pairs]
    inputs, outputs = map_refs(lambda ref: pairs.get(ref, ref), (part.inputs, part.outputs))
    return Graph(inputs, outputs, [*joined, *part.nodes, *split])


def _at_sizes(part: Graph, inputs: list[torch.Tensor]) -> Graph:
    """A static copy."""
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
    except TypeError as error:
        raise _Untried("its operands do not show its symbolic sizes") from error
