"""`compiler.Bundle` and `compiler.load_bundle`."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.forward import run_forward
from compiler.runtime.generation import Generator
from compiler.runtime.manifests import checked_manifest, read_json
from compiler.runtime.prediction import Predictions, Predictor
from compiler.runtime.programs import Programs
from compiler.runtime.session import Session
from compiler.spec.manifest import Json


class Bundle(Programs):
    """A converted model: `path` is its folder and `manifest` is its manifest.json."""

    def __init__(self, path: Path, manifest: Json, device: str | None = None) -> None:
        super().__init__(path, checked_manifest(path, manifest), device)
        self.manifest, self._session = manifest, Session(self)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r}, {self.spec.target}, {self.spec.quantize}, {self.status})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def status(self) -> str:
        return self.spec.status

    def run(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs by name. Of several shape buckets, the smallest that fits is used, with padding."""
        return run_forward(self._session, inputs)

    def predict(
        self, inputs: Iterable[Any], *, prompt_name: str | None = None, sampling_rate: int | None = None
    ) -> Predictions:
        """Each output's value for each of these texts, pairs, pictures or clips, in their order.

        `prompt_name` chooses one of a sentence-transformers checkpoint's prompts. `sampling_rate` is that of clips
        that are arrays, where it is not the model's.
        """
        return self._predictor.predict(inputs, prompt_name, sampling_rate)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self)

    def program(self, name: str) -> Callable[..., dict[str, np.ndarray]]:
        """One program, as a function of its inputs by name. It shares its state with `run` and the other programs."""
        self.runtime(name)
        return lambda **inputs: self._session.call(name, inputs)

    def reset(self, seed: int | None = None) -> None:
        """The next call starts from the initial state. With a seed, it also draws the same noise each time."""
        self._session.reset(seed)

    def generate(self, prompt: Any, **options: Any) -> Any:
        """The answer to text, a conversation or audio, for a bundle that was converted with `kv_cache`."""
        return self._generator.generate(prompt, **options)

    def stream(self, prompt: Any, **options: Any) -> Iterator[Any]:
        """The new text piece by piece, with the arguments of `generate`."""
        return self._generator.stream(prompt, **options)

    def as_transformers(self) -> Any:
        """A model for transformers, whose `forward` and `generate` run the bundle's programs."""
        return _adapter().as_transformers(self)

    def pipeline(self, **options: Any) -> Any:
        """transformers' own pipeline for the bundle's task, with the options of `transformers.pipeline`."""
        return _adapter().pipeline(self, **options)

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self)

    def specialize(self, out_dir: str | os.PathLike[str], **sizes: int) -> "Bundle":
        """Write a copy in which the symbolic sizes have these values."""
        from compiler.bundle.specialize import specialize  # needs MLIR, which a serving machine may lack

        return load_bundle(specialize(self, Path(out_dir), sizes))


def _adapter() -> Any:
    try:
        from compiler.adapter import loading
    except ImportError as error:
        raise InputError("this needs transformers and torch. Run `pip install transformers torch`.") from error
    return loading


def load_bundle(path: str | os.PathLike[str], deployed: str | None = None) -> Bundle:
    """Opens the bundle in a folder.

    With `deployed`, a value of the key `deploy`, its programs run as that device's files.
    """
    folder = Path(path).absolute()
    return Bundle(folder, read_json(folder), deployed)
