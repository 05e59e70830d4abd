"""Bundles of earlier releases have no roles. Only here is a program's part told from its name."""

from compiler.spec.manifest import Input, Manifest, ProgramSpec, Role, with_handovers

_GENERATING: dict[str, Role] = {"encode": "encode", "vision": "vision", "decode": "decode"}


def with_roles(manifest: Manifest) -> Manifest:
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
