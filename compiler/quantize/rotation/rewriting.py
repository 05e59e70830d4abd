"""Rewrite a float graph with the rotations that a plan names."""

from collections.abc import Mapping

import torch

from compiler.errors import ConversionError
from compiler.graph.ir import Graph, Node, Origin, Ref, map_refs
from compiler.graph.layers import ROTATION, Site, prepared
from compiler.graph.passes.building import NodeBuilder, Term
from compiler.graph.passes.rms_norms import recognize_rms_norms
from compiler.graph.torch_internals import aten
from compiler.graph.weights import loaded
from compiler.lowering.plan import Rotated
from compiler.quantize.rotation.orthogonal import Rotation, lazily, run_time_rotation
from compiler.quantize.rotation.places import LAYER_NORMS, Heads, Places, Reader, Stream, affine_part


def places_in(graph: Graph) -> Places:
    graph = prepared(graph)
    recognize_rms_norms(graph)
    return Places(graph)


def folded(streams: list[Stream], heads: list[Heads]) -> dict[str, Rotated]:
    """What these rotations do to each layer, by its key."""
    inputs = {site.key: "stream" for stream in streams for site in stream.readers}
    inputs |= {each.output.key: "heads" for each in heads}
    outputs = {site.key: "stream" for stream in streams for site in stream.writers}
    outputs |= {each.values.key: "heads" for each in heads}
    return {key: Rotated(inputs.get(key), outputs.get(key)) for key in inputs | outputs}


def rotated(graph: Graph, wanted: Mapping[str, Rotated]) -> Graph:
    """A graph that computes the same, and whose layers keep their keys. Every trace gets the same weights."""
    if not wanted:
        return graph
    places, plain = places_in(graph), Rotated()
    streams = [s for s in places.streams() if any(wanted.get(site.key, plain).input == "stream" for site in s.readers)]
    heads = [each for each in places.heads() if wanted.get(each.output.key, plain).input == "heads"]
    at_run_time = [site for site in places.layers.values() if wanted.get(site.key, plain).input == "run time"]
    done = folded(streams, heads)
    done |= {site.key: Rotated("run time", done.get(site.key, plain).output) for site in at_run_time}
    if others := [site.name for site in places.sites if done.get(site.key) != wanted.get(site.key)]:
        raise ConversionError(
            f"{others[0]} cannot be rotated as it was for calibration, since the model runs other ops at other shapes. "
            "Set `rotate: false`."
        )
    return _Rewriter(places, streams, heads, at_run_time).graph()


