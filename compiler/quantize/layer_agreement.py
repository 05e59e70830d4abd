"""How near each layer of a quantized graph stays to float."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compiler.common.agreement import reported, sqnr
from compiler.data.batches import Batch
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node
from compiler.graph.layers import Site
from compiler.quantize.gradients import valid_rows

_VALUES_KEPT = 1 << 15  # of each layer, in whole rows


def layer_agreement(original: Graph, quantized: Graph, sites: Sequence[Site], batch: Batch) -> dict[str, float | None]:
    """The SQNR in dB at each layer's output on one batch, which includes the error of the layers before it."""
    by_output = {site.output: site for site in sites if site.weight_at is not None and site.kind != "bank"}

    def outputs(graph: Graph) -> dict[str, np.ndarray]:
        found = {}

        def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
            results = call(node, args, kwargs)
            if site := by_output.get(node.results[0]):
                rows = valid_rows(y := torch.atleast_1d(results[0]), site.channel_axis(y), batch)
                stride = max(rows.numel() // _VALUES_KEPT, 1)
                # Not from the first row: a language model's first token is far larger than the others.
                found[site.key] = rows[min(stride, len(rows) or 1) - 1 :: stride].numpy().copy()
            return results

        run(graph, batch.inputs, execute)
        return found

    expected, actual = outputs(original), outputs(quantized)
    return {key: reported(sqnr(rows, actual[key])) for key, rows in expected.items()}
