"""Turning records into a model's inputs: one source each for text, images and audio.

A source uses the checkpoint's own preprocessing. Where there is none, it makes inputs by parameter name.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from compiler.common.clips import clip_features
from compiler.common.media import read_audio, read_image
from compiler.data import media
from compiler.data.records import Record
from compiler.errors import InputError
from compiler.spec.variant import DEFAULT_AUDIO_SECONDS, Variant

logger = logging.getLogger("compiler")

Tensors = dict[str, torch.Tensor]

VIDEO = "pixel_values_videos"

_USUAL_IMAGE_SIZE = 224
_USUAL_SAMPLING_RATE = 16000
_FRAMES_PER_SECOND = 100
_SHORTEST_CLIP_SECONDS = 0.1
_MAX_CHARACTERS_PER_TOKEN = 100


class InputSource(Protocol):
    @property
    def preprocessor(self) -> Any: ...

    def encode(self, records: Sequence[Record], length: int) -> Tensors: ...


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that the config, or one nested in it, has."""
    nested = [getattr(config, key, None) for key in config.sub_configs]
    values = (getattr(candidate, name, None) for name in names for candidate in (config, *nested))
    return next((value for value in values if value is not None), None)


def first_id(value: Any) -> int | None:
    return next(iter(value), None) if isinstance(value, list | tuple) else value


@dataclass
class TextSource:
    preprocessor: Any
    config: Any  # of the model's text part
    vocabulary: int
    pad_id: int
    pad_right: bool = False

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [(self._tokenized if self.preprocessor else self._invented)(record, length) for record in records]
        tensors = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
        if (highest := int(tensors["input_ids"].max())) >= self.vocabulary:
            raise InputError(
                f"the tokenizer gives token {highest}, but the model has only {self.vocabulary} embeddings. "
                "Save the model with its own tokenizer."
            )
        return tensors

    def _tokenized(self, record: Record, length: int) -> dict[str, list[int]]:
        texts = [text[: _MAX_CHARACTERS_PER_TOKEN * length] for text in (record.text, record.text_pair) if text]
        # A tokenizer cannot cut into its special tokens, so very short rows are cut afterwards.
        room = max(length, self.preprocessor.num_special_tokens_to_add(len(texts) > 1) + len(texts))
        side = "right" if self.pad_right or room > length else None
        padding = {"padding": "max_length", "padding_side": side, "truncation": True, "max_length": room}
        row = self.preprocessor(*texts, add_special_tokens=not record.has_special_tokens, **padding)
        return {name: values[:length] for name, values in row.items()}

    def _invented(self, record: Record, length: int) -> dict[str, list[int]]:
        """Random tokens, a token or so for each word of the record."""
        words = [len(text.split()) for text in (record.text, record.text_pair) if text]
        count = min(length, sum(words) + 2)
        special = [first_id(value) for key, value in vars(self.config).items() if key.endswith("_token_id")]
        ordinary = np.setdiff1d(np.arange(self.vocabulary), [i for i in (*special, self.pad_id) if i is not None])
        ids = np.random.default_rng(record.seed).choice(ordinary, count).tolist()
        end = first_id(getattr(self.config, "eos_token_id", None))
        if count > 1 and end not in (None, self.pad_id) and end < self.vocabulary:
            ids[-1] = end  # some heads pool at the end token
        padding = [0] * (length - count)
        row = {"input_ids": ids + [self.pad_id] * len(padding), "attention_mask": [1] * count + padding}
        if (getattr(self.config, "type_vocab_size", None) or 0) > 1:
            row["token_type_ids"] = [int(len(words) > 1 and 2 * index >= count) for index in range(count)] + padding
        return row


@dataclass
class NoiseSource:
    """Stands in for a missing image processor or feature extractor."""

    name: str
    shape: tuple[int, ...]
    mask: tuple[str, int] | None = None  # the name and length of a mask to give too
    preprocessor: None = None

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [np.random.default_rng(record.seed).standard_normal(self.shape, np.float32) for record in records]
        masks = {self.mask[0]: torch.ones(len(rows), self.mask[1], dtype=torch.int32)} if self.mask else {}
        return {self.name: torch.from_numpy(np.stack(rows)), **masks}


