"""A program's external weights as NumPy arrays."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np

from compiler.errors import InputError
from compiler.spec.manifest import ProgramSpec

# safetensors' own reader for NumPy copies each tensor, and lacks the 8-bit floats.
STORED_TYPES = {
    "BOOL": "bool", "I8": "int8", "U8": "uint8", "I16": "int16", "I32": "int32", "I64": "int64", "F16": "float16",
    "BF16": "bfloat16", "F32": "float32", "F64": "float64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip


def numpy_type(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def external_weights(folder: Path, program: ProgramSpec) -> dict[str, np.ndarray]:
    """A program's external weights, in the order of its arguments.

    They are mapped, so nothing is read until it is used, and writing is private.
    """
    if program.weights is None:
        return {}
    path, weights = folder / program.weights.file, {}
    try:
        file = np.asarray(np.memmap(path, np.uint8, "c"))
        start = 8 + int(file[:8].view("<u8")[0])
        header = json.loads(file[8:start].tobytes())
        for name in program.weights.names:
            dtype, shape = numpy_type(STORED_TYPES[header[name]["dtype"]]), header[name]["shape"]
            weights[name] = np.frombuffer(file, dtype, math.prod(shape), start + header[name]["data_offsets"][0])
            weights[name] = np.require(weights[name].reshape(shape), requirements="A")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or lacks a weight that the manifest names ({error}). Convert the model again."
        ) from error
    return weights
