"""Reading an image or an audio file."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from compiler.errors import InputError

MAX_SAMPLING_RATE = 768_000


def as_image(given: object) -> Image.Image:
    if not isinstance(given, str | Path | Image.Image):
        raise InputError(f"this model generates from an image file or a PIL image, not a {type(given).__name__}")
    return upright_rgb(given) if isinstance(given, Image.Image) else read_image(Path(given))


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
