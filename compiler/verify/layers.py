"""The layer-by-layer check of a program that rounds its activations, by teacher forcing.

Rounding amplifies the last bit of a sum, so the outputs of two correct programs may be far apart. Here PyTorch goes on
from the program's own result after each rounding. Nothing is amplified, and each layer is held to a float's tolerance.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compiler.common.agreement import FLOAT_FLOOR_DB, shortfall, sqnr
from compiler.devices.deploying import Compilation, with_deployed
from compiler.errors import VerificationError
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node, Origin, Ref, fixed_refs
from compiler.graph.program import Outputs
from compiler.graph.torch_internals import aten
from compiler.runtime.runners import open_program, runner_of
from compiler.runtime.samples import Arrays, replay
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify.exported import Sample, program_array
from compiler.verify.outputs import slice_shortfall
from compiler.verify.roundings import Roundings, undoes_rounding


class Divergence(VerificationError):
    """A layer's result is wrong.

    `nodes` are the ops that lead to the first wrong tensor from those that were found right.
    """

    def __init__(self, reason: str, nodes: Sequence[Node]) -> None:
        # Undoing a rounding belongs to the layer that made it, which may be another than the one that reads it.
        layers = [node.origin for node in nodes if not undoes_rounding(node)] or [Origin()]
        span = f", or one after it up to {layers[-1].module or layers[-1]}" * (layers[0].module != layers[-1].module)
        super().__init__(f"the first layer that diverges is {layers[0]}{span}: {reason}")
        self.reason, self.nodes = reason, nodes


@dataclass
class Followed:
    """The worst agreement in dB, at the roundings and at the outputs."""

    roundings: float = math.inf
    outputs: float = math.inf


class Tapped:
    """A copy of a graph, as `graph`, with the result of each rounding as a further output."""

    def __init__(self, original: Graph) -> None:
        self.original, self.graph, self.roundings = original, original.copy(), Roundings(original)
        used = {*original.users(), *original.outputs.values()}
        self.names = {ref: name for name, ref in original.outputs.items()}
        for ref in (ref for node in self.roundings.nodes for ref in node.results):
            if ref in used and ref not in self.names:
                self.names[ref] = f"hf2mlir_rounding_{len(self.names)}"
                self.graph.outputs[self.names[ref]] = self._storable(ref)

    def _storable(self, ref: Ref) -> Ref:
        if not ref.dtype.is_floating_point or ref.dtype.itemsize > 1:
            return ref
        wide = Ref(ref.shape, torch.float32)  # no program has an output of 8-bit floats
        self.graph.nodes.append(Node(aten._to_copy.default, (ref,), {"dtype": wide.dtype}, [wide]))
        return wide

    @contextmanager
    def opened(self, variant: Variant, device: str | None = None) -> Iterator[tuple[Path, Callable[[Outputs], Arrays]]]:
        """Lower `graph`, and deploy it if asked. Gives its folder, and a function that runs it on some inputs."""
        with tempfile.TemporaryDirectory(prefix="hf2mlir-") as scratch:
            lowered = write_programs({"main": self.graph}, variant, Path(scratch))
            (program,) = lowered.programs
            if device:
                program = with_deployed(device, Compilation(Path(scratch), lowered, program, Path(scratch), self.graph))
            runtime = cache(lambda: open_program(Path(scratch), lowered, program, runner_of(device or lowered.target)))

            def run_program(inputs: Outputs) -> Arrays:
                (replayed,) = replay(runtime(), program, [Sample(inputs, {}).arrays()])
                return replayed.outputs

            yield Path(scratch), run_program

    def follow(self, inputs: Sequence[torch.Tensor], observed: Arrays) -> Followed:
        """Runs the graph in PyTorch from the program's own value at each rounding.

        `observed` are the outputs that a program of `graph` gave on these inputs. Raises at the first wrong one.
        """
        worst, right = Followed(), list[Node]()

        def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
            if node not in self.roundings.nodes:
                return call(node, args, kwargs)
            actual = [_tensor(observed[self.names[ref]]) if ref in self.names else None for ref in node.results]
            for rounded in self.roundings.compared(node, args, kwargs, actual):
                if not (found := rounded.sqnr()) >= FLOAT_FLOOR_DB:
                    how = f"agrees with PyTorch to {found:.1f} dB, and needs {FLOAT_FLOOR_DB:g}"
                    how = how if math.isfinite(found) else "holds NaN or infinity where PyTorch does not"
                    raise self._divergence(
                        f"the result of {node.op}, before it is rounded, {how}", node.results[0], right
                    )
                worst.roundings = min(worst.roundings, found)
            right.append(node)
            pairs = zip(actual, node.results, strict=True)
            return [torch.empty(0) if tensor is None else tensor.to(ref.dtype) for tensor, ref in pairs]

        for name, tensor in run(self.original, inputs, execute).items():
            expected = program_array(name, tensor)
            floor = FLOAT_FLOOR_DB if tensor.is_floating_point() else None
            if reason := shortfall(expected, observed[name], floor) or slice_shortfall(expected, observed[name]):
                raise self._divergence(f"the output {name} {reason}", self.original.outputs[name], right)
            worst.outputs = min(worst.outputs, sqnr(expected, observed[name]))
        return worst

    def _divergence(self, reason: str, wrong: Ref, right: Sequence[Node]) -> Divergence:
        """What has led to a right rounding is not suspected, such as the residual stream so far."""
        cleared, fixed = set(self._leading_to([node.results[0] for node in right])), fixed_refs(self.original)
        nodes = [node for node in self._leading_to([wrong]) if node not in cleared and node.results[0] not in fixed]
        return Divergence(reason, nodes)

    def _leading_to(self, refs: Sequence[Ref]) -> list[Node]:
        wanted, nodes = set(refs), []
        for node in reversed(self.original.nodes):
            if wanted.intersection(node.results):
                wanted.update(node.operands)
                nodes.append(node)
        return nodes[::-1]


def _tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, since a runtime's arrays may be read-only. PyTorch does not know NumPy's add-on for bfloat16."""
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "V" else array.dtype))
