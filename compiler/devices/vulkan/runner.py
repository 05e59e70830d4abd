"""Running a VGF on Arm's emulation layer, over Mesa's software driver for Vulkan."""

import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np

from compiler.devices.deploying import NoRuntime, package_folder, run_tool
from compiler.devices.vulkan.compiling import sdk_tool, with_paths
from compiler.errors import VerificationError
from compiler.runtime.runners import Arguments, Runner, Runtime
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Lowered, ProgramSpec

# Where `make vulkan` puts Mesa and Vulkan's loader.
MESA = Path(sys.prefix, "vulkan")


def environment() -> dict[str, str]:
    layer = package_folder("emulation_layer", "vulkan", NoRuntime) / "deploy"
    drivers = sorted(MESA.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers:
        raise NoRuntime("this machine has no driver for Vulkan that runs it. Run `make vulkan` in hf2mlir's folder.")
    return os.environ | {
        "LD_LIBRARY_PATH": f"{layer / 'lib'}{os.pathsep}{MESA / 'lib'}",
        "VK_LAYER_PATH": str(layer / "share" / "vulkan" / "explicit_layer.d"),
        "VK_ICD_FILENAMES": str(drivers[0]),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    }


def _load(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    deployed, settings = program.deployed["vgf"], environment()
    tool, scenario = (
        sdk_tool("scenario_runner", "scenario-runner", NoRuntime),
        (folder / str(deployed.scenario)).read_text(),
    )
    # The tool reads the VGF at every call, and the bundle's folder may have changed by then.
    kept = Path(tempfile.mkdtemp(prefix="hf2mlir-"))
    shutil.copyfile(folder / deployed.file, kept / deployed.file)

    def run(arrays: Arguments) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory(dir=kept) as name:
            scratch = Path(name)
            (scratch / deployed.file).symlink_to(kept / deployed.file)
            inputs = [f"input{index}.npy" for index in range(len(arrays))]
            outputs = [f"output{index}.npy" for index in range(len(program.outputs))]
            for file, array in zip(inputs, arrays, strict=True):
                np.save(scratch / file, np.atleast_1d(array))
            (scratch / "scenario.json").write_text(with_paths(scenario, inputs, outputs))
            command = [tool, "--scenario", "scenario.json", "--output", "."]
            run_tool(command, "Vulkan cannot run the file", VerificationError, scratch, settings)
            pairs = zip(outputs, program.outputs, strict=True)
            return [np.load(scratch / y).view(numpy_type(s.dtype)).reshape([*map(int, s.shape)]) for y, s in pairs]

    weakref.finalize(run, shutil.rmtree, kept, ignore_errors=True)
    return run


VGF = Runner("Arm's emulation layer for Vulkan, on Mesa", _load, ("tosa",), 1e8)
