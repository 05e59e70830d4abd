"""Find the first op on which a runner leaves the reference runtime, from a bundle alone.

The runner runs the program with every intermediate value as an output. The reference then computes each op from the
runner's own operands. So no difference is passed on, and a rounding that fell the other way is never blamed later.
"""

import bisect
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from compiler.common.agreement import FLOAT_FLOOR_DB, shortfall, sqnr
from compiler.runtime import mlir
from compiler.runtime.runners import Runner, open_program, runner_of
from compiler.runtime.samples import Arrays, load_array, save_sample
from compiler.runtime.stablehlo_passes import refining_to
from compiler.runtime.weights import external_weights, numpy_type
from compiler.spec.manifest import MANIFEST, Manifest, ProgramSpec
from compiler.spec.model_facts import ModelFacts
from compiler.verify.check.deviation import CERTAIN, excess, is_float, nudged
from compiler.verify.check.slicing import OpGroup, ProgramOps, Value, write_part

log = logging.getLogger("compiler")

# The most bytes of intermediate values that one program returns, on the runner and on the reference.
_RUNNER_BYTES, _REFERENCE_BYTES = 1 << 30, 1 << 27
# How far back a reproducer may reach, for a fault that needs the ops before it.
_DEPTHS = (0, 1, 2, 4, 8)
_HALF_FLOORS_DB = {"float16": 50.0, "bfloat16": 35.0}
_EXACT_DB = 200.0
# Where a program rounds activations, a few ops in a row differ by this much without a fault.
_ROUNDING_DB = 40.0

Values = dict[Value, np.ndarray]
# Runs a function in a process of its own, and gives what went wrong, if anything.
Isolate = Callable[[Callable[[], None]], str | None]
# Makes a bundle of what a function writes into an empty folder and describes, and gives the bundle's place.
Publish = Callable[[Callable[[Path], Manifest]], Path]


class _Failed(Exception):
    """A runtime refused a program, crashed on it, or took too long."""


