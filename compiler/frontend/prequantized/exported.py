"""Graphs that were exported after quantization: by torchao's `quantize_`, or in PT2E's reference form."""

from collections.abc import Callable
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.formats.base import QuantizedTensor, format_of
from compiler.frontend.prequantized.torchao_tensors import is_torchao_tensor
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.torch_internals import aten, quantized
from compiler.graph.trees import leaves
from compiler.spec.recipes import Dtype, Granularity, Scheme

_PRODUCTS = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.mm, aten.matmul)
_CASTS = (aten.to, aten._to_copy)
_EXACT_FOR_BYTES = (torch.int16, torch.int32, torch.float32)


def has_exported_quantization(module: torch.nn.Module) -> bool:
    if not isinstance(module, torch.fx.GraphModule):
        return False
    is_reference_form = any(node.target is torch.ops.higher_order.out_dtype for node in module.graph.nodes)
    return is_reference_form or any(map(is_torchao_tensor, module.parameters()))


class _InnerTensors(torch.nn.Module):
    """What one of torchao's tensors is made of, as buffers that `torch.export` can see."""

    def __init__(self, tensor: Any, label: str) -> None:
        super().__init__()
        self.label, self.training = label, False
        for name in tensor.__tensor_flatten__()[0]:
            self.register_buffer(name, getattr(tensor, name).detach())


def open_subclasses(graph: torch.nn.Module) -> None:
    """An exported graph computes on the inner tensors itself, so the subclasses only have to hand those out."""
    for path, module in list(graph.named_modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if is_torchao_tensor(parameter):
                delattr(module, name)
                module.add_module(name, _InnerTensors(parameter, f"{path}.{name}".lstrip(".")))


class ExportedOps(torch.overrides.TorchFunctionMode):
    """Runs the ops that only such graphs have as ops that can be captured."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.higher_order.out_dtype:
            return _with_result_type(*args)
        if str(func) == "export.access_subclass_inner_tensor.default":
            return getattr(*args)
        if whole := next((leaf for leaf in leaves(args) if isinstance(leaf, _InnerTensors)), None):
            raise UnsupportedError(f"the exported graph gives {whole.label} to {func}. Convert the module itself.")
        ours = _AFFINE_OPS[str(func)](*args, **kwargs) if str(func) in _AFFINE_OPS else None
        return func(*args, **kwargs) if ours is None else ours


def _with_result_type(op: Any, dtype: torch.dtype, *args: Any) -> torch.Tensor:
    """A product of integers goes through float32, where lowering finds the bytes behind its operands."""
    if op.overloadpacket in _PRODUCTS:
        return op(*(x.float() if torch.is_tensor(x) else x for x in args)).to(dtype)
    return op(*(x.to(torch.promote_types(x.dtype, dtype)) if torch.is_tensor(x) else x for x in args)).to(dtype)


def _quantized_tokens(
    x: torch.Tensor,
    block: list[int],
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    output_dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> torch.Tensor | None:
    """Quantizes `x` with the op that verification knows to be a rounding.

    None unless each token, or the whole, has one scale.
    """
    if output_dtype != torch.int8 or x.dtype != torch.float32 or block[-1] != x.shape[-1]:
        return None
    if scales.numel() not in (1, x.shape[:-1].numel()) or (zeros is not None and zeros.is_floating_point()):
        return None
    zeros, shape = torch.zeros_like(scales) if zeros is None else zeros, (*x.shape[:-1], 1)
    parameters = (part.reshape(shape) if part.numel() > 1 else part.flatten().expand(shape) for part in (scales, zeros))
    limits = -128 if quant_min is None else quant_min, 127 if quant_max is None else quant_max
    return quantized.quantize_per_token(x, *parameters, *limits, torch.int8)


def _dequantized_weight(
    values: torch.Tensor,
    block: list[int],
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    _: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> torch.Tensor | None:
    """Dequantizes a weight through our own format, which stores four bits two to a byte.

    Gives None unless the weight is a matrix with groups along its rows.
    """
    if values.dtype != torch.int8 or len(block) != 2 or block[0] != 1 or block[1] == 1:
        return None
    if zeros is not None and zeros.is_floating_point():
        return None
    is_int4 = quant_min is not None and quant_max is not None and quant_min >= -8 and quant_max <= 7
    scheme = Scheme(Dtype.INT4 if is_int4 else Dtype.INT8, Granularity.GROUP, block[1])
    stored = QuantizedTensor(scheme, values, scales.reshape(len(values), -1))
    if zeros is not None:
        stored.zeros = zeros.reshape(len(values), -1).to(torch.int8 if is_int4 else torch.int16)
    return format_of(scheme).dequantize(stored).to(output_dtype)


_AFFINE_OPS: dict[str, Callable[..., torch.Tensor | None]] = {
    "torchao.quantize_affine.default": _quantized_tokens,
    "torchao.dequantize_affine.default": _dequantized_weight,
}


def recognize_dequantization(graph: Graph) -> None:
    """Where a product's operand is `(int8 - zero point) * scale` in plain arithmetic, make that a dequantization."""
    producers, replacements = graph.producers(), dict[Node, Node]()
    for node in graph.nodes:
        for ref in node.args[:2] if node.op.overloadpacket in _PRODUCTS else ():
            if ref.dtype == torch.float32 and (found := _affine(ref, producers)):
                args = *found, -128, 127, torch.int8
                op = quantized.dequantize_per_tensor.default
                replacements[producers[ref]] = Node(op, args, {}, [ref], producers[ref].origin)
    if replacements:
        graph.nodes = [replacements.get(node, node) for node in graph.nodes]
        graph.prune()


def _affine(ref: Ref, producers: dict[Ref, Node]) -> tuple[Ref, float, int] | None:
    """The int8 tensor, the scale and the zero point that give `ref`, if the ops that make it are of that form."""
    if ref.dtype == torch.int8:
        return ref, 1.0, 0
    node = producers.get(ref)
    if node is None or ref.dtype not in _EXACT_FOR_BYTES:
        return None
    family = node.op.overloadpacket
    if family not in (*_CASTS, aten.sub, aten.mul) or not isinstance(node.args[0], Ref):
        return None
    if (found := _affine(node.args[0], producers)) is None:
        return None
    values, scale, zero = found
    if family in _CASTS:
        return found if scale == 1 or ref.dtype == torch.float32 else None
    number = node.args[1]
    if family is aten.mul:
        return (values, number, zero) if scale == 1 and isinstance(number, float) and number > 0 else None
    is_zero_point = isinstance(number, int) and -128 <= number <= 127 and node.kwargs.get("alpha", 1) == 1
    return (values, scale, number) if is_zero_point and (scale, zero) == (1, 0) and values is not node.args[0] else None
