"""int8-integer on real models: quality against float, bit-exactness on the reference model, and Vela's NPU share.

    python benchmarks/integer.py DATA_FOLDER [resnet|minilm|distilbert ...] [--out FOLDER] [--max-loss X]

DATA_FOLDER holds imagenet-calibration/ and imagenet-evaluation/ (each name starts with its class index),
sst2-calibration.txt, sst2-evaluation.tsv, wikitext-calibration.txt and wikitext-evaluation.txt.
"""

import argparse
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from compiler import stages
from compiler.frontend.loading import load_subject
from compiler.recipes.integer.rewrite import simulate
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.verify.exported import Exported

MODELS = {
    "resnet": ("microsoft/resnet-50", "imagenet-calibration", "imagenet-evaluation"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "wikitext-calibration.txt", "wikitext-evaluation.txt"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2-calibration.txt",
        "sst2-evaluation.tsv",
    ),
}
SST2_TOKENS = 56  # the longest sentence has 54


def convert(snapshot: Path, variant: Variant, folder: Path) -> Path:
    plan, exported, lowered, verified, bundle = folders = [
        folder / name for name in ("plan", "exported", "lowered", "verified", "bundle")
    ]
    for each in folders:
        each.mkdir(parents=True)
    stages.quantize(snapshot, variant, plan)
    stages.export(snapshot, variant, plan, exported)
    stages.lower(exported, variant, lowered)
    stages.verify(exported, lowered, variant, verified, folder / "reproducer")
    stages.bundle(exported, lowered, verified, variant, {"id": variant.source.id}, bundle)
    return bundle


def token_cosine(snapshot: Path, variant: Variant, folder: Path) -> float:
    """The manifest's cosine is of whole samples. This one is of each token, between the simulation and the model."""
    subject, graph = load_subject(snapshot, variant), Exported.load(folder / "exported").graphs["main"]
    cosines = []
    with torch.no_grad():
        for batch in subject.data().evaluation:
            pair = subject.probe.module(*batch.inputs), simulate(graph, batch.inputs)
            cosines.append(torch.cosine_similarity(*(each["last_hidden_state"][batch.masks[0]] for each in pair)))
    return float(torch.cat(cosines).mean())


def vela(program: Path, folder: Path) -> str:
    command = [Path(sys.executable).with_name("vela"), program, "--accelerator-config", "ethos-u85-256"]
    done = subprocess.run([*command, "--output-dir", folder], capture_output=True, text=True, check=False)
    return (
        "; ".join(re.findall(r"[CN]PU operators = .*", done.stdout)) or f"failed: {(done.stdout + done.stderr)[-600:]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, help="keep the bundles in this new folder")
    parser.add_argument("--max-loss", type=float, default=RECIPES["int8-integer"].max_loss)
    arguments = parser.parse_args()
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("compiler").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or MODELS:
            model, calibration, evaluation = MODELS[name]
            data = {"calibration": arguments.data / calibration, "evaluation": arguments.data / evaluation}
            variant = Variant.of(
                name, model, quantize="int8-integer", target="tosa", max_loss=arguments.max_loss, **data
            )
            if name == "distilbert":
                variant = variant.but(sequence_length=(SST2_TOKENS,))
            folder, start = (arguments.out or Path(scratch)) / name, time.process_time()
            snapshot = Path(snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]))
            bundle = convert(snapshot, variant, folder)
            manifest = json.loads((bundle / "manifest.json").read_text())
            report = manifest["quantization"]
            print(f"{model}: {manifest['status']} in {time.process_time() - start:.0f} CPU-seconds, {manifest['tosa']}")
            print(f"  {report['quality']}\n  widened {len(report['raised'])} of {len(report['layers'])} layers")
            if name == "minilm":
                print(f"  mean cosine over real tokens: {token_cosine(snapshot, variant, folder):.4f}")
            print(f"  Vela: {vela(bundle / 'main.tosa', folder / 'vela')}", flush=True)


if __name__ == "__main__":
    main()
