"""The MLIR Python bindings. They come from the torch-mlir wheel, and this is the only module that knows it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_mlir import ir, passmanager
from torch_mlir._mlir_libs import _stablehlo as stablehlo
from torch_mlir._mlir_libs import _torchMlir

from compiler.errors import UnsupportedError
from compiler.spec.manifest import ELEMENT_TYPES, Lowered, OpCount

__all__ = ["ir", "stablehlo"]

stablehlo.register_stablehlo_passes()

_ELIDE_ABOVE = 16
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(.*)\],(.+)>")
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}


def new_context() -> Any:
    context = ir.Context()
    context.enable_multithreading(False)  # stages are forked, and a thread pool does not survive that
    stablehlo.register_dialect(context)
    _torchMlir.register_dialect(context)
    return context


def run_passes(module: Any, passes: Sequence[str]) -> None:
    with module.context:
        passmanager.PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def write_bytecode(module: Any, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.write_bytecode(file)


def write_text(module: Any, path: Path, stand_ins: Sequence[Any] = ()) -> None:
    """The program for reading: large constants elided, and each op followed by the module that it came from."""
    elide = {"large_elements_limit": _ELIDE_ABOVE, "large_resource_limit": _ELIDE_ABOVE}
    text = module.operation.get_asm(**elide, enable_debug_info=True, use_local_scope=True)
    for attribute in stand_ins:
        text = text.replace(str(attribute), f"dense_resource<__elided__> : {attribute.type}")
    path.write_text(text.replace(" loc(unknown)", ""), encoding="utf-8")


def count_ops(module: Any) -> list[OpCount]:
    """Each op's count by the element type that it works on: its first operand's, or failing that its result's."""
    counts: Counter[tuple[str, str]] = Counter()
    for function in module.body.operations:
        for view in function.regions[0].blocks[0].operations:
            op = view.operation
            if not len(op.results) or op.name.startswith(("torch.constant.", "torch.prim.")):  # an op's options
                continue
            takes_type = len(op.operands) and not op.name.endswith(".select")
            tensor = _parts((op.operands if takes_type else op.results)[0].type)
            if tensor is None and op.name.startswith("torch."):
                tensor = _parts(op.results[0].type)
            counts[op.name, tensor[1] if tensor else "shape"] += 1
    return [OpCount(op, element, count) for (op, element), count in sorted(counts.items())]


def tensor_type(kind: Any) -> tuple[list[int | None], str] | None:
    """The shape, with None for a symbolic size, and the NumPy dtype. None unless a program's input can have it."""
    parts = _parts(kind)
    return (parts[0], _DTYPES[parts[1]]) if parts and parts[1] in _DTYPES else None


def _parts(kind: Any) -> tuple[list[int | None], str] | None:
    if isinstance(kind, ir.RankedTensorType):
        return [size if size >= 0 else None for size in kind.shape], str(kind.element_type)
    if found := _TORCH_TENSOR.fullmatch(str(kind)):
        return [int(size) if size.isdigit() else None for size in found[1].split(",") if size], found[2].lstrip("s")
    return None


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def ops_in(root: Any) -> list[Any]:
    """The op or module, and every op inside it."""
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def read(path: Path, lowered: Lowered) -> Any:
    """A program's MLIR bytecode as a module."""
    return deserialize(path.read_bytes()) if lowered.stablehlo else ir.Module.parseFile(str(path), new_context())


def serialize(module: Any, version: str) -> bytes:
    """A portable StableHLO artifact. This changes the module, so it comes last."""
    try:
        return stablehlo.serialize_portable_artifact(module, version)
    except ValueError as error:
        low, high = stablehlo.get_minimum_version(), stablehlo.get_current_version()
        raise UnsupportedError(
            f"the program cannot be written as StableHLO {version}. Set `stablehlo.version` between {low} and "
            f"{high}, and new enough for its ops."
        ) from error


def deserialize(data: bytes) -> Any:
    return stablehlo.deserialize_portable_artifact(new_context(), data)
