"""A run with nothing to do, beside `import torch`: python -m benchmarks.warm_run [flags of ConvertAll]"""

import statistics
import sys

from benchmarks.batches import LUIGI, measure

ROUNDS = 7


def main() -> None:
    commands = {
        "ConvertAll": [*LUIGI, "ConvertAll", *sys.argv[1:]],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    for command in commands.values():
        measure(command)  # fills the cache, if need be
    rounds = [[measure(command) for command in commands.values()] for _ in range(ROUNDS)]
    medians = []
    for name, costs in zip(commands, zip(*rounds, strict=True), strict=True):
        medians.append([statistics.median(getattr(cost, key) for cost in costs) for key in ("seconds", "cpu_seconds")])
        print("{:<12}  {:.2f} s  {:.2f} CPU s".format(name, *medians[-1]))
    print("ratio         {:.2f}    {:.2f}".format(*(ours / peer for ours, peer in zip(*medians, strict=True))))


if __name__ == "__main__":
    main()
