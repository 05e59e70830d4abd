"""Turning what the caller gives `generate` into a program's inputs, with the bundle's own preprocessing."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.spec.manifest import Input
from compiler.spec.model_facts import ModelFacts

Arrays = dict[str, np.ndarray]


class Prompts:
    """The tokenizer and processors of one bundle. They load on first use, since token ids need none."""

    def __init__(self, folder: Path, facts: ModelFacts) -> None:
        self.folder, self.facts = folder, facts

    def _loaded(self, auto_class: str, file: str, remedy: str) -> Any:
        import transformers

        if not (self.folder / file).is_file():
            raise InputError(f"this bundle has no {remedy}")
        return getattr(transformers, auto_class).from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._loaded("AutoTokenizer", "tokenizer_config.json", "tokenizer: pass a list of token ids")

    @cached_property
    def _processor(self) -> Any:
        auto_class = "AutoFeatureExtractor" if self.facts.sampling_rate else "AutoImageProcessor"
        return self._loaded(auto_class, "preprocessor_config.json", "processor: pass a dict of inputs")

    def token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer(prompt, verbose=False)["input_ids"]
        elif are_token_ids(prompt):
            ids = [int(token) for token in prompt]
        else:
            raise InputError(f"this model generates from text or a list of token ids, not a {type(prompt).__name__}")
        if not ids:
            raise InputError("the prompt is empty. Give at least one token.")
        return ids

    def text(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decoded in the company of the prompt, since a tokenizer may drop the space that opens a text."""
        tokenizer = self._tokenizer
        before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (list(after), [*after, *tokens]))
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tokens, skip_special_tokens=True)

    def encoder_row(self, prompt: Any, specs: Sequence[Input], rate: int | None) -> Arrays:
        """One row of each input of `encode`."""
        shapes = {spec.name: [int(size) for size in spec.shape[1:]] for spec in specs}
        if isinstance(prompt, Mapping):
            row = prompt
        elif "input_ids" in shapes:
            row = self._text_row(prompt, shapes["input_ids"][0])
        elif "input_features" in shapes or "input_values" in shapes:
            row = self._audio_row(prompt, rate)
        else:
            row = self._image_row(prompt)
        for name, shape in shapes.items():
            if name not in row or list(np.shape(row[name])) not in (shape, [1, *shape]):
                raise InputError(f"the prompt must give {name} with the shape {shape}")
        return {name: np.asarray(row[name]).reshape(shape) for name, shape in shapes.items()}

    def _text_row(self, prompt: Any, length: int) -> Arrays:
        ids = self.token_ids(prompt)
        if len(ids) > length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the encoder takes {length}. "
                "Shorten it, or convert with a larger sequence_length."
            )
        return {
            "input_ids": np.pad(ids, (0, length - len(ids)), constant_values=self.facts.pad_token_id or 0),
            "attention_mask": (np.arange(length) < len(ids)).astype(np.int32),
            "token_type_ids": np.zeros(length, np.int32),
        }

    def _audio_row(self, prompt: Any, rate: int | None) -> Arrays:
        from compiler.runtime import media  # Pillow is optional for text

        own_rate, seconds = self._processor.sampling_rate, self.facts.audio_seconds or 0
        if isinstance(prompt, str | Path):
            wave = media.read_audio(Path(prompt), own_rate)
        else:
            wave = np.asarray(prompt)
            if wave.dtype.kind != "f" or wave.ndim not in (1, 2) or not wave.size or not np.isfinite(wave).all():
                raise InputError("this model generates from an audio file, or an array of floats between -1 and 1")
            mono = wave if wave.ndim == 1 else wave.mean(int(np.argmin(wave.shape)))
            wave = media.resampled(mono, own_rate if rate is None else rate, own_rate)
        if (missing := round(seconds * own_rate) - len(wave)) < 0:
            raise InputError(
                f"the audio lasts {len(wave) / own_rate:.1f} s, but the encoder takes {seconds:g} s. Split it."
            )
        return self._processor(np.pad(wave, (0, missing)), sampling_rate=own_rate, return_tensors="np")

    def _image_row(self, prompt: Any) -> Arrays:
        from compiler.runtime import media  # Pillow is optional for text

        image = media.as_image(prompt)
        if self.facts.image_size and not getattr(self._processor, "do_resize", True):
            image = image.resize((self.facts.image_size[1], self.facts.image_size[0]))
        return self._processor(images=image, return_tensors="np")


def are_token_ids(prompt: Any) -> bool:
    if hasattr(prompt, "tolist") and getattr(prompt, "ndim", None) == 1:
        prompt = prompt[:1].tolist()
    return isinstance(prompt, list | tuple) and all(isinstance(token, int | np.integer) for token in prompt)
