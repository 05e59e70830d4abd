"""Loading a transformers checkpoint from a folder."""

import difflib
import json
import logging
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
from transformers.pytorch_utils import Conv1D

from compiler.data.preprocessing import Preprocessors, load_preprocessors
from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend import streaming, tasks, timm_models
from compiler.frontend.adapters import Adapter
from compiler.frontend.hub import checkpoint_files
from compiler.frontend.hub.json_files import read_object, safetensors_header
from compiler.frontend.hub.quantization_config import read_quantization_config
from compiler.frontend.prequantized import checkpoints as prequantized
from compiler.frontend.sentence_settings import SentencePipeline
from compiler.frontend.transformers_internals import empty_model, select_attention
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant

logger = logging.getLogger("compiler")

_SEED = 0
_ATTENTION = ("sdpa", "eager")


@dataclass
class Checkpoint:
    model: Any
    task: str
    preprocessors: Preprocessors
    sentence_embedding: torch.nn.Module | None = None
    max_tokens: int | None = None  # where the checkpoint's own library cuts a text, if before the model's limit
    missing_weights: list[str] = field(default_factory=list)
    licence: str | None = None
    warnings: list[str] = field(default_factory=list)


def load_checkpoint(folder: Path, variant: Variant) -> Checkpoint:
    """An adapter's `variant.source.base` must be a folder, unless the adapter itself names one."""
    checkpoint_files.refuse_unsupported(folder, "the checkpoint", checkpoint_files.names_in(folder))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(_SEED)
            return _load(folder, variant)
    except (ConversionError, MemoryError):
        raise
    except Exception as error:  # transformers reports a bad checkpoint with many kinds of exception
        raise _explained(error, folder, variant) from error


def _load(folder: Path, variant: Variant) -> Checkpoint:
    source, warnings = variant.source, list[str]()
    adapter, base = Adapter.read(folder), _base_folder(folder, variant)
    files = checkpoint_files.model_folder(base)
    pipeline = SentencePipeline(folder if (folder / "modules.json").is_file() else base)
    config = _read_config(files, source.trust_remote_code)

    architecture = (adapter and adapter.architecture) or next(iter(config.architectures or ()), None)
    task = source.task or (adapter and adapter.task)
    task = task or ("feature-extraction" if pipeline.pools else tasks.infer_task(config, architecture))
    embeds = pipeline.pools and task == "feature-extraction"
    embeds &= "sentence_embedding" in (variant.shapes.outputs or ["sentence_embedding"])
    if embeds:
        _override(config, pipeline.config_overrides(), "the checkpoint's config_kwargs")
    if adapter is not None:
        _override(config, adapter.head_settings(config), "the adapter")
    _apply_entry(config, variant)

    model_class = tasks.encoder_class(config) if embeds else tasks.model_class(config, task)
    model, missing, unused = _load_weights(model_class, files, config, variant, warnings)
    if unused and task in tasks.FEATURE_TASKS and not (source.task or source.config or pipeline.steps or adapter):
        _warn_of_lost_head(model, architecture, unused, warnings)
    if getattr(config, "auto_map", None) and not source.trust_remote_code:
        warnings.append(
            f"The checkpoint brings its own code, but was loaded as transformers' {type(model).__name__}, which may "
            "compute something else. To use that code, read it, then set `trust_remote_code: true`."
        )
    if task == "text-to-speech":
        preprocessors = _speech_preprocessors(files, source.trust_remote_code, warnings)
    else:
        preprocessors = load_preprocessors(files, source.trust_remote_code)
    if adapter is not None:
        missing -= _merge(adapter, model, base == folder, variant, warnings)
        preprocessors = load_preprocessors(folder, source.trust_remote_code).completed_by(preprocessors)
    if config.model_type == "timm_wrapper" and preprocessors.images and variant.shapes.image_size:
        preprocessors.images = timm_models.resized(preprocessors.images, variant.shapes.image_size)

    licence = ", ".join(dict.fromkeys(filter(None, map(_licence, (folder, base))))) or None
    warnings += pipeline.left_out()
    checkpoint = Checkpoint(model, task, preprocessors, None, None, sorted(missing), licence, warnings)
    if embeds:
        loaded = pipeline.load(preprocessors.tokenizer, warnings)
        checkpoint.sentence_embedding, preprocessors.tokenizer, checkpoint.max_tokens = loaded
    return checkpoint


def _speech_preprocessors(folder: Path, trust_remote_code: bool, warnings: list[str]) -> Preprocessors:
    """Its tokenizer may need a package that turns text into phonemes. The program does not."""
    try:
        found = load_preprocessors(folder, trust_remote_code)
        if found.tokenizer is not None:
            found.tokenizer("a")
    except (ImportError, LookupError) as error:
        reason = " ".join(str(error).split())[:200]
        warnings.append(f"The tokenizer cannot run, so the bundle has none and its samples are random tokens: {reason}")
        return Preprocessors()
    return found


