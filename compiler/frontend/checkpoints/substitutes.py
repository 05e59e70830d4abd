"""Refusing to convert a checkpoint as another model than the one that it holds."""

import re
from pathlib import Path
from typing import Any

import transformers

from compiler.errors import InputError
from compiler.frontend.checkpoints.streaming import Loaded
from compiler.hub.json_files import read_object

TRUST = "Read it, then set `trust_remote_code: true`."
_HEAD_TENSOR = re.compile(r"(classifier|score|classification_head|qa_outputs|v_head|regressor)\.")
_PREPROCESSOR_CONFIGS = ("tokenizer_config.json", "preprocessor_config.json")


def refuse_unused_code(config: Any, folder: Path) -> list[str]:
    """Raises if a checkpoint needs its own code, which is not trusted.

    Gives a warning instead where transformers has adopted that code.
    """
    for file in _PREPROCESSOR_CONFIGS:
        named = read_object(folder / file).get("auto_map") or {}
        for reference in _references(named.values() if isinstance(named, dict) else [named]):
            if not hasattr(transformers, reference.rpartition(".")[2].removesuffix("Fast")):
                raise InputError(f"the checkpoint's {file} names its own Python code, {reference}. {TRUST}")
    named = getattr(config, "auto_map", None) or {}
    references = _references(value for key, value in named.items() if key.startswith(("AutoModel", "AutoConfig")))
    if not references:
        return []
    # A new kind of model, such as Phi-3, is published with its config class and its code, and keeps both later on.
    if "AutoConfig" in named and all(_is_adopted(reference, config) for reference in references):
        return [
            f"The checkpoint brings code for the type {config.model_type}, which transformers has too. The program is "
            "transformers' model. For the checkpoint's own, set `trust_remote_code: true`."
        ]
    raise InputError(
        f"the checkpoint has its own Python code, {references[-1]}, which may compute something else than "
        f"transformers' {config.model_type} model. {TRUST} For transformers' model, set `config: {{auto_map: null}}`."
    )


def _references(values: Any) -> list[str]:
    """Each is "module.Class", perhaps after "repository--"."""
    return [name for value in values for name in (value if isinstance(value, list) else [value]) if name]


def _is_adopted(reference: str, config: Any) -> bool:
    """Whether transformers has the class, in a file of the same name, in the folder of this config's model."""
    module, _, name = reference.rpartition("--")[2].rpartition(".")
    package = type(config).__module__.rpartition(".")[0]
    return getattr(getattr(transformers, name, None), "__module__", None) == f"{package}.{module}"


def refuse_lost_head(loaded: Loaded, architecture: str | None) -> list[str]:
    """Raises if loading a checkpoint that no task claims has left out its head.

    Gives a warning instead where that head served only for pretraining.
    """
    name = type(loaded.model).__name__
    if architecture == name:
        return []
    heads = sorted(filter(_HEAD_TENSOR.match, loaded.unused))
    if heads or (architecture and not hasattr(transformers, architecture)):
        lost = f", without tensors such as {min(heads or loaded.unused)}" if loaded.unused else ""
        raise InputError(
            f"no task has the checkpoint's class, {architecture or 'which it does not name'}, so it would become a "
            f"{name}{lost}. Set `task` to choose a head, or to `feature-extraction` for none, "
            "or build the model in a `factory`."
        )
    if not loaded.unused:
        return []
    return [
        f"The program is the checkpoint's {name}, without {len(loaded.unused)} tensors of its pretraining, such as "
        f"{min(loaded.unused)}. Set `task` to choose a head."
    ]
