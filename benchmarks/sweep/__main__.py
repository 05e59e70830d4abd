"""python -m benchmarks.sweep [MODEL_TYPE ...] [--task text|picture] [--retry STATUS ...] [--fresh]"""

import argparse
import contextlib
import gc
import importlib
import itertools
import logging
import math
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint; the Hub reads this when it is imported
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # each program runs only twice

import msgspec
import psutil
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.sweep import generating, report, trial
from compiler import conversion
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.variant import Variant

ROOT = Path(__file__).parents[2]
_CPU_SECONDS, _WALL_SECONDS, _MEMORY_BYTES = 90, 900, 3 << 30
_SHARED_IMPORTS = ["jax.extend.backend", "tosa_tools.tosa_reference_model", "transformers.backbone_utils"]
_SHARED_IMPORTS += [
    "ai_edge_litert.interpreter",
    "compiler.devices.litert.emitter",
    "compiler.devices.litert.importing",
    "compiler.devices.litert.rules",
    "compiler.generation.subjects",
    "compiler.targets.tosa.backend",
    "compiler.targets.stablehlo.backend",
]
_SHARED_IMPORTS += [f"transformers.{name}" for name in ("modeling_layers", "masking_utils", "generation.utils")]


def _child(steps: Callable[[str], Iterator[trial.Outcome]], model_type: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 5))  # the first sends SIGXCPU
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for outcome in steps(model_type):
        outcome.cpu_seconds = round(sum(os.times()[:4]), 1)
        pipe.send(outcome)


def run_isolated(model_type: str, steps: Callable[[str], Iterator[trial.Outcome]] = trial.outcomes) -> trial.Outcome:
    """In a process of its own, which is ended if it takes too much."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(steps, model_type, writer), daemon=True)
    child.start()
    writer.close()
    outcome, limit, deadline = trial.Outcome(model_type, trial.NOT_BUILT), None, time.monotonic() + _WALL_SECONDS
    with contextlib.suppress(EOFError):
        while limit is None:
            if reader.poll(0.2):
                outcome = reader.recv()
            elif psutil.Process(child.pid).memory_info().rss > _MEMORY_BYTES:
                limit = "memory limit"
            elif time.monotonic() > deadline:
                limit = "time limit"
    child.join(0 if limit else 10)
    status = child.exitcode
    child.kill()
    child.join()
    if status == -signal.SIGXCPU:
        limit, outcome.cpu_seconds = "time limit", _CPU_SECONDS
    ending = limit or f"crash ({signal.Signals(-status).name if status and status < 0 else status})"
    if outcome.cause == trial.UNFINISHED:
        outcome.cause = ending
    elif (limit or status) and outcome.device_miss == trial.UNFINISHED:
        outcome.device_miss = ending
    return outcome


def _warm_up() -> None:
    """Pay once for the imports that every child needs. Forking is safe: one thread, and XLA has not run."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("compiler").setLevel(logging.ERROR)
    for name in _SHARED_IMPORTS:
        importlib.import_module(name)
    subject = subject_from_module(torch.nn.GLU(), (torch.ones(2, 2),), None, Variant())
    conversion.capture_program(subject.calibration_program)
    gc.freeze()


def main() -> int:
    statuses = (trial.FAILED, trial.NOT_CAPTURED, trial.NOT_LOADED, trial.NOT_BUILT)
    parser = argparse.ArgumentParser(description="Without arguments, goes on from where the last run stopped.")
    parser.add_argument("model_types", nargs="*", help="run these, even if they have a result")
    parser.add_argument("--task", choices=generating.TASKS, help="generate, in place of one forward pass")
    parser.add_argument("--retry", nargs="+", default=[], choices=statuses, help="also run those that ended so")
    parser.add_argument("--fresh", action="store_true", help="forget earlier results")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no model after this long")
    parser.add_argument("--results", type=Path, help="by default a file in build/ for each task")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "architectures.md")
    arguments = parser.parse_args()
    task = generating.TASKS.get(arguments.task)
    model_types, steps = (set(task.model_types), task.outcomes) if task else (set(MODEL_MAPPING_NAMES), trial.outcomes)
    arguments.results = arguments.results or ROOT / "build" / f"sweep{f'-{arguments.task}' if task else ''}.jsonl"
    if unknown := set(arguments.model_types) - model_types:
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")

    def saved() -> dict[str, trial.Outcome]:
        rows = msgspec.json.Decoder(trial.Outcome).decode_lines(arguments.results.read_bytes())
        return {row.model_type: row for row in rows if row.model_type in model_types}

    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.open("w" if arguments.fresh else "a").close()
    done = {name for name, outcome in saved().items() if outcome.status not in arguments.retry}
    _warm_up()
    # In a scrambled order, so that a run that stops early is a fair sample.
    waiting = sorted(model_types - done, key=lambda name: zlib.crc32(name.encode()))
    end = time.monotonic() + 60 * arguments.minutes
    for name in itertools.takewhile(lambda _: time.monotonic() < end, arguments.model_types or waiting):
        outcome = run_isolated(name, steps)
        with arguments.results.open("a") as file:
            print(msgspec.json.encode(outcome).decode(), file=file)
        print(f"{name}: {outcome.status} {outcome.cause} {outcome.reason}", flush=True)

    results = saved()
    print(report.task_summary(task, results) if task else report.summary(results))
    if not arguments.model_types or set(results) == model_types:  # a few must not replace the table
        old = arguments.page.read_text(encoding="utf-8") if arguments.page.exists() else ""
        arguments.page.write_text(report.updated(old, task, results), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
