"""Constant folding, by running ops in PyTorch, that never makes the file much larger."""

from collections.abc import Collection

import torch

from compiler.graph import op_sets
from compiler.graph.interpreter import call
from compiler.graph.ir import Node, is_static, map_refs
from compiler.graph.torch_internals import Op, aten
from compiler.graph.trees import leaves
from compiler.graph.weights import is_lazy, memory_of

_ALWAYS_WORTH_BYTES = 1 << 20
_CASTS = (aten._to_copy, aten.to, aten.type_as)
_UNINITIALIZED = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted)
_UNINITIALIZED += (aten.new_empty, aten.new_empty_strided)  # type: ignore[assignment]
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)


def fold(node: Node, lowered: Collection[Op]) -> bool:
    """Give the node's results their data, if its operands are constants and folding is safe."""
    operands = node.operands
    if any(operand.data is None for operand in operands) or _must_stay(node):
        return False
    with torch.no_grad():
        results = call(node, *map_refs(lambda ref: ref.data, (node.args, node.kwargs)))
    if node.op.overloadpacket in _UNINITIALIZED:  # or the program would hold whatever was in memory
        results = [torch.zeros_like(result) for result in results]
    shared = {memory_of(operand.data) for operand in operands if operand.data is not None}
    results = [r if is_lazy(r) or memory_of(r) in shared else _compress(r) for r in results]
    before = sum(stored_bytes(operand.data) for operand in operands if operand.data is not None)
    if node.op in lowered and sum(map(stored_bytes, results)) > max(before, _ALWAYS_WORTH_BYTES):
        return False
    name = next((operand.name for operand in operands if operand.name), "")
    for ref, data in zip(node.results, results, strict=True):
        ref.data, ref.shape, ref.name = data.detach(), tuple(data.shape), name
    return True


def stored_bytes(tensor: torch.Tensor) -> int:
    return without_repeats(tensor).numel() * tensor.element_size()


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor before it was expanded."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def is_random(node: Node) -> bool:
    if node.op.overloadpacket is aten.scaled_dot_product_attention:
        return bool(node.args[4])
    if node.op.overloadpacket in op_sets.DROPOUT:
        return bool(node.args[1] and node.args[2] is not False)
    return torch.Tag.nondeterministic_seeded in node.op.tags


def _must_stay(node: Node) -> bool:
    symbolic = any(hasattr(leaf, "free_symbols") for leaf in leaves((node.args, node.kwargs)))
    if symbolic or is_random(node) or node.op.overloadpacket in op_sets.DEQUANTIZE | op_sets.FAKE_QUANTIZE:
        return True
    if node.op.overloadpacket not in _CASTS:
        return False
    source, result = node.args[0], node.results[0]
    is_weight = source.name and source.dtype in _NARROW and len(source.shape) > 1 and is_static(source.shape)
    return bool(is_weight and result.dtype.itemsize > source.dtype.itemsize)


def _compress(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, stored once along each axis on which they repeat."""
    compact = words = tensor.view(_WORDS[tensor.element_size()]) if tensor.is_floating_point() else tensor  # -0.0
    for axis, size in enumerate(tensor.shape):
        if size > 1 and tensor.numel():
            first = compact.narrow(axis, 0, 1)
            if torch.equal(first, compact.narrow(axis, size - 1, 1)) and bool((compact == first).all()):
                compact = first
    return tensor if compact is words else compact.clone().view(tensor.dtype).expand(tensor.shape)
