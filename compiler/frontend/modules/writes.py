"""Which of the places that `forward` writes are state: those that the outputs of some later call are computed from."""

import io
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compiler.data.jitter import non_finite_outputs
from compiler.errors import ConversionError, UnsupportedError
from compiler.frontend.modules.dataflow import INPUT, WatchedCall, changing_shape, watched_call
from compiler.frontend.modules.memory import Memory, Place, place_name
from compiler.frontend.replica import eval_replica
from compiler.graph.program import Inputs
from compiler.graph.weights import identity, memory_of

Tensor = torch.Tensor
# The places that hold one tensor.
Aliases = tuple[Place, ...]

_MAX_NAMED_PLACES = 4
_ADVANCING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class Writes:
    state: tuple[Aliases, ...] = ()
    # Tensors that are written in place and are not state. Each call gets its own copy.
    in_place: tuple[Aliases, ...] = ()
    places: frozenset[Place] = frozenset()
    output_names: tuple[str, ...] = ()

    def covers(self, place: Place) -> bool:
        return _is_within(place, self.places)


class _WriteOnly:
    """Stands for a container that grows. A call that succeeds with it keeps a log there, and reads nothing back."""

    def append(self, *_: Any) -> None:
        pass

    extend = appendleft = add = update = __setitem__ = append

    def __bool__(self) -> bool:
        raise TypeError("the container is read")


def find_writes(module: torch.nn.Module, example: Inputs) -> Writes:
    """Refuses the state that a program cannot carry. The module is left as it was."""
    start = Memory(module)
    try:
        try:
            first = watched_call(module, example, start, {})
        except (ConversionError, MemoryError):
            raise
        except Exception as error:
            start.restore()
            if non_finite_outputs(eval_replica(module), example) is None:  # the trace says what is wrong
                return Writes()
            raise UnsupportedError(
                f"the model fails when its ops are watched for state: {error}\nPass it as an ExportedProgram."
            ) from error
        used = (place for place in start.values if place in first.read)
        if advancing := [p for p in used if isinstance(x := start.at(p), _ADVANCING) and not isinstance(x, io.IOBase)]:
            raise not_a_tensor(advancing)
        if not _remembered([first]):
            in_place = _aliases(first.in_place, start)
            return Writes((), in_place, frozenset(first.written), tuple(first.output_names))
        return _Succession(module, example, start, first).writes()
    finally:
        start.restore()


def not_a_tensor(places: Iterable[Place]) -> UnsupportedError:
    names = list(dict.fromkeys(map(place_name, places)))
    return UnsupportedError(
        f"the model keeps state between calls in the attribute {', '.join(names[:_MAX_NAMED_PLACES])}.\n"
        "Make it a tensor of a fixed shape from the start, or pass it in and return its new value."
    )


def _is_within(place: Place, others: Collection[Place]) -> bool:
    return any(place[:length] in others for length in range(1, len(place) + 1))


def _remembered(calls: list[WatchedCall]) -> list[Place]:
    """What the calls write, but for the attributes that each of them assigns before it reads them."""
    scratch = set.intersection(*(call.overwritten for call in calls)).difference(*(call.needed for call in calls))
    written = dict.fromkeys(place for call in calls for place in call.written)
    return [place for place in written if not _is_within(place, scratch)]


def _aliases(places: Collection[Place], memory: Memory) -> tuple[Aliases, ...]:
    groups: dict[Any, list[Place]] = {}
    for place, x in memory.tensors().items():
        if place in places:
            groups.setdefault(identity(x), []).append(place)
    return tuple(map(tuple, groups.values()))


