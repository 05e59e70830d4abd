"""The programs of `kv_cache`: prefill and decode, or for an encoder-decoder encode and decode."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from msgspec import structs
from transformers.modeling_outputs import BaseModelOutput

from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend.checkpoint import Checkpoint
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.feed import DECODER_INPUT, GENERATING_TASKS, Feed, numbered_records
from compiler.frontend.generation import kv_cache
from compiler.frontend.generation.decoding_rules import decoding_rules
from compiler.frontend.generation.kv_cache import FLOAT32, CacheFormat
from compiler.frontend.generation.steps import Decode, Encode, ImageStep, Step, accepts, present
from compiler.frontend.generation.vision_language import PromptFeed
from compiler.frontend.shapes import BATCH, SEQUENCE
from compiler.frontend.subject import Subject
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import GenerationRules
from compiler.spec.manifest import Annotation
from compiler.spec.quality import Quality
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant

logger = logging.getLogger("compiler")

STEPS = 3  # of generation, in the samples
_CHECKED_TOKENS = 320
# What measuring a cache's format may cost, in multiplications.
_QUALITY_WORK = 3e11
_NOTABLE_LOSS = 0.02

Run = Callable[..., Outputs]
# From a sample's number to what a prefill takes besides the positions and the cache, input_ids first.
Columns = Callable[[int], Outputs]


@dataclass(frozen=True)
class Sizes:
    batch: int
    # The tokens of one call of prefill, or of a text encoder.
    chunk: int
    slots: int
    format: CacheFormat
    last_logits: bool


def refuse_cache_conflicts(checkpoint: Checkpoint, feed: Feed, variant: Variant) -> None:
    generates = checkpoint.task == "text-generation" or isinstance(feed, PromptFeed)
    if not generates and not (checkpoint.task in GENERATING_TASKS and feed.decoder):
        raise InputError(
            f"kv_cache is for decoder-only and encoder-decoder generation, not this {checkpoint.task} model"
        )
    for key, sizes in (("batch_size", variant.shapes.batches), ("sequence_length", variant.shapes.lengths)):
        if sizes == "dynamic" or len(sizes) > 1:
            raise InputError(f"with kv_cache, {key} must be one number. A longer prompt is prefilled in chunks.")
    if RECIPES[variant.recipe.name].integer_only:
        if feed.decoder:
            raise InputError(f"with kv_cache, {variant.recipe.name} is for decoder-only text models. Use int8-static.")
        if variant.shapes.cache_dtype not in (None, "int8"):
            raise InputError(
                f"{variant.recipe.name} has no floats, so its cache is of integers. Remove kv_cache.dtype."
            )
    if variant.shapes.outputs not in (None, ("logits",)):
        raise InputError("with kv_cache the outputs are the logits and the cache. Remove `outputs`.")


def with_cache(subject: Subject, checkpoint: Checkpoint, feed: Feed, variant: Variant) -> Subject:
    """The subject with the cached programs in the place of its own, and with what `generate` needs to know."""
    model, sizes = checkpoint.model, _sizes(feed, variant)
    warnings, facts = list(subject.warnings), subject.facts
    rules = decoding_rules(model, sizes.slots, feed.decoder_start if feed.decoder else None, warnings)
    try:
        with torch.no_grad():
            if feed.decoder:
                programs = _encoder_decoder(model, feed, subject.probe, sizes)
            else:
                programs, rules = _decoder_only(checkpoint, feed, sizes, rules)
    except ConversionError:
        raise
    except Exception as error:  # a model may reject a fixed-size cache with any exception
        raise UnsupportedError(
            f"{type(model).__name__} does not run with a fixed-size cache: {type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]} Remove kv_cache."
        ) from error
    if rules.any_positions is False:
        note = "This model counts positions itself: position_ids must be consecutive, and equal in every row."
        facts.notes = [*facts.notes, note]
        logger.warning(note)
    subject = replace(subject, programs=programs, warnings=warnings)
    if isinstance(feed, PromptFeed):
        subject = feed.completing(subject)
    if sizes.format != FLOAT32:
        layers = sum(name.startswith("past.") for name in programs[-1].input_names) // len(sizes.format.parts)
        rules = structs.replace(rules, cache_quality=(found := _cache_quality(subject, feed, layers, sizes.format)))
        if found.loss > _NOTABLE_LOSS:
            warnings.append(
                f"the {variant.shapes.cache_dtype} cache took {found.metric} from {found.float_value:.4g} to "
                f"{found.value:.4g}, a loss of {found.loss:.1%}. Choose another kv_cache.dtype."
            )
    facts.generation = rules
    return subject


def _sizes(feed: Feed, variant: Variant) -> Sizes:
    shapes = variant.shapes
    assert shapes.kv_cache is not None
    chunk = feed.chunk(shapes) if isinstance(feed, PromptFeed) else int(shapes.lengths[0])
    if not feed.decoder and shapes.kv_cache < chunk:
        raise InputError(
            f"kv_cache {shapes.kv_cache} is shorter than sequence_length {chunk}, "
            "so one prefill would not fit. Raise the first or lower the second."
        )
    # An integer-only recipe gives the cache its integers, as it does every other tensor.
    is_plain = shapes.cache_dtype is None or RECIPES[variant.recipe.name].integer_only
    format = FLOAT32 if is_plain else CacheFormat(getattr(torch, str(shapes.cache_dtype)))
    return Sizes(int(shapes.batches[0]), chunk, shapes.kv_cache, format, shapes.cache_logits == "last")


@torch.no_grad()
def _cache_quality(subject: Subject, feed: Feed, layers: int, format: CacheFormat) -> Quality:
    """The float model with this cache against itself with a float32 one, on the evaluation data."""
    data, plain = subject.data(), subject.probe.module
    rounding: Any = copy.copy(plain)
    tokens = subject.probe.example[feed.names.index(feed.token_names[0])].numel()
    batches = data.evaluation[: max(2, int(_QUALITY_WORK / (tokens * (subject.facts.parameters or 1))))]
    summaries: tuple[list[Any], list[Any]] = [], []
    for batch in batches:
        empty = kv_cache.rounding_cache(layers, format, has_encoder=feed.decoder is not None)
        rounding.fixed = {**rounding.fixed, **kv_cache.argument(rounding.model, empty)}
        for module, found in zip((plain, rounding), summaries, strict=True):
            found.append(data.metric.summarize(module(*batch.inputs), batch))
    return structs.replace(data.metric.compare(*summaries), data=data.evaluation_source)


def _require_last_slot(step: Callable[[int], Outputs], length: int) -> None:
    step(0)
    try:
        step(length - 1)
    except (IndexError, RuntimeError) as error:
        raise InputError(f"kv_cache {length} is more than the positions that this model has. Lower it.") from error


def _disagrees(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} gives other logits with a fixed-size cache than without one, "
        "because it works out positions or windows from the cache's size. Remove kv_cache."
    )


def _cached_program(name: str, module: torch.nn.Module, inputs: Outputs, past: Inputs, format: CacheFormat) -> Program:
    caches = dict(zip(format.names("past", len(past)), format.names("present", len(past)), strict=True))
    carried = {name: name for name in inputs if name.startswith("cross.")} | caches
    annotations = {name: Annotation(carried_from=source) for name, source in carried.items()}
    annotations["position_ids"] = Annotation(range=(0, past[0].shape[2] - 1))
    return Program(name, module, [*inputs, *caches], (*inputs.values(), *past), list, annotations=annotations)


def _decoder_only(
    checkpoint: Checkpoint, feed: Feed, sizes: Sizes, rules: GenerationRules
) -> tuple[list[Program], GenerationRules]:
    model = checkpoint.model

    def tokens(number: int, rows: int, count: int) -> torch.Tensor:
        return feed.sources["text"].encode(numbered_records(number, rows, count), count)["input_ids"]

    own = kv_cache.cached_tensors(kv_cache.cache_of(model(input_ids=tokens(0, 1, 2), use_cache=True)))
    ids = tokens(0, 1, min(sizes.slots, _CHECKED_TOKENS))
    pass_positions, any_positions = _check_step(model, ids, FLOAT32.empty(own, 1, sizes.slots))
    rules, empty = structs.replace(rules, any_positions=any_positions), partial(sizes.format.empty, own)
    step = Step(model, pass_positions, sizes.format, sizes.last_logits)

    def positions(start: int, count: int) -> torch.Tensor:
        return torch.arange(start, start + count).repeat(sizes.batch, 1)

    def prefill(name: str, module: torch.nn.Module, columns: Columns) -> Program:
        def inputs(number: int, start: int) -> Outputs:
            given = columns(number)
            return {"input_ids": given["input_ids"], "position_ids": positions(start, sizes.chunk), **given}

        def samples() -> list[Inputs]:
            first = (*inputs(2, 0).values(), *empty(sizes.batch, sizes.slots))
            later = inputs(4, min(sizes.chunk, sizes.slots - sizes.chunk))
            return [first, (*later.values(), *present(module(*first)))]

        program = _cached_program(name, module, inputs(0, 0), empty(sizes.batch, sizes.slots), sizes.format)
        return replace(program, samples=cache(torch.no_grad()(samples)))

    def steps(run: Run, prompt_inputs: Inputs, prefilled: Outputs) -> list[Inputs]:
        # As in real use, the prompt ends before the chunk does, and the steps overwrite the rest.
        prompt = max(1, min(sizes.chunk - 1, sizes.slots - STEPS))
        samples, logits, past = [], prefilled["logits"][:, :prompt][:, -1], present(prefilled)
        for position in range(min(prompt, sizes.slots - 1), min(prompt + STEPS, sizes.slots)):
            samples.append((logits.argmax(-1, keepdim=True), positions(position, 1), *past))
            outputs = run(*samples[-1])
            logits, past = outputs["logits"][:, 0], present(outputs)
        return samples

    programs = []
    if checkpoint.task == "text-generation":
        programs.append(prefill("prefill", step, lambda n: {"input_ids": tokens(n, sizes.batch, sizes.chunk)}))
    if isinstance(feed, PromptFeed):
        # A model that is also a language model keeps the `prefill` of one, for the callers that have only text.
        images = feed.rules("prefill_images" if programs else "prefill")
        columns = partial(feed.columns, rows=sizes.batch, count=sizes.chunk)
        programs += [feed.vision_program(), prefill(images.prefill, ImageStep(step, images), columns)]
        rules = structs.replace(rules, images=images)
    one = {"input_ids": tokens(0, sizes.batch, 1), "position_ids": positions(0, 1)}
    decode = _cached_program("decode", step, one, empty(sizes.batch, sizes.slots), sizes.format)
    return [*programs, _following(programs[-1], decode, steps)], rules


def _check_step(model: Any, ids: torch.Tensor, empty: Inputs) -> tuple[bool, bool]:
    """Whether `Step` must pass positions to give the plain model's logits, and whether it takes them in any order.

    Verification compares the programs with that wrapper, so only this check ties them to the model itself.
    """
    count, has_positions = ids.shape[1], accepts(model, "position_ids")
    order, slots = torch.arange(count)[None], empty[0].shape[2]
    _require_last_slot(lambda at: Step(model, has_positions)(ids[:, :1], torch.tensor([[at]]), *empty), slots)
    expected = model(input_ids=ids, use_cache=False).logits
    for step in (Step(model, pass_positions) for pass_positions in dict.fromkeys((has_positions, False))):
        past, parts = empty, []
        for part in (slice(0, count // 2), slice(count // 2, count - 1), slice(count - 1, count)):
            if part.start < part.stop:
                outputs = step(ids[:, part], order[:, part], *past)
                past = present(outputs)
                parts.append(outputs["logits"])
        if all(map(nearly_equal, expected.split([part.shape[1] for part in parts], 1), parts)):
            few = min(count, 8)
            try:
                backwards = step(ids[:, :few].flip(1), order[:, :few].flip(1), *empty)["logits"]
            except (IndexError, RuntimeError):
                return step.pass_positions, False
            return step.pass_positions, nearly_equal(expected[:, :few], backwards.flip(1))
    raise _disagrees(model)


def _encoder_decoder(model: Any, feed: Feed, probe: Program, sizes: Sizes) -> list[Program]:
    shape = {BATCH: sizes.batch, SEQUENCE: sizes.chunk}
    names = [name for name in feed.names if name != DECODER_INPUT]
    masks = [name for name in names if name == "attention_mask"]

    def encoder_inputs(number: int) -> Inputs:
        return tuple(x for name, x in zip(feed.names, feed.numbered(number, shape), strict=True) if name in names)

    encode = Encode(model, names, dict(probe.module.fixed), feed.decoder_start)  # type: ignore[arg-type]
    example = encoder_inputs(0)
    result = encode.run(*example)
    cross, encoded = encode.cross(result), result.encoder_last_hidden_state
    own = kv_cache.cached_tensors(kv_cache.cache_of(result).self_attention_cache)
    empty = sizes.format.empty(own, sizes.batch, sizes.slots)
    decode = partial(Decode, model, masks, len(cross), encoded.shape)

    def context(inputs: Inputs, crossed: Outputs) -> Outputs:
        return {name: inputs[names.index(name)] for name in masks} | crossed

    def steps(run: Run, inputs: Inputs, crossed: Outputs) -> list[Inputs]:
        samples, token, past = [], torch.full((sizes.batch, 1), feed.decoder_start), empty
        for position in range(min(STEPS, sizes.slots)):
            samples.append((token, torch.tensor([[position]]), *context(inputs, crossed).values(), *past))
            outputs = run(*samples[-1])
            token, past = outputs["logits"].argmax(-1), present(outputs)
        return samples

    # Verification compares the programs with these wrappers, so only this check ties them to the model itself.
    fixed, exact, past = context(example, cross), decode(FLOAT32), FLOAT32.empty(own, sizes.batch, sizes.slots)
    ids = feed.numbered(0, {**shape, SEQUENCE: min(sizes.slots, 2 * STEPS)})[feed.names.index(DECODER_INPUT)]
    _require_last_slot(lambda at: exact(ids[:, :1], torch.tensor([[at]]), *fixed.values(), *past), sizes.slots)
    expected = model(
        decoder_input_ids=ids,
        encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
        use_cache=False,
        **{name: fixed[name] for name in masks},
    ).logits
    for position in range(ids.shape[1]):
        outputs = exact(ids[:, position, None], torch.tensor([[position]]), *fixed.values(), *past)
        past = present(outputs)
        if not nearly_equal(expected[:, position], outputs["logits"][:, 0]):
            raise _disagrees(model)

    inputs = {"input_ids": ids[:, :1], "position_ids": torch.tensor([[0]]), **fixed}
    inputs = {name: x.contiguous().clone() for name, x in inputs.items()}
    first = Program("encode", encode, names, example, cache(lambda: [encoder_inputs(1), encoder_inputs(2)]))
    return [
        first,
        _following(first, _cached_program("decode", decode(sizes.format), inputs, empty, sizes.format), steps),
    ]


def _following(first: Program, decode: Program, steps: Callable[[Run, Inputs, Outputs], list[Inputs]]) -> Program:
    """`decode`, with the steps that follow the first sample of `first` as its samples."""

    @cache
    @torch.no_grad()
    def samples() -> list[Inputs]:
        return steps(decode.module, first.samples()[0], first.module(*first.samples()[0]))

    return replace(decode, samples=samples, steps=steps)
