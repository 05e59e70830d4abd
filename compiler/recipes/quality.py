"""Is the quantization good enough? Compare a quantized graph with float, in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from msgspec import structs

from compiler import progress
from compiler.data.batches import Batch, Data
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Ref
from compiler.graph.program import Inputs, Outputs
from compiler.graph.slicing import activations, fixed_refs
from compiler.quantize.layers import Site
from compiler.recipes.calibration import real_rows
from compiler.runtime.agreement import reported, sqnr
from compiler.spec.quality import Judgement, Quality

Item = TypeVar("Item")
Model = Callable[[Inputs], Outputs]


def runnable(graph: Graph) -> Model:
    """The graph as a function, with its weights dequantized once and not on every call."""
    fixed = fixed_refs(graph)
    used = list(
        dict.fromkeys(x for node in graph.nodes if node.results[0] not in fixed for x in node.operands if x in fixed)
    )
    weights = Graph({}, {str(index): ref for index, ref in enumerate(used)}, graph.nodes)
    weights.prune()
    graph = graph.copy()
    graph.substitute({ref: Ref.constant(data) for ref, data in zip(used, run(weights, []).values(), strict=True)})
    graph.prune()
    return lambda inputs: run(graph, inputs)


def affordable(batches: Sequence[Item], sites: Sequence[Site], multiplications: float, least: int) -> Sequence[Item]:
    """As many batches as a fixed amount of arithmetic allows. A limit in seconds would not be repeatable."""
    count = max(int(multiplications / max(sum(site.multiplications() for site in sites), 1)), least)
    return batches if count >= len(batches) else [batches[index * len(batches) // count] for index in range(count)]


def measure(original: Model, quantized: Model, batches: Sequence[Batch], data: Data) -> Quality:
    summaries: tuple[list[Any], list[Any]] = ([], [])
    for batch in progress.track(batches, "measuring quality"):
        for model, found in zip((original, quantized), summaries, strict=True):
            found.append(data.metric.summarize(model(batch.inputs), batch))
    return data.metric.compare(*summaries)


def layer_agreement(original: Graph, quantized: Graph, sites: Sequence[Site], batch: Batch) -> dict[str, float | None]:
    """The SQNR in dB at each layer's output on one batch, which includes the error of the layers before it."""
    sites = [site for site in sites if site.weight_at is not None and site.kind != "bank"]
    found = [activations(graph, batch.inputs, [site.output for site in sites]) for graph in (original, quantized)]
    agreement = {}
    for site, *pair in zip(sites, *found, strict=True):
        rows = (real_rows(torch.atleast_1d(y), site.channel_axis(y), batch).numpy() for y in pair)
        agreement[site.key] = reported(sqnr(*rows))
    return agreement


def judge(quality: Quality, data: Data, max_loss: float | None, advice: str) -> Judgement:
    figures = Quality(*map(_finite, structs.astuple(structs.replace(quality, data=data.evaluation_source))))
    judgement = Judgement(max_loss=max_loss, quality=figures)
    if judgement.verdict == "over":
        judgement.message = (
            f"{quality.metric} went from {quality.float_value:.4g} to {quality.value:.4g}: a loss of "
            f"{quality.loss:.1%} (at least {quality.interval[0]:.1%}), over the budget of {max_loss:.1%}. {advice}"
        )
    return judgement


def _finite(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_finite, value))
    return (round(value, 6) if math.isfinite(value) else 1e30) if isinstance(value, float) else value
