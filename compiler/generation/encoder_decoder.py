"""`encode` and `decode`."""

from functools import cache, partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from compiler.frontend.checkpoints.caches import cache_of
from compiler.frontend.checkpoints.feed import DECODER_INPUT, Feed
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import BATCH, SEQUENCE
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
from compiler.generation.steps import Decode, Encode, present
from compiler.graph.program import Inputs, Outputs, Program


def encoder_decoder_programs(model: Any, feed: Feed, probe: Program, sizes: Sizes) -> list[Program]:
    shape = {BATCH: sizes.batch, SEQUENCE: sizes.chunk}
    names = [name for name in feed.names if name != DECODER_INPUT]
    masks = [name for name in names if name == "attention_mask"]

    def encoder_inputs(number: int) -> Inputs:
        return tuple(x for name, x in zip(feed.names, feed.numbered(number, shape), strict=True) if name in names)

    encode = Encode(model, names, dict(probe.module.fixed), feed.decoder_start)  # type: ignore[arg-type]
    example = encoder_inputs(0)
    result = encode.run(*example)
    cross, encoded = encode.cross(result), result.encoder_last_hidden_state
    own = kv_cache.cached_tensors(cache_of(result).self_attention_cache)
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
    require_last_slot(lambda at: exact(ids[:, :1], torch.tensor([[at]]), *fixed.values(), *past), sizes.slots)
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
            raise disagreement(model)

    inputs = {"input_ids": ids[:, :1], "position_ids": torch.tensor([[0]]), **fixed}
    inputs = {name: x.contiguous().clone() for name, x in inputs.items()}
    first = Program(
        "encode", encode, names, example, cache(lambda: [encoder_inputs(1), encoder_inputs(2)]), role="encode"
    )
    return [
        first,
        following(first, cached_program("decode", "decode", decode(sizes.format), inputs, empty, sizes.format), steps),
    ]
