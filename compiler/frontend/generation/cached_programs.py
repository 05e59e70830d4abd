"""The programs of `kv_cache`: prefill and decode, or for an encoder-decoder encode and decode."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from transformers.modeling_outputs import BaseModelOutput

from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend.checkpoint import Checkpoint
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.feed import DECODER_INPUT, GENERATING_TASKS, Feed
from compiler.frontend.generation import kv_cache
from compiler.frontend.generation.decoding_rules import decoding_rules
from compiler.frontend.shapes import BATCH, SEQUENCE
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import GenerationRules
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant

logger = logging.getLogger("compiler")

STEPS = 3  # of generation, in the samples
_CHECKED_TOKENS = 320

Run = Callable[..., Outputs]


def cache_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{index // 2}.{'value' if index % 2 else 'key'}" for index in range(count)]


def _named(prefix: str, tensors: Sequence[torch.Tensor]) -> Outputs:
    return dict(zip(cache_names(prefix, len(tensors)), tensors, strict=True))


class Step(torch.nn.Module):
    """(input_ids, position_ids, past.*) -> (logits, present.*), for any number of tokens."""

    def __init__(self, model: Any, pass_positions: bool) -> None:
        super().__init__()
        self.model, self.pass_positions, self.training = model, pass_positions, False

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor) -> Outputs:
        slots = kv_cache.slot_cache(past, position_ids)
        positions = {"position_ids": position_ids} if self.pass_positions else {}
        with kv_cache.masks_by_position(position_ids):
            result = self.model(input_ids=input_ids, **positions, **kv_cache.argument(self.model, slots))
        return {"logits": result.logits, **_named("present", kv_cache.cached_tensors(slots))}


class Encode(torch.nn.Module):
    """The encoder's inputs -> cross.*, the keys and values that each decoder layer attends to."""

    def __init__(self, model: Any, names: list[str], fixed: Mapping[str, object], start: int) -> None:
        super().__init__()
        self.model, self.names, self.fixed, self.start, self.training = model, names, fixed, start, False

    def run(self, *tensors: torch.Tensor) -> Any:
        first = torch.full((len(tensors[0]), 1), self.start)
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.model(**inputs, **{**self.fixed, DECODER_INPUT: first, "use_cache": True})

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        # Only a decoder step reaches the projections by a common interface. The rest of that step is dead code.
        return _named("cross", kv_cache.cached_tensors(kv_cache.cache_of(self.run(*tensors)).cross_attention_cache))


class Decode(torch.nn.Module):
    """(input_ids, position_ids, the encoder's masks, cross.*, past.*) -> (logits, present.*), for one token."""

    def __init__(self, model: Any, masks: list[str], cross_count: int, encoded_shape: torch.Size, slots: int) -> None:
        super().__init__()
        self.model, self.masks, self.cross_count, self.training = model, masks, cross_count, False
        self.encoded_shape, self.slots = encoded_shape, slots

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *rest: torch.Tensor) -> Outputs:
        masks, caches = dict(zip(self.masks, rest, strict=False)), rest[len(self.masks) :]
        slots = kv_cache.slot_cache(caches[self.cross_count :], position_ids)
        if "decoder_attention_mask" in inspect.signature(self.model.forward).parameters:
            # Without one, some decoders make a mask whose size depends on the position.
            masks["decoder_attention_mask"] = torch.ones(len(input_ids), self.slots, dtype=torch.bool)
        with kv_cache.masks_by_position(position_ids):
            result = self.model(
                decoder_input_ids=input_ids,
                # With the cross-attention cache full, only the shape of the encoder's output is read.
                encoder_outputs=BaseModelOutput(last_hidden_state=torch.zeros(self.encoded_shape)),
                **masks,
                **kv_cache.argument(self.model, kv_cache.with_cross_attention(slots, caches[: self.cross_count])),
            )
        return {"logits": result.logits, **_named("present", kv_cache.cached_tensors(slots))}


def refuse_cache_conflicts(checkpoint: Checkpoint, feed: Feed, variant: Variant) -> None:
    assert variant.shapes.kv_cache is not None
    if checkpoint.task != "text-generation" and not (checkpoint.task in GENERATING_TASKS and feed.decoder):
        raise InputError(
            f"kv_cache is for decoder-only and encoder-decoder generation, not this {checkpoint.task} model"
        )
    for key, sizes in (("batch_size", variant.shapes.batches), ("sequence_length", variant.shapes.lengths)):
        if sizes == "dynamic" or len(sizes) > 1:
            raise InputError(f"with kv_cache, {key} must be one number. A longer prompt is prefilled in chunks.")
    if RECIPES[variant.recipe.name].integer_only:
        raise InputError(f"kv_cache keeps a float cache, so it cannot be {variant.recipe.name}. Use int8-static.")
    if variant.shapes.outputs not in (None, ("logits",)):
        raise InputError("with kv_cache the outputs are the logits and the cache. Remove `outputs`.")
    if not feed.decoder and variant.shapes.kv_cache < int(variant.shapes.lengths[0]):
        raise InputError(
            f"kv_cache {variant.shapes.kv_cache} is shorter than sequence_length {variant.shapes.lengths[0]}, "
            "so one prefill would not fit. Raise the first or lower the second."
        )


