"""A TOSA program's files: bytecode and text from MLIR, and the flatbuffer from Arm's `tosa-opt`."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import torch

from compiler.errors import UnsupportedError, VerificationError
from compiler.primitives.primitive import P
from compiler.primitives.value import Function, Value, in_order
from compiler.runtime import mlir
from compiler.spec.targets import TosaSection
from compiler.spec.variant import Variant
from compiler.targets.programs import ProgramFiles
from compiler.targets.tosa import flatbuffer
from compiler.targets.tosa.emitter import TosaEmitter

VERSION, LEVEL = "1.0", "8k"
_FLOAT_EXTENSIONS = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8e4m3", torch.float8_e5m2: "fp8e5m2"}
_NEED_INT16 = (P.TABLE, P.CLAMP, P.POOL2D, P.SCALED_CONV, P.SCALED_MATMUL)


def requirements(functions: Sequence[Function], variant: Variant) -> TosaSection:
    values = in_order(v for function in functions for v in (*function.inputs.values(), *function.outputs.values()))
    for value in values:  # the list grows by the bodies of its loops
        values += in_order(value.attributes["body"].outputs.values()) if value.kind == P.WHILE else []
    extensions = sorted({name for value in values for name in _extensions_of(value)})
    allowed = variant.target.tosa_extensions
    if allowed is not None and (lacking := set(extensions) - set(allowed)):
        raise UnsupportedError(
            f"the program needs the TOSA extension {', '.join(sorted(lacking))}, which `tosa.extensions` does not "
            "list. Add it if the device has it, or choose another recipe."
        )
    profiles = ["pro_int", "pro_fp"] if any(value.is_float for value in values) else ["pro_int"]
    return TosaSection(VERSION, profiles, LEVEL, extensions, variant.recipe.npu)


def _extensions_of(value: Value) -> list[str]:
    if value.kind == P.WHILE:
        return ["controlflow"]
    if value.kind in _NEED_INT16 and value.source.dtype == torch.int16:
        return ["int16"]
    return [_FLOAT_EXTENSIONS[value.dtype]] if value.dtype in _FLOAT_EXTENSIONS else []


def write(function: Function, name: str, folder: Path, section: TosaSection) -> ProgramFiles:
    emitter = TosaEmitter(function, is_integer_only="pro_fp" not in section.profiles)
    module = emitter.module()
    mlir.write_text(module, folder / f"{name}.mlir")
    ops = mlir.count_ops(module)
    skeleton = folder / f"{name}.skeleton"
    _write_skeleton(module, [result for result, _ in emitter.resources], skeleton)
    with ThreadPoolExecutor(1) as pool:  # both files hold every weight, so they are written side by side
        serialized = pool.submit(_serialize, skeleton, [words for _, words in emitter.resources], section)
        mlir.write_bytecode(module, folder / f"{name}.mlirbc")
        serialized.result()
    return ProgramFiles(file=f"{name}.tosa", mlir=f"{name}.mlirbc", ops=ops)


def _write_skeleton(module: Any, weights: Sequence[Any], path: Path) -> None:
    """The module with a marker in the place of each weight."""
    originals = [weight.owner.attributes["values"] for weight in weights]
    for index, weight in enumerate(weights):
        weight.owner.attributes["values"] = mlir.ir.DenseResourceElementsAttr.get_from_buffer(
            flatbuffer.marker(index), f"marker_{index}", weight.type, 8, context=module.context
        )
    mlir.write_bytecode(module, path)
    for weight, original in zip(weights, originals, strict=True):
        weight.owner.attributes["values"] = original


def _serialize(skeleton: Path, weights: Sequence[Any], section: TosaSection) -> None:
    flatbuffer.append_weights(write_flatbuffer(skeleton, section), weights)
    skeleton.unlink()


def write_flatbuffer(bytecode: Path, section: TosaSection) -> Path:
    path = bytecode.with_suffix(".tosa")
    serialize = f'--tosa-serialize=tosa-flatbuffer-filename="{path.name}" retain-graph-input-output-names'
    validate(bytecode, section, serialize)
    return path


def validate(bytecode: Path, section: TosaSection, *more_passes: str) -> None:
    """Run Arm's strict validator, the only tool that checks legality."""
    section = msgspec.convert(section, TosaSection, from_attributes=True)  # or a manifest's dict of it
    target = f"specification_version={section.version} level={section.level} profiles={','.join(section.profiles)}"
    if section.extensions:
        target += f" extensions={','.join(section.extensions)}"
    tool = metadata.distribution("tosa-tools").locate_file("tosa_tools/bin/tosa-opt")
    command = [str(tool), f"./{bytecode.name}", "--emit-bytecode", "-o", os.devnull]
    command += ["--elide-resource-data-from-bytecode"]
    command += ["--mlir-print-op-on-diagnostic=false", f"--tosa-attach-target={target}"]
    command += ["--tosa-validate=strict-op-spec-alignment", *more_passes]
    done = subprocess.run(command, cwd=bytecode.parent, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = done.stderr.strip()[:600] or f"it ended with status {done.returncode}"
        raise VerificationError(f"Arm's validator rejects the program: {reason}")
