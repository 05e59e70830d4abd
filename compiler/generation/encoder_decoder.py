"""`encode` and `decode`."""

import copy
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from compiler.data.modalities import AudioSource
from compiler.frontend.checkpoints.caches import cache_arguments, cache_of
from compiler.frontend.checkpoints.feed import DECODER_INPUT, Feed
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import BATCH, SEQUENCE
from compiler.generation.programs import SAMPLE_STEPS, CacheOptions, Run, cached_program, following, present
from compiler.generation.rotary import RotaryRules
from compiler.generation.short_clips import MASK, UpToTheEnd, short_clips
from compiler.generation.steps import CROSS_MASK, CacheWiring, Decode, Encode, accepts, encoder_arguments
from compiler.generation.wiring_check import TRIAL_CHUNK, at_last_position, fill_with_noise, first_faithful, layouts
from compiler.graph.program import Inputs, Outputs, Program


def encoder_decoder_programs(
    model: Any, feed: Feed, forward: Program, options: CacheOptions, warnings: list[str]
) -> list[Program]:
    shape, capacity = {BATCH: options.batch, SEQUENCE: options.chunk}, options.capacity
    names = [name for name in feed.names if name != DECODER_INPUT]
    source, clips = feed.sources.get("audio"), list[tuple[Outputs, Outputs]]()
    if isinstance(source, AudioSource) and accepts(model, MASK):
        # The program needs the mask even where the feature extractor gives none unasked.
        clips = list(short_clips(source, masked := list(dict.fromkeys([*names, MASK]))))
        names = masked if clips else names

    def encoder_inputs(number: int) -> Inputs:
        inputs = dict(zip(feed.names, feed.numbered(number, shape), strict=True))
        if clips:
            padded = {name: x.repeat_interleave(options.batch, 0) for name, x in clips[0][1].items()}
            inputs = padded if number == 1 else {MASK: torch.ones_like(padded[MASK]), **inputs}
        return tuple(inputs[name] for name in names)

    def context(inputs: Inputs, crossed: Outputs) -> Outputs:
        return {MASK: inputs[names.index(MASK)], **crossed} if MASK in names and CROSS_MASK not in crossed else crossed

    encode = Encode(model, names, dict(forward.module.fixed), feed.decoder_start)  # type: ignore[arg-type]
    if clips and not _hide_padding(encode, clips):
        warnings.append(
            "A clip that is shorter than audio_seconds is padded and masked. This encoder still sees some of the "
            "padding, so the transcript is the one that transformers gives for that clip in a padded batch."
        )
    example = encoder_inputs(0)
    result, encoded = encode.run(*example)
    fixed = context(example, encode.cross(result, encoded))
    masks = [name for name in fixed if name in (MASK, CROSS_MASK)]
    ids = feed.numbered(0, {**shape, SEQUENCE: min(capacity, TRIAL_CHUNK)})[feed.names.index(DECODER_INPUT)]
    trial = _Trial(model, result, encoded, fixed, masks, ids, capacity)
    wiring = trial.wiring()
    wiring = replace(wiring, layout=wiring.layout.stored_as(options.format))
    empty = wiring.layout.zeros(trial.own, options.batch)

    def steps(run: Run, inputs: Inputs, crossed: Outputs) -> list[Inputs]:
        samples, token, past = [], torch.full((options.batch, 1), feed.decoder_start), empty
        for position in range(min(SAMPLE_STEPS, capacity)):
            samples.append((token, torch.tensor([[position]]), *context(inputs, crossed).values(), *past))
            outputs = run(*samples[-1])
            token, past = outputs["logits"].argmax(-1), present(outputs)
        return samples

    inputs = {"input_ids": ids[:, :1], "position_ids": torch.tensor([[0]]), **fixed}
    inputs = {name: x.contiguous().clone() for name, x in inputs.items()}
    samples = cache(lambda: [encoder_inputs(1), encoder_inputs(2)])
    first = Program("encode", encode, names, example, samples, role="encode")
    decode = cached_program("decode", "decode", trial.decode(wiring), inputs, empty, wiring.layout)
    return [first, following(first, decode, steps)]


