"""Mixtures of experts with shapes that do not depend on the routing."""

import copy
from typing import Any

import torch

from compiler.frontend.closeness import nearly_equal

_NAME = "dense"


def use_dense_experts(model: torch.nn.Module) -> None:
    """Selects `dense_experts` for every layer that goes through transformers' experts interface."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "has_post_expert_norm")]
    if not layers:  # a plain module does without transformers, which is slow to import
        return
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from compiler.frontend.transformers_internals import select_experts

    ALL_EXPERTS_FUNCTIONS.register(_NAME, dense_experts)
    for layer in layers:
        layer.config = copy.deepcopy(layer.config)  # the user's model shares the original
        select_experts(layer.config, "eager")
        select_experts(layer.config, _NAME if _is_faithful(layer) else "batched_mm")


def _is_faithful(layer: Any) -> bool:
    """Verification takes the dense form for the model, so it must first agree with the layer's own loop."""
    if layer.has_post_expert_norm:
        return False
    count, width = layer.down_proj.shape[0], layer.down_proj.shape[2 if layer.is_transposed else 1]
    generator = torch.Generator().manual_seed(0)
    weights, chosen = torch.rand(3, count, generator=generator).topk(min(2, count))
    call = torch.randn(3, width, generator=generator).to(layer.down_proj), chosen, weights.to(layer.down_proj)
    try:
        with torch.no_grad():
            return nearly_equal(layer(*call), dense_experts(layer, *call))
    except (RuntimeError, TypeError, ValueError):
        return False


def dense_experts(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Runs every expert on every token, and weights by zero those that were not chosen.

    transformers' own static form gathers a copy of the weights for each token, which takes gigabytes for a real
    model and leaves no constant operand to quantize.
    """
    from compiler.frontend.transformers_internals import apply_gate

    count = layer.down_proj.shape[0]

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(layer, name)
        result = torch.bmm(rows, weight if layer.is_transposed else weight.transpose(1, 2))
        return result + getattr(layer, f"{name}_bias")[:, None] if layer.has_bias else result

    inner = project(hidden_states.expand(count, -1, -1), "gate_up_proj" if layer.has_gate else "up_proj")
    activated = apply_gate(layer, inner.flatten(0, 1)) if layer.has_gate else layer.act_fn(inner.flatten(0, 1))
    results = project(activated.unflatten(0, (count, -1)), "down_proj")  # [expert, token, hidden]
    chosen = top_k_index == torch.arange(count)[:, None, None]
    weights = (chosen * top_k_weights).sum(-1, keepdim=True)
    return (results * weights).sum(0).to(hidden_states.dtype)
