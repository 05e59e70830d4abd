"""Which models take images in their prompts, how they are fed, and the program `vision`."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from compiler.common.pictures import PATCH_GRID, PIXELS, TYPE_NAMES, Pictures, rotary_positions
from compiler.data.batches import Data
from compiler.data.metrics import IGNORED, Perplexity
from compiler.data.modalities import Tensors, TextSource
from compiler.data.records import Record, passages
from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import Feed, candidate_feeds, numbered_records
from compiler.frontend.shapes import SEQUENCE, Shape
from compiler.frontend.subject import Subject
from compiler.generation.image_embeddings import image_embeddings, token_types_keyword
from compiler.generation.image_encoders import BucketEncoder, ImageEncoder, TileEncoder, encoder_for
from compiler.generation.picture_check import as_prompt, faithful_rules, in_pytorch
from compiler.generation.picture_prompts import TRIAL_SIZES, NoisePrompts, PicturePrompts
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import (
    DEFAULT_PICTURE_SIZES,
    IMAGE_FEATURES,
    IMAGE_TOKENS,
    ROTARY_POSITIONS,
    TOKEN_TYPES,
    VALID_FEATURES,
    ImageRules,
)
from compiler.spec.manifest import Annotation
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Shapes, Variant

logger = logging.getLogger("compiler")

_LEAST_ANSWER_TOKENS = 24
# Of the pictures in samples, where a picture's size sets its count of tokens: all samples must have one shape.
_SAMPLE_SIZE = (224, 280)
# Of a picture that shows the most tokens that a processor gives.
_HUGE_SIZE = (2048, 2048)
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


class PromptFeed(Feed):
    """Each row is a question about one call's worth of a picture, and then the record's text as the answer."""

    # Of a row of features. The first call of the encoder shows it.
    width = 0

    def __init__(self, checkpoint: Checkpoint, pad_id: int, variant: Variant, in_buckets: bool) -> None:
        self.model, self.pad_id, self.token_id = checkpoint.model, pad_id, checkpoint.model.config.image_token_id
        self.decoder, self.decoder_start, self.parameters = None, 0, []
        self.tokenizer, config = checkpoint.preprocessors.tokenizer, self.model.config.get_text_config()
        text = TextSource(self.tokenizer, config, config.vocab_size, pad_id, pad_right=True)
        files = [path for path in (variant.data.calibration, variant.data.evaluation) if path is not None]
        self._kind = "text" if files and all(path.suffix.lower() in _TEXT_SUFFIXES for path in files) else "image"
        processor = checkpoint.preprocessors.combined
        stand_in = NoisePrompts(self.model, checkpoint.preprocessors.images)
        self.prompts = stand_in if processor is None else PicturePrompts(processor)
        self.sources = {"image": self.prompts, "text": text}

        sizes = (variant.shapes.picture_sizes or DEFAULT_PICTURE_SIZES) if in_buckets else TRIAL_SIZES
        prompts = {size: self.prompts.encode([Record(seed=number)], 0, size) for number, size in enumerate(sizes)}
        trials = list(prompts.values())
        self.encoder = BucketEncoder(self.model, prompts) if in_buckets else encoder_for(self.model, trials[0])
        self.images = self.encoder.rules(self.token_id)
        rows, self.width = self.encoder(self.model, self._calls(trials[0])[-1])[IMAGE_FEATURES].shape
        self.tile_tokens = self.encoder.tile_tokens(rows)
        self.sample_size = sizes[0] if in_buckets else None if self.tile_tokens else _SAMPLE_SIZE
        if isinstance(self.encoder, TileEncoder):
            trials = [self._with_two_tiles(trials)]
        self.images = faithful_rules(self.model, self.encoder, self.width, trials)
        # The most tokens of one call of `vision`.
        self.call_tokens = self._picture_capacity(variant.shapes) if self.encoder.has_capacity else rows

        self.token_names = ["input_ids", "attention_mask"]
        self.token_names += [TOKEN_TYPES] * (self.images.causal_token_type is not None)
        self.token_names += [ROTARY_POSITIONS] * self.images.has_rotary_axes
        question = self._question(Record(seed=0))
        self.picture_names = list(self.encoder.shapes(trials[0]))
        self.names = [*self.token_names, *self.picture_names]
        self.question_length = question["input_ids"].shape[1]

    @property
    def kind(self) -> str:
        return self._kind

    def _pictures(self, prompt: Tensors) -> Pictures:
        encoder = self.encoder.for_prompt(prompt)
        return in_pytorch(self.model, encoder, self.images, encoder.shapes(prompt), self.width)

    def _calls(self, prompt: Tensors) -> list[Tensors]:
        calls = self._pictures(prompt).calls(as_prompt(prompt).media)
        return [{name: torch.tensor(x) for name, x in call.items()} for call in calls]

    def _picture_capacity(self, shapes: Shapes) -> int:
        if shapes.image_tokens is not None:
            return shapes.image_tokens
        limits = [IMAGE_TOKENS, shapes.kv_cache or IMAGE_TOKENS]
        if self.prompts.preprocessor is not None:
            limits.append(int((self.prompts.encode([Record()], 0, _HUGE_SIZE)["input_ids"] == self.token_id).sum()))
        return min(limits)

    def _with_two_tiles(self, prompts: Sequence[Tensors]) -> Tensors:
        """A prompt that is quick to try. Each of `prompts` must have as many tokens for a tile as the first has."""
        for prompt in prompts:
            count = int((prompt["input_ids"] == self.token_id).sum())
            is_alike = self.encoder.shapes(prompt) == self.encoder.shapes(prompts[0])
            if not is_alike or count != len(self._calls(prompt)) * (self.tile_tokens or 0):
                raise UnsupportedError("its tiles, or the tokens for each, depend on the picture's size")
        kept = self._calls(prompts[0])[-2:]
        axis = kept[0][PIXELS].ndim - 4
        tiles = {name: torch.cat([tile[name] for tile in kept], axis) for name in kept[0]}
        return self._text_for(prompts[0], len(kept) * (self.tile_tokens or 0)) | tiles

    def _text_for(self, prompt: Tensors, count: int) -> Tensors:
        """The tokens and their types, with only the last `count` image tokens. 0 keeps them all."""
        ids = prompt["input_ids"][0]
        order, places = torch.arange(len(ids)), (ids == self.token_id).nonzero()[:, 0]
        keep = (order < places[0]) | (order >= places[-count])
        return {name: prompt[name][:, keep] for name in ("input_ids", *TYPE_NAMES) if name in prompt}

    def _question(self, record: Record) -> Tensors:
        """The inputs for a question about one tile or picture.

        Of several tiles it keeps the last, which is the overview for most processors that add one.
        """
        prompt = self.prompts.encode([record], 0, self.sample_size)
        (*others, call), count = self._calls(prompt), self.tile_tokens or 0
        if others and not count:
            count = int(self.encoder(self.model, call)[VALID_FEATURES])
        text = self._text_for(prompt, count)
        row = {"input_ids": text["input_ids"], **call}
        row |= {PATCH_GRID: prompt[PATCH_GRID]} if self.images.has_rotary_axes else {}
        if self.images.causal_token_type is not None:
            row[TOKEN_TYPES] = text[str(token_types_keyword(self.model))]
        return row

    def _answered(self, record: Record, length: int) -> Tensors:
        row, text = self._question(record), record.text or passages()[record.seed % len(passages())]
        if self.tokenizer is None:
            answer = self.sources["text"].encode([Record(text, seed=record.seed)], length)["input_ids"][0].tolist()
        else:
            answer = self.tokenizer.encode(f" {text}", add_special_tokens=False, truncation=True, max_length=length)
        ids = [*row["input_ids"][0].tolist(), *(x for x in answer if x not in (self.token_id, self.pad_id))][:length]
        row["input_ids"] = torch.tensor([ids + [self.pad_id] * (length - len(ids))])
        row["attention_mask"] = (torch.arange(length) < len(ids)).long()[None]
        if TOKEN_TYPES in row:
            row[TOKEN_TYPES] = torch.nn.functional.pad(
                row[TOKEN_TYPES], (0, length - row[TOKEN_TYPES].shape[1]), value=self.images.causal_token_type
            )
        if self.images.has_rotary_axes:
            row[ROTARY_POSITIONS] = torch.from_numpy(rotary_positions(as_prompt(row), self.images))[None]
        return row

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        rows = [self._answered(record, max(length, self.question_length + _LEAST_ANSWER_TOKENS)) for record in records]
        return {name: torch.cat([row[name] for row in rows]) for name in self.names}

    def numbered(self, number: int, shape: Shape) -> Inputs:
        """Always one row, since `vision` takes one tile or picture."""
        return self.inputs(numbered_records(number, 1), shape.get(SEQUENCE, 0))

    def chunk(self, shapes: Shapes) -> int:
        """The tokens of one call of prefill, which must hold those of an image where they attend to each other."""
        least = 1 if self.images.causal_token_type is None else self.call_tokens
        if shapes.sequence_length is None:
            usual = max(int(shapes.lengths[0]), 0 if least == 1 else self.question_length + _LEAST_ANSWER_TOKENS)
            return max(least, min(usual, shapes.kv_cache or usual))
        if int(shapes.lengths[0]) < least:
            raise InputError(
                f"the {least} tokens of an image attend to each other, so one call of prefill must hold them all. "
                f"Raise sequence_length to at least {least}."
            )
        return int(shapes.lengths[0])

    def columns(self, number: int, rows: int, count: int) -> Outputs:
        """What prefill takes for `count` tokens that reach into the picture. The example, 0, has no features."""
        row = self.encode(numbered_records(number, 1), count + self.question_length)
        is_image = row["input_ids"] == self.token_id
        given = {"input_ids": row["input_ids"], IMAGE_FEATURES: torch.zeros(*is_image.shape, self.width)}
        if number:
            features = self.encoder(self.model, {name: row[name] for name in self.picture_names})[IMAGE_FEATURES]
            given[IMAGE_FEATURES][is_image] = features[: int(is_image.sum())]
        given |= {name: row[name] for name in (TOKEN_TYPES, ROTARY_POSITIONS) if name in row}
        start = max(int(is_image[0].nonzero()[0]) - count // 2, 0)
        if ROTARY_POSITIONS in given:
            given[ROTARY_POSITIONS] = (given[ROTARY_POSITIONS] - start).clamp(min=0)
        return {name: torch.cat([x[:, start : start + count]] * rows) for name, x in given.items()}

    def vision_programs(self) -> list[Program]:
        programs = [self._vision_program(bucket.program, bucket.size) for bucket in self.images.buckets or ()]
        return programs or [self._vision_program("vision", None)]

    def _vision_program(self, name: str, size: tuple[int, int] | None) -> Program:
        merged, tokens = self.images.patches_merged if self.encoder.has_capacity else None, self.call_tokens
        encoder = self.encoder.for_prompt(prompt := self.prompts.encode([Record()], 0, size))
        names = list(encoder.shapes(prompt))

        def inputs(number: int) -> Inputs:
            if merged is None:
                return tuple(self._calls(self.prompts.encode([Record(seed=number)], 0, size))[-1].values())
            # One picture nearly fills the program, and the other leaves most of it to filler.
            lines = max(1, round(tokens**0.5) // (1 + number))
            grid = torch.tensor([[1, lines * merged, max(1, tokens // lines // number**2 if number else 1) * merged]])
            patches, index = self._question(Record(seed=number))[PIXELS][0], torch.arange(tokens * merged**2)
            patches = patches[index % len(patches)]
            patches[int(grid.prod()) :] = 0
            return patches[None], grid

        annotations = {PATCH_GRID: Annotation(range=(1, tokens * merged))} if merged else {}
        module, samples = _Vision(self.model, encoder, names), cache(lambda: [inputs(1), inputs(2)])
        return Program(name, module, names, inputs(0), samples, role="vision", annotations=annotations)

    def rules(self, prefill: str) -> ImageRules:
        return structs.replace(self.images, prefill=prefill)

    def completing(self, subject: Subject) -> Subject:
        """The subject with the processor among its files, and the answers' perplexity as its metric."""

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
    def __init__(self, model: Any, encoder: ImageEncoder, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.encoder, self.names, self.training = model, encoder, names, False

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        return self.encoder(self.model, dict(zip(self.names, tensors, strict=True)))


class Whole(_Vision):
    """The vision encoder and the language model without a cache, on which quantization is calibrated and judged."""

    def __init__(self, feed: PromptFeed) -> None:
        super().__init__(feed.model, feed.encoder, feed.picture_names)
        self.token_names, self.token_id, self.fixed = feed.token_names, feed.token_id, {"use_cache": False}

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        text = dict(zip(self.token_names, tensors, strict=False))
        features, is_image = super().forward(*tensors[len(text) :])[IMAGE_FEATURES], text["input_ids"] == self.token_id
        rows = features[(is_image.cumsum(1) - 1).clamp(0, len(features) - 1)]
        if TOKEN_TYPES in text:
            text[str(token_types_keyword(self.model))] = text.pop(TOKEN_TYPES)
        if ROTARY_POSITIONS in text:
            text["position_ids"] = text.pop(ROTARY_POSITIONS).permute(2, 0, 1)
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
        feed = _feed(checkpoint, pad_id, variant, in_buckets=False)
    except UnsupportedError as error:
        logger.info("trying one program for each picture size, since %s", error)
        feed = _feed(checkpoint, pad_id, variant, in_buckets=True)
    if variant.shapes.image_tokens is not None and not feed.encoder.has_capacity:
        logger.warning("image_tokens has no effect: this model's programs take tiles, or pictures of known sizes")
    if variant.shapes.picture_sizes is not None and not feed.images.buckets:
        logger.warning("picture_sizes has no effect: this model's programs take pictures of any size")
    if feed.images.buckets and variant.shapes.picture_sizes is None:
        checkpoint.warnings.append(
            "this model's image encoder must know a picture's size ahead, so a prompt takes one picture, which the "
            f"processor must lay out as it does one of {list(feed.images.buckets[0].size)}. List your own sizes in "
            "`picture_sizes`."
        )
    return feed


def _feed(checkpoint: Checkpoint, pad_id: int, variant: Variant, in_buckets: bool) -> PromptFeed:
    try:
        with torch.no_grad():
            return PromptFeed(checkpoint, pad_id, variant, in_buckets)
    except MemoryError:
        raise
    except Exception as error:  # a model may reject a lone tile, or filler, with any exception
        reason = str(error) if isinstance(error, ConversionError) else f"{type(error).__name__}: {error}"
        raise UnsupportedError(
            f"{type(checkpoint.model).__name__} cannot be split into a program for its pictures and a cached decoder: "
            + " ".join(reason.split())[:300].rstrip(".")
        ) from error
