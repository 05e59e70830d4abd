"""A bundle of forward passes, as a model that takes any number of rows and any length up to the programs'."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from compiler.adapter.base import BundleModel, as_tensor, input_arrays, require_outputs
from compiler.errors import InputError
from compiler.runtime.clip_rows import fitted_clip
from compiler.runtime.forward import TOKEN_IDS, Calls
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.runtime.session import Arrays, Session
from compiler.spec.model_facts import TextRules
from compiler.spec.tasks import INPUT_MEDIA

# What leaving an input out stands for.
_NEUTRAL = {"token_type_ids": 0, "attention_mask": 1, "pixel_mask": 1}


class ForwardModel(BundleModel):
    def __init__(self, config: PreTrainedConfig, programs: Programs) -> None:
        super().__init__(config, programs)
        self.calls, self.facts = Calls(Session(programs), programs.with_role("forward")), programs.spec.model
        self.main_input_name = next(name for name in self.calls.inputs if name in INPUT_MEDIA)
        self.rules, self.prompts = self.facts.text or TextRules(), Prompts(programs)

    def forward(self, *main: Any, **given: Any) -> Any:
        if len(main) > 1:
            raise InputError(f"only {self.main_input_name} can be given by position. Name the other inputs.")
        inputs = self._completed(input_arrays(dict(zip([self.main_input_name], main, strict=False)) | given))
        lengths = {name: inputs[name].shape[-1] for name in TOKEN_IDS if name in inputs}
        length, frames = self._length_for(lengths), 0
        rows = [self._padded(dict(zip(inputs, row, strict=True)), length) for row in zip(*inputs.values(), strict=True)]
        if INPUT_MEDIA[self.main_input_name] == "audio":
            rows, frames = self._fitted_clips(rows)
        step, outputs = self.calls.most_rows(length or 1), dict[str, Any]()
        results = [own for at in range(0, len(rows), step) for own in self.calls.run(rows[at : at + step])]
        for name in results[0]:
            value = as_tensor(self._unpadded(name, _stacked(name, [own[name] for own in results]), lengths, frames))
            group, _, index = name.partition(".")
            outputs[group] = (*outputs.get(group, ()), value) if index else value
        require_outputs(given, outputs)
        return tuple(outputs.values()) if given.get("return_dict") is False else _output_class(*outputs)(outputs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("this bundle is one forward pass. Convert the model with `kv_cache` to generate.")

    def _completed(self, given: Arrays) -> Arrays:
        """The programs' inputs. As in transformers, a mask or the token types may be left out."""
        main, specs = given.get(self.main_input_name), self.calls.inputs
        if main is None or main.ndim < 2 or not main.size:
            raise InputError(f"give {self.main_input_name}, with at least one row that is not empty")
        shapes = dict.fromkeys(_NEUTRAL, given.get("input_ids", main).shape[:2])
        shapes["pixel_mask"] = (len(main), *given.get("pixel_values", main).shape[-2:])
        inputs = {name: np.full(shapes[name], _NEUTRAL[name]) for name in shapes.keys() & specs.keys()}
        inputs |= {name: x for name, x in given.items() if name in specs or not np.all(x == _NEUTRAL.get(name))}
        if inputs.keys() != specs.keys():
            raise InputError(f"the programs take {', '.join(specs)}, and were given {', '.join(given)}")
        if len({x.shape[:1] for x in inputs.values()}) > 1:
            raise InputError(f"the inputs {', '.join(inputs)} must have equally many rows. Pass one row at a time.")
        return inputs

    def _length_for(self, lengths: Mapping[str, int]) -> int:
        """The length of the program that takes these texts, or 0 without any."""
        if not lengths:
            return 0
        if (longest := max(lengths.values())) > self.calls.lengths[-1]:
            raise InputError(
                f"the input has {longest} tokens, and the bundle takes {self.calls.lengths[-1]}. "
                "Split it, or convert with a larger sequence_length."
            )
        length = self.calls.length_for(longest)
        if self.rules.padding_side is None and set(lengths.values()) != {length}:
            raise InputError(
                f"no program takes {min(lengths.values())} tokens, and padding changes this model's outputs. "
                "Convert with `sequence_length: dynamic`, or with that length."
            )
        return length

    def _padded(self, row: Arrays, length: int) -> Arrays:
        names = [*TOKEN_IDS, *(("attention_mask", "token_type_ids") if "input_ids" in row else ())]
        for name in row.keys() & names:
            missing = max(length - row[name].shape[-1], 0)
            widths = (missing, 0) if self.rules.padding_side == "left" else (0, missing)
            row[name] = np.pad(row[name], widths, constant_values=(self.facts.pad_token_id or 0) * (name in TOKEN_IDS))
        return row

    def _fitted_clips(self, rows: list[Arrays]) -> tuple[list[Arrays], int]:
        """The rows padded to the program's length, and the number of valid frames, which is 0 if nothing was padded."""
        if not self.facts.sampling_rate:  # the checkpoint has no feature extractor to say how to pad
            return rows, 0
        described = f"a row of {self.main_input_name} has the shape {list(rows[0][self.main_input_name].shape)}"
        fitted = [fitted_clip(self.prompts.processor, row, self.calls.inputs, self.facts, described) for row in rows]
        return [row for row, _ in fitted], fitted[0][1]

    def _unpadded(self, name: str, output: np.ndarray, lengths: Mapping[str, int], frames: int) -> np.ndarray:
        axes, index = self.rules.sequence_axes.get(name, ()), [slice(None)] * output.ndim
        for axis in axes:
            # Of an encoder-decoder's outputs, these follow the encoder's text, and the others the decoder's.
            is_encoders = name.startswith("encoder_") or (name.startswith("cross_") and axis == output.ndim - 1)
            count = lengths["input_ids"] if is_encoders else next(iter(lengths.values()))
            index[axis] = slice(-count, None) if self.rules.padding_side == "left" else slice(count)
        for axis in self.facts.clips.frame_axes.get(name, ()) if self.facts.clips and frames else ():
            index[axis] = slice(frames)
        return output[tuple(index)]


def _stacked(name: str, rows: list[np.ndarray]) -> np.ndarray:
    if len({row.shape for row in rows}) > 1:
        raise InputError(f"the output {name} differs in shape from one row to the next. Pass one row at a time.")
    return np.stack(rows)


@cache
def _output_class(*names: str) -> type:
    fields = [(name, Any, None) for name in names]
    return dataclasses.make_dataclass("BundleOutput", fields, bases=(ModelOutput,))
