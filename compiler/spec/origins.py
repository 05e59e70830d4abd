"""Where an entry's model comes from, and the folder name that it gets."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from compiler.errors import InputError
from compiler.spec import values

MAX_NAME_BYTES = 200
# What the artifacts directory holds beside the models' folders.
RESERVED_NAMES = ("index.json", "report.csv", "report.html", "ops.csv", "readme.md", "_logs")

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_REVISION_PAGES = ("tree", "blob", "resolve", "raw", "commit", "commits")
_UNSAFE_IN_NAME = re.compile(r"[/\\]")


class Origin(NamedTuple):
    location: str  # a Hub id, an absolute path, or a factory
    default_name: str
    revision: str | None = None


def name(value: Any) -> str:
    typed = values.text(value)
    if _UNSAFE_IN_NAME.search(typed) or typed.startswith("."):
        raise InputError(f"{values.shown(typed)} must be one folder's name, with no slash and no leading dot")
    if typed.casefold() in RESERVED_NAMES:
        raise InputError(f"{typed!r} is a name that the artifacts directory itself uses; choose another")
    try:
        os.fsencode(typed)
    except UnicodeEncodeError:
        raise InputError(f"{values.shown(typed)} cannot be a folder's name in this locale; set PYTHONUTF8=1") from None
    if len(typed.encode()) > MAX_NAME_BYTES:
        raise InputError(f"{values.shown(typed)} is over the limit of {MAX_NAME_BYTES} bytes")
    return typed


def model_id(value: Any, base: Path) -> Origin:
    typed = values.text(value)
    if url := _HUB_URL.fullmatch(typed):
        return _from_url(url[1])
    if "://" in typed:
        raise InputError("only a huggingface.co address can stand for an id; for a mirror, set HF_ENDPOINT")
    hub_id = typed.rstrip("/")
    if _HUB_ID.fullmatch(hub_id) and not typed.lower().endswith(".pt2") and not os.path.exists(base / typed):
        return Origin(hub_id, hub_id.replace("/", "--"))
    location = values.path(typed, base)
    parts = [part for part in re.split(r"[/\\]", typed) if part.strip(".")]
    is_relative = not typed.startswith(("/", "~"))
    return Origin(str(location), ("--".join(parts) if is_relative and parts else location.name).lstrip("."))


def base(value: Any, folder: Path) -> str:
    origin = model_id(value, folder)
    if origin.revision not in (None, "main"):
        raise InputError("a base is taken at the revision that its adapter names; for another, download it to a folder")
    return origin.location


def _from_url(address: str) -> Origin:
    parts = [unquote(part) for part in address.split("/") if part]
    if parts and parts[0] in ("datasets", "spaces"):
        raise InputError(f"this address is under /{parts[0]}; give the address of a model")
    length = 1 if len(parts) > 2 and parts[1] in _REVISION_PAGES and parts[2] not in _REVISION_PAGES else 2
    hub_id, page = "/".join(parts[:length]), parts[length:]
    if not _HUB_ID.fullmatch(hub_id):
        raise InputError("this address names no model; expected huggingface.co/OWNER/MODEL")
    revision = page[1] if len(page) > 1 and page[0] in _REVISION_PAGES else None
    return Origin(hub_id, hub_id.replace("/", "--"), revision)


def factory(value: Any, base: Path) -> Origin:
    module, _, function = (part.strip() for part in values.text(value).rpartition(":"))
    if function.isidentifier() and module.endswith(".py"):
        file = values.path(module, base)
        return Origin(f"{file}:{function}", f"{file.stem}--{function}")
    if function.isidentifier() and all(part.isidentifier() for part in module.split(".")):
        return Origin(f"{module}:{function}", f"{module}--{function}")
    raise InputError(f"expected file.py:function or package.module:function, but got {values.shown(value)}")
