"""Op counts, compile time and run time of StableHLO programs, beside torch-mlir's and beside eager PyTorch.

    python -m benchmarks.programs [--only PATTERN] [--runtimes xla,iree]

On each runtime a model's programs take turns, and the median of each one's turns is reported. The int8 program is
`int8-dynamic`, without calibration.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

import compiler
from benchmarks.subjects import MODELS, load, peer_files
from compiler.runtime import mlir
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION

Run = Callable[[], Any]
_PEER_PASSES = [
    "func.func(chlo-legalize-to-stablehlo)",
    "stablehlo-refine-shapes",
    "func.func(stablehlo-canonicalize-dynamism)",
    "canonicalize",
    "cse",
]


def on_xla(path: Path, arrays: list[np.ndarray]) -> Run:
    import jax
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    jax.config.update("jax_enable_x64", True)  # torch-mlir keeps int64
    cpu = get_backend("cpu")
    executable = cpu.compile_and_load(path.read_bytes(), cpu.local_devices()[:1], CompileOptions())
    inputs = [jax.device_put(array) for array in arrays]
    return lambda: np.asarray(executable.execute(inputs)[0])


def on_iree(path: Path, arrays: list[np.ndarray]) -> Run:
    from iree import compiler as iree
    from iree import runtime

    # Without data tiling, IREE does not use its int8 matmul kernels.
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-data-tiling"]
    binary = iree.compile_file(str(path), target_backends=["llvm-cpu"], extra_args=flags)
    module = runtime.load_vm_flatbuffer(binary, driver="local-task")
    return lambda: module.main(*arrays).to_host()


def peer_artifact(model: Any, args: tuple[Any, ...], folder: Path) -> tuple[Path, int]:
    """torch-mlir's StableHLO as a portable artifact, which takes neither its resources nor its `arith` ops."""
    inline = SimpleNamespace(get_from_buffer=lambda data, _, tensor: mlir.ir.DenseElementsAttr.get(data, type=tensor))
    with mock.patch("torch_mlir.extras.fx_importer.DenseResourceElementsAttr", inline):
        module = peer_files(model, args, "stablehlo", folder)
    mlir.run_passes(module, _PEER_PASSES)
    for view in list(module.body.operations[0].regions[0].blocks[0].operations):
        if (op := view.operation).name == "arith.constant":
            with module.context, op.location, mlir.ir.InsertionPoint(op):
                value = {"value": op.attributes["value"]}
                constant = mlir.ir.Operation.create("stablehlo.constant", [op.result.type], attributes=value)
            op.result.replace_all_uses_with(constant.result)
            op.erase()
    ops = sum(row.count for row in mlir.count_ops(module))
    (folder / "peer.mlirbc").write_bytes(mlir.serialize(module, DEFAULT_STABLEHLO_VERSION))
    return folder / "peer.mlirbc", ops


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*args), time.perf_counter() - started


def compare(name: str, runtimes: list[str], folder: Path) -> None:
    model, args = load(name)
    wide = [tensor.numpy() for tensor in args]
    narrow = [array.astype(np.int32) if array.dtype == np.int64 else array for array in wide]
    programs = {"torch-mlir f32": (*peer_artifact(model, args, folder), wide)}
    for label, recipe in (("hf2mlir f32", "none"), ("hf2mlir int8", "int8-dynamic")):
        keys = {"target": "stablehlo", "quantize": recipe, "verify": False}
        bundle = compiler.convert(model, args, out_dir=folder / recipe, **keys)
        ops = sum(row["count"] for row in bundle.manifest["programs"][0]["ops"])
        programs[label] = (bundle.path / "main.mlirbc", ops, narrow)

    for runtime in runtimes:
        runs: dict[str, Run] = {"eager": torch.no_grad()(lambda: model(*args))}
        compile_times = {}
        for label, (path, _, arrays) in programs.items():
            runs[label], compile_times[label] = timed(on_xla if runtime == "xla" else on_iree, path, arrays)
        turns = [{label: timed(run)[1] for label, run in runs.items()} for _ in range(16 if runtime == "xla" else 4)]
        medians = {label: statistics.median(turn[label] for turn in turns[1:]) for label in runs}
        for label, (_, ops, _) in programs.items():
            ratios = [f"{medians[label] / medians[other]:.2f}" for other in ("torch-mlir f32", "eager")]
            cells = [
                name,
                runtime.upper(),
                label,
                ops,
                f"{compile_times[label]:.1f} s",
                f"{1000 * medians[label]:.0f} ms",
            ]
            print("| " + " | ".join(map(str, [*cells, *ratios])) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="*", help=f"a pattern for {', '.join(MODELS)}")
    parser.add_argument("--runtimes", default="xla,iree")
    arguments = parser.parse_args()
    print("| Model | Runtime | Program | Ops | Compile | Run | Over torch-mlir's | Over eager |")
    print("|---|---|---|---|---|---|---|---|")
    for name in (name for name in MODELS if fnmatch(name, arguments.only)):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.runtimes.split(","), Path(folder))


if __name__ == "__main__":
    main()
