"""An integer-only recipe on real models: quality against float, and Vela's cycles and memory on an Ethos-U.

    python -m benchmarks.integer DATA_FOLDER [MODEL ...] [--recipe NAME] [--npu DEVICE] [--out FOLDER]
                                 [--max-loss X] [--no-verify]

DATA_FOLDER holds imagenet-calibration/ and imagenet-evaluation/ (each name starts with its class index),
sst2-calibration.txt, sst2-evaluation.tsv, wikitext-calibration.txt and wikitext-evaluation.txt.
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.subjects import downloaded
from compiler import conversion, stages
from compiler.loading import load_subject
from compiler.lowering.plan import Plan
from compiler.quantize.integer.rewrite import simulate
from compiler.spec.devices import NPUS
from compiler.spec.recipes import INTEGER, RECIPES
from compiler.spec.variant import Variant
from compiler.verify import programs
from compiler.verify.exported import Exported

_IMAGES = {"calibration": "imagenet-calibration", "evaluation": "imagenet-evaluation"}
_TEXT = {"calibration": "wikitext-calibration.txt", "evaluation": "wikitext-evaluation.txt"}
_SENTENCES = {"calibration": "sst2-calibration.txt", "evaluation": "sst2-evaluation.tsv"}
MODELS = {
    "resnet": ("microsoft/resnet-50", _IMAGES, {}),
    "vit": ("google/vit-base-patch16-224", _IMAGES, {}),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", _TEXT, {}),
    # The longest sentence has 54 tokens.
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        _SENTENCES,
        {"sequence_length": (56,)},
    ),
    "smollm": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _TEXT,
        {"sequence_length": (64,), "kv_cache": 256, "max_loss": 0.1},
    ),
    "smollm-base": ("HuggingFaceTB/SmolLM2-135M", _TEXT, {"sequence_length": (128,), "kv_cache": 256}),
    "gpt2": ("openai-community/gpt2", _TEXT, {"sequence_length": (128,), "kv_cache": 256}),
}


def token_cosine(snapshot: Path, variant: Variant, exported: Exported) -> float:
    """The manifest's cosine is of whole samples. This one is of each token, between the simulation and the model."""
    subject, cosines = load_subject(snapshot, variant), []
    with torch.no_grad():
        for batch in subject.data().evaluation:
            pair = subject.calibration_program.module(*batch.inputs), simulate(exported.graphs["main"], batch.inputs)
            cosines.append(torch.cosine_similarity(*(each["last_hidden_state"][batch.masks[0]] for each in pair)))
    return float(torch.cat(cosines).mean())


def measure(variant: Variant, folder: Path, verifies: bool) -> None:
    start, (planned, traced, written) = time.process_time(), (folder / name for name in ("plan", "exported", "lowered"))
    for each in (planned, traced, written):
        each.mkdir(parents=True)
    snapshot = downloaded(variant.source.id or "")
    stages.quantize(snapshot, variant, planned)
    report = Plan.load(planned).report
    quality, widths = report.quality, Counter(layer.precision for layer in report.raised)
    print(f"{variant.source.id}: {quality.metric} {quality.float_value} -> {quality.value} on {quality.samples}")
    print(f"  {report.mean_bits} bits for each weight; widened: {dict(widths)}", flush=True)
    stages.export(snapshot, variant, planned, traced)
    exported = Exported.load(traced)
    if variant.name == "minilm" and len(exported.graphs) == 1:  # with a host's program, `main` takes no tokens
        print(f"  mean cosine over real tokens: {token_cosine(snapshot, variant, exported):.4f}")
    lowered = conversion.lower(exported, variant, written)
    for program in lowered.programs:
        if npu := program.npu:
            memory = f"{npu.sram_bytes / 2**10:,.0f} KiB of SRAM, {npu.flash_bytes / 2**20:.1f} MiB of flash"
            print(f"  {program.name} on {npu.device}: {npu.cycles / 1e6:.1f}M cycles, {memory}", flush=True)
    if verifies:
        programs.verify(exported, lowered, written, variant, folder / "reproducer")
    print(f"  {'bit-exact' if verifies else 'not verified'}, in {time.process_time() - start:.0f} CPU-seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--recipe", choices=[r.name for r in RECIPES.values() if r.integer_only], default=INTEGER.name)
    parser.add_argument("--npu", choices=NPUS)
    parser.add_argument("--out", type=Path, help="keep the programs in this new folder")
    parser.add_argument("--max-loss", type=float, help="by default, the recipe's")
    parser.add_argument("--no-verify", action="store_true", help="skip Arm's reference model, which is slow")
    given = parser.parse_args()
    max_loss = RECIPES[given.recipe].max_loss if given.max_loss is None else given.max_loss
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("compiler").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models or MODELS:
            model, files, keys = MODELS[name]
            keys = {"max_loss": max_loss, **keys, **{role: given.data / file for role, file in files.items()}}
            variant = Variant.of(name=name, id=model, quantize=given.recipe, target="tosa", npu=given.npu, **keys)
            measure(variant, (given.out or Path(scratch)) / name, not given.no_verify)


if __name__ == "__main__":
    main()
