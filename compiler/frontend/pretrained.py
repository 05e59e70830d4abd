"""A `Subject` whose programs are one forward pass of a transformers model."""

import copy
import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from compiler.data.modalities import AudioSource, ImageSource
from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend import extents, shapes
from compiler.frontend.checkpoints import components
from compiler.frontend.checkpoints.checkpoint import Checkpoint, save_labels
from compiler.frontend.checkpoints.feed import Feed, TaskModule, candidate_feeds
from compiler.frontend.checkpoints.padding_token import choose_pad_token
from compiler.frontend.checkpoints.padding_trials import clip_rules, text_rules
from compiler.frontend.checkpoints.positions import longest_text, model_positions
from compiler.frontend.checkpoints.restoring import restore_after_each_call
from compiler.frontend.checkpoints.saved_config import save_config
from compiler.frontend.dynamic_axes import with_dynamic_axes
from compiler.frontend.experts import use_static_experts
from compiler.frontend.noise import Draws, with_noise_inputs
from compiler.frontend.prequantized.weights import quantized_count
from compiler.frontend.shapes import BATCH, SEQUENCE, Shape
from compiler.frontend.subject import Subject
from compiler.frontend.task_data import task_data
from compiler.graph.program import Outputs
from compiler.spec.model_facts import ModelFacts, TextRules
from compiler.spec.readers import Sizes
from compiler.spec.tasks import TASKS
from compiler.spec.variant import DEFAULT_SEQUENCE_LENGTH, Variant

logger = logging.getLogger("compiler")

_MAX_NAMED_WEIGHTS = 12
# From a checkpoint, its pad token and the variant to the ways in which the model might be fed.
Feeds = Callable[[Checkpoint, int, Variant], Iterable[tuple[Feed, Any]]]


def forward_pass(checkpoint: Checkpoint, variant: Variant, feeds: Feeds = candidate_feeds) -> tuple[Subject, Feed]:
    """The subject, and the first of `feeds` on which the model runs."""
    model = checkpoint.model
    model.config.return_dict = True
    use_static_experts(model)
    restore_after_each_call(model)
    variant = components.with_embeddings_only(variant)
    pad_id, notes = choose_pad_token(checkpoint), list(checkpoint.notes)
    own_images = copy.deepcopy(checkpoint.preprocessors.images)  # as the feed sets it to give one size
    with Draws() as draws:
        feed, module, shape, outputs = _working_feed(checkpoint, pad_id, variant, feeds)
    seeded = _check_missing_weights(checkpoint, module, feed.numbered(0, shape), outputs, variant)
    _note_unused_keys(feed, variant)

    task = checkpoint.task
    if task == "feature-extraction" and list(feed.sources) == ["image"]:
        task = "image-feature-extraction"
    facts = ModelFacts(
        task=task,
        architecture=type(model).__name__,
        license=checkpoint.licence,
        parameters=sum(parameter.numel() for parameter in model.parameters()) + quantized_count(model),
        seeded_weights=seeded,
        notes=notes,
        max_tokens=longest_text(checkpoint) if feed.token_names else None,
        generates=checkpoint.generates,
        pad_token_id=pad_id if feed.token_names else None,
    )
    _describe_media(feed, facts, notes)
    if facts.image_size and not variant.shapes.image_size:
        _keep_or_note_processor(checkpoint, own_images, facts, variant)

    sizes: dict[str, Sizes] = {BATCH: variant.shapes.batches}
    if feed.token_names:
        sizes[SEQUENCE] = variant.shapes.lengths
    longest = min(longest_text(checkpoint) or shapes.MAX_DYNAMIC_SEQUENCE, shapes.MAX_DYNAMIC_SEQUENCE)
    family = shapes.Family(
        module,
        feed.names,
        feed.axes(),
        example=partial(feed.numbered, 0),
        sample=lambda shape, index: feed.numbered(1 + index, shape),
        largest=lambda symbol: extents.MAX_DYNAMIC_BATCH if symbol == BATCH else longest,
        usual={BATCH: 1, SEQUENCE: min(DEFAULT_SEQUENCE_LENGTH, longest)},
        padding={name: pad_id for name in feed.token_names if name.endswith("input_ids")},
        causal=task == "text-generation",
        size_bound=variant.shapes.size_bound,
    )
    family, sizes = with_dynamic_axes(family, sizes, variant.shapes)
    programs, calibration_program, facts.buckets = shapes.programs_of(family, sizes)
    if variant.shapes.components:
        programs = components.tower_programs(module, feed, family, sizes, variant, notes)

    if feed.token_names and variant.shapes.kv_cache is None:
        stated = checkpoint.sentence_parts.rules if checkpoint.sentence_parts else TextRules()
        facts.text = text_rules(stated, module, feed, pad_id, shape[SEQUENCE])
        if stated.max_tokens:
            lengths = variant.shapes.lengths
            _limit_texts(checkpoint, stated.max_tokens, longest if lengths == "dynamic" else max(lengths))
            facts.max_tokens = longest_text(checkpoint)

    if isinstance(audio := feed.sources.get("audio"), AudioSource) and not feed.token_names:
        facts.clips = clip_rules(module, feed, audio)

    def save_files(folder: Path) -> None:
        checkpoint.preprocessors.save(folder)
        save_config(model, folder)
        if TASKS[task].labelled:
            save_labels(model.config, folder)

    data = cache(
        partial(
            task_data, checkpoint, feed, calibration_program, {name: y.shape for name, y in outputs.items()}, variant
        )
    )
    subject = Subject(programs, calibration_program, data, save_files, facts, checkpoint.warnings)
    return with_noise_inputs(subject) if draws.seen and variant.shapes.kv_cache is None else subject, feed


