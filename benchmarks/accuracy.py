"""Accuracy of shipped StableHLO files against float, beside PyTorch's eager `quantize_dynamic`.

    python -m benchmarks.accuracy DATA WORK [--only PATTERN]

DATA holds wikitext-{calibration,evaluation}.txt, sst2-calibration.txt, sst2-evaluation.tsv (text and label, headed) and
imagenet-{calibration,evaluation}/ (a photo's name starts with its class index). The pipeline sees only the calibration
files. WORK receives the bundles and the cache, so that a second run converts nothing.
"""

import argparse
import copy
import json
import math
import subprocess
import sys
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import compiler

LENGTH = 128
BOTH_INT8 = ("int8-dynamic", "int8-static")
FOUR_BITS = ("int4-weight", "w4a8-dynamic", "mxfp4-weight")
CASES = {
    "google-bert/bert-base-uncased": ("fill-mask", BOTH_INT8),
    "distilbert/distilgpt2": ("text-generation", BOTH_INT8),
    "HuggingFaceTB/SmolLM2-135M": ("text-generation", (*BOTH_INT8, *FOUR_BITS)),
    "openai-community/gpt2": ("text-generation", ("int8-static", *FOUR_BITS)),
    "FacebookAI/roberta-base": ("fill-mask", ("int8-static",)),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("text-classification", ("int8-static",)),
    "microsoft/resnet-50": ("image-classification", ("int8-static",)),
    "google/vit-base-patch16-224": ("image-classification", ("int8-static",)),
}
TASKS = {
    "fill-mask": (transformers.AutoModelForMaskedLM, "wikitext-calibration.txt"),
    "text-generation": (transformers.AutoModelForCausalLM, "wikitext-calibration.txt"),
    "text-classification": (transformers.AutoModelForSequenceClassification, "sst2-calibration.txt"),
    "image-classification": (transformers.AutoModelForImageClassification, "imagenet-calibration"),
}
IGNORED = -100
Example = tuple[dict[str, torch.Tensor], torch.Tensor]


def examples(model_id: str, task: str, data: Path) -> list[Example]:
    if task == "image-classification":
        processor = transformers.AutoImageProcessor.from_pretrained(model_id)
        return [
            (dict(processor(Image.open(path).convert("RGB"), return_tensors="pt")), torch.tensor([int(path.name[:3])]))
            for path in sorted((data / "imagenet-evaluation").iterdir())
        ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(text: str, **keys: bool) -> dict[str, torch.Tensor]:
        shape = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
        return dict(tokenizer(text, **shape, **keys, return_tensors="pt"))

    if task == "text-classification":
        rows = [line.rsplit("\t", 1) for line in (data / "sst2-evaluation.tsv").read_text().splitlines()[1:]]
        return [(encode(text, return_token_type_ids=False), torch.tensor([int(label)])) for text, label in rows]
    found, generator = [], torch.Generator().manual_seed(0)
    for text in (data / "wikitext-evaluation.txt").read_text().splitlines():
        inputs = encode(text.strip())
        ids = inputs["input_ids"]
        if task == "text-generation":
            labels = ids.masked_fill(inputs["attention_mask"] == 0, IGNORED).roll(-1, 1)
            labels[:, -1] = IGNORED
        else:
            hidden = torch.rand(ids.shape, generator=generator) < 0.15
            hidden &= ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
            labels, inputs["input_ids"] = (
                ids.masked_fill(~hidden, IGNORED),
                ids.masked_fill(hidden, tokenizer.mask_token_id),
            )
        found.append((inputs, labels))
    return found


def score(logits_of: Callable[[dict[str, torch.Tensor]], Any], task: str, cases: list[Example]) -> float:
    """Accuracy in percent for a classifier, and otherwise perplexity."""
    total = count = 0.0
    for inputs, labels in cases:
        with torch.no_grad():
            logits = torch.as_tensor(logits_of(inputs)).flatten(0, -2)
        if "classification" in task:
            total += 100 * float((logits.argmax(-1) == labels).sum())
        else:
            total += float(torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum"))
        count += int((labels != IGNORED).sum())
    return total / count if "classification" in task else math.exp(total / count)


def eager_scores(model_id: str, task: str, cases: list[Example], work: Path) -> dict[str, float]:
    saved = work / f"{model_id.replace('/', '--')}.json"
    if not saved.exists():
        model = TASKS[task][0].from_pretrained(model_id, dtype=torch.float32).eval()
        peer = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model), {torch.nn.Linear})

        def logits_by(module: torch.nn.Module) -> Callable[[dict[str, torch.Tensor]], Any]:
            if task != "text-classification":
                return lambda inputs: module(**inputs).logits
            return lambda inputs: (
                module(**{k: x[:, : inputs["attention_mask"].sum()] for k, x in inputs.items()}).logits
            )

        scores = {"float": score(logits_by(model), task, cases), "peer": score(logits_by(peer), task, cases)}
        saved.write_text(json.dumps(scores | {"bytes": 4 * sum(p.numel() for p in model.parameters())}))
    return json.loads(saved.read_text())


