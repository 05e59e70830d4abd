"""Make and apply the plan of any recipe."""

from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph
from compiler.quantize import rewrite
from compiler.quantize.plan import Plan
from compiler.recipes.integer import rewrite as integer_rewrite
from compiler.recipes.integer.planner import IntegerPlanner
from compiler.recipes.planning import Planner
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


def make_plan(graph: Graph, subject: Subject, variant: Variant) -> Plan:
    planner = IntegerPlanner if RECIPES[variant.recipe.name].integer_only else Planner
    return planner(graph, subject.data(), variant).plan()


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    return (rewrite if plan.integer is None else integer_rewrite).apply_plan(plan, graphs)
