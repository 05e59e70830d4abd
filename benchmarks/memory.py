"""Time, disk and peak anonymous memory of each stage, for large models as int4 StableHLO with external weights.

    python -m benchmarks.memory WORK smollm
    python -m benchmarks.memory WORK smollm-generating --data DATA
    python -m benchmarks.memory WORK llama-8b [--layers N]
    python -m benchmarks.memory WORK depth

DATA holds wikitext-{calibration,evaluation}.txt. `llama-8b` has Llama-3-8B's shape and random bf16 weights, and `depth`
compares 3 and 30 layers of a narrower one. Memory is that of the whole process tree, with shared pages counted once and
mapped files left out. It needs Linux. WORK receives the checkpoints, the cache and the bundles.
"""

import argparse
import json
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.batches import LUIGI
from benchmarks.estimates import footprint
from benchmarks.subjects import downloaded
from pipelines import model_list
from pipelines.execution import estimates

SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
NARROW = {"hidden_size": 1024, "intermediate_size": 4096, "num_key_value_heads": 8, "vocab_size": 8192}
STAGES = ("Quantize", "Export", "Lower", "Verify", "Bundle")
GIB = 2**30


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def tree_bytes(root: psutil.Process, file: str, fields: str) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/{file}").read_text()
                total += 1024 * sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", text)))
    return total


def next_peak(root: psutil.Process, peak: int) -> int:
    """The exact figure walks every mapped page, so it is read only when a cheap bound passes the peak."""
    if tree_bytes(root, "status", "RssAnon|RssShmem|VmSwap") <= peak:
        return peak
    return max(peak, tree_bytes(root, "smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss"))


def measure(command: list[str], limit: float) -> Cost:
    before, start, peak = os.times(), time.perf_counter(), 0
    with psutil.Popen(command, stdout=sys.stderr) as process:
        try:
            while process.poll() is None:
                if (peak := next_peak(process, peak)) > limit:
                    sys.exit(f"stopped at {peak / GIB:.1f} GiB")
                time.sleep(0.1)
        finally:
            with suppress(psutil.Error):
                for each in (*process.children(recursive=True), process):
                    each.kill()
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    return Cost(time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4]), peak)


def disk_bytes(*folders: Path) -> int:
    """A file with several names counts once."""
    files = [file.stat() for folder in folders for file in folder.rglob("*") if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def random_llama(folder: Path, layers: int, sizes: dict[str, int]) -> Path:
    """A shard for each tensor, so that writing it takes no more memory than converting it."""
    import torch
    import transformers
    from safetensors.torch import save_file

    if not (index := folder / "model.safetensors.index.json").exists():
        config = transformers.LlamaConfig(num_hidden_layers=layers, architectures=["LlamaForCausalLM"], **sizes)
        config.save_pretrained(folder)
        with torch.device("meta"):
            shapes = transformers.LlamaForCausalLM(config).state_dict()
        torch.manual_seed(0)
        for name, like in shapes.items():
            values = torch.empty(like.shape).normal_(float(like.dim() == 1), 0.02)
            save_file({name: values.bfloat16()}, folder / f"{name}.safetensors", {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}))
    return folder


def convert(work: Path, checkpoint: Path, limit: float, stages: list[str], **keys: Any) -> dict[str, Cost]:
    """Each stage is a command of its own, which finds the stages before it in the cache."""
    work.mkdir(parents=True, exist_ok=True)
    entry = {"name": "model", "id": str(checkpoint), "quantize": "int4-weight", "targets": "stablehlo"}
    (work / "list.yaml").write_text(
        json.dumps({"models": [entry | {"weights": "external", "sequence_length": 128} | keys]})
    )
    flags = ["--model", "model", "--config", str(work / "list.yaml")]
    flags += ["--artifacts-dir", str(work / "artifacts"), "--cache-dir", str(work / "cache")]
    print(f"\n{work.name}\n\n| Stage | Time | CPU time | Peak | Estimate | Disk so far |\n" + "|---" * 6 + "|")
    (variant,) = model_list.load(str(work / "list.yaml")).variants
    size = footprint(variant)
    costs = {}
    for stage in stages:
        cost = costs[stage] = measure([*LUIGI, stage, *flags], limit)
        disk = disk_bytes(work / "cache", work / "artifacts")
        cells = f"{cost.seconds:.0f} s | {cost.cpu_seconds:.0f} s | {cost.peak_bytes / GIB:.2f} GiB"
        estimate = estimates.memory(stage.lower(), variant, size)
        print(f"| {stage} | {cells} | {estimate / GIB:.2f} GiB | {disk / GIB:.2f} GiB |", flush=True)
    weights = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    print(f"\nThe checkpoint has {weights / GIB:.2f} GiB. The cache and the bundle take {disk / weights:.2f} of that.")
    if "Bundle" in stages:
        manifest = json.loads((bundle_folder(work) / "manifest.json").read_text())
        print(f"The bundle is {manifest['status']}. Its quality: {manifest['quantization']['quality']}", flush=True)
    return costs


def bundle_folder(work: Path) -> Path:
    return work / "artifacts" / "model" / "int4-weight" / "stablehlo"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("case", choices=["smollm", "smollm-generating", "llama-8b", "depth"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--limit-gib", type=float, default=13, help="stop a stage that takes more")
    arguments = parser.parse_args()
    work, case, limit = arguments.work.resolve(), arguments.case, arguments.limit_gib * GIB

    if case == "depth":
        folders = [random_llama(work / f"narrow-{layers}-checkpoint", layers, NARROW) for layers in (3, 30)]
        stages = [stage for stage in STAGES[:3] if stage in arguments.stages]
        few, many = (
            convert(each.with_name(f"{each.name}-work"), each, limit, stages, max_loss=None) for each in folders
        )
        print(
            "\nTen times the layers:", ", ".join(f"{s} x{many[s].peak_bytes / few[s].peak_bytes:.2f}" for s in stages)
        )
    elif case == "llama-8b":
        checkpoint = random_llama(work / f"llama-{arguments.layers}-checkpoint", arguments.layers, LLAMA_8B)
        convert(work / f"llama-{arguments.layers}", checkpoint, limit, arguments.stages, max_loss=None)
    else:
        checkpoint = downloaded(SMOLLM)
        keys: dict[str, Any] = {"max_loss": None}
        if case == "smollm-generating":
            if arguments.data is None:
                parser.error("this case needs --data")
            keys = {
                "kv_cache": 256,
                **{k: str(arguments.data.resolve() / f"wikitext-{k}.txt") for k in ("calibration", "evaluation")},
            }
        convert(work / case, checkpoint, limit, arguments.stages, **keys)
        if "kv_cache" in keys and "Bundle" in arguments.stages:
            import compiler

            question = [{"role": "user", "content": "What is the capital of France?"}]
            print(compiler.load_bundle(bundle_folder(work / case)).generate(question, max_new_tokens=10))


if __name__ == "__main__":
    main()
