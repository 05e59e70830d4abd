"""How linalg programs are made: as StableHLO, which its own passes convert."""

import re
from pathlib import Path
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import Origin, is_static
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.lowering.walker import Walker
from compiler.primitives.primitive import P, handles
from compiler.primitives.sorting import ComparingBuilder
from compiler.primitives.value import Function, Value
from compiler.runtime import mlir
from compiler.spec.targets import LinalgSection
from compiler.targets.mlir import ELEMENT_TYPES, Attributes
from compiler.targets.programs import PrimitiveBackend, ProgramFiles
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.emitter import StablehloEmitter
from compiler.targets.stablehlo.weight_forms import tune_products

DIALECTS = ("linalg", "tensor", "arith", "math", "scf")
_PASSES = ["stablehlo-legalize-to-linalg", "canonicalize", "cse"]


class LinalgBuilder(ComparingBuilder, StablehloBuilder):
    """The conversion leaves scatters and sorts behind, so they are done by comparing, as for TOSA."""

    title = "linalg"

    def legalize(self, value: Value) -> Value | None:
        if not is_static(value.shape):
            raise Refusal("linalg programs have no symbolic sizes")
        return super().legalize(value)

    @handles(P.PUT)
    def _write(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Value:
        if combine is not None or indices.shape != (1, 1):
            return ComparingBuilder._put(self, value, x, indices, rows, combine)
        return self.node(P.SCATTER_ROWS, [x, self.reshape(indices, (1,)), rows], x.shape, x.dtype, combine=None)

    @handles(P.CONVOLUTION)
    def _convolution(self, value: Value, x: Value, kernel: Value, **attributes: Any) -> Value | None:
        """The conversion of a grouped convolution takes its operands to have the result's type."""
        if attributes["groups"] == 1 or x.dtype == value.dtype:
            return None
        wide = [self.cast(operand, value.dtype) for operand in (x, kernel)]
        return self.node(P.CONVOLUTION, wide, value.shape, value.dtype, **attributes)

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        if x.dtype != torch.uint8:
            return None
        return self.cast(self.node(P.CAST_SIGNED, [x], x.shape, torch.int32) & 255, value.dtype)


class _SignlessEmitter(StablehloEmitter):
    """Linalg has no unsigned types, so uint8 is held in an i8."""

    element_types = ELEMENT_TYPES | {torch.uint8: "i8"}

    def naming(self, name: str) -> Attributes:
        return {}

    @handles(P.BARRIER)
    def emit_barrier(self, value: Value, x: Value) -> Any:
        return self.get(x)

    @handles(P.CAST_SIGNED)
    def emit_cast_signed(self, value: Value, x: Value) -> Any:
        return self.hlo("convert", value, x)


def write(function: Function, name: str, folder: Path, section: LinalgSection) -> ProgramFiles:
    module = _SignlessEmitter(function).module()
    try:
        mlir.run_passes(module, _PASSES)
    except mlir.ir.MLIRError as error:
        raise UnsupportedError(
            f"StableHLO's passes cannot convert the program to linalg: {str(error)[:600]}\nUse the stablehlo target."
        ) from None
    refuse_leftovers(module)
    mlir.write_text(module, folder / f"{name}.mlir")
    mlir.write_bytecode(module, folder / f"{name}.mlirbc")
    return {"file": f"{name}.mlirbc", "mlir": f"{name}.mlirbc", "ops": mlir.count_ops(module)}


def refuse_leftovers(module: Any) -> None:
    """The conversion says nothing of the ops that it has no pattern for."""
    problems = []

    def visit(op: Any) -> Any:
        if op.name == "builtin.module" or op.name.partition(".")[0] in ("func", *DIALECTS):
            return mlir.ir.WalkResult.ADVANCE
        path = re.match(r'loc\("([^"]*)"[()]', str(op.location))
        problems.append(Problem(op.name, Origin(path[1] if path else ""), "the conversion to linalg leaves it behind"))
        return mlir.ir.WalkResult.SKIP

    module.operation.walk(visit, mlir.ir.WalkOrder.PRE_ORDER)
    if problems:
        raise unsupported(problems, "cannot be lowered to linalg")


LINALG = PrimitiveBackend(
    lower=lambda graph, variant: Walker(LinalgBuilder()).lower(graph),
    tune=lambda functions, variant, external: tune_products(functions, external),
    section=lambda functions, variant: LinalgSection(list(DIALECTS)),
    write=write,
)
