"""Graphs on disk: JSON, and one safetensors file that holds each block of memory once. Weights are not copied."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import astuple
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sympy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from compiler.files import link_or_copy
from compiler.graph.ir import Graph, Node, Origin, Ref
from compiler.graph.torch_internals import op_named
from compiler.graph.trees import map_leaves
from compiler.graph.weights import (
    Computed,
    Stored,
    Weight,
    WeightSource,
    is_lazy,
    is_worth_streaming,
    loaded,
    mapped_weights,
    memory_of,
    raw_bytes,
)
from compiler.spec.manifest import Annotation

_TORCH_ENUMS = (torch.dtype, torch.memory_format, torch.layout)
# The names of the safetensors format.
_TYPE_NAMES = {
    torch.bool: "BOOL", torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64",
    torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64", torch.complex64: "C64",
}  # fmt: skip
# A runtime can use a mapped tensor in place if it starts at a multiple of this.
_ALIGNMENT = 64

Value = TypeVar("Value")


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """A safetensors file. Unlike the library's writer, this needs only one tensor in memory at a time."""
    order = sorted(tensors.items(), key=lambda item: (item[1].nbytes % _ALIGNMENT > 0, -item[1].itemsize, item[0]))
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for (name, x), end in zip(order, accumulate(x.nbytes for _, x in order), strict=True):
        header[name] = {"dtype": _TYPE_NAMES[x.dtype], "shape": list(x.shape), "data_offsets": [end - x.nbytes, end]}
    text = msgspec.json.encode(header)
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in order:
            file.write(raw_bytes(tensor))


class TensorStore:
    """Writes views as views, so that tied and expanded tensors stay shared and small.

    A weight is written as the way to get it. A checkpoint's file is named by its path. A file of another store gets a
    hard link beside this one, so that neither folder needs the other.
    """

    def __init__(self) -> None:
        self._blocks: dict[str, torch.Tensor] = {}
        self._names: dict[Hashable, str] = {}
        self._sources: dict[str, WeightSource] = {}
        self._described: dict[str, tuple[str, Any]] = {}
        self._links: dict[Path, int] = {}

    def add(self, tensor: torch.Tensor) -> list[Any]:
        """The arguments with which `get` gives this tensor back."""
        tensor = tensor if is_lazy(tensor) else loaded(tensor)
        key = memory_of(tensor), tensor.dtype
        if key not in self._names:
            name = self._names[key] = str(len(self._names))
            if isinstance(tensor, Weight):
                self._described[name] = _encoded(tensor.dtype), self._describe(tensor.memory.source, name)
            else:
                self._blocks[name] = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        return [self._names[key], list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]

    def get(self, name: str, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
        if name in self._described:
            return Weight.of(self._sources[name], _decoded(self._described[name][0]), shape, strides, offset)
        block = self._blocks[name]
        if name in self._sources and is_worth_streaming(shape):
            return Weight.of(self._sources[name], block.dtype, shape, strides, offset)
        return block.as_strided(shape, strides, block.storage_offset() + offset)

    def save(self, path: Path) -> None:
        for file, number in self._links.items():
            link_or_copy(file, _link(path, number))
        write_tensors(self._blocks, path, {"weights": json.dumps(self._described)} if self._described else None)

    @staticmethod
    def load(path: Path, as_weights: bool = False) -> "TensorStore":
        """Opens a saved store.

        With `as_weights`, what is computed from the large tensors of this very file is lazy too.
        """
        store, path, opened = TensorStore(), path.absolute(), cache(mapped_weights)
        with safe_open(path, "pt") as file:
            store._blocks, store._described = load_file(path), json.loads((file.metadata() or {}).get("weights", "{}"))
        if as_weights:
            store._sources = {name: Stored(path, name, block, is_own=True) for name, block in store._blocks.items()}

        def decode(leaf: Any) -> Any:
            kind, _, text = str(leaf).partition(":")
            return store.get(*json.loads(text)) if kind == "tensor" else _decoded(leaf)

        for name, (_, source) in store._described.items():  # operands come before their users
            match source:
                case {"file": file, "name": stored}:
                    store._sources[name] = opened(Path(file))[stored].memory.source
                case {"link": number, "name": stored}:
                    store._sources[name] = opened(_link(path, number), is_own=True)[stored].memory.source
                case {"op": op, "arguments": arguments}:
                    args, kwargs = map_leaves(decode, arguments)
                    store._sources[name] = Computed(op_named(op), tuple(args), kwargs)
                case _:
                    store._sources[name] = Stored(path, name, store._blocks[name], is_own=True)
        return store

    def _describe(self, source: WeightSource, name: str) -> dict[str, object]:
        def encode(leaf: Any) -> Any:
            return f"tensor:{json.dumps(self.add(leaf))}" if isinstance(leaf, torch.Tensor) else _encoded(leaf)

        if isinstance(source, Computed):
            return {"op": str(source.op), "arguments": map_leaves(encode, (source.args, source.kwargs))}
        assert isinstance(source, Stored)
        if not source.is_own:
            return {"file": str(source.file), "name": source.name}
        if source.file.exists():
            return {"link": self._links.setdefault(source.file, len(self._links)), "name": source.name}
        self._blocks[name] = source.read()  # a temporary file lives on only as its mapping
        return {}


def save_value(value: object, path: Path) -> None:
    """Saves anything that msgspec can write, tensors included, as JSON and a safetensors file.

    It appears only when whole.
    """
    store, partial = TensorStore(), path.with_suffix(".partial")
    partial.write_bytes(msgspec.json.encode(value, enc_hook=store.add))
    store.save(path.with_suffix(".safetensors"))
    partial.rename(path)


def is_intact(path: Path) -> bool:
    """Whether both files of `save_value` are there in full."""
    try:
        json.loads(path.read_bytes())
        with safe_open(path.with_suffix(".safetensors"), "pt"):
            return True
    except (OSError, ValueError, SafetensorError):
        return False


def load_value(path: Path, kind: type[Value], as_weights: bool = True) -> Value:
    store = TensorStore.load(path.with_suffix(".safetensors"), as_weights)
    return msgspec.json.decode(path.read_bytes(), type=kind, dec_hook=lambda _, reference: store.get(*reference))


def save_graphs(graphs: dict[str, Graph], folder: Path) -> None:
    store = TensorStore()
    (folder / "graphs.json").write_text(graphs_as_json(graphs, store.add))
    store.save(folder / "constants.safetensors")


def graphs_as_json(graphs: dict[str, Graph], refer_to: Callable[[torch.Tensor], object]) -> str:
    """`refer_to` gives what is written in place of a constant's values."""
    numbers, refs = dict[Ref, int](), list[Any]()

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, Graph):  # such as a loop's body
            return f"graph:{json.dumps(describe(leaf))}"
        if not isinstance(leaf, Ref):
            return _encoded(leaf)
        if leaf not in numbers:
            numbers[leaf] = len(refs)
            data = None if leaf.data is None else refer_to(leaf.data)
            refs.append([map_leaves(encode, leaf.shape), encode(leaf.dtype), leaf.name, data])
        return f"ref:{numbers[leaf]}"

    def describe(graph: Graph) -> object:
        nodes = [(str(n.op), n.args, n.kwargs, n.results, astuple(n.origin)) for n in graph.nodes]
        annotations = msgspec.to_builtins(graph.annotations)
        return map_leaves(encode, {**vars(graph), "nodes": nodes, "annotations": annotations})

    described = {name: describe(graph) for name, graph in graphs.items()}
    return json.dumps({"graphs": described, "refs": refs})


