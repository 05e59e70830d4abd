"""A bundle's programs, as functions of their inputs by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from compiler.errors import InputError
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.runners import Buffer, OpenProgram, open_program
from compiler.spec.manifest import FORMAT_VERSION, MANIFEST, Json, Manifest, Output


class Programs:
    """Each program is opened on its target's runtime when it is first asked for."""

    def __init__(self, path: Path, spec: Manifest) -> None:
        self.path, self.spec = path, spec
        self.specs = {program.name: program for program in spec.programs}
        self._runtimes: dict[str, OpenProgram] = {}
        self._weights: dict[str, Buffer] = {}

    def runtime(self, name: str) -> OpenProgram:
        if name not in self.specs:
            raise InputError(f"this bundle has no program {name!r}, only {', '.join(self.specs)}")
        if name not in self._runtimes:
            self._runtimes[name] = open_program(self.path, self.spec, self.specs[name], placed=self._weights)
        return self._runtimes[name]

    def program(self, name: str) -> Callable[..., dict[str, np.ndarray]]:
        """One program, as a function of its inputs by name. Quantized inputs take floats too, and outputs give them."""
        runtime, spec = self.runtime(name), self.specs[name]

        def call(**inputs: Any) -> dict[str, np.ndarray]:
            results = zip(spec.outputs, runtime(checked_arguments(spec, inputs)), strict=True)
            return {output.name: _real_numbers(output, array) for output, array in results}

        return call


def read_manifest(folder: Path) -> Manifest:
    return checked_manifest(folder, read_json(folder))


def read_json(folder: Path) -> Json:
    try:
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Json)
    except OSError as error:
        raise InputError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Give a <name>/<recipe>/<target> folder."
        ) from error
    except ValueError as error:
        raise _damaged(folder, error) from error


def checked_manifest(folder: Path, stored: Json) -> Manifest:
    if (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which this release cannot read. Upgrade hf2mlir.")
    try:
        manifest = msgspec.convert(stored, Manifest, str_keys=True)
    except msgspec.ValidationError as error:
        raise _damaged(folder, error) from error
    for name in (name for program in manifest.programs for name in (program.file, (program.weights or program).file)):
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks its file {name}. Copy the whole bundle, or convert the model again.")
    return manifest


def _damaged(folder: Path, reason: object) -> InputError:
    return InputError(f"{folder / MANIFEST} is damaged ({reason}). Convert the model again.")


def _real_numbers(spec: Output, array: np.ndarray) -> np.ndarray:
    return (array.astype(np.float32) - (spec.zero_point or 0)) * np.float32(spec.scale) if spec.scale else array
