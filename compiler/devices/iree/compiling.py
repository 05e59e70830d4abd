"""From a program to its .vmfb. External weights stay in their file, which all programs read as IREE parameters."""

import tempfile
from functools import partial
from pathlib import Path

from compiler.devices.deploying import Compilation, package_folder, run_tool
from compiler.errors import UnsupportedError
from compiler.runtime.runners import for_iree
from compiler.spec.deployments import Deployed
from compiler.spec.manifest import ExternalWeights

SCOPE, DRIVER = "model", "local-task"
# The data tiling that `--iree-opt-data-tiling` chooses gives wrong scores for rotated, grouped queries.
_FLAGS = (
    "--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-global-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs", "--mlir-print-op-on-diagnostic=false",
)  # fmt: skip
_PROCESSORS = {
    "": ["--iree-llvmcpu-target-cpu=host"],
    "aarch64": ["--iree-llvmcpu-target-triple=aarch64-linux-gnu", "--iree-llvmcpu-target-cpu=cortex-a55"],
    "riscv64": [
        "--iree-llvmcpu-target-triple=riscv64-linux-gnu", "--iree-llvmcpu-target-abi=lp64d",
        "--iree-llvmcpu-target-cpu-features=+m,+a,+f,+d,+c",
    ],
}  # fmt: skip


def _compile(processor: str, compilation: Compilation) -> Deployed:
    package_folder("iree", "iree")
    program, weights = compilation.program, compilation.program.weights
    tool = package_folder("iree.compiler", "iree") / "_mlir_libs" / "iree-compile"
    file = ".".join(filter(None, (program.name, processor, "vmfb")))

    def iree_compile(source: Path, out: Path, *flags: str) -> None:
        command = [tool, source.name, "-o", out.absolute(), *_FLAGS, *_PROCESSORS[processor], *flags]
        run_tool(command, f"IREE cannot compile {program.name}", UnsupportedError, source.parent)

    with tempfile.TemporaryDirectory(prefix="hf2mlir-") as scratch:
        source = Path(scratch, program.mlir)
        source.write_bytes(for_iree((compilation.folder / program.mlir).read_bytes(), compilation.lowered))
        if weights is None:
            iree_compile(source, compilation.out / file)
        else:
            imported, dialect = Path(scratch, "imported.mlir"), compilation.lowered.target.replace("linalg", "none")
            iree_compile(source, imported, "--compile-to=input", f"--iree-input-type={dialect}")
            _read_as_parameters(imported, weights)
            iree_compile(imported, compilation.out / file, "--compile-from=input")
    flags = [f"--device={DRIVER}", "--function=main", *([f"--parameters={SCOPE}={weights.file}"] if weights else [])]
    return Deployed(file, "unverified", parameters=weights.file if weights else None, run_flags=flags)


def _read_as_parameters(file: Path, weights: ExternalWeights) -> None:
    """The last arguments become constants that are read at loading, when IREE also packs them for its kernels."""
    from iree.compiler import ir

    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parseFile(str(file))
        main = ir.SymbolTable(module.operation)["main"]
        block = main.regions[0].blocks[0]
        for name in reversed(weights.names):
            argument = block.arguments[len(block.arguments) - 1]
            value = ir.Attribute.parse(f'#flow.parameter.named<"{SCOPE}"::{ir.StringAttr.get(name)}> : {argument.type}')
            place = ir.InsertionPoint.at_block_begin(block)
            constant = ir.Operation.create(
                "flow.tensor.constant", [argument.type], attributes={"value": value}, ip=place
            )
            argument.replace_all_uses_with(constant.result)
            block.erase_argument(argument.arg_number)
        results = ir.FunctionType(main.attributes["function_type"].value).results
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(block.arguments.types), results))
        if "arg_attrs" in main.attributes:
            del main.attributes["arg_attrs"]
        file.write_text(module.operation.get_asm(enable_debug_info=True))


this_machine, aarch64, riscv64 = (partial(_compile, processor) for processor in _PROCESSORS)
