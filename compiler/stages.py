"""The pipeline's stages: functions from files and options to files, in the existing, empty folder `out`.

`snapshot` is a checkpoint's folder or a .pt2 file, and None for a factory. A stage that calls a factory returns the
fingerprint of what it got, under which the caller may keep the stage's result.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import json

from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.files import link_or_copy, remove_tree
from compiler.frontend.subject import Subject
from compiler.graph.storage import graphs_as_json
from compiler.graph.weights import content_id
from compiler.loading import load_subject
from compiler.lowering.plan import Plan
from compiler.spec.manifest import Lowered, Source
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.spec.verification import Verified
from compiler.verify.exported import Exported

_LOWERED, _VERIFIED = "lowered.json", "verification.json"


class Fingerprint(NamedTuple):
    """Digests of what a factory returned: of its traced programs with their weights, and of their examples."""

    programs: str
    examples: str


def fingerprint(variant: Variant) -> Fingerprint:
    """Calls the entry's factory, and converts nothing."""
    return _fingerprint(load_subject(None, variant))


def quantize(snapshot: Path | None, variant: Variant, out: Path, resume: Path | None = None) -> Fingerprint | None:
    """A call that is killed leaves its finished work in the folder `resume`, for the next to go on from."""
    subject = load_subject(snapshot, variant) if RECIPES[variant.recipe.name].quantizes else None
    returned = _fingerprint(subject) if subject and snapshot is None else None
    if subject and (plan := conversion.quantize(subject, variant, resume)):
        plan.save(out)
    if resume:
        remove_tree(resume)
    return returned


def export(snapshot: Path | None, variant: Variant, quantized: Path, out: Path) -> Fingerprint | None:
    plan = Plan.load(quantized) if RECIPES[variant.recipe.name].quantizes else None
    subject = load_subject(snapshot, variant)
    returned = _fingerprint(subject) if snapshot is None else None
    conversion.export(subject, plan).save(out)
    return returned


def extract(exported: Path, module: str, out: Path) -> None:
    conversion.extract(Exported.load(exported), module).save(out)


def lower(exported: Path, variant: Variant, out: Path) -> None:
    (out / _LOWERED).write_bytes(json.encode(conversion.lower(Exported.load(exported), variant, out)))


def verify(exported: Path, lowered: Path, variant: Variant, out: Path, reproducer: Path) -> None:
    """Runs the lowered programs, and writes their agreement with PyTorch.

    On a mismatch, this creates the folder `reproducer` and raises.
    """
    verified = conversion.verify(Exported.load(exported), _described(lowered), lowered, variant, reproducer)
    (out / _VERIFIED).write_bytes(json.encode(verified))


def deploy(exported: Path, lowered: Path, variant: Variant, device: str, out: Path) -> None:
    """Writes and verifies the files for `device`, a value of the key `deploy`."""
    described = conversion.deploy(Exported.load(exported), _described(lowered), lowered, variant, device, out)
    (out / _LOWERED).write_bytes(json.encode(described))


def bundle(
    exported: Path,
    lowered: Path,
    verified: Path,
    variant: Variant,
    source: Source,
    out: Path,
    deployed: Sequence[Path] = (),
) -> None:
    described = _described(lowered)
    files = ((p.file, p.mlir, f"{p.name}.mlir", (p.weights or p).file, (p.npu or p).file) for p in described.programs)
    for name in set().union(*files):
        link_or_copy(lowered / name, out / name)
    for folder in deployed:
        for program, own in zip(described.programs, _described(folder).programs, strict=True):
            program.deployed.update(own.deployed)
            for name in (name for name in own.deployed_files if not (out / name).exists()):
                link_or_copy(folder / name, out / name)
    result = json.decode((verified / _VERIFIED).read_bytes(), type=Verified | None)
    complete_bundle(out, Exported.load(exported), described, result, variant, source)


def _described(lowered: Path) -> Lowered:
    return json.decode((lowered / _LOWERED).read_bytes(), type=Lowered)


def _fingerprint(subject: Subject) -> Fingerprint:
    """A trace shows all that decides the result, wherever the factory or `forward` found it."""
    programs, examples = hashlib.sha256(json.encode([subject.facts, subject.warnings])), hashlib.sha256()
    for program in {id(each): each for each in (subject.calibration_program, *subject.programs)}.values():
        programs.update(graphs_as_json({program.name: conversion.capture_program(program)}, content_id).encode())
        examples.update(json.encode(list(map(content_id, program.example))))
    return Fingerprint(programs.hexdigest(), examples.hexdigest())