@dataclass
class Search:
    folder: Path
    manifest: Manifest
    program: ProgramSpec
    runner: Runner
    isolate: Isolate
    publish: Publish

    def locate(self, sample: Arrays) -> str:
        """What was found on this sample, in sentences. If an op is at fault, a bundle of it is published."""
        with self._opened(sample):
            worst, failing = self._scan()
            if worst and (worst[0] >= CERTAIN or not failing):
                return self._wrong(worst[1])
            return self._failing(*failing) if failing else self._fault_of_fusion(sample)

    def find_hidden_fault(self, sample: Arrays) -> str | None:
        """Looks for a wrong op in a program that passed, under floors so low that a wrong op may pass too."""
        with self._opened(sample):
            worst, failing = self._scan()
            if worst and worst[0] >= CERTAIN:
                return self._wrong(worst[1])
            if failing:
                log.info("ops from %s on were not compared: %s", self.steps.describe(failing[0]), failing[1])
            return None

    @contextmanager
    def _opened(self, sample: Arrays) -> Iterator[None]:
        arguments = [np.asarray(sample[x.name], numpy_type(x.dtype)) for x in self.program.inputs]
        arguments += external_weights(self.folder, self.program).values()
        module = mlir.read(self.folder / self.program.mlir, self.manifest)
        if self.program.symbols:
            mlir.run_passes(module, refining_to(arguments))
        self.steps, self.reference, self.unjudged = ProgramOps(module), runner_of(self.manifest.target), 0
        self.known: Values = dict(zip(self.steps.arguments, arguments, strict=True))
        with tempfile.TemporaryDirectory(prefix="hf2mlir-locate-") as scratch:
            self.scratch = Path(scratch)
            yield

    def _scan(self) -> tuple[tuple[float, OpGroup] | None, tuple[OpGroup, str] | None]:
        """The first step that is certainly wrong, or else the worst, with its excess; and the first that fails."""
        worst = None
        for window in _batches(self.steps.steps, _RUNNER_BYTES):
            log.info("exposing ops %d to %d of %d", window[0].index + 1, window[-1].index + 1, len(self.steps.steps))
            count, error = self._expose(window)
            for batch in _batches(window[:count], _REFERENCE_BYTES):
                for found, step in self._deviations(batch):
                    if found >= CERTAIN:
                        return (found, step), None
                    if found > (worst[0] if worst else 1):
                        worst = found, step
            if error:
                return worst, (window[count], error)
        return worst, None

    def _expose(self, window: Sequence[OpGroup]) -> tuple[int, str | None]:
        """Learns the runner's values for as many steps as it can run. Gives their count, and why one more fails."""
        errors: dict[int, str] = {}

        def fails(count: int) -> bool:
            try:
                self.known |= self._run(self.runner, window[:count], _results(window[:count]))[0]
            except _Failed as error:
                errors[count] = str(error)
            return count in errors

        if not fails(len(window)):
            return len(window), None
        count = bisect.bisect_left(range(1, len(window)), True, key=fails)
        return count, errors[count + 1]

    def _deviations(self, steps: Sequence[OpGroup]) -> Iterator[tuple[float, OpGroup]]:
        """The steps whose results are not the reference's on the same operands, in order, with their excess."""
        try:
            (expected,) = self._run(self.reference, steps, _results(steps), chained=False)
            suspects = [step for step in steps if _excess(step, expected, self.known) > 1]
            if not suspects:
                return
            near = self._run(self.reference, suspects, _results(suspects), chained=False, nudge=(1, -1))
        except _Failed:  # after a fault, an index may be out of range
            if len(steps) == 1:
                self.unjudged += 1
                return
            yield from self._deviations(steps[: len(steps) // 2])
            yield from self._deviations(steps[len(steps) // 2 :])
        else:
            yield from ((_excess(step, expected, self.known, near), step) for step in suspects)

    def _wrong(self, step: OpGroup) -> str:
        def shows(got: Values | None, expected: Values) -> bool:
            """The values that were seen before, and not some other noise of a longer program."""
            if got is None or _excess(step, expected, got) <= 1:
                return False
            return min(sqnr(self.known[y], got[y]) for y in step.results) > _agreement(step, expected, got)

        (expected,) = self._run(self.reference, [step], step.results)
        found = f"The first op that is wrong is {self.steps.describe(step)}. {_difference(step, expected, self.known)}"
        return self._with_reproducer(found, step, shows)

    def _failing(self, step: OpGroup, error: str) -> str:
        found = f"The first op that the runner fails on is {self.steps.describe(step)}. It says: {error}"
        return self._with_reproducer(found, step, lambda got, expected: got is None)

    def _with_reproducer(self, found: str, step: OpGroup, shows: Callable[[Values | None, Values], bool]) -> str:
        for steps in [*self._slices(step), self.steps.steps[: step.index + 1]]:
            used = {value for each in steps for value in each.operands}
            outputs = [*step.results, *(y for y in _results(steps) if y not in used and y not in step.results)]
            if (pair := self._on_both(steps, outputs)) and shows(*pair):
                return self._save(found, steps, outputs, *pair)
        return f"{found}\nNo smaller program shows the fault, so none was saved."

    def _slices(self, step: OpGroup) -> list[list[OpGroup]]:
        return list({len(steps): steps for steps in (self.steps.ancestors(step, depth) for depth in _DEPTHS)}.values())

    def _fault_of_fusion(self, sample: Arrays) -> str:
        """A compiler fuses less where values are outputs. So find the output whose being there cures the program."""
        every = self.steps.steps
        pairs = zip(self.steps.returned, self.program.outputs, strict=True)
        ends = {value: spec for value, spec in pairs if value in self.steps.producers}

        def is_cured(count: int) -> bool:
            try:
                (got,) = self._run(self.runner, every, [*ends, *_results(every[:count])])
            except _Failed:
                return False
            return not any(
                shortfall(sample[spec.name], _as(got[y], spec.dtype), spec.min_sqnr_db) for y, spec in ends.items()
            )

        if self.unjudged:
            return f"No op was found at fault, but the reference could not run {self.unjudged} of them on their own."
        nothing = "Every op is right to within rounding, given the runner's own operands."
        if sum(step.bytes for step in every) > _RUNNER_BYTES:
            return f"{nothing} The program is too large to search for ops that are only wrong when fused."
        if is_cured(0):
            return f"{nothing} The runner passes once the program is rewritten with fixed sizes and no attributes."
        count = bisect.bisect_left(range(1, len(every) + 1), True, key=is_cured)
        users = [step for step in every if count < len(every) and set(step.operands) & set(every[count].results)]
        for step, steps in [(user, steps) for user in users for steps in self._slices(user)[1:]]:
            if (pair := self._on_both(steps, step.results)) and self._is_beyond_rounding(step, steps, *pair):
                found = (
                    f"The op that is wrong is {self.steps.describe(step)}, but only when it is fused with "
                    f"{self.steps.describe(every[count])}."
                )
                return self._save(found, steps, step.results, *pair)
        return f"{nothing} Either such small differences add up, or the sample's stored outputs are wrong."

    def _is_beyond_rounding(
        self, step: OpGroup, steps: Sequence[OpGroup], got: Values | None, expected: Values
    ) -> bool:
        if got is None:
            return True
        if _agreement(step, expected, got) >= (_ROUNDING_DB if has_low_floors(self.program) else FLOAT_FLOOR_DB):
            return False
        return _excess(step, expected, got, self._run(self.reference, steps, step.results, nudge=(1, -1))) >= CERTAIN

    def _on_both(self, steps: Sequence[OpGroup], outputs: Sequence[Value]) -> tuple[Values | None, Values] | None:
        """What the runner gives, or None if it fails, and what the reference gives, which must not."""
        try:
            (expected,) = self._run(self.reference, steps, outputs)
        except _Failed:
            return None
        try:
            return self._run(self.runner, steps, outputs)[0], expected
        except _Failed:
            return None, expected

    def _run(
        self,
        runner: Runner,
        steps: Sequence[OpGroup],
        outputs: Sequence[Value],
        *,
        chained: bool = True,
        nudge: Sequence[int] = (0,),
    ) -> list[Values]:
        """The outputs of a program of these steps, once for each direction in which its inputs are nudged."""
        part, folder = self.steps.part(steps, outputs, chained=chained), Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            program = write_part(part, self.manifest, folder)
            manifest = self._manifest_of(program, [])
            (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))

            def work() -> None:
                runtime = open_program(folder, manifest, program, runner)
                given = [_as(self.known[x], spec.dtype) for x, spec in zip(part.inputs, program.inputs, strict=True)]
                for direction in nudge:
                    results = zip(
                        program.outputs, runtime(nudged(given, direction) if direction else given), strict=True
                    )
                    save_sample(folder / str(direction), {spec.name: _checked(y, spec.shape) for spec, y in results})

            if error := self.isolate(work):
                raise _Failed(error)
            pairs = list(zip(part.outputs, program.outputs, strict=True))
            return [{y: load_array(folder / str(d) / f"{s.name}.npy", s, mapped=True) for y, s in pairs} for d in nudge]
        finally:
            shutil.rmtree(folder)  # a file that is mapped lasts as long as its array

    def _save(
        self, found: str, steps: Sequence[OpGroup], outputs: Sequence[Value], got: Values | None, expected: Values
    ) -> str:
        part = self.steps.part(steps, outputs)

        def write(folder: Path) -> Manifest:
            program = write_part(part, self.manifest, folder)
            pairs = list(zip(part.outputs, program.outputs, strict=True))
            given = {s.name: _as(self.known[x], s.dtype) for x, s in zip(part.inputs, program.inputs, strict=True)}
            save_sample(folder / "samples/main.0", given | {spec.name: expected[y] for y, spec in pairs})
            if got:
                save_sample(folder / "actual", {spec.name: got[y] for y, spec in pairs})
            floors = [spec.but(min_sqnr_db=_floor(expected[y], got[y] if got else None)) for y, spec in pairs]
            notes = [
                f"A part of the program {self.program.name} that fails on {self.runner.title}. {found}",
                f"The expected outputs come from {self.reference.title}"
                + (", and the runner's own are in the folder `actual`." if got else "."),
            ]
            return self._manifest_of(program.but(outputs=floors, samples=["samples/main.0"]), notes)

        size = "that op alone" if len(steps) == 1 else f"{len(steps)} ops that shows it"
        return f"{found}\nA bundle of {size}, with its inputs and expected outputs, is in {self.publish(write)}"

    def _manifest_of(self, program: ProgramSpec, notes: list[str]) -> Manifest:
        model = ModelFacts(license=self.manifest.model.license, notes=notes)
        cleared = self.manifest.but(quantization=None, verification=None, warnings=[], specialized={}, files={})
        return cleared.but(programs=[program], status="unverified", model=model)


def has_low_floors(program: ProgramSpec) -> bool:
    """Whether some output needs less than a float program's agreement, as with quantized activations."""
    return any((output.min_sqnr_db or math.inf) < FLOAT_FLOOR_DB for output in program.outputs)


def _batches(steps: Sequence[OpGroup], limit: int) -> Iterator[list[OpGroup]]:
    batch, size = list[OpGroup](), 0
    for step in steps:
        if batch and size + step.bytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(step)
        size += step.bytes
    if batch:
        yield batch


def _results(steps: Sequence[OpGroup]) -> list[Value]:
    return [value for step in steps for value in step.results]


def _as(array: np.ndarray, dtype: str) -> np.ndarray:
    """Where a target's integers have no sign, its int8 stands for the manifest's uint8."""
    return array.view(numpy_type(dtype))


def _checked(array: np.ndarray, shape: Sequence[object]) -> np.ndarray:
    if list(array.shape) != shape:
        raise _Failed(f"it gives the shape {list(array.shape)}, not {shape}")
    return array


def _excess(step: OpGroup, expected: Values, got: Values, near: Sequence[Values] = ()) -> float:
    return max(excess(expected[y], got[y], [each[y] for each in near]) for y in step.results)


def _agreement(step: OpGroup, expected: Values, got: Values) -> float:
    return min(sqnr(expected[y], got[y]) for y in step.results)


def _difference(step: OpGroup, expected: Values, got: Values) -> str:
    y = max(step.results, key=lambda y: excess(expected[y], got[y]))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(abs(expected[y].astype(np.float64) - got[y].astype(np.float64)), nan=np.inf)
    at = np.unravel_index(np.where(expected[y] == got[y], 0, errors).argmax(), errors.shape)
    return (
        f"On the same operands, {int((expected[y] != got[y]).sum())} of {errors.size} values differ. "
        f"At {list(map(int, at))} it gives {got[y][at]!s}, and the reference {expected[y][at]!s}."
    )


def _floor(expected: np.ndarray, got: np.ndarray | None) -> float | None:
    """The usual one, unless the wrong result reaches that."""
    if not is_float(expected):
        return None
    usual = _HALF_FLOORS_DB.get(expected.dtype.name, FLOAT_FLOOR_DB)
    found = -math.inf if got is None else sqnr(expected, got)
    return max(usual, round(found + 6, 1)) if found < _EXACT_DB else None
