"""The bundles that a folder holds, with what its index, if it has one, says of them."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from compiler import files
from compiler.errors import InputError
from compiler.spec.manifest import MANIFEST
from pipelines.results import index

REPRODUCERS = "_reproducers"
_SHOWN = 10


def find_bundles(root: Path, only: str) -> dict[str, index.Entry | None]:
    """The bundles below `root` by their paths, each with its entry in the index.

    The index may also list a bundle that is gone, or whose conversion failed.
    """
    entries = index.read(root) if (root / "index.json").exists() else []
    if entries is None:
        raise InputError(f"{root / 'index.json'} is damaged. Convert again, or remove it to check the bundles alone.")
    found: dict[str, index.Entry | None] = {entry.label: entry for entry in entries}
    found |= {label: None for label in _on_disk(root) if label not in found}
    if not found:
        raise InputError(f"{root} holds no bundle; is --artifacts-dir the right folder?")
    return {label: found[label] for label in _matching(root, list(found), only)} if only else found


def _on_disk(root: Path) -> list[str]:
    labels = []
    for parent, folders, names in os.walk(root):
        # Other programs write a manifest.json too.
        has_program = any(name.endswith(".mlirbc") for name in names)
        if MANIFEST in names and (has_program or "programs" in files.read_object(Path(parent, MANIFEST))):
            labels.append(Path(parent).relative_to(root).as_posix())
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != REPRODUCERS)
        linked = (Path(parent, name) for name in folders if Path(parent, name).is_symlink())
        labels += [link.relative_to(root).as_posix() for link in linked if (link / MANIFEST).is_file()]
    return labels


def _matching(root: Path, labels: list[str], pattern: str) -> list[str]:
    """The labels that `--only` selects, as for ConvertAll.

    It is a shell pattern for the model's id or for the start of the path, or else a part of the path.
    """

    def spellings(label: str) -> list[str]:
        manifest, parts = index.manifest_of(root / label), label.split("/")
        ids = [manifest.source.id] if manifest and manifest.source and manifest.source.id else []
        return [text.casefold() for text in (*ids, *("/".join(parts[: end + 1]) for end in range(len(parts))))]

    wanted = pattern.casefold()
    found = [label for label in labels if any(text == wanted or fnmatchcase(text, wanted) for text in spellings(label))]
    found = found or [label for label in labels if wanted in label.casefold()]
    if not found:
        raise InputError(f"--only {pattern!r} matches nothing; the folder has {', '.join(labels[:_SHOWN])}")
    return found
