"""What the pipeline's benchmarks share: tiny local models, and the `luigi` command with its cost."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LUIGI = [str(Path(sys.executable).with_name("luigi")), "--module", "pipelines"]


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float  # of the command and all that it started; steadier than `seconds` on a busy machine
    parent_bytes: int  # the largest resident size of the command's own process


def save_models(folder: Path, count: int) -> list[str]:
    """Two-layer nets with different weights, as .pt2 files."""
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)).eval()
    torch.manual_seed(0)
    program = torch.export.export(net, (torch.randn(2, 16),))
    names = [f"net{number}.pt2" for number in range(count)]
    for name in names:
        for weight in program.state_dict.values():
            weight.data.normal_()
        torch.export.save(program, folder / name)
    return names


def convert_all(folder: Path, label: str, models: list[str], **defaults: object) -> list[str]:
    """The command for a list of these models, with a cache and an artifacts directory of its own."""
    (folder / f"{label}.yaml").write_text(json.dumps({"defaults": defaults, "models": models}))
    places = ["--artifacts-dir", str(folder / label), "--cache-dir", str(folder / f"{label}-cache")]
    return [*LUIGI, "ConvertAll", "--config", str(folder / f"{label}.yaml"), *places]


def measure(command: list[str]) -> Cost:
    before, start, peak = os.times(), time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    seconds, after = time.perf_counter() - start, os.times()
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, cpu_seconds, peak)


def index_of(artifacts: Path) -> list[dict]:
    return json.loads((artifacts / "index.json").read_text())["bundles"]
