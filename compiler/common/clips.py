"""A clip's features, in the fixed shapes of a program."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError


def clip_features(extractor: Any, wave: np.ndarray, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """One row of each input in `shapes`, which leaves out the batch.

    An extractor normalizes over all that it is given, so it gets the clip alone, and its features are then padded.
    """
    features = unpadded_features(extractor, wave, shapes)
    return {name: padded_features(name, features[name], shape, extractor) for name, shape in shapes.items()}


def unpadded_features(extractor: Any, wave: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
    """One row of each of these inputs, as the extractor makes it of the clip alone."""
    mask = next((name for name in names if name.endswith("mask") and name not in extractor.model_input_names), None)
    options = {"return_attention_mask": True} if mask or "attention_mask" in names else {}
    too_short = f"a clip of {len(wave)} samples is too short for this model's feature extractor. Give a longer one."
    try:
        features = dict(extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="np", **options))
    except (ValueError, RuntimeError, IndexError) as error:
        raise InputError(too_short) from error
    if mask and mask not in features:
        features[mask] = features["attention_mask"]
    if not all(features[name].size for name in names):
        raise InputError(too_short)
    return {name: features[name][0] for name in names}


def padded_features(name: str, row: np.ndarray, shape: Sequence[int], extractor: Any) -> np.ndarray:
    """A row of features padded to `shape`, as the extractor pads the shorter clips of a batch."""
    missing = [size - own for size, own in zip(shape, row.shape, strict=False)]
    if row.ndim != len(shape) or min(missing, default=0) < 0:
        raise InputError(
            f"{name} has the shape {list(row.shape)}, and the program takes at most {list(shape)}. "
            "Convert with a larger audio_seconds, or split the clip."
        )
    if not any(missing):
        return row
    widths = [(count, 0) if extractor.padding_side == "left" else (0, count) for count in missing]
    return np.pad(row, widths, constant_values=0 if name.endswith("mask") else extractor.padding_value)
