"""Clips as rows of features. No clip is ever cut, and none is padded where that would change its outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.common.clips import padded_features, unpadded_features
from compiler.errors import InputError
from compiler.runtime.session import Arrays
from compiler.spec.manifest import Input
from compiler.spec.model_facts import ModelFacts


def clip_row(extractor: Any, wave: np.ndarray, specs: Mapping[str, Input], facts: ModelFacts) -> tuple[Arrays, int]:
    """One row of each input, and how many frames of the outputs belong to the clip: 0 if it was not padded."""
    features = unpadded_features(extractor, wave, specs)
    main = next(spec for spec in specs.values() if not spec.name.endswith("mask"))
    own, seconds = features[main.name], facts.audio_seconds or 0
    lasting = f"the clip lasts {len(wave) / extractor.sampling_rate:.4g} s"
    if len(wave) > round(seconds * extractor.sampling_rate):
        # An extractor with a window of its own cuts without a word, and then does not hear what is added.
        longer = np.append(wave, np.sin(np.arange(extractor.sampling_rate, dtype=np.float32)))
        if np.array_equal(own, unpadded_features(extractor, longer, specs)[main.name]):
            raise InputError(f"{lasting}, and the model's feature extractor would cut it. Split it.")
    return fitted_clip(extractor, features, specs, facts, lasting)


def fitted_clip(
    extractor: Any, features: Arrays, specs: Mapping[str, Input], facts: ModelFacts, lasting: str
) -> tuple[Arrays, int]:
    """A clip's features padded to the program's inputs, and the number of its valid frames.

    `lasting` describes the clip in an error.
    """
    main = next(spec for spec in specs.values() if not spec.name.endswith("mask"))
    own, seconds = features[main.name], facts.audio_seconds or 0
    sizes = enumerate(zip(own.shape, main.shape[1:], strict=True))
    misfit = next(((axis, has, takes) for axis, (has, takes) in sizes if isinstance(takes, int) and has != takes), None)
    if misfit is None:
        return features, 0
    axis, has, takes = misfit
    if has > takes or facts.clips is None:
        reason = "" if has > takes else " Padding would change this model's outputs."
        raise InputError(
            f"{lasting}, and the program takes {seconds:g} s.{reason} Convert with the clip's audio_seconds, or for "
            f"any length with `dynamic_axes: {{{main.name}: {{{axis + 1}: time}}}}`."
        )
    if (frames := facts.clips.frames(has)) < 1:
        raise InputError(f"{lasting}, which is less than one frame of this model. Give a longer one.")
    shapes = {name: [int(size) for size in spec.shape[1:]] for name, spec in specs.items()}
    return {name: padded_features(name, features[name], shapes[name], extractor) for name in specs}, frames
