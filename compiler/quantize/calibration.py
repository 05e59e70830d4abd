"""Calibration, a block of the graph at a time, so that memory does not grow with a model's depth.

A forward pass first stores what crosses from block to block. The blocks then go from last to first: each runs again,
takes its outputs' gradients from the block after it, and fits its layers. All of that is kept in files, from which a
calibration that was killed goes on.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from compiler import progress
from compiler.data.batches import Batch, Metric
from compiler.formats import gptq
from compiler.formats.matrices import require_supported
from compiler.graph import blocks
from compiler.graph.interpreter import call, run, run_each
from compiler.graph.ir import Graph, Kwargs, Node, Ref
from compiler.graph.layers import Site, sharing_weights
from compiler.graph.program import Outputs
from compiler.graph.storage import is_intact, load_value, save_value
from compiler.graph.trees import map_leaves
from compiler.graph.weights import before_cast, content_id, identity, loaded
from compiler.quantize import histogram
from compiler.quantize.fitting import Fit, compensates_rows, fit_family, is_compensated
from compiler.quantize.gradients import Gradients, call_with_gradients, noise_product, valid_rows
from compiler.quantize.smoothing import families
from compiler.quantize.statistics import Statistics, add_to_hessians
from compiler.spec.recipes import Recipe

log = logging.getLogger("compiler")

_BLOCK_BYTES = 256 << 20
_TOKENS_KEPT = 256

# The tensors between two blocks, for each batch.
Edge = list[list[torch.Tensor]]


@dataclass
class Calibration:
    fits: dict[str, Fit] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Carried:
    """What a finished block hands to the one before it."""

    gradients: list[list[torch.Tensor | None]]
    # Of layers that wait for others of their family, such as a head that is tied to the embedding.
    statistics: dict[str, Statistics] = field(default_factory=dict)
    hessians: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    without_gradient: list[str] = field(default_factory=list)
    error: str = ""


def calibrate(
    graph: Graph, sites: Sequence[Site], batches: Sequence[Batch], metric: Metric, recipe: Recipe, folder: Path
) -> Calibration:
    sites = [site for site in sites if site.multiplies or site.kind == "embedding"]
    return _Calibrator(graph, sites, batches, metric, recipe, folder).run() if sites else Calibration()


class _Calibrator:
    def __init__(
        self, graph: Graph, sites: list[Site], batches: Sequence[Batch], metric: Metric, recipe: Recipe, folder: Path
    ) -> None:
        self.batches, self.metric, self.recipe, self.scheme = batches, metric, recipe, require_supported(recipe)
        self.sites, self.families = {site.node: site for site in sites}, families(sites)
        # The key of its family's Hessians, for each layer that GPTQ rounds.
        self.hessian_keys = {
            site: family[0].key
            for family in self.families
            for users in sharing_weights(family).values()
            for site in users
            if site.multiplies and is_compensated(users, self.scheme)
        }
        self.blocks = blocks.split(graph, self._memory, _BLOCK_BYTES)
        self.after_a_layer: set[Ref] = set()
        for node in graph.nodes:
            if node in self.sites or not self.after_a_layer.isdisjoint(node.operands):
                self.after_a_layer.update(
                    ref for ref in node.results if ref.dtype.is_floating_point or ref.dtype.is_complex
                )
        self.folder = folder / _fingerprint(graph, sites, batches, metric, recipe)  # never another model's work
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self) -> Calibration:
        count = len(self.blocks)
        if not all(map(is_intact, self.folder.glob("*.json"))):  # as after a loss of power
            for file in self.folder.iterdir():
                file.unlink()
        done = next((index for index in range(count) if self._file("carried", index).exists()), count)
        if done < count:
            log.info("calibration goes on after %d of %d blocks", count - done, count)
        for index in progress.track(range(1, done), "running the blocks"):
            if not self._file("inputs", index).exists():
                outputs = run_each(self.blocks[index - 1], self._inputs(index - 1))
                save_value([[x.clone() for x in each.values()] for each in outputs], self._file("inputs", index))
        for index in progress.track(range(done)[::-1], "calibrating the blocks"):
            self._finish_block(index)
        fits: dict[str, Fit] = {}
        for index in range(count):
            fits |= load_value(self._file("fits", index), dict[str, Fit])
        return Calibration(fits, self._warnings(fits, load_value(self._file("carried", 0), _Carried)))

    def _memory(self, node: Node) -> int:
        """The bytes that a node needs in calibration.

        Its results wait for the backward pass, and a layer also has its weight and its statistics.
        """
        size = sum(map(blocks.size_in_bytes, node.results))
        if (site := self.sites.get(node)) and site.multiplies:
            counts = _TOKENS_KEPT + histogram.BINS * self.recipe.needs_calibration
            size += site.weight.nbytes + 4 * counts * site.matrix.shape[1] * site.groups
        return size

    def _file(self, kind: str, block: int) -> Path:
        return self.folder / f"{kind}-{block}.json"

    def _inputs(self, block: int) -> Edge:
        if block == 0:
            return [list(batch.inputs) for batch in self.batches]
        return load_value(self._file("inputs", block), Edge, as_weights=False)

    def _finish_block(self, index: int) -> None:
        is_last = index == len(self.blocks) - 1
        carried = _Carried([]) if is_last else load_value(self._file("carried", index + 1), _Carried, as_weights=False)
        self._observe(index, carried)
        fits: dict[str, Fit] = {}
        for family in self.families:
            if all(site.key in carried.statistics for site in family):
                statistics = {site.key: carried.statistics.pop(site.key) for site in family}
                hessians = carried.hessians.pop(family[0].key, [])
                fits |= fit_family(family, statistics, hessians, self.scheme, self.recipe.activations)
        save_value(fits, self._file("fits", index))
        save_value(carried, self._file("carried", index))
        for file in sorted([*self.folder.glob(f"carried-{index + 1}.*"), *self.folder.glob(f"inputs-{index}.*")]):
            file.unlink()  # the JSON first, so that what is left never looks damaged

    def _observe(self, index: int, carried: _Carried) -> None:
        """Add the block's layers to the statistics, and take the gradients from its outputs to its inputs."""
        block, generator = self.blocks[index], torch.Generator().manual_seed(len(self.blocks) - 1 - index)
        sites = [self.sites[node] for node in block.nodes if node in self.sites]
        for site in sites:
            carried.statistics[site.key] = Statistics.empty(site, self.recipe.needs_calibration)
            if site in self.hessian_keys and compensates_rows(site):
                carried.statistics[site.key].output_gram = torch.zeros(len(site.matrix), len(site.matrix))
            if site in self.hessian_keys and self.hessian_keys[site] not in carried.hessians:
                carried.hessians[self.hessian_keys[site]] = gptq.empty_hessians(site.matrix.shape[1])
        block = block.copy()  # with its weights in memory, for all the batches
        nodes = dict(zip(block.nodes, map(self.sites.get, self.blocks[index].nodes), strict=True))
        block.substitute({s.node.args[1]: Ref.constant(loaded(s.weight)) for s in sites if s.multiplies})
        later, carried.gradients = carried.gradients, []
        for number, inputs in enumerate(self._inputs(index)):
            refs = zip(block.inputs.values(), inputs, strict=True)
            inputs = [x.detach().requires_grad_(ref in self.after_a_layer) for ref, x in refs]
            outputs, seen = _forward(block, inputs, nodes)
            with torch.enable_grad():
                if later:
                    pairs = zip(outputs.values(), later[number], strict=True)
                    loss = sum(((y * dy.conj()).real.sum() for y, dy in pairs if dy is not None), torch.zeros(()))
                else:
                    loss = noise_product(outputs, self.batches[number], self.metric, generator)
            gradients = Gradients(loss, [*inputs, *(tensor for _, *pair in seen for tensor in pair)])
            carried.gradients.append([gradients.found.get(x) for x in inputs])
            carried.error = carried.error or gradients.error
            self._add(seen, gradients, number, carried, generator)

    def _add(
        self,
        seen: Sequence[tuple[Site, torch.Tensor, torch.Tensor]],
        gradients: Gradients,
        number: int,
        carried: _Carried,
        generator: torch.Generator,
    ) -> None:
        batch, count = self.batches[number], len(self.batches)

        def gradient_rows(site: Site, tensor: torch.Tensor) -> torch.Tensor:
            found = gradients.of(tensor)
            return (valid_rows(found, site.channel_axis(found), batch) / count**0.5).nan_to_num_(0, 0, 0)

        shared: dict[tuple[str, Ref], list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        for site, x, y in seen:
            statistics = carried.statistics[site.key]
            if y not in gradients.found and site.name not in carried.without_gradient:
                carried.without_gradient.append(site.name)
            if site.kind == "embedding":
                statistics.add_lookup(valid_rows(x[..., None], x.dim(), batch).flatten(), gradient_rows(site, y))
            elif len(rows := valid_rows(x.detach(), site.channel_axis(x), batch).nan_to_num(0, 0, 0)):
                row_gradients = gradient_rows(site, x)
                statistics.add_output_gradients(gradient_rows(site, y))
                statistics.add_product(
                    rows, row_gradients, max(_TOKENS_KEPT // count, 1), generator, 2 * number >= count
                )
                if site in self.hessian_keys:
                    shared[self.hessian_keys[site], site.input].append((rows, row_gradients.square().sum(1)))
        for (key, _), uses in shared.items():  # query, key and value cost one product, not three
            add_to_hessians(carried.hessians[key], uses[0][0], torch.stack([weights for _, weights in uses]).sum(0))

    def _warnings(self, fits: dict[str, Fit], carried: _Carried) -> list[str]:
        warnings = []
        if carried.without_gradient:
            cause = f"the backward pass failed ({carried.error})" if carried.error else "no float output has a gradient"
            warnings.append(
                f"calibration could not tell which values matter in {_some(carried.without_gradient)}, because {cause} "
                "there. All count alike, so ranges, smoothing and the search may be worse than they could be"
            )
        if missed := [site.name for site in self.sites.values() if fits[site.key].missed_gptq]:
            warnings.append(f"GPTQ failed on the inputs of {_some(missed)}, whose weights were rounded to nearest")
        return warnings


def _fingerprint(graph: Graph, sites: Sequence[Site], batches: Sequence[Batch], metric: Metric, recipe: Recipe) -> str:
    """A digest of all that a calibration's result depends on: each op and constant, the data, and what is asked."""
    numbers, contents = dict[Ref, int](), dict[Hashable, str]()

    def described(leaf: object) -> object:
        if isinstance(leaf, Graph):  # such as a loop's body
            nodes = [(str(node.op), node.args, node.kwargs, node.results) for node in leaf.nodes]
            return map_leaves(described, (leaf.inputs, nodes, leaf.outputs))
        if isinstance(leaf, Ref):
            return numbers.setdefault(leaf, len(numbers)), leaf.shape, leaf.dtype, described(leaf.data)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (key := identity(leaf)) not in contents:  # by its values, since a file can change under the same name
            contents[key] = content_id(loaded(before_cast(leaf)))
        return contents[key]

    layers = [(site.key, site.smoothing_gain) for site in sites]
    class_axes = [metric.class_axis_of(name) for name in graph.outputs]
    subject = recipe, layers, class_axes, _BLOCK_BYTES, map_leaves(described, (graph, [vars(b) for b in batches]))
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:16]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more layers" if len(names) > 3 else "")


def _forward(
    block: Graph, inputs: Sequence[torch.Tensor], sites: dict[Node, Site | None]
) -> tuple[Outputs, list[tuple[Site, torch.Tensor, torch.Tensor]]]:
    """The block's outputs, and each layer's input and output."""
    seen = []

    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            if (site := sites[node]) is None:
                return call_with_gradients(node, args, kwargs)
            if site.kind == "embedding":
                x, y = args[1], call(node, args, kwargs)[0].requires_grad_()
            else:  # a view of its own, so that the gradient is this layer's alone
                x = args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()
                y = call(node, (x, *args[1:]), kwargs)[0]
            seen.append((site, x, y))
            return [y]

    return run(block, inputs, execute), seen
