"""timm's checkpoints and backbones, which transformers loads through timm itself."""

import importlib.util
from typing import Any

from compiler.errors import UnsupportedError, install_command
from compiler.hub.json_files import JsonObject


def is_timm_checkpoint(stated: JsonObject) -> bool:
    """`stated` is the content of a config.json."""
    return "pretrained_cfg" in stated


def require_timm(stated: JsonObject, config: Any = None) -> None:
    if (is_timm_checkpoint(stated) or _has_timm_part(config)) and not importlib.util.find_spec("timm"):
        raise UnsupportedError(f"the checkpoint needs timm, which is not installed. Run {install_command('timm')}.")


def _has_timm_part(config: Any) -> bool:
    if config is None:
        return False
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return config.model_type in ("timm_backbone", "timm_wrapper") or any(map(_has_timm_part, parts))


def configure(config: Any, stated: JsonObject) -> None:
    """Builds the network as timm's own loader does: with its head, for the input that it was trained on."""
    trained = stated["pretrained_cfg"]
    classes = stated.get("num_classes", trained.get("num_classes", len(stated.get("label_names") or ())))
    if classes:
        config.num_labels = classes
    if not config.architectures:
        config.architectures = ["TimmWrapperForImageClassification" if classes else "TimmWrapperModel"]
    if "input_size" in trained:
        config.num_channels = trained["input_size"][0]
    overlay = {key: trained[key] for key in ("input_size", "fixed_input_size") if key in trained}
    config.model_args = {"pretrained_cfg_overlay": overlay, **(config.model_args or {})}
    config.model_args.pop("num_classes", None)  # transformers passes it too


def resized(processor: Any, size: tuple[int, int]) -> Any:
    """timm's processor fixes its steps when it is made, so another size needs another one."""
    settings = processor.data_config
    return type(processor)({**settings, "input_size": (settings["input_size"][0], *size)}, processor.architecture)
