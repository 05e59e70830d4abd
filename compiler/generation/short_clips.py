"""Keeping the padding after a short clip out of a speech encoder.

A mask hides the padding from attention. But convolutions and a norm over time still read it, so a padded clip gets
another transcript than the same clip alone. Here they are made to stop at the clip's end.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compiler.common.clips import padded_features, unpadded_features
from compiler.data.media import synthetic_audio
from compiler.data.modalities import AudioSource
from compiler.graph.program import Outputs

MASK = "attention_mask"


@dataclass(frozen=True)
class FrameCount:
    """An input of n steps gives (n + offset) // stride frames."""

    stride: int = 1
    offset: int = 0

    def of(self, steps: torch.Tensor) -> torch.Tensor:
        return ((steps + self.offset) // self.stride).clamp(min=1)


class UpToTheEnd(TorchFunctionMode):
    """Follows each row's number of valid frames through the convolutions. A tensor is known by its length in time."""

    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self.steps, self.counts = mask.sum(-1), {mask.shape[-1]: FrameCount()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: Any = {torch.conv1d: self._conv1d, torch.nn.functional.group_norm: self._group_norm}.get(func)
        is_over_time = own is not None and args[0].ndim == 3 and args[0].shape[-1] in self.counts
        return (own if own and is_over_time else func)(*args, **(kwargs or {}))

    def _valid(self, x: torch.Tensor) -> torch.Tensor:
        return torch.arange(x.shape[-1]) < self.counts[x.shape[-1]].of(self.steps)[:, None, None]

    def _conv1d(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        # Only a convolution that pads reads beyond the end for a valid frame, and there it expects zeros.
        pads = padding == "same" or (padding != "valid" and _single(padding) > 0)
        y = torch.conv1d(
            torch.where(self._valid(x), x, 0) if pads else x, weight, bias, stride, padding, dilation, groups
        )
        if padding != "same":
            before, step = self.counts[x.shape[-1]], _single(stride)
            gain = (2 * _single(padding) if pads else 0) - _single(dilation) * (weight.shape[-1] - 1) - 1 + step
            self.counts.setdefault(y.shape[-1], FrameCount(before.stride * step, before.offset + gain * before.stride))
        return y

    def _group_norm(self, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> torch.Tensor:
        grouped, valid = x.unflatten(1, (groups, -1)), self._valid(x)[:, None]
        count = valid.sum(-1, keepdim=True) * grouped.shape[2]

        def mean(values: torch.Tensor) -> torch.Tensor:
            return torch.where(valid, values, 0).sum((2, 3), keepdim=True) / count

        centred = grouped - mean(grouped)
        y = torch.where(valid, centred * torch.rsqrt(mean(centred * centred) + eps), 0).flatten(1, 2)
        y = y if weight is None else y * weight[:, None]
        return y if bias is None else y + bias[:, None]


def _single(size: Any) -> int:
    return size if isinstance(size, int) else size[0]


def whole_frames(mask: torch.Tensor, frames: FrameCount) -> torch.Tensor:
    """The mask, ending with its last whole frame. For a model that takes every n-th entry of it as a frame's."""
    return (torch.arange(mask.shape[-1]) < frames.of(mask.sum(-1))[:, None] * frames.stride).to(mask.dtype)


def short_clips(source: AudioSource, names: list[str]) -> Iterator[tuple[Outputs, Outputs]]:
    """The inputs `names` for a few short clips, each both alone and padded.

    There are none if the feature extractor pads every clip itself.
    """

    def features(share: float) -> dict[str, Any]:
        wave = synthetic_audio(3, round(share * source.count), source.rate)
        return unpadded_features(source.preprocessor, wave, names)

    full = features(1)
    for alone in map(features, (0.62, 0.87)):
        if alone[names[0]].shape != full[names[0]].shape:
            padded = {
                name: padded_features(name, x, full[name].shape, source.preprocessor) for name, x in alone.items()
            }
            first, second = ({name: torch.tensor(x[None]) for name, x in each.items()} for each in (alone, padded))
            yield first, second
