"""Turning what the caller gives `generate` into a program's inputs, with the bundle's own preprocessing."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import InputError

if TYPE_CHECKING:
    from compiler.data.preprocessing import Preprocessors


@lru_cache(maxsize=4)
def _loaded(folder: Path, file_hashes: str) -> "Preprocessors":
    from compiler.data.preprocessing import load_preprocessors

    return load_preprocessors(folder)


class Prompts:
    """The tokenizer and processors of one bundle. They load on first use, since token ids need none."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.folder, self.facts = folder, manifest["model"]
        self._file_hashes = str(manifest.get("files"))

    def _preprocessor(self, kind: str) -> Any:
        found = getattr(_loaded(self.folder, self._file_hashes), kind)
        if found is None:
            what = "tokenizer: pass a list of token ids" if kind == "tokenizer" else "processor: pass a dict of inputs"
            raise InputError(f"this bundle has no {what}")
        return found

    def token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self._preprocessor("tokenizer")(prompt, verbose=False)["input_ids"]
        elif are_token_ids(prompt):
            ids = [int(token) for token in prompt]
        else:
            raise InputError(f"this model generates from text or a list of token ids, not a {type(prompt).__name__}")
        if not ids:
            raise InputError("the prompt is empty. Give at least one token.")
        return ids

    def text(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decoded in the company of the prompt, since a tokenizer may drop the space that opens a text."""
        tokenizer = self._preprocessor("tokenizer")
        before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (list(after), [*after, *tokens]))
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tokens, skip_special_tokens=True)

    def encoder_row(self, prompt: Any, specs: Sequence[Mapping[str, Any]], rate: int | None) -> dict[str, np.ndarray]:
        """One row of each input of `encode`."""
        shapes = {spec["name"]: spec["shape"][1:] for spec in specs}
        if isinstance(prompt, Mapping):
            row = {name: np.asarray(value) for name, value in prompt.items()}
        elif "input_ids" in shapes:
            row = self._text_row(prompt, shapes["input_ids"][0])
        elif "input_features" in shapes or "input_values" in shapes:
            row = self._audio_row(prompt, rate)
        else:
            row = self._image_row(prompt)
        for name, shape in shapes.items():
            if name not in row or list(row[name].shape) not in (shape, [1, *shape]):
                raise InputError(f"the prompt must give {name} with the shape {shape}")
        return {name: row[name].reshape(shape) for name, shape in shapes.items()}

    def _text_row(self, prompt: Any, length: int) -> dict[str, np.ndarray]:
        ids = self.token_ids(prompt)
        if len(ids) > length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the encoder takes {length}. "
                "Shorten it, or convert with a larger sequence_length."
            )
        return {
            "input_ids": np.pad(ids, (0, length - len(ids)), constant_values=self.facts["pad_token_id"]),
            "attention_mask": (np.arange(length) < len(ids)).astype(np.int32),
            "token_type_ids": np.zeros(length, np.int32),
        }

    def _audio_row(self, prompt: Any, rate: int | None) -> dict[str, np.ndarray]:
        from compiler.data import media, modalities

        source = modalities.AudioSource(self._preprocessor("audio"), self.facts["audio_seconds"])
        if isinstance(prompt, str | Path):
            wave = media.read_audio(Path(prompt), source.rate)
        else:
            wave = np.asarray(prompt)
            if wave.dtype.kind != "f" or wave.ndim not in (1, 2) or not wave.size or not np.isfinite(wave).all():
                raise InputError("this model generates from an audio file, or an array of floats between -1 and 1")
            mono = wave if wave.ndim == 1 else wave.mean(int(np.argmin(wave.shape)))
            wave = media.resampled(mono, source.rate if rate is None else rate, source.rate)
        if len(wave) > source.count:
            raise InputError(
                f"the audio lasts {len(wave) / source.rate:.1f} s, but the encoder takes "
                f"{source.count / source.rate:g} s. Split it."
            )
        return {name: tensor.numpy() for name, tensor in source.features(wave).items()}

    def _image_row(self, prompt: Any) -> dict[str, np.ndarray]:
        from PIL import Image

        from compiler.data import media, modalities

        if not isinstance(prompt, str | Path | Image.Image):
            raise InputError(f"this model generates from an image file or a PIL image, not a {type(prompt).__name__}")
        image = media.upright_rgb(prompt) if isinstance(prompt, Image.Image) else media.read_image(Path(prompt))
        size = self.facts.get("image_size")
        source = modalities.ImageSource(self._preprocessor("images"), size and tuple(size))
        return {name: tensor.numpy() for name, tensor in source.features(image).items()}


def are_token_ids(prompt: Any) -> bool:
    if hasattr(prompt, "tolist") and getattr(prompt, "ndim", None) == 1:
        prompt = prompt[:1].tolist()
    return isinstance(prompt, list | tuple) and all(isinstance(token, int | np.integer) for token in prompt)
