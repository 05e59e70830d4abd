"""Running a program on its samples, and comparing what comes out with what should."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from compiler.common.agreement import shortfall, sqnr
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.runners import Runtime
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import ProgramSpec, Tensor

# The inputs and the expected outputs of one call, by name, in the program's dtypes.
Arrays = Mapping[str, np.ndarray]
_EMPTY_PAGE = bytes(4096)


@dataclass
class Replayed:
    program: ProgramSpec
    sample: Arrays
    outputs: Arrays

    def miss(self) -> str | None:
        """The first output that is under its floor, and by how much."""
        for spec in self.program.outputs:
            if reason := shortfall(self.sample[spec.name], self.outputs[spec.name], spec.min_sqnr_db):
                return f"{spec.name} {reason}"
        return None

    def agreement(self) -> dict[str, float]:
        return {name: sqnr(self.sample[name], actual) for name, actual in self.outputs.items()}


def replay(
    runtime: Runtime, program: ProgramSpec, samples: Iterable[Arrays], carried: Arrays | None = None
) -> Iterator[Replayed]:
    """A sample must keep to the limits of any other call. Its `check` outputs are compared, as all outputs are.

    An input that is in `carried` replaces the sample's own. The caller may change those between calls.
    """
    for sample in samples:
        given = {**sample, **(carried or {})}
        results = runtime(checked_arguments(program, {spec.name: given[spec.name] for spec in program.inputs}))
        yield Replayed(program, sample, {spec.name: y for spec, y in zip(program.outputs, results, strict=True)})


def stored_samples(folder: Path, program: ProgramSpec) -> Iterator[Arrays]:
    tensors = (*program.inputs, *program.outputs)
    for sample in program.samples:
        yield {spec.name: load_array(folder / sample / f"{spec.name}.npy", spec) for spec in tensors}


def load_array(path: Path, spec: Tensor, *, mapped: bool = False) -> np.ndarray:
    array = np.load(path, mmap_mode="r" if mapped else None)
    # NumPy stores the types that it does not know, such as bfloat16, as plain bytes.
    return array.view(numpy_type(spec.dtype)) if array.dtype.kind == "V" else array


def save_sample(place: Path, sample: Arrays) -> None:
    place.mkdir(parents=True)
    for name, array in sample.items():
        with (place / f"{name}.npy").open("wb") as file:
            np.save(_SkippingZeros(file), array)
            file.truncate()


@dataclass
class _SkippingZeros:
    """Leaves holes for pages of zeros, which then take no space on disk. A sample's KV cache is nearly all zeros."""

    file: BinaryIO

    def write(self, data: bytes) -> None:
        head = -self.file.tell() % len(_EMPTY_PAGE)
        self.file.write(data[:head])
        for start in range(head, len(data), len(_EMPTY_PAGE)):
            if (page := data[start : start + len(_EMPTY_PAGE)]) == _EMPTY_PAGE:
                self.file.seek(len(page), os.SEEK_CUR)
            else:
                self.file.write(page)
