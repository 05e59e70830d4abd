"""A bundle's manifest.json. A key whose field has a default is left out where it holds that default."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from compiler.spec.deployments import Deployed
from compiler.spec.devices import NpuProgram
from compiler.spec.model_facts import ModelFacts
from compiler.spec.quantization import QuantizationReport
from compiler.spec.targets import LinalgSection, StablehloSection, TosaSection
from compiler.spec.verification import Verification

MANIFEST = "manifest.json"
FORMAT_VERSION: Literal[1] = 1
# The dtypes that a program's tensors may have, by their names in NumPy and in MLIR.
ELEMENT_TYPES = {
    "bool": "i1", "int8": "i8", "uint8": "ui8", "int16": "i16", "int32": "i32", "float16": "f16", "bfloat16": "bf16",
    "float32": "f32", "float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2",
}  # fmt: skip

Json = dict[str, Any]
Status = Literal["verified", "degraded", "unverified"]
# `forward` is the model's own call, for one shape or one bucket. `host` does the first part of that call, where a
# device cannot. `component` is one tower of a model. The others generate.
Role = Literal["forward", "host", "component", "encode", "vision", "prefill", "decode"]
Size = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(description="A symbolic size")]


class _Part(Struct, frozen=True, omit_defaults=True):
    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


class Annotation(_Part, frozen=True, kw_only=True):
    """What a tensor's type and shape do not say of its values."""

    scale: Annotated[float, Meta(gt=0, description="A value q stands for (q - zero_point) * scale")] | None = None
    zero_point: int | None = None
    range: Annotated[tuple[int, int], Meta(description="The least and the greatest valid index")] | None = None
    layout: Annotated[str, Meta(description="The order of the axes, where it is not PyTorch's")] | None = None
    # Of an input: the output of the call before that it takes, or the distribution that it is drawn from.
    carried_from: str | None = field(default=None, name="from")
    noise: Literal["normal", "uniform"] | None = None
    # Of an output that is padded at the end of an axis: the int32 output that says how much of it is real.
    length: str | None = None
    length_axis: int = 0
    check: Annotated[str, Meta(description="What is wrong with the call, if this bool output is false")] | None = None


class Tensor(Annotation, frozen=True):
    name: str
    dtype: Annotated[str, Meta(description="A NumPy name")]
    shape: list[Size]


class Input(Tensor, frozen=True, kw_only=True):
    initial: Annotated[str, Meta(description="The file that a carried input starts as, if not zeros")] | None = None
    handed_by: Annotated[str, Meta(description="The other program whose output `from` names")] | None = None

    @property
    def is_optional(self) -> bool:
        """Whether `run` supplies it."""
        return bool(self.carried_from or self.noise)


class Output(Tensor, frozen=True, kw_only=True):
    min_sqnr_db: Annotated[float | None, Meta(description="What a correct runtime reaches; null is exact")]


class OpCount(Struct, frozen=True):
    op: str
    type: str
    count: int


class Bounds(Struct, frozen=True, omit_defaults=True):
    min: int
    max: int
    step: Annotated[int, Meta(gt=0, description="Valid sizes are min + k * step")] = 1

    def __contains__(self, size: int) -> bool:
        return size in range(self.min, self.max + 1, self.step)

    def __str__(self) -> str:
        return f"{self.min} to {self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")


class ExternalWeights(Struct, frozen=True):
    """Arguments that follow the inputs."""

    file: str
    names: list[str]


class ProgramSpec(_Part, frozen=True, kw_only=True):
    name: str
    role: Annotated[Role | None, Meta(description="Earlier releases wrote none; loading works it out")] = None
    file: Annotated[str, Meta(description="What a runtime loads")]
    mlir: Annotated[str, Meta(description="The MLIR bytecode")]
    ops: list[OpCount]
    inputs: list[Input]
    outputs: list[Output]
    symbols: dict[str, Bounds] = {}
    bytes: int
    weights: ExternalWeights | None = None
    npu: NpuProgram | None = None
    deployed: Annotated[dict[str, Deployed], Meta(description="The files for devices, by the names of `deploy`")] = {}
    samples: list[str]

    @property
    def deployed_files(self) -> list[str]:
        return [name for each in self.deployed.values() for name in each.files]

    @property
    def needed_files(self) -> list[str]:
        """The files that running this program reads."""
        initial = [x.initial for x in self.inputs if x.initial]
        return [self.file, *([self.weights.file] if self.weights else []), *initial]


def with_handovers(programs: list[ProgramSpec]) -> list[ProgramSpec]:
    """Marks each input that takes another program's output, as opposed to one of its own program's last call."""
    givers = {y.name: program.name for program in reversed(programs) for y in program.outputs}

    def marked(program: ProgramSpec) -> ProgramSpec:
        others = givers | dict.fromkeys(y.name for y in program.outputs)
        return program.but(inputs=[x.but(handed_by=others.get(x.carried_from or "")) for x in program.inputs])

    return list(map(marked, programs))


class Source(Struct, frozen=True, omit_defaults=True):
    """An entry of a model list has `id`, `commit` and `options`. A call of `convert` has `class`."""

    id: str | UnsetType | None = UNSET
    commit: str | UnsetType | None = UNSET
    factory: str | None = None
    module: Annotated[str, Meta(description="The sub-module, in an extract")] | None = None
    options: Json | None = None
    base: "Source | None" = None  # what an adapter was merged into
    code: Annotated[dict[str, str], Meta(description="The commits of other repositories whose code ran")] = {}
    class_name: str | None = field(default=None, name="class")


class Lowered(_Part, frozen=True, kw_only=True):
    """What a target's writer knows, which is enough to run the programs. Each section has its target's name."""

    target: str
    tosa: TosaSection | None = None
    stablehlo: StablehloSection | None = None
    linalg: LinalgSection | None = None
    programs: Annotated[list[ProgramSpec], Meta(min_length=1)]


class Manifest(Lowered, frozen=True, kw_only=True):
    """An hf2mlir bundle's manifest."""

    format_version: Literal[1]
    name: str
    quantize: str
    status: Status
    source: Source | None
    model: ModelFacts
    quantization: QuantizationReport | None
    verification: Verification | None
    warnings: list[str]
    versions: dict[str, str]
    specialized: Annotated[dict[str, int], Meta(description="The values given to symbolic sizes")] = {}
    files: Annotated[
        dict[str, Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]],
        Meta(description="The SHA-256 of every file but the manifest"),
    ]
