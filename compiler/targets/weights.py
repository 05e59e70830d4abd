"""Weights that are kept beside the programs, in one safetensors file, and passed in as arguments."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from compiler.graph.ir import numel
from compiler.graph.weights import loaded, memory_of
from compiler.primitives.primitive import P
from compiler.primitives.value import Function, Value, in_order
from compiler.targets.mlir import as_words

FILE_NAME = "weights.safetensors"
EMBEDDED_LIMIT = 2**31
_SMALLEST_WEIGHT = 17


def weights_of(function: Function) -> list[Value]:
    values = in_order(function.outputs.values())
    tables = {value.operands[1] for value in values if value.kind == P.TABLE}  # TOSA needs these to be constants
    return [v for v in values if v.kind == P.CONST and numel(v.shape) >= _SMALLEST_WEIGHT and v not in tables]


def weight_bytes(function: Function) -> int:
    return sum(numel(weight.shape) * weight.dtype.itemsize for weight in weights_of(function))


def move_outside(functions: Sequence[Function], folder: Path) -> None:
    """Make every weight an argument. One that several programs use is stored once."""
    taken = {name for function in functions for name in (*function.inputs, *function.outputs)}
    names: dict[tuple[object, ...], str] = {}
    tensors: dict[str, torch.Tensor] = {}
    for function in functions:
        for weight in weights_of(function):
            assert weight.data is not None
            words = as_words(loaded(weight.data))
            key: tuple[object, ...] = (weight.shape, weight.dtype, hashlib.sha256(words.numpy().data).digest())
            while names.get(key) in function.weights:  # equal by chance, and two arguments cannot share a name
                key = (*key, 0)
            if key not in names:
                name = weight.attributes["name"] or "constant"
                while name in taken:
                    name = f"{name}.{len(taken)}"
                taken.add(name)
                names[key], tensors[name] = name, words.view(weight.dtype).reshape(weight.shape)
            function.weights[names[key]] = weight
    # safetensors refuses tensors that overlap in memory, which slices of one weight may.
    seen: set[object] = set()
    for name, tensor in tensors.items():
        tensors[name] = tensor.clone() if memory_of(tensor) in seen else tensor
        seen.add(memory_of(tensor))
    save_file(tensors, folder / FILE_NAME)
