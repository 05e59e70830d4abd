"""Where a cold run's time goes: python -m benchmarks.stages [flags of ConvertAll]

The cache is new, but checkpoints that the Hugging Face cache holds are not downloaded again.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.batches import LUIGI, index_of, measure

# How much of name/recipe/target tells one run of a stage from another; variants share the earlier ones.
SCOPES = {"download": 1, "quantize": 2, "export": 2, "lower": 3, "verify": 3, "bundle": 3}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        places = ["--artifacts-dir", f"{scratch}/artifacts", "--cache-dir", f"{scratch}/cache"]
        cost = measure([*LUIGI, "ConvertAll", *places, *sys.argv[1:]])
        entries = index_of(Path(scratch, "artifacts"))
    runs = {
        (stage, *(entry["name"], entry["quantize"], entry["target"])[: SCOPES[stage]]): entry["seconds"][stage]
        for entry in entries
        for stage in entry["ran"]
    }
    totals: Counter[str] = Counter()
    for (stage, *_), seconds in runs.items():
        totals[stage] += seconds
    rows = {stage: totals[stage] for stage in SCOPES}
    rows |= {"imports, hashing and the report": cost.seconds - totals.total(), "all": cost.seconds}
    for name, seconds in rows.items():
        print(f"{name:<32}{seconds:7.1f} s {seconds / cost.seconds:5.0%}")
    print(f"{len(entries)} bundles, {cost.cpu_seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
