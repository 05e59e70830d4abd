"""One sample before preprocessing, and what its label means."""

import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from compiler.errors import InputError

Message = Mapping[str, Any]

_CALIBRATION_PASSAGES = 48
_NO_LABEL = ("", "-1")  # public test sets mark a withheld label with -1


@dataclass(frozen=True)
class Record:
    """What a model needs and a record lacks, such as an image for a built-in text, is made from `seed`."""

    text: str | None = None
    text_pair: str | None = None
    file: Path | bytes | None = None  # an image or a clip, or its content where a table holds it
    label: str | None = None
    class_name: str | None = None  # where the file names the class that `label` is an index of
    messages: tuple[Message, ...] = ()  # a conversation, which becomes `text` once the tokenizer is known
    has_special_tokens: bool = False
    seed: int = 0
    where: str = ""  # for messages

    def media(self) -> Any:
        """The image or the clip, as a path or an open file."""
        return _Embedded(self.file, self.where) if isinstance(self.file, bytes) else self.file


class _Embedded(io.BytesIO):
    def __init__(self, content: bytes, where: str) -> None:
        super().__init__(content)
        self.where = where

    def __str__(self) -> str:
        return self.where


def spaced(text: str) -> str:
    """The text with plain spaces for no-break spaces, which would change what a byte-level tokenizer gives."""
    return text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\0")  # with which fixed-width exports fill a cell


def quoted(cell: str | None) -> str:
    """A cell for an error, after a space, if it is one short word. Errors are passed on, and more may be private."""
    return f" {cell!r}" if cell and re.fullmatch(r"[\w.,'-]{1,16}", cell) else ""


@cache
def passages() -> list[str]:
    return resources.files("compiler.data").joinpath("passages.txt").read_text("utf-8").splitlines()


def built_in_records(pairs: bool) -> tuple[list[Record], list[Record]]:
    """Records for calibration and for evaluation, which share no text."""
    first, second = passages()[:_CALIBRATION_PASSAGES], passages()[_CALIBRATION_PASSAGES:]
    if pairs:
        calibration, evaluation = _as_pairs(first), _as_pairs(second)
    else:
        # Runs of one to four passages, so that calibration meets late positions as well as short texts.
        calibration = [Record(" ".join((first * 2)[index : index + 1 + index % 4])) for index in range(len(first))]
        evaluation = [Record(text) for text in second]
    return (
        [replace(record, seed=1000 + index) for index, record in enumerate(calibration)],
        [replace(record, seed=2000 + index) for index, record in enumerate(evaluation)],
    )


def _as_pairs(texts: Sequence[str]) -> list[Record]:
    """The opening of each text, with that text or, every other time, an unrelated one."""
    return [Record(" ".join(text.split()[:9]), texts[index - index % 2]) for index, text in enumerate(texts)]


def class_indices(records: Sequence[Record], id2label: Mapping[int, str], strict: bool) -> list[int] | None:
    """Each record's class, or None if the records have no labels. Unless `strict`, labels that do not fit are none."""
    labels = [(record.label or "").strip() for record in records]
    names = _label_names(id2label)
    if all(label in _NO_LABEL and label not in names for label in labels):
        return None
    # A data set may number its classes in another order than the model does.
    if all(_plain(record.class_name or "") in names for record in records):
        return [names[_plain(record.class_name or "")] for record in records]
    by_name = [names.get(_plain(label)) for label in labels]
    by_index = [int(n) if (n := _number(label)) is not None and n in id2label else None for label in labels]
    if None not in by_name and None not in by_index and by_name != by_index:
        raise InputError(
            f"{records[0].where}: the labels could be indices or the model's own label names, which are numbers too "
            "but in another order. Give id2label other names under `config`."
        )
    prefer_names = None not in by_name
    indices = []
    for record, label, named, numbered in zip(records, labels, by_name, by_index, strict=True):
        index = named if prefer_names or numbered is None else numbered
        if index is None:
            if not strict:
                return None
            known = ", ".join(list(id2label.values())[:8]) + (", ..." if len(id2label) > 8 else "")
            problem = f"the label{quoted(label)} is unknown" if label else "the label is missing"
            raise InputError(
                f"{record.where}: {problem}. Use an index from 0 to {len(id2label) - 1} or one of: {known}"
            )
        indices.append(index)
    return indices


def scores(records: Sequence[Record], strict: bool) -> list[float] | None:
    """Each record's label as a number, for a head with one logit."""
    if not any(record.label for record in records):
        return None
    values = []
    for record in records:
        value = _number(record.label or "")
        if value is None:
            if not strict:
                return None
            raise InputError(
                f"{record.where}: the model gives a score, so the label{quoted(record.label)} must be a number"
            )
        values.append(value)
    return values


def _label_names(id2label: Mapping[int, str]) -> dict[str, int]:
    """Whole names, and the synonyms in names such as "tench, Tinca tinca" that only one class has."""
    owners: dict[str, set[int]] = {}
    for index, name in id2label.items():
        for synonym in str(name).split(","):
            owners.setdefault(_plain(synonym), set()).add(index)
    synonyms = {name: indices.pop() for name, indices in owners.items() if len(indices) == 1}
    return synonyms | {_plain(str(name)): index for index, name in id2label.items()}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _number(text: str) -> float | None:
    # Spreadsheets add an apostrophe to keep a number as text, and may write a decimal comma.
    text = unicodedata.normalize("NFKC", text).strip().strip("'\"").replace("\N{MINUS SIGN}", "-")
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    if re.fullmatch(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+", text):
        text = text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
