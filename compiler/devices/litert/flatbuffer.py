"""The .tflite file: tensors, ops and subgraphs in LiteRT's schema, with the weights after them."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from compiler.graph.weights import identity, raw_bytes

_TYPES = {
    torch.bool: "BOOL", torch.int8: "INT8", torch.uint8: "UINT8", torch.int16: "INT16", torch.int32: "INT32",
    torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT32",
    # No kernel takes 8-bit floats, so they are stored as bytes and looked up.
    torch.float8_e4m3fn: "UINT8", torch.float8_e5m2: "UINT8",
}  # fmt: skip
# The table of options of each op that needs one.
_OPTIONS = {
    "ARG_MAX": "ArgMax", "AVERAGE_POOL_2D": "Pool2D", "BATCH_MATMUL": "BatchMatMul", "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D", "CONV_3D": "Conv3D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "GATHER": "Gather",
    "FULLY_CONNECTED": "FullyConnected", "GELU": "Gelu", "MAX_POOL_2D": "Pool2D", "SOFTMAX": "Softmax",
    "STRIDED_SLICE": "StridedSlice", "WHILE": "While", "ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div",
    **dict.fromkeys(("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
}  # fmt: skip
# The version from which an op takes a scale for each channel. An older runtime then refuses the file.
_PER_CHANNEL_VERSIONS = {"FULLY_CONNECTED": 12, "CONV_2D": 6, "DEPTHWISE_CONV_2D": 3, "DEQUANTIZE": 5}
_FIRST_VERSIONS = {"BROADCAST_TO": 2}
_LARGEST_INLINE, _ALIGNMENT = 64, 64
VALID_PADDING, INT32 = schema.Padding.VALID, schema.TensorType.INT32
NO_TENSOR = -1


class Subgraph:
    """A tensor is known by its index."""

    def __init__(self, model: "Model", name: str) -> None:
        self.model, self.index = model, len(model.table.subgraphs)
        self.table = schema.SubGraphT(name=name, tensors=[], operators=[], inputs=[], outputs=[])
        model.table.subgraphs.append(self.table)

    def tensor(self, name: str, shape: Sequence[Any], dtype: torch.dtype, data: torch.Tensor | None = None) -> int:
        stored = getattr(schema.TensorType, _TYPES[dtype])
        buffer = 0 if data is None else self.model.buffer(data)
        self.table.tensors.append(schema.TensorT(name=name, shape=[*shape], type=stored, buffer=buffer, hasRank=True))
        return len(self.table.tensors) - 1

    def quantized(self, tensor: int, scales: Sequence[float], zero_point: int = 0, axis: int = 0) -> int:
        self.table.tensors[tensor].quantization = schema.QuantizationParametersT(
            scale=np.array(scales, np.float32), zeroPoint=np.full(len(scales), zero_point), quantizedDimension=axis
        )
        return tensor

    def int4_blocks(self, codes: torch.Tensor, scales: torch.Tensor) -> int:
        """A matrix from the bytes and the scales of its groups, which are both [rows, groups, ...]."""
        rows, groups, size = codes.shape[0], codes.shape[1], 2 * codes.shape[2:].numel()
        blocks = schema.BlockwiseQuantizationT(
            self.tensor("scales", (rows, groups), scales.dtype, scales), NO_TENSOR, size
        )
        tensor = self.tensor("int4", (rows, groups * size), codes.dtype, codes)
        self.table.tensors[tensor].type = schema.TensorType.INT4
        self.table.tensors[tensor].quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=blocks
        )
        return tensor

    def zero_point(self, tensor: int) -> int:
        parameters = self.table.tensors[tensor].quantization
        return 0 if parameters is None else int(parameters.zeroPoint[0])

    def op(self, name: str, inputs: Sequence[int], outputs: Sequence[int], options: Mapping[str, Any] = {}) -> None:
        known = (self.table.tensors[index].quantization for index in inputs if index != NO_TENSOR)
        per_channel = any(parameters and (parameters.details or len(parameters.scale) > 1) for parameters in known)
        version = (_PER_CHANNEL_VERSIONS if per_channel else _FIRST_VERSIONS).get(name, 1)
        op = schema.OperatorT(opcodeIndex=self.model.code(name, version), inputs=[*inputs], outputs=[*outputs])
        if name in _OPTIONS:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{_OPTIONS[name]}Options")
            op.builtinOptions = getattr(schema, f"{_OPTIONS[name]}OptionsT")(**options)
        self.table.operators.append(op)


class Model:
    def __init__(self) -> None:
        self.table = schema.ModelT(version=3, description="hf2mlir", subgraphs=[], buffers=[schema.BufferT()])
        self._codes: dict[tuple[str, int], int] = {}
        self._buffers: dict[Any, tuple[int, torch.Tensor]] = {}

    def code(self, name: str, version: int) -> int:
        return self._codes.setdefault((name, version), len(self._codes))

    def buffer(self, data: torch.Tensor) -> int:
        """Tensors that show the same memory share a buffer."""
        is_small = data.nbytes <= _LARGEST_INLINE
        key: Any = bytes(raw_bytes(data)) if is_small else identity(data)
        if key not in self._buffers:
            self._buffers[key] = len(self.table.buffers), data
            # A weight's place is known only once the tables are packed.
            inline = schema.BufferT(data=np.frombuffer(key or bytes(4), np.uint8)) if is_small else None
            self.table.buffers.append(inline or schema.BufferT(offset=1, size=data.nbytes))
        return self._buffers[key][0]

    def write(self, path: Path, name: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """The first subgraph gets a signature with these names. Weights are read one at a time."""
        main = self.table.subgraphs[0]
        sides = [
            [schema.TensorMapT(name=each, tensorIndex=index) for each, index in zip(*pair, strict=True)]
            for pair in ((inputs, main.inputs), (outputs, main.outputs))
        ]
        self.table.signatureDefs = [schema.SignatureDefT(inputs=sides[0], outputs=sides[1], signatureKey=name)]
        numbers = [(getattr(schema.BuiltinOperator, op), version) for op, version in self._codes]
        self.table.operatorCodes = [
            schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number, version=version)
            for number, version in numbers
        ]
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), file_identifier=b"TFL3")
        tables = builder.Output()
        packed = schema.Model.GetRootAs(tables)
        with path.open("wb") as file:
            file.seek(len(tables))
            for index, data in self._buffers.values():
                if data.nbytes > _LARGEST_INLINE:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    _set_offset(tables, packed.Buffers(index), file.tell())
                    file.write(raw_bytes(data))
            file.write(bytes(_ALIGNMENT))  # XNNPACK may read a little past a weight's end
            file.seek(0)
            file.write(tables)


def _set_offset(tables: bytearray, buffer: Any, offset: int) -> None:
    """The generated code has no setters. `offset` is the second field of the table `Buffer`."""
    struct.pack_into("<Q", tables, buffer._tab.Pos + buffer._tab.Offset(6), offset)
