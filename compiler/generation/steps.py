"""A transformers model as the functions that the programs of `kv_cache` compute."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from compiler.frontend.checkpoints.caches import cache_arguments, cache_of
from compiler.frontend.checkpoints.feed import DECODER_INPUT
from compiler.generation.cache_kinds import Tokens
from compiler.generation.cache_layout import CacheLayout, FixedCache
from compiler.generation.image_embeddings import image_embeddings, token_types_keyword
from compiler.generation.masks import masks_by_position
from compiler.generation.rotary import RotaryRules
from compiler.generation.short_clips import MASK, FrameCount, UpToTheEnd, whole_frames
from compiler.graph.program import Outputs
from compiler.spec.generation import (
    IMAGE_FEATURES,
    PROMPT_LENGTH,
    ROTARY_POSITIONS,
    TOKEN_TYPES,
    VALID_TOKENS,
    ImageRules,
)

CROSS_MASK = "cross.mask"


def accepts(model: Any, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


@dataclass(frozen=True)
class CacheWiring:
    """How a model is made to run on a fixed-size cache."""

    layout: CacheLayout
    rotary: RotaryRules
    # Otherwise the model counts positions itself, from the length that its cache reports.
    passes_positions: bool = False

    @contextmanager
    def applied(self, model: Any, tokens: Tokens, prompt_length: torch.Tensor | None = None) -> Iterator[None]:
        lengths = tokens.positions.amax(1) + 1 if prompt_length is None else prompt_length
        with masks_by_position(model, self.layout, tokens), self.rotary.at_lengths(lengths):
            yield


class DecoderStep(torch.nn.Module):
    """(input_ids, position_ids, the inputs in `names`, past.*) -> (logits, present.*), for any number of tokens."""

    def __init__(
        self,
        model: Any,
        wiring: CacheWiring,
        names: Sequence[str] = (),
        last_logits: bool = False,
        images: ImageRules | None = None,
    ) -> None:
        super().__init__()
        self.model, self.wiring, self.names, self.training = model, wiring, tuple(names), False
        self.last_logits, self.images = last_logits, images

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *rest: torch.Tensor) -> Outputs:
        given = dict(zip(self.names, rest, strict=False))
        tokens = Tokens(position_ids, given.get(VALID_TOKENS))
        cache = FixedCache(self.wiring.layout, rest[len(given) :], tokens)
        arguments = cache_arguments(self.model, cache.given)
        if ROTARY_POSITIONS in given:
            arguments["position_ids"] = given[ROTARY_POSITIONS].permute(2, 0, 1)
        elif self.wiring.passes_positions:
            arguments["position_ids"] = position_ids
        with ExitStack() as stack:
            stack.enter_context(self.wiring.applied(self.model, tokens, given.get(PROMPT_LENGTH)))
            stack.enter_context(_LengthAsTensor(input_ids.shape[1]))
            if self.images is not None:
                is_image = input_ids == self.images.token_id
                stack.enter_context(image_embeddings(self.model, is_image, given[IMAGE_FEATURES]))
            if self.images is not None and self.images.causal_token_type is not None:
                # The mask is evaluated over the whole cache, so the model gets a type for every position.
                types = given[TOKEN_TYPES]
                causal = types.new_full((len(types), cache.layout.capacity), self.images.causal_token_type)
                arguments[str(token_types_keyword(self.model))] = causal.scatter(1, position_ids, types)
                for layer in cache.layers:  # some models apply the types only to a prompt, and tell it by this
                    vars(layer)["is_initialized"] = False
            if self.last_logits and (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, args: _last_valid(args[0], tokens)))
            logits = self.model(input_ids=input_ids, **arguments).logits
        return {"logits": _last_valid(logits, tokens) if self.last_logits else logits, **cache.present()}


def _last_valid(rows: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """[batch, 1, width] of [batch, tokens, width]."""
    if tokens.valid is None or rows.shape[1] == 1:
        return rows[:, -1:]
    return rows.gather(1, (tokens.valid - 1).clamp(min=0)[:, None, None].expand(-1, 1, rows.shape[2]))


class Encode(torch.nn.Module):
    """The encoder's inputs -> cross.*, the keys and values that each decoder layer attends to, and any mask of them."""

    def __init__(self, model: Any, names: list[str], fixed: Mapping[str, object], start: int) -> None:
        super().__init__()
        self.model, self.names, self.fixed, self.start, self.training = model, names, fixed, start, False
        # What a short clip needs, as `short_clips` describes.
        self.stops_at_the_end = False
        self.frames: FrameCount | None = None

    def run(self, *tensors: torch.Tensor) -> tuple[Any, Any]:
        """The model's first step, and what its encoder gave."""
        first, given = torch.full((len(tensors[0]), 1), self.start), list[Any]()
        inputs = dict(zip(self.names, tensors, strict=True))
        with ExitStack() as stack:
            stack.enter_context(self.model.get_encoder().register_forward_hook(lambda _, __, y: given.append(y)))
            if self.stops_at_the_end:
                stack.enter_context(UpToTheEnd(inputs[MASK]))
            if self.frames:
                inputs[MASK] = whole_frames(inputs[MASK], self.frames)
            result = self.model(**inputs, **{**self.fixed, DECODER_INPUT: first, "use_cache": True})
        return result, given[0] if given else BaseModelOutput(last_hidden_state=result.encoder_last_hidden_state)

    def cross(self, result: Any, encoded: Any) -> Outputs:
        mask = encoded.get("attention_mask")  # some encoders also give their decoder the mask of their frames
        layers = [layer for layer in cache_of(result).cross_attention_cache.layers if layer.is_initialized]
        return ({} if mask is None else {CROSS_MASK: mask}) | {
            f"cross.{index}.{part}": tensor
            for index, layer in enumerate(layers)
            for part, tensor in (("key", layer.keys), ("value", layer.values))
        }

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        # Only a decoder step reaches the projections by a common interface. The rest of that step is dead code.
        return self.cross(*self.run(*tensors))


