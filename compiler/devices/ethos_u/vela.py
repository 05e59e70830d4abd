"""Compile a TOSA program for an Ethos-U with Vela, and read its estimates."""

import csv
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from compiler.errors import InputError, UnsupportedError, install_command
from compiler.runtime import mlir
from compiler.spec.devices import ModuleCycles, NpuProgram
from compiler.spec.manifest import Lowered, ProgramSpec
from compiler.spec.variant import Variant

# The system in Vela's `Arm/vela.ini` that each family's cycles are estimated for.
_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}
MEMORY_MODE = "Shared_Sram"
_LISTED_MODULES = 10
_PRODUCT_OPS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d", "tosa.matmul")
_PRODUCT_LAYERS = ("Conv2D", "Conv3D", "DepthwiseConv2D", "FullyConnected", "MatMul")
_COMPLAINT = re.compile("error|warning|unsupported|constraint", re.IGNORECASE)
_READ_ONLY_MEMORIES = ("dram", "on_chip_flash", "off_chip_flash")


def compile_program(spec: ProgramSpec, lowered: Lowered, variant: Variant, folder: Path) -> NpuProgram:
    """Writes Vela's output beside the program."""
    if find_spec("ethosu") is None:
        raise InputError(f"`npu` needs Vela, Arm's compiler for Ethos-U. Run {install_command('npu')}.")
    device, program = str(variant.recipe.npu), folder / spec.file
    system, module = _SYSTEMS[device.split("-")[1]], mlir.read(folder / spec.mlir, lowered)
    modules, product_modules = _modules_by_tensor(module, [output.name for output in spec.outputs])
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--accelerator-config", device, "--system-config", system, "--memory-mode", MEMORY_MODE]
        options += ["--config", "Arm/vela.ini", "--output-dir", scratch, "--verbose-performance"]
        command = [sys.executable, "-m", "ethosu.vela", str(program.resolve()), *options]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:  # Vela has no CPU fallback for TOSA, so this is also how it declines one op
            lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if _COMPLAINT.search(line)]
            reason = " ".join(dict.fromkeys(lines))[-600:] or f"it ended with status {done.returncode}"
            places = {modules[name] or "(top)" for name in re.findall(r"\w+", reason) if name in modules}
            raise UnsupportedError(
                f"Vela cannot compile {program.name} for {device}{''.join(f', in {place}' for place in places)}: "
                f"{reason}\nRewrite that op in the model, or choose another `npu`."
            )
        (summary,), layers = _rows(Path(scratch), "*_summary_*.csv"), _rows(Path(scratch), "*_per-layer.csv")
        file = Path(shutil.move(Path(scratch, f"{program.stem}_vela.tflite"), program.parent))
    if on_cpu := sorted({layer["Original Operator"] for layer in layers if layer["Target"] != "NPU"}):
        raise UnsupportedError(f"Vela leaves {', '.join(on_cpu)} to the CPU on {device}. Choose another `npu`.")
    return NpuProgram(
        file.name,
        device,
        system,
        MEMORY_MODE,
        cycles=round(float(summary["cycles_total"])),
        milliseconds=round(float(summary["inference_time"]) * 1000, 4),
        sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
        flash_bytes=round(sum(float(summary[f"{memory}_memory_used"]) for memory in _READ_ONLY_MEMORIES) * 1024),
        costliest=_costliest(layers, modules, product_modules),
    )


def _rows(folder: Path, pattern: str) -> list[dict[str, str]]:
    with next(folder.glob(pattern)).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _modules_by_tensor(module: Any, outputs: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """By each tensor's name: the module of the op that makes it, and of the last product that it comes from."""
    *ops, returned = module.body.operations[0].regions[0].blocks[0].operations
    names, numbers = dict(zip(returned.operands, outputs, strict=True)), itertools.count()
    modules, products = {}, dict[Any, tuple[int, str]]()
    for index, op in enumerate(ops):
        # The serializer numbers the results in order, and gives outputs their own names.
        name = names[op.results[0]] = names.get(op.results[0]) or f"layer_{next(numbers)}"
        modules[name] = op.location.name_str if isinstance(op.location, mlir.ir.NameLoc) else ""
        earlier = max((products.get(operand, (0, "")) for operand in op.operands), default=(0, ""))
        products[op.results[0]] = (index, modules[name]) if op.operation.name in _PRODUCT_OPS else earlier
    return modules, {names[result]: product for result, (_, product) in products.items()}


def _costliest(
    layers: Sequence[dict[str, str]], modules: dict[str, str], product_modules: dict[str, str]
) -> list[ModuleCycles]:
    cycles, module = Counter[str](), ""
    for layer in layers:
        # Vela adds suffixes when it splits an op. A tensor of its own making counts towards the op before it.
        name = re.match(r"layer_\d+|.*", layer["Name"])
        # A product has the name of the last op that was fused with it.
        known = product_modules if layer["Original Operator"] in _PRODUCT_LAYERS else modules
        module = known.get(name[0] if name else "", module)
        cycles[module or "(top)"] += round(float(layer["Op Cycles"]))
    return [ModuleCycles(*item) for item in cycles.most_common(_LISTED_MODULES) if item[1]]
