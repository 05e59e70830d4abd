"""A bundle's tokenizer, read without transformers wherever `tokenizer.json` holds all of it."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.runtime.chat import ChatTemplates, Message

# transformers' `clean_up_tokenization_spaces` removes the spaces of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer_config.json").is_file():
            raise InputError("this bundle has no tokenizer: pass a list of token ids")
        self.folder, self.config = folder, json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        self.is_whole, self.templates = (folder / "tokenizer.json").is_file(), ChatTemplates(folder)
        if self.is_whole:
            import tokenizers

            self.backend: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
            # The file may remember how the tokenizer was last called, which transformers does not go by.
            self.backend.no_truncation()
            self.backend.no_padding()
            is_bpe = isinstance(self.backend.model, tokenizers.models.BPE)
        else:
            self.backend, is_bpe = self.of_transformers(), False
        self.joins_words = bool(self.config.get("clean_up_tokenization_spaces")) and not is_bpe
        self.has_byte_tokens = self.is_whole and "ByteFallback" in repr(self.backend.decoder)

    def of_transformers(self) -> Any:
        try:
            import transformers
        except ImportError as error:
            raise InputError(
                "this prompt needs transformers' own tokenizer. Run `pip install transformers`."
            ) from error
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            encoded = self.backend.encode(text, add_special_tokens=add_special_tokens)
        except TypeError as error:
            raise InputError("the prompt is not valid Unicode. Decode it with its own encoding.") from error
        return encoded.ids if self.is_whole else encoded

    def encode_with_types(self, text: str, second: str | None = None) -> tuple[list[int], list[int]]:
        """The tokens of a text or a pair, and for each one the part that it belongs to."""
        if self.is_whole:
            encoded = self.backend.encode(text, second)
            return encoded.ids, encoded.type_ids
        encoded = self.backend(text, second, return_token_type_ids=True)
        return encoded["input_ids"], encoded["token_type_ids"]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self.has_byte_tokens:
            kept = (self.backend.id_to_token(at) for at in ids if not (skip_special_tokens and at in self._special_ids))
            text = self.backend.decoder.decode(list(_with_valid_bytes([token for token in kept if token])))
        else:
            text = self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        for spaced in _SPACED if self.joins_words else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def settled(self, text: str) -> str:
        """The start of a text that no further token can change."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        return text[: max(text.rstrip().rfind(" "), 0)] if self.joins_words else text

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        variables = {**self.special_tokens, **variables}
        return self.templates.render(self.templates.readable(messages, variables), variables)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        return {name: x["content"] if isinstance(x, dict) else x for name, x in named.items() if x and x is not True}

    @cached_property
    def _special_ids(self) -> set[int]:
        return {at for at, token in self.backend.get_added_tokens_decoder().items() if token.special}


def _with_valid_bytes(tokens: Sequence[str]) -> Iterator[str]:
    """One cut character would make the decoder give up the whole run of bytes, with the characters before it."""
    for are_bytes, run in itertools.groupby(tokens, lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
        if are_bytes:
            valid = bytes(int(token[1:-1], 16) for token in run).decode(errors="replace").encode()
            yield from (f"<0x{byte:02X}>" for byte in valid)
        else:
            yield from run
