"""Every private transformers name that the front end relies on."""

from typing import Any

import torch


def architectures(auto_class: Any, model_type: str) -> tuple[str, ...]:
    """The names of the classes that an auto class builds for a model type, without importing them."""
    found = auto_class._model_mapping._model_mapping.get(model_type, ())
    return (found,) if isinstance(found, str) else tuple(found)


def select_attention(config: Any, implementation: str | None) -> None:
    config._attn_implementation = implementation


def select_experts(config: Any, implementation: str) -> None:
    config._experts_implementation = implementation


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_and_up)
