"""`Bundle.predict`: from texts, pairs, pictures or clips to each one's outputs, with the bundle's own preprocessing."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.clip_rows import clip_row
from compiler.runtime.forward import Calls
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.runtime.session import Arrays, Session
from compiler.runtime.text_rows import TextRows
from compiler.spec.manifest import ProgramSpec

# For each output, an array whose first axis follows the inputs, or a list where each input has its own shape.
Predictions = dict[str, np.ndarray | list[np.ndarray]]


class Predictor:
    def __init__(self, programs: Programs) -> None:
        self.programs, self.facts = programs, programs.spec.model
        self.prompts = Prompts(programs)
        self.texts = TextRows(programs)

    def predict(self, inputs: Iterable[Any], prompt_name: str | None = None, rate: int | None = None) -> Predictions:
        items = _as_list(inputs)
        calls = Calls(Session(self.programs, seed=0), self._programs_for(items[0]))
        if calls.medium == "text":
            return self._of_texts(items, calls, prompt_name)
        if prompt_name is not None:
            raise InputError(f"prompt_name is for texts, and this model takes {calls.medium}")
        return self._of_media(items, calls, rate)

    def _of_texts(self, items: Sequence[Any], calls: Calls, prompt_name: str | None) -> Predictions:
        rows, rules = self.texts.read(items, prompt_name, calls.lengths), self.texts.rules
        counts, results = [len(row["input_ids"]) for row in rows], {}
        for members, length in _text_batches(counts, calls, may_pad=rules.padding_side is not None):
            outputs = calls.run([self.texts.padded(rows[member], length) for member in members])
            for member, own in zip(members, outputs, strict=True):
                results[member] = _unpadded(own, rules.sequence_axes, self.texts.valid_part(counts[member]))
        return _joined([results[number] for number in range(len(rows))], ragged=rules.sequence_axes)

    def _of_media(self, items: Sequence[Any], calls: Calls, rate: int | None) -> Predictions:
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

    def _media_row(self, number: int, item: Any, calls: Calls, rate: int | None) -> tuple[Arrays, int]:
        """The inputs for one picture or clip, and the number of valid frames if a clip was padded."""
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


def _text_batches(counts: Sequence[int], calls: Calls, may_pad: bool) -> Iterator[tuple[list[int], int]]:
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


def _unpadded(row: Arrays, axes: Mapping[str, Sequence[int]], valid: slice) -> Arrays:
    """One input's outputs without their padding.

    `axes` count the batch's axis, which a row lacks. The results are copies, so that a short text does not keep its
    batch in memory.
    """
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
