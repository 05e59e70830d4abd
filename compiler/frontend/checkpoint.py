"""Loading a transformers checkpoint from a folder."""

import difflib
import json
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

from compiler.data.preprocessing import Preprocessors, load_preprocessors
from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend import sentence_layers, tasks
from compiler.frontend.hub import checkpoint_files
from compiler.frontend.timm_backbones import replace_timm_backbone
from compiler.frontend.transformers_internals import select_attention
from compiler.spec.variant import Variant

_SEED = 0
_ATTENTION = ("sdpa", "eager")


@dataclass
class Checkpoint:
    model: Any
    task: str
    preprocessors: Preprocessors
    sentence_embedding: torch.nn.Module | None = None
    missing_weights: list[str] = field(default_factory=list)
    licence: str | None = None


def load_checkpoint(folder: Path, variant: Variant) -> Checkpoint:
    checkpoint_files.refuse_packed_weights(folder, "the checkpoint")
    try:
        return _load(folder, variant)
    except (ConversionError, MemoryError):
        raise
    except Exception as error:  # transformers reports a bad checkpoint with many kinds of exception
        raise _explained(error, folder, variant) from error


def _load(folder: Path, variant: Variant) -> Checkpoint:
    source = {"local_files_only": True, "trust_remote_code": variant.source.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **source)
    overrides = dict(variant.source.config or {})
    wants_weights = overrides.get("output_attentions") or any(
        "attentions" in name for name in variant.shapes.outputs or ()
    )
    # None lets transformers take SDPA where the model has it, whatever kernel the checkpoint asks for.
    attention = overrides.pop("attn_implementation", "eager" if wants_weights else None)
    if attention not in (None, *_ATTENTION):
        raise InputError(f"config: attn_implementation must be one of {', '.join(_ATTENTION)}, not {attention!r}")
    select_attention(config, attention)
    _override(config, overrides, "config")

    pooled = sentence_layers.has_pooling(folder)
    architecture = next(iter(config.architectures or ()), None)
    task = variant.source.task or ("feature-extraction" if pooled else tasks.infer_task(config, architecture))
    pooled &= task == "feature-extraction" and "sentence_embedding" in (
        variant.shapes.outputs or ["sentence_embedding"]
    )

    renamed = replace_timm_backbone(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(_SEED)
        model, report = tasks.model_class(config, task).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            weights_only=True,
            **({"key_mapping": renamed} if renamed else {}),
            **source,
        )
        sentence_embedding = sentence_layers.load_pooling(folder) if pooled else None
    missing = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    preprocessors = load_preprocessors(folder, variant.source.trust_remote_code)
    return Checkpoint(model, task, preprocessors, sentence_embedding, missing, _licence(folder))


def _override(config: Any, overrides: Mapping[str, Any], where: str) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in overrides.items():
        if key.startswith("_") or not hasattr(config, key):
            near = difflib.get_close_matches(key, [*config.to_dict(), *config.attribute_map], 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InputError(f"{where}: a {config.model_type} model has no setting {key!r}.{hint}")
        if isinstance(getattr(config, key), transformers.PreTrainedConfig) and isinstance(value, dict):
            _override(getattr(config, key), value, f"{where}.{key}")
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


def _explained(error: Exception, folder: Path, variant: Variant) -> ConversionError:
    text = " ".join(str(error).split())
    has_code = any("auto_map" in checkpoint_files.read_json(file) for file in folder.glob("*config.json"))
    if isinstance(error, ValueError) and has_code and not variant.source.trust_remote_code:
        return InputError("the checkpoint needs its own Python code. Read it, then set `trust_remote_code: true`.")
    if isinstance(error, pickle.UnpicklingError):
        return InputError(
            "the checkpoint's weights are damaged, or are a pickle that would run code. Save them as safetensors."
        )
    if isinstance(error, ImportError):
        return UnsupportedError(f"the checkpoint needs a package that is not installed: {text}")
    remedy = "its files and the `config` overrides" if variant.source.config else "that its files are whole"
    return InputError(f"cannot load the checkpoint: {type(error).__name__}: {text} Check {remedy}.")


def _licence(folder: Path) -> str | None:
    """What the model card's front matter states."""
    card = folder / "README.md"
    front = card.is_file() and re.match(r"\s*---\s*\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL)
    try:
        metadata = yaml.load(front[1], yaml.BaseLoader) if front else None
    except (yaml.YAMLError, RecursionError):
        return None
    if not isinstance(metadata, dict):
        return None
    stated = metadata.get("license_name") or metadata.get("license")
    names = [name for name in (stated if isinstance(stated, list) else [stated]) if isinstance(name, str)]
    return ", ".join(names) or None


def save_labels(config: Any, folder: Path) -> None:
    labels = {str(index): name for index, name in sorted(config.id2label.items())}
    (folder / "labels.json").write_text(json.dumps(labels, indent=1, ensure_ascii=False) + "\n", "utf-8")
