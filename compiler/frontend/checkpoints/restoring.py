"""Undoing what a call does to its model, so that every call meets the model as it was loaded.

BigBird, for one, switches itself to full attention for good when it is given a short text.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from compiler.graph.torch_internals import write_count


def restore_after_each_call(model: torch.nn.Module) -> None:
    """Attributes, sub-modules and settings that a call of `model` replaces are put back when it returns or fails."""
    calls: list[_Snapshot] = []
    model.register_forward_pre_hook(lambda called, _: calls.append(_Snapshot(called)), prepend=True)
    model.register_forward_hook(lambda *_: calls.pop().restore(), always_call=True)


class _Snapshot:
    def __init__(self, model: torch.nn.Module) -> None:
        self.contents = [(container, container.copy()) for container in _containers(model)]
        self.writes = [(parameter, write_count(parameter)) for parameter in model.parameters()]

    def restore(self) -> None:
        # A model that prepares its weights in place, as RWKV does, must remember that it has done so.
        if any(write_count(parameter) != count for parameter, count in self.writes):
            return
        for container, content in self.contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _containers(model: torch.nn.Module) -> Iterator[Any]:
    """The attributes of each module and config, and those of a module's attributes that are collections."""
    configs = {}
    for module in model.modules():
        yield vars(module)
        for value in vars(module).values():
            if type(value) in (dict, OrderedDict, list, set):
                yield value
            elif isinstance(value, PreTrainedConfig):
                configs[id(value)] = vars(value)
    yield from configs.values()
