"""The layers of a graph that recipes work on, found by their ops and never by module class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary

import torch

from compiler.errors import InputError
from compiler.graph.ir import Graph, Node, Ref, fixed_refs
from compiler.graph.passes.batch_norms import is_plain_convolution, without_batch_norms
from compiler.graph.torch_internals import aten
from compiler.graph.weights import identity, row_chunks

# The `Origin.op` of the products that rotate activations. They are no layers, and their small matrices stay exact.
ROTATION = "rotation"
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.matmul.default)
_BANK_USERS = (*_PRODUCTS, aten.index.Tensor, aten.index_select.default, aten.convolution.default)
# Remembered, since finding out reads the whole weight.
_is_finite: WeakKeyDictionary[Ref, bool] = WeakKeyDictionary()


@dataclass(eq=False)
class Site:
    """One layer. Its kind is one of:

    - "linear" or "conv": `node.args` is (input, weight, bias, ...), with output channels first in the weight;
    - "embedding": a lookup of the weight's rows;
    - "bank": any other use of a stack of matrices, such as experts or a transposed convolution's kernel;
    - "attention": a product of activations, which has no weight.
    """

    key: str
    kind: str
    node: Node
    weight_at: int | None
    # By what factor smoothing must cut the layer's loss, where it costs more than is usual for its kind.
    smoothing_gain: float | None = None
    # Whether a bank's matrices have their input channels first, as the right operand of a product has.
    is_transposed: bool = False

    @property
    def name(self) -> str:
        ordinal = int(self.key.rpartition(":")[2])
        parts = [
            self.node.origin.module or "(top)",
            "(attention)" * (self.kind == "attention"),
            f"#{ordinal + 1}" * bool(ordinal),
        ]
        return " ".join(filter(None, parts))

    @property
    def multiplies(self) -> bool:
        return self.kind in ("linear", "conv")

    @property
    def input(self) -> Ref:
        return self.node.args[0]

    @property
    def output(self) -> Ref:
        return self.node.results[0]

    @property
    def weight(self) -> torch.Tensor:
        assert self.weight_at is not None
        return self.node.args[self.weight_at].data

    @property
    def matrix(self) -> torch.Tensor:
        """The weight with output channels along axis 0 and input channels along axis 1."""
        if self.kind != "bank":
            return self.weight
        return (self.weight.transpose(-2, -1) if self.is_transposed else self.weight).flatten(0, -2)

    @property
    def groups(self) -> int:
        return self.node.args[-1] if self.kind == "conv" else 1

    def channel_axis(self, tensor: torch.Tensor | Ref) -> int:
        """Where the channels are, in this layer's input or output."""
        return len(tensor.shape) - (self.weight.dim() - 1 if self.kind == "conv" else 1)

    def rows(self) -> int:
        """How many tokens or pixels one call gives it."""
        return torch.Size(self.output.shape).numel() // len(self.weight)

    def multiplications(self) -> int:
        return torch.Size(self.output.shape).numel() * self.weight.shape[1:].numel() if self.multiplies else 0


def prepared(graph: Graph) -> Graph:
    """A copy in which every product with a weight matrix is a `linear`, and batch norms are folded."""
    graph = graph.copy()
    for node in graph.nodes:
        _as_linear(node)
    return without_batch_norms(graph)


def find_sites(graph: Graph) -> dict[str, Site]:
    sites, ordinals, fixed = {}, Counter[tuple[str, str]](), fixed_refs(graph)
    right_operands = {node.args[1] for node in graph.nodes if node.op in _PRODUCTS}
    for node in graph.nodes:
        if node.results[0] not in fixed and node.origin.op != ROTATION and (found := _classify(node, fixed)):
            key = f"{node.origin.module}:{found[0]}:{ordinals[node.origin.module, found[0]]}"
            ordinals[node.origin.module, found[0]] += 1
            on_the_right = found[1] == 1 if node.op in _PRODUCTS else node.results[0] in right_operands
            sites[key] = Site(key, found[0], node, found[1], is_transposed=found[0] == "bank" and on_the_right)
    return sites


