"""Reading a bundle's manifest, which may come from anyone."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from compiler.errors import InputError
from compiler.runtime.migration import migrated
from compiler.spec.manifest import ELEMENT_TYPES, FORMAT_VERSION, MANIFEST, Json, Lowered, Manifest, ProgramSpec
from compiler.spec.targets import TARGETS


def read_manifest(folder: Path) -> Manifest:
    return checked_manifest(folder, read_json(folder))


def read_json(folder: Path) -> Json:
    try:
        return msgspec.convert(json.loads((folder / MANIFEST).read_bytes()), Json)
    except OSError as error:
        raise InputError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Give a <name>/<recipe>/<target> folder."
        ) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, error) from error


def checked_manifest(folder: Path, stored: Json) -> Manifest:
    if (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which this release cannot read. Upgrade hf2mlir.")
    try:
        manifest = migrated(msgspec.convert(stored, Manifest, str_keys=True))
    except ValueError as error:
        raise _damaged(folder, error) from error
    if manifest.target not in TARGETS:
        raise InputError(f"{folder} is for the target {manifest.target!r}, which this release lacks. Upgrade hf2mlir.")
    if fault := next(_faults(manifest), None):
        raise _damaged(folder, fault)
    for name in (name for program in manifest.programs for name in program.needed_files):
        if not (folder / name).is_file():
            raise InputError(f"{folder} lacks its file {name}. Copy the whole bundle, or convert the model again.")
    return manifest


def _damaged(folder: Path, reason: object) -> InputError:
    return InputError(f"{folder / MANIFEST} is damaged ({reason}). Convert the model again.")


def _faults(manifest: Manifest) -> Iterator[str]:
    """What the types cannot say."""
    sections = [name for name in TARGETS if name in Lowered.__struct_fields__]
    if any((getattr(manifest, name) is None) == (name == manifest.target) for name in sections):
        yield f"it must have the section of its target, {manifest.target}, and of no other"
    if len({program.name for program in manifest.programs}) < len(manifest.programs):
        yield "two programs have one name"
    outputs = {output.name for program in manifest.programs for output in program.outputs}
    for program in manifest.programs:
        yield from _faults_of_program(program, outputs)
    yield from _faults_of_roles(manifest)
    tensors = [x for program in manifest.programs for x in (*program.inputs, *program.outputs)]
    axes = manifest.model.buckets.axes if manifest.model.buckets else {}
    yield from (f"{x.name} has no axis {a}" for x in tensors for a in axes.get(x.name, {}) if not 0 <= a < len(x.shape))


def _faults_of_roles(manifest: Manifest) -> Iterator[str]:
    roles, names = [each.role for each in manifest.programs], {each.name for each in manifest.programs}
    for x in (x for program in manifest.programs for x in program.inputs if x.handed_by):
        if x.handed_by not in names or not x.carried_from:
            yield f"{x.name} is handed over by {x.handed_by}, which is no program that gives it"
    if "host" in roles and sorted(map(str, roles)) != ["forward", "host"]:
        yield "a program for the host needs exactly one that follows it"
    if manifest.model.generation and (roles.count("decode") != 1 or not {"prefill", "encode"} & set(roles)):
        yield "generation needs one program that decodes, and one that takes the prompt"


def _faults_of_program(program: ProgramSpec, all_outputs: set[str]) -> Iterator[str]:
    tensors = [*program.inputs, *program.outputs]
    for path in (
        program.name,
        program.mlir,
        *program.needed_files,
        *program.deployed_files,
        *program.samples,
        *(x.name for x in tensors),
    ):
        if "\0" in path or PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            yield f"{path!r} leads outside the bundle"
    if len({x.name for x in tensors}) < len(tensors) or not program.outputs:
        yield f"{program.name} needs an output, and a name of its own for each tensor"
    for x in tensors:
        if x.dtype not in ELEMENT_TYPES:
            yield f"{x.name} has the unknown dtype {x.dtype!r}"
        if (x.scale is None) != (x.zero_point is None) or (x.scale and "int" not in x.dtype):
            yield f"{x.name} needs an integer dtype, a scale and a zero point to be quantized"
        if not program.symbols and any(isinstance(size, str) for size in x.shape):
            yield f"{x.name} has a symbolic size, and {program.name} has no symbols"
        if x.layout and (sorted(x.layout) != sorted("NCHW") or len(x.shape) != len(x.layout)):
            yield f"{x.name} has the layout {x.layout}, which does not name its axes"
        if x.carried_from and x.carried_from not in all_outputs:
            yield f"{x.name} comes from {x.carried_from}, which is no output"
        if x.length and (x.length not in [y.name for y in program.outputs] or not 0 <= x.length_axis < len(x.shape)):
            yield f"the length of {x.name} is no output, or is for an axis that it lacks"
