"""A bundle's README: what it is, and the lines that use it without this project."""

import html
import shlex
from collections.abc import Collection

from compiler.bundle import scripts
from compiler.spec.devices import HOST
from compiler.spec.manifest import Input, Manifest, Output, ProgramSpec
from compiler.spec.recipes import NONE, RECIPES

_STATUS = {
    "verified": "It is legal, it ran on {runtime}, and it matched PyTorch.",
    "degraded": "It is legal, it ran on {runtime}, and it matched PyTorch, but quantization cost more than its budget.",
    "unverified": "It has not been compared with PyTorch.",
}
_IREE_OPTIONS = "--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu"
# iree-run-module reads only these from a .npy file as the program's own type.
_PLAIN_TYPES = ("float32", "int32")


def readme(manifest: Manifest, files: Collection[str]) -> str:
    status = _STATUS[manifest.status].format(runtime=manifest.verification and manifest.verification.runtime)
    parts = [
        f"# {_code(manifest.name)} as {manifest.target}",
        f"Made by hf2mlir with the recipe `{manifest.quantize}`. Status: **{manifest.status}**. {status}\n"
        "`manifest.json` has the source, the licence, every figure and each file's hash."
        + " `labels.json` names the classes."
        * ("labels.json" in files),
        *(f"Note: {_text(note)}" for note in (*manifest.model.notes, *manifest.warnings)),
    ]
    for program in manifest.programs:
        parts += _described(program)
    if scripts.has_scripts(manifest):
        parts += [*_python(manifest, files), *_iree(manifest), *_vela(manifest)]
    return "\n\n".join(parts) + "\n"


def _described(program: ProgramSpec) -> list[str]:
    rows = ["| | Name | Type | Shape | Meaning |", "|---|---|---|---|---|"]
    for role, tensors in (("input", program.inputs), ("output", program.outputs)):
        rows += [f"| {role} | {_code(x.name)} | {x.dtype} | {x.shape} | {_meaning(x)} |" for x in tensors]
    parts = [f"## `{program.file}`", f"`{program.name}.mlir` is its text, without the weights.", "\n".join(rows)]
    parts += [f"The size {_code(name)} may be {bounds}." for name, bounds in program.symbols.items()]
    if program.weights:
        parts.append(f"The weights in `{program.weights.file}` follow the inputs as arguments.")
    return parts


def _meaning(x: Input | Output) -> str:
    start = _code(x.initial) if isinstance(x, Input) and x.initial else "zeros"
    facts = [
        x.range and f"values from {x.range[0]} to {x.range[1]}",
        x.scale and f"q stands for (q {-(x.zero_point or 0):+}) * {x.scale:.9g}",
        x.layout and f"axes in the order {x.layout}",
        x.carried_from and f"the last call's {_code(x.carried_from)}, and {start} at first",
        x.noise and f"fresh {x.noise} noise for each call",
        x.length and f"only the first {_code(x.length)} along axis {x.length_axis} are real",
        x.check and f"if false, the other outputs are wrong: {_text(x.check)}",
    ]
    return "; ".join(fact for fact in facts if isinstance(fact, str))


def _python(manifest: Manifest, files: Collection[str]) -> list[str]:
    parts = ["## Run a sample", "Each script runs by itself, in this folder.", _block(scripts.sample_script(manifest))]
    if rules := manifest.model.generation:
        omitted = "the checkpoint's other generation settings" + " and images" * (rules.images is not None)
        caveat = f"This takes the likeliest token at each step. hf2mlir's `generate` also has sampling, {omitted}."
        return [*parts, "## Generate", caveat, _block(scripts.generation_script(manifest, files))]
    for program in manifest.programs[:1] if manifest.model.buckets else manifest.programs:
        if program.name != HOST and (script := scripts.data_script(manifest, program, files)):
            parts += [f"## Run `{program.name}` on your own data", _block(script)]
    return parts


def _iree(manifest: Manifest) -> list[str]:
    program = manifest.programs[0]
    if program.symbols:  # IREE refuses the ops that reshape to a symbolic size
        return []
    module = shlex.quote(f"{program.name}.vmfb")
    lines = [
        f"iree-compile {shlex.quote(program.mlir)} -o {module} --iree-llvmcpu-target-cpu=host \\\n    {_IREE_OPTIONS}"
    ]
    if program.samples and not program.weights and all(x.dtype in _PLAIN_TYPES for x in program.inputs):
        inputs = "".join(
            f" \\\n    {shlex.quote(f'--input=@{program.samples[0]}/{x.name}.npy')}" for x in program.inputs
        )
        lines.append(f"iree-run-module --device=local-task --module={module} --function=main{inputs}")
    return ["## Compile it with IREE", "After `pip install iree-base-compiler iree-base-runtime`:", _shell(lines)]


def _vela(manifest: Manifest) -> list[str]:
    program = next(each for each in manifest.programs if each.name != HOST)
    if not (program.npu or (RECIPES.get(manifest.quantize, NONE).integer_only and manifest.tosa)):
        return []
    options, done = "--accelerator-config ethos-u85-256", []
    if npu := program.npu:
        options = f"--accelerator-config {npu.device} --config Arm/vela.ini \\\n"
        options += f"    --system-config {npu.system_config} --memory-mode {npu.memory_mode}"
        done = [
            f"`{npu.file}` is compiled for {npu.device} already. Vela estimates {npu.cycles:,} cycles "
            f"({npu.milliseconds:g} ms), {npu.sram_bytes:,} bytes of SRAM and {npu.flash_bytes:,} of flash."
        ]
    command = _shell([f"vela {shlex.quote(program.file)} --output-dir vela {options}"])
    return ["## Compile it for an Ethos-U", *done, "After `pip install ethos-u-vela`:", command]


def _block(script: str) -> str:
    return f"```python\n{script}```"


def _shell(lines: list[str]) -> str:
    return "\n".join(["```sh", *lines, "```"])


def _text(text: str) -> str:
    return html.escape(" ".join(text.split()), quote=False).replace("|", "&#124;").replace("```", "'''")


def _code(text: str) -> str:
    """A user's text, which must not become markup."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
