"""Images and audio: the user's files, and synthetic stand-ins."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from compiler.data.records import Record
from compiler.errors import InputError
from compiler.spec.data_files import DataFile

MAX_FILES = 200_000
_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
}
_UNREADABLE_SUFFIXES = {"image": (".heic", ".heif"), "audio": (".m4a", ".aac", ".wma")}


def media_records(path: Path, kind: str) -> tuple[list[Record], DataFile]:
    """The "image" or "audio" files under `path`. A label is a sub-folder's name, or a number that starts a name."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of {kind} files.")
    records: list[Record] = []
    unreadable = []
    for file in _visible_files(path):
        suffix = file.suffix.lower()
        if suffix in _SUFFIXES[kind] and _opens(file, kind):
            number = re.match(r"(\d+)[_ -]", file.name)
            label = file.parent.name if path not in (file, file.parent) else number and number[1]
            records.append(Record(file=file, label=label, seed=len(records), where=str(file)))
        elif suffix in _SUFFIXES[kind] + _UNREADABLE_SUFFIXES[kind]:
            unreadable.append(file)
    if not records:
        raise InputError(f"{path} holds no readable {kind} file. Give a folder of {', '.join(_SUFFIXES[kind])} files.")
    skipped = len(unreadable)
    warnings = [f"left out {skipped} {kind} files that cannot be read, such as {file.name}" for file in unreadable[:1]]
    return records, DataFile(file=path.name, rows=len(records) + skipped, skipped=skipped, warnings=warnings)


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


def _opens(file: Path, kind: str) -> bool:
    try:
        if kind == "image":
            Image.open(file).close()
            return True
        import soundfile

        return bool(soundfile.info(file).frames)
    except (OSError, RuntimeError, ValueError, Image.DecompressionBombError):
        return False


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
