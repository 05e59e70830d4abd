"""The code that an NPU's `Device` names: its profile, its builder and its compiler."""

from pathlib import Path
from pkgutil import resolve_name

from compiler.graph.ir import Graph
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.profile import Profile
from compiler.lowering.plan import Plan
from compiler.spec.devices import HOST, npu_named
from compiler.spec.manifest import Lowered
from compiler.spec.variant import Variant


def profile_of(npu: str | None) -> Profile:
    device = npu_named(npu)
    return resolve_name(device.profile)(device.name)


def builder_for(graph: Graph, plan: Plan) -> IntegerBuilder:
    assert plan.integer is not None
    npu = plan.integer.device
    return resolve_name(npu_named(npu).builder)(profile_of(npu), plan.integer.extensions, graph)


def compiled_for_npu(lowered: Lowered, variant: Variant, folder: Path) -> Lowered:
    """Adds the file that the NPU loads to each program in `folder`, if the variant's device has a compiler."""
    if (compiler := npu_named(variant.recipe.npu).compiler) is None:
        return lowered
    compile_program = resolve_name(compiler)
    programs = [
        program if program.name == HOST else program.but(npu=compile_program(program, lowered, variant, folder))
        for program in lowered.programs
    ]
    return lowered.but(programs=programs)
