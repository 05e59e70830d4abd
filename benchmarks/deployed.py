"""Run time of the files that devices load, beside ONNX Runtime's of the same model.

    python -m benchmarks.deployed FOLDER [--only PATTERN] [--devices litert,iree] [--litert-torch] [--prepare]

It needs `pip install onnxruntime onnx`. FOLDER keeps the files for the next run. All take turns on one input, with as
many threads as there are cores, and the median turn is reported. Their order changes, since a run slows the next. The
int8 files are `int8-dynamic` and ONNX Runtime's `quantize_dynamic`, and for a picture model `int8-static` and
`quantize_static`. Calibration is on noise, which does not bear on speed. `--litert-torch` adds that converter's float
file, and needs its package.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

import torch

import compiler
from benchmarks.subjects import DEVICE_MODELS, load

_TURNS = 42


def onnx_files(model: Any, args: tuple[Any, ...], folder: Path, axes: dict[int, str] | None = None) -> dict[str, Path]:
    """`axes` are the symbolic axes of every input."""
    from onnxruntime import quantization

    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}
    if not files["int8"].exists():
        names = [f"x{index}" for index in range(len(args))]
        torch.onnx.export(
            model,
            args,
            files["float"],
            input_names=names,
            dynamic_axes=axes and dict.fromkeys(names, axes),
            dynamo=False,
        )
        if args[0].is_floating_point():
            feeds = iter([{"x0": args[0].numpy()}])
            quantization.quantize_static(*files.values(), SimpleNamespace(get_next=partial(next, feeds, None)))
        else:
            quantization.quantize_dynamic(*files.values())
    return files


def on_onnx_runtime(file: Path, args: tuple[Any, ...]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would hold the cores between turns
    session = onnxruntime.InferenceSession(file, options)
    return partial(
        session.run, None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), args, strict=True)}
    )


def litert_torch_file(model: Any, args: tuple[Any, ...], folder: Path) -> Path:
    if not (file := folder / "litert-torch.tflite").exists():
        import litert_torch

        litert_torch.convert(model, args).export(str(file))
    return file


def on_litert(file: Path, args: tuple[Any, ...]) -> Callable[[], Any]:
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(str(file), num_threads=len(os.sched_getaffinity(0))).get_signature_runner()
    inputs = zip(sorted(signature.get_input_details().items()), args, strict=True)
    return partial(signature, **{name: x.numpy().astype(spec["dtype"]) for (name, spec), x in inputs})


def bundle_folder(model: Any, args: tuple[Any, ...], precision: str, device: str, folder: Path) -> Path:
    place = folder / f"{device}-{precision}"
    if not place.exists():
        keys: dict[str, Any] = {"target": "stablehlo", "deploy": device, "weights": "external", "verify": False}
        if precision == "int8":
            keys |= {"quantize": "int8-static" if args[0].is_floating_point() else "int8-dynamic", "max_loss": None}
        compiler.convert(model, args, out_dir=place, **keys)
    return place


def on_device(place: Path, device: str, args: tuple[Any, ...]) -> Callable[[], Any]:
    return partial(compiler.load_bundle(place, deployed=device).runtime("main"), [x.numpy() for x in args])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help=f"a pattern for {', '.join(DEVICE_MODELS)}")
    parser.add_argument("--devices", default="litert,iree")
    parser.add_argument("--litert-torch", action="store_true")
    parser.add_argument("--prepare", action="store_true", help="write the files, and time nothing")
    arguments = parser.parse_args()
    print("| Model | Precision | Runtime | Run | Over ONNX Runtime's |\n|---|---|---|---|---|")
    for name in (name for name in DEVICE_MODELS if fnmatch(name, arguments.only)):
        (model, args), folder = load(name), arguments.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        for precision, file in onnx_files(model, args, folder).items():
            places = {
                each: bundle_folder(model, args, precision, each, folder) for each in arguments.devices.split(",")
            }
            peer = litert_torch_file(model, args, folder) if arguments.litert_torch and precision == "float" else None
            if arguments.prepare:
                continue
            runs = {"ONNX Runtime": on_onnx_runtime(file, args)}
            runs |= {device: on_device(place, device, args) for device, place in places.items()}
            runs |= {"litert-torch": on_litert(peer, args)} if peer else {}
            seconds: dict[str, list[float]] = {label: [] for label in runs}
            for label in [label for turn in range(_TURNS) for label in Random(turn).sample([*runs], len(runs))]:
                time.sleep(0.02)  # so that the threads of the runtime before have stopped spinning
                started = time.perf_counter()
                runs[label]()
                seconds[label].append(time.perf_counter() - started)
            medians = {label: statistics.median(each[1:]) for label, each in seconds.items()}
            for label, median in medians.items():
                ratio = median / medians["ONNX Runtime"]
                print(f"| {name} | {precision} | {label} | {1000 * median:.1f} ms | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
