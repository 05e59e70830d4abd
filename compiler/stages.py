"""The pipeline's stages: functions from files and options to files, in the existing, empty folder `out`.

`snapshot` is a checkpoint's folder or a .pt2 file, and None for a factory.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.frontend.loading import load_subject
from compiler.quantize.plan import Plan
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify.exported import Exported

_LOWERED, _VERIFIED = "lowered.json", "verification.json"


def quantize(snapshot: Path | None, variant: Variant, out: Path) -> None:
    subject = load_subject(snapshot, variant) if RECIPES[variant.recipe.name].quantizes else None
    if subject and (plan := conversion.quantize(subject, variant)):
        plan.save(out)


def export(snapshot: Path | None, variant: Variant, quantized: Path, out: Path) -> None:
    plan = Plan.load(quantized) if RECIPES[variant.recipe.name].quantizes else None
    conversion.export(load_subject(snapshot, variant), plan).save(out)


def extract(exported: Path, module: str, out: Path) -> None:
    conversion.extract(Exported.load(exported), module).save(out)


def lower(exported: Path, variant: Variant, out: Path) -> None:
    lowered = write_programs(Exported.load(exported).graphs, variant, out)
    (out / _LOWERED).write_text(json.dumps(lowered))


def verify(exported: Path, lowered: Path, variant: Variant, out: Path, reproducer: Path) -> None:
    """On a mismatch, this creates the folder `reproducer` and raises."""
    verification = conversion.verify(Exported.load(exported), _read(lowered / _LOWERED), lowered, variant, reproducer)
    (out / _VERIFIED).write_text(json.dumps(verification))


def bundle(exported: Path, lowered: Path, verified: Path, variant: Variant, source: dict[str, Any], out: Path) -> None:
    described = _read(lowered / _LOWERED)
    for program in described["programs"]:
        for name in {
            program["file"],
            program["mlir"],
            f"{program['name']}.mlir",
            program.get("weights", program)["file"],
        }:
            if not (out / name).exists():
                _link_or_copy(lowered / name, out / name)
    complete_bundle(out, Exported.load(exported), described, _read(verified / _VERIFIED), variant, source)


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