def cached_programs(
    checkpoint: Checkpoint, feed: Feed, probe: Program, variant: Variant, notes: list[str]
) -> tuple[list[Program], GenerationRules]:
    """The two programs, and what `generate` needs to know."""
    model, length = checkpoint.model, variant.shapes.kv_cache
    assert length is not None
    shape = {BATCH: int(variant.shapes.batches[0]), SEQUENCE: int(variant.shapes.lengths[0])}
    rules = decoding_rules(model.generation_config, length, feed.decoder_start if feed.decoder else None)
    try:
        with torch.no_grad():
            if feed.decoder:
                return _encoder_decoder(model, feed, probe, shape, length), rules
            programs, any_positions = _decoder_only(model, feed, shape, length)
    except ConversionError:
        raise
    except Exception as error:  # a model may reject a fixed-size cache with any exception
        raise UnsupportedError(
            f"{type(model).__name__} does not run with a fixed-size cache: {type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]} Remove kv_cache."
        ) from error
    if not any_positions:
        notes.append("This model counts positions itself: position_ids must be consecutive, and equal in every row.")
        logger.warning(notes[-1])
    return programs, replace(rules, any_positions=any_positions)


def _empty(cache: Any, batch: int, length: int) -> Inputs:
    return tuple(torch.zeros(batch, x.shape[1], length, x.shape[3]) for x in kv_cache.cached_tensors(cache))


def _present(outputs: Outputs) -> Inputs:
    return tuple(tensor for name, tensor in outputs.items() if name.startswith("present."))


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


def _decoder_only(model: Any, feed: Feed, shape: dict[str, int], length: int) -> tuple[list[Program], bool]:
    batch, chunk = shape[BATCH], shape[SEQUENCE]

    def tokens(number: int, rows: int, count: int) -> torch.Tensor:
        return feed.numbered(number, {BATCH: rows, SEQUENCE: count})[feed.names.index("input_ids")]

    def positions(start: int, count: int) -> torch.Tensor:
        return torch.arange(start, start + count).repeat(batch, 1)

    found = kv_cache.cache_of(model(input_ids=tokens(0, 1, 2), use_cache=True))
    step, any_positions = _checked_step(model, tokens(0, 1, min(length, _CHECKED_TOKENS)), _empty(found, 1, length))
    names = ["input_ids", "position_ids", *cache_names("past", len(_empty(found, 1, 1)))]

    def opening(number: int, count: int) -> Inputs:
        return tokens(number, batch, count), positions(0, count), *_empty(found, batch, length)

    def prefill_samples(run: Run) -> list[Inputs]:
        first = opening(2, chunk)
        return [first, (tokens(4, batch, chunk), positions(min(chunk, length - chunk), chunk), *_present(run(*first)))]

    def decode_samples(run: Run, prompt_inputs: Inputs, prefilled: Outputs) -> list[Inputs]:
        # As in real use, the prompt ends before the chunk does, and the steps overwrite the rest.
        prompt = max(1, min(chunk - 1, length - STEPS))
        samples, logits, past = [], prefilled["logits"][:, prompt - 1], _present(prefilled)
        for position in range(min(prompt, length - 1), min(prompt + STEPS, length)):
            samples.append((logits.argmax(-1, keepdim=True), positions(position, 1), *past))
            outputs = run(*samples[-1])
            logits, past = outputs["logits"][:, 0], _present(outputs)
        return samples

    return _chained(
        Program("prefill", step, names, opening(0, chunk), list),
        Program("decode", step, names, opening(0, 1), list),
        prefill_samples,
        decode_samples,
    ), any_positions


