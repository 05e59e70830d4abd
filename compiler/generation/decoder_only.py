"""`prefill` and `decode`, and for a vision-language model also `vision`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from msgspec import structs

from compiler.frontend.checkpoints.caches import cache_of
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import Feed, numbered_records
from compiler.frontend.closeness import nearly_equal
from compiler.generation import kv_cache
from compiler.generation.chain import (
    STEPS,
    Run,
    Sizes,
    cached_program,
    disagreement,
    following,
    require_last_slot,
)
from compiler.generation.kv_cache import FLOAT32
from compiler.generation.steps import ImageStep, Step, accepts, present
from compiler.generation.vision_language import PromptFeed
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import GenerationRules

_CHECKED_TOKENS = 320
# From a sample's number to what a prefill takes besides the positions and the cache, input_ids first.
Columns = Callable[[int], Outputs]


def decoder_only_programs(
    checkpoint: Checkpoint, feed: Feed, sizes: Sizes, rules: GenerationRules
) -> tuple[list[Program], GenerationRules]:
    model = checkpoint.model

    def tokens(number: int, rows: int, count: int) -> torch.Tensor:
        return feed.sources["text"].encode(numbered_records(number, rows, count), count)["input_ids"]

    own = kv_cache.cached_tensors(cache_of(model(input_ids=tokens(0, 1, 2), use_cache=True)))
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

        program = cached_program(name, "prefill", module, inputs(0, 0), empty(sizes.batch, sizes.slots), sizes.format)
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
    decode = cached_program("decode", "decode", step, one, empty(sizes.batch, sizes.slots), sizes.format)
    return [*programs, following(programs[-1], decode, steps)], rules


def _check_step(model: Any, ids: torch.Tensor, empty: Inputs) -> tuple[bool, bool]:
    """Whether `Step` must pass positions to give the plain model's logits, and whether it takes them in any order.

    Verification compares the programs with that wrapper, so only this check ties them to the model itself.
    """
    count, has_positions = ids.shape[1], accepts(model, "position_ids")
    order, slots = torch.arange(count)[None], empty[0].shape[2]
    require_last_slot(lambda at: Step(model, has_positions)(ids[:, :1], torch.tensor([[at]]), *empty), slots)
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
    raise disagreement(model)
