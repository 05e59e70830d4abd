"""What export hands to every target: graphs, samples, and the agreement to expect on them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from compiler.graph.ir import Graph
from compiler.graph.program import Outputs
from compiler.graph.storage import TensorStore, load_graphs, save_graphs


@dataclass
class Sample:
    """One call, in PyTorch's dtypes. `original` is what the float model gives, where a recipe rounds activations."""

    inputs: Outputs
    expected: Outputs
    original: Outputs = field(default_factory=dict)


@dataclass
class Tolerance:
    """The least SQNR in dB against `expected` (None for equality), and against `original` over all samples."""

    to_expected: float | None
    to_original: float | None = None


@dataclass
class Exported:
    graphs: dict[str, Graph]
    samples: dict[str, list[Sample]]
    tolerances: dict[str, dict[str, Tolerance]]
    # The manifest's "model", "quantization" and "warnings".
    sections: dict[str, Any]
    save_files: Callable[[Path], Any]

    def save(self, folder: Path) -> None:
        save_graphs(self.graphs, folder)
        store = TensorStore()
        samples = {
            program: [
                {part: {k: store.add(t) for k, t in named.items()} for part, named in vars(s).items()} for s in calls
            ]
            for program, calls in self.samples.items()
        }
        store.save(folder / "samples.safetensors")
        tolerances = {program: {k: vars(t) for k, t in named.items()} for program, named in self.tolerances.items()}
        described = {"samples": samples, "tolerances": tolerances, "sections": self.sections}
        (folder / "export.json").write_text(json.dumps(described))
        (folder / "files").mkdir()
        self.save_files(folder / "files")

    @staticmethod
    def load(folder: Path) -> "Exported":
        described = json.loads((folder / "export.json").read_text())
        store = TensorStore.load(folder / "samples.safetensors")
        samples = {
            program: [
                Sample(**{part: {k: store.get(*t) for k, t in named.items()} for part, named in s.items()})
                for s in calls
            ]
            for program, calls in described["samples"].items()
        }
        tolerances = {
            program: {name: Tolerance(**fields) for name, fields in named.items()}
            for program, named in described["tolerances"].items()
        }
        copy_files = partial(shutil.copytree, folder / "files", dirs_exist_ok=True, copy_function=shutil.copyfile)
        return Exported(load_graphs(folder), samples, tolerances, described["sections"], copy_files)
