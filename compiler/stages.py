"""The pipeline's stages: functions from files and options to files, in the existing, empty folder `out`.

`snapshot` is a checkpoint's folder or a .pt2 file, and None for a factory.
"""

import os
import shutil
from pathlib import Path

from msgspec import json

from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.files import remove_tree
from compiler.loading import load_subject
from compiler.lowering.plan import Plan
from compiler.spec.manifest import Lowered, Source
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.spec.verification import Verified
from compiler.targets.programs import write_programs
from compiler.verify.exported import Exported

_LOWERED, _VERIFIED = "lowered.json", "verification.json"


def quantize(snapshot: Path | None, variant: Variant, out: Path, resume: Path | None = None) -> None:
    """A call that is killed leaves its finished work in the folder `resume`, for the next to go on from."""
    subject = load_subject(snapshot, variant) if RECIPES[variant.recipe.name].quantizes else None
    if subject and (plan := conversion.quantize(subject, variant, resume)):
        plan.save(out)
    if resume:
        remove_tree(resume)


def export(snapshot: Path | None, variant: Variant, quantized: Path, out: Path) -> None:
    plan = Plan.load(quantized) if RECIPES[variant.recipe.name].quantizes else None
    conversion.export(load_subject(snapshot, variant), plan).save(out)


def extract(exported: Path, module: str, out: Path) -> None:
    conversion.extract(Exported.load(exported), module).save(out)


def lower(exported: Path, variant: Variant, out: Path) -> None:
    (out / _LOWERED).write_bytes(json.encode(write_programs(Exported.load(exported).graphs, variant, out)))


def verify(exported: Path, lowered: Path, variant: Variant, out: Path, reproducer: Path) -> None:
    """On a mismatch, this creates the folder `reproducer` and raises."""
    verified = conversion.verify(Exported.load(exported), _described(lowered), lowered, variant, reproducer)
    (out / _VERIFIED).write_bytes(json.encode(verified))


def bundle(exported: Path, lowered: Path, verified: Path, variant: Variant, source: Source, out: Path) -> None:
    described = _described(lowered)
    files = ((p.file, p.mlir, f"{p.name}.mlir", (p.weights or p).file, (p.npu or p).file) for p in described.programs)
    for name in set().union(*files):
        _link_or_copy(lowered / name, out / name)
    result = json.decode((verified / _VERIFIED).read_bytes(), type=Verified | None)
    complete_bundle(out, Exported.load(exported), described, result, variant, source)


def _described(lowered: Path) -> Lowered:
    return json.decode((lowered / _LOWERED).read_bytes(), type=Lowered)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
