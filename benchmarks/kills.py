"""Kills a batch at random moments, and compares what it ends with to an undisturbed run: python -m benchmarks.kills"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.batches import convert_all, index_of, measure, save_models
from compiler.files import sha256

# A kill comes this many progress lines into a run at most, so that kills land in stages and not in the imports.
MAX_LINES = 14


def programs(artifacts: Path) -> dict[str, str]:
    """Also checks that each published bundle is whole."""
    found = {}
    for folder in artifacts.glob("*/*/[!.]*"):
        manifest = json.loads((folder / "manifest.json").read_text())
        for name, digest in manifest["files"].items():
            assert sha256(folder / name) == digest, f"{folder / name} is damaged"
        for name in {program[key] for program in manifest["programs"] for key in ("file", "mlir")}:
            found[str((folder / name).relative_to(artifacts))] = manifest["files"][name]
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(family: list[psutil.Process]) -> int:
    deadline = time.monotonic() + 5
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return sum(map(is_alive, family))


def kill_once(command: list[str], chance: random.Random) -> tuple[str, int]:
    """The last line before the kill, and how many processes outlived it."""
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        lines = [run.stdout.readline() for _ in range(chance.randint(2, MAX_LINES))]
        time.sleep(chance.uniform(0, 0.1))
        if run.poll() is not None or not lines[-1][:1].isdigit():
            sys.exit("the batch was finished before the last kill; give it more --models")
        family = run.children(recursive=True)
        run.kill()
    return lines[-1].strip(), survivors(family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--models", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, outlived = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = save_models(folder, arguments.models)
        measure(convert_all(folder, "undisturbed", models))
        command = convert_all(folder, "killed", models)
        for number in range(arguments.kills):
            workers = 1 + number % 2
            line, left = kill_once([*command, "--workers", str(workers)], chance)
            outlived += left
            whole = len(programs(folder / "killed"))
            print(f"kill {number + 1}, --workers {workers}, after [{line}]: {whole} program files whole", flush=True)
        measure(command)
        expected, actual = programs(folder / "undisturbed"), programs(folder / "killed")
        bundles = len(index_of(folder / "killed"))
    same = sum(actual.get(name) == digest for name, digest in expected.items())
    print(f"{same} of {len(expected)} program files in {bundles} bundles are identical; {outlived} processes survived")
    sys.exit(actual != expected or outlived > 0)


if __name__ == "__main__":
    main()
