"""Every private transformers name that the front end relies on."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers.integrations.peft
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def architectures(auto_class: Any, model_type: str) -> tuple[str, ...]:
    """The names of the classes that an auto class builds for a model type, without importing them."""
    found = auto_class._model_mapping._model_mapping.get(model_type, ())
    return (found,) if isinstance(found, str) else tuple(found)


def empty_model(model_class: Any, config: Any, trust_remote_code: bool) -> torch.nn.Module:
    """The modules, with no memory for their weights. The class is an auto class, or a model's own."""
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):
            return model_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        return model_class._from_config(copy.deepcopy(config))


@contextmanager
def reading_tensors_with(read: Callable[[list[str]], dict[str, torch.Tensor] | None]) -> Iterator[None]:
    """Has `from_pretrained` take its tensors from `read`, which gets the files' names and may leave them to it.

    transformers still renames, merges and ties the tensors. It accepts them in place of a folder but not beside one,
    which holds the model's code and generation settings, so they are handed to the step that would read the files.
    It is kept from applying an adapter, which it would do only where peft is installed.
    """
    load = transformers.PreTrainedModel._load_pretrained_model
    reading = staticmethod(lambda model, _, files, *rest: load(model, read(files), files, *rest))
    with (
        mock.patch.object(transformers.PreTrainedModel, "_load_pretrained_model", reading),
        mock.patch.object(transformers.integrations.peft, "is_peft_available", lambda: False),
        mock.patch.object(transformers.models.auto.auto_factory, "is_peft_available", lambda: False),
    ):
        yield


def present_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """What each tensor of a checkpoint is called in the model, which may have been laid out anew since."""
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    return {name: rename_source_key(name, renamings, [])[0] for name in names}


def selected_attention(config: Any) -> str | None:
    return config._attn_implementation


def select_attention(config: Any, implementation: str | None) -> None:
    config._attn_implementation = implementation


def select_experts(config: Any, implementation: str) -> None:
    config._experts_implementation = implementation


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_and_up)


def frame_counts(model: Any, steps: torch.Tensor) -> torch.Tensor:
    """How many frames a speech encoder makes of inputs of these lengths. One for each step, unless it says."""
    count = getattr(model, "_get_feat_extract_output_lengths", None)
    return steps if count is None else count(steps)
