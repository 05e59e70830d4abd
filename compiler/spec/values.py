"""Readers of single values. Each takes what people type, such as a number in quotes, and raises `InputError`."""

import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from compiler.errors import InputError

T = TypeVar("T")

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_brief = reprlib.Repr()
_brief.maxstring = 80
shown = _brief.repr


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _folded(word: str) -> str:
    return re.sub(r"[\s_-]+", "-", word.strip().casefold())


def one_of(value: Any, valid: Collection[str], kind: str) -> str:
    """The member of `valid` that `value` spells, in any letter case and with `-`, `_` or a space between words."""
    spellings = {_folded(word): word for word in valid}
    typed = _folded(str(value))
    if typed in spellings:
        return spellings[typed]
    nearest = difflib.get_close_matches(typed[:100], spellings, n=1, cutoff=0.5)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    raise InputError(f"unknown {kind} {shown(value)}.{hint} Valid: {', '.join(valid)}.")


def keyed(value: Any, valid: Collection[str]) -> dict[str, Any]:
    """A mapping with its keys in their valid spelling."""
    if not isinstance(value, Mapping):
        raise InputError(f"expected `key: value` pairs, but got {shown(value)}")
    result: dict[str, Any] = {}
    for typed, item in value.items():
        key = one_of(typed, valid, "key")
        if key in result:
            raise InputError(f"duplicate key {key!r}; keep one")
        result[key] = item
    return result


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"expected some text, but got {shown(value)}")
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value.strip()):
        raise InputError(f"{shown(value)} holds a control character; in YAML, write backslashes in single quotes")
    return value.strip()


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    raise InputError(f"expected true or false, but got {shown(value)}")


def number(value: Any) -> float:
    try:
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"expected a number, with a point for decimals and no separators, but got {shown(value)}")


def count(value: Any, limit: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+\.\d{3}\s*", value):
        raise InputError(f"{shown(value)} is ambiguous; write a whole number without separators")
    amount = number(value)
    if amount != int(amount) or amount < 1:
        raise InputError(f"expected a whole number of 1 or more, but got {shown(value)}")
    if amount > limit:
        raise InputError(f"{shown(value)} is over the limit of {limit}")
    return int(amount)


def several(value: Any, read: Callable[[Any], T], *, allow_empty: bool = False) -> tuple[T, ...]:
    """One value or a list, without repeats."""
    items = value if isinstance(value, list | tuple) else [value]
    if not items and not allow_empty:
        raise InputError("the list is empty; give at least one value, or leave the key out")
    return tuple(dict.fromkeys(read(item) for item in items))


def path(value: Any, base: Path) -> Path:
    """An absolute path. It need not exist: a missing file fails only the entry that names it."""
    typed = text(value)
    if not os.path.exists(base / typed):
        typed = os.path.expanduser(typed.replace("\\", "/"))
    return Path(os.path.abspath(base / typed))
