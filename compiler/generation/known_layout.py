"""Tracing an image encoder for one layout of a picture: what follows from that layout is computed at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compiler.graph.torch_internals import is_traced, outside_the_trace
from compiler.graph.trees import leaves, map_leaves

# With a float type, these make a tensor that the model goes on to fill with its features.
_BLANKS = ("zeros", "ones", "empty", "full")
_SPLITS = (torch.split, torch.Tensor.split, torch.split_with_sizes, torch.Tensor.split_with_sizes)
_REPEATS = (torch.repeat_interleave, torch.Tensor.repeat_interleave)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class KnownLayout(TorchFunctionMode):
    """Real tensors, such as a picture's grid, stay real through the trace, so that sizes may depend on them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _with_plain_slices(args), kwargs or {}
        if not any(map(is_traced, leaves((args, kwargs)))):
            with outside_the_trace():
                result = func(*args, **kwargs)
            is_blank = getattr(func, "__name__", "").removeprefix("new_").removesuffix("_like") in _BLANKS
            if not (is_blank and result.is_floating_point()):
                return result
        with outside_the_trace():
            func, args, kwargs = _with_static_sizes(func, args, kwargs)
        return func(*args, **kwargs)


def _is_known(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and not is_traced(leaf)


def _as_number(leaf: Any) -> Any:
    if _is_known(leaf) and not leaf.ndim and not leaf.is_floating_point() and leaf.dtype != torch.bool:
        with outside_the_trace():
            return leaf.item()
    return leaf


def _with_plain_slices(args: Any) -> Any:
    def plain(leaf: Any) -> Any:
        return slice(*map(_as_number, (leaf.start, leaf.stop, leaf.step))) if isinstance(leaf, slice) else leaf

    return map_leaves(plain, args)


def _with_static_sizes(func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    """The same call, in a form whose result has sizes that the trace knows."""
    first, rest = args[:1] if args and isinstance(args[0], torch.Tensor) else (), list(args)
    rest, kwargs = map_leaves(_as_number, (rest[len(first) :], kwargs))
    if func in _SPLITS and _is_known(rest[0]):
        rest[0] = rest[0].tolist()
    elif func in _REPEATS and rest and _is_known(rest[0]) and (axis := kwargs.get("dim", [*rest, None][1])) is not None:
        return torch.index_select, (*first, axis, torch.arange(args[0].shape[axis]).repeat_interleave(rest[0])), {}
    elif func in _INDEXING:
        parts = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
        found = [x.nonzero(as_tuple=True) if _is_known(x) and x.dtype == torch.bool else (x,) for x in parts]
        rest[0] = tuple(index for each in found for index in each)
    # The trace keeps a real tensor itself, which the model may yet write to.
    args, kwargs = map_leaves(lambda x: x.clone() if _is_known(x) else x, ((*first, *rest), kwargs))
    return func, args, kwargs
