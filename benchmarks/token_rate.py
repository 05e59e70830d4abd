"""Tokens a second of a language model's bundles, beside transformers' float32 `generate` and beside llama.cpp.

    python -m benchmarks.token_rate FOLDER [--recipes none,int8-weight] [--cache 512] [--runners xla,iree,litert]
        [--cache-dtype float32] [--llama-cpp BIN] [--plain] [--verify] [--prepare]

FOLDER keeps the bundles for the next run. All generate the same number of tokens from one prompt, whose own time is
included, and they take turns so that a busy machine slows them alike. BIN holds llama-bench and llama-quantize, as
conda-forge's llama.cpp does; that comparison also needs `pip install gguf`, and a Llama model. The share of the
bandwidth counts every weight once for each token, which is too much for a mixture of experts.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs

import compiler
from benchmarks.subjects import downloaded
from compiler import conversion
from compiler.bundle.publishing import new_bundle
from compiler.bundle.writing import complete_bundle
from compiler.loading import load_subject
from compiler.runtime.generation import Generator
from compiler.runtime.programs import Programs
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant

PROMPT = "The old lighthouse stood at the edge of the cliff, and every night"
CHUNK, NEW_TOKENS = 32, 64
_GGUF_TYPES = ("F32", "Q8_0", "Q4_0")


def bundle_of(snapshot: Path, variant: Variant, parent: Path, model: str, verified: bool = False) -> compiler.Bundle:
    """Made in a folder under `parent`, unless it is there already."""
    settings = [model, variant.recipe.name, variant.target.weights, *variant.target.deploy, variant.shapes.kv_cache]
    settings += [variant.shapes.cache_dtype or "float32", variant.recipe.max_loss]
    folder = parent / re.sub(r"\W", "-", " ".join(map(str, settings)))
    if not folder.exists():
        parent.mkdir(exist_ok=True)
        subject = load_subject(snapshot, variant)
        exported = conversion.export(subject, conversion.quantize(subject, variant), thorough=verified)
        with new_bundle(folder) as new:
            lowered = conversion.lower(exported, variant, new)
            for device in variant.target.deploy:
                lowered = conversion.deploy(exported, lowered, new, variant, device, new)
            result = conversion.verify(exported, lowered, new, variant, parent / "mismatch") if verified else None
            complete_bundle(new, exported, lowered, result, variant, Source())
    return compiler.load_bundle(folder)


def endless(bundle: compiler.Bundle, runner: str) -> Generator:
    generator = Generator(Programs(bundle.path, bundle.spec, None if runner == "xla" else runner))
    generator.rules = structs.replace(generator.rules, end_token_ids=[])
    return generator


def write_gguf(model: Any, path: Path) -> None:
    """Only to be timed: it has no vocabulary, and its rotary pairs are not in llama.cpp's order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), parameter.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(tools: Path, file: Path, prompt_tokens: int) -> float:
    sizes = ["-p", "0", "-n", "0", "-pg", f"{prompt_tokens},{NEW_TOKENS - 1}", "-t", str(torch.get_num_threads())]
    command = [tools / "llama-bench", "-m", file, *sizes, "-r", "1", "--no-warmup", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ns"] / 1e9


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def memory_bandwidth() -> float:
    """In bytes a second: the best of some sums of a tensor that no cache holds."""
    values = torch.ones(1 << 27)
    return values.nbytes / min(seconds(values.sum) for _ in range(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipes", default="none,int8-weight,int4-weight,int8-dynamic")
    parser.add_argument("--runners", default="xla,iree")
    parser.add_argument("--cache", type=int, default=512)
    parser.add_argument("--cache-dtype", default="float32")
    parser.add_argument("--weights", default="external", choices=("external", "embedded"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--plain", action="store_true", help="without calibration, so no layer is widened")
    parser.add_argument("--verify", action="store_true", help="verify each bundle that is made")
    parser.add_argument("--prepare", action="store_true", help="make the bundles, and time nothing")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    snapshot = Path(arguments.model)
    if not snapshot.is_dir():
        snapshot = downloaded(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(snapshot)(PROMPT, return_tensors="pt")
    counts = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    timers = {("transformers", "float32"): partial(seconds, partial(model.generate, **ids, **counts))}
    sizes = {("transformers", "float32"): 4 * model.num_parameters()}

    keys = {"kv_cache": arguments.cache, "cache_dtype": arguments.cache_dtype, "weights": arguments.weights}
    keys |= {
        "deploy": tuple(each for each in arguments.runners.split(",") if each != "xla"),
        "verify": arguments.verify,
    }
    keys |= {"max_loss": None} if arguments.plain else {}
    for recipe in arguments.recipes.split(","):
        variant = Variant.of(quantize=recipe, sequence_length=(CHUNK,), cache_logits="last", **keys)
        bundle = bundle_of(snapshot, variant, arguments.folder, arguments.model, arguments.verify)
        for runner in arguments.runners.split(","):
            generate = partial(endless(bundle, runner).generate, PROMPT, max_new_tokens=NEW_TOKENS)
            timers[runner.upper(), recipe] = partial(seconds, generate)
            sizes[runner.upper(), recipe] = bundle.with_role("decode")[0].bytes
    for kind in _GGUF_TYPES if arguments.llama_cpp else ():
        whole, file = (arguments.folder / f"{snapshot.name}.{each}.gguf" for each in ("F32", kind))
        if not whole.exists():
            write_gguf(model, whole)
        if not file.exists():
            subprocess.run([arguments.llama_cpp / "llama-quantize", whole, file, kind], capture_output=True, check=True)
        timers["llama.cpp", kind] = partial(llama_cpp_seconds, arguments.llama_cpp, file, ids["input_ids"].shape[1])
        sizes["llama.cpp", kind] = file.stat().st_size

    if arguments.prepare:
        return
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # as many as XLA takes
    turns = []
    for number in range(1 + arguments.rounds):
        turns.append({name: timer() for name, timer in timers.items()})
        print(f"round {number}, in seconds:", *(f"{each:.2f}" for each in turns[-1].values()), file=sys.stderr)
    first, *turns = turns
    medians = {name: statistics.median(turn[name] for turn in turns) for name in timers}
    print(f"The memory's bandwidth is {(bandwidth := memory_bandwidth()) / 1e9:.0f} GB a second.")
    print("| Runtime | Weights | Tokens a second | Over transformers | Share of the bandwidth | First call |")
    print("|---|---|---|---|---|---|")
    for name, median in medians.items():
        ratio = medians["transformers", "float32"] / median
        rate = NEW_TOKENS / median
        share = rate * sizes[name] / bandwidth
        print(f"| {' | '.join(name)} | {rate:.1f} | {ratio:.2f} | {share:.0%} | {first[name]:.1f} s |")


if __name__ == "__main__":
    main()
