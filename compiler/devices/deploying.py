"""What the compilers and runners of deployed files have in common. This module does not import torch."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import ConversionError, InputError, install_command
from compiler.files import link_or_copy
from compiler.runtime.runners import Arguments, Runner, Runtime, runner_of
from compiler.spec.deployments import DEPLOYMENTS, Deployed
from compiler.spec.manifest import Lowered, ProgramSpec

if TYPE_CHECKING:
    from compiler.graph.ir import Graph

_SHOWN_CHARACTERS = 600


class NoRuntime(InputError):
    """The file is fine, but this machine cannot run it. The message says how to get what is missing."""


@dataclass(frozen=True)
class Compilation:
    """What a device's compiler is given: one program, whose files are in `folder`, and the folder to write in."""

    folder: Path
    lowered: Lowered
    program: ProgramSpec
    out: Path
    # What the program was lowered from. A stored bundle does not have it.
    graph: "Graph | None" = None


def with_deployed(name: str, compilation: Compilation) -> ProgramSpec:
    """Compiles the program for the device `name`, and gives its description with the new file."""
    deployed: Deployed = resolve_name(str(DEPLOYMENTS[name].compiler))(compilation)
    program, out = compilation.program, compilation.out
    reads_weights = deployed.parameters or not runner_of(name).holds_weights
    if program.weights and reads_weights and not (out / program.weights.file).exists():
        link_or_copy(compilation.folder / program.weights.file, out / program.weights.file)
    return program.but(deployed=program.deployed | {name: deployed})


def compiling_runner(name: str) -> Runner:
    """The device's runner for any stored program: one without a deployed file is compiled first."""
    runner = runner_of(name)

    def compiled(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
        with tempfile.TemporaryDirectory(prefix="hf2mlir-") as scratch:
            program = with_deployed(name, Compilation(folder, lowered, program, Path(scratch)))
            return runner.load(Path(scratch), lowered, program)

    def load(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
        def at_own_sizes(arrays: Arguments) -> list[np.ndarray]:
            inputs = [spec.but(shape=[*x.shape]) for spec, x in zip(program.inputs, arrays, strict=True)]
            return compiled(folder, lowered, program.but(inputs=inputs))(arrays)

        if name in program.deployed:
            return runner.load(folder, lowered, program)
        return at_own_sizes if program.symbols else compiled(folder, lowered, program)

    return replace(runner, load=load)


def package_folder(package: str, extra: str, error: type[InputError] = InputError) -> Path:
    spec = find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise error(f"the package {package} is not installed. Run {install_command(extra)}.")
    return Path(spec.submodule_search_locations[0])


def run_tool(
    command: Sequence[object],
    failure: str,
    error: type[ConversionError],
    folder: Path,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Runs it in `folder`, and gives what it printed. If it fails, `failure` starts the error's message."""
    done = subprocess.run(
        [*map(str, command)], cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        lines = (done.stderr + done.stdout).splitlines()
        said = "\n".join([line for line in lines if "error" in line.lower()] or lines)[:_SHOWN_CHARACTERS]
        raise error(f"{failure}: {said or f'it ended with status {done.returncode}'}")
    return done.stdout
