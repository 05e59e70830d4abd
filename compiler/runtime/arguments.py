"""Check a call against a program's signature. The runtimes do not, and give wrong values or crash."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Bounds, Input, ProgramSpec

_PYTORCH_LAYOUT = "NCHW"


def checked_arguments(
    program: ProgramSpec, given: Mapping[str, Any], supply: Callable[[Input, list[int]], np.ndarray] | None = None
) -> list[np.ndarray]:
    """The given inputs, checked, in the program's order and types.

    `supply` makes an optional input that is not given, in the shape that it must have.
    """
    names = [spec.name for spec in program.inputs]
    unknown = [name for name in given if name not in names]
    missing = [spec.name for spec in program.inputs if spec.name not in given and not (supply and spec.is_optional)]
    if unknown or missing:
        faults = [f"{kind} {', '.join(found)}" for kind, found in (("unknown", unknown), ("missing", missing)) if found]
        raise InputError(f"{'; '.join(faults)}: the program {program.name} takes {', '.join(names) or 'nothing'}")
    sizes: dict[str, int] = {}
    arrays = {}
    for spec in sorted(program.inputs, key=lambda spec: spec.name not in given):  # those given fix the symbols
        value = supply(spec, _shape_at(spec, sizes)) if supply and spec.name not in given else given[spec.name]
        array = to_array(spec.name, value)
        if spec.layout and array.dtype.kind == "f":
            array = _in_layout(spec, array)
        _check_shape(spec, array, program.symbols, sizes)
        arrays[spec.name] = _in_program_type(spec, array)
    return [arrays[name] for name in names]


def _in_layout(spec: Input, image: np.ndarray) -> np.ndarray:
    """Floats come as a processor gives them, and as the model took them."""
    order = [_PYTORCH_LAYOUT.index(axis) for axis in spec.layout or ""]
    wanted = [size for _, size in sorted(zip(order, spec.shape, strict=True))]
    if list(image.shape) != wanted:
        raise InputError(
            f"{spec.name} has shape {list(image.shape)}. Give floats as {_PYTORCH_LAYOUT}, {wanted}, or the program's "
            f"own integers as {spec.layout}."
        )
    return image.transpose(order)


def _shape_at(spec: Input, sizes: Mapping[str, int]) -> list[int]:
    if unknown := next((size for size in spec.shape if isinstance(size, str) and size not in sizes), None):
        raise InputError(f"{spec.name} must be given, since no other input has its size {unknown}")
    return [sizes[size] if isinstance(size, str) else size for size in spec.shape]


def to_array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, without importing torch
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array. Pad its rows to one length.") from error


def _check_shape(spec: Input, array: np.ndarray, symbols: dict[str, Bounds], sizes: dict[str, int]) -> None:
    name, wanted = spec.name, spec.shape
    fixed = zip(wanted, array.shape, strict=False)
    if array.ndim != len(wanted) or any(isinstance(size, int) and size != actual for size, actual in fixed):
        raise InputError(f"{name} has shape {list(array.shape)}, and the program takes {wanted}. Pad or reshape it.")
    for size, actual in zip(wanted, array.shape, strict=True):
        if isinstance(size, int) or size not in symbols:
            continue
        if actual not in symbols[size]:
            raise InputError(f"{name} has {size} = {actual}, outside {symbols[size]}")
        if sizes.setdefault(size, actual) != actual:
            raise InputError(f"{name} has {size} = {actual}, and an earlier input has {sizes[size]}. They must agree.")


def _in_program_type(spec: Input, array: np.ndarray) -> np.ndarray:
    name, dtype = spec.name, numpy_type(spec.dtype)
    is_float = "float" in array.dtype.name
    if is_float and spec.scale:
        if np.isnan(array).any():
            raise InputError(f"{name} holds NaN, which cannot be quantized")
        _require_within(name, array, spec.range)
        steps = np.rint(array / spec.scale) + (spec.zero_point or 0)
        return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if not (is_float if "float" in dtype.name else array.dtype.kind in ("b" if dtype.kind == "b" else "iub")):
        raise InputError(f"{name} is {array.dtype.name}, and the program takes {dtype.name}. Cast it.")
    _require_within(name, array, None if spec.scale else spec.range)
    if dtype.kind in "iu":
        _require_within(name, array, (np.iinfo(dtype).min, np.iinfo(dtype).max))
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if is_float and cast is not array and (lost := np.isfinite(array) & ~np.isfinite(cast)).any():
        raise InputError(f"{name} holds {array[lost][0]}, which is too large for the program's {dtype.name}")
    return cast


def _require_within(name: str, array: np.ndarray, limits: tuple[float, float] | None) -> None:
    """NaN is within any limits, as it stays NaN in the program too."""
    if limits is None or not array.size:
        return
    for extreme in (np.fmin.reduce(array, None).item(), np.fmax.reduce(array, None).item()):
        if extreme < limits[0] or extreme > limits[1]:
            raise InputError(f"{name} holds {extreme}, and the program takes values from {limits[0]} to {limits[1]}")
