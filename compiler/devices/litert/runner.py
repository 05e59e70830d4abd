"""Running a .tflite on LiteRT's interpreter, with XNNPACK. This needs no torch."""

import os
import threading
from pathlib import Path

import numpy as np

from compiler.devices.deploying import NoRuntime, package_folder
from compiler.errors import VerificationError
from compiler.runtime.runners import Arguments, Runner, Runtime
from compiler.spec.manifest import Lowered, ProgramSpec


def _load(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    package_folder("ai_edge_litert", "litert", NoRuntime)
    from ai_edge_litert.interpreter import Interpreter

    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
    try:
        interpreter = Interpreter(str(folder / program.deployed["litert"].file), num_threads=threads)
        interpreter.allocate_tensors()
        signature, busy = interpreter.get_signature_runner(program.name), threading.Lock()
    except (RuntimeError, ValueError) as error:
        raise VerificationError(f"LiteRT cannot load the file: {error}") from None

    def run(arrays: Arguments) -> list[np.ndarray]:
        try:
            with busy:  # an interpreter has one set of tensors
                results = signature(**{spec.name: x for spec, x in zip(program.inputs, arrays, strict=True)})
        except (RuntimeError, ValueError) as error:
            raise VerificationError(f"LiteRT cannot run the file: {error}") from None
        return [np.asarray(results[spec.name]) for spec in program.outputs]

    return run


LITERT = Runner("LiteRT (XNNPACK)", _load, ("stablehlo",), holds_weights=True)
