"""Modules that fake quantization: `torch.ao`'s `FakeQuantize`, and the `TensorQuantizer` of TensorRT's toolkit."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from compiler.errors import InputError

log = logging.getLogger("compiler")

Tensor = torch.Tensor
Forward = Callable[[Tensor], Tensor]


def is_fake_quantize(module: torch.nn.Module) -> bool:
    """Whether the module fake-quantizes, judged by its fields since torchao has its own copies of the classes."""
    fields = ("fake_quant_enabled", "observer_enabled", "activation_post_process", "scale", "zero_point")
    return all(hasattr(module, name) for name in fields)


def freeze_observers(modules: Mapping[str, Any]) -> None:
    """An observer that is on moves its scale with every call, which a program cannot do."""
    observing = {path: module for path, module in modules.items() if _observes(module).any()}
    for path, module in observing.items():
        lowest = getattr(module.activation_post_process, "min_val", torch.zeros(1))
        if module.fake_quant_enabled.any() and not (lowest.numel() and lowest.isfinite().all()):
            raise InputError(f"the quantizer {path} has seen no data, so it has no scale. Run the model on samples.")
        _observes(module).zero_()
    if observing:
        log.warning("%d quantizers still have their observers on; their present scales are used", len(observing))


def _observes(module: Any) -> Tensor:
    """The flag that lets the observer set the scale. A quantizer that can learn its scale has one of its own."""
    return getattr(module, "static_enabled", module.observer_enabled)


def fake_quantize_forward(module: Any) -> Forward:
    if not module.fake_quant_enabled.any():
        return lambda x: x
    observer = module.activation_post_process
    axis = module.ch_axis if module.scale.numel() > 1 else None
    scale, zero_point = module.scale.detach(), module.zero_point.detach()
    if hasattr(module, "static_enabled"):  # its forward tidies what training left
        is_symmetric = module.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
        zero_point = (zero_point * (not is_symmetric)).round().clamp(module.quant_min, module.quant_max).int()
        return partial(
            _fake_quantize, scale.clamp(min=module.eps), zero_point, axis, module.quant_min, module.quant_max
        )
    return partial(_fake_quantize, scale, zero_point, axis, observer.quant_min, observer.quant_max)


def has_amax(module: torch.nn.Module) -> bool:
    return _amax(module) is not None and next(module.children(), None) is None


def amax_forward(module: Any, shape: torch.Size) -> Forward | None:
    """The fake quantization that the module does to inputs of this shape, or None if it does something else.

    Its flags differ from one release of the toolkit to the next, so each candidate is tried against the module itself.
    """
    amax, bits = _amax(module), getattr(module, "num_bits", 8)
    if amax is None or not isinstance(bits, int) or not 2 <= bits <= 16:
        return None
    if amax.numel() == 1:
        axes: list[int | None] = [None]
    else:
        axes = [axis for axis, size in enumerate(shape) if size == amax.numel()]
    top, generator = 2 ** (bits - 1), torch.Generator().manual_seed(0)
    for axis in axes:
        for low, high in [(1 - top, top - 1), (-top, top - 1), (0, 2 * top - 1)]:
            scale = (amax.detach().flatten().float() / high).clamp(min=torch.finfo(torch.float32).tiny)
            candidate = partial(_fake_quantize, scale, torch.zeros_like(scale, dtype=torch.int32), axis, low, high)
            steps = torch.randint(-2 * top, 3 * top, tuple(shape), generator=generator) + 0.25
            x = steps * scale.reshape([-1 if other == axis else 1 for other in range(len(shape))])
            if all(_agree(module, candidate, probe) for probe in (x, -x, x / 8 + x / 1000)):
                return candidate
    return None


def _agree(module: Any, candidate: Forward, x: Tensor) -> bool:
    try:
        with torch.no_grad():
            return bool(torch.isclose(module(x), candidate(x), rtol=1e-5, atol=1e-30).float().mean() > 0.99)
    except (RuntimeError, TypeError):  # an unsigned quantizer refuses negative values
        return bool((x < 0).any()) and _agree(module, candidate, x.abs())


def _amax(module: Any) -> Tensor | None:
    amax = getattr(module, "amax", getattr(module, "_amax", None))
    return torch.tensor(amax) if isinstance(amax, float) else amax if isinstance(amax, Tensor) else None


def _fake_quantize(scale: Tensor, zero_point: Tensor, axis: int | None, low: int, high: int, x: Tensor) -> Tensor:
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)
