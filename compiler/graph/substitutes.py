"""What `torch.export` cannot follow, in terms of what it can: truth tests, sparse tensors and gradients."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from compiler.errors import UnsupportedError
from compiler.graph.program import Outputs, Program
from compiler.graph.torch_internals import aten, attribute_tables, registered_decompositions

Tensor = torch.Tensor

_MAX_DENSE_ELEMENTS = 1 << 26


def _all(x: Tensor) -> Tensor:
    return x.logical_not().any().logical_not()


def _allclose(x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    return bool(_all(torch.isclose(x, other, *args, **kwargs)))


def _require_small(shape: Sequence[int]) -> None:
    if all(isinstance(size, int) for size in shape) and torch.Size(shape).numel() > _MAX_DENSE_ELEMENTS:
        raise UnsupportedError(
            f"a sparse tensor of shape {list(shape)} is too large: programs hold it dense, in at most "
            f"{_MAX_DENSE_ELEMENTS} elements.\nKeep its indices and values as tensors, and multiply with index_add."
        )


def _from_coordinates(indices: Any, values: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    if size is None:
        raise UnsupportedError("a sparse tensor's size depends on its indices.\nGive sparse_coo_tensor its `size`.")
    _require_small(size)
    values = torch.as_tensor(values, dtype=options.get("dtype"))
    return values.new_zeros(size).index_put(torch.as_tensor(indices).unbind(), values, accumulate=True)


def _needs_entries(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise UnsupportedError(
            f"`{name}` needs to know which entries a sparse tensor stores, and programs hold it dense.\n"
            "Keep its indices and values as tensors of their own, and compute with those."
        )

    return refuse


def _sparse_product(x: Tensor, y: Tensor, reduce: str = "sum") -> Tensor:
    return x @ y if reduce == "sum" else _needs_entries(f"sparse.mm(reduce={reduce!r})")()


_OF_ENTRIES = (
    "values", "_values", "indices", "_indices", "crow_indices", "col_indices", "_nnz", "sparse_mask",
    "_sparse_softmax", "_sparse_log_softmax", "sparse_sampled_addmm", "sparse_csr_tensor",
)  # fmt: skip
_KEPT_WHOLE = (aten.silu_backward.default, aten.mish_backward.default)

# By the name of a function of PyTorch, what a trace calls in its place.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "allclose": _allclose,
    "equal": lambda x, other: x.shape == other.shape and bool(_all(x == other)),
    "_assert_async": lambda x, message="": aten._assert_scalar(x.bool().item(), message),
    "_is_all_true": _all,
    "_is_any_true": torch.any,
    "sparse_coo_tensor": _from_coordinates,
    "_sparse_mm": _sparse_product,
    "_sparse_addmm": torch.addmm,
    "_sparse_sum": torch.sum,
    **dict.fromkeys(("coalesce", "to_dense", "to_sparse", "to_sparse_coo", "to_sparse_csr"), lambda x, *_, **__: x),
    **{name: _needs_entries(name) for name in _OF_ENTRIES},
    # Export keeps these whole, even when it is given their decompositions.
    **{op.overloadpacket.__name__: body for op, body in registered_decompositions(_KEPT_WHOLE).items()},
}


@contextlib.contextmanager
def sparse_as_dense(module: torch.nn.Module) -> Iterator[None]:
    """A context in which the module's sparse parameters, buffers and attributes are dense."""
    with contextlib.ExitStack() as stack:
        for table in (table for part in module.modules() for table in attribute_tables(part)):
            for name, x in list(table.items()):
                if isinstance(x, Tensor) and x.layout != torch.strided:
                    _require_small(x.shape)
                    dense = x.detach().to_dense()
                    kept = torch.nn.Parameter(dense) if isinstance(x, torch.nn.Parameter) else dense
                    stack.enter_context(mock.patch.dict(table, {name: kept}))
        yield


class GradientWatch(TorchFunctionMode):
    """Notes which functions take gradients. `backward` is refused before it runs, since it writes to the parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            self.called.add(func.__name__)
            self.refuse_backward()
        return func(*args, **kwargs or {})

    def refuse_backward(self) -> None:
        if "backward" in self.called:
            raise UnsupportedError(
                "the model calls `backward` inside `forward`, which adds to gradients that outlast the call.\n"
                "Use torch.autograd.grad, which returns them."
            )


def takes_gradients(program: Program) -> bool:
    with contextlib.suppress(Exception), torch.no_grad(), GradientWatch() as watch:  # the trace has its own error
        program.module(*program.example)
    watch.refuse_backward()
    return bool(watch.called)


class _Recorded(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Outputs:
        return self.model(*inputs)


def with_gradients_spelled_out(program: Program) -> Program:
    """The same program as plain ops, those of the backward pass among them, recorded from one real call."""
    remedy = "Write the gradient with ordinary ops, or convert a model of fixed sizes with no branch on a value."
    if program.symbolic_axes:
        raise UnsupportedError(f"the model takes a gradient inside `forward`, which needs fixed sizes.\n{remedy}")
    try:
        with torch.no_grad():
            recorded = make_fx(program.module, tracing_mode="fake", _allow_non_fake_inputs=True)(*program.example)
    except Exception as error:  # a model's code may fail in any way without real values
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UnsupportedError(f"the gradient inside `forward` cannot be recorded: {reason}\n{remedy}") from error
    return replace(program, module=_Recorded(recorded))
