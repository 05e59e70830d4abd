"""The programs of `kv_cache`: prefill and decode, or for an encoder-decoder encode and decode."""

import copy
import logging
from dataclasses import replace
from typing import Any

import torch
import transformers
from msgspec import structs

from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend.checkpoints.caches import cache_arguments
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import GENERATING_TASKS, Feed
from compiler.frontend.subject import Subject
from compiler.generation.cache_format import FLOAT32, CacheFormat, RoundingCache
from compiler.generation.decoder_only import decoder_only_programs
from compiler.generation.decoding_rules import decoding_rules
from compiler.generation.encoder_decoder import encoder_decoder_programs
from compiler.generation.programs import CacheOptions
from compiler.generation.vision_language import PromptFeed
from compiler.spec.quality import Quality
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant

logger = logging.getLogger("compiler")

# What measuring a cache's format may cost, in multiplications.
_QUALITY_WORK = 3e11


def _require_generation(checkpoint: Checkpoint, feed: Feed, variant: Variant) -> None:
    generates = checkpoint.task == "text-generation" or isinstance(feed, PromptFeed)
    if not generates and not (checkpoint.task in GENERATING_TASKS and feed.decoder):
        raise InputError(
            f"kv_cache is for decoder-only and encoder-decoder generation, not this {checkpoint.task} model"
        )
    if feed.decoder and RECIPES[variant.recipe.name].integer_only:
        raise InputError(f"with kv_cache, {variant.recipe.name} is for decoder-only text models. Use int8-static.")


def refuse_cache_conflicts(variant: Variant) -> None:
    if variant.shapes.dynamic_axes:
        raise InputError("with kv_cache every size is fixed. Remove `dynamic_axes`.")
    for key, sizes in (("batch_size", variant.shapes.batches), ("sequence_length", variant.shapes.lengths)):
        if sizes == "dynamic" or len(sizes) > 1:
            raise InputError(f"with kv_cache, {key} must be one number. A longer prompt is prefilled in chunks.")
    if RECIPES[variant.recipe.name].integer_only and variant.shapes.cache_dtype not in (None, "int8"):
        raise InputError(f"{variant.recipe.name} has no floats, so its cache is of integers. Remove kv_cache.dtype.")
    if variant.shapes.outputs not in (None, ("logits",)):
        raise InputError("with kv_cache the outputs are the logits and the cache. Remove `outputs`.")


def with_cache(subject: Subject, checkpoint: Checkpoint, feed: Feed, variant: Variant) -> Subject:
    """The subject with the cached programs in the place of its own, and with what `generate` needs to know."""
    _require_generation(checkpoint, feed, variant)
    model, options = checkpoint.model, _options(feed, variant)
    warnings, facts, notes = list(subject.warnings), subject.facts, list[str]()
    rules = decoding_rules(model, options.capacity, feed.decoder_start if feed.decoder else None, warnings)
    try:
        with torch.no_grad():
            if feed.decoder:
                programs = encoder_decoder_programs(model, feed, subject.calibration_program, options, warnings)
            else:
                programs, rules = decoder_only_programs(checkpoint, feed, options, rules, notes)
    except ConversionError:
        raise
    except Exception as error:  # a model may reject a fixed-size cache with any exception
        raise UnsupportedError(
            f"{type(model).__name__} does not run with a fixed-size cache: {type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]} Give `sequence_length` without `kv_cache`, for one forward pass."
        ) from error
    if rules.any_positions is False:
        notes.append("This model counts positions itself: position_ids must be consecutive, and equal in every row.")
    for note in notes:
        logger.warning(note)
    facts.notes = [*facts.notes, *notes]
    subject = replace(subject, programs=programs, warnings=warnings)
    if isinstance(feed, PromptFeed):
        subject = feed.completing(subject)
    if options.format != FLOAT32:
        rules = structs.replace(rules, cache_quality=_cache_quality(subject, feed, options.format))
    facts.generation = rules
    return subject


def _options(feed: Feed, variant: Variant) -> CacheOptions:
    shapes = variant.shapes
    assert shapes.kv_cache is not None
    chunk = feed.chunk(shapes) if isinstance(feed, PromptFeed) else int(shapes.lengths[0])
    if not feed.decoder and shapes.kv_cache < chunk:
        raise InputError(
            f"kv_cache {shapes.kv_cache} is shorter than sequence_length {chunk}, "
            "so one prefill would not fit. Raise the first or lower the second."
        )
    # An integer-only recipe gives the cache its integers, as it does every other tensor.
    integer_only = RECIPES[variant.recipe.name].integer_only
    is_plain = shapes.cache_dtype is None or integer_only
    format = FLOAT32 if is_plain else CacheFormat(getattr(torch, str(shapes.cache_dtype)))
    is_given, last_logits = shapes.sequence_length is not None, shapes.cache_logits == "last"
    return CacheOptions(int(shapes.batches[0]), chunk, is_given, shapes.kv_cache, format, last_logits, integer_only)


@torch.no_grad()
def _cache_quality(subject: Subject, feed: Feed, format: CacheFormat) -> Quality:
    """The float model with this cache against itself with a float32 one, on the evaluation data."""
    data, plain = subject.data(), subject.calibration_program.module
    rounding: Any = copy.copy(plain)
    tokens = subject.calibration_program.example[feed.names.index(feed.token_names[0])].numel()
    batches = data.evaluation[: max(2, int(_QUALITY_WORK / (tokens * (subject.facts.parameters or 1))))]
    summaries: tuple[list[Any], list[Any]] = [], []
    for batch in batches:
        empty: Any = RoundingCache(rounding.model.config, format)
        if feed.decoder:
            empty = transformers.EncoderDecoderCache(empty, transformers.DynamicCache())
        rounding.fixed = {**rounding.fixed, **cache_arguments(rounding.model, empty)}
        for module, found in zip((plain, rounding), summaries, strict=True):
            found.append(data.metric.summarize(module(*batch.inputs), batch))
    return structs.replace(data.metric.compare(*summaries), data=data.evaluation_source)
