"""What a language model's bundle spends on a long cache, a later turn and its stored samples.

    python -m benchmarks.token_cost FOLDER [--model ID]

FOLDER keeps the two bundles for the next run. Each time is the median of turns that alternate with its peer's.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.subjects import downloaded
from benchmarks.token_rate import CHUNK, NEW_TOKENS, PROMPT, bundle_of, endless, seconds
from compiler.spec.variant import Variant

_SHORT, _LONG, _HISTORY = 512, 4096, 320


def medians(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """After one round that warms up."""
    turns = [[timer() for timer in timers] for _ in range(1 + rounds)][1:]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    snapshot, rounds, random = downloaded(arguments.model), arguments.rounds, np.random.default_rng(0)
    keys = {"sequence_length": (CHUNK,), "cache_logits": "last", "weights": "external"}
    short, long = (
        bundle_of(snapshot, Variant.of(kv_cache=length, **keys), arguments.folder, arguments.model, length == _LONG)
        for length in (_SHORT, _LONG)
    )
    generators = [endless(bundle, "xla") for bundle in (short, long)]
    print("| Work | Ratio | Of |\n|---|---|---|")

    chats = (partial(seconds, partial(each.generate, PROMPT, max_new_tokens=NEW_TOKENS)) for each in generators)
    quick, slow = medians(rounds, *chats)
    print(f"| A short chat's speed with a cache of {_LONG}, over {_SHORT} | {quick / slow:.2f} | {slow:.2f} s |")

    def first_token(has_history: bool) -> float:
        history = random.integers(100, 1000, _HISTORY).tolist()
        if has_history:
            history += generators[0].generate(history, max_new_tokens=4)
        return seconds(partial(generators[0].generate, [*history, *range(100, 116)], max_new_tokens=1))

    fresh, later = medians(rounds, partial(first_token, False), partial(first_token, True))
    print(
        f"| How much sooner the first token comes after {_HISTORY} known ones | {fresh / later:.1f} | {later:.2f} s |"
    )

    files = [file.stat() for file in long.path.glob("samples/*/*.npy")]
    on_disk = sum({file.st_ino: 512 * file.st_blocks for file in files}.values())
    ratio = on_disk / (long.path / "weights.safetensors").stat().st_size
    print(f"| Samples on disk with a cache of {_LONG}, over the weights | {ratio:.3f} | {on_disk / 2**20:.0f} MiB |")


if __name__ == "__main__":
    main()
