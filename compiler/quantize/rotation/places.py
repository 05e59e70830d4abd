"""Where a rotation can be folded into the weights, found from the graph's ops alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from compiler.graph import op_sets
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.layers import Site, find_sites, sharing_weights
from compiler.graph.torch_internals import aten
from compiler.lowering.shapes import COPIES, RESHAPES
from compiler.quantize.rotation.orthogonal import Rotation, power_of_two_in

LAYER_NORMS = (aten.layer_norm.default, aten.native_layer_norm.default)
_NORMS = (*LAYER_NORMS, aten.rms_norm.default)
_ALONG_AN_AXIS = (aten.slice.Tensor, aten.select.int, aten.index_select.default)
# With a smaller power of two in its size, a rotation would be one large dense matrix.
_LEAST_FACTOR = 8


@dataclass(frozen=True)
class Reader:
    """A layer whose input is a norm's result times `gain` plus `shift`, which its weight and bias can take over."""

    norm: Node
    gain: torch.Tensor | None = None
    shift: torch.Tensor | None = None


@dataclass
class Stream:
    """A residual stream: the layers that read it through a norm, those that add to it, and the ops between them."""

    rotation: Rotation
    readers: dict[Site, Reader]
    writers: list[Site]
    # These run on rotated tensors.
    nodes: set[Node] = field(default_factory=set)
    # How many tensors enter or leave it by another way, and so must be rotated at run time.
    crossings: int = 0


@dataclass(frozen=True)
class Heads:
    """An attention, by the layer that makes its values and the one that reads its result."""

    rotation: Rotation
    values: Site
    output: Site


class Places:
    """Finds where a rotation is valid, in a prepared graph whose RMS norms have been recognized."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers, self.users = graph, graph.producers(), graph.users()
        self.outputs, self.sites = set(graph.outputs.values()), list(find_sites(graph).values())
        # A weight with several users would have to be stored once for each rotation.
        alone = (users[0] for users in sharing_weights(self.sites).values() if len(users) == 1)
        self.layers = {site.node: site for site in alone if site.kind == "linear" and _has_fixed_bias(site)}

    def streams(self) -> Iterator[Stream]:
        norms = {node: readers for node in self.graph.nodes if (readers := self._residual_readers(node))}
        while norms:
            joined = self._joined(next(iter(norms)).args[0])
            own = {norm: norms.pop(norm) for norm in list(norms) if norm in joined}
            yield self._stream(joined, own)

    def heads(self) -> Iterator[Heads]:
        for node in (site.node for site in self.sites if site.kind == "attention"):
            values = node.args[2 if node.op is aten.scaled_dot_product_attention.default else 1]
            size = values.shape[-1]
            if not _is_rotatable(size):
                continue
            while self._is_private(values) and (source := self.producers.get(values)) and _moves(source, size):
                values = source.args[0]
            result = node.results[0]
            while self._is_private(result) and _moves(user := self.users[result][0], size):
                result = user.results[0]
            if self._is_private(values) and self._is_private(result):
                before, after = self.producers.get(values), self.users[result][0]
                if before in self.layers and after in self.layers:
                    yield Heads(Rotation(size), self.layers[before], self.layers[after])

    def _is_private(self, ref: Ref) -> bool:
        return len(self.users[ref]) == 1 and ref not in self.outputs

    def _residual_readers(self, norm: Node) -> dict[Site, Reader] | None:
        """The layers that read a norm, if only layers read it and its input also goes around it."""
        if norm.op not in _NORMS or not self.commuting_operands(norm):
            return None
        if not any(user is not norm and self.commuting_operands(user) for user in self.users[norm.args[0]]):
            return None
        return self._readers(norm.results[0], Reader(norm, *affine_part(norm)))

    def _readers(self, ref: Ref, reader: Reader) -> dict[Site, Reader] | None:
        found: dict[Site, Reader] = {}
        for user in self.users[ref]:
            result, vector = user.results[0], _channel_constant(user, ref)
            gain, shift = reader.gain, reader.shift
            if user in self.layers:
                found[self.layers[user]] = reader
                continue
            if vector is not None and user.op is aten.mul.Tensor:
                gain, shift = vector if gain is None else gain * vector, None if shift is None else shift * vector
            elif vector is not None and user.op is aten.add.Tensor:
                shift = vector if shift is None else shift + vector
            elif not (_is_reshape(user) and result.shape[-1:] == ref.shape[-1:]):
                return None
            if (further := self._readers(result, Reader(reader.norm, gain, shift))) is None:
                return None
            found |= further
        return None if ref in self.outputs else found

    def commuting_operands(self, node: Node) -> list[Ref]:
        """The operands that rotate the node's result if they are all rotated. Empty if there are none such."""
        result = node.results[0]
        if result.dtype != torch.float32 or not result.shape or not _is_rotatable(size := result.shape[-1]):
            return []
        whole = [ref for ref in node.args[:2] if isinstance(ref, Ref) and ref.shape[-1:] == (size,)]
        if not whole or any(ref.dtype != torch.float32 for ref in whole):
            return []
        if node.op in (aten.add.Tensor, aten.sub.Tensor):
            return whole if len(whole) == 2 else []
        if node.op is aten.mul.Tensor:  # by a number, or by one for each token
            return whole if len(whole) == 1 else []
        if whole[0] is not node.args[0]:
            return []
        if node.op is aten.div.Tensor:
            return whole if len(whole) == 1 else []
        if node.op in _NORMS:
            is_plain = all(ref.data is not None for ref in node.operands[1:]) and list(node.args[1]) == [size]
            has_statistics = any(self.users[ref] or ref in self.outputs for ref in node.results[1:])
            return whole if is_plain and not has_statistics else []
        return whole[:1] if _moves(node, size) else []

    def _joined(self, start: Ref) -> set[Node]:
        """All the ops that commute with a rotation, and that such ops connect with the tensor."""
        nodes, pending, seen = set[Node](), [start], {start}
        while pending:
            ref = pending.pop()
            for node in filter(None, [self.producers.get(ref), *self.users[ref]]):
                members = self.commuting_operands(node)
                # A layer norm's gain ends the stream, since the norm's result has it already.
                members += node.results[:1] if members and node.op not in LAYER_NORMS else []
                if ref in members:
                    nodes.add(node)
                    pending += [each for each in members if each not in seen and each.data is None]
                    seen.update(members)
        return nodes

    def _stream(self, joined: set[Node], norms: dict[Node, dict[Site, Reader]]) -> Stream:
        size, has_means = next(iter(norms)).results[0].shape[-1], any(node.op in LAYER_NORMS for node in joined)
        writers = [
            site
            for site in self.layers.values()
            if self._is_private(site.output)
            and (user := self.users[site.output][0]) in joined
            and site.output in self.commuting_operands(user)
        ]
        readers = {site: reader for each in norms.values() for site, reader in each.items()}
        stream = Stream(Rotation(size, signs=not has_means), readers, writers)
        rotated, entering = {site.output for site in writers}, set[Ref]()
        for node in (node for node in self.graph.nodes if node in joined):
            operands = self.commuting_operands(node)
            if node in norms or not (rotated | entering).isdisjoint(operands):
                stream.nodes.add(node)
                entering.update(ref for ref in operands if ref not in rotated and ref.data is None)
                rotated.update(node.results[:1] if node.op not in LAYER_NORMS else ())
        leaving = [
            node
            for node in stream.nodes - norms.keys()
            if node.op in LAYER_NORMS
            or node.results[0] in self.outputs
            or not stream.nodes.issuperset(self.users[node.results[0]])
        ]
        stream.crossings = len(entering) + len(leaving)
        return stream


