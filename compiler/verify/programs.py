"""Is the lowering right? Validate the files that ship, and run them on their target's own runtime."""

import filecmp
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path

from msgspec.structs import replace

from compiler.common.agreement import reported
from compiler.devices.deploying import Compilation, NoRuntime, with_deployed
from compiler.errors import VerificationError
from compiler.graph.interpreter import run
from compiler.runtime.runners import Buffer, OpenProgram, open_program, runner_of
from compiler.spec.manifest import Json, Lowered, ProgramSpec
from compiler.spec.variant import Variant
from compiler.spec.verification import LayerAgreement, OutputAgreement, Verification, Verified
from compiler.targets.programs import backend_of, write_programs
from compiler.verify.answers import check_answer
from compiler.verify.divergence import locate
from compiler.verify.duration import readable_duration
from compiler.verify.exported import Exported
from compiler.verify.layers import Divergence, Followed, Tapped
from compiler.verify.outputs import Mismatch, check_generation, check_program, digest, recorded, weak_checks
from compiler.verify.references import float_miss
from compiler.verify.roundings import rounding_nodes
from compiler.verify.ties import first_tie

log = logging.getLogger("compiler")

# A program that takes longer than this on one sample is checked layer by layer on half of its samples.
_QUICK_SECONDS = 0.5
# A longer verification is announced.
_SLOW_SECONDS = 300
_CHANGED = "The files are not what lowering writes: they were changed since."
_UNLIKE_THE_MODEL = (
    "The captured graph misses too when PyTorch runs it, so the lowering is not the cause. The model does not do what "
    "was traced (it has state, randomness, or a branch that tracing skips, such as one on whether there is padding), "
    "or it amplifies the last bits of a float."
)


def verify(exported: Exported, lowered: Lowered, folder: Path, variant: Variant, reproducer: Path) -> Verified | None:
    """Validates and runs the programs, and raises on any mismatch.

    If one op is at fault, a program of it alone is saved in the new folder `reproducer`.

    With `verify: false`, the programs are only validated, and the result is None.
    """
    lowered = exported.described(lowered)
    for program in lowered.programs:
        backend_of(lowered.target).validate(folder / program.mlir, getattr(lowered, lowered.target, None))
    if not variant.target.verify:
        return None
    _announce_duration(exported, lowered)
    if lowered.programs[0].weights:  # a program that is lowered again by itself must keep its weights in the same way
        variant = variant.but(weights="external")
    verifier = _Verifier(exported, lowered, folder, variant, reproducer)
    try:
        verification = verifier.check_outputs()
    except Mismatch as miss:
        miss.__traceback__ = None  # which holds the runtimes, and so the weights
        raise VerificationError(f"{miss}.\n{verifier.explain(miss)}") from None
    for program in lowered.programs:
        if (tapped := Tapped(exported.graphs[program.name])).roundings.nodes:
            verification.layers[program.name] = verifier.check_layers(program, tapped)
    verification.integer_rules = exported.integer_rules
    warnings = [text for program in lowered.programs for text in weak_checks(program, exported.samples[program.name])]
    if verification.answer and verification.answer.status == "unchecked":
        warnings.append(
            f"the answer to a raw input was not compared with the model's own: {verification.answer.reason}"
        )
    for warning in warnings:
        log.warning(warning)
    return Verified(verification, warnings)


def deploy(exported: Exported, lowered: Lowered, folder: Path, variant: Variant, device: str, out: Path) -> Lowered:
    """Writes each program's file for the device in `out`, and checks it as the program was. Any miss raises."""
    lowered = exported.described(lowered)
    jobs = (Compilation(folder, lowered, program, out, exported.graphs[program.name]) for program in lowered.programs)
    lowered = lowered.but(programs=[with_deployed(device, job) for job in jobs])
    verifier = _Verifier(exported, lowered, out, variant, None, device)
    try:
        if not variant.target.verify:
            return _with_outcomes(lowered, device, lambda program: {"reason": "the entry has `verify: false`"})
        return _with_outcomes(lowered, device, partial(verifier.deployed_outcome, verifier.check_outputs()))
    except NoRuntime as error:
        log.warning("the files for %s are unverified: %s", device, reason := str(error))
        return _with_outcomes(lowered, device, lambda program: {"reason": reason})
    except VerificationError as error:
        raise VerificationError(f"the program is right, but its file for {device} is not: {error}") from None


def _with_outcomes(lowered: Lowered, device: str, outcome: Callable[[ProgramSpec], Json]) -> Lowered:
    def completed(program: ProgramSpec) -> ProgramSpec:
        return program.but(deployed=program.deployed | {device: replace(program.deployed[device], **outcome(program))})

    return lowered.but(programs=list(map(completed, lowered.programs)))


def _least(outputs: Iterable[OutputAgreement]) -> float | None:
    return min((each.sqnr_db for each in outputs if each.sqnr_db is not None), default=None)


def _call_seconds(exported: Exported, program: str, target: str) -> float:
    """An estimate for one call on the target's runtime."""
    return exported.multiplications.get(program, 0) / runner_of(target).multiplications_per_second


def _announce_duration(exported: Exported, lowered: Lowered) -> None:
    seconds = 0.0
    for name, samples in exported.samples.items():
        again = (len(samples) + 1) // 2 if rounding_nodes(exported.graphs[name]) else 0
        seconds += _call_seconds(exported, name, lowered.target) * (len(samples) + again)
    if seconds > _SLOW_SECONDS:
        log.warning(
            "verifying on %s will take about %s on one core. `verify: false` skips that, and gives a bundle that is "
            "legal but `unverified`.",
            runner_of(lowered.target).title,
            readable_duration(seconds),
        )


