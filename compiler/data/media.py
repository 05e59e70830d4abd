"""Images and audio: the user's files, and synthetic stand-ins."""

import logging
import math
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from compiler.data.records import Record
from compiler.errors import InputError

logger = logging.getLogger("compiler")

MAX_FILES = 200_000
MAX_SAMPLING_RATE = 768_000
_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
}
_UNREADABLE_SUFFIXES = {"image": (".heic", ".heif"), "audio": (".m4a", ".aac", ".wma")}


def media_records(path: Path, kind: str) -> list[Record]:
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
    if unreadable:
        logger.warning("left out %d %s files that cannot be read, such as %s", len(unreadable), kind, unreadable[0])
    if not records:
        raise InputError(f"{path} holds no readable {kind} file. Give a folder of {', '.join(_SUFFIXES[kind])} files.")
    return records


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


def read_image(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return upright_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}. Replace or remove it.") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: rotated as its EXIF data says, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_audio(file: Path, rate: int, seconds: float | None = None) -> np.ndarray:
    """The file, or its first `seconds`, in mono at `rate`."""
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            frames = -1 if seconds is None else math.ceil(seconds * sound.samplerate)
            samples, own_rate = sound.read(frames, dtype="float32", always_2d=True), sound.samplerate
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read the audio file {file}: {error}. Save it as WAV or FLAC.") from error
    if not np.isfinite(samples).all():
        raise InputError(f"{file} holds NaN or infinity. Replace or remove it.")
    return resampled(samples.mean(1), own_rate, rate)


def resampled(wave: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    if not 0 < rate <= MAX_SAMPLING_RATE:
        raise InputError(f"a sampling rate of {rate} Hz is outside 1 to {MAX_SAMPLING_RATE}")
    if rate == wanted:
        return wave.astype(np.float32)
    from scipy.signal import resample_poly

    return resample_poly(wave, wanted, rate).astype(np.float32)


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
