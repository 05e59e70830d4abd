"""Reading an image or an audio file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from compiler.errors import InputError

MAX_SAMPLING_RATE = 768_000
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, 1  # TIFF's tags, and a value of the second
_OVERSHOOT = 0.1  # as resizing leaves in a picture of floats
_SECONDS_TRIED = 30


def as_image(given: object) -> Image.Image:
    if not isinstance(given, str | Path | Image.Image):
        raise InputError(f"this model generates from an image file or a PIL image, not a {type(given).__name__}")
    return upright_rgb(given) if isinstance(given, Image.Image) else read_image(Path(given))


def read_image(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return upright_rgb(image)
    except InputError as error:
        raise InputError(f"cannot read the image {file}: {error}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}. Replace or remove it.") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: rotated as its EXIF data says, and on white where it is transparent."""
    tags = getattr(image, "tag_v2", {})  # a TIFF's, which a turned copy lacks
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these, whatever their scale
        image = Image.fromarray(_in_eight_bits(np.asarray(image), tags))
    if image.mode in ("La", "RGBa"):  # premultiplied
        image = image.convert(image.mode.upper())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(pixels: np.ndarray, tags: Mapping[int, Any]) -> np.ndarray:
    """The pixels of a float or wide integer picture, scaled to 8 bits.

    Such a file does not say which value is white, so the usual scales are read, and any other is refused.
    """
    if pixels.dtype == np.int32 and tags and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        pixels = pixels.view(np.uint32)
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "f" and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    if low >= 0 and (pixels.dtype.kind != "f" or (high < 2**16 and np.array_equal(pixels, np.rint(pixels)))):
        if high < 2**8:
            return pixels.astype(np.uint8)
        if high < 2**16:
            bits = 12 if tags.get(_BITS_PER_SAMPLE) == (12,) else 16
            return (pixels.astype(np.uint16) >> (bits - 8)).astype(np.uint8)
        if high >= 2**28:
            return (pixels >> (24 if pixels.dtype.kind == "u" else 23)).astype(np.uint8)
    raise InputError(
        f"its {pixels.dtype.name} pixels run from {low:.4g} to {high:.4g}, so which value is white is not known. "
        "Save it with 8 bits, or as floats from 0 to 1"
    )


def decodes(file: Any, kind: str) -> bool:
    """Whether an "image" or "audio" file can be read to its end. One that is cut off still has a good header."""
    try:
        if kind == "image":
            with Image.open(file) as image:
                image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
                image.load()
            return True
        import soundfile

        with soundfile.SoundFile(file) as sound:
            beginning = sound.read(_SECONDS_TRIED * sound.samplerate, dtype="int16")
            if sound.frames > len(beginning) + sound.samplerate:
                sound.seek(-sound.samplerate, soundfile.SEEK_END)
            sound.read(sound.samplerate, dtype="int16")
            return len(beginning) > 0
    except (OSError, RuntimeError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return False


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
