"""A checkpoint's `Subject`: programs that generate where it has a cache, and otherwise one forward pass."""

from dataclasses import replace
from functools import partial

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import candidate_feeds
from compiler.frontend.checkpoints.owners import owner_answer
from compiler.frontend.checkpoints.positions import model_positions
from compiler.frontend.pretrained import forward_pass
from compiler.frontend.subject import Subject
from compiler.generation import vision_language
from compiler.generation.cached_programs import refuse_cache_conflicts, with_cache
from compiler.spec.defaults import (
    DEFAULT_CACHE_LENGTH,
    DEFAULT_ENCODER_LENGTH,
    DEFAULT_SPEECH_SECONDS,
    leaves_programs_open,
)
from compiler.spec.variant import DEFAULT_SEQUENCE_LENGTH, Variant


def subject_from_checkpoint(checkpoint: Checkpoint, variant: Variant) -> Subject:
    subject = _subject(checkpoint, variant)
    return replace(subject, owner_answer=partial(owner_answer, checkpoint, subject, variant))


def _subject(checkpoint: Checkpoint, variant: Variant) -> Subject:
    if variant.shapes.kv_cache is not None:
        return _generating(checkpoint, variant)
    cached = variant.but(kv_cache=min(model_positions(checkpoint) or DEFAULT_CACHE_LENGTH, DEFAULT_CACHE_LENGTH))
    if vision_language.takes_images(checkpoint, variant):  # which has no program without a cache
        return _generating(checkpoint, cached)
    refusal = None
    if checkpoint.generates and leaves_programs_open(variant.shapes):
        try:
            return _generating(checkpoint, _with_default_encoder(checkpoint, cached))
        except (InputError, UnsupportedError) as error:
            refusal = f"The program is one forward pass, and cannot generate. With a cache: {error}"
    subject = forward_pass(checkpoint, _within_positions(variant, model_positions(checkpoint)))[0]
    return replace(subject, warnings=[*subject.warnings, refusal]) if refusal else subject


def _generating(checkpoint: Checkpoint, variant: Variant) -> Subject:
    refuse_cache_conflicts(variant)
    takes_images = vision_language.takes_images(checkpoint, variant)
    if not takes_images:
        capacity = None if checkpoint.model.config.is_encoder_decoder else variant.shapes.kv_cache
        variant = _within_positions(variant, model_positions(checkpoint), capacity)
    subject, feed = forward_pass(checkpoint, variant, vision_language.prompt_feeds if takes_images else candidate_feeds)
    return with_cache(subject, checkpoint, feed, variant)


def _with_default_encoder(checkpoint: Checkpoint, variant: Variant) -> Variant:
    """An encoder takes its whole input at once, so its size must hold a usual text or utterance."""
    model, extractor = checkpoint.model, checkpoint.preprocessors.audio
    if model.config.is_encoder_decoder and model.main_input_name == "input_ids":
        length = min(model_positions(checkpoint) or DEFAULT_ENCODER_LENGTH, DEFAULT_ENCODER_LENGTH)
        return variant.but(sequence_length=(length,))
    has_no_window = extractor is not None and not hasattr(extractor, "n_samples")
    is_open = has_no_window and variant.shapes.audio_seconds is None
    return variant.but(audio_seconds=DEFAULT_SPEECH_SECONDS) if is_open else variant


def _within_positions(variant: Variant, *limits: int | None) -> Variant:
    """The default length is lowered for a model, or a cache, that holds less."""
    length = min(filter(None, (*limits, DEFAULT_SEQUENCE_LENGTH)))
    is_lowered = variant.shapes.sequence_length is None and length < DEFAULT_SEQUENCE_LENGTH
    return variant.but(sequence_length=(length,)) if is_lowered else variant
