"""Models that arrive quantized, brought to the one representation: PyTorch's `quantized_decomposed` ops."""

from collections.abc import Collection

from compiler.frontend.prequantized.fake_quantize import REPLACED, normalize
from compiler.frontend.prequantized.traceable import traceable
from compiler.graph.capture import capture
from compiler.graph.ir import Graph
from compiler.graph.program import Program
from compiler.graph.torch_internals import Op


def capture_as_given(program: Program, lowered: Collection[Op]) -> Graph:
    """`capture`, for a model that may be quantized already. The program's own module stays the reference."""
    graph = capture(traceable(program), {*lowered, *REPLACED})
    normalize(graph)
    return graph
