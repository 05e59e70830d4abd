"""The steps of a conversion, in memory. `compiler.convert` and the pipeline's stages both run these."""

import difflib
from pathlib import Path

import msgspec

from compiler.devices.host import with_host_program
from compiler.devices.npus import compiled_for_npu
from compiler.errors import InputError
from compiler.frontend.buckets import with_proved_padding
from compiler.frontend.prequantized import capture_as_given
from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph, is_static
from compiler.graph.passes.padded_outputs import as_captured
from compiler.graph.program import Program
from compiler.graph.ranges import annotate_index_ranges
from compiler.graph.slicing import activations, subgraph
from compiler.lowering.plan import Plan
from compiler.lowering.registry import RULES
from compiler.quantize.plans import apply_plan, make_plan
from compiler.quantize.rotation.rewriting import rotated
from compiler.spec.manifest import Lowered
from compiler.spec.model_facts import ModelFacts
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify import references
from compiler.verify.duration import multiplications
from compiler.verify.exported import Exported, Sample
from compiler.verify.integer_rules import check_rules
from compiler.verify.programs import deploy as deploy
from compiler.verify.programs import verify as verify


def capture_program(program: Program) -> Graph:
    graph = capture_as_given(program, RULES)
    annotate_index_ranges(graph)
    return graph


def quantize(subject: Subject, variant: Variant, resume: Path | None = None) -> Plan | None:
    quantizes = RECIPES[variant.recipe.name].quantizes
    return make_plan(capture_program(subject.calibration_program), subject, variant, resume) if quantizes else None


def export(subject: Subject, plan: Plan | None, thorough: bool = True) -> Exported:
    """Captures the subject's programs, applies the plan, and computes their samples.

    Without `thorough`, the one sample is the example itself, which is enough for a bundle that is not verified.
    """
    captured = {program.name: capture_program(program) for program in subject.programs}
    buckets = with_proved_padding(subject.facts.buckets, subject.programs, captured, capture_program)
    programs = [as_captured(program, captured[program.name]) for program in subject.programs]
    if plan is not None:
        captured = {name: rotated(graph, plan.rotations) for name, graph in captured.items()}
    graphs = captured if plan is None else apply_plan(plan, captured)
    samples = references.samples_of(programs, captured, None if plan is None else graphs, thorough)
    rules = {}
    if plan is not None and plan.integer is not None and thorough:
        rules = {name: check_rules(graph, plan, samples[name]) for name, graph in captured.items()}
    roles = {program.name: program.role for program in subject.programs}
    if (parts := with_host_program(graphs, plan)) is not graphs:
        roles |= dict.fromkeys(parts.keys() - graphs.keys(), "host")
        graphs, samples = parts, references.chained_samples(parts, *samples.values())
    return Exported(
        graphs=graphs,
        samples=samples,
        tolerances={name: references.tolerances(graph, samples[name]) for name, graph in graphs.items()},
        model=msgspec.structs.replace(subject.facts, buckets=buckets),
        quantization=plan.report if plan else None,
        warnings=subject.warnings + (plan.warnings if plan else []),
        roles=roles,
        multiplications={name: multiplications(graph) for name, graph in captured.items()},
        integer_rules=rules,
        owner_answer=subject.owner_answer(),
        save_files=subject.save_files,
    )


def lower(exported: Exported, variant: Variant, folder: Path) -> Lowered:
    return compiled_for_npu(write_programs(exported.graphs, variant, folder), variant, folder)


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
