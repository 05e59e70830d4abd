"""A checkpoint's `Subject`: programs that generate where it has a cache, and otherwise one forward pass."""

from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import candidate_feeds
from compiler.frontend.pretrained import forward_pass
from compiler.frontend.subject import Subject
from compiler.generation import vision_language
from compiler.generation.cached_programs import refuse_cache_conflicts, with_cache
from compiler.spec.variant import Variant


def subject_from_checkpoint(checkpoint: Checkpoint, variant: Variant) -> Subject:
    variant = vision_language.with_default_cache(checkpoint, variant)
    if variant.shapes.kv_cache is None:
        return forward_pass(checkpoint, variant)[0]
    refuse_cache_conflicts(variant)
    feeds = vision_language.prompt_feeds if vision_language.takes_images(checkpoint, variant) else candidate_feeds
    subject, feed = forward_pass(checkpoint, variant, feeds)
    return with_cache(subject, checkpoint, feed, variant)
