"""A real model, written by auto-round in each published format, against the tokens that its own libraries generate.

    python -m benchmarks.published [--model ID] [--keep DIR] [FORMAT ...]

Needs the extra `writers`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import compiler

# By the name of the format: auto-round's name for it, and whether its grid is symmetric.
FORMATS = {"gptq": ("auto_gptq", True), "awq": ("auto_awq", False), "compressed-tensors": ("llm_compressor", True)}
PROMPTS = ("The capital of France is", "Once upon a time, a small robot")
NEW_TOKENS = 16
GROUP = 64


def write(model_id: str, name: str, folder: Path) -> None:
    from auto_round import AutoRound

    layout, symmetric = FORMATS[name]
    writer = AutoRound(model_id, bits=4, group_size=GROUP, sym=symmetric, iters=0, disable_opt_rtn=True)
    writer.quantize_and_save(str(folder), format=layout)


def library_model(name: str, checkpoint: Path) -> transformers.PreTrainedModel:
    """compressed-tensors reads its own format, and auto-round's plain PyTorch code the other two."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    if name != "awq":
        reader = {"quantization_config": transformers.AutoRoundConfig(backend="torch")} if name == "gptq" else {}
        # The scales too, or each weight would be rounded to 16 bits.
        return torch.nn.Module.float(load(checkpoint, **reader))
    # auto-round cannot load its own AWQ checkpoint through transformers.
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    config, tensors = transformers.AutoConfig.from_pretrained(checkpoint), load_file(checkpoint / "model.safetensors")
    del config.quantization_config
    for layer in [key.removesuffix("qweight") for key in tensors if key.endswith("qweight")]:
        values, zeros, scales = (tensors.pop(layer + part) for part in ("qweight", "qzeros", "scales"))
        tensors[f"{layer}weight"] = dequantize_gemm(values, zeros, scales.float(), 4, GROUP).T
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def write_expected(name: str, folder: Path) -> None:
    checkpoint = next(folder.rglob("model.safetensors")).parent
    model = library_model(name, checkpoint)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(checkpoint), []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True))
    (folder / "expected.json").write_text(json.dumps(texts))


def compare(name: str, folder: Path) -> bool:
    checkpoint = next(folder.rglob("model.safetensors")).parent
    entry = {"id": str(checkpoint), "name": name, "targets": "stablehlo", "sequence_length": 16, "kv_cache": 32}
    (folder / "list.yaml").write_text(json.dumps({"models": [entry]}))
    command = [sys.executable, "-m", "luigi", "--module", "pipelines", "ConvertAll", "--config", "list.yaml"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    bundle = compiler.load_bundle(folder / "artifacts" / name / "none/stablehlo")
    expected = json.loads((folder / "expected.json").read_text())
    equal = sum(
        bundle.generate(p, max_new_tokens=NEW_TOKENS, do_sample=False) == text
        for p, text in zip(PROMPTS, expected, strict=True)
    )
    program = bundle.manifest["programs"][0]
    size = (bundle.path / program.get("weights", program)["file"]).stat().st_size
    ratio = size / (checkpoint / "model.safetensors").stat().st_size
    print(f"{name}: {bundle.status}, {equal} of {len(PROMPTS)} texts equal, {ratio:.2f} of the checkpoint's size")
    return bundle.status == "verified" and equal == len(PROMPTS)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints, which are then written only once")
    arguments, passed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.formats:
            folder = (arguments.keep or Path(scratch)).absolute() / name
            if not folder.exists():
                write(arguments.model, name, folder)
            if not (folder / "expected.json").exists():
                write_expected(name, folder)
            passed.append(compare(name, folder))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