@dataclass
class _Verifier:
    exported: Exported
    lowered: Lowered
    folder: Path
    variant: Variant
    reproducer: Path | None
    # The value of `deploy` whose files are run, in place of the programs themselves.
    device: str | None = None
    # Of the outputs that each shipped program gave on each sample.
    digests: dict[str, list[bytes]] = field(default_factory=dict)

    def check_outputs(self) -> Verification:
        runner = runner_of(self.device or self.lowered.target)
        exported, title = self.exported, runner.title
        programs = {program.name: program for program in self.lowered.programs}
        generates, placed = exported.model.generation is not None, dict[str, Buffer]()

        # Generation needs its programs together. Of several others each is dropped after use, as it holds the weights.
        @lru_cache(maxsize=None if generates or len(programs) == 1 else 0)
        def runtime(name: str) -> OpenProgram:
            return open_program(self.folder, self.lowered, programs[name], runner, placed if generates else None)

        figures = {}
        for name, program in programs.items():
            log.info("running %s on %s", name, title)
            digests = self.digests[name] = []
            figures[name] = check_program(
                program, recorded(runtime(name), digests), exported.samples[name], exported.tolerances[name]
            )
        verification = Verification(title, _least(y for each in figures.values() for y in each.values()), figures)
        if generates:
            (decode,) = (each.name for each in programs.values() if each.role == "decode")
            *_, first = (each.name for each in programs.values() if each.role in ("prefill", "encode"))
            calls = [(first, exported.samples[first][0]), *((decode, sample) for sample in exported.samples[decode])]
            verification.generation = check_generation([(programs[name], runtime(name), x) for name, x in calls])
        if self.device is None:
            verification.answer = check_answer(exported, self.lowered, runtime)
        return verification

    def check_layers(self, program: ProgramSpec, tapped: Tapped) -> LayerAgreement:
        log.info("checking %s layer by layer", program.name)
        count = len(program.samples)
        # A symbolic program is compiled for each sample.
        if program.symbols or _call_seconds(self.exported, program.name, self.lowered.target) > _QUICK_SECONDS:
            count = (count + 1) // 2
        try:
            followed, is_same = zip(*self._followed(program.name, tapped, range(count)), strict=True)
        except Mismatch as miss:
            raise VerificationError(str(miss)) from None
        if not (all(is_same) or self.device or self._is_as_lowered):
            raise VerificationError(
                f"{program.name} gives other outputs than its graph when that is lowered again. {_CHANGED}"
            )
        return LayerAgreement(
            roundings=len(tapped.roundings.nodes),
            samples=count,
            min_sqnr_db=reported(min(each.roundings for each in followed)),
            outputs_sqnr_db=reported(min(each.outputs for each in followed)),
            same_outputs=all(is_same),
        )

    def deployed_outcome(self, verification: Verification, program: ProgramSpec) -> Json:
        tapped = Tapped(self.exported.graphs[program.name])
        return {
            "status": "verified",
            "runtime": verification.runtime,
            "min_sqnr_db": _least(verification.programs[program.name].values()),
            "layers": self.check_layers(program, tapped) if tapped.roundings.nodes else None,
        }

    def explain(self, miss: Mismatch) -> str:
        assert self.reproducer
        log.info("looking for the op that diverges")
        graph, sample = self.exported.graphs[miss.program], self.exported.samples[miss.program][miss.sample]
        if not (tapped := Tapped(graph)).roundings.nodes:
            if float_miss(sample.expected, run(graph, list(sample.inputs.values()))):
                return _UNLIKE_THE_MODEL
            return first_tie(graph, sample, self.variant) or locate(graph, sample, self.variant, self.reproducer)
        try:
            list(self._followed(miss.program, tapped, [miss.sample]))
        except Mismatch as layer:
            return f"{layer.reason[0].upper()}{layer.reason[1:]}"
        if not self._is_as_lowered:
            return f"Each layer is right when the graph is lowered again. {_CHANGED}"
        return (
            "Each layer agrees with the captured graph. So the model does not do what was traced (it has state, "
            "randomness or a branch on its inputs), or rounding moves this output more than was measured."
        )

    def _followed(self, name: str, tapped: Tapped, indices: Sequence[int]) -> Iterator[tuple[Followed, bool]]:
        """Checks each of these samples layer by layer.

        Also yields whether the tapped program's own outputs are those of the shipped one.
        """
        with tapped.opened(self.variant, self.device) as (_, run_program):
            for index in indices:
                sample = self.exported.samples[name][index]
                observed = run_program(sample.inputs)
                try:
                    followed = tapped.follow(list(sample.inputs.values()), observed)
                except Divergence as found:
                    if self.reproducer is None:
                        raise Mismatch(str(found), name, index) from None
                    place = locate(tapped.original, sample, self.variant, self.reproducer, found.nodes)
                    raise Mismatch(f"{found}.\n{place}", name, index) from None
                yield followed, digest([observed[output] for output in sample.expected]) == self.digests[name][index]

    @cached_property
    def _is_as_lowered(self) -> bool:
        """A compiler may order a sum differently when the program has more outputs. Then only the files can tell."""
        with tempfile.TemporaryDirectory() as scratch:
            write_programs(self.exported.graphs, self.variant, Path(scratch))
            names = {name for each in self.lowered.programs for name in (each.file, (each.weights or each).file)}
            return len(filecmp.cmpfiles(self.folder, scratch, names, shallow=False)[0]) == len(names)
