"""A new process's time to its third token, beside transformers' in the same run.

python -m benchmarks.first_tokens BUNDLE [--model ID] [--turns N]
"""

import argparse
import statistics
import subprocess
import sys
import time

import compiler
from benchmarks.subjects import downloaded

_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
_BUNDLE = f"""
import sys, compiler
bundle = compiler.load_bundle(sys.argv[1])
print(bundle.generate({_CHAT}, max_new_tokens=3, do_sample=False, return_ids=True), flush=True)
"""
_TRANSFORMERS = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
given = tokenizer.apply_chat_template({_CHAT}, add_generation_prompt=True, return_tensors="pt")
print(model.generate(**given, max_new_tokens=3, do_sample=False)[0, -3:].tolist(), flush=True)
"""


def timed(script: str, folder: str) -> tuple[float, str]:
    """The seconds until the process has printed its tokens, and those."""
    start, command = time.perf_counter(), [sys.executable, "-c", script, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout is not None
        tokens, seconds = process.stdout.readline().strip(), time.perf_counter() - start
    if process.returncode:
        sys.exit(f"generating from {folder} failed")
    return seconds, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--model", help="the Hub id of the checkpoint, if the manifest does not name it")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if not (model_id := arguments.model or compiler.load_bundle(arguments.bundle).manifest["source"].get("id")):
        parser.error("the bundle does not name its checkpoint: give --model")
    model = downloaded(model_id)
    runs = {"bundle": (_BUNDLE, arguments.bundle), "transformers": (_TRANSFORMERS, str(model))}
    print(f"The bundle's first process, which fills the compile cache: {timed(*runs['bundle'])[0]:.1f} s")
    turns = [{name: timed(*run) for name, run in runs.items()} for _ in range(arguments.turns)]
    seconds = {name: statistics.median(turn[name][0] for turn in turns) for name in runs}
    for name, median in seconds.items():
        print(f"{name}: {median:.1f} s, {median / seconds['transformers']:.2f} of transformers', {turns[0][name][1]}")


if __name__ == "__main__":
    main()
