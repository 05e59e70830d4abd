"""Make and apply the plan of any recipe."""

from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph
from compiler.quantize import rewrite
from compiler.quantize.plan import Plan
from compiler.recipes.planning import Planner
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


def make_plan(graph: Graph, subject: Subject, variant: Variant) -> Plan:
    planner = Planner
    if RECIPES[variant.recipe.name].integer_only:
        from compiler.recipes.integer.planner import IntegerPlanner

        planner = IntegerPlanner
    return planner(graph, subject.data(), variant).plan()


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    if plan.integer is None:
        return rewrite.apply_plan(plan, graphs)
    from compiler.recipes.integer import rewrite as integer_rewrite

    return integer_rewrite.apply_plan(plan, graphs)