def _base_folder(folder: Path, variant: Variant) -> Path:
    if (origin := checkpoint_files.base_of(folder, variant.source)) is None:
        if variant.source.base is not None:
            logger.warning("base has no effect: the checkpoint is not an adapter")
        return folder
    base = Path(origin.location)
    if not (base.is_absolute() and base.is_dir()):
        raise InputError(f"the adapter's base, {origin.location}, is not a folder. Check `base`.")
    names = checkpoint_files.names_in(base)
    if checkpoint_files.is_adapter(names) and base != folder:
        raise UnsupportedError("the adapter's base is an adapter too. Merge that one with peft, and give it as `base`.")
    checkpoint_files.refuse_unsupported(base, "the adapter's base", names)
    return base


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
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


def _apply_entry(config: Any, variant: Variant) -> None:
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


def _load_weights(
    model_class: Any, folder: Path, config: Any, variant: Variant, warnings: list[str]
) -> tuple[Any, set[str], set[str]]:
    """The model, the names of the weights that the checkpoint lacks, and those of the ones that are left over."""
    source = {"local_files_only": True, "trust_remote_code": variant.source.trust_remote_code}
    quantization, metadata = read_quantization_config(folder), dict[str, str]()
    for file in checkpoint_files.weight_files(folder):
        metadata |= safetensors_header(file)[1] if file.suffix == ".safetensors" else {}
    stored, tensors = streaming.open_tensors(folder) or {}, None
    if quantization is None:
        prequantized.refuse_quantized(stored, "is quantized, but no quantization_config says how")
    else:
        if RECIPES[variant.recipe.name].quantizes:
            raise UnsupportedError(
                f"the checkpoint is already quantized, with {quantization.method}. Convert it with `quantize: none`, "
                f"which keeps its own numbers, or give its float original to {variant.recipe.name}."
            )
        layers = empty_model(model_class, config, variant.source.trust_remote_code).named_modules()
        # A checkpoint's names may have another start than the model's.
        transposed = {".".join(path.split(".")[-2:]) for path, layer in layers if isinstance(layer, Conv1D)}
        tensors = prequantized.with_stand_ins(stored, quantization, metadata, transposed)
    model, report = streaming.load_model(model_class, folder, config, tensors, ignore_mismatched_sizes=True, **source)
    if quantization is not None:
        warnings += prequantized.install_weights(model, quantization, stored, report["unexpected_keys"])
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model, missing, set(report["unexpected_keys"])


def _warn_of_lost_head(model: Any, architecture: str | None, unused: set[str], warnings: list[str]) -> None:
    if architecture != type(model).__name__:
        warnings.append(
            f"No task has the checkpoint's class, {architecture or 'which it does not name'}, so the program is a "
            f"{type(model).__name__}, without {len(unused)} of its tensors, such as {min(unused)}. "
            "Set `task` to choose a head, or build the model in a `factory`."
        )


def _merge(adapter: Adapter, model: Any, is_beside: bool, variant: Variant, warnings: list[str]) -> set[str]:
    """The names of the weights that the adapter brings whole."""
    replaced, unplaced = adapter.merge_into(model)
    if is_beside:
        warnings.append(
            "The folder holds weights and an adapter, and the adapter was merged into them. "
            "If they include it already, remove its files."
        )
    if unplaced:
        problem = f"{type(model).__name__} has no place for the adapter's tensor {unplaced[0]}"
        problem += f" and {len(unplaced) - 1} more" * (len(unplaced) > 1)
        # Another head or fewer layers may be what was asked for.
        if not (variant.source.task or variant.source.config) or len(unplaced) == adapter.size:
            raise InputError(f"{problem}. Check `base`, and give the `task` that it was trained for.")
        warnings.append(f"{problem}, so they are left out.")
    return replaced


def _override(config: Any, overrides: Mapping[str, Any], where: str) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in overrides.items():
        if key.startswith("_") or not hasattr(config, key):
            near = difflib.get_close_matches(key, [*config.to_dict(), *config.attribute_map], 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InputError(f"{where}: a {config.model_type} model has no setting {key!r}.{hint}")
        if isinstance(getattr(config, key), transformers.PreTrainedConfig) and isinstance(value, dict):
            _override(getattr(config, key), value, f"{where}.{key}")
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


def _explained(error: Exception, folder: Path, variant: Variant) -> ConversionError:
    text = " ".join(str(error).split())
    has_code = any("auto_map" in read_object(file) for file in folder.glob("*config.json"))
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
