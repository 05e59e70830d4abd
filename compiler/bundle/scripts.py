"""The scripts in a bundle's README. Each runs by itself in the bundle's folder, without this project."""

import re
from collections.abc import Collection
from textwrap import indent

from compiler.runtime.runners import IREE, IREE_FLAGS, REFERENCE_MODEL, XLA, XLA_OPTIONS, runner_of
from compiler.runtime.stablehlo_passes import QUANTIZED_TO_PLAIN
from compiler.spec.devices import HOST
from compiler.spec.manifest import ELEMENT_TYPES, Manifest, ProgramSpec
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION

_NEWEST_IN_JAXLIB = [1, 17, 0]

_START = """import json

import ml_dtypes  # gives NumPy bfloat16
import numpy as np
{imports}

manifest = json.load(open("manifest.json"))
programs = {{program["name"]: program for program in manifest["programs"]}}


def load(program):
    "A function from the program's inputs to its outputs, both in the manifest's order."
{loading}

    def run(inputs):
        arrays = [np.array(x, spec["dtype"], order="C") for x, spec in zip(inputs, program["inputs"])]{weights}
{running}

    return run

"""
_WEIGHTS = """stored = load_file(program["weights"]["file"])
weights = [stored[name] for name in program["weights"]["names"]]
"""
_FLOAT8 = """np.float8_e4m3fn, np.float8_e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2  # for safetensors
"""

_TOSA = (
    "from tosa_tools import tosa_reference_model as reference  # pip install tosa-tools",
    'flatbuffer = open(program["file"], "rb").read()',
    """
words = [x.view(f"u{x.itemsize}") if x.dtype.name.startswith(("bfloat", "float8")) else x for x in arrays]
outputs, status = reference.run(flatbuffer, words)
assert status == reference.GraphStatus.TOSA_VALID, status
return [np.ravel(y).view(s["dtype"]).reshape(s["shape"]) for y, s in zip(outputs, program["outputs"])]""",
)
_IREE = (
    "from iree import compiler, runtime  # pip install iree-base-compiler iree-base-runtime",
    f"""flags = {IREE_FLAGS[:1]!r}
binary = compiler.compile_file(program["file"], target_backends=["llvm-cpu"], extra_args=flags)
module = runtime.load_vm_flatbuffer(binary, driver="local-task")""",
    """outputs = module.main(*arrays)
outputs = outputs if isinstance(outputs, tuple) else [outputs]
return [np.array(y.to_host()).view(spec["dtype"]) for y, spec in zip(outputs, program["outputs"])]""",
)
_XLA_IMPORTS = """import jax  # pip install jax
from jaxlib.xla_client import CompileOptions"""
_PASS_IMPORTS = """
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager"""
_XLA_LOADING = f"""cpu, options = jax.local_devices(backend="cpu")[0], CompileOptions()
options.env_option_overrides = {XLA_OPTIONS!r}
artifact = open(program["file"], "rb").read()
"""
_DOWNGRADE = f"""from torch_mlir import ir  # pip install torch-mlir, since jaxlib does not read this version yet
from torch_mlir._mlir_libs import _stablehlo as newer

newer.register_dialect(context := ir.Context())
artifact = newer.serialize_portable_artifact(newer.deserialize_portable_artifact(context, artifact), "{DEFAULT_STABLEHLO_VERSION}")
"""  # noqa: E501
_REFINE = f"""names = {ELEMENT_TYPES!r}
types = ",".join("tensor<%s>" % "x".join([*map(str, x.shape), names[x.dtype.name]]) for x in arrays)
passes += f"stablehlo-refine-arguments{{{{types='{{types}}'}}}},stablehlo-refine-shapes,"
passes += "func.func(stablehlo-canonicalize-dynamism)"
"""
_PASSES = f"""stablehlo.register_stablehlo_passes()
with make_ir_context() as context:
    module = stablehlo.deserialize_portable_artifact(context, artifact)
    PassManager.parse(f"builtin.module({{passes}})").run(module.operation)
    plain = stablehlo.serialize_portable_artifact(module, "{DEFAULT_STABLEHLO_VERSION}")
"""
_COMPILE = "executable = cpu.client.compile_and_load({artifact}, [cpu], options)\n"
_EXECUTE = "return [np.asarray(y) for y in executable.execute([jax.device_put(x, cpu) for x in arrays])]"

