"""timm's preparation of a picture for evaluation, without torch: resize, crop at the centre, normalize."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class TimmTransform:
    """Called like a transformers image processor. `settings` is the `pretrained_cfg` of a bundle's config.json."""

    settings: dict[str, Any]

    def __call__(self, images: Image.Image, **_: object) -> dict[str, np.ndarray]:
        settings = self.settings
        channels, height, width = settings["input_size"]
        method = Image.Resampling[settings["interpolation"].upper()]
        resized = images.resize(self._size_before_crop(images.size, (width, height)), method)
        border = tuple(round(255 * value) for value in settings["mean"][: len(images.getbands())])
        cropped = Image.new(images.mode, (width, height), border)
        cropped.paste(resized, (_offset(resized.width, width), _offset(resized.height, height)))
        pixels = np.asarray(cropped, np.float32).reshape(height, width, channels) / 255
        pixels = (pixels - np.array(settings["mean"], np.float32)) / np.array(settings["std"], np.float32)
        return {"pixel_values": pixels.transpose(2, 0, 1)[None]}

    def _size_before_crop(self, own: tuple[int, int], cropped: tuple[int, int]) -> tuple[int, int]:
        """Sizes are (width, height)."""
        mode, (width, height) = self.settings.get("crop_mode"), own
        box = [math.floor(side / self.settings["crop_pct"]) for side in cropped]
        if mode == "squash":
            return box[0], box[1]
        if mode != "border" and box[0] == box[1]:  # torchvision's rule for the shorter side, which rounds down
            return int(box[0] * width / min(own)), int(box[0] * height / min(own))
        ratio = (max if mode == "border" else min)(width / box[0], height / box[1])
        return round(width / ratio), round(height / ratio)


def _offset(side: int, cropped: int) -> int:
    return (cropped - side) // 2 if side < cropped else -round((side - cropped) / 2)