class _Succession:
    """The first two calls of a module that remembers something. The second shows what it does from then on."""

    def __init__(self, module: torch.nn.Module, example: Inputs, start: Memory, first: WatchedCall) -> None:
        self.module, self.example, self.start, self.first = module, example, start, first
        self.second = self._later_call({}, blamed=_remembered([first]))
        self.calls = [first, self.second]
        self.moments = (start, first.after, self.second.after)
        self.written = _remembered(self.calls)
        # Once Python has numbers from the data, whatever it writes may come from there.
        self.sees_data = any(call.escaped & {INPUT, *self.written} for call in self.calls)

    def _later_call(self, replacements: Mapping[Place, Any], blamed: list[Place], tapes: bool = False) -> WatchedCall:
        try:
            return watched_call(self.module, self.example, self.first.after, replacements, tapes)
        except (ConversionError, MemoryError):
            raise
        except Exception as error:  # what it remembers does not fit the next call
            raise not_a_tensor(blamed) from error

    def writes(self) -> Writes:
        stand_ins = self._stand_ins()
        if stand_ins:
            self.calls.append(self._later_call(stand_ins, blamed=list(stand_ins)))
        live = self._live({*self.written, *stand_ins})
        if numbers := [place for place in stand_ins if place in live]:
            raise not_a_tensor(numbers)
        written = [place for place in self.written if not _is_within(place, stand_ins)]
        state = self._varying([place for place in written if place in live])
        for place in state:
            self._require_fixed_shape(place)
        # The rest is written once, as a table is, or to the same values each time.
        settled = [p for p in written if p not in state and (p in live or not self._is_fixed_tensor(p))]
        if settled and not self._first_call_is_like_the_next(state):
            state += filter(self._is_fixed_tensor, settled)
            if (others := [p for p in settled if p not in state]) and not self._first_call_is_like_the_next(state):
                raise not_a_tensor(others)
        in_place = self.first.in_place | self.second.in_place
        self._require_lasting_aliases(live)
        shared = _aliases(in_place, self.start)
        carried = (next((group for group in shared if p in group), (p,)) for p in self.start.values if p in state)
        return Writes(
            state=tuple(dict.fromkeys(carried)),
            in_place=tuple(group for group in shared if not set(group) & set(state)),
            places=frozenset({*self.first.written, *self.second.written, *stand_ins}),
            output_names=tuple(self.first.output_names),
        )

    def _stand_ins(self) -> dict[Place, Any]:
        """Stand-ins for the Python values that keep changing, which show whether a call reads them."""
        _, once, twice = self.moments
        stand_ins: dict[Place, Any] = {}
        for place in self.written:
            values, parent = (once.at(place), twice.at(place)), once.at(place[:-1])
            are_numbers = all(type(value) in (int, float) for value in values)
            if all(isinstance(value, Tensor) for value in values):
                continue
            if once.holds_same(twice, place) and not (are_numbers and self.sees_data):
                continue
            if are_numbers:  # in a sequence, a number may move on to its neighbours
                row = range(len(parent)) if isinstance(parent, list | deque | tuple) else place[-1:]
                numbers = {at: x for key in row if type(x := once.at(at := (*place[:-1], key))) in (int, float)}
                stand_ins |= {at: torch.tensor(x) for at, x in numbers.items()}
                continue
            enclosing = (place[:length] for length in range(len(place) - 1, 0, -1))
            container = next((at for at in enclosing if isinstance(once.at(at), list | deque | dict | set)), None)
            if container is None:
                raise not_a_tensor([place[:-1] if isinstance(parent, np.ndarray) else place])
            stand_ins[container] = _WriteOnly()
        return stand_ins

    def _sources(self, place: Place) -> set[Place]:
        return set().union(*(call.sources.get(place, ()) for call in self.calls))

    def _live(self, written: set[Place]) -> set[Place]:
        """The written places that some later call's outputs depend on. An unread counter is not one."""
        live = written & set().union(*(call.needed for call in self.calls))
        waiting = list(live)
        while waiting:
            found = (self._sources(waiting.pop()) & written) - live
            live |= found
            waiting += found
        return live

    def _varying(self, live: list[Place]) -> list[Place]:
        """The live places whose values still change after the first call."""
        _, once, twice = self.moments
        varying = {INPUT, *(place for place in live if self.sees_data or not _equal(once.at(place), twice.at(place)))}
        while found := {place for place in live if place not in varying and self._sources(place) & varying}:
            varying |= found
        return [place for place in live if place in varying]

    def _is_fixed_tensor(self, place: Place) -> bool:
        values = [moment.at(place) for moment in self.moments]
        return all(isinstance(x, Tensor) for x in values) and len({(x.shape, x.dtype) for x in values}) == 1

    def _require_fixed_shape(self, place: Place) -> None:
        if not self._is_fixed_tensor(place):
            raise changing_shape(place) if isinstance(self.start.at(place), Tensor) else not_a_tensor([place])

    def _require_lasting_aliases(self, live: set[Place]) -> None:
        """A program has no memory layout, so state that is written in place can only be shared whole, and for good."""
        shared = []
        for call, memory in zip(self.calls, self.moments[:2], strict=False):
            groups = _aliases(call.in_place & live, memory)
            if len({memory_of(memory.at(group[0])) for group in groups}) < len(groups):
                raise _shared_memory(place for group in groups for place in group)
            shared.append({group for group in groups if len(group) > 1})
        if unshared := shared[0] ^ shared[1]:
            raise _shared_memory(min(unshared, key=str))

    def _first_call_is_like_the_next(self, state: list[Place]) -> bool:
        """Whether both apply the same ops, with the same constants, to the inputs and the state."""
        varying = {INPUT, *state}

        def steps(call: WatchedCall) -> list[Any]:
            found = []
            for op, arguments in call.tape:
                if op is None or any(isinstance(x, tuple) and x[1] & varying for x in arguments):
                    found += [
                        op,
                        *((None if x[1] & varying else x[0]) if isinstance(x, tuple) else x for x in arguments),
                    ]
            return found

        first = steps(watched_call(self.module, self.example, self.start, {}, tapes=True))
        second = steps(self._later_call({}, state, tapes=True))
        return len(first) == len(second) and all(map(_equal, first, second))


def _shared_memory(places: Iterable[Place]) -> UnsupportedError:
    names = ", ".join(list(map(place_name, places))[:_MAX_NAMED_PLACES])
    return UnsupportedError(
        f"the model writes in place into state that shares its memory with other state, in {names}.\n"
        "Give each its own tensor, with clone()."
    )


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.dtype == b.dtype and torch.equal(a, b))
    return type(a) is type(b) and (isinstance(a, torch.ScriptObject) or bool(a == b))
