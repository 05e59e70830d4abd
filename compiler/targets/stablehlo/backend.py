"""How StableHLO programs are lowered and written."""

from collections.abc import Sequence

from compiler.graph.ir import Graph
from compiler.lowering.walker import Walker
from compiler.primitives.value import Function
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION, StablehloSection
from compiler.spec.variant import Variant
from compiler.targets.programs import PrimitiveBackend
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.files import write
from compiler.targets.stablehlo.quantized_types import TypedBuilder
from compiler.targets.stablehlo.quantized_walker import TypedWalker


def _lower(graph: Graph, variant: Variant) -> Function:
    walker = TypedWalker(TypedBuilder()) if variant.target.quantized_types else Walker(StablehloBuilder())
    return walker.lower(graph)


def _section(functions: Sequence[Function], variant: Variant) -> StablehloSection:
    choice = variant.target
    return StablehloSection(choice.stablehlo_version or DEFAULT_STABLEHLO_VERSION, choice.quantized_types)


STABLEHLO = PrimitiveBackend(_lower, _section, write)
