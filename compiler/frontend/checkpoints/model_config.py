"""A checkpoint's transformers config, and the settings that override it."""

import difflib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from compiler.errors import InputError
from compiler.frontend.checkpoints import timm_models
from compiler.frontend.transformers_internals import select_attention, selected_attention
from compiler.hub.json_files import read_object
from compiler.spec.variant import Variant

_ATTENTION = ("sdpa", "eager")


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    stated = read_object(folder / "config.json")
    timm_models.require_timm(stated)
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_remote_code)
    timm_models.require_timm(stated, config)
    if timm_models.is_timm_checkpoint(stated):
        timm_models.configure(config, stated)
    # With these, transformers would load the weights through each format's own library.
    for section in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        vars(section).pop("quantization_config", None)
    return config


def apply_entry(config: Any, variant: Variant) -> None:
    """The entry's `config` key, and the attention that its outputs need."""
    overrides = dict(variant.source.config or {})
    wants_weights = overrides.get("output_attentions") or any(
        "attentions" in name for name in variant.shapes.outputs or ()
    )
    # None lets transformers take SDPA in place of any other kernel. The plain form stays, as SDPA has no soft cap.
    is_plain = wants_weights or selected_attention(config) == "eager"
    attention = overrides.pop("attn_implementation", "eager" if is_plain else None)
    if attention not in (None, *_ATTENTION):
        raise InputError(f"config: attn_implementation must be one of {', '.join(_ATTENTION)}, not {attention!r}")
    select_attention(config, attention)
    override(config, overrides, "config")


def override(config: Any, overrides: Mapping[str, Any], where: str) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in overrides.items():
        if key.startswith("_") or not hasattr(config, key):
            near = difflib.get_close_matches(key, [*config.to_dict(), *config.attribute_map], 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InputError(f"{where}: a {config.model_type} model has no setting {key!r}.{hint}")
        if isinstance(getattr(config, key), transformers.PreTrainedConfig) and isinstance(value, dict):
            override(getattr(config, key), value, f"{where}.{key}")
        elif key == "model_args" and isinstance(value, dict):  # timm's, beside those that the checkpoint needs
            config.model_args = {**(config.model_args or {}), **value}
        elif key == "id2label":
            config.id2label = {int(index): name for index, name in value.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
        else:
            setattr(config, key, _typed_like(getattr(config, key), value))
    if layers != getattr(config, "num_hidden_layers", None):
        for key, value in vars(config).items():
            if key.endswith("layer_types") and key not in overrides and value and len(value) == layers:
                setattr(config, key, [value[index % len(value)] for index in range(config.num_hidden_layers)])


def _typed_like(current: Any, value: Any) -> Any:
    """A number or a truth value that was written in quotes, or as 1e-5, which YAML reads as text."""
    if isinstance(value, str) and not isinstance(current, str):
        with suppress(ValueError):
            value = json.loads(value.strip().lower())
    if type(current) is float and type(value) is int:
        return float(value)
    return int(value) if type(current) is int and type(value) is float and value.is_integer() else value
