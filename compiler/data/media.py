"""Images and audio: the user's files, and synthetic stand-ins."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from compiler.common.media import decodes
from compiler.data.records import Record
from compiler.data.tables import labels_by_file
from compiler.data.tables.rows import MAX_ROWS
from compiler.errors import InputError
from compiler.files import without_folders
from compiler.spec.data_files import DataFile
from compiler.spec.variant import DataFiles

MAX_FILES = 200_000
_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
}
_UNREADABLE_SUFFIXES = {"image": (".heic", ".heif"), "audio": (".m4a", ".aac", ".wma")}
# The tables that the `datasets` library keeps beside the files.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NAMED_FILES = 10


def media_records(path: Path, kind: str, settings: DataFiles) -> tuple[list[Record], DataFile]:
    """The "image" or "audio" files under `path`, without those that are damaged."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of {kind} files.")
    visible = _visible_files(path)
    found = [file for file in visible if file.suffix.lower() in _SUFFIXES[kind] + _UNREADABLE_SUFFIXES[kind]]
    tried = found[:: -(-len(found) // MAX_ROWS) or 1]  # since each is decoded
    with ThreadPoolExecutor() as pool:
        is_whole = dict(zip(tried, pool.map(partial(decodes, kind=kind), tried), strict=True))
    if not any(is_whole.values()):
        raise InputError(f"{path} holds no readable {kind} file. Give a folder of {', '.join(_SUFFIXES[kind])} files.")

    labels, warnings = _listed_labels(visible, settings)
    records: list[Record] = []
    for file in filter(is_whole.get, tried):
        label, class_name = labels.get(file, (None, None)) if labels else (_label_in_name(path, file), None)
        records.append(Record(file=file, label=label, class_name=class_name, seed=len(records), where=str(file)))
    if damaged := [file.relative_to(path).as_posix() for file in tried if not is_whole[file]]:
        named = ", ".join(damaged[:_NAMED_FILES]) + ", ..." * (len(damaged) > _NAMED_FILES)
        warnings.append(f"left out {len(damaged)} {kind} files that cannot be read: {named}")
    return records, DataFile(file=path.name, rows=len(found), skipped=len(damaged), warnings=warnings)


def _label_in_name(root: Path, file: Path) -> str | None:
    """A sub-folder's name, or a number that starts the file's name."""
    number = re.match(r"(\d+)[_ -]", file.name)
    return file.parent.name if root not in (file, file.parent) else number[1] if number else None


def _listed_labels(files: list[Path], settings: DataFiles) -> tuple[dict[Path, tuple[str, str | None]], list[str]]:
    """The labels in the metadata tables among `files`, and a warning for each table that cannot be read."""
    labels, warnings = dict[Path, tuple[str, str | None]](), []
    for table in (file for file in files if file.name.lower() in _METADATA):
        try:
            labels |= {table.parent / name: each for name, each in labels_by_file(table, settings, MAX_FILES).items()}
        except InputError as error:
            warnings.append(without_folders(f"no labels are taken from {table.name}: {error}", [table.parent]))
    return labels if any(file in labels for file in files) else {}, warnings


def _visible_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files: list[Path] = []
    folders, seen = [path], set()
    while folders:
        folder = folders.pop()
        if folder.resolve() in seen:  # a link that leads back
            continue
        seen.add(folder.resolve())
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "__MACOSX")):
                (folders if entry.is_dir() else files).append(entry)
        if len(files) > MAX_FILES:
            raise InputError(f"{path} holds more than the limit of {MAX_FILES} files. Use a part of it.")
    return sorted(files)


def synthetic_image(seed: int, size: tuple[int, int] = (256, 256)) -> Image.Image:
    """Blotches at several scales, which is nearer to a photo than white noise is. `size` is (height, width)."""
    generator = np.random.default_rng(seed)
    layers = [
        Image.fromarray(generator.integers(0, 256, (cells, cells, 3), dtype=np.uint8)).resize(size[::-1])
        for cells in (3, 12, 96)
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.4), layers[2], 0.2)


def synthetic_audio(seed: int, count: int, rate: int) -> np.ndarray:
    """A gliding tone with overtones that swells and fades like syllables, over a little noise."""
    generator = np.random.default_rng(seed)
    time = np.arange(count) / rate
    pitch = generator.uniform(100, 220) * (1 + 0.2 * np.sin(2 * np.pi * generator.uniform(0.5, 2) * time))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = sum(generator.uniform(0.2, 1) / overtone * np.sin(overtone * phase) for overtone in range(1, 16))
    syllables = np.sin(np.pi * generator.uniform(2, 5) * time + generator.uniform(0, np.pi)) ** 2
    return (0.2 * voice * syllables + 0.01 * generator.standard_normal(count)).astype(np.float32)
