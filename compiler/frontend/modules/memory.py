"""Every place where a module can keep a value between calls: attributes, containers, closures and globals."""

import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compiler.frontend.prequantized.quantizers import is_fake_quantize
from compiler.graph.tracing import module_path

# The keys that lead from the module to a place, such as ("model", "line", 3).
Place = tuple[Any, ...]
Entries = dict[Any, Any]

MISSING = object()
_ATOMS = (type(None), bool, int, float, str, bytes, torch.Tensor)
_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = set(vars(torch.nn.Module())) - {*_TABLES, "_forward_hooks", "_forward_pre_hooks"}
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPAQUE_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "sympy"} - {"types", "argparse"}


def place_name(place: Place) -> str:
    return module_path(".".join(map(str, place)))


@dataclass
class _Holder:
    """A mutable object, with its entries as they were and the means to put entries back."""

    place: Place
    entries: Entries
    read: Callable[[], Entries]
    write: Callable[[Entries], object]


class Memory:
    """What a module holds at one moment. It refers to the values, and copies only NumPy arrays."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.values: dict[Place, Any] = {}
        # The place of each object that has entries, by its id.
        self.owners: dict[int, Place] = {}
        self._holders: list[_Holder] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._visit(module, ())

    def restore(self, replacements: Mapping[Place, Any] | None = None) -> None:
        """Put every value back in its place, or the replacement for that place."""
        for holder in self._holders:
            entries = holder.entries
            if replacements:
                entries = {key: _replaced(x, (*holder.place, key), replacements) for key, x in entries.items()}
            now = holder.read()
            if len(now) != len(entries) or any(now.get(key, MISSING) is not x for key, x in entries.items()):
                holder.write(entries)
        for array, saved in self._arrays:
            np.copyto(array, saved)

    def tensors(self) -> dict[Place, torch.Tensor]:
        return {place: x for place, x in self.values.items() if isinstance(x, torch.Tensor)}

    def at(self, place: Place) -> Any:
        return self.values.get(place, MISSING)

    def holds_same(self, other: "Memory", place: Place) -> bool:
        """Whether a place holds the same in both. The entries of a container are places of their own."""
        mine, theirs = self.at(place), other.at(place)
        if mine is theirs:
            return True
        if type(mine) is not type(theirs) or isinstance(mine, torch.Tensor):
            return False
        if isinstance(mine, types.FunctionType):
            return mine.__code__ is theirs.__code__
        if isinstance(mine, tuple | list | deque | dict | set | np.ndarray) or hasattr(mine, "__dict__"):
            return self.owners.get(id(mine), place) == other.owners.get(id(theirs), place)
        return bool(mine == theirs)

    def _visit(self, value: Any, place: Place) -> None:
        self.values[place] = value
        if isinstance(value, _ATOMS) or id(value) in self.owners:
            return
        if isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(item, (*place, index))
            return
        self.owners[id(value)] = place
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
            self.values[(*place, "data")] = value.tobytes()
        elif isinstance(value, dict):
            self._hold(place, lambda: dict(value), functools.partial(_refill, value))
        elif isinstance(value, list | deque | set):
            self._hold(place, lambda: dict(enumerate(value)), functools.partial(_refill, value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, place)
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__, (*place, "self"))
            self._visit_function(value.__func__, place)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), (*place, "partial"))
        elif isinstance(value, torch.nn.Module):
            if not is_fake_quantize(value):  # its observer is frozen
                self._visit_object(value, place)
        elif isinstance(value, type):
            self._visit_class(value, place)
        elif not isinstance(value, types.ModuleType) and _package(type(value)) not in _OPAQUE_PACKAGES:
            self._visit_object(value, place)

    def _hold(self, place: Place, read: Callable[[], Entries], write: Callable[[Entries], object]) -> None:
        self._holders.append(holder := _Holder(place, read(), read, write))
        is_module = isinstance(self.values.get(place), torch.nn.Module)
        for key, value in holder.entries.items():
            if is_module and key in _TABLES:  # their entries count as the module's own attributes
                self._hold(place, value.copy, functools.partial(_refill, value))
            elif not (is_module and key in _BOOKKEEPING):
                self._visit(value, (*place, key))

    def _visit_object(self, value: Any, place: Place) -> None:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._hold(place, attributes.copy, functools.partial(_refill, attributes))
        for kind in filter(_is_users, type(value).__mro__):
            if slots := {name: x for name, x in vars(kind).items() if isinstance(x, types.MemberDescriptorType)}:
                self._hold_attributes(place, {name: (value, name) for name in slots})
            if id(kind) not in self.owners:
                self._visit(kind, (*place, kind.__name__))

    def _visit_class(self, kind: type, place: Place) -> None:
        if _is_users(kind):
            names = [name for name in vars(kind) if name == "__call__" or not name.startswith(("__", "_abc_"))]
            self._hold(
                place,
                lambda: {name: vars(kind).get(name) for name in names},
                functools.partial(_assign, {name: (kind, name) for name in names}),
            )

    def _visit_function(self, function: Any, place: Place) -> None:
        if not isinstance(function, types.FunctionType) or _package(function) == "compiler":
            return
        code, scope = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._hold_attributes(place, {name: (cell, "cell_contents") for name, cell in cells})
        if not code.co_filename.startswith(_LIBRARY_FOLDERS):
            names = [name for name in dict.fromkeys(_names_in(code)) if name in scope]
            self._hold(place, lambda: {name: scope[name] for name in names if name in scope}, scope.update)
            self._visit((function.__defaults__, function.__kwdefaults__, vars(function)), (*place, "defaults"))

    def _hold_attributes(self, place: Place, attributes: Mapping[str, tuple[Any, str]]) -> None:
        def read() -> Entries:
            return {key: value for key, at in attributes.items() if (value := _attribute(*at)) is not MISSING}

        self._hold(place, read, functools.partial(_assign, attributes))


def _assign(attributes: Mapping[str, tuple[Any, str]], entries: Entries) -> None:
    for key, value in entries.items():
        setattr(*attributes[key], value)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _is_users(kind: type) -> bool:
    """Installed libraries keep tables and logs in their classes and globals, but no model's state."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    # A class that `exec` defined claims to be a builtin.
    is_builtin = kind.__module__ == "builtins" and hasattr(sys.modules["builtins"], kind.__name__)
    return not (is_builtin or file.startswith(_LIBRARY_FOLDERS) or _package(kind) == "compiler")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _refill(container: Any, entries: Entries) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in entries.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries.values())


def _replaced(value: Any, place: Place, replacements: Mapping[Place, Any]) -> Any:
    if place in replacements or not isinstance(value, tuple):
        return replacements.get(place, value)
    items = [_replaced(item, (*place, index), replacements) for index, item in enumerate(value)]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(type(value), "_make", type(value))(items)
