"""Check a call against a program's signature. The runtimes do not, and give wrong values or crash."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.runners import numpy_type
from compiler.spec.manifest import Bounds, Input, ProgramSpec


def checked_arguments(program: ProgramSpec, given: Mapping[str, Any]) -> list[np.ndarray]:
    names = [spec.name for spec in program.inputs]
    unknown, missing = [name for name in given if name not in names], [name for name in names if name not in given]
    if unknown or missing:
        faults = [f"{kind} {', '.join(found)}" for kind, found in (("unknown", unknown), ("missing", missing)) if found]
        raise InputError(f"{'; '.join(faults)}: the program {program.name} takes {', '.join(names) or 'nothing'}")
    sizes: dict[str, int] = {}
    arrays = []
    for spec in program.inputs:
        array = to_array(spec.name, given[spec.name])
        _check_shape(spec, array, program.symbols, sizes)
        arrays.append(_in_program_type(spec, array))
    return arrays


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
        if not symbols[size].min <= actual <= symbols[size].max:
            raise InputError(f"{name} has {size} = {actual}, outside {symbols[size].min} to {symbols[size].max}")
        if sizes.setdefault(size, actual) != actual:
            raise InputError(f"{name} has {size} = {actual}, and an earlier input has {sizes[size]}. They must agree.")


def _in_program_type(spec: Input, array: np.ndarray) -> np.ndarray:
    name, dtype = spec.name, numpy_type(spec.dtype)
    is_float = "float" in array.dtype.name
    if is_float and spec.scale:
        if np.isnan(array).any():
            raise InputError(f"{name} holds NaN, which cannot be quantized")
        steps = np.rint(array / spec.scale) + (spec.zero_point or 0)
        return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if not (is_float if "float" in dtype.name else array.dtype.kind in ("b" if dtype.kind == "b" else "iub")):
        raise InputError(f"{name} is {array.dtype.name}, and the program takes {dtype.name}. Cast it.")
    if dtype.kind in "iu" and array.size:
        low, high = spec.range or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= int(array.min()) <= int(array.max()) <= high:
            outside = array.min() if int(array.min()) < low else array.max()
            raise InputError(f"{name} holds {outside}, and the program takes values from {low} to {high}")
    return array.astype(dtype)
