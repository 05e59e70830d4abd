"""What calibration learns of each layer: the values that it sees, and how much an error in each matters.

One backward pass for each batch gives the second of these for all layers at once. The pass starts from random noise
whose covariance is the curvature of the loss (of the KL divergence, for logits), so that a squared gradient times a
squared error is, on average, that error's share of the loss.
"""

from collections.abc import Sequence
from typing import Any

import torch

from compiler import progress
from compiler.data.batches import Batch, Metric
from compiler.data.metrics import Correlation, Cosine
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node
from compiler.graph.program import Outputs
from compiler.quantize import histogram
from compiler.quantize.layers import Site

_TOKENS_KEPT = 256
_MAX_ROWS = 2048  # per batch and layer, of an image's pixels
_HESSIAN_BYTES = 3 << 30
# Every real value gets this share of the mean weight, so that what calibration happened not to need is not destroyed.
_WEIGHT_FLOOR = 0.02
# A value is a surprise by as much as it exceeds this many times what its channel had reached before.
_EXPECTED_GROWTH = 2


class Statistics:
    """Sums over the real tokens of all batches. Channels are the layer's input channels, or an embedding's columns."""

    def __init__(self, site: Site, with_histogram: bool, with_hessian: bool) -> None:
        outputs, channels = site.matrix.shape[0], site.matrix.shape[1] * site.groups
        self.low, self.high = torch.zeros(channels), torch.zeros(channels)
        # An error in weight [n, k] costs output_weights[n] * second_moment[k] * error^2.
        self.output_weights = torch.zeros(outputs)
        self._sums, self._squares, self._mass = torch.zeros(channels), torch.zeros(channels), 0.0
        # An error in an input of channel k costs input_weights[k] * error^2. The histogram splits that by value.
        self.input_weights = torch.zeros(channels)
        self.histogram = torch.zeros(channels, histogram.BINS) if with_histogram else None
        # Channels that fire for few inputs, such as one for each class, are mostly dark in calibration. The surprises
        # of its later batches say what any channel may yet hold, as a histogram for one channel.
        self.surprises = torch.zeros(1, histogram.BINS)
        self.hessian = torch.zeros(channels, channels) if with_hessian else None
        # Absolute values of some tokens, drawn by how much they matter.
        self.tokens: list[torch.Tensor] = []

    @property
    def mean(self) -> torch.Tensor:
        return self._sums / (self._mass or 1)

    @property
    def second_moment(self) -> torch.Tensor:
        return self._squares / (self._mass or 1)

    @property
    def peak(self) -> torch.Tensor:
        return torch.maximum(-self.low, self.high)

    def reach(self, smoothing: torch.Tensor | None) -> tuple[float, float]:
        """The lowest and highest values to expect after smoothing, if any channel may meet the largest surprise."""
        divisors = 1.0 if smoothing is None else smoothing
        lowest, highest = histogram.extremes(self.surprises[0])
        low, high = self.low.clamp(max=lowest) / divisors, self.high.clamp(min=highest) / divisors
        return float(low.min()), float(high.max())

    def add_lookup(self, indices: torch.Tensor, gradients: torch.Tensor) -> None:
        weights = gradients.square()
        # The rows that calibration uses say little about which rows later inputs will use.
        self.output_weights.index_add_(0, indices, weights.sum(1) / 2).add_(
            weights.sum() / 2 / len(self.output_weights)
        )
        self._squares += weights.sum(0)
        self._mass += float(weights.sum())

    def add_product(
        self,
        x: torch.Tensor,
        x_gradients: torch.Tensor,
        output_weights: torch.Tensor,
        tokens: int,
        generator: torch.Generator,
        is_late: bool,
    ) -> None:
        x, expected = x.nan_to_num(0, 0, 0), _EXPECTED_GROWTH * self.peak
        self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        self.output_weights += output_weights
        share = max(len(x) / _MAX_ROWS, 1)
        if share > 1:
            chosen = torch.randperm(len(x), generator=generator)[:_MAX_ROWS]
            x, x_gradients = x[chosen], x_gradients[chosen]
        weights = x_gradients.square() * share
        weights += _WEIGHT_FLOOR * weights.mean() + 1e-30
        row_weights = weights.sum(1)
        self.input_weights += weights.sum(0)
        self._sums += row_weights @ x
        self._squares += row_weights @ x.square()
        self._mass += float(row_weights.sum())
        self.tokens.append(x[torch.multinomial(row_weights, tokens, True, generator=generator)].abs())
        if self.histogram is not None:
            histogram.add(self.histogram, x, weights)
            if is_late:
                where = x.abs() > expected
                excess = x[where] - x[where].sign() * expected.expand_as(x)[where]
                # Half of the batches stand for all, and each channel gets an equal share.
                histogram.add(self.surprises, excess[:, None], weights[where][:, None] * 2 / x.shape[1])
        if self.hessian is not None:
            # A few tokens have most of the weight, and would leave the matrix with too low a rank.
            tempered = (row_weights / row_weights.mean()).sqrt()
            self.hessian.addmm_((x * tempered[:, None]).t(), x)


