"""How time and the parent's memory grow with the number of models: python -m benchmarks.scale [FEW MANY]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.batches import convert_all, measure, save_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("few", type=int, nargs="?", default=20)
    parser.add_argument("many", type=int, nargs="?", default=200)
    counts = list(vars(parser.parse_args()).values())
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        models = save_models(Path(scratch), counts[1])
        for count in counts:
            command = convert_all(Path(scratch), f"list{count}", models[:count], targets="tosa")
            cold, warm = measure(command), measure(command)
            rows.append([cold.seconds, cold.cpu_seconds, warm.seconds, warm.cpu_seconds, cold.parent_bytes / 2**20])

    print("models  cold s  cold CPU s  warm s  warm CPU s  parent MiB")
    growth = [many / few for few, many in zip(*rows, strict=True)]
    for label, row in zip([*counts, f"x{counts[1] / counts[0]:g}"], [*rows, growth], strict=True):
        print("{:>6}  {:6.2f}  {:10.2f}  {:6.2f}  {:10.2f}  {:10.2f}".format(label, *row))
    print(f"with {counts[1]} models, a warm run takes {rows[1][2] / rows[1][0]:.1%} of the cold one", end="")
    print(f" ({rows[1][3] / rows[1][1]:.1%} of its CPU time)")


if __name__ == "__main__":
    main()
