"""A StableHLO program's files: a versioned portable artifact, and its text."""

from pathlib import Path
from typing import Any

from compiler.errors import UnsupportedError
from compiler.primitives.value import Function
from compiler.spec.targets import StablehloSection
from compiler.targets import mlir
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
        if not (distinct and write_spliced(serialize(module, section.version), stand_ins.weights, file)):
            module = emitter(function).module()
            mlir.write_text(module, folder / f"{name}.mlir")
            file.write(serialize(module, section.version))
    return {"file": f"{name}.mlirbc", "mlir": f"{name}.mlirbc", "ops": ops}


def serialize(module: Any, version: str) -> bytes:
    """This changes the module, so it comes last."""
    try:
        return mlir.stablehlo.serialize_portable_artifact(module, version)
    except ValueError as error:
        low, high = mlir.stablehlo.get_minimum_version(), mlir.stablehlo.get_current_version()
        raise UnsupportedError(
            f"the program cannot be written as StableHLO {version}. Set `stablehlo.version` between {low} and "
            f"{high}, and new enough for its ops."
        ) from error


def deserialize(data: bytes) -> Any:
    return mlir.stablehlo.deserialize_portable_artifact(mlir.new_context(), data)
