"""What a run prints."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

# Names and errors come from models and their files, which must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: str, *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    encoding = stream.encoding or "utf-8"
    with suppress(OSError):  # a closed pipe or a full log file is no reason to stop converting
        stream.write(_CONTROL.sub("?", text).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()


def progress(stage: str, subject: str, text: str) -> None:
    say(f"{time.strftime('%H:%M:%S')} {stage:<8} {subject}: {text}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    return "\n".join(lines)
