"""Reading text as people save it. This module does not import torch."""

import codecs
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import chardet

from compiler.errors import InputError

logger = logging.getLogger("compiler")

LONGEST_TEXT = 32 * 2**20  # the characters of a line, a cell or a JSON value
_SAMPLE_BYTES = 16 * 2**20
_PIECE = 2**20


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    # Set where the bytes only suggest the encoding.
    warning: str | None = None

    @classmethod
    def at(cls, path: Path, encoding: str | None = None, remedy: str = "save it as UTF-8") -> "TextFile":
        if encoding:
            return cls(path, encoding)
        with readable(path), path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES)["encoding"]
        encoding = codecs.lookup("utf-8" if found in (None, "ascii") else found).name
        guess = f"{path.name} is not UTF-8, and was read as {found}. If that garbles it, {remedy}."
        return cls(path, encoding, None if encoding.startswith("utf-") else guess)

    def lines(self) -> Iterator[str]:
        """Each with its "\\n". A very long line is refused, so a caller that needs no lines takes `pieces`."""
        return self._read(whole_lines=True)

    def pieces(self) -> Iterator[str]:
        return self._read(whole_lines=False)

    def _read(self, *, whole_lines: bool) -> Iterator[str]:
        number = 1
        with readable(self.path), self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                while line := file.readline(LONGEST_TEXT + 1 if whole_lines else _PIECE):
                    if len(line) > LONGEST_TEXT and not line.endswith("\n"):
                        raise InputError(
                            f"{self.path}, line {number}: the line is over the limit of {LONGEST_TEXT >> 20} MiB. "
                            "Put one sample on each line."
                        )
                    line.encode()  # fails on the bytes that were escaped, which tells their line
                    number += line.endswith("\n")
                    # Joined files repeat the byte order mark, and DOS tools end a file with Ctrl-Z.
                    yield line.replace("\ufeff", "").removesuffix("\x1a")
            except UnicodeError:
                raise InputError(
                    f"{self.path}, line {number}: this is not {self.encoding} text. Save the file as plain text in "
                    "UTF-8 or, for a data file, name its code page with the key `encoding`."
                ) from None


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error


def read_text(path: Path) -> str:
    """A small file, whole, with "\\n" line ends."""
    file = TextFile.at(path)
    if file.warning:
        logger.warning(file.warning)
    return "".join(file.lines())
