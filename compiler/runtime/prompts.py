"""Turning what the caller gives `generate` into a program's inputs, with the bundle's own preprocessing."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from compiler.common.clips import clip_features, padded_features
from compiler.common.pictures import Arrays, Prompt, combined_processor
from compiler.errors import InputError
from compiler.files import read_object
from compiler.runtime.arguments import to_array
from compiler.runtime.chat import EXAMPLE, Message, checked_messages, is_conversation, parts_of
from compiler.runtime.programs import Programs
from compiler.runtime.tokenizer import Tokenizer
from compiler.spec.manifest import Input

# Parts of a message that no bundle takes.
_OTHER_MEDIA = ("image_url", "audio", "input_audio", "video")


class Prompts:
    """The tokenizer and processors of one bundle. They load on first use, since token ids need none."""

    def __init__(self, programs: Programs) -> None:
        self.programs, self.folder, self.facts = programs, programs.path, programs.spec.model
        self.takes_images = self.facts.generation is not None and self.facts.generation.images is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self.programs.reading_settings():
            return Tokenizer(self.folder)

    @cached_property
    def whole_tokenizer(self) -> Any:
        with self.programs.reading_settings():
            return self.tokenizer.of_transformers()

    @cached_property
    def processor(self) -> Any:
        with self.programs.reading_settings():
            timm_settings = read_object(self.folder / "config.json").get("pretrained_cfg")
        if timm_settings:
            from compiler.runtime.timm_transform import TimmTransform  # Pillow is optional for text

            return TimmTransform(timm_settings)
        if not any(self.folder.glob("*processor_config.json")):
            raise InputError("this bundle has no processor: pass a dict of inputs")
        try:
            import transformers
        except ImportError as error:
            raise InputError("images and audio are prepared by transformers. Install it, or pass a dict.") from error

        try:
            with self.programs.reading_settings():
                if self.facts.sampling_rate:
                    return transformers.AutoFeatureExtractor.from_pretrained(self.folder, trust_remote_code=False)
                if self.takes_images:
                    return combined_processor(self.folder, trust_remote_code=False)
                return transformers.AutoImageProcessor.from_pretrained(
                    self.folder, trust_remote_code=False, backend="pil"
                )
        except (ImportError, OSError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"transformers cannot load this bundle's processor: {reason} Pass a dict.") from error

    def read(self, prompt: Any, variables: Mapping[str, Any]) -> Prompt:
        """The tokens and media of a text, token ids or a conversation. `variables` are for the chat template."""
        if isinstance(prompt, str):
            read = Prompt(self.tokenizer.encode(prompt))
        elif are_token_ids(prompt):
            read = Prompt([int(token) for token in prompt])
        elif is_conversation(prompt):
            read = self._conversation(checked_messages(prompt), variables)
        elif isinstance(prompt, Mapping) and "input_ids" in prompt:
            read = _processed(prompt)
        else:
            raise InputError(
                f"this model generates from text, a list of token ids or a list of messages such as {EXAMPLE}, "
                f"not a {type(prompt).__name__}"
            )
        if not read.ids:
            raise InputError("the prompt is empty. Give at least one token.")
        return read

    def _conversation(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Prompt:
        parts = [part for message in messages for part in parts_of(message)]
        if other := next((part["type"] for part in parts if part.get("type") in _OTHER_MEDIA), None):
            raise InputError(f'a part cannot be of the type {other}. A picture is {{"type": "image", "image": ...}}.')
        pictures = [_picture(part) for part in parts if part.get("type") == "image"]
        if pictures and not self.takes_images:
            raise InputError("this bundle takes no images. Remove them, or convert a vision-language model.")
        if not self.tokenizer.templates and pictures:  # a base model, which continues what it is shown
            image = self.processor.image_token
            text = "".join(image if part.get("type") == "image" else part.get("text", "") for part in parts)
        elif not _needs_transformers({**self.tokenizer.config, **variables}):
            text = self.tokenizer.render(messages, variables)
        elif pictures:
            text = self._applied_by_transformers(messages, {**variables, "tokenize": False})
        else:
            return Prompt(self._applied_by_transformers(messages, variables))
        if not self.takes_images:
            return Prompt(self.tokenizer.encode(text, add_special_tokens=False))
        first = self.tokenizer.special_tokens.get("bos_token")
        add_special_tokens = not (first and text.startswith(first))
        if not pictures:
            return Prompt(self.tokenizer.encode(text, add_special_tokens))
        options = {"add_special_tokens": add_special_tokens, "return_tensors": "np"}
        try:
            return _processed(self.processor(text=[text], images=[pictures], **options))
        except ValueError as error:
            raise InputError(f"the model's processor refuses this conversation: {error}") from error

    def _applied_by_transformers(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Any:
        import jinja2

        options = {"add_generation_prompt": not variables.get("continue_final_message"), "return_dict": False}
        readable = self.tokenizer.templates.readable(messages, {**self.tokenizer.special_tokens, **variables})
        try:
            return self.whole_tokenizer.apply_chat_template(readable, **options | dict(variables))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refuses this conversation: {error}") from error

    def text(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decoded in the company of the prompt, since a tokenizer may drop the space that opens a text."""
        before, whole = self.tokenizer.decode(after), self.tokenizer.decode([*after, *tokens])
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(tokens)

    def encoder_row(self, prompt: Any, specs: Sequence[Input], rate: int | None) -> Arrays:
        """One row of each input of `encode`."""
        shapes = {spec.name: [int(size) for size in spec.shape[1:]] for spec in specs}
        if isinstance(prompt, Mapping):
            row = self._padded_row(prompt, shapes)
        elif "input_ids" in shapes:
            row = self._padded_row({"input_ids": self.read(prompt, {}).ids}, shapes)
        elif "input_features" in shapes or "input_values" in shapes:
            row = self._audio_row(prompt, rate, shapes)
        else:
            row = self.picture_inputs(prompt)
        for name, shape in shapes.items():
            if name not in row or list(np.shape(row[name])) not in (shape, [1, *shape]):
                raise InputError(f"the prompt must give {name} with the shape {shape}")
        return {name: np.asarray(row[name]).reshape(shape) for name, shape in shapes.items()}

    def _padded_row(self, given: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Arrays:
        """A text or a clip that is shorter than the encoder's, padded and masked as in a batch."""
        arrays = {name: to_array(name, given[name]) for name in shapes if name in given}
        row = {name: x[0] if x.ndim > len(shapes[name]) and len(x) == 1 else x for name, x in arrays.items()}
        main, (length, *_) = next(iter(shapes.items()))
        if main not in row or row[main].ndim != len(shapes[main]):
            return row
        # As in transformers, a mask or the token types may be left out.
        count = len(row[main])
        if "input_ids" in row and count > length:
            raise InputError(
                f"the prompt has {count} tokens, but the encoder takes {length}. "
                "Shorten it, or convert with a larger sequence_length."
            )
        for name, value in (("attention_mask", 1), ("token_type_ids", 0)):
            if name in shapes and name not in row:
                row[name] = np.full(count if shapes[name] == [length] else shapes[name], value, np.int32)
        if "input_ids" in row:
            fillers = {name: (self.facts.pad_token_id or 0) * (name == "input_ids") for name in row}
            return {name: np.pad(x, (0, length - count), constant_values=fillers[name]) for name, x in row.items()}
        if self.facts.sampling_rate:
            return {name: padded_features(name, x, shapes[name], self.processor) for name, x in row.items()}
        return row

    def waveform(self, clip: Any, rate: int | None) -> np.ndarray:
        """A file or an array of samples at `rate`, in mono at the model's own rate."""
        from compiler.common import media  # Pillow is optional for text

        own_rate = self.processor.sampling_rate
        if isinstance(clip, str | Path):
            return media.read_audio(Path(clip), own_rate)
        wave = to_array("the clip", clip)
        if wave.dtype.kind != "f" or wave.ndim not in (1, 2) or not wave.size or not np.isfinite(wave).all():
            raise InputError("this model takes an audio file, or an array of floats between -1 and 1")
        mono = wave if wave.ndim == 1 else wave.mean(int(np.argmin(wave.shape)))
        return media.resampled(mono, own_rate if rate is None else rate, own_rate)

    def _audio_row(self, prompt: Any, rate: int | None, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        wave = self.waveform(prompt, rate)
        own_rate, seconds = self.processor.sampling_rate, self.facts.audio_seconds or 0
        if len(wave) > round(seconds * own_rate):
            raise InputError(
                f"the audio lasts {len(wave) / own_rate:.1f} s, but the encoder takes {seconds:g} s. Convert with a "
                "larger audio_seconds, or split it. For Whisper, `pipeline()` takes any length."
            )
        return clip_features(self.processor, wave, shapes)

    def picture_inputs(self, picture: Any, channels: int = 3) -> Arrays:
        """What the processor makes of a file or a PIL image, as a batch of one."""
        from compiler.common import media  # Pillow is optional for text

        image = media.as_image(picture)
        if self.facts.image_size and not getattr(self.processor, "do_resize", True):
            image = image.resize((self.facts.image_size[1], self.facts.image_size[0]))
        return self.processor(images=image.convert("L") if channels == 1 else image, return_tensors="np")


def _processed(inputs: Mapping[str, Any]) -> Prompt:
    arrays = {name: to_array(name, value) for name, value in inputs.items()}
    ids, mask = arrays.pop("input_ids"), arrays.pop("attention_mask", np.ones(()))
    if ids.dtype.kind not in "iu" or ids.shape[:-1] not in ((), (1,)) or not mask.all():
        raise InputError("a dict must hold one prompt, with whole numbers as its input_ids and no padding")
    return Prompt(ids.reshape(-1).tolist(), arrays)


def _needs_transformers(settings: Mapping[str, Any]) -> bool:
    """Whether a conversation asks for more than filling in the template, such as a function's schema."""
    asks = settings.get("continue_final_message") or settings.get("sanitize_control_tokens")
    return bool(asks) or any(map(callable, settings.get("tools") or ()))


def _picture(part: Mapping[str, Any]) -> Any:
    from compiler.common import media  # Pillow is optional for text

    given = next((part[key] for key in ("image", "path", "url") if key in part), None)
    if isinstance(given, str) and "://" in given:
        raise InputError(f"generate downloads nothing. Save {given} as a file, and give its path.")
    return media.as_image(given)


def are_token_ids(prompt: Any) -> bool:
    if hasattr(prompt, "tolist") and getattr(prompt, "ndim", None) == 1:
        prompt = prompt[:1].tolist()
    return isinstance(prompt, list | tuple) and all(isinstance(token, int | np.integer) for token in prompt)
