"""A key of a model entry is declared once, as a field of `Variant` that carries a `Key`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta


@dataclass(frozen=True)
class Key:
    about: str
    read: Callable[..., Any]
    # The type of its usual spelling, for the JSON Schema. `read` forgives more.
    form: Any = str
    # As users write it, where that is not the field's name. `a.b` is `a: {b: ...}`.
    written: str = ""
    # Its value alone may stand for the whole of `a`.
    is_shorthand: bool = False
    # `read` also takes the folder that paths start from.
    is_path: bool = False
    # It says how to load or feed a checkpoint, which the caller of `compiler.convert` has done already.
    needs_checkpoint: bool = False


def key(about: str, read: Callable[..., Any], form: Any = str, default: Any = None, **traits: Any) -> Any:
    return field(default=default, metadata={Key: Key(about, read, form, **traits)})


def count(limit: int) -> Any:
    return Annotated[int, Meta(ge=1, le=limit)]


def one_of(words: Iterable[str]) -> Any:
    return Literal[*words]


def several(item: Any) -> Any:
    return list[item]


def mapping(name: Any, item: Any) -> Any:
    return dict[name, item]


def one_or_more(item: Any) -> Any:
    return item | Annotated[list[item], Meta(min_length=1)]
