"""Loading a transformers checkpoint from a folder."""

import json
import logging
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml

from compiler.data.preprocessing import Preprocessors, load_preprocessors
from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.frontend.checkpoints import substitutes, tasks, timm_models
from compiler.frontend.checkpoints.adapters import Adapter
from compiler.frontend.checkpoints.model_config import apply_entry, override, read_config
from compiler.frontend.checkpoints.sentence_settings import SentenceParts, SentencePipeline
from compiler.frontend.checkpoints.streaming import load_model
from compiler.hub import checkpoint_files
from compiler.hub.json_files import read_object
from compiler.spec.tasks import TASKS
from compiler.spec.variant import Variant

logger = logging.getLogger("compiler")

_SEED = 0


@dataclass
class Checkpoint:
    model: Any
    task: str
    preprocessors: Preprocessors
    sentence_parts: SentenceParts | None = None
    missing_weights: list[str] = field(default_factory=list)
    licence: str | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    folder: Path | None = None  # that it was loaded from

    @property
    def generates(self) -> bool:
        """A speech model with a CTC head has a task that generates, and does not."""
        return TASKS[self.task].generates and self.model.can_generate()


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
    source = variant.source
    adapter, base = Adapter.read(folder), _base_folder(folder, variant)
    files = checkpoint_files.model_folder(base)
    pipeline = SentencePipeline(folder if (folder / "modules.json").is_file() else base)
    if not (source.task or variant.shapes.outputs):
        pipeline.refuse_without_pooling()
    config = read_config(files, source.trust_remote_code)

    architecture = (adapter and adapter.architecture) or next(iter(config.architectures or ()), None)
    task = source.task or (adapter and adapter.task)
    task = task or ("feature-extraction" if pipeline.pools else tasks.infer_task(config, architecture))
    embeds = pipeline.pools and task == "feature-extraction"
    embeds &= "sentence_embedding" in (variant.shapes.outputs or ["sentence_embedding"])
    ranks = task == "text-classification" and not pipeline.pools and pipeline.is_cross_encoder(config)
    ranks &= "scores" in (variant.shapes.outputs or ["scores"])
    if embeds or ranks:
        override(config, pipeline.config_overrides(), "the checkpoint's config_kwargs")
    if adapter is not None:
        override(config, adapter.head_settings(config), "the adapter")
    apply_entry(config, variant)
    warnings = [] if source.trust_remote_code else substitutes.refuse_unused_code(config, files)

    if embeds:
        model_class = tasks.encoder_class(config, source.trust_remote_code)
    else:
        model_class = tasks.model_class(config, task, not (source.task or pipeline.pools), source.trust_remote_code)
    loaded = load_model(model_class, files, config, variant)
    model, missing = loaded.model, loaded.missing
    warnings += loaded.warnings
    if task in tasks.FEATURE_TASKS and not (source.task or pipeline.steps or adapter):
        warnings += substitutes.refuse_lost_head(loaded, architecture)
    if task == "text-to-speech":
        preprocessors = _speech_preprocessors(files, source.trust_remote_code, warnings)
    else:
        preprocessors = load_preprocessors(files, source.trust_remote_code)
    if adapter is not None:
        missing -= _merge(adapter, model, variant, warnings)
        preprocessors = load_preprocessors(folder, source.trust_remote_code).completed_by(preprocessors)
    if config.model_type == "timm_wrapper" and preprocessors.images and variant.shapes.image_size:
        preprocessors.images = timm_models.resized(preprocessors.images, variant.shapes.image_size)

    licence = ", ".join(dict.fromkeys(filter(None, map(_licence, (folder, base))))) or None
    parts = None
    if embeds:
        parts = pipeline.embedder(preprocessors.tokenizer, warnings)
    elif ranks:
        parts = pipeline.cross_encoder(preprocessors.tokenizer, config)
    if parts is not None:
        preprocessors.tokenizer = parts.tokenizer
    return Checkpoint(model, task, preprocessors, parts, sorted(missing), licence, warnings, folder=folder)


def _speech_preprocessors(folder: Path, trust_remote_code: bool, warnings: list[str]) -> Preprocessors:
    """Loads a text-to-speech model's preprocessors, or none if they do not work.

    Its tokenizer may need a package that turns text into phonemes, which the program does not need.
    """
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
    checkpoint_files.refuse_ambiguous_adapter(checkpoint_files.names_in(folder), variant.source)
    if (origin := checkpoint_files.base_of(folder, variant.source)) is None:
        if variant.source.base is not None:
            logger.warning("base has no effect: the checkpoint is not an adapter")
        return folder
    base = Path(origin.location)
    if not (base.is_absolute() and base.is_dir()):
        raise InputError(f"the adapter's base, {origin.location}, is not a folder. Check `base`.")
    names = checkpoint_files.names_in(base)
    if checkpoint_files.is_adapter(names) and not base.samefile(folder):
        raise UnsupportedError("the adapter's base is an adapter too. Merge that one with peft, and give it as `base`.")
    checkpoint_files.refuse_unsupported(base, "the adapter's base", names)
    return base


def _merge(adapter: Adapter, model: Any, variant: Variant, warnings: list[str]) -> set[str]:
    """The names of the weights that the adapter brings whole."""
    replaced, unplaced = adapter.merge_into(model)
    if unplaced:
        problem = f"{type(model).__name__} has no place for the adapter's tensor {unplaced[0]}"
        problem += f" and {len(unplaced) - 1} more" * (len(unplaced) > 1)
        # Another head or fewer layers may be what was asked for.
        if not (variant.source.task or variant.source.config) or len(unplaced) == adapter.size:
            raise InputError(f"{problem}. Check `base`, and give the `task` that it was trained for.")
        warnings.append(f"{problem}, so they are left out.")
    return replaced


def _explained(error: Exception, folder: Path, variant: Variant) -> ConversionError:
    text = " ".join(str(error).split())
    has_code = any("auto_map" in read_object(file) for file in folder.glob("*config.json"))
    if isinstance(error, ValueError) and has_code and not variant.source.trust_remote_code:
        return InputError(f"the checkpoint needs its own Python code. {substitutes.TRUST}")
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
