"""Which models take images in their prompts, how they are fed, and the program `vision`, which takes one tile."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from compiler.data.batches import Data
from compiler.data.metrics import IGNORED, Perplexity
from compiler.data.modalities import Tensors, TextSource, setting
from compiler.data.records import Record, passages
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.checkpoints.caches import cache_of
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import Feed, candidate_feeds, numbered_records
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import SEQUENCE, Shape
from compiler.frontend.subject import Subject
from compiler.generation.cache_layout import CacheLayout
from compiler.generation.pictures import PICTURE_SIZES, NoisePrompts, PicturePrompts, tiles_of
from compiler.generation.programs import present
from compiler.generation.rotary import RotaryRules
from compiler.generation.steps import CacheWiring, DecoderStep, accepts
from compiler.generation.vision import TileEncoder, image_embeddings
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import IMAGE_CACHE_LENGTH, IMAGE_FEATURES, TOKEN_TYPES, ImageRules
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Shapes, Variant

logger = logging.getLogger("compiler")

_LEAST_ANSWER_TOKENS = 24
_TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl")


def takes_images(checkpoint: Checkpoint, variant: Variant) -> bool:
    """A model that is also a language model is converted as one, unless it has a cache and a processor for images."""
    model = checkpoint.model
    has_tower = any(hasattr(owner, "get_image_features") for owner in (model, model.base_model))
    if not has_tower or model.config.is_encoder_decoder or getattr(model.config, "image_token_id", None) is None:
        return False
    if checkpoint.task == "text-generation" and variant.source.task is None:
        return variant.shapes.kv_cache is not None and checkpoint.preprocessors.combined is not None
    return checkpoint.task == "image-to-text"


def with_default_cache(checkpoint: Checkpoint, variant: Variant) -> Variant:
    """A vision-language model has no program without a cache."""
    if variant.shapes.kv_cache is not None or not takes_images(checkpoint, variant):
        return variant
    positions = setting(checkpoint.model.config.get_text_config(), "max_position_embeddings")
    return variant.but(kv_cache=min(IMAGE_CACHE_LENGTH, positions or IMAGE_CACHE_LENGTH))


class PromptFeed(Feed):
    """Each row is a question about one tile, and then the record's text as the answer."""

    def __init__(self, checkpoint: Checkpoint, pad_id: int, variant: Variant) -> None:
        self.model, self.pad_id, self.token_id = checkpoint.model, pad_id, checkpoint.model.config.image_token_id
        self.decoder, self.decoder_start, self.parameters = None, 0, []
        self.tokenizer, config = checkpoint.preprocessors.tokenizer, self.model.config.get_text_config()
        text = TextSource(self.tokenizer, config, config.vocab_size, pad_id, pad_right=True)
        files = [path for path in (variant.data.calibration, variant.data.evaluation) if path is not None]
        self._kind = "text" if files and all(path.suffix.lower() in _TEXT_SUFFIXES for path in files) else "image"
        processor = checkpoint.preprocessors.combined
        pictures = self._noise() if processor is None else PicturePrompts(processor)
        self.sources = {"image": pictures, "text": text}
        prompts = [pictures.encode([Record(seed=number)], 0) for number in range(len(PICTURE_SIZES))]
        tiles = [tiles_of(prompt) for prompt in prompts]
        if processor is not None:
            self.encoder = TileEncoder(self.model, tiles[0][-1])
        for prompt, cut in zip(prompts, tiles, strict=True):
            same_shape = cut[0]["pixel_values"].shape == tiles[0][0]["pixel_values"].shape
            if not same_shape or (prompt["input_ids"] == self.token_id).sum() != len(cut) * self.encoder.shape[0]:
                raise UnsupportedError("its tiles, or the tokens for each, depend on the picture's size")
        self.causal_token_type = None
        if TOKEN_TYPES in prompts[0] and accepts(self.model, TOKEN_TYPES):
            types = prompts[0][TOKEN_TYPES]
            self.causal_token_type = 1 - int(types[prompts[0]["input_ids"] == self.token_id][0])
        self.token_names = ["input_ids", "attention_mask", *[TOKEN_TYPES] * (self.causal_token_type is not None)]
        self.names = [*self.token_names, *self.encoder.names]
        self.question_length = self._question(Record(seed=0), 1)["input_ids"].shape[1]

    def _noise(self) -> NoisePrompts:
        config = self.model.config.vision_config
        sides = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
        shape = (1, getattr(config, "num_channels", 3), *sides)
        try:
            self.encoder = TileEncoder(self.model, {"pixel_values": torch.ones(shape)})
        except ValueError:  # it has an axis for the pictures of each prompt
            shape = (1, *shape)
            self.encoder = TileEncoder(self.model, {"pixel_values": torch.ones(shape)})
        word = 5 + (self.token_id == 5)
        ids = [word, *[self.token_id] * self.encoder.shape[0], word]
        return NoisePrompts(shape, ids, [int(token == self.token_id) for token in ids])

    @property
    def kind(self) -> str:
        return self._kind

    def _question(self, record: Record, tiles: int) -> Tensors:
        """Without all but the picture's last tiles, which for a processor that adds an overview include that."""
        prompt = self.sources["image"].encode([record], 0)
        kept, places = tiles_of(prompt)[-tiles:], (prompt["input_ids"][0] == self.token_id).nonzero()[:, 0]
        order = torch.arange(prompt["input_ids"].shape[1])
        keep = (order < places[0]) | (order >= places[-len(kept) * self.encoder.shape[0]])
        axis = kept[0]["pixel_values"].ndim - 4
        return {name: prompt[name][:, keep] for name in self.token_names if name != "attention_mask"} | {
            name: torch.cat([tile[name] for tile in kept], axis) for name in self.encoder.names
        }

    def _answered(self, record: Record, length: int) -> Tensors:
        row, text = self._question(record, 1), record.text or passages()[record.seed % len(passages())]
        if self.tokenizer is None:
            answer = self.sources["text"].encode([Record(text, seed=record.seed)], length)["input_ids"][0].tolist()
        else:
            answer = self.tokenizer.encode(f" {text}", add_special_tokens=False, truncation=True, max_length=length)
        ids = [*row["input_ids"][0].tolist(), *(x for x in answer if x not in (self.token_id, self.pad_id))][:length]
        row["input_ids"] = torch.tensor([ids + [self.pad_id] * (length - len(ids))])
        row["attention_mask"] = (torch.arange(length) < len(ids)).long()[None]
        if TOKEN_TYPES in row:
            row[TOKEN_TYPES] = torch.nn.functional.pad(
                row[TOKEN_TYPES], (0, length - row[TOKEN_TYPES].shape[1]), value=self.causal_token_type
            )
        return row

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [self._answered(record, max(length, self.question_length + _LEAST_ANSWER_TOKENS)) for record in records]
        return {name: torch.cat([row[name] for row in rows]) for name in self.names}

    def numbered(self, number: int, shape: Shape) -> Inputs:
        """Always one row, since `vision` takes one tile."""
        return self.inputs(numbered_records(number, 1), shape.get(SEQUENCE, 0))

    def chunk(self, shapes: Shapes) -> int:
        """The tokens of one call of prefill, which must hold those of a tile where they attend to each other."""
        least = 1 if self.causal_token_type is None else self.encoder.shape[0]
        if shapes.sequence_length is None:
            usual = max(int(shapes.lengths[0]), 0 if least == 1 else self.question_length + _LEAST_ANSWER_TOKENS)
            return max(least, min(usual, shapes.kv_cache or usual))
        if int(shapes.lengths[0]) < least:
            raise InputError(
                f"the {least} tokens of an image attend to each other, so one call of prefill must hold them all. "
                f"Raise sequence_length to at least {least}."
            )
        return int(shapes.lengths[0])

    def _features(self, row: Tensors) -> torch.Tensor:
        features = torch.zeros(*row["input_ids"].shape, self.encoder.shape[1])
        tiles = [self.encoder(self.model, [tile[name] for name in self.encoder.names]) for tile in tiles_of(row)]
        features[row["input_ids"] == self.token_id] = torch.cat(tiles)
        return features

    def columns(self, number: int, rows: int, count: int) -> Outputs:
        """What prefill takes for `count` tokens that reach into the picture. The example, 0, has no features."""
        row = self.encode(numbered_records(number, 1), count + self.question_length)
        start = max(int((row["input_ids"][0] == self.token_id).nonzero()[0]) - count // 2, 0)
        blank = torch.zeros(*row["input_ids"].shape, self.encoder.shape[1])
        given = {"input_ids": row["input_ids"], "image_features": self._features(row) if number else blank}
        given |= {name: row[name] for name in row if name == TOKEN_TYPES}
        return {name: torch.cat([x[:, start : start + count]] * rows) for name, x in given.items()}

    def vision_program(self) -> Program:
        def tile(number: int) -> Inputs:
            row = self._question(Record(seed=number), 1)
            return tuple(row[name] for name in self.encoder.names)

        module = _Vision(self.model, self.encoder)
        return Program("vision", module, self.encoder.names, tile(0), cache(lambda: [tile(1), tile(2)]), role="vision")

    def require_faithful(self) -> None:
        """Tile by tile and with a cache, a prompt and one more token must give the logits of the plain model."""
        row = self._question(Record(seed=0), 2)
        ids, types = row["input_ids"], [row[name] for name in row if name == TOKEN_TYPES]
        count, more, features = ids.shape[1], ids[:, -1:], self._features(row)
        longer = {"input_ids": torch.cat([ids, more], 1)}
        if types:
            longer[TOKEN_TYPES] = torch.nn.functional.pad(row[TOKEN_TYPES], (0, 1), value=self.causal_token_type)
        expected = self.model(**row | longer, use_cache=True)
        layout = CacheLayout.of(cache_of(expected), count + 2, None)
        empty, names = layout.zeros(cache_of(expected), 1), [IMAGE_FEATURES, *[TOKEN_TYPES] * len(types)]
        for pass_positions in dict.fromkeys((accepts(self.model, "position_ids"), False)):
            wiring = CacheWiring(layout, RotaryRules(self.model, count + 2), pass_positions)
            step, prefill = (
                DecoderStep(self.model, wiring),
                DecoderStep(self.model, wiring, names, images=self.rules("")),
            )
            first = prefill(ids, torch.arange(count)[None], features, *types, *empty)
            second = step(more, torch.tensor([[count]]), *present(first))
            if nearly_equal(expected.logits, torch.cat([first["logits"], second["logits"]], 1)):
                return
        raise UnsupportedError("it does more with a picture than to put its features in the place of its image tokens")

    def rules(self, prefill: str) -> ImageRules:
        return ImageRules(self.token_id, prefill, self.causal_token_type)

    def completing(self, subject: Subject) -> Subject:
        """With the processor among its files, and judged by how well it predicts the answers."""

        def save_files(folder: Path) -> None:
            subject.save_files(folder)
            if (processor := self.sources["image"].preprocessor) is not None:
                processor.save_pretrained(folder)

        @cache
        def data() -> Data:
            found = subject.data()
            batches = [
                [replace(x, labels=self._labels(x.inputs)) for x in xs] for xs in (found.calibration, found.evaluation)
            ]
            return replace(found, calibration=batches[0], evaluation=batches[1], metric=Perplexity())

        return replace(subject, save_files=save_files, data=data)

    def _labels(self, inputs: Inputs) -> torch.Tensor:
        ids, mask = inputs[:2]
        is_answer = mask.bool() & (torch.arange(ids.shape[1]) >= self.question_length) & (ids != self.token_id)
        return ids.masked_fill(~is_answer, IGNORED).roll(-1, 1).long()


class _Vision(torch.nn.Module):
    def __init__(self, model: Any, encoder: TileEncoder) -> None:
        super().__init__()
        self.model, self.encoder, self.training = model, encoder, False

    def forward(self, *tile: torch.Tensor) -> Outputs:
        return {"image_features": self.encoder(self.model, tile)}


class Whole(_Vision):
    """Both halves without a cache, on which quantization is calibrated and judged."""

    def __init__(self, feed: PromptFeed) -> None:
        super().__init__(feed.model, feed.encoder)
        self.token_names, self.token_id, self.fixed = feed.token_names, feed.token_id, {"use_cache": False}

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        text = dict(zip(self.token_names, tensors, strict=False))
        features, is_image = self.encoder(self.model, tensors[len(text) :]), text["input_ids"] == self.token_id
        rows = features[(is_image.cumsum(1) - 1).clamp(0, len(features) - 1)]
        with image_embeddings(self.model, is_image, rows):
            return {"logits": self.model(**text, **self.fixed).logits}


def prompt_feeds(checkpoint: Checkpoint, pad_id: int, variant: Variant) -> Iterable[tuple[Feed, Any]]:
    try:
        feed = _checked_feed(checkpoint, pad_id, variant)
    except UnsupportedError as error:
        if checkpoint.task != "text-generation":
            raise UnsupportedError(f"{error}. Give it example inputs through a `factory`.") from error
        checkpoint.warnings.append(f"the programs take only text, because {error}")
        return candidate_feeds(checkpoint, pad_id, variant)
    if checkpoint.preprocessors.images is not None and checkpoint.preprocessors.combined is None:
        checkpoint.warnings.append(
            "transformers cannot load the checkpoint's processor, so generate takes pictures only as a dict of arrays. "
            "The processor may need another package, such as torchvision."
        )
    if feed.kind == "text" and RECIPES[variant.recipe.name].quantizes:
        checkpoint.warnings.append("the data is text, so the pictures were synthetic. Give a folder of images instead.")
    return [(feed, Whole(feed))]


def _checked_feed(checkpoint: Checkpoint, pad_id: int, variant: Variant) -> PromptFeed:
    if RECIPES[variant.recipe.name].integer_only:
        raise UnsupportedError(f"{variant.recipe.name} takes no vision-language model")
    if variant.shapes.image_size is not None:
        logger.warning("image_size has no effect: a vision-language model's processor sets the size of its tiles")
    try:
        with torch.no_grad():
            feed = PromptFeed(checkpoint, pad_id, variant)
            feed.require_faithful()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a model may reject a lone tile with any exception
        reason = str(error) if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
        raise UnsupportedError(
            f"{type(checkpoint.model).__name__} cannot be split into a program for one tile and a cached decoder: "
            + " ".join(reason.split())[:300].rstrip(".")
        ) from error
    return feed
