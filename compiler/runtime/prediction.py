"""`Bundle.predict`: from texts, pairs, pictures or clips to each one's outputs, with the bundle's own preprocessing."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.clip_rows import clip_row
from compiler.runtime.forward import run_forward
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.runtime.session import Arrays, Session
from compiler.runtime.text_rows import TextRows
from compiler.spec.manifest import Input, ProgramSpec, Size
from compiler.spec.tasks import INPUT_MEDIA

# For each output, an array whose first axis follows the inputs, or a list where each input has its own shape.
Predictions = dict[str, np.ndarray | list[np.ndarray]]

# Of one call with a symbolic batch size. Larger calls are no faster on a CPU, and take more memory.
_MOST_ROWS, _MOST_TOKENS = 32, 2048


class Predictor:
    def __init__(self, programs: Programs) -> None:
        self.programs, self.facts = programs, programs.spec.model
        self.prompts = Prompts(programs)
        self.texts = TextRows(programs)

    def predict(self, inputs: Iterable[Any], prompt_name: str | None = None, rate: int | None = None) -> Predictions:
        items = _as_list(inputs)
        calls = _Calls(Session(self.programs, seed=0), self._programs_for(items[0]))
        if calls.medium == "text":
            return self._of_texts(items, calls, prompt_name)
        if prompt_name is not None:
            raise InputError(f"prompt_name is for texts, and this model takes {calls.medium}")
        return self._of_media(items, calls, rate)

    def _of_texts(self, items: Sequence[Any], calls: "_Calls", prompt_name: str | None) -> Predictions:
        rows, rules = self.texts.read(items, prompt_name, calls.lengths), self.texts.rules
        counts, results = [len(row["input_ids"]) for row in rows], {}
        for members, length in _text_batches(counts, calls, may_pad=rules.padding_side is not None):
            outputs = calls.run([self.texts.padded(rows[member], length) for member in members])
            for member, own in zip(members, outputs, strict=True):
                results[member] = _unpadded(own, rules.sequence_axes, self.texts.valid_part(counts[member]))
        return _joined([results[number] for number in range(len(rows))], ragged=rules.sequence_axes)

    def _of_media(self, items: Sequence[Any], calls: "_Calls", rate: int | None) -> Predictions:
        axes = self.facts.clips.frame_axes if self.facts.clips else {}
        rows, results = (self._media_row(number, item, calls, rate) for number, item in enumerate(items)), []
        # They are read one call at a time, as all of them may not fit in memory.
        for _, alike in itertools.groupby(rows, lambda row: [x.shape for x in row[0].values()]):
            while batch := list(itertools.islice(alike, calls.most_rows())):
                for (_, frames), own in zip(batch, calls.run([row for row, _ in batch]), strict=True):
                    results.append(_unpadded(own, axes, slice(frames or None)))
        return _joined(results, ragged=axes)

    def _programs_for(self, item: Any) -> list[ProgramSpec]:
        if self.facts.task is None:
            raise InputError("this bundle is of a plain module, which has no preprocessing. Give its tensors to `run`.")
        if towers := self.programs.with_role("component"):
            wants_text = isinstance(item, str)  # so a picture's file must be given as a Path
            fitting = [p for p in towers if any(x.name == "input_ids" for x in p.inputs) == wants_text]
            return (fitting or towers)[:1]
        if not (forward := self.programs.with_role("forward")):
            raise InputError("this bundle's programs generate. Use `generate`, or convert with a sequence_length.")
        return forward

    def _media_row(self, number: int, item: Any, calls: "_Calls", rate: int | None) -> tuple[Arrays, int]:
        """With the number of valid frames, for a clip that was padded."""
        try:
            if calls.medium == "audio":
                return clip_row(self.prompts.processor, self.prompts.waveform(item, rate), calls.inputs, self.facts)
            pixels = calls.inputs.get("pixel_values")
            is_grey = pixels and len(pixels.shape) == 4 and pixels.shape[(pixels.layout or "NCHW").index("C")] == 1
            made = self.prompts.picture_inputs(item, channels=1 if is_grey else 3)
            if missing := calls.inputs.keys() - made.keys():
                raise InputError(f"the processor does not give {min(missing)}. Give the tensors to `run`.")
            return {name: np.asarray(made[name])[0] for name in calls.inputs}, 0
        except InputError as error:
            raise InputError(f"input {number}: {error}") from None


class _Calls:
    """Calls of `programs`, which differ only in their numbers of rows and of tokens."""

    def __init__(self, session: Session, programs: Sequence[ProgramSpec]) -> None:
        self.session, self.first = session, programs[0]
        hosts = session.programs.with_role("host")  # which take some of the model's own inputs
        self.inputs = {x.name: x for each in (*hosts, self.first) for x in each.inputs if not x.is_optional}
        self.medium = _medium_of(self.inputs)
        shapes = [x.shape for each in (*hosts, *programs) for x in each.inputs if x.name in INPUT_MEDIA]
        self.batches = self._values([shape[0] for shape in shapes])
        self.lengths = self._values([shape[1] for shape in shapes]) if self.medium == "text" else ()

    def _values(self, sizes: list[Size]) -> Sequence[int]:
        if isinstance(sizes[0], int):
            return sorted(set(map(int, sizes)))
        bounds = self.first.symbols[sizes[0]]
        return range(bounds.min, bounds.max + 1, bounds.step)

    def length_for(self, count: int) -> int:
        return self.lengths[bisect.bisect_left(self.lengths, count)]

    def most_rows(self, length: int = 1) -> int:
        if isinstance(self.batches, range):
            return min(self.batches[-1], _MOST_ROWS, max(1, _MOST_TOKENS // length))
        return self.batches[-1]

    def run(self, rows: Sequence[Arrays]) -> list[Arrays]:
        """Each row's outputs. The batch is filled with copies of the last row, as rows of zeros need not be valid."""
        count = self.batches[bisect.bisect_left(self.batches, len(rows))]
        filled = [*rows, *[rows[-1]] * (count - len(rows))]
        stacked = {name: np.stack([row[name] for row in filled]) for name in self.inputs}
        if self.first.role == "component":
            outputs = self.session.call(self.first.name, stacked)
        else:
            outputs = run_forward(self.session, stacked)
        shared = [name for name, y in outputs.items() if y.shape[:1] != (count,)]
        if shared and count > 1:
            raise InputError(f"the output {shared[0]} has no row for each input. Leave it out of `outputs`.")
        return [{name: y if name in shared else y[row] for name, y in outputs.items()} for row in range(len(rows))]


