"""Every private PyTorch name that the graph, its passes and its lowering rely on."""

import functools
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import sympy
import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed ops
from torch._decomp import get_decompositions
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy import functions as size_functions

Op = OpOverload
OpFamily = OpOverloadPacket

aten = torch.ops.aten
quantized = torch.ops.quantized_decomposed

_HIDDEN_VIEWS = (aten.type_as, aten._unsafe_view, aten.unsafe_split, aten.unsafe_chunk, aten.unsafe_split_with_sizes)


def needed_a_value(error: BaseException | None) -> bool:
    """Whether a trace failed because Python needed a value that only a real tensor has."""
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return True
    return error is not None and needed_a_value(error.__context__)


def when_a_size_is_fixed(notify: Callable[[], None]) -> Any:
    """A context in which tracing says so at once. By itself, export reports a fixed size only at the end."""
    replace = ShapeEnv._set_replacement

    def watched(sizes: ShapeEnv, size: sympy.Symbol, value: sympy.Expr, reason: str) -> None:
        replace(sizes, size, value, reason)
        if value.is_number and size in sizes.backed_var_to_val:
            notify()

    return mock.patch.object(ShapeEnv, "_set_replacement", watched)


def op_named(name: str) -> Op:
    """The inverse of `str(op)`."""
    return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type,return-value]


def mutates(op: Op) -> bool:
    return op._schema.is_mutable


def may_alias(op: Op) -> bool:
    """Whether a result can share memory with an operand. Composite ops do so without declaring it."""
    if op is aten.batch_norm.default:  # tagged only because training updates its statistics
        return False
    undeclared = torch.Tag.maybe_aliasing_or_mutating in op.tags or op.overloadpacket in _HIDDEN_VIEWS
    return undeclared or any(result.alias_info is not None for result in op._schema.returns)


def plain_region(target: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]] | None:
    """The body and operands of a `no_grad` block, or of one that turns autocast off. Neither changes a value."""
    if target is wrap_with_set_grad_enabled:
        return args[1], args[2:]
    return (args[4], args[5:]) if target is wrap_with_autocast and not args[2] else None


def complete_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every positional argument by position, defaults included, and the keyword-only ones that were given."""
    kwargs = dict(kwargs)
    positional = [parameter for parameter in op._schema.arguments if not parameter.kwarg_only]
    rest = [kwargs.pop(parameter.name, parameter.default_value) for parameter in positional[len(args) :]]
    return (*args, *rest), kwargs


def registered_decompositions(ops: Iterable[Op | OpFamily]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions of ops that its default export table leaves whole."""
    return get_decompositions(list(ops))


def size_expression(size: int | torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    """The size in plain sympy, without PyTorch's own function classes."""
    plain: dict[Any, Callable[..., Any]] = {
        size_functions.FloorDiv: lambda a, b: sympy.floor(a / b),
        size_functions.CleanDiv: lambda a, b: sympy.floor(a / b),
        size_functions.Mod: sympy.Mod,
        size_functions.PythonMod: sympy.Mod,
        size_functions.Max: sympy.Max,
        size_functions.Min: sympy.Min,
        size_functions.ToFloat: lambda a: a,
        size_functions.IntTrueDiv: lambda a, b: a / b,
        size_functions.FloatTrueDiv: lambda a, b: a / b,
        size_functions.CeilToInt: sympy.ceiling,
        size_functions.FloorToInt: sympy.floor,
    }
    expression = sympy.sympify(size if isinstance(size, int) else size.node.expr)
    return expression.replace(lambda e: type(e) in plain, lambda e: plain[type(e)](*e.args))
