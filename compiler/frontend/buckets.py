"""Along which sizes a bundle may pad its calls. That is proved on a graph in which those sizes are symbolic."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import Graph
from compiler.graph.padding_proof import Proof, Reached, prove_padding
from compiler.graph.program import Program
from compiler.spec.model_facts import BATCH, Buckets

Side = Literal["left", "right"]


def with_proved_padding(
    asked: Buckets | None,
    programs: Sequence[Program],
    captured: Mapping[str, Graph],
    capture: Callable[[Program], Graph],
) -> Buckets | None:
    """The buckets, with the sizes that the graph proves safe to pad.

    `asked` has the inputs' axes and their padding values. One program that cannot be padded needs no buckets.
    """
    if asked is None or any(program.role != "forward" for program in programs):
        return None
    facts = asked
    symbols = list(dict.fromkeys(symbol for axes in asked.axes.values() for symbol in axes.values()))
    exact = dict.fromkeys(symbols, "the model does not run with it as a symbolic size")
    for graphs in _symbolic_graphs(asked, programs, captured, capture):
        for symbol in [symbol for symbol in graphs[0].bounds if symbol in exact]:
            try:
                facts = _with_symbol(facts, graphs, symbol)
                del exact[symbol]
            except Reached as reason:
                exact[symbol] = str(reason)
    if len(programs) == 1 and not facts.padded:
        return None
    fixed = _fixed_sizes(asked, programs[-1])
    return msgspec.structs.replace(
        facts, exact={s: why for s, why in exact.items() if fixed.get(s, 1) > 1}, proved=True
    )


def _fixed_sizes(facts: Buckets, program: Program) -> dict[str, int]:
    inputs = zip(program.input_names, program.example, strict=True)
    sizes = {symbol: x.shape[axis] for name, x in inputs for axis, symbol in facts.axes.get(name, {}).items()}
    return {symbol: size for symbol, size in sizes.items() if symbol not in program.bounds}


def _symbolic_graphs(
    facts: Buckets,
    programs: Sequence[Program],
    captured: Mapping[str, Graph],
    capture: Callable[[Program], Graph],
) -> Iterator[list[Graph]]:
    """Lists of graphs, each of which stands for all the programs. One graph does, if the model traces that way."""
    yield list(captured.values())
    fixed = [symbol for symbol, size in _fixed_sizes(facts, programs[-1]).items() if size > 1]
    if len(programs) == 1 or not fixed:
        return
    for freed in dict.fromkeys([tuple(fixed), *((symbol,) for symbol in fixed)]):
        by_others = {
            tuple(size for symbol, size in _fixed_sizes(facts, program).items() if symbol not in freed): program
            for program in programs
        }
        try:
            graphs = [capture(each.with_symbols(freed)) for each in by_others.values() if each.with_symbols]
        except UnsupportedError:
            continue
        yield graphs
        if len(freed) == len(fixed):
            return


def _with_symbol(facts: Buckets, graphs: list[Graph], symbol: str) -> Buckets:
    side, padding, proofs = _first_that_holds(facts, graphs, symbol)
    axes = {name: dict(own) for name, own in facts.axes.items()}
    for name, cut in proofs[0].cut.items():
        if cut:
            axes.setdefault(name, {}).update(dict.fromkeys(cut, symbol))
    return msgspec.structs.replace(
        facts,
        axes=axes,
        padded=facts.padded | {symbol: side},
        padding=padding,
        sizes=facts.sizes | {symbol: (*graphs[0].bounds[symbol], 1)[:3]},
        masks=sorted({*facts.masks, *(name for proof in proofs for name in proof.masks)}),
    )


def _first_that_holds(facts: Buckets, graphs: list[Graph], symbol: str) -> tuple[Side, dict[str, int], list[Proof]]:
    inputs = {name: ref for name, ref in graphs[0].inputs.items() if symbol in facts.axes.get(name, {}).values()}
    paddings = [facts.padding]
    # PyTorch's own masks are true where they hide. Other symbols' proofs rest on the values that they were made with.
    if (flags := [name for name, ref in inputs.items() if ref.dtype == torch.bool]) and facts.padded.keys() <= {BATCH}:
        paddings.append(facts.padding | dict.fromkeys(flags, 1))
    sides: tuple[Side, ...] = ("right", "left")
    reasons = []
    for side, padding in [(sides[0], facts.padding)] if symbol == BATCH else itertools.product(sides, paddings):
        fills = {} if symbol == BATCH else {name: padding.get(name, 0) for name in inputs}
        try:
            proofs = [prove_padding(graph, symbol, side == "left", fills) for graph in graphs]
        except Reached as reason:
            reasons.append(reason)
            continue
        if len({(str(proof.cut), graph.bounds[symbol]) for proof, graph in zip(proofs, graphs, strict=True)}) == 1:
            return side, padding, proofs
        reasons.append(Reached("its programs do not agree on where the padding goes"))
    raise reasons[0]
