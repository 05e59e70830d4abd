"""Reranking 200 pairs of 10 to 400 tokens: `bundle.predict`, beside sentence-transformers and ONNX Runtime.

    python -m benchmarks.rerank FOLDER [--prepare] [--turns N]

It needs `pip install onnxruntime onnx sentence-transformers`. FOLDER keeps the files for the next run. Each starts from
the texts, and has as many threads as there are cores. All take turns, and the median turn is reported. ONNX Runtime
gets pairs that are sorted by length, in the batch size that suits it best. The first call is timed twice: with an empty
compile cache, and on a bundle that is loaded anew, with the cache that the first call left. On one core, as under
`taskset -c 0`, times are CPU times, which other processes hardly disturb.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from sentence_transformers import CrossEncoder

import compiler
from benchmarks.deployed import onnx_files
from compiler.data.records import passages
from compiler.runtime.xla_cache import FOLDER_VARIABLE

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
RECIPES = {"float": "none", "int8": "int8-dynamic"}
_LIST = f"""models:
  - {{name: reranker, id: {MODEL}, targets: stablehlo, batch_size: dynamic, sequence_length: dynamic,
     quantize: [{", ".join(RECIPES.values())}], max_loss: null}}
"""
_PAIRS, _SHORTEST, _LONGEST = 200, 10, 400
_ONNX_BATCHES = (1, 8)

Pairs = list[tuple[str, str]]


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types).logits


def mixed_pairs(tokenizer: Any) -> Pairs:
    random, query = np.random.default_rng(0), "what happened there"
    tokens, own = tokenizer.tokenize(" ".join(passages())), len(tokenizer(query, "the")["input_ids"]) - 1
    lengths = random.integers(_SHORTEST, _LONGEST + 1, _PAIRS) - own
    starts = random.choice([place for place, x in enumerate(tokens[:-_LONGEST]) if not x.startswith("##")], _PAIRS)
    return [
        (query, tokenizer.convert_tokens_to_string(tokens[a : a + n])) for a, n in zip(starts, lengths, strict=True)
    ]


def on_onnx_runtime(session: Any, tokenizer: Any, pairs: Pairs, rows: int) -> np.ndarray:
    encoded = tokenizer(*map(list, zip(*pairs, strict=True)))
    order, scores = np.argsort([len(ids) for ids in encoded["input_ids"]]), np.empty(len(pairs))
    for members in np.split(order, range(rows, len(order), rows)):
        batch = tokenizer.pad({name: [x[i] for i in members] for name, x in encoded.items()}, return_tensors="np")
        feeds = (batch[name] for name in ("input_ids", "attention_mask", "token_type_ids"))
        scores[members] = session.run(None, {f"x{index}": x for index, x in enumerate(feeds)})[0][:, 0]
    return scores


def on_bundle(bundle: compiler.Bundle, pairs: Pairs) -> np.ndarray:
    return np.ravel(bundle.predict(pairs)["logits"])


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    started, result = clock(), run()
    return clock() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prepare", action="store_true", help="write the files, and time nothing")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    folder, owner = arguments.folder, CrossEncoder(MODEL, activation_fn=torch.nn.Identity())
    places = {precision: folder / "artifacts/reranker" / recipe / "stablehlo" for precision, recipe in RECIPES.items()}
    if not all(place.exists() for place in places.values()):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "list.yaml").write_text(_LIST)
        command = [sys.executable, "-m", "luigi", "--module", "pipelines", "ConvertAll", "--config", "list.yaml"]
        subprocess.run(command, cwd=folder, check=True)
    example = (torch.ones(2, 9).long(), torch.ones(2, 9).tril(6).long(), torch.zeros(2, 9).long())
    files = onnx_files(_Logits(owner.model).eval(), example, folder, {0: "batch", 1: "sequence"})
    if arguments.prepare:
        return

    pairs = mixed_pairs(owner.tokenizer)
    runs: dict[tuple[str, str], Callable[[], Any]] = {("float", "sentence-transformers"): partial(owner.predict, pairs)}
    middle = sorted(pairs, key=lambda pair: len(pair[1]))[_PAIRS // 2 :][: max(_ONNX_BATCHES)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="compiled-", dir=folder)
    for precision, place in places.items():
        peer = partial(on_onnx_runtime, onnxruntime.InferenceSession(files[precision], options), owner.tokenizer)
        tried = {rows: timed(partial(peer, middle, rows))[0] for rows in (*_ONNX_BATCHES, *_ONNX_BATCHES)}
        runs[precision, "ONNX Runtime"] = partial(peer, pairs, min(tried, key=tried.__getitem__))
        runs[precision, "hf2mlir"] = partial(on_bundle, compiler.load_bundle(place), pairs)
        print(f"First call, {precision}, with an empty cache: {timed(runs[precision, 'hf2mlir'])[0]:.1f} s", flush=True)
    turns = [{label: timed(run) for label, run in runs.items()} for _ in range(arguments.turns)]
    seconds = {label: statistics.median(turn[label][0] for turn in turns) for label in runs}
    base, expected = seconds["float", "sentence-transformers"], turns[0]["float", "sentence-transformers"][1]
    print("| Precision | Runtime | Time | Over sentence-transformers' | Over ONNX Runtime's | Largest error |")
    print("|---|---|---|---|---|---|")
    for (precision, name), taken in seconds.items():
        error = np.abs(turns[0][precision, name][1] - expected).max()
        ratios = f"{taken / base:.2f} | {taken / seconds[precision, 'ONNX Runtime']:.2f}"
        print(f"| {precision} | {name} | {taken:.2f} s | {ratios} | {error:.1g} |", flush=True)
    for precision, place in places.items():
        taken = timed(partial(on_bundle, compiler.load_bundle(place), pairs))[0]
        print(f"First call, {precision}, with the cache filled: {taken:.1f} s", flush=True)


if __name__ == "__main__":
    main()
