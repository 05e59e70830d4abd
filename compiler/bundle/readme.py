"""A bundle's README: what it is, and the lines that run it without this project."""

import html

from compiler.spec.manifest import Manifest

_LOAD = """import json
import numpy as np

program = json.load(open("manifest.json"))["programs"][0]
sample = program["samples"][0]
inputs = [np.load(f"{sample}/{spec['name']}.npy") for spec in program["inputs"]]
"""
_WEIGHTS = """
import ml_dtypes  # lets NumPy hold bfloat16
from safetensors.numpy import load_file

weights = load_file(program["weights"]["file"])
inputs += [weights[name] for name in program["weights"]["names"]]
"""
_TOSA = """
from tosa_tools import tosa_reference_model  # pip install tosa-tools

inputs = [x.view("uint16") if x.dtype.name == "bfloat16" else x for x in inputs]
outputs, status = tosa_reference_model.run(open(program["file"], "rb").read(), inputs)
print(status, outputs[0])
"""
_ARTIFACT = """
artifact = open(program["file"], "rb").read()
"""
_PASSES = """
from torch_mlir import ir, passmanager  # pip install torch-mlir, for StableHLO's passes
from torch_mlir._mlir_libs import _stablehlo

names = {{"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "int16": "i16",
         "int8": "i8", "uint8": "ui8", "bool": "i1"}}
types = ",".join("tensor<%s>" % "x".join([*map(str, x.shape), names[x.dtype.name]]) for x in inputs)
with ir.Context() as context:
    _stablehlo.register_dialect(context)
    _stablehlo.register_stablehlo_passes()
    module = _stablehlo.deserialize_portable_artifact(context, artifact)
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
    artifact = _stablehlo.serialize_portable_artifact(module, "1.9.0")
"""
_UNQUANTIZE = "func.func(stablehlo-legalize-quant-to-math,chlo-legalize-to-stablehlo)"
_REFINE = (
    "stablehlo-refine-arguments{{types='{types}'}},stablehlo-refine-shapes,func.func(stablehlo-canonicalize-dynamism)"
)
_XLA = """
import jax  # pip install jax
from jax.extend.backend import get_backend
from jaxlib.xla_client import CompileOptions

cpu = get_backend("cpu")
executable = cpu.compile_and_load(artifact, cpu.local_devices()[:1], CompileOptions())
outputs = executable.execute([jax.device_put(x) for x in inputs])
print(outputs[0])
"""
_IREE = """
from iree import compiler, runtime  # pip install iree-base-compiler iree-base-runtime

flags = ["--iree-llvmcpu-target-cpu=host"]
binary = compiler.compile_file(program["file"], target_backends=["llvm-cpu"], extra_args=flags)
outputs = runtime.load_vm_flatbuffer(binary, driver="local-task").main(*inputs)
outputs = outputs if isinstance(outputs, tuple) else [outputs]
print(outputs[0].to_host())
"""
_STATUS = {
    "verified": "It is legal, it ran on {runtime}, and it matched PyTorch.",
    "degraded": "It is legal, it ran on {runtime}, and it matched PyTorch, but quantization cost more than its budget.",
    "unverified": "It has not been run.",
}


def readme(manifest: Manifest) -> str:
    status = _STATUS[manifest.status].format(runtime=manifest.verification and manifest.verification.runtime)
    lines = [
        f"# {_code(manifest.name)} as {manifest.target}",
        "",
        f"Made by hf2mlir with the recipe `{manifest.quantize}`. Status: **{manifest.status}**. {status}",
        "`manifest.json` has the source, the licence, every figure and each file's hash.",
    ]
    for note in [*manifest.model.notes, *manifest.warnings]:
        lines += ["", f"Note: {html.escape(' '.join(note.split()), quote=False)}"]
    for program in manifest.programs:
        lines += ["", f"## `{program.file}`", "", f"`{program.name}.mlir` is its text, without the weights.", ""]
        lines += ["| | Name | Type | Shape |", "|---|---|---|---|"]
        for role, tensors in (("input", program.inputs), ("output", program.outputs)):
            lines += [f"| {role} | {_code(s.name)} | {s.dtype} | {s.shape} |" for s in tensors]
        if program.weights:
            lines += ["", f"The weights in `{program.weights.file}` follow the inputs as arguments."]
    lines += ["", "## Run it", ""]
    if _is_symbolic(manifest):
        lines += ["XLA and IREE refuse symbolic sizes, so these lines first refine them to the inputs' shapes.", ""]
    return "\n".join([*lines, "In this folder:", "", "```python", script(manifest) + "```", ""])


def script(manifest: Manifest) -> str:
    text = _LOAD + (_WEIGHTS if manifest.programs[0].weights else "")
    if manifest.stablehlo is None:
        return text + (_TOSA if manifest.target == "tosa" else _IREE)
    passes = [_UNQUANTIZE] * manifest.stablehlo.quantized_types + [_REFINE] * _is_symbolic(manifest)
    return text + _ARTIFACT + (_PASSES.format(passes=",".join(passes)) if passes else "") + _XLA


def _is_symbolic(manifest: Manifest) -> bool:
    return any(program.symbols for program in manifest.programs)


def _code(text: str) -> str:
    """A user's text, which must not become markup."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
