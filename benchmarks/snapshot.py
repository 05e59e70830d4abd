"""Hashes of all that tiny models convert to, for telling whether two commits give the same output.

    python -m benchmarks.snapshot OUT.json [--against EARLIER.json]

It uses only the `luigi` command and the files that it leaves, so `--code` can name a checkout of any other commit.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

NETS = """
import torch
from torch import nn


def disturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def conv():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Conv2d(8, 8, 3, groups=8), nn.Hardswish(), nn.Flatten(), nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()
    return disturbed(nn.Sequential(*stem, *head, nn.Linear(32, 5))), (torch.randn(1, 3, 8, 8),)


class Unsupported(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x) + torch.linalg.svdvals(x)


def refused():
    return Unsupported(), (torch.eye(3),)
"""
RECIPES = ["none", "fp16", "bf16", "int8-weight", "int4-weight", "int8-dynamic", "int8-static", "int8-integer"]
TEXT = {"sequence_length": 8, "calibration": "lines.txt", "max_loss": None}
MODELS = [
    {"name": "conv", "factory": "nets.py:conv", "quantize": RECIPES, "max_loss": None},
    {"name": "linalg", "factory": "nets.py:conv", "quantize": ["none", "int8-dynamic"], "targets": "linalg"},
    {"name": "typed", "factory": "nets.py:conv", "quantize": "int8-weight", "stablehlo": {"quantized_types": True}},
    {"name": "refused", "factory": "nets.py:refused"},
    {"name": "encoder", "id": "./encoder", "quantize": ["none", "int8-static", "int8-integer"], **TEXT},
    {"name": "searched", "id": "./encoder", "quantize": ["int8-static", "int8-integer"], **TEXT, "max_loss": 1e-5},
    {"name": "cached", "id": "./decoder", "quantize": ["none", "int4-weight"], "kv_cache": 16, **TEXT},
    {"name": "buckets", "id": "./decoder", "sequence_length": [4, 8], "weights": "external"},
    {"name": "symbolic", "id": "./decoder", "batch_size": "dynamic", "sequence_length": "dynamic"},
]
_LOCATION = re.compile(rb"[\w.]{1,40}\.py(\":\d+:\d+|:\d+)")


def write_models(folder: Path) -> None:
    words = ["[PAD]", "[UNK]", "[END]", *(f"w{index}" for index in range(61))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", eos_token="[END]")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 32}
    torch.manual_seed(0)
    for name, model in {
        "encoder": transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
        "decoder": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2)),
    }.items():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    lines = (" ".join(f"w{(row * 7 + at * at) % 61}" for at in range(3 + row % 9)) for row in range(40))
    (folder / "lines.txt").write_text("\n".join(lines))
    (folder / "nets.py").write_text(NETS)
    (folder / "list.yaml").write_text(json.dumps({"models": MODELS}))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def flattened(value: object, place: str) -> dict[str, object]:
    """A manifest key by key, so that a comparison names what moved."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "name" in item for item in value):
        value = {f"{index}:{item['name']}": item for index, item in enumerate(value)}
    if not isinstance(value, dict) or not value:
        return {place: digest(json.dumps(value, sort_keys=True).encode()) if isinstance(value, list) else value}
    return {inner: leaf for key, item in value.items() for inner, leaf in flattened(item, f"{place}.{key}").items()}


def bundle_hashes(folder: Path) -> dict[str, object]:
    manifest = json.loads((folder / "manifest.json").read_text())
    files = manifest.pop("files")
    for program in manifest["programs"]:
        # Bytecode holds the lines of traced code, which move. The text and the runs' figures stand for it.
        del program["bytes"], files[program["mlir"]]
        for name in {f"{program['name']}.mlir", program["file"]} - {program["mlir"]}:
            files[name] = digest(_LOCATION.sub(b"", (folder / name).read_bytes()))
    return {name: found[:16] for name, found in files.items()} | flattened(manifest, "manifest")


def snapshot(code: Path) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, hashes = Path(scratch), {}
        write_models(folder)
        command = [
            Path(sys.executable).with_name("luigi"),
            "--module",
            "pipelines",
            "ConvertAll",
            "--config",
            "list.yaml",
        ]
        environment = os.environ | {"PYTHONPATH": str(code.resolve()), "OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=False)
        for row in json.loads((folder / "artifacts/index.json").read_text())["bundles"]:
            found = bundle_hashes(folder / "artifacts" / row["path"]) if "path" in row else {"error": row["error"]}
            hashes |= {f"{row['name']}/{row['quantize']}/{row['target']} {key}": item for key, item in found.items()}
    return hashes


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--code", type=Path, default=Path(__file__).parents[1], help="the checkout to convert with")
    parser.add_argument("--against", type=Path, help="an earlier snapshot; each difference is printed")
    given = parser.parse_args()
    now = snapshot(given.code)
    given.out.write_text(json.dumps(now, indent=1))
    before = json.loads(given.against.read_text()) if given.against else now
    changed = [key for key in {**before, **now} if before.get(key, "absent") != now.get(key, "absent")]
    for key in changed:
        print(f"{key}: {before.get(key, 'absent')} -> {now.get(key, 'absent')}")
    print(f"{len(now)} entries, {len(changed)} changed")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
