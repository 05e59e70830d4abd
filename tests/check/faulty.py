"""A compiler with one bug, for `--runner`: it changes the ops that `FAULT` names, and runs the reference runtime.

`FAULT` is "<op> <fault> <text in the op's location>".
"""

import os
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

from compiler.runtime import mlir
from compiler.runtime.manifests import read_manifest
from compiler.runtime.runners import open_program
from compiler.targets.tosa.files import write_flatbuffer

ir = mlir.ir


def _emit(name, kind, *operands, **attributes):
    attributes = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
    return ir.Operation.create(name, [kind], list(operands), attributes).result


def _splat(like, number):
    if like.owner.name.startswith("stablehlo."):
        return _emit("stablehlo.constant", like.type, value=f"dense<{number}> : {like.type}")
    return _emit("tosa.const", like.type, values=f"dense<{number}> : {like.type}")


def _reversed(y):
    axis = max((axis for axis, size in enumerate(y.type.shape) if size > 1), default=None)
    if axis is None:
        return y
    if y.owner.name.startswith("stablehlo."):
        return _emit("stablehlo.reverse", y.type, y, dimensions=f"array<i64: {axis}>")
    return _emit("tosa.reverse", y.type, y, axis=f"{axis} : i32")


def _scaled(y):
    """By a fifth of a percent."""
    if not isinstance(y.type.element_type, ir.FloatType):
        return y
    if y.owner.name.startswith("stablehlo."):
        return _emit("stablehlo.multiply", y.type, y, _splat(y, 1.002))
    shift = _emit("tosa.const", ir.Type.parse("tensor<1xi8>"), values="dense<0> : tensor<1xi8>")
    return _emit("tosa.mul", y.type, y, _splat(y, 1.002), shift)


def _plus_one(y):
    if str(y.type.element_type) not in ("i32", "f32"):
        return y
    one = _splat(y, "1" if str(y.type.element_type) == "i32" else "1.0")
    return _emit(f"{y.owner.name.partition('.')[0]}.add", y.type, y, one)


def _fused(y):
    """Wrong only where it can be fused with what comes before it, which an output cannot."""
    uses = [use.owner.name for operand in y.owner.operands for use in operand.uses]
    has_producer = any(isinstance(x, ir.OpResult) and len(x.owner.operands) for x in y.owner.operands)
    return _plus_one(y) if has_producer and "func.return" not in uses else y


def _crash(y):
    os.abort()


def _refuse(y):
    raise NotImplementedError(f"no kernel for {y.owner.name}")


FAULTS = {"reversed": _reversed, "scaled": _scaled, "plus_one": _plus_one, "fused": _fused}
FAULTS |= {"crash": _crash, "refuse": _refuse}


def runner(folder, program):
    name, fault, place = [*os.environ["FAULT"].split(" "), ""][:3]
    manifest = read_manifest(folder)
    spec = next(each for each in manifest.programs if each.name == program["name"])
    module = mlir.read(folder / spec.mlir, manifest)
    ops = [view.operation for view in mlir.main_of(module).regions[0].blocks[0].operations]
    with module.context, ir.Location.unknown():
        for op, following in pairwise(ops):
            if op.name == name and place in str(op.location):
                uses = [(use.owner, use.operand_number) for use in op.result.uses]
                with ir.InsertionPoint(following):
                    wrong = FAULTS[fault](op.result)
                for user, position in uses:
                    user.operands[position] = wrong

    scratch = tempfile.TemporaryDirectory()
    changed = Path(scratch.name)
    if manifest.stablehlo:
        (changed / spec.mlir).write_bytes(mlir.serialize(module, manifest.stablehlo.version))
    else:
        mlir.write_bytecode(module, changed / spec.mlir)
        write_flatbuffer(changed / spec.mlir, manifest.tosa)
    if spec.weights:
        shutil.copy(folder / spec.weights.file, changed)
    runtime = open_program(changed, manifest, spec)
    return lambda arrays, files=scratch: runtime(arrays[: len(spec.inputs)])