class _Rewriter:
    """Each op of a stream gets a rotated twin, and its own result is rotated back from that. Unused ones are pruned."""

    def __init__(self, places: Places, streams: list[Stream], heads: list[Heads], at_run_time: list[Site]) -> None:
        self.places, self.b = places, NodeBuilder(())
        self.stream_of = {node: stream for stream in streams for node in stream.nodes}
        self.readers = {site: reader for stream in streams for site, reader in stream.readers.items()}
        self.writers = {site: stream.rotation for stream in streams for site in stream.writers}
        self.inputs = {site: stream.rotation for stream in streams for site in stream.readers}
        self.inputs |= {each.output: each.rotation for each in heads}
        self.inputs |= {site: run_time_rotation(site.weight.shape[1]) for site in at_run_time}
        self.outputs = self.writers | {each.values: each.rotation for each in heads}
        self.at_run_time = set(at_run_time)
        self.twins: dict[tuple[Ref, Rotation], Term] = {}
        # Each norm's rotated result, before its gain.
        self.normalized: dict[Node, Term] = {}

    def graph(self) -> Graph:
        graph, replacements = self.places.graph.copy(), {}
        for node in self.places.graph.nodes:
            self.b.origin, site = node.origin, self.places.layers.get(node)
            if node in self.stream_of:
                replacements[node.results[0]] = self._in_stream(node, self.stream_of[node].rotation).ref
            elif site in self.inputs or site in self.outputs:
                self._layer(self.places.layers[node])
            elif node.op is aten.rms_norm.default:
                replacements[node.results[0]] = _rms_norm(self.b.term(node.args[0]), node.args[1], node.args[3]).ref
            else:
                self.b.nodes.append(node)
        graph.nodes = self.b.nodes
        graph.substitute(replacements)
        graph.prune()
        return graph

    def _at_run_time(self, x: Term, rotation: Rotation, inverse: bool = False) -> Term:
        """The ops get a module path of their own, so that the layers beside them keep their keys."""
        origin = self.b.origin
        self.b.origin = Origin(f"{origin.module}.{ROTATION}".lstrip("."), origin.source, ROTATION)
        result, self.b.origin = rotation.of_activations(x, inverse), origin
        return result

    def _twin(self, ref: Ref, rotation: Rotation) -> Term:
        if (ref, rotation) not in self.twins:
            self.twins[ref, rotation] = self._at_run_time(self.b.term(ref), rotation)
        return self.twins[ref, rotation]

    def _in_stream(self, node: Node, rotation: Rotation) -> Term:
        """Adds the node's twin, and gives the node's own result."""
        twins = {ref: self._twin(ref, rotation) for ref in self.places.commuting_operands(node)}
        x, result = twins.get(node.args[0]), node.results[0]
        if x and node.op in LAYER_NORMS:
            without_mean = x * Ref.constant((torch.arange(rotation.size) > 0).float())
            twin = self.normalized[node] = _rms_norm(without_mean, node.args[1], node.args[4])
            plain, (gain, shift) = self._at_run_time(twin, rotation, inverse=True), affine_part(node)
            plain = plain if gain is None else plain * node.args[2]
            return plain if shift is None else plain + node.args[3]
        if x and node.op is aten.rms_norm.default:
            twin = self.normalized[node] = _rms_norm(x, node.args[1], node.args[3])
        else:
            args = map_refs(lambda ref: twins[ref].ref if ref in twins else ref, node.args)
            (twin,) = self.b.call(node.op, args, node.kwargs, [Ref(result.shape, result.dtype)])
        self.twins[result, rotation] = twin
        return self._at_run_time(twin, rotation, inverse=True)

    def _layer(self, site: Site) -> None:
        x, weight_ref, bias_ref = site.node.args
        weight, bias, result = site.weight, bias_ref and loaded(bias_ref.data), site.output
        if reader := self.readers.get(site):
            x = self.normalized[reader.norm].reshape(x.shape).ref
            weight, bias = _with_affine_part(weight, bias, reader)
        if rotation := self.inputs.get(site):
            x = self._twin(x, rotation).ref if site in self.at_run_time else x
            weight = rotation.of_weight(weight)
        if rotation := self.outputs.get(site):
            weight, bias = rotation.of_weight(weight.t()).t(), None if bias is None else rotation.of_weight(bias)
        if site in self.writers:
            self.twins[result, self.writers[site]] = twin = self.b.term(Ref(result.shape, result.dtype))
            result = twin.ref
        bias_ref = None if bias is None else Ref.constant(bias, bias_ref.name if bias_ref else "")
        args = x, Ref.constant(weight, weight_ref.name), bias_ref
        self.b.nodes.append(Node(aten.linear.default, args, {}, [result], site.node.origin))


def _with_affine_part(
    weight: torch.Tensor, bias: torch.Tensor | None, reader: Reader
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if reader.shift is not None:
        bias = loaded(weight) @ reader.shift + (0 if bias is None else bias)
    return weight if reader.gain is None else lazily(aten.mul.Tensor, weight, reader.gain), bias


def _rms_norm(x: Term, shape: list[int], eps: float) -> Term:
    """Spelled out, as capture gives it."""
    axes, kept = list(range(x.rank - len(shape), x.rank)), (*x.shape[: -len(shape)], *[1] * len(shape))
    power = x.apply(aten.pow.Tensor_Scalar, 2).apply(aten.mean.dim, axes, True, shape=kept)
    return x * power.apply(aten.add.Tensor, float(eps)).apply(aten.rsqrt.default)
