"""Which column holds what. A name is only a hint: where the contents speak against it, the user must choose."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from compiler.data.conversations import is_conversation
from compiler.data.tables.rows import Row, listed, plain
from compiler.errors import InputError

_SURE_TEXT_NAMES = ("text", "sentence")
_TEXT_NAMES = (*_SURE_TEXT_NAMES, "content", "review", "tweet", "document", "article", "passage", "prompt", "input")
_SOURCE = "source"  # the text to translate, or else where a text came from
_PAIR_NAMES = (
    ("text", "textpair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
)
_LABEL_NAMES = ("label", "labels", "goldlabel", "class", "target", "sentiment", "category", "score")
_ID_NAMES = ("id", "idx", "index", "")
# The parts of an exchange that is kept in columns, in the order in which they are said.
EXCHANGE_NAMES = {
    "system": ("system", "systemprompt"),
    "instruction": ("instruction", "prompt", "question"),
    "context": ("input", "context"),
    "reply": ("output", "response", "completion", "answer", "chosen"),
}
HEADER_NAMES = frozenset(
    {*_TEXT_NAMES, *_LABEL_NAMES, *(name for pair in _PAIR_NAMES for name in pair), _SOURCE, "instruction"}
)
_WORD = re.compile(r"[^\W\d]+")
_ROWS_LOOKED_AT = 500
_WIDE = 100  # columns


def worth_reading(names: Sequence[str], given: Mapping[str, str], is_numeric: Callable[[int], bool]) -> list[int]:
    """The places of the columns that `roles` could choose. Of a wide table, only these are read."""
    if len(names) <= _WIDE:
        return list(range(len(names)))
    known = {*HEADER_NAMES, *map(plain, given.values()), *(name for each in EXCHANGE_NAMES.values() for name in each)}
    is_text_named = "text" in given or not set(_SURE_TEXT_NAMES).isdisjoint(names)
    return [at for at, name in enumerate(names) if name in known or not (is_text_named or is_numeric(at))] or [0]


def label_column(names: Collection[str], given: Mapping[str, str]) -> str | None:
    wanted = [plain(given["label"])] if "label" in given else _LABEL_NAMES
    return next((name for name in wanted if name in names), None)


def roles(path: Path, rows: Sequence[Row], given: Mapping[str, str], kind: str = "text") -> dict[str, str]:
    """The plain name of the column for each role: `kind`, `text_pair` and `label`, or those of `EXCHANGE_NAMES`."""
    present = list(dict.fromkeys(name for row in rows for name in row.cells))
    chosen = {role: plain(name) for role, name in given.items()}
    for role, name in chosen.items():
        if name not in present:
            raise InputError(f"{path} has no column {given[role]!r} for `{role}`. It has: {listed(present)}")
    free = [name for name in present if name not in chosen.values()]
    if "label" not in chosen and (label := label_column(free, {})):
        chosen["label"] = label
        free.remove(label)
    values = {name: [cell for row in rows if (cell := row.cells.get(name)) not in (None, "")] for name in free}
    if kind != "text":
        return {kind: _media_column(path, values, kind)} | {role: chosen[role] for role in chosen if role == "label"}
    if "text" in chosen:
        return chosen
    if "text_pair" not in chosen and (found := _pair(free) or _exchange(values)):
        return found | chosen
    return {"text": _text_column(path, values)} | chosen


def _media_column(path: Path, values: Mapping[str, list[object]], kind: str) -> str:
    files = [name for name, cells in values.items() if cells and isinstance(cells[0], dict) and "bytes" in cells[0]]
    if kind not in files and len(files) != 1:
        found = f"several: {listed(files)}" if files else "none"
        raise InputError(f"{path} must have one column of {kind} files, or one named `{kind}`, but it has {found}")
    return kind if kind in files else files[0]


def _pair(free: Sequence[str]) -> dict[str, str]:
    pairs = [pair for pair in _PAIR_NAMES if set(pair) <= set(free)]
    return dict(zip(("text", "text_pair"), pairs[0], strict=True)) if len(pairs) == 1 else {}


def _exchange(values: Mapping[str, list[object]]) -> dict[str, str]:
    """A column of whole conversations, or an instruction with its reply."""
    found = {role: name for role, names in EXCHANGE_NAMES.items() for name in reversed(names) if values.get(name)}
    chats = [name for name, cells in values.items() if cells and is_conversation(cells[0])]
    is_rendered = any(values.get(name) for name in _SURE_TEXT_NAMES)
    if chats and not is_rendered and found.get("instruction") not in chats:
        # Preference data has two conversations, of which the model should give the chosen one.
        whole = "chosen" if "chosen" in chats else chats[0] if len(chats) == 1 else None
        return {role: found[role] for role in found if role == "system"} | {"text": whole} if whole else {}
    is_answered = {"instruction", "reply"} <= set(found) and not is_rendered
    return found if is_answered or found.get("instruction") == "instruction" else {}


def _text_column(path: Path, values: Mapping[str, list[object]]) -> str:
    def sample(name: str) -> list[str]:
        cells = values[name][:: len(values[name]) // _ROWS_LOOKED_AT + 1]
        return [str(cell) for cell in cells if isinstance(cell, str | int | float) or is_conversation(cell)]

    def letters(name: str) -> float:
        """The mean number of letters in the column's cells.

        Identifiers and addresses, which have no spaces, count less.
        """
        found = [
            len("".join(_WORD.findall(cell))) / (1 if " " in cell or not cell.isascii() else 8) for cell in sample(name)
        ]
        return sum(found) / max(len(found), 1)

    sure = [name for name in _SURE_TEXT_NAMES if name in values]
    sure = [name for name in sure if sample(name)] or sure
    if len(sure) == 1:
        return sure[0]
    worded = [name for name in values if name not in _ID_NAMES and letters(name)]
    # A column of few different values, such as the app that a message was sent from, holds categories.
    varied = [name for name in worded if 2 * len(set(sample(name))) > len(sample(name))]
    has_prose = any(" " in cell for name in varied for cell in sample(name))
    candidates = varied if has_prose else [name for name in worded if name in varied or name in _TEXT_NAMES]
    if candidates == [_SOURCE] and any(name in values for name in _TEXT_NAMES):
        candidates = []  # the column that was meant is empty
    named = [name for name in candidates if name in _TEXT_NAMES] or [name for name in candidates if name == _SOURCE]
    rivals = [name for name in candidates if name not in EXCHANGE_NAMES["reply"]]
    if len(named) == 1 and named[0] == max(rivals, key=letters):
        return named[0]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"several text columns ({listed(candidates)})" if candidates else "no text column"
    raise InputError(f"{path} has {problem}. Say which to use, as in `columns: {{text: NAME, text_pair: NAME}}`.")
