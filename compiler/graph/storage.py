"""Graphs on disk: JSON, and one safetensors file that holds each block of memory once. Weights are not copied."""

import json
from collections.abc import Hashable
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import sympy
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from compiler.graph.ir import Graph, Node, Origin, Ref
from compiler.graph.torch_internals import op_named
from compiler.graph.trees import map_leaves
from compiler.graph.weights import Computed, Stored, Weight, is_lazy, loaded, mapped_weights, memory_of
from compiler.spec.manifest import Annotation

_TORCH_ENUMS = (torch.dtype, torch.memory_format, torch.layout)


class TensorStore:
    """Writes views as views, so that tied and expanded tensors stay shared and small."""

    def __init__(self) -> None:
        self._blocks: dict[str, torch.Tensor] = {}
        self._names: dict[Hashable, str] = {}
        self._sources: dict[str, Stored | Computed] = {}
        self._described: dict[str, tuple[str, Any]] = {}

    def add(self, tensor: torch.Tensor) -> list[Any]:
        """The arguments with which `get` gives this tensor back."""
        tensor = tensor if is_lazy(tensor) else loaded(tensor)
        key = memory_of(tensor), tensor.dtype
        if key not in self._names:
            name = self._names[key] = str(len(self._names))
            if isinstance(tensor, Weight):
                self._described[name] = _encoded(tensor.dtype), self._describe(tensor.memory.source)
            else:
                self._blocks[name] = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        return [self._names[key], list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]

    def get(self, name: str, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
        if name in self._blocks:
            return self._blocks[name].as_strided(shape, strides, self._blocks[name].storage_offset() + offset)
        return Weight.of(self._sources[name], _decoded(self._described[name][0]), shape, strides, offset)

    def save(self, path: Path) -> None:
        save_file(self._blocks, path, {"weights": json.dumps(self._described)} if self._described else None)

    @staticmethod
    def load(path: Path) -> "TensorStore":
        store, opened = TensorStore(), cache(mapped_weights)
        with safe_open(path, "pt") as file:
            store._blocks, store._described = load_file(path), json.loads((file.metadata() or {}).get("weights", "{}"))

        def decode(leaf: Any) -> Any:
            kind, _, text = str(leaf).partition(":")
            return store.get(*json.loads(text)) if kind == "tensor" else _decoded(leaf)

        for name, (_, source) in store._described.items():  # operands come before their users
            if "file" in source:
                store._sources[name] = opened(Path(source["file"]))[source["name"]].memory.source
            else:
                args, kwargs = map_leaves(decode, source["arguments"])
                store._sources[name] = Computed(op_named(source["op"]), tuple(args), kwargs)
        return store

    def _describe(self, source: Stored | Computed) -> dict[str, object]:
        def encode(leaf: Any) -> Any:
            return f"tensor:{json.dumps(self.add(leaf))}" if isinstance(leaf, torch.Tensor) else _encoded(leaf)

        if isinstance(source, Stored):
            return {"file": str(source.file), "name": source.name}
        return {"op": str(source.op), "arguments": map_leaves(encode, (source.args, source.kwargs))}


def save_graphs(graphs: dict[str, Graph], folder: Path) -> None:
    store, numbers, refs = TensorStore(), dict[Ref, int](), list[Any]()

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, Graph):  # such as a loop's body
            return f"graph:{json.dumps(describe(leaf))}"
        if not isinstance(leaf, Ref):
            return _encoded(leaf)
        if leaf not in numbers:
            numbers[leaf] = len(refs)
            data = None if leaf.data is None else store.add(leaf.data)
            refs.append([map_leaves(encode, leaf.shape), encode(leaf.dtype), leaf.name, data])
        return f"ref:{numbers[leaf]}"

    def describe(graph: Graph) -> object:
        nodes = [(str(n.op), n.args, n.kwargs, n.results, astuple(n.origin)) for n in graph.nodes]
        annotations = msgspec.to_builtins(graph.annotations)
        return map_leaves(encode, {**vars(graph), "nodes": nodes, "annotations": annotations})

    described = {name: describe(graph) for name, graph in graphs.items()}
    (folder / "graphs.json").write_text(json.dumps({"graphs": described, "refs": refs}))
    store.save(folder / "constants.safetensors")


def load_graphs(folder: Path) -> dict[str, Graph]:
    stored = json.loads((folder / "graphs.json").read_text())
    store = TensorStore.load(folder / "constants.safetensors")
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