def _hide_padding(encode: Encode, clips: list[tuple[Outputs, Outputs]]) -> bool:
    """Sets `encode` to a form in which each padded clip gives what it gives alone, if there is one."""
    expected = [encode.run(*alone.values())[0] for alone, _ in clips]
    with UpToTheEnd(clips[0][1][MASK]) as followed:
        length = encode.run(*clips[0][1].values())[0].encoder_last_hidden_state.shape[1]

    def agrees(alone: Any, padded: Outputs) -> bool:
        found, frames = encode.run(*padded.values())[0], alone.encoder_last_hidden_state
        valid = found.encoder_last_hidden_state[:, : frames.shape[1]]
        return nearly_equal(frames, valid) and nearly_equal(alone.logits, found.logits)

    # The fullest form comes first, since a model may be nearly deaf to the padding on these very clips.
    for stops, frames in ((True, followed.counts.get(length)), (True, None), (False, None)):
        encode.stops_at_the_end, encode.frames = stops, frames
        if all(agrees(alone, padded) for alone, (_, padded) in zip(expected, clips, strict=True)):
            return True
    encode.stops_at_the_end, encode.frames = False, None
    return False


class _Trial:
    """Compares `Decode` with the plain model, as `wiring_check` describes.

    `result` is from the first step, and `encoded` is the encoder's own output, whichever part the decoder reads.
    """

    def __init__(
        self, model: Any, result: Any, encoded: Any, fixed: Outputs, masks: list[str], ids: torch.Tensor, capacity: int
    ) -> None:
        self.model, self.fixed, self.masks, self.ids, self.capacity = model, fixed, masks, ids, capacity
        self.own, self.encoded = cache_of(result).self_attention_cache, encoded
        self.layouts = layouts(self.own, capacity, 1)
        # Step by step, as `generate` runs it: a rotary rule may give a token other angles in a longer call.
        cache, self.expected = None, []
        for position in range(ids.shape[1]):
            step = self._plain(position, cache)
            cache = cache_of(step)
            self.expected.append(step.logits)
        full = copy.deepcopy(cache_of(result))
        fill_with_noise(full.self_attention_cache, capacity - 1)
        self.full = copy.deepcopy(full.self_attention_cache)
        self.expected_last = at_last_position(lambda: self._plain(0, full).logits, capacity)

    def _plain(self, column: int, cache: Any) -> Any:
        return self.model(
            decoder_input_ids=self.ids[:, column, None],
            **encoder_arguments(self.encoded, {name: self.fixed[name] for name in self.masks}),
            **cache_arguments(self.model, cache),
        )

    def decode(self, wiring: CacheWiring) -> Decode:
        return Decode(self.model, wiring, self.masks, len(self.fixed) - len(self.masks), self.encoded)

    def wiring(self) -> CacheWiring:
        rotary = RotaryRules(self.model, self.capacity)
        return first_faithful(self.model, [CacheWiring(layout, rotary) for layout in self.layouts], self._agrees)

    def _agrees(self, wiring: CacheWiring) -> bool:
        def step(column: int, position: int, past: Inputs) -> Outputs:
            token = self.ids[:, column, None]
            return self.decode(wiring)(token, torch.tensor([[position]]), *self.fixed.values(), *past)

        past = wiring.layout.zeros(self.own, len(self.ids))
        for position, expected in enumerate(self.expected):
            outputs = step(position, position, past)
            if not nearly_equal(expected, outputs["logits"]):
                return False
            past = present(outputs)
        last = step(0, self.capacity - 1, wiring.layout.taken_from(self.full))
        return self.capacity == 1 or nearly_equal(self.expected_last, last["logits"])
