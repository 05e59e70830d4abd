"""Presses Ctrl-C at random moments of a batch with four workers: python -m benchmarks.interrupts"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.batches import convert_all, save_models
from benchmarks.kills import programs, survivors

MAX_LINES = 12
PATIENCE = 10


def interrupt_once(command: list[str], chance: random.Random, in_imports: bool) -> tuple[str, float, bool]:
    """When Ctrl-C came, how long the command took to end, and whether it stopped as it should."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on its deafness
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0) as run:
        lines = ["start"] + [run.stdout.readline() for _ in range(0 if in_imports else chance.randint(2, MAX_LINES))]
        time.sleep(chance.uniform(0, 5 if in_imports else 0.2))
        if run.poll() is not None:
            sys.exit("the batch was finished before the last Ctrl-C; give it more --models")
        family, start = run.children(recursive=True), time.monotonic()
        os.killpg(run.pid, signal.SIGINT)
        try:
            status = run.wait(PATIENCE)
        except psutil.TimeoutExpired:
            run.kill()
            status = 0
    return lines[-1].strip(), time.monotonic() - start, status != 0 and not survivors(family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--models", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, stopped, slowest = random.Random(arguments.seed), 0, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = [*convert_all(folder, "batch", save_models(folder, arguments.models)), "--workers", "4"]
        for number in range(arguments.runs):
            moment, seconds, has_stopped = interrupt_once(command, chance, in_imports=number % 4 == 0)
            programs(folder / "batch")
            stopped, slowest = stopped + has_stopped, max(slowest, seconds)
            print(
                f"{number + 1}: after [{moment}], {'stopped' if has_stopped else 'NOT STOPPED'} in {seconds:.1f} s",
                flush=True,
            )
    print(
        f"{stopped} of {arguments.runs} runs stopped with a non-zero status and no process left, within {slowest:.1f} s"
    )
    sys.exit(stopped < arguments.runs)


if __name__ == "__main__":
    main()
