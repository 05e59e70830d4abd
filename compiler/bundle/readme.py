"""A bundle's README: what it is, and scripts that use it without this project. `templates/` has the text."""

import html
import re
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from compiler.bundle.examples import Example, example_for
from compiler.runtime.runners import IREE, REFERENCE_MODEL, XLA, XLA_OPTIONS, runner_of
from compiler.runtime.stablehlo_passes import QUANTIZED_TO_PLAIN
from compiler.spec.generation import IMAGE_FEATURES
from compiler.spec.manifest import ELEMENT_TYPES, Input, Manifest, Output, ProgramSpec, Role
from compiler.spec.recipes import NONE, RECIPES
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION

# What starts emphasis, code, a link, a picture, a cell or a formula. An underscore inside a word starts nothing.
_MARKUP = re.compile(r"[\\`*\[\]~|$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_NEWEST_IN_JAXLIB = [1, 17, 0]
_RUNNER_TEMPLATES = {REFERENCE_MODEL: "tosa.py.jinja", XLA: "xla.py.jinja", IREE: "iree.py.jinja"}


def readme(manifest: Manifest, folder: Path) -> str:
    """The text of a bundle's README. `folder` holds the bundle's other files."""
    programs, files = manifest.programs, {path.name for path in folder.iterdir()}
    example = example_for(manifest, folder, files)

    def first(role: Role) -> ProgramSpec | None:
        return next((program for program in programs if program.role == role), None)

    host, prefill, decode = first("host"), first("prefill"), first("decode")
    if prefill and any(x.name == IMAGE_FEATURES for x in prefill.inputs):
        prefill = None
    # Of several lengths, the script takes the shortest that holds its text.
    buckets = [x.name for x in programs[0].inputs if x.name == "input_ids"] and example.has_fixed_length
    buckets = buckets and example.texts and sum(program.role == "forward" for program in programs) > 1
    is_integer = RECIPES.get(manifest.quantize, NONE).integer_only and manifest.tosa
    return template("README.md.jinja").render(
        manifest=manifest,
        facts=manifest.model,
        files=files,
        notes=[*manifest.model.notes, *manifest.warnings],
        example=example,
        runner=_RUNNER_TEMPLATES.get(runner_of(manifest.target)),
        xla=_xla_settings(manifest),
        all_inputs=[x for program in programs for x in program.inputs],
        all_outputs=[y for program in programs for y in program.outputs],
        has_weights=programs[0].weights is not None,
        has_float8=any(op.type.startswith("f8") for program in programs for op in program.ops),
        generation=manifest.model.generation,
        host=host,
        encoder=first("encode"),
        prefill=prefill,
        decode=decode,
        buckets=bool(buckets),
        data_programs=_data_programs(programs, first("forward"), host, example),
        npu_programs=[p for p in programs if p.role != "host" and (p.npu or is_integer)],
    )


def _data_programs(
    programs: list[ProgramSpec], forward: ProgramSpec | None, host: ProgramSpec | None, example: Example
) -> list[ProgramSpec]:
    """The programs whose inputs need preprocessing, or whose tensors have scales. One bucket stands for all."""
    candidates = [forward] if forward else [program for program in programs if program.role == "component"]
    return [
        program
        for program in candidates
        if program.samples
        and (example.media[(host or program).name] or any(x.scale for x in (*program.inputs, *program.outputs)))
    ]


def _xla_settings(manifest: Manifest) -> dict[str, Any] | None:
    if manifest.stablehlo is None:
        return None
    return {
        "options": XLA_OPTIONS,
        "version": DEFAULT_STABLEHLO_VERSION,
        "element_types": ELEMENT_TYPES,
        "is_too_new": [*map(int, re.findall(r"\d+", manifest.stablehlo.version))] > _NEWEST_IN_JAXLIB,
        "is_symbolic": any(program.symbols for program in manifest.programs),
        "passes": QUANTIZED_TO_PLAIN if manifest.stablehlo.quantized_types else "",
    }


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compiler.bundle"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"code": _code, "text": _text, "meaning": _meaning, "quote": shlex.quote, "repr": repr}
    environment.filters["grouped"] = "{:,}".format
    environment.tests["ending_with"] = str.endswith
    environment.globals["zip"] = zip
    return environment.get_template(name)


def _meaning(x: Input | Output) -> str:
    start = _code(x.initial) if isinstance(x, Input) and x.initial else "zeros"
    giver = x.handed_by if isinstance(x, Input) else None
    facts = [
        x.range and f"values from {x.range[0]} to {x.range[1]}",
        x.scale and f"q stands for (q {-(x.zero_point or 0):+}) * {x.scale:.9g}",
        x.layout and f"axes in the order {x.layout}",
        x.carried_from and not giver and f"the last call's {_code(x.carried_from)}, and {start} at first",
        giver and f"the output {_code(x.carried_from or '')} of {_code(giver)}",
        x.noise and f"fresh {x.noise} noise for each call",
        x.length and f"only the first {_code(x.length)} along axis {x.length_axis} are valid",
        x.check and f"if false, the other outputs are wrong: {_text(x.check)}",
    ]
    return "; ".join(fact for fact in facts if isinstance(fact, str))


def _text(text: str) -> str:
    """A note or a warning, which may quote a file's name. It stays text on one line, in a table too."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _code(text: str) -> str:
    """A user's text, which must not become markup."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
