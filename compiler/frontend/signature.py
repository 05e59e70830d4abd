"""Flat, named inputs and outputs for a model that takes and returns nested values."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from compiler.errors import InputError, UnsupportedError
from compiler.graph.program import Inputs, Outputs

KeyPath = tuple[str | int, ...]

_MAX_NAME_LENGTH = 120
_CACHE_OUTPUTS = ("past_key_values", "cache_params")
_PLAIN_VALUES = (type(None), str, torch.dtype)
_NUMBER_TYPES = {
    bool | torch.SymBool: torch.bool,
    int | torch.SymInt: torch.int64,
    float | torch.SymFloat: torch.float32,
}


class Call:
    """The arguments of one call, split into the tensors, which become inputs, and the rest, which stays fixed."""

    def __init__(self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        positional, order = _parameter_names(model, args, kwargs)
        self._keywords = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
        self._argument_names = [*positional, *self._keywords]
        self._positional_count = len(args)
        found, self._structure = pytree.tree_flatten_with_path([*args, *(kwargs[name] for name in self._keywords)])
        self._fixed = [None if isinstance(leaf, torch.Tensor) else leaf for _, leaf in found]
        self._slots, names = [], []
        for slot, (path, leaf) in enumerate(found):
            argument, *inner = map(_key, path)
            name = ".".join(map(str, (self._argument_names[int(argument)], *inner)))
            if isinstance(leaf, np.ndarray):
                raise InputError(f"argument {name} is a NumPy array. Pass a tensor: torch.from_numpy({name}).")
            if isinstance(leaf, torch.Tensor):
                _require_dense(leaf, f"argument {name}")
                self._slots.append(slot)
                names.append(name)
            elif dataclasses.is_dataclass(leaf) and any(isinstance(v, torch.Tensor) for v in vars(leaf).values()):
                raise InputError(
                    f"argument {name} is a dataclass that holds tensors, which would be frozen into the program. "
                    f"Call torch.export.register_dataclass({type(leaf).__name__}) first, or pass a dict."
                )
        self.names = unique_names(names)
        self.example: Inputs = tuple(_own_copy(found[slot][1]) for slot in self._slots)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        leaves = list(self._fixed)
        for slot, tensor in zip(self._slots, tensors, strict=True):
            leaves[slot] = tensor
        values = pytree.tree_unflatten(leaves, self._structure)
        count = self._positional_count
        return values[:count], dict(zip(self._keywords, values[count:], strict=True))

    def tensors_of(self, item: Any) -> Inputs:
        """The inputs of another call, given as a tuple of arguments, a dict of them by name, or one tensor."""
        if isinstance(item, Mapping) and set(item) == set(self.names):
            item = [item[name] for name in self.names]
        elif isinstance(item, Mapping) and set(item) <= set(self._argument_names):
            item = [item[name] for name in self._argument_names if name in item]
        elif isinstance(item, tuple | list) and item and self._are_keywords(item[-1]):
            item = [item[:-1], [item[-1][name] for name in self._keywords if name in item[-1]]]
        tensors = [leaf for leaf in pytree.tree_leaves(item) if isinstance(leaf, torch.Tensor | np.ndarray)]
        if len(tensors) != len(self.names):
            raise InputError(
                f"a calibration sample holds {len(tensors)} tensors, but the model takes {len(self.names)}: "
                f"{', '.join(self.names)}. Give a tuple of the model's arguments, without labels."
            )
        return tuple(_own_copy(torch.as_tensor(tensor)) for tensor in tensors)

    def _are_keywords(self, value: Any) -> bool:
        return isinstance(value, Mapping) and set(value) <= set(self._keywords)


def flat_outputs(result: Any, input_names: Sequence[str], keep: Sequence[str] | None = None) -> Outputs:
    """Every tensor and number in `result` but the caches, in pytree order, or those that `keep` names, in its order."""
    found = list(_output_tensors(result, ()))
    if not found:
        raise UnsupportedError("the model returns no tensor. Return the values that the program should give.")
    names = unique_names((_output_name(path, index) for index, (path, _) in enumerate(found)), taken=input_names)
    outputs = {name: tensor for name, (_, tensor) in zip(names, found, strict=True)}
    if keep is None:
        return outputs
    kept: Outputs = {}
    for wanted in keep:
        matches = [wanted] if wanted in outputs else [name for name in names if name.startswith(f"{wanted}.")]
        if not matches:
            raise InputError(f"`outputs` names {wanted!r}, but the model's outputs are: {', '.join(names)}")
        kept.update({name: outputs[name] for name in matches})
    return kept


def unique_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Names that are safe as file names, and distinct even on a file system that ignores case."""
    seen = {name.lower() for name in taken}
    result = []
    for name in names:
        stem = re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", name)[:_MAX_NAME_LENGTH] or "_"
        candidate, count = stem, 0
        while candidate.lower() in seen:
            count += 1
            candidate = f"{stem}_{count}"
        seen.add(candidate.lower())
        result.append(candidate)
    return result


def _require_dense(tensor: torch.Tensor, what: str) -> None:
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"{what} is a sparse tensor, and programs take and give dense ones. Call to_dense().")


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Separate storage, or export would take one tensor that is passed twice for one input.
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _parameter_names(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The names of the positional arguments, and of all `forward`'s parameters."""
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example arguments do not fit forward{signature}: {error}") from error
    names: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(len(args))]
        else:
            names.append(parameter.name)
    return names[: len(args)], list(signature.parameters)


def _key(entry: Any) -> str | int:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    return str(entry.key) if isinstance(entry, pytree.MappingKey) else entry.name


def _output_tensors(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        _require_dense(value, "an output")
        yield path, value
    elif dtype := next((dtype for kind, dtype in _NUMBER_TYPES.items() if isinstance(value, kind)), None):
        yield path, torch.scalar_tensor(value, dtype=dtype)
    elif not isinstance(value, _PLAIN_VALUES) and not _is_cache(value, path):
        for key, child in _children(value, path):
            yield from _output_tensors(child, (*path, key))


def _is_cache(value: Any, path: KeyPath) -> bool:
    named_as_cache = bool(path) and path[-1] in _CACHE_OUTPUTS
    return named_as_cache or any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def _children(value: Any, path: KeyPath) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        return ((str(key), child) for key, child in value.items())
    if isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return zip(fields, value, strict=False) if fields else enumerate(value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    leaves = pytree.tree_leaves(value)
    if len(leaves) == 1 and leaves[0] is value:
        where = f" at {'.'.join(map(str, path))}" if path else ""
        raise UnsupportedError(
            f"the model returns a {type(value).__name__}{where}. Return tensors in tuples, lists, dicts or dataclasses."
        )
    return enumerate(leaves)


def _output_name(path: KeyPath, index: int) -> str:
    first_named = next((depth for depth, key in enumerate(path) if isinstance(key, str)), None)
    return f"output_{index}" if first_named is None else ".".join(map(str, path[first_named:]))
