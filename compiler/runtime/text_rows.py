"""Texts and pairs as rows of tokens, by the checkpoint's own settings. No text is ever cut."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.runtime.session import Arrays
from compiler.runtime.tokenizer import Tokenizer
from compiler.spec.model_facts import TextRules

# A text of more characters for each position is refused without being tokenized.
_MOST_CHARACTERS_PER_TOKEN = 1000


class TextRows:
    def __init__(self, programs: Programs) -> None:
        self.programs, self.pad_id = programs, programs.spec.model.pad_token_id or 0

    @property
    def rules(self) -> TextRules:
        if (rules := self.programs.spec.model.text) is None:
            raise InputError("this bundle does not say how its texts are padded. Convert the model again.")
        return rules

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The bundle's tokenizer without its default prompt, since the caller may choose another."""
        if "tokenizer_config.json" not in self.programs.spec.files:
            raise InputError("the checkpoint had no tokenizer, so this bundle has none. Give token ids to `run`.")
        tokenizer = Prompts(self.programs).tokenizer
        if self.rules.tokenizer_adds_prompt:
            steps = tokenizer.backend.normalizer
            tokenizer.backend.normalizer = type(steps)(list(steps)[1:])
        return tokenizer

    def read(self, items: Sequence[Any], prompt_name: str | None, lengths: Sequence[int]) -> list[Arrays]:
        """Each item's tokens, unpadded. `lengths` are those that the programs take."""
        prompt, rows = self._prompt(prompt_name), []
        for number, item in enumerate(items):
            first, *second = self._texts_of(item, number)
            if (characters := sum(map(len, (first, *second)))) > _MOST_CHARACTERS_PER_TOKEN * lengths[-1]:
                raise _too_long(f"input {number} has {characters} characters", lengths[-1])
            try:
                ids, types = self._tokenizer.encode_with_types(prompt + first, *second)
            except TypeError as error:
                raise InputError(f"input {number} is not valid Unicode. Decode it with its own encoding.") from error
            self._check_length(number, len(ids), lengths)
            row = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types}
            rows.append({name: np.array(values, np.int32) for name, values in row.items()})
        return rows

    def padded(self, row: Arrays, length: int) -> Arrays:
        missing = length - len(row["input_ids"])
        widths = (missing, 0) if self.rules.padding_side == "left" else (0, missing)
        return {name: np.pad(x, widths, constant_values=self.pad_id * (name == "input_ids")) for name, x in row.items()}

    def valid_part(self, count: int) -> slice:
        """Where a text of `count` tokens lies in its padded row."""
        return slice(-count, None) if self.rules.padding_side == "left" else slice(count)

    def _prompt(self, name: str | None) -> str:
        rules = self.rules
        if name is not None and name not in rules.prompts:
            raise InputError(f"the checkpoint has no prompt {name!r}. It has: {', '.join(rules.prompts) or 'none'}")
        prompt = rules.default_prompt if name is None else rules.prompts[name]
        if not rules.pools_prompt and prompt != rules.default_prompt:
            raise InputError(
                f"the program leaves only the default prompt out of its pooling, not {name!r}. Make that the "
                "default_prompt_name in the checkpoint's config_sentence_transformers.json, and convert again."
            )
        return prompt

    def _texts_of(self, item: Any, number: int) -> list[str]:
        is_pair = isinstance(item, tuple | list | np.ndarray) and np.shape(np.array(item, object)) == (2,)
        texts = list(item) if is_pair else [item]
        if not all(isinstance(text, str) for text in texts) or (self.rules.takes_pairs and not is_pair):
            wanted = "pairs, such as (query, passage)" if self.rules.takes_pairs else "texts, or pairs of texts"
            raise InputError(f"input {number} is a {type(item).__name__}, and this model takes a list of {wanted}")
        if not all(text.strip() for text in texts):
            raise InputError(f"input {number} has an empty text. Leave it out.")
        return texts

    def _check_length(self, number: int, count: int, lengths: Sequence[int]) -> None:
        having, most = f"input {number} has {count} tokens", self.rules.max_tokens
        if not count:
            raise InputError(f"{having}. Leave it out.")
        if most is not None and count > most:
            raise InputError(
                f"{having}, and sentence-transformers would cut it at {most}. Split it, or raise the checkpoint's "
                "max_seq_length and convert with that sequence_length."
            )
        if count > lengths[-1]:
            raise _too_long(having, lengths[-1])
        if self.rules.padding_side is None and count not in lengths:
            raise InputError(
                f"{having}, no program has that length, and padding changes this model's outputs. "
                "Convert with `sequence_length: dynamic`, or with that length."
            )


def _too_long(having: str, longest: int) -> InputError:
    return InputError(
        f"{having}, and the bundle takes {longest} tokens. Split it, or convert with a larger sequence_length."
    )