_SAMPLE = """
program = manifest["programs"][0]
outputs = load(program)([np.load(f"{program['samples'][0]}/{spec['name']}.npy") for spec in program["inputs"]])
print(outputs[0])
"""

_PROGRAM = """
program = programs[{name!r}]
shapes = {{spec["name"]: spec["shape"] for spec in program["inputs"]}}
"""
_TOKENIZER = """
from tokenizers import Tokenizer  # pip install "tokenizers<1"

tokenizer = Tokenizer.from_file("tokenizer.json")
"""
_SLOW_TOKENIZER = """
from transformers import AutoTokenizer  # pip install transformers, which needs no torch for this

tokenizer = AutoTokenizer.from_pretrained(".")
"""
_PADDING = """side = json.load(open("tokenizer_config.json")).get("padding_side", "right")
tokenizer.enable_padding(direction=side, pad_id={pad}, length=shapes["input_ids"][-1])
tokenizer.enable_truncation(shapes["input_ids"][-1])
"""
_TEXT = """text = tokenizer.encode("The river is in the north.")
given |= {"input_ids": text.ids, "attention_mask": text.attention_mask, "token_type_ids": text.type_ids}
"""
_SLOW_TEXT = 'given |= tokenizer("The river is in the north."{fitting})\n'
_SLOW_PADDING = ', padding="max_length", truncation=True, max_length=shapes["input_ids"][-1]'
_IMAGE = """
from PIL import Image  # pip install pillow transformers, which needs no torch for this
from transformers import AutoImageProcessor

processor = AutoImageProcessor.from_pretrained(".", backend="pil")
image = Image.radial_gradient("L").convert({mode!r})  # or Image.open("photo.jpg").convert({mode!r})
"""
_RESIZE = """if not getattr(processor, "do_resize", True):
    image = image.resize({size})
"""
_PIXELS = 'given |= processor(images=image, return_tensors="np")\n'
_AUDIO = """
from transformers import AutoFeatureExtractor  # pip install transformers, which needs no torch for this

wave = np.sin(np.arange({count}, dtype=np.float32) / 8)  # {seconds:g} s of mono at {rate} Hz; pad with zeros
given |= AutoFeatureExtractor.from_pretrained(".")(wave, sampling_rate={rate}, return_tensors="np")
"""
_INPUTS = """
inputs = []
for spec in program["inputs"]:
    x = np.load(f"{{program['samples'][0]}}/{{spec['name']}}.npy")  # put your own array here
{steps}    inputs.append(x)
"""
_DEQUANTIZE_SAMPLE = """if "scale" in spec:
    x = (x.astype(np.float32) - spec["zero_point"]) * spec["scale"]  # the sample as real numbers
"""
_TAKE_GIVEN = """if spec["name"] in given:
    x = np.asarray(given[spec["name"]])
"""
_TRANSPOSE = """    if "layout" in spec:
        x = x.transpose(["NCHW".index(axis) for axis in spec["layout"]])
"""
_FILL_BATCH = """    x = np.broadcast_to(x, [size if isinstance(size, int) else 1 for size in spec["shape"][:-1]] + [x.shape[-1]])
"""  # noqa: E501
_QUANTIZE = """if "scale" in spec:
    limits = np.iinfo(spec["dtype"])
    x = np.clip(np.rint(x / spec["scale"]) + spec["zero_point"], limits.min, limits.max)
"""
_TAKE_CARRIED = """x = outputs.get(spec.get("from"), x)
"""
_CALL = """outputs = dict(zip([spec["name"] for spec in program["outputs"]], load(program)(inputs)))
"""
_DEQUANTIZE = """for spec in program["outputs"]:
    if "scale" in spec:
        outputs[spec["name"]] = (outputs[spec["name"]].astype(np.float32) - spec["zero_point"]) * spec["scale"]
"""
_PRINT = "print(outputs)\n"

