"""The one pass that settles a graph's assumptions. Each ends in the first of these ways that suits it:

1. It is proved, by interval analysis.
2. It becomes a limit on inputs: a `range`, which the runtime tests before the call.
3. It becomes a `check` output.
4. It is refused, because the example itself breaks it.
"""

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch

from compiler.errors import UnsupportedError
from compiler.graph.assumptions import KINDS
from compiler.graph.interpreter import run
from compiler.graph.intervals import INT32, Interval, Intervals
from compiler.graph.ir import Assumption, AssumptionKind, Graph, Node, Ref
from compiler.graph.op_sets import while_loop
from compiler.graph.passes.building import NodeBuilder, Term
from compiler.graph.passes.float64 import record_precision
from compiler.graph.passes.padded_outputs import add_output
from compiler.graph.passes.wide_integers import WideIntegers
from compiler.graph.program import Program
from compiler.graph.ranges import annotate_index_ranges
from compiler.graph.torch_internals import Op, aten

# The limits that an input may get, least first. A tighter one would refuse too many calls that a check lets through.
_LIMITS = sorted({*(1 << n for n in range(10, 31)), *(2**31 - (1 << n) for n in range(30))})
# No loop is taken to run for more steps than this.
_MAX_STEPS = 2**30
_MAX_NAMED_PLACES = 3


def settle(graph: Graph, program: Program, lowered: Collection[Op]) -> None:
    """Proves, limits, checks or refuses each assumption.

    Afterwards the graph has no assumptions, and no integer that needs more than 32 bits.
    """
    annotate_index_ranges(graph)
    record_precision(graph, NodeBuilder(lowered), _intervals(graph))
    _drop_proved(graph, _intervals(graph))
    _limit_inputs(graph, dict(zip(graph.inputs.values(), program.example, strict=True)))
    _compute_in_32_bits(graph, _intervals(graph).given, lowered)
    found, graph.assumptions = graph.assumptions, []
    for kind, holds in _conditions(graph, found, lowered).items():
        places = dict.fromkeys(str(each.origin) for each in found if each.kind is kind)
        meaning = kind.failure.format(places=" and ".join([*places][:_MAX_NAMED_PLACES]), size_bound=program.size_bound)
        graph.annotate(add_output(graph, kind.check, holds), check=meaning)
        if kind.must_hold_on_example and not _holds_on_example(graph, holds, program):
            raise UnsupportedError(f"the model cannot be converted: {meaning.replace('these inputs', 'its example')}")
    graph.prune()


def _intervals(graph: Graph) -> Intervals:
    ranges = {ref: graph.annotation(name).range for name, ref in graph.inputs.items()}
    return Intervals(graph, {ref: Interval(*ends) for ref, ends in ranges.items() if ends})


def _all_proved(assumptions: Iterable[Assumption], of: Intervals) -> bool:
    return all(of[each.value].within(each.interval) for each in assumptions)


def _drop_proved(graph: Graph, of: Intervals) -> None:
    graph.assumptions = [each for each in graph.assumptions if not _all_proved([each], of)]
    graph.prune()


def _limit_inputs(graph: Graph, example: Mapping[Ref, torch.Tensor]) -> None:
    """Gives inputs that have no range the widest one that proves an assumption, if it holds the example."""
    of = _intervals(graph)
    groups: dict[frozenset[Ref], list[Assumption]] = defaultdict(list)
    for each in (*graph.assumptions, *WideIntegers(graph, of).narrowings()):
        if each.kind.may_limit_inputs and each.value.dtype != torch.bool:
            free = (x for x in of.inputs_behind(each.value) if x not in of.given and of[x].magnitude > _LIMITS[0])
            groups[frozenset(free)].append(each)
    names = {ref: name for name, ref in graph.inputs.items()}
    for inputs, assumptions in groups.items():
        seen = [float(example[x].double().nan_to_num(0).abs().max()) for x in inputs if example[x].numel()]
        if limit := _widest_limit(of, inputs, assumptions, max(seen, default=0)):
            for x in inputs:
                low, high = graph.annotation(names[x]).range or of[x]
                graph.annotate(names[x], range=(max(low, -limit), min(high, limit)))


