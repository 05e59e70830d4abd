"""Rotary embeddings whose frequencies follow the length of the sequence: dynamic NTK and LongRoPE.

transformers takes that length from the positions of a call, which is a whole prompt or one new token. A prefill sees
only a chunk of the prompt, so here the length is given, and it picks a row from a table of frequencies.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True)
class _Frequencies:
    # Row 0 serves every length up to `limit`, each later row one token more, and the last all that remain.
    limit: int
    table: torch.Tensor

    def at(self, length: torch.Tensor) -> torch.Tensor:
        if len(self.table) == 1:
            return self.table[0]
        return self.table.index_select(0, (length - self.limit).clamp(0, len(self.table) - 1).reshape(1))[0]


class RotaryRules:
    """The rotary embeddings of a model whose frequencies change with the length, up to the cache's capacity."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.rules: dict[torch.nn.Module, dict[str | None, _Frequencies]] = {}
        for module in model.modules():
            stated = getattr(module, "rope_type", {})
            for layer_type, rule in stated.items() if isinstance(stated, dict) else [(None, stated)]:
                if rule in ("dynamic", "longrope"):
                    self.rules.setdefault(module, {})[layer_type] = _frequencies(module, layer_type, rule, capacity)

    @property
    def limit(self) -> int | None:
        """The greatest length at which the frequencies are still those of a short text. None if they always are."""
        found = [each for rules in self.rules.values() for each in rules.values()]
        return min((each.limit for each in found if len(each.table) > 1), default=None)

    @contextmanager
    def at_lengths(self, lengths: torch.Tensor) -> Iterator[None]:
        """Has the model rotate each row of its batch as a sequence of that row's length."""
        with ExitStack() as stack:
            for module, rules in self.rules.items():
                stack.enter_context(mock.patch.object(module, "forward", partial(_rotation, module, rules, lengths)))
            yield


def _frequencies(module: Any, layer_type: str | None, rule: str, capacity: int) -> _Frequencies:
    if rule == "dynamic":
        limit, longest = module.original_max_seq_len, capacity
    else:
        stated = module.config.rope_parameters
        limit = (stated if layer_type is None else stated[layer_type])["original_max_position_embeddings"]
        longest = min(capacity, limit + 1)
    compute = partial(ROPE_INIT_FUNCTIONS[rule], module.config, layer_type=layer_type)
    later = [compute(seq_len=length)[0] for length in torch.arange(limit + 1, max(longest, limit) + 1)]
    return _Frequencies(limit, torch.stack([getattr(module, _buffer(layer_type, "original_inv_freq")), *later]))


def _buffer(layer_type: str | None, name: str) -> str:
    return name if layer_type is None else f"{layer_type}_{name}"


def _rotation(
    module: Any,
    rules: dict[str | None, _Frequencies],
    lengths: torch.Tensor,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    layer_type: str | None = None,
) -> Any:
    """The module's own `forward`, row by row, on a copy that has the row's frequencies and no rule to change them."""
    forward = partial(type(module).forward, **({} if layer_type is None else {"layer_type": layer_type}))
    if layer_type not in rules:
        return forward(module, x, position_ids)
    rows = []
    for row in range(position_ids.shape[-2]):
        fixed = copy.copy(module)
        vars(fixed)["rope_type"] = "default" if layer_type is None else {layer_type: "default"}
        vars(fixed)[_buffer(layer_type, "inv_freq")] = rules[layer_type].at(lengths[row])
        rows.append(forward(fixed, x, position_ids[..., row : row + 1, :]))
    return tuple(map(torch.cat, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else torch.cat(rows)


def refills_cache(model: Any, limit: int) -> bool:
    """Whether the model's own `generate` drops its cache and reads the whole text again when it grows past `limit`."""
    cache, keys = DynamicCache(), torch.zeros(1, 1, limit, 1)
    cache.update(keys, keys, 0)
    inputs = model.prepare_inputs_for_generation(torch.zeros(1, limit + 1, dtype=torch.long), cache=cache)
    return not any(value is cache for value in inputs.values())
