"""Finding the rules by which a vision-language model, split in two, gives its own logits for prompts with pictures."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec import structs

from compiler.common.pictures import PATCH_GRID, PIXELS, TYPE_NAMES, Arrays, Pictures, Prompt
from compiler.data.modalities import Tensors
from compiler.errors import UnsupportedError
from compiler.frontend.checkpoints.caches import cache_of
from compiler.frontend.closeness import nearly_equal
from compiler.generation.cache_layout import CacheLayout
from compiler.generation.image_embeddings import token_types_keyword
from compiler.generation.image_encoders import ImageEncoder
from compiler.generation.programs import present
from compiler.generation.rotary import RotaryRules
from compiler.generation.steps import CacheWiring, DecoderStep, accepts
from compiler.spec.generation import ROTARY_POSITIONS, ImageRules

_FILLER_TOKENS = 3


def as_prompt(tensors: Tensors) -> Prompt:
    media = {name: x.numpy() for name, x in tensors.items() if name not in ("input_ids", "attention_mask")}
    return Prompt(tensors["input_ids"][0].tolist(), media)


def in_pytorch(model: Any, encoder: ImageEncoder, rules: ImageRules, shapes: dict, width: int) -> Pictures:
    """The runtime's own handling of pictures, with the encoder in the place of the program."""

    @torch.no_grad()
    def run(inputs: Arrays) -> Arrays:
        outputs = encoder(model, {name: torch.tensor(x) for name, x in inputs.items()})
        return {name: y.numpy() for name, y in outputs.items()}

    return Pictures(rules, shapes, width, run)


def faithful_rules(model: Any, encoder: ImageEncoder, width: int, prompts: Sequence[Tensors]) -> ImageRules:
    """The first rules with which the cached model gives the plain one's logits, on each prompt and one more token."""
    expected = [model(**_with_one_more(prompt), use_cache=True) for prompt in prompts]
    for rules in _candidates(model, encoder, prompts[0]):
        pairs = zip(prompts, expected, strict=True)
        if all(_agrees(model, encoder, rules, width, prompt, result) for prompt, result in pairs):
            return rules
    raise UnsupportedError("it does more with a picture than to put its features in the place of its image tokens")


def _candidates(model: Any, encoder: ImageEncoder, prompt: Tensors) -> Iterator[ImageRules]:
    rules = encoder.rules(token := model.config.image_token_id)
    patches = (prompt["input_ids"] == token).sum() * (rules.patches_merged or 0) ** 2
    has_token_grid = PATCH_GRID in prompt and prompt[PATCH_GRID].prod() == patches
    if has_token_grid and any(hasattr(module, "get_rope_index") for module in model.modules()):
        yield structs.replace(rules, has_rotary_axes=True)
    keyword = token_types_keyword(model)
    image_types = prompt[keyword][prompt["input_ids"] == token].tolist() if keyword in prompt else []
    # One processor gives its pictures the type 1, and another gives its whole prompt the type 0.
    causal_types = [1 - int(each) for each in image_types[:1]]
    for causal_type in (*causal_types, None) if keyword == TYPE_NAMES[0] else (None, *causal_types):
        yield structs.replace(rules, causal_token_type=causal_type)


def _with_one_more(prompt: Tensors) -> Tensors:
    """The last token comes again, as text."""
    ids = prompt["input_ids"]
    longer = {name: x for name, x in prompt.items() if name not in ("attention_mask", "labels")}
    for name in prompt.keys() & TYPE_NAMES:
        text_type = int(not prompt[name].any())
        longer[name] = torch.nn.functional.pad(prompt[name], (0, 1), value=text_type)
    ids = torch.cat([ids, ids[:, -1:]], 1)
    return longer | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _agrees(model: Any, encoder: ImageEncoder, rules: ImageRules, width: int, prompt: Tensors, expected: Any) -> bool:
    encoder = encoder.for_prompt(prompt)
    shapes = encoder.shapes(prompt)
    if encoder.has_capacity:
        shapes[PIXELS] = (1, shapes[PIXELS][1] + _FILLER_TOKENS * (rules.patches_merged or 1) ** 2, *shapes[PIXELS][2:])
    columns = in_pytorch(model, encoder, rules, shapes, width).columns(as_prompt(prompt))
    given = {name: torch.from_numpy(x)[None] for name, x in columns.items()}
    ids = given.pop("input_ids")
    after = {ROTARY_POSITIONS: given[ROTARY_POSITIONS].max().expand(1, 1, 3) + 1} if rules.has_rotary_axes else {}
    count = ids.shape[1]
    layout = CacheLayout.of(cache_of(expected), count + 2, None)
    for passes_positions in dict.fromkeys((accepts(model, "position_ids"), False)):
        wiring = CacheWiring(layout, RotaryRules(model, count + 2), passes_positions)
        prefill, step = DecoderStep(model, wiring, list(given), images=rules), DecoderStep(model, wiring, list(after))
        first = prefill(ids, torch.arange(count)[None], *given.values(), *layout.zeros(cache_of(expected), 1))
        second = step(ids[:, -1:], torch.tensor([[count]]), *after.values(), *present(first))
        if all(map(nearly_equal, expected.logits.split([count, 1], 1), (first["logits"], second["logits"]))):
            return True
    return False
