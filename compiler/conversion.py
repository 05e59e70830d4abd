"""The steps of a conversion, in memory. `compiler.convert` and the pipeline's stages both run these."""

import difflib
from functools import partial
from pathlib import Path

import torch

from compiler.errors import InputError
from compiler.frontend.prequantized import capture_as_given
from compiler.frontend.subject import Subject
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, is_static
from compiler.graph.program import Outputs, Program
from compiler.graph.ranges import annotate_index_ranges
from compiler.graph.slicing import activations, subgraph
from compiler.lowering.registry import RULES
from compiler.primitives.simulation import real_values
from compiler.quantize.plan import Plan
from compiler.recipes.integer.host import with_host_program
from compiler.recipes.integer.rewrite import simulate
from compiler.recipes.planner import apply_plan, make_plan
from compiler.spec.model_facts import ModelFacts
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.verify import references
from compiler.verify.duration import multiplications
from compiler.verify.exported import Exported, Sample
from compiler.verify.programs import verify as verify


def capture_program(program: Program) -> Graph:
    graph = capture_as_given(program, RULES)
    annotate_index_ranges(graph)
    return graph


def quantize(subject: Subject, variant: Variant, resume: Path | None = None) -> Plan | None:
    quantizes = RECIPES[variant.recipe.name].quantizes
    return make_plan(capture_program(subject.probe), subject, variant, resume) if quantizes else None


def export(subject: Subject, plan: Plan | None, thorough: bool = True) -> Exported:
    """Without `thorough`, the one sample is the example itself, which is enough for a bundle that is not verified."""
    captured = {program.name: capture_program(program) for program in subject.programs}
    graphs = captured if plan is None else apply_plan(plan, captured)
    samples: dict[str, list[Sample]] = {}
    for program in subject.programs:
        name, graph = program.name, graphs[program.name]
        if not thorough:
            calls = [program.example]
        elif plan is not None and program.steps is not None:
            first = list(samples.values())[-1][0]
            calls = program.steps(
                partial(_run_with, graph),
                tuple(first.inputs.values()),
                real_values(graphs[list(samples)[-1]], first.expected),
            )
        else:
            calls = program.samples()
        samples[name] = references.eager_samples(program, calls)
        if plan is not None:
            references.require_faithful(captured[name], samples[name][0])
            samples[name] = references.quantized_samples(graph, samples[name])
    if (parts := with_host_program(graphs, plan)) is not graphs:
        graphs, samples = parts, _chained_samples(parts, *samples.values())
    tolerances = {name: references.tolerances(graph, samples[name]) for name, graph in graphs.items()}
    report, warnings = (plan.report, subject.warnings + plan.warnings) if plan else (None, subject.warnings)
    work = {name: multiplications(graph) for name, graph in captured.items()}
    return Exported(
        tolerances, subject.facts, report, warnings, work, graphs=graphs, samples=samples, save_files=subject.save_files
    )


def _chained_samples(graphs: dict[str, Graph], whole: list[Sample]) -> dict[str, list[Sample]]:
    """Of programs that are run in turn, each on the model's inputs and the outputs of those before it."""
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


def _run_with(graph: Graph, *inputs: torch.Tensor) -> Outputs:
    return simulate(graph, inputs)


def extract(whole: Exported, module: str) -> Exported:
    """One sub-module of the first program that has it, with the activations that it sees there as its samples."""
    for name, graph in whole.graphs.items():
        chosen = [node for node in graph.nodes if f"{node.origin.module}.".startswith(f"{module}.")]
        part = subgraph(graph, chosen)
        if not part.outputs:
            continue
        if not all(is_static(ref.shape) for ref in part.inputs.values()):
            raise InputError("a sub-module cannot be taken from a program with symbolic sizes. Use a static bundle.")
        samples = []
        for sample in whole.samples[name]:
            tensors = activations(graph, list(sample.inputs.values()), [*part.inputs.values(), *part.outputs.values()])
            named = dict(zip([*part.inputs, *part.outputs], tensors, strict=True))
            samples.append(Sample({key: named[key] for key in part.inputs}, {key: named[key] for key in part.outputs}))
        part.bounds = {}
        annotate_index_ranges(part)
        tolerances, model = (
            references.tolerances(part, samples),
            ModelFacts(module=module, license=whole.model.license or None),
        )
        return Exported({"main": tolerances}, model, graphs={"main": part}, samples={"main": samples})
    raise InputError(f"no op comes from the module {module!r}. {_suggest_module(whole, module)}")


def _suggest_module(whole: Exported, module: str) -> str:
    paths = {node.origin.module for graph in whole.graphs.values() for node in graph.nodes}
    paths |= {path.rsplit(".", cut)[0] for path in paths for cut in range(path.count(".") + 1)}
    nearest = difflib.get_close_matches(module, sorted(filter(None, paths)), n=3, cutoff=0)
    return f"The nearest are {', '.join(nearest)}." if nearest else "The model has no sub-modules."
