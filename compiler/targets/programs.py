"""From graphs to a target's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NotRequired, Protocol, TypedDict

from msgspec.structs import asdict

from compiler.errors import UnsupportedError
from compiler.graph.ir import Graph, Ref, numel
from compiler.graph.passes.batch_norms import without_batch_norms
from compiler.primitives.value import Function, Value
from compiler.spec.devices import NpuProgram
from compiler.spec.manifest import Bounds, ExternalWeights, Input, Json, Lowered, OpCount, Output, ProgramSpec
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Variant
from compiler.targets import weights

Tensors = Mapping[str, Value | Ref]


class ProgramFiles(TypedDict):
    file: str
    mlir: str
    ops: list[OpCount]
    npu: NotRequired[NpuProgram]


class Backend(Protocol):
    """Writes a target's programs.

    `validate` raises if a program, given as bytecode with its target's section of the manifest, is not legal.
    """

    def write_programs(self, graphs: dict[str, Graph], variant: Variant, folder: Path) -> Lowered: ...
    def validate(self, bytecode: Path, section: Any) -> None: ...


def backend_of(target: str) -> Backend:
    return resolve_name(TARGETS[target].backend)


def write_programs(graphs: dict[str, Graph], variant: Variant, folder: Path) -> Lowered:
    return backend_of(variant.target.name).write_programs(graphs, variant, folder)


@dataclass(frozen=True)
class PrimitiveBackend:
    """The backend of a target that is emitted from primitives."""

    lower: Callable[[Graph, Variant], Function]
    write: Callable[[Function, str, Path, Any], ProgramFiles]
    section: Callable[[Sequence[Function], Variant], Any] = lambda functions, variant: None
    # For rules beyond those of MLIR's verifier, which every module passes before it is written.
    validate: Callable[[Path, Any], None] = lambda bytecode, section: None
    # Rewrites the lowered programs together, knowing whether their weights will be external.
    tune: Callable[[Sequence[Function], Variant, bool], None] = lambda functions, variant, external: None
    # The kind of file that it writes, if that cannot hold 2 GiB.
    limited_file: str | None = None
    # Whether weights that several programs use go into a file of their own, unless the entry says otherwise.
    stores_shared_weights_once: bool = False

    def write_programs(self, graphs: dict[str, Graph], variant: Variant, folder: Path) -> Lowered:
        functions = [self.lower(without_batch_norms(graph), variant) for graph in graphs.values()]
        for function, graph in zip(functions, graphs.values(), strict=True):
            sources = {name: graph.annotation(name).carried_from for name in graph.inputs}
            function.carried = {name: source for name, source in sources.items() if source and source in graph.outputs}
        external = self._wants_external_weights(functions, variant.target.weights)
        self.tune(functions, variant, external)
        if external:
            weights.move_outside(functions, folder)
        section, programs = self.section(functions, variant), []
        for (name, graph), function in zip(graphs.items(), functions, strict=True):
            files = self.write(function, name, folder, section)
            outside = function.weights if external else None
            programs.append(described(name, folder, files, graph, function.inputs, function.outputs, outside))
        sections = {variant.target.name: section} if section else {}
        return Lowered(target=variant.target.name, programs=programs, **sections)

    def _wants_external_weights(self, functions: list[Function], choice: str | None) -> bool:
        too_large = max(map(weights.weight_bytes, functions)) >= weights.EMBEDDED_LIMIT
        if too_large and choice == "embedded" and self.limited_file:
            raise UnsupportedError(
                f"the weights reach 2 GiB, which a {self.limited_file} cannot hold. Use `weights: external`."
            )
        if choice is not None:
            return choice == "external"
        return too_large or (self.stores_shared_weights_once and weights.are_shared(functions))


def described(
    name: str,
    folder: Path,
    files: ProgramFiles,
    graph: Graph,
    inputs: Tensors,
    outputs: Tensors,
    outside: Tensors | None,
) -> ProgramSpec:
    """The manifest's entry for a written program. `outside` has the external weights."""
    outside_bytes = sum(numel(weight.shape) * weight.dtype.itemsize for weight in (outside or {}).values())
    return ProgramSpec(
        name=name,
        **files,
        inputs=[Input(**_tensor(graph, *item)) for item in inputs.items()],
        outputs=[Output(**_tensor(graph, *item), min_sqnr_db=None) for item in outputs.items()],
        symbols={symbol: Bounds(*bounds) for symbol, bounds in graph.bounds.items()},
        bytes=(folder / files["file"]).stat().st_size + outside_bytes,
        weights=None if outside is None else ExternalWeights(weights.FILE_NAME, list(outside)),
        samples=[],
    )


def _tensor(graph: Graph, name: str, value: Value | Ref) -> Json:
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    known = {key: item for key, item in asdict(graph.annotation(name)).items() if item is not None}
    return {"name": name, "dtype": str(value.dtype).removeprefix("torch."), "shape": shape, **known}
