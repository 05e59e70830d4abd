"""A conversation as the text of a prompt, as transformers' `apply_chat_template` gives it."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from compiler.errors import InputError

Message = dict[str, Any]

EXAMPLE = '{"role": "user", "content": "Hello"}'
# This tag of transformers only marks the assistant's part, for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SAFE_JINJA = (3, 1, 6)


class ChatTemplates:
    """A bundle's templates by name. They are the checkpoint's code, so they get a sandbox and only plain data."""

    def __init__(self, folder: Path) -> None:
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        files["default"] = folder / "chat_template.jinja"
        self.sources = {name: file.read_text("utf-8") for name, file in files.items() if file.is_file()}

    def __bool__(self) -> bool:
        return bool(self.sources)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the next turn."""
        import jinja2

        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        context = _plain({**usual, **variables, "messages": list(map(_with_reasoning, messages))})
        source = self._chosen(context.pop("chat_template", None), context["tools"] is not None)
        try:
            return _compiled(source).render(context)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            _refuse(error)

    def readable(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Sequence[Message]:
        """The messages as they are, unless the template knows only the other spelling of a content.

        A content is a text or a list of parts. Given the one that it does not know, a template fails, leaves the words
        out, or prints Python's form of the list.
        """
        # A template may shorten the model's own earlier turns on purpose.
        asked = [part for message in messages if message["role"] != "assistant" for part in parts_of(message)]

        def score(spelled: Sequence[Message]) -> tuple[bool, bool, int]:
            try:
                text = self.render(spelled, variables)
            except InputError:
                return False, False, 0
            lists = (each["content"] for each in spelled if parts_of(each) and not isinstance(each["content"], str))
            prints_lists = any(str(_plain(parts)) in text for parts in lists)
            return True, not prints_lists, sum(part.get("text", "").strip() in text for part in asked)

        return max((messages, list(map(_as_text, messages)), list(map(_as_parts, messages))), key=score)

    def _chosen(self, wanted: str | None, has_tools: bool) -> str:
        if wanted is not None:
            return self.sources.get(wanted, wanted)
        if not self.sources:
            raise InputError("this model has no chat template, so it takes no conversation. Give the prompt as text.")
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(
                f"this model has the chat templates {', '.join(sorted(self.sources))}, and no default. "
                'Choose one with template_variables={"chat_template": NAME}.'
            )
        return self.sources[name]


def is_conversation(prompt: Any) -> bool:
    """Whether the prompt is one conversation, and not a list of prompts, which may be dicts of arrays."""
    first = _fields(prompt[0]) if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and bool({"role", "content"} & set(first))


def checked_messages(conversation: Sequence[Any]) -> list[Message]:
    """The messages as dicts, without the keys that hold None, which templates would print."""
    messages = []
    for given in map(_fields, conversation):
        message = {key: x for key, x in given.items() if x is not None} if isinstance(given, Mapping) else {}
        if "role" not in message or len(given) < 2:
            raise InputError(f"each message needs a role and a content, as in {EXAMPLE}")
        if any(part.get("type") == "text" and not isinstance(part.get("text"), str) for part in parts_of(message)):
            raise InputError('a part of the type "text" needs its words, as in {"type": "text", "text": "Hello"}')
        messages.append(message)
    return messages


def parts_of(message: Message) -> list[Mapping[str, Any]]:
    """A message's texts and media. A content of another kind, such as a tool's result, has none."""
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = map(_fields, content) if isinstance(content, list | tuple) else ()
    return [part for part in parts if isinstance(part, Mapping) and ("text" not in part or type(part["text"]) is str)]


def _as_parts(message: Message) -> Message:
    return {**message, "content": parts_of(message)} if isinstance(message.get("content"), str) else message


def _as_text(message: Message) -> Message:
    parts, content = parts_of(message), message.get("content", [])
    if isinstance(content, list | tuple) and sum(part.get("type") == "text" for part in parts) == len(content):
        return {**message, "content": "".join(part["text"] for part in parts)}
    return message


def _with_reasoning(message: Message) -> Message:
    """Templates look for a turn's reasoning under either of two names, and clients write it under one of three."""
    name = next((name for name in ("reasoning_content", "thinking", "reasoning") if name in message), None)
    return message if name is None else {"thinking": message[name], **message, "reasoning_content": message[name]}


def _fields(value: Any) -> Any:
    """A dataclass or a pydantic model, as clients of chat APIs give them, as a dict."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value


def _plain(value: Any) -> Any:
    """The sandbox lets a template call an object's public methods, such as a picture's `save`."""
    value = value.item() if isinstance(value, np.generic) else _fields(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if value is None or type(value) is str:
        return value
    # Through JSON, a subclass such as an enum becomes its value.
    return json.loads(json.dumps(value)) if isinstance(value, str | int | float) else f"<{type(value).__name__}>"


@lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    import jinja2.sandbox

    if tuple(map(int, re.findall(r"\d+", jinja2.__version__)[:3])) < _SAFE_JINJA:
        raise InputError(
            f"a chat template can escape the sandbox of Jinja {jinja2.__version__}. Run `pip install 'jinja2>=3.1.6'`."
        )
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
    )


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")
