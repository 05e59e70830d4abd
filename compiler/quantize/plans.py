"""Make and apply the plan of any recipe."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from compiler.formats.matrices import require_supported
from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph
from compiler.lowering.integer.canonical import is_quantized
from compiler.lowering.plan import Plan
from compiler.quantize import rewrite, rotation_choice
from compiler.quantize.integer import rewrite as integer_rewrite
from compiler.quantize.integer.planner import IntegerPlanner
from compiler.quantize.planner import Planner
from compiler.quantize.rotation.rewriting import places_in, rotated
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


def make_plan(graph: Graph, subject: Subject, variant: Variant, resume: Path | None = None) -> Plan:
    """Work in progress is kept in the folder `resume`, from which a later call goes on."""
    with tempfile.TemporaryDirectory(prefix="hf2mlir-") if resume is None else nullcontext(resume) as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return _planner(graph, subject, variant, Path(folder)).plan()


def _planner(graph: Graph, subject: Subject, variant: Variant, folder: Path) -> Planner:
    """The planner for the graph, after the rotations that lower its loss."""
    recipe, data = RECIPES[variant.recipe.name], subject.data()
    kind = IntegerPlanner if recipe.integer_only else Planner
    if not (recipe.rotates and variant.recipe.rotate) or is_quantized(graph):
        return kind(graph, data, variant, folder, {})
    places = places_in(graph)
    rotations = rotation_choice.for_weights(places, require_supported(recipe), subject.facts.generation is not None)
    planner = kind(rotated(graph, rotations), data, variant, folder, rotations)
    if more := rotation_choice.for_inputs(places, planner.fits_if_hard(), rotations):
        planner = kind(rotated(graph, rotations | more), data, variant, folder, rotations | more)
    return planner


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    """Quantizes float graphs by the plan. They must have the plan's rotations already."""
    return (rewrite if plan.integer is None else integer_rewrite).apply_plan(plan, graphs)
