"""One call of a module, watched: which places it writes, and what each result is computed from."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compiler.errors import UnsupportedError
from compiler.frontend.modules.memory import Memory, Place, place_name
from compiler.graph.program import Inputs
from compiler.graph.torch_internals import DispatchMode, Op, aten, written_operands
from compiler.graph.trees import leaves, map_leaves

Tensor = torch.Tensor
# The places whose values went into a result. INPUT stands for the call's own inputs, and for random numbers.
Sources = frozenset[Place]
INPUT: Place = ("<input>",)

_SHAPE_ONLY = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_zeros)
_SHAPE_ONLY += (aten.new_ones, aten.new_full)  # type: ignore[assignment]
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_DATA: Any = Tensor.data


@dataclass
class WatchedCall:
    output_names: list[str]
    # What the module held afterwards. Tensors that the call wrote in place are in `after.values` as copies.
    after: Memory
    written: list[Place]
    in_place: set[Place]
    # The attributes of modules that the call read before it assigned them, and those that it assigned first.
    read: set[Place]
    overwritten: set[Place]
    # What the outputs and Python's own branches come from.
    needed: Sources
    # What Python has taken numbers from. A branch alone is no such thing, since the program checks it in each call.
    escaped: Sources
    # What each tensor that is held afterwards comes from.
    sources: dict[Place, Sources]
    # If asked for, each op with its arguments, and last the outputs. A tensor is paired with its sources.
    tape: list[tuple[Op | None, list[Any]]]


def watched_call(
    module: torch.nn.Module, inputs: Inputs, start: Memory, replacements: Mapping[Place, Any], tapes: bool = False
) -> WatchedCall:
    """Call the module as it was at `start`. No tensor that it holds is changed, but the caller must restore it."""
    given = start.values | dict(replacements)
    # One tensor in two places becomes two objects, so that a shift along `[zeros] * 8` shows in each of them.
    seen: set[int] = set()
    views = {}
    for place, x in given.items():
        if type(x) is Tensor:
            views[place] = x.detach() if id(x) in seen else x
            seen.add(id(x))
    start.restore({**replacements, **views})
    before = Memory(module)
    held = before.tensors()
    flow = _Dataflow(held, inputs, tapes)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _attribute_uses(before) as (read, assigned):
        torch.manual_seed(0)
        # `cond` and the loops compile their functions, which a mode would break for the trace that follows.
        with torch.compiler.set_stance("force_eager"), flow, _PythonReads(flow), DataAsOps(held):
            outputs = module(*inputs)
    after = Memory(module)
    in_place = {place for place, x in held.items() if id(_storage(x)) in flow.copies}
    written = [
        place
        for place in before.values | after.values
        if place in in_place or place in assigned or not before.holds_same(after, place)
    ]
    after.values |= {place: flow.current(x) for place, x in after.tensors().items()}
    results = [(y, flow.sources_of(y)) for y in map(flow.current, outputs.values())]
    return WatchedCall(
        output_names=list(outputs),
        after=after,
        written=written,
        in_place=in_place,
        read=read,
        overwritten=assigned - read,
        needed=flow.steering.union(flow.escaped, *(sources for _, sources in results)),
        escaped=flow.escaped,
        sources={place: flow.sources_of(x) for place, x in after.tensors().items()},
        tape=[*flow.tape, (None, results)],
    )


def _storage(x: Tensor) -> Any:
    return x.untyped_storage() if x.layout == torch.strided else x


@contextlib.contextmanager
def _attribute_uses(memory: Memory) -> Iterator[tuple[set[Place], set[Place]]]:
    """The attributes of modules that are read before any assignment, and those that are assigned."""
    read, assigned, assign = set[Place](), set[Place](), torch.nn.Module.__setattr__

    def getting(module: torch.nn.Module, name: str) -> Any:
        if (owner := memory.owners.get(id(module))) is not None and (*owner, name) not in assigned:
            read.add((*owner, name))
        return object.__getattribute__(module, name)

    def setting(module: torch.nn.Module, name: str, value: Any) -> None:
        if (owner := memory.owners.get(id(module))) is not None:
            assigned.add((*owner, name))
        assign(module, name, value)

    with mock.patch.multiple(torch.nn.Module, __getattribute__=getting, __setattr__=setting):
        yield read, assigned


class _Dataflow(DispatchMode):
    """Follows each value through the ops. A write to one of the module's own tensors goes to a copy of its storage."""

    supports_higher_order_operators = True

    def __init__(self, held: Mapping[Place, Tensor], inputs: Inputs, tapes: bool) -> None:
        super().__init__()
        self.tapes, self.tape = tapes, list[tuple[Op, list[Any]]]()
        self.steering: Sources = frozenset()
        self.escaped: Sources = frozenset()
        self.copies: dict[int, torch.UntypedStorage] = {}
        self._held = {id(storage): storage for storage in map(_storage, held.values())}
        self._sources = WeakIdKeyDictionary()
        for place, x in (*held.items(), *((INPUT, x) for x in inputs)):
            self._sources[_storage(x)] = self.sources_of(x) | {place}
        self._everything = frozenset({INPUT, *held})

    def sources_of(self, x: Tensor) -> Sources:
        return self._sources.get(_storage(x), frozenset())

    def current(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or (copy := self.copies.get(id(_storage(x)))) is None:
            return x
        return torch.empty(0, dtype=x.dtype).set_(copy, x.storage_offset(), x.shape, x.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Op):  # `cond` and the loops, whose functions may read anything
            self.steering, self.escaped = self._everything, self.escaped | {INPUT}
            return op(*map_leaves(self.current, args), **kwargs)
        targets = written_operands(op, args, kwargs)
        for storage in map(_storage, targets):
            if id(storage) in self._held and id(storage) not in self.copies:
                copy = self.copies[id(storage)] = storage.clone()
                self._sources[copy] = self._sources[storage]
        if self.copies:
            args, kwargs, targets = map_leaves(self.current, (args, kwargs, targets))
        is_overwritten = op.overloadpacket in _OVERWRITING and args[0].nbytes == _storage(args[0]).nbytes()
        used = list(leaves((args[is_overwritten or op.overloadpacket in _SHAPE_ONLY :], kwargs)))
        sources = frozenset().union(*(self.sources_of(x) for x in used if isinstance(x, Tensor)))
        if torch.Tag.nondeterministic_seeded in op.tags:
            sources |= {INPUT}
        if self.tapes:
            self.tape.append((op, [(x, self.sources_of(x)) if isinstance(x, Tensor) else x for x in used]))
        result = op(*args, **kwargs)
        if isinstance(result, bool):
            self.steering |= sources
        elif isinstance(result, int | float) or torch.Tag.dynamic_output_shape in op.tags:
            self.escaped |= sources
        for y in leaves((result, targets)):
            if isinstance(y, Tensor):
                self._sources[_storage(y)] = sources if is_overwritten else sources | self.sources_of(y)
        return result


class _PythonReads(torch.overrides.TorchFunctionMode):
    """Notes the reads of a tensor's values that are not ops."""

    def __init__(self, flow: _Dataflow) -> None:
        super().__init__()
        self.flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(func is read for read in _TO_PYTHON):
            args = (self.flow.current(args[0]), *args[1:])
            self.flow.escaped |= self.flow.sources_of(args[0])
        return func(*args, **(kwargs or {}))


class DataAsOps(torch.overrides.TorchFunctionMode):
    """Makes `x.data = y` a write into `x`, and `x.data` a view. Neither is an op otherwise, so nothing sees them."""

    def __init__(self, held: Mapping[Place, Tensor]) -> None:
        super().__init__()
        self.places = {id(x): place for place, x in held.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not _DATA or id(args[0]) not in self.places:
            return func(*args, **(kwargs or {}))
        if len(args) == 1:
            return args[0].detach()
        x, values = args
        if (x.shape, x.dtype) != (values.shape, values.dtype):
            raise changing_shape(self.places[id(x)])
        if _storage(x) is not _storage(values) or x.stride() != values.stride():
            x.detach().copy_(values.clone())
        return None


def changing_shape(place: Place) -> UnsupportedError:
    return UnsupportedError(
        f"the model keeps state in {place_name(place)}, whose shape or type changes in a call.\n"
        "Give the tensor its full size from the start, and write into it."
    )
