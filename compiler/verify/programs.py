"""Is the lowering right? Validate the files that ship, and run them on their target's own runtime."""

import logging
from functools import lru_cache
from pathlib import Path

from compiler.errors import VerificationError
from compiler.runtime.runners import Runtime, open_program, runner_of
from compiler.spec.manifest import Lowered
from compiler.spec.variant import Variant
from compiler.spec.verification import Verification, Verified
from compiler.targets.programs import backend_of
from compiler.verify.divergence import locate
from compiler.verify.exported import Exported
from compiler.verify.outputs import Mismatch, check_generation, check_program, weak_checks

log = logging.getLogger("compiler")


def verify(exported: Exported, lowered: Lowered, folder: Path, variant: Variant, reproducer: Path) -> Verified:
    """Any miss raises. If one op is at fault, a program of it alone is saved in the new folder `reproducer`."""
    programs = {program.name: program for program in exported.described(lowered).programs}
    generates = exported.model.generation is not None

    # Generation needs its programs together. Any other is dropped after use, since each holds the weights.
    @lru_cache(maxsize=None if generates else 0)
    def runtime(name: str) -> Runtime:
        return open_program(folder, lowered, programs[name])

    title, figures, warnings = runner_of(lowered.target).title, {}, list[str]()
    for name, program in programs.items():
        backend_of(lowered.target).validate(folder / program.mlir, getattr(lowered, lowered.target, None))
        samples = exported.samples[name]
        log.info("running %s on %s", name, title)
        try:
            figures[name] = check_program(program, runtime(name), samples, exported.tolerances[name])
        except Mismatch as miss:
            log.info("looking for the op that diverges")
            place = locate(exported.graphs[name], samples[miss.sample], variant, reproducer)
            raise VerificationError(f"{miss}.\n{place}") from None
        warnings += weak_checks(program, samples)
    found = (each.sqnr_db for outputs in figures.values() for each in outputs.values() if each.sqnr_db is not None)
    verification = Verification(title, min(found, default=None), figures)
    if generates:
        *_, first, decode = programs
        calls = [(first, exported.samples[first][0]), *((decode, sample) for sample in exported.samples[decode])]
        verification.generation = check_generation([(programs[name], runtime(name), x) for name, x in calls])
    for warning in warnings:
        log.warning(warning)
    return Verified(verification, warnings)