def encoder_arguments(encoded: Any, masks: Outputs) -> dict[str, Any]:
    """What a decoder step takes in the place of the encoder's inputs."""
    return {"encoder_outputs": encoded, **{name: mask for name, mask in masks.items() if name != CROSS_MASK}}


class Decode(torch.nn.Module):
    """(input_ids, position_ids, the encoder's masks, cross.*, past.*) -> (logits, present.*), for one token."""

    def __init__(self, model: Any, wiring: CacheWiring, masks: list[str], cross_count: int, encoded: Any) -> None:
        super().__init__()
        self.model, self.wiring, self.masks, self.training = model, wiring, masks, False
        self.cross_count, self.encoded_type = cross_count, type(encoded)
        self.encoded_shapes = {name: x.shape for name, x in encoded.items() if torch.is_tensor(x)}

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, *rest: torch.Tensor) -> Outputs:
        masks, caches = dict(zip(self.masks, rest, strict=False)), rest[len(self.masks) :]
        tokens = Tokens(position_ids)
        cache = FixedCache(self.wiring.layout, caches[self.cross_count :], tokens)
        if accepts(self.model, "decoder_attention_mask"):
            # Without one, some decoders make a mask whose size depends on the position.
            masks["decoder_attention_mask"] = torch.ones(len(input_ids), cache.layout.capacity, dtype=torch.bool)
        # With the cross-attention cache full, only the shapes of the encoder's outputs are read, and its mask.
        encoded = {name: torch.zeros(shape) for name, shape in self.encoded_shapes.items()}
        encoded |= {"attention_mask": masks[CROSS_MASK]} if CROSS_MASK in masks else {}
        with self.wiring.applied(self.model, tokens), _LengthAsTensor(1):
            result = self.model(
                decoder_input_ids=input_ids,
                **encoder_arguments(self.encoded_type(**encoded), masks),
                **cache_arguments(self.model, _with_cross_attention(cache, caches[: self.cross_count])),
            )
        return {"logits": result.logits, **cache.present()}


def _with_cross_attention(cache: cache_utils.Cache, cross: Sequence[torch.Tensor]) -> cache_utils.Cache:
    """An encoder-decoder's cache, with the keys and values of the encoder's output already in it."""
    layers = []
    for keys, values in zip(cross[::2], cross[1::2], strict=True):
        layer = cache_utils.DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        layers.append(layer)
    return cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers=list(layers)))


class _LengthAsTensor(TorchFunctionMode):
    """Keeps sizes static where a decoder takes its cache's length, which is a tensor here, for a number.

    `arange(length, length + count)` numbers the `count` new tokens. An axis of size 1, which is there to be broadcast,
    stays whole where it is cut from a start that follows the length.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and all(isinstance(end, torch.Tensor) for end in args):
            return func(self.count, **(kwargs or {})) + args[0]
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple) and all(type(x) is slice for x in args[1]):
            pairs = zip(args[1], args[0].shape, strict=False)
            return args[0][tuple(slice(None) if size == 1 and _is_open_ended(x) else x for x, size in pairs)]
        return func(*args, **(kwargs or {}))


def _is_open_ended(part: slice) -> bool:
    return isinstance(part.start, torch.Tensor | torch.SymInt) and part.stop is None
