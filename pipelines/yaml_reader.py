"""YAML as people save it, read within limits and without YAML's guesses about types."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from compiler.data.text_files import read_text
from compiler.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000  # with aliases expanded

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?\d[\d_]*")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Pairs(dict[str, Any]):
    """A YAML mapping that knows where it starts."""

    line = 0


def read_yaml(file: Path) -> Any:
    """Scalars stay text, so that `revision: 0123456` and `version: 1.10` survive; under `config` they are typed."""
    if not file.is_file():
        raise InputError("there is no such file; check the path")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; split the list")
    # Web pages and word processors turn spaces into no-break ones.
    text = read_text(file).replace("\u00a0", " ")
    try:
        _check_depth(text)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.split("\n")
        line = min(mark.line if mark else 0, len(lines) - 1)
        hint = "; indent with spaces, not tabs" if "\t" in lines[line] else ""
        hint += "; remove the lines of backticks" if lines[line].startswith("```") else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"line {line + 1} is not valid YAML: {problem}{hint}: {lines[line][:80]!r}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"this is not a YAML text file ({str(error).splitlines()[0]})") from None
    return None if root is None else _Builder().build(root, 0, typed=False)


def _check_depth(text: str) -> None:
    depth = 0
    events: Iterator[Any] = yaml.parse(text, _Loader)
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"line {event.start_mark.line + 1} is nested deeper than the limit of {MAX_DEPTH}")


class _Builder:
    def __init__(self) -> None:
        self.values = 0

    def build(self, node: yaml.Node, depth: int, typed: bool) -> Any:
        line = node.start_mark.line + 1
        self.values += 1
        if self.values > MAX_VALUES:
            raise InputError(f"with its aliases expanded, the list is over the limit of {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise InputError(f"line {line}: aliases are nested deeper than the limit of {MAX_DEPTH}")
        if not node.tag.startswith(_TAG) or "/" in node.tag:
            raise InputError(f"line {line}: the YAML tag {node.tag!r} is not allowed; remove it")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1, typed) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth, typed)
        if node.tag == _TAG + "null":
            return None
        return _typed(node) if typed else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int, typed: bool) -> Pairs:
        pairs = Pairs()
        pairs.line = node.start_mark.line + 1
        merged: list[Any] = []
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {line}: a key must be a plain word")
            if key.value in pairs:
                raise InputError(f"line {line}: duplicate key {key.value!r}; keep one, or start a new entry with `-`")
            built = self.build(value, depth + 1, typed or key.value.strip().lower() == "config")
            if key.tag == _TAG + "merge":
                merged += built if isinstance(built, list) else [built]
            else:
                pairs[key.value] = built
        for other in merged:
            if not isinstance(other, dict):
                raise InputError(f"line {pairs.line}: `<<` takes `key: value` pairs")
            pairs.update({key: value for key, value in other.items() if key not in pairs})
        return pairs


def _typed(node: Any) -> Any:
    text = node.value
    if node.style or len(text) > 100:
        return text
    if node.tag == _TAG + "bool":
        return text.lower() in ("true", "yes", "on")
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _DECIMAL.fullmatch(text) else text
