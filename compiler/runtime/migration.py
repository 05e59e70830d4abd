"""Bundles of earlier releases have no roles, and no proof of their padding. Only here does a program's name count."""

import msgspec

from compiler.spec.manifest import Input, Manifest, ProgramSpec, Role, with_handovers

_GENERATING: dict[str, Role] = {"encode": "encode", "vision": "vision", "decode": "decode"}


def migrated(manifest: Manifest) -> Manifest:
    return _with_sound_padding(_with_roles(manifest))


def _with_sound_padding(manifest: Manifest) -> Manifest:
    """What one example showed is kept only where transformers pads too: a batch's rows, and masked tokens."""
    buckets = manifest.model.buckets
    if buckets is None or buckets.proved:
        return manifest
    has_mask = "sequence" in buckets.axes.get("attention_mask", {}).values()
    kept = {s: side for s, side in buckets.padded.items() if manifest.model.task and (s == "batch" or has_mask)}
    reason = "an earlier release made this bundle, without a proof. Convert the model again"
    exact = {symbol: reason for axes in buckets.axes.values() for symbol in axes.values() if symbol not in kept}
    buckets = msgspec.structs.replace(buckets, padded=kept, exact=exact)
    return manifest.but(model=msgspec.structs.replace(manifest.model, buckets=buckets))


def _with_roles(manifest: Manifest) -> Manifest:
    if all(program.role for program in manifest.programs):
        return manifest
    programs = [program.but(role=_role(program, manifest)) for program in manifest.programs]
    if manifest.model.generation:
        programs = [program.but(inputs=list(map(_with_source, program.inputs))) for program in programs]
    return manifest.but(programs=with_handovers(programs))


def _role(program: ProgramSpec, manifest: Manifest) -> Role:
    names = [each.name for each in manifest.programs]
    if manifest.model.generation:
        return _GENERATING.get(program.name, "prefill")
    if len(names) == 1 or manifest.model.buckets:
        return "forward"
    if "host" in names:
        return "host" if program.name == "host" else "forward"
    return "component"


def _with_source(spec: Input) -> Input:
    """The first release did not say where a cache comes from."""
    is_cache = spec.name.startswith(("past.", "cross."))
    return spec.but(carried_from=spec.name.replace("past.", "present.")) if is_cache else spec