_PROMPT = """text = "The river is in the"
"""
_CHAT = """from transformers import AutoTokenizer  # pip install transformers jinja2, for the chat template

messages = [{{"role": "user", "content": {content}}}]
text = AutoTokenizer.from_pretrained(".").apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
"""
_ENCODE = """known = dict(zip(shapes, inputs)) | dict(zip([y["name"] for y in program["outputs"]], load(program)(inputs)))
tokens = {opening!r}
"""  # noqa: E501
_LOOP = """
rules, runs = manifest["model"]["generation"], {{name: load(programs[name]) for name in {names!r}}}
prompt_length, position, chunk = len(tokens), 0, {chunk}
while len(tokens) <= min(rules["cache_length"], prompt_length + 20):
    count = chunk if len(tokens) - position >= chunk else 1
    step = programs["prefill" if count > 1 else "decode"]
    known |= {{"input_ids": tokens[position : position + count], "position_ids": range(position, position + count)}}
    # Each cache is the output that its "from" names, and starts as zeros.
    inputs = [np.broadcast_to(known.get(x.get("from", x["name"]), 0), x["shape"]) for x in step["inputs"]]
    known |= zip([y["name"] for y in step["outputs"]], runs[step["name"]](inputs))
    position += count
    if position == len(tokens):
        tokens.append(int(known["logits"][0, -1].argmax()))
        if tokens[-1] in rules["end_token_ids"]:
            break
print({answer})
"""


def has_scripts(manifest: Manifest) -> bool:
    return runner_of(manifest.target) in (REFERENCE_MODEL, XLA, IREE)


def sample_script(manifest: Manifest) -> str:
    return _start(manifest) + _SAMPLE


def data_script(manifest: Manifest, program: ProgramSpec, files: Collection[str]) -> str | None:
    """None where the program's arrays are all that there is to know."""
    host = next((each for each in manifest.programs if each.name == HOST), None)
    prepared = _prepared(manifest, host or program, files)
    gives_integers = any(y.scale for y in program.outputs)
    if not (prepared or gives_integers or any(x.scale for x in program.inputs)):
        return None
    if host:
        before = "\ngiven = {}" * (not prepared) + _inputs(host, prepared) + _CALL + _inputs(program, "", follows=True)
    else:
        before = _inputs(program, prepared)
    return _start(manifest) + before + _CALL + _DEQUANTIZE * gives_integers + _PRINT


def generation_script(manifest: Manifest, files: Collection[str]) -> str:
    rules, programs = manifest.model.generation, {program.name: program for program in manifest.programs}
    assert rules is not None
    tokenizer = _tokenizer(files)
    if rules.decoder_prompt is not None:
        languages, prepared = rules.languages or {}, _prepared(manifest, programs["encode"], files)
        language = languages.get("en", min(languages.values(), default=0))
        opening = [language if token is None else token for token in rules.decoder_prompt]
        start = _inputs(programs["encode"], prepared) + ("" if tokenizer in prepared else tokenizer)
        start += _ENCODE.format(opening=opening)
    elif tokenizer:
        is_chat, question = "chat_template.jinja" in files, '"What is a river?"'
        chat = _CHAT.format(content=f'[{{"type": "text", "text": {question}}}]' if rules.images else question)
        ids = f"tokenizer.encode(text, add_special_tokens={not is_chat})" + ".ids" * (tokenizer == _TOKENIZER)
        start = f"{tokenizer}{chat if is_chat else _PROMPT}known, tokens = {{}}, {ids}\n"
    else:
        start = "\nknown, tokens = {}, [1, 2, 3]\n"
    prefill = programs.get("prefill")
    has_prefill = prefill is not None and {x.name for x in prefill.inputs} == {
        x.name for x in programs["decode"].inputs
    }
    chunk = prefill.inputs[0].shape[1] if prefill and has_prefill else 1
    answer = (
        "tokenizer.decode(tokens[prompt_length:], skip_special_tokens=True)" if tokenizer else "tokens[prompt_length:]"
    )
    return (
        _start(manifest)
        + start
        + _LOOP.format(names=["prefill"] * has_prefill + ["decode"], chunk=chunk, answer=answer)
    )


