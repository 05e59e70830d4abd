"""From graphs to a target's files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from compiler.errors import UnsupportedError
from compiler.graph.batch_norms import without_batch_norms
from compiler.graph.ir import Graph
from compiler.primitives.value import Function, Value
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Variant
from compiler.targets import weights

Section = TypeVar("Section")


class Backend(Protocol):
    def write_programs(self, graphs: dict[str, Graph], variant: Variant, folder: Path) -> dict[str, Any]:
        """Write every program's files. Gives the manifest's "target", its section for that target, and "programs"."""

    def validate(self, bytecode: Path, section: Any) -> None:
        """Raises if the program is not legal."""


def backend_of(target: str) -> Backend:
    return resolve_name(TARGETS[target].backend)


def write_programs(graphs: dict[str, Graph], variant: Variant, folder: Path) -> dict[str, Any]:
    return backend_of(variant.target.name).write_programs(graphs, variant, folder)


@dataclass(frozen=True)
class PrimitiveBackend(Generic[Section]):
    """The backend of a target that is emitted from primitives."""

    lower: Callable[[Graph, Variant], Function]
    section: Callable[[Sequence[Function], Variant], Section]
    write: Callable[[Function, str, Path, Section], dict[str, Any]]
    # For rules beyond those of MLIR's verifier, which every module passes before it is written.
    validate: Callable[[Path, Section], None] = lambda bytecode, section: None
    # The kind of file that it writes, if that cannot hold 2 GiB.
    limited_file: str | None = None

    def write_programs(self, graphs: dict[str, Graph], variant: Variant, folder: Path) -> dict[str, Any]:
        functions = {name: self.lower(without_batch_norms(graph), variant) for name, graph in graphs.items()}
        external = self._wants_external_weights(list(functions.values()), variant.target.weights)
        if external:
            weights.move_outside(list(functions.values()), folder)
        section = self.section(list(functions.values()), variant)
        programs = []
        for name, function in functions.items():
            files = self.write(function, name, folder, section)
            program = {"name": name, **files, **_signature(function, graphs[name])}
            program["bytes"] = (folder / program["file"]).stat().st_size
            if external:
                program["weights"] = {"file": weights.FILE_NAME, "names": list(function.weights)}
                program["bytes"] += weights.weight_bytes(function)
            programs.append(program)
        return msgspec.to_builtins({"target": variant.target.name, variant.target.name: section, "programs": programs})

    def _wants_external_weights(self, functions: list[Function], choice: str | None) -> bool:
        too_large = max(map(weights.weight_bytes, functions)) >= weights.EMBEDDED_LIMIT
        if too_large and choice == "embedded" and self.limited_file:
            raise UnsupportedError(
                f"the weights reach 2 GiB, which a {self.limited_file} cannot hold. Use `weights: external`."
            )
        return choice == "external" or (too_large and choice is None)


def _signature(function: Function, graph: Graph) -> dict[str, Any]:
    def describe(name: str, value: Value) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        dtype = str(value.dtype).removeprefix("torch.")
        return {"name": name, "dtype": dtype, "shape": shape, **msgspec.to_builtins(graph.annotation(name))}

    signature: dict[str, Any] = {
        "inputs": [describe(*item) for item in function.inputs.items()],
        "outputs": [describe(*item) for item in function.outputs.items()],
    }
    if graph.bounds:
        signature["symbols"] = {name: {"min": low, "max": high} for name, (low, high) in graph.bounds.items()}
    return signature
