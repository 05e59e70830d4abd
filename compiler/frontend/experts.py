"""Mixtures of experts with shapes that do not depend on the routing."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from compiler.frontend.closeness import nearly_equal

_NAME = "static"


def use_static_experts(model: torch.nn.Module) -> None:
    """Selects `static_experts` for every layer that goes through transformers' experts interface."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "has_post_expert_norm")]
    if not layers:  # a plain module does without transformers, which is slow to import
        return
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from compiler.frontend.transformers_internals import select_experts

    ALL_EXPERTS_FUNCTIONS.register(_NAME, static_experts)
    for layer in layers:
        layer.config = copy.deepcopy(layer.config)  # the user's model shares the original
        select_experts(layer.config, "eager")
        select_experts(layer.config, _NAME if _is_faithful(layer) else "batched_mm")


def _is_faithful(layer: Any) -> bool:
    """Verification takes the static forms for the model, so they must first agree with the layer's own loop."""
    if layer.has_post_expert_norm:
        return False
    count, width = layer.down_proj.shape[0], layer.down_proj.shape[2 if layer.is_transposed else 1]
    generator = torch.Generator().manual_seed(0)
    weights, chosen = torch.rand(3, count, generator=generator).topk(min(2, count))
    call = torch.randn(3, width, generator=generator).to(layer.down_proj), chosen, weights.to(layer.down_proj)
    try:
        with torch.no_grad():
            return all(nearly_equal(layer(*call), form(layer, *call)) for form in (_every_expert, _chosen_experts))
    except (RuntimeError, TypeError, ValueError):
        return False


def static_experts(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The form that reads fewer weights: a step of generation looks up its experts, and many tokens run them all."""
    choices = top_k_index.shape[0] * top_k_index.shape[1]
    form = _chosen_experts if isinstance(choices, int) and choices < layer.down_proj.shape[0] else _every_expert
    return form(layer, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)


def _every_expert(layer: Any, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Runs every expert on every token, and weights those that were not chosen by zero.

    Looking up a copy of the experts for each token would take gigabytes.
    """
    count = layer.down_proj.shape[0]
    results = _feed_forward(layer, tokens.expand(count, -1, -1), lambda stack: stack)  # [expert, token, hidden]
    is_chosen = chosen == torch.arange(count)[:, None, None]
    return (results * (is_chosen * weights).sum(-1, keepdim=True)).sum(0)


def _chosen_experts(layer: Any, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    rows = tokens[:, None].expand(-1, chosen.shape[1], -1).reshape(chosen.numel(), 1, -1)
    results = _feed_forward(layer, rows, lambda stack: stack.index_select(0, chosen.flatten()))
    return (results.reshape(*chosen.shape, -1) * weights[..., None]).sum(1)


def _feed_forward(layer: Any, rows: torch.Tensor, pick: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The experts' feed-forward network.

    `rows` is [experts, tokens, hidden], for the experts that `pick` takes from a stack of all.
    """
    from compiler.frontend.transformers_internals import apply_gate

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(layer, name)
        result = torch.bmm(rows, pick(weight if layer.is_transposed else weight.transpose(1, 2)))
        return result + pick(getattr(layer, f"{name}_bias"))[:, None] if layer.has_bias else result

    inner = project(rows, "gate_up_proj" if layer.has_gate else "up_proj").flatten(0, 1)
    activated = apply_gate(layer, inner) if layer.has_gate else layer.act_fn(inner)
    return project(activated.unflatten(0, (len(rows), -1)), "down_proj")
