"""Make and apply the plan of any recipe."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph
from compiler.lowering.plan import Plan
from compiler.quantize import rewrite
from compiler.quantize.integer import rewrite as integer_rewrite
from compiler.quantize.integer.planner import IntegerPlanner
from compiler.quantize.planner import Planner
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


def make_plan(graph: Graph, subject: Subject, variant: Variant, resume: Path | None = None) -> Plan:
    """Work in progress is kept in the folder `resume`, from which a later call goes on."""
    planner = IntegerPlanner if RECIPES[variant.recipe.name].integer_only else Planner
    with tempfile.TemporaryDirectory(prefix="hf2mlir-") if resume is None else nullcontext(resume) as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return planner(graph, subject.data(), variant, Path(folder)).plan()


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    return (rewrite if plan.integer is None else integer_rewrite).apply_plan(plan, graphs)
