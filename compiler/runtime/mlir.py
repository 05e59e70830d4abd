"""The MLIR Python bindings. They come from the torch-mlir wheel, and this is the only module that knows it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_mlir import ir, passmanager
from torch_mlir._mlir_libs import _stablehlo as stablehlo

from compiler.errors import UnsupportedError
from compiler.spec.manifest import OpCount

__all__ = ["ir", "stablehlo"]

stablehlo.register_stablehlo_passes()

_ELIDE_ABOVE = 16


def new_context() -> Any:
    context = ir.Context()
    context.enable_multithreading(False)  # stages are forked, and a thread pool does not survive that
    stablehlo.register_dialect(context)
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
            if len(op.results):
                takes_type = len(op.operands) and not op.name.endswith(".select")
                tensor = (op.operands if takes_type else op.results)[0].type
                counts[op.name, str(tensor.element_type) if hasattr(tensor, "element_type") else "shape"] += 1
    return [OpCount(op, element, count) for (op, element), count in sorted(counts.items())]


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
