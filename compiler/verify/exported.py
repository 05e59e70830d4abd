"""What export hands to every target: graphs, samples, and the agreement to expect on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch

from compiler.data.questions import OwnerAnswer
from compiler.errors import VerificationError
from compiler.files import copy_files
from compiler.graph.ir import Graph
from compiler.graph.program import Outputs
from compiler.graph.refusals import Refusal
from compiler.graph.storage import TensorStore, load_graphs, save_graphs
from compiler.lowering.dtypes import narrow
from compiler.spec.manifest import Lowered, ProgramSpec, Role, with_handovers
from compiler.spec.model_facts import ModelFacts
from compiler.spec.quantization import QuantizationReport
from compiler.spec.verification import RuleAgreement


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def program_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A sample's tensor in the program's dtype."""
    try:
        return np.asarray(as_array(narrow(tensor)), order="C")
    except Refusal as refusal:
        raise VerificationError(f"{name} cannot be narrowed, since programs have no 64-bit types: {refusal}") from None


@dataclass
class Sample:
    """One call, in PyTorch's dtypes. `original` is what the float model gives, where a recipe rounds activations."""

    inputs: Outputs
    expected: Outputs
    original: Outputs = field(default_factory=dict)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: program_array(name, tensor) for name, tensor in (self.inputs | self.expected).items()}


@dataclass
class Tolerance:
    """The least SQNR in dB against `expected` (None for equality), and against `original` over all samples."""

    to_expected: float | None
    to_original: float | None = None


@dataclass
class Description:
    """The part of an export that holds no tensors."""

    tolerances: dict[str, dict[str, Tolerance]]
    model: ModelFacts
    quantization: QuantizationReport | None = None
    warnings: list[str] = field(default_factory=list)
    # By program, where it is not "forward".
    roles: dict[str, Role] = field(default_factory=dict)
    # By program, in one call.
    multiplications: dict[str, int] = field(default_factory=dict)
    integer_rules: dict[str, RuleAgreement] = field(default_factory=dict)
    owner_answer: OwnerAnswer | None = None


@dataclass(kw_only=True)
class Exported(Description):
    graphs: dict[str, Graph]
    samples: dict[str, list[Sample]]
    save_files: Callable[[Path], object] = lambda folder: None

    def described(self, lowered: Lowered) -> Lowered:
        """What lowering says of each program, with its role, its samples and the agreement to expect."""

        def completed(program: ProgramSpec) -> ProgramSpec:
            floors = self.tolerances[program.name]
            return program.but(
                role=self.roles.get(program.name, "forward"),
                outputs=[output.but(min_sqnr_db=floors[output.name].to_expected) for output in program.outputs],
                samples=[f"samples/{program.name}.{index}" for index in range(len(self.samples[program.name]))],
            )

        return lowered.but(programs=with_handovers(list(map(completed, lowered.programs))))

    def save(self, folder: Path) -> None:
        save_graphs(self.graphs, folder)
        store = TensorStore()
        (folder / "samples.json").write_bytes(msgspec.json.encode(self.samples, enc_hook=store.add))
        store.save(folder / "samples.safetensors")
        description = Description(**{name: getattr(self, name) for name in Description.__dataclass_fields__})
        (folder / "export.json").write_bytes(msgspec.json.encode(description))
        (folder / "files").mkdir()
        self.save_files(folder / "files")

    @staticmethod
    def load(folder: Path) -> "Exported":
        store = TensorStore.load(folder / "samples.safetensors")
        samples = msgspec.json.Decoder(dict[str, list[Sample]], dec_hook=lambda kind, stored: store.get(*stored))
        return Exported(
            **vars(msgspec.json.decode((folder / "export.json").read_bytes(), type=Description)),
            graphs=load_graphs(folder),
            samples=samples.decode((folder / "samples.json").read_bytes()),
            save_files=partial(copy_files, folder / "files"),
        )
