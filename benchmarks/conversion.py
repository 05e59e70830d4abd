"""Time and peak memory from a loaded model to files, beside torch-mlir and beside the floor.

    python -m benchmarks.conversion [--only PATTERN] [--repeats N]

The floor is `torch.export` and writing the weights once. On TOSA, torch-mlir's time includes `tosa-opt` making its
flatbuffer. Every figure comes from a fresh process, after its imports and with the model in memory. Memory is the peak
of that process and its children together, above what it held before.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import psutil

from benchmarks.subjects import MODELS, load, peer_files

TARGETS = ("tosa", "stablehlo")


def converter(tool: str, target: str) -> Callable[[Any, Any, Path], Any]:
    import torch

    if tool == "hf2mlir":
        from compiler import convert

        return lambda model, args, folder: convert(model, args, target=target, out_dir=folder, verify=False)
    if tool == "torch-mlir":
        import torch_mlir.fx  # noqa: F401

        return lambda model, args, folder: peer_files(model, args, target, folder)

    def floor(model: Any, args: Any, folder: Path) -> None:
        with (folder / "weights").open("wb") as file:
            for tensor in torch.export.export(model, args).state_dict.values():
                file.write(tensor.detach().numpy().data)

    return floor


def resident(process: psutil.Process) -> int:
    total = 0
    for each in (process, *process.children(recursive=True)):
        try:
            # Between its fork and its exec, a child shows its parent's memory as its own.
            total += each.memory_info().rss if each is process or each.exe() != process.exe() else 0
        except psutil.Error:
            continue
    return total


def measure(name: str, tool: str, target: str, layers: int | None) -> dict[str, float]:
    model, args = load(name, layers)
    convert, process, done = converter(tool, target), psutil.Process(), threading.Event()
    peaks = [resident(process)]

    def watch() -> None:
        while not done.wait(0.05):
            peaks.append(resident(process))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        convert(model, args, Path(folder))
        seconds = time.perf_counter() - started
        done.set()
    # The kernel's own high-water mark catches what sampling misses while a native call holds the interpreter.
    status = Path("/proc/self/status").read_text()
    peak = max(*peaks, 1024 * int(status.partition("VmHWM:")[2].split()[0]))
    return {"seconds": seconds, "bytes": peak - peaks[0], "weights": 4 * sum(p.numel() for p in model.parameters())}


def in_fresh_process(repeats: int, *case: Any) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.conversion", "--measure", json.dumps(case)]
    runs = []
    for _ in range(repeats):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{case} failed:\n{done.stderr[-2000:]}")
        runs.append(json.loads(done.stdout.splitlines()[-1]))
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="*", help=f"a pattern for {', '.join(MODELS)} or scaling")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*json.loads(arguments.measure))))
        return

    print("| Model | Target | hf2mlir | torch-mlir | Floor | Faster | Memory | torch-mlir's | Over the weights |")
    print("|---|---|---|---|---|---|---|---|---|")
    ratios = []
    for name in (name for name in MODELS if fnmatch(name, arguments.only)):
        floor = in_fresh_process(arguments.repeats, name, "floor", "", None)
        for target in TARGETS:
            ours, peer = (in_fresh_process(arguments.repeats, name, t, target, None) for t in ("hf2mlir", "torch-mlir"))
            ratios.append(peer["seconds"] / ours["seconds"])
            times = [f"{run['seconds']:.1f} s" for run in (ours, peer, floor)]
            memory = [f"{run['bytes'] / 2**30:.2f} GiB" for run in (ours, peer)]
            cells = [name, target, *times, f"{ratios[-1]:.1f}x", *memory, f"{ours['bytes'] / ours['weights']:.1f}x"]
            print("| " + " | ".join(cells) + " |", flush=True)
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}x faster")
    for target in TARGETS if fnmatch("scaling", arguments.only) else ():
        few, many = (in_fresh_process(arguments.repeats, "BERT-base", "hf2mlir", target, n)["seconds"] for n in (3, 30))
        print(f"30 BERT layers against 3, {target}: {many / few:.1f}x the time")


if __name__ == "__main__":
    main()
