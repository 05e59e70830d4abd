"""Tiny, random models from default configs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.sweep import shrinking
from benchmarks.sweep.completing import complete, fit_pictures_to_text, share_rotary_pairs, state
from benchmarks.sweep.stated import AFTER_SHRINKING, BEFORE_SHRINKING

MAX_PARAMETERS = 100_000_000


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from configs_in(value)


def candidates(model_type: str) -> Iterator[Any]:
    """Ever less shrunken configs, since a shrunken one may no longer be consistent."""
    attempts = ((1, 1, 1), (1, 0, 1), (0, 1, 1), (0, 0, 1), (1, 1, 2), (1, 1, None), (0, 0, None))
    for narrow, small_inputs, least_layers in attempts:
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(BEFORE_SHRINKING.get(model_type, {})))
        parts = list(configs_in(config))
        for part in parts:
            complete(part)
            shrinking.fewer_tokens_and_experts(part)
            if least_layers:
                shrinking.fewer_layers(part, keeps_last=least_layers > 1)
            if small_inputs:
                shrinking.smaller_inputs(part)
        if narrow:
            shrinking.narrower(parts)
        for part in parts:
            share_rotary_pairs(part)
        fit_pictures_to_text(config)
        state(config, AFTER_SHRINKING.get(model_type, {}))
        yield config


def default_processors(config: Any) -> Iterator[Any]:
    """Those that transformers pairs with the model type. A real checkpoint has them beside its weights."""
    for mapping in (transformers.IMAGE_PROCESSOR_MAPPING, transformers.FEATURE_EXTRACTOR_MAPPING):
        found = mapping.get(type(config), None)
        if found := next(filter(None, found.values()), None) if isinstance(found, dict) else found:
            yield found()


def random_model(config: Any, auto_class: Any = transformers.AutoModel) -> Any:
    """With every parameter and norm statistic random: zero biases would hide a lowering that drops them."""
    if auto_class is transformers.AutoModel and isinstance(classes := transformers.MODEL_MAPPING[type(config)], tuple):
        config.architectures = [classes[0].__name__]
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in auto_class.from_config(config).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"the shrunken config still has {count // 10**6} million parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config).float().eval()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            inputs = parameter[0].numel() if parameter.dim() > 1 and len(parameter) else 1
            parameter.add_(torch.randn_like(parameter), alpha=min(0.1, 0.5 / max(inputs, 1) ** 0.5))
        for name, buffer in model.named_buffers():
            if name.endswith("running_mean"):
                buffer.normal_(0, 0.2)
            elif name.endswith("running_var"):
                buffer.uniform_(0.5, 1.5)
    return model
