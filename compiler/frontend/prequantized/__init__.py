"""Models that arrive quantized, brought to the one representation: PyTorch's `quantized_decomposed` ops."""

from collections.abc import Collection

from compiler.errors import UnsupportedError
from compiler.frontend.prequantized.exported import recognize_dequantization
from compiler.frontend.prequantized.packed import without_packing
from compiler.frontend.prequantized.traceable import traceable
from compiler.frontend.prequantized.weights import quantized_count
from compiler.graph.capture import capture
from compiler.graph.ir import Graph
from compiler.graph.passes.fake_quantize import REPLACED, expand_fake_quantization
from compiler.graph.passes.stored_types import keep_stored_types
from compiler.graph.program import Program
from compiler.graph.torch_internals import Op


def capture_as_given(program: Program, lowered: Collection[Op]) -> Graph:
    """`capture`, for a model that may be quantized already. The program's own module stays the reference."""
    graph = capture(traceable(program), {*lowered, *REPLACED})
    for constant in (x for node in graph.nodes for x in node.operands if x.data is not None):
        constant.name = without_packing(constant.name)
    expand_fake_quantization(graph)
    recognize_dequantization(graph)
    if quantized_count(program.module):
        keep_stored_types(graph)
    for name, ref in (graph.inputs | graph.outputs).items():
        if ref.dtype.is_floating_point and ref.dtype.itemsize == 1:
            raise UnsupportedError(f"{name} is a float8 tensor. Take and return float32, and cast inside the model.")
    return graph
