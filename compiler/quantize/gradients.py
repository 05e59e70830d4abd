"""How much an error in each value of a graph matters.

One backward pass for each batch tells that, for all values at once. The pass starts
from random noise whose covariance is the curvature of the loss (of the KL divergence, for logits), so that a squared
gradient times a squared error is, on average, that error's share of the loss.
"""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.data.batches import Batch, Metric
from compiler.graph.interpreter import call
from compiler.graph.ir import Kwargs, Node
from compiler.graph.program import Outputs
from compiler.graph.torch_internals import aten


def call_with_gradients(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
    with torch.enable_grad():
        if node.op is aten.copy.default:  # which a write into a slice becomes, and which has no derivative
            return [args[1].to(args[0].dtype).expand_as(args[0])]
        return call(node, args, kwargs)


class Gradients:
    """Of a loss. `found` has only the tensors that it reaches, and `error` says why a backward pass failed."""

    def __init__(self, loss: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
        self.found: dict[torch.Tensor, torch.Tensor] = {}
        self.error = ""
        try:
            found = torch.autograd.grad(loss, tensors, allow_unused=True) if loss.requires_grad else ()
            self.found = {x: gradient for x, gradient in zip(tensors, found, strict=False) if gradient is not None}
        except RuntimeError as error:  # an op without a derivative
            self.error = str(error).strip().partition("\n")[0]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Without a gradient, as before an argmax, an error counts by its size against the tensor's."""
        if tensor in self.found:
            return self.found[tensor]
        return torch.full(tensor.shape, 1 / (float(tensor.detach().float().norm()) or 1))


def valid_rows(tensor: torch.Tensor, channel_axis: int, batch: Batch) -> torch.Tensor:
    """[tokens, channels], without padding where the tensor's shape shows which rows that is."""
    tensor = tensor.movedim(channel_axis, -1)
    is_flat = tensor.dim() == 2
    fitting = [m for m in batch.masks if tensor.shape[:-1] == m.shape or (is_flat and len(tensor) == m.numel())]
    if masks := [mask.flatten() for mask in fitting]:
        # An encoder's and a decoder's mask may both fit. Padding that is kept does less harm than a token that is lost.
        flat, real = tensor.reshape(-1, tensor.shape[-1]), torch.stack(masks).any(0)
        return flat if real.all() else flat.index_select(0, real.nonzero()[:, 0])
    rows = getattr(batch, "rows", None)
    if rows is not None and tensor.dim() > 1 and len(tensor) == len(batch.inputs[0]):
        tensor = tensor[:rows]
    return tensor.reshape(-1, tensor.shape[-1])


def noise_product(outputs: Outputs, batch: Batch, metric: Metric, generator: torch.Generator) -> torch.Tensor:
    """The loss that the backward pass starts from."""
    total = torch.zeros(())
    for name, output in outputs.items():
        if not output.requires_grad:
            continue
        class_axis = metric.class_axis_of(name)
        output = torch.atleast_1d(output)
        rows = valid_rows(output, -1 if class_axis is None else class_axis, batch)
        values = rows.detach()
        noise = torch.randint(2, values.shape, generator=generator, dtype=torch.int8) * 2.0 - 1
        if class_axis is not None and values.shape[-1] > 1:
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
