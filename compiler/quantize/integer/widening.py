"""The steps that an integer plan's search can take, each with the loss that it saves and its cycles on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.graph.ir import Graph, Ref, numel
from compiler.graph.layers import Site
from compiler.graph.torch_internals import aten
from compiler.lowering import curves
from compiler.lowering.integer.canonical import first_of_each, tensor_keys
from compiler.lowering.integer.profile import Costs
from compiler.quantize.drafting import Promotion
from compiler.quantize.integer.rewrite import Stored
from compiler.quantize.integer.sensitivity import Rounding

# These take a scale for each channel of their result at no cost. After any other op, smoothing is an op of its own.
_SMOOTHING_FREELY = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.layer_norm, aten.native_layer_norm)
_WITHOUT_TABLE = (aten.add, aten.sub, aten.mul, aten.relu, aten.clamp, aten.hardtanh)
# To fetch four more bits of a weight, as Vela estimates it for an Ethos-U85.
_CYCLES_FOR_A_NIBBLE = 0.15


class Tensor(Site):
    """A tensor between two ops, as something that the search can widen and the report can name."""

    @property
    def name(self) -> str:
        module, op, ordinal = self.key.rsplit(":", 2) if self.key.count(":") > 1 else (self.key, "input", "0")
        return f"{module or '(top)'} ({op})" + f" #{int(ordinal) + 1}" * (ordinal != "0")


@dataclass(frozen=True)
class Widening(Promotion):
    bits: int
    cycles: float


def tensor_sites(graph: Graph) -> dict[Ref, Site]:
    producers, users = graph.producers(), graph.users()
    keys = {ref: key for ref, key in first_of_each(tensor_keys(graph)).items() if ref in producers or users[ref]}
    return {ref: Tensor(key, "tensor", producers.get(ref) or users[ref][0], None) for ref, key in keys.items()}


def of_tensors(graph: Graph, stored: Stored, losses: dict[Rounding, float], costs: Costs) -> Iterator[Widening]:
    """Each stored tensor to 16 bits, and to 32."""
    sites, users = tensor_sites(graph), graph.users()
    for ref, (_, now) in stored.items():
        enters_table = any(curves.is_pointwise(n) and n.op.overloadpacket not in _WITHOUT_TABLE for n in users[ref])
        for bits in (16, 32)[now // 16 :]:
            cycles = numel(ref.shape) * (costs.element.get(bits, 0) + costs.table * enters_table)
            yield Widening("activations", (sites[ref],), losses[ref, bits // 2], bits, cycles)


def of_product(site: Site, loss: float, costs: Costs) -> Widening:
    """A product of two activations, such as an attention, to 16 bits."""
    node = site.node
    is_attention = node.op is aten.scaled_dot_product_attention.default
    depth = 2 * node.args[1].shape[-2] if is_attention else node.args[0].shape[-1]
    return Widening("activations", (site,), loss, 16, numel(node.results[0].shape) * depth * costs.product)


def of_layer(step: Promotion, costs: Costs) -> Widening:
    return Widening(step.part, step.sites, step.gain, 16, step.sites[0].multiplications() * costs.layer)


def of_weight(step: Promotion) -> Widening:
    """The step that takes a weight from four bits to eight."""
    return Widening(step.part, step.sites, step.gain, 8, step.sites[0].weight.numel() * _CYCLES_FOR_A_NIBBLE)


def price_smoothing(graph: Graph, sites: Sequence[Site], costs: Costs) -> None:
    """Where smoothing would be an op of its own, it must cut a layer's error by as large a share as it costs."""
    producers, users = graph.producers(), graph.users()
    for site in (site for site in sites if site.multiplies and costs.smoothing):
        source = producers.get(site.input)
        if source and source.op.overloadpacket is aten.relu:
            source = producers.get(source.args[0])
        is_alone = all(user.op is site.node.op for user in users[site.input])
        if source is None or source.op.overloadpacket not in _SMOOTHING_FREELY or not is_alone:
            gain = 1.15 + costs.smoothing / len(site.weight)
            site.smoothing_gain = gain if site.kind == "linear" else float("inf")
