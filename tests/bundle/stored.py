"""Copies of what the first release wrote, and ways to change them."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from compiler.files import sha256

FORMAT_1 = Path(__file__).with_name("format_1")


def copy_of(label, place):
    return Path(shutil.copytree(FORMAT_1 / "stored" / label, place, copy_function=shutil.copyfile))


@contextmanager
def editing(folder):
    """The manifest. Its hashes are then made true again, so that they hide no other fault."""
    manifest = json.loads((folder / "manifest.json").read_text())
    yield manifest
    manifest["files"] = {name: sha256(folder / name) for name in manifest["files"]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
