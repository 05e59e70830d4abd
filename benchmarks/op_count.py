"""How the time to verify a TOSA program grows with its number of ops.

python -m benchmarks.op_count [--quantize RECIPE] [LAYERS ...]
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from compiler import conversion
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.variant import Variant


class Chain(torch.nn.Module):
    """So narrow that its arithmetic costs nothing."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + 0.01 * torch.tanh(layer(x))
        return x


def measure(depth: int, recipe: str) -> tuple[int, float]:
    """The program's ops, and the CPU seconds of verifying it, the validator's included."""
    variant = Variant.of(target="tosa", quantize=recipe, max_loss=None)
    subject = subject_from_module(Chain(depth), (torch.randn(2, 8),), {}, variant, None)
    exported = conversion.export(subject, conversion.quantize(subject, variant))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lowered, start = conversion.lower(exported, variant, folder), sum(os.times()[:4])
        conversion.verify(exported, lowered, folder, variant, folder / "reproducer")
        return sum(each.count for each in lowered.programs[0].ops), sum(os.times()[:4]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[300, 3000])
    parser.add_argument("--quantize", default="none")
    arguments = parser.parse_args()
    print("| Ops | CPU seconds | Microseconds for each op |\n|---|---|---|")
    for depth in arguments.layers:
        ops, seconds = measure(depth, arguments.quantize)
        print(f"| {ops:,} | {seconds:.2f} | {seconds / ops * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
