"""Models that arrive quantized, brought to the one representation: PyTorch's `quantized_decomposed` ops."""

from collections.abc import Collection

from compiler.graph.capture import capture
from compiler.graph.ir import Graph
from compiler.quantize.imported.normalizing import REPLACED, normalize
from compiler.quantize.imported.traceable import traceable
from compiler.subject import Program
from compiler.torch_internals import Op


def capture_as_given(program: Program, lowered: Collection[Op]) -> Graph:
    """`capture`, for a model that may be quantized already. The program's own module stays the reference."""
    graph = capture(traceable(program), {*lowered, *REPLACED})
    normalize(graph)
    return graph
