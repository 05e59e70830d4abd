"""`prefill` and `decode`, and for a vision-language model also `vision`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from msgspec import structs

from compiler.errors import UnsupportedError
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import Feed, numbered_records
from compiler.generation.cache_kinds import OneTokenOnly
from compiler.generation.programs import SAMPLE_STEPS, CacheOptions, Run, cached_program, following, present
from compiler.generation.rotary import refills_cache
from compiler.generation.steps import CacheWiring, DecoderStep
from compiler.generation.vision_language import PromptFeed
from compiler.generation.wiring_check import TRIAL_CHUNK, DecoderTrial
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import PROMPT_LENGTH, ROTARY_POSITIONS, VALID_TOKENS, GenerationRules, ImageRules

# A prefill holds a recurrence's ops once for each token, so it is short unless `sequence_length` says otherwise.
_RECURRENT_CHUNK = 16
# From a sample's number to what a prefill takes for each token besides its position, input_ids first.
Columns = Callable[[int], Outputs]


def decoder_only_programs(
    checkpoint: Checkpoint, feed: Feed, options: CacheOptions, rules: GenerationRules, notes: list[str]
) -> tuple[list[Program], GenerationRules]:
    model = checkpoint.model

    def tokens(number: int, rows: int, count: int) -> torch.Tensor:
        return feed.sources["text"].encode(numbered_records(number, rows, count), count)["input_ids"]

    causal_type = feed.images.causal_token_type if isinstance(feed, PromptFeed) else None
    trial = DecoderTrial(model, tokens(0, 1, 2 * TRIAL_CHUNK + 2), options.capacity, causal_type)
    if not options.is_chunk_given and trial.is_recurrent:
        options = replace(options, chunk=min(options.chunk, _RECURRENT_CHUNK))
    if options.integer_only and trial.is_recurrent:
        raise UnsupportedError(
            "an integer-only recipe takes its scales from one forward pass, where a recurrence runs other ops than it "
            "does token by token. Use int8-static."
        )
    rings = not options.integer_only  # an NPU has no remainder to find a slot with
    try:
        wiring = trial.wiring(options.chunk, rings)
    except OneTokenOnly:
        notes.append("prefill takes one token at a time, since this model's recurrence cannot leave out filler.")
        options = replace(options, chunk=1)
        wiring = trial.wiring(options.chunk, rings)
    limit = wiring.rotary.limit
    rules = structs.replace(
        rules,
        any_positions=trial.takes_any_positions(wiring, options.chunk),
        rotary_limit=limit,
        refills_cache=limit is not None and refills_cache(model, limit),
    )
    if options.batch > 1 and not rules.any_positions:
        trial.require_batches(wiring, options.chunk)
    wiring = replace(wiring, layout=wiring.layout.stored_as(options.format))
    maker = _ProgramMaker(model, wiring, options, wiring.layout.zeros(trial.own, options.batch))

    programs = []
    if checkpoint.task == "text-generation":
        programs.append(maker.prefill("prefill", lambda n: {"input_ids": tokens(n, options.batch, options.chunk)}))
    if isinstance(feed, PromptFeed):
        # A model that is also a language model keeps the `prefill` of one, for the callers that have only text.
        images = feed.rules("prefill_images" if programs else "prefill")
        columns = partial(feed.columns, rows=options.batch, count=options.chunk)
        programs += [*feed.vision_programs(), maker.prefill(images.prefill, columns, images)]
        rules = structs.replace(rules, images=images)
    return [*programs, maker.decode(programs[-1], tokens(0, options.batch, 1))], rules


@dataclass
class _ProgramMaker:
    model: Any
    wiring: CacheWiring
    options: CacheOptions
    empty: Inputs

    @property
    def _prompt_length(self) -> int:
        """The number of valid tokens in the first sample. As in real use, the prompt ends before the chunk does."""
        return max(1, min(self.options.chunk - 1, self.options.capacity - SAMPLE_STEPS))

    def _positions(self, start: int, count: int) -> torch.Tensor:
        return torch.arange(start, start + count).repeat(self.options.batch, 1)

    def prefill(self, name: str, columns: Columns, images: ImageRules | None = None) -> Program:
        batch, chunk, capacity = self.options.batch, self.options.chunk, self.options.capacity

        def inputs(number: int, start: int, valid: int, prompt_length: int) -> Outputs:
            found = columns(number)
            found = {"input_ids": found["input_ids"], "position_ids": self._positions(start, chunk), **found}
            if self.wiring.layout.needs_valid_count:
                found[VALID_TOKENS] = torch.full((batch,), valid)
            if self.wiring.rotary.limit is not None:
                found[PROMPT_LENGTH] = torch.full((batch,), prompt_length)
            return found

        example = inputs(0, 0, chunk, chunk)
        step = DecoderStep(self.model, self.wiring, list(example)[2:], self.options.last_logits, images)

        @cache
        @torch.no_grad()
        def samples() -> list[Inputs]:
            first = (*inputs(2, 0, self._prompt_length, self._prompt_length).values(), *self.empty)
            later = inputs(4, min(chunk, capacity - chunk), chunk, capacity)
            return [first, (*later.values(), *present(step(*first)))]

        return replace(cached_program(name, "prefill", step, example, self.empty, self.wiring.layout), samples=samples)

    def decode(self, prefill: Program, ids: torch.Tensor) -> Program:
        prompt, capacity = self._prompt_length, self.options.capacity

        def inputs(ids: torch.Tensor, position: int) -> Outputs:
            found = {"input_ids": ids, "position_ids": self._positions(position, 1)}
            if ROTARY_POSITIONS in prefill.input_names:
                found[ROTARY_POSITIONS] = torch.full((len(ids), 1, 3), position)
            return found

        def steps(run: Run, prompt_inputs: Inputs, prefilled: Outputs) -> list[Inputs]:
            samples, logits, past = [], prefilled["logits"][:, :prompt][:, -1], present(prefilled)
            for position in range(min(prompt, capacity - 1), min(prompt + SAMPLE_STEPS, capacity)):
                samples.append((*inputs(logits.argmax(-1, keepdim=True), position).values(), *past))
                outputs = run(*samples[-1])
                logits, past = outputs["logits"][:, 0], present(outputs)
            return samples

        example = inputs(ids, 0)
        step = DecoderStep(self.model, self.wiring, list(example)[2:])
        return following(
            prefill, cached_program("decode", "decode", step, example, self.empty, self.wiring.layout), steps
        )
