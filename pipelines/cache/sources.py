"""Which of the compiler's own files each stage can run, found by following import statements.

A stage's key covers these files. So an edit runs again the first stage that can reach the file, and no earlier one.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import compiler
from compiler import files
from compiler.spec.devices import NPUS, Device
from pipelines.records import digest

_COMPILER = Path(compiler.__file__).parent
_IMPORT = re.compile(r"import (compiler[\w.]*)")
_IMPORT_FROM = re.compile(r"from (compiler[\w.]*) import (\((?:#.*|[^)])*\)|.*)")
# These join the stages, so they import the code of all. They count from the first stage on, but are not followed.
_JOINTS = ("__init__.py", "api.py", "conversion.py", "stages.py")
# Quantize has every other folder whole, and of these only the files that it imports.
_LATER_FOLDERS = ("runtime/", "adapter/", "targets/", "devices/", "verify/", "bundle/")
# What the joints import only to write, run or publish programs. Export has the rest of their imports.
_AFTER_EXPORT = ("targets/", "verify/programs.py", "bundle/")


@cache
def code(stage: str, planned_for: Device | None = None) -> str:
    """A digest of the stage's files. An integer-only plan also depends on the device that it is `planned_for`."""
    return digest({name: hashlib.sha256(_contents()[name]).hexdigest() for name in files_of(stage, planned_for)})


def files_of(stage: str, planned_for: Device | None = None) -> set[str]:
    match stage:
        case "quantize":
            roots = [name for name in _contents() if not name.startswith(_LATER_FOLDERS)]
            roots += _named([planned_for.profile, planned_for.builder] if planned_for else [])
        case "export" | "extract":
            joined = imports_of("conversion.py") | imports_of("stages.py")
            roots = [name for name in joined if not name.startswith(_AFTER_EXPORT)]
        case "lower":
            roots = [name for name in _contents() if name.startswith("targets/")]
            roots += _named(device.compiler for device in NPUS.values())
        case "verify":
            roots = [name for name in _contents() if name.startswith(("verify/", "runtime/", "adapter/"))]
        case "deploy":
            roots = [name for name in _contents() if not name.startswith("bundle/")]
        case _:
            roots = list(_contents())
    reached = set[str]()
    while roots:
        if (name := roots.pop()) not in reached:
            reached.add(name)
            roots += () if name in _JOINTS else imports_of(name)
    return reached


@cache
def imports_of(name: str) -> set[str]:
    """The files that this one imports anywhere in its text, with the `__init__.py` of their packages."""
    text = _contents()[name].decode() if name.endswith(".py") else ""
    taken = [f"{package}.{each}" for package, names in _IMPORT_FROM.findall(text) for each in re.findall(r"\w+", names)]
    return set(_named([*_IMPORT.findall(text), *taken]))


def _named(entry_points: Iterable[str | None]) -> list[str]:
    """The files behind names such as "compiler.a.b:c" or "compiler.a.b.c". Code from elsewhere has none."""
    found = []
    for package, *parts in (name.partition(":")[0].split(".") for name in entry_points if name):
        paths = ["/".join(parts[: end + 1]) for end in range(len(parts))] if package == "compiler" else []
        found += [file for path in paths for file in (f"{path}.py", f"{path}/__init__.py") if file in _contents()]
    return found


@cache
def _contents() -> dict[str, bytes]:
    names = [name for name in files.names_under(_COMPILER) if not re.search(r"__pycache__|(^|/)\.", name)]
    return {name: (_COMPILER / name).read_bytes() for name in names}
