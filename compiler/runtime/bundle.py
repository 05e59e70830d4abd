"""Open a bundle and run it on its target's runtime."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.runners import open_program

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Bundle:
    """A converted model: `path` is its folder and `manifest` is its manifest.json."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.manifest = path, manifest
        self._programs: dict[str, Callable[..., dict[str, np.ndarray]]] = {}

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r}, {self.manifest['target']}, {self.manifest['quantize']}, {self.status})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def status(self) -> str:
        return self.manifest["status"]

    def run(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs by name. Of several shape buckets, the smallest that fits is used, with padding."""
        names = [program["name"] for program in self.manifest["programs"]]
        if len(names) == 1:
            return self.program(names[0])(**inputs)
        if not all(name.startswith("main") for name in names):
            raise InputError(f"this bundle has the programs {', '.join(names)}. Use `generate`, or `program(name)`.")
        from compiler.runtime.buckets import run_bucketed

        return run_bucketed(self, inputs)

    def program(self, name: str) -> Callable[..., dict[str, np.ndarray]]:
        """One program, as a function of its inputs by name. Quantized inputs take floats too, and outputs give them."""
        specs = {program["name"]: program for program in self.manifest["programs"]}
        if name not in specs:
            raise InputError(f"this bundle has no program {name!r}, only {', '.join(specs)}")
        if name not in self._programs:
            spec = specs[name]
            runtime = open_program(self.path, self.manifest, spec)

            def call(**inputs: Any) -> dict[str, np.ndarray]:
                results = zip(spec["outputs"], runtime(checked_arguments(spec, inputs)), strict=True)
                return {output["name"]: _real_numbers(output, array) for output, array in results}

            self._programs[name] = call
        return self._programs[name]

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Greedy decoding from text or audio, for a bundle that was converted with `kv_cache`."""
        from compiler.runtime.generation import generate

        return generate(self, prompt, **options)

    def specialize(self, out_dir: str | os.PathLike[str], **sizes: int) -> "Bundle":
        """Write a copy in which the symbolic sizes have these values."""
        from compiler.bundle.specialize import specialize

        return load_bundle(specialize(self, Path(out_dir), sizes))


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    folder = Path(path).absolute()
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = manifest["format_version"]
        if version != FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, which this release cannot read. Upgrade hf2mlir.")
        needed = [name for p in manifest["programs"] for name in (p["file"], p.get("weights", p)["file"])]
    except OSError as error:
        raise InputError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Give a <name>/<recipe>/<target> folder."
        ) from error
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({error!r}). Convert the model again.") from error
    for name in needed:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks its file {name}. Copy the whole bundle, or convert the model again.")
    return Bundle(folder, manifest)


def _real_numbers(spec: dict[str, Any], array: np.ndarray) -> np.ndarray:
    return (array.astype(np.float32) - spec["zero_point"]) * np.float32(spec["scale"]) if "scale" in spec else array
