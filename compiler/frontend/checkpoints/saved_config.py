"""The model's config among a bundle's files, from which `as_transformers` builds its model."""

import json
from pathlib import Path
from typing import Any

from compiler.spec.model_facts import CONFIG_FOLDER

# Where the checkpoint lay on this machine, its code, and how it stored its weights.
_OF_THE_CHECKPOINT = {"_name_or_path", "name_or_path", "auto_map", "custom_pipelines", "quantization_config", "dtype"}


def save_config(model: Any, folder: Path) -> None:
    (folder / CONFIG_FOLDER).mkdir()
    for name in ("config", "generation_config"):
        if (config := getattr(model, name, None)) is not None:
            settings = json.loads(config.to_json_string(), object_hook=_of_the_model)
            (folder / CONFIG_FOLDER / f"{name}.json").write_text(json.dumps(settings, indent=1) + "\n", "utf-8")


def _of_the_model(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _OF_THE_CHECKPOINT}
