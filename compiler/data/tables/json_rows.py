"""JSON values one after another, as in JSONL, or in one array. Only the value being read is held."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from compiler.data.tables.rows import Row, plain
from compiler.data.text_files import LONGEST_TEXT, TextFile
from compiler.errors import InputError

_WINDOW = 2**20
_LONGEST_TOKEN = 32  # but for strings
_START_OF_VALUE = re.compile(r"[^\s,]")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} appears twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, strict=False)


class _Stream:
    def __init__(self, file: TextFile) -> None:
        self.path, self.pieces = file.path, file.pieces()
        self.text, self.at, self.line = "", 0, 1

    def _extend(self) -> bool:
        # Doubling, since a value that is cut off is parsed again from its start.
        held = len(self.text) - self.at
        more, size, wanted = [], 0, max(_WINDOW, min(held, LONGEST_TEXT - held))
        while size < wanted and (piece := next(self.pieces, None)) is not None:
            more.append(piece)
            size += len(piece)
        self.text, self.at = "".join([self.text[self.at :], *more]), 0
        return bool(more)

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end."""
        while not (match := _START_OF_VALUE.search(self.text, self.at)):
            self.advance(len(self.text))
            if not self._extend():
                return ""
        self.advance(match.start())
        return match[0]

    def holds_one_array(self) -> bool:
        """Whether the file is one JSON array, and not an array on each line, as some files of conversations are."""
        if self.peek() != "[":
            return False
        try:
            return not self.text[_DECODER.raw_decode(self.text, self.at)[1] :].strip()
        except (ValueError, RecursionError):
            return True

    def value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                # Otherwise the value may only be cut off by the end of what has been read.
                is_wrong = error.pos < len(self.text) - _LONGEST_TOKEN and not error.msg.startswith("Unterminated")
                if not is_wrong and len(self.text) - self.at > LONGEST_TEXT:
                    raise InputError(
                        f"{self.path}, line {self.line}: one JSON value is over the limit of {LONGEST_TEXT >> 20} MiB. "
                        "Shorten that sample or, if it holds all the others, save them with one on each line."
                    ) from None
                if is_wrong or not self._extend():
                    raise self.invalid(error.msg, line) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid("it is nested too deeply" if isinstance(error, RecursionError) else error) from None
            else:
                size = end - self.at
                self.advance(end)
                return value, size

    def invalid(self, reason: object, line: int | None = None) -> InputError:
        return InputError(
            f"{self.path}, line {line or self.line}: not valid JSON ({reason}). "
            "Save it as one array of objects, or with one object on each line."
        )


def read_json(file: TextFile) -> Iterator[Row]:
    stream = _Stream(file)
    if in_array := stream.holds_one_array():
        stream.advance(stream.at + 1)
    count = 0
    while first := stream.peek():
        if in_array and first == "]":
            stream.advance(stream.at + 1)
            in_array = False
            continue
        count += 1
        line = stream.line
        value, size = stream.value()
        if not isinstance(value, dict | list | str):
            raise InputError(f'{file.path}, line {line}: expected an object such as {{"text": "..."}}')
        named = value if isinstance(value, dict) else {"text" if isinstance(value, str) else "messages": value}
        cells = {plain(name): cell for name, cell in named.items()}
        if len(cells) < len(named):
            raise stream.invalid("a key appears twice, in two spellings", line)
        yield Row(count, cells, size, "item") if in_array else Row(line, cells, size)
    if in_array:
        raise stream.invalid("the array is never closed")
