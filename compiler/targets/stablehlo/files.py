"""A StableHLO program's files: a versioned portable artifact, and its text."""

from pathlib import Path
from typing import Any

from compiler.primitives.value import Function
from compiler.runtime import mlir
from compiler.spec.targets import StablehloSection
from compiler.targets.stablehlo.emitter import StablehloEmitter
from compiler.targets.stablehlo.quantized_types import TypedEmitter
from compiler.targets.stablehlo.splicing import StandIns, write_spliced


def write(function: Function, name: str, folder: Path, section: StablehloSection) -> dict[str, Any]:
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
