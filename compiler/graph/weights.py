"""Weights that stay in their files until an op needs their values.

A `Weight` is a tensor, so models, graphs and lowering rules use it like any other. Views, casts and pointwise ops on
weights alone give new weights, and compute nothing. Any other op loads its operands, and lets go of them afterwards.
"""

import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from safetensors.torch import load_file

from compiler.graph.torch_internals import Op, aten, mutates, without_storage
from compiler.graph.trees import leaves, map_leaves

_SMALL = 1024
_CHUNK = 1 << 17  # elements, so that a few such tensors fit in a core's cache
_MOVES = (aten.cat, aten.stack, aten.flip, aten.index_select, aten.repeat, aten.constant_pad_nd, aten._to_copy)


class WeightSource(Protocol):
    """Where a weight's values come from."""

    @property
    def id(self) -> str: ...

    def read(self) -> torch.Tensor:
        """The values, in row-major order."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor of a checkpoint's file, or of one that the compiler wrote."""

    file: Path
    name: str
    mapped: torch.Tensor
    is_own: bool = False

    @property
    def id(self) -> str:
        return f"{self.file}:{self.name}"

    def read(self) -> torch.Tensor:
        return self.mapped.contiguous()


@dataclass(frozen=True, eq=False)
class Computed:
    """An op's result, which is computed anew each time that it is read."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, object]

    @cached_property
    def id(self) -> str:
        parts = map_leaves(lambda x: content_id(x) if isinstance(x, torch.Tensor) else x, (self.args, self.kwargs))
        return hashlib.sha256(f"{self.op}{parts}".encode()).hexdigest()

    def read(self) -> torch.Tensor:
        return self.op(*loaded(self.args), **loaded(self.kwargs)).contiguous()


@dataclass
class _Memory:
    """What the views of one weight share. Once an op has written to it, it is `written`, and no longer lazy."""

    source: WeightSource
    written: torch.Tensor | None = None


class Weight(torch.Tensor):
    """A view of a source's values, cast to this tensor's dtype."""

    memory: _Memory

    def __new__(cls, memory: _Memory, like: torch.Tensor) -> Self:
        weight = without_storage(cls, like)
        weight.memory = memory
        return weight

    @classmethod
    def of(cls, source: WeightSource, dtype: torch.dtype, shape: Sequence[int], *layout: Any) -> Self:
        """A weight that reads from `source`.

        `layout` is the strides and the offset, for a view that is not the whole source.
        """
        whole = torch.empty(tuple(shape), dtype=dtype, device="meta")
        return cls(_Memory(source), _shapes_only(whole).as_strided(tuple(shape), *layout) if layout else whole)

    @property
    def id(self) -> str:
        """Equal for weights that come from the same files by the same steps, in any process."""
        return f"{self.memory.source.id}:{self.dtype}:{_geometry(self)}"

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """Replaces the weight's values, as `Module.to` and some models do.

        PyTorch alone would take over the shape, and leave the old values.
        """
        if not isinstance(values, Weight):
            whole = torch.empty(0, dtype=values.dtype).set_(values.untyped_storage())
            values = Weight(_Memory(self.memory.source, whole), values)
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.memory = values.memory

    def load(self) -> torch.Tensor:
        """The values. They may be the mapped file itself, so do not write to them."""
        return self._in_source_type().to(self.dtype)

    def _in_source_type(self) -> torch.Tensor:
        whole = self.memory.source.read() if self.memory.written is None else self.memory.written
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.load().numpy(force=force)

    def tolist(self) -> Any:
        return self.load().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weight({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if mutates(op):
            return _write(op, args, kwargs)
        if (op.is_view or op is aten._unsafe_view.default) and op is not aten.view.dtype:
            return map_leaves(lambda view: cls(first.memory, view), op(*_shapes_only(args), **kwargs))
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if tensors and all(map(is_lazy, tensors)):
            if op is aten._to_copy.default and _is_plain_cast(first, kwargs):
                return cls(copy(first.memory), _shapes_only(first, kwargs.get("dtype")))
            is_pointwise = torch.Tag.pointwise in op.tags and op.overloadpacket not in (aten.equal, aten.frexp)
            if is_pointwise or op.overloadpacket in _MOVES or op is aten.view.dtype:
                return deferred(op, *args, **kwargs)
        if op is aten.embedding.default and isinstance(first, Weight):  # only the rows that are used are widened
            return op(first._in_source_type(), *loaded(args[1:])).to(first.dtype)
        return op(*loaded(args), **loaded(kwargs))


def mapped_weights(file: Path, is_own: bool = False) -> dict[str, Weight]:
    """The tensors of a safetensors file, or of a PyTorch one in the zip format, none of which is read."""
    is_pickle = file.suffix == ".bin"
    tensors = torch.load(file, "cpu", weights_only=True, mmap=True) if is_pickle else load_file(file)
    return {name: Weight.of(Stored(file.absolute(), name, x, is_own), x.dtype, x.shape) for name, x in tensors.items()}


def is_worth_streaming(shape: Sequence[int]) -> bool:
    """Biases and the like are small, and simpler to work on in memory."""
    return len(shape) > 1 and math.prod(shape) > _SMALL


def deferred(op: Op, *args: Any, **kwargs: Any) -> Weight:
    """An op's one result as a weight. Operands that are not weights are kept in memory, so they should be small."""

    def snapshot(leaf: Any) -> Any:
        if is_lazy(leaf):
            return Weight(copy(leaf.memory), leaf)
        return loaded(leaf).detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    result = op(*_shapes_only(args), **_shapes_only(kwargs))
    return Weight.of(Computed(op, map_leaves(snapshot, args), map_leaves(snapshot, kwargs)), result.dtype, result.shape)


