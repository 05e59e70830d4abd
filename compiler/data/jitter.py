"""New inputs for a model of which only one example is known."""

from collections.abc import Sequence

import torch

from compiler.graph.program import Inputs

_STRENGTH = 0.25
# Beyond this a float is the "minus infinity" of an additive mask, not a measurement.
_MASK_MAGNITUDE = 1e30


def jittered(names: Sequence[str], example: Inputs, seed: int, keep_signs: bool = False) -> Inputs:
    """Floats with noise added; integers, bools and masks rolled along their last axis."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        _noisy(tensor, generator, keep_signs)
        if _is_measurement(name, tensor)
        else _rolled(_partial(name, tensor, seed), seed)
        for name, tensor in zip(names, example, strict=True)
    )


def accepted_variation(module: torch.nn.Module, names: Sequence[str], example: Inputs, seed: int) -> Inputs | None:
    """The boldest change of `example` on which eager PyTorch runs and gives no new NaN or infinity."""
    bold, gentle = jittered(names, example, seed), jittered(names, example, seed, keep_signs=True)
    floats_only = tuple(
        new if _is_measurement(name, old) else old for name, old, new in zip(names, example, gentle, strict=True)
    )
    faults_of_example = None
    for candidate in (bold, gentle, floats_only):
        faults = non_finite_outputs(module, candidate)
        if faults and faults_of_example is None:
            faults_of_example = non_finite_outputs(module, example) or 0
        if faults is not None and faults <= (faults_of_example or 0):
            return candidate
    return None


def non_finite_outputs(module: torch.nn.Module, inputs: Inputs) -> int | None:
    """How many output values are NaN or infinite, or None if the model rejects the inputs."""
    try:
        with torch.no_grad():
            outputs = module(*inputs)
    except Exception:  # a model may reject an input with any exception
        return None
    return sum(int((~tensor.isfinite()).sum()) for tensor in outputs.values() if tensor.is_floating_point())


def _is_measurement(name: str, tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or "mask" in name.lower():
        return False
    return not bool((tensor.double().abs() > _MASK_MAGNITUDE).any())


def _partial(name: str, tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """A mask that treats all positions alike would not show a program that ignores it."""
    if seed % 2 or "mask" not in name.lower() or tensor.ndim == 0 or tensor.shape[-1] < 2:
        return tensor
    if not (bool((tensor == 1).all()) or (tensor.dtype == torch.bool and not tensor.any())):
        return tensor
    flipped = tensor.clone()
    flipped[..., -max(tensor.shape[-1] // 3, 1) :] = not tensor.any()
    return flipped


def _rolled(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    if tensor.ndim == 0 or tensor.shape[-1] < 2:
        return tensor.clone()
    return tensor.roll(1 + seed % (tensor.shape[-1] - 1), -1)


def _noisy(tensor: torch.Tensor, generator: torch.Generator, keep_signs: bool) -> torch.Tensor:
    values = tensor.double()
    if keep_signs:
        # Shrinking also keeps a value inside domains such as [0, 1].
        return (values * (1 - _STRENGTH * torch.rand(tensor.shape, generator=generator))).to(tensor.dtype)
    spread = float(values.nan_to_num().std()) if tensor.numel() > 1 else 0.0
    return (values + _STRENGTH * (spread or 1.0) * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
