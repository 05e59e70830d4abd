"""Every private PyTorch name that the graph, its passes and its lowering rely on."""

import contextlib
import functools
import itertools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import sympy
import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed ops
from torch._decomp import get_decompositions
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._export import non_strict_utils
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._library.custom_ops import OPDEFS
from torch._library.fake_impl import FakeImplCtx
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy import functions as size_functions

from compiler.graph.trees import leaves

Op = OpOverload
OpFamily = OpOverloadPacket
DispatchMode = TorchDispatchMode

aten = torch.ops.aten
quantized = torch.ops.quantized_decomposed

TRACED_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A context in which a tensor that `vmap` has made a scalar can be an index.
indexing_under_vmap = TransformGetItemToIndex

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SYMBOLIC_SHAPES = os.path.join(_TORCH, "fx", "experimental")
_LARGEST_DENOMINATOR = 100_000
_HIDDEN_VIEWS = (aten.type_as, aten._unsafe_view, aten.unsafe_split, aten.unsafe_chunk, aten.unsafe_split_with_sizes)


def needed_a_value(error: BaseException | None) -> bool:
    """Whether a trace failed because Python needed a value that only a real tensor has."""
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return True
    return error is not None and needed_a_value(error.__cause__ or error.__context__)


def when_a_size_is_fixed(notify: Callable[[], None]) -> Any:
    """A context in which tracing says so at once. By itself, export reports a fixed size only at the end."""
    replace = ShapeEnv._set_replacement

    def watched(sizes: ShapeEnv, size: sympy.Symbol, value: sympy.Expr, reason: str) -> None:
        replace(sizes, size, value, reason)
        if value.is_number and size in sizes.backed_var_to_val:
            notify()

    return mock.patch.object(ShapeEnv, "_set_replacement", watched)