def load_graphs(folder: Path) -> dict[str, Graph]:
    stored = json.loads((folder / "graphs.json").read_text())
    store = TensorStore.load(folder / "constants.safetensors", as_weights=True)
    refs = {
        f"ref:{number}": Ref(tuple(map(_decoded, shape)), _decoded(dtype), name, data and store.get(*data))
        for number, (shape, dtype, name, data) in enumerate(stored["refs"])
    }

    def decode(leaf: Any) -> Any:
        kind, _, text = str(leaf).partition(":")
        return rebuild(json.loads(text)) if kind == "graph" else refs[leaf] if kind == "ref" else _decoded(leaf)

    def rebuild(described: object) -> Graph:
        fields = map_leaves(decode, described)
        fields["nodes"] = [
            Node(op_named(op), tuple(args), kwargs, results, Origin(*origin))
            for op, args, kwargs, results, origin in fields["nodes"]
        ]
        fields["bounds"] = {label: tuple(bounds) for label, bounds in fields["bounds"].items()}
        fields["annotations"] = msgspec.convert(fields["annotations"], dict[str, Annotation])
        return Graph(**fields)

    return {name: rebuild(described) for name, described in stored["graphs"].items()}


def _link(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}.safetensors")


def _encoded(leaf: Any) -> Any:
    if isinstance(leaf, sympy.Basic):
        return f"size:{sympy.srepr(leaf)}"
    if isinstance(leaf, _TORCH_ENUMS):
        return f"torch:{str(leaf).removeprefix('torch.')}"
    return f"text:{leaf}" if isinstance(leaf, str | torch.device) else leaf


def _decoded(leaf: Any) -> Any:
    if not isinstance(leaf, str):
        return leaf
    kind, _, text = leaf.partition(":")
    if kind == "size":
        return sympy.sympify(text)
    return getattr(torch, text) if kind == "torch" else text