def affine_part(norm: Node) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """A layer norm's own gain and shift. A recognized RMS norm has none."""
    gain, shift = norm.args[2:4] if norm.op in LAYER_NORMS else (None, None)
    return gain and gain.data, shift and shift.data


def _is_rotatable(size: object) -> bool:
    return isinstance(size, int) and power_of_two_in(size) >= _LEAST_FACTOR


def _has_fixed_bias(site: Site) -> bool:
    bias = site.node.args[2]
    return bias is None or (bias.data is not None and bias.shape == site.weight.shape[:1])


def _channel_constant(node: Node, ref: Ref) -> torch.Tensor | None:
    """The other operand of `ref * constant` or `ref + constant`, if it has one value for each channel."""
    if node.op not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs.get("alpha", 1) != 1:
        return None
    other = node.args[node.args[0] is ref]
    if not isinstance(other, Ref) or other.data is None or other.dtype != torch.float32:
        return None
    is_vector = other.shape[-1:] == ref.shape[-1:] and other.data.numel() == ref.shape[-1]
    return other.data.flatten() if is_vector else None


def _is_reshape(node: Node) -> bool:
    return node.op in (*COPIES, *RESHAPES) or (node.op.overloadpacket in op_sets.DROPOUT and len(node.results) == 1)


def _moves(node: Node, size: int) -> bool:
    """Whether the op only moves or repeats whole runs of `size` channels."""
    source, result = node.args[0] if node.args else None, node.results[0]
    if not isinstance(source, Ref) or source.dtype != result.dtype or not source.shape or not result.shape:
        return False
    if not all(isinstance(ref.shape[-1], int) and ref.shape[-1] % size == 0 for ref in (source, result)):
        return False
    last = len(source.shape) - 1
    if node.op in _ALONG_AN_AXIS or node.op is aten.transpose.int:
        axes = node.args[1:3] if node.op is aten.transpose.int else node.args[1:2]
        return all(axis % (last + 1) != last for axis in axes)
    if node.op is aten.permute.default:
        return node.args[1][-1] % (last + 1) == last
    return _is_reshape(node) or node.op is aten.expand.default
