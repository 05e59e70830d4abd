"""Signed bytes."""

import torch


def scale_and_zero_point(low: float, high: float) -> tuple[float, int]:
    """For int8. The scale is a float32, as it is in the program."""
    scale = float(torch.tensor((high - low) / 255 or 1.0).clamp(min=1e-12))
    return scale, min(max(-128 - round(low / scale), -128), 127)
