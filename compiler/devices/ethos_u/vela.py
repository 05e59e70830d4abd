"""Compile a TOSA program for an Ethos-U with Vela, and read its estimates."""

import csv
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from compiler.errors import InputError, UnsupportedError, install_command
from compiler.files import readable_size
from compiler.runtime import mlir
from compiler.spec.devices import ModuleCycles, NpuProgram
from compiler.spec.manifest import Lowered, ProgramSpec
from compiler.spec.variant import Variant

# The system in Vela's `Arm/vela.ini` that each family's cycles are estimated for.
_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}
MEMORY_MODE = "Shared_Sram"
_LISTED_MODULES, _LISTED_TENSORS = 10, 6
# A row of `--verbose-allocation`: a tensor's first and last moment, its addresses, its size, and at the end its name.
_ALLOCATION = re.compile(r"^ *(\d+) - +(\d+):[^:]*: +(\d+):.*: (\S+) *$", re.MULTILINE)
_PRODUCT_OPS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d", "tosa.matmul")
_PRODUCT_LAYERS = ("Conv2D", "Conv3D", "DepthwiseConv2D", "FullyConnected", "MatMul")
_COMPLAINT = re.compile("error|warning|unsupported|constraint", re.IGNORECASE)
_READ_ONLY_MEMORIES = ("dram", "on_chip_flash", "off_chip_flash")


@dataclass
class _Schedule:
    """What one run of Vela wrote, in `folder`, and printed."""

    folder: Path
    options: tuple[str, ...]
    printed: str

    @cached_property
    def summary(self) -> dict[str, str]:
        return _rows(self.folder, "*_summary_*.csv")[0]

    def used(self, *memories: str) -> int:
        """In bytes."""
        return round(sum(float(self.summary[f"{memory}_memory_used"]) for memory in memories) * 1024)

    def at_peak(self) -> list[tuple[int, str]]:
        """The bytes and the name of each tensor that is in SRAM when that is fullest, the largest first."""
        table = self.printed.partition("Allocation, memory Sram")[2].partition("Allocation Peak")[0]
        rows = [(int(first), int(last), int(size), name) for first, last, size, name in _ALLOCATION.findall(table)]
        moments = ([(size, name) for first, last, size, name in rows if first <= row[0] <= last] for row in rows)
        return sorted(max(moments, key=lambda live: sum(size for size, _ in live), default=[]), reverse=True)


def compile_program(program: ProgramSpec, lowered: Lowered, variant: Variant, folder: Path) -> NpuProgram:
    """Writes Vela's output beside the program."""
    if find_spec("ethosu") is None:
        raise InputError(f"`npu` needs Vela, Arm's compiler for Ethos-U. Run {install_command('npu')}.")
    from compiler.devices.ethos_u import signature  # which imports Vela

    device, module = str(variant.recipe.npu), mlir.read(folder / program.mlir, lowered)
    modules, product_modules = _modules_by_tensor(module, [output.name for output in program.outputs])
    with tempfile.TemporaryDirectory() as scratch:
        run = partial(_run, folder / program.file, device, modules, Path(scratch))
        budget = variant.target.sram_kib
        schedule = run() if budget is None else _within(budget * 1024, run, program, modules)
        layers, summary = _rows(schedule.folder, "*_per-layer.csv"), schedule.summary
        file = Path(shutil.move(next(schedule.folder.glob("*_vela.tflite")), folder))
    if on_cpu := sorted({layer["Original Operator"] for layer in layers if layer["Target"] != "NPU"}):
        raise UnsupportedError(f"Vela leaves {', '.join(on_cpu)} to the CPU on {device}. Choose another `npu`.")
    return NpuProgram(
        file.name,
        device,
        summary["system_config"],
        MEMORY_MODE,
        cycles=round(float(summary["cycles_total"])),
        milliseconds=round(float(summary["inference_time"]) * 1000, 4),
        sram_bytes=schedule.used("sram"),
        flash_bytes=schedule.used(*_READ_ONLY_MEMORIES),
        costliest=_costliest(layers, modules, product_modules),
        clock_mhz=round(float(summary["core_clock"]) / 1e6),
        weights_memory="DRAM" if summary["weights_storage_area"] == "DRAM" else "flash",
        options=schedule.options,
        arena_offsets=signature.correct(file, program),
    )


