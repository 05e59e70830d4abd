"""Reading text as people save it. This module does not import torch."""

import codecs
import re
from pathlib import Path

from compiler.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_text(path: Path | str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte order mark and with "\\n" line ends."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB. Use a part of it.")
    try:
        text = raw.decode(_encoding(raw, path))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid text at byte {error.start}. Save it as UTF-8.") from error
    if _CONTROL_CHARACTERS.search(text):
        raise InputError(f"{path} is not a text file. Save it as plain text in UTF-8.")
    # Joined files repeat the mark, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(raw: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    even_zeros, odd_zeros = raw[0::2].count(0), raw[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(raw) // 20:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        if re.search(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}", raw):
            # Western text has accents among plain letters. Whole words of high bytes are another alphabet.
            raise InputError(
                f"{path} is not UTF-8 (line {line}), and its code page cannot be told. Save it as UTF-8."
            ) from error
        if re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]", raw):
            raise InputError(f"{path} mixes UTF-8 with another encoding (line {line}). Save it as UTF-8.") from error
        return "cp1252"
    return "utf-8"
