"""Chat and instruction data as messages, and those as the text that a model was trained on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jinja2

from compiler.data.records import Message, Record, quoted, spaced
from compiler.errors import InputError

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "chatgpt", "function_call"), "assistant")


def is_conversation(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict) and bool({"role", "from"} & set(cell[0]))


def messages_of(cells: Mapping[str, Any], where: str) -> tuple[Message, ...]:
    """The conversation in a row, whose cells are keyed by role. Empty if it holds plain text, or no first turn."""
    if is_conversation(cells.get("text")):
        turns = [("user", cells["text"])]
    elif is_conversation(cells.get("instruction")):
        turns = [("user", cells["instruction"]), ("assistant", cells.get("reply"))]
    elif asked := "\n\n".join(str(cells[role]) for role in ("instruction", "context") if cells.get(role)):
        turns = [("user", asked), ("assistant", cells.get("reply"))]
    else:
        return ()
    return tuple(
        _message(each, where)
        for role, said in [("system", cells.get("system")), *turns]
        if said
        for each in (said if isinstance(said, list) else [{"role": role, "content": said}])
    )


def _message(given: Any, where: str) -> Message:
    """ShareGPT's `from` and `value` are `role` and `content`. Other keys, such as tool calls, go to the template."""
    named = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role, content = named.pop("role", named.pop("from", None)), named.pop("content", named.pop("value", ""))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(role, str) or not isinstance(content, str) or not (content or named):
        raise InputError(f'{where}: each message must be like {{"role": "user", "content": "some text"}}')
    speaker = _ROLES.get(role.strip().lower())
    if speaker is None:  # a template would leave the turn out without a word
        raise InputError(
            f"{where}: the role{quoted(role)} is unknown. Use one of: {', '.join(dict.fromkeys(_ROLES.values()))}"
        )
    return {"role": speaker, "content": spaced(content), **named}


def rendered(record: Record, tokenizer: Any, has_decoder_text: bool) -> Record:
    """The record with its conversation as text, by the chat template.

    Without a template the turns are joined, and a last reply is an encoder-decoder's target.
    """
    if not record.messages:
        return record
    messages, is_answered = list(record.messages), record.messages[-1]["role"] == "assistant"
    if not tokenizer.chat_template:
        reply = messages.pop()["content"] if has_decoder_text and is_answered and len(messages) > 1 else None
        return replace(record, text="\n\n".join(message["content"] for message in messages), text_pair=reply)
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=not is_answered)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        reason = str(error)
        for said in filter(None, (message["content"] for message in messages)):  # errors are passed on
            reason = reason.replace(said, "...").replace(repr(said), "...")
        raise InputError(
            f"{record.where}: the model's chat template refuses it ({reason}). Fix or remove it."
        ) from None
    return replace(record, text=text, has_special_tokens=True)
