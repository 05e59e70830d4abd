"""Running a .vmfb: on IREE's runtime, or for another processor on its `iree-run-module` under QEMU."""

import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compiler.devices.deploying import NoRuntime, package_folder, run_tool
from compiler.devices.iree.compiling import DRIVER, SCOPE
from compiler.errors import VerificationError
from compiler.runtime.runners import IREE, Arguments, Buffer, Runner, Runtime
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import ELEMENT_TYPES, Lowered, ProgramSpec


def _runtime() -> Any:
    package_folder("iree", "iree", NoRuntime)
    from iree import runtime

    return runtime


def _place(array: np.ndarray) -> Buffer:
    return _runtime().asdevicearray(_runtime().get_device(DRIVER), array)


def _load(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    runtime, deployed = _runtime(), program.deployed["iree"]
    config, modules = runtime.Config(device=runtime.get_device(DRIVER)), []
    try:
        if deployed.parameters:
            index = runtime.ParameterIndex()
            index.load(str(folder / deployed.parameters))
            modules.append(runtime.create_io_parameters_module(config.vm_instance, index.create_provider(SCOPE)))
        modules.append(runtime.VmModule.mmap(config.vm_instance, str(folder / deployed.file)))
        main = runtime.load_vm_modules(*modules, config=config)[-1].main
    except (RuntimeError, ValueError) as error:
        raise VerificationError(f"IREE cannot load the file: {error}") from None

    def run(arrays: Arguments) -> list[np.ndarray]:
        try:
            results = main(*arrays)
        except (RuntimeError, ValueError) as error:
            raise VerificationError(f"IREE cannot run the file: {error}") from None
        return list(results) if isinstance(results, tuple) else [results]

    return run


def _emulated(processor: str, folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    deployed, tools = program.deployed[f"iree-{processor}"], Path(sys.prefix, f"iree-{processor}")
    qemu, tool = shutil.which(f"qemu-{processor}"), tools / "iree" / "_runtime_libs" / "iree-run-module"
    libraries = Path(f"/usr/{processor}-linux-gnu")
    if not (qemu and libraries.is_dir() and tool.exists()):
        raise NoRuntime(
            f"this machine cannot run {processor} code. That takes qemu-user, the C and C++ libraries for {processor}, "
            f"and its iree-run-module, as docs/deploying.md describes."
        )
    command = [qemu, "-L", libraries, tool, f"--module={deployed.file}", *(deployed.run_flags or ())]

    def run(arrays: Arguments) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory(prefix="hf2mlir-") as scratch:
            flags, results = [], [Path(scratch, f"output{index}.bin") for index in range(len(program.outputs))]
            for index, (spec, array) in enumerate(zip(program.inputs, arrays, strict=True)):
                array.tofile(file := Path(scratch, f"input{index}.bin"))
                flags.append(f"--input={'x'.join(map(str, [*spec.shape, ELEMENT_TYPES[spec.dtype]]))}=@{file}")
            flags += [f"--output=@{file}" for file in results]
            run_tool([*command, *flags], "IREE cannot run the file", VerificationError, folder)
            pairs = zip(results, program.outputs, strict=True)
            return [np.fromfile(file, numpy_type(spec.dtype)).reshape([*map(int, spec.shape)]) for file, spec in pairs]

    return run


THIS_MACHINE = replace(IREE, title="IREE (local-task)", load=_load, place=_place, holds_weights=True)
AARCH64, RISCV64 = (
    Runner(f"IREE ({processor}, under QEMU)", partial(_emulated, processor), None, 2e8, holds_weights=True)
    for processor in ("aarch64", "riscv64")
)
