"""A bundle that generates, behind transformers' own `generate`."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin, PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from compiler.adapter.base import BundleModel, as_tensor, input_arrays, require_outputs
from compiler.adapter.cache import BundleCache, CachedRow
from compiler.common.pictures import Prompt
from compiler.errors import InputError
from compiler.runtime.decoder import Decoder
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.runtime.session import Arrays

_DRAFTS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
# Tensors that are for the search, or that `forward` takes by name. Any other is an input of the encoder or the prompt.
_NOT_MEDIA = {*inspect.signature(GenerationMixin.generate).parameters, "input_ids", "attention_mask"}
_NOT_MEDIA |= {"decoder_input_ids", "decoder_attention_mask"}


class GeneratingModel(BundleModel, GenerationMixin):
    def __init__(self, config: PreTrainedConfig, programs: Programs) -> None:
        super().__init__(config, programs)
        assert programs.spec.model.generation is not None
        self.rules, self.prompts = programs.spec.model.generation, Prompts(programs)
        self.encoder_specs = [x for program in programs.with_role("encode") for x in program.inputs]
        self.main_input_name = self.encoder_specs[0].name if self.encoder_specs else "input_ids"
        config.is_encoder_decoder = bool(self.encoder_specs)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # `forward` makes the cache

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Splits the pictures or the encoder's inputs by row first, as transformers would repeat them for each beam."""
        if draft := next((name for name in _DRAFTS if kwargs.get(name) is not None), None):
            raise InputError(f"{draft} has no use here, as the programs check one token at a time. Leave it out.")
        if inputs is None:
            inputs = kwargs.pop(self.main_input_name, None)
        names = [name for name, x in kwargs.items() if torch.is_tensor(x) and name not in _NOT_MEDIA]
        given = {name: kwargs.pop(name) for name in [*names, "encoder_outputs"] if name in kwargs}
        given |= {self.main_input_name: inputs, "attention_mask": kwargs.get("attention_mask")}
        if self.encoder_specs:
            kwargs["encoder_outputs"] = {}  # so that transformers looks for no encoder
        media = None if inputs is None and not names else self._by_row(input_arrays(given))
        return super().generate(inputs, *args, media=media, **kwargs)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        media: Sequence[Arrays] | None = None,
        **given: Any,
    ) -> Any:
        """The logits of the last `logits_to_keep` columns, or of all. Those of padding are zeros."""
        require_outputs(given, {})
        cache = given.pop("past_key_values", cache)
        if not isinstance(cache, BundleCache):
            if cache is not None and cache.get_seq_length():
                raise InputError("this cache was filled by another model. Pass one that this model gave, or none.")
            cache = BundleCache()
        encodes = bool(self.encoder_specs)
        ids, mask = (decoder_input_ids, decoder_attention_mask) if encodes else (input_ids, attention_mask)
        if ids is None or ids.ndim != 2 or not ids.numel():
            raise InputError(f"give {'decoder_' * encodes}input_ids, with a row of at least one token for each prompt")
        tokens, count = ids.numpy(), ids.shape[1]
        valid = np.ones(tokens.shape, bool) if mask is None else mask.numpy()[:, -count:] != 0
        _require_usual_positions(given.pop("position_ids", None), valid, cache)
        inputs = input_arrays(given | {"input_ids": input_ids, "encoder_outputs": encoder_outputs or None})
        logits = np.zeros((len(tokens), min(logits_to_keep or count, count), self._vocabulary), np.float32)
        if not cache.rows:
            media = media or self._by_row(inputs | input_arrays({"attention_mask": attention_mask}))
            self._start(cache, tokens, valid, media, logits)
        elif len(cache.rows) != len(tokens) or (not encodes and inputs.keys() - {"input_ids", "token_type_ids"}):
            raise InputError("a cache goes on with as many rows as it has, and only with text. Start without it.")
        else:
            for row, *columns in zip(cache.rows, tokens, valid, logits, strict=True):
                _step_through(row, *columns)
        cache.columns += count
        return CausalLMOutputWithPast(logits=as_tensor(logits), cache=None if use_cache is False else cache)

    @property
    def _vocabulary(self) -> int:
        return int(self.programs.with_role("decode")[0].outputs[0].shape[-1])

    def _by_row(self, inputs: Arrays) -> list[Arrays]:
        """Each prompt's own inputs, with a batch of one."""
        if self.main_input_name not in inputs:
            raise InputError(f"give {self.main_input_name}, which this model's prompt starts from")
        count = len(inputs[self.main_input_name])
        if count == 1:
            return [inputs]
        if shared := next((name for name, x in inputs.items() if len(x) != count), None):
            raise InputError(f"{shared} does not have one row for each prompt. Pass the prompts one at a time.")
        return [{name: x[row : row + 1] for name, x in inputs.items()} for row in range(count)]

    def _start(
        self, cache: BundleCache, tokens: np.ndarray, valid: np.ndarray, media: Sequence[Arrays], logits: np.ndarray
    ) -> None:
        """Reads the prompts, and fills in `logits`. The beams of one prompt follow each other, and are read once."""
        beams = len(tokens) // len(media)
        for at in range(len(tokens)):
            if at % beams and np.array_equal(tokens[at], tokens[at - 1]):
                cache.rows.append(cache.rows[-1].fork())
                logits[at] = logits[at - 1]
                continue
            if not valid[at].any():
                raise InputError(f"row {at} of the prompt is all padding. Give at least one token.")
            row, left = CachedRow(Decoder(self.programs, self.rules), []), valid[at].copy()
            if self.encoder_specs:
                row.encode(self.prompts.encoder_row(media[at // beams], self.encoder_specs, None))
            else:
                # Prefill gives the logits of its last token, so it ends at the first one whose logits are wanted.
                columns, first = np.flatnonzero(left), tokens.shape[1] - logits.shape[1]
                read = columns[: np.searchsorted(columns, first) + 1]
                found = row.prefill(self._prompt(tokens[at], read, columns, media[at // beams]))
                if read[-1] >= first:
                    logits[at, read[-1] - first] = found
                left[read] = False
            _step_through(row, tokens[at], left, logits[at])
            cache.rows.append(row)

    def _prompt(self, tokens: np.ndarray, read: np.ndarray, valid: np.ndarray, media: Arrays) -> Prompt:
        """The prompt of the columns `read`, with the pictures and whatever else the processor gives for each token."""
        if self.rules.images and self.rules.images.token_id in tokens[valid[len(read) :]]:
            raise InputError("the programs give no logits inside a picture. Ask for the last with logits_to_keep.")
        width = media["input_ids"].shape[1]
        others = {name: x for name, x in media.items() if name not in ("input_ids", "attention_mask")}
        # Without a cache, the tokens outgrow the prompt's columns, and continue its last.
        at = np.minimum(read, width - 1)
        return Prompt(
            tokens[read].tolist(), {name: x[:, at] if name.endswith("type_ids") else x for name, x in others.items()}
        )


def _step_through(row: CachedRow, tokens: np.ndarray, valid: np.ndarray, logits: np.ndarray) -> None:
    """Feeds the valid tokens one by one. `logits` takes the results of the last columns."""
    for column in np.flatnonzero(valid):
        found = row.step(int(tokens[column]))
        if (at := column - len(tokens) + len(logits)) >= 0:
            logits[at] = found


def _require_usual_positions(positions: Any, valid: np.ndarray, cache: BundleCache) -> None:
    if positions is not None:
        usual = np.array([[len(row.tokens)] for row in cache.rows] or 0) + valid.cumsum(1) - 1
        if not (positions.numpy() == usual)[..., valid].all():
            raise InputError("a token's position is the count of the tokens before it. Leave position_ids out.")
