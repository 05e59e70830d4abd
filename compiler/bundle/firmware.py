"""The C header of a program that was compiled for an NPU."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from compiler.bundle.readme import template
from compiler.spec.manifest import ProgramSpec, Tensor
from compiler.verify.exported import Sample

_VALUES_IN_A_LINE = 16


@dataclass
class _Slot:
    """An input or an output, with its name in C and its values in one call."""

    label: str
    index: int
    spec: Tensor
    values: np.ndarray
    offset: int | None

    @property
    def c_type(self) -> str:
        return "uint8_t" if self.spec.dtype == "bool" else f"{self.spec.dtype}_t"

    @property
    def lines(self) -> list[str]:
        numbers = list(map(str, self.values.astype(np.int64).ravel().tolist()))
        return [", ".join(numbers[at : at + _VALUES_IN_A_LINE]) for at in range(0, len(numbers), _VALUES_IN_A_LINE)]

    def overlaps(self, other: "_Slot") -> bool:
        if self.offset is None or other.offset is None:
            return False
        return self.offset < other.offset + other.values.nbytes and other.offset < self.offset + self.values.nbytes


def with_header(program: ProgramSpec, model_name: str, sample: Sample, folder: Path) -> ProgramSpec:
    """Writes the header into `folder`. The sample is its test vector."""
    if (npu := program.npu) is None:
        return program
    call = sample.arrays()
    prefix = re.sub(r"^(?![A-Z])", "MODEL_", _identifier(f"{model_name}_{program.name}"))

    def slots(side: str, specs: list[Tensor]) -> list[_Slot]:
        names = [_identifier(spec.name) for spec in specs]
        names = names if len(set(names)) == len(names) else [f"{name}_{index}" for index, name in enumerate(names)]
        return [
            _Slot(f"{prefix}_{side}_{name}", index, spec, call[spec.name], npu.arena_offsets.get(spec.name))
            for index, (name, spec) in enumerate(zip(names, specs, strict=True))
        ]

    inputs, outputs = slots("IN", [*program.inputs]), slots("OUT", [*program.outputs])
    file = (folder / npu.file).with_suffix(".h")
    template("firmware.h.jinja").stream(prefix=prefix, npu=npu, inputs=inputs, outputs=outputs).dump(str(file), "ascii")
    return program.but(npu=msgspec.structs.replace(npu, header=file.name))


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).upper()
