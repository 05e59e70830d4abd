"""What an adapter's `adapter_config.json` says: its kind, its scaling and its base."""

import math
import re
from pathlib import Path

from msgspec import Struct

from compiler.errors import InputError, UnsupportedError
from compiler.hub.json_files import JsonObject, converted, read_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# These only say how the adapter was trained, or which layers have tensors, which the tensors show.
_HARMLESS = (
    "peft_type", "peft_version", "inference_mode", "lora_dropout", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying",
    "modules_to_tie", "target_modules_to_tie", "velora_config", "monteclora_config", "megatron_core",
    "qalora_group_size", "runtime_config", "merge_weights",
    # Each of these counts only under its own `init_lora_weights`.
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
)  # fmt: skip
# PiSSA and OLoRA take a part out of the base's weights, which the weights alone decide. The other initializations
# that rewrite the base depend on data or on random numbers, which the adapter does not hold.
_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")


class BlockDiagonal(Struct, frozen=True):
    nblocks: int = 1


class AdapterConfig(Struct, frozen=True):
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    use_bdlora: BlockDiagonal | None = None
    init_lora_weights: bool | str | None = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    task_type: str | None = None
    auto_mapping: JsonObject | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @property
    def initialization(self) -> str:
        return str(self.init_lora_weights).lower()

    def adapts_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())

    def trained_tokens(self, module: str) -> list[int]:
        tokens = self.trainable_token_indices or []
        return next((tokens[key] for key in tokens if module.endswith(key)), []) if isinstance(tokens, dict) else tokens

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _for_module(patterns: dict[str, int] | dict[str, float] | None, module: str, default: float) -> float:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def read_adapter_config(folder: Path, label: str = "the checkpoint") -> AdapterConfig | None:
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    settings = read_object(folder / ADAPTER_CONFIG)
    remedy = "merge it into its base with peft's merge_and_unload, save the result, and convert that"
    if (kind := settings.get("peft_type") or "non-peft") != "LORA":
        raise UnsupportedError(f"{label} is an adapter of the kind {kind}, and only LoRA is supported; {remedy}")
    refused = [
        key for key, value in settings.items() if value and key not in (*AdapterConfig.__annotations__, *_HARMLESS)
    ]
    if str(settings.get("init_lora_weights")).lower() not in _INITIALIZATIONS:
        refused.insert(0, f"init_lora_weights: {settings['init_lora_weights']}")
    if refused:
        raise UnsupportedError(f"{label} is a LoRA adapter with {', '.join(refused)}, which is not supported; {remedy}")
    config = converted(settings, AdapterConfig, f"the {ADAPTER_CONFIG} of {label}")
    try:
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(pattern)
    except re.error as error:
        raise InputError(f"the {ADAPTER_CONFIG} of {label} has the bad pattern {error.pattern!r}; repair it") from None
    return config
