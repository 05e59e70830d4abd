"""A bundle's tokenizer and chat template, read without transformers wherever `tokenizer.json` holds all of it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from compiler.errors import InputError

# transformers' `clean_up_tokenization_spaces` removes the spaces of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# This tag of transformers only marks the assistant's part, for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer_config.json").is_file():
            raise InputError("this bundle has no tokenizer: pass a list of token ids")
        self.folder, self.config = folder, json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        self.is_whole = (folder / "tokenizer.json").is_file()
        if self.is_whole:
            import tokenizers

            self.backend: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
            is_bpe = isinstance(self.backend.model, tokenizers.models.BPE)
        else:
            import transformers

            self.backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            is_bpe = False
        self.joins_words = bool(self.config.get("clean_up_tokenization_spaces")) and not is_bpe

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            encoded = self.backend.encode(text, add_special_tokens=add_special_tokens)
        except TypeError as error:
            raise InputError("the prompt is not valid Unicode. Decode it with its own encoding.") from error
        return encoded.ids if self.is_whole else encoded

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text = self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        for spaced in _SPACED if self.joins_words else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def settled(self, text: str) -> str:
        """The start of a text that no further token can change."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        return text[: max(text.rstrip().rfind(" "), 0)] if self.joins_words else text

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        return {name: x["content"] if isinstance(x, dict) else x for name, x in named.items() if x and x is not True}

    @cached_property
    def template(self) -> str | None:
        file = self.folder / "chat_template.jinja"
        return file.read_text("utf-8") if file.is_file() else None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the next turn of a conversation."""
        import jinja2.sandbox

        if self.template is None:
            raise InputError("this model has no chat template, so it takes no conversation. Give the prompt as text.")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", self.template)
        usual = {"tools": None, "documents": None, "add_generation_prompt": True, **self.special_tokens}
        try:
            return environment.from_string(source).render({**usual, **variables, "messages": messages})
        except (jinja2.TemplateError, TypeError) as error:
            _refuse(error)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")
