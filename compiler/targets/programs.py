"""From graphs to a target's files."""

from pathlib import Path
from typing import Any

from compiler.errors import UnsupportedError
from compiler.graph.batch_norms import without_batch_norms
from compiler.graph.ir import Graph
from compiler.lowering.qdq_fusion import FusingWalker
from compiler.primitives.value import Function, Value
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION
from compiler.spec.variant import Variant
from compiler.targets import weights
from compiler.targets.linalg import files as linalg_files
from compiler.targets.linalg.builder import LinalgBuilder
from compiler.targets.stablehlo import files as stablehlo_files
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.quantized_types import TypedBuilder
from compiler.targets.stablehlo.quantized_walker import TypedWalker
from compiler.targets.tosa import files as tosa_files
from compiler.targets.tosa.builder import TosaBuilder


def write_programs(graphs: dict[str, Graph], variant: Variant, folder: Path) -> dict[str, Any]:
    """Write every program's files. Gives the manifest's "target", its section for that target, and "programs"."""
    functions = {name: _lower(graph, variant) for name, graph in graphs.items()}
    external = _wants_external_weights(list(functions.values()), variant)
    if external:
        weights.move_outside(list(functions.values()), folder)
    if variant.target.name == "tosa":
        section, write = tosa_files.requirements(list(functions.values()), variant), tosa_files.write
    elif variant.target.name == "linalg":
        section, write = {"dialects": list(linalg_files.DIALECTS)}, linalg_files.write
    else:
        section = {
            "version": variant.target.stablehlo_version or DEFAULT_STABLEHLO_VERSION,
            "quantized_types": variant.target.quantized_types,
        }
        write = stablehlo_files.write

    programs = []
    for name, function in functions.items():
        program = {"name": name, **write(function, name, folder, section), **_signature(function, graphs[name])}
        program["bytes"] = (folder / program["file"]).stat().st_size
        if external:
            program["weights"] = {"file": weights.FILE_NAME, "names": list(function.weights)}
            program["bytes"] += weights.weight_bytes(function)
        programs.append(program)
    return {"target": variant.target.name, variant.target.name: section, "programs": programs}


def _lower(graph: Graph, variant: Variant) -> Function:
    graph = without_batch_norms(graph)
    if variant.target.name == "tosa":
        return FusingWalker(TosaBuilder(), has_tables=True).lower(graph)
    if variant.target.name == "linalg":
        return FusingWalker(LinalgBuilder()).lower(graph)
    return (TypedWalker(TypedBuilder()) if variant.target.quantized_types else FusingWalker(StablehloBuilder())).lower(
        graph
    )


def _wants_external_weights(functions: list[Function], variant: Variant) -> bool:
    too_large = max(map(weights.weight_bytes, functions)) >= weights.EMBEDDED_LIMIT
    if too_large and variant.target.weights == "embedded" and variant.target.name == "tosa":
        raise UnsupportedError("the weights reach 2 GiB, which a TOSA flatbuffer cannot hold. Use `weights: external`.")
    return variant.target.weights == "external" or (too_large and variant.target.weights is None)


def _signature(function: Function, graph: Graph) -> dict[str, Any]:
    def describe(name: str, value: Value) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        dtype = str(value.dtype).removeprefix("torch.")
        return {"name": name, "dtype": dtype, "shape": shape, **graph.annotations.get(name, {})}

    signature: dict[str, Any] = {
        "inputs": [describe(*item) for item in function.inputs.items()],
        "outputs": [describe(*item) for item in function.outputs.items()],
    }
    if graph.bounds:
        signature["symbols"] = {name: {"min": low, "max": high} for name, (low, high) in graph.bounds.items()}
    return signature