def when_python_needs_a_value(
    value_of: Callable[[sympy.Basic], sympy.Basic], notify: Callable[[sympy.Basic], None]
) -> Any:
    """A context in which a trace goes on with `value_of` an expression, and reports what that assumes."""
    evaluate = ShapeEnv.evaluate_expr

    def answered(sizes: ShapeEnv, expression: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        try:
            return evaluate(sizes, expression, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            value = value_of(expression).xreplace(sizes.backed_var_to_val)
            if value.free_symbols:
                raise
        holds = _having_value(expression, value)
        floats = (sympy.Float, size_functions.ToFloat, size_functions.IntTrueDiv)
        if holds.has(*floats) or not all(number.is_integer for number in holds.free_symbols):
            # Export would drop this assertion, and then the numbers that only it used. One that always holds stays.
            for number in holds.free_symbols - set(sizes.backed_var_to_val):
                sizes.guard_or_defer_runtime_assert((number < 1) | (number > 0), "keeps the number")
        else:
            sizes.guard_or_defer_runtime_assert(holds, "as traced")
        notify(holds)
        return value

    return mock.patch.object(ShapeEnv, "evaluate_expr", answered)


def _python_caller() -> str | None:
    """The file that is turning a traced number into a Python one, if it is not one of PyTorch's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    outside = itertools.dropwhile(lambda file: file == __file__ or file.startswith(_SYMBOLIC_SHAPES), files)
    if next(outside, None) != torch.__file__:  # where `SymBool` is
        return None
    caller = next(file for file in outside if file not in (torch.__file__, non_strict_utils.__file__))  # its `max`
    return None if caller.startswith(_TORCH) else caller


def when_python_branches(notify: Callable[[sympy.Basic, str], None]) -> Any:
    """A context that reports each condition that a file's code asks of traced numbers, in the form that holds.

    The trace's guards lack those that follow from taking every size to be at least 2.
    """
    evaluate = ShapeEnv.evaluate_expr

    def watched(sizes: ShapeEnv, expression: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        value = evaluate(sizes, expression, *args, **kwargs)
        if expression.free_symbols and (file := _python_caller()):
            notify(_having_value(expression, value), file)
        return value

    return mock.patch.object(ShapeEnv, "evaluate_expr", watched)


@contextlib.contextmanager
def when_a_call_fails(
    notify: Callable[[Exception, str], None], replacements: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """A context that reports each error that reaches the traced model, with the name of the function that raised it.

    A function whose name is in `replacements` is not called: its replacement is.
    """
    handlers = non_strict_utils._NonStrictTorchFunctionHandler
    override, evaluate = handlers._override, ShapeEnv.evaluate_expr

    def watched_call(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        function, args, kwargs = override(handler, replacements.get(name, function), args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                notify(error, name)
                raise

        return call, args, kwargs

    def watched_number(sizes: ShapeEnv, *args: Any, **kwargs: Any) -> sympy.Basic:
        try:
            return evaluate(sizes, *args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            if _python_caller():
                notify(error, "")
            raise

    with (
        mock.patch.object(handlers, "_override", watched_call),
        mock.patch.object(ShapeEnv, "evaluate_expr", watched_number),
    ):
        yield


def _having_value(expression: sympy.Basic, value: sympy.Basic) -> sympy.Basic:
    if value is sympy.true or value is sympy.false:
        return expression if value else sympy.Not(expression)
    return sympy.Eq(expression, value)


def current_tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def traced_expressions(number: Any) -> list[sympy.Basic]:
    """A traced number as it was made, and as what the trace has since found it to be."""
    return [number.node._expr, number.node.expr] if isinstance(number, TRACED_NUMBERS) else []


def _sizes_of(exported: torch.export.ExportedProgram) -> Any:
    values = (node.meta.get("val") for node in exported.graph.nodes)
    return next(x.fake_mode.shape_env for x in values if isinstance(x, FakeTensor))


def size_guards(exported: torch.export.ExportedProgram) -> list[sympy.Basic]:
    """What the trace assumed of its inputs' sizes."""
    return [guard.expr for guard in _sizes_of(exported).guards]


def as_finally_traced(condition: sympy.Basic, exported: torch.export.ExportedProgram) -> sympy.Basic:
    """The condition in plain sympy, over the symbols that the trace ended with."""
    return _plain(_sizes_of(exported).replace(condition))


def finite_range(values: Any) -> tuple[int | None, int | None]:
    """One of an exported program's `range_constraints`."""
    ends = (values.lower, values.upper) if values is not None else (None, None)
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in ends)
    return low, high


def dim_name(size: Any) -> str:
    """The name of the `Dim` that an input's size was exported with, where the program still knows it."""
    sizes = size.node.shape_env
    sources = sizes.var_to_sources.get(size.node.expr, ())
    return next(filter(None, (sizes.source_name_to_debug_name.get(source.name) for source in sources)), "")


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold the module's own parameters, buffers and other attributes."""
    return [module._parameters, module._buffers, vars(module)]


def replacing_kernel(name: str, replacement: Callable[..., Any]) -> Any:
    """A context in which `torch.nn` calls `replacement(the original, *args)` in place of a built-in function."""
    return mock.patch.object(torch._VF, name, functools.partial(replacement, getattr(torch._VF, name)))


@contextlib.contextmanager
def traced_as(op: Op, function: Callable[..., Any]) -> Iterator[None]:
    """A trace keeps the op, and finds its result's shape with `function`."""
    op._dispatch_cache.clear()
    try:
        with mock.patch.dict(op.py_kernels, {torch.DispatchKey.CompositeImplicitAutograd: function}):
            yield
    finally:
        op._dispatch_cache.clear()


def scanning_over_constants() -> Any:
    """A context in which the function of a `scan` may use a real tensor, which PyTorch's own copy of it fails on."""
    return mock.patch("torch._dynamo.utils.clone_input", lambda x, dtype=None: x.clone().to(dtype))


def counting_from_zero() -> Any:
    """A context in which the size of a custom op's result may be 0 or 1, which `nms` leaves out by mistake."""
    return mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size)


