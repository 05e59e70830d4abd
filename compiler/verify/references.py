"""What PyTorch gives on each sample, and how close a correct program must come to it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compiler.common.agreement import FLOAT_FLOOR_DB, decibels, powers, shortfall
from compiler.errors import VerificationError
from compiler.graph.interpreter import call, run, run_each
from compiler.graph.ir import Graph, Kwargs, Node
from compiler.graph.op_sets import QUANTIZE
from compiler.graph.program import Inputs, Outputs, Program
from compiler.primitives.simulation import program_inputs, real_values
from compiler.quantize.integer.rewrite import simulate
from compiler.verify.exported import Sample, Tolerance, as_array
from compiler.verify.roundings import quantization_step, rounding_nodes

# Noise of this many steps, added before rounding, changes as much as the rounding itself does.
_DITHER_STEPS = 0.1
# The error of a few values varies much more from run to run than that of many.
_FEW_VALUES = 256
# So may that of a few long vectors, such as a pooled output, if it lies along one direction. Several runs tell.
_FEW_VECTORS = 8
_RUNS = 6
_STEADY_DB = 3.0
_MARGIN_TO_EXPECTED_DB = {"many": 6.0, "few": 15.0}
_MARGIN_TO_ORIGINAL_DB = {"many": 3.0, "few": 12.0}
_LOWEST_FLOOR_DB = 3.0


def samples_of(
    programs: Sequence[Program], captured: dict[str, Graph], quantized: dict[str, Graph] | None, thorough: bool
) -> dict[str, list[Sample]]:
    """Calls of each program, expecting what the model gives, or what its quantized graph does if there is one."""
    samples: dict[str, list[Sample]] = {}
    for before, program in zip([None, *programs], programs, strict=False):
        name = program.name
        if not thorough:
            calls = [program.example]
        elif quantized is not None and before is not None and program.steps is not None:
            opening = samples[before.name][0]
            calls = program.steps(
                lambda *inputs, graph=quantized[name]: simulate(graph, inputs),
                tuple(opening.inputs.values()),
                real_values(quantized[before.name], opening.expected),
            )
        else:
            calls = program.samples()
        samples[name] = _eager_samples(program, calls)
        if quantized is not None:
            _require_faithful(captured[name], samples[name][0])
            samples[name] = _quantized_samples(quantized[name], samples[name])
    return samples


def chained_samples(graphs: dict[str, Graph], whole: list[Sample]) -> dict[str, list[Sample]]:
    """The samples of programs that run in turn, each on the model's inputs and the outputs of those before it."""
    samples: dict[str, list[Sample]] = {name: [] for name in graphs}
    for sample in whole:
        known = dict(sample.inputs)
        for name, graph in graphs.items():
            inputs = {
                key: known[key if key in known else graph.annotation(key).carried_from or key] for key in graph.inputs
            }
            samples[name].append(Sample(inputs, run(graph, list(inputs.values()))))
            known |= samples[name][-1].expected
    return samples


def _eager_samples(program: Program, calls: Sequence[Inputs]) -> list[Sample]:
    samples, spoiled = [], []
    for inputs in calls:
        with torch.no_grad():
            outputs = {name: tensor.clone() for name, tensor in program.module(*inputs).items()}
        if with_nan := [name for name, tensor in outputs.items() if tensor.isnan().any()]:
            spoiled = with_nan
        else:
            samples.append(Sample(dict(zip(program.input_names, inputs, strict=True)), outputs))
    if not samples:
        found = f"gives NaN in {', '.join(spoiled)}" if spoiled else "rejects every variation of the example inputs"
        raise VerificationError(
            f"PyTorch itself {found}, so there is nothing to verify against. Check the weights and the example inputs."
        )
    return samples


def _require_faithful(graph: Graph, sample: Sample) -> None:
    """A quantized graph becomes the reference, so the float graph that it is made from must be right."""
    outputs = run(graph, list(sample.inputs.values()))
    for name, tolerance in tolerances(graph, [sample]).items():
        if reason := shortfall(as_array(sample.expected[name]), as_array(outputs[name]), tolerance.to_expected):
            raise VerificationError(f"the captured or rotated graph is not the model: its output {name} {reason}")


def float_miss(expected: Outputs, actual: Outputs) -> bool:
    """Whether any output falls short of what a float program must reach."""
    return any(
        shortfall(as_array(y), as_array(actual[name]), FLOAT_FLOOR_DB if y.is_floating_point() else None)
        for name, y in expected.items()
    )