class ImageSource:
    """Sets the processor to give one size for any picture, so that the bundle's copy of it fits the program."""

    def __init__(self, processor: Any, size: tuple[int, int] | None, channels: int = 3) -> None:
        self.preprocessor, self.channels = processor, channels
        self.resize_first = False
        natural = self._size_for((256, 256))
        self.size = size or natural
        if natural is None:  # the processor cuts patches, always as many
            return
        assert self.size is not None
        for settings in self._settings(natural, self.size):
            before = {key: getattr(processor, key, None) for key in settings}
            self._apply(settings)
            if all(self._size_for(picture) == self.size for picture in ((192, 320), (300, 200))):
                return
            self._apply(before)
        self._apply({key: False for key in ("do_resize", "do_center_crop", "do_pad") if hasattr(processor, key)})
        self.resize_first = True

    def _settings(self, natural: tuple[int, int], wanted: tuple[int, int]) -> Iterator[dict[str, Any]]:
        exact = {"height": wanted[0], "width": wanted[1]}
        yield {}
        scale = max(wanted[0] / natural[0], wanted[1] / natural[1])
        scaled = {key: round(edge * scale) for key, edge in dict(self.preprocessor.size or {}).items() if edge}
        crops = getattr(self.preprocessor, "do_center_crop", False)
        yield {"size": scaled, "crop_size": exact} if crops else {"size": scaled}
        yield {"size": exact}

    def _apply(self, settings: dict[str, Any]) -> None:
        from transformers.image_utils import SizeDict

        for key, value in settings.items():
            setattr(self.preprocessor, key, SizeDict(**value) if isinstance(value, dict) else value)

    def _size_for(self, picture: tuple[int, int]) -> tuple[int, int] | None:
        try:
            pixels = self.features(media.synthetic_image(0, picture)).get("pixel_values")
        except (ValueError, KeyError, TypeError):  # the processor does not take this kind of size
            return None
        return None if pixels is None or pixels.ndim < 4 else (pixels.shape[-2], pixels.shape[-1])

    def features(self, image: Any) -> Tensors:
        if self.resize_first and self.size:
            image = image.resize(self.size[::-1])
        features = self.preprocessor(images=image.convert("L") if self.channels == 1 else image, return_tensors="pt")
        return {name: value for name, value in features.items() if isinstance(value, torch.Tensor)}

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [self.features(read_image(r.media()) if r.file else media.synthetic_image(r.seed)) for r in records]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


class AudioSource:
    """Cuts each clip to one length, or pads its features to those of that length."""

    def __init__(self, extractor: Any, seconds: float | None, mask: str | None = None) -> None:
        self.preprocessor, self.rate, self.mask = extractor, extractor.sampling_rate, mask
        # An extractor with a window of its own pads every clip to it.
        window = getattr(extractor, "n_samples", None)
        self.count = window or max(1, round((seconds or DEFAULT_AUDIO_SECONDS) * self.rate))
        if window and seconds not in (None, window / self.rate):
            logger.warning("audio_seconds has no effect: this model always takes %g seconds", window / self.rate)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each input, for a clip of the full length."""
        options = {"return_attention_mask": True} if self.mask else {}
        wave = media.synthetic_audio(0, self.count, self.rate)
        features = self.preprocessor(wave, sampling_rate=self.rate, return_tensors="np", **options)
        if self.mask and "attention_mask" in features:
            features[self.mask] = features.pop("attention_mask")
        return {name: value.shape[1:] for name, value in features.items() if isinstance(value, np.ndarray)}

    def features(self, wave: np.ndarray) -> Tensors:
        # Of a mere click, an extractor makes no frame at all.
        least = min(self.count, round(_SHORTEST_CLIP_SECONDS * self.rate))
        wave = np.pad(wave[: self.count], (0, max(0, least - len(wave))))
        features = clip_features(self.preprocessor, wave, self._shapes)
        return {name: torch.from_numpy(np.array(row[None])) for name, row in features.items()}

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [
            self.features(
                read_audio(record.media(), self.rate, self.count / self.rate)
                if record.file
                else media.synthetic_audio(record.seed, self.count, self.rate)
            )
            for record in records
        ]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def image_sources(config: Any, processor: Any, name: str, variant: Variant) -> list[InputSource]:
    """The ways to make this model's pixels for the input `name`, likeliest first."""
    channels = setting(config, "num_channels", "in_channels") or 3
    if processor is not None and name != VIDEO:
        return [ImageSource(processor, variant.shapes.image_size, channels)]
    size = variant.shapes.image_size or setting(config, "image_size") or _USUAL_IMAGE_SIZE
    picture = (channels, *((size, size) if isinstance(size, int) else size))
    frames = setting(config, "num_frames", "frames_per_clip")
    if name == VIDEO and frames:
        return [NoiseSource(name, (frames, *picture))]
    return [NoiseSource("pixel_values", shape) for shape in ([(frames, *picture)] if frames else []) + [picture]]


def audio_sources(config: Any, extractor: Any, name: str, variant: Variant, mask: str | None) -> list[InputSource]:
    """The ways to make this model's audio input `name`, likeliest first. Some also need the input `mask`."""
    if extractor is not None:
        return [AudioSource(extractor, variant.shapes.audio_seconds, each) for each in dict.fromkeys((None, mask))]
    bins = setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")
    seconds = variant.shapes.audio_seconds or DEFAULT_AUDIO_SECONDS
    count = round(seconds * (setting(config, "sampling_rate") or _USUAL_SAMPLING_RATE))
    frames = round(seconds * _FRAMES_PER_SECOND)
    layouts: list[tuple[tuple[int, ...], int]] = [((count,), 0), ((1, count), 1)] if name == "input_values" else []
    if bins:
        window = 2 * (setting(config, "max_source_positions") or 0)  # such an encoder halves its frames first
        layouts += [((vars(config).get("max_length") or frames, bins), 0), ((bins, window or frames), 1)]
    masked = [NoiseSource(name, shape, (mask, shape[time_axis])) for shape, time_axis in layouts if mask]
    return [*(NoiseSource(name, shape) for shape, _ in layouts), *masked]