def _text_batches(counts: Sequence[int], calls: _Calls, may_pad: bool) -> Iterator[tuple[list[int], int]]:
    """The texts of each call, by their numbers, and its length. Texts of like lengths go together."""
    order, start = sorted(range(len(counts)), key=lambda number: -counts[number]), 0
    shares_lengths = may_pad and isinstance(calls.lengths, range)
    while start < len(order):
        length = calls.length_for(counts[order[start]])
        members = order[start : start + calls.most_rows(length)]
        members = [number for number in members if shares_lengths or calls.length_for(counts[number]) == length]
        yield members, length
        start += len(members)


def _as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, str | bytes | Path | Mapping) or not isinstance(inputs, Iterable):
        raise InputError(f"predict takes a list of inputs, not a {type(inputs).__name__}. Put one input in a list.")
    if not (items := list(inputs)):
        raise InputError("the list of inputs is empty. Give at least one.")
    return items


def _medium_of(specs: Mapping[str, Input]) -> str:
    media = {INPUT_MEDIA[name] for name in specs if name in INPUT_MEDIA}
    if "decoder_input_ids" in specs:
        remedy = "Convert it without sequence_length, and use `generate`"
    elif len(media) != 1:
        remedy = "Convert it with `components`" if media else "It has no preprocessing"
    else:
        return media.pop()
    raise InputError(f"predict cannot make this program's inputs, {', '.join(specs)}. {remedy}, or use `run`.")


def _unpadded(row: Arrays, axes: Mapping[str, Sequence[int]], valid: slice) -> Arrays:
    """`axes` count the batch's, which a row lacks. Copies, so that a short text does not keep its batch in memory."""
    return {
        name: np.array(y[tuple(valid if axis + 1 in axes.get(name, ()) else slice(None) for axis in range(y.ndim))])
        for name, y in row.items()
    }


def _joined(results: Sequence[Arrays], ragged: Iterable[str]) -> Predictions:
    columns = {name: [row[name] for row in results] for name in results[0]}
    return {
        name: values if name in ragged or len({y.shape for y in values}) > 1 else np.stack(values)
        for name, values in columns.items()
    }
