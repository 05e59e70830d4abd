"""The last two files of a bundle: its README, and the manifest with the hash of every other file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from compiler.bundle.readme import readme
from compiler.files import sha256
from compiler.spec.manifest import MANIFEST, Manifest

_FIRST = ("format_version", "name", "quantize", "status")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / "README.md").write_text(readme(manifest, folder), encoding="utf-8")
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    with ThreadPoolExecutor(2) as pool:
        hashes = zip(paths, pool.map(sha256, paths), strict=True)
        manifest = manifest.but(files={path.relative_to(folder).as_posix(): digest for path, digest in hashes})
    text = json.dumps(dict.fromkeys(_FIRST) | msgspec.to_builtins(manifest), indent=1, allow_nan=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")
