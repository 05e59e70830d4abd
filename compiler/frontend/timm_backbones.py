"""Loading a checkpoint whose backbone is one of timm's plain ResNets, without timm, which needs torchvision.

transformers has the same network under other parameter names.
"""

import importlib.util
from typing import Any

import transformers

_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
_BASIC_BLOCKS = ("resnet18", "resnet34")


def replace_timm_backbone(config: Any) -> dict[str, str] | None:
    """Changes `config` to transformers' own backbone if it can, and returns the `key_mapping` that loading needs."""
    backbone = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or importlib.util.find_spec("timm"):
        return None
    assert backbone is not None
    name = getattr(backbone, "backbone", None)
    if name not in _DEPTHS or getattr(backbone, "output_stride", None) not in (None, 32):
        return None
    basic = name in _BASIC_BLOCKS
    config.backbone_config = transformers.AutoConfig.for_model(
        "resnet",
        num_channels=getattr(backbone, "num_channels", 3),
        depths=_DEPTHS[name],
        layer_type="basic" if basic else "bottleneck",
        hidden_sizes=[width * (1 if basic else 4) for width in (64, 128, 256, 512)],
        out_indices=list(backbone.out_indices),
    )
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, depth in enumerate(_DEPTHS[name]):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            names[f"{old}.downsample.0"] = f"{new}.shortcut.convolution"
            names[f"{old}.downsample.1"] = f"{new}.shortcut.normalization"
            for layer in range(3):
                names[f"{old}.conv{layer + 1}"] = f"{new}.layer.{layer}.convolution"
                names[f"{old}.bn{layer + 1}"] = f"{new}.layer.{layer}.normalization"
    return {f".model.{old}.".replace(".", r"\."): f".model.{new}." for old, new in names.items()}