def _checked_step(model: Any, ids: torch.Tensor, empty: Inputs) -> tuple[Step, bool]:
    """The wrapper that gives the plain model's logits, and whether it takes positions in any order.

    Verification compares the programs with this wrapper, so only this check ties them to the model itself.
    """
    count, accepts = ids.shape[1], "position_ids" in inspect.signature(model.forward).parameters
    order = torch.arange(count)[None]
    _require_last_slot(lambda at: Step(model, accepts)(ids[:, :1], torch.tensor([[at]]), *empty), empty[0].shape[2])
    expected = model(input_ids=ids, use_cache=False).logits
    for step in (Step(model, pass_positions) for pass_positions in dict.fromkeys((accepts, False))):
        past, parts = empty, []
        for part in (slice(0, count // 2), slice(count // 2, count - 1), slice(count - 1, count)):
            if part.start < part.stop:
                outputs = step(ids[:, part], order[:, part], *past)
                past = _present(outputs)
                parts.append(outputs["logits"])
        if all(map(nearly_equal, expected.split([part.shape[1] for part in parts], 1), parts)):
            few = min(count, 8)
            try:
                backwards = step(ids[:, :few].flip(1), order[:, :few].flip(1), *empty)["logits"]
            except (IndexError, RuntimeError):
                return step, False
            return step, nearly_equal(expected[:, :few], backwards.flip(1))
    raise _disagrees(model)


def _encoder_decoder(model: Any, feed: Feed, probe: Program, shape: dict[str, int], length: int) -> list[Program]:
    batch = shape[BATCH]
    names = [name for name in feed.names if name != DECODER_INPUT]
    masks = [name for name in names if name == "attention_mask"]

    def encoder_inputs(number: int) -> Inputs:
        return tuple(x for name, x in zip(feed.names, feed.numbered(number, shape), strict=True) if name in names)

    encode = Encode(model, names, dict(probe.module.fixed), feed.decoder_start)  # type: ignore[arg-type]
    example = encoder_inputs(0)
    result = encode.run(*example)
    found = kv_cache.cache_of(result)
    cross = _named("cross", kv_cache.cached_tensors(getattr(found, "cross_attention_cache", None)))
    empty = _empty(found.self_attention_cache, batch, length)
    decode = Decode(model, masks, len(cross), result.encoder_last_hidden_state.shape, length)

    def context(inputs: Inputs, encoded: Outputs) -> Inputs:
        return *(inputs[names.index(name)] for name in masks), *encoded.values()

    def steps(run: Run, inputs: Inputs, encoded: Outputs) -> list[Inputs]:
        samples, token, past = [], torch.full((batch, 1), feed.decoder_start), empty
        for position in range(min(STEPS, length)):
            samples.append((token, torch.tensor([[position]]), *context(inputs, encoded), *past))
            outputs = run(*samples[-1])
            token, past = outputs["logits"].argmax(-1), _present(outputs)
        return samples

    # Verification compares the programs with these wrappers, so only this check ties them to the model itself.
    fixed = context(example, cross)
    ids = feed.numbered(0, {**shape, SEQUENCE: min(length, 2 * STEPS)})[feed.names.index(DECODER_INPUT)]
    _require_last_slot(lambda at: decode(ids[:, :1], torch.tensor([[at]]), *fixed, *empty), length)
    expected = model(
        decoder_input_ids=ids,
        encoder_outputs=BaseModelOutput(last_hidden_state=result.encoder_last_hidden_state),
        use_cache=False,
        **dict(zip(masks, fixed, strict=False)),
    ).logits
    past = empty
    for position in range(ids.shape[1]):
        outputs = decode(ids[:, position, None], torch.tensor([[position]]), *fixed, *past)
        past = _present(outputs)
        if not nearly_equal(expected[:, position], outputs["logits"][:, 0]):
            raise _disagrees(model)

    decode_names = ["input_ids", "position_ids", *masks, *cross, *cache_names("past", len(empty))]
    decode_example = (ids[:, :1], torch.tensor([[0]]), *fixed, *empty)
    return _chained(
        Program("encode", encode, names, example, list),
        Program("decode", decode, decode_names, tuple(x.contiguous().clone() for x in decode_example), list),
        lambda run: [encoder_inputs(1), encoder_inputs(2)],
        steps,
    )


def _chained(
    first: Program,
    decode: Program,
    first_samples: Callable[[Run], list[Inputs]],
    decode_samples: Callable[[Run, Inputs, Outputs], list[Inputs]],
) -> list[Program]:
    """Gives the programs their samples: those of `decode` are the steps that follow the first sample of `first`."""

    @cache
    @torch.no_grad()
    def opening() -> list[Inputs]:
        return first_samples(first.module)

    @cache
    @torch.no_grad()
    def steps() -> list[Inputs]:
        return decode_samples(decode.module, opening()[0], first.module(*opening()[0]))

    first.samples, decode.samples, decode.steps = opening, steps, decode_samples
    return [first, decode]