def _keep_or_note_processor(checkpoint: Checkpoint, own: Any, facts: ModelFacts, variant: Variant) -> None:
    """For a checkpoint whose image processor, `own`, gives each picture a size of its own."""
    if own.to_dict() == checkpoint.preprocessors.images.to_dict():
        return
    if {2, 3} <= set((variant.shapes.dynamic_axes or {}).get("pixel_values", ())):
        checkpoint.preprocessors.images, facts.image_size = own, None
        return
    checkpoint.warnings.append(
        "The checkpoint's processor keeps a picture's proportions, and the program takes one size, so the bundle's "
        "processor stretches each picture to it. Name the height and the width in `dynamic_axes` to keep them."
    )


def _limit_texts(checkpoint: Checkpoint, limit: int, longest: int) -> None:
    checkpoint.preprocessors.tokenizer.model_max_length = limit
    if longest > limit:
        checkpoint.warnings.append(
            f"sentence-transformers cuts a text at its max_seq_length, {limit} tokens, so `predict` refuses a longer "
            f"one, though the program takes up to {longest}."
        )


def _working_feed(
    checkpoint: Checkpoint, pad_id: int, variant: Variant, feeds: Feeds
) -> tuple[Feed, TaskModule, Shape, Outputs]:
    """The first set of inputs on which the model runs, with the shape tried and the outputs."""
    limit = model_positions(checkpoint)
    length = min(16, limit or 16) if variant.shapes.lengths == "dynamic" else max(variant.shapes.lengths)
    shape = {BATCH: 1, SEQUENCE: length}
    failure: ConversionError | None = None
    for feed, module in feeds(checkpoint, pad_id, variant):
        inputs = feed.numbered(0, shape)
        try:
            with torch.no_grad():
                return feed, module, shape, module(*inputs)
        except ConversionError:
            raise
        except Exception as error:  # a model may reject its inputs with any exception
            given = ", ".join(f"{name} {list(x.shape)}" for name, x in zip(feed.names, inputs, strict=True))
            if feed.token_names and limit and length > limit:
                failure = InputError(
                    f"sequence_length {length} is more than this model takes: it has {limit} positions. Lower it."
                )
            else:
                failure = UnsupportedError(
                    f"{type(checkpoint.model).__name__} does not run in PyTorch on {given}: {type(error).__name__}: "
                    f"{' '.join(str(error).split())[:400]} Check `task` and the sizes, or give inputs with a `factory`."
                )
            failure.__cause__ = error
    raise failure or UnsupportedError("the checkpoint has no processor to make inputs with. Use a `factory`.")


def _check_missing_weights(
    checkpoint: Checkpoint, module: TaskModule, inputs: tuple, outputs: Outputs, variant: Variant
) -> list[str]:
    """The weights that had to be seeded. Those that no output depends on, such as training aids, do not count."""
    missing = checkpoint.missing_weights
    if not missing:
        return []
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    poisoned = {
        key: torch.full_like(tensors[key], torch.nan)
        for key in (f"model.{name}" for name in missing)
        if key in tensors and tensors[key].is_floating_point()
    }
    try:
        with torch.no_grad():
            changed = torch.func.functional_call(module, poisoned, inputs, tie_weights=False)
        affected = [name for name in outputs if not torch.equal(outputs[name], changed[name])]
    except (RuntimeError, ValueError, IndexError):
        affected = list(outputs)
    if affected and not variant.source.allow_missing_weights:
        more = f" and {len(missing) - _MAX_NAMED_WEIGHTS} more" if len(missing) > _MAX_NAMED_WEIGHTS else ""
        sound = [name for name in outputs if name not in affected]
        raise InputError(
            f"the checkpoint lacks weights, or has them in another shape, that {checkpoint.task} needs: "
            f"{', '.join(missing[:_MAX_NAMED_WEIGHTS])}{more}. Choose the `task` that it was trained for, "
            + (f"keep only `outputs: [{', '.join(sound)}]`, " if sound else "")
            + "or set `allow_missing_weights: true` to fill them with seeded random values."
        )
    return missing if affected else []


def _note_unused_keys(feed: Feed, variant: Variant) -> None:
    """Warns of each key that does not apply to this model.

    That is no error, because a list's `defaults` reach models of every kind.
    """
    used = {
        "sequence_length": bool(feed.token_names),
        "image_size": "image" in feed.sources,
        "audio_seconds": "audio" in feed.sources,
    }
    for key, applies in used.items():
        if key == "sequence_length" and variant.shapes.lengths == "dynamic" and not applies and "audio" in feed.sources:
            raise InputError(
                f"sequence_length counts tokens, and the model takes {', '.join(feed.names)}. For audio of any length, "
                f"name its axis of time, as in `dynamic_axes: {{{feed.names[0]}: {{1: samples}}}}`."
            )
        if key in variant.given() and not applies:
            logger.warning("%s has no effect: the model takes %s", key, ", ".join(feed.names))


def _describe_media(feed: Feed, facts: ModelFacts, notes: list[str]) -> None:
    for kind, source in feed.sources.items():
        if source.preprocessor is None:
            notes.append(f"The checkpoint has no preprocessing for {kind}, so its samples are random.")
        elif isinstance(source, ImageSource) and source.size:
            facts.image_size = list(source.size)
            if source.resize_first:
                notes.append("The image processor cannot give this size: resize pictures to image_size before it.")
        elif isinstance(source, AudioSource):
            facts.sampling_rate, facts.audio_seconds = source.rate, source.count / source.rate