def gather_statistics(
    graph: Graph,
    sites: Sequence[Site],
    batches: Sequence[Batch],
    metric: Metric,
    with_histograms: bool = False,
    with_hessians: bool = False,
) -> dict[str, Statistics]:
    statistics, room = {}, _HESSIAN_BYTES if with_hessians else 0
    for site in sites:
        if site.multiplies or site.kind == "embedding":
            size = 4 * site.matrix.shape[1] ** 2
            has_hessian = site.kind == "linear" and size <= room
            room -= size * has_hessian
            statistics[site.key] = Statistics(site, with_histograms and site.multiplies, has_hessian)
    by_node = {site.node: site for site in sites if site.key in statistics}
    generator, tokens = torch.Generator().manual_seed(0), max(_TOKENS_KEPT // len(batches), 1)
    for index, batch in enumerate(progress.track(batches, "calibrating")):
        for site, x, x_gradient, y_gradient in _gradients(graph, by_node, batch, metric, generator):
            y_rows = real_rows(y_gradient, site.channel_axis(y_gradient), batch) / len(batches) ** 0.5
            if site.kind == "embedding":
                statistics[site.key].add_lookup(real_rows(x[..., None], x.dim(), batch).flatten(), y_rows)
            elif len(rows := real_rows(x, site.channel_axis(x), batch)):
                x_rows = real_rows(x_gradient, site.channel_axis(x), batch) / len(batches) ** 0.5
                is_late = 2 * index >= len(batches)
                statistics[site.key].add_product(rows, x_rows, y_rows.square().sum(0), tokens, generator, is_late)
    return statistics


def real_rows(tensor: torch.Tensor, channel_axis: int, batch: Batch) -> torch.Tensor:
    """[tokens, channels], without padding where the tensor's shape shows which rows that is."""
    tensor = tensor.movedim(channel_axis, -1)
    for mask in reversed(batch.masks):
        if tensor.shape[:-1] == mask.shape or (tensor.dim() == 2 and len(tensor) == mask.numel()):
            return tensor.reshape(-1, tensor.shape[-1])[mask.flatten()]
    rows = getattr(batch, "rows", None)
    if rows is not None and tensor.dim() > 1 and len(tensor) == len(batch.inputs[0]):
        tensor = tensor[:rows]
    return tensor.reshape(-1, tensor.shape[-1])


def _gradients(
    graph: Graph, sites: dict[Node, Site], batch: Batch, metric: Metric, generator: torch.Generator
) -> list[tuple[Site, torch.Tensor, Any, torch.Tensor]]:
    """Each site with its input, and the gradients of its input and output. Ones stand in where there are none."""
    seen: list[tuple[Site, torch.Tensor, torch.Tensor]] = []

    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            if (site := sites.get(node)) is None:
                return call(node, args, kwargs)
            if site.kind == "embedding":
                x, y = args[1], call(node, args, kwargs)[0].requires_grad_()
            else:  # a view of its own, so that the gradient is this layer's alone
                x = args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()
                y = call(node, (x, *args[1:]), kwargs)[0]
            seen.append((site, x, y))
            return [y]

    outputs = run(graph, batch.inputs, execute)
    tensors = [tensor for _, x, y in seen for tensor in (x, y) if tensor.requires_grad]
    try:
        with torch.enable_grad():
            found = torch.autograd.grad(_noise_product(outputs, batch, metric, generator), tensors, allow_unused=True)
        gradients = {id(tensor): gradient for tensor, gradient in zip(tensors, found, strict=True)}
    except RuntimeError:  # integer outputs, or an op without a derivative
        gradients = {}

    def gradient(tensor: torch.Tensor) -> torch.Tensor:
        known = gradients.get(id(tensor))
        if known is None:
            return torch.full(tensor.shape, 1 / (float(tensor.detach().float().norm()) or 1))
        return known.nan_to_num(0, 0, 0)

    return [(site, x.detach(), gradient(x), gradient(y)) for site, x, y in seen]


def _noise_product(outputs: Outputs, batch: Batch, metric: Metric, generator: torch.Generator) -> torch.Tensor:
    total = torch.zeros(())
    for name, output in outputs.items():
        if not output.requires_grad:
            continue
        is_logits = name.endswith("logits") and not isinstance(metric, Cosine | Correlation)
        output = torch.atleast_1d(output)
        rows = real_rows(output, getattr(metric, "class_axis", -1) if is_logits else -1, batch)
        values = rows.detach()
        noise = torch.randint(2, values.shape, generator=generator, dtype=torch.int8) * 2.0 - 1
        if is_logits and values.shape[-1] > 1:
            chances = values.softmax(-1)
            noise *= chances.sqrt()
            noise = (noise - chances * noise.sum(-1, keepdim=True)) / len(values) ** 0.5
            if output.dim() == 2:
                # A classifier is sure of most samples, which would leave the few others to decide everything.
                noise /= (1 - chances.square().sum(-1, keepdim=True)).clamp(min=1e-5).sqrt()
        else:
            noise /= float(values.nan_to_num(0, 0, 0).norm()) or 1
        total = total + (rows * noise).sum()
    return total
