"""The values that an integer input may take, found from the tensors that it indexes."""

from compiler.graph.ir import Graph, Node, Ref, Size, numel
from compiler.graph.torch_internals import aten

# Ops after which every value of the first operand is still there, unchanged.
_KEEP_VALUES = (aten.clone, aten.reshape, aten.unsqueeze, aten.squeeze, aten.expand, aten.permute, aten.transpose)
_KEEP_VALUES += (aten.alias, aten.contiguous, aten.flatten, aten.to, aten._to_copy, aten.repeat)  # type: ignore[assignment]
_BY_SLICES = (aten.index_copy, aten.index_add, aten.index_reduce)
_ALONG_AN_AXIS = (aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, *_BY_SLICES)
INDEX_ARGUMENT = dict.fromkeys(_ALONG_AN_AXIS, 2)
INDEX_ARGUMENT |= dict.fromkeys((aten.embedding, aten.index, aten.index_put, aten.take, aten.put), 1)


def annotate_index_ranges(graph: Graph) -> None:
    """Gives each input that is used as an index the `range` of valid ones, since the runtimes do not check them."""
    origins = {ref: (name, 0) for name, ref in graph.inputs.items() if not ref.dtype.is_floating_point}
    for node in graph.nodes:
        for index, low, high in valid_indices(node):
            if index in origins and isinstance(high, int):
                name, offset = origins[index]
                known = graph.annotation(name).range or (low - offset, high - offset)
                graph.annotate(name, range=(max(known[0], low - offset), min(known[1], high - offset)))
        source = node.args[0] if node.args else None
        if isinstance(source, Ref) and source in origins and node.results[0].dtype.itemsize >= source.dtype.itemsize:
            name, offset = origins[source]
            whole_slice = node.op is aten.slice.Tensor and node.results[0].shape == source.shape
            if node.op.overloadpacket in _KEEP_VALUES or whole_slice:
                origins[node.results[0]] = name, offset
            elif node.op is aten.add.Tensor and isinstance(node.args[1], int) and not node.kwargs:
                origins[node.results[0]] = name, offset + node.args[1]


def valid_indices(node: Node) -> list[tuple[Ref, Size, Size]]:
    """Each tensor of indices that the op takes, with the least and the greatest value that it may hold."""
    family, args = node.op.overloadpacket, node.args
    if family is aten.embedding:
        return [(args[1], 0, args[0].shape[0] - 1)]
    if family in (aten.take, aten.put):
        return [(args[1], -numel(args[0].shape), numel(args[0].shape) - 1)]
    if family in _ALONG_AN_AXIS:
        return [(args[2], 0, (args[0].shape or (1,))[args[1]] - 1)]
    if family in (aten.index, aten.index_put) and all(i is None or i.dtype.itemsize > 1 for i in args[1]):
        return [(index, -size, size - 1) for index, size in zip(args[1], args[0].shape, strict=False) if index]
    return []
