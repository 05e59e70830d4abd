"""How programs of the Torch dialect are made: bytecode in the form that torch-mlir gives its back ends, and text."""

from collections.abc import Mapping
from pathlib import Path

from compiler.graph.ir import Graph, Origin, Ref
from compiler.graph.refusals import Problem, Refusal, unsupported
from compiler.lowering.dtypes import stored_type
from compiler.runtime import mlir
from compiler.spec.manifest import Lowered
from compiler.spec.variant import Variant
from compiler.targets import weights
from compiler.targets.programs import ProgramFiles, described
from compiler.targets.torch_dialect.importing import SMALLEST_WEIGHT, constants_of, import_graph


class TorchBackend:
    def write_programs(self, graphs: dict[str, Graph], variant: Variant, folder: Path) -> Lowered:
        ends = [(_stored(graph, graph.inputs), _stored(graph, graph.outputs)) for graph in graphs.values()]
        constants = [constants_of(graph) for graph in graphs.values()]
        large = [{ref: x for ref, x in found.items() if x.numel() >= SMALLEST_WEIGHT} for found in constants]
        too_large = max(sum(x.nbytes for x in found.values()) for found in large) >= weights.EMBEDDED_LIMIT
        external = variant.target.weights == "external" or (too_large and variant.target.weights is None)
        arguments: list[dict[str, Ref]] = [{} for _ in graphs]
        if external:
            taken = {name for graph in graphs.values() for name in (*graph.inputs, *graph.outputs)}
            names = weights.store_outside([[(ref.name, x) for ref, x in each.items()] for each in large], taken, folder)
            arguments = [dict(zip(*pair, strict=True)) for pair in zip(names, large, strict=True)]

        programs = []
        for (name, graph), signature, found, outside in zip(graphs.items(), ends, constants, arguments, strict=True):
            module = import_graph(graph, found, list(outside.values()))
            mlir.write_text(module, folder / f"{name}.mlir")
            mlir.write_bytecode(module, folder / f"{name}.mlirbc")
            files = ProgramFiles(file=f"{name}.mlirbc", mlir=f"{name}.mlirbc", ops=mlir.count_ops(module))
            stored = {key: Ref.constant(found[ref]) for key, ref in outside.items()} if external else None
            programs.append(described(name, folder, files, graph, *signature, stored))
        return Lowered(target=variant.target.name, programs=programs)

    def validate(self, bytecode: Path, section: None) -> None:
        """torch-mlir's pipeline has checked its back ends' contract before the program was written."""


def _stored(graph: Graph, refs: Mapping[str, Ref]) -> dict[str, Ref]:
    """A program's inputs or outputs, which have the same types on every target."""
    stored, producers = {}, graph.producers()
    for name, ref in refs.items():
        try:
            stored[name] = Ref(ref.shape, stored_type(ref.dtype))
        except Refusal as refusal:
            op, origin = (str(producers[ref].op), producers[ref].origin) if ref in producers else (name, Origin())
            raise unsupported([Problem(op, origin, str(refusal))], "cannot be written in the Torch dialect") from None
    return stored


TORCH = TorchBackend()
