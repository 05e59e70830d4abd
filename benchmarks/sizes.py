"""The size of BERT-base's program under each recipe, against its f32 program.

    python -m benchmarks.sizes

There is no budget here, so no layer is raised.
"""

import tempfile
from pathlib import Path

import compiler
from benchmarks.subjects import load

RECIPES = ("none", "fp16", "bf16", "int8-weight", "int8-dynamic", "int8-static", "int4-weight")
TARGETS = ("tosa", "stablehlo")


def main() -> None:
    model, args = load("BERT-base")
    args = tuple(tensor[:, :8] for tensor in args)  # the size does not depend on the length, and the time does
    sizes = {}
    print("| Recipe | TOSA | StableHLO |\n|---|---|---|")
    for recipe in RECIPES:
        for target in TARGETS:
            with tempfile.TemporaryDirectory() as folder:
                keys = {"target": target, "quantize": recipe, "max_loss": None, "verify": False}
                bundle = compiler.convert(model, args, out_dir=Path(folder), **keys)
                sizes[recipe, target] = bundle.manifest["programs"][0]["bytes"]
        ratios = [f"{sizes[recipe, target] / sizes['none', target]:.3f}" for target in TARGETS]
        print("| " + " | ".join([f"`{recipe}`", *ratios]) + " |", flush=True)


if __name__ == "__main__":
    main()
