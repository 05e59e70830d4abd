"""A StableHLO program's files: a versioned portable artifact, and its text."""

from pathlib import Path
from typing import Any

from compiler.errors import UnsupportedError
from compiler.targets import mlir
from compiler.targets.stablehlo.emitter import StablehloEmitter
from compiler.targets.stablehlo.quantized_types import TypedEmitter
from compiler.targets.value import Function


def write(function: Function, name: str, folder: Path, section: dict[str, Any]) -> dict[str, Any]:
    module = (TypedEmitter if section["quantized_types"] else StablehloEmitter)(function).module()
    mlir.write_text(module, folder / f"{name}.mlir")
    ops = mlir.count_ops(module)
    (folder / f"{name}.mlirbc").write_bytes(serialize(module, section["version"]))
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