def _widest_limit(of: Intervals, inputs: Collection[Ref], assumptions: list[Assumption], least: float) -> int | None:
    def limited(limit: int) -> Intervals:
        return of.with_inputs({x: Interval(max(of[x].low, -limit), min(of[x].high, limit)) for x in inputs})

    if not (limits := _LIMITS[bisect.bisect_left(_LIMITS, least) :]):
        return None
    tightest = limited(limits[0])
    if not (provable := [each for each in assumptions if _all_proved([each], tightest)]):
        return None
    return limits[bisect.bisect_left(limits, True, key=lambda limit: not _all_proved(provable, limited(limit))) - 1]


def _compute_in_32_bits(graph: Graph, given: Mapping[Ref, Interval], lowered: Collection[Op]) -> None:
    """Leaves in the graph the assumptions that are not proved, with those of its loops."""
    of = Intervals(graph, given)
    _drop_proved(graph, of)
    for loop in [node for node in graph.nodes if node.op is while_loop]:
        _settle_loop(graph, loop, of, lowered)
    WideIntegers(graph, Intervals(graph, given)).rewrite(NodeBuilder(lowered))
    _drop_proved(graph, Intervals(graph, given))


def _settle_loop(graph: Graph, loop: Node, of: Intervals, lowered: Collection[Op]) -> None:
    """The loop carries one more bool for each kind of assumption in its body: whether it has held in every step."""
    body, (first, captured) = loop.kwargs["body"], loop.args
    inputs = list(body.inputs.values())
    given = {
        inner: of[outer] for inner, outer in zip(inputs[len(first) :], captured, strict=True) if not of.is_wide(outer)
    }
    producers = body.producers()
    for start, now, following in zip(first, inputs, body.outputs.values(), strict=False):
        counted = Interval(of[start].low - _MAX_STEPS, of[start].high + _MAX_STEPS)
        if _counts(producers.get(following), now, of) and counted.within((INT32.low + 1, INT32.high - 1)):
            given[now] = counted
    record_precision(body, NodeBuilder(lowered), Intervals(body, given))
    _compute_in_32_bits(body, given, lowered)
    found, body.assumptions = body.assumptions, []
    for kind, holds in _conditions(body, found, lowered).items():
        so_far, result, g = Ref((), torch.bool), Ref((), torch.bool), holds.builder
        body.outputs[kind.check] = (holds & so_far).ref
        inputs.insert(len(first), so_far)
        first = [*first, g.term(True).ref]
        loop.results.append(result)
        graph.assumptions += [replace(each, value=result, interval=(1, 1)) for each in found if each.kind is kind]
    loop.args, body.inputs = (first, captured), {f"loop input {index}": ref for index, ref in enumerate(inputs)}


def _counts(step: Node | None, counter: Ref, of: Intervals) -> bool:
    """Whether this node of a loop's body changes the counter by at most 1."""
    if step is None or step.op not in (aten.add.Tensor, aten.sub.Tensor) or step.kwargs or step.args[0] is not counter:
        return False
    return of[step.args[1]].magnitude <= 1


def _conditions(graph: Graph, assumptions: list[Assumption], lowered: Collection[Op]) -> dict[AssumptionKind, Term]:
    """Adds to the graph, for each kind, one bool that says whether all its assumptions hold."""
    g = NodeBuilder(lowered)
    g.nodes = graph.nodes
    conditions: dict[AssumptionKind, list[Term]] = {kind: [] for kind in KINDS}
    for each in {(each.kind, each.value, each.interval): each for each in assumptions}.values():
        g.origin, x, (low, high) = each.origin, g.term(each.value), each.interval
        if x.dtype == torch.bool and low and not x.rank:
            conditions[each.kind].append(x)
        else:
            broken = (~x if low else x) if x.dtype == torch.bool else (x < low) | (x > high)
            conditions[each.kind].append(~broken.any())
    return {kind: functools.reduce(operator.and_, terms) for kind, terms in conditions.items() if terms}


def _holds_on_example(graph: Graph, condition: Term, program: Program) -> bool:
    part = Graph(graph.inputs, {"holds": condition.ref}, graph.nodes, graph.bounds)
    part.prune()
    return bool(run(part, program.example)["holds"])