def loaded(tree: Any) -> Any:
    """A tensor, or nested containers of them, with each weight's values in its place."""
    return map_leaves(lambda leaf: leaf.load() if isinstance(leaf, Weight) else leaf, tree)


def row_chunks(tensor: torch.Tensor, size: int = _CHUNK) -> Iterator[torch.Tensor]:
    """The tensor, a few rows at a time. A weight is widened only that much at once."""
    whole = tensor._in_source_type() if isinstance(tensor, Weight) else tensor
    return (rows.to(tensor.dtype) for rows in whole.split(max(size // math.prod(whole.shape[1:]), 1)))


def before_cast(tensor: torch.Tensor) -> torch.Tensor:
    """A checkpoint's weight in the dtype that it has in its file. Any other tensor is given back."""
    if isinstance(tensor, Weight) and is_lazy(tensor) and isinstance(source := tensor.memory.source, Stored):
        return Weight(copy(tensor.memory), _shapes_only(tensor, source.mapped.dtype))
    return tensor


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, Weight) and tensor.memory.written is None


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for all views of one tensor."""
    if isinstance(tensor, Weight) and is_lazy(tensor):
        return tensor.memory.source.id
    return loaded(tensor).untyped_storage()


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors that show the same memory in the same way, as tied weights do."""
    return memory_of(tensor), tensor.dtype, _geometry(tensor)


def content_id(tensor: torch.Tensor) -> str:
    """Equal only for equal tensors. A weight is not read for this."""
    if isinstance(tensor, Weight) and is_lazy(tensor):
        return tensor.id
    return f"{hashlib.sha256(raw_bytes(tensor)).hexdigest()}:{tensor.dtype}:{tuple(tensor.shape)}"


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The values in row-major order."""
    flat = loaded(tensor).detach().resolve_conj().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _shapes_only(tree: Any, dtype: torch.dtype | None = None) -> Any:
    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(1 << 40, dtype=dtype or x.dtype, device="meta").as_strided(*_geometry(x))

    return map_leaves(lambda leaf: stand_in(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def _is_plain_cast(weight: Weight, kwargs: dict[str, object]) -> bool:
    """Whether this cast can stay lazy. A weight can record only one cast, of its stored values."""
    source = weight.memory.source
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format) and weight.is_contiguous()
    return isinstance(source, Stored) and source.mapped.dtype == weight.dtype and keeps_layout


def _write(op: Op, args: tuple[Any, ...], kwargs: dict[str, object]) -> Any:
    """An op that works in place. The file is never changed."""
    target = kwargs.get("out", args[0])
    if torch.Tag.inplace_view in op.tags and isinstance(target, Weight):  # it changes the shape, not the values
        target.data = op(target.load().detach(), *loaded(args[1:]), **kwargs)
        return target
    for weight in leaves(target):
        if is_lazy(weight):
            weight.memory.written = weight.memory.source.read().to(weight.dtype, copy=True)
    result = op(*loaded(args), **loaded(kwargs))
    return target if isinstance(target, Weight) else result
