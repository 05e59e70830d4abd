"""Graphs on disk: JSON, and one safetensors file that holds each block of memory once."""

import json
from pathlib import Path
from typing import Any

import sympy
import torch
from safetensors.torch import load_file, save_file

from compiler.graph.ir import Graph, Node, Origin, Ref, map_leaves
from compiler.graph.torch_internals import op_named

_TORCH_ENUMS = (torch.dtype, torch.memory_format, torch.layout)


class TensorStore:
    """Writes views as views, so that tied and expanded tensors stay shared and small."""

    def __init__(self, blocks: dict[str, torch.Tensor] | None = None) -> None:
        self.blocks = blocks or {}
        self._names: dict[tuple[int, torch.dtype], str] = {}

    def add(self, tensor: torch.Tensor) -> list[Any]:
        storage = tensor.untyped_storage()
        name = self._names.setdefault((storage.data_ptr(), tensor.dtype), str(len(self._names)))
        if name not in self.blocks:
            self.blocks[name] = torch.empty(0, dtype=tensor.dtype).set_(storage)
        return [name, list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]

    def get(self, name: str, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
        block = self.blocks[name]
        return block.as_strided(shape, strides, block.storage_offset() + offset)

    def save(self, path: Path) -> None:
        save_file(self.blocks, path)

    @staticmethod
    def load(path: Path) -> "TensorStore":
        return TensorStore(load_file(path))


def save_graphs(graphs: dict[str, Graph], folder: Path) -> None:
    store, numbers, refs = TensorStore(), dict[Ref, int](), list[Any]()

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            if leaf not in numbers:
                numbers[leaf] = len(refs)
                data = None if leaf.data is None else store.add(leaf.data)
                refs.append([map_leaves(encode, leaf.shape), encode(leaf.dtype), leaf.name, data])
            return f"ref:{numbers[leaf]}"
        if isinstance(leaf, sympy.Basic):
            return f"size:{sympy.srepr(leaf)}"
        if isinstance(leaf, _TORCH_ENUMS):
            return f"torch:{str(leaf).removeprefix('torch.')}"
        return f"text:{leaf}" if isinstance(leaf, str | torch.device) else leaf

    def describe(graph: Graph) -> dict[str, Any]:
        nodes = [(str(n.op), n.args, n.kwargs, n.results, n.origin.module, n.origin.source) for n in graph.nodes]
        return map_leaves(encode, {**vars(graph), "nodes": nodes})

    described = {name: describe(graph) for name, graph in graphs.items()}
    (folder / "graphs.json").write_text(json.dumps({"graphs": described, "refs": refs}))
    store.save(folder / "constants.safetensors")


def load_graphs(folder: Path) -> dict[str, Graph]:
    stored = json.loads((folder / "graphs.json").read_text())
    store = TensorStore.load(folder / "constants.safetensors")

    def decode(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        kind, _, text = leaf.partition(":")
        if kind == "ref":
            return refs[int(text)]
        if kind == "size":
            return sympy.sympify(text)
        return getattr(torch, text) if kind == "torch" else text

    refs: list[Ref] = [
        Ref(tuple(map(decode, shape)), decode(dtype), name, data and store.get(*data))
        for shape, dtype, name, data in stored["refs"]
    ]
    graphs = {}
    for name, fields in map_leaves(decode, stored["graphs"]).items():
        fields["nodes"] = [
            Node(op_named(op), tuple(args), kwargs, results, Origin(module, source))
            for op, args, kwargs, results, module, source in fields["nodes"]
        ]
        fields["bounds"] = {label: tuple(bounds) for label, bounds in fields["bounds"].items()}
        graphs[name] = Graph(**fields)
    return graphs
