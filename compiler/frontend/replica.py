"""A stand-in for the user's model, so that converting never changes the model itself."""

import types
from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch


def eval_replica(model: torch.nn.Module) -> torch.nn.Module:
    """A copy in eval mode that shares the parameters, but has its own modules, flags and buffers.

    `copy.deepcopy` would repack quantized weights, and fails on attributes such as locks and non-leaf tensors.
    """
    memo: dict[int, Any] = {}
    for buffer in model.buffers():
        memo[id(buffer)] = _tensor_copy(buffer.detach(), memo)
    for module in model.modules():
        if module.training and type(module).train is not torch.nn.Module.train:
            # Such a module may rewrite its weights on leaving training, as LoRA layers do.
            for parameter in module.parameters(recurse=False):
                memo[id(parameter)] = torch.nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    replica = _copy(model, memo)
    for module in replica.modules():
        if isinstance(module, torch.fx.GraphModule):
            # Exported graphs replace these two with functions that raise.
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
    replica.eval()
    return replica


def _tensor_copy(x: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    """The copies of tensors that share memory do so too, so that a write into one still shows in the others."""
    if type(x) is not torch.Tensor or x.is_quantized or x.layout != torch.strided or x.is_conj():
        return x.clone()
    if id(storage := x.untyped_storage()) not in memo:
        memo[id(storage)] = storage.clone()
    return x.new_empty(0).set_(memo[id(storage)], x.storage_offset(), x.shape, x.stride())


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.nn.Module):
        module = memo[id(value)] = object.__new__(type(value))
        vars(module).update({name: _copy(attribute, memo) for name, attribute in vars(value).items()})
        return module
    if type(value) is torch.Tensor and value.is_leaf:  # a plain attribute, which `forward` may write to
        return memo.setdefault(id(value), _tensor_copy(value, memo))
    if type(value) is np.ndarray:
        return memo.setdefault(id(value), value.copy())
    if type(value) is deque:
        return memo.setdefault(id(value), deque((_copy(item, memo) for item in value), value.maxlen))
    if type(value) in (dict, OrderedDict):
        mapping = memo[id(value)] = type(value)()
        mapping.update({key: _copy(item, memo) for key, item in value.items()})
        return mapping
    if type(value) is list:
        items = memo[id(value)] = []
        items.extend(_copy(item, memo) for item in value)
        return items
    if type(value) in (tuple, set):
        return type(value)(_copy(item, memo) for item in value)
    if isinstance(value, types.MethodType) and isinstance(value.__self__, torch.nn.Module):
        return types.MethodType(value.__func__, _copy(value.__self__, memo))
    return value
