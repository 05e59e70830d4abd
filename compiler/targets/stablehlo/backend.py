"""How StableHLO programs are lowered and written."""

from collections.abc import Sequence
from pathlib import Path

from compiler.graph.ir import Graph
from compiler.primitives.value import Function
from compiler.runtime import mlir
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION, StablehloSection
from compiler.spec.variant import Variant
from compiler.targets.programs import PrimitiveBackend, ProgramFiles
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.chosen_experts import split_expert_products
from compiler.targets.stablehlo.composites import CompositeWalker, TypedCompositeWalker
from compiler.targets.stablehlo.emitter import StablehloEmitter
from compiler.targets.stablehlo.filled_attention import FilledAttentionWalker
from compiler.targets.stablehlo.quantized_types import TypedBuilder, TypedEmitter, TypedWalker
from compiler.targets.stablehlo.splicing import StandIns, write_spliced
from compiler.targets.stablehlo.weight_forms import tune_products


def _lower(graph: Graph, variant: Variant) -> Function:
    walker, typed_walker = (
        (CompositeWalker, TypedCompositeWalker) if variant.target.composites else (FilledAttentionWalker, TypedWalker)
    )
    return (typed_walker(TypedBuilder()) if variant.target.quantized_types else walker(StablehloBuilder())).lower(graph)


def _tune(functions: Sequence[Function], variant: Variant, external: bool) -> None:
    if not variant.target.quantized_types:  # those are for a compiler that has its own kernels
        tune_products(functions, external)
        split_expert_products(functions)


def _section(functions: Sequence[Function], variant: Variant) -> StablehloSection:
    choice = variant.target
    return StablehloSection(choice.stablehlo_version or DEFAULT_STABLEHLO_VERSION, choice.quantized_types)


def write(function: Function, name: str, folder: Path, section: StablehloSection) -> ProgramFiles:
    emitter = TypedEmitter if section.quantized_types else StablehloEmitter
    stand_ins = StandIns()
    module = emitter(function).module(stand_ins.splat)
    ops = mlir.count_ops(module)
    with (folder / f"{name}.mlirbc").open("wb") as file:
        mlir.write_text(module, folder / f"{name}.mlir", stand_ins.attributes)
        distinct = stand_ins.are_distinct(module)
        if not (distinct and write_spliced(mlir.serialize(module, section.version), stand_ins.weights, file)):
            module = emitter(function).module()
            mlir.write_text(module, folder / f"{name}.mlir")
            file.write(mlir.serialize(module, section.version))
    return {"file": f"{name}.mlirbc", "mlir": f"{name}.mlirbc", "ops": ops}


STABLEHLO = PrimitiveBackend(_lower, write, _section, tune=_tune, stores_shared_weights_once=True)
