"""A transformers model as the functions that the programs of `kv_cache` compute."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from compiler.frontend.checkpoints.caches import cache_arguments, cache_of
from compiler.frontend.checkpoints.feed import DECODER_INPUT
from compiler.generation import kv_cache
from compiler.generation.kv_cache import FLOAT32, CacheFormat
from compiler.generation.vision import image_embeddings
from compiler.graph.program import Inputs, Outputs
from compiler.spec.generation import ImageRules


def accepts(model: Any, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def present(outputs: Outputs) -> Inputs:
    return tuple(tensor for name, tensor in outputs.items() if name.startswith("present."))


def _named(prefix: str, tensors: Sequence[torch.Tensor], format: CacheFormat) -> Outputs:
    return dict(zip(format.names(prefix, len(tensors)), tensors, strict=True))


def _with_cache(logits: torch.Tensor, slots: Any, format: CacheFormat) -> Outputs:
    return {"logits": logits, **_named("present", [x for layer in slots.layers for x in layer.stored], format)}


class Step(torch.nn.Module):
    """(input_ids, position_ids, past.*) -> (logits, present.*), for any number of tokens."""

    def __init__(self, model: Any, pass_positions: bool, format: CacheFormat = FLOAT32, last: bool = False) -> None:
        super().__init__()
        self.model, self.pass_positions, self.format, self.last = model, pass_positions, format, last
        self.training = False

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor, **more: Any) -> Outputs:
        slots = kv_cache.slot_cache(past, position_ids, self.format)
        for layer in slots.layers if "token_type_ids" in more else ():
            layer.is_initialized = False  # some models apply the types only to a prompt, which they tell by this
        if self.pass_positions:
            more["position_ids"] = position_ids
        if self.last and accepts(self.model, "logits_to_keep"):
            more["logits_to_keep"] = 1
        with kv_cache.masks_by_position(position_ids):
            logits = self.model(input_ids=input_ids, **more, **cache_arguments(self.model, slots)).logits
        return _with_cache(logits[:, -1:] if self.last else logits, slots, self.format)


class ImageStep(torch.nn.Module):
    """A `Step` that takes image_features after the positions, and then token_type_ids if the model has them."""

    def __init__(self, step: Step, images: ImageRules) -> None:
        super().__init__()
        self.model, self.images, self.training = step.model, images, False
        self.step = step.forward  # not the module, which would give each weight a second name

    def forward(
        self, ids: torch.Tensor, positions: torch.Tensor, features: torch.Tensor, *past: torch.Tensor
    ) -> Outputs:
        more = {}
        if self.images.causal_token_type is not None:
            # The mask is evaluated over the slots, so the model gets the type of each slot.
            types, past = past[0], past[1:]
            by_slot = torch.full((len(ids), past[0].shape[2]), self.images.causal_token_type, dtype=types.dtype)
            more["token_type_ids"] = by_slot.scatter(1, positions, types)
        with image_embeddings(self.model, ids == self.images.token_id, features):
            return self.step(ids, positions, *past, **more)


class Encode(torch.nn.Module):
    """The encoder's inputs -> cross.*, the keys and values that each decoder layer attends to."""

    def __init__(self, model: Any, names: list[str], fixed: Mapping[str, object], start: int) -> None:
        super().__init__()
        self.model, self.names, self.fixed, self.start, self.training = model, names, fixed, start, False

    def run(self, *tensors: torch.Tensor) -> Any:
        first = torch.full((len(tensors[0]), 1), self.start)
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.model(**inputs, **{**self.fixed, DECODER_INPUT: first, "use_cache": True})

    def cross(self, result: Any) -> Outputs:
        cache = getattr(cache_of(result), "cross_attention_cache", None)
        return _named("cross", kv_cache.cached_tensors(cache), FLOAT32)

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        # Only a decoder step reaches the projections by a common interface. The rest of that step is dead code.
        return self.cross(self.run(*tensors))


class Decode(torch.nn.Module):
    """(input_ids, position_ids, the encoder's masks, cross.*, past.*) -> (logits, present.*), for one token."""

    def __init__(
        self, model: Any, masks: list[str], cross_count: int, encoded: torch.Size, format: CacheFormat
    ) -> None:
        super().__init__()
        self.model, self.masks, self.cross_count, self.training = model, masks, cross_count, False
        self.encoded_shape, self.format = encoded, format

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *rest: torch.Tensor) -> Outputs:
        masks, caches = dict(zip(self.masks, rest, strict=False)), rest[len(self.masks) :]
        slots = kv_cache.slot_cache(caches[self.cross_count :], position_ids, self.format)
        if accepts(self.model, "decoder_attention_mask"):
            # Without one, some decoders make a mask whose size depends on the position.
            masks["decoder_attention_mask"] = torch.ones(len(input_ids), caches[-1].shape[2], dtype=torch.bool)
        with kv_cache.masks_by_position(position_ids), kv_cache.CountingOn():
            result = self.model(
                decoder_input_ids=input_ids,
                # With the cross-attention cache full, only the shape of the encoder's output is read.
                encoder_outputs=BaseModelOutput(last_hidden_state=torch.zeros(self.encoded_shape)),
                **masks,
                **cache_arguments(self.model, kv_cache.with_cross_attention(slots, caches[: self.cross_count])),
            )
        return _with_cache(result.logits, slots, self.format)
