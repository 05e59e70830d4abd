"""Weights that are kept beside the programs, in one safetensors file, and passed in as arguments."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from compiler.graph.ir import numel
from compiler.graph.storage import write_tensors
from compiler.graph.weights import content_id
from compiler.primitives.primitive import P
from compiler.primitives.value import Function, Value, in_order

FILE_NAME = "weights.safetensors"
EMBEDDED_LIMIT = 2**31
_SMALLEST_WEIGHT = 17


def weights_of(function: Function) -> list[Value]:
    values = in_order(function.outputs.values())
    tables = {value.operands[1] for value in values if value.kind == P.TABLE}  # TOSA needs these to be constants
    return [v for v in values if v.kind == P.CONST and numel(v.shape) >= _SMALLEST_WEIGHT and v not in tables]


def weight_bytes(function: Function) -> int:
    return sum(numel(weight.shape) * weight.dtype.itemsize for weight in weights_of(function))


def are_shared(functions: Sequence[Function]) -> bool:
    """Whether several programs use one of the model's weights."""
    names = Counter(name for each in functions for name in {w.attributes["name"] for w in weights_of(each)} if name)
    return max(names.values(), default=0) > 1


def move_outside(functions: Sequence[Function], folder: Path) -> None:
    """Make every weight an argument."""
    taken = {name for function in functions for name in (*function.inputs, *function.outputs)}
    _share_reshaped(functions)
    weights = [weights_of(function) for function in functions]
    wishes = [[(v.attributes["name"], v.data) for v in values if v.data is not None] for values in weights]
    for function, values, names in zip(functions, weights, store_outside(wishes, taken, folder), strict=True):
        function.weights = dict(zip(names, values, strict=True))


def _share_reshaped(functions: Sequence[Function]) -> None:
    """Where programs want one weight in different shapes, the later ones reshape that of the first."""
    earlier: dict[object, list[torch.Tensor]] = defaultdict(list)
    for function in functions:
        weights = [(weight, weight.data) for weight in weights_of(function) if weight.data is not None]
        for weight, data in weights:
            alike = earlier[weight.attributes["name"], data.numel(), data.dtype] if weight.attributes["name"] else []
            if alike and all(other.shape != data.shape for other in alike):
                content = content_id(data.flatten())
                if (same := next((x for x in alike if content_id(x.flatten()) == content), None)) is not None:
                    stored = replace(weight, shape=tuple(same.shape), data=same)
                    weight.kind, weight.operands, weight.attributes, weight.data = P.RESHAPE, (stored,), {}, None
        for weight, data in weights:
            earlier[weight.attributes.get("name"), data.numel(), data.dtype].append(data)


def store_outside(
    programs: Sequence[Sequence[tuple[str, torch.Tensor]]], taken: Collection[str], folder: Path
) -> list[list[str]]:
    """Write each program's weights, given with the names that they wish for, and give the names that they got.

    A weight that several programs use is stored once.
    """
    taken, names, tensors = set(taken), dict[tuple[str, int], str](), {}
    arguments: list[list[str]] = []
    for weights in programs:
        arguments.append([])
        repeats = Counter[str]()  # two weights may be equal by chance, and two arguments cannot share a name
        for name, tensor in weights:
            key = (content := content_id(tensor)), repeats[content]
            repeats[content] += 1
            if key not in names:
                name = name or "constant"
                while name in taken:
                    name = f"{name}.{len(taken)}"
                taken.add(name)
                names[key], tensors[name] = name, tensor
            arguments[-1].append(names[key])
    write_tensors(tensors, folder / FILE_NAME)
    return arguments
