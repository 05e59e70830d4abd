"""Compile a TOSA program for an Ethos-U with Vela, and read its estimates."""

import csv
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compiler.errors import InputError, UnsupportedError
from compiler.spec.devices import MEMORY_MODE, Device, ModuleCycles, NpuProgram

_LISTED_MODULES = 10
_COMPLAINT = re.compile("error|warning|unsupported|constraint", re.IGNORECASE)
_READ_ONLY_MEMORIES = ("dram", "on_chip_flash", "off_chip_flash")


def compile_for(device: Device, program: Path, modules: dict[str, str]) -> NpuProgram:
    """Writes Vela's output beside the program. `modules` has the module that makes each tensor, by its name."""
    if importlib.util.find_spec("ethosu") is None:
        raise InputError("`npu` needs Vela, Arm's compiler for Ethos-U. Install it: pip install 'hf2mlir[npu]'")
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--accelerator-config", device.name, "--system-config", device.system, "--memory-mode", MEMORY_MODE]
        options += ["--config", "Arm/vela.ini", "--output-dir", scratch, "--verbose-performance"]
        command = [sys.executable, "-m", "ethosu.vela", str(program.resolve()), *options]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:  # Vela has no CPU fallback for TOSA, so this is also how it declines one op
            lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if _COMPLAINT.search(line)]
            reason = " ".join(dict.fromkeys(lines))[-600:] or f"it ended with status {done.returncode}"
            places = {modules[name] or "(top)" for name in re.findall(r"\w+", reason) if name in modules}
            raise UnsupportedError(
                f"Vela cannot compile {program.name} for {device.name}{''.join(f', in {place}' for place in places)}: "
                f"{reason}\nRewrite that op in the model, or choose another `npu`."
            )
        (summary,), layers = _rows(Path(scratch), "*_summary_*.csv"), _rows(Path(scratch), "*_per-layer.csv")
        file = Path(shutil.move(Path(scratch, f"{program.stem}_vela.tflite"), program.parent))
    if on_cpu := sorted({layer["Original Operator"] for layer in layers if layer["Target"] != "NPU"}):
        raise UnsupportedError(f"Vela leaves {', '.join(on_cpu)} to the CPU on {device.name}. Choose another `npu`.")
    return NpuProgram(
        file.name,
        device.name,
        device.system,
        MEMORY_MODE,
        cycles=round(float(summary["cycles_total"])),
        milliseconds=round(float(summary["inference_time"]) * 1000, 4),
        sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
        flash_bytes=round(sum(float(summary[f"{memory}_memory_used"]) for memory in _READ_ONLY_MEMORIES) * 1024),
        costliest=_costliest(layers, modules),
    )


def _rows(folder: Path, pattern: str) -> list[dict[str, str]]:
    with next(folder.glob(pattern)).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _costliest(layers: Sequence[dict[str, str]], modules: dict[str, str]) -> list[ModuleCycles]:
    cycles, module = Counter[str](), ""
    for layer in layers:
        # Vela adds suffixes when it splits an op. A tensor of its own making counts towards the op before it.
        name = re.match(r"layer_\d+|.*", layer["Name"])
        module = modules.get(name[0] if name else "", module)
        cycles[module or "(top)"] += round(float(layer["Op Cycles"]))
    return [ModuleCycles(*item) for item in cycles.most_common(_LISTED_MODULES) if item[1]]
