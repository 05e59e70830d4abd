"""Apply the integer rules to a prepared float graph."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from compiler.graph.ir import Kwargs, Node, Origin, Ref, map_refs
from compiler.graph.layers import find_sites
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering import curves, shapes
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer import (
    reductions,  # noqa: F401  (with its imports, this registers every rule)
    storage,
)
from compiler.lowering.integer.builder import IntegerBuilder, Precision
from compiler.lowering.integer.canonical import tensor_keys
from compiler.lowering.integer.fixed import (
    Fixed,
    QParams,
    as_fixed,
    fixed,
    per_tensor,
    power_of_two_above,
    rescaled,
    unmasked,
)
from compiler.lowering.integer.matmul import WIDENED, Planned
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.spectra import spectral_nodes
from compiler.lowering.integer.tables import tabulated
from compiler.lowering.plan import Plan
from compiler.lowering.qdq_fusion import SELECTIONS
from compiler.lowering.registry import INTEGER_RULES
from compiler.lowering.walker import Walker
from compiler.primitives.layout import inverse, permuted
from compiler.primitives.simulation import NHWC
from compiler.primitives.value import Value
from compiler.spec.manifest import Annotation

_VIEWS = (*shapes.COPIES, *shapes.RESHAPES, aten.permute.default, aten.transpose.int)
_TOO_LARGE = 1e30


class IntegerWalker(Walker):
    b: IntegerBuilder

    def __init__(self, b: IntegerBuilder, plan: Plan) -> None:
        assert plan.integer is not None
        super().__init__(b)
        graph = b.graph
        self.integer, self.keys = plan.integer, tensor_keys(graph)
        self.graph, self.plan, self.users = graph, plan, graph.users()
        self.sites = {site.node: site for site in find_sites(graph).values() if site.key in plan.layers}
        self.observed = {ref: plan.integer.ranges[key] for ref, key in self.keys.items() if key in plan.integer.ranges}
        layers = {node: plan.layers[site.key] for node, site in self.sites.items()}
        self.bits = storage.planned_bits(graph, plan.integer, layers)
        self.spectral = spectral_nodes(graph)
        self.carried = storage.carried_qparams(graph, self.observed, self.bits)
        self.reals: dict[Ref, Fixed] = {}
        self.tabulated: set[Ref] = set()
        # The scale and zero point of each input and output that stands for floats.
        self.all_qparams: dict[str, Annotation] = {}

    def stand_in(self, ref: Ref) -> None:
        if not ref.dtype.is_floating_point:
            return super().stand_in(ref)
        values = self.b.input(f"refused real {len(self.reals)}", ref.shape, torch.int16)
        self.reals[ref] = replace(fixed(values, 2**-10), observed=self.observed.get(ref, (1.0, 2.0)))

    def _described(self, name: str, x: Fixed, layout: str | None = None) -> Value:
        self.all_qparams[name] = Annotation(scale=float(x.scale), zero_point=x.zero, layout=layout)
        return x.values

    def _record(self, ref: Ref, x: Fixed) -> None:
        # A masked tensor's own range is of no use: a softmax needs that of the scores under the mask.
        observed = self.observed.get(ref, x.observed) if x.masked is None else x.observed
        x = replace(x, observed=observed, bits=self._bits(ref), key=self.keys[ref])
        x = replace(x, narrowing=x.narrowing and partial(self._narrowed, x.narrowing, self.b.origin))
        # Otherwise each user would compute it anew, or all would read it in 32 bits.
        self.reals[ref] = real.stored(self.b, x) if self._is_shared(ref) else x

    def _narrowed(self, narrowing: real.Narrowing, origin: Origin, *qparams: Any) -> Value | None:
        """Runs a deferred narrowing for one of the tensor's users.

        Its ops still belong to the module that makes the tensor.
        """
        user, self.b.origin = self.b.origin, origin
        result, self.b.origin = narrowing(*qparams), user
        return result

    def _bits(self, ref: Ref) -> int:
        return max(self.bits.get(ref, 32), self.b.profile.storage_bits)

    def _is_shared(self, ref: Ref) -> bool:
        users = self.users[ref]
        readers = len({self._layer_qparams(node, ref) or node for node in users}) + (ref in self.graph.outputs.values())
        is_split = any(len(node.results) > 1 and node.op.overloadpacket in SELECTIONS for node in users)
        return readers > 1 or is_split

    def _layer_qparams(self, node: Node, ref: Ref) -> tuple[float, int, bool] | None:
        """The scale and zero point at which a planned layer reads the tensor, and whether that is all it takes."""
        layer = self.plan.layers[self.sites[node].key] if node in self.sites else None
        if not (layer and layer.weight and node.args[0] is ref):
            return None
        is_plain = layer.activations != WIDENED and self.plan.weights[layer.weight].smoothing is None
        return layer.scale, layer.zero_point, is_plain

    def input(self, name: str, ref: Ref) -> Value:
        if not ref.dtype.is_floating_point:
            return super().input(name, ref)
        wanted, observed = self._wanted_qparams(ref), self.observed.get(ref)
        source = self.graph.annotation(name).carried_from or ""
        if qparams := self.carried.get(source):
            scale, zero, dtype = qparams
        elif source:
            raise Refusal("it is carried from call to call, and its range is not known, so that needs `calibration`")
        elif len(wanted) == 1 and (qparams := wanted.pop()):
            scale, zero, dtype = qparams
        elif observed is None and self.users[ref]:
            raise Refusal("the model does not quantize it at one scale, so that needs `calibration`")
        elif (peak := max(map(abs, observed or (0,))) or 1) > _TOO_LARGE:
            raise Refusal("it holds a mask's minus infinity; pass the mask as bools")
        elif observed and self._bits(ref) == 8:
            scale, zero, dtype = real.qparams(observed, 8)
            self.b.rounded[self.keys[ref]] = observed, 8
        else:  # a power of two keeps small whole numbers exact
            scale, zero, dtype = power_of_two_above(peak * 2 / 32767), 0, torch.int16
        is_image = self.b.profile.takes_channels_last and not source and storage.is_image(ref, self.users)
        given = fixed(self.b.input(name, permuted(ref.shape, NHWC) if is_image else ref.shape, dtype), scale, zero=zero)
        x = replace(given, values=self.b.transpose(given.values, inverse(NHWC))) if is_image else given
        if dtype == torch.int16 and zero:
            x = fixed(self.b.widen(x.values) - zero, scale, x.limit)
        self._record(ref, replace(x, is_stored=x.values.dtype == torch.int16))
        return self._described(name, given, "NHWC" if is_image else None)

    def _wanted_qparams(self, ref: Ref) -> set[QParams | None]:
        """The quantization parameters that the tensor's users give it, with None for any other use."""
        wanted: set[QParams | None] = {None} if ref in self.graph.outputs.values() else set()
        for node in self.users[ref]:
            pads_with_zeros = node.op is aten.constant_pad_nd.default and not node.args[2]
            if node.op in _VIEWS or (pads_with_zeros and self._bits(ref) <= 16):
                wanted |= self._wanted_qparams(node.results[0])
            elif node.op is quantized.quantize_per_tensor.default and node.args[4] - node.args[3] < 2**16:
                _, scale, zero, _, high, dtype = node.args
                signed = torch.int8 if dtype.itemsize == 1 else torch.int16
                is_unsigned = dtype == torch.uint8 or high > torch.iinfo(signed).max
                wanted.add((scale, zero + torch.iinfo(signed).min * is_unsigned, signed))
            else:
                qparams = self._layer_qparams(node, ref)
                wanted.add((*qparams[:2], torch.int8) if qparams and qparams[2] else None)
        return wanted

    def output(self, name: str, ref: Ref) -> Value:
        if not ref.dtype.is_floating_point:
            return self.value(ref)
        x = unmasked(as_fixed(self.b, self._operand(ref)))
        if name in self.carried:
            scale, zero, dtype = self.carried[name]
            return self._described(name, fixed(rescaled(self.b, x, scale, zero, dtype), scale, zero=zero))
        if x.is_int8 or x.is_stored or x.observed is None or x.values.fixed or name in self.integer.int32_outputs:
            return self._described(name, per_tensor(self.b, x))
        scale = x.reach(real.HEADROOM[torch.int16]) / 32767
        return self._described(name, fixed(rescaled(self.b, x, scale, 0, torch.int16), scale))

    def _operand(self, ref: Ref) -> Any:
        if not ref.dtype.is_floating_point:
            return self.value(ref)
        return self.reals[ref] if ref.data is None else ref.data

    def visit(self, node: Node) -> None:
        if not any(ref.dtype.is_floating_point for ref in (*node.operands, *node.results)):
            return super().visit(node)
        self.b.precision = self._precision(node)
        if curve := curves.extended(node, self.curve_of):
            self.curves[node.results[0]] = curve
        results = self._by_table_or_rule(node)
        results = results if isinstance(results, list) else [results]
        if any(self.users[ref] or ref in self.graph.outputs.values() for ref in node.results[len(results) :]):
            raise Refusal("only its first result has an integer form")
        for ref, result in zip(node.results, results, strict=False):
            if isinstance(result, Value):
                self.values[ref] = self.b.reshape(result, ref.shape)
                continue
            if not ref.dtype.is_floating_point:
                raise Refusal("it reads the bits of a float")
            if result.values.shape != ref.shape:
                result = moved(self.b, result, lambda values, shape=ref.shape: self.b.reshape(values, shape))  # type: ignore[misc]
            self._record(ref, result)

    def _precision(self, node: Node) -> Precision:
        result, site = node.results[0], self.sites.get(node)
        return Precision(
            self._bits(result),
            is_wide=site is None or self.plan.layers[site.key].activations == WIDENED,
            is_spectral=node in self.spectral,
            score_peak=self.integer.score_peaks.get(self.keys.get(result, "")),
        )

    def curve_of(self, ref: Ref) -> tuple[Ref, curves.Curve] | None:
        return self.curves.get(ref, (ref, lambda x: x) if ref in self.reals else None)

    def _by_table_or_rule(self, node: Node) -> Any:
        """Lowers an op by its rule or by a table.

        Once a chain of pointwise ops needs a table, one does the whole chain.
        """
        result, family = node.results[0], node.op.overloadpacket
        ways = [self._by_rule] if family in INTEGER_RULES or family in self.b.profile.rules else []
        if result in self.curves and result.dtype.is_floating_point:
            # One lookup also beats arithmetic on two functions of the same int8 tensor.
            source = self.reals[self.curves[result][0]]
            is_cheaper = source.bits == 8 and len(set(node.operands) & self.reals.keys()) > 1
            ways.insert(0 if is_cheaper or self.tabulated.intersection(node.operands) else len(ways), self._by_table)
            ways.append(self._by_own_table)
        refusals = []
        for way in ways:
            try:
                return way(node)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Refusal("it has no integer form")

    def _by_table(self, node: Node) -> Fixed:
        source, curve = self.curves[node.results[0]]
        result = tabulated(self.b, self.reals[source], curve)
        self.tabulated.add(node.results[0])
        return result

    def _by_own_table(self, node: Node) -> Fixed:
        """Lowers one op to a table of its own, where its chain as a whole is too steep for one."""
        own = curves.extended(node, lambda ref: (ref, lambda x: x) if ref in self.reals else None)
        if own is None:
            raise Refusal("it has no integer form")
        self.curves[node.results[0]] = own
        return self._by_table(node)

    def _by_rule(self, node: Node) -> Any:
        args, kwargs = self.arguments(node)
        for rules in (self.b.profile.rules, INTEGER_RULES):
            rule = rules.get(node.op.overloadpacket)
            if rule and (result := rule(self.b, *args, **kwargs)) is not None:
                return result
        raise Refusal("it has no integer form")

    def arguments(self, node: Node) -> tuple[list[Any], Kwargs]:
        """What the node's rule takes."""
        args, kwargs = map_refs(self._operand, (list(node.args), node.kwargs))
        site = self.sites.get(node)
        layer = self.plan.layers[site.key] if site else None
        if site and layer and layer.weight and site.weight_at is not None:
            weight = self.plan.weights[layer.weight]
            if weight.is_of(site.matrix):  # otherwise it is a constant that depends on the shape
                args[site.weight_at] = Planned(weight, layer, node.args[site.weight_at].name)
        return args, kwargs
