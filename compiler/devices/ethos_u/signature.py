"""Make the inputs and outputs in Vela's .tflite say what the manifest says, since firmware reads them from the file.

Vela leaves out scales and zero points, and gives an input the shape that it has after a leading reshape. A flatbuffer
refers to a table by a forward offset, so each corrected tensor is appended, and the weights are never copied.
"""

import math
import struct
from pathlib import Path

import flatbuffers
import numpy as np
from ethosu.vela.tflite import QuantizationParameters as quantization
from ethosu.vela.tflite import Tensor as tensor
from ethosu.vela.tflite.Model import Model
from ethosu.vela.tflite.TensorType import TensorType

from compiler.errors import VerificationError
from compiler.spec.manifest import ProgramSpec, Tensor

_ALIGNMENT = 16
# Where a subgraph's table has its list of tensors.
_TENSORS_SLOT = 4
# This metadata has a version, a subgraph and a count, and then each tensor's offset in the arena, or -1.
_PLAN, _PLAN_HEADER = b"OfflineMemoryAllocation", 3


def correct(file: Path, program: ProgramSpec) -> dict[str, int]:
    """Gives the offset in the arena of each input and output that has one. An input that nothing reads has none."""
    content = file.read_bytes()
    model = Model.GetRootAs(content)
    graph, specs = model.Subgraphs(0), [*program.inputs, *program.outputs]
    indices = [*map(graph.Inputs, range(graph.InputsLength())), *map(graph.Outputs, range(graph.OutputsLength()))]
    shapes = [map(found.Shape, range(found.ShapeLength())) for found in map(graph.Tensors, indices)]
    if list(map(math.prod, shapes)) != [math.prod(map(int, spec.shape)) for spec in specs]:
        raise VerificationError(f"{file.name} has other inputs or outputs than the program. Install the pinned Vela.")
    first = graph._tab.Vector(graph._tab.Offset(_TENSORS_SLOT))
    with file.open("r+b") as out:
        for index, spec in zip(indices, specs, strict=True):
            table, entry = _table(spec, graph.Tensors(index).Buffer()), first + 4 * index
            start = out.seek(0, 2) + out.write(bytes(-out.tell() % _ALIGNMENT))
            out.write(table)
            out.seek(entry)
            out.write(struct.pack("<I", start + struct.unpack_from("<I", table)[0] - entry))
    plan = next(entry for entry in map(model.Metadata, range(model.MetadataLength())) if entry.Name() == _PLAN)
    offsets = model.Buffers(plan.Buffer()).DataAsNumpy().view("<i4")[_PLAN_HEADER:]
    return {spec.name: int(offsets[index]) for index, spec in zip(indices, specs, strict=True) if offsets[index] >= 0}


def _table(spec: Tensor, buffer: int) -> bytes:
    """A flatbuffer whose root is the tensor."""
    builder = flatbuffers.Builder()
    name, shape = builder.CreateString(spec.name), builder.CreateNumpyVector(np.array(spec.shape, np.int32))
    parameters = None
    if spec.scale is not None:
        scales = builder.CreateNumpyVector(np.array([spec.scale], np.float32))
        zero_points = builder.CreateNumpyVector(np.array([spec.zero_point or 0], np.int64))
        quantization.Start(builder)
        quantization.AddScale(builder, scales)
        quantization.AddZeroPoint(builder, zero_points)
        parameters = quantization.End(builder)
    tensor.Start(builder)
    tensor.AddName(builder, name)
    tensor.AddShape(builder, shape)
    tensor.AddType(builder, getattr(TensorType, spec.dtype.upper()))
    tensor.AddBuffer(builder, buffer)
    if parameters is not None:
        tensor.AddQuantization(builder, parameters)
    builder.Finish(tensor.End(builder))
    return bytes(builder.Output())
