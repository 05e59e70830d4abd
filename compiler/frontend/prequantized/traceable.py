"""A copy of a quantized model that `torch.export` can trace."""

import functools
from dataclasses import replace
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.frontend.prequantized import exported, packed, quantizers, torchao_tensors
from compiler.frontend.prequantized.emulation import Emulation
from compiler.frontend.prequantized.weights import install
from compiler.frontend.replica import eval_replica
from compiler.graph.ir import leaves
from compiler.graph.program import Inputs, Program
from compiler.graph.tracing import module_path

Module = torch.nn.Module


def traceable(program: Program) -> Program:
    """The program itself, if nothing in it is quantized by modules."""
    modules = dict(program.module.named_modules())
    fakes = {module_path(path): module for path, module in modules.items() if quantizers.is_fake_quantize(module)}
    eager = any(map(packed.is_eager_quantized, modules.values()))
    subclassed = any(map(torchao_tensors.is_torchao_tensor, program.module.parameters()))
    graphs = [path for path, module in modules.items() if exported.has_exported_quantization(module)]
    if not (fakes or eager or subclassed or graphs or any(map(quantizers.has_amax, modules.values()))):
        return program
    if any(tensor.is_quantized for tensor in program.example):
        raise UnsupportedError("an input is a quantized tensor. Begin the model with a QuantStub, and pass floats.")
    quantizers.freeze_observers(fakes)
    copy = eval_replica(program.module)
    _replace_quantizers(copy, program.example)
    for path in graphs:
        _adapt_exported(copy.get_submodule(path))
    _replace_subclasses(copy)
    if eager:
        _unpack(copy)
        _emulate(copy)
    return replace(program, module=copy)


def _adapt_exported(graph: Module) -> None:
    exported.open_subclasses(graph)
    forward = graph.forward

    @functools.wraps(forward)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        with exported.ExportedOps():
            return forward(*args, **kwargs)

    graph.forward = adapted


def _replace_subclasses(model: Module) -> None:
    for path, module in list(model.named_modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if torchao_tensors.is_torchao_tensor(parameter):
                label = module_path(f"{path}.{name}")
                if not install(module, name, torchao_tensors.from_memory(parameter, label), parameter.dtype):
                    raise UnsupportedError(
                        f"{label} has torchao quantize its input, which is only supported in a plain nn.Linear, "
                        f"not in a {type(module).__name__}. Give that module a weight-only config."
                    )


def _replace_quantizers(model: Module, example: Inputs) -> None:
    forwards = {m: quantizers.amax_forward(m, shape) for m, shape in _amax_input_shapes(model, example).items()}
    forwards |= {m: quantizers.fake_quantize_forward(m) for m in model.modules() if quantizers.is_fake_quantize(m)}
    for module, forward in forwards.items():
        if forward is not None:  # otherwise it is traced as it is
            module.forward = forward


def _amax_input_shapes(model: Module, example: Inputs) -> dict[Module, torch.Size]:
    shapes: dict[Module, torch.Size] = {}

    def record(module: Module, args: tuple[Any, ...]) -> None:
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            shapes[module] = args[0].shape

    hooks = [module.register_forward_pre_hook(record) for module in model.modules() if quantizers.has_amax(module)]
    if hooks:
        with torch.no_grad():
            model(*example)
    for hook in hooks:
        hook.remove()
    return shapes


def _unpack(model: Module) -> None:
    refused: dict[str, str] = {}
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if packed.is_eager_quantized(module) and not packed.unpack_in_place(module):
            owners = [other for other in modules if f"{path}.".startswith(f"{other}.")]
            owner = next(other for other in owners if packed.is_eager_quantized(modules[other]))
            refused[module_path(owner) or "the top module"] = type(modules[owner]).__name__
    if refused:
        listed = ", ".join(f"{kind} in {path}" for path, kind in refused.items())
        raise UnsupportedError(f"these quantized modules are not supported: {listed}. Leave them in float.")


def _emulate(model: Module) -> None:
    forward = model.forward

    @functools.wraps(forward)
    def emulated(*args: Any) -> Any:
        with Emulation() as emulation:
            outputs = forward(*args)
        if any(tensor in emulation.all_qparams for tensor in leaves(outputs)):
            raise UnsupportedError("an output is a quantized tensor. End the model with a DeQuantStub.")
        return outputs

    model.forward = emulated