def _start(manifest: Manifest) -> str:
    runner = runner_of(manifest.target)
    imports, loading, running = _xla(manifest) if runner is XLA else _TOSA if runner is REFERENCE_MODEL else _IREE
    if has_weights := manifest.programs[0].weights is not None:
        has_float8 = any(op.type.startswith("f8") for program in manifest.programs for op in program.ops)
        imports += "\nfrom safetensors.numpy import load_file  # pip install safetensors"
        loading = _FLOAT8 * has_float8 + _WEIGHTS + loading
    loading, running = indent(loading.strip(), " " * 4), indent(running.strip(), " " * 8)
    return _START.format(imports=imports, loading=loading, running=running, weights=" + weights" * has_weights)


def _xla(manifest: Manifest) -> tuple[str, str, str]:
    """XLA takes neither quantized types nor symbolic sizes, and StableHLO's own passes remove both."""
    assert manifest.stablehlo is not None
    is_new = [*map(int, re.findall(r"\d+", manifest.stablehlo.version))] > _NEWEST_IN_JAXLIB
    loading, passes = _XLA_LOADING + _DOWNGRADE * is_new, QUANTIZED_TO_PLAIN * manifest.stablehlo.quantized_types
    compiling = _PASSES + _COMPILE.format(artifact="plain")
    if any(program.symbols for program in manifest.programs):
        refining = f"# XLA needs fixed sizes, so this compiles for each call.\npasses = {passes and passes + ','!r}\n"
        return _XLA_IMPORTS + _PASS_IMPORTS, loading, refining + _REFINE + compiling + _EXECUTE
    if passes:
        return _XLA_IMPORTS + _PASS_IMPORTS, f"{loading}passes = {passes!r}\n{compiling}", _EXECUTE
    return _XLA_IMPORTS, loading + _COMPILE.format(artifact="artifact"), _EXECUTE


def _tokenizer(files: Collection[str]) -> str:
    return _TOKENIZER if "tokenizer.json" in files else _SLOW_TOKENIZER * ("tokenizer_config.json" in files)


def _prepared(manifest: Manifest, program: ProgramSpec, files: Collection[str]) -> str:
    """Lines that put a text, a picture or a sound into `given`, with the bundle's own tokenizer and processors."""
    facts, inputs, lines = manifest.model, {x.name: x for x in program.inputs}, ""
    if "input_ids" in inputs and (tokenizer := _tokenizer(files)):
        is_fixed = isinstance(inputs["input_ids"].shape[-1], int)
        if tokenizer == _TOKENIZER:
            lines += tokenizer + _PADDING.format(pad=facts.pad_token_id or 0) * is_fixed + _TEXT
        else:
            lines += tokenizer + _SLOW_TEXT.format(fitting=_SLOW_PADDING * is_fixed)
    has_processor = any(name in files for name in ("preprocessor_config.json", "processor_config.json", "config.json"))
    pixels = inputs.get("pixel_values")
    if pixels and len(pixels.shape) == 4 and has_processor:
        sizes = dict(zip(pixels.layout or "NCHW", pixels.shape, strict=True))
        resizing = _RESIZE.format(size=(sizes["W"], sizes["H"])) * isinstance(sizes["W"], int)
        lines += _IMAGE.format(mode="L" if sizes["C"] == 1 else "RGB") + resizing + _PIXELS
    elif (
        facts.sampling_rate
        and facts.audio_seconds
        and has_processor
        and inputs.keys() & {"input_values", "input_features"}
    ):
        count = round(facts.audio_seconds * facts.sampling_rate)
        lines += _AUDIO.format(count=count, seconds=facts.audio_seconds, rate=facts.sampling_rate)
    return lines


def _inputs(program: ProgramSpec, prepared: str, follows: bool = False) -> str:
    """One that `follows` the host's program goes on with what that was given, and takes its outputs."""
    takes_integers = any(x.scale for x in program.inputs)
    steps = _DEQUANTIZE_SAMPLE * takes_integers
    if prepared or follows:
        steps += _TAKE_GIVEN + _TRANSPOSE * any(x.layout for x in program.inputs) + _FILL_BATCH
    steps = indent(steps + _QUANTIZE * takes_integers + _TAKE_CARRIED * follows, " " * 4)
    return (
        _PROGRAM.format(name=program.name)
        + "given = {}\n" * (bool(prepared) and not follows)
        + prepared
        + _INPUTS.format(steps=steps)
    )