def skipping_idle_casts() -> Any:
    """A context in which `forward` may cast a layer to the dtype that it has, which a trace's parameters fail on."""
    convert = torch.nn.Module._apply

    def unless_idle(module: torch.nn.Module, cast: Callable[[Any], Any], recurse: bool = True) -> torch.nn.Module:
        tensors = [*module.parameters(recurse), *module.buffers(recurse)]
        return module if all(cast(x).dtype == x.dtype for x in tensors) else convert(module, cast, recurse)

    return mock.patch.object(torch.nn.Module, "_apply", unless_idle)


def python_kernel(op: Op) -> Callable[..., Any] | None:
    """The body of an op that was defined in Python."""
    if (definition := OPDEFS.get(op._schema.name)) is not None:
        return definition._init_fn
    keys = (torch.DispatchKey.CPU, torch.DispatchKey.CompositeExplicitAutograd)
    if not (op._defined_in_python and any(map(op.has_kernel_for_dispatch_key, keys))):
        return None
    return functools.partial(
        torch.library.get_kernel(op, "CPU").call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU)
    )


def op_named(name: str) -> Op:
    """The inverse of `str(op)`."""
    return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type,return-value]


def mutates(op: Op) -> bool:
    return op._schema.is_mutable


def written_operands(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if op is aten.native_batch_norm.default and args[5]:  # it updates the statistics without declaring so
        return [x for x in args[3:5] if x is not None]
    given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [x for x in leaves(written) if isinstance(x, torch.Tensor)]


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
    return _plain(sympy.sympify(size if isinstance(size, int) else size.node.expr))


def _floor_division(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """Programs divide sizes by truncating, so `-(-n // k)` becomes the quotient of a positive number."""
    return -sympy.floor((b - 1 - a) / b) if a.is_negative else sympy.floor(a / b)


def _as_ratio(a: sympy.Expr) -> sympy.Expr:
    """A size that is scaled by a float, as in an interpolation, is computed in integers."""
    return a.xreplace({x: sympy.Rational(x).limit_denominator(_LARGEST_DENOMINATOR) for x in a.atoms(sympy.Float)})


def _truncated(a: sympy.Expr) -> sympy.Expr:
    down, up = sympy.floor(_as_ratio(a)), sympy.ceiling(_as_ratio(a))
    return down if a.is_nonnegative else sympy.Max(down, 0) + sympy.Min(up, 0)


def _plain(expression: sympy.Basic) -> sympy.Basic:
    plain: dict[Any, Callable[..., Any]] = {
        size_functions.FloorDiv: _floor_division,
        size_functions.CleanDiv: lambda a, b: sympy.floor(a / b),
        size_functions.Mod: sympy.Mod,
        size_functions.PythonMod: sympy.Mod,
        size_functions.Max: sympy.Max,
        size_functions.Min: sympy.Min,
        size_functions.ToFloat: lambda a: a,
        size_functions.IntTrueDiv: lambda a, b: a / b,
        size_functions.FloatTrueDiv: lambda a, b: a / b,
        size_functions.CeilToInt: lambda a: sympy.ceiling(_as_ratio(a)),
        size_functions.FloorToInt: lambda a: sympy.floor(_as_ratio(a)),
        size_functions.TruncToInt: _truncated,
        size_functions.FloatPow: sympy.Pow,
        size_functions.PowByNatural: sympy.Pow,
        size_functions.OpaqueUnaryFn_sqrt: sympy.sqrt,
    }
    return expression.replace(lambda e: type(e) in plain, lambda e: plain[type(e)](*e.args))


def without_storage(cls: Any, like: torch.Tensor) -> Any:
    """An instance of a tensor subclass that has the other's type and layout, and answers every op itself."""
    return cls._make_wrapper_subclass(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype)


def is_traced(leaf: object) -> bool:
    """Whether it is a tensor of the trace, which has no values."""
    return isinstance(leaf, FakeTensor)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """A context in which real tensors give real ones, and nothing is recorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tolist_seen_by_modes() -> AbstractContextManager[object]:
    """While tracing, `tolist` has an implementation of its own, which no `TorchFunctionMode` would see."""
    return mock.patch.object(FakeTensor, "tolist", torch.Tensor.tolist)
