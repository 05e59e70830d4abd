"""From a TOSA program to its VGF, and the scenario that runs it."""

import json
from collections.abc import Sequence
from pathlib import Path

from compiler.devices.deploying import Compilation, package_folder, run_tool
from compiler.errors import InputError, UnsupportedError
from compiler.spec.deployments import Deployed


def sdk_tool(package: str, name: str, error: type[InputError] = InputError) -> Path:
    return package_folder(package, "vulkan", error) / "binaries" / "bin" / name


def vgf(compilation: Compilation) -> Deployed:
    program, out = compilation.program, compilation.out
    file, source = f"{program.name}.vgf", (compilation.folder / program.file).absolute()
    failure = f"Arm's model converter cannot convert {program.name}"
    run_tool([sdk_tool("model_converter", "model-converter"), "-i", source, "-o", file], failure, UnsupportedError, out)
    dump = [sdk_tool("vgf_lib", "vgf_dump"), "-i", file, "--scenario-template"]
    template = run_tool(dump, failure, UnsupportedError, out)
    inputs = [f"samples/{program.name}.0/{spec.name}.npy" for spec in program.inputs]
    inputs += [f"{name}.npy" for name in (program.weights.names if program.weights else ())]
    scenario = with_paths(template, inputs, [f"{spec.name}.npy" for spec in program.outputs])
    (out / f"{program.name}.scenario.json").write_text(scenario)
    return Deployed(file, "unverified", scenario=f"{program.name}.scenario.json")


def with_paths(scenario: str, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """The scenario, reading its inputs from these files and writing its outputs to those."""
    described = json.loads(scenario)
    tensors = {each["tensor"]["uid"]: each["tensor"] for each in described["resources"] if "tensor" in each}
    for side, key, files in (("input", "src", inputs), ("output", "dst", outputs)):
        for index, file in enumerate(files):
            tensors[f"{side}_{index}_ref"][key] = file
    return json.dumps(described, indent=2)