def _run(program: Path, device: str, modules: dict[str, str], scratch: Path, *options: str) -> _Schedule:
    folder, system = Path(tempfile.mkdtemp(dir=scratch)), _SYSTEMS[device.split("-")[1]]
    command = [sys.executable, "-m", "ethosu.vela", str(program.resolve()), "--output-dir", str(folder), *options]
    command += ["--accelerator-config", device, "--config", "Arm/vela.ini", "--system-config", system]
    command += ["--memory-mode", MEMORY_MODE, "--verbose-performance", "--verbose-allocation"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:  # Vela has no CPU fallback for TOSA, so this is also how it declines one op
        lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if _COMPLAINT.search(line)]
        reason = " ".join(dict.fromkeys(lines))[-600:] or f"it ended with status {done.returncode}"
        places = {modules[name] or "(top)" for name in re.findall(r"\w+", reason) if name in modules}
        raise UnsupportedError(
            f"Vela cannot compile {program.name} for {device}{''.join(f', in {place}' for place in places)}: "
            f"{reason}\nRewrite that op in the model, or choose another `npu`."
        )
    return _Schedule(folder, options, done.stdout)


def _within(budget: int, run: Callable[..., _Schedule], program: ProgramSpec, modules: dict[str, str]) -> _Schedule:
    """The fastest schedule that was found to fit. Vela takes a size as a target, which it may miss without a word."""
    fast = run("--arena-cache-size", str(budget))
    if (excess := fast.used("sram") - budget) <= 0:
        return fast
    least = run("--optimise", "Size")
    if least.used("sram") > budget:
        places = {spec.name: f"the input {spec.name}" for spec in program.inputs}
        places |= {name: f"a result of {module or 'the top module'}" for name, module in modules.items()}
        tensors = [f"{places.get(_own_name(name), name)} ({readable_size(size)})" for size, name in least.at_peak()]
        raise UnsupportedError(
            f"{program.name} does not fit in {budget // 1024} KiB of SRAM: the least that it fits in is "
            f"{math.ceil(least.used('sram') / 1024)} KiB. At the peak it holds {', '.join(tensors[:_LISTED_TENSORS])}. "
            "Raise `npu.sram_kib`, or make those tensors smaller, such as by a smaller input."
        )
    targets = [target for target in (budget - excess, budget - 4 * excess) if target > least.used("sram")]
    tries = (run("--arena-cache-size", str(target)) for target in targets)
    return next((schedule for schedule in tries if schedule.used("sram") <= budget), least)


def _own_name(name: str) -> str:
    """Vela adds a suffix to a tensor's name when it splits its op."""
    numbered = re.match(r"layer_\d+", name)
    return numbered[0] if numbered else name


def _rows(folder: Path, pattern: str) -> list[dict[str, str]]:
    with next(folder.glob(pattern)).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _modules_by_tensor(module: Any, outputs: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Two maps from a tensor's name: to the module that makes it, and to that of the last product before it."""
    *ops, returned = module.body.operations[0].regions[0].blocks[0].operations
    names = dict(zip(returned.operands, outputs, strict=True))
    modules, products = {}, dict[Any, tuple[int, str]]()
    for index, op in enumerate(ops):
        # The serializer numbers the results in order, and gives outputs their own names.
        name = names[op.results[0]] = names.get(op.results[0]) or f"layer_{index}"
        modules[name] = op.location.name_str if isinstance(op.location, mlir.ir.NameLoc) else ""
        earlier = max((products.get(operand, (0, "")) for operand in op.operands), default=(0, ""))
        products[op.results[0]] = (index, modules[name]) if op.operation.name in _PRODUCT_OPS else earlier
    return modules, {names[result]: product for result, (_, product) in products.items()}


def _costliest(
    layers: Sequence[dict[str, str]], modules: dict[str, str], product_modules: dict[str, str]
) -> list[ModuleCycles]:
    cycles, module = Counter[str](), ""
    for layer in layers:
        # A product has the name of the last op that was fused with it.
        known = product_modules if layer["Original Operator"] in _PRODUCT_LAYERS else modules
        # A tensor of Vela's own making counts towards the op before it.
        module = known.get(_own_name(layer["Name"]), module)
        cycles[module or "(top)"] += round(float(layer["Op Cycles"]))
    return [ModuleCycles(*item) for item in cycles.most_common(_LISTED_MODULES) if item[1]]
