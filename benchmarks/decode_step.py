"""Time one generated token on XLA: a cached decode step, beside rerunning the whole cache-free program.

    python benchmarks/decode_step.py [MODEL] [--length 128]

transformers' own cached step is timed in the same run. The three take turns, so that a busy machine slows them alike.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

import compiler


def convert(model: str, length: int, folder: Path) -> tuple[compiler.Bundle, compiler.Bundle]:
    entries = [
        {"name": "whole", "sequence_length": length},
        {"name": "cached", "sequence_length": 16, "kv_cache": length},
    ]
    listed = {"defaults": {"targets": ["stablehlo"]}, "models": [{"id": model, **entry} for entry in entries]}
    (folder / "models.yaml").write_text(yaml.safe_dump(listed))
    command = [sys.executable, "-m", "luigi", "--module", "pipelines", "ConvertAll", "--config", folder / "models.yaml"]
    subprocess.run([*command, "--artifacts-dir", folder / "artifacts", "--cache-dir", folder / "cache"], check=True)
    whole, cached = (compiler.load_bundle(folder / "artifacts" / entry["name"] / "none/stablehlo") for entry in entries)
    return whole, cached


def sample_call(bundle: compiler.Bundle, name: str) -> Callable[[], object]:
    """The call as a user makes it, with its checks and the copies of the cache."""
    program = next(program for program in bundle.manifest["programs"] if program["name"] == name)
    sample = bundle.path / program["samples"][0]
    inputs = {spec["name"]: np.load(sample / f"{spec['name']}.npy") for spec in program["inputs"]}
    return lambda: bundle.program(name)(**inputs)


def transformers_step(name: str, length: int) -> Callable[[], object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.arange(length)[None]
    cache = transformers.DynamicCache(config=model.config)
    model(ids[:, :-1], cache=cache, use_cache=True)

    def step() -> None:
        model(ids[:, -1:], cache=cache, use_cache=True)
        cache.crop(-1)

    return step


def median_seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # the first call compiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=128, help="tokens of the whole program, and slots of the cache")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        whole, cached = convert(arguments.model, arguments.length, Path(folder))
        calls = {
            "decode step on XLA": sample_call(cached, "decode"),
            f"{arguments.length}-token program on XLA": sample_call(whole, "main"),
            "transformers' cached step": transformers_step(arguments.model, arguments.length),
        }
        medians = median_seconds(calls, arguments.rounds)
    for name, seconds in medians.items():
        print(f"{name:28} {1000 * seconds:7.1f} ms  {seconds / medians['decode step on XLA']:5.2f} x the decode step")


if __name__ == "__main__":
    main()
