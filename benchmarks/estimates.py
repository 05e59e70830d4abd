"""Each stage's estimated memory beside the peak that a run recorded: python -m benchmarks.estimates LIST INDEX"""

import json
import sys
import tempfile
from pathlib import Path

from compiler.spec.variant import Variant
from pipelines import model_list
from pipelines.cache import checkpoint
from pipelines.cache.store import Store
from pipelines.execution import estimates

STAGES = ("quantize", "export", "lower", "verify")


def footprint(variant: Variant) -> estimates.Footprint:
    with tempfile.TemporaryDirectory() as cache:
        return estimates.footprint(variant, checkpoint.locate(Store(Path(cache)), variant, hub_timeout=10))


def main() -> None:
    config, index = sys.argv[1:]
    entries = json.loads(Path(index).read_text())["bundles"]
    peaks = {"{name}/{quantize}/{target}".format(**entry): entry.get("peak_memory", {}) for entry in entries}
    print("| Bundle |", " | ".join(STAGES), "| Error of the largest |\n" + "|---" * (len(STAGES) + 2) + "|")
    for variant in model_list.load(config).variants:
        if measured := {stage: peak for stage, peak in peaks.get(variant.label, {}).items() if stage in STAGES}:
            size = footprint(variant)
            expected = {stage: estimates.memory(stage, variant, size) for stage in measured}
            cells = [f"{expected[s] >> 20} for {measured[s] >> 20} MiB" if s in measured else "" for s in STAGES]
            error = max(expected.values()) / max(measured.values()) - 1
            print(f"| {variant.label} | {' | '.join(cells)} | {error:+.0%} |")


if __name__ == "__main__":
    main()
