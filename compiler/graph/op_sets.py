"""Kinds of ops, as sets of op families: `node.op.overloadpacket in QUANTIZE`."""

import torch

from compiler.graph.torch_internals import aten, quantized

# The graph's one op of its own: see control_flow.py.
torch.library.define("hf2mlir::while_loop", "(Tensor[] carried, Tensor[] captured) -> Tensor[]")
while_loop = torch.ops.hf2mlir.while_loop.default

PER_TENSOR = frozenset({quantized.quantize_per_tensor, quantized.dequantize_per_tensor})
PER_TOKEN = frozenset({quantized.quantize_per_token, quantized.dequantize_per_token})
PER_CHANNEL = frozenset({quantized.quantize_per_channel, quantized.dequantize_per_channel})
PER_GROUP = frozenset({quantized.quantize_per_channel_group, quantized.dequantize_per_channel_group})
QUANTIZE = frozenset({
    quantized.quantize_per_tensor, quantized.quantize_per_token,
    quantized.quantize_per_channel, quantized.quantize_per_channel_group,
})  # fmt: skip
DEQUANTIZE = (PER_TENSOR | PER_TOKEN | PER_CHANNEL | PER_GROUP) - QUANTIZE
FAKE_QUANTIZE = frozenset({
    aten.fake_quantize_per_tensor_affine, aten.fake_quantize_per_tensor_affine_cachemask,
    aten.fake_quantize_per_channel_affine, aten.fake_quantize_per_channel_affine_cachemask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
    aten._fake_quantize_learnable_per_tensor_affine, aten._fake_quantize_learnable_per_channel_affine,
})  # fmt: skip
CHOOSE_QPARAMS = frozenset({
    quantized.choose_qparams, quantized.choose_qparams_symmetric,
    quantized.choose_qparams_per_token, quantized.choose_qparams_per_token_asymmetric,
})  # fmt: skip
QUANTIZATION = QUANTIZE | DEQUANTIZE | FAKE_QUANTIZE | CHOOSE_QPARAMS
DROPOUT = frozenset({
    aten.dropout, aten.native_dropout, aten.alpha_dropout, aten.feature_dropout, aten.feature_alpha_dropout,
    aten.dropout_, aten.alpha_dropout_, aten.feature_dropout_, aten.feature_alpha_dropout_,
})  # fmt: skip