def sharing_weights(sites: Sequence[Site]) -> dict[str, list[Site]]:
    """The users of each weight, under the first one's key."""
    users: dict[object, list[Site]] = {}
    for site in sites:
        if site.weight_at is not None:
            users.setdefault((identity(site.weight), site.kind == "bank", site.is_transposed), []).append(site)
    return {group[0].key: group for group in users.values()}


def without_kept(sites: dict[str, Site], patterns: Sequence[str]) -> dict[str, Site]:
    """Leave out what `keep_float` names, and whatever shares a weight with that."""
    kept: set[Site] = set()
    for pattern in patterns:
        named = {site for site in sites.values() if _matches(site.node.origin.module, pattern)}
        if not named:
            examples = ", ".join(list(dict.fromkeys(site.name for site in sites.values()))[-4:])
            raise InputError(f"keep_float: {pattern!r} matches no layer. Layers have names such as {examples}.")
        kept |= named
    for group in sharing_weights(list(sites.values())).values():
        kept.update(group if kept.intersection(group) else ())
    return {key: site for key, site in sites.items() if site not in kept}


def _matches(module: str, pattern: str) -> bool:
    """A pattern names whole parts of a path, anywhere in it, and so all that is inside them."""
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _is_weight(ref: object, ranks: Sequence[int]) -> bool:
    if not isinstance(ref, Ref) or (data := ref.data) is None:
        return False
    if data.dtype != torch.float32 or data.dim() not in ranks or not data.numel():
        return False
    if not all(stride or size == 1 for size, stride in zip(data.shape, data.stride(), strict=True)):
        return False
    if ref not in _is_finite:
        _is_finite[ref] = all(rows.sum().isfinite() for rows in row_chunks(data))
    return _is_finite[ref]


def _classify(node: Node, fixed: set[Ref]) -> tuple[str, int | None] | None:
    if node.op is aten.linear.default and _is_weight(node.args[1], [2]):
        return "linear", 1
    if is_plain_convolution(node) and _is_weight(node.args[1], [3, 4, 5]):
        return "conv", 1
    if node.op is aten.embedding.default and _is_weight(node.args[0], [2]):
        return "embedding", 0
    if node.op in _BANK_USERS:
        for position, argument in enumerate(node.args[:2]):
            if _is_weight(argument, [3, 4, 5]) and argument.name and min(argument.shape[-2:]) > 1:
                return "bank", position
    if node.op in (*_PRODUCTS, aten.scaled_dot_product_attention.default):
        varies = all(x.data is None and x not in fixed and x.dtype == torch.float32 for x in node.args[:2])
        # An outer product is how rotary angles are made, and those need every bit. A product with one column reads
        # a recurrence's state, which calibration never sees: a whole text is scanned by other ops.
        return ("attention", None) if varies and 1 not in (node.args[0].shape[-1], node.args[1].shape[-1]) else None
    return None


def _as_linear(node: Node) -> None:
    if node.op is aten.addmm.default and all(value == 1 for value in node.kwargs.values()):
        bias, x, weight = node.args
        if len(bias.shape) != 1 or bias.shape[0] != weight.shape[-1]:
            return
    elif node.op in _PRODUCTS:
        bias, (x, weight) = None, node.args
    else:
        return
    if weight.data is None or not 2 <= weight.data.dim() <= max(len(x.shape), 2):
        return
    data = weight.data
    batch = zip(data.shape[:-2], data.stride(), strict=False)
    if all(size == 1 or stride == 0 for size, stride in batch) and x.shape[:-1] == node.results[0].shape[:-1]:
        matrix = data[(0,) * (data.dim() - 2)].t()
        node.op, node.args, node.kwargs = aten.linear.default, (x, Ref.constant(matrix, weight.name), bias), {}