def _quantized_samples(graph: Graph, eager: Sequence[Sample]) -> list[Sample]:
    """The same calls, expecting what the quantized graph gives."""
    keeps_original, samples = bool(rounding_nodes(graph)), []
    calls = [program_inputs(graph, list(sample.inputs.values())) for sample in eager]
    results = run_each(graph, [tuple(inputs.values()) for inputs in calls])
    for sample, inputs, expected in zip(eager, calls, results, strict=True):
        if spoiled := [name for name, tensor in expected.items() if tensor.isnan().any()]:
            raise VerificationError(
                f"the quantized model gives NaN in {', '.join(spoiled)}. Use `keep_float` or a wider recipe."
            )
        samples.append(Sample(inputs, expected, sample.expected if keeps_original else {}))
    return samples


def tolerances(graph: Graph, samples: Sequence[Sample]) -> dict[str, Tolerance]:
    """70 dB for floats and equality for the rest, unless the graph rounds activations.

    Rounding amplifies the last bit of a sum, so two correct programs differ by about as much as the rounding itself.
    That amount is measured, by running the graph with its roundings disturbed.
    """
    rounding = set(rounding_nodes(graph))
    if not rounding:
        return {
            n: Tolerance(FLOAT_FLOOR_DB if ref.dtype.is_floating_point else None) for n, ref in graph.outputs.items()
        }
    few_values = {name for name in graph.outputs if any(s.expected[name].numel() < _FEW_VALUES for s in samples)}
    small = few_values | {
        name for name in graph.outputs if all(s.expected[name].shape[:-1].numel() < _FEW_VECTORS for s in samples)
    }
    generator = torch.Generator().manual_seed(0)
    plains = [sample.expected if sample.original else run(graph, list(sample.inputs.values())) for sample in samples]
    spreads: dict[str, list[tuple[float, float]]] = {name: [] for name in graph.outputs}
    distances: dict[str, list[tuple[float, float]]] = {name: [] for name in graph.outputs}
    # The worst of more runs is lower, so only small outputs take part in the later ones.
    for names in [set(graph.outputs), *[small] * (_RUNS - 1 if small else 0)]:
        for sample, plain in zip(samples, plains, strict=True):
            outputs = _disturbed(graph, list(sample.inputs.values()), rounding, generator)
            for name in names:
                spreads[name].append(powers(as_array(plain[name]), as_array(outputs[name])))
                if sample.original:
                    distances[name].append(powers(as_array(sample.original[name]), as_array(outputs[name])))

    def size(name: str) -> str:
        noises = np.reshape([noise for _, noise in spreads[name]], (-1, len(samples)))
        varies = (noises.max(0) > noises.min(0) * 10 ** (_STEADY_DB / 10)).any()
        return "few" if varies or name in few_values else "many"

    return {
        name: _tolerance(ref.dtype.is_floating_point, size(name), spreads[name], distances[name])
        for name, ref in graph.outputs.items()
    }


def _tolerance(
    is_float: bool, size: str, spreads: list[tuple[float, float]], distances: list[tuple[float, float]]
) -> Tolerance:
    noise = float(np.mean([noise for _, noise in spreads]))
    if noise == 0:
        return Tolerance(FLOAT_FLOOR_DB if is_float else None)
    worst = min(decibels(signal, own if size == "many" else noise) for signal, own in spreads)
    floor = round(min(max(worst - _MARGIN_TO_EXPECTED_DB[size], _LOWEST_FLOOR_DB), FLOAT_FLOOR_DB), 1)
    if not distances:
        return Tolerance(floor)
    distance = decibels(*np.sum(distances, axis=0)) - _MARGIN_TO_ORIGINAL_DB[size]
    return Tolerance(floor, round(min(distance, FLOAT_FLOOR_DB), 1) if math.isfinite(distance) else None)


def _disturbed(
    graph: Graph, inputs: Sequence[torch.Tensor], rounding: set[Node], generator: torch.Generator
) -> Outputs:
    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        if node not in rounding:
            return call(node, args, kwargs)
        if node.op.overloadpacket in QUANTIZE:
            x, (step, _) = args[0], quantization_step(node, args)
            noise = torch.randn(x.shape, generator=generator) * step * _DITHER_STEPS
            return call(node, (x + noise.to(x.dtype), *args[1:]), kwargs)
        first, *rest = call(node, args, kwargs)
        noise = (torch.rand(first.shape, generator=generator) - 0.5) * torch.finfo(first.dtype).eps
        changed = (first.float() * (1 + noise)).to(first.dtype)
        return [torch.where(changed.float().isfinite(), changed, first), *rest]

    return run(graph, inputs, execute)
