"""Readers of the keys whose values have a form of their own. Each raises `InputError`."""

import codecs
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from compiler.errors import InputError
from compiler.spec import values
from compiler.spec.targets import TOSA_EXTENSIONS
from compiler.spec.tasks import ALIASES, TASKS

COLUMNS = ("text", "text_pair", "label")
COMPONENTS = ("text", "image", "audio")
CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
MAX_SIZE_BOUND = 2**24
MAX_BATCH_SIZE = 4096
MAX_SEQUENCE_LENGTH = 131_072
MAX_PICTURE_SIZES = 64
MAX_IMAGE_SIZE = 8192
MAX_AUDIO_SECONDS = 3600

Sizes = tuple[int, ...] | Literal["dynamic"]


def choices(value: Any, valid: Collection[str], kind: str) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    return values.several(items, lambda item: values.one_of(item, valid, kind))


def task(value: Any) -> str:
    task = values.one_of(value, [*TASKS, *ALIASES], "task")
    return ALIASES.get(task, task)


def config(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"expected settings such as {{num_hidden_layers: 2}}, but got {values.shown(value)}")
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"only what a config.json can hold is allowed ({error})") from None
    return dict(value)


def sizes(value: Any, limit: int) -> Sizes:
    if isinstance(value, str) and value.strip().isalpha():
        values.one_of(value, ["dynamic"], "size")
        return "dynamic"
    return tuple(sorted(values.several(value, lambda item: values.count(item, limit))))


def image_size(value: Any) -> tuple[int, int]:
    if isinstance(value, Mapping):
        named = values.keyed(value, ("height", "width"))
        value = [named.get("height"), named.get("width")]
    sides = value if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2:
        raise InputError(f"expected one number or [height, width], but got {values.shown(value)}")
    return values.count(sides[0], MAX_IMAGE_SIZE), values.count(sides[1], MAX_IMAGE_SIZE)


def picture_sizes(value: Any) -> tuple[tuple[int, int], ...]:
    """One size as `image_size` is written, or a list of pairs."""
    is_list = isinstance(value, list | tuple) and all(isinstance(item, list | tuple | Mapping) for item in value)
    found = values.several(value if is_list else [value], image_size)
    if len(found) > MAX_PICTURE_SIZES:
        raise InputError(f"there are {len(found)} sizes, and each is a program. Give at most {MAX_PICTURE_SIZES}.")
    return found


def audio_seconds(value: Any) -> float:
    seconds = values.number(value)
    if not 0 < seconds <= MAX_AUDIO_SECONDS:
        raise InputError(f"expected more than 0 and at most the limit of {MAX_AUDIO_SECONDS}, but got {seconds:g}")
    return seconds


def max_loss(value: Any) -> float | None:
    if value is None:
        return None
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    loss = values.number(value.strip()[:-1]) / 100 if is_percent else values.number(value)
    if loss < 0:
        raise InputError(f"expected a fraction of 0 or more, such as 0.02, or null, but got {loss:g}")
    return loss


def kv_cache(value: Any) -> int | None:
    if str(value).strip().lower() in ("false", "off", "no"):
        return None
    if str(value).strip().lower() in ("true", "on", "yes"):
        raise InputError("give the cache's length in tokens, such as 256")
    return values.count(value, MAX_SEQUENCE_LENGTH)


def components(value: Any) -> tuple[str, ...]:
    return choices(value, COMPONENTS, "component")


def dynamic_axes(value: Any) -> dict[str, dict[int, str]]:
    def axis(typed: Any) -> int:
        if not re.fullmatch(r"-?\d", str(typed).strip(), re.ASCII):
            raise InputError(f"expected an axis such as 0 or -1, but got {values.shown(typed)}")
        return int(typed)

    def symbol(typed: Any) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w*", values.text(typed), re.ASCII):
            raise InputError(f"expected a name for the size, such as height, but got {values.shown(typed)}")
        return values.text(typed)

    if not isinstance(value, Mapping) or not all(isinstance(axes, Mapping) for axes in value.values()):
        raise InputError(
            f"expected {{input: {{axis: symbol}}}}, such as {{x: {{0: batch}}}}, but got {values.shown(value)}"
        )
    return {values.text(name): {axis(at): symbol(size) for at, size in axes.items()} for name, axes in value.items()}


def columns(value: Any) -> dict[str, str]:
    return {role: values.text(column) for role, column in values.keyed(value, COLUMNS).items()}


def encoding(value: Any) -> str:
    typed = values.text(value)
    try:
        "".encode(typed)  # which also refuses the codecs that are not for text
        return codecs.lookup(typed).name
    except (LookupError, UnicodeError):
        raise InputError(
            f"unknown code page {values.shown(value)}; give one such as utf-8, cp1250 or shift_jis"
        ) from None


def version(value: Any) -> str:
    found = re.fullmatch(r"v?(\d{1,3}\.\d{1,3})(\.\d{1,3})?", values.text(value), re.ASCII)
    if not found:
        raise InputError(f"expected a version such as 1.9.0, but got {values.shown(value)}")
    return found[1] + (found[2] or ".0")


def tosa_extensions(value: Any) -> tuple[str, ...]:
    def extension(item: Any) -> str:
        return values.one_of(re.sub(r"(?i)^ext[-_]", "", values.text(item)), TOSA_EXTENSIONS, "extension")

    return tuple(sorted(values.several(value, extension, allow_empty=True)))