def convert(model_id: str, task: str, recipe: str, data: Path, work: Path) -> tuple[Path, float]:
    """The bundle's folder, and the seconds that its quantization took."""
    entry = {"id": model_id, "task": task, "quantize": recipe, "targets": "stablehlo"}
    entry |= {"sequence_length": LENGTH} if task == "text-generation" else {}
    entry["calibration"] = str(data / TASKS[task][1])
    (work / "list.yaml").write_text(json.dumps({"models": [entry]}))
    luigi = [sys.executable, "-m", "luigi", "--module", "pipelines", "ConvertAll", "--config", str(work / "list.yaml")]
    subprocess.run(
        [*luigi, "--artifacts-dir", str(work / "artifacts"), "--cache-dir", str(work / "cache")],
        stdout=sys.stderr,
        check=False,
    )
    name, index = model_id.replace("/", "--"), json.loads((work / "artifacts" / "index.json").read_text())
    result = next(each for each in index["bundles"] if (each["name"], each["quantize"]) == (name, recipe))
    if result["status"] == "failed":
        sys.exit(f"{model_id} {recipe} failed: {result['error']}")
    return work / "artifacts" / result["path"], result["seconds"]["quantize"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", default="*", help="a pattern for `model recipe`")
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    print("| Model | Recipe | Status | Float | hf2mlir | `quantize_dynamic` | As asked | Size | Bits | Quantizing |")
    print("|---|---|---|---|---|---|---|---|---|---|", flush=True)
    for model_id, (task, recipes) in CASES.items():
        for recipe in (recipe for recipe in recipes if fnmatch(f"{model_id} {recipe}", arguments.only)):
            folder, seconds = convert(model_id, task, recipe, data, work)
            bundle, cases = compiler.load_bundle(folder), examples(model_id, task, data)
            eager = eager_scores(model_id, task, cases, work)
            ours = score(lambda inputs, run=bundle.run: run(**inputs)["logits"].copy(), task, cases)  # type: ignore[misc]
            if "classification" in task:
                against = [f"{value - eager['float']:+.2f} points" for value in (ours, eager["peer"])]
            else:
                against = [f"x{value / eager['float']:.3f}" for value in (ours, eager["peer"])]
            share = bundle.manifest["quantization"]["quantized_share"]["layers"]
            size = bundle.manifest["programs"][0]["bytes"] / eager["bytes"]
            cells = [model_id, recipe, bundle.status, f"{eager['float']:.2f}", *against, f"{share:.0%}", f"{size:.3f}"]
            bits = bundle.manifest["quantization"]["mean_bits"]
            print("| " + " | ".join([*cells, f"{bits:.2f}", f"{seconds:.0f} s"]) + " |", flush=True)


if __name__ == "__main__":
    main()
