"""The CPU time of Quantize for BERT-base, beside that of another checkout.

    python -m benchmarks.quantizing DATA OTHER [RECIPE ...]

DATA holds wikitext-calibration.txt, and OTHER is the other checkout's folder. Both run the same command on one thread,
with an empty cache. What the command takes with the recipe `none`, which is imports and hashing, is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.batches import LUIGI

MODEL = "google-bert/bert-base-uncased"


def cpu_seconds(checkout: Path, recipe: str, data: Path) -> float:
    with tempfile.TemporaryDirectory() as work:
        entry = {"id": MODEL, "name": "bert", "task": "fill-mask", "quantize": recipe, "targets": "stablehlo"}
        entry["calibration"] = str(data / "wikitext-calibration.txt")
        Path(work, "list.yaml").write_text(json.dumps({"models": [entry]}))
        command = [*LUIGI, "Quantize", "--model", "bert", "--config", "list.yaml", "--cache-dir", "cache"]
        before, environment = os.times(), os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=work, env=environment, stdout=sys.stderr, check=True)
        return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("recipes", nargs="*", default=["int8-dynamic", "int8-static"])
    arguments = parser.parse_args()
    data, checkouts = arguments.data.resolve(), (arguments.other.resolve(), Path(__file__).resolve().parents[1])
    starts = {checkout: cpu_seconds(checkout, "none", data) for checkout in checkouts}
    print("| Recipe | The other | This | Faster |\n|---|---|---|---|")
    for recipe in arguments.recipes:
        other, this = (cpu_seconds(checkout, recipe, data) - starts[checkout] for checkout in checkouts)
        print(f"| `{recipe}` | {other:.0f} s | {this:.0f} s | {other / this:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
