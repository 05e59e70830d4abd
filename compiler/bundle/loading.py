"""`compiler.Bundle` and `compiler.load_bundle`."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.buckets import run_bucketed
from compiler.runtime.generation import Generator
from compiler.runtime.manifests import checked_manifest, read_json
from compiler.runtime.programs import Programs
from compiler.spec.devices import HOST
from compiler.spec.manifest import Json


class Bundle(Programs):
    """A converted model: `path` is its folder and `manifest` is its manifest.json."""

    def __init__(self, path: Path, manifest: Json) -> None:
        super().__init__(path, checked_manifest(path, manifest))
        self.manifest = manifest

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r}, {self.spec.target}, {self.spec.quantize}, {self.status})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def status(self) -> str:
        return self.spec.status

    def run(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs by name. Of several shape buckets, the smallest that fits is used, with padding."""
        if len(self.specs) == 1:
            return self.program(*self.specs)(**inputs)
        if HOST in self.specs:
            host, main = ({spec.name for spec in program.inputs} for program in self.specs.values())
            self.program(HOST)(**{name: x for name, x in inputs.items() if name in host})
            return self.program([*self.specs][-1])(**{n: x for n, x in inputs.items() if n in main or n not in host})
        if self.spec.model.buckets is None:
            names = ", ".join(self.specs)
            raise InputError(f"this bundle has the programs {names}. Use `generate`, or `program(name)`.")
        return run_bucketed(self, self.spec.model.buckets, inputs)

    def generate(self, prompt: Any, **options: Any) -> Any:
        """The answer to text, a conversation or audio, for a bundle that was converted with `kv_cache`."""
        return self._generator.generate(prompt, **options)

    def stream(self, prompt: Any, **options: Any) -> Iterator[Any]:
        """The new text piece by piece, with the arguments of `generate`."""
        return self._generator.stream(prompt, **options)

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self)

    def specialize(self, out_dir: str | os.PathLike[str], **sizes: int) -> "Bundle":
        """Write a copy in which the symbolic sizes have these values."""
        from compiler.bundle.specialize import specialize  # needs MLIR, which a serving machine may lack

        return load_bundle(specialize(self, Path(out_dir), sizes))


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    folder = Path(path).absolute()
    return Bundle(folder, read_json(folder))
